//! The coordinator's replicated state. It follows from the log's entries alone, so it is the same on
//! every node. A checkpoint holds it, which makes the order of its fields part of the format.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidings_protocol::format::encode;
use tidings_protocol::wire::Refusal;
use tidings_protocol::{Rules, Settings};
use tidings_replication::StorageError;

use crate::changes::Change;
use crate::event_log::EventLog;
use crate::message::Entry;
use crate::registry::Registry;
use crate::settings::AppliedSettings;

/// The state after some entry of the coordinator's log.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct State {
    /// `None` until the first [`Entry::Bootstrap`].
    pub registry: Option<Registry>,
    pub applied_settings: AppliedSettings,
    pub event_log: EventLog,
}

impl State {
    /// Decodes a checkpoint's state. Empty bytes stand for the state before the first entry.
    pub fn decode(bytes: &[u8]) -> Result<Self, StorageError> {
        if bytes.is_empty() {
            return Ok(Self::default());
        }
        postcard::from_bytes(bytes).map_err(|_| StorageError::damaged("the checkpoint"))
    }

    /// Applies a committed entry. If it holds a change that was not applied before, returns that
    /// change and its outcome.
    pub fn apply(&mut self, entry: Entry) -> Option<(Change, Result<(), Refusal>)> {
        match (entry, &mut self.registry) {
            (Entry::Bootstrap(map), registry @ None) => *registry = Some(Registry::new(map)),
            (Entry::Register(member), Some(registry)) => registry.update_member(&member),
            (Entry::Place(map_version, target), Some(registry))
                if registry.map.version == map_version =>
            {
                registry.set_placement_target(target);
            }
            (Entry::Settle(version), Some(registry)) => registry.settle_placement(version),
            (Entry::Forget(id), Some(registry)) => registry.forget(id),
            (Entry::Observe(observations), _) => {
                for observation in observations {
                    self.event_log.observe(observation);
                }
            }
            (Entry::Configure(change), registry) => {
                let outcome = self.applied_settings.apply(&change, registry.as_mut())?;
                if outcome.is_ok()
                    && let Some(event) = &change.event
                {
                    self.event_log.record(event.clone());
                }
                return Some((change, outcome));
            }
            // The entry is out of date, or comes before the cluster's founding.
            _ => {}
        }
        None
    }
}

/// The encoded state with which the coordinator of a rebuilt cluster is founded.
pub fn founding_state(rules: Rules, settings: Settings) -> Vec<u8> {
    let applied_settings = AppliedSettings::new(rules, settings.into());
    encode(&State { applied_settings, ..State::default() })
}

/// The rules and settings after a checkpoint's state and the entries that follow it. Changes to the
/// members are skipped.
pub fn replay_settings(state: &[u8], entries: &[Bytes]) -> Result<(Rules, Settings), StorageError> {
    let mut applied = State::decode(state)?.applied_settings;
    for entry in entries {
        if let Entry::Configure(change) = Entry::decode(entry)? {
            applied.apply(&change, None);
        }
    }
    Ok((applied.rules, Arc::unwrap_or_clone(applied.settings)))
}
