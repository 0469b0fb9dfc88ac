//! The keys that a stage's steps store, from which the next holder goes on.
//!
//! | Name | Value |
//! | --- | --- |
//! | `s/KEY` | The key's timers in nanoseconds, with commas between them, then a line break and its state. |
//! | `w/NUMBER` | An input of an open window in time. |
//! | `r/NUMBER` | A value of a key's join, or a row of its window by count. |
//! | `q/NUMBER` | An input that has been acknowledged, and waits for its turn. |
//!
//! The last three are *records*. A record is its id and its value in postcard, so the order of its fields
//! must not change. Ids give the order of records. A change names a record by its id, until `RecordNames`
//! replaces that by a number.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tidings_client::{Bytes, Error};

use super::states::{KeyState, KeyStates, Timers};
use crate::fields::Key;
use crate::outcome::Change;
use crate::time::Time;

const STATE_PREFIX: &str = "s/";

/// The kinds of record.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RecordKind {
    Window,
    Row,
    Queue,
}

impl RecordKind {
    pub const ALL: [Self; 3] = [Self::Window, Self::Row, Self::Queue];

    fn prefix(self) -> &'static str {
        match self {
            Self::Window => "w/",
            Self::Row => "r/",
            Self::Queue => "q/",
        }
    }

    /// The name of a record of this kind, from its id or its number.
    pub fn name(self, id: u64) -> String {
        format!("{}{id}", self.prefix())
    }

    /// The reverse of [`name`](Self::name). `None` for a key that is no record.
    pub fn parse(name: &str) -> Option<(Self, u64)> {
        let parse = |kind: Self| Some((kind, name.strip_prefix(kind.prefix())?.parse().ok()?));
        Self::ALL.into_iter().find_map(parse)
    }

    /// Whether the key with this name is a record of this kind.
    pub fn has_name(self, name: &str) -> bool {
        name.starts_with(self.prefix())
    }

    /// The change that stores `value` under `id`.
    pub fn put(self, id: u64, value: &impl Serialize, is_new: bool) -> Change {
        let record = postcard::to_stdvec(&(id, value)).expect("its sequences have known lengths");
        Change { name: self.name(id), value: Some(record.into()), is_new }
    }

    pub fn remove(self, id: u64) -> Change {
        Change { name: self.name(id), value: None, is_new: false }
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
    /// For each kind, the id and the bytes of each record by its number.
    records: [BTreeMap<u64, (u64, Bytes)>; 3],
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
        let (kind, number) = RecordKind::parse(name).ok_or_else(unreadable)?;
        let records = &mut self.records[kind as usize];
        match value {
            Some(record) => {
                let (id, value) = postcard::take_from_bytes(&record).map_err(|_| unreadable())?;
                records.insert(number, (id, record.slice_ref(value)))
            }
            None => records.remove(&number),
        };
        Ok(())
    }

    /// How many keys are stored, of every kind.
    pub fn count(&self) -> usize {
        self.states.len() + self.records.iter().map(BTreeMap::len).sum::<usize>()
    }

    /// How many inputs are held.
    pub fn held_inputs(&self) -> usize {
        self.records[RecordKind::Queue as usize].len()
    }

    /// The number and the id of each record of one kind, in the order of the numbers.
    pub(super) fn ids(&self, kind: RecordKind) -> impl Iterator<Item = (u64, u64)> {
        self.records[kind as usize].iter().map(|(number, (id, _))| (*number, *id))
    }

    /// Removes and decodes the records of one kind, in the order of their ids.
    pub(super) fn take<T: DeserializeOwned>(
        &mut self,
        kind: RecordKind,
    ) -> Result<Vec<(u64, T)>, Error> {
        let mut records =
            Vec::from_iter(std::mem::take(&mut self.records[kind as usize]).into_values());
        records.sort_unstable_by_key(|(id, _)| *id);
        records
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
