//! [`Broker`], which the node drives. It routes each event to the part that owns the state for it,
//! and in each turn carries the parts' outputs to one another.
//!
//! For the path of a reliable sample, read [`Broker::handle_publish`], then [`Broker::advance`].
//!
//! The *view* is the stream of committed batches that this broker reads, from its own replicas or from
//! a feed. That is its *source*. A *follower* is a broker that this one feeds. The *fanout* passes the
//! view on to subscriptions and followers.

use std::collections::BTreeSet;
use std::sync::Arc;

use tidings_protocol::access::Grant;
use tidings_protocol::keyed::{ReadId, ReadQuery, ReadResponse};
use tidings_protocol::memory::Holder;
use tidings_protocol::wire::{
    GroupRequest, LinkId, MqttSessionRequest, Outcome, Publish, PublisherClaim, Refusal, RequestId,
    Stream, Subscribe, ToClient,
};
use tidings_protocol::{
    LaneId, Limits, Moment, NodeId, Priority, Settings, SubscriptionId, Timestamp,
};
use tidings_replication::{Disk, Replica, ReplicaConfig, ScanQuery};

use crate::config::{BrokerConfig, StorageStatus};
use crate::counters::SampleCounters;
use crate::delivery::TurnWork;
use crate::fanout::Fanout;
use crate::feed::Source;
use crate::group::{Caller, GroupCoordinator, GroupOutput, GroupRouter};
use crate::ingress::{CheckedWrites, Ingress};
use crate::io_context::IoContext;
use crate::keyed::{KeyedContext, UsersCertainty};
use crate::lane::{Committed, Lane, LaneOutput};
use crate::lane_router::{LaneFailure, LaneRouter, READ_STREAM};
use crate::log::{ConnectionAddress, Page, RangeTombstone, Route};
use crate::message::{
    BrokerMessage, FeedItem, FeedMessage, FeedRequest, ListenerQuery, RoutedClaim, RoutedPublish,
    RoutedRead, outcome_of,
};

/// A node's broker. Call the `handle_` methods in any order, then [`advance`](Self::advance).
pub struct Broker {
    me: NodeId,
    boot: u32,
    limits: Limits,
    ingress: Ingress,
    lanes: LaneRouter,
    fanout: Fanout,
    group_router: GroupRouter,
    keyed_context: KeyedContext,
    /// The lane to poll first. It rotates, so that no lane starves when turns run out of budget.
    first_lane: usize,
    /// Coordinates the durable subscriptions and groups of the lanes that this broker leads.
    pub group_coordinator: GroupCoordinator,
    /// Whether samples can be stored. The node keeps this up to date.
    pub storage_status: StorageStatus,
    /// The results of [`scan`](Self::scan) with their tokens, until the node takes them.
    pub pages: Vec<(u64, Result<Page, String>)>,
    /// How many samples have come in the tails of feeds.
    pub fed_samples: u64,
    /// What this broker has stored and relayed, for metrics.
    pub counters: SampleCounters,
}

impl Broker {
    /// Opens the replica of each lane, and builds the broker on them. `lanes` gives each lane's disk
    /// and configuration, in order.
    pub fn open<'a>(
        lanes: impl ExactSizeIterator<Item = (&'a mut dyn Disk, ReplicaConfig)>,
        config: BrokerConfig,
        now: Moment,
    ) -> Result<Self, LaneFailure> {
        let lanes = LaneRouter::open(lanes, &config, now)?;
        let heads: Vec<_> = lanes.all().iter().map(Lane::head).collect();
        Ok(Self {
            me: config.me,
            boot: config.boot as u32,
            limits: config.limits,
            ingress: Ingress::default(),
            lanes,
            fanout: Fanout::new(&config, heads.clone()),
            group_router: GroupRouter::new(config.limits),
            keyed_context: KeyedContext::default(),
            first_lane: 0,
            storage_status: StorageStatus::Available,
            pages: Vec::new(),
            fed_samples: 0,
            counters: SampleCounters { stored: vec![0; heads.len()], ..SampleCounters::default() },
            group_coordinator: GroupCoordinator::new(config, heads),
        })
    }

    /// Takes a client's batch. `denial` is why its user may not send it. An error means that no
    /// client library sends such a message, and the link should be closed.
    pub fn handle_publish(
        &mut self,
        link: LinkId,
        publish: Publish,
        denial: Option<String>,
        io: &mut dyn IoContext,
    ) -> Result<(), &'static str> {
        let batch = &publish.batch;
        let checked = batch.check(&self.limits)?;
        let is_retained = checked == Ok(true);
        let refusal = checked.err().or(denial);
        self.fanout.advertisements().register_publisher(link, batch.publisher);
        if !batch.flow.is_stored() {
            if refusal.is_none() {
                self.counters.record_best_effort(batch);
                self.fanout.publish_best_effort(batch, io);
            }
            let outcome = refusal.map_or(Outcome::Relayed, Outcome::Refused);
            io.send_client(link, Stream::Control, outcome_of(batch, outcome));
            return Ok(());
        }
        if publish.lane.0 >= self.lanes.count() {
            return Err("there is no such lane");
        }
        let request =
            RoutedPublish { route: self.route_to(link), publish, refusal, dedup_windows: None };
        self.ingress.handle_publish(
            request,
            is_retained,
            &self.storage_status,
            &mut self.lanes,
            io,
        );
        Ok(())
    }

    /// Takes a client's batch of keyed writes, which `decode_batch` has accepted. `denial` is why its user
    /// may not send it.
    pub fn handle_writes(
        &mut self,
        link: LinkId,
        publish: Publish,
        CheckedWrites { refusal, is_retained, dedup_windows }: CheckedWrites,
        denial: Option<String>,
        io: &mut dyn IoContext,
    ) {
        self.fanout.advertisements().register_publisher(link, publish.batch.publisher);
        let (refusal, dedup_windows) = (refusal.or(denial), Some(dedup_windows));
        let request = RoutedPublish { route: self.route_to(link), publish, refusal, dedup_windows };
        self.ingress.handle_publish(
            request,
            is_retained,
            &self.storage_status,
            &mut self.lanes,
            io,
        );
    }

    /// Takes a client's read of a key or a schedule. The client repeats it if no response comes.
    pub fn handle_read(
        &mut self,
        (link, id): (LinkId, ReadId),
        query: ReadQuery,
        grant: &Grant,
        io: &mut dyn IoContext,
    ) {
        self.counters.keyed.reads += 1;
        let response = match query.authorize(grant, self.lanes.count()) {
            Ok(access) => {
                let connection = ConnectionAddress { route: self.route_to(link), boot: self.boot };
                let read = RoutedRead { connection, id, query, access };
                return self.ingress.handle_read(read, &mut self.lanes, io);
            }
            // A denial waits until this node is sure of the user's rights.
            Err(Refusal::Failed(_)) => ReadResponse::Retry,
            Err(refusal) => ReadResponse::Refused(refusal),
        };
        io.send_client(link, READ_STREAM, ToClient::Read { id, response });
    }

    /// Gives the broker the settings by which schedules fire, and says how far their users can be relied on.
    pub fn set_settings(&mut self, settings: &Arc<Settings>, users_certainty: UsersCertainty) {
        if !Arc::ptr_eq(&self.keyed_context.settings, settings) {
            self.keyed_context.settings = settings.clone();
        }
        self.keyed_context.users_certainty = users_certainty;
    }

    /// Runs one turn, with a bounded amount of work. If more remains, the
    /// [`deadline`](Self::deadline) is now.
    pub fn advance(&mut self, io: &mut dyn IoContext) -> Result<(), LaneFailure> {
        self.keyed_context.age_lag = io.age_lag();
        self.keyed_context.has_storage = self.storage_status == StorageStatus::Available;
        self.fanout.begin_turn(self.lanes.view_mut(), io);
        loop {
            self.fanout.drain_view(self.lanes.view_mut(), &mut self.pages, io);
            let count = self.lanes.all().len();
            for step in 0..count {
                let lane = (self.first_lane + step) % count;
                self.advance_lane(LaneId(lane as u8), io)?;
                if self.is_budget_spent() {
                    self.first_lane = lane + 1;
                    break;
                }
            }
            self.fanout.advance_delivery(self.lanes.view_mut(), io);
            // Each of these may leave work for the lanes or for delivery, which then run again.
            let mut has_more = self.advance_groups(io);
            has_more |= self.ingress.release_retained(&mut self.lanes, io);
            has_more |= self.lanes.advance_retained();
            has_more |= self.fanout.send_lane_requests(&mut self.lanes, io);
            self.fanout.feed_server().advance(self.lanes.view_mut(), io);
            has_more |= self.lanes.start_view_requests(io);
            if !has_more || self.is_budget_spent() {
                return Ok(());
            }
        }
    }

    /// Routes the lane's outputs until it has none or the turn's budget is spent. Each commit is
    /// delivered before the next is taken.
    fn advance_lane(&mut self, lane: LaneId, io: &mut dyn IoContext) -> Result<(), LaneFailure> {
        // This needs no deadline of its own, because heartbeats cause turns often enough.
        if let Some(lost) = self.lanes.lane(lane).poll_truncation(io.now()) {
            tracing::error!(
                "lane {lane} has lost samples from {} to {} that only this node held",
                lost.from,
                lost.through
            );
            self.lanes.request_tombstone(lane, lost, true, io);
        }
        let time = io.knows_time().then(|| io.time());
        while !self.is_budget_spent()
            && let Some(output) = self.lanes.lane(lane).poll(io.now(), time, &self.keyed_context)
        {
            match output {
                LaneOutput::Send { to, message } => {
                    io.send_peer(to, Stream::Replication, BrokerMessage::Raft { lane, message })
                }
                LaneOutput::Disk(job) => io.start_disk_job(lane, job),
                LaneOutput::Respond { route, message } => self.respond(route, message, io),
                LaneOutput::ReadReply(reply) => {
                    self.ingress.send_read_reply(reply, (self.me, self.boot), io)
                }
                LaneOutput::Committed(committed) => self.handle_committed(lane, committed, io),
                LaneOutput::Restored { head } => {
                    self.group_coordinator.handle_stored(lane, head);
                    self.lanes.view_mut().handle_own_item(FeedItem::Skip { lane, head });
                }
                LaneOutput::LeaderChanged => {
                    self.group_coordinator.handle_leader_change(lane, io.now());
                    self.announce_leader(lane, io);
                }
                LaneOutput::ReadIndex(round) => {
                    let head = self.lanes.lane(lane).head();
                    self.lanes.view_mut().handle_own_item(FeedItem::ReadIndex(lane, round, head));
                }
                LaneOutput::Scanned { token, result } => {
                    let page = result.map_err(|error| error.to_string());
                    self.lanes.view_mut().handle_own_item(FeedItem::Page(token, page));
                }
                LaneOutput::Failed(error) => return Err(LaneFailure { lane, error }),
            }
            self.fanout.drain_view(self.lanes.view_mut(), &mut self.pages, io);
        }
        Ok(())
    }

    /// Puts an entry that a local replica has applied into the view, and tells the group
    /// coordinator.
    fn handle_committed(&mut self, lane: LaneId, committed: Committed, io: &dyn IoContext) {
        let is_ready_leader = self.lanes.lane(lane).leader_state().is_some();
        let view = self.lanes.view_mut();
        if let Some(gap) = committed.gap {
            view.handle_own_item(FeedItem::Gap(gap));
        }
        if is_ready_leader && let Some(cause) = &committed.keyed_cause {
            let sample_count = committed.batches.iter().map(|stored| stored.batch.count).sum();
            self.counters.keyed.record(cause, sample_count);
        }
        if committed.batches.is_empty() {
            view.handle_own_item(FeedItem::Commit { lane, head: committed.head, stored: None });
        }
        for stored in committed.batches {
            let head = stored.last_time();
            self.group_coordinator.handle_stored(lane, head);
            if is_ready_leader {
                self.counters.record_stored(lane, &stored.batch, io.time() - head);
            }
            view.handle_own_item(FeedItem::Commit { lane, head, stored: Some(stored) });
        }
        if let Some(name) = committed.changed_group {
            self.group_coordinator.handle_change_applied(&name, self.lanes.all(), io);
        }
    }

    /// Runs the group coordinator. Returns whether it left work for the lanes or for delivery.
    fn advance_groups(&mut self, io: &mut dyn IoContext) -> bool {
        let outputs = self.group_coordinator.advance(self.lanes.all(), io);
        let has_work = outputs.iter().any(|output| !matches!(output, GroupOutput::Respond(..)));
        for output in outputs {
            match output {
                GroupOutput::Respond(route, message) => self.respond(route, message, io),
                GroupOutput::Propose(lane, content) => {
                    self.lanes.lane(lane).propose_group_change(content)
                }
                GroupOutput::Subscribe(request) => {
                    self.handle_subscribe(LinkId::Groups, *request, &Grant::administrator(), io)
                }
                GroupOutput::Credit { id, priority, bytes } => {
                    self.handle_credit(LinkId::Groups, id, priority, bytes)
                }
                GroupOutput::Unsubscribe(id) => {
                    self.handle_unsubscribe(LinkId::Groups, id);
                    io.memory().forget(Holder::Group(id));
                }
            }
        }
        has_work
    }

    /// Whether this turn has used its processor time for live samples, and should take no more commits.
    fn is_budget_spent(&self) -> bool {
        self.fanout.delivery().is_budget_spent()
    }

    /// The address by which a leader on any broker can respond to the local client on `link`.
    fn route_to(&self, link: LinkId) -> Route {
        Route { broker: self.me, link }
    }

    /// Sends a leader's response toward its client. A local client gets it only if it still waits,
    /// since its link may have closed.
    fn respond(&self, Route { broker, link }: Route, message: ToClient, io: &mut dyn IoContext) {
        let stream = message.stream();
        if broker != self.me {
            io.send_peer(broker, stream, BrokerMessage::Reply { link, message: Box::new(message) });
            return;
        }
        let is_awaited = match message {
            ToClient::GroupResponse { id, caller, .. } => {
                self.group_router.awaits_response(link, id, caller)
            }
            _ => self.ingress.awaits_response(link),
        };
        if is_awaited {
            io.send_client(link, stream, message);
        }
    }

    /// The lane's leader or term has changed, so followers are told and its publishers resend.
    fn announce_leader(&mut self, lane: LaneId, io: &mut dyn IoContext) {
        let leader = self.lanes.leader(lane);
        self.fanout.feed_server().handle_leader_change(lane, leader, io);
        if leader.is_some() {
            self.ingress.ask_to_resend(|other| other == lane, io);
        }
    }

    /// When [`advance`](Self::advance) must next be called, if nothing else happens.
    pub fn deadline(&self) -> Moment {
        let of_parts = self.fanout.deadline().min(self.group_coordinator.deadline());
        self.lanes().iter().map(Lane::deadline).fold(of_parts, Moment::min)
    }

    /// Takes a request of `user` to take or delete a named publisher's name. The client repeats it if
    /// no leader responds.
    pub fn handle_claim(
        &mut self,
        (link, id): (LinkId, RequestId),
        claim: PublisherClaim,
        user: &str,
        io: &mut dyn IoContext,
    ) -> Result<(), Refusal> {
        if claim.lane.0 >= self.lanes.count() {
            return Err(Refusal::Invalid("there is no such lane".into()));
        }
        if claim.name.len() > PublisherClaim::MAX_NAME_BYTES {
            return Err(Refusal::Invalid("the publisher's name is too long to list".into()));
        }
        self.fanout.handle_claim(link, &claim, io);
        let routed = RoutedClaim { route: self.route_to(link), id, claim, user: user.to_owned() };
        self.ingress.handle_claim(routed, &mut self.lanes, io);
        Ok(())
    }

    /// Forwards a gateway's request about an MQTT session to the leader of the session's lane. The
    /// gateway repeats the request if no leader responds, or when the way to the leader changes.
    pub fn handle_mqtt_session_request(
        &mut self,
        link: LinkId,
        request: MqttSessionRequest,
        io: &mut dyn IoContext,
    ) {
        let connection = ConnectionAddress { route: self.route_to(link), boot: self.boot };
        self.ingress.handle_mqtt_session_request(connection, request, &mut self.lanes, io);
    }

    /// Takes a request about a durable subscription or group, in which any channel has been
    /// resolved. The client repeats it if no coordinator responds.
    pub fn handle_group_request(
        &mut self,
        link: LinkId,
        request: GroupRequest,
        grant: Arc<Grant>,
        io: &mut dyn IoContext,
    ) {
        let caller = Caller { route: self.route_to(link), grant };
        if let Some((caller, request)) =
            self.group_router.route(caller, request, &self.storage_status, &self.lanes, io)
        {
            self.group_coordinator.handle_request(caller, request, self.lanes.all(), io);
        }
    }

    /// Removes the groups of MQTT shared subscriptions that have had no member since `before`.
    /// `keep_subscribed` is given the names to be removed, and must take out of that set those to which
    /// an MQTT session still subscribes.
    pub fn end_deserted_groups(
        &mut self,
        before: Timestamp,
        keep_subscribed: impl FnOnce(&mut BTreeSet<String>, &[Lane]),
        io: &dyn IoContext,
    ) {
        self.group_coordinator.end_deserted_groups(before, keep_subscribed, self.lanes.all(), io);
    }

    /// Takes a client's advertisement, or its probe, which only asks whether a topic has subscribers.
    /// The response follows once every live broker has checked it.
    pub fn handle_listener_query(
        &mut self,
        id: (LinkId, RequestId),
        query: ListenerQuery,
        io: &mut dyn IoContext,
    ) -> Result<(), Refusal> {
        self.fanout.handle_listener_query(id, query, &self.limits, io)
    }

    /// Ends the advertisement or probe that the client sent with this request id.
    pub fn handle_retract(&mut self, link: LinkId, id: RequestId, io: &mut dyn IoContext) {
        self.fanout.advertisements().retract((link, id), io);
    }

    /// Takes a new subscription, or new patterns and filters for a running one. A later turn confirms
    /// it.
    pub fn handle_subscribe(
        &mut self,
        link: LinkId,
        request: Subscribe,
        grant: &Grant,
        io: &mut dyn IoContext,
    ) {
        let read_index = self.lanes.view_mut().read_index();
        self.fanout.delivery_mut().handle_subscribe(link, request, grant, read_index, io);
    }

    /// The link's user has other rights now, which may restrict or end its subscriptions.
    pub fn handle_grant(&mut self, link: LinkId, grant: &Grant, io: &mut dyn IoContext) {
        self.fanout.delivery_mut().handle_grant(link, grant, io);
    }

    /// The client has consumed `bytes` of a subscription's flow-control window, so that more may be
    /// sent.
    pub fn handle_credit(
        &mut self,
        link: LinkId,
        id: SubscriptionId,
        priority: Priority,
        bytes: u32,
    ) {
        self.fanout.delivery_mut().handle_credit(link, id, priority, bytes);
    }

    /// Has a subscription's progress reported until it has been sent everything through `time`.
    pub fn handle_await_time(
        &mut self,
        link: LinkId,
        id: SubscriptionId,
        time: Timestamp,
        io: &dyn IoContext,
    ) {
        self.fanout.delivery_mut().handle_await_time(link, id, time, io);
    }

    /// Ends a subscription, or stops passing on a group's responses, whichever has this id.
    pub fn handle_unsubscribe(&mut self, link: LinkId, id: SubscriptionId) {
        self.fanout.delivery_mut().handle_unsubscribe(link, id);
        self.group_router.handle_unsubscribe(link, id);
    }

    /// A link that was full, or was denied memory, can take samples again.
    pub fn handle_room(&mut self, link: LinkId) {
        self.fanout.delivery_mut().handle_room(link);
    }

    /// A client's link has closed. Its subscriptions are removed over the next turns.
    pub fn handle_lost_client(&mut self, link: LinkId, io: &mut dyn IoContext) {
        self.ingress.handle_lost_client(link);
        self.group_router.handle_lost_client(link);
        self.fanout.handle_lost_client(link, io);
    }

    /// Routes another broker's message to the part that it is for. Returns false for a message that no
    /// broker would send.
    #[must_use]
    pub fn handle_peer_message(
        &mut self,
        from: NodeId,
        message: BrokerMessage,
        io: &mut dyn IoContext,
    ) -> bool {
        match message {
            BrokerMessage::Reply { link, message } => {
                self.respond(self.route_to(link), *message, io)
            }
            BrokerMessage::ReadReply(reply) => {
                self.ingress.send_read_reply(*reply, (self.me, self.boot), io)
            }
            BrokerMessage::Group { link, request, grant } => {
                let caller = Caller { route: Route { broker: from, link }, grant };
                self.group_coordinator.handle_request(caller, *request, self.lanes.all(), io);
            }
            BrokerMessage::Advertisement(message) => {
                self.fanout.handle_advertisement_message(from, message, io)
            }
            BrokerMessage::Relay(message) => {
                return self.fanout.handle_relay_message(from, message, io);
            }
            BrokerMessage::Feed(message) => return self.handle_feed_message(from, message, io),
            for_lane => return self.lanes.handle_peer_message(from, for_lane, io).is_some(),
        }
        true
    }

    /// Takes a follower's request, or an item from the broker that feeds this one. Returns false for a
    /// message that no broker would send.
    fn handle_feed_message(
        &mut self,
        from: NodeId,
        message: FeedMessage,
        io: &mut dyn IoContext,
    ) -> bool {
        match message {
            FeedMessage::Request(feed_id, request) => {
                if let FeedRequest::Mark(lane, time) = request
                    && lane.0 < self.lanes.count()
                    && self.lanes.view().head(lane) < time
                {
                    self.lanes.request_mark(lane, time, io);
                }
                let leaders: Vec<_> = self.leaders().collect();
                let view = self.lanes.view_mut();
                self.fanout.feed_server().handle_request(
                    (from, feed_id),
                    request,
                    view,
                    &leaders,
                    io,
                )
            }
            FeedMessage::Item(feed_id, item) => {
                if let FeedItem::Commit { stored: Some(stored), .. } = &item {
                    self.fed_samples += stored.samples().count() as u64;
                }
                let result = self.lanes.view_mut().handle_fed_item(from, feed_id, item);
                if let Ok(Some(lane)) = result {
                    self.announce_leader(lane, io);
                }
                result.is_ok()
            }
        }
    }

    /// The failure detector has begun or ceased to suspect the peer.
    pub fn handle_suspicion(&mut self, peer: NodeId, suspected: bool, io: &dyn IoContext) {
        for replica in self.replicas() {
            replica.handle_suspicion(peer, suspected, io.now());
        }
        self.fanout.handle_suspicion(peer, suspected, io);
        if suspected {
            self.group_coordinator.handle_peer_disruption(peer, io.now());
        }
    }

    /// The cluster map has changed.
    pub fn handle_map(&mut self, io: &dyn IoContext) {
        self.fanout.handle_map(io);
    }

    /// A peer session has begun, so whatever may have been lost with the last one is sent again.
    pub fn handle_new_peer_link(&mut self, peer: NodeId, io: &mut dyn IoContext) {
        for replica in self.replicas() {
            replica.handle_new_link(peer);
        }
        self.fanout.handle_new_peer_link(peer, io);
        self.group_coordinator.handle_peer_disruption(peer, io.now());
        self.ingress.ask_to_resend(|lane| self.lanes.leader(lane) == Some(peer), io);
    }

    /// A peer session has ended. If the peer fed this broker, the source becomes [`Source::None`].
    pub fn handle_lost_peer_link(&mut self, peer: NodeId, io: &mut dyn IoContext) {
        self.fanout.forget_peer(peer);
        if self.source() == Source::Peer(peer) {
            self.set_source(Source::None, io);
        }
        self.fanout.handle_lost_relay_link(peer, io);
    }

    /// Where this broker reads the lanes.
    pub fn source(&self) -> Source {
        self.lanes.view().source()
    }

    /// Reads the lanes from another source. Subscriptions go on from where they are.
    pub fn set_source(&mut self, source: Source, io: &mut dyn IoContext) {
        self.lanes.switch_source(source, self.fanout.is_view_needed(), io);
        for lane in LaneId::all(self.lanes.count()) {
            self.announce_leader(lane, io);
        }
    }

    /// Reads a page of history into [`pages`](Self::pages). `token` must be at least
    /// [`FIRST_NODE_TOKEN`](crate::FIRST_NODE_TOKEN).
    pub fn scan(&mut self, token: u64, lane: LaneId, query: ScanQuery) {
        self.lanes.scan(token, lane, query);
    }

    /// Asks the lane to commit a tombstone, which removes a span of history. If another broker leads
    /// the lane, it is asked only if the tombstone `is_overdue`, since a leader usually finds the same
    /// ones by itself.
    pub fn request_tombstone(
        &mut self,
        lane: LaneId,
        tombstone: RangeTombstone,
        is_overdue: bool,
        io: &mut dyn IoContext,
    ) {
        self.lanes.request_tombstone(lane, tombstone, is_overdue, io);
    }

    /// Asks the lane's leader to commit a mark: an entry with no samples, which moves the head to
    /// `time`. The request may be lost, so repeat it until the head is there.
    pub fn request_mark(&mut self, lane: LaneId, time: Timestamp, io: &mut dyn IoContext) {
        self.lanes.request_mark(lane, time, io);
    }

    /// A lane for a new publisher: one that this broker leads, if there is one.
    pub fn suggest_lane(&mut self) -> LaneId {
        self.lanes.suggest_lane()
    }

    /// This node's replicas in lane order. They are blank unless the node has been made a store.
    pub fn lanes(&self) -> &[Lane] {
        self.lanes.all()
    }

    /// This node's replica of a lane, which must be one of the cluster's.
    pub fn lane(&mut self, id: LaneId) -> &mut Lane {
        self.lanes.lane(id)
    }

    /// The Raft replicas, in lane order.
    pub fn replicas(&mut self) -> impl Iterator<Item = &mut Replica> {
        self.lanes.all_mut().iter_mut().map(|lane| &mut lane.replica)
    }

    /// Each lane's leader, as far as this broker knows.
    pub fn leaders(&self) -> impl Iterator<Item = Option<NodeId>> {
        LaneId::all(self.lanes.count()).map(|lane| self.lanes.leader(lane))
    }

    /// The limits that this broker enforces.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The size of the lanes' logs on this node.
    pub fn stored_bytes(&self) -> u64 {
        self.lanes().iter().map(|lane| lane.replica.stored_bytes()).sum()
    }

    /// The latest time that this broker has seen in any lane.
    pub fn latest_lane_time(&self) -> Timestamp {
        let heads = LaneId::all(self.lanes.count()).map(|lane| self.lanes.view().head(lane));
        heads.fold(Timestamp::START, Timestamp::max)
    }

    /// What the latest turn did.
    pub fn work(&self) -> TurnWork {
        self.fanout.delivery().turn_work()
    }

    /// How many subscriptions there are, confirmed or not.
    pub fn subscription_count(&self) -> usize {
        self.fanout.delivery().subscription_count()
    }

    /// How many subscriptions the link has, confirmed or not.
    pub fn subscription_count_of(&self, link: LinkId) -> usize {
        self.fanout.delivery().subscription_count_of(link)
    }

    /// The link of each subscription that reads from history, with the time that it has come to.
    pub fn lagging_subscriptions(&self) -> impl Iterator<Item = (LinkId, Timestamp)> {
        self.fanout.delivery().lagging_subscriptions()
    }
}
