//! Subscribing.

use std::collections::BTreeMap;
use std::future::{IntoFuture, poll_fn};
use std::pin::Pin;
use std::str::FromStr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_core::Stream;
use tidings_protocol::wire::{SkipReason, Start, Until};
use tidings_protocol::{
    Cursor, Order, Reliability, Requested, Stamp, SubscriptionId, Timestamp, Track,
};

use crate::client::BoxFuture;
use crate::core::{Item, Request};
use crate::driver::Handle;
use crate::{Client, Error, Event, Sample};

/// A place to resume after. It parses from the text of either kind.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum After {
    /// Everything stamped later. Use a last execution timestamp, not a sample's own stamp.
    Stamp(Stamp),
    /// Exactly what was not yet done.
    Cursor(Cursor),
}

impl From<Stamp> for After {
    fn from(stamp: Stamp) -> Self {
        Self::Stamp(stamp)
    }
}

impl From<Cursor> for After {
    fn from(cursor: Cursor) -> Self {
        Self::Cursor(cursor)
    }
}

impl FromStr for After {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim_start().starts_with(|first: char| first.is_ascii_digit()) {
            true => text.parse().map(Self::Stamp).map_err(|e| Error::Invalid(e.to_string())),
            false => text.parse().map(Self::Cursor).map_err(|e| Error::Invalid(e.to_string())),
        }
    }
}

/// The options of [`Client::subscribe`].
///
/// Awaiting it gives the subscription once it is confirmed. From then on it gets every matching
/// reliable sample that is published.
#[derive(Debug)]
#[must_use = "nothing happens until it is awaited or opened"]
pub struct Subscribe<'a> {
    client: &'a Client,
    request: Request,
    starts: u8,
    explicit_ack: bool,
    timeout: Duration,
}

impl<'a> Subscribe<'a> {
    pub(crate) fn new(client: &'a Client, pattern: String) -> Self {
        let (request, timeout) = (Request::new(vec![pattern]), Duration::from_secs(30));
        Self { client, request, starts: 0, explicit_ack: false, timeout }
    }

    /// Adds a pattern. A sample that matches several arrives once.
    pub fn pattern(mut self, pattern: impl Into<String>) -> Self {
        self.request.patterns.push(pattern.into());
        self
    }

    /// Takes only the samples of which this is true, such as `mag >= 4.5 AND net = 'ak'`.
    pub fn filter(mut self, filter: impl Into<String>) -> Self {
        self.request.filter = Some(filter.into());
        self
    }

    /// The most reliability that is wanted. Under best-effort, a subscriber that cannot keep up
    /// skips samples, with a count, where it would otherwise read them from history.
    pub fn reliability(mut self, reliability: Reliability) -> Self {
        self.request.qos.reliability = Some(reliability);
        self
    }

    /// The most order that is wanted. The default is publisher order.
    pub fn order(mut self, order: Order) -> Self {
        self.request.qos.order = Some(order);
        self
    }

    /// Withholds, with a count, samples that offer less reliability or order than was set here.
    pub fn strict(mut self) -> Self {
        self.request.qos.strict = true;
        self
    }

    /// Skips, with a count, samples that were published longer ago than this.
    pub fn freshness(mut self, freshness: Duration) -> Self {
        self.request.qos.freshness = Some(freshness);
        self
    }

    /// Yields [`Event::DeadlineMissed`] when a topic that was seen stays silent this long.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.request.qos.deadline = Some(deadline);
        self
    }

    /// At most one sample for each topic in this time. The newest wins, and the last is never lost.
    pub fn min_interval(mut self, interval: Duration) -> Self {
        self.request.qos.min_interval = Some(interval);
        self
    }

    /// When behind, skips to the newest sample of each topic that has been received.
    pub fn latest_only(mut self) -> Self {
        self.request.qos.latest_only = true;
        self
    }

    /// Asks that this share of samples, such as 0.99, arrive within `bound` of their publish call.
    /// It is refused if measured delays are longer, and yields [`Event::BudgetBroken`] if they become so.
    pub fn latency_budget(mut self, bound: Duration, probability: f64) -> Self {
        self.request.qos.latency_budget = Some((bound, probability));
        self
    }

    /// Begins with the history stamped at or after `time`. [`Timestamp::START`] is all of it.
    pub fn since(mut self, time: impl Into<Timestamp>) -> Self {
        self.request.start = Start::Since(time.into());
        self.starts = self.starts.saturating_add(1);
        self
    }

    /// Begins with the history after a cursor or a stamp.
    pub fn after(mut self, place: impl Into<After>) -> Self {
        match place.into() {
            After::Stamp(stamp) => self.request.start = Start::AfterStamp(stamp),
            After::Cursor(cursor) => self.request.cursor = Some(cursor),
        }
        self.starts = self.starts.saturating_add(1);
        self
    }

    /// Ends after the samples stamped at or before `time`, which may lie ahead.
    pub fn until(mut self, time: impl Into<Timestamp>) -> Self {
        self.request.until = Until::Time(time.into());
        self
    }

    /// Ends after the samples that were acknowledged before this request.
    pub fn until_now(mut self) -> Self {
        self.request.until = Until::Now;
        self
    }

    /// A sample is executed when [`Sample::ack`] says so, rather than when the next is asked for.
    pub fn explicit_ack(mut self) -> Self {
        self.explicit_ack = true;
        self
    }

    /// Delivery pauses while this many samples are unacknowledged. The default is 4,096, or
    /// 65,536 under conflation, where it also counts those that wait out their interval.
    pub fn max_unacked(mut self, count: usize) -> Self {
        self.request.most_open = Some(count);
        self
    }

    /// How many bytes of each priority the broker may send ahead. The default is 4 MiB.
    pub fn window_bytes(mut self, bytes: u32) -> Self {
        self.request.window_bytes = bytes;
        self
    }

    /// How long awaiting it waits for the confirmation. The default is 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Sends the request without waiting. The subscription then yields [`Event::Subscribed`], and
    /// before that any reason why it must wait.
    pub fn open(self) -> Result<Subscription, Error> {
        if self.starts > 1 {
            return Err(Error::Invalid("a subscription takes one since() or after()".into()));
        }
        let (handle, explicit_ack) = (self.client.handle.clone(), self.explicit_ack);
        let qos = self.request.qos;
        let id = handle.with(|state| state.core.subscribe(self.request))?;
        Ok(Subscription { handle, id, qos, explicit_ack, in_hand: None, has_ended: false })
    }

    async fn confirm(self) -> Result<Subscription, Error> {
        let (timeout, mut subscription) = (self.timeout, self.open()?);
        let mut cause = "no broker answered".to_owned();
        let confirmed = async {
            loop {
                match subscription.next().await.ok_or_else(Error::closed)?? {
                    Event::Subscribed => return Ok(()),
                    news => cause = news.to_string(),
                }
            }
        };
        match tokio::time::timeout(timeout, confirmed).await {
            Ok(confirmed) => confirmed.map(|()| subscription),
            Err(_) => Err(Error::Unreachable(format!("not subscribed in time: {cause}"))),
        }
    }
}

impl<'a> IntoFuture for Subscribe<'a> {
    type Output = Result<Subscription, Error>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.confirm())
    }
}

/// A stream of samples and news. It ends after an error or at its `until`. Dropping it unsubscribes.
#[derive(Debug)]
pub struct Subscription {
    handle: Arc<Handle>,
    id: SubscriptionId,
    qos: Requested,
    explicit_ack: bool,
    /// The sample that asking for the next one acknowledges.
    in_hand: Option<(Stamp, Track)>,
    has_ended: bool,
}

impl Subscription {
    /// Waits for the next event. It is safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Event, Error>> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    /// The reliability that was granted. A sample that offers less is delivered with less.
    pub fn reliability(&self) -> Reliability {
        self.qos.reliability()
    }

    /// The order that was granted. A sample that offers less is delivered with less.
    pub fn order(&self) -> Order {
        self.qos.order()
    }

    /// How many matching samples have been skipped so far, by reason.
    pub fn skipped(&self) -> BTreeMap<SkipReason, u64> {
        self.handle.with(|state| state.core.skipped(self.id))
    }

    /// What has been executed so far. `None` until the subscription is confirmed.
    pub fn cursor(&self) -> Option<Cursor> {
        self.handle.with(|state| state.core.cursor(self.id))
    }
}

impl Stream for Subscription {
    type Item = Result<Event, Error>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { handle, id, explicit_ack, in_hand, has_ended, .. } = self.get_mut();
        if *has_ended {
            return Poll::Ready(None);
        }
        // A long backlog must not keep the connection's own task from running.
        let budget = std::task::ready!(tokio::task::coop::poll_proceed(context));
        let item = handle.with(|state| {
            if let Some((stamp, track)) = in_hand.take() {
                state.core.acknowledge(*id, stamp, track);
            }
            let closed = state.is_closed.then(|| Item::End(Err(Error::closed())));
            let item = closed.or_else(|| state.core.next(*id, || handle.clock.moment()));
            if item.is_none() {
                state.wakers.insert(*id, context.waker().clone());
            }
            item
        });
        let Some(item) = item else { return Poll::Pending };
        budget.made_progress();
        Poll::Ready(match item {
            Item::Sample(handed) => {
                *in_hand = handed.stamp.filter(|_| !*explicit_ack).zip(Some(handed.track));
                let subscription = explicit_ack.then(|| (handle.clone(), *id));
                Some(Ok(Event::Sample(Sample { handed, subscription })))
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
        self.handle.with(|state| {
            state.wakers.remove(&self.id);
            state.core.unsubscribe(self.id);
        });
    }
}
