//! A cluster's status: its members, and how far each replica has caught up.
//!
//! One node polls all the others to make a status. The field names are also JSON keys.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use crate::MemberState;
pub use crate::health::{Condition, ConditionKind, Health, HealthState, Severity};
use crate::{Address, FeatureLevels, NodePublicKey, Transport};

/// The responses of all nodes to one status poll.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClusterStatus {
    /// The cluster's id.
    pub cluster: String,
    /// The cluster's feature level, which `tidings cluster finalize` raises.
    pub feature_level: u8,
    /// The node that asked the others.
    pub reported_by: String,
    /// Every member, up or not.
    pub nodes: Vec<NodeStatus>,
    /// The coordinator's replicas.
    pub coordinator: RaftGroupStatus,
    /// Each lane's replicas, by lane number.
    pub lanes: Vec<RaftGroupStatus>,
    /// How many more nodes may fail before the cluster stops acknowledging.
    pub failures_tolerated: u32,
    /// What is wrong. The cluster is healthy when this is empty.
    pub problems: Vec<String>,
    /// What an operator should know, though it is no reason not to stop a node.
    pub warnings: Vec<String>,
    /// The problems and warnings, summed up in one word.
    pub state: HealthState,
}

/// One member of a cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeStatus {
    /// The name by which operators know the node.
    pub name: String,
    /// Where other nodes reach the node.
    pub address: Address,
    /// Where clients reach the node.
    pub client_address: Address,
    /// The key by which the other nodes know the node. `None` if the node has not run since format 1.
    pub key: Option<NodePublicKey>,
    /// The transport of the node's link to each peer that it has one to.
    pub links: BTreeMap<String, Transport>,
    /// The node's zone, if it has one.
    pub zone: Option<String>,
    /// The release that the node last registered with.
    pub release: Option<String>,
    /// The newest version that this release knows of each format.
    pub formats: BTreeMap<String, u8>,
    /// The feature levels at which this release can run.
    pub feature_levels: Option<FeatureLevels>,
    /// What the node is willing to be: `broker`, `coordinator` or both.
    pub roles: Vec<String>,
    /// Whether the node is drained, or being removed.
    pub state: MemberState,
    /// The node through which this node reads the lanes, if it has no replicas of its own.
    pub fed_by: Option<String>,
    /// The most times that any one peer has taken the node for dead, since that peer started.
    pub times_suspected: u64,
    /// Whether the node responded to the poll.
    pub up: bool,
    /// Whether the cluster would go on storing samples, and taking changes, if this node were stopped now.
    pub can_stop: bool,
    /// The clients that use the node, not counting those that only keep it on standby.
    pub clients: u32,
    /// The subscriptions that the node serves.
    pub subscriptions: u64,
    /// The size of the node's logs.
    pub stored_bytes: u64,
}

/// One Raft group: a lane or the coordinator.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RaftGroupStatus {
    /// The node that leads the group, if any does.
    pub leader: Option<String>,
    /// The nodes that should have a replica. For the coordinator, those that should vote.
    pub replicas: Vec<String>,
    /// The replicas that hold everything which was committed when the poll began.
    pub caught_up: Vec<String>,
}
