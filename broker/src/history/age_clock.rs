//! The clock by which history, consumer groups and MQTT sessions grow old. The node advances it and
//! saves it.
//!
//! It follows cluster time, but runs at most twice as fast as the time for which the cluster is up.
//! So neither a long outage, an old backup nor a jump of the clocks can remove anything before its
//! readers have had time to come back.

use std::io;
use std::time::Duration;

use tidings_protocol::format::Format;
use tidings_protocol::planted::Bug;
use tidings_protocol::{Moment, Timestamp};
use tidings_replication::{AGE_FILE, Disk, FileChange, apply_all};

const FORMAT: Format = Format { magic: b"TIDAGE", version: 1 };
/// A longer pause between two calls means that the node was not running.
const MAX_STEP: Duration = Duration::from_secs(5);
/// Cluster time has jumped if the lag grows by more than this at once.
const MAX_LAG_GROWTH: Duration = Duration::from_secs(1);

/// A node's age clock, which is never ahead of cluster time.
#[derive(Clone, Debug)]
pub struct AgeClock {
    reading: Reading,
    advanced_at: Moment,
    lag: AgeLag,
}

/// A node with no saved reading takes its first from a peer. Its own stamps and wall clock may be
/// from after a jump, so it uses them only if no peer has a reading either.
#[derive(Clone, Copy, Debug)]
enum Reading {
    /// The clock has started, in this run or an earlier one.
    Started(Timestamp),
    /// The node has history, as after a restore, and this is its latest stamp.
    Unsaved(Timestamp),
    /// The node has no history.
    New,
}

/// How far the age clock is behind cluster time, and so how much later an expiry falls due.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AgeLag {
    lag: Duration,
    /// Cluster time has not jumped since this time, so whatever began later ages by cluster time.
    steady_since: Timestamp,
}

/// Nothing comes of age until the lag is known.
impl Default for AgeLag {
    fn default() -> Self {
        Self { lag: Duration::MAX, steady_since: Timestamp::END }
    }
}

impl AgeLag {
    /// A time through which everything that was to end has ended by cluster time `time`, whenever it began.
    pub fn ended_through(self, time: Timestamp) -> Timestamp {
        time - self.lag
    }

    /// The cluster time at which something that began at `since` is `span` old. The lag is added
    /// only if cluster time has jumped since it began.
    pub fn end_of(self, since: Timestamp, span: Duration) -> Timestamp {
        if since >= self.steady_since || span.is_zero() {
            since + span
        } else {
            since + span + self.lag
        }
    }
}

impl AgeClock {
    /// Goes on from what was saved on the disk, if anything was.
    pub fn open(disk: &mut dyn Disk, latest_lane_time: Timestamp, now: Moment) -> Self {
        let saved = disk.read(AGE_FILE, 0, 64).ok().and_then(|bytes| FORMAT.open(&bytes).ok());
        let reading = match saved {
            Some(saved) => Reading::Started(saved),
            None if latest_lane_time > Timestamp::START => Reading::Unsaved(latest_lane_time),
            None => Reading::New,
        };
        Self { reading, advanced_at: now, lag: AgeLag::default() }
    }

    /// Writes a reading durably, for [`open`](Self::open) to go on from.
    pub fn save(reading: Timestamp, disk: &mut dyn Disk) -> io::Result<()> {
        apply_all(disk, FileChange::replace(AGE_FILE, [FORMAT.seal(&reading)]))
    }

    /// A sample's age is this time less its stamp. `None` until the clock has started.
    pub fn reading(&self) -> Option<Timestamp> {
        match self.reading {
            Reading::Started(reading) => Some(reading),
            Reading::Unsaved(_) | Reading::New => None,
        }
    }

    /// How far the clock is behind cluster time, which is `time` at `now`. That may have jumped since the
    /// clock was last advanced.
    pub fn lag(&self, now: Moment, time: Timestamp) -> AgeLag {
        if self.lag == AgeLag::default() {
            return self.lag;
        }
        let mut advanced = self.clone();
        advanced.advance(now, Some(time), None);
        if advanced.lag.steady_since == self.lag.steady_since { self.lag } else { advanced.lag }
    }

    /// Moves the clock toward `time`, which is cluster time, or `None` while this node is not in
    /// touch with a majority. `furthest_peer` is the furthest reading of any peer's age clock, so
    /// that a node that was down alone does not lag.
    pub fn advance(
        &mut self,
        now: Moment,
        time: Option<Timestamp>,
        furthest_peer: Option<Timestamp>,
    ) {
        let elapsed = (now - self.advanced_at).min(MAX_STEP);
        self.advanced_at = now;
        let Some(time) = time else { return };
        let bound = match (self.reading, furthest_peer) {
            (Reading::Started(own), peer) => (own + 2 * elapsed).max(peer.unwrap_or_default()),
            (_, Some(peer)) => peer,
            (Reading::Unsaved(latest_stamp), None) => latest_stamp + 2 * elapsed,
            (Reading::New, None) => time,
        };
        let reading = if Bug::AgeFollowsJumps.is_planted() { time } else { bound.min(time) };
        self.reading = Reading::Started(reading);
        let lag = time - reading;
        if self.lag == AgeLag::default() || lag > self.lag.lag + MAX_LAG_GROWTH {
            self.lag.steady_since = time;
        }
        self.lag.lag = lag;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    fn time(count: u64) -> Timestamp {
        Timestamp::START + seconds(count)
    }

    fn clock(reading: Reading) -> AgeClock {
        AgeClock { reading, advanced_at: Moment(0), lag: AgeLag::default() }
    }

    #[test]
    fn with_nothing_saved_it_starts_from_a_peer_if_it_can() {
        for (reading, peer, first) in [
            (Reading::Unsaved(time(4000)), Some(time(100)), time(100)),
            (Reading::New, Some(time(100)), time(100)),
            (Reading::New, None, time(4000)),
            (Reading::Unsaved(time(50)), None, time(50)),
        ] {
            let mut clock = clock(reading);
            assert_eq!(clock.reading(), None);
            clock.advance(Moment(0), Some(time(4000)), peer);
            assert_eq!(clock.reading(), Some(first));
        }
    }

    #[test]
    fn after_a_jump_it_runs_at_twice_the_speed_until_it_has_caught_up() {
        let mut clock = clock(Reading::Started(time(100)));
        let readings = Vec::from_iter((1..=12).map(|second| {
            clock.advance(Moment(0) + seconds(second), Some(time(110 + second)), None);
            clock.reading().unwrap()
        }));
        assert_eq!([readings[0], readings[4], readings[11]], [time(102), time(110), time(122)]);
    }

    #[test]
    fn only_what_began_before_a_jump_comes_of_age_late() {
        let mut clock = clock(Reading::Started(time(100)));
        clock.advance(Moment(0), None, None);
        clock.advance(Moment(0), Some(time(1000)), Some(time(200)));
        let lag = clock.lag(Moment(0), time(1000));
        assert_eq!(lag.end_of(time(150), seconds(60)), time(1010));
        assert_eq!(lag.end_of(time(1000), seconds(60)), time(1060));
    }

    #[test]
    fn a_jump_counts_before_the_clock_is_next_advanced() {
        let mut clock = clock(Reading::Started(time(100)));
        clock.advance(Moment(0), Some(time(100)), None);
        assert_eq!(clock.lag(Moment(0), time(1000)).end_of(time(100), seconds(60)), time(1060));
    }
}
