//! Counts of keyed writes and reads, for metrics.

use tidings_protocol::keyed::WriteOutcome;

use crate::log::Cause;

/// Totals since the broker started. A write is counted by the leader that commits it, and a read by the
/// client's broker, so each counts once in the cluster.
#[derive(Clone, Copy, Debug, Default)]
pub struct WriteCounters {
    /// The writes that were stored.
    pub stored: u64,
    /// The writes that repeated an earlier one with the same id.
    pub duplicates: u64,
    /// The writes whose condition did not hold, or whose id had been used for other content.
    pub conflicts: u64,
    /// The writes that a lane refused, as for a limit.
    pub refused: u64,
    /// The keys whose TTLs ran out.
    pub expired_keys: u64,
    /// The times that a schedule published its sample.
    pub fired_schedules: u64,
    /// The times that a schedule stored a dead letter instead, since its user lacked the right.
    pub denied_schedules: u64,
    /// The reads of keys and schedules that this broker's clients asked for.
    pub reads: u64,
}

impl WriteCounters {
    /// Counts a committed entry that has `sample_count` samples.
    pub(crate) fn record(&mut self, cause: &Cause, sample_count: u32) {
        match cause {
            Cause::Client { outcomes, .. } => {
                for outcome in outcomes.iter() {
                    match outcome {
                        WriteOutcome::Stored(_) | WriteOutcome::Scheduled { .. } => {
                            self.stored += 1
                        }
                        WriteOutcome::Duplicate(_) => self.duplicates += 1,
                        WriteOutcome::ConditionFailed { .. } | WriteOutcome::IdReused(_) => {
                            self.conflicts += 1
                        }
                        WriteOutcome::NotOwner | WriteOutcome::Refused(_) => self.refused += 1,
                        WriteOutcome::NotFound => {}
                    }
                }
            }
            Cause::Expiry => self.expired_keys += u64::from(sample_count),
            Cause::Schedules { fired, denied } => {
                self.fired_schedules += u64::from(*fired);
                self.denied_schedules += u64::from(*denied);
            }
        }
    }
}
