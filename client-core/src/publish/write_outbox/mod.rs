//! A client's keyed writes, from the call until their outcome is known.
//!
//! Each write goes to its home lane. For each lane that it uses, the [`WriteOutbox`] has an
//! [`Outbox`] with an anonymous publisher id of its own, which batches, numbers and resends the writes as
//! it would samples. So a lane that has no leader holds up only its own writes.

use tidings_protocol::access::Grant;
use tidings_protocol::keyed::{Write, authorize_write, split_key_topic, validate_write};
use tidings_protocol::wire::{Outcome, Publish, Refusal};
use tidings_protocol::{
    Flow, LaneId, Limits, Moment, Priority, PublisherId, Stamp, Timestamp, digest,
};

use super::outbox::Outbox;
use super::ticket::Ticket;
use super::write_ticket::WriteTicket;
use crate::error::Error;
use crate::event::Event;

/// The highest stamps that a client knows of. A lane's stamps rise anyway, so a write needs only the
/// highest of the other lanes, which spares its broker from checking a stamp that is very new.
#[derive(Clone, Copy, Debug, Default)]
struct CausalPast {
    highest: Option<Stamp>,
    /// The highest stamp that is not in the lane of `highest`.
    highest_elsewhere: Option<Stamp>,
}

impl CausalPast {
    fn observe(&mut self, stamp: Option<Stamp>) {
        if stamp.map(Stamp::lane) != self.highest.map(Stamp::lane) {
            self.highest_elsewhere = self.highest_elsewhere.max(stamp.min(self.highest));
        }
        self.highest = self.highest.max(stamp);
    }

    fn outside(self, lane: LaneId) -> Option<Stamp> {
        self.highest.filter(|stamp| stamp.lane() != lane).or(self.highest_elsewhere)
    }
}

/// The keyed writes that have no outcome yet.
///
/// [`push`](Self::push) writes and pass in the broker's messages in any order. Then call
/// [`advance`](Self::advance) and drain [`poll`](Self::poll), and do so again by the
/// [`deadline`](Self::deadline).
#[derive(Debug)]
pub struct WriteOutbox {
    /// The lanes' publisher ids are derived from this one, and share its upper half.
    base_id: PublisherId,
    /// The cluster's number of lanes.
    lanes: u8,
    /// When a lane's writes of one priority take this much, further ones must wait.
    buffer_bytes: usize,
    /// One for each lane that has been written to.
    outboxes: Vec<(LaneId, Outbox)>,
    /// The index of the outbox to poll first, so that the lanes share a full link fairly.
    next_to_poll: usize,
    /// The last write's home topic, without its key if it has one, and its lane. That saves a hash.
    last_home: Option<(String, LaneId)>,
    causal_past: CausalPast,
}

impl WriteOutbox {
    /// An empty outbox for a cluster of `lanes` lanes. `base_id` must be random, and have passed through
    /// `Grant::own_publisher_id`. `buffer_bytes` bounds the unsettled writes of each lane and priority.
    pub fn new(base_id: PublisherId, lanes: u8, buffer_bytes: usize) -> Self {
        Self {
            base_id,
            lanes,
            buffer_bytes,
            outboxes: Vec::new(),
            next_to_poll: 0,
            last_home: None,
            causal_past: CausalPast::default(),
        }
    }

    /// Checks a write against the limits and its user's `grant`, and queues it. The lifespans of its
    /// samples count from `called_at`. The caller applies the QoS rules first, and the rate limit.
    ///
    /// `None` means to try again later: the buffer is full, or the user lacks a right according to a
    /// grant that may be out of date.
    pub fn push(
        &mut self,
        write: &Write<'_>,
        limits: &Limits,
        grant: &Grant,
        called_at: Moment,
        now: Moment,
    ) -> Option<Result<WriteTicket, Error>> {
        let (lane, lanes) = (self.home_lane(write), self.lanes);
        let flow = Flow { priority: write.priority(), ..Write::FLOW };
        let outbox = self.outbox_for(lane, now);
        if !outbox.has_room(flow.priority) {
            return None;
        }
        match validate_write(write, limits).and_then(|()| authorize_write(write, grant)) {
            Ok(()) => {}
            Err(Refusal::Failed(_)) if grant.may_be_stale => return None,
            Err(refusal) => return Some(Err(refusal.into())),
        }
        let ticket = outbox.push_write(write, flow, lanes, called_at, now);
        Some(Ok(WriteTicket::new(ticket, write, lane, lanes)))
    }

    fn home_lane(&mut self, write: &Write<'_>) -> LaneId {
        let topic = write.home_topic();
        let key_bytes = split_key_topic(&topic).map_or(0, |(_, key)| key.len());
        let home = &topic[..topic.len() - key_bytes];
        match &mut self.last_home {
            Some((last, lane)) if last == home => *lane,
            Some((last, lane)) => {
                home.clone_into(last);
                *lane = write.home_lane(self.lanes);
                *lane
            }
            None => self.last_home.insert((home.to_owned(), write.home_lane(self.lanes))).1,
        }
    }

    fn outbox_for(&mut self, lane: LaneId, now: Moment) -> &mut Outbox {
        let index = self.outboxes.iter().position(|(used, _)| *used == lane).unwrap_or_else(|| {
            const LOW_HALF: u128 = u64::MAX as u128;
            let random = digest(format!("{:x}@{lane}", self.base_id.0));
            let id = PublisherId((self.base_id.0 & !LOW_HALF) | (random & LOW_HALF));
            let mut outbox = Outbox::new(id, 0, self.buffer_bytes, now);
            outbox.join_broker(lane, now);
            self.outboxes.push((lane, outbox));
            self.outboxes.len() - 1
        });
        &mut self.outboxes[index].1
    }

    fn outbox_of(&mut self, publisher: PublisherId) -> Option<&mut Outbox> {
        let mut outboxes = self.outboxes.iter_mut().map(|(_, outbox)| outbox);
        outboxes.find(|outbox| outbox.publisher() == publisher)
    }

    /// Takes back a write that has not been sent. Returns whether it did, in which case the write will
    /// never be stored.
    pub fn withdraw(&mut self, ticket: &WriteTicket) -> bool {
        let found = self.outboxes.iter_mut().find(|(lane, _)| *lane == ticket.lane());
        found.is_some_and(|(_, outbox)| outbox.withdraw(ticket.in_batch()))
    }

    /// For each lane and priority, a ticket that is settled once the newest write has an outcome.
    pub fn unsettled(&self) -> Vec<Ticket> {
        self.outboxes.iter().flat_map(|(_, outbox)| outbox.unsettled()).collect()
    }

    /// The approximate memory that the writes without an outcome take.
    pub fn buffered_bytes(&self) -> usize {
        self.outboxes.iter().map(|(_, outbox)| outbox.buffered_bytes()).sum()
    }

    /// Has every write that is sent from now on stamped later than `stamp`. The outbox does this itself
    /// for the stamps in its own outcomes.
    pub fn observe(&mut self, stamp: Option<Stamp>) {
        self.causal_past.observe(stamp);
    }

    /// The highest stamp that has been observed, or was in an outcome.
    pub fn causal_past(&self) -> Option<Stamp> {
        self.causal_past.highest
    }

    /// Settles a batch, if `publisher` is one of this outbox's. Returns an event for writes that failed
    /// after all the batch's tickets had been dropped.
    pub fn handle_outcome(
        &mut self,
        publisher: PublisherId,
        flow: Flow,
        sequence: u64,
        outcome: Outcome,
        now: Moment,
    ) -> Option<Event> {
        let outbox = self.outbox_of(publisher)?;
        let event = outbox.handle_outcome(publisher, flow, sequence, outcome, now);
        let highest = outbox.highest_acknowledged();
        self.observe(highest);
        event
    }

    /// Handles `ToClient::Resend`, which is ignored if it is for some other publisher.
    pub fn handle_resend(&mut self, attempt: Option<(PublisherId, u32)>, now: Moment) {
        for (_, outbox) in &mut self.outboxes {
            if attempt.is_none_or(|(publisher, _)| publisher == outbox.publisher()) {
                outbox.handle_resend(attempt.map(|(_, attempt)| attempt), now);
            }
        }
    }

    /// Begins a new publisher epoch in each lane, and resends all that is unsettled. `grant` is that of the
    /// new connection.
    pub fn join_broker(&mut self, grant: &Grant, now: Moment) {
        self.base_id = grant.own_publisher_id(self.base_id);
        for (lane, outbox) in &mut self.outboxes {
            let allowed = grant.own_publisher_id(outbox.publisher());
            if allowed != outbox.publisher() {
                outbox.start_afresh_as(allowed, "the user's role changed", now);
            }
            outbox.join_broker(*lane, now);
        }
    }

    /// Since when some lane's writes have waited without any outcome. `None` if none is in flight.
    pub fn waiting_since(&self) -> Option<Moment> {
        self.outboxes.iter().filter_map(|(_, outbox)| outbox.waiting_since()).min()
    }

    /// When the next resend is due, and [`advance`](Self::advance) must be called.
    pub fn deadline(&self) -> Moment {
        self.outboxes.iter().map(|(_, outbox)| outbox.deadline()).fold(Moment::NEVER, Moment::min)
    }

    /// Begins the resends that are due. Call it before each round of [`poll`](Self::poll).
    pub fn advance(&mut self, now: Moment) {
        for (_, outbox) in &mut self.outboxes {
            outbox.advance(now);
        }
    }

    /// The next batch to send in `ToBroker::Write`, of a priority whose stream has room. `time` is cluster
    /// time.
    pub fn poll(
        &mut self,
        time: Timestamp,
        now: Moment,
        has_room: impl Fn(Priority) -> bool,
    ) -> Option<Publish> {
        let count = self.outboxes.len();
        for index in (0..count).map(|step| (self.next_to_poll + step) % count) {
            let (lane, outbox) = &mut self.outboxes[index];
            outbox.causal_past = self.causal_past.outside(*lane);
            if let Some(publish) = outbox.poll(time, now, &has_room) {
                self.next_to_poll = index + 1;
                return Some(publish);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests;
