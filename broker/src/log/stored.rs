//! Committed samples as readers see them: stamped batches, and pages of history.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidings_protocol::{Batch, Record, Stamp, Timestamp};

use super::range_tombstone::RangeTombstones;

/// The approximate size of a log record's header and an entry's header together.
const ENTRY_OVERHEAD_BYTES: u64 = 84;

/// A committed batch. Its samples have consecutive stamps, one nanosecond apart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredBatch {
    /// The stamp of the first sample.
    pub stamp: Stamp,
    /// The samples. A placeholder stands for each that compaction or filtering has withdrawn.
    pub batch: Batch,
}

impl StoredBatch {
    /// Stamps `batch`, a range of this batch's samples, with the stamps that they have here.
    pub(crate) fn part(&self, batch: Batch) -> Self {
        let first = self.stamp.time().plus((batch.sequence - self.batch.sequence) as u32);
        Self { stamp: Stamp::new(first, self.stamp.lane()), batch }
    }

    /// The time in the last sample's stamp.
    pub fn last_time(&self) -> Timestamp {
        self.stamp.time().plus(self.batch.count - 1)
    }

    /// The samples that were not withdrawn, each with its stamp and the bytes that encode it.
    pub fn samples(&self) -> impl Iterator<Item = (Stamp, Record<'_>, &[u8])> {
        let stamp = |index| Stamp::new(self.stamp.time().plus(index), self.stamp.lane());
        let records = self.batch.records().zip(0..);
        let all = records.map(move |((record, encoded), index)| (stamp(index), record, encoded));
        all.filter(|(_, record, _)| !record.is_withdrawn())
    }

    /// The bytes that the batch takes in a log besides its samples: headers and placeholders.
    pub(crate) fn overhead_bytes(&self) -> u64 {
        let sample_bytes: usize = self.samples().map(|(.., encoded)| encoded.len()).sum();
        ENTRY_OVERHEAD_BYTES + (self.batch.body.len() - sample_bytes) as u64
    }
}

/// The result of one scan of a lane's history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Page {
    /// In stamp order. The log is read in blocks, so some may not match the scan's query.
    pub batches: Vec<StoredBatch>,
    /// How far the scan came. The next scan in the same direction starts from this time.
    pub through: Timestamp,
    /// The first and last times of each span of which no replica has an intact copy.
    pub losses: Vec<(Timestamp, Timestamp)>,
    /// What has been removed from the lane. A reader must apply these, since removed samples stay
    /// in `batches` until compaction.
    pub range_tombstones: Arc<RangeTombstones>,
}

impl Page {
    /// Whether nothing that was stamped after `time` is lost, removed or compacted away in the page's span.
    pub fn is_whole_after(&self, time: Timestamp) -> bool {
        let tombstones = &self.range_tombstones;
        self.losses.is_empty() && tombstones.through().max(tombstones.horizon()) <= time
    }
}
