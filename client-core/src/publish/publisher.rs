//! The publishing half of a client: what a sample must pass before it enters the outbox.
//!
//! `Core` calls this for each publish. A sample gets the operator's QoS rules, and must be within
//! the user's rights and rate, and so must a keyed write. A named publisher also claims its name here.

use tidings_protocol::access::{Grant, RateLimiters};
use tidings_protocol::keyed::Write;
use tidings_protocol::topic::check_topic;
use tidings_protocol::wire::{
    ControlResponse, LinkId, Links, Outcome, Refusal, Stream, ToBroker, Welcome,
};
use tidings_protocol::{Flow, Mismatch, Moment, PublisherId, Rules, Stamp, Timestamp};

use super::draft::Draft;
use super::outbox::Outbox;
use super::qos_rules::QosRules;
use super::ticket::Ticket;
use super::write_outbox::WriteOutbox;
use super::write_ticket::WriteTicket;
use crate::connection::{Config, PendingRequests, ResponseSlot};
use crate::error::{Error, bad_topic};
use crate::event::{Event, EventQueue};

/// How far a publisher has come in claiming its name.
enum NameClaim {
    Unsent,
    Pending(ResponseSlot),
    /// The publisher holds its name, or has none to claim.
    Done,
    Refused(Error),
}

/// A client's one publisher.
pub struct Publisher {
    outbox: Outbox,
    /// `None` until the first keyed write.
    writes: Option<WriteOutbox>,
    /// The random id from which `writes` derives its own, even if the publisher has a name.
    anonymous_id: PublisherId,
    buffer_bytes: usize,
    /// `None` for an anonymous publisher.
    name: Option<String>,
    name_claim: NameClaim,
    rules: QosRules,
    rate_limiters: RateLimiters,
    /// When a publish that is waiting for the user's rate limit may go on.
    throttled_until: Moment,
    events: EventQueue,
    /// Whether a publish has left work for the core's next turn.
    is_dirty: bool,
}

impl Publisher {
    pub fn new(config: &Config, now: Moment) -> Self {
        let (id, holder, name_claim) = match &config.name {
            // A holder of 0 would mean that there is no name.
            Some(name) => (PublisherId::named(name), config.seed as u64 | 1, NameClaim::Unsent),
            None => (PublisherId(config.seed), 0, NameClaim::Done),
        };
        Self {
            outbox: Outbox::new(id, holder, config.buffer_bytes, now),
            writes: None,
            anonymous_id: PublisherId(config.seed),
            buffer_bytes: config.buffer_bytes,
            name: config.name.clone(),
            name_claim,
            rules: QosRules::default(),
            rate_limiters: RateLimiters::default(),
            throttled_until: Moment::NEVER,
            events: EventQueue::default(),
            is_dirty: false,
        }
    }

    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    pub fn rules(&self) -> &QosRules {
        &self.rules
    }

    /// True once the publisher holds its name, or if it has none.
    pub fn is_ready(&self) -> bool {
        matches!(self.name_claim, NameClaim::Done)
    }

    /// Why the publisher was refused its name, if it was.
    pub fn name_refusal(&self) -> Option<&Error> {
        if let NameClaim::Refused(error) = &self.name_claim { Some(error) } else { None }
    }

    /// Applies the operator's rules to a sample, and tells the application of those that change it.
    pub fn apply_rules(&mut self, draft: &mut Draft<'_>) {
        self.rules.apply_and_report(draft, &mut self.events);
    }

    /// Checks a sample and queues it. `None` means that the caller must try again later: the buffer is
    /// full, the user is over its rate limit, or the user lacks the right according to a grant that may
    /// be out of date.
    pub fn publish(
        &mut self,
        mut draft: Draft<'_>,
        Welcome { limits, grant, .. }: &Welcome,
        now: Moment,
    ) -> Option<Result<Ticket, Error>> {
        let offered = draft.flow;
        self.apply_rules(&mut draft);
        if draft.sequence.is_some() && draft.flow != offered {
            return Some(Err(Error::Refused(format!(
                "a QoS rule moves {:?} to another flow, where its sequence number means nothing",
                draft.topic
            ))));
        }
        if let Err(refusal) = grant.check_publish(draft.topic, draft.flow.priority) {
            if let Err(error) = check_topic(draft.topic, limits) {
                return Some(Err(bad_topic(draft.topic, error)));
            }
            if grant.may_be_stale && matches!(refusal, Refusal::Failed(_)) {
                return None;
            }
            return Some(Err(refusal.into()));
        }
        if self.is_throttled(grant, now) || !self.outbox.has_room(draft.flow.priority) {
            return None;
        }
        self.is_dirty = true;
        self.rate_limiters.charge(grant, 1, now);
        Some(self.outbox.push(&draft, limits, now))
    }

    /// Whether the user is over its rate limit. If so, the core gets a turn when that ends.
    fn is_throttled(&mut self, grant: &Grant, now: Moment) -> bool {
        let until = self.rate_limiters.throttled_until(grant, RateLimiters::BURST, now);
        if let Some(until) = until {
            self.is_dirty |= self.throttled_until != until;
            self.throttled_until = until;
        }
        until.is_some()
    }

    /// Checks a keyed write and queues it. Returns as [`publish`](Self::publish) does.
    pub fn write(
        &mut self,
        write: &Write<'_>,
        Welcome { limits, grant, lanes, .. }: &Welcome,
        called_at: Moment,
        now: Moment,
    ) -> Option<Result<WriteTicket, Error>> {
        if self.is_throttled(grant, now) {
            return None;
        }
        let write = match self.rules.apply_to_write_and_report(write, &mut self.events) {
            Ok(write) => write,
            Err(error) => return Some(Err(error)),
        };
        let writes = self.writes.get_or_insert_with(|| {
            WriteOutbox::new(grant.own_publisher_id(self.anonymous_id), *lanes, self.buffer_bytes)
        });
        let queued = writes.push(&write, limits, grant, called_at, now)?;
        if queued.is_ok() {
            self.is_dirty = true;
            self.rate_limiters.charge(grant, write.actions.len() as u32, now);
        }
        Some(queued)
    }

    /// Takes back a keyed write if it has not been sent. Returns whether it did.
    pub fn withdraw_write(&mut self, ticket: &WriteTicket) -> bool {
        // A flush, or a write that waits for room, may be able to go on.
        self.is_dirty = true;
        self.writes.as_mut().is_some_and(|writes| writes.withdraw(ticket))
    }

    /// For each flow of samples or writes, the ticket of the newest that has no outcome.
    pub fn unsettled(&self) -> Vec<Ticket> {
        let mut tickets = self.outbox.unsettled();
        tickets.extend(self.writes.iter().flat_map(WriteOutbox::unsettled));
        tickets
    }

    /// Since when samples or writes have waited without getting any outcome.
    pub fn waiting_since(&self) -> Option<Moment> {
        let of_writes = self.writes.as_ref().and_then(WriteOutbox::waiting_since);
        self.outbox.waiting_since().into_iter().chain(of_writes).min()
    }

    /// Takes back an anonymous publisher's sample if it has not been sent. Returns whether it did.
    pub fn withdraw(&mut self, ticket: &Ticket) -> bool {
        self.outbox.withdraw(ticket)
    }

    /// Records that the application has seen `stamp`, so that causal publishes are ordered after
    /// it.
    pub fn observe(&mut self, stamp: Option<Stamp>) {
        self.outbox.causal_past = self.outbox.causal_past.max(stamp);
    }

    /// How many samples were skipped because an earlier process had stored their sequence numbers,
    /// without a check that the content was the same.
    pub fn uncompared_repeats(&self) -> u64 {
        self.outbox.uncompared_repeats()
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop()
    }

    pub fn is_dirty(&self) -> bool {
        self.is_dirty
    }

    /// When a throttled publish may go on or, if there is a broker to send to, a resend is due.
    pub fn deadline(&self, has_broker: bool) -> Moment {
        if !has_broker {
            return self.throttled_until;
        }
        let of_writes = self.writes.as_ref().map_or(Moment::NEVER, WriteOutbox::deadline);
        self.throttled_until.min(self.outbox.deadline()).min(of_writes)
    }

    /// Clears the dirty flag, and ends a throttle whose time has passed.
    pub fn begin_turn(&mut self, now: Moment) {
        self.is_dirty = false;
        if now >= self.throttled_until {
            self.throttled_until = Moment::NEVER;
        }
    }

    /// Sends the request that takes over the publisher's name, or acts on its response. `lanes` is the
    /// cluster's number of lanes.
    ///
    /// A claim succeeds only if it names the name's present holder, so that a delayed copy cannot
    /// displace a newer holder. The first claim names nobody. If the name is held, the response gives
    /// the holder for the next claim.
    pub fn advance_name_claim(&mut self, lanes: u8, requests: &mut PendingRequests) {
        let Some(name) = &self.name else { return };
        let replaces = match &self.name_claim {
            NameClaim::Unsent => 0,
            NameClaim::Pending(response) => match response.get() {
                Some(Ok(ControlResponse::Conflict(holder))) => *holder,
                Some(Ok(ControlResponse::Claimed(flows))) => {
                    self.outbox.inherit(flows);
                    self.name_claim = NameClaim::Done;
                    return;
                }
                Some(Err(error)) => {
                    self.name_claim = NameClaim::Refused(error.clone());
                    return;
                }
                _ => return,
            },
            NameClaim::Done | NameClaim::Refused(_) => return,
        };
        let (_, response) = requests.start(self.outbox.claim(name, lanes, replaces));
        self.name_claim = NameClaim::Pending(response);
    }

    /// Sends on `link` every batch that its flow's in-flight limit and the link's buffers allow. `time`
    /// is cluster time.
    pub fn send_batches(&mut self, link: LinkId, links: &mut Links, time: Timestamp, now: Moment) {
        self.outbox.advance(now);
        while let Some(publish) =
            self.outbox.poll(time, now, |priority| links.has_room(link, Stream::Samples(priority)))
        {
            let stream = Stream::Samples(publish.batch.flow.priority);
            links.send(link, stream, ToBroker::Publish(publish));
        }
        let Some(writes) = &mut self.writes else { return };
        writes.observe(self.outbox.causal_past);
        writes.observe(self.outbox.highest_acknowledged());
        writes.advance(now);
        while let Some(publish) =
            writes.poll(time, now, |priority| links.has_room(link, Stream::Samples(priority)))
        {
            let stream = Stream::Samples(publish.batch.flow.priority);
            links.send(link, stream, ToBroker::Write(publish));
        }
    }

    /// Leaves the last broker, and joins the one that sent `welcome` if there is a new one.
    pub fn change_broker(&mut self, welcome: Option<&Welcome>, now: Moment) {
        self.outbox.leave_broker();
        if let Some(welcome) = welcome {
            self.rules.update(&welcome.rules);
            self.outbox.set_publisher(welcome.grant.own_publisher_id(self.outbox.publisher()));
            self.outbox.join_broker(welcome.lane, now);
            if let Some(writes) = &mut self.writes {
                writes.join_broker(&welcome.grant, now);
            }
        }
    }

    /// Records the outcome of the batch whose first number is `sequence`, and queues an event for a
    /// refusal that the application might otherwise miss.
    pub fn handle_outcome(
        &mut self,
        publisher: PublisherId,
        flow: Flow,
        sequence: u64,
        outcome: Outcome,
        now: Moment,
    ) {
        let event = match &mut self.writes {
            Some(writes) if publisher != self.outbox.publisher() => {
                let event = writes.handle_outcome(publisher, flow, sequence, outcome, now);
                self.outbox.causal_past = self.outbox.causal_past.max(writes.causal_past());
                event
            }
            _ => self.outbox.handle_outcome(publisher, flow, sequence, outcome, now),
        };
        if let Some(event) = event {
            self.events.push(event);
        }
    }

    /// Schedules the resend that a broker has asked for. See [`Outbox::handle_resend`].
    pub fn handle_resend(&mut self, attempt: Option<(PublisherId, u32)>, now: Moment) {
        if attempt.is_none_or(|(publisher, _)| publisher == self.outbox.publisher()) {
            self.outbox.handle_resend(attempt.map(|(_, attempt)| attempt), now);
        }
        if let Some(writes) = &mut self.writes {
            writes.handle_resend(attempt, now);
        }
    }

    pub fn handle_mismatch(&mut self, mismatch: Mismatch) {
        self.events.push(Event::Mismatch(mismatch));
    }

    pub fn handle_rules(&mut self, rules: &Rules) {
        self.rules.update(rules);
    }
}
