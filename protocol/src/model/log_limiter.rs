//! A bound on how often something is logged that any stranger can cause, such as a refused sign-in.

use std::time::Duration;

use super::time::Moment;

const MAX_LINES_PER_PERIOD: u32 = 20;
const PERIOD: Duration = Duration::from_secs(10);

/// Allows twenty lines in ten seconds, and counts the rest.
#[derive(Debug, Default)]
pub struct LogLimiter {
    period_ends: Moment,
    lines: u32,
    left_out: u64,
}

impl LogLimiter {
    /// `None` if a line may not be logged now. Otherwise the text to end the line with, which tells of any
    /// lines that were left out before it.
    pub fn admit(&mut self, now: Moment) -> Option<String> {
        if now >= self.period_ends {
            self.period_ends = now + PERIOD;
            self.lines = 0;
        }
        if self.lines == MAX_LINES_PER_PERIOD {
            self.left_out += 1;
            return None;
        }
        self.lines += 1;
        Some(match std::mem::take(&mut self.left_out) {
            0 => String::new(),
            count => format!(" ({count} such lines were left out before this one)"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_short_and_then_counted() {
        let mut limiter = LogLimiter::default();
        assert_eq!((0..100).filter_map(|_| limiter.admit(Moment(0))).count(), 20);
        assert!(limiter.admit(Moment(0) + PERIOD).unwrap().contains("80 such lines"));
    }
}
