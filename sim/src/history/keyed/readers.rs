//! The records of subscriptions to keyed topics, and of the stored samples that clients saw.

use std::time::Duration;

use tidings_client_core::Error;
use tidings_protocol::wire::Gap;
use tidings_protocol::{Stamp, Timestamp};

use super::caller::Caller;
use crate::pattern::matches;

/// What a schedule says of itself in a sample that it has published.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Firing {
    /// The label of the request that made the schedule.
    pub label: String,
    /// The schedule's name.
    pub name: String,
    /// The due time that the sample is for.
    pub due: Timestamp,
    /// How many earlier due times the sample stands for too. Only a repeating schedule says.
    pub missed: Option<u32>,
}

/// What a stored sample on a keyed topic says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    /// The sample is the step with this index of the write with this label.
    Step(String, usize),
    /// A client has deleted the key.
    Deleted,
    /// The key's TTL has run out.
    Expired,
    /// A schedule has fired, or has stored a dead letter.
    Fired(Firing),
    /// No client and no timer stores such a sample.
    Garbled,
}

/// A stored sample that a client saw, by a subscription or by a read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sighting {
    /// The sample's topic.
    pub topic: String,
    /// The sample's stamp, which for a key is its revision.
    pub stamp: Stamp,
    /// What the payload and the attributes say.
    pub content: Content,
    /// When the client saw the sample.
    pub at: Duration,
}

/// Where a subscription to keyed topics begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReaderStart {
    /// At the start of history.
    History,
    /// With the retained values, as a watch does.
    Values,
}

/// One subscription to keyed topics. An audit's ends at the time of its request.
#[derive(Clone, Debug)]
pub struct ReaderLog {
    /// What violations call the reader.
    pub name: String,
    /// Whether the reader runs with the scenario's clients or is an audit.
    pub caller: Caller,
    /// The topic patterns of the subscription.
    pub patterns: Vec<String>,
    /// Where the subscription begins.
    pub start: ReaderStart,
    /// Whether the subscription requests total order.
    pub has_total_order: bool,
    /// When the request was made.
    pub requested_at: Duration,
    /// When the request was confirmed.
    pub confirmed_at: Option<Duration>,
    /// Every sample that was delivered, in order.
    pub sightings: Vec<Sighting>,
    /// The gaps in stored samples that the reader was told of.
    pub gaps: Vec<Gap>,
    /// How the subscription ended. `None` while it runs.
    pub ended: Option<Result<(), Error>>,
    /// Whether the reader's process was killed, after which the reader is owed nothing more.
    pub was_killed: bool,
}

impl ReaderLog {
    /// Whether one of the reader's patterns covers the topic.
    pub fn covers(&self, topic: &str) -> bool {
        self.patterns.iter().any(|pattern| matches(pattern, topic))
    }
}
