//! The coordinator's log entries and checkpoint as format 1 stored them, and their conversion to today's.
//! [`tidings_protocol::format1`] has the rules for such types.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use tidings_protocol::format1::{ClusterMap, Member, Setting, Settings};
use tidings_protocol::vitals::ClusterEvent;
use tidings_protocol::wire::{Candidate, ClusterChange, invitation_digest};
use tidings_protocol::{FeatureLevels, MemberState, NodeId, ReplicaSet, Roles, Rules, Timestamp};

use crate::changes::{self, ChangeId};
use crate::event_log::{EventLog, Observation};
use crate::invitations::Invitation;
use crate::settings::AppliedSettings;
use crate::{message, registry, state};

#[derive(Deserialize)]
pub enum Entry {
    Bootstrap(ClusterMap),
    Register(Member),
    Configure(ChangeId, ConfigRequest, Option<ClusterEvent>),
    Place(u64, ReplicaSet),
    Settle(u64),
    Forget(NodeId),
    Observe(Vec<Observation>),
}

#[derive(Deserialize)]
pub enum ConfigRequest {
    Setting(Setting),
    Membership(MembershipChange, Timestamp),
    RecordEvent,
}

#[derive(Deserialize)]
pub enum MembershipChange {
    Invite {
        secret: u128,
        valid_for: Duration,
    },
    Admit {
        secret: u128,
        name: Option<String>,
        address: SocketAddr,
        zone: Option<String>,
        roles: Roles,
        wall: Timestamp,
    },
    SetState {
        name: String,
        state: MemberState,
        expected_changes: u64,
    },
}

impl From<Entry> for message::Entry {
    fn from(old: Entry) -> Self {
        match old {
            Entry::Bootstrap(map) => Self::Bootstrap(map.into()),
            Entry::Register(member) => Self::Register(member.into()),
            Entry::Configure(id, request, event) => {
                let request = match request {
                    ConfigRequest::Setting(setting) => {
                        changes::ConfigRequest::Setting(setting.into())
                    }
                    ConfigRequest::Membership(change, time) => {
                        changes::ConfigRequest::Cluster(change.into(), time)
                    }
                    ConfigRequest::RecordEvent => changes::ConfigRequest::RecordEvent,
                };
                Self::Configure(changes::Change { id, request, event })
            }
            Entry::Place(version, target) => Self::Place(version, target),
            Entry::Settle(version) => Self::Settle(version),
            Entry::Forget(id) => Self::Forget(id),
            Entry::Observe(observations) => Self::Observe(observations),
        }
    }
}

impl From<MembershipChange> for ClusterChange {
    fn from(old: MembershipChange) -> Self {
        match old {
            MembershipChange::Invite { secret, valid_for } => {
                Self::Invite { invitation: invitation_digest(secret), valid_for }
            }
            MembershipChange::Admit { secret, name, address, zone, roles, wall } => {
                let feature_levels = FeatureLevels { oldest: 1, newest: 2 };
                let address = address.into();
                let candidate = Candidate {
                    name,
                    key: None,
                    address,
                    zone,
                    roles,
                    feature_levels,
                    has_certificate: false,
                    wall,
                };
                Self::Admit { invitation: invitation_digest(secret), candidate }
            }
            MembershipChange::SetState { name, state, expected_changes } => {
                Self::SetState { name, state, expected_changes }
            }
        }
    }
}

#[derive(Deserialize)]
pub struct State {
    registry: Option<Registry>,
    rules: Rules,
    settings: Settings,
    last_changes: BTreeMap<NodeId, (u64, u64)>,
    event_log: EventLog,
}

#[derive(Deserialize)]
struct Registry {
    map: ClusterMap,
    /// Each one's secret, expiry, and the node that used it.
    invitations: Vec<(u128, Timestamp, Option<NodeId>)>,
    state_change_counts: BTreeMap<NodeId, u64>,
}

impl From<State> for state::State {
    fn from(State { registry, rules, settings, last_changes, event_log }: State) -> Self {
        let registry = registry.map(|Registry { map, invitations, state_change_counts }| {
            let convert = |(secret, expires, used_by)| Invitation {
                digest: invitation_digest(secret),
                expires,
                used_by,
            };
            let invitations = invitations.into_iter().map(convert).collect();
            registry::Registry::from_parts(map.into(), invitations, state_change_counts)
        });
        let applied_settings = AppliedSettings::new(rules, Arc::new(settings.into()), last_changes);
        Self { registry, applied_settings, event_log }
    }
}
