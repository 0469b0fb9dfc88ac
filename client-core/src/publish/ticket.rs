//! How the caller of a publish learns the outcome. The samples of one batch share one slot.

use std::sync::Arc;

use tidings_protocol::keyed::WriteOutcome;
use tidings_protocol::{Flow, Stamp};
use tokio::sync::SetOnce;

use super::written::Written;
use crate::error::Error;

/// What is known of a batch that was not refused as a whole.
#[derive(Debug)]
pub enum Accepted {
    /// The stamp of the first sample, if the samples were stored.
    Samples(Option<Stamp>),
    /// The outcome of each keyed write, at the index of its ticket.
    Writes(Arc<[WriteOutcome]>),
}

/// Where a batch's outcome appears.
pub type OutcomeSlot = Arc<SetOnce<Result<Accepted, Error>>>;

/// A handle on the outcome of one published sample.
#[derive(Clone, Debug)]
pub struct Ticket {
    batch_outcome: OutcomeSlot,
    flow: Flow,
    index_in_batch: u32,
}

impl Ticket {
    pub(super) fn new(batch_outcome: OutcomeSlot, flow: Flow, index_in_batch: u32) -> Self {
        Self { batch_outcome, flow, index_in_batch }
    }

    /// The ticket of a sample whose sequence number an earlier process of the same named publisher has
    /// stored. Its outcome is success, with no stamp.
    pub(super) fn already_stored(flow: Flow) -> Self {
        Self::new(Arc::new(SetOnce::new_with(Some(Ok(Accepted::Samples(None))))), flow, 0)
    }

    pub(super) fn flow(&self) -> Flow {
        self.flow
    }

    /// The sample's index in the batch that has this outcome slot, if the sample is in that batch.
    pub(super) fn index_in(&self, batch_outcome: &OutcomeSlot) -> Option<u32> {
        Arc::ptr_eq(batch_outcome, &self.batch_outcome).then_some(self.index_in_batch)
    }

    /// The outcome, or `None` while it is not known. Only a stored sample has a stamp.
    pub fn outcome(&self) -> Option<Result<Option<Stamp>, Error>> {
        let own_stamp =
            |first: Stamp| Stamp::new(first.time().plus(self.index_in_batch), first.lane());
        Some(match self.batch_outcome.get()? {
            Ok(Accepted::Samples(first)) => Ok(first.map(own_stamp)),
            Ok(Accepted::Writes(_)) => Ok(None),
            Err(error) => Err(error.clone()),
        })
    }

    /// The details of the sample's [outcome](Self::outcome), which was a success with this `stamp`.
    pub fn details(&self, stamp: Option<Stamp>) -> Written {
        Written { stamp, is_duplicate: self.is_stored() && stamp.is_none(), ..Written::default() }
    }

    /// The outcome, for the ticket of a keyed write.
    pub(super) fn write_outcome(&self) -> Option<Result<&WriteOutcome, Error>> {
        Some(match self.batch_outcome.get()? {
            Ok(Accepted::Writes(outcomes)) => Ok(&outcomes[self.index_in_batch as usize]),
            Ok(Accepted::Samples(_)) => {
                Err(Error::OutcomeUnknown("the broker's answer does not fit the write".into()))
            }
            Err(error) => Err(error.clone()),
        })
    }

    /// Whether the sample's flow is a stored one, as opposed to best-effort. It says nothing of the
    /// outcome.
    pub fn is_stored(&self) -> bool {
        self.flow.is_stored()
    }

    /// Waits until the outcome is known.
    pub async fn settled(&self) {
        self.batch_outcome.wait().await;
    }
}
