//! [`NodeIo`] takes each output of a node's parts to its queue: a link, a peer session, a disk, the
//! crypto pool (the threads that check secrets), or a client within the process. The broker uses it
//! through its I/O trait.

use std::collections::VecDeque;
use std::sync::Arc;

use tidings_broker::history::{AgeClock, AgeLag};
use tidings_broker::{Broker, BrokerMessage, IoContext, Source};
use tidings_protocol::memory::{Account, Holder, Lease, MemoryBudget, Purpose};
use tidings_protocol::wire::{ControlResponse, LinkId, Links, Refusal, Stream, ToClient};
use tidings_protocol::{ClusterMap, LaneId, Moment, NodeId, Now, SubscriptionId, Timestamp};
use tidings_replication::DiskJob;

use super::clock::NodeClock;
use super::crypto_job::CryptoJob;
use super::disk_queue::DiskQueue;
use super::meters::Meters;
use crate::base::{NodeConfig, RaftGroup, Requester};
use crate::mesh::{Mesh, PeerMessage};

/// A node's I/O context. Each public field is a service that keeps its own state private.
pub struct NodeIo {
    /// The framing and send queues of every QUIC link, to clients and nodes alike.
    pub links: Links,
    pub mesh: Mesh,
    pub clock: NodeClock,
    pub disk: DiskQueue,
    pub meters: Meters,
    me: NodeId,
    map: Arc<ClusterMap>,
    memory: MemoryBudget,
    /// Bounded by the limits on pending authentications and deferred requests.
    crypto_jobs: VecDeque<CryptoJob>,
    /// Samples and notices for the shared groups that this broker runs, which read the lanes as if they
    /// were clients. The groups' flow control bounds this queue. The `Lease` counts a message's samples
    /// against the memory budget until the receiver counts them itself.
    for_shared_groups: VecDeque<(ToClient, Lease)>,
    /// Messages to the gateway's clients, which are likewise bounded by flow control and counted against
    /// the memory budget.
    for_gateway: VecDeque<(LinkId, ToClient, Lease)>,
}

impl NodeIo {
    pub fn new(config: &NodeConfig, age_clock: AgeClock, now: Now) -> Self {
        Self {
            links: Links::new(&config.limits),
            mesh: Mesh::new(config, now.moment),
            clock: NodeClock::new(config, age_clock, now),
            disk: DiskQueue::new(config.cluster_identity.lanes),
            meters: Meters::default(),
            me: config.me,
            map: config.map.clone(),
            memory: config.memory.clone(),
            crypto_jobs: VecDeque::new(),
            for_shared_groups: VecDeque::new(),
            for_gateway: VecDeque::new(),
        }
    }

    pub fn me(&self) -> NodeId {
        self.me
    }

    /// This node's name in the present map.
    pub fn own_name(&self) -> String {
        self.map.name(self.me)
    }

    /// Whether the cluster map wants this node to be a store. The lanes may still be moving to it.
    pub fn is_target_store(&self) -> bool {
        self.map.placement.target.stores.contains(&self.me)
    }

    /// Whether the map says that this node may have lane replicas, as a present or a recent store.
    pub fn may_hold_lanes(&self) -> bool {
        self.map.placement.holders.contains(&self.me)
    }

    /// The node from which `broker` reads the lanes, which may be this node.
    pub fn source_node(&self, broker: &Broker) -> Option<NodeId> {
        match broker.source() {
            Source::Own => Some(self.me),
            Source::Peer(peer) => Some(peer),
            Source::None => None,
        }
    }

    /// Puts a newer cluster map to use, and tells the clock and the mesh of its members.
    pub fn set_map(&mut self, map: Arc<ClusterMap>) {
        debug_assert!(map.version >= self.map.version, "a node never goes back to an older map");
        self.clock.set_members(&map);
        self.mesh.set_map(map.clone(), self.clock.now(), &mut self.links);
        self.map = map;
    }

    /// Moves on the clock by which history ages. Called at each heartbeat.
    pub fn advance_age_clock(&mut self) {
        let readings =
            self.mesh.liveness().trusted().filter_map(|(_, heartbeat)| heartbeat.history_age);
        self.clock.advance_age(self.mesh.has_store_majority(), readings.max());
    }

    /// Whether an event is waiting that the node should handle without delay.
    pub fn has_events(&self) -> bool {
        self.links.has_events()
            || self.mesh.has_events()
            || self.memory.has_woken()
            || !self.for_gateway.is_empty()
    }

    /// Sends a message in the peer session with `peer`, or drops it if there is no session.
    pub fn send_to_node(&mut self, peer: NodeId, stream: Stream, message: PeerMessage) {
        self.mesh.send(peer, stream, message, &mut self.links);
    }

    /// Sends the response to a control request, through the client's broker if it was proxied.
    pub fn respond(&mut self, (link, id): Requester, response: Result<ControlResponse, Refusal>) {
        match link {
            LinkId::Proxied { broker, accepted } => {
                let link = LinkId::Accepted(accepted);
                // On the control stream, a large part of a backup would hold up heartbeats.
                let message = PeerMessage::ProxiedResponse((link, id), response.into());
                self.send_to_node(broker, Stream::Replication, message);
            }
            _ => self.send_client(link, Stream::Control, ToClient::Response { id, response }),
        }
    }

    /// Lets a client that has signed in send large frames, and counts its buffers against the budget.
    pub fn trust_link(&mut self, link: LinkId) {
        self.links.mark_authenticated(link, &self.memory);
    }

    /// Closes a link whose other end has broken the protocol.
    pub fn close_for_violation(&mut self, link: LinkId, problem: &str) {
        tracing::warn!("closing a connection: {problem}");
        self.links.close(link, problem);
    }

    /// Queues a read or write of a Raft group's files, for the runtime to perform.
    pub fn start_group_disk_job(&mut self, group: RaftGroup, job: DiskJob) {
        self.disk.push(group, job, self.clock.now());
    }

    pub fn start_crypto_job(&mut self, job: CryptoJob) {
        self.crypto_jobs.push_back(job);
    }

    pub fn poll_crypto_job(&mut self) -> Option<CryptoJob> {
        self.crypto_jobs.pop_front()
    }

    /// The next message to a client of the gateway. The caller should keep the lease until the
    /// gateway has taken the message.
    pub fn poll_for_gateway(&mut self) -> Option<(LinkId, ToClient, Lease)> {
        self.for_gateway.pop_front()
    }

    /// Counts the samples in `message`, if it has any, against `account` in the memory budget until the
    /// returned lease is dropped.
    fn lease_for(&self, message: &ToClient, account: Account) -> Lease {
        let mut lease = self.memory.lease(account);
        if let ToClient::Deliver { run, .. } = message {
            lease.set_roughly(run.cost() as usize);
        }
        lease
    }
}

impl IoContext for NodeIo {
    fn now(&self) -> Moment {
        self.clock.now()
    }

    fn time(&self) -> Timestamp {
        self.clock.cluster_time()
    }

    fn knows_time(&self) -> bool {
        self.clock.is_known()
    }

    fn age_lag(&self) -> AgeLag {
        self.clock.age_lag()
    }

    fn map(&self) -> &Arc<ClusterMap> {
        &self.map
    }

    fn memory(&self) -> &MemoryBudget {
        &self.memory
    }

    fn send_client(&mut self, link: LinkId, stream: Stream, message: ToClient) {
        self.meters.count_sent(link, &message);
        if link == LinkId::Groups {
            let group = message.subscription().unwrap_or(SubscriptionId(0));
            let lease = self.lease_for(&message, (Holder::Group(group), Purpose::ReadAhead));
            self.for_shared_groups.push_back((message, lease));
        } else if link.is_of_gateway() {
            let lease = self.lease_for(&message, (Holder::Client(link), Purpose::Sending));
            self.for_gateway.push_back((link, message, lease));
        } else {
            self.links.send(link, stream, message);
        }
    }

    fn poll_group_link(&mut self) -> Option<ToClient> {
        self.for_shared_groups.pop_front().map(|(message, _)| message)
    }

    fn client_has_room(&self, link: LinkId, stream: Stream) -> bool {
        // Receivers within the process have no send buffer to fill. Only their flow control limits them.
        link == LinkId::Groups || link.is_of_gateway() || self.links.has_room(link, stream)
    }

    fn send_peer(&mut self, peer: NodeId, stream: Stream, message: BrokerMessage) {
        self.send_to_node(peer, stream, PeerMessage::Broker(message));
    }

    fn peer_backlog(&self, peer: NodeId, stream: Stream) -> Option<usize> {
        self.links.backlog_bytes(self.mesh.session_link(peer)?, stream)
    }

    fn start_disk_job(&mut self, lane: LaneId, job: DiskJob) {
        self.start_group_disk_job(RaftGroup::Lane(lane), job);
    }
}
