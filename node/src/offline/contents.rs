//! Counts the samples, keys and schedules of a lane, for the reports of a check and a rebuild.

use tidings_broker::lane::{LaneState, TableId};
use tidings_protocol::Record;
use tidings_protocol::access::STATE_PREFIX;
use tidings_protocol::keyed::SCHEDULE_PREFIX;

/// How many keys and pending schedules some lanes have.
#[derive(Clone, Copy, Debug, Default)]
pub struct KeyedCounts {
    /// The keys of all buckets.
    pub keys: usize,
    /// The schedules that have yet to fire, or that repeat.
    pub schedules: usize,
}

impl KeyedCounts {
    pub(super) fn of(state: &LaneState) -> Self {
        let count = |table| state.tables.count(table);
        Self { keys: count(TableId::Keys), schedules: count(TableId::Schedules) }
    }
}

impl std::iter::Sum for KeyedCounts {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), |sum, one| Self {
            keys: sum.keys + one.keys,
            schedules: sum.schedules + one.schedules,
        })
    }
}

/// Whether a record counts as a sample. One that stores or removes a schedule or a stage's key does not.
pub(super) fn is_sample(record: &Record<'_>) -> bool {
    !record.topic.starts_with(SCHEDULE_PREFIX) && !record.topic.starts_with(STATE_PREFIX)
}
