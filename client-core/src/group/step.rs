//! A step as the application builds it, and its encoding for the wire.
//!
//! A step is outputs, state, keys and a cursor, which the group's home lane stores as one entry. The
//! library's `Step` wraps a [`StepDraft`], and `Core` encodes it.

use bytes::Bytes;
use tidings_protocol::access::Grant;
use tidings_protocol::wire::{Activity, ChangedKeys, Outputs, Step};
use tidings_protocol::{
    Attributes, Cursor, Flow, Limits, Order, Priority, Record, Reliability, Retention, Timestamp,
    encode_attributes,
};

use crate::error::Error;
use crate::publish::Draft;
use crate::sample::Delivered;

/// One sample that a step publishes.
#[derive(Clone, Debug)]
pub struct StepOutput {
    /// The topic to publish on.
    pub topic: String,
    /// The named values beside the payload.
    pub attributes: Attributes,
    /// The application's bytes.
    pub payload: Vec<u8>,
    /// The QoS that the output offers, before the operator's rules are applied.
    pub flow: Flow,
    /// The cluster time at which the output's lifespan ends. `None` if it never expires.
    pub expiry: Option<Timestamp>,
    /// Whether the output becomes its topic's retained value.
    pub is_retained: bool,
}

impl StepOutput {
    /// An output with the default QoS and no lifespan.
    pub fn new(topic: String, attributes: Attributes, payload: Vec<u8>) -> Self {
        Self { topic, attributes, payload, flow: Step::FLOW, expiry: None, is_retained: false }
    }

    /// Has the output offer this reliability, and the strongest order that goes with it.
    pub fn set_reliability(&mut self, reliability: Reliability) {
        self.flow.reliability = reliability;
        self.flow.order = if self.flow.is_stored() { Order::Total } else { Order::Publisher };
    }

    /// The output as a sample that is published at `time`. A raised priority, which it may have
    /// inherited from an input, is lowered to the user's limit.
    pub(crate) fn to_draft(&self, grant: &Grant, time: Timestamp) -> Draft<'_> {
        let mut flow = self.flow;
        if flow.priority > Priority::NORMAL {
            flow.priority = flow.priority.min(grant.quotas.priority.unwrap_or(Priority::HIGHEST));
        }
        Draft {
            topic: &self.topic,
            attributes: &self.attributes,
            payload: &self.payload,
            flow,
            lifespan: self.expiry.map(|expiry| expiry - time),
            retention: if self.is_retained { Retention::Retained } else { Retention::None },
            sequence: None,
        }
    }
}

/// A step as the application gave it.
#[derive(Clone, Debug, Default)]
pub struct StepDraft {
    /// The inputs that the step acknowledges.
    pub done: Vec<Delivered>,
    /// The samples that the step publishes, in order.
    pub outputs: Vec<StepOutput>,
    /// The state for the next holder. `None` leaves the saved state as it is.
    pub state: Option<Bytes>,
    /// Each key that the step changes with its new value, or `None` for a removal.
    pub keys: Vec<(String, Option<Vec<u8>>)>,
    /// For operators: the name of the path that the stage runs, and its number of workers.
    pub activity: Option<(String, u32)>,
}

/// The parts of a step that its holder supplies: its group's name, its fencing number, the serial
/// number of this save, and the cursor.
pub struct StepHeader {
    pub group: String,
    pub fence: u64,
    pub serial: u64,
    pub cursor: Cursor,
}

impl StepDraft {
    /// Builds and validates the step's message. `outputs` are the draft's outputs as published at
    /// `origin`, with the QoS rules applied. Best-effort ones are validated but left out.
    pub(crate) fn encode(
        &self,
        StepHeader { group, fence, serial, cursor }: StepHeader,
        outputs: &[Draft<'_>],
        origin: Timestamp,
        client_id: String,
        limits: &Limits,
    ) -> Result<Step, Error> {
        let activity = self.activity.clone();
        let keys = self.keys.iter().map(|(key, value)| (key.as_str(), value.as_deref()));
        let step = Step {
            fence,
            serial,
            cursor,
            outputs: encode_outputs(outputs, limits)?,
            origin,
            state: self.state.clone(),
            keys: ChangedKeys::encode(keys),
            activity: activity.map(|(path, workers)| Activity::new(client_id, path, workers)),
        };
        step.validate(&group, limits)?;
        Ok(step)
    }
}

/// Validates all the outputs and encodes those to be stored. Consecutive outputs of the same flow share
/// one `Outputs`.
fn encode_outputs(outputs: &[Draft<'_>], limits: &Limits) -> Result<Vec<Outputs>, Error> {
    let mut runs: Vec<(Flow, u32, Vec<u8>)> = Vec::new();
    for &Draft { topic, attributes, payload, flow, lifespan, retention, .. } in outputs {
        limits.check_payload(payload.len())?;
        let attributes = &encode_attributes(attributes, limits)?;
        if !flow.is_stored() {
            continue;
        }
        if runs.last().is_none_or(|(last_flow, ..)| *last_flow != flow) {
            runs.push((flow, 0, Vec::new()));
        }
        let (_, count, records) = runs.last_mut().expect("there is a run of this flow");
        let expires_after_us = lifespan.map(|span| span.as_micros().try_into().unwrap_or(u64::MAX));
        Record { topic, attributes, payload, expires_after_us, retention }.append_to(records);
        *count += 1;
    }
    let runs = runs.into_iter();
    Ok(runs
        .map(|(flow, count, records)| Outputs { flow, count, records: records.into() })
        .collect())
}
