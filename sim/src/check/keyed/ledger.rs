//! What is known to be stored on keyed topics, from every acknowledgement, read and delivery.
//!
//! One sight of any step of a write shows that the whole write is stored, and fixes the stamps of its other
//! steps. So a write whose outcome is unknown stays in doubt only if nobody ever saw any of it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use tidings_protocol::wire::GapReason;
use tidings_protocol::{SLOT_NANOSECONDS, Stamp, Timestamp};

use crate::check::evidence::Evidence;
use crate::check::violation::{Findings, Rule};
use crate::history::{
    Caller, Content, KeyedOutcome, KeyedRequest, Operation, ReaderStart, ScheduleRequest, Sighting,
    StepKind, WriteRequest,
};
use crate::scenario::{ActionKind, Scenario};

/// The topic of the dead letters of schedules.
pub const DEAD_SCHEDULES: &str = "$dead/$schedules";

/// A write that is known to be stored.
#[derive(Clone, Copy)]
pub struct StoredWrite<'a> {
    pub request: &'a WriteRequest,
    /// When the first operation with this content began.
    pub began_at: Duration,
    /// When a client first knew that the write was stored.
    pub known_at: Duration,
}

/// A sample that is known to be stored.
pub struct StoredSample<'a> {
    pub topic: &'a str,
    pub content: Content,
    /// When a client first knew that the sample, or another of its write, was stored.
    pub known_at: Duration,
    /// The stamp of the first step of the sample's write. `None` if no known write has stored the sample.
    pub write: Option<Stamp>,
}

/// The keyed operations of a run, with what they are known to have stored.
pub struct Ledger<'a> {
    pub evidence: &'a Evidence<'a>,
    pub operations: &'a [Operation],
    /// By the stamp of each write's first step.
    pub writes: BTreeMap<Stamp, StoredWrite<'a>>,
    /// The samples of those writes, and all others that were seen in the cluster itself.
    pub samples: BTreeMap<Stamp, StoredSample<'a>>,
    /// The operations with each label, in the order begun.
    by_label: BTreeMap<&'a str, Vec<&'a Operation>>,
    /// The first stamps of the stored writes with each label.
    stamps_by_label: BTreeMap<&'a str, Vec<Stamp>>,
    /// The spans in which a truncated log is reported to have lost samples.
    truncations: Vec<RangeInclusive<Timestamp>>,
    /// A replay with no gap shows all that was stored before this time.
    complete_until: Option<Duration>,
}

impl<'a> Ledger<'a> {
    /// Builds the ledger, and reports the samples that no operation can have stored.
    pub fn new(evidence: &'a Evidence<'a>, findings: &mut Findings) -> Self {
        let record = &evidence.history.keyed;
        let whole_replays = record.readers.iter().filter(|reader| {
            (reader.caller, reader.start) == (Caller::Audit, ReaderStart::History)
                && reader.ended == Some(Ok(()))
                && reader.gaps.is_empty()
        });
        let mut ledger = Self {
            evidence,
            operations: &record.operations,
            writes: BTreeMap::new(),
            samples: BTreeMap::new(),
            by_label: BTreeMap::new(),
            stamps_by_label: BTreeMap::new(),
            truncations: reported_truncations(evidence),
            complete_until: whole_replays.map(|replay| replay.requested_at).max(),
        };
        for operation in &record.operations {
            if let KeyedRequest::Write(WriteRequest { label, .. })
            | KeyedRequest::Schedule(ScheduleRequest { label, .. }) = &operation.request
            {
                ledger.by_label.entry(label).or_default().push(operation);
            }
        }
        for operation in &record.operations {
            match (&operation.request, ledger.outcome(operation), operation.ended_at) {
                (
                    KeyedRequest::Write(request),
                    KeyedOutcome::Stored(first) | KeyedOutcome::Duplicate(first),
                    Some(ended_at),
                ) if !operation.caller.is_restored() => {
                    ledger.add_write(request, *first, ended_at, findings);
                }
                (_, KeyedOutcome::Value(Some((sighting, _))), _) => {
                    ledger.add_sighting(sighting, operation.caller, findings);
                }
                _ => {}
            }
        }
        for reader in &record.readers {
            for sighting in &reader.sightings {
                ledger.add_sighting(sighting, reader.caller, findings);
            }
        }
        ledger.add_samples_of_writes(findings);
        ledger.check_authors(findings);
        ledger
    }

    pub fn scenario(&self) -> &'a Scenario {
        self.evidence.scenario
    }

    /// Whether a reported truncation may have removed what had this stamp, so that it proves nothing.
    pub fn is_void(&self, stamp: Stamp) -> bool {
        self.truncations.iter().any(|span| span.contains(&stamp.time()))
    }

    /// The operation's outcome, which counts as unknown if it rests on a stamp that is void.
    pub fn outcome(&self, operation: &'a Operation) -> &'a KeyedOutcome {
        use KeyedOutcome::*;
        let stamp = match &operation.outcome {
            Stored(stamp) | Duplicate(stamp) | IdReused(stamp) | Scheduled(stamp, _) => {
                Some(*stamp)
            }
            ConditionFailed(_, current) => *current,
            Value(Some((sighting, _))) => Some(sighting.stamp),
            _ => None,
        };
        if stamp.is_some_and(|stamp| self.is_void(stamp)) { &Unknown } else { &operation.outcome }
    }

    /// Whether the ledger has every sample that was stored by the time `at`.
    pub fn is_complete_at(&self, at: Duration) -> bool {
        self.truncations.is_empty() && Some(at) <= self.complete_until
    }

    /// The first stamps of the stored writes that have this label.
    pub fn stamps_of(&self, label: &str) -> &[Stamp] {
        self.stamps_by_label.get(label).map_or(&[], Vec::as_slice)
    }

    /// The first operation that has this label.
    pub fn first_with_label(&self, label: &str) -> Option<&'a Operation> {
        self.by_label.get(label).map(|operations| operations[0])
    }

    /// The operation that made the schedule with this label, and its request.
    pub fn schedule(&self, label: &str) -> Option<(&'a Operation, &'a ScheduleRequest)> {
        let operation = self.first_with_label(label)?;
        let KeyedRequest::Schedule(request) = &operation.request else { return None };
        Some((operation, request))
    }

    /// When the operator first began, and first confirmed, an action of one of these kinds on the user.
    pub fn action_on_user(
        &self,
        user: Option<&String>,
        kinds: &[ActionKind],
    ) -> Option<(Duration, Duration)> {
        let user = user?;
        let actions = self.evidence.history.actions.iter().filter(|action| {
            kinds.contains(&action.spec.kind)
                && self.scenario().user_named(&action.spec.target).as_ref() == Some(user)
        });
        actions
            .filter_map(|action| Some((action.began_at?, action.ended_at.unwrap_or(Duration::MAX))))
            .min()
    }

    /// The stamp that comes `steps` places after `stamp` in one write, or before it if `steps` is negative.
    /// Lanes take turns at time in slots, so a write may skip the other lanes' slots.
    pub fn shift(&self, stamp: Stamp, steps: i64) -> Stamp {
        let slot = SLOT_NANOSECONDS as i64;
        let time = stamp.time().0 as i64;
        let slots_crossed = (time % slot + steps).div_euclid(slot);
        let skipped = slots_crossed * slot * (i64::from(self.scenario().node.lanes) - 1);
        Stamp::new(Timestamp((time + steps + skipped) as u64), stamp.lane())
    }

    fn add_write(
        &mut self,
        request: &'a WriteRequest,
        first: Stamp,
        known_at: Duration,
        findings: &mut Findings,
    ) {
        let began_at = self.by_label[&*request.label][0].began_at;
        let known = self.writes.entry(first).or_insert(StoredWrite { request, began_at, known_at });
        known.known_at = known.known_at.min(known_at);
        findings.require(known.request.label == request.label, Rule::Stamp, || {
            format!("the writes {} and {} share {first}", known.request.label, request.label)
        });
    }

    fn add_sighting(&mut self, sighting: &'a Sighting, caller: Caller, findings: &mut Findings) {
        let Sighting { topic, stamp, content, at } = sighting;
        if self.is_void(*stamp) {
            return;
        }
        let mut is_genuine = *content != Content::Garbled;
        if let Content::Step(label, index) = content {
            is_genuine = false;
            if let Some(operation) = self.first_with_label(label)
                && let KeyedRequest::Write(request) = &operation.request
                && let Some(step) = request.steps.get(*index)
            {
                is_genuine = step.topic == *topic && step.kind != StepKind::Delete;
                self.add_write(request, self.shift(*stamp, -(*index as i64)), *at, findings);
            }
        } else if is_genuine && !caller.is_restored() {
            let sample =
                StoredSample { topic, content: content.clone(), known_at: *at, write: None };
            self.add_sample(*stamp, sample, findings);
        }
        findings.require(is_genuine, Rule::Unwanted, || {
            format!("nobody wrote {content:?} on {topic:?}, which was seen with the stamp {stamp}")
        });
    }

    fn add_sample(&mut self, stamp: Stamp, sample: StoredSample<'a>, findings: &mut Findings) {
        let Some(known) = self.samples.get_mut(&stamp) else {
            self.samples.insert(stamp, sample);
            return;
        };
        let is_same = (known.topic, &known.content) == (sample.topic, &sample.content);
        findings.require(is_same, Rule::Stamp, || {
            format!("{:?} and {:?} share {stamp}", known.content, sample.content)
        });
        known.known_at = known.known_at.min(sample.known_at);
        known.write = known.write.or(sample.write);
    }

    fn add_samples_of_writes(&mut self, findings: &mut Findings) {
        for (first, StoredWrite { request, known_at, .. }) in self.writes.clone() {
            self.stamps_by_label.entry(&request.label).or_default().push(first);
            for (index, step) in request.steps.iter().enumerate() {
                let stamp = self.shift(first, index as i64);
                let content = match step.kind {
                    // A transaction stores nothing for the deletion of a key that is absent.
                    StepKind::Delete
                        if request.steps.len() > 1 && !self.samples.contains_key(&stamp) =>
                    {
                        continue;
                    }
                    StepKind::Delete => Content::Deleted,
                    _ => Content::Step(request.label.clone(), index),
                };
                let sample =
                    StoredSample { topic: &step.topic, content, known_at, write: Some(first) };
                self.add_sample(stamp, sample, findings);
            }
        }
    }

    /// Each stored write was stored by an operation of its own, which was told so or has no outcome.
    fn check_authors(&self, findings: &mut Findings) {
        for (label, stamps) in &self.stamps_by_label {
            let operations = self.by_label[label].iter().filter(|one| !one.caller.is_restored());
            let outcomes = Vec::from_iter(operations.map(|operation| self.outcome(operation)));
            let count =
                |wanted: &KeyedOutcome| outcomes.iter().filter(|&&one| one == wanted).count();
            let mut in_doubt = count(&KeyedOutcome::Unknown);
            for &first in stamps {
                let authors = count(&KeyedOutcome::Stored(first));
                findings.require(authors <= 1, Rule::Duplicate, || {
                    format!(
                        "{authors} operations were told that they had stored {label} at {first}"
                    )
                });
                if authors > 0 {
                    continue;
                }
                let rule = if stamps.len() > 1 { Rule::Repeated } else { Rule::Unwanted };
                findings.require(in_doubt > 0, rule, || {
                    format!(
                        "the write {label} is stored at {first}, but its outcomes were {outcomes:?}"
                    )
                });
                in_doubt = in_doubt.saturating_sub(1);
            }
        }
    }
}

/// The spans of the gaps that any subscriber was told of for a truncated log, if the faults can cause that.
fn reported_truncations(evidence: &Evidence<'_>) -> Vec<RangeInclusive<Timestamp>> {
    let history = evidence.history;
    let of_subscribers = history.subscriptions.iter().flat_map(|subscription| &subscription.gaps);
    let gaps = history.keyed.readers.iter().flat_map(|reader| &reader.gaps).chain(of_subscribers);
    gaps.filter(|gap| gap.reason == GapReason::Truncated && evidence.scenario.may_lose_log_end())
        .map(|gap| gap.from..=gap.to)
        .collect()
}

/// Names an operation in a violation.
pub fn describe(operation: &Operation) -> String {
    let what = match &operation.request {
        KeyedRequest::Get(topic) => format!("read of {topic:?}"),
        KeyedRequest::ListKeys(bucket) => format!("listing of {bucket:?}"),
        KeyedRequest::Write(request) => format!("write {}", request.label),
        KeyedRequest::Schedule(request) => {
            format!("schedule {} as {:?}", request.label, request.name)
        }
        KeyedRequest::Cancel(name) => format!("cancellation of {name:?}"),
        KeyedRequest::Inspect(name) => format!("inspection of {name:?}"),
        KeyedRequest::ListSchedules(name) => format!("listing of the schedules beside {name:?}"),
    };
    format!("{}'s {what} at {:?}", operation.client, operation.began_at)
}
