//! Connections as QUIC gives them: streams that are reliable and ordered, that overtake each other,
//! and that stall rather than fail when the other end is gone.
//!
//! Where UDP is blocked, a native connection falls back to TCP. Then it opens later, all its streams share
//! one order, and the kernel resets it when the process at the other end dies.
//!
//! Hosts call `perform`, and the engine calls `handle` with each packet that falls due.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use tidings_protocol::access::{ADMINISTRATOR, CredentialSource, NodeClaim, VerifiedCredential};
use tidings_protocol::wire::{Identity, LinkId, NetAction, NetEvent, Stream};
use tidings_protocol::{Address, NodeId, Transport};

use super::addressing::{Addresses, HTTP_LINK, is_accepted_from};
use super::identities::{claim_of, founder_id, key_of};
use super::paths::{IDLE_TIMEOUT, Path, Paths};
use crate::scenario::{Fault, FaultKind, Scenario};
use crate::timeline::Traffic;
use crate::world::scheduler::{ConnectionEnd, HostId, Packet, Scheduler};

// These four have the same values as in `tidings-transport`.
const WINDOW_BYTES: usize = 4 << 20;
const FIRST_DIAL_RETRY: Duration = Duration::from_millis(60);
const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a dial waits for UDP, before and after it has opened a TCP connection.
const TCP_FALLBACK: Duration = Duration::from_millis(250);

/// A write that has not arrived yet.
#[derive(Debug)]
struct Write {
    due: Duration,
    stream: Stream,
    chunks: Vec<Bytes>,
}

/// The state at one end of a connection.
#[derive(Debug)]
struct Side {
    host: HostId,
    /// Where this end's packets are sent. If the host has moved since, they are lost.
    ip: IpAddr,
    link: LinkId,
    transport: Transport,
    /// Whether the host still has this end.
    is_open: bool,
    /// Whether the host has been told that the connection opened.
    is_connected: bool,
    /// The writes that have not arrived yet, in queues that may overtake each other. See `queue_of`.
    sent: BTreeMap<Stream, VecDeque<Write>>,
    sent_bytes: usize,
    /// The streams whose writers wait for room in the window.
    blocked_streams: Vec<Stream>,
    /// Since when this end's data has failed to get through.
    stalled_since: Option<Duration>,
    /// The reason that the host gave for closing.
    close_reason: Option<String>,
}

impl Side {
    /// An end that its host does not have yet.
    fn new((host, ip): (HostId, IpAddr), link: LinkId, transport: Transport) -> Self {
        Self {
            host,
            ip,
            link,
            transport,
            is_open: false,
            is_connected: false,
            sent: BTreeMap::new(),
            sent_bytes: 0,
            blocked_streams: Vec::new(),
            stalled_since: None,
            close_reason: None,
        }
    }

    /// The queue in which writes to `stream` wait. By QUIC each stream has its own, and by TCP all share one.
    fn queue_of(&self, stream: Stream) -> Stream {
        if self.transport == Transport::Tcp { Stream::Control } else { stream }
    }
}

/// All connections of a run. It turns hosts' actions into packets, and packets into events for hosts.
pub struct Network<'a> {
    paths: Paths<'a>,
    addresses: Addresses,
    /// What each node's certificate proves. A node has none until it has joined, and does not listen until
    /// then.
    claims: Vec<Option<NodeClaim>>,
    /// The certificates of the clients that are not administrators.
    users: BTreeMap<HostId, VerifiedCredential>,
    random: Rng,
    /// Every connection that was ever dialled, as the dialler's side and the listener's.
    connections: Vec<[Side; 2]>,
    /// The end of a connection that each open link of each host stands for.
    open_ends: BTreeMap<(HostId, LinkId), ConnectionEnd>,
    /// For each host, whether it is up and not frozen.
    is_running: Vec<bool>,
    /// Events for hosts. The engine empties the queue after each scheduled event.
    events: VecDeque<(HostId, NetEvent)>,
    traffic: Traffic,
    /// For each host, the protocol flag that nodes see in the ids of its links.
    link_flags: Vec<u64>,
}

// The hosts, and the faults.
impl<'a> Network<'a> {
    /// A network with no hosts yet, on which only the scenario's founders will listen at first.
    pub fn new(scenario: &'a Scenario, random: Rng) -> Self {
        let founders = scenario.founders();
        Self {
            paths: Paths::new(scenario),
            addresses: Addresses::new(scenario),
            claims: (0..scenario.nodes)
                .map(|node| (node < founders).then(|| claim_of(founder_id(node), &key_of(node))))
                .collect(),
            users: BTreeMap::new(),
            random,
            connections: Vec::new(),
            open_ends: BTreeMap::new(),
            is_running: Vec::new(),
            events: VecDeque::new(),
            traffic: Traffic::new(),
            link_flags: Vec::new(),
        }
    }

    /// Adds a host that is not running yet. A client with no `user` is an administrator. `link_flag` is
    /// `MQTT_LINK`, `HTTP_LINK`, or zero for the native protocol.
    pub fn add_host(
        &mut self,
        name: String,
        zone: Option<String>,
        user: Option<VerifiedCredential>,
        link_flag: u64,
    ) -> HostId {
        let host = self.is_running.len();
        self.paths.add_host(name, zone);
        self.is_running.push(false);
        self.link_flags.push(link_flag);
        if let Some(user) = user {
            self.users.insert(host, user);
        }
        host
    }

    pub fn paths(&self) -> &Paths<'a> {
        &self.paths
    }

    pub fn addresses(&self) -> &Addresses {
        &self.addresses
    }

    /// Gives the node a new IP address, which cuts off all its connections.
    pub fn move_node(&mut self, node: HostId) {
        self.addresses.move_node(node);
    }

    /// What the node's certificate proves. `None` until the node has joined.
    pub fn claim(&self, node: HostId) -> Option<&NodeClaim> {
        self.claims[node].as_ref()
    }

    /// The id in the node's certificate. `None` until the node has joined.
    pub fn node_id(&self, node: HostId) -> Option<NodeId> {
        Some(self.claim(node)?.id)
    }

    /// Gives a node that has joined its certificate. From then on the node accepts connections.
    pub fn admit_node(&mut self, node: HostId, claim: NodeClaim) {
        self.claims[node] = Some(claim);
    }

    /// Whether the host has this link, and has not closed it.
    pub fn has_link(&self, host: HostId, link: LinkId) -> bool {
        self.open_ends.contains_key(&(host, link))
    }

    /// Whether a connection between the two hosts is open at both ends.
    pub fn are_linked(&self, host: HostId, other: HostId) -> bool {
        self.ends_of(host).into_iter().any(|end| {
            let far = &self.connections[end.connection][1 - end.side];
            far.host == other && far.is_open
        })
    }

    pub fn signs_in_as_user(&self, host: HostId) -> bool {
        self.users.contains_key(&host)
    }

    pub fn hosts_with_users(&self) -> Vec<HostId> {
        self.users.keys().copied().collect()
    }

    /// Whether the host is up and not frozen.
    pub fn is_running(&self, host: HostId) -> bool {
        self.is_running[host]
    }

    /// Sets whether the host takes packets. A host that thaws gets at once what was sent to it
    /// meanwhile, as if that had waited in its socket.
    pub fn set_running(&mut self, host: HostId, is_running: bool, scheduler: &mut Scheduler) {
        let was_running = std::mem::replace(&mut self.is_running[host], is_running);
        if is_running && !was_running {
            for end in self.ends_of(host) {
                self.retransmit(end.other(), false, scheduler);
            }
        }
    }

    /// Drops the host's connections and its pending events. Only those who have TCP connections to the host
    /// are told, by its kernel.
    pub fn crash(&mut self, host: HostId, scheduler: &mut Scheduler) {
        self.is_running[host] = false;
        for end in self.ends_of(host) {
            self.forget(end, scheduler);
            if self.is_reset_by_kernel(end) {
                self.send_close(end, scheduler);
            }
        }
        self.events.retain(|(receiver, _)| *receiver != host);
    }

    /// Puts the scenario's fault with this index in force.
    pub fn begin_fault(&mut self, index: usize, scheduler: &mut Scheduler) {
        let fault = self.paths.begin_fault(index);
        if fault.kind == FaultKind::Reset {
            self.reset(fault, scheduler);
        }
    }

    pub fn end_fault(&mut self, index: usize) {
        self.paths.end_fault(index);
    }

    /// The next event that a host must be given.
    pub fn poll_event(&mut self) -> Option<(HostId, NetEvent)> {
        self.events.pop_front()
    }

    /// The bytes that nodes have written to each other since the last call.
    pub fn take_traffic(&mut self) -> Traffic {
        std::mem::take(&mut self.traffic)
    }
}

// The connections.
impl Network<'_> {
    fn side(&mut self, end: ConnectionEnd) -> &mut Side {
        &mut self.connections[end.connection][end.side]
    }

    fn path_from(&self, end: ConnectionEnd) -> Path {
        let sides = &self.connections[end.connection];
        self.paths.between(sides[end.side].host, sides[1 - end.side].host)
    }

    /// Whether a packet from this end would reach a running process, or a kernel that resets the connection.
    fn gets_through(&self, end: ConnectionEnd) -> bool {
        let to = &self.connections[end.connection][1 - end.side];
        !self.path_from(end).is_cut
            && to.ip == self.addresses.ip_of(to.host).ip()
            && (self.is_running[to.host] || self.is_reset_by_kernel(end.other()))
    }

    /// Whether this is the end of a TCP connection that its process once had, on a machine that is up.
    fn is_reset_by_kernel(&self, end: ConnectionEnd) -> bool {
        let side = &self.connections[end.connection][end.side];
        side.transport == Transport::Tcp
            && side.is_connected
            && !side.is_open
            && !self.paths.faults_on(side.host).is_unplugged
    }

    fn is_between_nodes(&self, end: ConnectionEnd) -> bool {
        self.connections[end.connection].iter().all(|side| side.host < self.claims.len())
    }

    /// Draws how long one packet from this end takes.
    fn latency(&mut self, end: ConnectionEnd) -> Duration {
        self.path_from(end).draw_latency(&mut self.random)
    }

    /// Carries out a host's action. Returns the response, if there is one at once.
    pub fn perform(
        &mut self,
        host: HostId,
        action: NetAction,
        scheduler: &mut Scheduler,
    ) -> Option<NetEvent> {
        match action {
            NetAction::Dial { link, address } => self.dial(host, link, &address, scheduler),
            NetAction::Write { link, stream, chunks } => {
                let end = *self.open_ends.get(&(host, link))?;
                if self.write(end, stream, chunks, scheduler) {
                    return Some(NetEvent::Written { link, stream });
                }
            }
            NetAction::Close { link, reason } => {
                let end = *self.open_ends.get(&(host, link))?;
                self.close(end, reason, scheduler);
            }
        }
        None
    }

    /// Creates a connection from `host` to the address, and sends the first attempt to open it.
    fn dial(&mut self, host: HostId, link: LinkId, address: &Address, scheduler: &mut Scheduler) {
        let end = self.add_connection(host, link, self.addresses.resolve(address));
        self.open(end);
        let is_tcp = self.side(end).transport == Transport::Tcp;
        let fallback = if is_tcp { TCP_FALLBACK } else { Duration::ZERO };
        scheduler.schedule_packet(fallback + self.latency(end), Packet::Dial(end, 0));
    }

    /// Has `node` accept a connection from a process on `host` that the simulator does not run. That process
    /// proves `claim`, sends `bytes` together with its handshake, and then falls silent. Returns the node's
    /// id for the link.
    pub fn intrude(
        &mut self,
        host: HostId,
        node: HostId,
        claim: NodeClaim,
        bytes: Vec<Bytes>,
    ) -> LinkId {
        let listener = (node, self.addresses.ip_of(node).ip());
        let end = self.add_connection(host, LinkId::Dialled(0), listener).other();
        self.open(end);
        self.announce(end, Identity::Node(claim.into()));
        let link = self.side(end).link;
        self.events
            .push_back((node, NetEvent::Received { link, stream: Stream::Control, chunks: bytes }));
        link
    }

    /// Adds a connection that is open at neither end, and returns the dialler's end.
    fn add_connection(
        &mut self,
        host: HostId,
        link: LinkId,
        listener: (HostId, IpAddr),
    ) -> ConnectionEnd {
        let end = ConnectionEnd { connection: self.connections.len(), side: 0 };
        // The listener's id for the link carries the dialler's protocol flag, so that the node can tell
        // MQTT and HTTP from the native protocol.
        let accepted_link = LinkId::Accepted(end.connection as u64 | self.link_flags[host]);
        // MQTT and HTTP have one stream and never try UDP, so a firewall changes nothing for them.
        let falls_back =
            self.link_flags[host] == 0 && self.paths.between(host, listener.0).is_udp_blocked;
        let transport = if falls_back { Transport::Tcp } else { Transport::Udp };
        let dialler = (host, self.addresses.ip_of(host).ip());
        self.connections.push([
            Side::new(dialler, link, transport),
            Side::new(listener, accepted_link, transport),
        ]);
        end
    }

    /// Gives the end to its host.
    fn open(&mut self, end: ConnectionEnd) {
        let side = self.side(end);
        side.is_open = true;
        let key = (side.host, side.link);
        self.open_ends.insert(key, end);
    }

    /// Sends the chunks. Returns false if the window is now full, so that the writer must wait.
    fn write(
        &mut self,
        end: ConnectionEnd,
        stream: Stream,
        chunks: Vec<Bytes>,
        scheduler: &mut Scheduler,
    ) -> bool {
        let bytes: usize = chunks.iter().map(Bytes::len).sum();
        let sender = self.side(end).host;
        let receiver = self.side(end.other()).host;
        if self.is_between_nodes(end) {
            let class = match stream {
                Stream::Control => 0,
                Stream::Replication => 1,
                _ => 2,
            };
            self.traffic.entry((sender, receiver)).or_default()[class] += bytes as u64;
        }
        // A link carries a gigabyte a second.
        let due = scheduler.now() + self.latency(end) + Duration::from_nanos(bytes as u64);
        let side = self.side(end);
        let queue_id = side.queue_of(stream);
        let queue = side.sent.entry(queue_id).or_default();
        // A write never overtakes an earlier write in its queue.
        let due = queue.back().map_or(due, |earlier| due.max(earlier.due));
        queue.push_back(Write { due, stream, chunks });
        scheduler.schedule_packet(due - scheduler.now(), Packet::Data(end, queue_id));
        side.sent_bytes += bytes;
        let has_room = side.sent_bytes < WINDOW_BYTES;
        if !has_room {
            side.blocked_streams.push(stream);
        }
        has_room
    }

    /// Closes the end at its host's request, and sends the other end a notice.
    fn close(&mut self, end: ConnectionEnd, reason: String, scheduler: &mut Scheduler) {
        self.side(end).close_reason = Some(reason);
        self.forget(end, scheduler);
        self.send_close(end, scheduler);
    }

    fn send_close(&mut self, end: ConnectionEnd, scheduler: &mut Scheduler) {
        let mut wait = self.latency(end);
        let side = self.side(end);
        // A close overtakes neither what was written by TCP, nor an HTTP response, which ends with its
        // connection.
        if side.transport == Transport::Tcp || is_accepted_from(side.link, HTTP_LINK) {
            let last_due =
                side.sent.values().filter_map(VecDeque::back).map(|write| write.due).max();
            wait = wait.max(last_due.unwrap_or_default().saturating_sub(scheduler.now()));
        }
        scheduler.schedule_packet(wait, Packet::Close(end));
    }

    /// Drops the end silently. The other end finds out when it next sends, or when it has been idle
    /// for too long.
    fn forget(&mut self, end: ConnectionEnd, scheduler: &mut Scheduler) {
        let side = self.side(end);
        side.is_open = false;
        let key = (side.host, side.link);
        self.open_ends.remove(&key);
        if self.side(end.other()).is_open {
            scheduler.schedule_packet(IDLE_TIMEOUT, Packet::Timeout(end.other()));
        }
    }

    /// Closes the end, and tells its host.
    fn fail(&mut self, end: ConnectionEnd, reason: &str, scheduler: &mut Scheduler) {
        let &mut Side { host, link, is_open, .. } = self.side(end);
        if is_open {
            self.forget(end, scheduler);
            self.events.push_back((host, NetEvent::Closed { link, reason: reason.to_owned() }));
        }
    }

    /// The host's open connection ends. The range runs from the least `LinkId` to the greatest.
    fn ends_of(&self, host: HostId) -> Vec<ConnectionEnd> {
        self.open_ends
            .range((host, LinkId::Own)..=(host, LinkId::Groups))
            .map(|(_, &end)| end)
            .collect()
    }

    /// Fails both ends of every connection on the fault's paths.
    fn reset(&mut self, fault: &Fault, scheduler: &mut Scheduler) {
        let is_hit = |end: &ConnectionEnd| {
            let [dialler, listener] = &self.connections[end.connection];
            self.paths.is_affected(fault, dialler.host, listener.host)
        };
        let ends: Vec<ConnectionEnd> = self.open_ends.values().copied().filter(is_hit).collect();
        for end in ends {
            self.fail(end, "reset", scheduler);
        }
    }

    /// Handles a packet or a timer that has fallen due.
    pub fn handle(&mut self, packet: Packet, scheduler: &mut Scheduler) {
        match packet {
            Packet::Dial(end, attempt) => self.handle_dial(end, attempt, scheduler),
            Packet::Accepted(end) => self.connect(end),
            Packet::Data(end, _) if self.side(end).stalled_since.is_some() => {}
            Packet::Data(end, stream) if self.gets_through(end) => {
                self.arrive(end, stream, scheduler)
            }
            Packet::Data(end, _) => {
                self.side(end).stalled_since = Some(scheduler.now());
                scheduler.schedule_packet(
                    self.path_from(end).retransmit_after(),
                    Packet::Retransmit(end),
                );
            }
            Packet::Retransmit(end) => self.retransmit(end, true, scheduler),
            Packet::Close(end) if self.gets_through(end) => {
                let reason = self.side(end).close_reason.clone();
                // A node knows who has closed its link, since a reason can only follow the handshake.
                if reason.is_some() && self.is_between_nodes(end) {
                    self.connect(end.other());
                }
                self.fail(end.other(), reason.as_deref().unwrap_or("reset"), scheduler)
            }
            Packet::Close(_) => {}
            Packet::Timeout(end) => self.fail(end, "timed out", scheduler),
        }
    }

    /// Accepts the connection if the listener is in reach, or else schedules a retry or the
    /// timeout.
    fn handle_dial(&mut self, end: ConnectionEnd, attempt: u32, scheduler: &mut Scheduler) {
        if !self.side(end).is_open {
            return;
        }
        let listens = self.claims[self.connections[end.connection][1].host].is_some();
        if listens && self.gets_through(end) && self.gets_through(end.other()) {
            self.open(end.other());
            self.connect(end.other());
            scheduler.schedule_packet(self.latency(end.other()), Packet::Accepted(end));
            return;
        }
        // The pause doubles with each attempt.
        let spent = FIRST_DIAL_RETRY * ((1 << attempt) - 1);
        let pause = FIRST_DIAL_RETRY * (1 << attempt);
        if spent + pause < DIAL_TIMEOUT {
            scheduler.schedule_packet(pause, Packet::Dial(end, attempt + 1));
        } else {
            scheduler.schedule_packet(DIAL_TIMEOUT - spent, Packet::Timeout(end));
        }
    }

    /// Tells the end's host that the connection has opened, unless the host has been told.
    fn connect(&mut self, end: ConnectionEnd) {
        let &mut Side { host, is_open, is_connected, .. } = self.side(end);
        if is_open && !is_connected {
            let other = self.side(end.other()).host;
            self.announce(end, self.identity_of(other, host));
        }
    }

    /// Tells the end's host that the connection has opened, and who is at its other end.
    fn announce(&mut self, end: ConnectionEnd, identity: Identity) {
        let other = self.side(end.other()).host;
        let address = self.addresses.ip_of(other);
        let side = self.side(end);
        side.is_connected = true;
        let &mut Side { host, link, transport, .. } = side;
        self.events.push_back((host, NetEvent::Opened { link, identity, address, transport }));
    }

    /// Who the certificate that `host` shows to `viewer` says that it is.
    fn identity_of(&self, host: HostId, viewer: HostId) -> Identity {
        match (self.claims.get(host), self.users.get(&host)) {
            (Some(_), _) if viewer >= self.claims.len() => Identity::Broker,
            (Some(Some(claim)), _) => Identity::Node(claim.clone().into()),
            (Some(None), _) => Identity::Unauthenticated,
            (None, Some(user)) => Identity::User(user.clone().into()),
            (None, None) => Identity::User(
                VerifiedCredential::non_expiring(ADMINISTRATOR, CredentialSource::BuiltIn).into(),
            ),
        }
    }

    /// Tries again to deliver what a stalled end has sent. If that fails and `is_timer` is set, the
    /// next attempt is scheduled, with a pause that doubles.
    fn retransmit(&mut self, end: ConnectionEnd, is_timer: bool, scheduler: &mut Scheduler) {
        let Some(since) = self.side(end).stalled_since else { return };
        let stalled = scheduler.now() - since;
        if !self.side(end).is_open {
            self.side(end).sent.clear();
        } else if self.gets_through(end) {
            self.side(end).stalled_since = None;
            let streams: Vec<Stream> = self.side(end).sent.keys().rev().copied().collect();
            for stream in streams {
                self.arrive(end, stream, scheduler);
            }
        } else if stalled >= IDLE_TIMEOUT {
            self.fail(end, "timed out", scheduler);
        } else if is_timer {
            scheduler.schedule_packet(stalled.min(IDLE_TIMEOUT - stalled), Packet::Retransmit(end));
        }
    }

    /// Delivers the writes that are due in one of the end's queues, and wakes writers once the window has
    /// room.
    fn arrive(&mut self, end: ConnectionEnd, queue_id: Stream, scheduler: &mut Scheduler) {
        if !self.side(end.other()).is_open {
            self.side(end).sent.clear();
            // The host answers a connection that it does not know with a reset.
            scheduler.schedule_packet(self.latency(end.other()), Packet::Close(end.other()));
            return;
        }
        self.connect(end.other());
        let [dialler, listener] = &mut self.connections[end.connection];
        let (from, to) = if end.side == 0 { (dialler, listener) } else { (listener, dialler) };
        let Some(queue) = from.sent.get_mut(&queue_id) else { return };
        let due_count = queue.partition_point(|write| write.due <= scheduler.now());
        for Write { stream, chunks, .. } in queue.drain(..due_count) {
            from.sent_bytes -= chunks.iter().map(Bytes::len).sum::<usize>();
            self.events.push_back((to.host, NetEvent::Received { link: to.link, stream, chunks }));
        }
        if queue.is_empty() && from.host.max(to.host) >= self.claims.len() {
            // A client's empty queues are freed, since a hundred thousand idle clients must fit in
            // memory.
            from.sent.remove(&queue_id);
            if from.sent.is_empty() {
                // An empty map keeps its root node until it is cleared.
                from.sent.clear();
            }
        }
        if from.is_open && from.sent_bytes < WINDOW_BYTES {
            let written = |stream| (from.host, NetEvent::Written { link: from.link, stream });
            self.events.extend(from.blocked_streams.drain(..).map(written));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::world::network::name_of;
    use crate::world::scheduler::Event;

    /// Handles all packets that are on their way, and returns the events that they cause.
    fn settle(network: &mut Network<'_>, scheduler: &mut Scheduler) -> Vec<NetEvent> {
        while let Some(Event::Packet(packet)) =
            scheduler.next_before(scheduler.now() + IDLE_TIMEOUT)
        {
            network.handle(packet, scheduler);
        }
        network.events.drain(..).map(|(_, event)| event).collect()
    }

    /// Writes the numbers below 100 to two streams in turn, over a path that loses many writes. Returns the
    /// link's transport, and the numbers as they arrive.
    fn send_numbers(udp_blocked: bool) -> (Transport, Vec<u8>) {
        let mut scenario = Scenario { nodes: 2, ..Scenario::default() };
        scenario.network.udp_blocked = udp_blocked;
        scenario.network.loss = 0.2;
        let scheduler = &mut Scheduler::default();
        let mut network = Network::new(&scenario, Rng::with_seed(1));
        for name in scenario.node_names() {
            let host = network.add_host(name, None, None, 0);
            network.set_running(host, true, scheduler);
        }
        let link = LinkId::Dialled(1);
        network.perform(0, NetAction::Dial { link, address: name_of(1) }, scheduler);
        let Some(NetEvent::Opened { transport, .. }) = settle(&mut network, scheduler).pop() else {
            panic!("the link did not open");
        };
        let stream_of =
            |number: u8| [Stream::Replication, Stream::Control][usize::from(number % 2)];
        for number in 0..100 {
            let chunks = vec![vec![number].into()];
            network.perform(
                0,
                NetAction::Write { link, stream: stream_of(number), chunks },
                scheduler,
            );
        }
        let number_in = |event| match event {
            NetEvent::Received { stream, chunks, .. } if stream == stream_of(chunks[0][0]) => {
                chunks[0][0]
            }
            other => panic!("{other:?}"),
        };
        (transport, settle(&mut network, scheduler).into_iter().map(number_in).collect())
    }

    #[test]
    fn a_lost_write_holds_up_other_streams_only_by_tcp() {
        assert_eq!(send_numbers(true), (Transport::Tcp, Vec::from_iter(0..100)));
        let (transport, numbers) = send_numbers(false);
        assert_eq!((transport, numbers.len(), numbers.is_sorted()), (Transport::Udp, 100, false));
    }
}
