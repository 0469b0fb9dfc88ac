//! Owns the timing of maintenance: when the next task begins, and when a task should also save the age
//! clock, by which history expires. At most one task runs at a time.

use std::time::Duration;

use tidings_protocol::{Moment, Timestamp};

/// When more work is waiting, the pause between tasks is the usual interval divided by this.
const HURRY_FACTOR: u32 = 20;
/// While the lanes are being written, the age clock is saved once in this many intervals.
const SAVE_AGE_INTERVALS: u32 = 5;
/// An idle node saves the age clock only this often.
const SAVE_IDLE_AGE_EVERY: Duration = Duration::from_secs(600);

/// What was true when the age clock was last saved.
struct SavedAge {
    reading: Timestamp,
    latest_lane_time: Timestamp,
}

/// Numbers the maintenance tasks, and says when the next is due.
pub struct Schedule {
    /// The usual time from the start of one task to the start of the next.
    interval: Duration,
    /// The number of the last task that began. Numbers start from a different point in each incarnation.
    last_begun: u64,
    last_finished: u64,
    last_finished_at: Moment,
    due_at: Moment,
    paused_until: Moment,
    saved_age: Option<SavedAge>,
}

impl Schedule {
    pub fn new(interval: Duration, incarnation: u64, now: Moment) -> Self {
        let first_number = incarnation >> 1;
        Self {
            interval,
            last_begun: first_number,
            last_finished: first_number,
            last_finished_at: now,
            due_at: now,
            paused_until: now,
            saved_age: None,
        }
    }

    /// Whether no task is running.
    pub fn is_idle(&self) -> bool {
        self.last_begun == self.last_finished
    }

    /// When the next task may begin, which is `NEVER` while one is running.
    pub fn deadline(&self) -> Moment {
        if self.is_idle() { self.due_at.max(self.paused_until) } else { Moment::NEVER }
    }

    /// Makes the next task due after only a short pause from the end of the last one.
    pub fn hurry(&mut self) {
        self.due_at = self.due_at.min(self.last_finished_at + self.interval / HURRY_FACTOR);
    }

    pub fn pause_until(&mut self, until: Moment) {
        self.paused_until = until;
    }

    /// The number that the next task to begin will have.
    pub fn next_number(&self) -> u64 {
        self.last_begun + 1
    }

    pub fn has_finished(&self, number: u64) -> bool {
        self.last_finished >= number
    }

    /// Records that a task begins, and returns its number.
    pub fn begin(&mut self, now: Moment) -> u64 {
        debug_assert!(self.is_idle(), "only one maintenance task runs at a time");
        self.last_begun += 1;
        self.due_at = now + self.interval;
        self.last_begun
    }

    pub fn finish(&mut self, now: Moment) {
        self.last_finished = self.last_begun;
        self.last_finished_at = now;
    }

    /// Whether a task has been given a reading of the age clock to save since the node started.
    pub fn has_saved_age(&self) -> bool {
        self.saved_age.is_some()
    }

    /// Returns the age clock's `reading` if it is due to be saved, and counts it as saved. An unchanged
    /// `latest_lane_time`, the lanes' newest, shows that the node is idle and can save less often.
    pub fn take_age_to_save(
        &mut self,
        reading: Timestamp,
        latest_lane_time: Timestamp,
    ) -> Option<Timestamp> {
        if let Some(saved) = &self.saved_age {
            let is_idle =
                saved.latest_lane_time == latest_lane_time && saved.reading >= latest_lane_time;
            let pause =
                if is_idle { SAVE_IDLE_AGE_EVERY } else { SAVE_AGE_INTERVALS * self.interval };
            if reading - saved.reading < pause {
                return None;
            }
        }
        self.saved_age = Some(SavedAge { reading, latest_lane_time });
        Some(reading)
    }
}
