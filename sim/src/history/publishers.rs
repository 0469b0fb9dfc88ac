//! The records of publishers and of the samples that they published.

use std::collections::BTreeSet;
use std::time::Duration;

use tidings_client_core::Event;
use tidings_protocol::{Order, Priority, Reliability, Stamp};

use crate::scenario::Publisher;

/// What a publisher was told about one of its samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PublishOutcome {
    /// No outcome has come yet.
    Pending,
    /// The sample was acknowledged with this stamp.
    Stored(Stamp),
    /// A retry found that an earlier holder of the publisher's name had stored the sample.
    StoredBefore,
    /// The sample was best-effort and was sent on, so it has no stamp.
    Relayed,
    /// The publish failed, and the sample is certainly not stored.
    NotStored,
    /// The publisher gave up, and the sample may or may not be stored.
    Unknown,
}

impl PublishOutcome {
    /// The stamp with which the sample was acknowledged, if it was.
    pub(crate) fn stamp(self) -> Option<Stamp> {
        if let Self::Stored(stamp) = self { Some(stamp) } else { None }
    }
}

/// One publisher identity. A client gets a new identity after a crash, unless it owns a name.
#[derive(Clone, Debug)]
pub struct PublisherLog {
    /// The client's name, such as `p1`, which all its identities share.
    pub name: String,
    /// The client's `[[publisher]]` table in the scenario file.
    pub spec: Publisher,
    /// Whether the client alone claims its publisher name, and so numbers its samples.
    pub owns_name: bool,
    /// The index of the client's own subscription, if it has one.
    pub subscription: Option<usize>,
    /// The QoS properties about which the client got a mismatch event.
    pub mismatches: BTreeSet<&'static str>,
}

impl PublisherLog {
    /// Records the QoS property of a mismatch event, and ignores any other event.
    pub fn record_event(&mut self, event: &Event) {
        if let Event::Mismatch(mismatch) = event {
            self.mismatches.insert(mismatch.shortfall.property());
        }
    }

    /// The order that the publish calls offer, before any QoS rule is applied.
    pub fn order(&self) -> Order {
        let is_stored = self.spec.reliability != Reliability::BestEffort;
        self.spec.order.unwrap_or(if is_stored { Order::Total } else { Order::Publisher })
    }
}

/// One sample. Its index in `RunRecord::published` is its id, which its payload carries.
#[derive(Clone, Debug)]
pub struct PublishedSample {
    /// The publisher's index in `RunRecord::publishers`.
    pub publisher: usize,
    /// The topic that was drawn from the publisher's list.
    pub topic: String,
    /// The payload's `value`, which filters test. It is from 0 to 99, or 100 for a clear.
    pub value: u8,
    /// The number of bytes to which the payload is padded.
    pub size: usize,
    /// Whether the sample replaces its topic's retained value.
    pub is_retained: bool,
    /// Whether the sample clears the retained value. Its payload is then empty, and an attribute
    /// carries the text that identifies it.
    pub is_clear: bool,
    /// The priority in the publish call.
    pub requested_priority: Priority,
    /// The priority once the scenario's QoS rule has been applied.
    pub priority: Priority,
    /// The offered reliability once the QoS rule has been applied.
    pub reliability: Reliability,
    /// The offered order once the QoS rule has been applied.
    pub order: Order,
    /// The lifespan once the QoS rule has been applied.
    pub lifespan: Option<Duration>,
    /// The ids of the samples that were delivered to the publisher since its previous sample.
    pub causes: Vec<usize>,
    /// When the sample was first published.
    pub at: Duration,
    /// When the sample was last published, which is later than `at` if it was retried.
    pub last_at: Duration,
    /// The latest outcome that the publisher was told.
    pub outcome: PublishOutcome,
    /// Whether that outcome was a refusal or a denial.
    pub was_refused: bool,
    /// When the outcome came. `Duration::MAX` until then.
    pub settled_at: Duration,
}

impl PublishedSample {
    /// The attribute in which a sample that clears a retained value carries the text that would have been
    /// its payload.
    pub const CLEARS: &str = "clears";

    /// The payload of the sample with this id: JSON, padded with spaces to `size`.
    pub fn payload(&self, id: usize) -> String {
        let json = format!(r#"{{"id":{id},"value":{}}}"#, self.value);
        let padding = " ".repeat(self.size.saturating_sub(json.len()));
        json + &padding
    }

    /// Whether the sample bypasses the lanes, so that it is neither stored nor stamped.
    pub fn is_best_effort(&self) -> bool {
        self.reliability == Reliability::BestEffort
    }
}
