//! The overview of a whole cluster that `top` and the dashboard show.

use serde::{Deserialize, Serialize};

use super::{ClusterEvent, Vitals, rfc3339};
use crate::health::Health;
use crate::{MemberState, Timestamp};

/// The cluster at a glance. Unlike a status, an overview costs the nodes next to nothing, and does
/// not prove that their replicas have caught up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Overview {
    /// The cluster's id.
    pub cluster: String,
    /// The node that asked the others.
    pub reported_by: String,
    /// The cluster's time.
    #[serde(with = "rfc3339")]
    pub time: Timestamp,
    /// Every member, up or not.
    pub nodes: Vec<NodeOverview>,
    /// The latest events, oldest first.
    pub events: Vec<ClusterEvent>,
    /// What is wrong with the cluster, if anything.
    pub health: Health,
    /// The outages of the last day, oldest first.
    pub outages: Vec<Outage>,
}

/// A span in which a node was down, or in which it is not known which nodes were down.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outage {
    /// The node that was down. `None` stands for every node.
    pub node: Option<String>,
    /// When the outage began.
    #[serde(with = "rfc3339")]
    pub from: Timestamp,
    /// When the outage ended. `None` if it goes on.
    #[serde(with = "rfc3339::optional")]
    pub to: Option<Timestamp>,
    /// Whether a majority saw the node down. If not, the node may have been up.
    pub known: bool,
}

/// One member of the cluster, with its metrics.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeOverview {
    /// The name by which operators know the node.
    pub name: String,
    /// Where clients reach the node.
    pub address: crate::Address,
    /// The node's zone, if it has one.
    pub zone: Option<String>,
    /// Whether the node is drained, or being removed.
    pub state: MemberState,
    /// The node's metrics. `None` if the node did not respond.
    pub vitals: Option<Vitals>,
}
