//! Checks that a schedule fires once for each due time and never early, and under its user's present rights.
//!
//! `linearizability` checks that only a pending schedule fires, and that none vanishes without firing.

use std::collections::BTreeMap;
use std::time::Duration;

use tidings_protocol::keyed::Timing;
use tidings_protocol::{Stamp, Timestamp};

use super::ledger::{DEAD_SCHEDULES, Ledger, describe};
use super::readers::is_in_gap;
use crate::check::access::is_known_everywhere;
use crate::check::violation::{Findings, Rule};
use crate::history::{
    Caller, Content, Firing, KeyedOutcome, KeyedRequest, Operation, ReaderStart, ScheduleRequest,
    Sighting,
};
use crate::scenario::ActionKind;

/// The first sight of each sample of each schedule, by the schedule's label and the sample's stamp.
type Firings<'a> = BTreeMap<&'a str, BTreeMap<Stamp, (&'a Sighting, &'a Firing)>>;

/// The firings in the cluster, or else those on the restored node, which include those in its backup.
fn firings<'a>(ledger: &Ledger<'a>, is_restored: bool) -> Firings<'a> {
    let readers = ledger.evidence.history.keyed.readers.iter();
    let readers = readers.filter(|reader| reader.caller.is_restored() == is_restored);
    let mut all = Firings::new();
    for sighting in readers.flat_map(|reader| &reader.sightings) {
        if let Content::Fired(firing) = &sighting.content
            && !ledger.is_void(sighting.stamp)
        {
            let of_schedule = all.entry(&firing.label).or_default();
            let first = of_schedule.entry(sighting.stamp).or_insert((sighting, firing));
            if sighting.at < first.0.at {
                first.0 = sighting;
            }
        }
    }
    all
}

pub(super) fn check(ledger: &Ledger<'_>, findings: &mut Findings) {
    for operation in ledger.operations {
        if let KeyedRequest::Schedule(request) = &operation.request
            && let KeyedOutcome::Scheduled(stamp, due) = operation.outcome
        {
            findings.require(due == first_due(request, stamp.time()), Rule::Schedule, || {
                format!(
                    "{} was stored at {stamp}, and said to be due at {due}",
                    describe(operation)
                )
            });
        }
    }
    for is_restored in [false, true] {
        for (label, firings) in firings(ledger, is_restored) {
            let Some((operation, request)) = ledger.schedule(label) else {
                findings.require(false, Rule::Unwanted, || format!("nobody scheduled {label:?}"));
                continue;
            };
            let mut previous_due = None;
            for (sighting, firing) in firings.into_values() {
                check_firing(ledger, (operation, request), (sighting, firing), findings);
                let is_complete = !is_restored && ledger.is_complete_at(sighting.at);
                let is_in_turn =
                    is_in_turn(ledger, (operation, request), firing, previous_due, is_complete);
                findings.require(is_in_turn, Rule::Schedule, || {
                    format!("{} fired as {firing:?}, after {previous_due:?}", describe(operation))
                });
                previous_due = Some(firing.due);
                if !is_restored {
                    check_rights(ledger, (operation, request), sighting, findings);
                }
            }
        }
    }
}

/// When a schedule that is stored at `time` is first due.
fn first_due(request: &ScheduleRequest, time: Timestamp) -> Timestamp {
    match &request.timing {
        Timing::After(delay) => time + *delay,
        Timing::At(due) => *due,
        Timing::Cron(_) => {
            let period = request.period.expect("a cron line has a period").as_nanos() as u64;
            Timestamp((time.0 / period + 1) * period)
        }
    }
}

/// Judges one firing by itself: it was asked for, and is not early by its stamp or by true time.
fn check_firing(
    ledger: &Ledger<'_>,
    (operation, request): (&Operation, &ScheduleRequest),
    (sighting, firing): (&Sighting, &Firing),
    findings: &mut Findings,
) {
    let mut require = |holds, rule, fault: &str| {
        findings.require(holds, rule, || {
            format!(
                "{} fired at {} for {}, {fault}",
                describe(operation),
                sighting.stamp,
                firing.due
            )
        });
    };
    let may_be_stored =
        matches!(operation.outcome, KeyedOutcome::Scheduled(..) | KeyedOutcome::Unknown);
    require(may_be_stored, Rule::Unwanted, "though it was reported as not stored");
    let is_own = firing.name == request.name
        && [&request.topic, DEAD_SCHEDULES].contains(&&*sighting.topic)
        && firing.missed.is_some() == request.period.is_some();
    require(is_own, Rule::Unwanted, "with another name, topic or kind");
    let has_waited = match request.timing {
        Timing::After(delay) => {
            ledger.evidence.may_have_passed(delay, operation.began_at, sighting.at)
        }
        _ => true,
    };
    require(has_waited && sighting.stamp.time() >= firing.due, Rule::Early, "which is early");
}

/// Whether the firing stands for exactly the due times after `previous_due`, which is that of the last one
/// seen. Unless the ledger `is_complete`, unseen firings may stand for some of them.
fn is_in_turn<'a>(
    ledger: &Ledger<'a>,
    (operation, request): (&'a Operation, &ScheduleRequest),
    firing: &Firing,
    previous_due: Option<Timestamp>,
    is_complete: bool,
) -> bool {
    let first_due = match *ledger.outcome(operation) {
        KeyedOutcome::Scheduled(_, due) => Some(due),
        _ => None,
    };
    let Some(period) = request.period else {
        return previous_due.is_none() && first_due.is_none_or(|due| due == firing.due);
    };
    let earliest = firing.due - period * firing.missed.unwrap_or_default();
    let expected = previous_due.map(|due| due + period).or(first_due);
    firing.due.0.is_multiple_of(period.as_nanos() as u64)
        && expected
            .is_none_or(|expected| earliest == expected || earliest > expected && !is_complete)
}

/// A schedule becomes a dead letter only once its user's right is being taken away, and does so for certain
/// once every broker must know of that.
fn check_rights(
    ledger: &Ledger<'_>,
    (operation, request): (&Operation, &ScheduleRequest),
    sighting: &Sighting,
    findings: &mut Findings,
) {
    let action =
        ledger.action_on_user(request.user.as_ref(), &[ActionKind::Revoke, ActionKind::Deny]);
    if sighting.topic == DEAD_SCHEDULES {
        let has_cause = action.is_some_and(|(began_at, _)| began_at <= sighting.at);
        findings.require(has_cause, Rule::Schedule, || {
            format!("{} became a dead letter, though its user had the right", describe(operation))
        });
    } else if let Some((_, ended_at)) = action
        && let Some(fired_from) = fired_no_sooner_than(ledger, operation, sighting.stamp)
    {
        let is_known = is_known_everywhere(ledger.scenario(), ended_at, fired_from..sighting.at);
        findings.require(!is_known, Rule::Revoked, || {
            format!(
                "{} fired at {}, after its user lost the right",
                describe(operation),
                sighting.stamp
            )
        });
    }
}

/// A true time before which the operation's schedule cannot have fired with this stamp.
fn fired_no_sooner_than(
    ledger: &Ledger<'_>,
    operation: &Operation,
    stamp: Stamp,
) -> Option<Duration> {
    let KeyedOutcome::Scheduled(made, _) = operation.outcome else { return None };
    let slack = ledger.evidence.clock_error + ledger.evidence.slip.gain;
    Some(operation.began_at + (stamp.time() - made.time()).saturating_sub(slack))
}

/// Checks that each schedule which fires once, and was the last of its name when the backup began and ever
/// after, has fired on the restored node or before the backup.
pub(super) fn check_restored(ledger: &Ledger<'_>, findings: &mut Findings) {
    let mut readers = ledger.evidence.history.keyed.readers.iter();
    let Some(replay) =
        readers.find(|reader| reader.caller.is_restored() && reader.start == ReaderStart::History)
    else {
        return;
    };
    let Caller::Restored { as_of } = replay.caller else { return };
    let backups = ledger.evidence.history.begun_actions(ActionKind::Backup);
    let backed_up_at = backups.filter_map(|backup| backup.ended_at).max().unwrap_or(Duration::MAX);
    let firings = firings(ledger, true);
    for operation in
        ledger.operations.iter().filter(|one| one.ended_at.is_some_and(|at| at < as_of))
    {
        let KeyedRequest::Schedule(request) = &operation.request else { continue };
        let KeyedOutcome::Scheduled(stamp, due) = *ledger.outcome(operation) else { continue };
        let may_supersede = |other: &Operation| {
            let (KeyedRequest::Cancel(name) | KeyedRequest::Schedule(ScheduleRequest { name, .. })) =
                &other.request
            else {
                return false;
            };
            let may_be_later = match *ledger.outcome(other) {
                KeyedOutcome::Stored(later) | KeyedOutcome::Scheduled(later, _) => later > stamp,
                ref outcome => *outcome == KeyedOutcome::Unknown,
            };
            *name == request.name && may_be_later && other.began_at < backed_up_at
        };
        let span = due.max(stamp.time())..=Timestamp::END;
        let is_excused = request.period.is_some()
            || ledger.scenario().node.history.limit.is_some()
            || [&request.topic, DEAD_SCHEDULES]
                .iter()
                .any(|topic| is_in_gap(ledger, replay, topic, span.clone()))
            || ledger.operations.iter().any(may_supersede);
        findings.require(firings.contains_key(&*request.label) || is_excused, Rule::Backup, || {
            format!("{} never fired on the restored node", describe(operation))
        });
    }
}
