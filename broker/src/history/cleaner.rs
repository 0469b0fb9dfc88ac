//! One round of maintenance over all of a node's lanes: catalog new blocks, count stale ones, plan
//! tombstones, and compact.
//!
//! A round reads and writes whole blocks and waits for the disk, so it runs apart from the cores,
//! on a copy of what they know.
//!
//! The *catalog* records which samples are each topic's retained value and last N. To *count* a
//! block is to read it and work out its `BlockStats`: what in it can be removed. A block is *stale*
//! when those may no longer be true.

use tidings_protocol::access::STATE_PREFIX;
use tidings_protocol::topic::Pattern;
use tidings_protocol::{LaneId, Record, Stamp, Timestamp};
use tidings_replication::{Block, Disk, Segment};

use super::backlogs;
use super::block_stats::{BlockStats, LaneStats};
use super::catalog::{Catalog, CatalogStore};
use super::changelog_index::{ChangelogIndex, Freed};
use super::compaction::{CompactionPlanner, Plan, Rewrite};
use super::round::{CleanerInput, CleanerReport, RoundError};
use super::trimming::Trimming;
use crate::log::{Entry, StoredBatch, keys};

/// About how much one round reads for the catalog and the statistics, in segments.
const SEGMENTS_PER_ROUND: u64 = 2;

/// Trims and compacts a node's history. All its state can be rebuilt from the lanes' files.
pub struct Cleaner {
    catalog: Catalog,
    /// For each lane, the time through which its samples are in the catalog.
    catalogued_through: Vec<Timestamp>,
    changelogs: Vec<ChangelogIndex>,
    lane_stats: Vec<LaneStats>,
    planners: Vec<CompactionPlanner>,
    /// Each policy's pattern and last N, when the catalog was begun. `None` if the catalog and the
    /// statistics must be rebuilt.
    policies: Option<Vec<(Pattern, Option<u32>)>>,
    /// How many more bytes this round may read.
    read_budget: u64,
}

impl Cleaner {
    /// A cleaner for this many `lanes`, which keeps its catalog in `store` and clears that first.
    pub fn new(lanes: u8, store: Box<dyn CatalogStore>) -> Self {
        Self {
            catalog: Catalog::new(store),
            catalogued_through: Vec::new(),
            changelogs: Vec::new(),
            lane_stats: Vec::new(),
            planners: LaneId::all(lanes).map(|_| CompactionPlanner::default()).collect(),
            policies: None,
            read_budget: 0,
        }
    }

    /// Forgets all that is known of the lanes' files, because they have been discarded.
    pub fn forget(&mut self) {
        self.policies = None;
        self.planners.fill_with(CompactionPlanner::default);
    }

    /// Runs one round. `disks` has the disk of each lane. The rewrites of the last round must be in
    /// place.
    pub fn run(&mut self, input: &CleanerInput, disks: &mut [impl Disk]) -> CleanerReport {
        let mut report = CleanerReport {
            largest_backlog: backlogs::largest(input, disks),
            ..CleanerReport::default()
        };
        self.catalog.begin_round();
        self.read_budget = SEGMENTS_PER_ROUND * input.lanes[0].archive.layout.sizes.segment_bytes;
        match self.try_run(input, disks, &mut report) {
            Ok(()) => report.has_more |= self.read_budget == 0,
            Err(RoundError::Damage(lane, file)) => report.damaged.push((lane, file)),
            Err(RoundError::Io(error)) => {
                tracing::warn!("the maintenance of history must wait: {error}");
                report.needs_room = error.kind() == std::io::ErrorKind::StorageFull;
                self.policies = None;
            }
        }
        report
    }

    /// Does the work of a round, and fills in `report` as it goes. It stops early if the read
    /// budget runs out before the catalog is complete.
    fn try_run(
        &mut self,
        input: &CleanerInput,
        disks: &mut [impl Disk],
        report: &mut CleanerReport,
    ) -> Result<(), RoundError> {
        self.reset_if_policies_changed(input)?;
        for (stats, lane) in self.lane_stats.iter_mut().zip(&input.lanes) {
            stats.refresh(&lane.archive, &lane.range_tombstones, input);
        }
        for (lane, disk) in LaneId::all(u8::MAX).zip(&mut *disks) {
            self.catalogue_new_blocks(lane, input, disk)?;
            self.index_changelogs(lane, input, disk)?;
        }
        if self.read_budget == 0 {
            // Nothing can be decided from a catalog that is incomplete.
            return Ok(());
        }
        for (lane, disk) in LaneId::all(u8::MAX).zip(&mut *disks) {
            self.compute_block_stats(lane, input, disk)?;
        }
        let is_fully_counted = self.read_budget > 0;
        self.plan_tombstones(input, is_fully_counted, report);
        self.summarize(input, is_fully_counted, report);
        if input.may_rewrite {
            for (lane, disk) in LaneId::all(u8::MAX).zip(disks) {
                self.compact(lane, input, disk, report)?;
            }
            // Publishers must not wait for room that nothing is making.
            let is_idle = input.up_to_date_at.is_some()
                && report.range_tombstones.is_empty()
                && !report.has_more;
            let is_at_limit = input.config.limit.is_some_and(|limit| input.stored_bytes >= limit.0);
            if is_idle && is_at_limit && report.can_stay_under_limit.is_some() {
                report.can_stay_under_limit = Some(false);
            }
        }
        Ok(())
    }

    /// Starts the catalog and the statistics afresh if the policies' patterns or last-N counts have
    /// changed, or if a rebuild has been asked for.
    fn reset_if_policies_changed(&mut self, input: &CleanerInput) -> Result<(), RoundError> {
        let policies =
            input.settings.policies.iter().map(|(pattern, policy)| (pattern.clone(), policy.last));
        let policies = Some(Vec::from_iter(policies));
        if self.policies != policies {
            self.catalog.clear()?;
            self.catalogued_through = vec![Timestamp::START; input.lanes.len()];
            self.changelogs =
                LaneId::all(input.lanes.len() as u8).map(ChangelogIndex::new).collect();
            self.lane_stats = input.lanes.iter().map(|_| LaneStats::default()).collect();
            self.policies = policies;
        }
        Ok(())
    }

    /// Puts in `report` the tombstones that the policies and the storage limit call for. Removal by
    /// size needs the statistics of every block, and so happens only if `is_fully_counted`.
    fn plan_tombstones(
        &self,
        input: &CleanerInput,
        is_fully_counted: bool,
        report: &mut CleanerReport,
    ) {
        let mut trimming = Trimming::new(input, &self.lane_stats);
        if let Some(up_to_date_at) = input.up_to_date_at {
            trimming.apply_policies(up_to_date_at.min(input.age_time), is_fully_counted);
        }
        if let Some(limit) = input.config.limit
            && is_fully_counted
            && input.is_near_limit()
        {
            report.can_stay_under_limit =
                Some(trimming.evict(limit.0, input.up_to_date_at.is_some()));
        }
        report.range_tombstones = trimming.into_tombstones();
    }

    /// Fills in what `report` says of cleared, expired and replaced retained values, and of purges.
    /// What depends on every block is left out unless `is_fully_counted`.
    fn summarize(&self, input: &CleanerInput, is_fully_counted: bool, report: &mut CleanerReport) {
        let blocks = || {
            self.lane_stats
                .iter()
                .zip(&input.lanes)
                .flat_map(|(stats, lane)| stats.counted_blocks(&lane.archive))
        };
        let retained_tombstones = blocks().filter_map(|block| block.retained_tombstones);
        report.latest_retained_tombstone =
            retained_tombstones.map(|(_, last)| last).max().unwrap_or_default();
        if is_fully_counted {
            report.has_compacted_purges =
                input.has_many_purges() && !blocks().any(|block| block.has_purged);
            let heads = input.lanes.iter().map(|lane| lane.archive.last().time);
            // What a changelog's sample replaces is not known until the horizon has passed it.
            let unindexed = blocks().filter_map(|block| Some(block.beyond_horizon?.0));
            let replacements = blocks().map(|block| block.first_replaced_at).chain(unindexed);
            report.clean_through = replacements.map(Timestamp::previous).chain(heads).min();
        }
    }

    /// Reads a block, and charges it to the round's read budget. Returns its batches, and whether
    /// it has an entry that stands for samples lost to damage.
    fn read_block(
        &mut self,
        lane: LaneId,
        segment: &Segment,
        block: &Block,
        input: &CleanerInput,
        disk: &mut dyn Disk,
    ) -> Result<(Vec<StoredBatch>, bool), RoundError> {
        self.read_budget = self.read_budget.saturating_sub(block.bytes());
        let unreadable = |error| RoundError::reading(lane, segment, error);
        let layout = &input.lanes[lane.index()].archive.layout;
        let mut batches = Vec::new();
        let mut has_loss = false;
        for (_, data) in segment.read(block, layout, disk).map_err(unreadable)? {
            let entry = Entry::decode(&data).map_err(unreadable)?;
            has_loss |= entry.lost_span().is_some();
            batches.extend(entry.stored(lane));
        }
        Ok((batches, has_loss))
    }

    /// Adds the lane's samples since the last call to the catalog, while the read budget lasts. A
    /// block that can hold nothing for the catalog is not read.
    fn catalogue_new_blocks(
        &mut self,
        lane: LaneId,
        input: &CleanerInput,
        disk: &mut dyn Disk,
    ) -> Result<(), RoundError> {
        let after = self.catalogued_through[lane.index()];
        for (segment, block) in
            input.lanes[lane.index()].archive.blocks_from(|mark| mark.time <= after)
        {
            if self.read_budget == 0 {
                break;
            }
            if input.may_be_catalogued(block) {
                let (batches, _) = self.read_block(lane, segment, block, input, disk)?;
                for (stamp, record, _) in batches.iter().flat_map(StoredBatch::samples) {
                    if stamp.time() > after && !record.topic.starts_with(STATE_PREFIX) {
                        self.catalogue_sample(stamp, &record, input)?;
                    }
                }
                self.catalog.flush()?;
            }
            self.catalogued_through[lane.index()] = block.last.time;
        }
        Ok(())
    }

    /// Indexes the samples of the lane's changelogs as far as its horizon, while the read budget lasts.
    fn index_changelogs(
        &mut self,
        lane: LaneId,
        input: &CleanerInput,
        disk: &mut dyn Disk,
    ) -> Result<(), RoundError> {
        let archive = &input.lanes[lane.index()].archive;
        let horizon = input.lanes[lane.index()].range_tombstones.horizon();
        let mut after = self.changelogs[lane.index()].through();
        for (segment, block) in archive.blocks_from(move |mark| mark.time <= after) {
            if self.read_budget == 0 || after >= horizon {
                break;
            }
            let through = block.last.time.min(horizon);
            if block.may_have(keys::changelogs()) {
                let (batches, _) = self.read_block(lane, segment, block, input, disk)?;
                let index = &mut self.changelogs[lane.index()];
                let stats = &mut self.lane_stats[lane.index()];
                stats.invalidate_span(archive, (through, through));
                for (stamp, record, encoded) in batches.iter().flat_map(StoredBatch::samples) {
                    let time = stamp.time();
                    if time <= after || time > through {
                        continue;
                    }
                    match index.add(&record, (time, encoded.len() as u32), &mut self.catalog)? {
                        Freed::Nothing => {}
                        Freed::Sample(old, bytes) => {
                            stats.note_replaced(archive, (old, bytes), time)
                        }
                        Freed::Span(first, last) => stats.invalidate_span(archive, (first, last)),
                    }
                }
                self.catalog.flush()?;
            }
            self.changelogs[lane.index()].advance(through);
            after = through;
        }
        Ok(())
    }

    /// Adds a sample to its topic's record in the catalog. If it replaces a retained value, or
    /// pushes a sample out of the last N, that sample's block must be counted again.
    fn catalogue_sample(
        &mut self,
        stamp: Stamp,
        record: &Record<'_>,
        input: &CleanerInput,
    ) -> Result<(), RoundError> {
        let mut invalidate = |old: Stamp| {
            let lane = old.lane().index();
            self.lane_stats[lane].invalidate(&input.lanes[lane].archive, old);
        };
        if record.retention.may_be_current()
            && let Some(replaced) = self.catalog.record(record.topic)?.add_retained(stamp)
        {
            invalidate(replaced);
        }
        if record.is_history()
            && let Some(last_n) = input.last_n_of(input.policy_index_of(record.topic))
            && let Some(superseded) =
                self.catalog.record(record.topic)?.add_to_last_n(stamp, last_n)
        {
            invalidate(superseded);
        }
        Ok(())
    }

    /// Reads the lane's blocks that have no statistics and works those out, while the read budget
    /// lasts.
    fn compute_block_stats(
        &mut self,
        lane: LaneId,
        input: &CleanerInput,
        disk: &mut dyn Disk,
    ) -> Result<(), RoundError> {
        let lane_input = &input.lanes[lane.index()];
        // Young history that only the default policy governs is not worth reading yet.
        let is_young = |block: &Block| {
            block.after.time
                > (input.time - input.config.keep).max(lane_input.range_tombstones.through())
        };
        let needs_all = input.is_near_limit() || !input.settings.policies.is_empty();
        for segment in &lane_input.archive.segments {
            for (index, block) in segment.blocks.iter().enumerate() {
                let is_counted = self.lane_stats[lane.index()].of_segment(segment)[index].is_some();
                if !is_counted
                    && self.read_budget > 0
                    && (needs_all || !is_young(block) || input.may_be_catalogued(block))
                {
                    let (batches, has_loss) = self.read_block(lane, segment, block, input, disk)?;
                    let indexes = (&mut self.catalog, &self.changelogs[lane.index()]);
                    let stats = BlockStats::count(block, &batches, has_loss, input, indexes)?;
                    self.lane_stats[lane.index()].of_segment_mut(segment)[index] = Some(stats);
                }
            }
        }
        Ok(())
    }

    /// Does at most one rewrite for the lane, or asks for its open segment to be sealed.
    fn compact(
        &mut self,
        lane: LaneId,
        input: &CleanerInput,
        disk: &mut dyn Disk,
        report: &mut CleanerReport,
    ) -> Result<(), RoundError> {
        let archive = &input.lanes[lane.index()].archive;
        let stats = &self.lane_stats[lane.index()];
        match self.planners[lane.index()].plan(
            archive,
            stats,
            input,
            report.latest_retained_tombstone,
        ) {
            Some(Plan::Rewrite(range)) => {
                let old = &archive.segments[range];
                let (catalog, changelogs) = (&mut self.catalog, &mut self.changelogs[lane.index()]);
                let new = Rewrite { lane, input, stats, catalog, changelogs, disk }.run(old)?;
                let old_files = old.iter().map(|segment| segment.extent.file.clone()).collect();
                report.rewrites.push((lane, old_files, new));
            }
            Some(Plan::Roll) => report.rolls.push(lane),
            None => return Ok(()),
        }
        report.has_more = true;
        Ok(())
    }
}
