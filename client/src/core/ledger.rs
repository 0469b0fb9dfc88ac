//! What a subscription has received, and what of that the application has executed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use tidings_protocol::planted::Bug;
use tidings_protocol::{
    Cursor, Flow, LaneId, Position, Priority, PublisherId, Record, Records, Reliability, Stamp,
    Timestamp,
};

/// A sample as it leaves the core.
#[derive(Clone, Debug)]
pub struct Handed {
    pub encoded: Bytes,
    pub publisher: PublisherId,
    pub sequence: u64,
    /// As offered.
    pub flow: Flow,
    /// As delivered.
    pub reliability: Reliability,
    pub stamp: Option<Stamp>,
    /// What was executed when it was handed over.
    pub(super) before: Arc<Cursor>,
    /// Whether everything before it in its track was executed by then.
    pub(super) is_next: bool,
}

impl Handed {
    pub fn record(&self) -> Record<'_> {
        Records(&self.encoded).next().expect("the record was decoded once").0
    }

    /// The cursor as it will be once this sample is done.
    pub fn cursor(&self) -> Cursor {
        let mut cursor = Cursor::clone(&self.before);
        match self.stamp {
            Some(at) if self.is_next => {
                cursor.position.raise(at.lane(), self.flow.priority, at.time())
            }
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

/// One priority of one lane.
#[derive(Debug, Default)]
struct Track {
    /// Received, and not yet handed over.
    queued: u64,
    /// Handed over, from the oldest that is not done, each with whether it is.
    open: VecDeque<(Timestamp, bool)>,
}

impl Track {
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
    tracks: BTreeMap<(LaneId, Priority), Track>,
    open: usize,
}

impl Ledger {
    pub fn new(start: Cursor) -> Self {
        let received = start.position.clone();
        Self { received, executed: Arc::new(start), tracks: BTreeMap::new(), open: 0 }
    }

    pub fn received(&self) -> &Position {
        &self.received
    }

    pub fn executed(&self) -> &Arc<Cursor> {
        &self.executed
    }

    /// How many samples are unacknowledged, or acknowledged before an earlier one.
    pub fn open(&self) -> usize {
        self.open
    }

    pub fn receive(&mut self, last: Stamp, priority: Priority, count: u32) {
        self.tracks.entry((last.lane(), priority)).or_default().queued += u64::from(count);
        self.received.raise(last.lane(), priority, last.time());
    }

    /// The broker has sent everything through `position`.
    pub fn advance(&mut self, position: &Position) {
        let executed = Arc::make_mut(&mut self.executed);
        for (lane, priority) in position.tracks() {
            self.received.raise(lane, priority, position[lane][priority]);
            if self.tracks.get(&(lane, priority)).is_none_or(Track::is_idle) {
                executed.position.raise(lane, priority, self.received[lane][priority]);
            }
        }
        executed.done_early.retain(|stamp| stamp.time() > executed.position.floor(stamp.lane()));
    }

    /// Whether the cursor that the subscription started from had this sample as done.
    pub fn was_done(&self, stamp: Stamp) -> bool {
        self.executed.done_early.binary_search(&stamp).is_ok()
    }

    /// Returns whether everything before the sample in its track is done.
    pub fn hand_over(&mut self, stamp: Stamp, priority: Priority) -> bool {
        let track = self.tracks.get_mut(&(stamp.lane(), priority)).expect("it was received");
        track.queued -= 1;
        track.open.push_back((stamp.time(), false));
        self.open += 1;
        track.open.len() == 1
    }

    /// Acknowledging a sample again changes nothing.
    pub fn acknowledge(&mut self, stamp: Stamp, priority: Priority) {
        let lane = stamp.lane();
        let Some(track) = self.tracks.get_mut(&(lane, priority)) else { return };
        let Ok(place) = track.open.binary_search_by_key(&stamp.time(), |&(time, _)| time) else {
            return;
        };
        track.open[place].1 = true;
        let executed = Arc::make_mut(&mut self.executed);
        if Bug::CursorAhead.is_planted() {
            executed.position.raise(lane, priority, stamp.time());
        }
        if place > 0 {
            return note_early(executed, stamp);
        }
        while let Some(&(time, true)) = track.open.front() {
            track.open.pop_front();
            self.open -= 1;
            executed.position.raise(lane, priority, time);
            if let Ok(place) = executed.done_early.binary_search(&Stamp::new(time, lane)) {
                executed.done_early.remove(place);
            }
        }
        if track.is_idle() {
            executed.position.raise(lane, priority, self.received[lane][priority]);
        }
    }
}
