//! One request for the program, from when it is made until its verdict is taken.

use std::time::Instant;

use crate::keyed::Ticket;
use crate::outcome::{Outcome, Verdict};
use crate::routing::Origin;
use crate::samples::Input;

/// Where a job's verdict goes.
#[expect(clippy::large_enum_variant, reason = "most jobs are of the large kind")]
pub enum Purpose {
    /// Into this outcome, which is stored in the order of the jobs. There is no input if the outcome was
    /// complete from the start.
    Store(Outcome, Option<Input>),
    /// Back to the sequencer, at once.
    Call(Ticket),
    /// The sequencer has it.
    Returned,
}

/// One job and its progress.
pub struct Job {
    pub purpose: Purpose,
    /// What the program is sent. `None` for a job that had its verdict from the start.
    pub line: Option<Vec<u8>>,
    pub origin: Origin,
    pub verdict: Option<Verdict>,
    pub failures: u32,
    /// True once the program has answered something while this job was a suspect.
    pub is_on_last_attempt: bool,
    /// Whether the job has had an answer before, which a restore has since undone.
    pub was_answered: bool,
}

impl Job {
    /// A job that sends `line` to the program, or that has its verdict without.
    pub fn new(purpose: Purpose, origin: Origin, line: Result<Vec<u8>, Verdict>) -> Self {
        let (line, verdict) = match line {
            Ok(line) => (Some(line), None),
            Err(verdict) => (None, Some(verdict)),
        };
        Self {
            purpose,
            line,
            origin,
            verdict,
            failures: 0,
            is_on_last_attempt: false,
            was_answered: false,
        }
    }

    fn input(&self) -> Option<&Input> {
        if let Purpose::Store(_, input) = &self.purpose { input.as_ref() } else { None }
    }

    /// When the job's input was stored.
    pub fn time(&self) -> Option<Instant> {
        self.input().map(|input| input.time)
    }

    pub fn memory_bytes(&self) -> usize {
        self.input().map_or(0, |input| input.payload.len())
            + self.origin.bytes()
            + self.line.as_ref().map_or(0, Vec::len)
            + self.step_bytes()
    }

    /// What the job takes in a step, as far as that is known.
    pub fn step_bytes(&self) -> usize {
        let own =
            if let Purpose::Store(outcome, _) = &self.purpose { outcome.step_bytes() } else { 0 };
        let input_bytes = self.input().map_or(0, Input::bytes);
        own + self.verdict.as_ref().map_or(0, |verdict| verdict.step_bytes(input_bytes))
    }

    /// Whether the program may be sent the job again. A dead letter and a default are final.
    pub fn can_be_redone(&self) -> bool {
        self.line.is_some()
            && match &self.verdict {
                Some(Verdict::Answered(answer)) => !answer.is_default,
                Some(Verdict::DeadLetter(..)) => false,
                None => true,
            }
    }
}
