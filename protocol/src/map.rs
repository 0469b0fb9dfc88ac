//! Who is in a cluster.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::{ClusterId, NodeId, Timestamp};

/// What the founders of a cluster agree on before any of them starts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Founding {
    pub cluster: ClusterId,
    pub lanes: u8,
    pub members: Vec<Member>,
    /// One for each time that the cluster was rebuilt, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub epochs: Vec<Epoch>,
}

/// A rebuilding of the cluster from a backup or a survivor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Epoch {
    /// Samples stamped after this may have been lost.
    pub intact_through: Timestamp,
    /// Every stamp of the epoch is later.
    pub began: Timestamp,
}

/// A founder: a replica of the coordinator and of every lane.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Member {
    pub id: NodeId,
    pub name: String,
    pub address: SocketAddr,
}

impl Founding {
    pub fn ids(&self) -> Vec<NodeId> {
        self.members.iter().map(|member| member.id).collect()
    }

    pub fn member(&self, id: NodeId) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    /// The name of a member, for messages.
    pub fn name(&self, id: NodeId) -> String {
        self.member(id).map_or_else(|| format!("node {id}"), |member| member.name.clone())
    }
}

/// A broker as it registered with the coordinator.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BrokerInfo {
    pub id: NodeId,
    pub name: String,
    /// Where clients reach it.
    pub address: SocketAddr,
    pub zone: Option<String>,
    /// The release that it runs.
    pub release: String,
    /// The newest protocol version that it speaks.
    pub protocol: u8,
}
