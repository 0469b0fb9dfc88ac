//! The gateway's core. It owns an endpoint for each socket, routes socket events and broker messages to
//! the endpoints, and advances those that have work to do. The node calls it in each of its turns.
//!
//! A turn has a work budget, so that busy clients cannot hold up the node's heartbeats.
//!
//! An endpoint is the state machine of one MQTT connection or long-lived HTTP request. Each has an
//! in-process link to the node's broker, and is "admitted" once the node has accepted its sign-in.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tidings_client_core::Error;
use tidings_protocol::access::{Grant, ListenerKind, LoginAttempt, Protocol};
use tidings_protocol::memory::{Lease, MemoryBudget, Purpose};
use tidings_protocol::wire::{
    BrokerStatus, LinkId, Refusal, SubscriptionReport, ToBroker, ToClient, Welcome,
};
use tidings_protocol::{Address, LaneId, Moment, PublisherId, Rules, Settings, Timestamp};

use crate::context::{Availability, EndpointContext, SharedState};
use crate::endpoint::Endpoint;
use crate::http::{HttpPublisher, PendingRequests};
use crate::http_dispatch::route_http_request;
use crate::mqtt::Connection;
use crate::takeover::{Claim, TakeoverQueue};
use crate::timers::Timers;
use crate::{
    GatewayConfig, HttpRequest, Rejection, Request, SignIn, SocketAction, SocketEvent, SocketId,
    StreamKey,
};

/// The pseudo-socket whose link carries every sample and keyed write that comes over HTTP.
const HTTP_PUBLISHER_SOCKET: SocketId = SocketId(LinkId::MAX_SOCKET);
/// About the most packets that one turn reads and writes.
const WORK_BUDGET_PER_TURN: usize = 8192;
/// What advancing an endpoint costs of the work budget, besides its packets.
const WORK_PER_ENDPOINT: usize = 16;
/// Clients are sent to other brokers once this broker has not served for this long.
const MAX_INTERRUPTION: Duration = Duration::from_secs(2);
/// A pause this long between turns means that the node itself stalled. No client is timed out for as long
/// again, so that what it sent meanwhile can be read first.
const STALL: Duration = Duration::from_millis(500);
/// While partly received CONNECT packets take this much in all, further large ones are refused.
const MAX_PARTIAL_CONNECT_BYTES: usize = 8 << 20;

/// What the node tells the gateway at the start of a turn.
pub struct TurnInputs<'a> {
    /// The monotonic clock.
    pub now: Moment,
    /// Cluster time.
    pub time: Timestamp,
    /// Whether the broker is serving, as native clients are told.
    pub status: &'a BrokerStatus,
    /// Whether the node's replicas are behind or damaged.
    pub is_lagging: bool,
    /// The operator's QoS rules.
    pub rules: &'a Rules,
    /// The cluster's settings, in which the gateway looks up channels.
    pub settings: &'a Arc<Settings>,
    /// Returns the lane that a new publisher should take.
    pub suggest_lane: &'a mut dyn FnMut() -> LaneId,
    /// Returns the listeners of other brokers that take clients.
    pub other_listeners: &'a dyn Fn() -> Vec<(ListenerKind, Address)>,
}

/// An endpoint, with what the gateway tracks about it.
struct Entry {
    endpoint: Endpoint,
    grant: Arc<Grant>,
    /// The memory lease for the samples that wait to be written to the client.
    send_lease: Lease,
    /// Whether the socket is in the gateway's `dirty` queue.
    is_dirty: bool,
    /// The time of the socket's timer, which may be earlier than the endpoint needs.
    wake_at: Moment,
    /// An MQTT connection's place in the takeover queue, once it has signed in.
    claim: Option<Claim>,
}

/// The MQTT and HTTP front end of one node, as a state machine without I/O.
///
/// Call the `handle_` methods in any order, then [`advance`](Self::advance), then drain the `poll_`
/// methods. Do so again by the [`deadline`](Self::deadline).
pub struct Gateway {
    shared: SharedState,
    /// Part of every link id, so that a message for a link from before the node's restart is ignored.
    incarnation: u32,
    /// The driver's limit on sockets bounds this map. An entry outlives its socket until its MQTT session
    /// has been closed.
    entries: BTreeMap<SocketId, Entry>,
    /// How many entries are clients, and not one-off requests.
    client_count: u32,
    http_publisher: HttpPublisher,
    pending_requests: PendingRequests,
    /// The sockets whose endpoints must be advanced. Each is listed at most once.
    dirty: VecDeque<SocketId>,
    timers: Timers,
    takeovers: TakeoverQueue,
    /// The sum of every connection's `partial_connect_bytes`.
    partial_connect_bytes: usize,
    /// When the broker was last seen serving.
    served_at: Moment,
}

impl Gateway {
    /// Creates a gateway with no sockets. `boot` must differ each time the node starts. No MQTT session
    /// outlasts its connection by more than `max_session_expiry`.
    pub fn new(
        config: GatewayConfig,
        welcome: Welcome,
        memory: MemoryBudget,
        max_session_expiry: Duration,
        boot: u64,
        now: Moment,
    ) -> Self {
        let mut random = fastrand::Rng::with_seed(boot);
        let http_publisher = HttpPublisher::new(PublisherId(random.u128(..)), welcome.lanes);

        Self {
            shared: SharedState::new(config, welcome, memory, max_session_expiry, random, now),
            incarnation: (boot % LinkId::INCARNATIONS) as u32,
            entries: BTreeMap::new(),
            client_count: 0,
            http_publisher,
            pending_requests: PendingRequests::default(),
            dirty: VecDeque::new(),
            timers: Timers::new(now),
            takeovers: TakeoverQueue::default(),
            partial_connect_bytes: 0,
            served_at: now,
        }
    }

    /// How many MQTT connections and event streams are open.
    pub fn client_count(&self) -> u32 {
        self.client_count
    }

    /// How many subscriptions an MQTT connection has. `None` if the link is no MQTT connection's.
    pub fn subscription_count(&self, link: LinkId) -> Option<usize> {
        match &self.entries.get(&self.socket_of(link)?)?.endpoint {
            Endpoint::Mqtt(connection) => Some(connection.subscription_count()),
            _ => None,
        }
    }

    /// Takes the next request for the node, with the link that it is made on.
    pub fn poll_request(&mut self) -> Option<(LinkId, Request)> {
        self.shared.poll_request()
    }

    /// Takes the next action for the socket driver.
    pub fn poll_socket(&mut self) -> Option<(SocketId, SocketAction)> {
        self.shared.poll_action()
    }

    /// When the gateway needs its next turn, even if nothing arrives.
    pub fn deadline(&self) -> Moment {
        if !self.dirty.is_empty()
            || self.pending_requests.has_admitted()
            || self.shared.has_requests()
        {
            return Moment(0);
        }
        self.timers.deadline().min(self.http_publisher.deadline())
    }

    /// Takes an event from the socket driver.
    pub fn handle_socket(&mut self, event: SocketEvent) {
        match event {
            SocketEvent::Opened { socket, login, request: None } => {
                let receive_lease = self.context(socket).new_memory_lease(Purpose::Receiving);
                let connection = Box::new(Connection::new(login, receive_lease));
                self.insert(socket, Endpoint::Mqtt(connection), self.shared.welcome.grant.clone());
            }
            SocketEvent::Opened { socket, login, request: Some(request) } => {
                self.authenticate_http_request(socket, *login, request)
            }
            SocketEvent::Received { socket, bytes } => {
                if let Some(Endpoint::Mqtt(connection)) = self.mark_dirty(socket) {
                    connection.handle_received(bytes);
                }
            }
            SocketEvent::Written { socket, bytes } => {
                if let Some(endpoint) = self.mark_dirty(socket) {
                    endpoint.handle_written(bytes);
                }
            }
            SocketEvent::Closed { socket } => {
                if let Some(endpoint) = self.mark_dirty(socket) {
                    endpoint.handle_closed();
                } else if self.pending_requests.cancel_unless_write(socket) {
                    self.context(socket).request(Request::Disconnect);
                }
            }
        }
    }

    /// Takes the node's response to a [`Request::SignIn`], and later each change to the link's grant.
    /// An error ends the link.
    pub fn handle_admission(&mut self, link: LinkId, admission: Result<Arc<Grant>, Refusal>) {
        let Some(socket) = self.socket_of(link) else { return };
        self.mark_dirty(socket);
        match (admission, self.entries.get_mut(&socket)) {
            (Ok(grant), Some(entry)) => {
                if let Endpoint::Mqtt(connection) = &mut entry.endpoint {
                    connection.handle_admitted();
                }
                entry.grant = grant;
            }
            (Err(refusal), Some(entry)) => entry.endpoint.handle_refused(refusal),
            (Ok(grant), None) => self.pending_requests.set_grant(socket, grant),
            (Err(refusal), None) => {
                self.pending_requests.remove(socket);
                self.context(socket).request(Request::Disconnect);
                let rejection = match refusal {
                    Refusal::Denied(reason) => Rejection::Unauthorized(reason),
                    Refusal::Refused(reason) => Rejection::Busy(reason),
                    other => Error::Unreachable(other.into_reason()).into(),
                };
                self.shared.respond_and_close(socket, Err(rejection));
            }
        }
    }

    /// Wakes the link's endpoint, which waited for memory to read a packet, now that the budget has room.
    pub fn handle_memory(&mut self, link: LinkId) {
        if let Some(socket) = self.socket_of(link) {
            self.mark_dirty(socket);
        }
    }

    /// Takes a message that the broker has sent on one of the gateway's links.
    pub fn handle_message(&mut self, link: LinkId, message: ToClient) {
        let Some(socket) = self.socket_of(link) else { return };
        self.mark_dirty(socket);
        let mut entry = self.entries.get_mut(&socket);
        let grant = entry.as_ref().map_or(&self.shared.welcome.grant, |entry| &entry.grant).clone();
        let cx = &mut EndpointContext { shared: &mut self.shared, socket, link, grant };
        if let (Some(entry), ToClient::Deliver { run, .. }) = (&mut entry, &message) {
            // Advancing the endpoint counts its memory afresh, but the broker may send more before that.
            entry.send_lease.set_roughly(entry.send_lease.bytes() + run.cost() as usize);
        }
        let endpoint = entry.map(|entry| &mut entry.endpoint);
        if let ToClient::ReportSubscriptions { id, topic } = message {
            let reports = match endpoint {
                Some(Endpoint::Mqtt(connection)) => {
                    SubscriptionReport::select(connection.subscription_reports(), &topic)
                }
                Some(Endpoint::EventStream(stream)) => vec![stream.subscription_report()],
                _ => Vec::new(),
            };
            cx.send(ToBroker::SubscriptionReports { id, reports });
            return;
        }
        match endpoint {
            Some(Endpoint::Control(call)) => call.handle_message(message, cx),
            Some(Endpoint::Read(call)) => call.handle_message(message, cx),
            Some(Endpoint::Mqtt(connection)) => connection.handle_message(message, cx),
            Some(Endpoint::EventStream(stream)) => stream.handle_message(message, cx),
            None if socket == HTTP_PUBLISHER_SOCKET => {
                self.http_publisher.handle_message(&message, cx)
            }
            None => {}
        }
    }

    /// Takes the node's present state, refills the work budget and fires the timers that are due. Call it
    /// once at the start of each of the node's turns, and then [`advance`](Self::advance) as often as needed.
    pub fn begin_turn(&mut self, inputs: TurnInputs<'_>) {
        let TurnInputs { now, time, status, .. } = inputs;
        if now - self.shared.now >= STALL {
            self.timers.suspend_until(now + STALL);
            self.served_at = self.served_at.max(now - MAX_INTERRUPTION / 2);
        }
        self.shared.now = now;
        self.update_availability(status, now);
        if self.shared.availability == Availability::Closed && !self.dirty.is_empty() {
            self.shared.other_listeners = (inputs.other_listeners)();
        }
        if !self.pending_requests.is_empty() {
            self.http_publisher.ensure_outbox(inputs.suggest_lane, now);
        }
        self.shared.welcome.status.knows_time = status.knows_time;
        self.shared.qos_rules.update(inputs.rules);
        self.shared.is_lagging = inputs.is_lagging;
        if !Arc::ptr_eq(&self.shared.settings, inputs.settings) {
            self.shared.settings = inputs.settings.clone();
        }
        self.shared.time = time;
        self.shared.work_budget = WORK_BUDGET_PER_TURN;
        while let Some(socket) = self.timers.pop_due(now) {
            if let Some(entry) = self.entries.get_mut(&socket) {
                entry.wake_at = Moment::NEVER;
            }
            self.mark_dirty(socket);
        }
        self.shared.may_time_out = !self.timers.is_suspended(now);
    }

    /// Serves the HTTP requests that have been admitted, and advances dirty endpoints until the turn's
    /// work budget is used up.
    pub fn advance(&mut self) {
        for (socket, request, grant) in self.pending_requests.take_admitted() {
            self.serve_http_request(socket, *request, grant);
        }
        self.http_publisher.advance(&mut EndpointContext {
            socket: HTTP_PUBLISHER_SOCKET,
            link: self.link_of(HTTP_PUBLISHER_SOCKET),
            grant: self.shared.welcome.grant.clone(),
            shared: &mut self.shared,
        });
        while self.shared.work_budget > WORK_PER_ENDPOINT
            && let Some(socket) = self.dirty.pop_front()
        {
            self.shared.work_budget -= WORK_PER_ENDPOINT;
            self.advance_endpoint(socket);
        }
    }

    fn link_of(&self, socket: SocketId) -> LinkId {
        LinkId::Gateway { incarnation: self.incarnation, socket: socket.0 }
    }

    /// `None` if the link does not belong to this incarnation of the gateway.
    fn socket_of(&self, link: LinkId) -> Option<SocketId> {
        match link {
            LinkId::Gateway { incarnation, socket } if incarnation == self.incarnation => {
                Some(SocketId(socket))
            }
            _ => None,
        }
    }

    /// A context for work on `socket` that does not depend on its user's rights.
    fn context(&mut self, socket: SocketId) -> EndpointContext<'_> {
        let link = self.link_of(socket);
        let grant = self.shared.welcome.grant.clone();
        EndpointContext { shared: &mut self.shared, socket, link, grant }
    }

    /// Queues the socket's endpoint to be advanced, and returns it. `None` if the socket has no endpoint.
    fn mark_dirty(&mut self, socket: SocketId) -> Option<&mut Endpoint> {
        let entry = self.entries.get_mut(&socket)?;
        if !entry.is_dirty {
            entry.is_dirty = true;
            self.dirty.push_back(socket);
        }
        Some(&mut entry.endpoint)
    }

    /// Works out whether the broker takes clients, and wakes every endpoint if that has changed.
    fn update_availability(&mut self, status: &BrokerStatus, now: Moment) {
        let availability = if status.serving {
            self.served_at = now;
            Availability::Serving
        } else if status.is_closed || now - self.served_at >= MAX_INTERRUPTION {
            Availability::Closed
        } else {
            // A broker that is closed stays closed until it serves again.
            self.shared.availability.max(Availability::Interrupted)
        };
        if self.shared.availability != availability {
            self.shared.availability = availability;
            for socket in Vec::from_iter(self.entries.keys().copied()) {
                self.mark_dirty(socket);
            }
        }
    }

    /// Queues a new HTTP request until it may be served. Every request but `/ready` first waits for the
    /// node to authenticate its user.
    fn authenticate_http_request(
        &mut self,
        socket: SocketId,
        login: LoginAttempt,
        request: Box<HttpRequest>,
    ) {
        if matches!(*request, HttpRequest::Ready) {
            self.pending_requests.insert_admitted(socket, request, Arc::default());
            return;
        }
        let mut sign_in = SignIn { login, protocol: Protocol::Http, client: None, stream: None };
        if let HttpRequest::Subscribe { query, last_event_id } = &*request {
            sign_in.client = Some(format!("{:016x}", self.shared.random.u64(..)));
            sign_in.stream = Some(StreamKey {
                query_hash: PublisherId::named(&format!("{query:?}")).0,
                is_resumed: last_event_id.is_some(),
            });
        }
        self.pending_requests.insert_authenticating(socket, request);
        self.context(socket).request(Request::SignIn(sign_in.into()));
    }

    /// Starts on an authenticated HTTP request. Its link to the broker ends at once, unless the request
    /// needs an endpoint. A write needs none, since it goes on over the shared HTTP publisher's link.
    fn serve_http_request(&mut self, socket: SocketId, request: HttpRequest, grant: Arc<Grant>) {
        let link = self.link_of(socket);
        let cx =
            &mut EndpointContext { shared: &mut self.shared, socket, link, grant: grant.clone() };
        match route_http_request(request, &mut self.http_publisher, cx) {
            Ok(Some(endpoint)) => return self.insert(socket, endpoint, grant),
            Ok(None) => {}
            Err(rejection) => self.shared.respond_and_close(socket, Err(rejection)),
        }
        self.context(socket).request(Request::Disconnect);
    }

    /// Advances one endpoint, and removes it if it has ended. Otherwise updates the memory counted for it
    /// and its timer. An MQTT connection that has just signed in joins the takeover queue, which tells the
    /// same client's earlier connections to end.
    fn advance_endpoint(&mut self, socket: SocketId) {
        let link = self.link_of(socket);
        let Some(entry) = self.entries.get_mut(&socket) else { return };
        let cx = &mut EndpointContext {
            shared: &mut self.shared,
            socket,
            link,
            grant: entry.grant.clone(),
        };
        entry.is_dirty = false;
        let mut client_to_claim = None;
        let deadline = match &mut entry.endpoint {
            Endpoint::EventStream(stream) => stream.advance(cx),
            Endpoint::Read(call) => call.advance(cx),
            Endpoint::Control(call) => (!call.has_ended()).then_some(Moment::NEVER),
            Endpoint::Mqtt(connection) => {
                self.partial_connect_bytes -= connection.partial_connect_bytes();
                let allows_large_connect = self.partial_connect_bytes < MAX_PARTIAL_CONNECT_BYTES;
                let is_first =
                    entry.claim.is_some_and(|claim| self.takeovers.may_open_session(claim));
                let deadline = connection.advance(is_first, allows_large_connect, cx);
                self.partial_connect_bytes += connection.partial_connect_bytes();
                if let Some(client) = connection.waiting_client()
                    && entry.claim.is_none()
                {
                    client_to_claim = Some(entry.grant.own_publisher_id(client));
                }
                deadline
            }
        };
        let Some(deadline) = deadline else { return self.remove(socket) };
        entry.send_lease.set_roughly(entry.endpoint.unsent_bytes());
        if deadline < entry.wake_at {
            self.timers.remove(entry.wake_at, socket);
            self.timers.insert(deadline, socket);
            entry.wake_at = deadline;
        }
        if let Some(client) = client_to_claim {
            let claim = self.takeovers.push(client, socket);
            entry.claim = Some(claim);
            for earlier in Vec::from_iter(self.takeovers.ahead_of(claim)) {
                if let Some(Endpoint::Mqtt(connection)) = self.mark_dirty(earlier) {
                    connection.handle_takeover();
                }
            }
        }
        if client_to_claim.is_some() || self.shared.work_budget == 0 {
            self.mark_dirty(socket);
        }
    }

    /// Registers a new endpoint, and queues it to be advanced.
    fn insert(&mut self, socket: SocketId, endpoint: Endpoint, grant: Arc<Grant>) {
        self.client_count += u32::from(endpoint.is_client());
        let entry = Entry {
            endpoint,
            grant,
            send_lease: self.context(socket).new_memory_lease(Purpose::Sending),
            is_dirty: false,
            wake_at: Moment::NEVER,
            claim: None,
        };
        let replaced = self.entries.insert(socket, entry);
        debug_assert!(replaced.is_none(), "the driver never reuses a socket id");
        self.mark_dirty(socket);
    }

    /// Forgets an endpoint that has ended, and wakes any later connection of the same client that waits to
    /// take over its MQTT session.
    fn remove(&mut self, socket: SocketId) {
        let entry = self.entries.remove(&socket).expect("the endpoint has just been advanced");
        self.client_count -= u32::from(entry.endpoint.is_client());
        self.timers.remove(entry.wake_at, socket);
        self.context(socket).request(Request::Disconnect);
        if let Some(claim) = entry.claim
            && let Some(successor) = self.takeovers.remove(claim)
        {
            self.mark_dirty(successor);
        }
    }
}
