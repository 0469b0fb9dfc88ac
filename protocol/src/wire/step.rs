//! A holder's outputs, state and cursor, which its office stores as one entry or not at all.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Refusal;
use crate::{Batch, Cursor, Flow, Limits, Order, Priority, PublisherId, Reliability, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub fence: u64,
    /// It is stored only if no cursor with this serial has been, so it may be sent again.
    pub serial: u64,
    pub cursor: Cursor,
    /// The outputs, as in a batch's body.
    pub records: Bytes,
    pub count: u32,
    /// With `None`, these two stay as they are.
    pub state: Option<Bytes>,
    pub activity: Option<Activity>,
}

/// What the active copy of a stage tells operators of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Activity {
    /// Its client's id.
    pub copy: String,
    /// Which of its programs is in use.
    pub path: String,
    /// How many processes run that.
    pub workers: u32,
}

impl Activity {
    const MOST_BYTES: usize = 2048;

    #[doc(hidden)]
    pub fn new(copy: String, path: String, workers: u32) -> Self {
        Self { copy, path, workers }
    }
}

impl Step {
    pub const FLOW: Flow = Flow {
        reliability: Reliability::ExactlyOnce,
        order: Order::Total,
        priority: Priority::NORMAL,
    };

    pub fn outputs(
        &self,
        publisher: PublisherId,
        sequence: u64,
        origin: Timestamp,
    ) -> Option<Batch> {
        (self.count > 0).then(|| Batch {
            publisher,
            flow: Self::FLOW,
            sequence,
            count: self.count,
            origin,
            body: self.records.clone(),
        })
    }

    /// Gives the outputs, as yet nobody's.
    pub fn validate(&self, limits: &Limits) -> Result<Option<Batch>, Refusal> {
        let (bytes, most) =
            (self.records.len() + self.state.as_ref().map_or(0, Bytes::len), limits.payload_bytes);
        if bytes > most + limits.attribute_bytes + limits.topic_bytes + Batch::FULL_BYTES
            || self.count > Batch::MOST_SAMPLES
        {
            return Err(Refusal::Refused(format!(
                "a step may have {} outputs, and {most} bytes in those and its state (setting limits.payload-bytes)",
                Batch::MOST_SAMPLES
            )));
        }
        if self.activity.as_ref().is_some_and(|activity| {
            activity.copy.len() + activity.path.len() > Activity::MOST_BYTES
        }) {
            return Err(Refusal::Invalid(format!(
                "the names of a copy and its path may have {} bytes",
                Activity::MOST_BYTES
            )));
        }
        let outputs = self.outputs(PublisherId(0), 1, Timestamp::START);
        let verdict = outputs
            .iter()
            .try_for_each(|batch| batch.check_up_to(usize::MAX, limits).map_err(String::from)?);
        verdict.map(|()| outputs).map_err(Refusal::Invalid)
    }
}
