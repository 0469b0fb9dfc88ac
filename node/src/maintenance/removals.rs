//! Proposes the range tombstones that the cleaner, which trims history, wants in the lanes, and remembers
//! since when each has been wanted. A range tombstone is a log entry that removes a pattern's samples in
//! a span of time.
//!
//! A lane's leader usually finds the same range tombstones by itself. So a follower sends one to the
//! leader only once that has been wanted for several rounds.

use std::collections::BTreeMap;
use std::time::Duration;

use tidings_broker::history::{RangeTombstone, RangeTombstoneId};
use tidings_broker::{Broker, IoContext};
use tidings_protocol::{LaneId, Moment, Timestamp};

use crate::node_io::NodeIo;

/// A range tombstone is overdue once it has been wanted for this many maintenance intervals.
const OVERDUE_INTERVALS: u32 = 3;

/// The range tombstones that the cleaner wanted in its last round.
#[derive(Default)]
pub struct WantedTombstones {
    /// Keyed by each tombstone's lane, id and start. The time is reset whenever the leader is asked.
    wanted_since: BTreeMap<(LaneId, RangeTombstoneId, Timestamp), Moment>,
}

impl WantedTombstones {
    /// Proposes this round's range tombstones, and forgets those that are no longer wanted.
    pub fn propose(
        &mut self,
        tombstones: Vec<(LaneId, RangeTombstone)>,
        interval: Duration,
        broker: &mut Broker,
        io: &mut NodeIo,
    ) {
        let now = io.now();
        let mut last_round = std::mem::take(&mut self.wanted_since);
        for (lane, tombstone) in tombstones {
            let key = (lane, tombstone.id.clone(), tombstone.from);
            let since = last_round.remove(&key).unwrap_or(now);
            let is_overdue = now - since >= OVERDUE_INTERVALS * interval;
            self.wanted_since.insert(key, if is_overdue { now } else { since });
            broker.request_tombstone(lane, tombstone, is_overdue, io);
        }
    }
}
