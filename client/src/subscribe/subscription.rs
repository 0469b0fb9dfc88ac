//! [`Subscription`]: the stream through which the application takes samples and events from the
//! client's core.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_core::Stream;
use tidings_client_core::{Acknowledger, Item, Request};
use tidings_protocol::wire::{Redriven, SkipReason};
use tidings_protocol::{
    CursorToken as Cursor, Order, Reliability, Requested, Stamp, SubscriptionId, Track,
};

use super::step::Step;
use crate::driver::Handle;
use crate::{Error, Event};

/// A stream of samples and other events. It ends after an error or at its `until`. Dropping it
/// unsubscribes.
#[derive(Debug)]
pub struct Subscription {
    handle: Arc<Handle>,
    id: SubscriptionId,
    /// The most QoS that samples are delivered with.
    granted: Requested,
    explicit_ack: bool,
    /// The last sample that was yielded, which is acknowledged when the next item is asked for.
    /// It stays `None` under explicit acknowledgement.
    to_acknowledge: Option<(Stamp, Track)>,
    has_ended: bool,
}

impl Subscription {
    /// Opens a subscription in the core, without waiting for its confirmation. `granted` is the QoS to
    /// report to the application. Without `explicit_ack`, each sample is acknowledged when the next
    /// item is asked for.
    pub(crate) fn open(
        handle: &Arc<Handle>,
        request: Request,
        granted: Requested,
        explicit_ack: bool,
    ) -> Result<Self, Error> {
        let id = handle.with_core(|core| core.subscribe(request))?;
        Ok(Self {
            handle: handle.clone(),
            id,
            granted,
            explicit_ack,
            to_acknowledge: None,
            has_ended: false,
        })
    }

    /// Ends the subscription. For a durable subscription or group, the call first waits until every
    /// acknowledgement has been saved, and the other members get the remaining samples at once.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let jobs = client.subscribe("jobs/#").group("workers").await?;
    /// jobs.close().await?;
    /// # Ok(()) }
    /// ```
    pub async fn close(self) -> Result<(), Error> {
        match self.handle.with_core(|core| core.subscriptions.leave(self.id)) {
            Some(pending) => self.handle.confirmed(self.id, pending).await,
            None => Ok(()),
        }
    }

    /// Stores a step, for the holder of a durable subscription or the active member of a standby
    /// group. A holder that has been fenced stores nothing.
    ///
    /// The step is on its way once this is called, and the future only waits for it, for as long as
    /// that takes. Samples may be read meanwhile, but the next step must wait.
    pub fn commit(&self, step: &Step) -> impl Future<Output = Result<(), Error>> + use<> {
        let handle = self.handle.clone();
        let id = self.id;
        let begun = handle.with_core(|core| core.step(id, step.draft(), handle.now()));
        async move {
            let (pending, best_effort) = begun?;
            handle.confirmed(id, pending).await?;
            for output in &best_effort {
                handle.publish_when_ready(|core| core.publish_output(output, handle.now())).await?;
            }
            Ok(())
        }
    }

    /// What the last step had saved when this member joined, or when it became
    /// [active](Event::Active).
    pub fn state(&self) -> Option<Vec<u8>> {
        self.handle.with_core(|core| core.subscriptions.state(self.id)).map(Vec::from)
    }

    /// Whether the durable subscription or group existed already. The subscription then goes on
    /// from the saved cursor, and any start that was asked for does not apply.
    pub fn is_resumed(&self) -> bool {
        self.handle.with_core(|core| core.subscriptions.is_resumed(self.id))
    }

    /// What the redrive that ran as this subscription has done, once it has ended.
    pub(crate) fn redriven(&self) -> Option<Redriven> {
        self.handle.with_core(|core| core.subscriptions.redriven(self.id))
    }

    /// Waits for the next event. It is safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Event, Error>> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    /// The reliability that was granted. A sample that offers less is delivered with less.
    pub fn reliability(&self) -> Reliability {
        self.granted.reliability()
    }

    /// The order that was granted. A sample that offers less is delivered with less.
    pub fn order(&self) -> Order {
        self.granted.order()
    }

    /// How many matching samples have been skipped so far, by reason.
    pub fn skipped(&self) -> BTreeMap<SkipReason, u64> {
        self.handle.with_core(|core| core.subscriptions.skipped(self.id))
    }

    /// The cursor of the samples that the application has finished. `None` until the subscription is
    /// confirmed, in a shared group, and while on standby.
    pub fn cursor(&self) -> Option<Cursor> {
        self.handle.with_core(|core| core.subscriptions.cursor(self.id)).map(Into::into)
    }
}

impl Stream for Subscription {
    type Item = Result<Event, Error>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { handle, id, explicit_ack, to_acknowledge, has_ended, .. } = self.get_mut();
        if *has_ended {
            return Poll::Ready(None);
        }
        // A long backlog must not keep the connection's own task from running.
        let budget = std::task::ready!(tokio::task::coop::poll_proceed(context));
        let Some(item) = handle.next_item(*id, to_acknowledge.take(), context.waker()) else {
            return Poll::Pending;
        };
        budget.made_progress();
        Poll::Ready(match item {
            Item::Sample(delivered) if *explicit_ack => {
                let acknowledger: Arc<dyn Acknowledger> = handle.clone();
                Some(Ok(Event::Sample(delivered.into_sample(Some((acknowledger, *id))))))
            }
            Item::Sample(delivered) => {
                *to_acknowledge = delivered.stamp.map(|stamp| (stamp, delivered.track));
                Some(Ok(Event::Sample(delivered.into_sample(None))))
            }
            Item::Event(event) => Some(Ok(event)),
            Item::End(end) => {
                *has_ended = true;
                end.err().map(Err)
            }
        })
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.handle.unsubscribe(self.id);
    }
}
