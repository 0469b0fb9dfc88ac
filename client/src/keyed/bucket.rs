//! [`Client::bucket`] and [`Bucket`], with its listings of keys and of entries.

use std::sync::Arc;

use serde::Serialize;
use tidings_protocol::access::BUCKET_PREFIX;
use tidings_protocol::keyed::{ReadQuery, key_pattern, key_topic};

use super::entry::Entry;
use super::get::Get;
use super::listing::Listing;
use super::put::{Delete, Put, Target};
use super::watch::WatchOptions;
use crate::{Client, Error};

impl Client {
    /// The key-value bucket of this name. A bucket needs no declaring, so the only error is a bad name.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let config = client.bucket("config")?;
    /// config.put("pump/speed", "40").await?;
    /// if let Some(entry) = config.get("pump/speed").await? {
    ///     println!("{} since {}", entry.json::<u32>()?, entry.revision);
    /// }
    /// # Ok(()) }
    /// ```
    pub fn bucket(&self, name: impl AsRef<str>) -> Result<Bucket, Error> {
        key_pattern(name.as_ref(), "#")?;
        Ok(Bucket { client: self.clone(), name: name.as_ref().into() })
    }
}

/// Keys with values, whose reads and writes are linearizable through any broker and across failover.
///
/// A key is the retained sample on the topic `$kv/BUCKET/KEY`. So writing it needs the right to publish
/// there, and reading it the right to subscribe. A key has up to 1,024 bytes, with no `+`, `#` or control
/// character, and patterns treat its `/` as they do a topic's.
#[derive(Clone, Debug)]
pub struct Bucket {
    client: Client,
    name: Arc<str>,
}

impl Bucket {
    /// The name that the bucket was opened with.
    pub fn name(&self) -> &str {
        &self.name
    }

    fn topic_of(&self, key: &str) -> Result<String, Error> {
        Ok(key_topic(&self.name, key)?)
    }

    pub(super) fn target(&self, key: &str) -> Target {
        Target::new(self.client.handle().clone(), self.topic_of(key))
    }

    /// Reads a key. The answer reflects every write that any client had seen acknowledged when the call
    /// was awaited.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(config: Bucket) -> Result<(), Error> {
    /// let is_set = config.get("pump/speed").await?.is_some();
    /// # Ok(()) }
    /// ```
    pub fn get(&self, key: impl AsRef<str>) -> Get {
        let key = key.as_ref();
        Get::new(self.client.handle().clone(), key.to_owned(), self.topic_of(key))
    }

    /// Sets a key to any bytes, or to none. Set options, then `.await`.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(config: Bucket) -> Result<(), Error> {
    /// let revision = config.put("pump/speed", "40").if_absent().await?;
    /// # Ok(()) }
    /// ```
    pub fn put(&self, key: impl AsRef<str>, value: impl AsRef<[u8]>) -> Put {
        Put::new(self.target(key.as_ref()), value.as_ref().to_vec())
    }

    /// Like [`put`](Self::put), with a value as JSON, whose fields the filters of watchers can then name.
    pub fn put_json(&self, key: impl AsRef<str>, value: &impl Serialize) -> Result<Put, Error> {
        let json = serde_json::to_vec(value);
        let json = json.map_err(|error| Error::Invalid(format!("bad value: {error}")))?;
        Ok(Put::new(self.target(key.as_ref()), json))
    }

    /// Deletes a key. Set options, then `.await`.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(config: Bucket) -> Result<(), Error> {
    /// let was_there = config.delete("pump/speed").await?.is_some();
    /// # Ok(()) }
    /// ```
    pub fn delete(&self, key: impl AsRef<str>) -> Delete {
        Delete::new(self.target(key.as_ref()))
    }

    /// Lists the keys that match `pattern` and that the user may read, in the order of their bytes. `#`
    /// matches all.
    ///
    /// A listing is no snapshot. It has every key that exists throughout, and may or may not have one that
    /// comes or goes meanwhile.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(config: Bucket) -> Result<(), Error> {
    /// let mut keys = config.keys("pump/#").await?;
    /// while let Some(key) = keys.next().await {
    ///     println!("{}", key?);
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn keys(&self, pattern: impl AsRef<str>) -> Result<Keys, Error> {
        Ok(Keys { listing: self.listing(pattern.as_ref().to_owned()).await? })
    }

    /// Like [`keys`](Self::keys), but gives each key with its value.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(config: Bucket) -> Result<(), Error> {
    /// let mut entries = config.list("#").await?;
    /// while let Some(entry) = entries.next().await.transpose()? {
    ///     println!("{}: {} bytes", entry.key, entry.value.len());
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn list(&self, pattern: impl AsRef<str>) -> Result<Entries, Error> {
        let listing = self.listing(pattern.as_ref().to_owned()).await?;
        Ok(Entries { listing, bucket: self.name.clone() })
    }

    async fn listing(&self, pattern: String) -> Result<Listing, Error> {
        key_pattern(&self.name, &pattern)?;
        let query =
            ReadQuery::Keys { bucket: self.name().to_owned(), pattern, from: String::new() };
        Listing::open(self.client.handle(), [query]).await
    }

    /// Follows the keys that match `pattern`: first their present values, and then each change. Set
    /// options, then `.await`.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(config: Bucket) -> Result<(), Error> {
    /// let mut watch = config.watch("pump/#").await?;
    /// while let Some(event) = watch.next().await {
    ///     match event? {
    ///         WatchEvent::Put(entry) => println!("{} is set", entry.key),
    ///         WatchEvent::Deleted { key, .. } | WatchEvent::Expired { key, .. } => println!("{key} is gone"),
    ///         _ => {}
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub fn watch(&self, pattern: impl AsRef<str>) -> WatchOptions {
        WatchOptions::new(self.client.clone(), self.name.clone(), pattern.as_ref().to_owned())
    }
}

/// The keys that [`Bucket::keys`] lists. They are fetched a page at a time.
#[derive(Debug)]
pub struct Keys {
    listing: Listing,
}

impl Keys {
    /// Waits up to 30 s for the next key. `None` at the end, and after an error. It is safe to cancel.
    pub async fn next(&mut self) -> Option<Result<String, Error>> {
        self.listing.next_name().await.transpose()
    }
}

/// The entries that [`Bucket::list`] lists. A few are fetched ahead.
#[derive(Debug)]
pub struct Entries {
    listing: Listing,
    bucket: Arc<str>,
}

impl Entries {
    /// Waits up to 30 s for the next entry. `None` at the end, and after an error. It is safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Entry, Error>> {
        let query_of = |key: &str| ReadQuery::Key([BUCKET_PREFIX, &self.bucket, "/", key].concat());
        self.listing.next_value(query_of, Entry::from_response).await.transpose()
    }
}
