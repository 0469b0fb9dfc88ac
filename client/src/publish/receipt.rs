//! [`Receipt`]: the outcome of a sample or a keyed write that has been queued.

use std::future::IntoFuture;
use std::sync::Arc;

use tidings_client_core::{Error, Ticket, WriteTicket, Written};
use tidings_protocol::{Moment, Stamp};

use crate::client::BoxFuture;
use crate::driver::Handle;

/// What a receipt is for.
#[derive(Debug)]
pub(super) enum Awaited {
    Sample(Ticket),
    Write(WriteTicket),
}

/// The outcome of a sample or a write that is on its way. Await it as you would the
/// [`Publish`](crate::Publish). For a put, the stamp is the key's revision.
#[derive(Debug)]
pub struct Receipt {
    handle: Arc<Handle>,
    awaited: Awaited,
    /// When the publish call's timeout runs out.
    deadline: Moment,
}

impl Receipt {
    pub(super) fn new(handle: Arc<Handle>, awaited: Awaited, deadline: Moment) -> Self {
        Self { handle, awaited, deadline }
    }

    /// The outcome, if it is known already.
    pub fn outcome(&self) -> Option<Result<Option<Stamp>, Error>> {
        match &self.awaited {
            Awaited::Sample(ticket) => ticket.outcome(),
            Awaited::Write(ticket) => Some(ticket.outcome()?.map(|written| written.stamp)),
        }
    }

    /// Waits until the outcome is known or the timeout has run out. It is safe to cancel.
    pub async fn ready(&self) {
        let settled = async {
            match &self.awaited {
                Awaited::Sample(ticket) => ticket.settled().await,
                Awaited::Write(ticket) => ticket.settled().await,
            }
        };
        self.handle.wait_until(settled, self.deadline).await;
    }

    /// Stops waiting, and returns the outcome if it is known. A keyed write, or an anonymous publisher's
    /// sample, that has not been sent is withdrawn, and so is known not to be stored. Any other gives
    /// `Error::OutcomeUnknown`.
    pub fn give_up(self) -> Result<Option<Stamp>, Error> {
        self.give_up_written().map(|written| written.stamp)
    }

    /// Like [`give_up`](Self::give_up), but with the details that [`written`](Self::written) gives.
    pub fn give_up_written(self) -> Result<Written, Error> {
        self.stop_waiting()
    }

    fn stop_waiting(&self) -> Result<Written, Error> {
        match &self.awaited {
            Awaited::Sample(ticket) => {
                let give_up = || self.handle.with_core(|core| core.give_up(ticket));
                ticket.outcome().unwrap_or_else(give_up).map(|stamp| ticket.details(stamp))
            }
            Awaited::Write(ticket) => {
                let give_up = || self.handle.with_core(|core| core.give_up_write(ticket));
                ticket.outcome().unwrap_or_else(give_up)
            }
        }
    }

    /// Waits as awaiting the receipt does, and gives the details: whether the sample was a duplicate, and
    /// the name and due time of a schedule.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let receipt = client.publish("payments").payload("9.99").id("payment-42").send().await?;
    /// if receipt.written().await?.is_duplicate {
    ///     println!("paid already");
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn written(self) -> Result<Written, Error> {
        self.ready().await;
        self.stop_waiting()
    }

    /// Like [`written`](Self::written), but also gives the stamp of each action of a keyed write.
    pub(crate) async fn written_with_stamps(self) -> Result<(Written, Vec<Stamp>), Error> {
        self.ready().await;
        let written = self.stop_waiting()?;
        let stamps = match (&self.awaited, written.stamp) {
            (Awaited::Write(ticket), Some(first)) => ticket.stamps(first).collect(),
            (_, stamp) => Vec::from_iter(stamp),
        };
        Ok((written, stamps))
    }
}

impl IntoFuture for Receipt {
    type Output = Result<Option<Stamp>, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async {
            self.ready().await;
            self.give_up()
        })
    }
}
