//! Names the Raft groups of a cluster, the coordinator and the lanes, so that code can treat them alike.

use std::{fmt, io};

use tidings_broker::{LaneFailure, lane};
use tidings_coordinator::{coordinator_target_members, lane_target_members};
use tidings_protocol::{
    ClusterId, ClusterIdentity, ClusterMap, LaneId, NodeId, REPLICAS, ReplicaSet,
};
use tidings_replication::{Disk, Layout, LogSizes, StorageError, TargetMembers, create_log};

/// One of the Raft groups of which a node may hold a replica. `Display` gives its folder's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RaftGroup {
    /// The group whose log holds the members, placement and settings.
    Coordinator,
    /// A group whose log holds samples.
    Lane(LaneId),
}

impl RaftGroup {
    /// The groups of a cluster with this many lanes, in the order of [`index`](Self::index).
    pub fn all(lanes: u8) -> impl Iterator<Item = Self> {
        [Self::Coordinator].into_iter().chain(LaneId::all(lanes).map(Self::Lane))
    }

    /// The group's position in any per-group list: the coordinator first, and then the lanes.
    pub fn index(self) -> usize {
        match self {
            Self::Coordinator => 0,
            Self::Lane(lane) => 1 + lane.index(),
        }
    }

    /// How the group's log is laid out on disk. The checksum salt differs by cluster and by group.
    pub fn layout(self, cluster: ClusterId, sizes: LogSizes) -> Layout {
        let salt = cluster.0.wrapping_add(self.index() as u32);
        match self {
            Self::Lane(_) => Layout {
                salt,
                sizes,
                summarize: lane::summarize,
                loss_entry: lane::encode_lost_span,
            },
            // The coordinator's entries have no times, so no span of them is ever recorded as lost.
            Self::Coordinator => {
                Layout { salt, sizes, summarize: |_, _| None, loss_entry: lane::encode_lost_span }
            }
        }
    }

    /// The voters and learners that `map` wants the group to have.
    pub(crate) fn target_members(self, map: &ClusterMap) -> TargetMembers {
        match self {
            Self::Coordinator => coordinator_target_members(map),
            Self::Lane(lane) => lane_target_members(map, lane.index()),
        }
    }

    /// The nodes of `replica_set` that vote in this group.
    pub(crate) fn voters(self, replica_set: &ReplicaSet) -> &[NodeId] {
        match self {
            Self::Coordinator => &replica_set.coordinators,
            Self::Lane(_) => replica_set.lane_voters(),
        }
    }

    /// Whether the group can run without `node`'s replica, so that a damaged replica there can be fetched
    /// again from the others.
    pub fn can_replace(self, node: NodeId, map: &ClusterMap) -> bool {
        let can_spare = |voters: &[NodeId]| voters.len() >= REPLICAS || !voters.contains(&node);
        map.placement.replica_sets().iter().all(|replica_set| can_spare(self.voters(replica_set)))
    }

    /// Creates the files of a new node's replica. `map` is the first map that the node has.
    ///
    /// Only a founder of the cluster starts as a member of the group. Any other replica starts
    /// with no members, and waits for the leader to add it.
    pub fn create_files(
        self,
        disk: &mut dyn Disk,
        me: NodeId,
        cluster_identity: &ClusterIdentity,
        map: &ClusterMap,
    ) -> io::Result<()> {
        let members = self.target_members(map);
        let is_founding_member = me.0 <= cluster_identity.founders
            && (members.voters.contains(&me) || members.learners.contains(&me));
        let members = if is_founding_member { members } else { TargetMembers::default() };
        create_log(disk, &[], Vec::new(), &members)
    }

    /// The group's name as it is written in a sentence.
    pub(crate) fn title(self) -> String {
        match self {
            Self::Coordinator => "the coordinator".to_owned(),
            Self::Lane(lane) => format!("lane {lane}"),
        }
    }
}

impl fmt::Display for RaftGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Coordinator => f.write_str("coordinator"),
            Self::Lane(lane) => write!(f, "lane-{lane}"),
        }
    }
}

/// Whether `counts` returns true for more than half of `voters`.
pub fn is_majority(voters: &[NodeId], counts: impl Fn(NodeId) -> bool) -> bool {
    2 * voters.iter().filter(|&&id| counts(id)).count() > voters.len()
}

/// A storage error after which a replica cannot guarantee what it acknowledged. The node must stop.
#[derive(Debug, thiserror::Error)]
#[error("{group}: {error}")]
pub struct ReplicaFailure {
    /// The group whose replica failed.
    pub group: RaftGroup,
    /// What went wrong with the replica's files.
    pub error: StorageError,
}

impl From<LaneFailure> for ReplicaFailure {
    fn from(LaneFailure { lane, error }: LaneFailure) -> Self {
        Self { group: RaftGroup::Lane(lane), error }
    }
}
