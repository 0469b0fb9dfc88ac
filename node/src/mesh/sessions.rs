//! How sessions begin and end, which way they go, and how a node relays those of others.
//!
//! The node with the higher id chooses the way. A session never changes its way, and whoever may
//! have lost part of one ends it, so its messages have no holes.

use tidings_protocol::wire::{Links, Stream};
use tidings_protocol::{Moment, NodeId};

use super::frame::{Body, Envelope, Frame};
use super::peer::{Session, prefers_relay};
use super::{Mesh, MeshEvent};

/// A session that would make this much wait at the node that relays it is ended.
const RELAYED_BYTES: usize = 64 << 20;
/// A way that has stopped working is left after this many heartbeats. By then the neighbours have
/// said so too, if it is the peer that has failed.
const BEATS_OF_PATIENCE: u32 = 3;

impl Mesh {
    pub(super) fn post(
        &self,
        to: NodeId,
        session: Session,
        stream: Stream,
        body: Body,
        links: &mut Links,
    ) {
        self.post_as((self.me, to), session, stream, body, links);
    }

    fn post_as(
        &self,
        (from, to): (NodeId, NodeId),
        session: Session,
        stream: Stream,
        body: Body,
        links: &mut Links,
    ) {
        if let Some(link) = self.link(session.via) {
            let envelope =
                Envelope { from, to, session: session.number, stream: stream.number(), body };
            links.send(link, stream, Frame::Session(envelope));
        }
    }

    /// Ends those with a peer, begun or only offered, that pass the test.
    pub(super) fn end_sessions(
        &mut self,
        id: NodeId,
        test: impl Fn(&mut Session) -> bool,
        links: &mut Links,
    ) {
        let Some(peer) = self.peers.get_mut(&id) else { return };
        let (begun, offered) = (peer.session.take_if(&test), peer.offered.take_if(&test));
        self.events.extend(begun.map(|_| MeshEvent::Lost(id)));
        for session in begun.into_iter().chain(offered) {
            self.post(id, session, Stream::Control, Body::Close, links);
        }
    }

    /// The link to a peer has closed, and with it every session that used it.
    pub(super) fn cut_off(&mut self, gone: NodeId, links: &mut Links) {
        for id in Vec::from_iter(self.peers.keys().copied()) {
            self.end_sessions(id, |session| session.via == gone, links);
        }
        for pair in Vec::from_iter(
            self.circuits.keys().copied().filter(|&(low, high)| gone == low || gone == high),
        ) {
            self.end_circuit(pair, links);
        }
    }

    fn end_circuit(&mut self, (low, high): (NodeId, NodeId), links: &mut Links) {
        let Some(number) = self.circuits.remove(&(low, high)) else { return };
        for (from, to) in [(low, high), (high, low)] {
            self.post_as(
                (from, to),
                Session { number, via: to },
                Stream::Control,
                Body::Close,
                links,
            );
        }
    }

    pub(super) fn handle_envelope(
        &mut self,
        via: NodeId,
        envelope: Envelope,
        now: Moment,
        links: &mut Links,
    ) -> Result<(), &'static str> {
        let stream = Stream::from_number(envelope.stream).ok_or("a frame names no stream")?;
        if envelope.to != self.me {
            return (envelope.from == via)
                .then(|| self.relay(envelope, stream, links))
                .ok_or("a frame is relayed twice");
        }
        let (from, body, session) =
            (envelope.from, envelope.body, Session { number: envelope.session, via });
        let peer = self.peers.get(&from).filter(|peer| peer.address.is_some());
        let (begun, offered) = peer.map_or((None, None), |peer| (peer.session, peer.offered));
        if body == Body::Close {
            self.end_sessions(from, |own| *own == session, links);
            return Ok(());
        }
        if body == Body::Open && peer.is_some() || offered == Some(session) {
            self.end_sessions(from, |own| *own != session, links);
            self.peers
                .entry(from)
                .and_modify(|peer| (peer.session, peer.offered) = (Some(session), None));
            self.events.push_back(MeshEvent::Opened(from));
            if via != from {
                tracing::warn!("{} is reached through {}", self.map.name(from), self.map.name(via));
            }
        } else if begun != Some(session) {
            self.post(from, session, Stream::Control, Body::Close, links);
            return Ok(());
        }
        match body {
            Body::Open => self.post(from, session, Stream::Control, Body::Accept, links),
            Body::Beat(heartbeat) => self.hear(from, heartbeat, now),
            Body::Message(message) => self.events.push_back(MeshEvent::Message(from, message)),
            Body::Accept | Body::Close => {}
        }
        Ok(())
    }

    fn relay(
        &mut self,
        Envelope { from, to, session: number, body, .. }: Envelope,
        stream: Stream,
        links: &mut Links,
    ) {
        let (pair, is_member) = ((from.min(to), from.max(to)), |id| self.map.member(id).is_some());
        if body == Body::Open && is_member(from) && is_member(to) {
            self.end_circuit(pair, links);
            self.circuits.insert(pair, number);
        }
        let backlog = self.link(to).and_then(|link| links.backlog_bytes(link, stream));
        match self.circuits.get(&pair) == Some(&number) {
            true if body == Body::Close || backlog.is_none_or(|bytes| bytes >= RELAYED_BYTES) => {
                self.end_circuit(pair, links)
            }
            true => self.post_as((from, to), Session { number, via: to }, stream, body, links),
            false if body == Body::Close => {}
            false => self.post_as(
                (to, from),
                Session { number, via: from },
                Stream::Control,
                Body::Close,
                links,
            ),
        }
    }

    /// Offers a peer with a lower id a session, if it has none or should have one by another way.
    pub(super) fn review_way(&mut self, id: NodeId, now: Moment, links: &mut Links) {
        let cost = |via: NodeId| self.peers.get(&via)?.cost_to(via, id, now);
        let best = || {
            self.peers
                .keys()
                .filter(|&&via| via != id)
                .filter_map(|&via| Some((cost(via)?, via)))
                .min()
        };
        let peer = &self.peers[&id];
        let present = peer.offered.or(peer.session).map(|session| session.via);
        let working = present.filter(|&via| cost(via).is_some());
        let relay = || {
            working.filter(|&via| via != id).and_then(|via| Some((cost(via)?, via))).or_else(best)
        };
        let is_relayed = working.is_some_and(|via| via != id);
        let wanted = match cost(id) {
            Some(direct) if !prefers_relay(direct, || Some(relay()?.0), is_relayed) => Some(id),
            _ => relay().map(|(_, via)| via).or(present).or(peer.wire.as_ref().map(|_| id)),
        };
        let patience = match (present, working) {
            (None, _) if wanted == Some(id) => Default::default(),
            (_, None) => BEATS_OF_PATIENCE * self.timing.heartbeat,
            (_, Some(_)) => 2 * self.timing.election_timeout(),
        };
        let peer = self.peers.get_mut(&id).expect("it was found");
        peer.dissatisfied = (wanted != present).then(|| peer.dissatisfied.unwrap_or(now));
        let Some(via) = wanted
            .filter(|_| peer.dissatisfied.take_if(|since| now - *since >= patience).is_some())
        else {
            return;
        };
        self.last_session = self.last_session.wrapping_add(1);
        let offer = Session { number: self.last_session, via };
        if let Some(withdrawn) = peer.offered.replace(offer) {
            self.post(id, withdrawn, Stream::Control, Body::Close, links);
        }
        self.post(id, offer, Stream::Control, Body::Open, links);
    }
}
