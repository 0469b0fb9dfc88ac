//! What a subscription has received, and what of that the application has executed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use tidings_protocol::planted::Bug;
use tidings_protocol::{
    Cursor, LaneId, Order, Position, Priority, PublisherId, Record, Records, Reliability, Stamp,
    Timestamp, Track,
};

/// One received sample. Its reliability and order are as delivered.
#[derive(Clone, Debug)]
pub struct Arrival {
    pub encoded: Bytes,
    pub publisher: PublisherId,
    pub sequence: u64,
    pub origin: Timestamp,
    pub priority: Priority,
    pub reliability: Reliability,
    pub order: Order,
    pub track: Track,
    pub stamp: Option<Stamp>,
}

impl Arrival {
    pub fn record(&self) -> Record<'_> {
        Records(&self.encoded).next().expect("the record was decoded once").0
    }
}

/// A sample as it leaves the core.
#[derive(Clone, Debug)]
pub struct Handed {
    arrival: Arrival,
    /// What was executed when it was handed over.
    before: Arc<Cursor>,
    /// Whether everything before it in its track was executed by then.
    is_next: bool,
}

impl std::ops::Deref for Handed {
    type Target = Arrival;

    fn deref(&self) -> &Arrival {
        &self.arrival
    }
}

impl Handed {
    /// The cursor as it will be once this sample is done.
    pub fn cursor(&self) -> Cursor {
        let mut cursor = Cursor::clone(&self.before);
        cursor.past = cursor.past.max(self.stamp);
        match self.stamp {
            Some(at) if self.is_next => cursor.position.raise(at.lane(), self.track, at.time()),
            Some(at) => note_early(&mut cursor, at),
            None => {}
        }
        cursor
    }
}

fn note_early(cursor: &mut Cursor, stamp: Stamp) {
    if let Err(place) = cursor.done_early.binary_search(&stamp) {
        cursor.done_early.insert(place, stamp);
    }
}

/// One track of one lane.
#[derive(Debug, Default)]
struct Account {
    /// Received, and still in a queue.
    queued: u64,
    /// Out of the queue, from the oldest that is not done, each with whether it is.
    open: VecDeque<(Timestamp, bool)>,
}

impl Account {
    fn is_idle(&self) -> bool {
        self.queued == 0 && self.open.is_empty()
    }
}

#[derive(Debug)]
pub struct Ledger {
    /// What the next broker is told.
    received: Position,
    /// Samples share it, so it is copied only if it changes while one of them is still held.
    executed: Arc<Cursor>,
    accounts: BTreeMap<(LaneId, Track), Account>,
    open: usize,
}

impl Ledger {
    pub fn new(start: Cursor) -> Self {
        let received = start.position.clone();
        Self { received, executed: Arc::new(start), accounts: BTreeMap::new(), open: 0 }
    }

    pub fn received(&self) -> &Position {
        &self.received
    }

    pub fn executed(&self) -> &Cursor {
        &self.executed
    }

    /// How many samples are unacknowledged, or acknowledged before an earlier one.
    pub fn open(&self) -> usize {
        self.open
    }

    pub fn receive(&mut self, last: Stamp, track: Track, count: u32) {
        self.accounts.entry((last.lane(), track)).or_default().queued += u64::from(count);
        self.received.raise(last.lane(), track, last.time());
    }

    /// The broker has sent everything through `position`.
    pub fn advance(&mut self, position: &Position) {
        let executed = Arc::make_mut(&mut self.executed);
        for (lane, track) in position.tracks() {
            self.received.raise(lane, track, position[lane][track]);
            if self.accounts.get(&(lane, track)).is_none_or(Account::is_idle) {
                executed.position.raise(lane, track, self.received[lane][track]);
            }
        }
        executed.done_early.retain(|stamp| stamp.time() > executed.position.floor(stamp.lane()));
    }

    /// A sample has left its queue. Returns false if the starting cursor had it as done.
    pub fn open_sample(&mut self, arrival: &Arrival) -> bool {
        let Some(stamp) = arrival.stamp else { return true };
        let account =
            self.accounts.get_mut(&(stamp.lane(), arrival.track)).expect("it was received");
        account.queued -= 1;
        account.open.push_back((stamp.time(), false));
        self.open += 1;
        let was_done = self.executed.done_early.binary_search(&stamp).is_ok();
        if was_done {
            self.pass(arrival);
        }
        !was_done
    }

    pub fn hand_over(&self, arrival: Arrival) -> Handed {
        let is_first =
            |stamp: Stamp| self.accounts[&(stamp.lane(), arrival.track)].open[0].0 == stamp.time();
        Handed {
            is_next: arrival.stamp.is_some_and(is_first),
            before: self.executed.clone(),
            arrival,
        }
    }

    /// An open sample is done without being handed over.
    pub fn pass(&mut self, arrival: &Arrival) {
        arrival.stamp.inspect(|&stamp| self.acknowledge(stamp, arrival.track));
    }

    /// Acknowledging a sample again changes nothing.
    pub fn acknowledge(&mut self, stamp: Stamp, track: Track) {
        let lane = stamp.lane();
        let Some(Account { open, queued }) = self.accounts.get_mut(&(lane, track)) else { return };
        let Ok(place) = open.binary_search_by_key(&stamp.time(), |&(time, _)| time) else { return };
        open[place].1 = true;
        let executed = Arc::make_mut(&mut self.executed);
        executed.past = executed.past.max(Some(stamp));
        if Bug::CursorAhead.is_planted() {
            executed.position.raise(lane, track, stamp.time());
        }
        if place > 0 {
            return note_early(executed, stamp);
        }
        let done = open.iter().take_while(|(_, is_done)| *is_done).count();
        let last = open[done - 1].0;
        executed.done_early.retain(|early| {
            early.lane() != lane
                || early.time() > last
                || open.binary_search(&(early.time(), true)).is_err()
        });
        open.drain(..done);
        self.open -= done;
        let is_idle = *queued == 0 && open.is_empty();
        executed.position.raise(
            lane,
            track,
            if is_idle { self.received[lane][track] } else { last },
        );
    }
}
