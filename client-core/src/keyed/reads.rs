//! Reads of keys and schedules, from the call until their response.
//!
//! A read or its response may be lost, so each read is repeated until it has one. Any copy's response
//! will do, since every copy was sent after the call began.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tidings_protocol::keyed::{ReadId, ReadQuery, ReadResponse};
use tidings_protocol::wire::ToBroker;
use tidings_protocol::{LaneId, Moment};
use tokio::sync::SetOnce;

use crate::error::Error;

/// A read is repeated after this long without a response.
const REPEAT_TIMEOUT: Duration = Duration::from_secs(1);
/// The pause before a read is repeated at a broker's request. It doubles with each request.
const FIRST_RETRY_BACKOFF: Duration = Duration::from_millis(2);
const MAX_RETRY_BACKOFF: Duration = Duration::from_millis(200);

type ResponseSlot = Arc<SetOnce<Result<ReadResponse, Error>>>;

/// A handle on the response to one read.
#[derive(Clone, Debug)]
pub struct ReadTicket {
    id: ReadId,
    response: ResponseSlot,
}

impl ReadTicket {
    /// The id that the read is sent under.
    pub fn id(&self) -> ReadId {
        self.id
    }

    /// The response, or `None` until it comes. It is never `Retry`, and a refusal is the error.
    pub fn response(&self) -> Option<&Result<ReadResponse, Error>> {
        self.response.get()
    }

    /// Waits until the response has come.
    pub async fn settled(&self) {
        self.response.wait().await;
    }
}

#[derive(Debug)]
struct Read {
    query: ReadQuery,
    response: ResponseSlot,
    /// When a read that is in flight is to be sent again.
    repeat_at: Moment,
    retry_backoff: Duration,
}

/// The reads of one lane. A lane that has no leader holds up no other lane's reads.
#[derive(Debug, Default)]
struct LaneReads {
    /// The reads that are due to be sent, oldest first. There is one for each caller that waits.
    waiting: BTreeMap<ReadId, Read>,
    /// Their weights add up to at most [`ReadQuery::MAX_IN_FLIGHT`]. Further reads stay in `waiting`.
    in_flight: BTreeMap<ReadId, Read>,
    in_flight_weight: usize,
    /// No read in flight is to be repeated before this.
    next_repeat_at: Moment,
    /// When a response last came, or a read was sent with no other in flight.
    last_progress_at: Moment,
}

impl LaneReads {
    fn remove(&mut self, id: ReadId) -> Option<Read> {
        let Some(read) = self.in_flight.remove(&id) else { return self.waiting.remove(&id) };
        self.in_flight_weight -= read.query.weight();
        Some(read)
    }

    fn deadline(&self) -> Moment {
        if self.in_flight.is_empty() { Moment::NEVER } else { self.next_repeat_at }
    }

    /// Makes the reads wait again whose repeats are due by `time`.
    fn repeat_due(&mut self, time: Moment) {
        self.next_repeat_at = Moment::NEVER;
        for (id, read) in std::mem::take(&mut self.in_flight) {
            if read.repeat_at <= time {
                self.in_flight_weight -= read.query.weight();
                self.waiting.insert(id, read);
            } else {
                self.next_repeat_at = self.next_repeat_at.min(read.repeat_at);
                self.in_flight.insert(id, read);
            }
        }
    }

    fn retry_soon(&mut self, id: ReadId, now: Moment) {
        let Some(read) = self.in_flight.get_mut(&id) else { return };
        read.repeat_at = now + read.retry_backoff;
        read.retry_backoff = MAX_RETRY_BACKOFF.min(2 * read.retry_backoff);
        self.next_repeat_at = self.next_repeat_at.min(read.repeat_at);
    }

    fn poll(&mut self, now: Moment) -> Option<ToBroker> {
        let first = self.waiting.first_entry()?;
        let weight = self.in_flight_weight + first.get().query.weight();
        if weight > ReadQuery::MAX_IN_FLIGHT {
            return None;
        }
        let (id, mut read) = first.remove_entry();
        read.repeat_at = now + REPEAT_TIMEOUT;
        if self.in_flight.is_empty() {
            self.last_progress_at = now;
            self.next_repeat_at = read.repeat_at;
        }
        let message = ToBroker::Read { id, query: read.query.clone() };
        self.in_flight_weight = weight;
        self.in_flight.insert(id, read);
        Some(message)
    }
}

/// The reads of one connection that have no response yet.
///
/// [`start`](Self::start) reads and pass in the broker's messages in any order. Then call
/// [`advance`](Self::advance) and drain [`poll`](Self::poll), and do so again by the
/// [`deadline`](Self::deadline).
#[derive(Debug, Default)]
pub struct PendingReads {
    lanes: BTreeMap<LaneId, LaneReads>,
    started: u64,
}

/// The lowest byte of a read's id is its lane.
fn lane_of(id: ReadId) -> LaneId {
    LaneId(id.0 as u8)
}

impl PendingReads {
    /// Queues a read in a cluster of `lanes` lanes. It is repeated until it has a response or is
    /// [cancelled](Self::cancel).
    pub fn start(&mut self, query: ReadQuery, lanes: u8) -> ReadTicket {
        let lane = query.lane(lanes);
        self.started += 1;
        let id = ReadId((self.started << 8) | u64::from(lane.0));
        let response = ResponseSlot::default();
        let read = Read {
            query,
            response: response.clone(),
            repeat_at: Moment::NEVER,
            retry_backoff: FIRST_RETRY_BACKOFF,
        };
        self.lanes.entry(lane).or_default().waiting.insert(id, read);
        ReadTicket { id, response }
    }

    /// Forgets a read, if it is still pending.
    pub fn cancel(&mut self, id: ReadId) {
        if let Some(reads) = self.lanes.get_mut(&lane_of(id)) {
            reads.remove(id);
        }
    }

    /// Takes a broker's response. Returns whether that settled the read's ticket.
    pub fn handle_response(&mut self, id: ReadId, response: ReadResponse, now: Moment) -> bool {
        let Some(reads) = self.lanes.get_mut(&lane_of(id)) else { return false };
        reads.last_progress_at = now;
        let result = match response {
            ReadResponse::Retry => {
                reads.retry_soon(id, now);
                return false;
            }
            ReadResponse::Refused(refusal) => Err(refusal.into()),
            response => Ok(response),
        };
        reads.remove(id).is_some_and(|read| read.response.set(result).is_ok())
    }

    /// Has every read sent again, as is needed after a failover and after `Resend` with no attempt.
    pub fn repeat_all(&mut self) {
        for reads in self.lanes.values_mut() {
            reads.repeat_due(Moment::NEVER);
        }
    }

    /// Since when some lane's reads have waited without any response. `None` if none is in flight.
    pub fn waiting_since(&self) -> Option<Moment> {
        let busy = self.lanes.values().filter(|reads| !reads.in_flight.is_empty());
        busy.map(|reads| reads.last_progress_at).min()
    }

    /// When a read may next need repeating, and [`advance`](Self::advance) must be called.
    pub fn deadline(&self) -> Moment {
        self.lanes.values().map(LaneReads::deadline).fold(Moment::NEVER, Moment::min)
    }

    /// Queues the repeats that are due. Call it before each round of [`poll`](Self::poll).
    pub fn advance(&mut self, now: Moment) {
        for reads in self.lanes.values_mut() {
            if now >= reads.deadline() {
                reads.repeat_due(now);
            }
        }
    }

    /// The next read to send, on the stream of the normal priority.
    pub fn poll(&mut self, now: Moment) -> Option<ToBroker> {
        self.lanes.values_mut().find_map(|reads| reads.poll(now))
    }
}

#[cfg(test)]
mod tests {
    use tidings_protocol::wire::Refusal;

    use super::*;

    const LANES: u8 = 4;
    const START: Moment = Moment(1);

    fn start_get(reads: &mut PendingReads) -> ReadTicket {
        reads.start(ReadQuery::Key("$kv/bucket/key".into()), LANES)
    }

    fn sent(reads: &mut PendingReads, now: Moment) -> Vec<ReadId> {
        reads.advance(now);
        let id_of = |message| match message {
            ToBroker::Read { id, .. } => id,
            other => panic!("{other:?} is no read"),
        };
        std::iter::from_fn(|| reads.poll(now)).map(id_of).collect()
    }

    #[test]
    fn reads_beyond_the_limit_wait_in_order_and_hold_up_no_other_lane() {
        let mut reads = PendingReads::default();
        let limit = ReadQuery::MAX_IN_FLIGHT;
        let tickets = Vec::from_iter((0..limit + 2).map(|_| start_get(&mut reads)));
        assert_eq!(sent(&mut reads, START).len(), limit);

        let lane = LaneId((lane_of(tickets[0].id()).0 + 1) % LANES);
        let elsewhere = reads.start(ReadQuery::Schedules { lane, from: String::new() }, LANES);
        assert_eq!(sent(&mut reads, START), [elsewhere.id()]);

        assert!(reads.handle_response(tickets[5].id(), ReadResponse::Value(None), START));
        assert_eq!(tickets[5].response(), Some(&Ok(ReadResponse::Value(None))));
        assert_eq!(sent(&mut reads, START), [tickets[limit].id()]);
    }

    #[test]
    fn a_read_is_repeated_after_silence_a_retry_and_a_failover_until_it_is_answered() {
        let mut reads = PendingReads::default();
        let ticket = start_get(&mut reads);
        let id = ticket.id();
        assert_eq!(sent(&mut reads, START), [id]);
        assert_eq!(reads.waiting_since(), Some(START));

        let later = reads.deadline();
        assert_eq!(later, START + REPEAT_TIMEOUT);
        assert_eq!(sent(&mut reads, later), [id]);

        assert!(!reads.handle_response(id, ReadResponse::Retry, later));
        assert_eq!(sent(&mut reads, later), []);
        let later = later + FIRST_RETRY_BACKOFF;
        assert_eq!(reads.deadline(), later);
        assert_eq!(sent(&mut reads, later), [id]);

        reads.repeat_all();
        assert_eq!(sent(&mut reads, later), [id]);

        let refusal = ReadResponse::Refused(Refusal::Denied("no".into()));
        assert!(reads.handle_response(id, refusal, later));
        assert!(!reads.handle_response(id, ReadResponse::Value(None), later));
        assert_eq!(ticket.response(), Some(&Err(Error::Denied("no".into()))));
        assert_eq!((reads.deadline(), reads.waiting_since()), (Moment::NEVER, None));
    }

    #[test]
    fn a_cancelled_read_is_not_sent_again() {
        let mut reads = PendingReads::default();
        let in_flight = start_get(&mut reads);
        sent(&mut reads, START);
        let waiting = start_get(&mut reads);
        reads.cancel(in_flight.id());
        reads.cancel(waiting.id());
        reads.repeat_all();
        assert_eq!(sent(&mut reads, START + REPEAT_TIMEOUT), []);
    }
}
