//! [`Subscription`]: the stream through which the application takes samples and events from the
//! client's core.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_core::Stream;
use tidings_client_core::{Acknowledger, Item, KeyFollower, Request};
use tidings_protocol::wire::{Redriven, SkipReason};
use tidings_protocol::{
    CursorToken as Cursor, Order, Reliability, Requested, Stamp, SubscriptionId, Track,
};

use super::keyed_state::KeyedState;
use super::step::Step;
use crate::driver::Handle;
use crate::{Error, Event, Timestamp};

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
    ///
    /// If the group [moves to another member](Self::set_preference) first, the result is
    /// [`Error::Fenced`], the step may or may not have been stored, and the subscription goes on with
    /// [`Event::Standby`].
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

    /// What the last step had saved when this member joined, or at its latest [`Event::Active`] or
    /// [`Event::Standby`].
    pub fn state(&self) -> Option<Vec<u8>> {
        self.handle.with_core(|core| core.subscriptions.state(self.id)).map(Vec::from)
    }

    /// Loads and then follows the keys that steps have [stored](Step::set_key), for a durable
    /// subscription or any member of a standby group. Each call begins a load of its own.
    pub fn keyed_state(&self) -> Result<KeyedState, Error> {
        let follower = self.handle.with_core(|core| KeyFollower::new(core, self.id))?;
        Ok(KeyedState::new(self.handle.clone(), follower))
    }

    /// Says how much this member of a standby group wants to be the active one. The group goes to the
    /// live member with the highest preference, even while a member with a lower one is active. A member
    /// that has never set a preference has 0, and of equals the active member stays.
    ///
    /// Once any member has set a preference, even 0, a member that is replaced is not fenced for good.
    /// It gets [`Event::Standby`], and may become active again. What it had not committed is read again
    /// by the next active member.
    pub fn set_preference(&self, preference: u8) -> Result<(), Error> {
        self.handle.with_core(|core| core.subscriptions.set_preference(self.id, preference))
    }

    /// Switches on or off whether this member of a standby group [receives on
    /// standby](crate::Subscribe::hot). A standby that is switched on gets [`Event::Standby`] again, with
    /// a fresh [`state`](Self::state), and then the samples after the saved cursor. One that is switched
    /// off gets no further sample. An active member reads in any case.
    pub fn set_hot(&self, is_hot: bool) -> Result<(), Error> {
        self.handle.with_core(|core| core.subscriptions.set_hot(self.id, is_hot))
    }

    /// Gives this member of a standby group the id by which it is [ranked](Event::Ranked).
    pub(super) fn set_member_id(&self, member_id: String) -> Result<(), Error> {
        self.handle.with_core(|core| core.subscriptions.set_member_id(self.id, member_id))
    }

    /// Asks for [`Event::Reached`] once every stored sample that is stamped at or before `time` has been
    /// yielded. That comes soon after the cluster time passes `time`, even if nothing is published.
    ///
    /// The subscription must be in total order, and not in a shared group. A call replaces any earlier
    /// one that is still waiting. The request stands while a member is on standby and does not read.
    /// Samples with later stamps may come before the event.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client, window_end: Timestamp) -> Result<(), Error> {
    /// let orders = client.subscribe("orders/#").order(Order::Total).await?;
    /// orders.notify_at(window_end)?;
    /// # Ok(()) }
    /// ```
    pub fn notify_at(&self, time: impl Into<Timestamp>) -> Result<(), Error> {
        if self.order() != Order::Total {
            return Err(Error::Invalid("notify_at() needs a subscription in total order".into()));
        }
        self.handle.with_core(|core| core.subscriptions.notify_at(self.id, time.into()))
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
