//! A publisher's samples, from the publish call until their outcome is known.
//!
//! The client's `Publisher` owns an [`Outbox`], and so does each gateway connection that publishes.
//! The outbox keeps the publisher's identity and decides when to resend. Stored batches are sent
//! again until they have an outcome, and best-effort batches are never sent twice.
//!
//! A batch is "settled" once its outcome is known. A "holder" is the process that now uses a named
//! publisher's name. An "attempt" is one pass of sending the unsettled batches, from the oldest on.

use std::collections::BTreeMap;
use std::time::Duration;

use tidings_protocol::keyed::Write;
use tidings_protocol::planted::Bug;
use tidings_protocol::topic::check_topic;
use tidings_protocol::wire::{ControlRequest, FlowSequences, Outcome, Publish, PublisherClaim};
use tidings_protocol::{
    Batch, Flow, LaneId, Limits, Moment, Order, PerPriority, Priority, PublisherId, Record,
    Reliability, Retention, Stamp, Timestamp, encode_attributes,
};

use super::batched_writes::failures;
use super::draft::Draft;
use super::flow_queue::FlowQueue;
use super::ticket::{Accepted, Ticket};
use crate::error::{Error, bad_topic};
use crate::event::Event;

/// The pause between resends that a broker asks for. It doubles while no outcome comes.
const FIRST_RESEND_BACKOFF: Duration = Duration::from_millis(5);
const MAX_RESEND_BACKOFF: Duration = Duration::from_millis(200);
/// Batches are sent again unasked after this long without any outcome.
const RESEND_TIMEOUT: Duration = Duration::from_secs(1);
/// An idle publisher takes a new id this long before its lane would forget the old one.
const ID_RENEWAL_MARGIN: Duration = Duration::from_secs(3600);

const SUPERSEDED: &str = "the publisher's name has a newer holder, or has been deleted";

/// The batches of one publisher that have no outcome yet, in a queue for each flow.
#[derive(Debug)]
pub struct Outbox {
    publisher: PublisherId,
    /// A random number that tells this holder of the publisher's name from earlier and later ones. It
    /// is 0 for an anonymous publisher.
    holder: u64,
    /// True once another holder has taken the name, after which every publish is refused.
    is_superseded: bool,
    /// The highest stamp that has been delivered to the client. The owner keeps it current, and the
    /// lane stamps the client's causally ordered samples above it.
    pub causal_past: Option<Stamp>,
    /// The highest stamp in any outcome so far.
    highest_acknowledged: Option<Stamp>,
    /// The lane that stores the publisher's samples. Once set, it stays the same.
    lane: Option<LaneId>,
    /// Rises with each broker that the publisher moves to, so that the lane can refuse late copies of
    /// batches that went through an earlier broker.
    publisher_epoch: u32,
    /// Rises each time that the publisher starts to resend.
    attempt: u32,
    flows: BTreeMap<Flow, FlowQueue>,
    /// When a priority's count reaches `max_buffered_bytes`, publishing at that priority waits.
    buffered_bytes: PerPriority<usize>,
    max_buffered_bytes: usize,
    /// When a batch was last settled, or sent with nothing else in flight.
    last_progress_at: Moment,
    /// When the lane last stored a batch of this publisher.
    last_stored_at: Moment,
    /// When to begin a resend that the broker has asked for. Stored flows send nothing until then.
    resend_at: Option<Moment>,
    attempt_began_at: Moment,
    resend_backoff: Duration,
}

impl Outbox {
    /// An empty outbox. `holder` is 0 unless the publisher has a name, and `buffer_bytes` bounds
    /// the unsettled samples of each priority.
    pub fn new(publisher: PublisherId, holder: u64, buffer_bytes: usize, now: Moment) -> Self {
        Self {
            publisher,
            holder,
            is_superseded: false,
            causal_past: None,
            highest_acknowledged: None,
            lane: None,
            publisher_epoch: 0,
            attempt: 0,
            flows: BTreeMap::new(),
            buffered_bytes: PerPriority::default(),
            max_buffered_bytes: buffer_bytes,
            last_progress_at: now,
            last_stored_at: now,
            resend_at: None,
            attempt_began_at: now,
            resend_backoff: Duration::ZERO,
        }
    }

    /// The id that new batches are sent under. An anonymous publisher's id can change.
    pub fn publisher(&self) -> PublisherId {
        self.publisher
    }

    pub(super) fn set_publisher(&mut self, publisher: PublisherId) {
        self.publisher = publisher;
    }

    pub(super) fn highest_acknowledged(&self) -> Option<Stamp> {
        self.highest_acknowledged
    }

    fn is_named(&self) -> bool {
        self.holder != 0
    }

    /// Builds the request by which a named publisher takes over its name before it publishes.
    /// `replaces` is the holder that is expected to have the name, or 0 for none. The publisher's lane
    /// is fixed here, as the one that its id maps to.
    pub(super) fn claim(&mut self, name: &str, lanes: u8, replaces: u64) -> ControlRequest {
        let lane = *self.lane.insert(self.publisher.home(lanes));
        let end = (0..=PublisherClaim::MAX_NAME_BYTES)
            .rfind(|&end| name.is_char_boundary(end))
            .unwrap_or(0);
        ControlRequest::Claim(PublisherClaim {
            name: name[..end].to_owned(),
            lane,
            publisher: self.publisher,
            holder: self.holder,
            replaces,
        })
    }

    /// Goes on from the numbers that earlier holders of the name used. Call it before any push.
    pub fn inherit(&mut self, flows: &[FlowSequences]) {
        self.flows =
            flows.iter().map(|used| (used.flow, FlowQueue::inheriting(used.clone()))).collect();
    }

    /// The sequence numbers that each flow has used, which another outbox must
    /// [`inherit`](Self::inherit) to continue this publisher. `None` while any outcome is awaited.
    pub fn used_sequences(&self) -> Option<Vec<FlowSequences>> {
        self.flows.iter().map(|(&flow, queue)| queue.used_sequences(flow)).collect()
    }

    /// How many repeated samples could not be compared with what an earlier holder stored.
    pub(super) fn uncompared_repeats(&self) -> u64 {
        self.flows.values().map(FlowQueue::uncompared_repeats).sum()
    }

    /// The approximate memory that the samples without an outcome take.
    pub fn buffered_bytes(&self) -> usize {
        self.buffered_bytes.0.iter().sum()
    }

    /// Whether the buffer of this priority is under its limit. The caller checks before it pushes.
    pub fn has_room(&self, priority: Priority) -> bool {
        self.buffered_bytes[priority] < self.max_buffered_bytes
    }

    /// Validates a sample and queues it. A retained best-effort sample also gets a stored copy, and
    /// the ticket is then the copy's.
    pub fn push(
        &mut self,
        draft: &Draft<'_>,
        limits: &Limits,
        now: Moment,
    ) -> Result<Ticket, Error> {
        let ticket = self.push_one(draft, limits, now)?;
        if draft.flow.is_stored() || draft.retention == Retention::None {
            return Ok(ticket);
        }
        let flow =
            Flow { reliability: Reliability::AtLeastOnce, order: Order::Publisher, ..draft.flow };
        self.push_one(&Draft { flow, retention: Retention::OnlyCurrent, ..*draft }, limits, now)
    }

    /// Validates a sample and adds it to its flow's queue. A sample whose sequence number an earlier
    /// holder has stored is not queued, and its ticket has already succeeded.
    fn push_one(
        &mut self,
        draft: &Draft<'_>,
        limits: &Limits,
        now: Moment,
    ) -> Result<Ticket, Error> {
        let Draft { topic, payload, flow, lifespan, retention, .. } = *draft;
        check_topic(topic, limits).map_err(|error| bad_topic(topic, error))?;
        limits.check_payload(payload.len())?;
        let attributes = &encode_attributes(draft.attributes, limits)?;
        if self.is_superseded {
            return Err(Error::Refused(SUPERSEDED.into()));
        }
        if let Some(sequence) = draft.sequence {
            if !self.is_named() || !flow.is_stored() {
                return Err(Error::Refused(
                    "a sequence number needs a named publisher and a stored sample".into(),
                ));
            }
            let queue = self.flows.entry(flow).or_default();
            if queue.is_repeat(sequence)? {
                let content = Record { topic, attributes, payload, ..Record::WITHDRAWN };
                queue.check_repeat(sequence, content)?;
                return Ok(Ticket::already_stored(flow));
            }
        }
        self.renew_id_if_idle(now);

        let record = Record { topic, attributes, expires_after_us: None, retention, payload };
        let queue = self.flows.entry(flow).or_default();
        let (ticket, added_bytes) = queue.push(self.publisher, flow, record, lifespan, now);
        self.buffered_bytes[flow.priority] += added_bytes;
        Ok(ticket)
    }

    /// Queues a valid keyed write. An outbox that takes writes must take no samples.
    pub(super) fn push_write(
        &mut self,
        write: &Write<'_>,
        flow: Flow,
        lanes: u8,
        called_at: Moment,
        now: Moment,
    ) -> Ticket {
        self.renew_id_if_idle(now);
        let queue = self.flows.entry(flow).or_default();
        let (ticket, added_bytes) =
            queue.push_write((self.publisher, flow), write, lanes, called_at, now);
        self.buffered_bytes[flow.priority] += added_bytes;
        ticket
    }

    /// Has the lane record an MQTT packet id together with the sample that was just pushed.
    pub fn note_packet_id(&mut self, ticket: &Ticket, id: u16) {
        self.flows.get_mut(&ticket.flow()).expect("the sample was just pushed").note_packet_id(id);
    }

    /// Takes a new id if the publisher has been idle for so long that its lane may forget the old one.
    fn renew_id_if_idle(&mut self, now: Moment) {
        let may_be_forgotten =
            now - self.last_stored_at > Batch::DEDUPLICATION_WINDOW - ID_RENEWAL_MARGIN;
        if may_be_forgotten && !self.is_named() && self.flows.values().all(FlowQueue::is_empty) {
            self.renew_id(now);
        }
    }

    /// Gives up on what was sent, for `reason`, and goes on under a new id that is derived from `id`.
    pub(super) fn start_afresh_as(&mut self, id: PublisherId, reason: &str, now: Moment) {
        self.abandon_sent(|_| true, reason);
        self.publisher = id;
        self.renew_id(now);
    }

    /// Starts again under a new publisher id. No batch that was sent under the old one may be left.
    fn renew_id(&mut self, now: Moment) {
        // The upper half of the id may identify the user, so only the lower half changes.
        let upper_half = self.publisher.0 >> 64 << 64;
        let lower_half = (self.publisher.0 as u64).wrapping_add(1);
        self.publisher.0 = upper_half | u128::from(lower_half);
        for queue in self.flows.values_mut() {
            queue.restart_numbering();
        }
        self.last_stored_at = now;
    }

    /// Takes back a sample that has not been sent. Returns whether it did, in which case the sample
    /// will never be stored.
    ///
    /// A named publisher withdraws nothing, since a later holder of the name would take the
    /// sample's number for one that was stored.
    pub fn withdraw(&mut self, ticket: &Ticket) -> bool {
        if self.is_named() {
            return false;
        }
        let queue = self.flows.get_mut(&ticket.flow());
        let freed_bytes = queue.and_then(|queue| queue.withdraw(ticket));
        self.buffered_bytes[ticket.flow().priority] -= freed_bytes.unwrap_or(0);
        freed_bytes.is_some() || Bug::WithdrawSent.is_planted()
    }

    /// For each flow, the ticket of the newest sample that has no outcome.
    pub fn unsettled(&self) -> Vec<Ticket> {
        self.flows.values().filter_map(FlowQueue::last_unsettled).collect()
    }

    /// Settles the batch whose first number is `sequence`. Returns an event for a refusal that the
    /// application might otherwise miss, because the samples were best-effort or all their tickets have
    /// been dropped.
    pub fn handle_outcome(
        &mut self,
        publisher: PublisherId,
        flow: Flow,
        sequence: u64,
        outcome: Outcome,
        now: Moment,
    ) -> Option<Event> {
        if publisher != self.publisher {
            return None;
        }
        let is_named = self.is_named();
        let queue = self.flows.get_mut(&flow)?;
        let batch = queue.sent_batch(sequence)?;
        let result = match outcome {
            Outcome::Stored(time) => {
                self.last_stored_at = now;
                let stamp_at = |time| self.lane.map(|lane| Stamp::new(time, lane));
                let last = stamp_at(time.plus(batch.sample_count() - 1));
                self.highest_acknowledged = self.highest_acknowledged.max(last);
                Ok(Accepted::Samples(stamp_at(time)))
            }
            Outcome::Written(outcomes) if outcomes.len() == batch.sample_count() as usize => {
                let writes = batch.writes()?;
                let outcomes = writes.spread(outcomes);
                self.last_stored_at = now;
                let highest = writes.highest_stamp(&outcomes, self.lane?);
                self.highest_acknowledged = self.highest_acknowledged.max(highest);
                Ok(Accepted::Writes(outcomes))
            }
            Outcome::Written(_) => {
                Err(Error::OutcomeUnknown("the broker's answer does not fit the batch".into()))
            }
            Outcome::Relayed => Ok(Accepted::Samples(None)),
            Outcome::Refused(reason) => Err(Error::Refused(reason)),
            // This outcome is of a copy that was sent through an earlier broker.
            Outcome::Fenced => return None,

            Outcome::Superseded | Outcome::PublisherExpired if is_named => {
                self.is_superseded = true;
                if batch.was_sent_only_once() {
                    Err(Error::Refused(SUPERSEDED.into()))
                } else {
                    // An earlier copy may have been stored before the name was lost.
                    Err(Error::OutcomeUnknown(SUPERSEDED.into()))
                }
            }
            Outcome::Superseded | Outcome::PublisherExpired => {
                self.start_afresh_as(publisher, "the publisher's session expired in its lane", now);
                return None;
            }
        };
        let event = match &result {
            Err(Error::Refused(reason)) if !flow.is_stored() || !batch.has_tickets() => {
                Some(Event::Refused { reason: reason.clone(), count: batch.sample_count().into() })
            }
            Ok(Accepted::Writes(outcomes)) if !batch.has_tickets() => failures(outcomes)
                .map(|(count, reason)| Event::Refused { reason: reason.into(), count }),
            _ => None,
        };
        let is_first_outcome = batch.set_outcome(result);
        self.last_progress_at = now;
        self.resend_backoff = Duration::ZERO;
        self.buffered_bytes[flow.priority] -= queue.drop_settled();
        if is_first_outcome { event } else { None }
    }

    /// Settles the sent batches of the affected flows as `OutcomeUnknown`, for `reason`.
    fn abandon_sent(&mut self, is_affected: impl Fn(Flow) -> bool, reason: &str) {
        for (&flow, queue) in &mut self.flows {
            if is_affected(flow) {
                queue.abandon_sent(reason);
                self.buffered_bytes[flow.priority] -= queue.drop_settled();
            }
        }
    }

    /// Gives up on the best-effort batches in flight, since those are never sent twice.
    pub fn leave_broker(&mut self) {
        self.abandon_sent(|flow| !flow.is_stored(), "its broker was lost before it confirmed");
    }

    /// Begins a new publisher epoch, and resends all that is unsettled. The publisher takes the
    /// lane that the broker suggests only if it has none yet.
    pub fn join_broker(&mut self, suggested: LaneId, now: Moment) {
        self.lane.get_or_insert(suggested);
        self.publisher_epoch += 1;
        self.begin_attempt(now);
    }

    /// Handles a broker's request to resend. With no `attempt` the resend is due at once. A request
    /// about the present attempt is met after a backoff, and one about an earlier attempt is
    /// ignored.
    pub fn handle_resend(&mut self, attempt: Option<u32>, now: Moment) {
        match attempt {
            None => self.resend_at = Some(now),
            Some(attempt) if attempt == self.attempt && self.resend_at.is_none() => {
                self.resend_at = Some(self.attempt_began_at + self.resend_backoff);
                self.resend_backoff =
                    (2 * self.resend_backoff).clamp(FIRST_RESEND_BACKOFF, MAX_RESEND_BACKOFF);
            }
            Some(_) => {}
        }
    }

    /// Makes each stored flow send again from its oldest unsettled batch.
    fn begin_attempt(&mut self, now: Moment) {
        self.attempt = self.attempt.wrapping_add(1);
        self.resend_at = None;
        self.attempt_began_at = now;
        for (flow, queue) in &mut self.flows {
            if flow.is_stored() {
                queue.rewind();
            }
        }
    }

    /// Since when the publisher has waited without getting any outcome. `None` if no batch is in
    /// flight.
    pub fn waiting_since(&self) -> Option<Moment> {
        self.flows.values().any(FlowQueue::has_in_flight).then_some(self.last_progress_at)
    }

    /// When the next resend is due, and [`advance`](Self::advance) must be called.
    pub fn deadline(&self) -> Moment {
        let timeout_at =
            self.waiting_since().map(|since| since.max(self.attempt_began_at) + RESEND_TIMEOUT);
        self.resend_at.or(timeout_at).unwrap_or(Moment::NEVER)
    }

    /// Begins a resend that is due. Call it before each round of [`poll`](Self::poll).
    pub fn advance(&mut self, now: Moment) {
        if self.waiting_since().is_none() {
            self.last_progress_at = now;
        }
        if now >= self.deadline() {
            self.begin_attempt(now);
        }
    }

    /// The next batch to send, of a priority whose stream has room. `time` is cluster time.
    pub fn poll(
        &mut self,
        time: Timestamp,
        now: Moment,
        has_room: impl Fn(Priority) -> bool,
    ) -> Option<Publish> {
        let lane = self.lane.expect("a broker has been joined");
        let is_named = self.is_named();
        for (flow, queue) in &mut self.flows {
            let awaits_resend = self.resend_at.is_some() && flow.is_stored();
            if awaits_resend || !has_room(flow.priority) {
                continue;
            }
            if is_named && !flow.is_stored() {
                queue.start_numbering_from(time);
            }
            if let Some((batch, packet_ids)) = queue.take_next(self.publisher, time, now) {
                return Some(Publish {
                    lane,
                    publisher_epoch: self.publisher_epoch,
                    holder: self.holder,
                    causal_past: if flow.order >= Order::Causal { self.causal_past } else { None },
                    attempt: self.attempt,
                    settled_below: queue.settled_below(),
                    packet_ids,
                    batch,
                });
            }
        }
        None
    }
}
