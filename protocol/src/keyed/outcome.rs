//! What a lane's leader has decided about one write.

use serde::{Deserialize, Serialize};

use crate::{LaneId, Stamp, Timestamp};

/// What became of one [`Write`](super::Write). Every time here is that of a stamp in the write's home
/// lane. Lanes store outcomes in postcard, so new variants go last.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WriteOutcome {
    /// The write is stored. Its first action has this time, and [`stamp_of_action`] gives the others.
    Stored(Timestamp),
    /// The write has the id and the content of one that was stored at this time, and stored nothing.
    Duplicate(Timestamp),
    /// The write's schedule is stored.
    Scheduled {
        /// The time at which the schedule was stored.
        time: Timestamp,
        /// When the schedule first fires.
        due: Timestamp,
    },
    /// The write's one action was to delete a key or cancel a schedule, and there was none.
    NotFound,
    /// Nothing was stored, because a condition does not hold.
    ConditionFailed {
        /// Which of the write's conditions is the first that does not hold.
        index: u32,
        /// The revision of the key, or the last conditional write on the topic, if there is one.
        current: Option<Timestamp>,
    },
    /// Nothing was stored, because a write with other content was stored under the id at this time.
    IdReused(Timestamp),
    /// Nothing was stored, because the schedule of that name belongs to another user.
    NotOwner,
    /// Nothing was stored, for this reason, such as a limit.
    Refused(Box<str>),
}

/// The stamp of the action at `index` of a write whose first action has the time `first`. `lane` is the
/// write's home lane, one of `lanes` in the cluster.
pub fn stamp_of_action(first: Timestamp, index: u32, lane: LaneId, lanes: u8) -> Stamp {
    Stamp::new(first, lane).advanced_by(index, lanes)
}
