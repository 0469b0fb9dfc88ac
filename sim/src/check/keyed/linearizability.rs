//! Checks that buckets, conditions and the names of schedules are linearizable.
//!
//! The stamps propose an order of the writes, and the checker tests that order against real time. Each
//! operation gets a *position* in it. A write's position is its stamp. A read's is the earliest at which its
//! answer is true, and no earlier than the position of anything in its home that had ended when it began.
//! That earlier position is the *floor*. A history is linearizable if every read has a position, and every
//! write is above its floor and follows what its conditions expect.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use tidings_protocol::{Stamp, Timestamp};

use super::ledger::{Ledger, describe};
use super::registers::{Name, Registers, changes_of, register_left_by, registers_of};
use crate::check::violation::{Findings, Rule};
use crate::history::{
    Caller, Content, KeyedOutcome, KeyedRequest, Operation, StepKind, WriteRequest,
};

/// What an operation has found in a register, or has required of it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Found {
    Nothing,
    Something,
    Revision(Stamp),
}

impl Found {
    fn of_revision(revision: Option<Stamp>) -> Self {
        revision.map_or(Self::Nothing, Self::Revision)
    }

    fn of_presence(is_present: bool) -> Self {
        if is_present { Self::Something } else { Self::Nothing }
    }
}

/// A walk through the operations in the order begun.
struct Walk<'a> {
    ledger: &'a Ledger<'a>,
    registers: &'a Registers<'a>,
    /// For each home, the highest position of all that has ended.
    floors: BTreeMap<Name<'a>, Timestamp>,
    /// The positions that become floors later, each with the time at which it does.
    coming_floors: BinaryHeap<Reverse<(Duration, Name<'a>, Timestamp)>>,
    findings: &'a mut Findings,
}

pub(super) fn check(ledger: &Ledger<'_>, findings: &mut Findings) {
    let registers = &registers_of(ledger);
    let (floors, coming_floors) = Default::default();
    let mut walk = Walk { ledger, registers, floors, coming_floors, findings };
    walk.check_samples();
    // The restored node answers as the cluster would have when the backup began.
    let begins = |operation: &Operation| match operation.caller {
        Caller::Restored { as_of } => as_of,
        _ => operation.began_at,
    };
    let mut operations = Vec::from_iter(ledger.operations);
    operations.sort_by_key(|operation| begins(operation));
    for operation in operations {
        walk.raise_floors(begins(operation));
        walk.check_operation(operation);
    }
}

impl<'a> Walk<'a> {
    fn raise_floors(&mut self, now: Duration) {
        while let Some(&Reverse((at, home, position))) = self.coming_floors.peek()
            && at <= now
        {
            self.coming_floors.pop();
            let floor = self.floors.entry(home).or_default();
            *floor = position.max(*floor);
        }
    }

    fn floor_of(&self, name: Name<'a>) -> Timestamp {
        self.floors.get(&name.home()).copied().unwrap_or_default()
    }

    /// Whether operations that nobody has seen, or unseen expiries, may have changed the register by `at`.
    /// A change to a schedule is never seen, but by its own outcome.
    fn may_be_unseen(&self, name: Name<'_>, began_at: Option<Duration>, at: Duration) -> bool {
        began_at.is_some_and(|began_at| began_at < at)
            && (matches!(name, Name::Schedule(_)) || !self.ledger.is_complete_at(at))
    }

    /// The earliest position from `floor` on at which the register may have been as it was `found`, by
    /// an operation that ended at the true time `at`.
    fn position_of(
        &self,
        (name, found): (Name<'_>, Found),
        floor: Timestamp,
        at: Duration,
        caller: Caller,
    ) -> Option<Timestamp> {
        let Some(register) = self.registers.get(&name) else {
            return (found == Found::Nothing).then_some(floor);
        };
        let (&current, _) = register.versions.range(..=floor).next_back()?;
        let mut versions = register.versions.range(current..).peekable();
        while let Some((&time, version)) = versions.next() {
            let from = floor.max(version.through);
            let until = versions.peek().map_or(Timestamp::END, |&(&next, _)| next);
            let is_so = match (found, version.is_present) {
                (Found::Nothing, false) | (Found::Something, true) => true,
                (Found::Revision(revision), is_present) => is_present && revision.time() == time,
                (Found::Something, false) => self.may_be_unseen(name, register.unseen_put, at),
                (Found::Nothing, true) => {
                    self.may_be_unseen(name, register.unseen_removal, at)
                        // The restored node runs the timers of the backup for itself.
                        || caller.is_restored() && version.expiry.is_some()
                }
            };
            if is_so {
                return Some(from);
            }
            if found == Found::Nothing
                && let Some(expiry) = version.expiry
                && expiry.deadline < until
                && !self.ledger.is_complete_at(at)
                && self.ledger.evidence.may_have_passed(expiry.span, expiry.from, at)
            {
                return Some(from.max(expiry.deadline));
            }
        }
        None
    }

    /// Whether the register may have been as `found` just before the change with this stamp.
    fn was_before(&self, name: Name<'_>, found: Found, stamp: Stamp, at: Duration) -> bool {
        self.position_of((name, found), stamp.time().previous(), at, Caller::Client)
            .is_some_and(|position| position < stamp.time())
    }

    /// Judges the removals that were seen, and makes each change a floor from when it was first known.
    fn check_samples(&mut self) {
        let ledger = self.ledger;
        for (&first, write) in &ledger.writes {
            if let Some((_, name, _)) = changes_of(write.request).next() {
                let last = ledger.shift(first, write.request.steps.len() as i64 - 1);
                self.coming_floors.push(Reverse((write.known_at, name.home(), last.time())));
            }
        }
        for (&stamp, sample) in &ledger.samples {
            if let Content::Fired(firing) = &sample.content
                && let Some((operation, request)) = ledger.schedule(&firing.label)
                && let KeyedOutcome::Scheduled(made, _) = *ledger.outcome(operation)
            {
                let name = Name::Schedule(&request.name);
                let is_pending =
                    self.was_before(name, Found::Revision(made), stamp, sample.known_at);
                self.findings.require(is_pending, Rule::Schedule, || {
                    format!("{} fired at {stamp}, when it was not pending", describe(operation))
                });
            }
            let Some(name) = register_left_by(ledger, sample.topic, &sample.content) else {
                continue;
            };
            self.coming_floors.push(Reverse((sample.known_at, name.home(), stamp.time())));
            let register = &self.registers[&name];
            let is_in_doubt = |began_at| self.may_be_unseen(name, began_at, sample.known_at);
            if sample.content == Content::Expired {
                let (_, before) = register
                    .versions
                    .range(..stamp.time())
                    .next_back()
                    .expect("a register begins empty");
                let is_due = before.expiry.is_some_and(|expiry| {
                    expiry.deadline <= stamp.time()
                        && ledger.evidence.may_have_passed(
                            expiry.span,
                            expiry.from,
                            sample.known_at,
                        )
                });
                let is_right = is_due || is_in_doubt(register.unseen_put);
                self.findings.require(is_right, Rule::Ttl, || {
                    format!("{:?} expired at {stamp}, when it was {before:?}", sample.topic)
                });
            } else if sample.content == Content::Deleted {
                let is_asked_for = sample.write.is_some()
                    || register.unseen_removal.is_some_and(|began_at| began_at < sample.known_at);
                let is_right =
                    is_asked_for && self.was_before(name, Found::Something, stamp, sample.known_at);
                self.findings.require(is_right, Rule::Linearizable, || {
                    format!("{:?} was deleted at {stamp}, by nobody or while absent", sample.topic)
                });
            }
        }
    }

    fn check_operation(&mut self, operation: &'a Operation) {
        use {KeyedOutcome as Outcome, KeyedRequest as Request};
        let ledger = self.ledger;
        match (&operation.request, ledger.outcome(operation)) {
            (Request::Get(topic), Outcome::Value(value)) => {
                let revision = value.as_ref().map(|(sighting, _)| sighting.stamp);
                self.check_read(operation, Name::Topic(topic), Found::of_revision(revision));
            }
            (Request::ListKeys(bucket), Outcome::Names(keys)) => {
                self.check_listing(operation, bucket, keys);
            }
            (Request::Write(request), outcome) if !operation.caller.is_restored() => {
                self.check_write(operation, request, outcome);
            }
            (Request::Schedule(request), &Outcome::Scheduled(stamp, _)) => {
                self.check_change(operation, Name::Schedule(&request.name), stamp);
            }
            (Request::Cancel(name), &Outcome::Stored(stamp)) => {
                self.check_change(operation, Name::Schedule(name), stamp);
                self.check_condition(operation, Name::Schedule(name), Found::Something, stamp);
            }
            (Request::Cancel(name), Outcome::NotFound) => {
                self.check_read(operation, Name::Schedule(name), Found::Nothing);
            }
            (Request::Inspect(name), Outcome::Schedule(pending)) => {
                self.check_read(
                    operation,
                    Name::Schedule(name),
                    Found::of_presence(pending.is_some()),
                );
            }
            (Request::ListSchedules(name), Outcome::Names(names)) => {
                let found = Found::of_presence(names.contains(name));
                self.check_read(operation, Name::Schedule(name), found);
            }
            _ => {}
        }
    }

    /// A listing is a read of each key of its bucket.
    fn check_listing(&mut self, operation: &'a Operation, bucket: &str, keys: &[String]) {
        let prefix = format!("$kv/{bucket}/");
        let mut known_keys = 0;
        for &name in self.registers.keys() {
            if let Name::Topic(topic) = name
                && let Some(key) = topic.strip_prefix(&prefix)
            {
                let is_listed = keys.iter().any(|listed| listed == key);
                known_keys += usize::from(is_listed);
                self.check_read(operation, name, Found::of_presence(is_listed));
            }
        }
        self.findings.require(known_keys == keys.len(), Rule::Linearizable, || {
            format!("{} has a key that nobody wrote: {keys:?}", describe(operation))
        });
    }

    fn check_write(
        &mut self,
        operation: &'a Operation,
        request: &'a WriteRequest,
        outcome: &KeyedOutcome,
    ) {
        let Some((_, home, kind)) = changes_of(request).next() else { return };
        let conditions = request.conditions.iter();
        let expected =
            conditions.map(|(topic, stamp)| (Name::Topic(topic), Found::of_revision(*stamp)));
        let is_original = self
            .ledger
            .first_with_label(&request.label)
            .is_some_and(|first| std::ptr::eq(first, operation));
        match *outcome {
            KeyedOutcome::Stored(_) | KeyedOutcome::Unknown if is_original => {
                let Some(&first) = self.ledger.stamps_of(&request.label).first() else { return };
                self.check_change(operation, home, first);
                for (name, found) in expected {
                    self.check_condition(operation, name, found, first);
                }
            }
            KeyedOutcome::NotFound => {
                let is_deletion = request.steps.len() == 1 && kind == StepKind::Delete;
                self.findings.require(is_deletion, Rule::Linearizable, || {
                    format!("{} was told that there was nothing to delete", describe(operation))
                });
                for (name, found) in expected.chain([(home, Found::Nothing)]) {
                    self.check_read(operation, name, found);
                }
            }
            KeyedOutcome::ConditionFailed(index, current) => {
                let failed = request.conditions.get(index).filter(|(_, stamp)| *stamp != current);
                self.findings.require(failed.is_some(), Rule::Linearizable, || {
                    format!("{} failed for a condition that held", describe(operation))
                });
                let failed =
                    failed.map(|(topic, _)| (Name::Topic(topic), Found::of_revision(current)));
                for (name, found) in expected.take(index).chain(failed) {
                    self.check_read(operation, name, found);
                }
            }
            _ => {}
        }
    }

    /// A change is later than all that had ended when its operation began.
    fn check_change(&mut self, operation: &Operation, name: Name<'a>, stamp: Stamp) {
        let floor = self.floor_of(name);
        self.findings.require(stamp.time() > floor, Rule::Linearizable, || {
            format!(
                "{} is stamped {stamp}, but {floor} had been seen before it began",
                describe(operation)
            )
        });
        if let Some(ended_at) = operation.ended_at
            && operation.outcome != KeyedOutcome::Unknown
        {
            self.coming_floors.push(Reverse((ended_at, name.home(), stamp.time())));
        }
    }

    /// The register was as the operation required, just before the operation's own change.
    fn check_condition(
        &mut self,
        operation: &Operation,
        name: Name<'a>,
        found: Found,
        stamp: Stamp,
    ) {
        if matches!(found, Found::Revision(revision) if self.ledger.is_void(revision)) {
            return;
        }
        let known_at = self.ledger.writes.get(&stamp).map(|write| write.known_at);
        let at = known_at.or(operation.ended_at).unwrap_or(Duration::MAX);
        let holds = self.was_before(name, found, stamp, at);
        self.findings.require(holds, rule_of(name), || {
            format!(
                "{} was stored at {stamp}, but {name:?} did not have {found:?}",
                describe(operation)
            )
        });
    }

    /// The register was as the operation found it, at some time while the operation ran.
    fn check_read(&mut self, operation: &Operation, name: Name<'a>, found: Found) {
        if matches!(found, Found::Revision(revision) if self.ledger.is_void(revision)) {
            return;
        }
        let ended_at = operation.ended_at.expect("an operation with an outcome has ended");
        let floor = self.floor_of(name);
        let position = self.position_of((name, found), floor, ended_at, operation.caller);
        let is_restored = operation.caller.is_restored();
        let rule = if is_restored { Rule::Backup } else { rule_of(name) };
        self.findings.require(position.is_some(), rule, || {
            let operation = describe(operation);
            format!("{operation} found {found:?} in {name:?}, which was not so at {floor} or later")
        });
        if let Some(position) = position
            && !is_restored
        {
            self.coming_floors.push(Reverse((ended_at, name.home(), position)));
        }
    }
}

fn rule_of(name: Name<'_>) -> Rule {
    match name {
        Name::Topic(_) => Rule::Linearizable,
        Name::Schedule(_) => Rule::Schedule,
    }
}
