//! Checks that each sample which a subscription is owed, meaning that it must be delivered, either arrived
//! or was reported as a gap or a skip for a true reason.

use std::collections::BTreeMap;

use tidings_client_core::{After, Error};

use super::access::revocation_of;
use super::evidence::Evidence;
use super::qos::flow_of;
use super::retention::is_justified_by_gap;
use super::skips::ValidSkips;
use super::timeliness::is_refused_its_budget;
use super::violation::{Findings, Rule};
use super::{groups, mismatches, selection};
use crate::history::{PublishOutcome, PublishedSample, Purpose, SubscriptionLog};

/// Checks every durable subscription and group, and that every plain subscription was confirmed and lacks
/// nothing.
pub(super) fn check(evidence: &Evidence<'_>, findings: &mut Findings) {
    groups::check_completeness(evidence, findings);
    for subscription in evidence
        .history
        .subscriptions
        .iter()
        .filter(|subscription| subscription.subscriber.member.is_none())
    {
        let name = &subscription.name;
        match &subscription.ended {
            _ if is_refused_its_budget(subscription) => {}
            ended if revocation_of(evidence, subscription).is_some() => {
                findings.require(
                    matches!(ended, Some(Err(Error::Denied(_)))),
                    Rule::Revoked,
                    || {
                        format!(
                            "{name} was not told that its user had been revoked, but had {ended:?}"
                        )
                    },
                );
            }
            Some(Err(error)) => {
                findings.require(false, Rule::Stalled, || format!("{name} failed: {error}"))
            }
            _ if subscription.confirmed_at.is_none() => {
                findings.require(false, Rule::Stalled, || format!("{name} was never confirmed"));
            }
            _ => {
                check_subscription(evidence, subscription, findings);
                selection::check_completeness(evidence, subscription, findings);
                mismatches::check_both_are_told(evidence, subscription, findings);
            }
        }
    }
}

/// The subscription has executed each sample that it is owed, or has a valid gap or skip for it.
fn check_subscription(
    evidence: &Evidence<'_>,
    subscription: &SubscriptionLog,
    findings: &mut Findings,
) {
    let history = evidence.history;
    let name = &subscription.name;
    // A closing check that resumes another subscription is owed what the original was owed, less what the
    // original had executed.
    let (origin, done) = match subscription.purpose {
        Purpose::Resume { of, executed, .. } => {
            (&history.subscriptions[of], &history.subscriptions[of].executed[..executed])
        }
        _ => (subscription, &[][..]),
    };
    let mut is_executed = vec![false; history.published.len()];
    for &id in done.iter().chain(&subscription.executed) {
        is_executed[id] = true;
    }
    let mut arrivals = vec![None; history.published.len()];
    for (delivery, id) in subscription.samples() {
        arrivals[id] = Some(delivery.at);
    }
    let ended_at = subscription.completed_at().unwrap_or(history.ended_at);

    // The loop runs backwards, so that for each missing sample it knows when a later sample of the
    // same flow arrived. The subscriber had passed the missing sample by then.
    let mut passed_at_by_flow = BTreeMap::new();
    let mut excused = 0;
    let valid_skips = ValidSkips::new(evidence, origin);
    for (id, sample) in history.published.iter().enumerate().rev() {
        let passed_at = passed_at_by_flow.entry(flow_of(sample)).or_insert(ended_at);
        *passed_at = arrivals[id].unwrap_or(*passed_at);
        let is_stored = match subscription.purpose {
            Purpose::Restored { as_of } => evidence.was_acknowledged_by(id, as_of),
            _ => evidence.is_stored_before_audit(id),
        };
        let is_in_span =
            origin.subscriber.since_start || origin.confirmed_at.is_some_and(|at| sample.at > at);
        let is_owed =
            is_in_span && (is_stored || is_owed_best_effort(evidence, subscription, sample));
        if is_executed[id] || !is_owed || !evidence.is_matched(subscription, id) {
            continue;
        }
        // A sample that was being executed when its subscriber crashed is owed again, and may
        // expire meanwhile.
        let is_passed = arrivals[id].is_none() && origin.subscriber.min_interval.is_none();
        let gaps = subscription.gaps.iter().chain(&origin.gaps);
        // A gap in history says nothing about a best-effort sample.
        let in_gap = if is_stored {
            is_justified_by_gap(evidence, id, gaps, ended_at, ended_at)
        } else {
            None
        };
        if in_gap == Some(true) {
            continue;
        }
        if valid_skips.any_holds(id, if is_passed { *passed_at } else { ended_at }) {
            excused += 1;
            continue;
        }
        let rule = rule_broken_by_loss(&subscription.purpose, sample.outcome, in_gap.is_some());
        let stamp = evidence.stamps[id].map_or("unseen".into(), |stamp| stamp.to_string());
        findings.require(false, rule, || {
            format!("{name} lacks sample {id}, published at {:?} and stamped {stamp}", sample.at)
        });
    }
    // A count of skipped samples is lost if its subscriber crashes before reading it.
    let has_every_count =
        subscription.incarnation == 0 && !matches!(subscription.purpose, Purpose::Resume { .. });
    let counted: u64 = subscription.skipped.values().sum();
    findings.require(!has_every_count || counted >= excused, Rule::SilentSkip, || {
        format!("{name} lacks {excused} samples, and was told of {counted}")
    });
}

/// Whether the sample is best-effort and must arrive even so, because nothing disturbed its way.
fn is_owed_best_effort(
    evidence: &Evidence<'_>,
    subscription: &SubscriptionLog,
    sample: &PublishedSample,
) -> bool {
    sample.outcome == PublishOutcome::Relayed
        && evidence.is_fault_free
        && matches!(subscription.purpose, Purpose::Subscriber)
        && subscription.failovers.is_empty()
        && subscription.gaps.is_empty()
        && subscription.confirmed_at < Some(sample.at)
}

/// The rule under which to report a missing sample. `is_in_gap` says that a gap covers the sample, but for
/// a reason that cannot apply to it.
fn rule_broken_by_loss(purpose: &Purpose, outcome: PublishOutcome, is_in_gap: bool) -> Rule {
    match (purpose, outcome) {
        (Purpose::Restored { .. }, _) => Rule::Backup,
        _ if is_in_gap => Rule::RemovedEarly,
        (Purpose::Resume { after: After::Cursor(_), .. }, _) => Rule::Cursor,
        (Purpose::Resume { .. }, _) => Rule::ExecutionTimestamp,
        (Purpose::Replay, PublishOutcome::Pending | PublishOutcome::Unknown) => {
            Rule::ReplicasDiffer
        }
        _ => Rule::Lost,
    }
}
