//! What a program's answer comes to, and the [`Outcome`]s of which steps are made.

use tidings_client::{Bytes, Sample, Timestamp};

use crate::samples::{OUTPUT_OVERHEAD_BYTES, Output};
use crate::time::Time;

/// What a program has answered to one input, window or timer.
#[derive(Debug, Default, PartialEq)]
pub struct Answer {
    /// One output for each result and each of its destinations.
    pub outputs: Vec<Output>,
    /// How many results the program gave.
    pub results: u32,
    /// The key's new state as JSON, or `Some(None)` to remove it. `None` leaves it as it is.
    pub state: Option<Option<String>>,
    /// The times that replace the key's timers, in order. `None` leaves them as they are.
    pub timers: Option<Vec<Time>>,
    /// Whether this is the default, which stands in for an answer that took too long.
    pub is_default: bool,
}

/// How a job has ended.
#[derive(Debug, PartialEq)]
pub enum Verdict {
    Answered(Answer),
    /// The stage gave up: the reason, and the number of attempts.
    DeadLetter(String, u32),
}

impl Verdict {
    /// An upper bound on the bytes that this takes in a step, for an input of `input_bytes`.
    pub fn step_bytes(&self, input_bytes: usize) -> usize {
        match self {
            Self::Answered(answer) => answer.outputs.iter().map(Output::step_bytes).sum(),
            // The extra overhead covers the attributes that mark a dead letter.
            Self::DeadLetter(reason, _) => 4 * OUTPUT_OVERHEAD_BYTES + reason.len() + input_bytes,
        }
    }
}

/// A change to one of the keys that a stage stores.
#[derive(Debug)]
pub struct Change {
    pub name: String,
    /// `None` removes the key.
    pub value: Option<Bytes>,
    /// Whether the key did not exist before. If it is removed in the same step, nothing is stored.
    pub is_new: bool,
}

impl Change {
    /// An upper bound on the bytes that the change takes in a step, besides the stage's name.
    pub fn step_bytes(&self) -> usize {
        OUTPUT_OVERHEAD_BYTES + self.name.len() + self.value.as_ref().map_or(0, Bytes::len)
    }
}

/// How an input of this partition is counted once it is done.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Processed,
    Shed,
    Late,
    Expired,
}

/// The smallest part of a step, which is stored whole or not at all. Outcomes are stored in order,
/// and a stage can go on after any of them.
#[derive(Debug, Default)]
pub struct Outcome {
    pub outputs: Vec<Output>,
    pub changes: Vec<Change>,
    pub ack: Option<Sample>,
    /// The source stamp's time through which the stage is complete with this.
    pub progress: Option<Timestamp>,
    /// For an input that is done with this, its edge and its fate.
    pub input: Option<(Option<usize>, Fate)>,
    /// How many results the program gave.
    pub results: u32,
    pub is_capped: bool,
    pub dead_letters: u32,
    /// What to tell the operator.
    pub note: Option<String>,
}

impl Outcome {
    /// The outcome that says only how far the stage is complete.
    pub fn of_progress(through: Timestamp) -> Self {
        Self { progress: Some(through), ..Self::default() }
    }

    /// Changes how the outcome's input is counted.
    pub fn set_fate(&mut self, fate: Fate) {
        if let Some((_, old)) = &mut self.input {
            *old = fate;
        }
    }

    /// An upper bound on the bytes that the outputs and changes take in a step.
    pub fn step_bytes(&self) -> usize {
        self.outputs.iter().map(Output::step_bytes).sum::<usize>()
            + self.changes.iter().map(Change::step_bytes).sum::<usize>()
    }
}
