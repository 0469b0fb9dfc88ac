//! Leaves a busy worker without requests now and then, so that a stray line shows.
//!
//! Under the `lines` protocol any line is a valid answer. After a stray one, the program is always one
//! answer behind, and its last answer of each round passes for the first of the next. That shows only when
//! a line comes while no request is pending, which never happens to a worker with a backlog.

use std::time::{Duration, Instant};

/// The least time from one check to the next.
const MIN_INTERVAL: Duration = Duration::from_secs(2);
/// A slow worker is checked less often, so that its pauses take only one part in this many of its time.
const INTERVAL_PER_PAUSE: u32 = 50;
/// Added to each pause, for a line to get through the pipe.
const PIPE_DELAY: Duration = Duration::from_millis(1);

/// When a worker last showed that it had nothing more to write.
#[derive(Debug)]
pub struct QuietCheck {
    passed_at: Instant,
}

impl QuietCheck {
    pub fn new(now: Instant) -> Self {
        Self { passed_at: now }
    }

    /// How long a worker must write nothing, with no request pending, to pass the check.
    pub fn pause(time_per_answer: Duration) -> Duration {
        time_per_answer * 3 / 2 + PIPE_DELAY
    }

    /// Whether the worker must pass the check before its next round.
    pub fn is_due(&self, time_per_answer: Duration, now: Instant) -> bool {
        now - self.passed_at >= MIN_INTERVAL.max(Self::pause(time_per_answer) * INTERVAL_PER_PAUSE)
    }

    /// Notes a long enough pause, whether it was made for the check or for lack of inputs.
    pub fn note_passed(&mut self, now: Instant) {
        self.passed_at = now;
    }
}
