//! A sample that a subscription delivered.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use tidings_protocol::{
    Attributes, Cursor, Order, Priority, PublisherId, Reliability, Stamp, SubscriptionId,
};

use crate::Error;
use crate::core::Handed;
use crate::driver::Handle;

/// A delivered sample. It shares the memory of the batch that it came in.
#[derive(Clone, Debug)]
pub struct Sample {
    pub(crate) handed: Handed,
    /// Only under explicit acknowledgement.
    pub(crate) subscription: Option<(Arc<Handle>, SubscriptionId)>,
}

impl Sample {
    /// The topic that it was published to.
    pub fn topic(&self) -> &str {
        self.handed.record().topic
    }

    /// Its bytes.
    pub fn payload(&self) -> &[u8] {
        self.handed.record().payload
    }

    /// Reads the payload as JSON.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_slice(self.payload())
            .map_err(|error| Error::Invalid(format!("bad payload on {:?}: {error}", self.topic())))
    }

    /// Decodes its attributes.
    pub fn attributes(&self) -> Attributes {
        Attributes::decode(self.handed.record().attributes).unwrap_or_default()
    }

    /// When and where it was stored. `None` for a sample that was published best-effort.
    pub fn stamp(&self) -> Option<Stamp> {
        self.handed.stamp
    }

    /// Who published it.
    pub fn publisher(&self) -> PublisherId {
        self.handed.publisher
    }

    /// Its number, from 1, among its publisher's samples of the same reliability, order and priority.
    pub fn sequence(&self) -> u64 {
        self.handed.sequence
    }

    /// The weaker of what it offered and what the subscription requested.
    pub fn reliability(&self) -> Reliability {
        self.handed.reliability
    }

    /// The weaker of the order that it offered and the order that the subscription requested.
    pub fn order(&self) -> Order {
        self.handed.order
    }

    /// The priority that it was published with.
    pub fn priority(&self) -> Priority {
        self.handed.priority
    }

    /// The cursor as it will be once this sample is done: what was acknowledged when it was handed
    /// over, and itself.
    ///
    /// A side effect happens exactly once only if it is saved in one transaction with this.
    pub fn cursor(&self) -> Cursor {
        self.handed.cursor()
    }

    /// Marks it as executed, under [`explicit_ack`](crate::Subscribe::explicit_ack). Samples may be
    /// acknowledged in any order, and more than once.
    pub async fn ack(&self) -> Result<(), Error> {
        let Some((handle, id)) = &self.subscription else {
            let problem = "the subscription acknowledges by itself; subscribe with explicit_ack()";
            return Err(Error::Invalid(problem.into()));
        };
        if let Some(stamp) = self.stamp() {
            handle.with(|state| state.core.acknowledge(*id, stamp, self.handed.track));
        }
        Ok(())
    }
}
