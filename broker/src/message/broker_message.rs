//! The envelope of every message between brokers.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidings_protocol::access::Grant;
use tidings_protocol::wire::{GroupRequest, LinkId, Message, ToClient};
use tidings_protocol::{LaneId, Timestamp};
use tidings_replication::RaftMessage;

use super::advertisement::AdvertisementMessage;
use super::feed::FeedMessage;
use super::relay::RelayMessage;
use super::request::{ReadReply, RoutedClaim, RoutedPublish, RoutedRead, RoutedSessionRequest};
use crate::log::RangeTombstone;

/// A message from one broker to another. Any may be lost with its link, so senders repeat what
/// matters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum BrokerMessage {
    /// Replication between two replicas of a lane.
    Raft {
        /// The Raft group.
        lane: LaneId,
        /// For the receiver's replica of that lane.
        message: RaftMessage,
    },
    /// A client's batch, for its lane's leader.
    Publish(RoutedPublish),
    /// A leader's response to one of the receiver's clients.
    Reply {
        /// The client's link on the receiver.
        link: LinkId,
        /// Passed on unchanged, if the client still waits for it.
        message: Box<ToClient>,
    },
    /// Asks a lane's leader to commit a mark: an entry with no samples, which moves an idle lane's
    /// head.
    Mark {
        /// The lane that readers are waiting for.
        lane: LaneId,
        /// The time that the lane's head should reach.
        time: Timestamp,
    },
    /// Asks a lane's leader to commit a removal of history that the sender needs, and that the leader
    /// may not find by itself.
    RangeTombstone {
        /// The lane to remove history from.
        lane: LaneId,
        /// What to remove.
        tombstone: Box<RangeTombstone>,
    },
    /// A client's claim on a publisher's name, for its lane's leader.
    Claim(RoutedClaim),
    /// A gateway's request, for the leader of the MQTT session's lane.
    MqttSession(Box<RoutedSessionRequest>),
    /// A client's request, for the coordinator of its durable subscription or group.
    Group {
        /// The client's link on the sender.
        link: LinkId,
        /// Already validated by the sender.
        request: Box<GroupRequest>,
        /// The rights of the client's user, as the sender knows them.
        grant: Arc<Grant>,
    },
    /// Advertisements, probes and QoS mismatches.
    Advertisement(AdvertisementMessage),
    /// Best-effort samples and interest.
    Relay(RelayMessage),
    /// Traffic between a broker without replicas and the broker that feeds it.
    Feed(FeedMessage),
    /// A read from a client of a broker that has no replica, for its lane's leader.
    Read(Box<RoutedRead>),
    /// The response to a read of one of the receiver's clients.
    ReadReply(Box<ReadReply>),
}

impl BrokerMessage {
    /// Visits each batch body in the message, as [`Message::bodies`] does.
    pub fn bodies(&mut self, visit: &mut dyn FnMut(&mut Bytes)) {
        match self {
            Self::Raft { message, .. } => message.bodies(visit),
            Self::Publish(request) => visit(&mut request.publish.batch.body),
            Self::Reply { message, .. } => message.bodies(visit),
            Self::Relay(RelayMessage::Samples { batch, .. }) => visit(&mut batch.body),
            Self::Feed(message) => message.bodies(visit),
            _ => {}
        }
    }
}
