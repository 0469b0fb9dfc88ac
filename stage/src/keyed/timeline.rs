//! A keyed stage's time, and the one order in which it takes its inputs and closes its windows.
//!
//! The timeline turns arrivals into **slots**. An arrival first moves the time. Each window that this
//! closes gets a slot, and so does the removal of its inputs, a few at a time. The arrival's own slot
//! comes last. Every slot has the [`Position`] from which a new holder goes on if that slot is the last
//! to be stored, so any number of windows can close at once, across steps, exactly once. Nothing here
//! depends on what the program answers.

use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use tidings_client::{Error, Timestamp};

use super::entry::{Arrival, Entry};
use super::rows::KeyRows;
use super::store::{Keys, RecordKind};
use super::windows::{Closed, TimeWindows, Window, WindowInput};
use crate::fields::Key;
use crate::outcome::Outcome;
use crate::plan::Plan;
use crate::routing;
use crate::samples::{Input, OUTPUT_OVERHEAD_BYTES};
use crate::time::Time;

/// The most inputs whose removal is one slot.
const MAX_REMOVALS: usize = 512;
/// The lines of a file that have no stamps are numbered from 0 in their place, far below this.
const FIRST_REAL_STAMP: Timestamp = Timestamp(1 << 50);

/// How far a stage has come in time. It is saved with each step, so its names must not change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// The latest time of any input or mark.
    pub time: Time,
    /// The source stamp's time of the last input.
    pub source: Timestamp,
    /// How far windows have closed. Timers are due up to the same time.
    pub closed: Closed,
}

impl Default for Position {
    fn default() -> Self {
        let closed = Closed { end: Time::MIN, key: None };
        Self { time: Time::MIN, source: Timestamp::START, closed }
    }
}

/// What a slot needs the program for.
#[derive(Debug)]
pub enum Task {
    /// An input, with the row of its key's join or window by count if the stage has one.
    Input {
        key: Key,
        input: Box<Input>,
        time: Time,
        row: Option<String>,
    },
    Window(Window),
}

impl Task {
    pub fn key(&self) -> &Key {
        match self {
            Self::Input { key, .. } | Self::Window(Window { key, .. }) => key,
        }
    }

    /// About how much memory the task takes.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Input { input, row, .. } => input.bytes() + row.as_ref().map_or(0, String::len),
            Self::Window(window) => window.inputs.iter().map(|input| input.payload.len() + 1).sum(),
        }
    }
}

/// One place in the order.
#[derive(Debug)]
pub struct Slot {
    pub position: Position,
    /// When the slot's input was stored, or its window closed.
    pub since: Instant,
    /// What is stored for the slot, besides any answer.
    pub outcome: Outcome,
    pub task: Option<Task>,
}

/// The time, the windows and the rows of one partition, as of its newest slot.
pub struct Timeline {
    plan: Arc<Plan>,
    position: Position,
    windows: Option<TimeWindows>,
    rows: KeyRows,
    /// The arrival that has moved the time, and has no slot yet.
    arrival: Option<Arrival>,
    /// The ids of the inputs whose windows have all closed, and whose removal has no slot yet.
    spent: Vec<u64>,
    next_id: u64,
    /// Whether every window is to close, because no input is left.
    has_ended: bool,
    /// Whether the operator has been told of an input whose time is too far ahead.
    has_noted_far_ahead: bool,
}

impl Timeline {
    /// Goes on from `position`, with the windows and rows in `keys`.
    pub fn new(plan: Arc<Plan>, position: Position, keys: &mut Keys) -> Result<Self, Error> {
        let inputs = keys.take(RecordKind::Window)?;
        let next_id = inputs.last().map_or(0, |(id, _)| id + 1);
        let (windows, spent) = plan
            .time_window
            .map(|kind| TimeWindows::restore(kind, inputs, &position.closed))
            .unzip();
        Ok(Self {
            plan,
            position,
            windows,
            rows: KeyRows::restore(keys.take(RecordKind::Row)?),
            arrival: None,
            spent: spent.unwrap_or_default(),
            next_id,
            has_ended: false,
            has_noted_far_ahead: false,
        })
    }

    /// The time up to which windows have closed and timers are due, as of the newest slot.
    pub fn closed_end(&self) -> Time {
        self.position.closed.end
    }

    /// How many keys have rows or an open window.
    pub fn key_count(&self) -> usize {
        self.windows.as_ref().map_or(self.rows.key_count(), TimeWindows::key_count)
    }

    pub fn next_window_end(&self) -> Option<Time> {
        self.windows.as_ref()?.next_end()
    }

    /// Whether every slot so far has been taken, so that the next arrival may come.
    pub fn is_settled(&self) -> bool {
        self.arrival.is_none()
            && self.spent.is_empty()
            && self.position.closed == Closed { end: self.watermark(), key: None }
            && !(self.has_ended && self.next_window_end().is_some())
    }

    /// The time up to which windows are to close.
    fn watermark(&self) -> Time {
        (self.position.time - self.plan.lateness).max(self.position.closed.end)
    }

    /// Takes the next arrival, and moves the time to it.
    pub fn push(&mut self, arrival: Arrival) {
        debug_assert!(self.is_settled(), "the last arrival has all its slots");
        let time = match &arrival {
            Arrival::Input(entry) => {
                self.position.source = entry.input.details.source.unwrap_or(self.position.source);
                // A best-effort sample overtakes the stored ones that wait, and would make them late.
                let moves_time =
                    self.plan.time_field.is_some() || !entry.input.details.is_best_effort();
                self.stamp_if_far_ahead(entry).or(self.time_of(entry)).filter(|_| moves_time)
            }
            Arrival::Mark(through) if self.plan.time_field.is_none() => Some((*through).into()),
            Arrival::Mark(_) | Arrival::Done(_) => None,
        };
        self.position.time = self.position.time.max(time.unwrap_or(Time::MIN));
        self.arrival = Some(arrival);
    }

    /// An input's event time, or else its stamp time. Where senders report their progress, that is the
    /// time of the source stamp. A best-effort sample has the time at which it arrived.
    fn time_of(&self, entry: &Entry) -> Option<Time> {
        if self.plan.time_field.is_some() {
            return entry.reading.time;
        }
        let details = &entry.input.details;
        let own =
            details.stamp.filter(|_| self.plan.upstreams.is_empty()).map(|stamp| stamp.time());
        own.or(details.source).map(Time::from)
    }

    /// The time of an input's source stamp, if its event time is too far ahead of that to be believed. One
    /// source with a wrong clock would otherwise make every later input late.
    fn stamp_if_far_ahead(&self, entry: &Entry) -> Option<Time> {
        let stamp =
            Time::from(entry.input.details.source.filter(|time| *time >= FIRST_REAL_STAMP)?);
        (entry.reading.time? > stamp + self.plan.max_ahead).then_some(stamp)
    }

    /// Closes every window, and makes the timers up to `through` due, because no input is left.
    pub fn end(&mut self, through: Time) {
        self.has_ended = true;
        self.position.time = self.position.time.max(through + self.plan.lateness);
        if self.plan.time_field.is_some() {
            self.position.source = Timestamp::END;
        }
    }

    /// Takes the next slot. `None` once the timeline has settled.
    pub fn next_slot(&mut self, now: Instant) -> Option<Slot> {
        if self.is_settled() {
            return None;
        }
        let mut since = now;
        let watermark = self.watermark();
        let through = if self.has_ended { Time::MAX } else { watermark };
        let (outcome, task) = if !self.spent.is_empty() {
            (self.remove_spent(), None)
        } else if let Some(windows) = &mut self.windows
            && let Some(window) = windows.close_next(through, &mut self.spent)
        {
            self.position.closed = Closed { end: window.end, key: Some(window.key.clone()) };
            (self.remove_spent(), Some(Task::Window(window)))
        } else {
            self.position.closed = Closed { end: watermark, key: None };
            match self.arrival.take() {
                Some(Arrival::Input(entry)) => {
                    since = entry.input.time;
                    self.admit(entry)
                }
                Some(Arrival::Done(outcome)) => (outcome, None),
                Some(Arrival::Mark(through)) => (Outcome::of_progress(through), None),
                None => (Outcome::default(), None),
            }
        };
        Some(Slot { position: self.position.clone(), since, outcome, task })
    }

    /// The outcome that removes as many spent inputs as surely fit in a step.
    fn remove_spent(&mut self) -> Outcome {
        let fitting = self.plan.max_line_bytes / (32 * OUTPUT_OVERHEAD_BYTES);
        let kept = self.spent.len().saturating_sub(fitting.clamp(1, MAX_REMOVALS));
        let changes = self.spent.drain(kept..).map(|id| RecordKind::Window.remove(id)).collect();
        Outcome { changes, ..Outcome::default() }
    }

    /// Puts an input into its windows or its key's rows. Returns its outcome so far, and its task if the
    /// program is to get it now.
    fn admit(&mut self, entry: Entry) -> (Outcome, Option<Task>) {
        let time = self.time_of(&entry);
        let reading = entry.reading.clone();
        let far_ahead = self.stamp_if_far_ahead(&entry).zip(time);
        let (input, mut outcome) = entry.finish(&self.plan);
        if !reading.is_own {
            return (outcome, None);
        }
        if let Some((stamp, time)) = far_ahead
            && !std::mem::replace(&mut self.has_noted_far_ahead, true)
        {
            outcome.note = Some(format!(
                "an input that was stored at {stamp} has the time {time}. Such inputs move the stage's time only to when they were stored; if their times are right, raise --max-ahead"
            ));
        }
        let lacks_time_for_timers = self.plan.has_key_state() && input.details.is_best_effort();
        let no_time = || "it has no stamp to give it a time; publish it reliably".to_owned();
        let reason = match (reading.key.map(Option::unwrap_or_default), time) {
            (Err(reason), _) => reason,
            (Ok(_), None) if self.windows.is_some() || lacks_time_for_timers => no_time(),
            (Ok(key), Some(time)) if self.windows.is_some() => {
                self.add_to_windows(key, time, input, &mut outcome);
                return (outcome, None);
            }
            (Ok(key), time) => {
                let row = if self.plan.has_rows() {
                    self.rows.add(&key, &input, &mut outcome.changes, &self.plan)
                } else {
                    Ok(None)
                };
                match row {
                    Err(reason) => reason,
                    Ok(None) if self.plan.has_rows() => return (outcome, None),
                    Ok(row) => {
                        let time = time.unwrap_or(Time(0));
                        let task = Task::Input { key, input: Box::new(input), time, row };
                        return (outcome, Some(task));
                    }
                }
            }
        };
        routing::add_dead_letter(&mut outcome, input, &reason, 0, &self.plan);
        (outcome, None)
    }

    /// Stores an input for its open windows, or else makes it a late input or a dead letter.
    fn add_to_windows(&mut self, key: Key, time: Time, input: Input, outcome: &mut Outcome) {
        let windows = self.windows.as_mut().expect("the stage has windows in time");
        let (closed, plan) = (&self.position.closed, &self.plan);
        if windows.is_late(&key, time, closed) {
            return routing::add_late(outcome, input, closed.end, plan);
        }
        if input.bytes() > plan.max_line_bytes {
            let reason = format!("an input of a window may have {} bytes", plan.max_line_bytes);
            return routing::add_dead_letter(outcome, input, &reason, 0, plan);
        }
        let Ok(payload) = str::from_utf8(&input.payload) else {
            let reason = "it is not UTF-8, and so cannot be joined or windowed";
            return routing::add_dead_letter(outcome, input, reason, 0, plan);
        };
        let stored = WindowInput {
            key,
            time,
            source: self.position.source,
            stamp: input.details.stamp,
            priority: input.details.priority,
            payload: payload.to_owned(),
            topic: input.topic,
            attributes: input.details.attributes,
        };
        outcome.changes.push(RecordKind::Window.put(self.next_id, &stored, true));
        windows.add(self.next_id, stored, closed);
        self.next_id += 1;
    }
}
