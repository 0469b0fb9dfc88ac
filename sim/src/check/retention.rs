//! The checkers' own statement of when a sample may leave history: by a policy, a purge, the storage
//! limit or a truncated log. Other checkers ask here whether a missing sample has an excuse.
//!
//! Throughout, `pinned_at` is the time from which a durable subscription or group has needed the sample, so
//! that history must keep it. A sample's `id` is its index in `RunRecord::published`.

use std::time::Duration;

use tidings_node::WhenFull;
use tidings_protocol::wire::{Gap, GapReason};

use super::evidence::Evidence;
use crate::history::PublishOutcome;
use crate::pattern::matches;
use crate::scenario::{ActionKind, Policy};

/// An upper bound on the bytes that a sample takes in a log besides its payload, even in a batch by itself.
const OVERHEAD_BYTES: u64 = 200;

/// The most specific policy that matches the sample. At the first level where two patterns differ, a
/// name beats `+`, and `+` beats `#`.
pub(super) fn policy_of<'a>(evidence: &Evidence<'a>, id: usize) -> Option<&'a Policy> {
    policy_of_topic(evidence, &evidence.history.published[id].topic)
}

/// Like [`policy_of`], for any topic.
pub(super) fn policy_of_topic<'a>(evidence: &Evidence<'a>, topic: &str) -> Option<&'a Policy> {
    let matching =
        evidence.history.policies.iter().filter(|policy| matches(&policy.pattern, topic));
    let rank = |level| ["+", "#"].iter().position(|wildcard| *wildcard == level);
    matching.min_by_key(|policy| Vec::from_iter(policy.pattern.split('/').map(rank)))
}

/// The ids of the samples that may have been stored after the sample `id`.
pub(super) fn maybe_stored_later(
    evidence: &Evidence<'_>,
    id: usize,
) -> impl Iterator<Item = usize> {
    let may_be_later = move |&other: &usize| {
        let sample = &evidence.history.published[other];
        match evidence.stamps[other] {
            Some(stamp) => Some(stamp) > evidence.stamps[id],
            None => sample.outcome != PublishOutcome::NotStored && !sample.is_best_effort(),
        }
    };
    (0..evidence.stamps.len()).filter(move |&other| other != id).filter(may_be_later)
}

/// How long history keeps the sample if no durable subscription or group needs it. `None` if the sample's
/// policy takes no account of those.
pub(super) fn unpinned_span(evidence: &Evidence<'_>, id: usize) -> Option<Duration> {
    let config = evidence.scenario.node.history;
    match policy_of(evidence, id) {
        Some(policy) => policy.until_acked.then_some(config.grace),
        None => Some(config.keep),
    }
}

/// Whether the sample may have left history for this reason by the time `at`.
pub(super) fn may_be_gone_for(
    evidence: &Evidence<'_>,
    id: usize,
    reason: GapReason,
    at: Duration,
    pinned_at: Duration,
) -> bool {
    let published = &evidence.history.published;
    let sample = &published[id];
    let policy = policy_of(evidence, id);
    let config = evidence.scenario.node.history;
    // However the clocks step, history ages at most twice as fast as true time.
    let may_be_older = |span: Duration, at: Duration| {
        evidence.may_have_passed(span, sample.at, at)
            && span <= 2 * at.saturating_sub(sample.at) + evidence.clock_error
    };
    match (reason, policy) {
        (GapReason::Age, None) | (GapReason::Acknowledged, Some(_)) => {
            unpinned_span(evidence, id).is_some_and(|span| may_be_older(span, at.min(pinned_at)))
        }
        (GapReason::Age, Some(policy)) => policy.keep.is_some_and(|keep| may_be_older(keep.0, at)),
        (GapReason::Superseded, Some(&Policy { last: Some(last), .. })) => {
            maybe_stored_later(evidence, id)
                .filter(|&other| published[other].topic == sample.topic)
                .nth(last as usize - 1)
                .is_some()
        }
        (GapReason::Size, Some(&Policy { max_bytes: Some(max_bytes), .. })) => {
            bytes_from(evidence, id) > max_bytes
        }
        (GapReason::Expired, _) => sample.is_retained && evidence.may_have_expired(sample, at),
        (GapReason::Evicted, _) => {
            let is_protected = policy.is_some_and(|policy| policy.all || policy.until_acked);
            let is_allowed = match config.when_full {
                WhenFull::Evict => true,
                WhenFull::EvictUnneeded => sample.at <= pinned_at,
                WhenFull::Refuse => false,
            };
            !is_protected
                && is_allowed
                && config.limit.is_some_and(|limit| 2 * evidence.bytes > limit.0)
        }
        (GapReason::Purged, _) => evidence.history.begun_actions(ActionKind::Purge).any(|purge| {
            matches(&purge.spec.target, &sample.topic)
                && purge.began_at <= Some(at)
                && purge.ended_at.is_none_or(|ended_at| sample.at <= ended_at)
        }),
        (GapReason::Truncated, _) => evidence.scenario.may_lose_log_end(),
        _ => false,
    }
}

/// An upper bound on the bytes that the sample and all later samples under its policy take. Lanes are
/// trimmed in whole spans of time, so the samples just before this one count as well.
fn bytes_from(evidence: &Evidence<'_>, id: usize) -> u64 {
    let published = &evidence.history.published;
    let policy = policy_of(evidence, id);
    let is_near_or_later = |other: usize| {
        published[other].last_at + evidence.clock_error + evidence.slip.loss >= published[id].at
            || evidence.stamps[other] > evidence.stamps[id]
    };
    (0..published.len())
        .filter(|&other| is_near_or_later(other) && policy_of(evidence, other) == policy)
        .map(|other| published[other].size.max(32) as u64 + OVERHEAD_BYTES)
        .sum()
}

/// Whether a purge, a policy or the storage limit may have removed the sample by the time `at`.
pub(super) fn may_be_gone(
    evidence: &Evidence<'_>,
    id: usize,
    at: Duration,
    pinned_at: Duration,
) -> bool {
    use GapReason::*;
    let is_possible = |reason| may_be_gone_for(evidence, id, reason, at, pinned_at);
    is_possible(Purged)
        || evidence.scenario.trims()
            && [Age, Acknowledged, Superseded, Size, Evicted].into_iter().any(is_possible)
}

/// Whether one of the gaps that cover the sample has a reason that may apply to it by the time `at`. `None`
/// if no gap covers the sample.
pub(super) fn is_justified_by_gap<'g>(
    evidence: &Evidence<'_>,
    id: usize,
    gaps: impl Iterator<Item = &'g Gap>,
    at: Duration,
    pinned_at: Duration,
) -> Option<bool> {
    let is_of_history = |gap: &&Gap| !gap.reason.is_best_effort();
    let covers = |gap: &&Gap| {
        evidence.stamps[id].is_none_or(|stamp| (gap.from..=gap.to).contains(&stamp.time()))
    };
    let mut reasons: Vec<_> =
        gaps.filter(is_of_history).filter(covers).map(|gap| gap.reason).collect();
    if reasons.is_empty() {
        return None;
    }
    reasons.sort();
    reasons.dedup();
    Some(reasons.into_iter().any(|reason| may_be_gone_for(evidence, id, reason, at, pinned_at)))
}
