//! The cluster's QoS rules and other settings as every replica applies them, and the record of which
//! changes have been applied.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidings_protocol::wire::{ClusterChange, Refusal};
use tidings_protocol::{NodeId, Rules, Setting, Settings, Timestamp};

use crate::changes::{Change, ChangeId, ConfigRequest};
use crate::registry::Registry;

/// The outcome of all [`Change`]s so far, apart from those to the members.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct AppliedSettings {
    pub rules: Rules,
    pub settings: Arc<Settings>,
    /// The boot and number of each node's last applied change.
    last_changes: BTreeMap<NodeId, (u64, u64)>,
}

impl AppliedSettings {
    pub fn new(
        rules: Rules,
        settings: Arc<Settings>,
        last_changes: BTreeMap<NodeId, (u64, u64)>,
    ) -> Self {
        Self { rules, settings, last_changes }
    }

    /// Whether the change has been applied. Only each node's last applied change is remembered, so
    /// this is false again once a change from another run of that node's process has been applied.
    pub fn has_applied(&self, id: ChangeId) -> bool {
        let last = self.last_changes.get(&id.node);
        last.is_some_and(|&(boot, number)| boot == id.boot && number >= id.number)
    }

    /// Applies a change and returns its outcome, or `None` for a repeat. A change to the members goes to
    /// `registry`, and is skipped if there is none.
    pub fn apply(
        &mut self,
        change: &Change,
        registry: Option<&mut Registry>,
    ) -> Option<Result<(), Refusal>> {
        let ChangeId { node, boot, number } = change.id;
        let (last_boot, last_number) = *self.last_changes.entry(node).or_default();
        if last_boot == boot && last_number >= number {
            return None;
        }
        self.last_changes.insert(node, (boot, number));
        Some(match change.request.clone() {
            ConfigRequest::RecordEvent => Ok(()),
            ConfigRequest::Setting(Setting::Rule(rule)) => self.rules.set(rule),
            ConfigRequest::Setting(setting) => Arc::make_mut(&mut self.settings).apply(setting),
            ConfigRequest::Cluster(change, time) => match registry {
                Some(registry) => {
                    self.change_cluster(&change, time, registry).map_err(Refusal::Refused)
                }
                None => Ok(()),
            },
        })
    }

    /// Applies a change to `registry`. If that drops an authority, the certificates that it signed are void.
    fn change_cluster(
        &mut self,
        change: &ClusterChange,
        time: Timestamp,
        registry: &mut Registry,
    ) -> Result<(), String> {
        registry.apply(change, time)?;
        if let ClusterChange::FinishRotation(_) | ClusterChange::CancelRotation(_) = change {
            let authorities = &registry.map.authorities;
            let trusted = [authorities.current_id(), authorities.newest_id(), None];
            let users = Arc::make_mut(&mut Arc::make_mut(&mut self.settings).users);
            users.void_credentials(|record| !trusted.contains(&record.authority));
        }
        Ok(())
    }
}
