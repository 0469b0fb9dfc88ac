//! The open windows in time, of all keys.
//!
//! Each input is kept once, however many windows it is in. Only each key's next window to close is
//! indexed, so the work for an input does not grow with the number of windows. Windows close in the
//! order of their ends, and then of their keys. Which of them are open follows from the inputs and
//! from [`Closed`], so nothing else is stored.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidings_client::{Attributes, Priority, Stamp, Timestamp};

use crate::fields::{Key, KeyMap};
use crate::policies::TimeWindow;
use crate::time::Time;

/// How far windows have closed. It is part of the saved state, so its names must not change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Closed {
    /// Every window with an earlier end has closed.
    pub end: Time,
    /// The last key whose window with that very end has closed. `None` if all have.
    pub key: Option<Key>,
}

impl Closed {
    /// The time up to which the windows of `key` have closed.
    fn for_key(&self, key: &Key) -> Time {
        let is_waiting = self.key.as_ref().is_some_and(|last| key > last);
        Time(self.end.0 - i128::from(is_waiting))
    }
}

/// An input as it is stored while any of its windows is open.
#[derive(Debug, Serialize, Deserialize)]
pub struct WindowInput {
    pub key: Key,
    pub time: Time,
    /// What orders inputs of equal times.
    pub source: Timestamp,
    pub stamp: Option<Stamp>,
    pub priority: Priority,
    pub topic: String,
    pub payload: String,
    /// They are kept for the input's dead letter, in case the program fails on its window.
    pub attributes: Attributes,
}

/// A window that has closed.
#[derive(Debug)]
pub struct Window {
    pub key: Key,
    pub start: Time,
    pub end: Time,
    /// In the order of their times, and then of their stamps. There is at least one.
    pub inputs: Vec<Arc<WindowInput>>,
}

/// The inputs of one key's open windows.
#[derive(Default)]
struct KeyWindows {
    /// By time, source stamp and id.
    inputs: BTreeMap<(Time, Timestamp, u64), Arc<WindowInput>>,
    /// For sessions, the end of each by its start.
    sessions: BTreeMap<Time, Time>,
    /// The end of the first window to close.
    next_end: Option<Time>,
}

/// The open windows of one partition.
pub struct TimeWindows {
    kind: TimeWindow,
    keys: KeyMap<KeyWindows>,
    /// Each key's `next_end`.
    ends: BTreeSet<(Time, Key)>,
}

impl TimeWindows {
    /// Opens the windows of the stored `inputs` that are not `closed`. Also returns the ids of the
    /// inputs that are in none of them, which the last holder had yet to remove.
    pub fn restore(
        kind: TimeWindow,
        inputs: Vec<(u64, WindowInput)>,
        closed: &Closed,
    ) -> (Self, Vec<u64>) {
        let mut windows = Self { kind, keys: KeyMap::default(), ends: BTreeSet::new() };
        let mut spent = Vec::new();
        // An early input of a session that is still open would seem late if it were judged alone.
        let is_session = matches!(kind, TimeWindow::Session(_));
        for (id, input) in inputs {
            if is_session || !windows.is_late(&input.key, input.time, closed) {
                windows.add(id, input, closed);
            } else {
                spent.push(id);
            }
        }
        while windows.ends.first().is_some_and(|(end, key)| *end <= closed.for_key(key)) {
            windows.close_next(closed.end, &mut spent);
        }
        (windows, spent)
    }

    pub fn key_count(&self) -> usize {
        self.keys.len()
    }

    /// The end of the first window to close.
    pub fn next_end(&self) -> Option<Time> {
        self.ends.first().map(|(end, _)| *end)
    }

    /// Whether every window that an input at `time` would be in has closed.
    pub fn is_late(&self, key: &Key, time: Time, closed: &Closed) -> bool {
        let closed = closed.for_key(key);
        match self.kind {
            TimeWindow::Session(gap) => {
                let joins_session = |windows: &KeyWindows| {
                    let before = windows.sessions.range(..time + gap).next_back();
                    before.is_some_and(|(_, &end)| end > time)
                };
                time + gap <= closed && !self.keys.get(key).is_some_and(joins_session)
            }
            _ => self.first_end_after(time.max(closed)) - self.size_and_step().0 > time,
        }
    }

    /// Adds an input that is not late to those of its windows that are open.
    pub fn add(&mut self, id: u64, mut input: WindowInput, closed: &Closed) {
        let first_end = self.first_end_after(input.time.max(closed.for_key(&input.key)));
        let entry = self.keys.entry(input.key);
        // All inputs of a key share its text.
        input.key = entry.key().clone();
        let windows = entry.or_default();
        let next_end = match self.kind {
            TimeWindow::Session(gap) => {
                merge_session(&mut windows.sessions, input.time, input.time + gap);
                *windows.sessions.values().next().expect("it has just been given a session")
            }
            _ => windows.next_end.map_or(first_end, |end| end.min(first_end)),
        };
        if windows.next_end != Some(next_end) {
            if let Some(old) = windows.next_end.replace(next_end) {
                self.ends.remove(&(old, input.key.clone()));
            }
            self.ends.insert((next_end, input.key.clone()));
        }
        windows.inputs.insert((input.time, input.source, id), Arc::new(input));
    }

    /// Closes the first window, if its end is at most `through`. The ids of the inputs that are in no
    /// later window are added to `spent`.
    pub fn close_next(&mut self, through: Time, spent: &mut Vec<u64>) -> Option<Window> {
        if self.next_end()? > through {
            return None;
        }
        let (end, key) = self.ends.pop_first()?;
        let (size, step) = self.size_and_step();
        let windows = self.keys.get_mut(&key).expect("an indexed key has windows");
        let (start, next_start) = match windows.sessions.pop_first() {
            Some((start, _)) => (start, end),
            None => (end - size, end - size + step),
        };
        let first_at = |time| (time, Timestamp::START, 0);
        let inputs = windows.inputs.range(first_at(start)..first_at(end));
        let inputs = inputs.map(|(_, input)| input.clone()).collect();
        while let Some(first) = windows.inputs.first_entry()
            && first.key().0 < next_start
        {
            spent.push(first.remove_entry().0.2);
        }
        if let Some(&(time, ..)) = windows.inputs.keys().next() {
            let next_session_end = windows.sessions.values().next().copied();
            let next_end =
                next_session_end.unwrap_or_else(|| first_end_after(time.max(end), size, step));
            windows.next_end = Some(next_end);
            self.ends.insert((next_end, key.clone()));
        } else {
            self.keys.remove(&key);
        }
        Some(Window { key, start, end, inputs })
    }

    fn size_and_step(&self) -> (Duration, Duration) {
        match self.kind {
            TimeWindow::Slide { size, step } => (size, step),
            TimeWindow::Tumble(size) | TimeWindow::Session(size) => (size, size),
        }
    }

    fn first_end_after(&self, time: Time) -> Time {
        let (size, step) = self.size_and_step();
        first_end_after(time, size, step)
    }
}

/// The first end that is later than `time`, among windows that start at multiples of `step`.
fn first_end_after(time: Time, size: Duration, step: Duration) -> Time {
    let step = step.as_nanos() as i128;
    Time(((time - size).0.div_euclid(step) + 1) * step) + size
}

/// Adds the session from `start` to `end`, and makes one of all that overlap with it.
fn merge_session(sessions: &mut BTreeMap<Time, Time>, mut start: Time, mut end: Time) {
    while let Some((&other_start, &other_end)) = sessions.range(..end).next_back()
        && other_end > start
    {
        sessions.remove(&other_start);
        start = start.min(other_start);
        end = end.max(other_end);
    }
    sessions.insert(start, end);
}
