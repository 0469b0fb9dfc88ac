//! Takes each key's slots and timers one at a time, and keeps the state that its answers leave.
//!
//! The states here are as of each key's latest answer, which may be ahead of what has been stored.

use std::collections::VecDeque;

use super::states::{KeyState, KeyStates};
use super::store::state_change;
use crate::fields::{Key, KeyMap};
use crate::outcome::{Change, Verdict};
use crate::time::Time;

/// The memory that an answer is taken to occupy besides its outputs and state.
const ANSWER_OVERHEAD_BYTES: usize = 512;

/// What a key's turn is for.
pub enum Next {
    Slot(u64),
    Timer(Time),
}

/// The verdict on a call, and what it has changed of its key.
pub struct Finished {
    pub verdict: Verdict,
    pub change: Option<Change>,
    /// The key's first timer before the call, and after it.
    pub first_timer: (Option<Time>, Option<Time>),
    /// About how much memory all this takes.
    pub bytes: usize,
}

impl Finished {
    /// A call that has changed no state or timer.
    pub fn stateless(verdict: Verdict) -> Self {
        let bytes = ANSWER_OVERHEAD_BYTES + verdict.step_bytes(0);
        Self { verdict, change: None, first_timer: (None, None), bytes }
    }
}

/// One key's uncalled slots, and its fired timers that are not yet in a step.
#[derive(Default)]
struct KeyWork {
    /// The slots that have not been called, each with the time up to which timers come before it.
    slots: VecDeque<(u64, Time)>,
    /// The timers that have fired and are not yet in a step, earliest first.
    fired: VecDeque<Finished>,
    is_called: bool,
    /// Whether the key is in the `ready` queue.
    is_ready: bool,
}

/// The states of all keys, and the work of those that have anything to do.
pub struct Turns {
    states: KeyStates,
    work_by_key: KeyMap<KeyWork>,
    /// The keys that may have a call to make. None is in it twice.
    ready: VecDeque<Key>,
}

impl Turns {
    pub fn new(states: KeyStates) -> Self {
        Self { states, work_by_key: KeyMap::default(), ready: VecDeque::new() }
    }

    /// A key's state as JSON.
    pub fn state(&self, key: &Key) -> Option<&str> {
        self.states.get(key)?.json.as_deref()
    }

    pub fn key_count(&self) -> usize {
        self.states.len()
    }

    /// The latest timer of any key. It looks at every key.
    pub fn last_timer(&self) -> Option<Time> {
        self.states.values().filter_map(|state| state.timers.last().copied()).max()
    }

    /// Adds a slot of `key`, before which its timers up to `due_through` must fire.
    pub fn add_slot(&mut self, key: &Key, number: u64, due_through: Time) {
        self.work_by_key.entry(key.clone()).or_default().slots.push_back((number, due_through));
        self.wake(key);
    }

    /// Has `key` looked at, unless it is in a call, after which it is looked at anyway.
    pub fn wake(&mut self, key: &Key) {
        let work = self.work_by_key.entry(key.clone()).or_default();
        if !work.is_ready && !work.is_called {
            work.is_ready = true;
            self.ready.push_back(key.clone());
        }
    }

    /// Takes a key that may have a call to make. Pass it to [`begin`](Self::begin).
    pub fn pop_ready(&mut self) -> Option<Key> {
        let key = self.ready.pop_front()?;
        self.work_by_key.get_mut(&key).expect("a ready key has its work").is_ready = false;
        Some(key)
    }

    /// Begins the next call of `key`, unless it is in one or has none to make. If it has no slot, its
    /// timers are due up to `due_through`.
    pub fn begin(&mut self, key: &Key, due_through: Time) -> Option<Next> {
        let work = self.work_by_key.entry(key.clone()).or_default();
        if work.is_called {
            return None;
        }
        let due_through = work.slots.front().map_or(due_through, |&(_, time)| time);
        let next = match self.states.get(key).and_then(KeyState::first_timer) {
            Some(time) if time <= due_through => Some(Next::Timer(time)),
            _ => work.slots.pop_front().map(|(number, _)| Next::Slot(number)),
        };
        work.is_called = next.is_some();
        if next.is_none() {
            self.forget_if_done(key);
        }
        next
    }

    /// Ends the call for a slot of `key`.
    pub fn finish_slot(&mut self, key: &Key, verdict: Verdict, due_through: Time) -> Finished {
        let finished = self.apply(key, verdict, false);
        self.end_call(key, finished.first_timer.1, due_through);
        finished
    }

    /// Ends the call for the first timer of `key`, and keeps its verdict. Returns the bytes that this
    /// takes.
    pub fn finish_timer(&mut self, key: &Key, verdict: Verdict, due_through: Time) -> usize {
        let finished = self.apply(key, verdict, true);
        let (bytes, first_timer) = (finished.bytes, finished.first_timer.1);
        self.work_by_key
            .get_mut(key)
            .expect("a key in a call has its work")
            .fired
            .push_back(finished);
        self.end_call(key, first_timer, due_through);
        bytes
    }

    /// Gives `key` the state and timers of an answer. A timer that has fired is gone in any case.
    fn apply(&mut self, key: &Key, mut verdict: Verdict, is_timer: bool) -> Finished {
        let none = KeyState::default();
        let old = self.states.get(key).unwrap_or(&none);
        let (json, timers) = match &mut verdict {
            Verdict::Answered(answer) => (answer.state.take(), answer.timers.take()),
            Verdict::DeadLetter(..) => (None, None),
        };
        let new = KeyState {
            json: json.map_or_else(|| old.json.clone(), |json| json.map(Into::into)),
            timers: timers.map_or_else(|| old.timers[usize::from(is_timer)..].into(), Into::into),
        };
        let mut finished = Finished::stateless(verdict);
        finished.first_timer = (old.first_timer(), new.first_timer());
        if new != *old {
            let change = state_change(key, &new, old.is_empty());
            finished.bytes += change.step_bytes();
            finished.change = Some(change);
            if new.is_empty() {
                self.states.remove(key);
            } else {
                self.states.insert(key.clone(), new);
            }
        }
        finished
    }

    fn end_call(&mut self, key: &Key, first_timer: Option<Time>, due_through: Time) {
        let work = self.work_by_key.get_mut(key).expect("a key in a call has its work");
        work.is_called = false;
        if !work.slots.is_empty() || first_timer.is_some_and(|time| time <= due_through) {
            self.wake(key);
        } else {
            self.forget_if_done(key);
        }
    }

    /// Whether a timer of `key` has fired and is not yet in a step.
    pub fn has_fired(&self, key: &Key) -> bool {
        self.work_by_key.get(key).is_some_and(|work| !work.fired.is_empty())
    }

    /// Takes the earliest timer of `key` that has fired.
    pub fn pop_fired(&mut self, key: &Key) -> Option<Finished> {
        let finished = self.work_by_key.get_mut(key)?.fired.pop_front()?;
        self.forget_if_done(key);
        Some(finished)
    }

    fn forget_if_done(&mut self, key: &Key) {
        if let Some(KeyWork { slots, fired, is_called: false, is_ready: false }) =
            self.work_by_key.get(key)
            && slots.is_empty()
            && fired.is_empty()
        {
            self.work_by_key.remove(key);
        }
    }
}
