//! The confirmed subscriptions, and the queues that say which of them need work: a reader, an
//! ordered release, or a progress report.
//!
//! Live matching and replay change subscriptions through this table, which keeps the queues in
//! step. Methods that take a key panic if it is not in the table, except `contains` and those that
//! return an `Option`.
//!
//! A subscription is *parked* while its filter takes too long for live matching, and *costly* while it
//! may use only the few readers that are set aside for slow filters. A `holds` argument says how far
//! the link's shared catch-ups (see `live`) have come, and is `None` if it has none.

use std::collections::{BTreeMap, BTreeSet};

use tidings_protocol::wire::{LinkId, Notice};
use tidings_protocol::{
    LaneId, Mismatch, Moment, Position, Priority, PublisherId, Stamp, Timestamp, Track,
};

use super::catch_up_queue::CatchUpQueue;
use super::decoded_batch::DecodedBatch;
use super::key::SubscriptionKey;
use super::progress::ProgressSchedule;
use super::subscription::{ActiveAdvert, Picks, ProgressStatus, Subscription};
use crate::io_context::IoContext;

const IS_CONFIRMED: &str = "the subscription is confirmed";

/// The confirmed subscriptions of this broker.
pub struct SubscriptionTable {
    subscriptions: BTreeMap<SubscriptionKey, Box<Subscription>>,
    /// The time through which each lane's tail has been matched.
    heads: Vec<Timestamp>,
    catch_up: CatchUpQueue,
    /// The subscriptions that are behind, and could take no more when their readers ended.
    stalled: BTreeSet<SubscriptionKey>,
    /// The subscriptions whose ordered samples wait, each with whether it has been told which lanes
    /// hold them up.
    ordered: BTreeMap<SubscriptionKey, bool>,
    /// Whether any of `ordered` may be able to release samples.
    is_ordered_dirty: bool,
    progress: ProgressSchedule,
    /// QoS mismatches for their publishers. The broker takes them in each turn.
    mismatches: Vec<Mismatch>,
}

impl SubscriptionTable {
    pub fn new(heads: Vec<Timestamp>) -> Self {
        Self {
            subscriptions: BTreeMap::new(),
            heads,
            catch_up: CatchUpQueue::default(),
            stalled: BTreeSet::new(),
            ordered: BTreeMap::new(),
            is_ordered_dirty: false,
            progress: ProgressSchedule::default(),
            mismatches: Vec::new(),
        }
    }

    /// The time through which each lane's tail has been matched.
    pub fn heads(&self) -> &[Timestamp] {
        &self.heads
    }

    pub fn count(&self) -> usize {
        self.subscriptions.len()
    }

    pub fn contains(&self, key: SubscriptionKey) -> bool {
        self.subscriptions.contains_key(&key)
    }

    pub fn get(&self, key: SubscriptionKey) -> &Subscription {
        self.subscriptions.get(&key).expect(IS_CONFIRMED)
    }

    pub fn get_mut(&mut self, key: SubscriptionKey) -> &mut Subscription {
        self.subscriptions.get_mut(&key).expect(IS_CONFIRMED)
    }

    pub fn iter(&self) -> impl Iterator<Item = (SubscriptionKey, &Subscription)> {
        self.subscriptions.iter().map(|(&key, subscription)| (key, &**subscription))
    }

    pub fn keys_of(&self, link: LinkId) -> impl DoubleEndedIterator<Item = SubscriptionKey> {
        self.subscriptions.range(SubscriptionKey::all_of(link)).map(|(&key, _)| key)
    }

    /// Adds a subscription, checks its QoS against the advertisements in force, and queues the
    /// tracks that start behind.
    pub fn insert<'a>(
        &mut self,
        key: SubscriptionKey,
        mut subscription: Subscription,
        adverts: impl Iterator<Item = &'a ActiveAdvert>,
        io: &mut dyn IoContext,
    ) {
        for advert in adverts {
            self.mismatches.extend(subscription.check_advert(advert, io));
        }
        let behind = subscription.positions().tracks_behind();
        self.catch_up.enqueue_all(key, behind);
        if subscription.positions().has_end() || !behind.is_empty() {
            self.progress.start_reporting(key);
        }
        self.subscriptions.insert(key, subscription.into());
    }

    /// Removes a subscription. Its tracks that wait for a reader stay queued, and their readers end at
    /// once.
    pub fn remove(&mut self, key: SubscriptionKey) -> Option<Box<Subscription>> {
        let mut subscription = self.subscriptions.remove(&key)?;
        self.mismatches.extend(subscription.take_mismatches());
        self.ordered.remove(&key);
        self.progress.stop_reporting(key);
        self.catch_up.set_costly(key, false);
        self.stalled.remove(&key);
        Some(subscription)
    }

    /// Records the lane's new head, which may let waiting ordered samples go.
    pub fn raise_head(&mut self, lane: LaneId, head: Timestamp) {
        debug_assert!(head > self.heads[lane.index()], "a lane's head only rises");
        self.heads[lane.index()] = head;
        self.is_ordered_dirty = true;
    }

    /// Offers the `picked` samples of a committed batch to a subscription, unless `may_offer` says
    /// no. Without room for them, its track falls behind and is queued for a reader.
    pub fn offer_stored(
        &mut self,
        key: SubscriptionKey,
        samples: &DecodedBatch<'_>,
        stamp: Stamp,
        picked: &[u32],
        may_offer: impl FnOnce(&Subscription, &dyn IoContext) -> bool,
        io: &mut dyn IoContext,
    ) {
        let subscription = self.subscriptions.get_mut(&key).expect(IS_CONFIRMED);
        if !may_offer(subscription, io) {
            return;
        }
        if let Some(fallen_behind) = subscription.offer_live(samples, stamp, picked, io) {
            self.catch_up.enqueue(key, fallen_behind);
        }
        if subscription.latest_ordered_time().is_some() {
            self.ordered.entry(key).or_default();
        }
        self.progress.start_reporting(key);
    }

    /// Offers the `picked` samples of a best-effort batch to a subscription.
    pub fn offer_best_effort(
        &mut self,
        key: SubscriptionKey,
        samples: &DecodedBatch<'_>,
        picked: &[u32],
        io: &mut dyn IoContext,
    ) {
        let subscription = self.subscriptions.get_mut(&key).expect(IS_CONFIRMED);
        subscription.offer_best_effort(samples, picked, io);
        if subscription.has_unreported_news() {
            self.progress.start_reporting(key);
        }
    }

    /// Has a subscription read the lane from history, as far as `new_head`, and queues its tracks for
    /// readers.
    pub fn fall_behind(
        &mut self,
        key: SubscriptionKey,
        lane: LaneId,
        holds: Option<&Position>,
        new_head: Timestamp,
    ) {
        let subscription = self.subscriptions.get_mut(&key).expect(IS_CONFIRMED);
        subscription.positions_mut().fall_behind(lane, &self.heads, holds, new_head);
        self.catch_up.enqueue_all(key, subscription.positions().tracks_behind());
        self.progress.start_reporting(key);
    }

    /// Takes a subscription out of live matching, at cluster time `time`, and counts its filter as
    /// costly. `offered` is the time through which it has been offered each lane.
    pub fn park(
        &mut self,
        key: SubscriptionKey,
        offered: &[Timestamp],
        holds: Option<&Position>,
        time: Timestamp,
    ) {
        self.get_mut(key).positions_mut().park(offered, holds, time);
        self.catch_up.set_costly(key, true);
        self.progress.start_reporting(key);
    }

    /// Returns a subscription to live matching. It stays costly until it has caught up. `last_stored`
    /// says when each track last had a sample, so that an idle track need not read history.
    pub fn unpark(&mut self, key: SubscriptionKey, last_stored: &Position) {
        let subscription = self.subscriptions.get_mut(&key).expect(IS_CONFIRMED);
        subscription.positions_mut().unpark(&self.heads, last_stored);
        let behind = subscription.positions().tracks_behind();
        self.catch_up.set_costly(key, !behind.is_empty());
        self.catch_up.enqueue_all(key, behind);
        self.progress.start_reporting(key);
        self.is_ordered_dirty = true;
    }

    /// The client has consumed `bytes` of its flow-control window, so its tracks of that priority may
    /// read on.
    pub fn handle_credit(&mut self, key: SubscriptionKey, priority: Priority, bytes: u32) {
        let subscription = self.subscriptions.get_mut(&key).expect(IS_CONFIRMED);
        subscription.handle_credit(priority, bytes);
        self.is_ordered_dirty = true;
        for track in subscription.positions().tracks_behind().iter() {
            if track.priority() == priority {
                self.catch_up.enqueue(key, track);
            }
        }
    }

    /// The client wants reports until every track has passed `time`.
    pub fn await_time(&mut self, key: SubscriptionKey, time: Timestamp) {
        self.get_mut(key).await_time(time);
        self.progress.start_reporting(key);
    }

    /// The link has room again, so its stalled subscriptions may read on.
    pub fn handle_room(&mut self, link: LinkId) {
        self.is_ordered_dirty = true;
        while let Some(&key) = self.stalled.range(SubscriptionKey::all_of(link)).next() {
            self.stalled.remove(&key);
            self.catch_up.enqueue_all(key, self.subscriptions[&key].positions().tracks_behind());
        }
    }

    /// The tracks that wait for readers.
    pub fn catch_up_queue(&mut self) -> &mut CatchUpQueue {
        &mut self.catch_up
    }

    /// Lends a subscription and the heads to its reader for one step. First records whether the
    /// reader's last step left ordered samples waiting. `None` if the subscription has been removed.
    pub fn lend_to_reader(
        &mut self,
        key: SubscriptionKey,
    ) -> Option<(&mut Subscription, &[Timestamp])> {
        let subscription = self.subscriptions.get_mut(&key)?;
        if subscription.latest_ordered_time().is_some() {
            self.ordered.entry(key).or_default();
        }
        Some((subscription, &self.heads))
    }

    /// A reader has ended. A track that is still behind is queued again, or stalls until its client
    /// can take more. Returns false if the subscription has been removed.
    pub fn handle_reader_ended(
        &mut self,
        key: SubscriptionKey,
        track: Track,
        io: &dyn IoContext,
    ) -> bool {
        self.catch_up.finish(key, track);
        let Some(subscription) = self.subscriptions.get(&key) else { return false };
        let behind = subscription.positions().tracks_behind();
        if behind.is_empty() {
            self.catch_up.set_costly(key, false);
        } else if behind.contains(track) {
            if subscription.can_read(track, &self.heads, io) {
                self.catch_up.enqueue(key, track);
            } else {
                self.stalled.insert(key);
            }
        }
        true
    }

    /// Gives a subscription its `picks`, the stamps of the retained or last values with which it
    /// begins, and queues its tracks to read them. Returns whether any are left to read.
    pub fn handle_picks(
        &mut self,
        key: SubscriptionKey,
        picks: Picks,
        io: &mut dyn IoContext,
    ) -> bool {
        let subscription = self.subscriptions.get_mut(&key).expect(IS_CONFIRMED);
        subscription.handle_picks(picks, &self.heads, io);
        let has_read_all = subscription.positions_mut().drop_picks_if_read();
        self.catch_up.enqueue_all(key, subscription.positions().tracks_behind());
        self.is_ordered_dirty = true;
        !has_read_all
    }

    /// The subscriptions to call [`release_ordered`](Self::release_ordered) for. Empty if nothing
    /// has changed since the last call.
    pub fn take_ordered_to_release(&mut self) -> Vec<SubscriptionKey> {
        if std::mem::take(&mut self.is_ordered_dirty) {
            self.ordered.keys().copied().collect()
        } else {
            Vec::new()
        }
    }

    /// Sends the subscription's ordered samples whose turn has come. Returns true if none is left
    /// waiting.
    pub fn release_ordered(&mut self, key: SubscriptionKey, io: &mut dyn IoContext) -> bool {
        let subscription = self.subscriptions.get_mut(&key).expect(IS_CONFIRMED);
        subscription.release_ordered(&self.heads, io);
        if subscription.positions().tracks_behind().contains(Track::ORDERED)
            && subscription.can_read(Track::ORDERED, &self.heads, io)
        {
            self.catch_up.enqueue(key, Track::ORDERED);
        }
        let is_drained = subscription.latest_ordered_time().is_none();
        if is_drained {
            self.ordered.remove(&key);
        }
        is_drained
    }

    /// The time that every lane must reach before all waiting ordered samples can be sent.
    pub fn latest_ordered_time(&self) -> Timestamp {
        let times =
            self.ordered.keys().filter_map(|key| self.subscriptions[key].latest_ordered_time());
        times.fold(Timestamp::START, Timestamp::max)
    }

    /// Tells each subscriber which overdue lanes hold up its ordered samples. It is not told again
    /// until its buffer has emptied.
    pub fn notify_waiting(&mut self, is_overdue: impl Fn(LaneId) -> bool, io: &mut dyn IoContext) {
        for (key, was_notified) in &mut self.ordered {
            if *was_notified {
                continue;
            }
            for lane in self.subscriptions[key].awaited_lanes(&self.heads) {
                if is_overdue(lane) {
                    key.notify(Notice::Waiting { lane }, io);
                    *was_notified = true;
                }
            }
        }
    }

    /// Records that every subscription's position has moved, so that even those that were sent nothing
    /// get a progress report in time.
    pub fn note_lanes_moved(&mut self) {
        self.progress.note_lanes_moved();
    }

    /// When the next round of progress reports is due. `has_pending` keeps the rounds going for
    /// subscriptions that are not yet confirmed.
    pub fn report_deadline(&self, has_pending: bool) -> Moment {
        self.progress.deadline(has_pending)
    }

    pub fn hurry_report_round(&mut self) {
        self.progress.hurry();
    }

    /// Starts a round of progress reports, and returns the subscriptions in it.
    pub fn begin_report_round(&mut self, now: Moment) -> Vec<SubscriptionKey> {
        self.progress.begin_round(now, self.subscriptions.keys().copied())
    }

    /// Sends a subscription a progress report, and stops its regular reports if it needs no more.
    pub fn report(
        &mut self,
        key: SubscriptionKey,
        holds: Option<&Position>,
        io: &mut dyn IoContext,
    ) -> ProgressStatus {
        let subscription = self.subscriptions.get_mut(&key).expect(IS_CONFIRMED);
        self.mismatches.extend(subscription.take_mismatches());
        let status = subscription.report_progress(&self.heads, holds, io);
        if status == ProgressStatus::Settled {
            self.progress.stop_reporting(key);
        }
        status
    }

    /// Checks every subscription's QoS against a new advertisement.
    pub fn check_advert(&mut self, advert: &ActiveAdvert, io: &mut dyn IoContext) {
        for subscription in self.subscriptions.values_mut() {
            self.mismatches.extend(subscription.check_advert(advert, io));
        }
    }

    /// The QoS mismatches that were found since the last call, for their publishers.
    pub fn take_mismatches(&mut self) -> Vec<Mismatch> {
        std::mem::take(&mut self.mismatches)
    }

    /// Lets the publisher's QoS mismatches be reported again, for every subscription.
    pub fn forget_mismatches(&mut self, publisher: PublisherId) {
        for subscription in self.subscriptions.values_mut() {
            subscription.forget_mismatches(publisher);
        }
    }
}
