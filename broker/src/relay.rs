//! Best-effort samples skip the lanes, and go straight to the brokers that have subscribers.

use std::collections::BTreeMap;
use std::time::Duration;

use tidings_protocol::wire::Stream;
use tidings_protocol::{Batch, NodeId, Timestamp};

use crate::message::RelayMessage;
use crate::{BrokerMessage, Outlet};

/// With this much waiting for a peer, its best-effort samples are dropped, and it is told.
const BACKLOG_BYTES: usize = 8 << 20;
/// A link that breaks this soon after it carried samples may have lost some.
const IN_FLIGHT: Duration = Duration::from_secs(3);

/// The times between which samples may be missing.
pub type Span = (Timestamp, Timestamp);

#[derive(Debug)]
pub struct Relay {
    peers: BTreeMap<NodeId, Peer>,
    wanted: bool,
    version: u64,
}

#[derive(Debug, Default)]
struct Peer {
    trusted: bool,
    wants: bool,
    /// The version of our interest that it has noted.
    noted: u64,
    last_sent: Option<Timestamp>,
    last_received: Option<Timestamp>,
    /// What it has not yet been told that it missed.
    missed: Option<Span>,
}

/// What a peer's message means for this broker's subscribers.
pub enum Relayed {
    Samples(Batch),
    Gap(Span),
    Nothing,
}

impl Relay {
    pub fn new(peers: impl Iterator<Item = NodeId>) -> Self {
        // A peer that has not yet been heard may have subscribers.
        let peers = peers.map(|id| (id, Peer { wants: true, ..Peer::default() })).collect();
        Self { peers, wanted: false, version: 1 }
    }

    /// Says whether this broker has subscribers.
    pub fn set_wanted(&mut self, wanted: bool, out: &mut dyn Outlet) {
        if std::mem::replace(&mut self.wanted, wanted) != wanted {
            self.version += 1;
            self.peers.keys().for_each(|&id| self.announce(id, out));
        }
    }

    fn announce(&self, to: NodeId, out: &mut dyn Outlet) {
        send(to, RelayMessage::Interest { version: self.version, wanted: self.wanted }, out);
    }

    /// Whether every live peer knows that this broker wants samples.
    pub fn is_announced(&self) -> bool {
        self.wanted && self.peers.values().all(|peer| !peer.trusted || peer.noted == self.version)
    }

    pub fn spread(&mut self, batch: &Batch, out: &mut dyn Outlet) {
        let (stream, time) = (Stream::Samples(batch.flow.priority), out.time());
        for (&id, peer) in self.peers.iter_mut().filter(|(_, peer)| peer.wants) {
            if out.peer_backlog(id, stream).is_some_and(|bytes| bytes < BACKLOG_BYTES) {
                let message = BrokerMessage::Relay(RelayMessage::Samples(batch.clone()));
                out.send_peer(id, stream, message);
                peer.last_sent = Some(time);
            } else {
                peer.miss((time, time));
            }
        }
    }

    /// Tells the peers that can be reached what they missed.
    pub fn report_missed(&mut self, out: &mut dyn Outlet) {
        for (&id, peer) in self.peers.iter_mut().filter(|(_, peer)| peer.missed.is_some()) {
            if peer.trusted
                && out.peer_backlog(id, Stream::Control).is_some()
                && let Some((from, to)) = peer.missed.take()
            {
                send(id, RelayMessage::Missed { from, to }, out);
            }
        }
    }

    pub fn handle_message(
        &mut self,
        from: NodeId,
        message: RelayMessage,
        out: &mut dyn Outlet,
    ) -> Relayed {
        let peer = self.peers.entry(from).or_default();
        match message {
            RelayMessage::Interest { version, wanted } => {
                peer.wants = wanted;
                send(from, RelayMessage::Noted { version }, out);
            }
            RelayMessage::Noted { version } => peer.noted = version,
            RelayMessage::Samples(batch) => {
                peer.last_received = Some(out.time());
                return Relayed::Samples(batch);
            }
            RelayMessage::Missed { from, to } => return Relayed::Gap((from, to)),
        }
        Relayed::Nothing
    }

    pub fn handle_suspicion(&mut self, peer: NodeId, suspected: bool) {
        self.peers.entry(peer).or_default().trusted = !suspected;
    }

    pub fn handle_new_link(&mut self, peer: NodeId, out: &mut dyn Outlet) {
        self.announce(peer, out);
    }

    /// Returns the gap that this broker's subscribers may have. Both ends judge it, since either
    /// may be the one that died.
    pub fn handle_lost_link(&mut self, peer: NodeId, time: Timestamp) -> Option<Span> {
        let peer = self.peers.entry(peer).or_default();
        let lately = |last: &Timestamp| time - *last < IN_FLIGHT;
        if let Some(last) = peer.last_sent.take().filter(lately) {
            peer.miss((last - IN_FLIGHT, last));
        }
        peer.last_received.take().filter(lately).map(|last| (last, time))
    }
}

impl Peer {
    fn miss(&mut self, (from, to): Span) {
        self.missed = Some((self.missed.map_or(from, |(earlier, _)| earlier.min(from)), to));
    }
}

fn send(to: NodeId, message: RelayMessage, out: &mut dyn Outlet) {
    out.send_peer(to, Stream::Control, BrokerMessage::Relay(message));
}
