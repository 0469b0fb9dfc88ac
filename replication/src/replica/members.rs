//! Who is in the group. A node's seat passes to a new Raft member when its replica is damaged, so
//! that no vote or promise of the old one is taken for the new one's.
//!
//! One entry makes the change. That is safe because the old member never acts again, and the
//! entry is committed by a majority of the others after it has gone.

use bytes::Bytes;
use raft::RawNode;
use raft::eraftpb::{ConfChange, ConfChangeType};
use serde::{Deserialize, Serialize};
use tidings_protocol::NodeId;
use tidings_protocol::format::encode;

use crate::log::{Log, SUCCESSION};

pub fn raft_id(node: NodeId, life: u32) -> u64 {
    u64::from(node.0) | u64::from(life) << 32
}

pub fn node_of(id: u64) -> NodeId {
    NodeId(id as u32)
}

pub fn life_of(id: u64) -> u32 {
    (id >> 32) as u32
}

/// It takes effect only if `old` still has the seat.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Succession {
    pub old: u64,
    pub new: u64,
}

impl Succession {
    pub fn entry(self) -> Bytes {
        [SUCCESSION, &encode(&self)].concat().into()
    }
}

/// The Raft id in each seat.
#[derive(Debug)]
pub struct Members(Vec<u64>);

impl Members {
    pub fn new(nodes: &[NodeId], successors: &[u64]) -> Self {
        let seated = |&node| successors.iter().copied().find(|&id| node_of(id) == node);
        Self(nodes.iter().map(|node| seated(node).unwrap_or(raft_id(*node, 0))).collect())
    }

    pub fn ids(&self) -> &[u64] {
        &self.0
    }

    pub fn nodes(&self) -> Vec<NodeId> {
        self.0.iter().copied().map(node_of).collect()
    }

    pub fn id_of(&self, node: NodeId) -> u64 {
        self.0.iter().copied().find(|&id| node_of(id) == node).unwrap_or(raft_id(node, 0))
    }

    pub fn successors(&self) -> Vec<u64> {
        self.0.iter().copied().filter(|&id| life_of(id) != 0).collect()
    }

    pub fn apply(&mut self, entry: &[u8], raw: &mut RawNode<Log>) {
        let Ok(Succession { old, new }) = postcard::from_bytes(&entry[SUCCESSION.len()..]) else {
            return;
        };
        let Some(seat) = self.0.iter_mut().find(|id| **id == old) else { return };
        *seat = new;
        for (change_type, node_id) in
            [(ConfChangeType::AddNode, new), (ConfChangeType::RemoveNode, old)]
        {
            let change = ConfChange { change_type, node_id, ..ConfChange::default() };
            raw.apply_conf_change(&change).expect("one voter at a time may change");
        }
        // So that a restart does not go back to asking the old member for its vote.
        raw.mut_store().demand_checkpoint();
    }
}
