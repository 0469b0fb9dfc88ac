//! The traits behind which each broker gets the same work. Workloads are generic over them.

use anyhow::Result;
use rustix::process::Signal;

use crate::measure::ProcessSet;

/// The one topic, or NATS subject, of the generic workloads.
pub const TOPIC: &str = "bench";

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
