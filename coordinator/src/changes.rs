//! Requests to change the settings or the members, and the queue in which they wait on the node that took them.
//!
//! A node repeats its oldest change until that is committed. Each change is therefore numbered, so that
//! it is applied only once.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use tidings_protocol::vitals::ClusterEvent;
use tidings_protocol::wire::{ClusterChange, LinkId, RequestId};
use tidings_protocol::{NodeId, Setting, Timestamp};

/// Further changes are refused while this many wait on one node.
const MAX_WAITING: usize = 64;

/// What a node may ask the coordinator to commit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ConfigRequest {
    /// A change to a QoS rule, policy, channel, user or other setting.
    Setting(Setting),
    /// A change to the cluster itself, with the time at which it was asked for, by the members' wall clocks.
    Cluster(ClusterChange, Timestamp),
    /// No change. Only the event that comes with the request is recorded.
    RecordEvent,
}

/// Identifies a change across the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChangeId {
    /// The node that took the request.
    pub node: NodeId,
    /// Tells that node's process from its earlier ones.
    pub boot: u64,
    /// Counts that process's changes from 1.
    pub number: u64,
}

/// A request as it is stored in the coordinator's log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub id: ChangeId,
    pub request: ConfigRequest,
    /// The event to record if the change succeeds.
    pub event: Option<ClusterEvent>,
}

/// The link and request that get a change's outcome.
#[derive(Clone, Copy, Debug)]
pub struct Requester {
    pub link: LinkId,
    pub id: RequestId,
}

/// The changes that this node has taken, and that its replica has yet to apply.
#[derive(Debug)]
pub struct PendingChanges {
    /// The id of the newest change so far.
    last_id: ChangeId,
    /// Oldest first, and at most [`MAX_WAITING`].
    waiting: VecDeque<(Change, Requester)>,
}

impl PendingChanges {
    pub fn new(node: NodeId, boot: u64) -> Self {
        Self { last_id: ChangeId { node, boot, number: 0 }, waiting: VecDeque::new() }
    }

    /// Queues a request. The error, if the queue is full, is a message for the requester.
    pub fn push(
        &mut self,
        requester: Requester,
        request: ConfigRequest,
        event: Option<ClusterEvent>,
    ) -> Result<(), String> {
        if self.waiting.len() >= MAX_WAITING {
            return Err(format!("{MAX_WAITING} changes already wait for the coordinator"));
        }
        self.last_id.number += 1;
        self.waiting.push_back((Change { id: self.last_id, request, event }, requester));
        Ok(())
    }

    /// The only change that may be proposed, since changes are applied in the order of their numbers.
    pub fn oldest(&self) -> Option<&Change> {
        self.waiting.front().map(|(change, _)| change)
    }

    /// Removes the oldest change if it `is_done`, and returns who waits for it.
    pub fn pop_oldest_if(&mut self, is_done: impl FnOnce(&Change) -> bool) -> Option<Requester> {
        if !is_done(self.oldest()?) {
            return None;
        }
        self.waiting.pop_front().map(|(_, requester)| requester)
    }
}
