//! A stage's step: its outputs, state, keys and cursor, which the group coordinator stores as one log
//! entry or not at all.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::ChangedKeys;
use crate::model::Refusal;
use crate::vitals::Activity;
use crate::{Batch, Cursor, Flow, Limits, Order, Priority, PublisherId, Reliability, Timestamp};

/// The most bytes in the two names of an [`Activity`] together.
const MAX_ACTIVITY_BYTES: usize = 2048;

/// The result of processing some inputs, sent by the holder of a durable subscription or group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// The holder's fencing number. A step under an older number stores nothing.
    pub fence: u64,
    /// The holder's number for `cursor`. A step whose serial has already been saved is not stored again,
    /// so a step may safely be resent.
    pub serial: u64,
    /// The cursor after the inputs that the step has processed.
    pub cursor: Cursor,
    /// The outputs in order. A new item begins wherever the flow changes.
    pub outputs: Vec<Outputs>,
    /// The cluster time from which the outputs' lifespans count.
    pub origin: Timestamp,
    /// The stage's new state. `None` leaves the saved state as it is.
    pub state: Option<Bytes>,
    /// The keys that the step sets or removes.
    pub keys: ChangedKeys,
    /// What to show operators of the stage. `None` leaves the last report as it is.
    pub activity: Option<Activity>,
}

/// Consecutive outputs of one flow.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outputs {
    /// The QoS that the outputs offer.
    pub flow: Flow,
    /// The number of records.
    pub count: u32,
    /// The encoded records, as in a batch's body.
    pub records: Bytes,
}

impl Step {
    /// The flow of an output, unless its input or a QoS rule says otherwise.
    pub const FLOW: Flow = Flow {
        reliability: Reliability::ExactlyOnce,
        order: Order::Total,
        priority: Priority::NORMAL,
    };

    /// The number of output samples in the step.
    pub fn count(&self) -> u64 {
        self.outputs.iter().map(|run| u64::from(run.count)).sum()
    }

    /// The outputs as batches of `publisher`. Their sequence numbers run on from `sequence` across all the
    /// batches, rather than separately for each flow.
    pub fn batches(&self, publisher: PublisherId, mut sequence: u64) -> Vec<Batch> {
        let mut batches = Vec::with_capacity(self.outputs.len());
        for &Outputs { flow, count, ref records } in &self.outputs {
            let batch = Batch {
                publisher,
                flow,
                sequence,
                count,
                origin: self.origin,
                body: records.clone(),
            };
            sequence = batch.next_sequence();
            batches.push(batch);
        }
        batches
    }

    /// Checks a step of the durable subscription or group `name` against `limits`. Returns its outputs
    /// as batches, under a placeholder publisher id and numbered from 1.
    pub fn validate(&self, name: &str, limits: &Limits) -> Result<Vec<Batch>, Refusal> {
        let bytes = self.outputs.iter().map(|run| run.records.len()).sum::<usize>()
            + self.state.as_ref().map_or(0, Bytes::len)
            + self.keys.total_stored_bytes(name);
        // The bound lets the largest sample fit as a dead letter, beside a stage's largest state.
        let max = limits.payload_bytes + limits.payload_bytes / 2;
        if bytes > max + limits.attribute_bytes + limits.topic_bytes + Batch::FULL_BYTES
            || self.count() > Batch::MAX_SAMPLES.into()
        {
            return Err(Refusal::Refused(format!(
                "a step may have {} outputs, and {max} bytes in those, its keys and its state (one and a half times the setting limits.payload-bytes)",
                Batch::MAX_SAMPLES
            )));
        }
        let records = self.count() + u64::from(self.keys.count());
        if self.keys.count() > 0 && records > ChangedKeys::MAX_RECORDS.into() {
            return Err(Refusal::Refused(format!(
                "a step may have {} outputs and keys together, and this has {records}; take smaller steps",
                ChangedKeys::MAX_RECORDS
            )));
        }
        self.keys.validate(limits)?;
        if let Some(activity) = &self.activity
            && activity.copy.len() + activity.path.len() > MAX_ACTIVITY_BYTES
        {
            return Err(Refusal::Invalid(format!(
                "the names of a copy and its path may have {MAX_ACTIVITY_BYTES} bytes"
            )));
        }
        let batches = self.batches(PublisherId(0), 1);
        for batch in &batches {
            let checked = batch.check_up_to(usize::MAX, limits).map_err(String::from).flatten();
            checked.map_err(Refusal::Invalid)?;
            if !batch.flow.is_stored() {
                return Err(Refusal::Invalid("a step stores no best-effort output".into()));
            }
        }
        Ok(batches)
    }
}
