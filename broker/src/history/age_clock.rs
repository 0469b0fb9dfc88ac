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
    /// `None` on a node that has no history and has yet to hear from one that has.
    reading: Option<Timestamp>,
    advanced_at: Moment,
    lag: AgeLag,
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
    /// Goes on from what was saved on the disk. With nothing saved, the clock begins at the latest
    /// stamp in the node's logs.
    pub fn open(disk: &mut dyn Disk, latest_lane_time: Timestamp, now: Moment) -> Self {
        let saved = disk.read(AGE_FILE, 0, 64).ok().and_then(|bytes| FORMAT.open(&bytes).ok());
        let reading = saved.or(Some(latest_lane_time).filter(|&stamp| stamp > Timestamp::START));
        Self { reading, advanced_at: now, lag: AgeLag::default() }
    }

    /// Writes a reading durably, for [`open`](Self::open) to go on from.
    pub fn save(reading: Timestamp, disk: &mut dyn Disk) -> io::Result<()> {
        apply_all(disk, FileChange::replace(AGE_FILE, FORMAT.seal(&reading)).into())
    }

    /// A sample's age is this time less its stamp. `None` until the clock has started.
    pub fn reading(&self) -> Option<Timestamp> {
        self.reading
    }

    /// How far the clock was behind cluster time when it was last advanced.
    pub fn lag(&self) -> AgeLag {
        self.lag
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
        let own = self.reading.map(|reading| reading + 2 * elapsed);
        let reading = match own.max(furthest_peer) {
            Some(bound) if !Bug::AgeFollowsJumps.is_planted() => bound.min(time),
            _ => time,
        };
        self.reading = Some(reading);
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

    #[test]
    fn after_a_jump_it_runs_at_twice_the_speed_until_it_has_caught_up() {
        let mut clock =
            AgeClock { reading: Some(time(100)), advanced_at: Moment(0), lag: AgeLag::default() };
        let readings = Vec::from_iter((1..=12).map(|second| {
            clock.advance(Moment(0) + seconds(second), Some(time(110 + second)), None);
            clock.reading().unwrap()
        }));
        assert_eq!([readings[0], readings[4], readings[11]], [time(102), time(110), time(122)]);
    }

    #[test]
    fn only_what_began_before_a_jump_comes_of_age_late() {
        let mut clock =
            AgeClock { reading: Some(time(100)), advanced_at: Moment(0), lag: AgeLag::default() };
        clock.advance(Moment(0), None, None);
        clock.advance(Moment(0), Some(time(1000)), Some(time(200)));
        assert_eq!(clock.lag().end_of(time(150), seconds(60)), time(1010));
        assert_eq!(clock.lag().end_of(time(1000), seconds(60)), time(1060));
    }
}
