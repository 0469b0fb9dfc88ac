//! The one step that a holder has on its way to its office.

use std::time::Duration;

use bytes::Bytes;
use tidings_protocol::wire::{Activity, Step};
use tidings_protocol::{Attributes, Cursor, Limits, Moment, Record};

use super::Handed;
use crate::Error;

/// A step may be large, so it is repeated ever more rarely.
const FIRST_PAUSE: Duration = Duration::from_millis(150);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// A step as the application gave it.
#[derive(Clone, Debug, Default)]
pub struct StepDraft {
    pub done: Vec<Handed>,
    pub outputs: Vec<(String, Attributes, Vec<u8>)>,
    pub state: Option<Bytes>,
    /// Its path and workers.
    pub activity: Option<(String, u32)>,
}

impl StepDraft {
    pub(super) fn encode(
        &self,
        (fence, serial, cursor): (u64, u64, Cursor),
        copy: String,
        limits: &Limits,
    ) -> Result<Step, Error> {
        let mut records = Vec::new();
        for (topic, attributes, payload) in &self.outputs {
            limits.check_payload(payload.len())?;
            Record { topic, attributes: &attributes.encode(limits)?, payload, ..Record::WITHDRAWN }
                .append_to(&mut records);
        }
        let activity =
            self.activity.clone().map(|(path, workers)| Activity::new(copy, path, workers));
        let step = Step {
            fence,
            serial,
            cursor,
            records: records.into(),
            count: self.outputs.len() as u32,
            state: self.state.clone(),
            activity,
        };
        step.validate(limits)?;
        Ok(step)
    }
}

#[derive(Debug)]
pub struct Stepping {
    pub step: Box<Step>,
    /// What beats say meanwhile. Were they to have the new cursor, it could be saved without the outputs.
    pub before: Cursor,
    pub send_at: Moment,
    pause: Duration,
}

impl Stepping {
    pub fn new(step: Step, before: Cursor) -> Self {
        Self { step: step.into(), before, send_at: Moment(0), pause: FIRST_PAUSE }
    }

    pub fn poll(&mut self, now: Moment) -> Option<Box<Step>> {
        (now >= self.send_at).then(|| {
            (self.send_at, self.pause) =
                (now + self.pause, (self.pause * 3 / 2).min(LONGEST_PAUSE));
            self.step.clone()
        })
    }
}
