//! The bytes of the coordinator's log entries and checkpoints.
//!
//! Both describe themselves, after a first byte that format 1 never began with. So one log can hold entries
//! of both formats, and a migration rewrites nothing.

use std::sync::Arc;

use bytes::Bytes;
use tidings_protocol::{FeatureLevels, Rules, Settings, described};
use tidings_replication::StorageError;

use crate::format1;
use crate::message::Entry;
use crate::settings::AppliedSettings;
use crate::state::State;

const FORMAT_2: u8 = 0xf2;

pub fn encode_entry(entry: &Entry) -> Bytes {
    [&[FORMAT_2], &described::encode(entry)[..]].concat().into()
}

pub fn decode_entry(bytes: &[u8]) -> Result<Entry, StorageError> {
    let entry = match bytes {
        [FORMAT_2, rest @ ..] => described::decode(rest).ok(),
        _ => postcard::from_bytes::<format1::Entry>(bytes).ok().map(Entry::from),
    };
    entry.ok_or_else(|| StorageError::damaged("an entry"))
}

/// The feature level comes first, so that an earlier release can say why it cannot read the rest.
pub fn encode_state(state: &State) -> Vec<u8> {
    [&[FORMAT_2, state.feature_level()], &described::encode(state)[..]].concat()
}

/// Empty bytes stand for the state before the first entry. `own` are the levels that this node knows.
pub fn decode_state(bytes: &[u8], own: FeatureLevels) -> Result<State, StorageError> {
    let state = match bytes {
        [] => Some(State::default()),
        &[FORMAT_2, level, ref rest @ ..] => {
            own.check(level.max(own.oldest)).map_err(StorageError::FeatureLevel)?;
            described::decode(rest).ok()
        }
        _ => postcard::from_bytes::<format1::State>(bytes).ok().map(State::from),
    };
    state.ok_or_else(|| StorageError::damaged("the checkpoint"))
}

/// The encoded state with which the coordinator of a rebuilt cluster is founded.
pub fn founding_state(rules: Rules, settings: Settings) -> Vec<u8> {
    let applied_settings = AppliedSettings::new(rules, settings.into(), Default::default());
    encode_state(&State { applied_settings, ..State::default() })
}

/// The rules and settings after a checkpoint's state and the entries that follow it.
pub fn replay_settings(state: &[u8], entries: &[Bytes]) -> Result<(Rules, Settings), StorageError> {
    let mut state = decode_state(state, FeatureLevels::OWN)?;
    for entry in entries {
        state.apply(decode_entry(entry)?);
    }
    let AppliedSettings { rules, settings, .. } = state.applied_settings;
    Ok((rules, Arc::unwrap_or_clone(settings)))
}
