//! The keys that a stage's steps store, from which the next holder goes on.
//!
//! | Name | Value |
//! | --- | --- |
//! | `s/KEY` | The key's timers in nanoseconds, with commas between them, then a line break and its state. |
//! | `w/ID` | An input of an open window in time. |
//! | `r/ID` | A value of a key's join, or a row of its window by count. |
//! | `q/ID` | An input that has been acknowledged, and waits for its turn. |
//!
//! Values with an id are in postcard, so the order of their fields must not change.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tidings_client::{Bytes, Error};

use super::states::{KeyState, KeyStates, Timers};
use crate::fields::Key;
use crate::outcome::Change;
use crate::time::Time;

const STATE_PREFIX: &str = "s/";

/// The kinds of value that are stored under an id.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shelf {
    Window,
    Row,
    Queue,
}

impl Shelf {
    const ALL: [Self; 3] = [Self::Window, Self::Row, Self::Queue];

    fn prefix(self) -> &'static str {
        match self {
            Self::Window => "w/",
            Self::Row => "r/",
            Self::Queue => "q/",
        }
    }

    /// Whether the key with this name is on the shelf.
    pub fn holds(self, name: &str) -> bool {
        name.starts_with(self.prefix())
    }

    /// The change that stores `value` under `id`.
    pub fn put(self, id: u64, value: &impl Serialize, is_new: bool) -> Change {
        let value = postcard::to_stdvec(value).expect("it has no sequence of unknown length");
        Change { name: format!("{}{id}", self.prefix()), value: Some(value.into()), is_new }
    }

    pub fn remove(self, id: u64) -> Change {
        Change { name: format!("{}{id}", self.prefix()), value: None, is_new: false }
    }
}

/// The change that stores a key's state and timers, or removes the key if it has neither.
pub fn state_change(key: &str, state: &KeyState, is_new: bool) -> Change {
    let value = (!state.is_empty()).then(|| {
        let timers = Vec::from_iter(state.timers.iter().map(|time| time.0.to_string())).join(",");
        Bytes::from([&timers, "\n", state.json.as_deref().unwrap_or("")].concat())
    });
    Change { name: [STATE_PREFIX, key].concat(), value, is_new }
}

fn decode_state(value: &[u8]) -> Option<KeyState> {
    let (timers, json) = str::from_utf8(value).ok()?.split_once('\n')?;
    let timers = timers.split_terminator(',').map(|time| time.parse().ok().map(Time));
    Some(KeyState {
        json: (!json.is_empty()).then(|| json.into()),
        timers: timers.collect::<Option<_>>()?,
    })
}

/// All the keys of one partition, as a follower of its steps has them.
///
/// States and timers are kept ready for use, so that a standby which takes over has little to do.
#[derive(Clone, Debug, Default)]
pub struct Keys {
    states: KeyStates,
    timers: Timers,
    shelves: [BTreeMap<u64, Bytes>; 3],
}

impl Keys {
    /// Takes one change that a step has stored. `None` removes the key.
    pub fn apply(&mut self, name: &str, value: Option<Bytes>) -> Result<(), Error> {
        if let Some(key) = name.strip_prefix(STATE_PREFIX) {
            let key = Key::from(key);
            let new = value.map(|value| decode_state(&value).ok_or_else(unreadable)).transpose()?;
            let first_timer = new.as_ref().and_then(KeyState::first_timer);
            let old = match new {
                Some(new) => self.states.insert(key.clone(), new),
                None => self.states.remove(&key),
            };
            self.timers.replace(&key, old.and_then(|old| old.first_timer()), first_timer);
            return Ok(());
        }
        let place = Shelf::ALL.into_iter().find_map(|shelf| {
            Some((shelf, name.strip_prefix(shelf.prefix())?.parse::<u64>().ok()?))
        });
        let (shelf, id) = place.ok_or_else(unreadable)?;
        match value {
            Some(value) => self.shelves[shelf as usize].insert(id, value),
            None => self.shelves[shelf as usize].remove(&id),
        };
        Ok(())
    }

    /// How many keys are stored, of every kind.
    pub fn count(&self) -> usize {
        self.states.len() + self.shelves.iter().map(BTreeMap::len).sum::<usize>()
    }

    /// How many inputs are held.
    pub fn held_inputs(&self) -> usize {
        self.shelves[Shelf::Queue as usize].len()
    }

    /// Removes and decodes what is on a shelf, in the order of the ids.
    pub(super) fn take<T: DeserializeOwned>(
        &mut self,
        shelf: Shelf,
    ) -> Result<Vec<(u64, T)>, Error> {
        std::mem::take(&mut self.shelves[shelf as usize])
            .into_iter()
            .map(|(id, value)| Ok((id, postcard::from_bytes(&value).map_err(|_| unreadable())?)))
            .collect()
    }

    pub(super) fn into_states(self) -> (KeyStates, Timers) {
        (self.states, self.timers)
    }
}

fn unreadable() -> Error {
    Error::Failed(
        "the stage's keys are of another release, or were not stored by `tidings run`; clear them with `tidings stages reset`"
            .into(),
    )
}
