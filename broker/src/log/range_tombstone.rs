//! What has been removed from a lane's history.
//!
//! Each removal is a range tombstone in the log, and readers apply the tombstones. So replicas
//! agree on which samples exist, whether or not they have compacted their files.
//!
//! A *pin* is the time after which a durable subscription, group or MQTT session still needs the
//! samples of a pattern. Some tombstones spare pinned samples, and some ignore pins.
//!
//! Policies, purges and evictions never remove a stage's keys, which are in *changelogs*. One special
//! tombstone, the *horizon*, applies to changelogs: compaction may drop a key's value only if it was replaced
//! or freed by the horizon's time. So the keys can be read as of any later time, and a follower that is
//! behind the horizon gets a gap.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidings_protocol::access::{REDRIVE_PREFIX, STATE_PREFIX};
use tidings_protocol::topic::Pattern;
use tidings_protocol::wire::{Gap, GapReason};
use tidings_protocol::{Limits, Timestamp};

/// An exception to a tombstone: the samples of the pattern that are stamped later than the time.
pub type Spared = (Pattern, Timestamp);

/// Removes the samples of a pattern within a span of time, but for some exceptions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RangeTombstone {
    /// Tombstones with the same id are merged into one.
    pub id: RangeTombstoneId,
    /// The first time in the span.
    pub from: Timestamp,
    /// The last time in the span.
    pub through: Timestamp,
    /// What another policy governs, or a durable subscription or group still needs.
    pub spared: Vec<Spared>,
}

/// Which topics a tombstone is about, and why it removes their samples.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RangeTombstoneId {
    /// The topics. `None` is every topic.
    pub pattern: Option<Pattern>,
    /// The reason in the gap that readers are given.
    pub reason: GapReason,
    /// For an eviction, true if it ignores pins. For a purge, true for a *merged* purge: one that
    /// stands for purges whose samples have left every replica's files, and is kept only for its
    /// gap. For superseded samples, true for the horizon.
    pub is_forced: bool,
}

/// Past this many purges in a lane, the oldest are merged.
const MANY_PURGES: usize = 256;
/// With this many unmerged purges in a lane, further purges are refused.
const MAX_PURGES: usize = 4 * MANY_PURGES;
/// Purges are merged by their first level. Past this many levels, a merged purge is for every
/// topic.
const MAX_MERGED_PURGES: usize = 64;

impl RangeTombstoneId {
    /// The id of the changelogs' horizon.
    pub(crate) const HORIZON: Self =
        Self { pattern: None, reason: GapReason::Superseded, is_forced: true };

    /// Whether this is a purge that has not been merged.
    pub(crate) fn is_purge(&self) -> bool {
        self.reason == GapReason::Purged && !self.is_forced
    }

    /// Whether this stands for old purges whose samples have left every replica's files. It hides
    /// nothing, and is kept only to give readers a gap.
    fn is_merged_purge(&self) -> bool {
        self.reason == GapReason::Purged && self.is_forced
    }
}

impl RangeTombstone {
    /// Whether readers still get the samples that the tombstone applies to. Such a tombstone only
    /// allows compaction to remove replaced or expired values, or reports samples that are already
    /// gone.
    fn hides_nothing(&self) -> bool {
        matches!(self.id.reason, GapReason::Superseded | GapReason::Expired | GapReason::Truncated)
            || self.id.is_merged_purge()
    }

    /// Whether the sample with this topic and time is within the span and the pattern, and is not
    /// spared.
    fn applies_to(&self, topic: &str, time: Timestamp) -> bool {
        (self.from..=self.through).contains(&time)
            && self.id.pattern.as_ref().is_none_or(|pattern| pattern.matches(topic))
            && !self.spared.iter().any(|(pattern, after)| time > *after && pattern.matches(topic))
            && !topic.starts_with(STATE_PREFIX)
            && self.id != RangeTombstoneId::HORIZON
    }

    /// The time through which the tombstone may have removed samples of the `wanted` pattern.
    fn reach(&self, wanted: &Pattern) -> Timestamp {
        let covering = self.spared.iter().filter(|(pattern, _)| pattern.covers(wanted));
        covering.map(|&(_, after)| after).fold(self.through, Timestamp::min)
    }

    /// The gap later than `after` that this tombstone leaves for a reader of `patterns`, if any.
    fn gap_for(&self, patterns: &[Pattern], after: Timestamp) -> Option<Gap> {
        let overlaps =
            |wanted: &&Pattern| self.id.pattern.as_ref().is_none_or(|own| own.overlaps(wanted));
        // Every group reads a redrive topic, which is pinned only once it has samples. So trimming it
        // is no gap, and whatever else removes its samples is a gap in the group's own patterns too.
        let can_lose = |wanted: &&Pattern| {
            let is_horizon = self.id == RangeTombstoneId::HORIZON;
            if wanted.as_str().starts_with(STATE_PREFIX) {
                return is_horizon || self.id.reason == GapReason::Truncated;
            }
            !is_horizon && (self.id.is_purge() || !wanted.as_str().starts_with(REDRIVE_PREFIX))
        };
        let affected = patterns.iter().filter(overlaps).filter(can_lose);
        let to = affected.map(|wanted| self.reach(wanted)).max()?;
        // A reader may have passed truncated samples before their loss was known.
        let is_found_late = self.id.reason == GapReason::Truncated;
        let from = if is_found_late { self.from } else { self.from.max(after.plus(1)) };
        (from <= to).then(|| Gap::new(self.id.reason, (from, to)))
    }

    /// A tombstone that removes whatever `self` or `old` removes, so that tombstones may be applied
    /// in any order.
    fn merged_with(self, old: Option<&Self>) -> Self {
        // A sample stays spared only if both tombstones spare it or do not reach it.
        let old_spared = old.map_or(&[][..], |old| &old.spared);
        let mut candidates = Vec::new();
        for (old_pattern, old_after) in old_spared {
            candidates.push((self.through.max(*old_after), old_pattern.clone()));
        }
        for (pattern, after) in &self.spared {
            let beyond_old = old.map_or(*after, |old| old.reach(pattern).max(*after));
            candidates.push((beyond_old, pattern.clone()));
            for (old_pattern, old_after) in old_spared {
                if let Some(shared) = old_pattern.intersection(pattern) {
                    candidates.push((*old_after.max(after), shared));
                }
            }
        }
        // An exception is dropped if a wider pattern is spared from the same time or earlier.
        candidates.sort_unstable();
        let mut spared: Vec<Spared> = Vec::new();
        for (after, pattern) in candidates {
            if !spared.iter().any(|(wider, _)| wider.covers(&pattern)) {
                spared.retain(|(narrower, since)| *since < after || !pattern.covers(narrower));
                spared.push((pattern, after));
            }
        }
        let from = old.map_or(self.from, |old| old.from.min(self.from));
        let through = old.map_or(self.through, |old| old.through.max(self.through));
        spared.retain(|&(_, after)| after < through);
        Self { id: self.id, from, through, spared }
    }
}

/// A lane's tombstones: one for each pattern and reason that has ever removed something.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RangeTombstones(BTreeMap<RangeTombstoneId, RangeTombstone>);

impl RangeTombstones {
    /// The one tombstone into which all that were applied under this id have been merged.
    pub(crate) fn get(&self, id: &RangeTombstoneId) -> Option<&RangeTombstone> {
        self.0.get(id)
    }

    /// Merges a committed tombstone into the set. A merged purge uses `spared` to list the purges
    /// that it replaces, each with its end, and those are dropped.
    pub(crate) fn apply(&mut self, mut addition: RangeTombstone) {
        if addition.id.is_merged_purge() {
            for (pattern, through) in std::mem::take(&mut addition.spared) {
                let id = RangeTombstoneId {
                    pattern: Some(pattern),
                    reason: GapReason::Purged,
                    is_forced: false,
                };
                if self.0.get(&id).is_some_and(|purge| purge.through <= through) {
                    self.0.remove(&id);
                }
            }
        }
        let merged = addition.clone().merged_with(self.0.get(&addition.id));
        self.0.insert(addition.id, merged);
    }

    /// Whether applying `addition` would make any difference, and so is worth proposing.
    pub(crate) fn would_change(&self, addition: &RangeTombstone) -> bool {
        if addition.id.is_merged_purge() {
            return self
                .purges()
                .any(|(pattern, through)| addition.spared.contains(&(pattern.clone(), through)));
        }
        let old = self.0.get(&addition.id);
        old != Some(&addition.clone().merged_with(old))
    }

    /// The time by which a changelog's value must have been replaced or freed for compaction to drop it.
    pub(crate) fn horizon(&self) -> Timestamp {
        self.get(&RangeTombstoneId::HORIZON).map_or(Timestamp::START, |horizon| horizon.through)
    }

    /// Every tombstone but the horizon.
    fn of_history(&self) -> impl Iterator<Item = &RangeTombstone> {
        self.0.values().filter(|tombstone| tombstone.id != RangeTombstoneId::HORIZON)
    }

    /// The latest time that any tombstone but the horizon reaches.
    pub(crate) fn through(&self) -> Timestamp {
        self.of_history().map(|tombstone| tombstone.through).max().unwrap_or_default()
    }

    /// Whether the sample with this topic and time is hidden from readers.
    pub fn removes(&self, topic: &str, time: Timestamp) -> bool {
        self.removal(topic, time).is_some()
    }

    /// Why the sample has been removed, if it has.
    pub fn removal(&self, topic: &str, time: Timestamp) -> Option<GapReason> {
        self.0
            .values()
            .find(|tombstone| !tombstone.hides_nothing() && tombstone.applies_to(topic, time))
            .map(|tombstone| tombstone.id.reason)
    }

    /// The latest time through which samples were evicted in spite of pins.
    pub fn forced_evictions_through(&self) -> Option<Timestamp> {
        let forced = self.0.values().filter(|tombstone| {
            tombstone.id.reason == GapReason::Evicted && tombstone.id.is_forced
        });
        forced.map(|tombstone| tombstone.through).max()
    }

    /// The latest time through which anything was removed for the reason.
    pub fn reach_of(&self, reason: GapReason) -> Option<Timestamp> {
        self.0
            .values()
            .filter(|tombstone| tombstone.id.reason == reason)
            .map(|tombstone| tombstone.through)
            .max()
    }

    /// The patterns that have a tombstone with this reason.
    pub(crate) fn patterns_of(&self, reason: GapReason) -> impl Iterator<Item = &Pattern> {
        self.0.keys().filter(move |id| id.reason == reason).flat_map(|id| &id.pattern)
    }

    /// Whether one unmerged purge covers all of `pattern` through this time.
    pub fn has_purged(&self, pattern: &Pattern, through: Timestamp) -> bool {
        let covers = |tombstone: &RangeTombstone| {
            tombstone.id.pattern.as_ref().is_some_and(|own| own.covers(pattern))
        };
        self.0.values().any(|tombstone| {
            tombstone.id.is_purge() && tombstone.through >= through && covers(tombstone)
        })
    }

    /// Whether an unmerged purge hides the sample with this topic and time.
    pub fn is_purged(&self, topic: &str, time: Timestamp) -> bool {
        self.0
            .values()
            .any(|tombstone| tombstone.id.is_purge() && tombstone.applies_to(topic, time))
    }

    /// Each pattern that has been purged and not merged, with the end of its purge.
    pub fn purges(&self) -> impl Iterator<Item = (&Pattern, Timestamp)> {
        let purges = self.0.values().filter(|tombstone| tombstone.id.is_purge());
        purges.filter_map(|tombstone| Some((tombstone.id.pattern.as_ref()?, tombstone.through)))
    }

    /// Whether the lane has so many unmerged purges that the oldest should have their samples
    /// compacted away, and then be merged.
    pub(crate) fn has_many_purges(&self) -> bool {
        self.0.len() > MANY_PURGES && self.purges().count() > MANY_PURGES
    }

    /// False while the lane has so many unmerged purges that another must be refused.
    pub fn has_room_for_purge(&self) -> bool {
        self.purges().count() < MAX_PURGES
    }

    /// The tombstones that replace the oldest purges with one for each first topic level, so that
    /// the set stays small. Patterns that are `is_pending` are left out. Propose the tombstones
    /// only once no replica has any of the purged samples in its files.
    pub fn merge_purges(&self, is_pending: impl Fn(&Pattern) -> bool) -> Vec<RangeTombstone> {
        let mut purges = Vec::from_iter(self.purges().filter(|(pattern, _)| !is_pending(pattern)));
        purges.sort_by_key(|&(_, through)| through);
        purges.truncate(self.purges().count().saturating_sub(MANY_PURGES / 2));
        let mut merged_count = self.0.keys().filter(|id| id.is_merged_purge()).count();
        let mut additions = BTreeMap::new();
        for (pattern, through) in purges {
            let first = pattern.levels().next().filter(|&level| level != "#");
            let wider = first
                .and_then(|level| Pattern::parse(&format!("{level}/#"), &Limits::CEILING).ok());
            let mut id =
                RangeTombstoneId { pattern: wider, reason: GapReason::Purged, is_forced: true };
            if !self.0.contains_key(&id) && !additions.contains_key(&id) {
                merged_count += 1;
                if merged_count > MAX_MERGED_PURGES {
                    id.pattern = None;
                }
            }
            let addition = additions.entry(id.clone()).or_insert(RangeTombstone {
                id,
                from: Timestamp::START,
                through,
                spared: Vec::new(),
            });
            addition.through = through;
            addition.spared.push((pattern.clone(), through));
        }
        additions.into_values().collect()
    }

    /// Whether a tombstone with this reason allows compaction to drop the sample.
    pub(crate) fn permits(&self, reason: GapReason, topic: &str, time: Timestamp) -> bool {
        self.0
            .values()
            .any(|tombstone| tombstone.id.reason == reason && tombstone.applies_to(topic, time))
    }

    /// A gap for each tombstone that may have removed a sample of this time, whatever its topic.
    pub fn gaps_at(&self, time: Timestamp) -> impl Iterator<Item = Gap> {
        let spanning = self
            .of_history()
            .filter(move |tombstone| (tombstone.from..=tombstone.through).contains(&time));
        spanning.map(|tombstone| Gap::new(tombstone.id.reason, (tombstone.from, tombstone.through)))
    }

    /// The gaps later than `after` that a reader of `patterns` must be told of, each with its
    /// cause.
    pub fn gaps<'a>(
        &'a self,
        patterns: &'a [Pattern],
        after: Timestamp,
    ) -> impl Iterator<Item = (&'a RangeTombstoneId, Gap)> {
        let later = self.0.values().filter(move |tombstone| tombstone.through > after);
        later
            .filter_map(move |tombstone| Some((&tombstone.id, tombstone.gap_for(patterns, after)?)))
    }

    /// The spans of time in which these tombstones may differ from `old` in what they remove. Each
    /// span excludes its first time and includes its second.
    pub(crate) fn changes_since(&self, old: &Self) -> Vec<(Timestamp, Timestamp)> {
        let mut spans = Vec::new();
        for new in self.of_history() {
            match old.get(&new.id) {
                None => spans.push((Timestamp::START, new.through)),
                Some(old) if old == new => {}
                Some(old) => {
                    spans.push((old.through, new.through));
                    spans.push((new.from.previous(), old.from.previous()));
                    for (pattern, after) in &old.spared {
                        spans.push((*after, new.reach(pattern)));
                    }
                }
            }
        }
        spans.retain(|(after, through)| after < through);
        spans
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    fn pattern(text: &str) -> Pattern {
        Pattern::parse(text, &Limits::default()).unwrap()
    }

    fn after_applying(additions: &[(u64, &[(&str, u64)])]) -> RangeTombstones {
        let mut range_tombstones = RangeTombstones::default();
        for &(through, spared) in additions {
            let id = RangeTombstoneId { pattern: None, reason: GapReason::Age, is_forced: false };
            let spared =
                spared.iter().map(|&(text, after)| (pattern(text), Timestamp(after))).collect();
            range_tombstones.apply(RangeTombstone {
                id,
                from: Timestamp(1),
                through: Timestamp(through),
                spared,
            });
        }
        range_tombstones
    }

    #[test]
    fn merged_tombstones_remove_just_what_any_one_of_them_does() {
        let mut random = fastrand::Rng::with_seed(1);
        let patterns = ["#", "a/#", "+/b", "a/b", "b/+"];
        for _ in 0..500 {
            let spared = [1, 2, 2].map(|count| {
                Vec::from_iter((0..count).map(|_| (patterns[random.usize(..5)], random.u64(..12))))
            });
            let additions = spared.each_ref().map(|spared| (random.u64(1..10), &spared[..]));
            for (topic, time) in ["a", "a/b", "b/b", "b/c"]
                .into_iter()
                .flat_map(|topic| (1..10).map(move |time| (topic, Timestamp(time))))
            {
                let by_any = additions
                    .iter()
                    .any(|&addition| after_applying(&[addition]).removes(topic, time));
                assert_eq!(
                    after_applying(&additions).removes(topic, time),
                    by_any,
                    "{additions:?} {topic} {time:?}"
                );
            }
        }
    }

    #[test]
    fn merged_purges_free_their_places_keep_their_gaps_and_hide_nothing_else() {
        let mut range_tombstones = RangeTombstones::default();
        for user in 1..=300 {
            let id = RangeTombstoneId {
                pattern: Some(pattern(&format!("users/{user}"))),
                reason: GapReason::Purged,
                is_forced: false,
            };
            range_tombstones.apply(RangeTombstone {
                id,
                from: Timestamp::START,
                through: Timestamp(user),
                spared: Vec::new(),
            });
        }
        for addition in range_tombstones.merge_purges(|pending| pending.as_str() == "users/2") {
            assert!(range_tombstones.would_change(&addition));
            range_tombstones.apply(addition.clone());
            assert!(!range_tombstones.would_change(&addition));
        }
        assert_eq!(range_tombstones.purges().count(), 128);
        let removes = |topic| range_tombstones.removes(topic, Timestamp(1));
        assert_eq!(["users/2", "users/300", "users/other"].map(removes), [true, true, false]);
        let gaps = |text| range_tombstones.gaps(&[pattern(text)], Timestamp::START).count();
        assert_eq!(["users/1", "orders"].map(gaps), [1, 0]);
    }

    #[test]
    fn a_new_pin_brings_nothing_back() {
        let range_tombstones = after_applying(&[(50, &[]), (90, &[("a/#", 10)])]);
        assert_eq!(
            [50, 51].map(|time| range_tombstones.removes("a/b", Timestamp(time))),
            [true, false]
        );
        assert!(range_tombstones.removes("b", Timestamp(90)));
    }

    #[test]
    fn a_wider_pin_inherits_what_a_narrower_one_held() {
        let range_tombstones = after_applying(&[(50, &[("a/#", 10)]), (90, &[("#", 20)])]);
        assert_eq!(
            [20, 21].map(|time| range_tombstones.removes("a/b", Timestamp(time))),
            [true, false]
        );
        assert_eq!(
            [50, 51].map(|time| range_tombstones.removes("b", Timestamp(time))),
            [true, false]
        );
    }

    #[test]
    fn only_readers_that_may_lack_something_get_a_gap() {
        let range_tombstones = after_applying(&[(90, &[("a/#", 10)])]);
        let gap = |text, after| {
            range_tombstones
                .gaps(&[pattern(text)], Timestamp(after))
                .map(|(_, gap)| (gap.from.0, gap.to.0))
                .next()
        };
        assert_eq!([gap("a/b", 10), gap("b", 90)], [None, None]);
        assert_eq!([gap("a/b", 4), gap("#", 10)], [Some((5, 10)), Some((11, 90))]);
    }
}
