//! The mesh: a direct link to each other node, the heartbeats that show which nodes are up, and a peer
//! session with each, which is a connection that loses no message while it lasts. A third node relays a
//! session while the direct link is down or clearly worse.
//!
//! [`Mesh`] routes between four parts: the direct links, liveness, the peer sessions and the relay.
//! The node gives it the events of node links, and must drain [`Mesh::poll_event`] afterwards.
//!
//! A peer is trusted while its heartbeats show it to be up, and is otherwise suspected.

mod direct_links;
mod event;
mod frame;
mod link_meter;
mod liveness;
mod message;
mod relay;
mod seeds;
mod sessions;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tidings_protocol::access::NodeClaim;
use tidings_protocol::wire::{LinkId, Links, Stream, decode};
use tidings_protocol::{
    ClusterMap, LogLimiter, Moment, NodeId, NodePublicKey, REMOVED, Signers, Transport,
};

use self::direct_links::{DirectLinks, REPLACED, SessionRoute};
pub use self::event::MeshEvent;
pub use self::frame::PeerFrame;
use self::frame::{Body, Envelope};
pub use self::liveness::Liveness;
pub use self::message::{Fullness, Heartbeat, PeerMessage, StatusReport};
use self::relay::Relay;
use self::seeds::Seeds;
use self::sessions::PeerSessions;
use crate::base::{NodeConfig, is_majority};

/// This node's connections to all other nodes.
pub struct Mesh {
    me: NodeId,
    own_key: NodePublicKey,
    map: Arc<ClusterMap>,
    heartbeat_interval: Duration,
    /// Whether a member has said that this node has been removed.
    was_told_removed: bool,
    refusal_log: LogLimiter,
    seeds: Seeds,
    heartbeat_at: Moment,
    direct: DirectLinks,
    liveness: Liveness,
    sessions: PeerSessions,
    relay: Relay,
    /// Holds the events of one call at most, since the node drains it after each.
    events: VecDeque<MeshEvent>,
}

impl Mesh {
    /// The mesh knows no peers until [`set_map`](Self::set_map) is first called.
    pub fn new(config: &NodeConfig, now: Moment) -> Self {
        let NodeConfig { me, timing, .. } = *config;
        Self {
            me,
            own_key: config.key.public(),
            map: config.map.clone(),
            was_told_removed: false,
            refusal_log: LogLimiter::default(),
            seeds: Seeds::new(&config.peers, now),
            heartbeat_interval: timing.heartbeat,
            heartbeat_at: now,
            direct: DirectLinks::new(me, timing, now),
            liveness: Liveness::new(me, timing),
            sessions: PeerSessions::new(me, timing, config.short_incarnation()),
            relay: Relay::default(),
            events: VecDeque::new(),
        }
    }

    /// Starts to dial and watch new members, and ends the peer sessions and links with removed ones.
    pub fn set_map(&mut self, map: Arc<ClusterMap>, now: Moment, links: &mut Links) {
        self.liveness.set_map(&map, now);
        for removed in self.direct.set_map(&map, now) {
            self.sessions.end_if(removed, |_| true, &self.direct, &mut self.events, links);
            if let Some(link) = self.direct.link_to(removed) {
                links.close(link, REMOVED);
            }
        }
        self.map = map;
    }

    /// The keys that count, by the newest map.
    pub fn signers(&self) -> Signers<'_> {
        Signers { map: &self.map, me: self.me, own_key: self.own_key }
    }

    /// Whether a member has said that this node has been removed. It is sent no map that shows this, since
    /// a map holds the cluster's issuing keys.
    pub fn was_told_removed(&self) -> bool {
        self.was_told_removed
    }

    /// The transport of each open link to a member.
    pub fn transports(&self) -> impl Iterator<Item = (NodeId, Transport)> {
        self.direct.transports()
    }

    pub fn poll_event(&mut self) -> Option<MeshEvent> {
        self.events.pop_front()
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    /// Whether `link` is open to a node, or is being dialled.
    pub fn owns(&self, link: LinkId) -> bool {
        self.direct.owns(link)
    }

    /// Which peers are up, and what each last reported.
    pub fn liveness(&self) -> &Liveness {
        &self.liveness
    }

    /// A peer's last heartbeat, if the peer is trusted and has a peer session with this node.
    pub fn heartbeat_if_reachable(&self, id: NodeId) -> Option<&Heartbeat> {
        self.sessions.route_to(id)?;
        self.liveness.trusted_heartbeat(id)
    }

    /// Whether enough of the stores are up, as this node sees them, for the lanes to commit.
    pub fn has_store_majority(&self) -> bool {
        let is_up = |id| self.liveness.is_up(id);
        let replica_sets = self.map.placement.replica_sets();
        replica_sets.iter().any(|replica_set| is_majority(replica_set.lane_voters(), is_up))
    }

    /// The trusted peers that have dialled this node, but do not answer at their own addresses.
    pub fn undialable(&self) -> impl Iterator<Item = NodeId> {
        self.direct.undialable().filter(|&id| self.liveness.is_up(id))
    }

    /// The peers that have no link for a cause that will last, such as a name or a key, each with it.
    pub fn link_errors(&self) -> impl Iterator<Item = (NodeId, &str)> {
        self.direct.link_errors()
    }

    /// Whether every peer with a working direct link has confirmed a heartbeat that was sent at `sent` or
    /// later.
    pub fn has_delivered_heartbeat(&self, sent: Moment, now: Moment) -> bool {
        self.direct.all_have_echoed(sent, now)
    }

    /// The expected round trip of the peer session with `id`, allowing for loss.
    pub fn session_cost(&self, id: NodeId, now: Moment) -> Option<Duration> {
        self.direct.route_cost(self.sessions.route_to(id)?.via, id, now)
    }

    /// The direct link by which the peer session with `id` leaves this node.
    pub fn session_link(&self, id: NodeId) -> Option<LinkId> {
        self.direct.link_to(self.sessions.route_to(id)?.via)
    }

    /// The peers that are reached through a relay, each with that relay.
    pub fn relayed_peers(&self) -> impl Iterator<Item = (NodeId, NodeId)> {
        self.sessions.relayed().map(|(id, route)| (id, route.via))
    }

    /// How many heartbeats have been sent on direct links since the node started.
    pub fn heartbeats_sent(&self) -> u64 {
        self.direct.heartbeats_sent()
    }

    /// Sends a message in the peer session with `to`. With no session the message is dropped, just
    /// as a message in flight would be when a session ends.
    pub fn send(&self, to: NodeId, stream: Stream, message: PeerMessage, links: &mut Links) {
        if let Some(route) = self.sessions.route_to(to) {
            self.direct.send_envelope((self.me, to), route, stream, Body::Message(message), links);
        }
    }

    /// Takes a new link to a node, or closes it if that is no member or the link is not wanted.
    pub fn handle_opened(
        &mut self,
        (link, transport): (LinkId, Transport),
        claim: &NodeClaim,
        now: Moment,
        links: &mut Links,
    ) {
        let id = claim.id;
        if let Err(reason) = self.signers().check_node(claim) {
            if let Some(left_out) = self.refusal_log.admit(now) {
                tracing::warn!("refused a link with {}: {reason}{left_out}", self.map.name(id));
            }
            links.close(link, reason);
            return;
        }
        let is_at_seed = self.seeds.owns(link) && id != self.me;
        if !is_at_seed && !self.direct.is_expected(link, id) {
            links.close(link, format!("node {id} is not expected at that end of this link"));
            return;
        }
        self.liveness.watch(id, now);
        if let Err(reason) = self.direct.vet_new_link(link, id, &self.map, now) {
            links.close(link, reason);
            return;
        }
        if let Some(old) = self.direct.link_to(id) {
            links.close(old, REPLACED);
            self.handle_closed(old, REPLACED, now, links);
        }
        self.direct.insert((link, transport), id, &self.map, now, links);
        self.heartbeat_at = now;
    }

    /// Ends every peer session that used a closed link. Ignores a link that is not a node's.
    pub fn handle_closed(&mut self, link: LinkId, reason: &str, now: Moment, links: &mut Links) {
        self.seeds.handle_closed(link, reason, now);
        if let Some(peer) = self.direct.handle_closed(link, reason, &self.map, now) {
            // This node closes the links of removed peers with the same words.
            self.was_told_removed |= reason == REMOVED && !self.map.has_removed(peer);
            self.sessions.end_all_via(peer, &self.direct, &mut self.events, links);
            self.relay.end_sessions_of(peer, &self.direct, links);
        }
    }

    /// Takes a frame from a link that the mesh [`owns`](Self::owns). An error describes a frame that
    /// no correct node would send, and the caller should close the link.
    pub fn handle_frame(
        &mut self,
        link: LinkId,
        frame: &Bytes,
        now: Moment,
        links: &mut Links,
    ) -> Result<(), &'static str> {
        let Some(from) = self.direct.sender_on(link) else { return Ok(()) };
        match decode(frame).map_err(|_| "a frame is malformed")? {
            PeerFrame::Heartbeat(heartbeat, probe, map_version) => {
                self.direct.handle_probe(from, probe, map_version, now);
                // A relayed peer is judged by the heartbeats that come the way its messages do.
                if self.sessions.route_to(from).is_none_or(|route| route.via == from) {
                    self.handle_heartbeat(from, heartbeat, now);
                }
            }
            PeerFrame::WorkingLinks(onward) => self.direct.set_onward_links(from, onward),
            PeerFrame::Map(map) => self.events.push_back(MeshEvent::Map(*map)),
            PeerFrame::Session(envelope) => self.handle_envelope(from, envelope, now, links)?,
        }
        Ok(())
    }

    /// Delivers or relays an envelope that came on the direct link from `via`.
    fn handle_envelope(
        &mut self,
        via: NodeId,
        envelope: Envelope,
        now: Moment,
        links: &mut Links,
    ) -> Result<(), &'static str> {
        let stream = Stream::from_number(envelope.stream).ok_or("a frame names no stream")?;
        if envelope.to != self.me {
            if envelope.from != via {
                return Err("a frame is relayed twice");
            }
            self.relay.forward(envelope, stream, &self.map, &self.direct, links);
            return Ok(());
        }
        let Envelope { from, session_number, body, .. } = envelope;
        let sender = (from, SessionRoute { number: session_number, via });
        if self.sessions.receive(sender, &body, &self.map, &self.direct, &mut self.events, links) {
            match body {
                Body::Heartbeat(heartbeat) => self.handle_heartbeat(from, heartbeat, now),
                Body::Message(message) => self.events.push_back(MeshEvent::Message(from, message)),
                Body::Open | Body::Accept | Body::Close => {}
            }
        }
        Ok(())
    }

    /// Records a member's heartbeat, and passes its clock readings to the node. A non-member's is
    /// ignored.
    fn handle_heartbeat(&mut self, peer: NodeId, heartbeat: Heartbeat, now: Moment) {
        if self.liveness.record(peer, heartbeat, now) {
            let Heartbeat { wall, time_if_ahead, .. } = heartbeat;
            self.events.push_back(MeshEvent::ClockReading { peer, wall, time_if_ahead });
        }
    }

    /// Takes `stall`, a time during which this node itself was not running, off the silence of each peer
    /// and link.
    pub fn discount_stall(&mut self, stall: Duration, now: Moment) {
        self.liveness.discount_stall(stall, now);
        self.direct.discount_stall(stall, now);
    }

    pub fn deadline(&self) -> Moment {
        self.heartbeat_at.min(self.liveness.deadline()).min(self.direct.deadline())
    }

    pub fn is_heartbeat_due(&self, now: Moment) -> bool {
        now >= self.heartbeat_at
    }

    /// Dials each peer that is due to be dialled.
    pub fn dial_due(&mut self, now: Moment, links: &mut Links) {
        self.direct.dial_due(now, links);
        if self.direct.lacks_a_link() {
            self.seeds.dial_due(now, links);
        }
    }

    /// Sends `heartbeat` to every peer, closes silent links, and reviews the route of each session.
    pub fn send_heartbeats(&mut self, heartbeat: Heartbeat, now: Moment, links: &mut Links) {
        self.heartbeat_at = now + self.heartbeat_interval;
        self.forget_departed_peers();
        self.direct.send_heartbeats(heartbeat, &self.map, now, links);
        for (id, route) in self.sessions.relayed() {
            let body = Body::Heartbeat(heartbeat);
            self.direct.send_envelope((self.me, id), route, Stream::Control, body, links);
        }
        for id in self.direct.member_ids().take_while(|&id| id < self.me) {
            self.sessions.review_route(id, now, &self.direct, links);
        }
    }

    /// Drops the state of each node that is not on the map, once its link has closed and the
    /// replicas have been told to suspect it.
    fn forget_departed_peers(&mut self) {
        for id in self.direct.unlinked_non_members() {
            if !self.liveness.is_up(id) {
                self.direct.forget(id);
                self.liveness.forget(id);
                self.sessions.forget(id);
            }
        }
    }

    /// The next peer that has moved between trusted and suspected, and whether it is now suspected.
    pub fn poll_suspicion(&mut self, now: Moment) -> Option<(NodeId, bool)> {
        self.liveness.poll_change(&self.map, now)
    }
}
