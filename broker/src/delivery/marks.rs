//! Asks idle lanes for marks, on behalf of all the readers that wait on them.

use std::time::Duration;

use tidings_protocol::{LaneId, Moment, Timestamp};

/// A request may be lost, as when its leader changes.
const ASK_AGAIN: Duration = Duration::from_millis(50);
/// Subscribers are told of a lane that keeps them waiting this long.
const NOTICE_AFTER: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug)]
struct Asked {
    time: Timestamp,
    first: Moment,
    last: Moment,
}

/// Each lane has at most one request outstanding, so a busy reader's requests share their marks.
#[derive(Debug)]
pub struct Marks(Vec<Option<Asked>>);

impl Marks {
    pub fn new(lanes: usize) -> Self {
        Self(vec![None; lanes])
    }

    /// Whether to ask the lane, which stands at `head`, to move on to `wanted`.
    pub fn should_ask(
        &mut self,
        lane: LaneId,
        head: Timestamp,
        wanted: Timestamp,
        now: Moment,
    ) -> bool {
        let asked = &mut self.0[lane.index()];
        *asked = asked.filter(|asked| head < asked.time.min(wanted));
        let is_due = head < wanted && asked.is_none_or(|asked| now >= asked.last + ASK_AGAIN);
        if is_due {
            *asked = Some(Asked {
                last: now,
                ..asked.unwrap_or(Asked { time: wanted, first: now, last: now })
            });
        }
        is_due
    }

    pub fn is_overdue(&self, lane: LaneId, now: Moment) -> bool {
        self.0[lane.index()].is_some_and(|asked| now >= asked.first + NOTICE_AFTER)
    }

    pub fn deadline(&self) -> Moment {
        self.0.iter().flatten().map(|asked| asked.last + ASK_AGAIN).fold(Moment::NEVER, Moment::min)
    }
}
