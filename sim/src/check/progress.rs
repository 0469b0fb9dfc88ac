//! Checks liveness: once the faults have stopped, no outcome or delivery takes longer than the
//! scenario's recovery bound.

use std::time::Duration;

use super::violation::{Findings, Rule};
use crate::history::{PublishOutcome, Purpose, RunRecord};
use crate::scenario::Scenario;

/// Reports each publish outcome and each delivery that took longer than `Scenario::recovery_bound`, not
/// counting the time before the last fault ended.
pub(super) fn check(history: &RunRecord, scenario: &Scenario, findings: &mut Findings) {
    let bound = scenario.recovery_bound();
    let faults_end = scenario.faults_end();
    for (id, sample) in history.published.iter().enumerate() {
        let taken = sample.settled_at.saturating_sub(sample.at.max(faults_end));
        findings.require(
            sample.outcome == PublishOutcome::Pending || taken <= bound,
            Rule::Stalled,
            || format!("sample {id} had no outcome for {taken:?} with no fault in force"),
        );
    }
    for subscription in
        history.subscriptions.iter().filter(|log| matches!(log.purpose, Purpose::Subscriber))
    {
        let mut free_from = Duration::ZERO;
        let rest = subscription.subscriber.min_interval.unwrap_or_default().0
            + history.backoff_time(&subscription.subscriber);
        for (delivery, id) in subscription.samples() {
            // The time that the subscriber's own work takes is not held against the network.
            let owed_from = history.published[id].at.max(faults_end).max(subscription.requested_at);
            let taken = delivery.at.saturating_sub(owed_from.max(free_from));
            findings.require(taken <= bound + rest, Rule::Stalled, || {
                format!(
                    "{} waited {taken:?} for sample {id} with no fault in force",
                    subscription.name
                )
            });
            if !subscription.subscriber.work.0.is_zero() {
                free_from = delivery.at + subscription.subscriber.work.0;
            }
        }
    }
}
