//! What a node reports about keyed writes: the sizes of a lane's indexes, their limits, and counters.

use serde::{Deserialize, Serialize};

/// A number for each of a lane's indexes: how many rows it has, or how many it may have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct IndexSizes {
    /// The keys of the lane's buckets, which `limits.keys` bounds.
    pub keys: u64,
    /// The topics whose last conditional write is remembered, which `limits.keys` bounds separately.
    pub conditional_topics: u64,
    /// The remembered ids, which `limits.ids` bounds.
    pub ids: u64,
    /// The pending schedules, which `limits.schedules` bounds.
    pub schedules: u64,
}

/// A node's counts of keyed writes and reads. A write is counted by the leader that commits it, and a
/// read by the client's broker, so each counts once in the cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KeyedTotals {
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
    /// The reads of keys and schedules.
    pub reads: u64,
}
