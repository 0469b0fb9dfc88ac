//! What a node is told when it starts.

use std::fmt;

use tidings_protocol::{BrokerInfo, Founding, LaneId, Limits, NodeId, wire};
use tidings_replication::{LogSizes, ReplicaConfig, Timing};

/// One of the Raft groups of which a node holds a replica. It displays as its directory's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Group {
    Coordinator,
    Lane(LaneId),
}

impl Group {
    /// The groups of a cluster, in the order of [`index`](Self::index).
    pub fn all(lanes: u8) -> impl Iterator<Item = Self> {
        [Self::Coordinator].into_iter().chain(LaneId::all(lanes).map(Self::Lane))
    }

    pub fn index(self) -> usize {
        match self {
            Self::Coordinator => 0,
            Self::Lane(lane) => 1 + lane.index(),
        }
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Coordinator => f.write_str("coordinator"),
            Self::Lane(lane) => write!(f, "lane-{lane}"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct NodeConfig {
    pub founding: Founding,
    pub me: NodeId,
    pub zone: Option<String>,
    pub limits: Limits,
    pub timing: Timing,
    pub sizes: LogSizes,
    /// Different each time the node starts.
    pub boot: u64,
}

impl NodeConfig {
    /// Lanes take turns at which member they prefer as leader.
    pub(crate) fn replica(&self, group: Group) -> ReplicaConfig {
        let mut voters = self.founding.ids();
        let summarize = match group {
            Group::Coordinator => |_: &[u8]| None,
            Group::Lane(lane) => {
                voters.rotate_left(lane.index() % self.founding.members.len());
                tidings_broker::summarize
            }
        };
        let salt = self.founding.cluster.0.wrapping_add(group.index() as u32);
        let Self { me, boot, timing, sizes, .. } = *self;
        ReplicaConfig { me, voters, salt, boot, timing, sizes, summarize }
    }

    pub(crate) fn broker_info(&self) -> BrokerInfo {
        let member = self.founding.member(self.me).expect("a node is a member of its cluster");
        BrokerInfo {
            id: self.me,
            name: member.name.clone(),
            address: member.address,
            zone: self.zone.clone(),
            release: env!("CARGO_PKG_VERSION").to_owned(),
            protocol: wire::VERSION,
        }
    }
}
