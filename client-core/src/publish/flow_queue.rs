//! The batches of one flow that have no outcome yet, and that flow's sequence numbers.
//!
//! The `Outbox` has one queue for each flow. A batch gets its numbers when it is first sent and
//! never changes after that, so the lane can recognise a resend. Batches are sent in order, and
//! leave the queue in order once they are settled, which means that their outcome is known.
//!
//! A named publisher continues the numbers of earlier processes that held its name. Those numbers are
//! "inherited", and a sample that is published under one of them is a "repeat", which is not stored
//! again.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tidings_protocol::keyed::Write;
use tidings_protocol::wire::FlowSequences;
use tidings_protocol::{Batch, Flow, Moment, PublisherId, Record, Records, Timestamp};

use super::batched_writes::{BatchedWrites, with_lifespans_from};
use super::draft::whole_microseconds;
use super::repeat_check::RepeatCheck;
use super::ticket::{Accepted, OutcomeSlot, Ticket};
use crate::error::Error;

/// The window: how many batches, and how many bytes, one flow may have sent without an outcome. Further
/// samples wait in the queue, where they gather into batches.
const WINDOW_BATCHES: usize = 64;
const WINDOW_BYTES: usize = 2 << 20;
/// A batch that is not full waits while this many are in flight.
const EAGER_BATCHES: usize = 8;
/// The memory that a batch is taken to occupy besides its body.
const BATCH_OVERHEAD_BYTES: usize = 256;
/// No lane records the sequence numbers of best-effort samples, so a named publisher starts them at the
/// cluster time divided by this. That puts them above the numbers of earlier holders of the name.
const NANOSECONDS_PER_NUMBER: u64 = 256;

/// A batch that is being filled, or has been sent and is still in its queue.
#[derive(Debug)]
pub struct PendingBatch {
    /// Its publisher, sequence, origin and body are filled in when it is first sent.
    batch: Batch,
    /// The MQTT packet ids that the lane records together with the batch.
    packet_ids: Vec<u16>,
    /// `None` unless the body holds keyed writes in place of records.
    writes: Option<Box<BatchedWrites>>,
    created_at: Moment,
    /// The records so far. `None` once the batch has been sent.
    unsent_body: Option<Vec<u8>>,
    /// The body's size plus `BATCH_OVERHEAD_BYTES`.
    memory_bytes: usize,
    /// True once the batch has gathered samples for too long to take another, or has all the writes that
    /// it may.
    is_closed: bool,
    times_sent: u32,
    outcome: OutcomeSlot,
}

impl PendingBatch {
    fn new(publisher: PublisherId, flow: Flow, now: Moment) -> Self {
        let origin = Timestamp::START;
        Self {
            batch: Batch {
                publisher,
                flow,
                sequence: 0,
                count: 0,
                origin,
                body: Default::default(),
            },
            packet_ids: Vec::new(),
            writes: None,
            created_at: now,
            unsent_body: Some(Vec::new()),
            memory_bytes: BATCH_OVERHEAD_BYTES,
            is_closed: false,
            times_sent: 0,
            outcome: OutcomeSlot::default(),
        }
    }

    fn was_sent(&self) -> bool {
        self.unsent_body.is_none()
    }

    /// Whether the batch can take no more samples, because of its size or age or because it has been
    /// sent.
    fn is_closed(&self) -> bool {
        self.is_closed || self.was_sent() || self.memory_bytes >= Batch::FULL_BYTES
    }

    fn ticket_of_last_sample(&self) -> Ticket {
        Ticket::new(self.outcome.clone(), self.batch.flow, self.batch.count - 1)
    }

    pub fn sample_count(&self) -> u32 {
        self.batch.count
    }

    pub fn writes(&self) -> Option<&BatchedWrites> {
        self.writes.as_deref()
    }

    pub fn was_sent_only_once(&self) -> bool {
        self.times_sent == 1
    }

    /// Whether a caller still holds the ticket of any of the batch's samples.
    pub fn has_tickets(&self) -> bool {
        Arc::strong_count(&self.outcome) > 1
    }

    /// Sets the batch's outcome. Returns false, and changes nothing, if it already had one.
    pub fn set_outcome(&self, outcome: Result<Accepted, Error>) -> bool {
        self.outcome.set(outcome).is_ok()
    }
}

/// One flow's unsettled batches, oldest first. The outbox's buffer limit bounds them.
#[derive(Debug, Default)]
pub struct FlowQueue {
    /// The highest sequence number that has been given to a sample.
    last_sequence: u64,
    /// The highest sequence number that earlier holders of the publisher's name used.
    last_inherited: u64,
    /// The inherited numbers that were refused, and so not stored.
    refused: Vec<Range<u64>>,
    /// How many samples are in unsent batches, and so have no number yet.
    unnumbered: u64,
    /// Compares repeats with what was stored. `None` until it is needed, which for most publishers is
    /// never.
    repeat_check: Option<Box<RepeatCheck>>,
    batches: VecDeque<PendingBatch>,
    /// How many of the first `batches` have been sent since the last `rewind`.
    in_flight: usize,
    in_flight_bytes: usize,
}

impl FlowQueue {
    /// A queue that goes on from the numbers which earlier holders of the name used.
    pub fn inheriting(FlowSequences { used, refused, sums, .. }: FlowSequences) -> Self {
        Self {
            last_sequence: used,
            last_inherited: used,
            refused,
            repeat_check: (!sums.is_empty()).then(|| RepeatCheck::new(sums).into()),
            ..Self::default()
        }
    }

    /// The sequence numbers that `flow` has used, from which the publisher's next outbox must go
    /// on. `None` while any batch is unsettled.
    pub fn used_sequences(&self, flow: Flow) -> Option<FlowSequences> {
        self.is_empty().then(|| FlowSequences {
            flow,
            used: self.last_sequence,
            refused: Vec::new(),
            sums: Vec::new(),
        })
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    pub fn has_in_flight(&self) -> bool {
        self.in_flight > 0
    }

    /// Numbers samples from 1 again, for a publisher that has taken a new id.
    pub fn restart_numbering(&mut self) {
        self.last_sequence = 0;
    }

    /// Starts the numbers of a named publisher's best-effort flow, unless they have started.
    pub fn start_numbering_from(&mut self, time: Timestamp) {
        if self.last_sequence == 0 {
            self.last_sequence = time.0 / NANOSECONDS_PER_NUMBER;
        }
    }

    /// Checks a number that the application chose. Returns true if an earlier holder of the name
    /// has stored that number, and false if it is the flow's next. Any other number is an error.
    pub fn is_repeat(&self, sequence: u64) -> Result<bool, Error> {
        match self.refused.iter().position(|range| range.contains(&sequence)) {
            // A lane keeps a limited number of refused ranges. At that limit it merges the oldest
            // ranges, so the first may also cover numbers that were stored.
            Some(0) if self.refused.len() + 1 >= FlowSequences::MAX_REFUSED => {
                return Err(Error::OutcomeUnknown(format!(
                    "number {sequence} may have been refused when it was first sent"
                )));
            }
            Some(_) => {
                return Err(Error::Refused(format!(
                    "number {sequence} was refused when it was first sent, and later ones have been stored since"
                )));
            }
            None => {}
        }
        let next = self.last_sequence + self.unnumbered + 1;
        let is_repeat = (1..=self.last_inherited).contains(&sequence);
        if !is_repeat && sequence != next {
            return Err(Error::Refused(format!(
                "the publisher's next sequence number is {next}, not {sequence}"
            )));
        }
        Ok(is_repeat)
    }

    /// Compares a repeat with what an earlier holder of the name stored under its number. Fails if the
    /// content is found to differ.
    pub fn check_repeat(&mut self, sequence: u64, record: Record<'_>) -> Result<(), Error> {
        let check = self.repeat_check.get_or_insert_default();
        let Err(differing) = check.add(sequence, record.digest(sequence)) else { return Ok(()) };
        let (first, last) = differing.into_inner();
        let numbers = if first == last {
            format!("number {first}")
        } else {
            format!("numbers {first} to {last}")
        };
        Err(Error::Refused(format!(
            "the content differs from what this publisher stored under {numbers}; give new samples new numbers, or use another name"
        )))
    }

    /// How many repeated samples could not be compared with what was stored.
    pub fn uncompared_repeats(&self) -> u64 {
        self.repeat_check.as_ref().map_or(0, |check| check.uncompared())
    }

    /// The batch that takes the next sample or write, and the bytes that it occupies if it is new.
    #[inline]
    fn open_batch(
        &mut self,
        publisher: PublisherId,
        flow: Flow,
        now: Moment,
    ) -> (&mut PendingBatch, usize) {
        if let Some(last) = self.batches.back_mut() {
            last.is_closed |= now - last.created_at >= Batch::MAX_LINGER;
        }
        let mut overhead_bytes = 0;
        if self.batches.back().is_none_or(PendingBatch::is_closed) {
            self.batches.push_back(PendingBatch::new(publisher, flow, now));
            overhead_bytes = BATCH_OVERHEAD_BYTES;
        }
        (self.batches.back_mut().expect("the last batch has room"), overhead_bytes)
    }

    /// Adds a sample to the last batch, or to a new one. The record's expiry is set from
    /// `lifespan`. Returns the sample's ticket, and how many more bytes the queue now occupies.
    pub fn push(
        &mut self,
        publisher: PublisherId,
        flow: Flow,
        mut record: Record<'_>,
        lifespan: Option<Duration>,
        now: Moment,
    ) -> (Ticket, usize) {
        self.unnumbered += 1;
        let (pending, overhead_bytes) = self.open_batch(publisher, flow, now);
        // A record's expiry counts from when its batch was begun.
        record.expires_after_us = lifespan.map(|lifespan| {
            whole_microseconds((now - pending.created_at).saturating_add(lifespan))
        });
        let body = pending.unsent_body.as_mut().expect("a batch with room is unsent");
        let length_before = body.len();
        record.append_to(body);
        let record_bytes = body.len() - length_before;
        pending.memory_bytes += record_bytes;
        pending.batch.count += 1;
        (pending.ticket_of_last_sample(), overhead_bytes + record_bytes)
    }

    /// Like [`push`](Self::push), for a keyed write in a cluster of `lanes` lanes. The lifespans of its
    /// samples count from `called_at`.
    pub fn push_write(
        &mut self,
        (publisher, flow): (PublisherId, Flow),
        write: &Write<'_>,
        lanes: u8,
        called_at: Moment,
        now: Moment,
    ) -> (Ticket, usize) {
        self.unnumbered += 1;
        let (pending, overhead_bytes) = self.open_batch(publisher, flow, now);
        let body = pending.unsent_body.as_mut().expect("a batch with room is unsent");
        let length_before = body.len();
        with_lifespans_from(write, called_at, pending.created_at).append_to(body);
        let write_bytes = body.len() - length_before;
        let writes = pending.writes.get_or_insert_with(|| BatchedWrites::new(lanes).into());
        let index = writes.push(write_bytes, write.actions.len() as u32);
        pending.is_closed |= writes.is_full();
        pending.memory_bytes += write_bytes;
        pending.batch.count += 1;
        (Ticket::new(pending.outcome.clone(), flow, index), overhead_bytes + write_bytes)
    }

    /// Attaches an MQTT packet id to the batch of the sample that was just pushed.
    pub fn note_packet_id(&mut self, id: u16) {
        self.batches.back_mut().expect("the sample was just pushed").packet_ids.push(id);
    }

    /// Takes back an unsent sample or write. Returns the bytes that this frees, or `None` if it has been
    /// sent. A sample leaves a placeholder, so that the other tickets of its batch keep their indexes.
    pub fn withdraw(&mut self, ticket: &Ticket) -> Option<usize> {
        let mut batches = self.batches.iter_mut().enumerate();
        let (place, index, pending) = batches.find_map(|(place, pending)| {
            Some((place, ticket.index_in(&pending.outcome)?, pending))
        })?;
        let body = pending.unsent_body.as_mut()?;
        let Some(writes) = &mut pending.writes else {
            let mut lengths = Records(body).map(|(_, encoded)| encoded.len());
            let start: usize = lengths.by_ref().take(index as usize).sum();
            let end = start + lengths.next().expect("the ticket's sample is in its batch");
            let mut placeholder = Vec::new();
            Record::WITHDRAWN.append_to(&mut placeholder);
            body.splice(start..end, placeholder);
            return Some(0);
        };
        if body.drain(writes.withdraw(index)).len() > 0 {
            pending.batch.count -= 1;
            self.unnumbered -= 1;
        }
        if pending.batch.count > 0 {
            return Some(0);
        }
        pending.set_outcome(Err(Error::Unreachable("not stored: it was withdrawn".into())));
        self.batches.remove(place).map(|emptied| emptied.memory_bytes)
    }

    /// The ticket of the newest sample that has no outcome.
    pub fn last_unsettled(&self) -> Option<Ticket> {
        let pending = self.batches.iter().rfind(|pending| !pending.outcome.initialized())?;
        Some(pending.ticket_of_last_sample())
    }

    /// The batch that was sent with `sequence` as its first number, if it is still in the queue.
    pub fn sent_batch(&self, sequence: u64) -> Option<&PendingBatch> {
        let mut sent = self.batches.iter().take_while(|pending| pending.was_sent());
        sent.find(|pending| pending.batch.sequence == sequence)
    }

    /// Settles every batch that was sent and has no outcome as `OutcomeUnknown`, for `reason`.
    pub fn abandon_sent(&mut self, reason: &str) {
        for pending in self.batches.iter().filter(|pending| pending.was_sent()) {
            pending.set_outcome(Err(Error::OutcomeUnknown(reason.to_owned())));
        }
    }

    /// Removes the settled batches from the front of the queue. Returns the bytes that this frees.
    pub fn drop_settled(&mut self) -> usize {
        let mut freed_bytes = 0;
        while self.batches.front().is_some_and(|first| first.outcome.initialized())
            && let Some(settled) = self.batches.pop_front()
        {
            freed_bytes += settled.memory_bytes;
            if self.in_flight > 0 {
                self.in_flight -= 1;
                self.in_flight_bytes -= settled.memory_bytes;
            }
        }
        debug_assert!(self.in_flight <= self.batches.len(), "batches in flight are in the queue");
        freed_bytes
    }

    /// Makes [`take_next`](Self::take_next) start again from the oldest batch.
    pub fn rewind(&mut self) {
        self.in_flight = 0;
        self.in_flight_bytes = 0;
    }

    /// The next batch to send and its MQTT packet ids, if the window allows one. The batch stays in the
    /// queue, and gets its sequence numbers on its first send. `time` is the cluster time at `now`.
    pub fn take_next(
        &mut self,
        publisher: PublisherId,
        time: Timestamp,
        now: Moment,
    ) -> Option<(Batch, Vec<u16>)> {
        debug_assert!(self.in_flight <= WINDOW_BATCHES, "the flow is within its window");
        let pending = self.batches.get_mut(self.in_flight)?;
        let max_in_flight = if pending.is_closed() { WINDOW_BATCHES } else { EAGER_BATCHES };
        if self.in_flight >= max_in_flight || self.in_flight_bytes >= WINDOW_BYTES {
            return None;
        }
        if let Some(body) = pending.unsent_body.take() {
            pending.batch = Batch {
                publisher,
                sequence: self.last_sequence + 1,
                origin: time - (now - pending.created_at),
                body: body.into(),
                ..pending.batch
            };
            self.last_sequence += u64::from(pending.batch.count);
            self.unnumbered -= u64::from(pending.batch.count);
        }
        pending.times_sent += 1;
        self.in_flight += 1;
        self.in_flight_bytes += pending.memory_bytes;
        Some((pending.batch.clone(), pending.packet_ids.clone()))
    }

    /// The number below which every sample is settled. Call it only while a batch is in flight.
    pub fn settled_below(&self) -> u64 {
        self.batches[0].batch.sequence
    }
}
