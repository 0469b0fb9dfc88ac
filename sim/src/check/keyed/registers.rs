//! The known versions of each register, in the order of their stamps.
//!
//! A register is a key, a topic that is written under conditions, or the name of a schedule. The three behave
//! alike: a schedule is put and cancelled as a key is, and one that fires once leaves as a key with a TTL does.

use std::collections::BTreeMap;
use std::time::Duration;

use tidings_protocol::keyed::Timing;
use tidings_protocol::{Stamp, Timestamp};

use super::ledger::{DEAD_SCHEDULES, Ledger};
use crate::history::{Content, KeyedOutcome, KeyedRequest, Operation, StepKind, WriteRequest};
use crate::scenario::ActionKind;

/// Names a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name<'a> {
    /// A key's topic, or a topic that is written under conditions.
    Topic(&'a str),
    Schedule(&'a str),
}

impl Name<'_> {
    /// What the register is linearizable together with: all keys of a bucket have the same home.
    pub fn home(self) -> Self {
        let Self::Topic(topic) = self else { return self };
        let bucket = topic.strip_prefix("$kv/").and_then(|rest| rest.split_once('/'));
        Self::Topic(bucket.map_or(topic, |(bucket, _)| bucket))
    }
}

/// How a version may leave its register with no further write.
#[derive(Clone, Copy, Debug)]
pub struct Expiry {
    /// The earliest cluster time.
    pub deadline: Timestamp,
    /// Cluster time must also have advanced by `span` since the true time `from`.
    pub span: Duration,
    pub from: Duration,
}

/// A register's state from one change until the next.
#[derive(Clone, Copy, Debug, Default)]
pub struct Version {
    pub is_present: bool,
    pub expiry: Option<Expiry>,
    /// The time of the last step of the version's write. Whoever sees the version sees the whole write.
    pub through: Timestamp,
}

/// All that is known of one register.
#[derive(Debug)]
pub struct Register {
    /// By the time of each change's stamp. The first is the absence with which the register begins.
    pub versions: BTreeMap<Timestamp, Version>,
    /// When the first operation began that may have set the register unseen.
    pub unseen_put: Option<Duration>,
    /// When the first operation began that may have left the register empty unseen.
    pub unseen_removal: Option<Duration>,
}

impl Default for Register {
    fn default() -> Self {
        let versions = BTreeMap::from([(Timestamp::START, Version::default())]);
        Self { versions, unseen_put: None, unseen_removal: None }
    }
}

impl Register {
    /// Notes an operation whose effect nobody has seen. Operations come in the order begun.
    fn add_doubt(&mut self, operation: &Operation, may_put: bool, may_remove: bool) {
        self.unseen_put = self.unseen_put.or(may_put.then_some(operation.began_at));
        self.unseen_removal = self.unseen_removal.or(may_remove.then_some(operation.began_at));
    }

    fn add_removal(&mut self, stamp: Stamp) {
        let time = stamp.time();
        self.versions.entry(time).or_insert(Version { through: time, ..Version::default() });
    }
}

pub type Registers<'a> = BTreeMap<Name<'a>, Register>;

/// The steps of a write that change registers, by index. Of the samples on a topic, only the last counts.
pub fn changes_of(request: &WriteRequest) -> impl Iterator<Item = (usize, Name<'_>, StepKind)> {
    let condition = request.conditions.first().map(|(topic, _)| topic);
    let last_conditional = request.steps.iter().rposition(|step| Some(&step.topic) == condition);
    let steps = request.steps.iter().enumerate();
    steps
        .filter(move |&(index, step)| {
            step.kind != StepKind::Publish || Some(index) == last_conditional
        })
        .map(|(index, step)| (index, Name::Topic(&step.topic), step.kind))
}

/// Puts together every register that any operation names.
pub fn registers_of<'a>(ledger: &Ledger<'a>) -> Registers<'a> {
    let mut registers = Registers::new();
    for (&first, write) in &ledger.writes {
        let through = ledger.shift(first, write.request.steps.len() as i64 - 1).time();
        for (index, name, kind) in changes_of(write.request) {
            let time = ledger.shift(first, index as i64).time();
            let ttl = if let StepKind::Put { ttl } = kind { ttl } else { None };
            let expiry =
                ttl.map(|span| Expiry { deadline: time + span, span, from: write.began_at });
            let version = Version { is_present: kind != StepKind::Delete, expiry, through };
            registers.entry(name).or_default().versions.insert(time, version);
        }
    }
    for (&stamp, sample) in &ledger.samples {
        if let Some(name) = register_left_by(ledger, sample.topic, &sample.content) {
            registers.entry(name).or_default().add_removal(stamp);
        }
    }
    for operation in ledger.operations.iter().filter(|one| !one.caller.is_restored()) {
        add_operation(ledger, operation, &mut registers);
    }
    registers
}

/// The register that a sample leaves empty, if any.
pub fn register_left_by<'a>(
    ledger: &Ledger<'a>,
    topic: &'a str,
    content: &Content,
) -> Option<Name<'a>> {
    match content {
        Content::Deleted | Content::Expired => Some(Name::Topic(topic)),
        Content::Fired(firing) => {
            let (_, request) = ledger.schedule(&firing.label)?;
            // A repeating schedule ends with its user, and outlasts a mere denial.
            let is_revoked = topic == DEAD_SCHEDULES
                && ledger.action_on_user(request.user.as_ref(), &[ActionKind::Revoke]).is_some();
            (request.period.is_none() || is_revoked).then_some(Name::Schedule(&request.name))
        }
        Content::Step(..) | Content::Garbled => None,
    }
}

/// Adds what only an operation's outcome shows: the changes to schedules, and the doubts.
fn add_operation<'a>(ledger: &Ledger<'a>, operation: &'a Operation, registers: &mut Registers<'a>) {
    match (&operation.request, ledger.outcome(operation)) {
        (KeyedRequest::Write(request), KeyedOutcome::Unknown)
            if ledger.stamps_of(&request.label).is_empty() =>
        {
            for (_, name, kind) in changes_of(request) {
                let may_remove = matches!(kind, StepKind::Delete | StepKind::Put { ttl: Some(_) });
                let register = registers.entry(name).or_default();
                register.add_doubt(operation, kind != StepKind::Delete, may_remove);
            }
        }
        (KeyedRequest::Write(request), &KeyedOutcome::ConditionFailed(index, Some(current))) => {
            let Some((topic, _)) = request.conditions.get(index) else { return };
            let register = registers.entry(Name::Topic(topic)).or_default();
            let ended_at = operation.ended_at.unwrap_or(Duration::MAX);
            // The revision may be all that anyone learns of a write that is in doubt.
            if !ledger.is_complete_at(ended_at) && may_put_unseen(ledger, topic, ended_at) {
                let version = Version { is_present: true, expiry: None, through: current.time() };
                register.versions.entry(current.time()).or_insert(version);
            }
        }
        (KeyedRequest::Schedule(request), outcome) => {
            let register = registers.entry(Name::Schedule(&request.name)).or_default();
            let may_end = request.period.is_none()
                || ledger.action_on_user(request.user.as_ref(), &[ActionKind::Revoke]).is_some();
            if let KeyedOutcome::Scheduled(stamp, deadline) = *outcome {
                let span =
                    if let Timing::After(span) = request.timing { span } else { Duration::ZERO };
                let expiry = may_end.then_some(Expiry { deadline, span, from: operation.began_at });
                let version = Version { is_present: true, expiry, through: stamp.time() };
                register.versions.insert(stamp.time(), version);
            } else if *outcome == KeyedOutcome::Unknown {
                register.add_doubt(operation, true, may_end);
            }
        }
        (KeyedRequest::Cancel(name), &KeyedOutcome::Stored(stamp)) => {
            registers.entry(Name::Schedule(name)).or_default().add_removal(stamp);
        }
        (KeyedRequest::Cancel(name), KeyedOutcome::Unknown) => {
            registers.entry(Name::Schedule(name)).or_default().add_doubt(operation, false, true);
        }
        _ => {}
    }
}

/// Whether a write that began before `at`, and that nobody has seen, sets the topic's register.
fn may_put_unseen(ledger: &Ledger<'_>, topic: &str, at: Duration) -> bool {
    ledger.operations.iter().take_while(|operation| operation.began_at < at).any(|operation| {
        let KeyedRequest::Write(request) = &operation.request else { return false };
        *ledger.outcome(operation) == KeyedOutcome::Unknown
            && ledger.stamps_of(&request.label).is_empty()
            && changes_of(request)
                .any(|(_, name, kind)| name == Name::Topic(topic) && kind != StepKind::Delete)
    })
}
