//! Audits the answers that keyed writes and reads get in a chaos run, and the times at which schedules fire.
//!
//! A counter only rises, by one compare-and-set at a time. Its history is therefore linearizable exactly if
//! each count has one successful write, and no operation finds a lower count than one which was *known* when
//! it began: shown by an operation that had ended. All tasks share one thread, so the order of the calls here
//! is the order in real time.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use serde::Serialize;
use tidings_client::{Stamp, Timestamp};

/// The time between two due times of the repeating schedule.
const CRON_PERIOD: Duration = Duration::from_secs(1);

/// A counter in a bucket of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    /// One key, which is written by compare-and-set.
    Plain,
    /// Two keys, which a transaction writes together with a sample for the outbox.
    Transactional,
}

/// The promises that are audited here, in the order of [`KeyedLedger::audits`].
#[derive(Clone, Copy)]
enum Promise {
    Counter,
    Transactions,
    Ids,
    Schedules,
    Cron,
    Totals,
}

const PROMISE_NAMES: [&str; 6] = [
    "compare-and-set is linearizable",
    "transactions are linearizable",
    "an id is stored once",
    "no schedule fires early",
    "cron fires once for each time",
    "a keyed stage's totals are exact",
];

impl From<Counter> for Promise {
    fn from(counter: Counter) -> Self {
        match counter {
            Counter::Plain => Self::Counter,
            Counter::Transactional => Self::Transactions,
        }
    }
}

/// The verdict on one promise.
#[derive(Clone, Debug, Default, Serialize)]
pub struct KeyedAudit {
    pub promise: &'static str,
    /// How many answers or samples were checked.
    pub checked: u64,
    pub violations: u64,
    first_violation: Option<String>,
    /// Whether something was checked, and there was no violation.
    pub holds: bool,
}

impl fmt::Display for KeyedAudit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let problem = self.first_violation.as_deref().unwrap_or("there was nothing to check");
        write!(f, "the promise that {} was not kept: {problem}", self.promise)
    }
}

/// An operation on a counter that has begun.
#[derive(Clone, Copy)]
pub struct Operation {
    counter: Counter,
    /// The highest count that was known when the operation began.
    known: u64,
}

#[derive(Default)]
struct CounterHistory {
    /// The highest count that an operation has shown the counter to have reached.
    known: u64,
    /// The counts that a successful write has replaced.
    replaced: BTreeSet<u64>,
}

#[derive(Default)]
struct State {
    audits: [KeyedAudit; PROMISE_NAMES.len()],
    counters: [CounterHistory; 2],
    /// The stamp of each sample with an id, by its number.
    id_stamps: BTreeMap<u64, Option<Stamp>>,
    /// The earliest time at which each schedule may fire, by its number.
    due_times: BTreeMap<u64, Timestamp>,
    /// The latest due time for which the repeating schedule has fired.
    last_cron_due: Option<Timestamp>,
}

impl State {
    /// Counts one check of `promise`, and a violation unless it `passes`.
    fn check(&mut self, promise: Promise, passes: bool, problem: impl FnOnce() -> String) {
        let audit = &mut self.audits[promise as usize];
        audit.checked += 1;
        if !passes {
            audit.violations += 1;
            audit.first_violation.get_or_insert_with(problem);
        }
    }

    fn raise_known(&mut self, counter: Counter, count: u64) {
        let history = &mut self.counters[counter as usize];
        history.known = history.known.max(count);
    }
}

/// Takes each answer as it comes, and counts the violations.
#[derive(Default)]
pub struct KeyedLedger {
    state: RefCell<State>,
}

impl KeyedLedger {
    /// Notes that a read or a write of a counter is about to be sent.
    pub fn begin(&self, counter: Counter) -> Operation {
        Operation { counter, known: self.state.borrow().counters[counter as usize].known }
    }

    /// Notes that a read has found `count`. An absent key counts as 0.
    pub fn record_read(&self, Operation { counter, known }: Operation, count: u64) {
        let mut state = self.state.borrow_mut();
        state.check(counter.into(), count >= known, || {
            format!("a read found {count}, after the count was known to be {known}")
        });
        state.raise_known(counter, count);
    }

    /// Notes the outcome of a write that was to raise the counter from `count`, if it still had that. A
    /// conflict shows that another write has done so.
    pub fn record_write(&self, Operation { counter, known }: Operation, count: u64, has_won: bool) {
        let mut state = self.state.borrow_mut();
        let is_first = !has_won || state.counters[counter as usize].replaced.insert(count);
        state.check(counter.into(), is_first && (!has_won || count >= known), || {
            if is_first {
                format!("a write replaced {count}, after the count was known to be {known}")
            } else {
                format!("two writes replaced the count {count}")
            }
        });
        state.raise_known(counter, count + 1);
    }

    /// Checks that the count equals the successful writes. No write may be under way.
    pub fn close_counter(&self, counter: Counter) {
        let mut state = self.state.borrow_mut();
        let CounterHistory { known, replaced } = &state.counters[counter as usize];
        let (count, successes) = (*known, replaced.len() as u64);
        state.check(counter.into(), count == successes, || {
            format!("the count reached {count}, and {successes} writes succeeded")
        });
    }

    /// Notes the stamp that each publisher of one id was given, and whether it was told of a duplicate. The
    /// first call for a number has the answers to all publishes so far, and any further call is of repeats.
    pub fn record_id(&self, number: u64, answers: &[(Option<Stamp>, bool)]) {
        let mut state = self.state.borrow_mut();
        let is_new = !state.id_stamps.contains_key(&number);
        let first = *state.id_stamps.entry(number).or_insert(answers[0].0);
        let originals = answers.iter().filter(|(_, is_duplicate)| !is_duplicate).count();
        let has_one_stamp = first.is_some() && answers.iter().all(|(stamp, _)| *stamp == first);
        state.check(Promise::Ids, has_one_stamp && originals == usize::from(is_new), || {
            if has_one_stamp {
                format!(
                    "{} publishes of the id {number} were told that they were its first",
                    originals + usize::from(!is_new)
                )
            } else {
                format!("the publishes of the id {number} were not all given the same stamp")
            }
        });
    }

    /// Notes the earliest time at which a schedule may fire, before it is sent.
    pub fn record_schedule(&self, number: u64, due: Timestamp) {
        self.state.borrow_mut().due_times.insert(number, due);
    }

    /// Notes that a schedule had fired by `time`.
    pub fn record_firing(&self, number: u64, time: Timestamp) {
        let mut state = self.state.borrow_mut();
        let due = state.due_times.get(&number).copied().unwrap_or(Timestamp::END);
        state.check(Promise::Schedules, time >= due, || {
            format!("the schedule {number} fired {:?} early", due - time)
        });
    }

    /// Notes that the repeating schedule had fired by `time`, for `due` and for `missed` due times before it.
    pub fn record_cron_firing(&self, due: Timestamp, missed: u32, time: Timestamp) {
        let mut state = self.state.borrow_mut();
        state.check(Promise::Schedules, time >= due, || {
            format!("the repeating schedule fired {:?} early", due - time)
        });
        let last = state.last_cron_due.replace(due);
        let is_next = last.is_none_or(|last| due == last + CRON_PERIOD * missed + CRON_PERIOD);
        state.check(Promise::Cron, is_next, || {
            format!("after {}, it fired for {due} and had missed {missed}", last.unwrap_or(due))
        });
    }

    /// Whether the repeating schedule has fired for a due time at or after `time`.
    pub fn has_cron_reached(&self, time: Timestamp) -> bool {
        self.state.borrow().last_cron_due >= Some(time)
    }

    /// Checks that the repeating schedule has not stopped before `time`.
    pub fn close_cron(&self, time: Timestamp) {
        let has_reached = self.has_cron_reached(time);
        let problem = || format!("it had stopped firing by {time}");
        self.state.borrow_mut().check(Promise::Cron, has_reached, problem);
    }

    /// Notes whether the keyed stage's output for the input with this number had its key's exact total.
    pub fn record_total(&self, number: u64, is_exact: bool) {
        let problem = || format!("the total after the input {number} was wrong");
        self.state.borrow_mut().check(Promise::Totals, is_exact, problem);
    }

    /// The verdict so far on each promise.
    pub fn audits(&self) -> Vec<KeyedAudit> {
        let audits = self.state.borrow().audits.clone().into_iter().zip(PROMISE_NAMES);
        Vec::from_iter(audits.map(|(audit, promise)| KeyedAudit {
            promise,
            holds: audit.checked > 0 && audit.violations == 0,
            ..audit
        }))
    }

    /// Whether there has been any violation.
    pub fn is_broken(&self) -> bool {
        self.state.borrow().audits.iter().any(|audit| audit.violations > 0)
    }
}

#[cfg(test)]
mod tests {
    use tidings_client::LaneId;

    use super::*;

    /// Whether `promise` holds after `history`. No other promise may be broken by it.
    fn holds(promise: Promise, history: impl FnOnce(&KeyedLedger)) -> bool {
        let ledger = KeyedLedger::default();
        history(&ledger);
        let holds = ledger.audits()[promise as usize].holds;
        assert_eq!(ledger.is_broken(), !holds);
        holds
    }

    /// One operation on a counter, which ends before the next begins.
    #[derive(Clone, Copy)]
    enum Step {
        Read(u64),
        Won(u64),
        Conflict(u64),
    }
    use Step::*;

    fn is_linearizable(counter: Counter, steps: &[Step]) -> bool {
        holds(counter.into(), |ledger| {
            for &step in steps {
                let operation = ledger.begin(counter);
                match step {
                    Read(count) => ledger.record_read(operation, count),
                    Won(count) => ledger.record_write(operation, count, true),
                    Conflict(count) => ledger.record_write(operation, count, false),
                }
            }
            ledger.close_counter(counter);
        })
    }

    #[test]
    fn each_history_of_a_counter_that_is_not_linearizable_is_caught() {
        for counter in [Counter::Plain, Counter::Transactional] {
            assert!(is_linearizable(counter, &[Read(0), Won(0), Conflict(0), Read(1), Won(1)]));
            for (fault, steps) in [
                ("a stale read", &[Won(0), Read(0)][..]),
                ("a lost update", &[Won(0), Won(0)]),
                ("a read from the future", &[Read(1), Won(0)]),
                ("a count that nobody wrote", &[Won(0), Read(2)]),
                ("a success reported as a conflict", &[Conflict(0), Read(1)]),
                ("a conflict before its cause", &[Conflict(0), Won(0)]),
            ] {
                assert!(!is_linearizable(counter, steps), "{fault}");
            }
        }
    }

    #[test]
    fn operations_that_overlap_may_take_effect_in_either_order_but_only_one_write_wins() {
        let counter = Counter::Plain;
        let overlap = |has_second_won| {
            holds(Promise::Counter, |ledger| {
                let [write, rival, early_read, late_read] = [(); 4].map(|()| ledger.begin(counter));
                ledger.record_read(late_read, 1);
                ledger.record_write(rival, 0, has_second_won);
                ledger.record_write(write, 0, true);
                ledger.record_read(early_read, 0);
                ledger.close_counter(counter);
            })
        };
        assert_eq!([false, true].map(overlap), [true, false]);
    }

    #[test]
    fn a_read_may_not_go_back_on_an_earlier_one_while_the_write_is_under_way() {
        assert!(!holds(Promise::Transactions, |ledger| {
            let write = ledger.begin(Counter::Transactional);
            for count in [1, 0] {
                ledger.record_read(ledger.begin(Counter::Transactional), count);
            }
            ledger.record_write(write, 0, true);
        }));
    }

    #[test]
    fn an_id_has_one_first_publish_and_one_stamp() {
        let [one, other] = [1, 2].map(|time| Some(Stamp::new(Timestamp(time), LaneId(0))));
        let kept = |together: [(Option<Stamp>, bool); 2], later| {
            holds(Promise::Ids, |ledger| {
                ledger.record_id(7, &together);
                ledger.record_id(7, &[later]);
            })
        };
        assert!(kept([(one, true), (one, false)], (one, true)));
        assert!(!kept([(one, false), (one, false)], (one, true)));
        assert!(!kept([(one, true), (one, true)], (one, true)));
        assert!(!kept([(one, false), (other, true)], (one, true)));
        assert!(!kept([(one, false), (one, true)], (one, false)));
        assert!(!kept([(one, false), (one, true)], (other, true)));
    }

    #[test]
    fn a_schedule_that_fires_early_is_caught() {
        let kept = [99, 100].map(|time| {
            holds(Promise::Schedules, |ledger| {
                ledger.record_schedule(0, Timestamp(100));
                ledger.record_firing(0, Timestamp(time));
            })
        });
        assert_eq!(kept, [false, true]);
        assert!(!holds(Promise::Schedules, |ledger| {
            ledger.record_cron_firing(Timestamp(100), 0, Timestamp(99));
        }));
    }

    #[test]
    fn a_repeating_schedule_accounts_for_each_due_time_once_and_does_not_stop() {
        let second = |count: u32| Timestamp::START + CRON_PERIOD * count;
        let kept = |firings: &[(u32, u32)]| {
            holds(Promise::Cron, |ledger| {
                for &(due, missed) in firings {
                    ledger.record_cron_firing(second(due), missed, second(due));
                }
                ledger.close_cron(second(4));
            })
        };
        assert!(kept(&[(1, 0), (2, 0), (5, 2)]));
        assert!(!kept(&[(3, 0), (4, 0), (4, 0)]));
        assert!(!kept(&[(1, 0), (5, 2)]));
        assert!(!kept(&[(3, 0), (4, 1)]));
        assert!(!kept(&[(1, 0), (2, 0)]));
    }

    #[test]
    fn a_promise_that_was_never_checked_does_not_hold() {
        assert!(KeyedLedger::default().audits().iter().all(|audit| !audit.holds));
    }
}
