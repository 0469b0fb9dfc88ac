//! The broker's counters for metrics. Each sample is counted once in the cluster: by the leader
//! that stores it, or by the broker that takes it as best-effort.

use std::time::Duration;

use tidings_protocol::access::DEAD_LETTER_PREFIX;
use tidings_protocol::vitals::Latencies;
use tidings_protocol::{Batch, LaneId};

use crate::keyed::WriteCounters;

/// Totals since the broker started.
#[derive(Clone, Debug, Default)]
pub struct SampleCounters {
    /// For each lane, the samples that were committed while this broker led it.
    pub stored: Vec<u64>,
    /// The best-effort samples that this broker's clients published.
    pub best_effort: u64,
    /// How many of the stored samples were dead letters.
    pub dead_letters: u64,
    /// The encoded size of the stored and best-effort samples.
    pub bytes: u64,
    /// The time from stamping to commit, for each stored sample.
    pub latencies: Latencies,
    /// What became of keyed writes, keys and schedules.
    pub keyed: WriteCounters,
}

impl SampleCounters {
    /// Counts a committed batch. `commit_latency` is measured by the leader's clock alone, since a
    /// publisher's clock is off by more than that.
    pub(crate) fn record_stored(&mut self, lane: LaneId, batch: &Batch, commit_latency: Duration) {
        self.stored[lane.index()] += u64::from(batch.count);
        self.bytes += batch.body.len() as u64;
        self.latencies.record(commit_latency, batch.count);
        if batch
            .records()
            .next()
            .is_some_and(|(record, _)| record.topic.starts_with(DEAD_LETTER_PREFIX))
        {
            self.dead_letters += u64::from(batch.count);
        }
    }

    pub(crate) fn record_best_effort(&mut self, batch: &Batch) {
        self.best_effort += u64::from(batch.count);
        self.bytes += batch.body.len() as u64;
    }
}
