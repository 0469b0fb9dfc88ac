//! The traits behind which each broker gets the same work. Workloads are generic over them.

use anyhow::Result;
use bytes::Bytes;
use rustix::process::Signal;

use crate::measure::ProcessSet;

/// The one topic, or NATS subject, of the generic workloads.
pub const TOPIC: &str = "bench";
/// The one key-value bucket of the generic workloads.
pub const BUCKET: &str = "bench";

/// Where in a topic's history a subscriber begins.
#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    Now,
    Beginning,
}

/// A broker's running servers, which stop when it is dropped. Each publisher and subscriber has a
/// connection of its own.
pub trait System {
    type Publisher: Publisher;
    type Subscriber: Subscriber;

    /// The servers' processes, for reading their use of CPU and memory.
    fn servers(&self) -> ProcessSet;
    /// Opens a new connection for publishing.
    async fn publisher(&self) -> Result<Self::Publisher>;
    /// Opens a new connection, and returns once it is subscribed. Core NATS and MQTT ignore `start`.
    async fn subscriber(&self, start: Start) -> Result<Self::Subscriber>;
}

/// A system that goes on when one of its servers fails.
pub trait Replicated: System {
    /// A publisher and a subscriber for a failover test, and the index of the server to make fail. That
    /// server is a leader, and both clients are meant to go on without it.
    async fn failover_clients(&self) -> Result<(Self::Publisher, Self::Subscriber, usize)>;
    /// Sends a signal to the server with this index.
    fn signal(&self, server: usize, signal: Signal) -> Result<()>;
}

/// A system that has key-value buckets, and stores a sample with an id only once.
pub trait Keyed: System {
    type Client: KeyedClient;

    /// Opens a new connection to the server that leads [`BUCKET`].
    async fn bucket_client(&self) -> Result<Self::Client>;
    /// Opens a new connection to the server that decides on the ids of [`TOPIC`].
    async fn id_client(&self) -> Result<Self::Client>;
    /// Waits until a get cannot miss `last_key`, which was acknowledged last, or any key before it.
    async fn await_replicas(&self, last_key: &str) -> Result<()>;
}

/// A connection that uses [`BUCKET`], and publishes with ids on [`TOPIC`].
pub trait KeyedClient: Send + Sync + 'static {
    /// Puts a value without waiting for the acknowledgement.
    fn put(&mut self, key: &str, value: &[u8]) -> impl Future<Output = Result<()>> + Send;
    /// Publishes a payload with an id, without waiting for the acknowledgement.
    fn publish(&mut self, id: &str, payload: &[u8]) -> impl Future<Output = Result<()>> + Send;
    /// Waits until `max_unacknowledged` writes at most are unacknowledged.
    fn settle(&mut self, max_unacknowledged: usize) -> impl Future<Output = Result<()>> + Send;
    /// How many of the acknowledgements so far have said that their write was a duplicate.
    fn duplicates(&self) -> u64;
    /// Reads a key's value. Many gets may be in flight at once.
    fn get(&self, key: &str) -> impl Future<Output = Result<Option<Bytes>>> + Send;
}

/// A connection that publishes on [`TOPIC`].
pub trait Publisher: Send + 'static {
    /// Publishes a payload without waiting for its acknowledgement.
    fn send(&mut self, payload: &[u8]) -> impl Future<Output = Result<()>> + Send;
    /// Waits until `max_unacknowledged` samples at most are unacknowledged. With 0, a client that does not
    /// flush by itself also flushes, so all that was sent is on its way even where nothing is acknowledged.
    fn settle(&mut self, max_unacknowledged: usize) -> impl Future<Output = Result<()>> + Send;
}

/// A connection that is subscribed to [`TOPIC`].
pub trait Subscriber: Send + 'static {
    /// Waits for the next payload, and returns what `inspect` makes of it. That saves a copy.
    fn next<T>(
        &mut self,
        inspect: impl FnOnce(&[u8]) -> T + Send,
    ) -> impl Future<Output = Result<T>> + Send;
}
