//! Each broker behind the same traits, so that all get the same work.

mod jetstream;
mod mqtt;
mod nats;
mod tidings;
mod traits;

pub use jetstream::JetStream;
pub use mqtt::Mqtt;
pub use nats::Nats;
pub use tidings::{Reader, Tidings};
pub use traits::{Keyed, KeyedClient, Publisher, Replicated, Start, Subscriber, System};
