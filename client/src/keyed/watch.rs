//! [`Watch`]: a subscription to the topics of keys, whose samples are given as changes of those keys.

use std::future::{IntoFuture, poll_fn};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_core::Stream;
use tidings_client_core::unexpected_response;
use tidings_protocol::Stamp;
use tidings_protocol::access::BUCKET_PREFIX;
use tidings_protocol::keyed::{KeyChange, REMOVED_ATTRIBUTE, key_pattern, split_key_topic};
use tidings_protocol::wire::parse_interest;

use super::entry::Entry;
use crate::client::BoxFuture;
use crate::publish::DEFAULT_TIMEOUT;
use crate::{Client, Error, Event, Sample, Subscription};

/// The options of [`Bucket::watch`](crate::Bucket::watch).
///
/// Awaiting it gives the watch once it is confirmed. From then on it misses no change.
#[derive(Debug)]
#[must_use = "nothing happens until it is awaited"]
pub struct WatchOptions {
    client: Client,
    bucket: Arc<str>,
    pattern: String,
    filters: Vec<String>,
    is_changes_only: bool,
    timeout: Duration,
}

impl WatchOptions {
    pub(super) fn new(client: Client, bucket: Arc<str>, pattern: String) -> Self {
        let (filters, timeout) = (Vec::new(), DEFAULT_TIMEOUT);
        Self { client, bucket, pattern, filters, is_changes_only: false, timeout }
    }

    /// Takes only the puts that pass a filter, such as `speed > 30`, and of several filters all. Deletions
    /// and expiries pass any filter.
    pub fn filter(mut self, filter: impl Into<String>) -> Self {
        self.filters.push(filter.into());
        self
    }

    /// Leaves out the present values.
    pub fn changes_only(mut self) -> Self {
        self.is_changes_only = true;
        self
    }

    /// How long to wait for the confirmation. The default is 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    async fn open(self) -> Result<Watch, Error> {
        key_pattern(&self.bucket, &self.pattern)?;
        let topics = [BUCKET_PREFIX, &self.bucket, "/", &self.pattern].concat();
        let mut subscribe = self.client.subscribe(topics).timeout(self.timeout);
        let limits = self.client.handle().with_core(|core| *core.limits());
        for filter in &self.filters {
            // The filter is parsed alone first, so that an error is about the text that the user wrote.
            parse_interest(&["#".into()], Some(filter), &limits)?;
            subscribe =
                subscribe.filter(format!("({filter}) OR `{REMOVED_ATTRIBUTE}` IS NOT NULL"));
        }
        if !self.is_changes_only {
            subscribe = subscribe.retained();
        }
        Ok(Watch { subscription: Some(subscribe.await?) })
    }
}

impl IntoFuture for WatchOptions {
    type Output = Result<Watch, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.open())
    }
}

/// What a [`Watch`] yields.
#[derive(Debug)]
#[non_exhaustive]
pub enum WatchEvent {
    /// A key has this value: its present one when the watch began, or a new one.
    Put(Entry),
    /// A client has deleted a key.
    Deleted {
        /// The key, without its bucket.
        key: String,
        /// The stamp of the deletion.
        revision: Stamp,
    },
    /// A key's TTL has run out.
    Expired {
        /// The key, without its bucket.
        key: String,
        /// The stamp of the expiry.
        revision: Stamp,
    },
    /// News about the watch itself, such as a failover. No change has been missed.
    Other(Event),
}

impl WatchEvent {
    /// The error is for an event which means that changes may have been missed.
    fn from_event(event: Event) -> Result<Self, Error> {
        let has_missed = match &event {
            Event::Sample(sample) => return Self::from_sample(sample),
            Event::Gap(gap) => !gap.reason.is_best_effort(),
            Event::Skipped { .. } => true,
            _ => false,
        };
        if has_missed {
            return Err(Error::Failed(format!(
                "the watch may have missed changes ({event}); forget its keys, and watch again to get their present values"
            )));
        }
        Ok(Self::Other(event))
    }

    fn from_sample(sample: &Sample) -> Result<Self, Error> {
        let (_, key) = split_key_topic(sample.topic()).ok_or_else(unexpected_response)?;
        let (key, revision) = (key.to_owned(), sample.stamp().ok_or_else(unexpected_response)?);
        let attributes = sample.attributes();
        Ok(match KeyChange::of(&attributes) {
            KeyChange::Deleted => Self::Deleted { key, revision },
            KeyChange::Expired => Self::Expired { key, revision },
            KeyChange::Put { .. } => {
                // The copy lets the application keep the entry without keeping its whole batch.
                let value = Bytes::copy_from_slice(sample.payload());
                Self::Put(Entry::new(key, value, revision, &attributes))
            }
        })
    }
}

/// A stream of the changes to some keys of a bucket, in the order of their revisions. Dropping it
/// unsubscribes.
///
/// A watch that falls so far behind that history no longer has its next change ends with
/// [`Error::Failed`]. The application must then forget what it knew of the keys, and watch again.
#[derive(Debug)]
pub struct Watch {
    /// `None` once the watch has ended with an error.
    subscription: Option<Subscription>,
}

impl Watch {
    /// Waits for the next event. `None` after an error. It is safe to cancel.
    pub async fn next(&mut self) -> Option<Result<WatchEvent, Error>> {
        poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }
}

impl Stream for Watch {
    type Item = Result<WatchEvent, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        while let Some(subscription) = &mut self.subscription
            && let Some(event) = ready!(Pin::new(subscription).poll_next(context))
        {
            match event.and_then(WatchEvent::from_event) {
                // Only best-effort samples can be missing, and no key is one.
                Ok(WatchEvent::Other(Event::Gap(_))) => {}
                Ok(event) => return Poll::Ready(Some(Ok(event))),
                Err(error) => {
                    self.subscription = None;
                    return Poll::Ready(Some(Err(error)));
                }
            }
        }
        Poll::Ready(None)
    }
}
