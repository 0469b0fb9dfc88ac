//! Live delivery: each new batch is matched once against all subscriptions, and offered to those
//! that want it.
//!
//! Two things keep one subscriber from holding up the rest. The subscriptions of a full link fall
//! behind together, in a *shared catch-up*. And a subscription whose filter costs too much is
//! *parked* for a short while: it is then behind on every track, and reads from history in the
//! small share of each turn that costly readers get. So it falls behind alone, and misses no stored
//! sample.
//!
//! A shared catch-up *holds* a link's track at a time: the track gets nothing from the tail until
//! history from that time on has been played to the link.

mod matcher;
mod shared_catch_up;

use std::sync::Arc;
use std::time::Duration;

use tidings_filter::TooCostly;
use tidings_protocol::wire::{Gap, GapReason, LinkId, Notice, Stream};
use tidings_protocol::{Batch, LaneId, Moment, Order, Position, Stamp, Timestamp, Track};
use tidings_replication::ScanQuery;

use self::matcher::Matcher;
use self::shared_catch_up::{LinkTrack, MIN_SUBSCRIPTIONS, NextBatch, SharedCatchUps};
use super::decoded_batch::DecodedBatch;
use super::interest::Interest;
use super::key::SubscriptionKey;
use super::lane_requests::LaneRequests;
use super::registry::SubscriptionCounts;
use super::subscription::Subscription;
use super::table::SubscriptionTable;
use crate::io_context::IoContext;
use crate::log::{Page, StoredBatch};

/// How many parked interests one call gives back to live matching.
const MAX_UNPARKED_PER_TURN: usize = 64;
/// A subscription that resumes from further back reads by itself, since it would hold up the others
/// on its link for too long.
const MAX_SHARED_LAG: Duration = Duration::from_secs(30);

/// Where a batch that is being offered comes from.
#[derive(Clone, Copy)]
enum Origin {
    BestEffort,
    /// A lane's tail, where the batch has this stamp.
    Tail(Stamp),
    /// History, for the shared catch-up of this link alone.
    SharedCatchUp(Stamp, LinkId),
}

/// What came of offering one batch.
#[derive(Default)]
pub struct Offered {
    pub cpu_cost: usize,
    /// The subscriptions whose filters went over their budget for one sample. The caller must end
    /// them.
    pub failed: Vec<(SubscriptionKey, TooCostly)>,
    /// Whether the link of a shared catch-up filled up before it had taken the whole batch.
    is_link_full: bool,
}

/// Serves the tracks that are not behind.
#[derive(Debug)]
pub struct LiveMatching {
    matcher: Matcher,
    shared: SharedCatchUps,
    /// For each lane and track, a time after which no sample has come. With `last_best_effort`, it
    /// tells a parked subscription what it may have missed.
    last_stored: Position,
    /// When the last best-effort batch came.
    last_best_effort: Timestamp,
}

impl LiveMatching {
    /// `max_filter_budget` is the most CPU cost that filters may spend in a burst.
    pub fn new(heads: &[Timestamp], max_filter_budget: usize) -> Self {
        Self {
            matcher: Matcher::new(max_filter_budget),
            shared: SharedCatchUps::new(heads.len()),
            last_stored: Position::from_floors(heads.iter().copied()),
            last_best_effort: Timestamp::START,
        }
    }

    /// Offers a newly committed batch to the subscriptions that want it. `head` is its lane's new head.
    pub fn offer_committed(
        &mut self,
        stored: &StoredBatch,
        head: Timestamp,
        table: &mut SubscriptionTable,
        registry: &SubscriptionCounts,
        io: &mut dyn IoContext,
    ) -> Offered {
        // A batch's track depends on the order that a subscription asks for.
        for order in [Order::None, Order::Total] {
            self.last_stored.raise(stored.stamp.lane(), Track::of(stored.batch.flow, order), head);
        }
        if self.is_empty() {
            return Offered::default();
        }
        self.offer(&stored.batch, Origin::Tail(stored.stamp), table, registry, io)
    }

    /// Offers a best-effort batch to the subscriptions that want it, and records when it came, so that
    /// parked subscriptions can be told of a gap.
    pub fn offer_best_effort(
        &mut self,
        batch: &Batch,
        table: &mut SubscriptionTable,
        registry: &SubscriptionCounts,
        io: &mut dyn IoContext,
    ) -> Offered {
        self.last_best_effort = io.time();
        if self.is_empty() {
            return Offered::default();
        }
        self.offer(batch, Origin::BestEffort, table, registry, io)
    }

    /// Matches a batch, offers each subscription the samples that it wants, and parks the subscriptions
    /// whose filters have cost too much.
    fn offer(
        &mut self,
        batch: &Batch,
        origin: Origin,
        table: &mut SubscriptionTable,
        registry: &SubscriptionCounts,
        io: &mut dyn IoContext,
    ) -> Offered {
        let samples = DecodedBatch::of(batch);
        let mut offered = Offered::default();
        let matched =
            self.matcher.match_batch(&samples, io.now(), |key, picked| match (origin, picked) {
                (Origin::SharedCatchUp(_, link), _) if link != key.link => {}
                (_, Err(error)) => offered.failed.push((key, error)),
                (Origin::BestEffort, Ok(picked)) => {
                    table.offer_best_effort(key, &samples, picked, io)
                }
                (Origin::Tail(stamp), Ok(picked)) => {
                    let may_offer = |subscription: &Subscription, io: &dyn IoContext| {
                        let track = subscription.track_of(batch);
                        let id = LinkTrack { link: key.link, track, lane: stamp.lane() };
                        !(subscription.positions().shares_catch_up(track)
                            && self.shared.holds_back(id, stamp, registry, io))
                    };
                    table.offer_stored(key, &samples, stamp, picked, may_offer, io);
                }
                (Origin::SharedCatchUp(stamp, link), Ok(picked)) => {
                    let may_offer = |subscription: &Subscription, io: &dyn IoContext| {
                        let track = subscription.track_of(batch);
                        if !subscription.positions().shares_catch_up(track) {
                            return false;
                        }
                        let has_room = io.client_has_room(link, Stream::Samples(track.priority()));
                        offered.is_link_full |= !has_room;
                        has_room
                    };
                    table.offer_stored(key, &samples, stamp, picked, may_offer, io);
                }
            });
        offered.cpu_cost = matched.cpu_cost;
        if !matched.parked.is_empty() {
            // The newly parked were offered nothing of this batch. For a shared catch-up, its hold
            // already says so.
            let mut offered_through = table.heads().to_vec();
            if let Origin::Tail(stamp) = origin {
                offered_through[stamp.lane().index()] = stamp.time().previous();
            }
            for key in matched.parked {
                table.park(key, &offered_through, self.held_position(key.link), io.time());
            }
        }
        offered
    }

    /// The lane has reached `head` by entries that were not seen, so every subscription falls
    /// behind. Call this before the table's head is raised.
    pub fn handle_skip(&mut self, lane: LaneId, head: Timestamp, table: &mut SubscriptionTable) {
        for key in Vec::from_iter(table.iter().map(|(key, _)| key)) {
            table.fall_behind(key, lane, self.held_position(key.link), head);
        }
        for track in Track::all() {
            self.last_stored.raise(lane, track, head);
        }
    }

    /// Whether there is no subscription to match, parked or not.
    pub fn is_empty(&self) -> bool {
        self.matcher.is_empty()
    }

    /// Starts matching for a subscription. Returns the interest that it shares with any others that
    /// ask for the same.
    pub fn add(&mut self, key: SubscriptionKey, interest: Interest) -> Arc<Interest> {
        self.matcher.insert(key, interest)
    }

    pub fn remove(&mut self, key: SubscriptionKey, interest: &Interest) {
        self.matcher.remove(key, interest);
    }

    /// Gives a subscription another interest. Follow it with
    /// [`match_parking_to_interest`](Self::match_parking_to_interest).
    pub fn replace_interest(
        &mut self,
        key: SubscriptionKey,
        interest: Interest,
        table: &mut SubscriptionTable,
    ) {
        let subscription = table.get_mut(key);
        self.matcher.remove(key, subscription.interest());
        subscription.set_interest(self.matcher.insert(key, interest));
    }

    /// Parks or unparks a subscription that has just been given an interest, by whether that
    /// interest is parked.
    pub fn match_parking_to_interest(
        &mut self,
        key: SubscriptionKey,
        table: &mut SubscriptionTable,
        io: &mut dyn IoContext,
    ) {
        let subscription = table.get(key);
        let should_be_parked = self.matcher.is_parked(subscription.interest());
        if should_be_parked && !subscription.positions().is_parked() {
            let heads = table.heads().to_vec();
            table.park(key, &heads, self.held_position(key.link), io.time());
        } else if !should_be_parked && subscription.positions().is_parked() {
            self.unpark(key, table, io);
        }
    }

    /// When the next parked subscription is due back.
    pub fn deadline(&self) -> Moment {
        self.matcher.deadline()
    }

    /// Returns subscriptions to live matching whose parking time is up.
    pub fn unpark_due(&mut self, table: &mut SubscriptionTable, io: &mut dyn IoContext) {
        for key in self.matcher.unpark_due(io.now(), MAX_UNPARKED_PER_TURN) {
            self.unpark(key, table, io);
        }
    }

    /// Returns a subscription to live delivery, after telling it of best-effort samples that it missed.
    fn unpark(&self, key: SubscriptionKey, table: &mut SubscriptionTable, io: &mut dyn IoContext) {
        self.report_missed_best_effort(key, table, io);
        table.unpark(key, &self.last_stored);
    }

    /// Tells a parked subscription of a gap if best-effort samples have come, since it cannot read
    /// those later.
    pub fn report_missed_best_effort(
        &self,
        key: SubscriptionKey,
        table: &mut SubscriptionTable,
        io: &mut dyn IoContext,
    ) {
        if let Some(span) =
            table.get_mut(key).positions_mut().take_missed_best_effort(self.last_best_effort)
        {
            key.notify(Notice::Gap(Gap::new(GapReason::BestEffortOverload, span)), io);
        }
    }

    /// For each of the link's tracks, the time at which a shared catch-up holds it, or `END` if none
    /// does. `None` if the link has no shared catch-up.
    pub fn held_position(&self, link: LinkId) -> Option<&Position> {
        self.shared.held_position(link)
    }

    /// Has a resumed subscription catch up together with the others of its link, if the link has many,
    /// so that a failover does not read the same history once for each. `time` is cluster time.
    pub fn join_shared_catch_ups(
        &mut self,
        link: LinkId,
        subscription: &mut Subscription,
        registry: &SubscriptionCounts,
        time: Timestamp,
    ) {
        if registry.count_of(link) >= MIN_SUBSCRIPTIONS {
            for (lane, track, sent) in
                subscription.positions_mut().join_shared_catch_ups(time - MAX_SHARED_LAG)
            {
                self.shared.hold(LinkTrack { link, track, lane }, sent);
            }
        }
    }

    /// Starts a scan for each shared catch-up that can read now.
    pub fn start_shared_catch_ups(&mut self, requests: &mut LaneRequests, io: &dyn IoContext) {
        while let Some((id, from)) = self.shared.pop_waiting(io) {
            let token = requests.next_token();
            self.shared.start_read(token, id, from);
            let query = ScanQuery { track: Some(id.track), keys: None, from, backward: false };
            requests.scan(token, id.lane, query, None);
        }
    }

    /// The scan tokens, which serve as ids, of the shared catch-ups that are now reading a page.
    pub fn shared_catch_up_tokens(&self) -> Vec<u64> {
        self.shared.tokens()
    }

    /// Takes a shared catch-up's page, or `None` if its scan failed. If the page cannot be shared,
    /// each of the link's subscriptions reads on by itself.
    pub fn handle_page(&mut self, token: u64, page: Option<Page>, table: &mut SubscriptionTable) {
        let Err(LinkTrack { link, lane, .. }) = self.shared.handle_page(token, page) else {
            return;
        };
        let head = table.heads()[lane.index()];
        for key in Vec::from_iter(table.keys_of(link)) {
            table.fall_behind(key, lane, self.held_position(link), head);
        }
        self.shared.end_read(token, None);
    }

    /// Offers the next batch of a shared catch-up's page to its link. `None` if it has no batch to
    /// offer now.
    pub fn offer_next_shared(
        &mut self,
        token: u64,
        table: &mut SubscriptionTable,
        registry: &SubscriptionCounts,
        io: &mut dyn IoContext,
    ) -> Option<Offered> {
        match self.shared.next_batch(token, table.heads())? {
            NextBatch::End { resume_from } => {
                table.note_lanes_moved();
                self.shared.end_read(token, resume_from);
                None
            }
            NextBatch::Offer { link, stored, before } => {
                let origin = Origin::SharedCatchUp(stored.stamp, link);
                let offered = self.offer(&stored.batch, origin, table, registry, io);
                if offered.is_link_full {
                    self.shared.end_read(token, Some(before));
                } else {
                    self.shared.pass_batch(token);
                }
                Some(offered)
            }
        }
    }

    /// Forgets a closed link.
    pub fn forget_link(&mut self, link: LinkId) {
        self.shared.forget_link(link);
    }
}
