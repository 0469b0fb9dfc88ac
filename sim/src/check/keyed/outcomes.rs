//! Checks each keyed operation's outcome by itself: that it comes in time, that a refusal has a cause, and
//! that a write is stamped after all that its client knew of.

use std::collections::BTreeMap;
use std::time::Duration;

use super::ledger::{Ledger, describe};
use crate::check::named_publishers::may_lack_room;
use crate::check::violation::{Findings, Rule};
use crate::history::{Caller, Content, KeyedOutcome, KeyedRequest, Operation, StepKind};
use crate::scenario::ActionKind;

pub(super) fn check(ledger: &Ledger<'_>, findings: &mut Findings) {
    // The stamp of each process's last stored write on each topic.
    let mut last_stamps = BTreeMap::new();
    for operation in ledger.operations {
        check_outcome(ledger, operation, findings);
        let (KeyedOutcome::Stored(stamp) | KeyedOutcome::Scheduled(stamp, _)) =
            *ledger.outcome(operation)
        else {
            continue;
        };
        let past = operation.causal_past.filter(|&past| !ledger.is_void(past));
        findings.require(past < Some(stamp), Rule::Causal, || {
            format!(
                "{} is stamped {stamp}, though its client knew of {past:?}",
                describe(operation)
            )
        });
        if let KeyedRequest::Write(request) = &operation.request {
            let key = (&operation.client, operation.incarnation, request.home_topic());
            findings.require(
                last_stamps.insert(key, stamp) < Some(stamp),
                Rule::OutOfOrder,
                || format!("{} has passed an earlier write on its topic", describe(operation)),
            );
        }
    }
}

fn check_outcome(ledger: &Ledger<'_>, operation: &Operation, findings: &mut Findings) {
    let scenario = ledger.scenario();
    let Some(ended_at) = operation.ended_at else { return };
    let mut require = |holds, rule, fault: &str| {
        findings.require(holds, rule, || {
            format!("{} {fault}: {:?}", describe(operation), operation.outcome)
        });
    };
    let taken = ended_at.saturating_sub(operation.began_at.max(scenario.faults_end()));
    require(
        taken <= scenario.recovery_bound(),
        Rule::Stalled,
        "took too long with no fault in force",
    );
    match &operation.outcome {
        KeyedOutcome::Refused(_) => {
            let is_full = may_lack_room(scenario, operation.began_at, ended_at);
            require(is_full && operation.request.is_write(), Rule::Refused, "was refused");
        }
        KeyedOutcome::Denied => {
            let user = scenario.user_named(&operation.client);
            let action =
                ledger.action_on_user(user.as_ref(), &[ActionKind::Revoke, ActionKind::Deny]);
            require(action.is_some_and(|(at, _)| at <= ended_at), Rule::Refused, "was denied");
        }
        KeyedOutcome::Value(Some((sighting, expires))) => {
            let ttl = ttl_of(ledger, &sighting.content);
            let is_put = matches!(sighting.content, Content::Step(..));
            require(is_put, Rule::Linearizable, "gave a removal as a value");
            let is_right = *expires == ttl.map(|ttl| sighting.stamp.time() + ttl);
            require(is_right, Rule::Ttl, "misstates when the key expires");
        }
        KeyedOutcome::Names(names) => {
            require(names.is_sorted_by(|one, next| one < next), Rule::OutOfOrder, "is not sorted");
        }
        _ => {}
    }
}

/// The TTL of the put that has this content.
fn ttl_of(ledger: &Ledger<'_>, content: &Content) -> Option<Duration> {
    let Content::Step(label, index) = content else { return None };
    let KeyedRequest::Write(request) = &ledger.first_with_label(label)?.request else {
        return None;
    };
    let StepKind::Put { ttl } = request.steps.get(*index)?.kind else { return None };
    ttl
}

/// Checks that the audits, which wait for that, found every TTL run out and every schedule fired. Only at a
/// storage limit may schedules wait for good.
pub(super) fn check_timers_have_run(ledger: &Ledger<'_>, findings: &mut Findings) {
    let mut last_reads = BTreeMap::new();
    for operation in ledger.operations.iter().filter(|one| one.caller != Caller::Client) {
        findings.require(operation.outcome != KeyedOutcome::Unknown, Rule::Stalled, || {
            format!("{} had no outcome", describe(operation))
        });
        if let KeyedRequest::Get(name) | KeyedRequest::Inspect(name) = &operation.request {
            last_reads.insert((&operation.client, name), operation);
        }
    }
    for operation in last_reads.into_values().filter(|operation| operation.finds_timer()) {
        let is_key = matches!(operation.request, KeyedRequest::Get(_));
        let may_wait = !is_key && ledger.scenario().node.history.limit.is_some();
        findings.require(may_wait, if is_key { Rule::Ttl } else { Rule::Schedule }, || {
            format!(
                "{} found a timer that is overdue: {:?}",
                describe(operation),
                operation.outcome
            )
        });
    }
}
