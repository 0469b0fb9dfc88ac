//! The entries of the coordinator's log, and the messages between its replicas. Entries describe
//! themselves, so their names are part of the format, on disk and on the wire.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidings_protocol::{ClusterMap, Member, NodeId, ReplicaSet, described};
use tidings_replication::RaftMessage;

use crate::changes::Change;
use crate::event_log::Observation;

/// What coordinator replicas say to each other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CoordinatorMessage {
    /// A message of the Raft group itself.
    Raft(RaftMessage),
    /// Asks the leader to propose an entry. The sender repeats this until its own replica has applied the entry.
    Propose(#[serde(with = "described")] Box<Entry>),
}

impl CoordinatorMessage {
    /// Visits the byte strings that travel as the frame's bodies, as [`tidings_protocol::wire::Message::bodies`] does.
    pub fn bodies(&mut self, visit: &mut dyn FnMut(&mut Bytes)) {
        if let Self::Raft(message) = self {
            message.bodies(visit);
        }
    }
}

/// An entry of the coordinator's log. Any entry may be committed more than once.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    /// The map that the founding nodes started with. Only the first such entry counts.
    Bootstrap(ClusterMap),
    /// A member's own description of itself, such as its address and release.
    Register(Member),
    /// A change to the settings or the members.
    Configure(Change),
    /// A new target for the placement. It counts only if the map is still at the given version.
    Place(u64, ReplicaSet),
    /// Says that every Raft group now has the members that this version of the placement names.
    Settle(u64),
    /// Takes a leaving node off the map, if no group needs it any more.
    Forget(NodeId),
    /// What the leader has seen of nodes and lanes, for the event log.
    Observe(Vec<Observation>),
}
