//! Decides what a keyed stage's program may be asked next, and stores its answers in one fixed order.
//!
//! Each key has one call in flight at most, and its calls are in order: before each of its slots, the
//! timers that are due by that slot's position. Different keys run ahead of each other, and their
//! answers wait here. They leave in the order of the slots, with the due timers of all keys before each
//! slot, earliest first. That order does not depend on how fast any answer came, so a replay gives the
//! same outputs, and the stage can go on after any of them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tidings_client::{Error, Timestamp};

use super::calls::{self, Call, Ticket};
use super::entry::Arrival;
use super::states::Timers;
use super::store::Keys;
use super::timeline::{Position, Slot, Task, Timeline};
use super::turns::{Finished, Next, Turns};
use crate::fields::Key;
use crate::outcome::{Outcome, Verdict};
use crate::plan::Plan;
use crate::routing;
use crate::time::Time;

/// No further slot is made while there are this many, or they occupy this many bytes.
const MAX_SLOTS: usize = 16_384;
const MAX_SLOT_BYTES: usize = 32 << 20;
/// While the answers that wait have this many bytes, only the call that holds them all up is made.
const MAX_ANSWER_BYTES: usize = 32 << 20;

/// What a keyed stage saves with each step, besides its keys. Its names must not change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedTime {
    position: Position,
    /// The window that closes next, if only some of its dead letters have been stored.
    dying: Option<FailedWindow>,
}

/// A window that the stage has given up on, whose dead letters may take several steps to store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct FailedWindow {
    end: Time,
    key: Key,
    reason: String,
    attempts: u32,
    /// How many of its inputs have their dead letters.
    stored: usize,
}

/// A slot, and how far its task has come.
struct SlotProgress {
    slot: Slot,
    bytes: usize,
    is_called: bool,
    finished: Option<Finished>,
}

/// The slots of one partition that are not yet in a step. Their numbers are consecutive.
pub struct Sequencer {
    plan: Arc<Plan>,
    timeline: Timeline,
    places: VecDeque<SlotProgress>,
    first_number: u64,
    slot_bytes: usize,
    answer_bytes: usize,
    /// How many slots have a task that has not been called.
    uncalled: usize,
    turns: Turns,
    /// The slots to call, if calls need not wait for their keys' turns.
    free_slots: VecDeque<u64>,
    /// The stage's position and timers as of the last outcome that has left.
    saved: SavedTime,
    timers: Timers,
    /// The last of `timers` whose key has been told that it is due.
    last_woken: Option<(Time, Key)>,
    /// How many lines have been given out for trials.
    trials: usize,
    has_fired_last_timers: bool,
}

impl Sequencer {
    /// Goes on from what the last step has `saved`, and the `keys` as of that step.
    pub fn new(plan: Arc<Plan>, saved: SavedTime, mut keys: Keys) -> Result<Self, Error> {
        let timeline = Timeline::new(plan.clone(), saved.position.clone(), &mut keys)?;
        let (states, timers) = keys.into_states();
        Ok(Self {
            plan,
            timeline,
            places: VecDeque::new(),
            first_number: 0,
            slot_bytes: 0,
            answer_bytes: 0,
            uncalled: 0,
            turns: Turns::new(states),
            free_slots: VecDeque::new(),
            saved,
            timers,
            last_woken: None,
            trials: 0,
            has_fired_last_timers: false,
        })
    }

    /// What to save with the outcomes that have left.
    pub fn saved(&self) -> &SavedTime {
        &self.saved
    }

    pub fn is_idle(&self) -> bool {
        self.places.is_empty() && self.timeline.is_settled() && self.due_timer().is_none()
    }

    /// How many slots wait to be called.
    pub fn uncalled(&self) -> usize {
        self.uncalled
    }

    /// Since when the oldest slot has waited.
    pub fn oldest_time(&self) -> Option<Instant> {
        self.places.front().map(|place| place.slot.since)
    }

    /// The stamp at which the next window or timer is due, in a stage that goes by stamps.
    pub fn next_due(&self) -> Option<Timestamp> {
        let timer = self.timers.first_later_than(self.timeline.closed_end());
        let next = timer.into_iter().chain(self.timeline.next_window_end()).min()?;
        self.plan.time_field.is_none().then(|| (next + self.plan.lateness).to_timestamp())
    }

    /// Makes slots while there is room. Returns whether the next arrival may be pushed.
    pub fn advance(&mut self, now: Instant) -> bool {
        while self.places.len() < MAX_SLOTS && self.slot_bytes < MAX_SLOT_BYTES {
            let Some(slot) = self.timeline.next_slot(now) else { return true };
            self.add_slot(slot);
        }
        false
    }

    /// Takes an arrival, once [`advance`](Self::advance) has returned true.
    pub fn push(&mut self, arrival: Arrival) {
        self.timeline.push(arrival);
    }

    /// Whether a key's calls wait for each other. One worker keeps them in order anyway, so they need
    /// not if they have no state.
    fn takes_turns(&self) -> bool {
        self.plan.has_key_state() || (self.plan.key.is_some() && self.plan.max_workers > 1)
    }

    fn add_slot(&mut self, slot: Slot) {
        let number = self.first_number + self.places.len() as u64;
        if let Some(task) = &slot.task {
            self.uncalled += 1;
            if self.takes_turns() {
                self.turns.add_slot(task.key(), number, slot.position.closed.end);
            } else {
                self.free_slots.push_back(number);
            }
        }
        let bytes = slot.outcome.step_bytes() + slot.task.as_ref().map_or(0, Task::bytes);
        self.slot_bytes += bytes;
        self.places.push_back(SlotProgress { slot, bytes, is_called: false, finished: None });
    }

    /// Says that no input is left, when the sequencer is idle. It first closes every window, and then
    /// fires the timers that are set by then. Returns true once there is nothing more to do.
    pub fn end(&mut self) -> bool {
        if self.timeline.next_window_end().is_some() {
            self.timeline.end(Time::MIN);
        } else if !self.has_fired_last_timers {
            self.has_fired_last_timers = true;
            self.timeline.end(self.turns.last_timer().unwrap_or(Time::MIN));
        }
        self.is_idle()
    }

    /// How many keys have a state or timers, or how many have rows or an open window if that is more.
    pub fn key_count(&self) -> usize {
        self.turns.key_count().max(self.timeline.key_count())
    }

    /// How many keys have a timer that has not fired.
    pub fn keys_with_timers(&self) -> usize {
        self.timers.key_count()
    }

    /// The timer that must be stored before the first slot.
    fn due_timer(&self) -> Option<&(Time, Key)> {
        let position =
            self.places.front().map_or(&self.saved.position, |first| &first.slot.position);
        self.timers.next_after(None).filter(|(time, _)| *time <= position.closed.end)
    }

    /// Takes the next call that the program may be sent.
    pub fn next_call(&mut self) -> Option<Call> {
        if let Some(call) = self.call_for_first() {
            return Some(call);
        }
        if self.answer_bytes >= MAX_ANSWER_BYTES {
            return None;
        }
        if let Some(number) = self.free_slots.pop_front() {
            return Some(self.call_slot(number));
        }
        while let Some(timer) = self.timers.next_after(self.last_woken.as_ref())
            && timer.0 <= self.timeline.closed_end()
        {
            let key = timer.1.clone();
            self.last_woken = Some(timer.clone());
            if let Some(call) = self.call_key(&key) {
                return Some(call);
            }
        }
        while let Some(key) = self.turns.pop_ready() {
            if let Some(call) = self.call_key(&key) {
                return Some(call);
            }
        }
        None
    }

    /// The call for which the next outcome waits, unless it has been made.
    fn call_for_first(&mut self) -> Option<Call> {
        if let Some((_, key)) = self.due_timer().cloned() {
            return if self.turns.has_fired(&key) { None } else { self.call_key(&key) };
        }
        let first = self.places.front().filter(|first| !first.is_called)?;
        let key = first.slot.task.as_ref()?.key().clone();
        if self.takes_turns() {
            return self.call_key(&key);
        }
        let number = self.free_slots.pop_front()?;
        Some(self.call_slot(number))
    }

    fn call_key(&mut self, key: &Key) -> Option<Call> {
        Some(match self.turns.begin(key, self.timeline.closed_end())? {
            Next::Slot(number) => self.call_slot(number),
            Next::Timer(time) => Call::for_timer(key, time, self.turns.state(key), &self.plan),
        })
    }

    fn call_slot(&mut self, number: u64) -> Call {
        let place = &mut self.places[(number - self.first_number) as usize];
        place.is_called = true;
        self.uncalled -= 1;
        let task = place.slot.task.as_ref().expect("only a task is called");
        let mut call = Call::for_task(number, task, self.turns.state(task.key()), &self.plan);
        // The last holder has given this window up, and its remaining inputs must go the same way.
        if let (Task::Window(window), Some(dying)) = (task, &self.saved.dying)
            && (window.end, &window.key) == (dying.end, &dying.key)
        {
            call.line = Err(dying.reason.clone());
        }
        call
    }

    /// Returns the line of an uncalled slot, a different one on each call. When the program fails on its
    /// first input, the engine sends this line to see whether it works at all.
    pub fn trial_line(&mut self) -> Option<Vec<u8>> {
        self.trials += 1;
        let waiting = self.places.iter().filter(|place| !place.is_called);
        let mut tasks = waiting.filter_map(|place| place.slot.task.as_ref());
        let task = tasks.nth(self.trials.checked_rem(self.uncalled)?)?;
        Call::for_task(0, task, self.turns.state(task.key()), &self.plan).line.ok()
    }

    /// Takes the verdict on a call.
    pub fn finish(&mut self, ticket: Ticket, verdict: Verdict) {
        let due_through = self.timeline.closed_end();
        let number = match ticket {
            Ticket::Slot(number) => number,
            Ticket::Timer(key) => {
                self.answer_bytes += self.turns.finish_timer(&key, verdict, due_through);
                return;
            }
        };
        let takes_turns = self.takes_turns();
        let place = &mut self.places[(number - self.first_number) as usize];
        let finished = match &place.slot.task {
            Some(task) if takes_turns => self.turns.finish_slot(task.key(), verdict, due_through),
            _ => Finished::stateless(verdict),
        };
        self.answer_bytes += finished.bytes;
        place.finished = Some(finished);
    }

    /// Takes the next outcome, if it is ready.
    pub fn pop(&mut self, now: Instant) -> Option<Outcome> {
        if let Some(timer) = self.due_timer().cloned() {
            return self.pop_timer(&timer, now);
        }
        let first = self.places.front()?;
        if first.slot.task.is_some() && first.finished.is_none() {
            return None;
        }
        if let Some(letters) = self.pop_dead_letters(now) {
            return Some(letters);
        }
        let SlotProgress { slot, bytes, finished, .. } = self.places.pop_front()?;
        let Slot { position, mut outcome, task, .. } = slot;
        self.first_number += 1;
        self.slot_bytes -= bytes;
        self.saved.position = position;
        let Some((task, finished)) = task.zip(finished) else { return Some(outcome) };
        let verdict = self.store_state(task.key(), finished, &mut outcome);
        match (task, verdict) {
            (Task::Input { input, .. }, verdict) => {
                routing::add_verdict(&mut outcome, *input, verdict, &self.plan);
            }
            (Task::Window(window), Verdict::Answered(answer)) => {
                let source = self.source_of(window.end, &self.saved.position);
                routing::add_answer(&mut outcome, answer, Some(source), &self.plan);
            }
            (Task::Window(_), Verdict::DeadLetter(..)) => self.saved.dying = None,
        }
        Some(outcome)
    }

    /// Takes the next dead letters of the first slot, if that is a window which has been given up and
    /// has inputs left. The window counts as closed only after the last of them.
    fn pop_dead_letters(&mut self, now: Instant) -> Option<Outcome> {
        let SlotProgress { slot, finished, .. } = self.places.front()?;
        let (Task::Window(window), Verdict::DeadLetter(reason, attempts)) =
            (slot.task.as_ref()?, &finished.as_ref()?.verdict)
        else {
            return None;
        };
        let (end, key) = (window.end, window.key.clone());
        let earlier =
            self.saved.dying.take().filter(|dying| (dying.end, &dying.key) == (end, &key));
        let dying = self.saved.dying.insert(earlier.unwrap_or_else(|| FailedWindow {
            end,
            key,
            reason: reason.clone(),
            attempts: *attempts,
            stored: 0,
        }));
        if dying.stored >= window.inputs.len() {
            return None;
        }
        let mut outcome = Outcome::default();
        let cause = (dying.reason.as_str(), dying.attempts);
        dying.stored =
            calls::add_dead_window(&mut outcome, window, dying.stored, cause, &self.plan, now);
        // With this time, a new holder closes the window before any input can be added to it.
        self.saved.position.time = slot.position.time;
        self.saved.position.source = slot.position.source;
        Some(outcome)
    }

    fn pop_timer(&mut self, timer: &(Time, Key), now: Instant) -> Option<Outcome> {
        let (time, key) = timer;
        let finished = self.turns.pop_fired(key)?;
        let mut outcome = Outcome::default();
        match self.store_state(key, finished, &mut outcome) {
            Verdict::Answered(answer) => {
                // The timer was due already, or else the first slot has made it due.
                let moved = self.places.front().filter(|_| *time > self.saved.position.closed.end);
                let moved = moved.filter(|_| self.plan.time_field.is_some());
                let position = moved.map_or(&self.saved.position, |first| &first.slot.position);
                let source = self.source_of(*time, position).max(position.source);
                routing::add_answer(&mut outcome, answer, Some(source), &self.plan);
            }
            Verdict::DeadLetter(reason, attempts) => {
                calls::add_dead_timer(&mut outcome, timer, (&reason, attempts), &self.plan, now);
            }
        }
        Some(outcome)
    }

    /// The source stamp's time for what was due at `time`: that of the input which made it due or, in
    /// stamp time, the moment at which it became due.
    fn source_of(&self, time: Time, position: &Position) -> Timestamp {
        match self.plan.time_field {
            Some(_) => position.source,
            None => (time + self.plan.lateness).to_timestamp(),
        }
    }

    /// Adds what a call has changed of its key to `outcome`, and returns its verdict.
    fn store_state(&mut self, key: &Key, finished: Finished, outcome: &mut Outcome) -> Verdict {
        let Finished { verdict, change, first_timer: (old, new), bytes } = finished;
        self.answer_bytes -= bytes;
        self.timers.replace(key, old, new);
        if new.is_some_and(|time| time <= self.timeline.closed_end()) {
            self.turns.wake(key);
        }
        outcome.changes.extend(change);
        verdict
    }
}
