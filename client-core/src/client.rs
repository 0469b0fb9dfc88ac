//! [`Core`]: one whole client as a state machine.
//!
//! The library's driver and the simulator call it. It owns the links, and routes calls and messages
//! between failover, control requests, the publisher and the subscriptions. It reads no clock and
//! draws randomness only from the configured seed, so a run can be replayed exactly.

use std::sync::Arc;

use tidings_protocol::access::{Grant, Secret};
use tidings_protocol::keyed::{ReadQuery, ReadResponse, Write};
use tidings_protocol::topic::check_topic;
use tidings_protocol::wire::{
    ControlRequest, LinkEvent, LinkId, Links, NetAction, NetEvent, RequestId, Stream, ToBroker,
    ToClient, Welcome, decode,
};
use tidings_protocol::{
    Flow, Limits, Moment, Priority, PublisherId, QosRule, Stamp, SubscriptionId, Timestamp,
};

use crate::connection::{BrokerChange, Config, Failover, PendingRequests, ResponseSlot};
use crate::error::{Error, bad_topic, client_closed};
use crate::event::Event;
use crate::group::{StepDraft, StepOutput};
use crate::keyed::{PendingReads, ReadTicket};
use crate::publish::{Draft, Publisher, Ticket, WriteTicket, Written};
use crate::sample::PendingConfirmation;
use crate::subscribe::{ConnectionTimes, Item, Request};
use crate::subscriptions::Subscriptions;

/// The panic message for a call that is made before the first welcome. It states what was expected.
const NOT_CONNECTED: &str = "the client has been connected";

const READ_STREAM: Stream = Stream::Samples(Priority::NORMAL);

/// A client without its I/O.
///
/// Make calls and pass in [`handle_net`](Self::handle_net) events in any order. Then call
/// [`advance`](Self::advance), and drain [`poll_net`](Self::poll_net). Do so again by the
/// [`deadline`](Self::deadline), which any call can bring forward.
///
/// Publishing, subscribing and the checks of limits and rights panic until the client has had a
/// [`welcome`](Self::welcome).
pub struct Core {
    links: Links,
    failover: Failover,
    requests: PendingRequests,
    publisher: Publisher,
    reads: PendingReads,
    /// The open subscriptions, through which the caller acknowledges samples and reads cursors.
    pub subscriptions: Subscriptions,
    /// Whether the start, a control request or a read has left work for `advance`.
    is_dirty: bool,
}

impl Core {
    /// A client that begins to dial at its first [`advance`](Self::advance).
    pub fn new(config: Config, now: Moment) -> Self {
        Self {
            links: Links::new(&Limits::default()),
            publisher: Publisher::new(&config, now),
            subscriptions: Subscriptions::new((config.seed ^ config.seed >> 64) as u64),
            failover: Failover::new(config, now),
            requests: PendingRequests::new(),
            reads: PendingReads::default(),
            is_dirty: true,
        }
    }

    /// What the broker in use, or the last one, said of itself. `None` until there has been one.
    pub fn welcome(&self) -> Option<&Welcome> {
        self.failover.welcome()
    }

    /// The welcome of the broker in use. `None` between brokers.
    fn primary_welcome(failover: &Failover) -> Option<&Welcome> {
        failover.primary().and(failover.welcome())
    }

    /// The roots by which to verify brokers, in PEM, as any broker last told them. `None` until one has.
    pub fn authorities(&self) -> Option<&Arc<str>> {
        self.failover.authorities()
    }

    /// The cluster's limits, as the last broker told them.
    pub fn limits(&self) -> &Limits {
        &self.welcome().expect(NOT_CONNECTED).limits
    }

    /// The rights and quotas of the user that the client has signed in as.
    pub fn grant(&self) -> &Grant {
        &self.welcome().expect(NOT_CONNECTED).grant
    }

    /// The cluster time at `now`. `None` until a broker has told it.
    pub fn time(&self, now: Moment) -> Option<Timestamp> {
        self.failover.time(now)
    }

    /// The id that operators know the client by: the publisher's name, or else a random number.
    pub fn id(&self) -> String {
        self.failover.client_id()
    }

    /// Replaces the password or token that later connections sign in with.
    pub fn set_secret(&mut self, secret: Option<Secret>) {
        self.failover.set_secret(secret);
    }

    /// Why the client was refused its publisher's name, or why no broker lets it sign in.
    pub fn rejection(&self) -> Option<Error> {
        self.publisher.name_refusal().or(self.failover.rejection()).cloned()
    }

    /// The error for every call that is still waiting when the client stops.
    pub fn closed_error(&self) -> Error {
        self.rejection().unwrap_or_else(client_closed)
    }

    /// The name of the broker in use. `None` between brokers.
    pub fn broker(&self) -> Option<&str> {
        Self::primary_welcome(&self.failover).map(|welcome| welcome.name.as_str())
    }

    /// Whether a second broker is connected and ready to take over.
    pub fn has_standby(&self) -> bool {
        self.failover.has_standby()
    }

    /// Each known address with its last failure, to explain why no broker can be reached.
    pub fn describe_connection_failures(&self) -> String {
        self.failover.describe_failures()
    }

    /// True once a broker has welcomed the client and, if the publisher has a name, the cluster has
    /// accepted its claim to that name.
    pub fn is_ready(&self) -> bool {
        self.welcome().is_some() && self.publisher.is_ready()
    }

    /// The id that the client's samples are published under.
    pub fn publisher(&self) -> PublisherId {
        self.publisher.outbox().publisher()
    }

    /// Checks that `topic` is well formed and within the cluster's limits.
    pub fn check_topic(&self, topic: &str) -> Result<(), Error> {
        check_topic(topic, self.limits()).map_err(|error| bad_topic(topic, error))
    }

    /// The operator's QoS rules, oldest first.
    pub fn rules(&self) -> Vec<QosRule> {
        self.publisher.rules().list()
    }

    /// The QoS to advertise for `patterns`: the operator's rules are applied to `flow` for each
    /// pattern, as if it were a topic, and the least reliable result is returned.
    pub fn flow_on(&self, patterns: &[String], flow: Flow) -> Flow {
        let flows = patterns.iter().map(|pattern| self.publisher.rules().flow_on(pattern, flow));
        flows.min_by_key(|flow| flow.reliability).unwrap_or(flow)
    }

    /// Queues a sample, and returns a ticket through which its outcome will be known.
    ///
    /// `None` means that the caller must try again after a later turn: the buffer of the sample's
    /// priority is full, the user is over its rate limit, or the user lacks the right according to a
    /// grant that may be out of date.
    pub fn publish(&mut self, draft: Draft<'_>, now: Moment) -> Option<Result<Ticket, Error>> {
        self.publisher.publish(draft, self.failover.welcome().expect(NOT_CONNECTED), now)
    }

    /// The next event for the publisher, such as a mismatch or a refusal.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.publisher.poll_event()
    }

    /// Stops waiting for a sample, and returns its outcome if that is known. Otherwise an anonymous
    /// publisher's unsent sample is withdrawn, and the error says that it was not stored. Any other
    /// sample gives `OutcomeUnknown`.
    pub fn give_up(&mut self, ticket: &Ticket) -> Result<Option<Stamp>, Error> {
        if let Some(outcome) = ticket.outcome() {
            return outcome;
        }
        let is_withdrawn = self.publisher.withdraw(ticket);
        Err(self.unacknowledged_error(is_withdrawn))
    }

    fn unacknowledged_error(&self, is_withdrawn: bool) -> Error {
        let cause = self.describe_silence("acknowledgement");
        if is_withdrawn {
            self.rejection().unwrap_or(Error::Unreachable(format!("not stored: {cause}")))
        } else {
            Error::OutcomeUnknown(cause)
        }
    }

    /// Says why no `awaited` has come.
    fn describe_silence(&self, awaited: &str) -> String {
        match self.broker() {
            Some(broker) => format!("{broker} gave no {awaited} in time"),
            None => format!("no broker is in reach ({})", self.describe_connection_failures()),
        }
    }

    /// Queues a keyed write, and returns as [`publish`](Self::publish) does. The lifespans of its samples
    /// count from `called_at`, which is when the first try was made.
    pub fn write(
        &mut self,
        write: &Write<'_>,
        called_at: Moment,
        now: Moment,
    ) -> Option<Result<WriteTicket, Error>> {
        self.publisher.write(write, self.failover.welcome().expect(NOT_CONNECTED), called_at, now)
    }

    /// Like [`give_up`](Self::give_up), for a keyed write. Even a named publisher's is withdrawn.
    pub fn give_up_write(&mut self, ticket: &WriteTicket) -> Result<Written, Error> {
        ticket.outcome().unwrap_or_else(|| {
            let is_withdrawn = self.publisher.withdraw_write(ticket);
            Err(self.unacknowledged_error(is_withdrawn))
        })
    }

    /// Starts a read of a key or a schedule, or of a page of their names. It is repeated until it has a
    /// response, or the caller [gives up](Self::give_up_read).
    pub fn read(&mut self, query: ReadQuery) -> ReadTicket {
        self.is_dirty = true;
        self.reads.start(query, self.welcome().expect(NOT_CONNECTED).lanes)
    }

    /// Stops waiting for a read, and returns its response if that has come.
    pub fn give_up_read(&mut self, ticket: &ReadTicket) -> Result<ReadResponse, Error> {
        ticket.response().cloned().unwrap_or_else(|| {
            self.is_dirty = true;
            self.reads.cancel(ticket.id());
            Err(self.rejection().unwrap_or(Error::Unreachable(self.describe_silence("answer"))))
        })
    }

    /// For each flow, the ticket of the newest sample or write that has no outcome yet. A flush waits for these.
    pub fn unsettled(&self) -> Vec<Ticket> {
        self.publisher.unsettled()
    }

    /// How many samples a named publisher skipped because an earlier process had stored their sequence
    /// numbers, without being able to check that the content was the same.
    pub fn uncompared_repeats(&self) -> u64 {
        self.publisher.uncompared_repeats()
    }

    /// Opens a subscription. Its confirmation comes later, from [`next`](Self::next).
    pub fn subscribe(&mut self, request: Request) -> Result<SubscriptionId, Error> {
        let causal_past = request.cursor.as_ref().and_then(|cursor| cursor.causal_past);
        let id = self.subscriptions.open(request, self.failover.welcome().expect(NOT_CONNECTED))?;
        self.publisher.observe(causal_past);
        Ok(id)
    }

    /// Drops a subscription with all that it has queued, and tells the broker if there is one.
    pub fn unsubscribe(&mut self, id: SubscriptionId) {
        self.subscriptions.close(id, self.failover.primary().is_some());
    }

    /// A subscription's next item, if it has one. `now` is called only if the time matters. The item's
    /// stamp is noted, so that later publishes in causal order come after it.
    pub fn next(&mut self, id: SubscriptionId, now: impl Fn() -> Moment) -> Option<Item> {
        // Lifespans cannot be judged without the cluster time, which is only a round trip away.
        if self.failover.awaits_time() {
            self.subscriptions.wait_for_time(id);
            return None;
        }
        let item = self.subscriptions.next(id, &|| {
            let now = now();
            (now, self.failover.time(now).unwrap_or_default())
        })?;
        let seen = match &item {
            Item::Sample(sample) => sample.stamp,
            // Whoever resumes from a saved cursor counts as having seen what that cursor covers.
            Item::Event(Event::Subscribed | Event::Active { .. }) => {
                self.subscriptions.cursor(id).and_then(|cursor| cursor.causal_past)
            }
            _ => None,
        };
        self.publisher.observe(seen);
        Some(item)
    }

    /// Begins a step: an atomic write of a stage's outputs, state and acknowledgements.
    ///
    /// Returns the confirmation to await, and the outputs that are best-effort. Pass those
    /// to [`publish_output`](Self::publish_output) once the step is stored.
    pub fn step(
        &mut self,
        id: SubscriptionId,
        draft: &StepDraft,
        now: Moment,
    ) -> Result<(PendingConfirmation, Vec<StepOutput>), Error> {
        let welcome = self.failover.welcome().expect(NOT_CONNECTED);
        let origin = self.time(now).unwrap_or(welcome.time);
        let mut outputs = Vec::with_capacity(draft.outputs.len());
        let mut best_effort = Vec::new();
        for output in &draft.outputs {
            let mut sample = output.to_draft(&welcome.grant, origin);
            self.publisher.apply_rules(&mut sample);
            self.check_topic(sample.topic)?;
            // A grant that may be out of date is not checked here. The broker delays the step until the
            // user's rights are known.
            if !welcome.grant.may_be_stale {
                welcome.grant.check_publish(sample.topic, sample.flow.priority)?;
            }
            if !sample.flow.is_stored() {
                best_effort.push(output.clone());
            }
            outputs.push(sample);
        }
        let client_id = self.id();
        let encode = |header| draft.encode(header, &outputs, origin, client_id, &welcome.limits);
        Ok((self.subscriptions.step(id, &draft.done, encode)?, best_effort))
    }

    /// Publishes a step's best-effort output. Returns as [`publish`](Self::publish) does.
    pub fn publish_output(
        &mut self,
        output: &StepOutput,
        now: Moment,
    ) -> Option<Result<Ticket, Error>> {
        self.publish(output.to_draft(self.grant(), self.time(now).unwrap_or_default()), now)
    }

    /// Starts a control request, which is sent to each new broker until it has a response. Call
    /// [`cancel_request`](Self::cancel_request) to stop waiting, or to end an advertisement.
    pub fn start_request(&mut self, request: ControlRequest) -> (RequestId, ResponseSlot) {
        self.is_dirty = true;
        self.requests.start(request)
    }

    /// Forgets a control request. If it is an advertisement, it is retracted.
    pub fn cancel_request(&mut self, id: RequestId) {
        self.is_dirty = true;
        self.requests.cancel(id);
    }

    /// Takes an event from the network. The next [`advance`](Self::advance) acts on it.
    pub fn handle_net(&mut self, event: NetEvent) {
        self.links.handle(event);
    }

    /// The next dial, write or close for the network to perform.
    pub fn poll_net(&mut self) -> Option<NetAction> {
        self.links.poll_action()
    }

    /// Whether [`advance`](Self::advance) has work to do at once.
    pub fn is_dirty(&self) -> bool {
        self.is_dirty
            || self.publisher.is_dirty()
            || self.subscriptions.is_dirty()
            || self.links.has_events()
    }

    /// When [`advance`](Self::advance) must next be called, if nothing else happens first.
    pub fn deadline(&self) -> Moment {
        if self.is_dirty() {
            return Moment(0);
        }
        let has_broker = self.failover.primary().is_some();
        let requests_at = self.requests.deadline().min(self.reads.deadline());
        let requests_at = if has_broker { requests_at } else { Moment::NEVER };
        requests_at
            .min(self.failover.deadline())
            .min(self.publisher.deadline(has_broker))
            .min(self.subscriptions.deadline(has_broker))
    }

    /// Runs one turn: handles what has arrived, fails over if need be, and sends what is due.
    pub fn advance(&mut self, now: Moment) {
        self.is_dirty = false;
        self.publisher.begin_turn(now);
        while let Some(event) = self.links.poll_event() {
            self.handle_link_event(event, now);
        }
        let waits = [self.publisher.waiting_since(), self.reads.waiting_since()];
        self.failover.advance(waits.into_iter().flatten().min(), now, &mut self.links);
        if !self.failover.awaits_time() {
            self.subscriptions.note_time_known();
        }
        if let Some(change) = self.failover.take_change() {
            self.handle_broker_change(change, now);
        }
        self.subscriptions.advance(self.failover.primary(), &mut self.links, now);
        let Some(link) = self.failover.primary() else { return };
        let lanes = self.welcome().expect("the primary has sent a welcome").lanes;
        self.publisher.advance_name_claim(lanes, &mut self.requests);
        self.requests.advance(now, |message| self.links.send(link, Stream::Control, message));
        self.reads.advance(now);
        while self.links.has_room(link, READ_STREAM)
            && let Some(read) = self.reads.poll(now)
        {
            self.links.send(link, READ_STREAM, read);
        }
        // Without cluster time a lifespan cannot be stated, and no majority is up to store a
        // sample.
        if let Some(time) = self.failover.time(now) {
            self.publisher.send_batches(link, &mut self.links, time, now);
        }
        self.subscriptions.send_pending(link, &mut self.links, now);
    }

    /// Tells each part of the client that the broker in use was lost or replaced, so that it sends its
    /// state again. Each subscription gets a `Failover` event, or `Disconnected` if there is no new
    /// broker.
    fn handle_broker_change(&mut self, BrokerChange { from, reason }: BrokerChange, now: Moment) {
        let welcome = Self::primary_welcome(&self.failover);
        self.requests.leave_broker();
        self.reads.repeat_all();
        self.publisher.change_broker(welcome, now);
        self.subscriptions.leave_broker(|| match welcome {
            Some(to) => {
                Event::Failover { from: from.clone(), to: to.name.clone(), reason: reason.clone() }
            }
            None => Event::Disconnected { from: from.clone(), reason: reason.clone() },
        });
    }

    fn handle_link_event(&mut self, event: LinkEvent, now: Moment) {
        match event {
            LinkEvent::Opened { link, .. } => {
                self.failover.handle_opened(link, now, &mut self.links)
            }
            LinkEvent::Frame { link, frame } => {
                let handled = match decode(&frame) {
                    Ok(message) => self.handle_message(link, message, now),
                    Err(_) => Err("it sent a malformed frame"),
                };
                if let Err(violation) = handled {
                    self.links.close(link, violation);
                }
            }
            LinkEvent::Room { .. } => {}
            LinkEvent::Closed { link, reason } => self.failover.handle_closed(link, reason, now),
        }
    }

    /// Routes a broker's message. An error is a protocol violation, for which the link is closed.
    fn handle_message(
        &mut self,
        link: LinkId,
        message: ToClient,
        now: Moment,
    ) -> Result<(), &'static str> {
        let Some(message) = self.failover.handle_message(link, message, now) else { return Ok(()) };
        match message {
            ToClient::Outcome { publisher, flow, sequence, outcome } => {
                self.publisher.handle_outcome(publisher, flow, sequence, outcome, now)
            }
            ToClient::Resend { attempt } => {
                self.publisher.handle_resend(attempt, now);
                if attempt.is_none() {
                    self.reads.repeat_all();
                }
            }
            ToClient::Read { id, response } => {
                if let ReadResponse::Value(Some(stored)) = &response {
                    self.publisher.observe(Some(stored.revision));
                }
                self.reads.handle_response(id, response, now);
            }
            ToClient::Mismatch(mismatch) => self.publisher.handle_mismatch(mismatch),
            ToClient::Rules(rules) => self.publisher.handle_rules(&rules),
            ToClient::Response { id, response } => {
                self.requests.handle_response(id, response.map_err(Error::from))
            }
            ToClient::ReportSubscriptions { id, topic } => {
                let reports = self.subscriptions.reports(&topic);
                let response = ToBroker::SubscriptionReports { id, reports };
                self.links.send(link, Stream::Control, response);
            }
            message => {
                let times = ConnectionTimes {
                    time: self.failover.time(now).unwrap_or_default(),
                    round_trip: self.failover.round_trip(),
                };
                self.subscriptions.handle(message, times, self.failover.welcome())?;
            }
        }
        Ok(())
    }
}
