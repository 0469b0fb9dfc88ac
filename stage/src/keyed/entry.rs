//! An input on its way to its turn, and what the intake passes on.

use std::time::Instant;

use serde::{Deserialize, Serialize};
use tidings_client::Timestamp;

use super::store::RecordKind;
use crate::fields::{Fields, Reading};
use crate::outcome::{Fate, Outcome};
use crate::plan::Plan;
use crate::samples::{Details, Input};
use crate::time::Time;

/// What a stage deals with next.
#[derive(Debug)]
pub enum Arrival {
    Input(Entry),
    /// Something that needs no program, and has only to be stored in its turn.
    Done(Outcome),
    /// Every input whose source stamp is at most this has come before.
    Mark(Timestamp),
}

/// An input with what its fields say.
#[derive(Debug)]
pub struct Entry {
    pub input: Input,
    pub reading: Reading,
    /// The id under which the input is stored as a key, if it has been acknowledged already.
    held_as: Option<u64>,
}

/// An input as it is stored while it waits.
#[derive(Serialize, Deserialize)]
pub struct HeldInput {
    topic: String,
    #[serde(with = "serde_bytes")]
    payload: Vec<u8>,
    details: Details,
    /// For another partition's input, of which the payload is not kept, its event time.
    foreign_time: Option<Time>,
}

impl Entry {
    /// Of another partition's input only the time matters, so its payload is dropped.
    pub fn new(mut input: Input, reading: Reading) -> Self {
        if !reading.is_own {
            input.payload = Vec::new();
            input.details.attributes = Default::default();
        }
        Self { input, reading, held_as: None }
    }

    /// The entry of an input that an earlier holder has stored under `id`.
    pub fn restore(id: u64, held: HeldInput, fields: &Fields, plan: &Plan, now: Instant) -> Self {
        let HeldInput { topic, payload, details, foreign_time } = held;
        let cluster_time = plan.client.as_ref().and_then(|client| client.time_if_known());
        let age = details.stamp.zip(cluster_time).map(|(stamp, time)| time - stamp.time());
        let time = age.and_then(|age| now.checked_sub(age)).unwrap_or(now);
        let input = Input { topic, payload, details, time, sample: None };
        let reading = match foreign_time {
            Some(time) => Reading { is_own: false, key: Ok(None), time: Some(time) },
            None => fields.read(&input),
        };
        Self { input, reading, held_as: Some(id) }
    }

    /// Returns the outcome that acknowledges the input and stores it under `id`.
    pub fn hold(&mut self, id: u64) -> Outcome {
        self.held_as = Some(id);
        let held = HeldInput {
            topic: self.input.topic.clone(),
            payload: self.input.payload.clone(),
            details: self.input.details.clone(),
            foreign_time: self.reading.time.filter(|_| !self.reading.is_own),
        };
        let changes = vec![RecordKind::Queue.put(id, &held, true)];
        Outcome { ack: self.input.sample.take(), changes, ..Outcome::default() }
    }

    /// Returns the input, and the outcome that makes it done, which has no outputs yet.
    pub fn finish(self, plan: &Plan) -> (Input, Outcome) {
        let mut input = self.input;
        let outcome = Outcome {
            ack: input.sample.take(),
            changes: Vec::from_iter(self.held_as.map(|id| RecordKind::Queue.remove(id))),
            input: self.reading.is_own.then(|| (plan.edge_of(&input.topic), Fate::Processed)),
            ..Outcome::default()
        };
        (input, outcome)
    }
}
