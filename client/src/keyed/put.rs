//! The builders of [`Bucket::put`](crate::Bucket::put) and [`Bucket::delete`](crate::Bucket::delete).

use std::borrow::Cow;
use std::future::IntoFuture;
use std::sync::Arc;
use std::time::Duration;

use tidings_client_core::{Error, unexpected_response};
use tidings_protocol::keyed::{Action, Condition, Write};
use tidings_protocol::{Attributes, Limits, Stamp, Value, encode_attributes};

use crate::client::BoxFuture;
use crate::driver::Handle;
use crate::publish::{DEFAULT_TIMEOUT, Receipt, queue_write};

/// The key that is to be written, and the options that a put and a delete share.
#[derive(Debug)]
pub(super) struct Target {
    pub handle: Arc<Handle>,
    /// The key's topic, or what is wrong with the key.
    topic: Result<String, Error>,
    /// The revision that the key must have. `Some(None)` asks that it is absent.
    pub expected: Option<Option<Stamp>>,
    id: Option<String>,
    timeout: Duration,
}

impl Target {
    pub fn new(handle: Arc<Handle>, topic: Result<String, Error>) -> Self {
        Self { handle, topic, expected: None, id: None, timeout: DEFAULT_TIMEOUT }
    }

    /// The write with the key's id and condition, and the action, if any, that `action` makes of its topic.
    pub fn to_write<'a>(
        &'a self,
        action: impl FnOnce(Cow<'a, str>) -> Option<Action<'a>>,
    ) -> Result<Write<'a>, Error> {
        let topic = self.topic.as_deref().map_err(Error::clone)?;
        let condition = |expected| Condition { topic: topic.into(), expected };
        Ok(Write {
            ids: Vec::from_iter(self.id.as_deref().map(Into::into)),
            conditions: Vec::from_iter(self.expected.map(condition)),
            actions: Vec::from_iter(action(topic.into())),
        })
    }
}

/// A new value for one key.
///
/// Awaiting it gives the key's new revision once the value is stored. To keep many puts in flight, use
/// [`send`](Self::send).
#[derive(Debug)]
#[must_use = "nothing is written until it is awaited or sent"]
pub struct Put {
    target: Target,
    value: Vec<u8>,
    attributes: Attributes,
    ttl: Option<Duration>,
}

impl Put {
    pub(super) fn new(target: Target, value: Vec<u8>) -> Self {
        Self { target, value, attributes: Attributes::default(), ttl: None }
    }

    /// Stores the value only if the key has this revision, which makes the put a compare-and-set.
    /// Otherwise the error is [`Error::Conflict`], with the revision that the key has.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(stock: Bucket, entry: Entry) -> Result<(), Error> {
    /// let left = entry.json::<u32>()? - 1;
    /// match stock.put_json("apples", &left)?.if_revision(entry.revision).await {
    ///     Err(Error::Conflict(_)) => println!("someone else was first"),
    ///     other => println!("stored as {}", other?),
    /// }
    /// # Ok(()) }
    /// ```
    pub fn if_revision(mut self, revision: Stamp) -> Self {
        self.target.expected = Some(Some(revision));
        self
    }

    /// Stores the value only if the key is absent. This replaces any [`if_revision`](Self::if_revision).
    pub fn if_absent(mut self) -> Self {
        self.target.expected = Some(None);
        self
    }

    /// The key expires this long after it is stored, unless it is written again. With
    /// [`if_absent`](Self::if_absent) that gives a lock, whose revision is its fencing number.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(locks: Bucket) -> Result<(), Error> {
    /// let lease = std::time::Duration::from_secs(30);
    /// let held = locks.put("backup", "host-1").if_absent().ttl(lease).await?;
    /// let renewed = locks.put("backup", "host-1").if_revision(held).ttl(lease).await?;
    /// locks.delete("backup").if_revision(renewed).await?;
    /// # Ok(()) }
    /// ```
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.ttl = Some(ttl);
        self
    }

    /// Makes the put safe to repeat, as [`Publish::id`](crate::Publish::id) does for a sample. A repeat
    /// stores nothing and gives the first revision, even though its condition no longer holds.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.target.id = Some(id.into());
        self
    }

    /// Adds a named value beside the value, which the filters of watchers can test.
    pub fn attribute(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.attributes.insert(name, value);
        self
    }

    /// How long to wait for room in the buffer and for the outcome, together. The default is 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.target.timeout = timeout;
        self
    }

    pub(super) fn handle(&self) -> &Arc<Handle> {
        &self.target.handle
    }

    pub(super) fn to_write(&self) -> Result<Write<'_>, Error> {
        // The core checks the attributes against the cluster's own limits.
        let attributes = encode_attributes(&self.attributes, &Limits::CEILING)?.into();
        let (value, ttl) = (self.value.as_slice().into(), self.ttl);
        self.target.to_write(|topic| Some(Action::Put { topic, attributes, value, ttl }))
    }

    /// Queues the put, as [`Publish::send`](crate::Publish::send) does a sample. A client's puts and deletes
    /// in one bucket are stored in the order in which they were queued.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(squares: Bucket) -> Result<(), Error> {
    /// let mut receipts = Vec::new();
    /// for number in 0..1000 {
    ///     receipts.push(squares.put_json(number.to_string(), &(number * number))?.send().await?);
    /// }
    /// for receipt in receipts {
    ///     receipt.await?;
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn send(self) -> Result<Receipt, Error> {
        queue_write(self.handle(), &self.to_write()?, self.target.timeout).await
    }
}

impl IntoFuture for Put {
    type Output = Result<Stamp, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async {
            self.send().await?.written().await?.stamp.ok_or_else(unexpected_response)
        })
    }
}

/// The deletion of one key. Awaiting it gives the stamp of the deletion, or `None` if the key was absent.
#[derive(Debug)]
#[must_use = "nothing is deleted until it is awaited or sent"]
pub struct Delete {
    target: Target,
}

impl Delete {
    pub(super) fn new(target: Target) -> Self {
        Self { target }
    }

    /// Deletes the key only if it has this revision. Otherwise the error is [`Error::Conflict`].
    pub fn if_revision(mut self, revision: Stamp) -> Self {
        self.target.expected = Some(Some(revision));
        self
    }

    /// Makes the deletion safe to repeat, as [`Put::id`] does a put. The id is remembered only if the key
    /// was there to delete.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.target.id = Some(id.into());
        self
    }

    /// How long to wait for room in the buffer and for the outcome, together. The default is 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.target.timeout = timeout;
        self
    }

    pub(super) fn handle(&self) -> &Arc<Handle> {
        &self.target.handle
    }

    pub(super) fn to_write(&self) -> Result<Write<'_>, Error> {
        self.target.to_write(|topic| Some(Action::Delete(topic)))
    }

    /// Queues the deletion, as [`Put::send`] does a put.
    pub async fn send(self) -> Result<Receipt, Error> {
        queue_write(self.handle(), &self.to_write()?, self.target.timeout).await
    }
}

impl IntoFuture for Delete {
    type Output = Result<Option<Stamp>, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { Ok(self.send().await?.written().await?.stamp) })
    }
}
