//! Statistics of what each block of a lane holds that can be removed, now or later. Trimming and
//! compaction plan from these, without reading the blocks.
//!
//! A block is counted again only when something that bears on it has changed.
//!
//! To *count* a block is to read it and work out these statistics. A sample is *trimmable* if it is
//! kept only as history, and *superseded* if it has fallen out of its topic's last N.

use std::collections::BTreeMap;
use std::io;

use tidings_protocol::wire::GapReason;
use tidings_protocol::{Stamp, Timestamp};
use tidings_replication::{Archive, Block, Segment};

use super::catalog::Catalog;
use super::changelog_index::ChangelogIndex;
use super::disposition::Disposition;
use super::expiries::Expiries;
use super::round::CleanerInput;
use crate::log::{RangeTombstones, StoredBatch};

/// One policy's samples in a block fall into up to this many buckets, after one for the oldest
/// sample alone.
const BUCKETS_PER_POLICY: usize = 32;

/// Consecutive samples under one policy, which a range tombstone would free.
#[derive(Clone, Copy, Debug)]
pub struct Bucket {
    pub policy_index: usize,
    pub first: Timestamp,
    pub last: Timestamp,
    pub bytes: u64,
}

/// What one block holds. Sizes include each sample's share of its entry's overhead.
#[derive(Debug, Default)]
pub struct BlockStats {
    /// The index of the block's last entry when it was counted. An open block may have grown since.
    last_entry_index: u64,
    /// The trimmable samples, in stamp order within each policy.
    pub buckets: Vec<Bucket>,
    /// The size of the samples that compaction would keep.
    pub kept_bytes: u64,
    /// The size of the samples that compaction would drop.
    pub dead_bytes: u64,
    /// Whether the block has an entry that stands for samples lost to damage. That entry must be
    /// kept too.
    pub has_loss: bool,
    /// Whether the block has a sample that only a purge's tombstone hides from readers.
    pub has_purged: bool,
    /// For each policy index, the span of the superseded samples that await a tombstone.
    pub superseded: BTreeMap<usize, (Timestamp, Timestamp)>,
    /// The expired retained values that await a tombstone.
    pub expired: Expiries,
    /// Of the samples here that are still flagged as retained though a newer value exists, the
    /// earliest time of such a newer value. `END` if there is none.
    pub first_replaced_at: Timestamp,
    /// The times of the first and the last cleared or expired retained value that must stay.
    pub retained_tombstones: Option<(Timestamp, Timestamp)>,
    /// The times of the first and the last sample of a changelog that the horizon has yet to pass.
    pub beyond_horizon: Option<(Timestamp, Timestamp)>,
    /// When time alone makes these statistics stale.
    changes_at: Timestamp,
}

impl BlockStats {
    /// Works out a block's statistics from its `batches`. `has_loss` says whether it has an entry
    /// that stands for lost samples.
    pub fn count(
        block: &Block,
        batches: &[StoredBatch],
        has_loss: bool,
        input: &CleanerInput,
        (catalog, changelogs): (&mut Catalog, &ChangelogIndex),
    ) -> io::Result<Self> {
        let mut stats = Self {
            last_entry_index: block.last.index,
            has_loss,
            first_replaced_at: Timestamp::END,
            changes_at: Timestamp::END,
            ..Self::default()
        };
        // By policy index, the time and size of each sample.
        let mut trimmable: BTreeMap<usize, Vec<(Timestamp, u64)>> = BTreeMap::new();
        for stored in batches {
            let tombstones = &input.lanes[stored.stamp.lane().index()].range_tombstones;
            let overhead = stored.overhead_bytes() / stored.samples().count().max(1) as u64;
            for (stamp, record, encoded) in stored.samples() {
                let origin = stored.batch.origin;
                let disposition =
                    Disposition::of(&record, stamp, origin, input, (catalog, changelogs))?;
                let time = stamp.time();
                let bytes = encoded.len() as u64 + overhead;
                stats.add_sample(record.topic, time, bytes, &disposition);
                stats.has_purged |= record.is_history() && tombstones.is_purged(record.topic, time);
                if disposition.is_trimmable {
                    trimmable.entry(disposition.policy_index).or_default().push((time, bytes));
                }
            }
        }
        for (policy_index, samples) in trimmable {
            let (oldest, rest) = samples.split_at(1);
            let chunks = rest.chunks(samples.len().div_ceil(BUCKETS_PER_POLICY));
            for chunk in [oldest].into_iter().chain(chunks) {
                let bytes = chunk.iter().map(|&(_, bytes)| bytes).sum();
                stats.buckets.push(Bucket {
                    policy_index,
                    first: chunk[0].0,
                    last: chunk[chunk.len() - 1].0,
                    bytes,
                });
            }
        }
        catalog.flush()?;
        Ok(stats)
    }

    /// Adds one sample to the totals and spans, according to what compaction would do with it.
    /// Samples must be added in stamp order.
    fn add_sample(&mut self, topic: &str, time: Timestamp, bytes: u64, disposition: &Disposition) {
        if disposition.kept_as.is_some() {
            self.kept_bytes += bytes;
        } else {
            self.dead_bytes += bytes;
        }
        match disposition.awaits_tombstone {
            Some(GapReason::Expired) => self.expired.add(topic, (time, time)),
            Some(_) => {
                self.superseded.entry(disposition.policy_index).or_insert((time, time)).1 = time
            }
            None => {}
        }
        if disposition.awaits_horizon {
            self.beyond_horizon.get_or_insert((time, time)).1 = time;
        }
        if disposition.is_retained_tombstone {
            self.retained_tombstones.get_or_insert((time, time)).1 = time;
        }
        if let Some(replaced_at) = disposition.replaced_at {
            self.first_replaced_at = self.first_replaced_at.min(replaced_at);
        }
        if let Some(changes_at) = disposition.changes_at {
            self.changes_at = self.changes_at.min(changes_at);
        }
    }

    /// Counts `bytes` that were kept as dropped, since a sample of time `replaced_at` has replaced them.
    fn note_replaced(&mut self, bytes: u64, replaced_at: Timestamp) {
        self.kept_bytes = self.kept_bytes.saturating_sub(bytes);
        self.dead_bytes += bytes;
        self.first_replaced_at = self.first_replaced_at.min(replaced_at);
    }

    /// Whether the block must be counted again. `changed_spans` are those in which the range
    /// tombstones have changed.
    fn is_stale(
        &self,
        block: &Block,
        changed_spans: &[(Timestamp, Timestamp)],
        input: &CleanerInput,
    ) -> bool {
        self.last_entry_index != block.last.index
            || self.changes_at <= input.time
            || self.retained_tombstones.is_some_and(|(first, _)| first <= input.all_clean_through)
            || changed_spans
                .iter()
                .any(|&(after, through)| after < block.last.time && block.after.time < through)
    }
}

/// The statistics of one lane's blocks.
#[derive(Debug, Default)]
pub struct LaneStats {
    /// For each segment's file, an item for each block, which is `None` until the block is counted.
    by_file: BTreeMap<String, Vec<Option<BlockStats>>>,
    /// The tombstones under which the blocks were counted.
    range_tombstones: RangeTombstones,
}

impl LaneStats {
    /// Follows the archive's present segments, and forgets the statistics that may no longer be
    /// true. Call this first in each round.
    pub fn refresh(
        &mut self,
        archive: &Archive,
        range_tombstones: &RangeTombstones,
        input: &CleanerInput,
    ) {
        let changed_spans = range_tombstones.changes_since(&self.range_tombstones);
        self.range_tombstones.clone_from(range_tombstones);
        let mut old = std::mem::take(&mut self.by_file);
        for segment in &archive.segments {
            let mut blocks = old.remove(&segment.extent.file).unwrap_or_default();
            blocks.resize_with(segment.blocks.len(), || None);
            for (block, stats) in segment.blocks.iter().zip(&mut blocks) {
                stats.take_if(|stats| stats.is_stale(block, &changed_spans, input));
            }
            self.by_file.insert(segment.extent.file.clone(), blocks);
        }
    }

    /// Forgets the statistics of the block that holds this sample.
    pub fn invalidate(&mut self, archive: &Archive, stamp: Stamp) {
        self.invalidate_span(archive, (stamp.time(), stamp.time()));
    }

    /// Forgets the statistics of the blocks that hold samples from time `first` through `last`.
    pub fn invalidate_span(&mut self, archive: &Archive, (first, last): (Timestamp, Timestamp)) {
        for (segment, block) in archive.blocks_from(|mark| mark.time < first) {
            *self.of_block_mut(segment, block) = None;
            if block.last.time >= last {
                break;
            }
        }
    }

    /// Corrects the statistics of the block that holds the changelog's sample of this `time` and size,
    /// which the sample of time `replaced_at` has made droppable.
    pub fn note_replaced(
        &mut self,
        archive: &Archive,
        (time, bytes): (Timestamp, u32),
        replaced_at: Timestamp,
    ) {
        if let Some((segment, block)) = archive.blocks_from(|mark| mark.time < time).next()
            && let Some(stats) = self.of_block_mut(segment, block)
        {
            stats.note_replaced(bytes.into(), replaced_at);
        }
    }

    fn of_block_mut(&mut self, segment: &Segment, block: &Block) -> &mut Option<BlockStats> {
        let index = segment.blocks.partition_point(|other| other.last.index < block.last.index);
        &mut self.of_segment_mut(segment)[index]
    }

    /// An item for each of the segment's blocks, which is `None` if it is not counted.
    pub fn of_segment(&self, segment: &Segment) -> &[Option<BlockStats>] {
        &self.by_file[&segment.extent.file]
    }

    pub fn of_segment_mut(&mut self, segment: &Segment) -> &mut [Option<BlockStats>] {
        self.by_file.get_mut(&segment.extent.file).expect("the round has refreshed the statistics")
    }

    /// The statistics of all counted blocks, oldest first.
    pub fn counted_blocks<'a>(
        &'a self,
        archive: &'a Archive,
    ) -> impl Iterator<Item = &'a BlockStats> {
        archive.segments.iter().flat_map(|segment| self.of_segment(segment)).flatten()
    }
}
