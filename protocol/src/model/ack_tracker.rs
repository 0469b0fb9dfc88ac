//! Turns a subscription's acknowledgements, which may come in any order, into a [`Cursor`].
//!
//! The client library keeps a tracker for each subscription, and a broker for each shared group. A
//! sample is first *received*, then *open* once it has left its queue, and *done* once it is
//! acknowledged. Within a track, samples must be received and opened in stamp order.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::planted::Bug;
use crate::{Cursor, LaneId, Position, Stamp, Timestamp, Track};

/// The samples of one track of one lane that are received and not yet done.
#[derive(Debug, Default)]
struct TrackState {
    /// How many samples are received and still in a queue.
    queued: u64,
    /// The times of the open samples, oldest first.
    open: VecDeque<Timestamp>,
    /// The time of the last sample that left the queue.
    last_opened: Timestamp,
}

/// The tracks in use, sorted. A subscription usually uses few, so a tree would be large and slow.
#[derive(Debug, Default)]
struct TrackStates(Vec<((LaneId, Track), TrackState)>);

impl TrackStates {
    /// `Ok` with the index of the track, or `Err` with the index at which to insert the track.
    fn search(&self, key: (LaneId, Track)) -> Result<usize, usize> {
        self.0.binary_search_by_key(&key, |&(key, _)| key)
    }

    fn get(&self, key: (LaneId, Track)) -> Option<&TrackState> {
        Some(&self.0[self.search(key).ok()?].1)
    }

    fn get_mut(&mut self, key: (LaneId, Track)) -> Option<&mut TrackState> {
        self.search(key).ok().map(|index| &mut self.0[index].1)
    }

    fn get_or_insert(&mut self, key: (LaneId, Track)) -> &mut TrackState {
        let index = self.search(key).unwrap_or_else(|index| {
            self.0.reserve_exact(1);
            self.0.insert(index, (key, TrackState::default()));
            index
        });
        &mut self.0[index].1
    }
}

/// What a subscription has received, and which of those samples have been executed.
///
/// The tracker's size follows the number of open samples, however many are done between them.
#[derive(Debug)]
pub struct AckTracker {
    /// How far each track has been received, which is where to resume after a failover.
    received: Position,
    /// Samples share this cursor, so it is copied only if it changes while a sample still holds it.
    executed: Arc<Cursor>,
    tracks: TrackStates,
    open_count: usize,
}

impl AckTracker {
    /// A tracker for a subscription that resumes after `start`.
    pub fn new(start: Cursor) -> Self {
        let received = start.position.clone();
        Self { received, executed: Arc::new(start), tracks: TrackStates::default(), open_count: 0 }
    }

    /// How far samples have been received. After a failover the next broker resumes from here.
    pub fn received(&self) -> &Position {
        &self.received
    }

    /// The cursor that covers exactly the samples that are done.
    pub fn executed(&self) -> &Arc<Cursor> {
        &self.executed
    }

    /// How many samples have left their queues and are not acknowledged.
    pub fn open_count(&self) -> usize {
        self.open_count
    }

    /// Notes that `count` samples of a track have been queued, of which `last` is the latest.
    pub fn receive(&mut self, last: Stamp, track: Track, count: u32) {
        self.tracks.get_or_insert((last.lane(), track)).queued += u64::from(count);
        self.received.raise(last.lane(), track, last.time());
    }

    /// Notes that a batch stamped `first` has come on the ordered track, which shows that the broker has sent
    /// or skipped all that is earlier in every lane. Otherwise the next broker, whose clock may be behind,
    /// could deliver a skipped sample after those that followed it.
    pub fn receive_in_order(&mut self, first: Stamp) {
        for lane in LaneId::all(self.received.lanes()) {
            self.received.raise(lane, Track::ORDERED, first.time().previous());
        }
    }

    /// Notes that the broker has sent everything through `position`. Tracks with no queued or open
    /// sample are then done through that position.
    pub fn advance(&mut self, position: &Position) {
        let executed = Arc::make_mut(&mut self.executed);
        for (lane, track) in position.tracks() {
            self.received.raise(lane, track, position[lane][track]);
            let is_idle = |state: &TrackState| state.queued == 0 && state.open.is_empty();
            if self.tracks.get((lane, track)).is_none_or(is_idle) {
                executed.finish(lane, track, Timestamp::START, self.received[lane][track]);
            }
        }
    }

    /// Notes that a received sample has left its queue. Returns false if the cursor already has the
    /// sample as done, in which case it is acknowledged here and must not be delivered.
    pub fn open_sample(&mut self, stamp: Stamp, track: Track) -> bool {
        let state = self.tracks.get_mut((stamp.lane(), track)).expect("it was received");
        debug_assert!(state.queued > 0, "a sample is received before it leaves its queue");
        state.queued -= 1;
        state.last_opened = stamp.time();
        state.open.push_back(stamp.time());
        self.open_count += 1;
        let was_done = self.executed.is_done(stamp, track);
        if was_done {
            self.acknowledge(stamp, track);
        }
        !was_done
    }

    /// Whether everything before this open sample in its track is done.
    pub fn is_oldest_open(&self, stamp: Stamp, track: Track) -> bool {
        self.tracks.get((stamp.lane(), track)).expect("it is open").open[0] == stamp.time()
    }

    /// Acknowledges a sample that may not have left its queue, or even have been received. If that sample
    /// is opened later, `open_sample` returns false.
    pub fn acknowledge_early(&mut self, stamp: Stamp, track: Track) {
        self.acknowledge(stamp, track);
        Arc::make_mut(&mut self.executed).finish(
            stamp.lane(),
            track,
            stamp.time().previous(),
            stamp.time(),
        );
    }

    /// Marks an open sample as done. A sample that is not open is ignored, so repeats are harmless.
    pub fn acknowledge(&mut self, stamp: Stamp, track: Track) {
        let lane = stamp.lane();
        let Some(TrackState { open, queued, last_opened }) = self.tracks.get_mut((lane, track))
        else {
            return;
        };
        let Ok(index) = open.binary_search(&stamp.time()) else { return };
        open.remove(index);
        self.open_count -= 1;
        // Everything between the open samples on either side is now done.
        let after = if index == 0 || Bug::CursorAhead.is_planted() {
            Timestamp::START
        } else {
            open[index - 1]
        };
        let through = match open.get(index) {
            Some(next_open) => next_open.previous(),
            None if *queued == 0 => self.received[lane][track],
            None => *last_opened,
        };
        let executed = Arc::make_mut(&mut self.executed);
        executed.causal_past = executed.causal_past.max(Some(stamp));
        executed.finish(lane, track, after, through);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ClusterId, Order};

    #[test]
    fn one_open_sample_keeps_the_cursor_small_however_many_pass_it() {
        let start = Position::from_floors([Timestamp::START]);
        let mut tracker = AckTracker::new(Cursor::new(ClusterId(1), start, Order::Total));
        let track = Track::ORDERED;
        let stamp = |time| Stamp::new(Timestamp(time), LaneId(0));
        for time in 1..=1000 {
            tracker.receive(stamp(time), track, 1);
            assert!(tracker.open_sample(stamp(time), track));
            if time != 10 {
                tracker.acknowledge(stamp(time), track);
            }
        }
        let cursor = tracker.executed().clone();
        assert!(tracker.open_count() == 1 && cursor.to_string().len() < 64, "{cursor}");
        assert_eq!(
            [10, 11, 1000, 1001].map(|time| cursor.is_done(stamp(time), track)),
            [false, true, true, false]
        );
        tracker.acknowledge(stamp(10), track);
        assert_eq!(tracker.executed().position[LaneId(0)][track], Timestamp(1000));
        assert_eq!(tracker.executed().done_early, []);
    }
}
