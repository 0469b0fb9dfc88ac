//! The identity of a stored sample.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{LaneId, Timestamp};

/// The length of a slot: the span of about 16 µs in which only one lane stamps samples.
pub const SLOT_NANOSECONDS: u64 = 1 << 14;

/// When and where a sample was stored: unique, totally ordered, and kept on redelivery.
///
/// A stamp is written `2026-12-25T16:55:26.123456789Z@2`. A sample's own stamp is not a safe place
/// to resume, because lanes and priorities interleave. Use a cursor to resume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Stamp {
    time: Timestamp,
    lane: LaneId,
}

impl Stamp {
    /// The stamp at `time` in `lane`.
    pub fn new(time: Timestamp, lane: LaneId) -> Self {
        Self { time, lane }
    }

    /// Cluster time when the sample was stored.
    pub fn time(self) -> Timestamp {
        self.time
    }

    /// The stamp that a lane gives `count` samples later, if it stores them all at once in a cluster of
    /// `lanes` lanes. Lanes take turns at time in slots, so a long series skips the other lanes' slots.
    pub(crate) fn advanced_by(self, count: u32, lanes: u8) -> Self {
        let slot_start = self.time.0 - self.time.0 % SLOT_NANOSECONDS;
        let offset = self.time.0 - slot_start + u64::from(count);
        let cycle = SLOT_NANOSECONDS * u64::from(lanes);
        let time = slot_start + offset / SLOT_NANOSECONDS * cycle + offset % SLOT_NANOSECONDS;
        Self::new(Timestamp(time), self.lane)
    }

    /// The lane that holds the sample.
    pub fn lane(self) -> LaneId {
        self.lane
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.time, self.lane)
    }
}

/// Text that is not a stamp.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}; a stamp looks like 2026-12-25T16:55:26.123456789Z@2")]
pub struct StampError(String);

impl FromStr for Stamp {
    type Err = StampError;

    fn from_str(text: &str) -> Result<Self, StampError> {
        let fail = |problem: &str| StampError(problem.to_owned());
        let (time, lane) =
            text.trim().split_once('@').ok_or_else(|| fail("the lane is missing"))?;
        let lane = lane.parse().map_err(|_| fail("the lane is not a number from 0 to 255"))?;
        Ok(Self::new(time.parse().map_err(StampError)?, LaneId(lane)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stamp_reads_back_as_written() {
        let text = "2026-12-25T16:55:26.120000000Z@2";
        assert_eq!(text.parse::<Stamp>().unwrap().to_string(), text);
    }

    #[test]
    fn stamps_order_by_time_and_then_by_lane() {
        let stamp = |time, lane| Stamp::new(Timestamp(time), LaneId(lane));
        assert!(stamp(1, 5) < stamp(2, 0) && stamp(2, 0) < stamp(2, 1));
    }

    #[test]
    fn a_time_alone_is_not_a_stamp() {
        let error = "2026-12-25T16:55:26Z".parse::<Stamp>().unwrap_err();
        assert!(error.to_string().starts_with("the lane is missing"));
    }
}
