//! Checks the subscriptions to keyed topics: each gets what was stored once and in order, no atomic write
//! comes in part, and a watch ends up with the present values.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use tidings_protocol::wire::GapReason;
use tidings_protocol::{Stamp, Timestamp};

use super::ledger::{Ledger, StoredSample};
use crate::check::retention::policy_of_topic;
use crate::check::violation::{Findings, Rule};
use crate::history::{
    Caller, Content, KeyedOutcome, KeyedRequest, ReaderLog, ReaderStart, Sighting,
};
use crate::pattern::matches;
use crate::scenario::ActionKind;

/// Checks that each reader got only its own topics, each sample once, and what one lane has of a topic in
/// the order of its stamps. With total order, all samples come in that order.
pub(super) fn check_deliveries(ledger: &Ledger<'_>, findings: &mut Findings) {
    for reader in &ledger.evidence.history.keyed.readers {
        let mut seen = BTreeSet::new();
        let mut latest = BTreeMap::new();
        let mut previous = None;
        for Sighting { topic, stamp, at, .. } in &reader.sightings {
            let mut require = |holds, rule, fault: &str| {
                findings.require(holds, rule, || {
                    format!("at {at:?} {} got {stamp} on {topic:?}, {fault}", reader.name)
                });
            };
            require(reader.covers(topic), Rule::Unwanted, "which it did not ask for");
            require(seen.insert(stamp), Rule::Repeated, "again");
            require(
                latest.insert((topic, stamp.lane()), stamp) <= Some(stamp),
                Rule::OutOfOrder,
                "after a later one",
            );
            let is_in_order = previous.replace(stamp) <= Some(stamp) || !reader.has_total_order;
            require(is_in_order, Rule::Total, "after a later stamp");
        }
    }
}

/// Whether the reader was told of a gap that overlaps `span`, for a reason that can apply to the topic.
pub fn is_in_gap(
    ledger: &Ledger<'_>,
    reader: &ReaderLog,
    topic: &str,
    span: RangeInclusive<Timestamp>,
) -> bool {
    let (history, scenario) = (ledger.evidence.history, ledger.scenario());
    let policy = policy_of_topic(ledger.evidence, topic);
    let can_apply = |reason| match reason {
        GapReason::Age => policy.map_or(scenario.trims(), |policy| policy.keep.is_some()),
        GapReason::Size => policy.is_some_and(|policy| policy.max_bytes.is_some()),
        GapReason::Superseded => policy.is_some_and(|policy| policy.last.is_some()),
        GapReason::Acknowledged => policy.is_some_and(|policy| policy.until_acked),
        GapReason::Evicted => {
            scenario.node.history.limit.is_some()
                && !policy.is_some_and(|policy| policy.all || policy.until_acked)
        }
        GapReason::Purged => {
            history.begun_actions(ActionKind::Purge).any(|purge| matches(&purge.spec.target, topic))
        }
        GapReason::Truncated => scenario.may_lose_log_end(),
        _ => false,
    };
    let mut gaps = reader.gaps.iter();
    gaps.any(|gap| gap.from <= *span.end() && *span.start() <= gap.to && can_apply(gap.reason))
}

/// Checks that each reader that is still running, or has come to its planned end, lacks nothing.
pub(super) fn check_completeness(
    ledger: &Ledger<'_>,
    audited_at: Duration,
    findings: &mut Findings,
) {
    for reader in ledger.evidence.history.keyed.readers.iter().filter(|reader| !reader.was_killed) {
        let is_sound = reader.confirmed_at.is_some()
            && reader.ended == (reader.caller != Caller::Client).then_some(Ok(()));
        findings.require(is_sound, Rule::Stalled, || {
            format!("{} was never confirmed, or its end was {:?}", reader.name, reader.ended)
        });
        let known_by = match reader.caller {
            Caller::Client => audited_at,
            Caller::Audit => reader.requested_at,
            Caller::Restored { as_of } => as_of,
        };
        let known = ledger.samples.iter().map(|(&stamp, sample)| (stamp, sample));
        let known = Vec::from_iter(
            known.filter(|(_, sample)| sample.known_at < known_by && reader.covers(sample.topic)),
        );
        check_nothing_is_missing(ledger, reader, &known, findings);
        if reader.start == ReaderStart::Values {
            check_values(ledger, reader, &known, findings);
        }
    }
}

/// A replay has each of the `known` samples. A watch has each from the first that was written after the
/// watch was confirmed, whether that is a put, a deletion or an expiry.
fn check_nothing_is_missing(
    ledger: &Ledger<'_>,
    reader: &ReaderLog,
    known: &[(Stamp, &StoredSample<'_>)],
    findings: &mut Findings,
) {
    let seen = BTreeSet::from_iter(reader.sightings.iter().map(|sighting| sighting.stamp));
    let mut owed_lanes = BTreeSet::new();
    for &(stamp, sample) in known {
        let began_at = match &sample.content {
            Content::Fired(firing) => ledger.schedule(&firing.label).map(|(made, _)| made.began_at),
            _ => sample.write.map(|first| ledger.writes[&first].began_at),
        };
        let is_new = reader.confirmed_at.is_some_and(|at| began_at > Some(at));
        if reader.start == ReaderStart::History || is_new {
            owed_lanes.insert(stamp.lane());
        }
        if seen.contains(&stamp)
            || !owed_lanes.contains(&stamp.lane())
            || is_in_gap(ledger, reader, sample.topic, stamp.time()..=stamp.time())
        {
            continue;
        }
        let is_in_part = sample.write.is_some_and(|first| {
            let steps = ledger.writes[&first].request.steps.len() as i64;
            seen.range(first..ledger.shift(first, steps)).next().is_some()
        });
        let rule = match (reader.caller, reader.start) {
            _ if is_in_part => Rule::Atomic,
            (Caller::Restored { .. }, _) => Rule::Backup,
            (_, ReaderStart::Values) => Rule::Watch,
            (_, ReaderStart::History) => Rule::Lost,
        };
        findings.require(false, rule, || {
            format!(
                "{} lacks {:?} on {:?}, stamped {stamp}",
                reader.name, sample.content, sample.topic
            )
        });
    }
}

/// The last that a watch has heard of each topic is the topic's present value, or that it has none.
fn check_values(
    ledger: &Ledger<'_>,
    reader: &ReaderLog,
    known: &[(Stamp, &StoredSample<'_>)],
    findings: &mut Findings,
) {
    let is_value = |content: &Content| !matches!(content, Content::Deleted | Content::Expired);
    // Schedules of several lanes write one topic, whose value is the one with the latest stamp.
    let mut heard =
        Vec::from_iter(reader.sightings.iter().filter(|one| !ledger.is_void(one.stamp)));
    heard.sort_by_key(|sighting| sighting.stamp);
    let heard = BTreeMap::from_iter(heard.into_iter().map(|sighting| (&*sighting.topic, sighting)));
    let latest =
        BTreeMap::from_iter(known.iter().map(|&(stamp, sample)| (sample.topic, (stamp, sample))));
    for (topic, (stamp, sample)) in latest {
        let last = heard.get(topic);
        // The key may have gone in a way that nobody saw.
        let found_absent_at = last_found_absent(ledger, reader.caller, topic);
        let is_right = match last {
            Some(last) if is_value(&last.content) => {
                last.stamp >= stamp
                    && found_absent_at.is_none_or(|at| at < last.at.min(written_at(ledger, last)))
            }
            _ => {
                !is_value(&sample.content)
                    || last.is_some_and(|last| last.stamp > stamp)
                    || found_absent_at.is_some()
            }
        };
        // History that is gone may hide a change from a live watch, but no value from a new one.
        let since = last.map_or(Timestamp::START, |last| last.stamp.time());
        let is_excused = reader.caller == Caller::Client
            && is_in_gap(ledger, reader, topic, since..=Timestamp::END);
        let rule = if reader.caller.is_restored() { Rule::Backup } else { Rule::Watch };
        findings.require(is_right || is_excused, rule, || {
            format!("{} ended with {last:?}, but {topic:?} was last known as {stamp}", reader.name)
        });
    }
}

/// When any client first knew of the sample.
fn written_at(ledger: &Ledger<'_>, sighting: &Sighting) -> Duration {
    ledger.samples.get(&sighting.stamp).map_or(sighting.at, |sample| sample.known_at)
}

/// When an audit's last read of the key began, if that found nothing. `caller` says on which side of the
/// restore the audit ran.
fn last_found_absent(ledger: &Ledger<'_>, caller: Caller, topic: &str) -> Option<Duration> {
    let last = ledger.operations.iter().rfind(|operation| {
        operation.caller != Caller::Client
            && operation.caller.is_restored() == caller.is_restored()
            && matches!(&operation.request, KeyedRequest::Get(own) if own == topic)
    })?;
    (last.outcome == KeyedOutcome::Value(None)).then_some(last.began_at)
}
