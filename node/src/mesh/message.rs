//! What nodes send each other: the messages of a peer session, and heartbeats.
//!
//! These types are encoded with postcard, so the order of fields and variants is part of the protocol.

use std::collections::BTreeMap;

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidings_broker::BrokerMessage;
use tidings_coordinator::CoordinatorMessage;
use tidings_protocol::access::{Grant, ListenerKind};
use tidings_protocol::described::{self, or_unknown};
use tidings_protocol::health::Condition;
use tidings_protocol::wire::{
    ControlRequest, ControlResponse, Inspection, Message, NodeReport, Refusal,
};
use tidings_protocol::{Address, NodeId, Timestamp, Transport};

use crate::base::Requester;

/// A message from one node to another within a peer session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PeerMessage {
    /// From the sender's broker to the receiver's.
    Broker(BrokerMessage),
    /// From the sender's coordinator replica to the receiver's.
    Coordinator(CoordinatorMessage),
    /// Asks the receiver for a `StatusReport`, on behalf of `cluster status` or `cluster health`.
    StatusRequest {
        /// The sender's number for the status poll.
        id: u64,
    },
    /// The response to a `StatusRequest`.
    StatusReport {
        /// The id of the request.
        id: u64,
        /// What the sender knows of itself.
        #[serde(with = "described")]
        report: Box<StatusReport>,
    },
    /// A request of one of the sender's clients that only a store can serve, with that client's grant.
    ProxiedRequest(
        Requester,
        #[serde(with = "or_unknown")] Box<ControlRequest>,
        #[serde(with = "described")] Arc<Grant>,
    ),
    /// The response to a `ProxiedRequest`, for the receiver to pass to its client.
    ProxiedResponse(Requester, #[serde(with = "or_unknown")] Box<Result<ControlResponse, Refusal>>),
    /// Asks the receiver for its metrics or its clients. The number identifies the inspection.
    Inspect(u64, #[serde(with = "described")] Box<Inspection>),
    /// The response to the `Inspect` with the same number.
    InspectionReport(u64, #[serde(with = "described")] Box<NodeReport>),
    /// Where the sender listens for MQTT and HTTP clients. A node with such listeners sends this
    /// first in each peer session.
    Listeners(#[serde(with = "described")] BTreeMap<ListenerKind, Address>),
}

impl Message for PeerMessage {
    fn bodies(&mut self, visit: &mut dyn FnMut(&mut Bytes)) {
        match self {
            Self::Broker(message) => message.bodies(visit),
            Self::Coordinator(message) => message.bodies(visit),
            _ => {}
        }
    }
}

/// The state that a node sends each peer at every heartbeat interval. One heartbeat serves all the
/// Raft groups that the two nodes share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    /// The sender's wall clock, which is its vote on cluster time.
    pub wall: Timestamp,
    /// The sender's cluster time, while that is ahead of the wall clocks.
    pub time_if_ahead: Option<Timestamp>,
    /// Changes each time that the sender restarts.
    pub incarnation: u32,
    /// How many clients use the sender, not counting those that keep it on standby.
    pub clients: u32,
    /// Whether the sender takes clients and can serve them.
    pub is_serving: bool,
    /// Whether the sender is about to stop. It then counts as drained until it has started again.
    pub is_stopping: bool,
    /// Whether a write to the sender's disk is overdue. Peers then treat the sender as silent.
    pub is_disk_stalled: bool,
    /// Whether the sender has room for more samples.
    pub fullness: Fullness,
    /// No retained value that was replaced or cleared by this time can still pass for current in the
    /// sender's files. The record of a clearing is kept until every store is clean through its time, or
    /// an older value could come back.
    pub clean_through: Timestamp,
    /// The node from which the sender reads the lanes, which may be the sender itself.
    pub source: Option<NodeId>,
    /// Whether the sender's lane replicas have caught up, and have followed their leaders since.
    pub is_current: bool,
    /// Whether the sender should be a store, and has a replica that is damaged, out of room, or not known
    /// to have what was committed a few seconds ago.
    pub is_lagging: bool,
    /// The sender's reading of the clock by which history ages.
    pub history_age: Option<Timestamp>,
    /// A hash of the lanes' purges. It is set only while purges are many, and once none of their samples
    /// is left in the sender's files. When all stores report the same hash, the oldest purges can be
    /// merged.
    pub compacted_purges: Option<u64>,
    /// Whether the sender has nothing of any lane on its disk.
    pub is_blank: bool,
}

/// How a node's storage stands against its limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fullness {
    #[default]
    HasRoom,
    /// The node is well past its storage limit, but enough can be evicted. Publishers wait.
    AwaitingEviction,
    /// The node is at its storage limit, and cannot or may not evict. Publishes are refused.
    AtLimit,
    /// A write found no room, or less than `history.least-free` is free.
    DiskFull,
}

/// One node's account of itself, for a status poll.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StatusReport {
    pub clients: u32,
    pub subscriptions: u64,
    pub stored_bytes: u64,
    /// The peers that the node now suspects of having failed.
    pub suspects: Vec<NodeId>,
    /// How often the node has suspected each peer since it started.
    pub suspicion_counts: BTreeMap<NodeId, u64>,
    /// The peers that the node reaches through a relay, each with that relay.
    pub relayed_peers: Vec<(NodeId, NodeId)>,
    /// The transport of each open link to a peer.
    pub links: Vec<(NodeId, Transport)>,
    /// The node from which this node reads the lanes, which may be itself.
    pub source: Option<NodeId>,
    pub map_version: u64,
    /// For each Raft group, the leader that the node follows and whether the node has caught up.
    pub groups: Vec<(Option<NodeId>, bool)>,
    /// What the node sees wrong.
    pub conditions: Vec<Condition>,
}
