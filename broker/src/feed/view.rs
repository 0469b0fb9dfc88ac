//! One continuous view of the lanes, whatever its source and however often the source changes.
//!
//! Items come in from this broker's replicas or from a feed, and `fanout` polls them out as events.
//! Scans and read-index rounds go the other way, and are repeated if the source changes. Heads only
//! rise.
//!
//! A feed is filtered by each broker's interest, which has a version that rises with each change. The
//! view *covers* a version if the feed carries every sample which that version wants.

use std::collections::{BTreeMap, VecDeque};

use tidings_protocol::planted::Bug;
use tidings_protocol::wire::Gap;
use tidings_protocol::{LaneId, NodeId, Timestamp};
use tidings_replication::ReadIndexRound;

use crate::io_context::IoContext;
use crate::lane::Lane;
use crate::log::{Page, StoredBatch};
use crate::message::{
    BrokerMessage, FEED_WINDOW_BYTES, FeedItem, FeedMessage, FeedRequest, InterestVersions, Scan,
};
use crate::read_index::ReadIndex;

/// Where a broker reads the lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// In its own replicas.
    Own,
    /// Through a feed from this broker.
    Peer(NodeId),
    /// Nowhere, until a broker that can feed it is in reach.
    None,
}

/// A change in the view.
pub enum ViewEvent {
    /// The lane has moved from `previous_head` to `head`, and stored nothing wanted but `stored`.
    Commit { lane: LaneId, previous_head: Timestamp, head: Timestamp, stored: Option<StoredBatch> },
    /// The lane has moved to this head. What it stored meanwhile must be read from history.
    Skip(LaneId, Timestamp),
    /// A loss that was found after readers had passed it.
    Gap(Gap),
    /// The feed is now filtered by other versions of interest.
    InterestVersions,
    /// This read-index round is complete.
    ReadIndex(LaneId, ReadIndexRound),
    /// The result of the scan with this token.
    Page(u64, LaneId, Result<Page, String>),
}

/// This broker's view of the committed part of every lane.
pub struct LaneView {
    me: NodeId,
    source: Source,
    /// The last id given to a feed or a scan. It starts from a different number at each boot.
    last_id: u64,
    feed_id: u64,
    read_index: ReadIndex,
    /// Each lane's leader, as the feed reports it.
    leaders: Vec<Option<NodeId>>,
    /// The versions of interest by which the feed is filtered.
    interest_versions: InterestVersions,
    /// The version of this broker's interest that its confirmed subscriptions rely on.
    confirmed_version: u64,
    /// The newest version of this broker's interest.
    newest_version: u64,
    /// The brokers that this one feeds, as its source was last told.
    downstream: Vec<NodeId>,
    /// Items that wait to be polled. The feed's window bounds them.
    items: VecDeque<FeedItem>,
    /// Scans with their tokens. Each caller bounds its own, here and in `running_scans`.
    waiting_scans: Vec<(u64, Scan)>,
    /// Scans with their tokens, by the id under which the source knows them.
    running_scans: BTreeMap<u64, (u64, Scan)>,
    /// How much of the window has been consumed and not yet credited to the source.
    uncredited_bytes: usize,
}

impl LaneView {
    /// A view that starts at `heads`. `boot` differs at each start of the node, so that the ids of
    /// feeds and scans differ from those before a restart.
    pub fn new(me: NodeId, boot: u64, source: Source, heads: &[Timestamp]) -> Self {
        Self {
            me,
            source,
            last_id: boot >> 24,
            feed_id: 0,
            read_index: ReadIndex::new(heads),
            leaders: vec![None; heads.len()],
            interest_versions: Vec::new(),
            confirmed_version: 0,
            newest_version: 0,
            downstream: Vec::new(),
            items: VecDeque::new(),
            waiting_scans: Vec::new(),
            running_scans: BTreeMap::new(),
            uncredited_bytes: 0,
        }
    }

    pub fn source(&self) -> Source {
        self.source
    }

    pub fn lane_count(&self) -> usize {
        self.read_index.lane_count()
    }

    /// The time through which the lane's events have been polled.
    pub fn head(&self, lane: LaneId) -> Timestamp {
        self.read_index.head(lane)
    }

    /// The lane's leader, as the feed reports it.
    pub fn leader(&self, lane: LaneId) -> Option<NodeId> {
        self.leaders[lane.index()]
    }

    /// A round that is requested here ends in [`ViewEvent::ReadIndex`].
    pub fn read_index(&mut self) -> &mut ReadIndex {
        &mut self.read_index
    }

    /// The newest version of a broker's interest, up to the `known` one, for which this view has
    /// every wanted sample. `None` if the feed does not serve that broker.
    pub fn covered_version(&self, broker: NodeId, known: u64) -> Option<u64> {
        if self.source == Source::Own || Bug::StaleInterest.is_planted() {
            return Some(known);
        }
        let &(_, upstream) = self.interest_versions.iter().find(|&&(id, _)| id == broker)?;
        // Versions start at random, so a distant one is of the broker's previous incarnation.
        (upstream.abs_diff(known) < 1 << 32).then_some(upstream.min(known))
    }

    /// Returns the version of this broker's interest through which subscriptions may be confirmed: one
    /// that the view covers and that peers have `acknowledged`. From now on, a commit that was filtered
    /// by an older version counts as a skip. `newest` is the latest version that was announced. `None`
    /// if the feed does not serve this broker yet.
    pub fn confirm_interest(&mut self, acknowledged: u64, newest: u64) -> Option<u64> {
        let usable = self.covered_version(self.me, newest).map(|covered| covered.min(acknowledged));
        self.confirmed_version = self.confirmed_version.max(usable.unwrap_or(0));
        self.newest_version = newest;
        usable
    }

    /// Queues a read of one page of history, which ends in `ViewEvent::Page` with this token. The
    /// replica that serves it is at least as far as this view.
    pub fn scan(&mut self, token: u64, mut scan: Scan) {
        scan.min_head = scan.min_head.max(self.head(scan.lane));
        self.waiting_scans.push((token, scan));
    }

    /// Sends a request up the feed. Does nothing unless the source is a peer.
    pub fn send_request(&self, request: FeedRequest, io: &mut dyn IoContext) {
        if let Source::Peer(peer) = self.source {
            let message = FeedMessage::Request(self.feed_id, request);
            io.send_peer(peer, message.stream(), BrokerMessage::Feed(message));
        }
    }

    /// Changes the source, and has unfinished scans and read-index rounds repeated there. If
    /// `is_view_needed`, which means subscriptions or followers, a new feed starts at the view's heads.
    /// Otherwise it skips to the source's heads.
    pub fn switch(
        &mut self,
        source: Source,
        is_view_needed: bool,
        lanes: &[Lane],
        io: &mut dyn IoContext,
    ) {
        self.send_request(FeedRequest::Stop, io);
        self.source = source;
        self.last_id += 1;
        self.feed_id = self.last_id;
        self.interest_versions.clear();
        self.downstream.clear();
        self.items = VecDeque::new();
        self.uncredited_bytes = 0;
        self.waiting_scans.extend(std::mem::take(&mut self.running_scans).into_values());
        self.leaders.fill(None);
        self.read_index.restart_rounds();
        let heads = LaneId::all(self.lane_count() as u8).map(|lane| self.head(lane));
        self.send_request(FeedRequest::Follow(is_view_needed.then(|| heads.collect())), io);
        for (replica, lane) in lanes.iter().zip(LaneId::all(u8::MAX)) {
            self.handle_own_item(FeedItem::Skip { lane, head: replica.head() });
        }
    }

    /// Asks the source to also send what `brokers` want, since this broker feeds them in turn.
    pub fn set_downstream(
        &mut self,
        brokers: impl Iterator<Item = NodeId> + Clone,
        io: &mut dyn IoContext,
    ) {
        if !brokers.clone().eq(self.downstream.iter().copied()) {
            self.downstream = brokers.collect();
            self.send_request(FeedRequest::Downstream(self.downstream.clone()), io);
        }
    }

    /// Takes an item from one of this broker's replicas, if those are the source.
    pub fn handle_own_item(&mut self, item: FeedItem) {
        if self.source == Source::Own {
            self.items.push_back(item);
        }
    }

    /// Takes an item from a peer, and ignores it unless it belongs to the current feed. Returns `Some`
    /// lane if the item named that lane's leader, or an error for an item that no broker would send.
    pub fn handle_fed_item(
        &mut self,
        from: NodeId,
        feed_id: u64,
        item: FeedItem,
    ) -> Result<Option<LaneId>, ()> {
        if self.source != Source::Peer(from) || self.feed_id != feed_id {
            return Ok(None);
        }
        match item {
            FeedItem::Commit { lane, .. }
            | FeedItem::Skip { lane, .. }
            | FeedItem::Leader(lane, _)
            | FeedItem::ReadIndex(lane, ..)
                if lane.index() >= self.lane_count() =>
            {
                Err(())
            }
            FeedItem::Leader(lane, leader) => {
                self.leaders[lane.index()] = leader;
                Ok(Some(lane))
            }
            item => {
                self.items.push_back(item);
                Ok(None)
            }
        }
    }

    /// Sends waiting read-index rounds and scans to the source. Returns whether this broker's own
    /// replicas got any, and so need polling.
    pub fn start_requests(&mut self, lanes: &mut [Lane], io: &mut dyn IoContext) -> bool {
        let mut has_started = false;
        for (own, lane) in lanes.iter_mut().zip(LaneId::all(u8::MAX)) {
            if self.source != Source::None
                && let Some(wanted) = self.read_index.round_to_start(lane)
            {
                let round = if self.source == Source::Own {
                    own.replica.request_read_index()
                } else {
                    wanted
                };
                self.read_index.handle_started(lane, round);
                self.send_request(FeedRequest::ReadIndex(lane, round), io);
                has_started = true;
            }
        }
        for (token, scan) in std::mem::take(&mut self.waiting_scans) {
            let own = &mut lanes[scan.lane.index()];
            self.last_id += 1;
            match self.source {
                Source::Own if own.head() >= scan.min_head => {
                    own.replica.scan(self.last_id, scan.query.clone())
                }
                Source::Peer(_) => {
                    self.send_request(FeedRequest::Scan(self.last_id, scan.clone()), io)
                }
                _ => {
                    self.waiting_scans.push((token, scan));
                    continue;
                }
            }
            self.running_scans.insert(self.last_id, (token, scan));
            has_started = true;
        }
        has_started && self.source == Source::Own
    }

    /// The next event. `None` once no item is left and no read-index round can complete. Also tells a
    /// feeding peer how many bytes have been consumed, so that it sends more.
    pub fn poll(&mut self, io: &mut dyn IoContext) -> Option<ViewEvent> {
        while let Some(item) = self.items.pop_front() {
            self.uncredited_bytes += item.window_bytes();
            if self.uncredited_bytes >= FEED_WINDOW_BYTES / 4 {
                let bytes = std::mem::take(&mut self.uncredited_bytes);
                self.send_request(FeedRequest::Credit { bytes }, io);
            }
            if let Some(event) = self.apply(item).or_else(|| self.poll_read_index()) {
                return Some(event);
            }
        }
        self.poll_read_index()
    }

    fn poll_read_index(&mut self) -> Option<ViewEvent> {
        let (lane, round) = self.read_index.poll_completed()?;
        Some(ViewEvent::ReadIndex(lane, round))
    }

    /// Updates the view. Returns `None` for an item that readers need not know of.
    fn apply(&mut self, item: FeedItem) -> Option<ViewEvent> {
        match item {
            FeedItem::Commit { lane, head, .. } | FeedItem::Skip { lane, head }
                if head <= self.head(lane) =>
            {
                None
            }
            FeedItem::Commit { lane, head, stored }
                if self.covered_version(self.me, self.newest_version)
                    >= Some(self.confirmed_version) =>
            {
                let previous_head = self.head(lane);
                self.read_index.raise_head(lane, head);
                Some(ViewEvent::Commit { lane, previous_head, head, stored })
            }
            // A commit that was filtered by older interest may lack what a subscription wants.
            FeedItem::Commit { lane, head, .. } | FeedItem::Skip { lane, head } => {
                self.read_index.raise_head(lane, head);
                Some(ViewEvent::Skip(lane, head))
            }
            FeedItem::InterestVersions(versions) => {
                self.interest_versions = versions;
                Some(ViewEvent::InterestVersions)
            }
            FeedItem::ReadIndex(lane, round, head) => {
                self.read_index.handle_response(lane, round, head);
                None
            }
            FeedItem::Page(id, page) => {
                let (token, scan) = self.running_scans.remove(&id)?;
                Some(ViewEvent::Page(token, scan.lane, page))
            }
            FeedItem::Gap(gap) => Some(ViewEvent::Gap(gap)),
            FeedItem::Leader(..) => None,
        }
    }
}
