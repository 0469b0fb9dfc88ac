//! The frames that travel on a direct link between two nodes.
//!
//! These types are encoded with postcard, so the order of fields and variants is part of the protocol.
//!
//! A peer session is the lossless connection on which two nodes exchange messages. Its frames name both
//! ends, so that a third node can relay them.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidings_protocol::wire::Message;
use tidings_protocol::{ClusterMap, NodeId, described};

use super::link_meter::{LinkQuality, Probe};
use super::message::{Heartbeat, PeerMessage};

/// A frame on a direct link between two nodes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PeerFrame {
    /// A heartbeat, a probe that measures this link, and the version of the sender's cluster map.
    Heartbeat(Heartbeat, Probe, u64),
    /// The sender's direct links that work, in the order of the peers' ids.
    WorkingLinks(Vec<(NodeId, LinkQuality)>),
    /// The sender's cluster map, which the receiver adopts if its own is older.
    Map(#[serde(with = "described")] Box<ClusterMap>),
    /// Part of a peer session, for the receiver to take or to relay.
    Session(Envelope),
}

/// One item of a peer session, addressed from one end of the session to the other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Envelope {
    pub from: NodeId,
    pub to: NodeId,
    /// Tells this session from earlier ones between the same two nodes.
    pub session_number: u32,
    /// The number of the stream on which a relay must pass the envelope on.
    pub stream: u8,
    pub body: Body,
}

/// The content of an [`Envelope`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Body {
    /// Offers a session, which replaces any earlier one. Only the node with the higher id sends this,
    /// and any reply but `Close` accepts the offer.
    Open,
    /// Ends the session, or declines the offer.
    Close,
    /// A heartbeat for a peer that is reached through a relay.
    Heartbeat(Heartbeat),
    /// Accepts an offer of a session.
    Accept,
    Message(PeerMessage),
}

impl Message for PeerFrame {
    /// Visits the bulk data in the frame, such as batches and log entries.
    fn bodies(&mut self, visit: &mut dyn FnMut(&mut Bytes)) {
        if let Self::Session(Envelope { body: Body::Message(message), .. }) = self {
            message.bodies(visit);
        }
    }
}
