//! Reads history for one track of a subscription, in each lane where that track is behind, and
//! merges the lanes by stamp.

use std::collections::VecDeque;
use std::sync::Arc;

use tidings_filter::TooCostly;
use tidings_protocol::{LaneId, Record, Stamp, Timestamp, Track};

use crate::delivery::decoded_batch::DecodedBatch;
use crate::delivery::interest::ReaderCpuCost;
use crate::delivery::subscription::Subscription;
use crate::io_context::IoContext;
use crate::log::{Page, RangeTombstones, StoredBatch};

/// Replays history to one track. A reader holds at most one page of each lane, and lasts only while its
/// client can take more. The track's position is in the subscription, so a reader can be dropped at any
/// time.
#[derive(Debug)]
pub struct Reader {
    track: Track,
    lanes: Vec<LanePage>,
    pages_read: usize,
    cpu_cost: ReaderCpuCost,
}

/// What is left of the reader's page of one lane.
#[derive(Debug, Default)]
struct LanePage {
    is_scanning: bool,
    batches: VecDeque<StoredBatch>,
    /// How far the track will have come once `batches` are sent.
    through: Timestamp,
    range_tombstones: Arc<RangeTombstones>,
}

/// What came of one step of a reader.
pub enum ReaderStep {
    /// The reader sent a batch or a part of one, or found that the subscription wants none of that.
    Moved,
    /// The reader needs this lane's samples after this time.
    Scan(LaneId, Timestamp),
    /// The reader waits for a scan or has caught up, or the client can take no more.
    Stop,
    /// The filter went over its budget for one sample.
    Failed(TooCostly),
}

impl Reader {
    pub fn new(track: Track, lane_count: usize) -> Self {
        let lanes = (0..lane_count).map(|_| LanePage::default()).collect();
        Self { track, lanes, pages_read: 0, cpu_cost: ReaderCpuCost::default() }
    }

    pub fn pages_read(&self) -> usize {
        self.pages_read
    }

    /// What the reader has spent since it started.
    pub fn cpu_cost(&self) -> ReaderCpuCost {
        self.cpu_cost
    }

    /// Whether a page has been requested from any lane, and has not come yet.
    pub fn is_scanning(&self) -> bool {
        self.lanes.iter().any(|page| page.is_scanning)
    }

    /// The lane's scan has ended, with a page or without.
    pub fn end_scan(&mut self, lane: LaneId) {
        self.lanes[lane.index()].is_scanning = false;
    }

    /// Reports the page's gaps, and keeps the batches that the track has yet to pass.
    pub fn handle_page(
        &mut self,
        lane: LaneId,
        page: Page,
        subscription: &mut Subscription,
        io: &mut dyn IoContext,
    ) {
        subscription.report_gaps(lane, self.track, &page, io);
        let sent = subscription.positions().sent_through(lane, self.track);
        let until = subscription.positions().until(lane);
        let is_unread = |stored: &StoredBatch| {
            subscription.track_of(&stored.batch) == self.track
                && stored.last_time() > sent
                && stored.stamp.time() <= until
        };
        self.lanes[lane.index()] = LanePage {
            is_scanning: false,
            batches: page.batches.into_iter().filter(is_unread).collect(),
            through: page.through.min(until),
            range_tombstones: page.range_tombstones,
        };
        self.pages_read += 1;
    }

    /// Does one piece of work: asks for a missing page or, once every lane that is behind has a page,
    /// sends from the batch with the earliest stamp. The filter spends about `max_cpu_cost` nanoseconds
    /// at most.
    pub fn step(
        &mut self,
        subscription: &mut Subscription,
        heads: &[Timestamp],
        max_cpu_cost: usize,
        io: &mut dyn IoContext,
    ) -> ReaderStep {
        let track = self.track;
        self.drop_passed_batches(subscription, heads);
        subscription.release_ordered(heads, io);
        if !subscription.can_read(track, heads, io) {
            return ReaderStep::Stop;
        }
        for (page, lane) in self.lanes.iter_mut().zip(LaneId::all(u8::MAX)) {
            if page.batches.is_empty()
                && !page.is_scanning
                && subscription.positions().has_unread(lane, track, heads)
            {
                page.is_scanning = true;
                return ReaderStep::Scan(lane, subscription.positions().sent_through(lane, track));
            }
        }
        if self.is_scanning() {
            return ReaderStep::Stop;
        }
        let first_stamps = self.lanes.iter().filter_map(|page| Some(page.batches.front()?.stamp));
        match first_stamps.min() {
            Some(stamp) => {
                self.send_first_batch(stamp.lane(), subscription, heads, max_cpu_cost, io)
            }
            None => ReaderStep::Stop,
        }
    }

    /// Moves the track up to the next batch of each lane, and drops the batches that it has passed.
    fn drop_passed_batches(&mut self, subscription: &mut Subscription, heads: &[Timestamp]) {
        let track = self.track;
        for (page, lane) in self.lanes.iter_mut().zip(LaneId::all(u8::MAX)) {
            // This repeats because a selection takes the track past batches of which nothing was
            // picked.
            while subscription.positions().is_behind(lane, track) {
                let before_next =
                    page.batches.front().map_or(page.through, |next| next.stamp.time().previous());
                subscription.positions_mut().advance_track(
                    lane,
                    track,
                    before_next,
                    heads[lane.index()],
                );
                let sent = subscription.positions().sent_through(lane, track);
                let passed = page.batches.partition_point(|stored| stored.last_time() <= sent);
                if passed == 0 {
                    break;
                }
                page.batches.drain(..passed);
            }
            if !subscription.positions().is_behind(lane, track) {
                page.batches.clear();
            }
        }
    }

    /// Sends the wanted samples of the lane's first batch, or of as much of it as `max_cpu_cost`
    /// allows. A later step drops the batch, once the track has passed all of it.
    fn send_first_batch(
        &mut self,
        lane: LaneId,
        subscription: &mut Subscription,
        heads: &[Timestamp],
        max_cpu_cost: usize,
        io: &mut dyn IoContext,
    ) -> ReaderStep {
        let track = self.track;
        let page = &self.lanes[lane.index()];
        let StoredBatch { stamp, ref batch } = page.batches[0];
        let samples = DecodedBatch::of(batch);
        let first_unsent = subscription.positions().sent_through(lane, track).plus(1);
        let first_index = first_unsent.0.saturating_sub(stamp.time().0) as u32;
        let exists = |record: &Record<'_>, index| {
            let stamp = Stamp::new(stamp.time().plus(index), lane);
            subscription.positions().exists_for_replay(record, stamp, track, &page.range_tombstones)
        };
        let result = subscription.interest().match_stored(
            &samples,
            first_index,
            exists,
            max_cpu_cost,
            &mut self.cpu_cost,
        );
        let (picked, end_index) = match result {
            Ok(picked) => picked,
            Err(error) => return ReaderStep::Failed(error),
        };
        let sends_now = track != Track::ORDERED && !picked.is_empty();
        if sends_now && !subscription.request_memory(&samples, &picked, io) {
            return ReaderStep::Stop;
        }
        subscription.deliver_stored(&samples, stamp, &picked, io);
        let through = stamp.time().plus(end_index - 1).min(subscription.positions().until(lane));
        subscription.positions_mut().advance_track(lane, track, through, heads[lane.index()]);
        ReaderStep::Moved
    }
}
