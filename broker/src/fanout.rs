//! The broker's outgoing half: it takes committed and best-effort samples to this broker's
//! subscriptions, and to the peers that want them.
//!
//! [`Fanout`] only routes between its four parts: delivery, the feed server, the relay and the
//! advertisements. They are together because all depend on what this broker's subscriptions want.
//!
//! The *view* is the stream of committed batches that this broker reads. The *feed server* passes it on
//! to *followers*, the brokers that this one feeds. The *relay* carries best-effort samples between
//! brokers.

use tidings_protocol::wire::{Gap, GapReason, LinkId, PublisherClaim, Refusal};
use tidings_protocol::{Batch, Limits, Moment, NodeId, Timestamp};

use crate::advertisements::Advertisements;
use crate::config::BrokerConfig;
use crate::delivery::{Delivery, LaneRequest};
use crate::feed::{FIRST_FEED_TOKEN, FeedServer, LaneView, ViewEvent};
use crate::io_context::IoContext;
use crate::lane_router::LaneRouter;
use crate::log::Page;
use crate::message::{AdvertisementMessage, ListenerQuery, QueryId, RelayMessage, Scan};
use crate::routing::{Relay, Relayed};

/// The node's own scans must have this token or a higher one. The broker's scans have lower tokens.
pub const FIRST_NODE_TOKEN: u64 = 1 << 63;

/// Everything that sends samples on from this broker.
pub struct Fanout {
    delivery: Delivery,
    feed_server: FeedServer,
    relay: Relay,
    advertisements: Advertisements,
}

impl Fanout {
    pub fn new(config: &BrokerConfig, heads: Vec<Timestamp>) -> Self {
        Self {
            delivery: Delivery::new(config, heads),
            feed_server: FeedServer::default(),
            relay: Relay::new(config.me),
            advertisements: Advertisements::new(config.me),
        }
    }

    pub fn delivery(&self) -> &Delivery {
        &self.delivery
    }

    pub fn delivery_mut(&mut self) -> &mut Delivery {
        &mut self.delivery
    }

    pub fn feed_server(&mut self) -> &mut FeedServer {
        &mut self.feed_server
    }

    pub fn advertisements(&mut self) -> &mut Advertisements {
        &mut self.advertisements
    }

    /// Whether any subscription or follower needs the view to go on without a break.
    pub fn is_view_needed(&self) -> bool {
        self.delivery.subscription_count() > 0 || self.feed_server.followers().next().is_some()
    }

    pub fn deadline(&self) -> Moment {
        self.delivery.deadline().min(self.feed_server.deadline())
    }

    /// Resets the turn's budget, and does what needs doing only once in a turn.
    pub fn begin_turn(&mut self, view: &mut LaneView, io: &mut dyn IoContext) {
        self.relay.report_missed(io);
        self.advertisements.advance(io);
        self.delivery.begin_turn();
        view.set_downstream(self.feed_server.followers(), io);
        self.feed_server.review_interest(view, &self.relay, io);
    }

    /// Passes the view's events to followers and subscriptions, until none is left or the turn's
    /// budget is spent. The results of the node's scans go to `node_pages`.
    pub fn drain_view(
        &mut self,
        view: &mut LaneView,
        node_pages: &mut Vec<(u64, Result<Page, String>)>,
        io: &mut dyn IoContext,
    ) {
        while !self.delivery.is_budget_spent()
            && let Some(event) = view.poll(io)
        {
            match event {
                ViewEvent::Commit { lane, previous_head, head, stored } => {
                    let cpu_cost = self.feed_server.handle_commit(
                        lane,
                        (previous_head, head),
                        stored.as_ref(),
                        &self.relay,
                        io,
                    );
                    self.delivery.charge(cpu_cost);
                    self.delivery.handle_commit(lane, head, stored, io);
                }
                ViewEvent::Skip(lane, head) => self.delivery.handle_skip(lane, head),
                ViewEvent::Gap(gap) => {
                    self.feed_server.handle_gap(gap, io);
                    self.delivery.handle_gap(gap, io);
                }
                ViewEvent::InterestVersions => {
                    self.feed_server.review_interest(view, &self.relay, io)
                }
                ViewEvent::ReadIndex(lane, round) => self.delivery.handle_read_index(lane, round),
                ViewEvent::Page(token @ FIRST_NODE_TOKEN.., _, page) => {
                    node_pages.push((token, page))
                }
                ViewEvent::Page(token @ FIRST_FEED_TOKEN.., lane, page) => self
                    .feed_server
                    .handle_page(token, (lane, view.head(lane)), page, &self.relay, io),
                ViewEvent::Page(token, lane, page) => {
                    self.delivery.handle_page(token, lane, page, io)
                }
            }
        }
    }

    /// Announces changes of interest, confirms the subscriptions that are ready, and runs replay
    /// and progress reports.
    pub fn advance_delivery(&mut self, view: &mut LaneView, io: &mut dyn IoContext) {
        let summary = self.delivery.interest_summary();
        let acknowledged = self.relay.announce(summary, io);
        let usable = view.confirm_interest(acknowledged, summary.version());
        // A subscription needs its samples to come here, and a time to judge expiry by.
        if let Some(version) = usable
            && io.knows_time()
        {
            self.delivery.confirm_ready(version, self.advertisements.active(), io);
        }
        self.delivery.advance(io);
        self.advertisements.report_mismatches(self.delivery.take_mismatches(), io);
    }

    /// Passes on delivery's requests to read history, and to move idle lanes' heads. Returns whether
    /// there were any.
    pub fn send_lane_requests(&mut self, lanes: &mut LaneRouter, io: &mut dyn IoContext) -> bool {
        let mut has_sent = false;
        while let Some((lane, request)) = self.delivery.poll_request() {
            match request {
                LaneRequest::Scan { token, query, patterns } => {
                    let scan = Scan { lane, query, patterns, min_head: Timestamp::START };
                    lanes.view_mut().scan(token, scan);
                }
                LaneRequest::Mark(time) => lanes.request_mark(lane, time, io),
            }
            has_sent = true;
        }
        has_sent
    }

    /// Sends a local client's best-effort batch to the peers and subscriptions that want it.
    pub fn publish_best_effort(&mut self, batch: &Batch, io: &mut dyn IoContext) {
        self.relay.publish(batch, io);
        self.delivery.handle_best_effort(batch, io);
    }

    /// Gives a peer's message to the relay, and any resulting samples or gap to local subscriptions.
    /// Returns false for a message that no broker would send.
    pub fn handle_relay_message(
        &mut self,
        from: NodeId,
        message: RelayMessage,
        io: &mut dyn IoContext,
    ) -> bool {
        match self.relay.handle_message(from, message, io) {
            Relayed::Samples(batch) => self.delivery.handle_best_effort(&batch, io),
            Relayed::Gap(span) => self.report_best_effort_gap(span, io),
            Relayed::Nothing => {}
            Relayed::Malformed => return false,
        }
        true
    }

    /// Tells every subscription that best-effort samples between these two times may have been lost on
    /// their way from another broker.
    fn report_best_effort_gap(&mut self, span: (Timestamp, Timestamp), io: &mut dyn IoContext) {
        self.delivery.handle_gap(Gap::new(GapReason::BestEffortLink, span), io);
    }

    /// Takes a client's advertisement, or its question whether a topic has subscribers.
    pub fn handle_listener_query(
        &mut self,
        id: QueryId,
        query: ListenerQuery,
        limits: &Limits,
        io: &mut dyn IoContext,
    ) -> Result<(), Refusal> {
        self.advertisements.handle_query(id, query, limits, &mut self.delivery, io)
    }

    pub fn handle_advertisement_message(
        &mut self,
        from: NodeId,
        message: AdvertisementMessage,
        io: &mut dyn IoContext,
    ) {
        self.advertisements.handle_message(from, message, &mut self.delivery, io);
    }

    /// Has a named publisher's mismatches go to the link that claims it. A `holder` of 0 deletes the
    /// name, and a `replaces` of 0 means that the name had no holder.
    pub fn handle_claim(&mut self, link: LinkId, claim: &PublisherClaim, io: &mut dyn IoContext) {
        if claim.holder == 0 {
            return;
        }
        // The previous holder may cause a mismatch, which is reported only once, before the new
        // holder has published.
        self.advertisements.register_publisher(link, claim.publisher);
        if claim.replaces != 0 {
            self.advertisements.handle_new_holder(claim.publisher, &mut self.delivery, io);
        }
    }

    pub fn handle_lost_client(&mut self, link: LinkId, io: &mut dyn IoContext) {
        self.advertisements.handle_lost_client(link, io);
        self.delivery.handle_lost_client(link);
    }

    /// The failure detector has begun or ceased to suspect the peer, which may change best-effort
    /// routes.
    pub fn handle_suspicion(&mut self, peer: NodeId, suspected: bool, io: &dyn IoContext) {
        self.relay.handle_suspicion(peer, suspected);
        self.handle_map(io);
        self.advertisements.handle_suspicion(peer, suspected);
    }

    /// Chooses the routes for best-effort samples again, from the current cluster map.
    pub fn handle_map(&mut self, io: &dyn IoContext) {
        self.relay.review_routes(io.map(), io.time());
    }

    /// Sends a newly linked peer this broker's whole interest summary, and its clients' advertisements
    /// and open probes.
    pub fn handle_new_peer_link(&mut self, peer: NodeId, io: &mut dyn IoContext) {
        self.relay.handle_new_link(peer, self.delivery.interest_summary(), io);
        self.advertisements.handle_new_link(peer, io);
    }

    /// Forgets the peer's advertisements, and stops feeding it.
    pub fn forget_peer(&mut self, peer: NodeId) {
        self.advertisements.handle_lost_link(peer);
        self.feed_server.remove_follower(peer);
    }

    /// Tells subscribers if best-effort samples may have been lost with the link to the peer.
    pub fn handle_lost_relay_link(&mut self, peer: NodeId, io: &mut dyn IoContext) {
        if let Some(span) = self.relay.handle_lost_link(peer, io.time()) {
            self.report_best_effort_gap(span, io);
        }
    }
}
