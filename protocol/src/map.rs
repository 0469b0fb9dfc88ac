//! Who is in a cluster.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::{ClusterId, NodeId};

/// What the founders of a cluster agree on before any of them starts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Founding {
    pub cluster: ClusterId,
    pub lanes: u8,
    pub members: Vec<Member>,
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
