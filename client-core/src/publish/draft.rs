//! A sample as the application or a gateway hands it in for publishing.

use std::time::Duration;

use tidings_protocol::{Attributes, Flow, Retention};

/// A sample that is about to be published. Nothing in it has been validated yet.
#[derive(Clone, Copy, Debug)]
pub struct Draft<'a> {
    /// The topic to publish on. It may not have wildcards.
    pub topic: &'a str,
    /// The named values beside the payload.
    pub attributes: &'a Attributes,
    /// The application's bytes, which the outbox copies into a batch.
    pub payload: &'a [u8],
    /// The reliability, order and priority that the sample offers.
    pub flow: Flow,
    /// How long from now the sample may be delivered. `None` if it never expires.
    pub lifespan: Option<Duration>,
    /// Whether the sample becomes its topic's retained value.
    pub retention: Retention,
    /// The number that a named publisher means the sample to have. `None` takes the next number.
    pub sequence: Option<u64>,
}

/// A lifespan in the unit in which records state it.
pub fn whole_microseconds(lifespan: Duration) -> u64 {
    lifespan.as_micros().try_into().unwrap_or(u64::MAX)
}
