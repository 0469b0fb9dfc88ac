//! How a `Sample` reaches the running client to be acknowledged.
//!
//! The client library implements [`Acknowledger`], so this crate need not know of its driver.

use std::fmt::Debug;
use std::pin::Pin;

use tidings_protocol::SubscriptionId;
use tidings_protocol::wire::WorkRefusal;

use super::received::Delivered;
use crate::error::Error;

/// Something that a group member has sent, and that its group coordinator has yet to confirm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PendingConfirmation {
    /// A save of the holder's cursor. Saves are numbered in order, and a later save confirms this one
    /// too.
    Serial(u64),
    /// The acknowledgement or refusal of a shared group's sample, by the number of its assignment.
    Ticket(u64),
    /// The member's leaving, with the saving of all its acknowledgements.
    Leaving,
}

/// The running client that delivered a sample, through which the sample is acknowledged.
pub trait Acknowledger: Debug + Send + Sync {
    /// Marks the sample as executed, or as refused if there is a `refusal`. Returns the
    /// confirmation to wait for, if one will come.
    fn settle(
        &self,
        id: SubscriptionId,
        sample: &Delivered,
        refusal: Option<WorkRefusal>,
    ) -> Result<Option<PendingConfirmation>, Error>;

    /// Waits for a confirmation that [`settle`](Self::settle) returned.
    fn confirmation(
        &self,
        id: SubscriptionId,
        pending: PendingConfirmation,
    ) -> Pin<Box<dyn Future<Output = Result<(), Error>> + Send + '_>>;

    /// Has the ack timeout of a shared group's sample restarted.
    fn still_working(&self, id: SubscriptionId, sample: &Delivered) -> Result<(), Error>;

    /// Gives a sample back to its shared group without using up one of the sample's attempts.
    fn return_unstarted(&self, id: SubscriptionId, sample: &Delivered);
}
