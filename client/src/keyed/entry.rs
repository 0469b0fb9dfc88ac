//! [`Entry`]: a key's value, as a read or a watch gives it.

use bytes::Bytes;
use serde::de::DeserializeOwned;
use tidings_client_core::{Error, unexpected_response};
use tidings_protocol::keyed::{KeyChange, ReadResponse};
use tidings_protocol::{Attributes, Stamp, Timestamp, decode_attributes};

/// A key with its value.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Entry {
    /// The key, without its bucket.
    pub key: String,
    /// The bytes that were put, which may be none.
    pub value: Bytes,
    /// The stamp of the put. Each later write to the key has a higher one.
    pub revision: Stamp,
    /// When the key expires, in cluster time, if it was put with a TTL.
    pub expires: Option<Timestamp>,
    /// The named values that were put beside the value.
    pub attributes: Attributes,
}

impl Entry {
    /// The entry of a put whose sample has the attributes `stored`. Those that Tidings added are left out.
    pub(super) fn new(key: String, value: Bytes, revision: Stamp, stored: &Attributes) -> Self {
        let change = KeyChange::of(stored);
        let mut added = Attributes::default();
        change.mark(&mut added, &value);
        let mut attributes = Attributes::default();
        for (name, value) in stored.iter().filter(|(name, _)| added.get(name).is_none()) {
            attributes.insert(name, value.clone());
        }
        let expires = match change {
            KeyChange::Put { ttl } => ttl.map(|ttl| revision.time() + ttl),
            KeyChange::Deleted | KeyChange::Expired => None,
        };
        Self { key, value, revision, expires, attributes }
    }

    /// The entry in the response to a read of `key`. `None` if the key is absent.
    pub(super) fn from_response(
        key: String,
        response: ReadResponse,
    ) -> Result<Option<Self>, Error> {
        let ReadResponse::Value(stored) = response else { return Err(unexpected_response()) };
        Ok(stored.map(|stored| {
            let attributes = decode_attributes(&stored.attributes).unwrap_or_default();
            Self::new(key, stored.value, stored.revision, &attributes)
        }))
    }

    /// Reads the value as JSON.
    ///
    /// ```no_run
    /// # use tidings_client::*; fn example(entry: Entry) -> Result<(), Error> {
    /// let speed: u32 = entry.json()?;
    /// # Ok(()) }
    /// ```
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_slice(&self.value).map_err(|error| {
            Error::Invalid(format!("bad value of the key {:?}: {error}", self.key))
        })
    }
}
