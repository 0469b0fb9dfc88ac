//! Owns the direct link to each other node: dialling it, measuring it, and sending frames on it.
//! [`Mesh`](super::Mesh) calls it, and peer sessions and the relay send through it.
//!
//! Each pair of nodes has at most one open link. The node with the higher id dials, since it joined
//! later and so has always heard of the other.
//!
//! A peer session is the lossless connection on which two nodes exchange messages. Its frames, called
//! envelopes, go by their direct link, or by the links to and from a third node, the relay. "The map" is
//! the cluster map, which lists the members.

use std::collections::BTreeMap;

use std::time::Duration;

use tidings_protocol::planted::Bug;
use tidings_protocol::wire::{Hello, LinkId, Links, Stream};
use tidings_protocol::{Address, ClusterMap, LogLimiter, Moment, NodeId, Transport};
use tidings_replication::Timing;

use super::frame::{Body, Envelope, PeerFrame};
use super::link_meter::{LinkMeter, LinkQuality, Probe};
use super::message::Heartbeat;

/// How long the node with the higher id waits before it dials again.
const REDIAL_PAUSE: Duration = Duration::from_millis(50);
/// The node with the lower id dials too after this long. It may have been removed from the cluster,
/// in which case nobody would dial it, and it must find that out.
const REVERSE_DIAL_PAUSE: Duration = Duration::from_secs(1);
/// Link qualities are sent to peers this often, and whenever a link begins or ceases to work.
const SHARE_QUALITY_EVERY: Duration = Duration::from_secs(1);

/// The reasons for closing one of two links to a peer, as when both nodes have dialled at once.
const SECOND_LINK: &str = "there is a link already";
pub const REPLACED: &str = "a newer link replaces it";
/// A dial that fails with one of these words in its reason will go on failing until an operator acts.
const LASTING_CAUSES: [&str; 5] =
    ["certificate", "cluster", "version", "does not resolve", "not expected"];

/// The number of a peer session, and the direct link that the session's envelopes leave by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionRoute {
    pub number: u32,
    /// The node at the other end of that link: the session's peer itself, or a relay.
    pub via: NodeId,
}

/// The state of the direct link to one peer.
#[derive(Debug)]
struct Peer {
    /// `None` for a node that is not on the map: it is newer than the map, or has been removed.
    address: Option<Address>,
    open: Option<OpenLink>,
    /// The link that this node has dialled, until it opens or fails.
    dialling: Option<LinkId>,
    /// Whether the peer has moved since that dial began, so that its failure shows nothing.
    is_dialling_old_address: bool,
    dial_at: Moment,
    /// Whether the peer answers at its address, if that has been tried. A link that the peer
    /// dialled does not show this.
    can_be_dialled: Option<bool>,
    /// Why the last dial failed, if no link has been heard from since.
    link_error: Option<String>,
}

impl Peer {
    const UNKNOWN: Self = Self {
        address: None,
        open: None,
        dialling: None,
        is_dialling_old_address: false,
        dial_at: Moment::NEVER,
        can_be_dialled: None,
        link_error: None,
    };
}

#[derive(Debug)]
struct OpenLink {
    link: LinkId,
    transport: Transport,
    /// Whether a heartbeat has come, which shows that the peer has accepted the link too.
    is_accepted: bool,
    meter: LinkMeter,
    /// When the link is closed unless a heartbeat arrives first. The transport would wait much longer.
    give_up_at: Moment,
    /// The version of the newest map that the peer has or was sent.
    map_version: u64,
    /// The peer's own working links, by which it could relay for this node, in the order of their ids.
    onward_links: Vec<(NodeId, LinkQuality)>,
}

/// The direct links from this node to all others.
pub struct DirectLinks {
    me: NodeId,
    timing: Timing,
    peers: BTreeMap<NodeId, Peer>,
    /// The peer of each link that is open or being dialled.
    by_link: BTreeMap<LinkId, NodeId>,
    /// The peers whose links worked when link qualities were last sent.
    last_shared: Vec<NodeId>,
    share_quality_at: Moment,
    /// When peers that lack the newest map are sent it. Most have it from the coordinator by then.
    gossip_map_at: Moment,
    heartbeats_sent: u64,
    log_limiter: LogLimiter,
}

impl DirectLinks {
    pub fn new(me: NodeId, timing: Timing, now: Moment) -> Self {
        Self {
            me,
            timing,
            peers: BTreeMap::new(),
            by_link: BTreeMap::new(),
            last_shared: Vec::new(),
            share_quality_at: Moment::default(),
            gossip_map_at: now,
            heartbeats_sent: 0,
            log_limiter: LogLimiter::default(),
        }
    }

    /// Schedules a dial to each member that is new or has moved, and stops dialling removed ones. Returns the known
    /// peers that `map` has removed.
    pub fn set_map(&mut self, map: &ClusterMap, now: Moment) -> Vec<NodeId> {
        for member in map.members.iter().filter(|member| member.id != self.me) {
            let peer = self.peers.entry(member.id).or_insert(Peer::UNKNOWN);
            let is_stale = peer.address.is_some() && Bug::StaleAddress.is_planted();
            if peer.address.as_ref() != Some(&member.address) && !is_stale {
                if peer.address.replace(member.address.clone()).is_some() {
                    peer.can_be_dialled = None;
                    peer.is_dialling_old_address = peer.dialling.is_some();
                }
                peer.dial_at = if member.id < self.me { now } else { now + REVERSE_DIAL_PAUSE };
            }
        }
        let mut removed = Vec::new();
        for (&id, peer) in &mut self.peers {
            if map.has_removed(id) {
                peer.address = None;
                peer.dial_at = Moment::NEVER;
                removed.push(id);
            }
        }
        self.gossip_map_at = now + 2 * self.timing.heartbeat;
        removed
    }

    /// The known peers that are not on the map and have no open link.
    pub fn unlinked_non_members(&self) -> Vec<NodeId> {
        let is_unused = |peer: &Peer| peer.address.is_none() && peer.open.is_none();
        self.peers.iter().filter(|(_, peer)| is_unused(peer)).map(|(&id, _)| id).collect()
    }

    pub fn forget(&mut self, id: NodeId) {
        self.peers.remove(&id);
    }

    /// Whether `link` is open to a node, or is being dialled.
    pub fn owns(&self, link: LinkId) -> bool {
        self.by_link.contains_key(&link)
    }

    /// Whether `id` is another node that is on the cluster map.
    pub fn is_member(&self, id: NodeId) -> bool {
        self.peers.get(&id).is_some_and(|peer| peer.address.is_some())
    }

    /// The other members of the cluster, in the order of their ids.
    pub fn member_ids(&self) -> impl Iterator<Item = NodeId> {
        self.members().map(|(id, _)| id)
    }

    fn members(&self) -> impl Iterator<Item = (NodeId, &Peer)> {
        self.peers.iter().filter(|(_, peer)| peer.address.is_some()).map(|(&id, peer)| (id, peer))
    }

    /// The members that have dialled this node, but do not answer at their own addresses.
    pub fn undialable(&self) -> impl Iterator<Item = NodeId> {
        self.members().filter(|(_, peer)| peer.can_be_dialled == Some(false)).map(|(id, _)| id)
    }

    /// Whether some other member has no open link.
    pub fn lacks_a_link(&self) -> bool {
        self.members().any(|(_, peer)| peer.open.is_none())
    }

    /// The transport of each open link.
    pub fn transports(&self) -> impl Iterator<Item = (NodeId, Transport)> {
        self.members().filter_map(|(id, peer)| Some((id, peer.open.as_ref()?.transport)))
    }

    /// The members that have no link for a cause that will last, such as a name or a key, each with it.
    pub fn link_errors(&self) -> impl Iterator<Item = (NodeId, &str)> {
        self.members()
            .filter(|(_, peer)| !peer.open.as_ref().is_some_and(|open| open.is_accepted))
            .filter_map(|(id, peer)| Some((id, peer.link_error.as_deref()?)))
            .filter(|(_, error)| LASTING_CAUSES.iter().any(|cause| error.contains(cause)))
    }

    /// The open link to a peer, if there is one.
    pub fn link_to(&self, id: NodeId) -> Option<LinkId> {
        Some(self.peers.get(&id)?.open.as_ref()?.link)
    }

    /// The peer at the other end of `link`, or `None` unless `link` is that peer's open link.
    pub fn sender_on(&self, link: LinkId) -> Option<NodeId> {
        let id = self.by_link[&link];
        // A link that is being closed can outlast its peer, if the peer has been removed.
        let peer = self.peers.get(&id)?;
        (peer.open.as_ref()?.link == link).then_some(id)
    }

    /// The cost, as a round trip adjusted for loss, of reaching `target` by the link to `via`, which is
    /// `target` itself or a relay. Returns `None` if a link on that route does not work.
    pub fn route_cost(&self, via: NodeId, target: NodeId, now: Moment) -> Option<Duration> {
        let peer = self.peers.get(&via).filter(|peer| peer.address.is_some())?;
        let open = peer.open.as_ref()?;
        let first_hop = open.meter.quality(now)?.cost();
        if via == target {
            return Some(first_hop);
        }
        let index = open.onward_links.binary_search_by_key(&target, |&(id, _)| id).ok()?;
        Some(first_hop + open.onward_links[index].1.cost())
    }

    /// The cost of the cheapest working route to `target` through another node, and that node.
    pub fn cheapest_relay(&self, target: NodeId, now: Moment) -> Option<(Duration, NodeId)> {
        let relays = self.peers.keys().filter(|&&via| via != target);
        relays.filter_map(|&via| Some((self.route_cost(via, target, now)?, via))).min()
    }

    /// Whether the peer on every working link has confirmed a heartbeat that was sent at `sent` or later.
    pub fn all_have_echoed(&self, sent: Moment, now: Moment) -> bool {
        let mut open_links = self.peers.values().filter_map(|peer| peer.open.as_ref());
        !open_links.any(|open| open.meter.awaits_echo(sent, now))
    }

    pub fn heartbeats_sent(&self) -> u64 {
        self.heartbeats_sent
    }

    /// When a peer with no open link is next to be dialled.
    pub fn deadline(&self) -> Moment {
        let unlinked = self.peers.values().filter(|peer| peer.open.is_none());
        unlinked.map(|peer| peer.dial_at).fold(Moment::NEVER, Moment::min)
    }

    /// Dials each peer that is due. A peer with a higher id is dialled even while the link that it
    /// dialled is open, until it has answered once. That checks the peer's advertised address.
    pub fn dial_due(&mut self, now: Moment, links: &mut Links) {
        for (&id, peer) in &mut self.peers {
            let address_is_unproven = id > self.me && peer.can_be_dialled != Some(true);
            let is_due = now >= peer.dial_at && (peer.open.is_none() || address_is_unproven);
            if !is_due {
                continue;
            }
            peer.dial_at = Moment::NEVER;
            if let (Some(address), None) = (&peer.address, peer.dialling) {
                let link = links.dial(address.clone());
                peer.is_dialling_old_address = false;
                peer.dialling = Some(link);
                self.by_link.insert(link, id);
            }
        }
    }

    /// Whether the node `id` may be at the other end of `link`. It may not if it is this node, or
    /// if this node dialled somebody else.
    pub fn is_expected(&self, link: LinkId, id: NodeId) -> bool {
        id != self.me && (!is_outgoing(link) || self.by_link.get(&link) == Some(&id))
    }

    /// Decides whether a link that has just opened should become the link to `id`. An error is the
    /// reason to close the new link with.
    pub fn vet_new_link(
        &mut self,
        link: LinkId,
        id: NodeId,
        map: &ClusterMap,
        now: Moment,
    ) -> Result<(), String> {
        let peer = self.peers.entry(id).or_insert(Peer::UNKNOWN);
        if peer.dialling == Some(link) {
            peer.can_be_dialled = Some(true);
        }
        let Some(old) = &peer.open else { return Ok(()) };
        // A node dials again only once it has lost its link, and by then that link is silent.
        let last_heard = old.give_up_at - self.timing.election_timeout();
        let peer_dialled_twice = !is_outgoing(link) && id > self.me && !is_outgoing(old.link);
        if peer_dialled_twice && now - last_heard < 2 * self.timing.heartbeat {
            return Err(format!("another process is running as {}", map.name(id)));
        }
        // If both nodes have dialled, both keep the link that the higher id dialled. If this node has
        // dialled twice, once at an address from `--peer`, it keeps the first link.
        let lower_id_dialled = is_outgoing(link) == (self.me < id);
        if lower_id_dialled || (is_outgoing(link) && is_outgoing(old.link)) {
            return Err(SECOND_LINK.into());
        }
        Ok(())
    }

    /// Makes `link` the open link to `id`, and sends the map on it.
    pub fn insert(
        &mut self,
        (link, transport): (LinkId, Transport),
        id: NodeId,
        map: &ClusterMap,
        now: Moment,
        links: &mut Links,
    ) {
        let peer = self.peers.entry(id).or_insert(Peer::UNKNOWN);
        peer.open = Some(OpenLink {
            link,
            transport,
            is_accepted: false,
            meter: LinkMeter::new(self.timing, now),
            give_up_at: now + self.timing.election_timeout(),
            map_version: map.version,
            onward_links: Vec::new(),
        });
        if peer.dialling == Some(link) {
            peer.dialling = None;
        }
        self.by_link.insert(link, id);
        links.send(link, Stream::Control, PeerFrame::Map(Box::new(map.clone())));
        self.share_quality_at = now;
    }

    /// Forgets a closed link and schedules the next dial. Returns the peer if its open link is
    /// thereby lost, and `None` for a failed dial or a link that is not a node's.
    pub fn handle_closed(
        &mut self,
        link: LinkId,
        reason: &str,
        map: &ClusterMap,
        now: Moment,
    ) -> Option<NodeId> {
        let id = self.by_link.remove(&link)?;
        let peer = self.peers.get_mut(&id)?;
        if peer.address.is_some() {
            peer.dial_at = now + if id < self.me { REDIAL_PAUSE } else { REVERSE_DIAL_PAUSE };
        }
        let reason = &reason.replace(char::is_control, " ");
        let lost = if peer.dialling == Some(link) { None } else { peer.open.take() };
        if lost.as_ref().is_some_and(|open| open.is_accepted) {
            if let Some(left_out) = self.log_limiter.admit(now) {
                tracing::info!("the link to {} closed: {reason}{left_out}", map.name(id));
            }
            return Some(id);
        }
        if lost.is_none() {
            peer.dialling = None;
            if peer.can_be_dialled.is_none() && peer.open.is_some() && !peer.is_dialling_old_address
            {
                peer.can_be_dialled = Some(false);
            }
        }
        let error = reason.trim_start_matches(Hello::DENIED);
        if let (Some(address), None) = (&peer.address, &peer.open)
            && ![SECOND_LINK, REPLACED].contains(&error)
            && peer.link_error.replace(error.to_owned()).as_deref() != Some(error)
            && let Some(left_out) = self.log_limiter.admit(now)
        {
            tracing::warn!("cannot link to {} at {address}: {error}{left_out}", map.name(id));
        }
        lost.map(|_| id)
    }

    /// Takes what came with a heartbeat on the link to `from`: the timestamps that measure the link, and
    /// the version of the peer's map. Puts off closing the link for silence.
    pub fn handle_probe(&mut self, from: NodeId, probe: Probe, map_version: u64, now: Moment) {
        let give_up_at = now + self.timing.election_timeout();
        if let Some(Peer { open: Some(open), link_error, .. }) = self.peers.get_mut(&from) {
            *link_error = None;
            open.is_accepted = true;
            open.meter.handle_probe(probe, now);
            open.give_up_at = give_up_at;
            open.map_version = open.map_version.max(map_version);
        }
    }

    /// Records which nodes `from` can relay to, and at what cost.
    pub fn set_onward_links(&mut self, from: NodeId, onward_links: Vec<(NodeId, LinkQuality)>) {
        if let Some(open) = self.open_link_mut(from) {
            open.onward_links = onward_links;
        }
    }

    fn open_link_mut(&mut self, id: NodeId) -> Option<&mut OpenLink> {
        self.peers.get_mut(&id)?.open.as_mut()
    }

    /// Extends each link's timeouts by `stall`, a time during which this node itself was not running.
    pub fn discount_stall(&mut self, stall: Duration, now: Moment) {
        for open in self.peers.values_mut().filter_map(|peer| peer.open.as_mut()) {
            open.meter.discount_stall(stall, now);
            open.give_up_at = open.give_up_at + stall;
        }
    }

    /// Sends `heartbeat` on every open link, with link qualities and the map where those are due.
    /// Closes the links that have been silent for too long.
    pub fn send_heartbeats(
        &mut self,
        heartbeat: Heartbeat,
        map: &ClusterMap,
        now: Moment,
        links: &mut Links,
    ) {
        let working: Vec<_> = self
            .members()
            .filter_map(|(id, peer)| Some((id, peer.open.as_ref()?.meter.quality(now)?)))
            .collect();
        let working_ids = || working.iter().map(|&(id, _)| id);
        let shares_quality =
            now >= self.share_quality_at || !working_ids().eq(self.last_shared.iter().copied());
        if shares_quality {
            self.last_shared = working_ids().collect();
            self.share_quality_at = now + SHARE_QUALITY_EVERY;
        }
        for open in self.peers.values_mut().filter_map(|peer| peer.open.as_mut()) {
            let mut send = |frame| links.send(open.link, Stream::Control, frame);
            send(PeerFrame::Heartbeat(heartbeat, open.meter.probe(now), map.version));
            self.heartbeats_sent += 1;
            if shares_quality {
                send(PeerFrame::WorkingLinks(working.clone()));
            }
            if now >= self.gossip_map_at && open.map_version < map.version {
                send(PeerFrame::Map(Box::new(map.clone())));
                open.map_version = map.version;
            }
            if now >= open.give_up_at {
                links.close(open.link, "it fell silent");
            }
        }
    }

    /// Sends `body` in the peer session between `from` and `to`, on the link to `route.via`. If that
    /// link is not open, the body is dropped.
    pub fn send_envelope(
        &self,
        (from, to): (NodeId, NodeId),
        route: SessionRoute,
        stream: Stream,
        body: Body,
        links: &mut Links,
    ) {
        if let Some(link) = self.link_to(route.via) {
            let envelope =
                Envelope { from, to, session_number: route.number, stream: stream.number(), body };
            links.send(link, stream, PeerFrame::Session(envelope));
        }
    }
}

/// Whether this node dialled `link`.
fn is_outgoing(link: LinkId) -> bool {
    matches!(link, LinkId::Dialled(_))
}
