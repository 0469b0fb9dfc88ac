//! Decides, from the block statistics, which range tombstones the policies and the storage limit
//! call for next.
//!
//! A policy is named by its index in the cluster's settings. The index after the last stands for
//! the default policy.
//!
//! A *pin* is the time after which a durable subscription, group or MQTT session still needs the
//! samples of a pattern, which are then *awaited*. A *bucket* is a stretch of one policy's samples
//! within a block. A block is *counted* once its statistics are known.

use std::collections::BTreeMap;
use std::time::Duration;

use tidings_protocol::planted::Bug;
use tidings_protocol::topic::Pattern;
use tidings_protocol::wire::GapReason;
use tidings_protocol::{LaneId, Policy, Timestamp};

use super::block_stats::{BlockStats, Bucket, LaneStats};
use super::config::WhenFull;
use super::expiries::Expiries;
use super::round::CleanerInput;
use crate::log::{RangeTombstone, RangeTombstoneId, Spared};

/// A tombstone spares at most this many pinned patterns. The other pins hold back every topic.
const MAX_PINS: usize = 256;
/// Once a lane has this many patterns under which retained values expired, a new one stands for
/// every topic.
const MAX_EXPIRY_PATTERNS: usize = 64;

/// Whether a tombstone spares what durable subscriptions, groups and MQTT sessions have not
/// acknowledged.
#[derive(Clone, Copy, PartialEq)]
enum Pins {
    Spare,
    Ignore,
}

/// One round's planning of tombstones.
pub struct Trimming<'a> {
    input: &'a CleanerInput,
    lane_stats: &'a [LaneStats],
    tombstones: Vec<(LaneId, RangeTombstone)>,
}

impl<'a> Trimming<'a> {
    pub fn new(input: &'a CleanerInput, lane_stats: &'a [LaneStats]) -> Self {
        Self { input, lane_stats, tombstones: Vec::new() }
    }

    /// The tombstones that were planned, each with its lane.
    pub fn into_tombstones(self) -> Vec<(LaneId, RangeTombstone)> {
        self.tombstones
    }

    fn lanes(&self) -> impl Iterator<Item = LaneId> + use<> {
        LaneId::all(self.lane_stats.len() as u8)
    }

    /// The lane's counted blocks, oldest first.
    fn blocks(&self, lane: LaneId) -> impl Iterator<Item = &BlockStats> {
        self.lane_stats[lane.index()].counted_blocks(&self.input.lanes[lane.index()].archive)
    }

    /// The lane's buckets of one policy, oldest first.
    fn buckets(&self, lane: LaneId, policy_index: usize) -> impl Iterator<Item = &Bucket> {
        let all = self.blocks(lane).flat_map(|block| &block.buckets);
        all.filter(move |bucket| bucket.policy_index == policy_index)
    }

    /// The pattern and policy at this index, or `None` for the default policy.
    fn policy(&self, policy_index: usize) -> Option<&(Pattern, Policy)> {
        self.input.settings.policies.get(policy_index)
    }

    fn tombstone_id(&self, policy_index: usize, reason: GapReason) -> RangeTombstoneId {
        let pattern = self.policy(policy_index).map(|(pattern, _)| pattern.clone());
        RangeTombstoneId { pattern, reason, is_forced: false }
    }

    /// The patterns of earlier policies, which take topics from this one and so are spared by its
    /// tombstones.
    fn exceptions(&self, policy_index: usize) -> Vec<Spared> {
        let own = self.policy(policy_index).map(|(own, _)| own);
        let earlier =
            self.input.settings.policies[..policy_index].iter().map(|(pattern, _)| pattern);
        earlier
            .filter(|pattern| own.is_none_or(|own| own.overlaps(pattern)))
            .map(|pattern| (pattern.clone(), Timestamp::START))
            .collect()
    }

    /// Plans a tombstone from time `from` through `through`, unless the lane's log already has its
    /// effect. It leaves out the `spared` samples and, with `Pins::Spare`, the pinned ones.
    fn plan(
        &mut self,
        lane: LaneId,
        id: RangeTombstoneId,
        (from, mut through): (Timestamp, Timestamp),
        mut spared: Vec<Spared>,
        pins: Pins,
    ) {
        let lane_input = &self.input.lanes[lane.index()];
        if pins == Pins::Spare && !Bug::NoPins.is_planted() {
            let overlaps = |pattern| id.pattern.as_ref().is_none_or(|own| own.overlaps(pattern));
            let mut pins =
                Vec::from_iter(lane_input.pins.iter().filter(|(pattern, _)| overlaps(*pattern)));
            pins.sort_by_key(|&(_, floor)| floor);
            if let Some(&(_, &first_unlisted)) = pins.get(MAX_PINS) {
                through = through.min(first_unlisted);
            }
            for (pattern, &floor) in pins {
                if floor < through {
                    spared.push((pattern.clone(), floor));
                }
            }
        }
        let tombstone = RangeTombstone { id, from, through, spared };
        if from <= through && lane_input.range_tombstones.would_change(&tombstone) {
            self.tombstones.push((lane, tombstone));
        }
    }

    /// Plans what the policies and pending purges remove. Ages count up to `now`, at which every
    /// lane and the coordinator must be known to have been up to date. Limits on size apply only if
    /// `is_fully_counted`, which says that every block has its statistics.
    pub fn apply_policies(&mut self, now: Timestamp, is_fully_counted: bool) {
        let config = self.input.config;
        let policies = &self.input.settings.policies;
        self.trim_by_age(policies.len(), now, config.keep, GapReason::Age, Pins::Spare);
        for (policy_index, (_, policy)) in policies.iter().enumerate() {
            if let Some(keep) = policy.keep {
                self.trim_by_age(policy_index, now, keep, GapReason::Age, Pins::Ignore);
            }
            if policy.until_acked {
                self.trim_by_age(
                    policy_index,
                    now,
                    config.grace,
                    GapReason::Acknowledged,
                    Pins::Spare,
                );
            }
            if is_fully_counted && let Some(max_bytes) = policy.max_bytes {
                self.trim_by_size(policy_index, max_bytes);
            }
        }
        for lane in self.lanes() {
            self.permit_compaction(lane);
            self.advance_horizon(lane, now);
            for (pattern, &through) in &self.input.settings.purges {
                let id = RangeTombstoneId {
                    pattern: Some(pattern.clone()),
                    reason: GapReason::Purged,
                    is_forced: false,
                };
                self.plan(lane, id, (Timestamp::START, through), Vec::new(), Pins::Ignore);
            }
        }
    }

    /// Plans to move the lane's horizon past the changelogs' samples that are older than the grace period,
    /// so that compaction may drop the values which those have replaced.
    fn advance_horizon(&mut self, lane: LaneId, now: Timestamp) {
        let grace = self.input.config.grace;
        let cutoff = now - grace;
        let spans = self.blocks(lane).filter_map(|block| block.beyond_horizon);
        // The oldest sample is left a little overdue, so that the horizon moves seldom.
        if let Some((first, last)) = spans.reduce(|all, next| (all.0, next.1))
            && first <= cutoff - grace / 8
        {
            let span = (Timestamp::START, last.min(cutoff));
            self.plan(lane, RangeTombstoneId::HORIZON, span, Vec::new(), Pins::Ignore);
        }
    }

    /// Plans, in each lane, the removal of the policy's samples that are older than `keep`.
    fn trim_by_age(
        &mut self,
        policy_index: usize,
        now: Timestamp,
        keep: Duration,
        reason: GapReason,
        pins: Pins,
    ) {
        let cutoff = now - keep;
        for lane in self.lanes() {
            let due = self.buckets(lane, policy_index).take_while(|bucket| bucket.last <= cutoff);
            let span =
                due.map(|bucket| (bucket.first, bucket.last)).reduce(|all, next| (all.0, next.1));
            // The oldest sample is left a little overdue, so that tombstones are few and large.
            if let Some((first, last)) = span
                && first <= cutoff - keep / 64
            {
                let id = self.tombstone_id(policy_index, reason);
                self.plan(lane, id, (first, last), self.exceptions(policy_index), pins);
            }
        }
    }

    /// Plans the removal of the policy's oldest samples, over all lanes, if they take more than
    /// `max_bytes`.
    fn trim_by_size(&mut self, policy_index: usize, max_bytes: u64) {
        let buckets = self.lanes().flat_map(|lane| self.buckets(lane, policy_index));
        let excess = buckets.map(|bucket| bucket.bytes).sum::<u64>().saturating_sub(max_bytes);
        let mut oldest =
            self.oldest_buckets(excess, |_, bucket| bucket.policy_index == policy_index);
        // The last bucket may hold samples that fit. It is counted again, more finely, once the
        // others are gone.
        oldest.truncate(oldest.len().saturating_sub(1).max(1));
        let id = self.tombstone_id(policy_index, GapReason::Size);
        self.trim_buckets(&oldest, policy_index, id, Pins::Ignore);
    }

    /// Plans the tombstones that allow compaction to drop expired retained values, and samples that
    /// have fallen out of their topic's last N. Readers learn of the gap from these tombstones.
    fn permit_compaction(&mut self, lane: LaneId) {
        let mut superseded = BTreeMap::new();
        let mut expired = Expiries::default();
        for block in self.blocks(lane) {
            for (&policy_index, &span) in &block.superseded {
                superseded.entry(policy_index).or_insert(span).1 = span.1;
            }
            expired.merge(&block.expired);
        }
        for (policy_index, span) in superseded {
            let id = self.tombstone_id(policy_index, GapReason::Superseded);
            self.plan(lane, id, span, self.exceptions(policy_index), Pins::Ignore);
        }
        let reason = GapReason::Expired;
        let earlier =
            Vec::from_iter(self.input.lanes[lane.index()].range_tombstones.patterns_of(reason));
        for pattern in &earlier {
            expired.widen(pattern);
        }
        for (pattern, span) in expired.scopes() {
            let pattern =
                pattern.filter(|new| earlier.len() < MAX_EXPIRY_PATTERNS || earlier.contains(&new));
            let id = RangeTombstoneId { pattern, reason, is_forced: false };
            self.plan(lane, id, span, Vec::new(), Pins::Ignore);
        }
    }

    /// The oldest buckets of all lanes that pass `test`, as many as it takes to hold `bytes`.
    fn oldest_buckets(
        &self,
        bytes: u64,
        test: impl Fn(LaneId, &Bucket) -> bool,
    ) -> Vec<(LaneId, Bucket)> {
        let mut all = Vec::new();
        for lane in self.lanes() {
            let mut lane_bytes = 0;
            for block in self.blocks(lane) {
                for &bucket in block.buckets.iter().filter(|bucket| test(lane, bucket)) {
                    lane_bytes += bucket.bytes;
                    all.push((lane, bucket));
                }
                if lane_bytes >= bytes {
                    break;
                }
            }
        }
        all.sort_by_key(|(_, bucket)| bucket.last);
        let mut count = 0;
        let mut taken_bytes = 0;
        while taken_bytes < bytes
            && let Some((_, bucket)) = all.get(count)
        {
            taken_bytes += bucket.bytes;
            count += 1;
        }
        all.truncate(count);
        all
    }

    /// Plans a tombstone in each lane over those of `buckets` that are of the policy.
    fn trim_buckets(
        &mut self,
        buckets: &[(LaneId, Bucket)],
        policy_index: usize,
        id: RangeTombstoneId,
        pins: Pins,
    ) {
        for lane in self.lanes() {
            let own = buckets
                .iter()
                .filter(|(of, bucket)| *of == lane && bucket.policy_index == policy_index);
            let spans = own.map(|(_, bucket)| (bucket.first, bucket.last));
            if let Some(span) = spans.reduce(|all, next| (all.0.min(next.0), next.1)) {
                self.plan(lane, id.clone(), span, self.exceptions(policy_index), pins);
            }
        }
    }

    /// Evicts down to 80% of `limit`: first what no pin awaits, and then the rest if `when-full`
    /// allows. Nothing is planned unless `may_plan`.
    ///
    /// Returns whether eviction and compaction can keep the node under 95% of the limit.
    pub fn evict(&mut self, limit: u64, may_plan: bool) -> bool {
        let when_full = self.input.config.when_full;
        if when_full == WhenFull::Refuse {
            return false;
        }
        let evicts_awaited = when_full == WhenFull::Evict || Bug::EvictsAwaited.is_planted();
        let kept: u64 =
            self.lanes().flat_map(|lane| self.blocks(lane)).map(|block| block.kept_bytes).sum();
        let policies = self.evictable_policies();
        let evicted_through = self.evicted_through(&policies);
        // A bucket is untried if no eviction has reached it. One that an eviction reached and
        // spared is awaited, or was until lately. A bucket of a policy that forbids eviction is
        // neither.
        let reach = |lane, bucket: &Bucket| evicted_through.get(&(lane, bucket.policy_index));
        let is_untried = |lane, bucket: &Bucket| {
            reach(lane, bucket).is_some_and(|&through| bucket.last > through)
        };
        let was_spared = |lane, bucket: &Bucket| {
            reach(lane, bucket).is_some_and(|&through| bucket.last <= through)
        };
        let lowest_pins =
            Vec::from_iter(self.input.lanes.iter().map(|lane| lane.pins.values().copied().min()));
        let is_awaited = |lane: LaneId, bucket: &Bucket| {
            lowest_pins[lane.index()].is_some_and(|pin| bucket.last > pin)
        };

        let excess = kept.saturating_sub(limit / 5 * 4);
        let untried = self.oldest_buckets(excess, is_untried);
        let remaining = excess.saturating_sub(total_bytes(&untried));
        let mut spared = self.oldest_buckets(remaining, |lane, bucket| {
            was_spared(lane, bucket) && (evicts_awaited || !is_awaited(lane, bucket))
        });
        let freed = total_bytes(&untried) + total_bytes(&spared);
        if !evicts_awaited && total_bytes(&spared) < remaining {
            // A bucket does not say which pins await it, so all that was spared is tried again.
            spared = self.oldest_buckets(u64::MAX, was_spared);
        }
        if may_plan && kept >= limit / 20 * 17 {
            for policy_index in policies {
                let id = self.tombstone_id(policy_index, GapReason::Evicted);
                self.trim_buckets(&untried, policy_index, id.clone(), Pins::Spare);
                if evicts_awaited {
                    let forced = RangeTombstoneId { is_forced: true, ..id };
                    self.trim_buckets(&spared, policy_index, forced, Pins::Ignore);
                } else {
                    self.trim_buckets(&spared, policy_index, id, Pins::Spare);
                }
            }
        }
        kept.saturating_sub(freed) < limit / 20 * 19
    }

    /// The policies whose samples may be evicted: all but those that keep everything, or keep until
    /// acknowledged.
    fn evictable_policies(&self) -> Vec<usize> {
        let is_protected =
            |index| self.policy(index).is_some_and(|(_, policy)| policy.all || policy.until_acked);
        (0..=self.input.settings.policies.len()).filter(|&index| !is_protected(index)).collect()
    }

    /// For each lane and each of `policies`, how far evictions that spare pins have reached.
    fn evicted_through(&self, policies: &[usize]) -> BTreeMap<(LaneId, usize), Timestamp> {
        let mut reached = BTreeMap::new();
        for lane in self.lanes() {
            for &policy_index in policies {
                let id = self.tombstone_id(policy_index, GapReason::Evicted);
                let tombstone = self.input.lanes[lane.index()].range_tombstones.get(&id);
                reached.insert(
                    (lane, policy_index),
                    tombstone.map_or(Timestamp::START, |tombstone| tombstone.through),
                );
            }
        }
        reached
    }
}

fn total_bytes(buckets: &[(LaneId, Bucket)]) -> u64 {
    buckets.iter().map(|(_, bucket)| bucket.bytes).sum()
}
