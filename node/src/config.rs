//! What a node is told when it starts.

use std::fmt;

use tidings_broker::history::HistoryConfig;
use tidings_broker::{BrokerConfig, lane};
use tidings_protocol::{BrokerInfo, ClusterId, Founding, LaneId, Limits, NodeId, wire};
use tidings_replication::{Layout, LogSizes, ReplicaConfig, Timing};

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

    pub fn layout(self, cluster: ClusterId, sizes: LogSizes) -> Layout {
        let salt = cluster.0.wrapping_add(self.index() as u32);
        match self {
            Self::Lane(_) => Layout { salt, sizes, summarize: lane::summarize, loss: lane::loss },
            // Its entries have no times, so no span of them is ever lost.
            Self::Coordinator => Layout { salt, sizes, summarize: |_, _| None, loss: lane::loss },
        }
    }

    /// Its name in a sentence.
    pub fn title(self) -> String {
        match self {
            Self::Coordinator => "the coordinator".to_owned(),
            Self::Lane(lane) => format!("lane {lane}"),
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
    pub history: HistoryConfig,
    pub sizes: LogSizes,
    /// Different each time the node starts.
    pub boot: u64,
}

impl NodeConfig {
    /// Lanes take turns at which member they prefer as leader.
    pub(crate) fn replica(&self, group: Group) -> ReplicaConfig {
        let mut voters = self.founding.ids();
        if let Group::Lane(lane) = group {
            voters.rotate_left(lane.index() % self.founding.members.len());
        }
        let Self { me, boot, timing, .. } = *self;
        ReplicaConfig {
            me,
            voters,
            boot,
            timing,
            layout: group.layout(self.founding.cluster, self.sizes),
        }
    }

    pub(crate) fn broker(&self) -> BrokerConfig {
        let Self { me, limits, history, .. } = *self;
        BrokerConfig {
            me,
            members: self.founding.ids(),
            epochs: self.founding.epochs.clone(),
            limits,
            history,
        }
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
