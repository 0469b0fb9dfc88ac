//! Checks that a revoked user stops receiving, and that a user with a quota keeps to its rate.

use std::ops::Range;
use std::time::Duration;

use super::evidence::Evidence;
use super::violation::{Findings, Rule};
use crate::history::{ActionLog, PublishOutcome, SubscriptionLog};
use crate::scenario::{ActionKind, Fault, Publisher, Scenario};

/// With no fault in force for this long, every broker knows what the coordinator has committed.
const PROPAGATION_TIME: Duration = Duration::from_secs(2);
/// A client library may publish this many seconds' worth of its user's quota early. A broker allows twice
/// as much.
const BURST_SECONDS: f64 = 1.0;

/// The revocation of the subscriber's user, if that has begun.
pub(super) fn revocation_of<'a>(
    evidence: &Evidence<'a>,
    subscription: &SubscriptionLog,
) -> Option<&'a ActionLog> {
    let scenario = evidence.scenario;
    let user = scenario.user_of(&subscription.subscriber)?;
    let mut revocations = evidence.history.begun_actions(ActionKind::Revoke);
    revocations.find(|action| scenario.user_named(&action.spec.target).as_ref() == Some(&user))
}

/// Checks each subscriber whose user's revocation was confirmed, and each publisher table with a quota.
pub(super) fn check_deliveries(evidence: &Evidence<'_>, findings: &mut Findings) {
    for subscription in &evidence.history.subscriptions {
        if let Some(revoked_at) =
            revocation_of(evidence, subscription).and_then(|action| action.ended_at)
        {
            check_revoked(evidence, subscription, revoked_at, findings);
        }
    }
    for spec in &evidence.scenario.publishers {
        if let Some(quota) = spec.quota {
            check_quota(evidence, spec, quota.into(), findings);
        }
    }
}

/// Whether every broker must know, throughout the span `during`, of a change that was confirmed at `changed_at`.
pub(super) fn is_known_everywhere(
    scenario: &Scenario,
    changed_at: Duration,
    during: Range<Duration>,
) -> bool {
    let cannot_delay = |fault: &Fault| {
        fault.at.0 > during.end || fault.ends(scenario) + 2 * PROPAGATION_TIME < during.start
    };
    changed_at.saturating_add(PROPAGATION_TIME) < during.start
        && scenario.faults.iter().all(cannot_delay)
}

/// Checks that the subscriber got no sample that was published once every broker must have known of the
/// revocation.
fn check_revoked(
    evidence: &Evidence<'_>,
    subscription: &SubscriptionLog,
    revoked_at: Duration,
    findings: &mut Findings,
) {
    let scenario = evidence.scenario;
    for (_, id) in subscription.samples() {
        let at = evidence.history.published[id].at;
        let is_known = is_known_everywhere(scenario, revoked_at, at..at);
        findings.require(!is_known, Rule::Revoked, || {
            format!(
                "{} got sample {id}, published {:?} after its user was revoked",
                subscription.name,
                at - revoked_at
            )
        });
    }
}

/// Checks that each client of the table `spec` kept to `quota`, in samples per second, and that each broker
/// held all of those clients together to that rate.
fn check_quota(evidence: &Evidence<'_>, spec: &Publisher, quota: f64, findings: &mut Findings) {
    let history = evidence.history;
    let scenario = evidence.scenario;
    let of_user = history
        .published
        .iter()
        .filter(|sample| history.publishers[sample.publisher].spec == *spec);
    let mut taken = vec![0.0; history.publishers.len()];
    let mut stored_at = Vec::new();
    for sample in of_user.filter(|sample| sample.outcome != PublishOutcome::NotStored) {
        taken[sample.publisher] += 1.0;
        let allowed = quota * (sample.at.as_secs_f64() + BURST_SECONDS) + 1.0;
        findings.require(taken[sample.publisher] <= allowed, Rule::Quota, || {
            format!(
                "{} had published more than {allowed:.0} samples at {:?}",
                history.publishers[sample.publisher].name, sample.at
            )
        });
        if matches!(sample.outcome, PublishOutcome::Stored(_)) {
            stored_at.push(sample.settled_at);
        }
    }
    let stays_on_one = scenario.faults.is_empty() && scenario.warm_up && spec.broker.is_some();
    // A broker that restarts has forgotten what the user has published.
    let brokers = if stays_on_one { 1 } else { scenario.nodes * (1 + scenario.faults.len()) };
    stored_at.sort();
    for (count, at) in (1..).zip(stored_at) {
        let seconds = at.as_secs_f64();
        // A broker takes a batch whole, and one batch may hold all that a library has published.
        let last_batch = quota * (seconds + BURST_SECONDS) + 1.0;
        let allowed = brokers as f64 * (quota * (seconds + 2.0 * BURST_SECONDS) + last_batch);
        findings.require(f64::from(count) <= allowed, Rule::Quota, || {
            format!("a user with a rate of {quota} had {count} samples stored at {at:?}")
        });
    }
}
