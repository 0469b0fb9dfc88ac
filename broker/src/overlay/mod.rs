//! Best-effort samples skip the lanes, and go straight to the brokers whose interest they match.

mod interest;
mod summary;

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::time::Duration;

use tidings_protocol::filter::Subject;
use tidings_protocol::wire::Stream;
use tidings_protocol::{Batch, NodeId, Timestamp};

use self::interest::Interest;
pub use self::summary::{Summary, Update, Want};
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
}

#[derive(Debug, Default)]
struct Peer {
    trusted: bool,
    interest: Interest,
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
    /// No broker would send it.
    Malformed,
}

impl Relay {
    pub fn new(peers: impl Iterator<Item = NodeId>) -> Self {
        Self { peers: peers.map(|id| (id, Peer::default())).collect() }
    }

    /// Tells the peers what has changed, and gives the version that every live one has noted.
    pub fn announce(&mut self, summary: &mut Summary, out: &mut dyn Outlet) -> u64 {
        if let Some(update) = summary.take_update() {
            self.peers.keys().for_each(|&id| send(id, RelayMessage::Interest(update.clone()), out));
        }
        self.peers
            .values()
            .filter(|peer| peer.trusted)
            .map(|peer| peer.noted)
            .fold(u64::MAX, u64::min)
    }

    pub fn spread(&mut self, batch: &Batch, out: &mut dyn Outlet) {
        let (stream, time, subjects) =
            (Stream::Samples(batch.flow.priority), out.time(), OnceCell::new());
        let subjects = || {
            subjects.get_or_init(|| {
                Vec::from_iter(
                    batch.records().map(|(record, encoded)| (Subject::new(batch, record), encoded)),
                )
            })
        };
        for (&id, peer) in self.peers.iter_mut() {
            let Some(batch) = peer.interest.select(batch, subjects()) else { continue };
            if out.peer_backlog(id, stream).is_some_and(|bytes| bytes < BACKLOG_BYTES) {
                out.send_peer(id, stream, BrokerMessage::Relay(RelayMessage::Samples(batch)));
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
            RelayMessage::Interest(update) => {
                send(from, RelayMessage::Noted { version: update.version }, out);
                return peer
                    .interest
                    .apply(update)
                    .map_or(Relayed::Malformed, |()| Relayed::Nothing);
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

    pub fn handle_new_link(&mut self, peer: NodeId, summary: &Summary, out: &mut dyn Outlet) {
        send(peer, RelayMessage::Interest(summary.whole()), out);
    }

    /// Returns the gap that this broker's subscribers may have. Both ends judge it, since either
    /// may be the one that died.
    pub fn handle_lost_link(&mut self, peer: NodeId, time: Timestamp) -> Option<Span> {
        let peer = self.peers.entry(peer).or_default();
        // It may take on subscribers meanwhile, and may have forgotten ours.
        (peer.interest, peer.noted) = Default::default();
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
