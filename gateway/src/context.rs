//! The I/O context that the gateway passes to an endpoint for the length of one call.
//!
//! Through it an endpoint reads the node's state, queues requests for the broker and actions for its
//! socket, and spends the turn's work budget. The node drains both queues after each turn.
//!
//! An endpoint is the state machine behind one socket. It publishes through an `Outbox`, the client
//! library's queue of batches that have no outcome yet, and subscribes through a `SubscriptionReader`.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tidings_client_core::{
    self as core, ConnectionTimes, Draft, Error, Item, KeyedOptions, Outbox, QosRules,
    SubscriptionReader, WriteOutbox,
};
use tidings_protocol::access::{Grant, ListenerKind, RateLimiters};
use tidings_protocol::keyed::{Write, authorize_write, validate_write};
use tidings_protocol::memory::{Holder, Lease, MemoryBudget, Purpose};
use tidings_protocol::wire::{LinkId, ToBroker, ToClient, Welcome};
use tidings_protocol::{
    Address, Limits, Moment, QosRule, Settings, Stamp, SubscriptionId, Timestamp,
};

use crate::{GatewayConfig, Rejection, Reply, Request, SocketAction, SocketId};

/// A delivered batch under this size is copied, since it could keep a whole block of history in memory
/// while it waits.
const COPY_BELOW_BYTES: usize = 16 << 10;
/// About the CPU time of handling one packet, which is the unit of the work budget.
const NANOSECONDS_PER_PACKET: usize = 256;

/// Whether the broker takes clients. The variants are ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Availability {
    Serving,
    /// The broker may serve again in a moment, so clients wait.
    Interrupted,
    /// Clients are sent to other brokers.
    Closed,
}

/// The state that all endpoints share. The gateway refreshes it at the start of each turn.
pub struct SharedState {
    pub config: GatewayConfig,
    /// The cluster's limits and layout, as a native client would be told them.
    pub welcome: Welcome,
    /// The cap on an MQTT session's Session Expiry Interval.
    pub max_session_expiry: Duration,
    pub settings: Arc<Settings>,
    pub qos_rules: QosRules,
    pub availability: Availability,
    /// Whether the node's replicas are behind or damaged.
    pub is_lagging: bool,
    /// The listeners of other brokers that take clients. Current only while this broker is closed.
    pub other_listeners: Vec<(ListenerKind, Address)>,
    /// The monotonic clock.
    pub now: Moment,
    /// Cluster time.
    pub time: Timestamp,
    /// False just after the node itself has stalled, when a client's silence proves nothing.
    pub may_time_out: bool,
    pub random: fastrand::Rng,
    /// How many more packets this turn may handle.
    pub work_budget: usize,
    /// The highest stamp that an HTTP client has been given for a keyed write or a read of a key. Whatever
    /// comes over HTTP afterwards is stamped later.
    pub http_causal_past: Option<Stamp>,
    memory: MemoryBudget,
    rate_limiters: RateLimiters,
    /// Each endpoint's own bounds limit this queue and `actions`.
    requests: VecDeque<(LinkId, Request)>,
    actions: VecDeque<(SocketId, SocketAction)>,
}

impl SharedState {
    pub fn new(
        config: GatewayConfig,
        welcome: Welcome,
        memory: MemoryBudget,
        max_session_expiry: Duration,
        random: fastrand::Rng,
        now: Moment,
    ) -> Self {
        Self {
            config,
            welcome,
            max_session_expiry,
            settings: Arc::default(),
            qos_rules: QosRules::default(),
            availability: Availability::Interrupted,
            is_lagging: true,
            other_listeners: Vec::new(),
            now,
            time: Timestamp::default(),
            may_time_out: false,
            random,
            work_budget: 0,
            http_causal_past: None,
            memory,
            rate_limiters: RateLimiters::default(),
            requests: VecDeque::new(),
            actions: VecDeque::new(),
        }
    }

    pub fn has_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    pub fn poll_request(&mut self) -> Option<(LinkId, Request)> {
        self.requests.pop_front()
    }

    pub fn poll_action(&mut self) -> Option<(SocketId, SocketAction)> {
        self.actions.pop_front()
    }

    /// Ends the HTTP request on `socket` with a response that the driver builds from `outcome` alone.
    pub fn respond_and_close(&mut self, socket: SocketId, outcome: Result<Reply, Rejection>) {
        self.actions.push_back((socket, SocketAction::Respond(outcome)));
        self.actions.push_back((socket, SocketAction::Close));
    }
}

/// The shared state, together with the identity of the endpoint that is being called.
pub struct EndpointContext<'a> {
    pub shared: &'a mut SharedState,
    pub socket: SocketId,
    pub link: LinkId,
    /// The rights of the endpoint's user.
    pub grant: Arc<Grant>,
}

impl EndpointContext<'_> {
    pub fn now(&self) -> Moment {
        self.shared.now
    }

    pub fn limits(&self) -> &Limits {
        &self.shared.welcome.limits
    }

    /// Queues a request on the endpoint's link.
    pub fn request(&mut self, request: Request) {
        self.shared.requests.push_back((self.link, request));
    }

    /// Queues a message of the native protocol on the endpoint's link.
    pub fn send(&mut self, message: ToBroker) {
        self.request(Request::Native(message));
    }

    /// Queues an action for the endpoint's socket.
    pub fn act(&mut self, action: SocketAction) {
        self.shared.actions.push_back((self.socket, action));
    }

    /// Spends one packet's worth of the work budget. Returns false once the budget is used up, and the
    /// gateway then calls the endpoint again in its next turn.
    pub fn spend_budget(&mut self) -> bool {
        self.shared.work_budget = self.shared.work_budget.saturating_sub(1);
        self.shared.work_budget > 0
    }

    /// Counts the CPU time of evaluating filters against the work budget.
    pub fn spend_budget_on_filters(&mut self, nanoseconds: usize) {
        self.shared.work_budget =
            self.shared.work_budget.saturating_sub(nanoseconds / NANOSECONDS_PER_PACKET);
    }

    /// A reservation of zero bytes in the node's memory budget, which the endpoint grows to count what it
    /// buffers for `purpose`.
    pub fn new_memory_lease(&self, purpose: Purpose) -> Lease {
        self.shared.memory.lease((Holder::Client(self.link), purpose))
    }

    /// Applies the operator's QoS rules to a sample that is about to be published, and then checks that the
    /// user may publish it, which the outbox does not check. Calls `on_override` with each rule that
    /// changes the QoS that the publisher asked for.
    pub fn apply_rules_and_authorize(
        &self,
        draft: &mut Draft<'_>,
        mut on_override: impl FnMut(&QosRule),
    ) -> Result<(), Error> {
        self.shared.qos_rules.apply(draft, |_, rule| on_override(rule));
        Ok(self.grant.check_publish(draft.topic, draft.flow.priority)?)
    }

    /// The keyed write by which the user publishes or schedules `draft`.
    pub fn make_write<'a>(
        &mut self,
        options: &'a KeyedOptions,
        draft: &Draft<'a>,
    ) -> Result<Write<'a>, Error> {
        let SharedState { welcome, random, .. } = self.shared;
        options.to_write(draft, &welcome.limits, &self.grant, || random.u128(..))
    }

    /// Like [`apply_rules_and_authorize`](Self::apply_rules_and_authorize), for a keyed write, which is also
    /// validated. After that an outbox turns the write away only if it is full.
    pub fn apply_rules_and_check_write<'w, 'a>(
        &self,
        write: &'w Write<'a>,
        mut on_override: impl FnMut(&QosRule),
    ) -> Result<Cow<'w, Write<'a>>, Error> {
        let write = self.shared.qos_rules.apply_to_write(write, |_, rule| on_override(rule))?;
        validate_write(&write, self.limits())?;
        authorize_write(&write, &self.grant)?;
        Ok(write)
    }

    /// When the user may publish again, or `None` if the user is within its rate limit.
    pub fn rate_limited_until(&self) -> Option<Moment> {
        self.shared.rate_limiters.throttled_until(&self.grant, RateLimiters::BURST, self.now())
    }

    /// Counts samples, or a write's actions, against the user's rate limit.
    pub fn charge_rate_limit(&mut self, count: u32) {
        self.shared.rate_limiters.charge(&self.grant, count, self.shared.now);
    }

    /// Sends the broker every batch that the outbox has ready. The broker takes them at once, so only the
    /// outbox's own limit on data in flight holds any back.
    pub fn flush_outbox(&mut self, outbox: &mut Outbox) {
        outbox.advance(self.now());
        while let Some(publish) = outbox.poll(self.shared.time, self.now(), |_| true) {
            self.send(ToBroker::Publish(publish));
        }
    }

    /// Gives the outbox a message from the broker, if the message is about publishing.
    pub fn pass_to_outbox(&self, outbox: &mut Outbox, message: &ToClient) {
        match *message {
            ToClient::Outcome { publisher, flow, sequence, ref outcome } => {
                // The result can be ignored: the gateway has checked its best-effort samples itself, and
                // holds a ticket for the outcome of every other sample.
                outbox.handle_outcome(publisher, flow, sequence, outcome.clone(), self.now());
            }
            ToClient::Resend { attempt }
                if attempt.is_none_or(|(publisher, _)| publisher == outbox.publisher()) =>
            {
                outbox.handle_resend(attempt.map(|(_, attempt)| attempt), self.now())
            }
            _ => {}
        }
    }

    /// Like [`flush_outbox`](Self::flush_outbox), for keyed writes.
    pub fn flush_writes(&mut self, writes: &mut WriteOutbox) {
        writes.advance(self.now());
        while let Some(publish) = writes.poll(self.shared.time, self.now(), |_| true) {
            self.send(ToBroker::Write(publish));
        }
    }

    /// Like [`pass_to_outbox`](Self::pass_to_outbox), for keyed writes.
    pub fn pass_to_writes(&self, writes: &mut WriteOutbox, message: &ToClient) {
        match *message {
            ToClient::Outcome { publisher, flow, sequence, ref outcome } => {
                // The result is only for writes whose tickets were dropped, as their clients have given up.
                writes.handle_outcome(publisher, flow, sequence, outcome.clone(), self.now());
            }
            ToClient::Resend { attempt } => writes.handle_resend(attempt, self.now()),
            _ => {}
        }
    }

    /// Creates the client-side state of a native subscription, with the configured window.
    pub fn open_reading(
        &mut self,
        id: SubscriptionId,
        request: core::Request,
    ) -> Result<SubscriptionReader, Error> {
        let SharedState { welcome, random, config, .. } = self.shared;
        let request = core::Request { window_bytes: config.mqtt.window.0 as u32, ..request };
        SubscriptionReader::new(id, request, welcome, || random.u64(1..))
    }

    /// Gives a native subscription a message that the broker has sent for it. A small batch is copied
    /// first, for the reason given at `COPY_BELOW_BYTES`.
    pub fn pass_to_reading(&self, reading: &mut SubscriptionReader, mut message: ToClient) {
        if let ToClient::Deliver { run, .. } = &mut message
            && run.batch.body.len() < COPY_BELOW_BYTES
        {
            run.batch.body = Bytes::copy_from_slice(&run.batch.body);
        }
        let clocks = ConnectionTimes { time: self.shared.time, round_trip: Duration::ZERO };
        reading
            .handle(message, clocks, &self.shared.welcome)
            .expect("our own broker keeps to the protocol");
    }

    /// Takes a native subscription's next sample, event or end, if one is ready.
    pub fn next_item(&self, reading: &mut SubscriptionReader) -> Option<Item> {
        reading.next(&|| (self.now(), self.shared.time))
    }
}
