//! Chooses sealed segments and rewrites them with only the samples that are kept, under the same
//! stamps. This is what gives disk space back.
//!
//! A *dead* sample is one that a rewrite would drop. A *retained tombstone* is a cleared or expired
//! retained value, which stays only to keep older values from becoming current again. The *catalog*
//! records which samples are each topic's retained value and last N.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use tidings_protocol::access::STATE_PREFIX;
use tidings_protocol::{LaneId, Record, Retention, Timestamp};
use tidings_replication::{Archive, Disk, Segment, SegmentBuilder, apply_all};

use super::block_stats::LaneStats;
use super::catalog::Catalog;
use super::changelog_index::ChangelogIndex;
use super::disposition::Disposition;
use super::round::{CleanerInput, RoundError};
use crate::log::{Entry, StoredBatch};

/// A rewrite also takes up to this many small neighbours on each side, so that files do not
/// multiply.
const MAX_MERGED_NEIGHBOURS: usize = 4;

/// The next step of a lane's compaction.
#[derive(Debug, PartialEq)]
pub enum Plan {
    /// Rewrite the segments at these indexes of the archive.
    Rewrite(Range<usize>),
    /// The segment that should be rewritten must first be sealed.
    Roll,
}

/// Decides when one lane's segments are rewritten.
#[derive(Debug, Default)]
pub struct CompactionPlanner {
    /// Since when each file has had something to drop.
    dirty_since: BTreeMap<String, Timestamp>,
}

impl CompactionPlanner {
    /// Chooses the oldest segment that is worth rewriting or has waited too long, with its small
    /// neighbours. `None` if no segment is due. `latest_retained_tombstone` is the time of the
    /// newest retained tombstone that cannot be dropped yet.
    pub fn plan(
        &mut self,
        archive: &Archive,
        stats: &LaneStats,
        input: &CleanerInput,
        latest_retained_tombstone: Timestamp,
    ) -> Option<Plan> {
        let mut earlier = std::mem::take(&mut self.dirty_since);
        let mut first_due = None;
        for (index, segment) in archive.segments.iter().enumerate() {
            let blocks = || stats.of_segment(segment).iter().flatten();
            let has_dead = blocks().any(|block| block.dead_bytes > 0);
            // A retained tombstone must stay until the older values have lost their retained flags.
            let blocks_tombstone =
                blocks().any(|block| block.first_replaced_at <= latest_retained_tombstone);
            let mut is_overdue = false;
            if has_dead || blocks_tombstone {
                let file = &segment.extent.file;
                let since = earlier.remove(file).unwrap_or(input.time);
                self.dirty_since.insert(file.clone(), since);
                let grace = input.config.grace;
                is_overdue =
                    input.time - since >= if blocks_tombstone { grace } else { 10 * grace };
            }
            let is_purge_due = input.has_many_purges() && blocks().any(|block| block.has_purged);
            if is_overdue
                || is_purge_due
                || is_worth_rewriting(segment, has_dead, archive, stats, input)
            {
                first_due.get_or_insert(index);
            }
        }
        let index = first_due?;
        if index >= archive.sealed {
            return Some(Plan::Roll);
        }
        let is_small = |&other: &usize| {
            archive.segments[other].extent.length < archive.layout.sizes.segment_bytes / 8
        };
        let before = (0..index).rev().take(MAX_MERGED_NEIGHBOURS).take_while(is_small).count();
        let after =
            (index + 1..archive.sealed).take(MAX_MERGED_NEIGHBOURS).take_while(is_small).count();
        Some(Plan::Rewrite(index - before..index + 1 + after))
    }
}

/// Whether a rewrite would free enough of the segment to pay for itself. Near the storage limit,
/// less is enough. `has_dead` says whether the segment has any sample to drop.
fn is_worth_rewriting(
    segment: &Segment,
    has_dead: bool,
    archive: &Archive,
    stats: &LaneStats,
    input: &CleanerInput,
) -> bool {
    // Besides dead samples, the waste includes marks, refusals and saved cursors, which are of no
    // use once a checkpoint has passed them.
    let mut waste = 0;
    for (block, block_stats) in segment.blocks.iter().zip(stats.of_segment(segment)) {
        if let Some(block_stats) = block_stats {
            waste += block.bytes().saturating_sub(block_stats.kept_bytes);
        }
    }
    let length = segment.extent.length;
    let is_near_limit = input.is_near_limit();
    let full_bytes = archive.layout.sizes.segment_bytes;
    let min_waste = match input.config.limit {
        Some(limit) if is_near_limit => {
            (length / 16).max(full_bytes.min(limit.0 / input.lanes.len() as u64) / 32)
        }
        _ => (length / 4).max(full_bytes / 32),
    };
    waste >= min_waste
        && (has_dead || !segment.is_rewritten() && (is_near_limit || waste >= length / 2))
}

/// One rewrite of consecutive segments of a lane.
pub struct Rewrite<'a> {
    pub lane: LaneId,
    pub input: &'a CleanerInput,
    pub stats: &'a LaneStats,
    pub catalog: &'a mut Catalog,
    pub changelogs: &'a mut ChangelogIndex,
    pub disk: &'a mut dyn Disk,
}

impl Rewrite<'_> {
    /// Writes the segments that replace `old`. They are durable, but count for nothing until the
    /// replica takes them. After an error, what was written is removed.
    pub fn run(mut self, old: &[Arc<Segment>]) -> Result<Vec<Segment>, RoundError> {
        let archive = &self.input.lanes[self.lane.index()].archive;
        let mut draft = SegmentBuilder::new(archive.layout, old[0].extent.after, self.input.nonce);
        for segment in old {
            if let Err(error) = self.copy_segment(segment, archive, &mut draft) {
                apply_all(self.disk, draft.abandon())?;
                return Err(error);
            }
        }
        let (segments, changes) = draft.finish(old[old.len() - 1].extent.last);
        if let Err(error) = apply_all(self.disk, changes) {
            apply_all(self.disk, segments.iter().flat_map(Segment::removal_changes).collect())?;
            return Err(error.into());
        }
        Ok(segments)
    }

    /// Appends what is kept of the segment to the draft, a block at a time.
    fn copy_segment(
        &mut self,
        segment: &Segment,
        archive: &Archive,
        draft: &mut SegmentBuilder,
    ) -> Result<(), RoundError> {
        let lane = self.lane;
        let unreadable = |error| RoundError::reading(lane, segment, error);
        for (block, stats) in segment.blocks.iter().zip(self.stats.of_segment(segment)) {
            // A block that keeps nothing need not be read, unless the catalog must forget its
            // samples.
            let keeps_nothing =
                stats.as_ref().is_some_and(|stats| stats.kept_bytes == 0 && !stats.has_loss);
            if keeps_nothing && !self.input.may_be_catalogued(block) {
                continue;
            }
            for (index, data) in
                segment.read(block, &archive.layout, self.disk).map_err(unreadable)?
            {
                let entry = Entry::decode(&data).map_err(unreadable)?;
                if entry.lost_span().is_some() {
                    draft.push(index, data);
                } else if let Some(compacted) = self.compact_entry(&entry)? {
                    draft.push(index, compacted);
                }
            }
            self.catalog.flush()?;
            apply_all(self.disk, draft.take_changes())?;
        }
        Ok(())
    }

    /// The encoded entry of the samples that are kept. `None` if there are none.
    fn compact_entry(&mut self, entry: &Entry) -> Result<Option<Bytes>, RoundError> {
        let mut kept = Vec::new();
        for stored in entry.stored(self.lane) {
            kept.extend(self.compact_batch(&stored)?);
        }
        Ok(Entry::join_kept(kept).map(|entry| entry.encode()))
    }

    /// The entry of what is kept of a batch. The catalog forgets what is dropped.
    fn compact_batch(&mut self, stored: &StoredBatch) -> Result<Option<Entry>, RoundError> {
        let mut kept = Vec::new();
        for (stamp, record, _) in stored.samples() {
            let indexes = (&mut *self.catalog, &*self.changelogs);
            let Disposition { kept_as, policy_index, .. } =
                Disposition::of(&record, stamp, stored.batch.origin, self.input, indexes)?;
            if record.topic.starts_with(STATE_PREFIX) {
                match kept_as {
                    Some(_) => kept.push((stamp.time(), record)),
                    None => self.changelogs.forget(record.topic, stamp.time(), self.catalog)?,
                }
                continue;
            }
            if record.retention.may_be_current()
                && !kept_as.is_some_and(|kept| kept.may_be_current())
            {
                self.catalog.record(record.topic)?.retained.take_if(|current| *current == stamp);
            }
            let leaves_history =
                record.is_history() && matches!(kept_as, None | Some(Retention::OnlyCurrent));
            if leaves_history && self.input.last_n_of(policy_index).is_some() {
                self.catalog.forget(record.topic, stamp)?;
            }
            if let Some(retention) = kept_as {
                kept.push((stamp.time(), Record { retention, ..record }));
            }
        }
        Ok(Entry::from_kept_samples(stored, &kept))
    }
}
