//! What travels on a link between two nodes.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidings_protocol::wire::Message;
use tidings_protocol::{ClusterMap, NodeId};

use super::gauge::{Probe, Quality};
use crate::message::{Heartbeat, PeerMessage};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Frame {
    /// With the version of the sender's map.
    Beat(Heartbeat, Probe, u64),
    /// Those of the sender's links that work.
    Links(Vec<(NodeId, Quality)>),
    Map(Box<ClusterMap>),
    Session(Envelope),
}

/// Part of a session. It is for the node at the other end of the link, or for that one to pass on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Envelope {
    pub from: NodeId,
    pub to: NodeId,
    pub session: u32,
    pub stream: u8,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Body {
    /// From the node with the higher id. It replaces any earlier session, and anything but `Close`
    /// accepts it.
    Open,
    Close,
    Beat(Heartbeat),
    Accept,
    Message(PeerMessage),
}

impl Message for Frame {
    fn bodies(&mut self, visit: &mut dyn FnMut(&mut Bytes)) {
        if let Self::Session(Envelope { body: Body::Message(message), .. }) = self {
            message.bodies(visit);
        }
    }
}
