//! The part of a log entry that records a leader's decisions on keyed writes, or the work of its timers.
//!
//! The entry's samples follow beside it. Those on the topics of keys and schedules change the lane's
//! indexes by themselves, so they are not repeated here.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidings_protocol::keyed::WriteOutcome;
use tidings_protocol::{Batch, Timestamp};

use super::table::Row;

/// The name of an id's row: a hash of the id and its topic.
pub type IdHash = [u8; 12];

/// What an entry of keyed writes records besides its samples.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyedEntry {
    /// Why the leader proposed the entry.
    pub cause: Cause,
    /// The ids whose deadlines are no later than this may be forgotten.
    pub forget_ids_through: Timestamp,
    /// The ids to remember.
    pub ids: Vec<(IdHash, Row)>,
    /// Each topic that was written under a condition, with the time of the write's last sample on it.
    pub conditional_topics: Vec<(String, Timestamp)>,
}

/// Why a leader proposed an entry of keyed writes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    /// A client sent a batch of writes.
    Client {
        /// The publisher epoch. It rises with each broker that the publisher moves to.
        epoch: u32,
        /// The publisher has the outcomes of this flow's batches below this sequence number.
        settled_below: u64,
        /// The batch's header, by which a resend is recognised.
        batch: Batch,
        /// The decision on each write.
        outcomes: Arc<[WriteOutcome]>,
    },
    /// The entry removes the keys whose TTLs have run out, if any, and forgets old ids.
    Expiry,
    /// Schedules were due.
    Schedules {
        /// How many published their samples.
        fired: u32,
        /// How many stored a dead letter instead, since their users lacked the right.
        denied: u32,
    },
}
