//! The mesh: one link to each other node, and the heartbeats that show who is alive.

use std::time::Duration;

use tidings_protocol::wire::{LinkId, Links, Stream};
use tidings_protocol::{Member, Moment, NodeId};
use tidings_replication::{Detector, Timing};

use crate::NodeConfig;
use crate::message::{Heartbeat, PeerMessage};

const REDIAL_PAUSE: Duration = Duration::from_millis(50);

#[derive(Debug)]
struct Peer {
    member: Member,
    link: Option<LinkId>,
    /// Of each pair, the node with the lower id dials.
    dialling: Option<LinkId>,
    dial_at: Moment,
    /// When its link is given up, unless it is heard first. QUIC would wait much longer.
    give_up_at: Moment,
    detector: Detector,
    last_heartbeat: Heartbeat,
    suspected: bool,
}

#[derive(Debug)]
pub struct Peers {
    me: NodeId,
    timing: Timing,
    peers: Vec<Peer>,
    heartbeat_at: Moment,
    pub heartbeats_sent: u64,
}

impl Peers {
    pub fn new(config: &NodeConfig, now: Moment) -> Self {
        let peer = |member: &Member| Peer {
            member: member.clone(),
            link: None,
            dialling: None,
            dial_at: if config.me < member.id { now } else { Moment::NEVER },
            give_up_at: Moment::NEVER,
            detector: Detector::new(config.timing),
            last_heartbeat: Heartbeat::default(),
            suspected: true,
        };
        let others = config.founding.members.iter().filter(|member| member.id != config.me);
        let peers: Vec<_> = others.map(peer).collect();
        let heartbeat_at = if peers.is_empty() { Moment::NEVER } else { now };
        Self { me: config.me, timing: config.timing, peers, heartbeat_at, heartbeats_sent: 0 }
    }

    fn peer(&self, id: NodeId) -> Option<&Peer> {
        self.peers.iter().find(|peer| peer.member.id == id)
    }

    pub fn link(&self, id: NodeId) -> Option<LinkId> {
        self.peer(id)?.link
    }

    pub fn at_end_of(&self, link: LinkId) -> Option<NodeId> {
        self.peers.iter().find(|peer| peer.link == Some(link)).map(|peer| peer.member.id)
    }

    pub fn suspects(&self) -> impl Iterator<Item = NodeId> {
        self.peers.iter().filter(|peer| peer.suspected).map(|peer| peer.member.id)
    }

    pub fn trusted(&self) -> impl Iterator<Item = NodeId> {
        self.peers.iter().filter(|peer| !peer.suspected).map(|peer| peer.member.id)
    }

    pub fn has_majority(&self) -> bool {
        1 + self.trusted().count() > self.suspects().count()
    }

    /// The name and last heartbeat of each peer, and whether it is trusted.
    pub fn heartbeats(&self) -> impl Iterator<Item = (&str, &Heartbeat, bool)> {
        self.peers
            .iter()
            .map(|peer| (peer.member.name.as_str(), &peer.last_heartbeat, !peer.suspected))
    }

    /// The load of a peer that is not suspected.
    pub fn clients_of(&self, id: NodeId) -> Option<u32> {
        self.peer(id).filter(|peer| !peer.suspected).map(|peer| peer.last_heartbeat.clients)
    }

    /// Takes the link as the one to `id`, and says whether it replaced another. `None` if the link
    /// was refused.
    pub fn handle_opened(
        &mut self,
        link: LinkId,
        id: NodeId,
        now: Moment,
        links: &mut Links,
    ) -> Option<bool> {
        let is_expected = |peer: &&mut Peer| {
            peer.member.id == id && (peer.dialling == Some(link) || id < self.me && link.0 % 2 == 1)
        };
        let Some(peer) = self.peers.iter_mut().find(is_expected) else {
            links.close(link, format!("node {id} is not expected at that end of this link"));
            return None;
        };
        (peer.dialling, peer.give_up_at) = (None, now + self.timing.election_timeout());
        self.heartbeat_at = now;
        let old = peer.link.replace(link);
        old.inspect(|&old| links.close(old, "a newer link replaces it"));
        Some(old.is_some())
    }

    /// Returns the peer whose open link it was.
    pub fn handle_closed(&mut self, link: LinkId, reason: &str, now: Moment) -> Option<NodeId> {
        let peer = self.peers.iter_mut().find(|peer| peer.link.or(peer.dialling) == Some(link))?;
        if self.me < peer.member.id {
            peer.dial_at = now + REDIAL_PAUSE;
        }
        (peer.dialling, peer.give_up_at) = (None, Moment::NEVER);
        if peer.link.take().is_none() {
            tracing::debug!("cannot reach {}: {reason}", peer.member.name);
            return None;
        }
        tracing::info!("the link to {} closed: {reason}", peer.member.name);
        Some(peer.member.id)
    }

    pub fn handle_heartbeat(&mut self, from: NodeId, heartbeat: Heartbeat, now: Moment) {
        for peer in self.peers.iter_mut().filter(|peer| peer.member.id == from) {
            peer.detector.heard(now);
            peer.last_heartbeat = heartbeat;
            peer.give_up_at = now + self.timing.election_timeout();
        }
    }

    /// This node was itself not running for that long.
    pub fn discount(&mut self, stalled: Duration, now: Moment) {
        for peer in &mut self.peers {
            peer.detector.discount(stalled, now);
            peer.give_up_at = peer.give_up_at + stalled;
        }
    }

    pub fn deadline(&self) -> Moment {
        let of_peer = |peer: &Peer| {
            let verdict_at =
                if peer.suspected { Moment::NEVER } else { peer.detector.suspect_from() };
            peer.dial_at.min(peer.give_up_at).min(verdict_at)
        };
        self.peers.iter().map(of_peer).fold(self.heartbeat_at, Moment::min)
    }

    /// Dials, gives up silent links, and sends `heartbeat` if one is due.
    pub fn advance(&mut self, now: Moment, heartbeat: Heartbeat, links: &mut Links) {
        let beats = now >= self.heartbeat_at;
        if beats {
            self.heartbeat_at = now + self.timing.heartbeat;
        }
        for peer in &mut self.peers {
            match peer.link {
                Some(link) if now >= peer.give_up_at => links.close(link, "it fell silent"),
                Some(link) if beats => {
                    links.send(link, Stream::Control, PeerMessage::Heartbeat(heartbeat));
                    self.heartbeats_sent += 1;
                }
                None if now >= peer.dial_at => {
                    peer.dial_at = Moment::NEVER;
                    peer.dialling = Some(links.dial(peer.member.address));
                }
                _ => {}
            }
        }
    }

    /// The next peer on which the verdict has changed, and whether it is now suspected.
    pub fn poll_verdict(&mut self, now: Moment) -> Option<(NodeId, bool)> {
        let is_suspect =
            |peer: &Peer| peer.last_heartbeat.stalled || now >= peer.detector.suspect_from();
        let peer = self.peers.iter_mut().find(|peer| is_suspect(peer) != peer.suspected)?;
        peer.suspected = !peer.suspected;
        match (peer.suspected, peer.last_heartbeat.stalled) {
            (true, true) => {
                tracing::warn!("{} reports that its disk has stalled", peer.member.name)
            }
            (true, false) => tracing::warn!("{} has missed its heartbeats", peer.member.name),
            (false, _) => tracing::info!("{} is up", peer.member.name),
        }
        Some((peer.member.id, peer.suspected))
    }
}
