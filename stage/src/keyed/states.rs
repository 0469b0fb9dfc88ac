//! The state and the timers that a program keeps for each key.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::fields::{Key, KeyMap};
use crate::time::Time;

/// What a program keeps for one key.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KeyState {
    /// The state as JSON.
    pub json: Option<Arc<str>>,
    /// The key's timers, earliest first.
    pub timers: Box<[Time]>,
}

impl KeyState {
    pub fn is_empty(&self) -> bool {
        self.json.is_none() && self.timers.is_empty()
    }

    pub fn first_timer(&self) -> Option<Time> {
        self.timers.first().copied()
    }
}

/// The keys that have a state or a timer.
pub type KeyStates = KeyMap<KeyState>;

/// The first timer of each key that has any, in the order in which they fire.
#[derive(Clone, Debug, Default)]
pub struct Timers(BTreeSet<(Time, Key)>);

impl Timers {
    /// Records that the first timer of `key` is `new` in place of `old`.
    pub fn replace(&mut self, key: &Key, old: Option<Time>, new: Option<Time>) {
        if old == new {
            return;
        }
        if let Some(old) = old {
            self.0.remove(&(old, key.clone()));
        }
        if let Some(new) = new {
            self.0.insert((new, key.clone()));
        }
    }

    /// The first timer after `last`, or the very first.
    pub fn next_after(&self, last: Option<&(Time, Key)>) -> Option<&(Time, Key)> {
        use std::ops::Bound::{Excluded, Unbounded};
        self.0.range((last.map_or(Unbounded, Excluded), Unbounded)).next()
    }

    /// The time of the first timer that is later than `time`.
    pub fn first_later_than(&self, time: Time) -> Option<Time> {
        self.0.range((Time(time.0 + 1), Key::default())..).next().map(|(time, _)| *time)
    }

    /// How many keys have a timer.
    pub fn key_count(&self) -> usize {
        self.0.len()
    }
}
