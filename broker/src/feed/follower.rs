//! The sending end of one feed: how far its follower has been fed in each lane, and what it has
//! asked for.
//!
//! A follower that is at a lane's head gets each commit as it comes. One that has fallen behind,
//! because its window was full or it has just begun, is caught up from history a page at a time.
//!
//! A *follower* here is a broker that gets a feed, and not a Raft follower. The *window* bounds the
//! bytes that it has been sent and has not yet consumed. A broker's interest, which is what its
//! subscribers want, has a version that rises with each change.

use std::collections::VecDeque;

use tidings_protocol::topic::Pattern;
use tidings_protocol::wire::Stream;
use tidings_protocol::{LaneId, NodeId, Timestamp};
use tidings_replication::{ReadIndexRound, ScanQuery};

use super::view::LaneView;
use crate::io_context::IoContext;
use crate::log::{Page, StoredBatch};
use crate::message::{
    BrokerMessage, FEED_WINDOW_BYTES, FeedItem, FeedMessage, InterestVersions, Scan,
};
use crate::routing::{BatchFilter, Relay, Trie};

/// Far more scans than a broker's readers can have waiting. A follower that exceeds this is faulty.
const MAX_WAITING_SCANS: usize = 4096;
/// A follower that is still behind after this many pages skips to the head, and its subscriptions
/// read what they need by themselves, in order of priority.
const MAX_CATCH_UP_PAGES: u32 = 64;

/// Why a page of history is being read for a follower.
#[derive(Debug)]
pub enum ScanPurpose {
    /// To bring the feed up to the lane's head.
    CatchUp,
    /// For the follower's own scan with this id, which may be filtered to these patterns.
    Requested { id: u64, patterns: Option<Vec<Pattern>> },
}

/// A broker that this one feeds.
#[derive(Debug)]
pub struct Follower {
    node: NodeId,
    feed_id: u64,
    /// The brokers that the follower feeds in turn.
    downstream: Vec<NodeId>,
    /// The interests by which the feed is filtered. Empty while the follower's own interest is not
    /// known, and then it is fed nothing.
    interest_versions: InterestVersions,
    lanes: Vec<LaneProgress>,
    /// How much of the window is in use.
    uncredited_bytes: usize,
    /// The follower's scans that have not started, with their ids.
    waiting_scans: VecDeque<(u64, Scan)>,
}

/// Where a follower stands in one lane.
#[derive(Debug, Default)]
struct LaneProgress {
    /// The follower has been sent all that it wants through this time.
    fed: Timestamp,
    /// The head in the last item sent. It lags `fed` after samples that the follower does not want.
    reported: Timestamp,
    /// The follower waits for this head, so progress toward it is reported at once.
    awaited: Timestamp,
    /// A read-index round in flight: the follower's number for it, and this broker's.
    read_index: Option<(ReadIndexRound, ReadIndexRound)>,
    is_catching_up: bool,
    /// How many pages have been read since the follower was last at the head.
    catch_up_pages: u32,
}

impl Follower {
    /// A follower that has each lane through the time in `heads`.
    pub fn new(node: NodeId, feed_id: u64, heads: &[Timestamp]) -> Self {
        let progress = |&fed| LaneProgress { fed, reported: fed, ..LaneProgress::default() };
        Self {
            node,
            feed_id,
            downstream: Vec::new(),
            interest_versions: Vec::new(),
            lanes: heads.iter().map(progress).collect(),
            uncredited_bytes: 0,
            waiting_scans: VecDeque::new(),
        }
    }

    pub fn feed_id(&self) -> u64 {
        self.feed_id
    }

    /// Whether a request about this lane is acceptable: the lane exists, and not too many scans are
    /// waiting.
    pub fn may_request(&self, lane: LaneId) -> bool {
        lane.index() < self.lanes.len() && self.waiting_scans.len() < MAX_WAITING_SCANS
    }

    /// Records the brokers that the follower feeds in turn, whose samples it must also be sent.
    pub fn set_downstream(&mut self, brokers: Vec<NodeId>) {
        self.downstream = brokers;
    }

    /// The follower has consumed `bytes`, which frees that much of the window.
    pub fn handle_credit(&mut self, bytes: usize) {
        self.uncredited_bytes = self.uncredited_bytes.saturating_sub(bytes);
    }

    /// The follower's `round` is to be answered once this broker's `own_round` is complete.
    pub fn await_read_index(
        &mut self,
        lane: LaneId,
        round: ReadIndexRound,
        own_round: ReadIndexRound,
    ) {
        self.lanes[lane.index()].read_index = Some((round, own_round));
    }

    /// The follower waits for the lane to reach `time`, so until then it is told of each new head at
    /// once.
    pub fn await_head(&mut self, lane: LaneId, time: Timestamp) {
        let progress = &mut self.lanes[lane.index()];
        progress.awaited = progress.awaited.max(time);
    }

    /// Queues the follower's request for a page of history. The response will carry `id`.
    pub fn enqueue_scan(&mut self, id: u64, scan: Scan) {
        self.waiting_scans.push_back((id, scan));
    }

    /// Sends an item, and records the head and the window that it takes.
    pub fn send(&mut self, item: FeedItem, io: &mut dyn IoContext) {
        if let FeedItem::Commit { lane, head, .. } | FeedItem::Skip { lane, head } = item {
            let progress = &mut self.lanes[lane.index()];
            progress.fed = head;
            progress.reported = head;
        }
        self.uncredited_bytes += item.window_bytes();
        let message = FeedMessage::Item(self.feed_id, item);
        io.send_peer(self.node, message.stream(), BrokerMessage::Feed(message));
    }

    /// Tells the follower how far the lane has moved by samples that it does not want.
    fn report_head(&mut self, lane: LaneId, io: &mut dyn IoContext) {
        let LaneProgress { fed, reported, .. } = self.lanes[lane.index()];
        if reported < fed {
            self.send(FeedItem::Commit { lane, head: fed, stored: None }, io);
        }
    }

    /// Whether samples may be sent: the follower's interest is known, and the window is not full.
    fn has_room(&self) -> bool {
        !self.interest_versions.is_empty() && self.uncredited_bytes < FEED_WINDOW_BYTES
    }

    /// The samples of `stored` that the follower or its downstream brokers may want. `None` if there
    /// are none.
    fn wanted_part(
        &self,
        stored: &StoredBatch,
        filter: &BatchFilter<'_>,
        relay: &Relay,
    ) -> Option<StoredBatch> {
        let interests = self.interest_versions.iter().filter_map(|&(id, _)| relay.interest(id));
        Some(stored.part(filter.select(interests)?))
    }

    /// Works out which version of each served broker's interest now filters the feed, and tells the
    /// follower of any change, since it confirms subscriptions only once the feed covers them.
    pub fn review_interest(&mut self, view: &LaneView, relay: &Relay, io: &mut dyn IoContext) {
        let version_of =
            |&id: &NodeId| Some((id, view.covered_version(id, relay.interest(id)?.version()?)?));
        let own = version_of(&self.node);
        let downstream = if own.is_some() { &self.downstream[..] } else { &[] };
        let versions = own.into_iter().chain(downstream.iter().filter_map(version_of));
        if versions.clone().eq(self.interest_versions.iter().copied()) {
            return;
        }
        self.interest_versions = versions.collect();
        // Samples that the old versions filtered out must not seem to have been filtered by the
        // new.
        for lane in LaneId::all(self.lanes.len() as u8) {
            self.report_head(lane, io);
        }
        self.send(FeedItem::InterestVersions(self.interest_versions.clone()), io);
    }

    /// Sends the wanted part of a commit, if the follower is at the lane's previous head. With a full
    /// window the follower falls behind instead. Returns true if it wanted nothing, and so must later
    /// be told the new head.
    pub fn handle_commit(
        &mut self,
        lane: LaneId,
        (previous_head, head): (Timestamp, Timestamp),
        stored: Option<&(&StoredBatch, BatchFilter<'_>)>,
        relay: &Relay,
        io: &mut dyn IoContext,
    ) -> bool {
        let is_at_head = (previous_head..head).contains(&self.lanes[lane.index()].fed);
        if self.interest_versions.is_empty() || !is_at_head {
            return false;
        }
        let wanted = stored.and_then(|(stored, filter)| self.wanted_part(stored, filter, relay));
        if wanted.is_none() {
            self.lanes[lane.index()].fed = head;
            return true;
        }
        if self.has_room() {
            self.send(FeedItem::Commit { lane, head, stored: wanted }, io);
        }
        false
    }

    /// Sends the wanted samples of a page that was read to catch up with `head`. If the page is
    /// incomplete, or catching up takes too long, has the follower skip to `head` instead. Returns
    /// whether the follower may still need to be told how far it has come.
    pub fn handle_catch_up_page(
        &mut self,
        lane: LaneId,
        page: Result<Page, String>,
        head: Timestamp,
        relay: &Relay,
        io: &mut dyn IoContext,
    ) -> bool {
        let progress = &mut self.lanes[lane.index()];
        progress.is_catching_up = false;
        progress.catch_up_pages += 1;
        let fed = progress.fed;
        if self.interest_versions.is_empty() || fed >= head {
            return false;
        }
        // If anything is gone from the page, each subscription must find its own gaps in history.
        let is_whole = |page: &Page| page.is_whole_after(fed);
        let page = match page {
            Ok(page) if progress.catch_up_pages <= MAX_CATCH_UP_PAGES && is_whole(&page) => page,
            _ => {
                self.send(FeedItem::Skip { lane, head }, io);
                return false;
            }
        };
        for stored in page.batches.iter().filter(|stored| stored.last_time() > fed) {
            if let Some(part) = self.wanted_part(stored, &BatchFilter::of(&stored.batch), relay) {
                self.send(
                    FeedItem::Commit { lane, head: stored.last_time(), stored: Some(part) },
                    io,
                );
            }
        }
        self.lanes[lane.index()].fed = page.through.max(fed);
        true
    }

    /// Responds to the follower's scan with this `id`, leaving out topics that match no pattern.
    pub fn handle_requested_page(
        &mut self,
        id: u64,
        patterns: Option<&[Pattern]>,
        mut page: Result<Page, String>,
        io: &mut dyn IoContext,
    ) {
        if let (Ok(page), Some(patterns)) = (&mut page, patterns) {
            let patterns = Trie::of(patterns);
            let matching_part = |stored: &StoredBatch| {
                Some(stored.part(BatchFilter::of(&stored.batch).select_topics(&patterns)?))
            };
            page.batches = page.batches.iter().filter_map(matching_part).collect();
        }
        self.send(FeedItem::Page(id, page), io);
    }

    /// Responds to complete read-index rounds, and reports the heads that the follower waits for,
    /// or with `reports_all` every head.
    pub fn advance(&mut self, view: &mut LaneView, reports_all: bool, io: &mut dyn IoContext) {
        for lane in LaneId::all(self.lanes.len() as u8) {
            let head = view.head(lane);
            let reached = view.read_index().reached(lane);
            let progress = &mut self.lanes[lane.index()];
            if progress.fed >= head {
                progress.catch_up_pages = 0;
            }
            if let Some((round, _)) = progress.read_index.take_if(|(_, own)| reached >= *own) {
                progress.awaited = progress.awaited.max(head);
                self.send(FeedItem::ReadIndex(lane, round, head), io);
            }
            let progress = &self.lanes[lane.index()];
            if reports_all || progress.reported < progress.awaited {
                self.report_head(lane, io);
            }
        }
    }

    /// The next scan to start. Catching up comes first, and the follower's own scans wait while its
    /// link is full.
    pub fn next_scan(
        &mut self,
        view: &LaneView,
        io: &dyn IoContext,
    ) -> Option<(ScanPurpose, Scan)> {
        let has_room = self.has_room();
        for (progress, lane) in self.lanes.iter_mut().zip(LaneId::all(u8::MAX)) {
            if has_room && !progress.is_catching_up && progress.fed < view.head(lane) {
                progress.is_catching_up = true;
                let query =
                    ScanQuery { track: None, keys: None, from: progress.fed, backward: false };
                let scan = Scan { lane, query, patterns: None, min_head: Timestamp::START };
                return Some((ScanPurpose::CatchUp, scan));
            }
        }
        if self.waiting_scans.is_empty()
            || io.peer_backlog(self.node, Stream::Replication)? >= FEED_WINDOW_BYTES
        {
            return None;
        }
        let (id, scan) = self.waiting_scans.pop_front()?;
        Some((ScanPurpose::Requested { id, patterns: scan.patterns.clone() }, scan))
    }
}
