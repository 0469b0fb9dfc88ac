//! Where each track of one subscription stands in each lane. Nothing here sends anything.
//!
//! A track is *live* while its lane's tail serves it, and *behind* while it must read history. A
//! track that is behind holds nothing in memory but its position, and positions only rise.
//!
//! A subscription is *parked* while its filter is too costly for live matching. A *shared catch-up*
//! replays history once for all the subscriptions of a link, and their tracks count as live meanwhile.
//! A `holds` argument says how far the link's shared catch-ups have come, and is `None` if it has none.

use tidings_protocol::planted::Bug;
use tidings_protocol::{
    LaneId, Order, Position, Record, Reliability, Requested, Selection, Stamp, Timestamp, Track,
    TrackSet,
};

use super::picks::Picks;
use crate::log::{Page, RangeTombstones};

/// The part of the lanes that a subscription reads.
pub struct ReadSpan {
    /// The subscription gets what is later than this.
    pub start: Position,
    /// For each lane, the last time wanted. `None` for a subscription with no end.
    pub until: Option<Vec<Timestamp>>,
}

/// The position of every track of a subscription.
#[derive(Debug)]
pub struct TrackPositions {
    order: Order,
    is_best_effort: bool,
    /// Nothing at or before this is to be sent. A live track has also passed its lane's head.
    sent: Position,
    /// For each lane, the tracks that are behind.
    behind: Vec<TrackSet>,
    /// For each lane, the last time wanted.
    until: Option<Vec<Timestamp>>,
    parked: Option<Box<Parked>>,
    /// The result of the subscription's selection, until it has read past that.
    picks: Option<Box<Picks>>,
}

/// Where a subscription was left out of live matching. Until it returns, none of its tracks is
/// live.
#[derive(Debug)]
struct Parked {
    /// How far each lane had been offered.
    heads: Vec<Timestamp>,
    /// From this time on, the subscriber has not been told of best-effort samples that it may have
    /// missed.
    unreported_from: Timestamp,
}

impl TrackPositions {
    /// Each track that starts before its lane's head starts behind.
    pub fn new(ReadSpan { start, until }: ReadSpan, qos: &Requested, heads: &[Timestamp]) -> Self {
        let is_used = |track: &Track| is_used(*track, qos.order());
        let behind = |(lane, &head): (LaneId, &Timestamp)| {
            start[lane].keys_where(|&time| time < head).iter().filter(is_used).collect()
        };
        Self {
            order: qos.order(),
            is_best_effort: qos.reliability() == Reliability::BestEffort,
            behind: LaneId::all(start.lanes()).zip(heads).map(behind).collect(),
            sent: start,
            until,
            parked: None,
            picks: None,
        }
    }

    /// A live track has been sent the tail's samples through `time`.
    pub fn record_sent(&mut self, lane: LaneId, track: Track, time: Timestamp) {
        self.sent.raise(lane, track, time);
    }

    /// A live track has no room for the tail's samples after `time`, and must read them from
    /// history.
    pub fn leave_tail(&mut self, lane: LaneId, track: Track, time: Timestamp) {
        self.sent.raise(lane, track, time);
        self.behind[lane.index()].set(track, true);
    }

    /// How far every track has been offered samples, as `offered_through` gives for one track.
    pub fn offered(&self, heads: &[Timestamp], holds: Option<&Position>) -> Position {
        let mut position = self.sent.clone();
        for (lane, track) in position.tracks() {
            position[lane][track] = self.offered_through(lane, track, heads, holds);
        }
        position
    }

    /// Takes the result of the selection, and moves each track up to its first pick.
    pub fn set_picks(&mut self, picks: Picks, heads: &[Timestamp]) {
        self.picks = Some(Box::new(picks));
        for (lane, track) in self.sent.tracks() {
            if self.is_behind(lane, track) {
                self.advance_track(lane, track, Timestamp::START, heads[lane.index()]);
            } else {
                self.skip_unpicked(lane, track);
            }
        }
    }

    /// The time after which removed samples count as a gap for the track, which is about to read
    /// `page`. That is usually its position. While it reads a selection, removals matter only from the
    /// first pick that is missing.
    pub fn gaps_after(&self, lane: LaneId, track: Track, page: &Page) -> Timestamp {
        let sent = self.sent[lane][track];
        match &self.picks {
            Some(picks) if sent < picks.as_of(lane) => {
                let missing = picks.first_missing(lane, track, sent, page);
                missing.map_or(picks.as_of(lane), Timestamp::previous)
            }
            _ => sent,
        }
    }

    /// The time at or before which nothing more is to be sent on the track. A live track may have come
    /// further, which `watermark` includes.
    pub fn sent_through(&self, lane: LaneId, track: Track) -> Timestamp {
        self.sent[lane][track]
    }

    /// The last time wanted from the lane. `END` if the subscription has no end.
    pub fn until(&self, lane: LaneId) -> Timestamp {
        self.until.as_ref().map_or(Timestamp::END, |until| until[lane.index()])
    }

    pub fn lane_count(&self) -> usize {
        self.behind.len()
    }

    pub fn has_end(&self) -> bool {
        self.until.is_some()
    }

    pub fn is_behind(&self, lane: LaneId, track: Track) -> bool {
        self.behind[lane.index()].contains(track)
    }

    /// The tracks that are behind in any lane.
    pub fn tracks_behind(&self) -> TrackSet {
        self.behind.iter().flat_map(|tracks| tracks.iter()).collect()
    }

    /// The earliest position among the tracks that are behind, leaving out those that have read
    /// nothing yet.
    pub fn oldest_position_behind(&self) -> Option<Timestamp> {
        let lanes = LaneId::all(self.sent.lanes()).zip(&self.behind);
        let times =
            lanes.flat_map(|(lane, tracks)| tracks.iter().map(move |track| self.sent[lane][track]));
        times.filter(|&time| time > Timestamp::START).min()
    }

    /// Whether the track is behind, and the lane has more for it to read. A parked track is behind
    /// even at the head.
    pub fn has_unread(&self, lane: LaneId, track: Track, heads: &[Timestamp]) -> bool {
        self.is_behind(lane, track)
            && (!self.is_parked() || self.sent[lane][track] < heads[lane.index()])
    }

    /// The time through which the track has seen all of the lane: its own position if it is behind, and
    /// otherwise the lane's head, up to the subscription's end.
    pub fn watermark(&self, lane: LaneId, track: Track, heads: &[Timestamp]) -> Timestamp {
        let sent = self.sent[lane][track];
        if self.is_behind(lane, track) {
            sent
        } else {
            sent.max(heads[lane.index()].min(self.until(lane)))
        }
    }

    /// The time through which the track has been offered every sample: its watermark, or less if it
    /// waits for a shared catch-up that has not come so far.
    fn offered_through(
        &self,
        lane: LaneId,
        track: Track,
        heads: &[Timestamp],
        holds: Option<&Position>,
    ) -> Timestamp {
        let watermark = self.watermark(lane, track, heads);
        match holds {
            Some(holds) if self.shares_catch_up(track) => {
                watermark.min(holds[lane][track].max(self.sent[lane][track]))
            }
            _ => watermark,
        }
    }

    /// The latest of the subscription's end times that cluster `time` has passed and its lane's head
    /// has not. An idle lane must be asked to move its head there. `START` if there is none.
    pub fn latest_unmet_end(&self, heads: &[Timestamp], time: Timestamp) -> Timestamp {
        let ends =
            LaneId::all(heads.len() as u8).map(|lane| (self.until(lane), heads[lane.index()]));
        let unmet = ends.filter(|&(end, head)| head < end && end <= time);
        unmet.map(|(end, _)| end).fold(Timestamp::START, Timestamp::max)
    }

    /// The part of `picked`, which are indexes into the batch at `stamp`, that is neither already sent
    /// nor beyond the subscription's end. Both bounds may fall inside a batch.
    pub fn within_span<'a>(&self, stamp: Stamp, track: Track, picked: &'a [u32]) -> &'a [u32] {
        let count_through =
            |time| picked.partition_point(|&index| stamp.time().plus(index) <= time);
        let end = count_through(self.until(stamp.lane()));
        let sent = self.sent[stamp.lane()][track].plus(Bug::ResumeLate.is_planted().into());
        &picked[count_through(sent).min(end)..end]
    }

    /// Moves a track to `time`, and on past whatever its selection did not pick. It is then live if
    /// that is as far as `head`, and otherwise behind.
    pub fn advance_track(&mut self, lane: LaneId, track: Track, time: Timestamp, head: Timestamp) {
        self.sent.raise(lane, track, time);
        self.skip_unpicked(lane, track);
        let head = if self.is_parked() { Timestamp::END } else { head };
        let is_behind = self.sent[lane][track] < head.min(self.until(lane));
        self.behind[lane.index()].set(track, is_behind);
    }

    /// While a selection is being read, moves the track to just before its next pick, or to the
    /// selection's end.
    fn skip_unpicked(&mut self, lane: LaneId, track: Track) {
        if let Some(picks) = &self.picks {
            self.sent.raise(lane, track, picks.before_next(lane, track, self.sent[lane][track]));
        }
    }

    /// Has every track read the lane from history, starting after what it has been offered, until it
    /// reaches `new_head`.
    pub fn fall_behind(
        &mut self,
        lane: LaneId,
        heads: &[Timestamp],
        holds: Option<&Position>,
        new_head: Timestamp,
    ) {
        let order = self.order;
        for track in Track::all().filter(|&track| is_used(track, order)) {
            let offered = self.offered_through(lane, track, heads, holds);
            self.advance_track(lane, track, offered, new_head);
        }
    }

    /// Whether the track takes part in its link's shared catch-ups. The ordered track does not, since
    /// it has its own buffer, and a best-effort subscriber would rather skip samples than wait.
    pub fn shares_catch_up(&self, track: Track) -> bool {
        track != Track::ORDERED && !self.is_best_effort
    }

    /// Hands over to the link's shared catch-ups the tracks that are behind, but no further back than
    /// `since`, by marking them live. Returns each with the time after which the caller must have it
    /// replayed.
    pub fn join_shared_catch_ups(&mut self, since: Timestamp) -> Vec<(LaneId, Track, Timestamp)> {
        let mut joined = Vec::new();
        if self.sent.selection().is_some() {
            return joined;
        }
        for (lane, track) in self.sent.tracks() {
            let sent = self.sent[lane][track];
            if self.is_behind(lane, track) && self.shares_catch_up(track) && sent >= since {
                self.behind[lane.index()].set(track, false);
                joined.push((lane, track, sent));
            }
        }
        joined
    }

    /// The selection that must be made before the subscription can read.
    pub fn awaited_selection(&self) -> Option<&Selection> {
        if self.picks.is_none() { self.sent.selection() } else { None }
    }

    /// Whether a sample in history exists for this subscription: it was picked or, beyond the
    /// selection, has not been removed.
    pub fn exists_for_replay(
        &self,
        record: &Record<'_>,
        stamp: Stamp,
        track: Track,
        tombstones: &RangeTombstones,
    ) -> bool {
        match &self.picks {
            Some(picks) if stamp.time() <= picks.as_of(stamp.lane()) => {
                picks.has(record, stamp, track, tombstones)
            }
            _ => record.is_history() && !tombstones.removes(record.topic, stamp.time()),
        }
    }

    /// Frees the picks if every track has passed them. Returns whether this call did.
    pub fn drop_picks_if_read(&mut self) -> bool {
        self.sent.selection().is_none() && self.picks.take().is_some()
    }

    pub fn is_parked(&self) -> bool {
        self.parked.is_some()
    }

    /// Leaves live matching at cluster time `time`, having been offered each lane through `heads`.
    pub fn park(&mut self, heads: &[Timestamp], holds: Option<&Position>, time: Timestamp) {
        assert!(!self.is_parked(), "a parked subscription is not matched");
        self.parked = Some(Parked { heads: heads.to_vec(), unreported_from: time }.into());
        for lane in LaneId::all(self.sent.lanes()) {
            self.fall_behind(lane, heads, holds, Timestamp::END);
        }
    }

    /// Returns to live matching. `last_stored` says when a sample of each track last came by the
    /// tail, so that a track which has had none meanwhile need not read history.
    pub fn unpark(&mut self, heads: &[Timestamp], last_stored: &Position) {
        let parked = self.parked.take().expect("only a parked subscription is unparked");
        for (lane, track) in self.sent.tracks() {
            if self.is_behind(lane, track) {
                let sent = self.sent[lane][track];
                let head = heads[lane.index()];
                let has_missed_none = sent >= parked.heads[lane.index()]
                    && (sent >= last_stored[lane][track] || Bug::ParkedSkips.is_planted());
                let through = if has_missed_none { head.min(self.until(lane)) } else { sent };
                self.advance_track(lane, track, through, head);
            }
        }
    }

    /// The first and last times of the span in which a parked subscription may have missed best-effort
    /// samples, which then counts as reported. `latest` is when the broker last got one. `None` if the
    /// subscription is not parked, or none has come since the last report.
    pub fn take_missed_best_effort(&mut self, latest: Timestamp) -> Option<(Timestamp, Timestamp)> {
        let parked = self.parked.as_mut().filter(|parked| parked.unreported_from <= latest)?;
        let from = std::mem::replace(&mut parked.unreported_from, latest.plus(1));
        Some((from, latest))
    }
}

/// Whether a subscription that asks for `order` can get samples on the track.
fn is_used(track: Track, order: Order) -> bool {
    track != Track::ORDERED || order >= Order::Causal
}
