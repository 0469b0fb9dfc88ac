//! One confirmed subscription: it takes the samples that live matching or a reader offers, and
//! sends them to its client.
//!
//! Samples of the ordered track first wait until every lane has been scanned through their stamps.
//! Where each track stands is kept in `positions`.
//!
//! `picked` is always the indexes of the samples that the subscription wants from a batch, and `stamp`
//! is that of the batch's first sample. The *window* is how many bytes a client may have received and
//! not yet consumed. A subscription is *parked* while its filter is too costly for live matching.

mod ordered_buffer;
mod outflow;
mod picks;
mod positions;
mod reported_gaps;

use std::sync::Arc;

use tidings_protocol::memory::Lease;
use tidings_protocol::planted::Bug;
use tidings_protocol::topic::Pattern;
use tidings_protocol::wire::{Changelog, Gap, GapReason, SkipReason, Subscribe};
use tidings_protocol::{
    Advert, Batch, LaneId, Mismatch, Order, Position, Priority, PublisherId, Reliability, Stamp,
    Timestamp, Track,
};

use self::ordered_buffer::OrderedBuffer;
use self::outflow::Outflow;
pub use self::picks::Picks;
pub use self::positions::ReadSpan;
use self::positions::TrackPositions;
use self::reported_gaps::ReportedGaps;
use super::decoded_batch::DecodedBatch;
use super::interest::Interest;
use super::key::SubscriptionKey;
use crate::io_context::IoContext;
use crate::log::{Page, RangeTombstoneId};

/// An advertisement in force, with its patterns parsed.
#[derive(Debug)]
pub struct ActiveAdvert {
    pub advert: Advert,
    pub patterns: Vec<Pattern>,
}

/// Where a subscription stands after a progress report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProgressStatus {
    /// The subscription has been sent all that it asked for.
    Complete,
    /// The position is past the last delivery in every lane, so no report is needed until more is
    /// sent.
    Settled,
    /// The subscription needs further reports.
    Moving,
}

/// A confirmed subscription.
#[derive(Debug)]
pub struct Subscription {
    interest: Arc<Interest>,
    /// Charges the interest and this state to the memory budget.
    lease: Lease,
    outflow: Outflow,
    positions: TrackPositions,
    ordered: OrderedBuffer,
    reported_gaps: ReportedGaps,
    /// The client gets reports until every track has passed this time.
    awaited_time: Timestamp,
}

impl Subscription {
    pub fn new(
        key: SubscriptionKey,
        request: &Subscribe,
        interest: Arc<Interest>,
        lease: Lease,
        span: ReadSpan,
        heads: &[Timestamp],
    ) -> Self {
        Self {
            interest,
            lease,
            outflow: Outflow::new(key, request),
            positions: TrackPositions::new(span, &request.qos, heads),
            ordered: OrderedBuffer::new(key.link),
            reported_gaps: ReportedGaps::default(),
            awaited_time: Timestamp::START,
        }
    }

    pub fn positions(&self) -> &TrackPositions {
        &self.positions
    }

    pub fn positions_mut(&mut self) -> &mut TrackPositions {
        &mut self.positions
    }

    /// Offers samples from a lane's tail. Without room for them, a best-effort subscription skips
    /// them, and any other falls behind. Returns the track if it has just fallen behind.
    pub fn offer_live(
        &mut self,
        samples: &DecodedBatch<'_>,
        stamp: Stamp,
        picked: &[u32],
        io: &mut dyn IoContext,
    ) -> Option<Track> {
        let lane = stamp.lane();
        let track = self.track_of(samples.batch);
        let picked = self.positions.within_span(stamp, track, picked);
        if self.positions.is_behind(lane, track) || picked.is_empty() {
            return None;
        }
        let has_room = if track == Track::ORDERED {
            self.ordered.has_room()
                && self.ordered.has_memory_for(ordered_buffer::memory_bytes(samples.batch), io)
        } else {
            self.outflow.has_room(track.priority(), 1, io)
                && self.request_memory(samples, picked, io)
        };
        if has_room {
            self.deliver_stored(samples, stamp, picked, io);
            // A shared catch-up may offer the batch again.
            self.positions.record_sent(lane, track, stamp.time().plus(picked[picked.len() - 1]));
        } else if self.is_best_effort() {
            self.outflow.skip(track.priority(), SkipReason::QueueFull, picked.len());
        } else {
            self.positions.leave_tail(lane, track, stamp.time().previous());
            return Some(track);
        }
        None
    }

    /// Sends stored samples, or buffers them until their turn if they are ordered.
    pub fn deliver_stored(
        &mut self,
        samples: &DecodedBatch<'_>,
        stamp: Stamp,
        picked: &[u32],
        io: &mut dyn IoContext,
    ) {
        let track = self.track_of(samples.batch);
        let picked = self.positions.within_span(stamp, track, picked);
        if track != Track::ORDERED || Bug::NoWatermark.is_planted() {
            self.outflow.send(samples, Some(stamp), picked, io);
        } else if !picked.is_empty() {
            self.ordered.push(stamp, samples.batch, picked, io);
        }
    }

    /// Sends best-effort samples, or counts them as skipped if there is no room. They cannot be read
    /// from history later, so they may fill twice the client's window. Past the subscription's end,
    /// does nothing.
    pub fn offer_best_effort(
        &mut self,
        samples: &DecodedBatch<'_>,
        picked: &[u32],
        io: &mut dyn IoContext,
    ) {
        if io.time() > self.positions.until(LaneId(0)) {
            return;
        }
        let priority = samples.batch.flow.priority;
        if self.outflow.has_room(priority, 2, io) && self.request_memory(samples, picked, io) {
            self.outflow.send(samples, None, picked, io);
        } else {
            self.outflow.skip(priority, SkipReason::QueueFull, picked.len());
        }
    }

    /// Whether there is memory to send these samples. If not, the subscription has no room until
    /// there is.
    pub fn request_memory(
        &self,
        samples: &DecodedBatch<'_>,
        picked: &[u32],
        io: &dyn IoContext,
    ) -> bool {
        self.outflow.request_memory(samples.memory_bytes_of(picked), io)
    }

    /// Sends the ordered batches that every lane has reached, while the client has room.
    pub fn release_ordered(&mut self, heads: &[Timestamp], io: &mut dyn IoContext) {
        while let Some((_, first)) = self.ordered.first()
            && self.awaited_lanes(heads).next().is_none()
            && self.outflow.may_release_ordered(ordered_buffer::memory_bytes(first), io)
            && let Some((stamp, batch, picked)) = self.ordered.pop(io)
        {
            self.outflow.send(&DecodedBatch::of(&batch), Some(stamp), &picked, io);
        }
    }

    /// The lanes that hold up the first buffered ordered batch, because they may yet give an earlier
    /// sample.
    pub fn awaited_lanes(&self, heads: &[Timestamp]) -> impl Iterator<Item = LaneId> {
        let needed = self
            .ordered
            .first()
            .map(|(stamp, _)| stamp.time().min(self.positions.until(stamp.lane())));
        let is_awaited = move |&lane: &LaneId| {
            needed.is_some_and(|needed| {
                self.positions.watermark(lane, Track::ORDERED, heads) < needed
            })
        };
        LaneId::all(heads.len() as u8).filter(is_awaited)
    }

    /// The time that every lane must reach before all ordered batches can be sent. `None` if none
    /// waits.
    pub fn latest_ordered_time(&self) -> Option<Timestamp> {
        self.ordered.last_stamp().map(Stamp::time)
    }

    /// Whether a reader of the track should go on: the client has room, and there may be something
    /// to read.
    pub fn can_read(&self, track: Track, heads: &[Timestamp], io: &dyn IoContext) -> bool {
        if !self.outflow.has_room(track.priority(), 1, io)
            || self.positions.awaited_selection().is_some()
        {
            return false;
        }
        let mut lanes = LaneId::all(heads.len() as u8);
        if self.positions.is_parked()
            && !lanes.any(|lane| self.positions.has_unread(lane, track, heads))
        {
            return false;
        }
        if track != Track::ORDERED || self.ordered.has_room() && self.ordered.has_memory_for(0, io)
        {
            return true;
        }
        // A full buffer may wait only for the reader itself. Then each batch that the reader adds
        // lets one go.
        self.awaited_lanes(heads).all(|lane| self.positions.is_behind(lane, track))
    }

    /// Tells the client of the samples after the track's position that were removed or damaged, as
    /// `page` shows. Call this before the track moves on over the page.
    pub fn report_gaps(&mut self, lane: LaneId, track: Track, page: &Page, io: &mut dyn IoContext) {
        // A changelog is on one track of one lane, so only that track's gaps are reported. A gap on another
        // track could arrive after the keys, and make the follower load them again for nothing.
        if let Some(home) = self.interest.changelog_lane(self.positions.lane_count())
            && (lane, track) != (home, Track::of(Changelog::FLOW, self.order()))
        {
            return;
        }
        let after = self.positions.gaps_after(lane, track, page);
        let interest = self.interest.clone();
        for (cause, gap) in page.range_tombstones.gaps(interest.patterns(), after) {
            self.report_gap(lane, track, Some(cause), gap, io);
        }
        for &(from, to) in &page.losses {
            let gap = Gap::new(GapReason::Damaged, (from.max(after.plus(1)), to));
            self.report_gap(lane, track, None, gap, io);
        }
    }

    /// Sends the part of a gap that is before the subscription's end, unless it was sent before.
    /// `cause` is the tombstone that removed the samples, or `None` for damage.
    fn report_gap(
        &mut self,
        lane: LaneId,
        track: Track,
        cause: Option<&RangeTombstoneId>,
        mut gap: Gap,
        io: &mut dyn IoContext,
    ) {
        gap.to = gap.to.min(self.positions.until(lane));
        if gap.from <= gap.to && self.reported_gaps.insert(lane, cause, gap) {
            self.outflow.send_gap(track, gap, io);
        }
    }

    /// Takes the stamps of the retained or last values to begin with. Reports as gaps the damaged spans
    /// of history in which such a value may have been lost.
    pub fn handle_picks(&mut self, mut picks: Picks, heads: &[Timestamp], io: &mut dyn IoContext) {
        for (lane, span) in picks.take_losses() {
            self.report_gap(lane, Track::ORDERED, None, Gap::new(GapReason::Damaged, span), io);
        }
        self.positions.set_picks(picks, heads);
    }

    /// Tells the client what was skipped, and how far every track has come. `holds` is how far its
    /// link's shared catch-ups have come, if there are any, and limits the position reported.
    pub fn report_progress(
        &mut self,
        heads: &[Timestamp],
        holds: Option<&Position>,
        io: &mut dyn IoContext,
    ) -> ProgressStatus {
        let first_buffered = self.ordered.first().map(|(stamp, _)| stamp.time());
        let mut position = self.positions.offered(heads, holds);
        let mut is_complete = true;
        for (lane, track) in position.tracks() {
            let mut through = position[lane][track];
            if track == Track::ORDERED
                && let Some(first_buffered) = first_buffered
            {
                through = through.min(first_buffered.previous());
            }
            position[lane][track] = through;
            is_complete &= through >= self.positions.until(lane);
        }
        let is_settled = position.finished_through().time()
            >= self.last_delivery().max(self.awaited_time)
            && self.positions.tracks_behind().is_empty()
            && first_buffered.is_none()
            && !self.positions.has_end();
        self.outflow.send_progress(position, is_complete, io);
        if is_complete {
            ProgressStatus::Complete
        } else if is_settled {
            ProgressStatus::Settled
        } else {
            ProgressStatus::Moving
        }
    }

    /// Has the client get reports until every track has passed `time`.
    pub fn await_time(&mut self, time: Timestamp) {
        self.awaited_time = time;
    }

    /// The time that the client awaits, if cluster `time` has passed it and some lane's head has not.
    /// An idle lane must be asked to move its head there.
    pub fn unmet_awaited_time(&self, heads: &[Timestamp], time: Timestamp) -> Option<Timestamp> {
        let awaited = self.awaited_time;
        (awaited <= time && heads.iter().any(|&head| head < awaited)).then_some(awaited)
    }

    /// Tells the subscriber where an advertisement falls short of its QoS, and returns that for the
    /// publisher.
    pub fn check_advert(&mut self, active: &ActiveAdvert, io: &mut dyn IoContext) -> Vec<Mismatch> {
        let mut mismatches = Vec::new();
        if let Some(index) = self.interest.first_overlap(&active.patterns) {
            let pattern = active.patterns[index].as_str();
            let qos = *self.outflow.qos();
            for shortfall in qos.advert_shortfalls(&active.advert) {
                mismatches.push(self.outflow.report_mismatch(
                    active.advert.publisher,
                    pattern,
                    shortfall,
                    io,
                ));
            }
        }
        mismatches
    }

    /// The mismatches that delivered samples have shown since the last call, for their publishers.
    pub fn take_mismatches(&mut self) -> Vec<Mismatch> {
        self.outflow.take_mismatches()
    }

    /// Lets the publisher's QoS mismatches be reported again.
    pub fn forget_mismatches(&mut self, publisher: PublisherId) {
        self.outflow.forget_mismatches(publisher);
    }

    /// Whether skipped samples or mismatches wait for the next progress report.
    pub fn has_unreported_news(&self) -> bool {
        self.outflow.has_unreported_news()
    }

    /// The client has consumed `bytes` of its window for `priority`.
    pub fn handle_credit(&mut self, priority: Priority, bytes: u32) {
        self.outflow.handle_credit(priority, bytes);
    }

    pub fn interest(&self) -> &Arc<Interest> {
        &self.interest
    }

    pub fn set_interest(&mut self, interest: Arc<Interest>) {
        self.interest = interest;
    }

    /// Swaps in the memory reservation for a changed interest, which frees the old reservation.
    pub fn replace_lease(&mut self, lease: Lease) {
        self.lease = lease;
    }

    /// The order that the subscriber asked for.
    pub fn order(&self) -> Order {
        self.outflow.qos().order()
    }

    fn is_best_effort(&self) -> bool {
        self.outflow.qos().reliability() == Reliability::BestEffort
    }

    /// The track on which this subscription gets the batch.
    pub fn track_of(&self, batch: &Batch) -> Track {
        Track::of(batch.flow, self.order())
    }

    /// The time of the latest stored sample that was sent.
    pub fn last_delivery(&self) -> Timestamp {
        self.outflow.last_delivery()
    }
}
