//! [`Node`] is the state machine of one process. It routes each event to the part that the event is
//! for, and gives every part its turn. The runtime and the simulator drive it.
//!
//! The order of the steps in [`Node::advance`] is part of the node's behaviour: the simulator replays
//! a run exactly only as long as that order holds.

use std::sync::Arc;

use bytes::Bytes;
use tidings_broker::IoContext;
use tidings_broker::history::AgeClock;
use tidings_coordinator::CoordinatorOutput;
use tidings_gateway::{Request, SocketAction, SocketEvent, SocketId};
use tidings_protocol::wire::{
    ControlResponse, Identity, LinkEvent, LinkId, NetAction, NetEvent, Refusal, Stream, ToBroker,
    decode,
};
use tidings_protocol::{ClusterMap, Moment, NodeId, Now, Timestamp};
use tidings_replication::{Disk, DiskDone, DiskJob, StorageError};

use crate::admin::{EventRecorder, InspectionId, Monitoring};
use crate::auth::UnrecordedCredentials;
use crate::base::{NodeConfig, RaftGroup, ReplicaFailure, Replicas, Requester};
use crate::clients::{Clients, review_mqtt_sessions};
use crate::cluster::{JoinRequests, Membership};
use crate::maintenance::{Maintenance, MaintenanceOutcome, MaintenanceTask};
use crate::mesh::{Fullness, Heartbeat, MeshEvent, PeerMessage};
use crate::node_io::{CryptoJob, CryptoOutcome, NodeIo};
use crate::requests::{RequestContext, RequestRouter};

/// One member of a cluster, without any I/O.
///
/// Call the `handle_` methods for what has happened, then [`advance`](Self::advance), then drain
/// the `poll_` methods. Do so again by the [`deadline`](Self::deadline). Each such round is a turn.
pub struct Node {
    config: Arc<NodeConfig>,
    io: NodeIo,
    replicas: Replicas,
    membership: Membership,
    join_requests: JoinRequests,
    maintenance: Maintenance,
    clients: Clients,
    unrecorded: UnrecordedCredentials,
    requests: RequestRouter,
    monitoring: Monitoring,
    events: EventRecorder,
    /// Whether the gateway gave the broker work after the broker's last run.
    gateway_left_work: bool,
}

impl Node {
    /// Recovers a node from its files. `disks` has one for each group, in the order of [`RaftGroup::all`].
    pub fn open(
        config: NodeConfig,
        disks: &mut [impl Disk],
        now: Now,
    ) -> Result<Self, ReplicaFailure> {
        let config = Arc::new(config);
        let (coordinator_disk, lane_disks) =
            disks.split_first_mut().expect("the coordinator has a disk");
        let mut replicas = Replicas::open(&config, coordinator_disk, lane_disks, now.moment)?;
        let last_logged = replicas.last_logged_time();
        let age_clock = AgeClock::open(coordinator_disk, last_logged, now.moment);
        let last_running = age_clock.reading().unwrap_or_default().max(last_logged);
        let last_running = (last_running > Timestamp::START).then_some(last_running);
        let mut io = NodeIo::new(&config, age_clock, now);
        for lane in replicas.broker.lanes() {
            io.clock.observe_stamp(lane.last_time(), now.moment);
        }
        Ok(Self {
            clients: Clients::new(&config, now.moment),
            membership: Membership::start(&config, &mut replicas, &mut io),
            join_requests: JoinRequests::default(),
            unrecorded: UnrecordedCredentials::default(),
            maintenance: Maintenance::new(&config, now.moment),
            requests: RequestRouter::new(&config),
            monitoring: Monitoring::new(config.clone()),
            events: EventRecorder::new(config.short_incarnation(), last_running),
            gateway_left_work: false,
            config,
            io,
            replicas,
        })
    }

    /// Takes an event of a link, to a client or to another node.
    pub fn handle_net(&mut self, event: NetEvent) {
        self.io.links.handle(event);
    }

    /// Takes an event of an MQTT or HTTP socket.
    pub fn handle_socket(&mut self, event: SocketEvent) {
        self.clients.handle_socket(event);
    }

    /// Takes the result of a job from [`poll_disk`](Self::poll_disk).
    pub fn handle_disk(&mut self, group: RaftGroup, done: DiskDone) {
        if matches!(done, DiskDone::Written(_)) {
            self.io.disk.note_written(group);
        }
        self.replicas.get_mut(group).handle_disk(done);
    }

    /// Takes the result of a task from [`poll_maintenance_task`](Self::poll_maintenance_task).
    pub fn handle_maintenance_outcome(&mut self, outcome: MaintenanceOutcome) {
        self.maintenance.handle_outcome(outcome);
    }

    /// Takes the result of a job from [`poll_crypto_job`](Self::poll_crypto_job).
    pub(crate) fn handle_crypto_outcome(&mut self, outcome: CryptoOutcome) {
        match outcome {
            CryptoOutcome::Verified(link, result) => self.clients.handle_verified(link, result),
            CryptoOutcome::Issued(requester, signed) => self.unrecorded.handle_signed(
                requester,
                signed,
                &mut self.replicas.coordinator,
                &mut self.io,
            ),
        }
    }

    /// Tells the node when the first of its certificates expires, for its metrics, and which roots the
    /// operator has given it, for its clients.
    pub(crate) fn set_certificates(&mut self, expires: Timestamp, external_roots: Option<String>) {
        self.monitoring.set_certificate_expiry(expires);
        self.clients.set_external_roots(external_roots);
    }

    /// The next dial, write or close of a link.
    pub fn poll_net(&mut self) -> Option<NetAction> {
        self.io.links.poll_action()
    }

    /// The next action on an MQTT or HTTP socket.
    pub fn poll_socket(&mut self) -> Option<(SocketId, SocketAction)> {
        self.clients.poll_socket()
    }

    /// The next read or write, with the group on whose disk it is to run.
    pub fn poll_disk(&mut self) -> Option<(RaftGroup, DiskJob)> {
        self.io.disk.pop()
    }

    /// The next task for a [`MaintenanceWorker`](crate::MaintenanceWorker). No other follows until
    /// this one's outcome has been handled.
    pub fn poll_maintenance_task(&mut self) -> Option<MaintenanceTask> {
        self.maintenance.poll_task()
    }

    /// The next password or token to check, or credential to sign, for the runtime to do on another
    /// thread.
    pub(crate) fn poll_crypto_job(&mut self) -> Option<CryptoJob> {
        self.io.poll_crypto_job()
    }

    /// A newer cluster map, for the caller to save and give to the node when it next starts. No guarantee
    /// needs it to be durable.
    pub fn poll_map(&mut self) -> Option<Arc<ClusterMap>> {
        self.membership.poll_unsaved_map()
    }

    /// The latest moment at which [`advance`](Self::advance) must next be called.
    pub fn deadline(&self) -> Moment {
        if self.io.has_events() || self.membership.is_dirty() || self.gateway_left_work {
            return Moment(0);
        }
        let of_parts = [
            self.replicas.deadline(),
            self.clients.deadline(),
            self.monitoring.deadline(),
            self.maintenance.deadline(),
            self.requests.deadline(),
        ];
        of_parts.into_iter().fold(self.io.mesh.deadline(), Moment::min)
    }

    /// The newest cluster map that this node has.
    pub fn map(&self) -> &ClusterMap {
        self.io.map()
    }

    /// Whether the node has been removed from the cluster, after which it has nothing more to do.
    pub fn is_removed(&self) -> bool {
        self.io.map().has_removed(self.config.me) || self.io.mesh.was_told_removed()
    }

    /// The leader that this node knows for each group, in the order of [`RaftGroup::all`].
    pub fn leaders(&mut self) -> impl Iterator<Item = Option<NodeId>> {
        self.replicas.leaders()
    }

    /// Whether the coordinator and every lane have a leader that this node knows of.
    pub fn knows_every_leader(&mut self) -> bool {
        self.leaders().all(|leader| leader.is_some())
    }

    /// The members that this node suspects of having failed.
    pub fn suspects(&self) -> impl Iterator<Item = NodeId> {
        self.io.mesh.liveness().suspects()
    }

    /// How many samples this node has received through feeds, as they were committed, since it started.
    pub fn fed_samples(&self) -> u64 {
        self.replicas.broker.fed_samples
    }

    /// Whether the node has anything of any lane on its disk.
    pub fn has_lane_files(&self) -> bool {
        self.replicas.has_lane_files()
    }

    /// How many clients of all protocols use this node, not counting those that keep it on standby.
    pub fn client_count(&self) -> u32 {
        self.clients.count()
    }

    /// The broker's counts of the work that it has done, which the simulator checks.
    pub fn work(&self) -> tidings_broker::TurnWork {
        self.replicas.broker.work()
    }

    /// How many heartbeats this node has sent on direct links since it started.
    pub fn heartbeats_sent(&self) -> u64 {
        self.io.mesh.heartbeats_sent()
    }

    /// Suspends or resumes the coordinator replica. A suspended replica hears, does and answers
    /// nothing, while the broker runs on. The simulator loses the whole coordinator this way.
    pub fn suspend_coordinator(&mut self, suspended: bool) {
        self.replicas.suspend_coordinator(suspended);
    }

    /// Begins an orderly stop, in which the node hands its clients and leaderships to other nodes.
    pub fn begin_stopping(&mut self) {
        self.clients.begin_stopping();
    }

    /// Whether a stopping node may now exit: other nodes have taken over its clients and leaderships, or
    /// none can.
    pub fn has_handed_over(&mut self) -> bool {
        self.membership.has_handed_over(self.clients.count(), &mut self.replicas, &self.io)
    }

    /// Runs one turn: handles the events that have been taken, and whatever is due by `now`.
    /// After an error the node must not be used again.
    pub fn advance(&mut self, now: Now) -> Result<(), ReplicaFailure> {
        self.set_clocks(now);
        while let Some(event) = self.io.links.poll_event() {
            self.handle_link_event(event);
            self.handle_mesh_events();
        }
        self.check_feature_level()?;
        let is_disk_stalled =
            now.moment - self.io.disk.oldest_write_began() >= self.config.timing.disk_stall;
        self.handle_suspicions();
        self.advance_coordinator()?;
        self.advance_mesh(is_disk_stalled);
        self.advance_maintenance();
        self.join_requests.advance(&mut self.replicas, &mut self.io);
        self.advance_coordinator()?;

        self.clients.send_rules_if_changed(self.replicas.coordinator.rules(), &mut self.io);
        self.clients.advance_sign_ins(&mut self.replicas, &mut self.io);
        self.clients.wake_memory_waiters(&mut self.replicas.broker, &self.io);
        let is_lagging = self.maintenance.is_lagging(&self.io);
        self.clients.begin_gateway_turn(is_lagging, &mut self.replicas, &self.io);
        // The gateway runs on both sides of the broker, so a request and its response can share a turn.
        self.advance_gateway();
        self.replicas.broker.advance(&mut self.io)?;
        self.route(RequestRouter::advance);
        self.gateway_left_work = self.advance_gateway();

        self.monitoring.advance(&mut self.replicas, &self.maintenance, &self.clients, &mut self.io);
        self.clients.review_status(is_disk_stalled, &self.replicas.broker, &mut self.io);
        Ok(())
    }

    /// Fails if the cluster is at a level that this release does not know, before the node acts on anything
    /// that it might misread.
    fn check_feature_level(&self) -> Result<(), ReplicaFailure> {
        self.config.feature_levels.check(self.io.map().feature_level).map_err(|advice| {
            ReplicaFailure {
                group: RaftGroup::Coordinator,
                error: StorageError::FeatureLevel(advice),
            }
        })
    }

    /// Calls the request router, and lends it the parts that serve requests.
    fn route<T>(
        &mut self,
        call: impl FnOnce(&mut RequestRouter, &mut RequestContext<'_>) -> T,
    ) -> T {
        let Self { requests, replicas, clients, monitoring, events, maintenance, io, .. } = self;
        call(
            requests,
            &mut RequestContext { replicas, clients, monitoring, events, maintenance, io },
        )
    }

    /// Sets the times for this turn, and discounts any pause in which this process did not run.
    fn set_clocks(&mut self, now: Now) {
        // A running node has a turn at least once a heartbeat. Any longer pause was its own stall,
        // which must not count against its peers.
        let last_turn = self.io.now();
        let stall = now.moment - (last_turn + self.config.timing.heartbeat);
        if !stall.is_zero() {
            self.io.mesh.discount_stall(stall, now.moment);
        }
        self.io.clock.observe_stamp(self.replicas.broker.latest_lane_time(), now.moment);
        self.io.clock.set_now(now);
    }

    /// Tells the replicas about each peer that has become suspected, or trusted again.
    fn handle_suspicions(&mut self) {
        let now = self.io.now();
        while let Some((peer, is_suspected)) = self.io.mesh.poll_suspicion(now) {
            self.replicas.coordinator.replica().handle_suspicion(peer, is_suspected, now);
            self.replicas.broker.handle_suspicion(peer, is_suspected, &self.io);
            if is_suspected {
                self.requests.handle_suspected_peer(peer);
            }
            self.membership.mark_dirty();
        }
    }

    /// Routes the coordinator replica's outputs, and adopts any map that it has committed.
    fn advance_coordinator(&mut self) -> Result<(), ReplicaFailure> {
        let group = RaftGroup::Coordinator;
        while !self.replicas.coordinator_is_suspended()
            && let Some(output) = self.replicas.coordinator.poll(self.io.now())
        {
            match output {
                CoordinatorOutput::Send { to, message } => {
                    self.io.send_to_node(to, Stream::Replication, PeerMessage::Coordinator(message))
                }
                CoordinatorOutput::Disk(job) => self.io.start_group_disk_job(group, job),
                CoordinatorOutput::Configured { link, id, result } => {
                    self.handle_decision((link, id), result)
                }
                CoordinatorOutput::Failed(error) => return Err(ReplicaFailure { group, error }),
            }
        }
        self.membership.adopt_committed_map(&mut self.replicas, &mut self.io);
        Ok(())
    }

    /// Passes the coordinator's decision on a proposal to the part that made the proposal: the event
    /// recorder, a joining node's request, or a client's request.
    fn handle_decision(&mut self, requester: Requester, decision: Result<(), Refusal>) {
        let Self { config, replicas, io, .. } = self;
        let (link, _) = requester;
        if link == LinkId::Own {
            self.events.handle_decision(replicas);
        } else if let Some(text) = self.unrecorded.take(requester) {
            io.respond(requester, decision.map(|()| ControlResponse::Credential(text)));
        } else if self.join_requests.owns(link) {
            let decision = decision.map_err(Refusal::into_reason);
            self.join_requests.handle_decision(link, decision, config, replicas, io);
        } else {
            // Changed rules are sent first, so the requester has them by the time of the response.
            self.clients.send_rules_if_changed(replicas.coordinator.rules(), io);
            self.requests.handle_decision(requester, decision, io);
            self.maintenance.hurry();
        }
    }

    /// Dials peers, reviews this node's role in the cluster, and sends heartbeats, each if due.
    fn advance_mesh(&mut self, is_disk_stalled: bool) {
        let now = self.io.now();
        let is_heartbeat_due = self.io.mesh.is_heartbeat_due(now);
        self.io.mesh.dial_due(now, &mut self.io.links);
        if self.membership.is_dirty() || is_heartbeat_due {
            let own = self.own_heartbeat(is_disk_stalled);
            self.membership.review(&own, &mut self.replicas, &mut self.maintenance, &mut self.io);
            if self.io.mesh.has_store_majority() {
                self.io.clock.note_majority();
            }
        }
        if is_heartbeat_due {
            self.io.advance_age_clock();
            let own = self.own_heartbeat(is_disk_stalled);
            self.io.mesh.send_heartbeats(own, now, &mut self.io.links);
            self.run_periodic_reviews();
        }
        self.handle_mesh_events();
        self.route(RequestRouter::forward_proxied);
    }

    /// The work that is done once in each heartbeat interval, and so needs no timer of its own.
    fn run_periodic_reviews(&mut self) {
        let Self { config, replicas, io, .. } = self;
        self.clients.rebalance(io);
        review_mqtt_sessions(config, replicas, io);
        self.clients.evict_for_memory(io);
        self.membership.review_stopping(self.clients.is_stopping(), replicas, io);
        self.monitoring.review(replicas, io);
        if !replicas.coordinator_is_suspended() {
            self.events.review(replicas, io);
        }
    }

    /// This node's present state, as a heartbeat tells it to the peers.
    fn own_heartbeat(&mut self, is_disk_stalled: bool) -> Heartbeat {
        Heartbeat {
            wall: self.io.clock.own_wall(),
            time_if_ahead: self.io.clock.time_if_ahead(),
            incarnation: self.config.short_incarnation(),
            clients: self.clients.count(),
            is_serving: self.clients.is_serving(),
            is_stopping: self.clients.is_stopping(),
            is_disk_stalled,
            fullness: self.maintenance.space().fullness(),
            clean_through: self.maintenance.clean_through(&mut self.replicas),
            source: self.io.source_node(&self.replicas.broker),
            is_current: self.membership.lanes_are_current(),
            is_lagging: self.maintenance.is_lagging(&self.io),
            history_age: self.io.clock.history_age(),
            compacted_purges: self.maintenance.compacted_purges(&mut self.replicas),
            is_blank: !self.replicas.has_lane_files(),
        }
    }

    /// Acts on the last maintenance task's outcome, and begins the next task if that is due. An open
    /// backup forbids compaction, so abandoned backups are dropped first.
    fn advance_maintenance(&mut self) {
        self.maintenance.apply_outcome(&mut self.replicas, &mut self.io);
        let is_short_of_room = self.maintenance.space().fullness() != Fullness::HasRoom;
        self.requests.expire_backups(is_short_of_room, self.io.now());
        let may_rewrite = !self.requests.is_backup_open();
        self.maintenance.advance(&mut self.replicas, may_rewrite, &self.io);
    }

    /// Runs the gateway, and routes its requests. Returns whether there were any.
    fn advance_gateway(&mut self) -> bool {
        self.clients.advance_gateway(&mut self.io);
        let mut had_requests = false;
        while let Some((link, request)) = self.clients.poll_gateway_request() {
            had_requests = true;
            let Self { clients, replicas, io, .. } = self;
            match request {
                Request::SignIn(sign_in) => {
                    clients.handle_gateway_sign_in(link, *sign_in, replicas, io)
                }
                Request::Native(request) => self
                    .route(|router, cx| router.handle_request(link, request, cx))
                    .expect("the gateway keeps to the protocol"),
                Request::SessionSubscribe(request) => {
                    self.route(|router, cx| router.handle_mqtt_subscribe(link, request, cx))
                }
                Request::MqttSession(request) => {
                    replicas.broker.handle_mqtt_session_request(link, *request, io)
                }
                Request::Disconnect => self.handle_lost_client(link),
            }
        }
        had_requests
    }

    /// Routes an event of a link: to the mesh if the other end is a node, and otherwise to the parts
    /// that serve clients and joining nodes.
    fn handle_link_event(&mut self, event: LinkEvent) {
        let now = self.io.now();
        match event {
            LinkEvent::Opened { link, identity: Identity::Node(claim), transport, .. } => {
                self.io.mesh.handle_opened((link, transport), &claim, now, &mut self.io.links)
            }
            LinkEvent::Opened { link, identity, address, transport } => {
                self.clients.handle_opened(link, identity, (transport, address), now)
            }
            LinkEvent::Frame { link, frame } => {
                if let Err(violation) = self.handle_frame(link, &frame) {
                    self.io.close_for_violation(link, violation);
                }
            }
            LinkEvent::Room { link } => self.replicas.broker.handle_room(link),
            LinkEvent::Closed { link, .. } if self.clients.is_native(link) => {
                self.handle_lost_client(link)
            }
            LinkEvent::Closed { link, reason } => {
                self.clients.remove_pending(link);
                self.join_requests.handle_closed(link);
                self.io.mesh.handle_closed(link, &reason, now, &mut self.io.links);
                if self.io.mesh.was_told_removed() {
                    self.membership.note_own_removal(self.config.me, self.io.map());
                }
            }
        }
    }

    /// Routes a frame by the kind of link that it came on. An error is a protocol violation.
    fn handle_frame(&mut self, link: LinkId, frame: &Bytes) -> Result<(), &'static str> {
        if self.io.mesh.owns(link) {
            return self.io.mesh.handle_frame(link, frame, self.io.clock.now(), &mut self.io.links);
        }
        if self.clients.is_pending(link) {
            return self.handle_first_frame(link, frame);
        }
        match self.clients.handle_frame(link, frame, &self.replicas, &mut self.io)? {
            Some(request) => self.route(|router, cx| router.handle_request(link, request, cx)),
            None => Ok(()),
        }
    }

    /// Takes the frame that shows whether a new link is a client's, or that of a node asking to join.
    fn handle_first_frame(&mut self, link: LinkId, frame: &Bytes) -> Result<(), &'static str> {
        match decode(frame).map_err(|_| "a frame is malformed")? {
            ToBroker::Hello(hello) => {
                self.clients.handle_hello(link, hello, &mut self.replicas, &mut self.io)
            }
            ToBroker::Join(request) => {
                self.clients.remove_pending(link);
                self.join_requests.insert(link, *request, &mut self.replicas, &mut self.io);
                Ok(())
            }
            _ => Err("the first message must be a hello, and its answer must be awaited"),
        }
    }

    /// Has every part forget a client, of any protocol, whose connection has ended.
    fn handle_lost_client(&mut self, link: LinkId) {
        self.clients.remove(link, &mut self.io);
        self.requests.handle_lost_client(link);
        self.replicas.broker.handle_lost_client(link, &mut self.io);
    }

    fn handle_mesh_events(&mut self) {
        while let Some(event) = self.io.mesh.poll_event() {
            match event {
                MeshEvent::SessionOpened(peer) => self.handle_peer_session_opened(peer),
                MeshEvent::SessionLost(peer) => self.handle_peer_session_lost(peer),
                MeshEvent::Message(peer, message) => {
                    let is_valid = self.handle_peer_message(peer, message);
                    if !is_valid && let Some(link) = self.io.mesh.session_link(peer) {
                        self.io
                            .close_for_violation(link, "it sent a message that no node would send");
                    }
                }
                MeshEvent::ClockReading { peer, wall, time_if_ahead } => {
                    self.io.clock.observe_peer(peer, wall, time_if_ahead)
                }
                MeshEvent::Map(map) => {
                    self.membership.adopt_if_newer(map, &mut self.replicas, &mut self.io)
                }
            }
        }
    }

    /// Tells a newly connected peer where this node listens for MQTT and HTTP, and tells the replicas
    /// that the peer can be reached.
    fn handle_peer_session_opened(&mut self, peer: NodeId) {
        let listeners = &self.config.gateway.listeners;
        if !listeners.is_empty() {
            self.io.send_to_node(peer, Stream::Control, PeerMessage::Listeners(listeners.clone()));
        }
        self.replicas.coordinator.replica().handle_new_link(peer);
        self.replicas.broker.handle_new_peer_link(peer, &mut self.io);
        self.membership.mark_dirty();
    }

    /// Has each part drop, or prepare to resend, whatever depended on the connection to `peer`.
    fn handle_peer_session_lost(&mut self, peer: NodeId) {
        self.clients.forget_peer_listeners(peer);
        self.requests.handle_lost_peer(peer);
        self.replicas.broker.handle_lost_peer_link(peer, &mut self.io);
        self.membership.mark_dirty();
    }

    /// Routes a message from a peer. Returns false for a message that no correct node would send.
    fn handle_peer_message(&mut self, from: NodeId, message: PeerMessage) -> bool {
        let Self { replicas, clients, monitoring, maintenance, io, .. } = self;
        match message {
            PeerMessage::Broker(message) => {
                return replicas.broker.handle_peer_message(from, message, io);
            }
            PeerMessage::Coordinator(_) if replicas.coordinator_is_suspended() => {}
            PeerMessage::Coordinator(message) => {
                return replicas.coordinator.handle_message(from, message);
            }
            PeerMessage::StatusRequest { id } => {
                monitoring.handle_status_request(from, id, replicas, maintenance, io)
            }
            PeerMessage::StatusReport { id, report } => {
                monitoring.handle_status_report(from, id, *report)
            }
            PeerMessage::ProxiedRequest((link, id), request, grant) => {
                // Only native clients make the requests that need every lane.
                let LinkId::Accepted(accepted) = link else { return false };
                let requester = (LinkId::Proxied { broker: from, accepted }, id);
                self.route(|router, cx| {
                    router.handle_control_request(requester, *request, grant, cx)
                });
            }
            PeerMessage::ProxiedResponse(requester, response) => {
                self.requests.handle_proxied_response(from, requester, *response, io)
            }
            PeerMessage::Inspect(number, inspection) => {
                let id = InspectionId { origin: from, number };
                monitoring.inspect_self(id, *inspection, replicas, maintenance, clients, io);
            }
            PeerMessage::InspectionReport(number, report) => {
                monitoring.handle_inspection_report(from, number, *report, replicas, io)
            }
            PeerMessage::Listeners(listeners) => clients.set_peer_listeners(from, listeners),
        }
        true
    }
}
