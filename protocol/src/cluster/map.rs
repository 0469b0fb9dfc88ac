//! The cluster map: which nodes are members, and which of them hold the replicas.
//!
//! The coordinator commits the map, and every node saves it in `node.toml`. So the field names of
//! these types are part of that file's format.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Authorities;
use crate::{Address, ClusterId, Epoch, FeatureLevels, NodeId, NodePublicKey};

/// How many replicas vote in each lane and in the coordinator, once there are enough nodes.
pub const REPLICAS: usize = 3;

/// What is fixed when a cluster is founded or rebuilt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]

pub struct ClusterIdentity {
    /// The id that every node's certificate and every cursor carries.
    pub cluster: ClusterId,
    /// The number of lanes.
    pub lanes: u8,
    /// The number of founding nodes. Their ids are from 1 to this number.
    pub founders: u32,
    /// One epoch for each time that the cluster was rebuilt, oldest first.
    pub epochs: Vec<Epoch>,
}

/// The members and their duties, as the coordinator has committed them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct ClusterMap {
    /// Rises with each change.
    pub version: u64,
    /// No node stores or sends anything that needs a higher level. It never falls.
    pub feature_level: u8,
    /// The highest node id given out. No id is used twice, so an id up to this that belongs to no
    /// member is that of a removed node.
    pub last_id: NodeId,
    /// Which members hold the replicas.
    pub placement: Placement,
    /// Sorted by id.
    pub members: Vec<Member>,
    /// The authorities that vouch for the members to clients. Their issuing keys make the map a secret.
    pub authorities: Authorities,
}

/// One node of the cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Member {
    /// Given out when the node joins, and never reused.
    pub id: NodeId,
    /// The name by which operators know the node.
    pub name: String,
    /// The key by which the node proves who it is. `None` for a node from format 1, until it has registered.
    pub key: Option<NodePublicKey>,
    /// Where other nodes reach the node.
    pub address: Address,
    /// Where native clients reach the node, if not at `address`.
    pub client_address: Option<Address>,
    /// Where the node takes MQTT clients, if it does.
    pub mqtt: Option<Address>,
    /// The node's location, such as a data centre, if one was set.
    pub zone: Option<String>,
    /// What the node is willing to do.
    pub roles: Roles,
    /// Whether the node is active, drained or leaving.
    pub state: MemberState,
    /// The software that the node runs. `None` until the node has first run.
    pub build: Option<Build>,
    /// The serial of the administrator's credential that the node wrote when it last started.
    pub administrator: u64,
    /// The administrator's credentials that the node has issued are void up to this serial.
    pub revoked_administrator: u64,
}

/// What a node is willing to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Roles {
    /// Be a broker, and vote in the coordinator.
    #[default]
    Both,
    /// Serve clients, and never vote in the coordinator.
    Broker,
    /// Vote in the coordinator, and serve no clients.
    Coordinator,
}

/// What an operator has asked of a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum MemberState {
    /// The node works as usual.
    #[default]
    Active,
    /// The node is to take no clients and lead nothing, so that it can be stopped.
    Drained,
    /// The node is drained, and is also to hand over its replicas, after which it is removed.
    Leaving,
}

/// The software that a node runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]

pub struct Build {
    /// The version of Tidings.
    pub release: String,
    /// The newest version that the release knows of each format.
    pub formats: BTreeMap<String, u8>,
    /// The feature levels at which the release can run.
    pub feature_levels: FeatureLevels,
}

/// Where the replicas should be (the target), and whether they have finished moving there (settled).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Placement {
    /// Rises with each new target.
    pub version: u64,
    /// Whether every Raft group has reached `target`.
    pub is_settled: bool,
    /// Every node that may have a replica of a lane: the stores of each target since the last
    /// settled target.
    pub holders: Vec<NodeId>,
    /// The replica set that the Raft groups move towards.
    pub target: ReplicaSet,
    /// The last target that every Raft group reached.
    pub settled: ReplicaSet,
}

/// The nodes that hold the replicas of the lanes and of the coordinator.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]

pub struct ReplicaSet {
    /// The nodes that each have a replica of every lane.
    pub stores: Vec<NodeId>,
    /// The nodes that vote in the coordinator. Every other node follows the coordinator's log.
    pub coordinators: Vec<NodeId>,
}

impl ReplicaSet {
    /// The stores that vote in the lanes. With fewer than three stores only the first votes, since two
    /// voters would stop when either failed.
    pub fn lane_voters(&self) -> &[NodeId] {
        &self.stores[..if self.stores.len() < REPLICAS { 1 } else { REPLICAS }]
    }
}

impl Placement {
    /// A placement that has already reached `replicas`.
    pub fn settled_at(version: u64, replicas: ReplicaSet) -> Self {
        let holders = replicas.stores.clone();
        let target = replicas.clone();
        Self { version, is_settled: true, holders, target, settled: replicas }
    }

    /// The target and the last settled set. Until the target is settled, a Raft group may be
    /// configured as either.
    pub fn replica_sets(&self) -> [&ReplicaSet; 2] {
        [&self.target, &self.settled]
    }
}

impl ClusterMap {
    /// The member with that id. `None` if it was removed, or joined after this version of the map.
    pub fn member(&self, id: NodeId) -> Option<&Member> {
        let index = self.members.binary_search_by_key(&id, |member| member.id).ok()?;
        Some(&self.members[index])
    }

    /// The member that operators know by `name`.
    pub fn member_named(&self, name: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.name == name)
    }

    /// The name of a member, for messages, or "node ID" if there is no such member.
    pub fn name(&self, id: NodeId) -> String {
        self.member(id).map_or_else(|| format!("node {id}"), |member| member.name.clone())
    }

    /// Whether the node was once a member and is one no longer.
    pub fn has_removed(&self, id: NodeId) -> bool {
        id <= self.last_id && self.member(id).is_none()
    }

    /// Checks that the cluster has been finalized at `level` or higher. The error says how to get there.
    pub fn require_feature_level(&self, level: u8) -> Result<(), String> {
        if level <= self.feature_level {
            return Ok(());
        }
        Err(format!(
            "that needs feature level {level}, and the cluster is at {}; once every node runs the new release, run `tidings cluster finalize`",
            self.feature_level
        ))
    }

    /// Whether the node is a member that is neither drained nor leaving.
    pub fn is_active(&self, id: NodeId) -> bool {
        self.member(id).is_some_and(|member| member.state == MemberState::Active)
    }

    /// The node's zone. `None` if it has no zone, or is no member.
    pub fn zone(&self, id: NodeId) -> Option<&str> {
        self.member(id)?.zone.as_deref()
    }
}

impl Member {
    /// An active member with both roles, which has yet to run.
    pub fn new(id: NodeId, name: String, address: Address) -> Self {
        Self {
            id,
            name,
            key: None,
            address,
            client_address: None,
            mqtt: None,
            zone: None,
            roles: Roles::default(),
            state: MemberState::default(),
            build: None,
            administrator: 1,
            revoked_administrator: 0,
        }
    }

    /// This entry, updated by the node's own description of itself. What only an administrator may set is
    /// kept, and so is a key that is already known.
    #[must_use]
    pub fn updated_by(&self, described: &Self) -> Self {
        Self {
            key: self.key.or(described.key),
            state: self.state,
            revoked_administrator: self.revoked_administrator,
            ..described.clone()
        }
    }

    /// The serial for a new administrator's credential that this node issues.
    pub fn next_administrator(&self) -> u64 {
        self.revoked_administrator + 1
    }

    /// Where native clients are told to reach the node.
    pub fn address_for_clients(&self) -> &Address {
        self.client_address.as_ref().unwrap_or(&self.address)
    }

    /// Whether the member is an active broker.
    pub fn takes_clients(&self) -> bool {
        self.state == MemberState::Active && self.roles != Roles::Coordinator
    }

    /// What clients are told of the member.
    pub fn broker_info(&self) -> BrokerInfo {
        let address = self.address_for_clients().clone();
        BrokerInfo { id: self.id, name: self.name.clone(), address, zone: self.zone.clone() }
    }
}

impl fmt::Display for Roles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Both => "broker,coordinator",
            Self::Broker => "broker",
            Self::Coordinator => "coordinator",
        })
    }
}

/// A broker, as a client is told of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerInfo {
    /// The broker's node id.
    pub id: NodeId,
    /// The name by which users choose the broker.
    pub name: String,
    /// The address to dial.
    pub address: Address,
    /// The broker's zone, if it has one.
    pub zone: Option<String>,
}
