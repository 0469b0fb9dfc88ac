//! [`Client::transaction`] and its builder, which joins samples, puts and deletes into one atomic write.

use std::future::IntoFuture;
use std::sync::Arc;
use std::time::Duration;

use tidings_protocol::keyed::Write;

use super::bucket::Bucket;
use super::put::{Delete, Put, Target};
use crate::client::BoxFuture;
use crate::driver::Handle;
use crate::publish::{DEFAULT_TIMEOUT, queue_write};
use crate::{Client, Error, Publish, Stamp};

impl Client {
    /// Begins a transaction: samples on any topics and writes to the keys of one bucket, of which all are
    /// stored or none. Add them, then `.await`.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client, shop: Bucket, stock: Entry) -> Result<(), Error> {
    /// let left = stock.json::<u32>()? - 1;
    /// client
    ///     .transaction()
    ///     .put(shop.put("orders/42", "1 apple").if_absent())
    ///     .put(shop.put_json("stock/apples", &left)?.if_revision(stock.revision))
    ///     .publish(client.publish("orders/placed").payload("42"))
    ///     .await?;
    /// # Ok(()) }
    /// ```
    pub fn transaction(&self) -> Transaction<'_> {
        Transaction { client: self, parts: Vec::new(), id: None, timeout: DEFAULT_TIMEOUT }
    }
}

#[derive(Debug)]
enum Part<'a> {
    Publish(Publish<'a>),
    Put(Put),
    Delete(Delete),
    Check(Target),
}

impl Part<'_> {
    /// The write that the part would be alone. `handle` is that of the transaction's client.
    fn to_write(&self, handle: &Arc<Handle>) -> Result<Write<'_>, Error> {
        let (own_handle, write) = match self {
            Self::Publish(publish) if publish.is_schedule() => {
                return Err(Error::Invalid(
                    "a schedule cannot be in an atomic batch or transaction; publish it by itself"
                        .into(),
                ));
            }
            Self::Publish(publish) => (publish.handle(), publish.to_write()),
            Self::Put(put) => (put.handle(), put.to_write()),
            Self::Delete(delete) => (delete.handle(), delete.to_write()),
            Self::Check(target) => (&target.handle, target.to_write(|_| None)),
        };
        if !Arc::ptr_eq(own_handle, handle) {
            return Err(Error::Invalid(
                "every part of a transaction must come from the transaction's own client".into(),
            ));
        }
        write
    }
}

/// Samples and writes to keys that are stored together, if all their conditions hold.
///
/// The conditions are judged before any part takes effect. They may be on the keys of one bucket, or else
/// there may be one [`if_last`](Publish::if_last). The payloads together must be within the payload limit.
/// Only the transaction's own [`timeout`](Self::timeout) applies, and not those of its parts.
#[derive(Debug)]
#[must_use = "nothing is written until it is awaited"]
pub struct Transaction<'a> {
    client: &'a Client,
    parts: Vec<Part<'a>>,
    id: Option<String>,
    timeout: Duration,
}

/// The outcome of a transaction that is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Committed {
    /// The stamp of each sample, put and delete, in the order in which they were added. It is empty if the
    /// transaction only deleted one key, and that was absent.
    pub stamps: Vec<Stamp>,
    /// True if nothing was stored now, because the transaction was stored before under its id. The stamps
    /// are then those of the first time.
    pub is_duplicate: bool,
}

impl<'a> Transaction<'a> {
    /// Adds a sample, which may be neither best-effort nor scheduled.
    pub fn publish(mut self, publish: Publish<'a>) -> Self {
        self.parts.push(Part::Publish(publish));
        self
    }

    /// Adds a put, with its condition if it has one.
    pub fn put(mut self, put: Put) -> Self {
        self.parts.push(Part::Put(put));
        self
    }

    /// Adds a deletion, with its condition if it has one.
    pub fn delete(mut self, delete: Delete) -> Self {
        self.parts.push(Part::Delete(delete));
        self
    }

    /// Adds the condition that a key has this revision, or with `None` that it is absent. The key is not
    /// written.
    pub fn check(mut self, bucket: &Bucket, key: impl AsRef<str>, revision: Option<Stamp>) -> Self {
        let mut target = bucket.target(key.as_ref());
        target.expected = Some(revision);
        self.parts.push(Part::Check(target));
        self
    }

    /// Makes the transaction safe to repeat, as [`Publish::id`] does for one sample. A repeat must have the
    /// same parts in the same order. One that has them in another order is refused. The id counts
    /// for the written key that sorts first, or without keys for one of the topics.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.id = Some(id.into());
        self
    }

    /// How long to wait for room in the buffer and for the outcome, together. The default is 30 s.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    fn to_write(&self) -> Result<Write<'_>, Error> {
        let mut whole = Write::default();
        for part in &self.parts {
            let Write { ids, conditions, actions } = part.to_write(self.client.handle())?;
            whole.ids.extend(ids);
            whole.conditions.extend(conditions);
            whole.actions.extend(actions);
        }
        whole.conditions.dedup();
        if !whole.ids.is_empty() && (self.id.is_some() || whole.ids.len() != whole.actions.len()) {
            return Err(Error::Invalid(
                "give the transaction one id, or else give an id to each of its parts".into(),
            ));
        }
        whole.ids.extend(self.id.as_deref().map(Into::into));
        Ok(whole)
    }

    async fn commit(self) -> Result<Committed, Error> {
        let receipt = queue_write(self.client.handle(), &self.to_write()?, self.timeout).await?;
        let (written, stamps) = receipt.written_with_stamps().await?;
        Ok(Committed { stamps, is_duplicate: written.is_duplicate })
    }
}

impl<'a> IntoFuture for Transaction<'a> {
    type Output = Result<Committed, Error>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.commit())
    }
}
