//! The coordinator's replicated state. It follows from the log's entries alone, so it is the same on
//! every node. A checkpoint holds it, which makes the names of its fields part of the format.

use serde::{Deserialize, Serialize};
use tidings_protocol::FIRST_FEATURE_LEVEL;
use tidings_protocol::wire::Refusal;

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
    /// The cluster's feature level as of this state.
    pub fn feature_level(&self) -> u8 {
        self.registry.as_ref().map_or(FIRST_FEATURE_LEVEL, |registry| registry.map.feature_level)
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
