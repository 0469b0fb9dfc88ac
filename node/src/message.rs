//! What nodes say to each other.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidings_broker::BrokerMessage;
use tidings_coordinator::CoordinatorMessage;
use tidings_protocol::Timestamp;
use tidings_protocol::wire::Message;

use crate::survey::Report;
use crate::upkeep::Fullness;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PeerMessage {
    Heartbeat(Heartbeat),
    Broker(BrokerMessage),
    Coordinator(CoordinatorMessage),
    /// Answered by `Report`.
    Survey {
        id: u64,
    },
    Report {
        id: u64,
        report: Report,
    },
}

/// One for each pair of nodes, however many groups they share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Heartbeat {
    /// The sender's vote on the cluster's time.
    pub wall: Timestamp,
    pub clients: u32,
    /// A write to its disk is overdue, so it should be treated as if it were silent.
    pub stalled: bool,
    pub fullness: Fullness,
    /// No retained value that was replaced by then can come back from the sender's files.
    pub clean_through: Timestamp,
}

impl Message for PeerMessage {
    fn bodies(&mut self, visit: &mut dyn FnMut(&mut Bytes)) {
        match self {
            Self::Broker(message) => message.bodies(visit),
            Self::Coordinator(message) => message.bodies(visit),
            Self::Heartbeat(_) | Self::Survey { .. } | Self::Report { .. } => {}
        }
    }
}
