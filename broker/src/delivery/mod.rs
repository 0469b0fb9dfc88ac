//! Delivery: from the committed tail of each lane, from history, and from the relay, to this
//! broker's subscriptions.
//!
//! A subscription waits in `admission` until it is confirmed, and then lives in the `table`. Each
//! of its tracks is served either by `live` matching or, once it has fallen behind, by `replay`.
//! [`Delivery`] routes between these parts, and alone removes a subscription from all of them.
//! `fanout` drives it.
//!
//! Words used here: a *scope* is a set of patterns with an optional filter. A *mark* is an empty entry
//! that moves an idle lane's head. A subscription is *parked* while its filter is too costly for live
//! matching. A *shared catch-up* reads history once for all of a link's subscriptions. A *walk*
//! searches history backward to make a selection. Each reader, walk and shared catch-up is known by a
//! *token*, which its scans carry.

mod admission;
mod budget;
mod catch_up_queue;
mod decoded_batch;
mod delays;
mod interest;
mod key;
mod lane_requests;
mod live;
mod marks;
mod progress;
mod registry;
mod replay;
mod subscription;
mod table;

use tidings_protocol::access::Grant;
use tidings_protocol::topic::Pattern;
use tidings_protocol::wire::{Gap, LinkId, Notice, Refusal, Start, Stream, Subscribe};
use tidings_protocol::{
    Batch, LaneId, Mismatch, Moment, Priority, PublisherId, SubscriptionId, Timestamp,
};
use tidings_replication::ReadIndexRound;

use self::admission::{Admission, PendingSubscription};
use self::budget::TurnBudget;
pub use self::budget::{CPU_COST_PER_ENTRY, CPU_COST_PER_TURN, TurnWork};
use self::delays::Delays;
use self::interest::Interest;
use self::key::SubscriptionKey;
pub use self::lane_requests::LaneRequest;
use self::lane_requests::LaneRequests;
use self::live::{LiveMatching, Offered};
use self::marks::Marks;
use self::registry::SubscriptionCounts;
use self::replay::{ReaderPool, RunOutcome, SelectionPool};
pub use self::subscription::ActiveAdvert;
use self::subscription::{ProgressStatus, Subscription};
use self::table::SubscriptionTable;
use crate::config::BrokerConfig;
use crate::io_context::IoContext;
use crate::log::{Page, StoredBatch};
use crate::read_index::ReadIndex;
use crate::routing::InterestSummary;

/// How many subscriptions of closed links one turn removes.
const MAX_REMOVALS_PER_TURN: usize = 1024;

/// All of this broker's subscriptions, and the work of serving them.
pub struct Delivery {
    registry: SubscriptionCounts,
    admission: Admission,
    table: SubscriptionTable,
    live: LiveMatching,
    readers: ReaderPool,
    selections: SelectionPool,
    marks: Marks,
    /// Once every lane has reached this time, which some client awaits, the next reports are due at once.
    report_at_time: Option<Timestamp>,
    delays: Delays,
    requests: LaneRequests,
    budget: TurnBudget,
}

impl Delivery {
    /// `heads` has each lane's head, after which live delivery begins.
    pub fn new(config: &BrokerConfig, heads: Vec<Timestamp>) -> Self {
        Self {
            registry: SubscriptionCounts::new(config.boot),
            admission: Admission::new(heads.len(), config.limits),
            live: LiveMatching::new(&heads, config.cpu_cost_per_turn / 2),
            readers: ReaderPool::default(),
            selections: SelectionPool::new(config.limits),
            marks: Marks::new(heads.len()),
            report_at_time: None,
            delays: Delays::default(),
            requests: LaneRequests::default(),
            budget: TurnBudget::new(config.cpu_cost_per_turn),
            table: SubscriptionTable::new(heads),
        }
    }

    /// The lane has reached `head`. Its new batch, if it has one, is sent to the live subscriptions
    /// that want it.
    pub fn handle_commit(
        &mut self,
        lane: LaneId,
        head: Timestamp,
        stored: Option<StoredBatch>,
        io: &mut dyn IoContext,
    ) {
        self.table.raise_head(lane, head);
        self.budget.charge_entry();
        let heads = self.table.heads();
        if self.report_at_time.take_if(|time| heads.iter().all(|head| head >= time)).is_some() {
            self.table.hurry_report_round();
        }
        if !self.live.is_empty() {
            self.table.note_lanes_moved();
        }
        let Some(stored) = stored else { return };
        self.delays.record(stored.batch.origin, io.time());
        let offered = self.live.offer_committed(&stored, head, &mut self.table, &self.registry, io);
        self.budget.charge_tail(offered.cpu_cost);
        self.end_failed(offered, io);
    }

    /// Sends a best-effort batch to the subscriptions that want it and have room.
    pub fn handle_best_effort(&mut self, batch: &Batch, io: &mut dyn IoContext) {
        self.delays.record(batch.origin, io.time());
        let offered = self.live.offer_best_effort(batch, &mut self.table, &self.registry, io);
        self.budget.charge_tail(offered.cpu_cost);
        self.end_failed(offered, io);
    }

    /// The lane has reached `head` by entries that were not seen, so every subscription must read
    /// them from history.
    pub fn handle_skip(&mut self, lane: LaneId, head: Timestamp) {
        self.live.handle_skip(lane, head, &mut self.table);
        self.table.raise_head(lane, head);
    }

    /// Tells every confirmed subscription of a gap.
    pub fn handle_gap(&mut self, gap: Gap, io: &mut dyn IoContext) {
        for (key, _) in self.table.iter() {
            key.notify(Notice::Gap(gap), io);
        }
    }

    /// The lane's read-index `round` is complete, so subscriptions that wait for it may be confirmed.
    pub fn handle_read_index(&mut self, lane: LaneId, round: ReadIndexRound) {
        self.admission.handle_read_index(lane, round);
    }

    /// Gives the result of a scan to whoever asked for it. A subscription whose history cannot be
    /// read is ended.
    pub fn handle_page(
        &mut self,
        token: u64,
        lane: LaneId,
        result: Result<Page, String>,
        io: &mut dyn IoContext,
    ) {
        let error = result.as_ref().err().cloned();
        let page = result.ok();
        self.budget.charge_history(1000 + 100 * page.as_ref().map_or(0, |page| page.batches.len()));
        let owner = if self.selections.has(token) {
            self.selections.handle_page(token, lane, page)
        } else if self.readers.has(token) {
            self.readers.handle_page(token, lane, page, &mut self.table, io)
        } else {
            self.live.handle_page(token, page, &mut self.table);
            None
        };
        if let (Some(key), Some(error)) = (owner, error) {
            let problem = format!("the history of lane {lane} cannot be read: {error}");
            tracing::error!("{problem}");
            self.end(key, Refusal::Failed(problem), io);
        }
    }

    /// Takes a new subscription, which replaces any with the same id, or new scopes for a running
    /// one.
    pub fn handle_subscribe(
        &mut self,
        link: LinkId,
        request: Subscribe,
        grant: &Grant,
        read_index: &mut ReadIndex,
        io: &mut dyn IoContext,
    ) {
        let key = SubscriptionKey { link, id: request.id };
        let is_new = request.start != Start::InPlace;
        if is_new {
            self.remove(key);
        } else if !self.table.contains(key) || self.admission.contains(key) {
            let problem = "only a running subscription can go on with other scopes";
            self.end(key, Refusal::Invalid(problem.into()), io);
            return;
        }
        let count = self.registry.count_of(link);
        match self.admission.validate(link, request, count, grant, read_index, io) {
            Ok(pending) => {
                if is_new {
                    self.registry.increment(link);
                }
                let mut interest_version = 0;
                if !pending.request.is_probe || !is_new {
                    interest_version =
                        self.registry.add_interest(key, &pending.interest, &pending.request);
                }
                self.admission.insert(key, pending, interest_version);
            }
            Err(refusal) => self.end(key, refusal, io),
        }
    }

    /// Confirms the pending subscriptions whose read-index rounds are complete, and whose interest
    /// peers already know. `interest_version` is the version of this broker's interest summary that
    /// they have.
    pub fn confirm_ready<'a>(
        &mut self,
        interest_version: u64,
        adverts: impl Iterator<Item = &'a ActiveAdvert> + Clone,
        io: &mut dyn IoContext,
    ) {
        for (key, pending) in self.admission.take_ready(interest_version) {
            self.confirm(key, *pending, adverts.clone(), io);
        }
    }

    /// Sends the confirmation, and starts the subscription or changes a running one's scopes. A probe
    /// only asks where it would start, so it ends here.
    fn confirm<'a>(
        &mut self,
        key: SubscriptionKey,
        pending: PendingSubscription,
        adverts: impl Iterator<Item = &'a ActiveAdvert>,
        io: &mut dyn IoContext,
    ) {
        let span = match pending.confirm(key, self.table.heads(), &self.delays, io) {
            Ok(span) => span,
            Err(refusal) => {
                self.registry.decrement(key.link);
                self.end(key, refusal, io);
                return;
            }
        };
        let PendingSubscription { request, interest, lease, .. } = pending;
        if request.start == Start::InPlace {
            // The old scopes have been served without a break. The new ones are whole from now on.
            self.table.get_mut(key).replace_lease(lease);
            self.registry.remove_older_interest(key, &interest);
            self.live.replace_interest(key, interest, &mut self.table);
            // Pages that were read for the old scopes lack what the new ones add.
            self.readers.abandon(key);
            self.live.match_parking_to_interest(key, &mut self.table, io);
        } else if request.is_probe {
            self.registry.decrement(key.link);
        } else {
            let interest = self.live.add(key, interest);
            let mut new =
                Subscription::new(key, &request, interest, lease, span, self.table.heads());
            if request.is_resumed {
                self.live.join_shared_catch_ups(key.link, &mut new, &self.registry, io.time());
            }
            if new.positions().awaited_selection().is_some() {
                self.selections.enqueue(key);
            }
            self.table.insert(key, new, adverts, io);
            self.live.match_parking_to_interest(key, &mut self.table, io);
            self.report_if_at_end(key, io);
        }
    }

    /// Applies the user's new rights to the link's subscriptions, and ends those that are no longer
    /// allowed. Samples that were matched before are not recalled.
    pub fn handle_grant(&mut self, link: LinkId, grant: &Grant, io: &mut dyn IoContext) {
        let mut refused = self.admission.apply_grant(link, grant);
        let mut changed = Vec::new();
        for key in Vec::from_iter(self.table.keys_of(link)) {
            let old = self.table.get(key).interest();
            match Interest::clone(old).restricted_to(grant) {
                Ok(new) if new.fingerprint() == old.fingerprint() => {}
                Ok(new) => {
                    if new.is_restricted() {
                        key.notify(Notice::Restricted, io);
                    }
                    self.live.replace_interest(key, new, &mut self.table);
                    changed.push(key);
                }
                Err(refusal) => refused.push((key, refusal)),
            }
        }
        for key in changed {
            self.live.match_parking_to_interest(key, &mut self.table, io);
        }
        for (key, refusal) in refused {
            self.end(key, refusal, io);
        }
    }

    /// The client has consumed `bytes` of the subscription's flow-control window for `priority`.
    pub fn handle_credit(
        &mut self,
        link: LinkId,
        id: SubscriptionId,
        priority: Priority,
        bytes: u32,
    ) {
        let key = SubscriptionKey { link, id };
        if self.table.contains(key) {
            self.table.handle_credit(key, priority, bytes);
        } else {
            self.admission.handle_credit(key, priority, bytes);
        }
    }

    /// The client wants to know when the subscription has been sent everything through `time`.
    pub fn handle_await_time(
        &mut self,
        link: LinkId,
        id: SubscriptionId,
        time: Timestamp,
        io: &dyn IoContext,
    ) {
        let key = SubscriptionKey { link, id };
        if self.table.contains(key) {
            self.table.await_time(key, time);
            if time <= io.time() {
                self.table.hurry_report_round();
            }
        }
    }

    /// A link that was full, or was denied memory, can take samples again.
    pub fn handle_room(&mut self, link: LinkId) {
        self.table.handle_room(link);
    }

    pub fn handle_unsubscribe(&mut self, link: LinkId, id: SubscriptionId) {
        self.remove(SubscriptionKey { link, id });
    }

    /// The link's subscriptions are removed over the next turns, since there may be very many.
    pub fn handle_lost_client(&mut self, link: LinkId) {
        self.registry.mark_closed(link);
    }

    /// Ends the subscriptions whose filters went over their budget for one sample.
    fn end_failed(&mut self, offered: Offered, io: &mut dyn IoContext) {
        for (key, error) in offered.failed {
            self.end(key, Refusal::Refused(error.to_string()), io);
        }
    }

    /// Removes a subscription, and tells its client why.
    fn end(&mut self, key: SubscriptionKey, refusal: Refusal, io: &mut dyn IoContext) {
        key.send_ended(refusal, io);
        self.remove(key);
    }

    /// Removes a subscription from every part that has it, if any does.
    fn remove(&mut self, key: SubscriptionKey) {
        self.registry.remove_interest(key);
        let pending = self.admission.remove(key);
        if let Some(subscription) = self.table.remove(key) {
            self.live.remove(key, subscription.interest());
            self.readers.abandon(key);
            self.selections.abandon(key);
        } else if pending.is_none() {
            return;
        }
        self.registry.decrement(key.link);
    }

    /// Resets the budget, and removes some subscriptions of closed links.
    pub fn begin_turn(&mut self) {
        self.budget.reset();
        let mut removals_left = MAX_REMOVALS_PER_TURN;
        while removals_left > 0
            && let Some(link) = self.registry.first_closed()
        {
            let all = self.table.keys_of(link).chain(self.admission.keys_of(link));
            for key in Vec::from_iter(all.rev().take(removals_left)) {
                self.remove(key);
                removals_left -= 1;
            }
            if removals_left > 0 {
                self.registry.forget_link(link);
                self.live.forget_link(link);
            }
        }
    }

    /// Does the work that no single event causes: unparking, ordered release, replay, progress
    /// reports and marks.
    pub fn advance(&mut self, io: &mut dyn IoContext) {
        self.live.unpark_due(&mut self.table, io);
        for key in self.table.take_ordered_to_release() {
            if self.table.release_ordered(key, io) {
                self.report_if_at_end(key, io);
            }
        }
        self.run_shared_catch_ups(io);
        for token in self.selections.tokens() {
            self.run_selection(token, io);
        }
        while let Some(token) = self.selections.start_next(&self.table, &mut self.requests) {
            self.run_selection(token, io);
        }
        for token in self.readers.tokens() {
            self.run_reader(token, io);
        }
        while let Some(token) = self.readers.start_next(&mut self.table, &mut self.requests) {
            self.run_reader(token, io);
        }
        if io.now() >= self.report_deadline() {
            self.admission.notify_waiting(io);
            self.report_round(io);
        }
        self.marks.request_due(
            self.table.latest_ordered_time(),
            self.table.heads(),
            io.now(),
            &mut self.requests,
        );
        if self.marks.is_any_overdue(io.now()) {
            let now = io.now();
            self.table.notify_waiting(|lane| self.marks.is_overdue(lane, now), io);
        }
    }

    /// Plays the pages that shared catch-ups have read, within the budget for history, and starts their
    /// next scans.
    fn run_shared_catch_ups(&mut self, io: &mut dyn IoContext) {
        for token in self.live.shared_catch_up_tokens() {
            while self.budget.history_left() > 0
                && let Some(offered) =
                    self.live.offer_next_shared(token, &mut self.table, &self.registry, io)
            {
                self.budget.charge_history(offered.cpu_cost);
                self.end_failed(offered, io);
            }
        }
        self.live.start_shared_catch_ups(&mut self.requests, io);
    }

    /// Runs the walk with this token as far as it can go, and acts on its failure or completion.
    fn run_selection(&mut self, token: u64, io: &mut dyn IoContext) {
        match self.selections.run(token, &mut self.table, &mut self.budget, &mut self.requests, io)
        {
            RunOutcome::Nothing => {}
            RunOutcome::Failed(key, refusal) => {
                self.end(key, refusal, io);
                // The walk is now abandoned, and this frees it unless it awaits a scan.
                self.run_selection(token, io);
            }
            RunOutcome::Finished(key) => self.report_if_at_end(key, io),
        }
    }

    /// Runs the reader with this token as far as it can go, and acts on its failure or completion.
    fn run_reader(&mut self, token: u64, io: &mut dyn IoContext) {
        match self.readers.run(token, &mut self.table, &mut self.budget, &mut self.requests, io) {
            RunOutcome::Nothing => {}
            RunOutcome::Failed(key, refusal) => {
                self.end(key, refusal, io);
                // The reader is now abandoned, and this frees it unless it awaits a scan.
                self.run_reader(token, io);
            }
            RunOutcome::Finished(key) => {
                if self.table.get_mut(key).positions_mut().drop_picks_if_read() {
                    self.selections.release_picks(key);
                }
                self.report_if_at_end(key, io);
            }
        }
    }

    /// When the next round of progress reports is due.
    fn report_deadline(&self) -> Moment {
        self.table.report_deadline(self.admission.count() > 0)
    }

    /// Reports progress to the next few subscriptions, and works out how far they need idle lanes
    /// to be marked.
    fn report_round(&mut self, io: &mut dyn IoContext) {
        let mut last_delivery = Timestamp::START;
        let mut last_end = Timestamp::START;
        for key in self.table.begin_report_round(io.now()) {
            let subscription = self.table.get(key);
            last_delivery = last_delivery.max(subscription.last_delivery());
            last_end = last_end
                .max(subscription.positions().latest_unmet_end(self.table.heads(), io.time()));
            if let Some(awaited) = subscription.unmet_awaited_time(self.table.heads(), io.time()) {
                last_end = last_end.max(awaited);
                self.report_at_time.get_or_insert(awaited);
            }
            if io.client_has_room(key.link, Stream::Control) {
                self.report(key, io);
            }
        }
        self.marks.want_for_progress(last_delivery, last_end, self.table.heads(), io.now());
    }

    /// Reports at once to a subscription that may have reached its end, so that it need not wait
    /// for the next round.
    fn report_if_at_end(&mut self, key: SubscriptionKey, io: &mut dyn IoContext) {
        let subscription = self.table.get(key);
        if subscription.positions().has_end() && subscription.positions().tracks_behind().is_empty()
        {
            // An end that is not yet met in every lane needs marks, which the next round asks for.
            self.table.hurry_report_round();
            self.report(key, io);
        }
    }

    /// Tells a subscriber how far it has come, and removes the subscription if that is its end.
    fn report(&mut self, key: SubscriptionKey, io: &mut dyn IoContext) {
        self.live.report_missed_best_effort(key, &mut self.table, io);
        if self.table.report(key, self.live.held_position(key.link), io) == ProgressStatus::Complete
        {
            self.remove(key);
        }
    }

    /// When [`advance`](Self::advance) must next be called, if nothing else happens.
    pub fn deadline(&self) -> Moment {
        if self.budget.is_any_spent() || self.registry.first_closed().is_some() {
            return Moment(0);
        }
        self.report_deadline().min(self.marks.deadline()).min(self.live.deadline())
    }

    /// The next scan or mark that delivery needs of a lane.
    pub fn poll_request(&mut self) -> Option<(LaneId, LaneRequest)> {
        self.requests.pop()
    }

    /// Counts CPU time that was spent on the tail elsewhere against this turn's budget.
    pub fn charge(&mut self, cpu_cost: usize) {
        self.budget.charge_tail(cpu_cost);
    }

    /// Whether this turn should take no more from the lanes.
    pub fn is_budget_spent(&self) -> bool {
        self.budget.is_tail_spent()
    }

    pub fn turn_work(&self) -> TurnWork {
        self.budget.work()
    }

    /// What all subscriptions want, confirmed or not, for the relay to announce.
    pub fn interest_summary(&mut self) -> &mut InterestSummary {
        self.registry.summary()
    }

    /// Whether any confirmed subscription's patterns overlap these.
    pub fn has_listener(&self, patterns: &[Pattern]) -> bool {
        self.table
            .iter()
            .any(|(_, subscription)| subscription.interest().first_overlap(patterns).is_some())
    }

    /// Checks every subscription's QoS against a new advertisement.
    pub fn handle_advert(&mut self, advert: &ActiveAdvert, io: &mut dyn IoContext) {
        self.table.check_advert(advert, io);
    }

    /// The QoS mismatches that were found since the last call, for their publishers.
    pub fn take_mismatches(&mut self) -> Vec<Mismatch> {
        self.table.take_mismatches()
    }

    /// Has the publisher's next sample that falls short of a subscription's QoS be reported again.
    pub fn forget_mismatches(&mut self, publisher: PublisherId) {
        self.table.forget_mismatches(publisher);
    }

    pub fn subscription_count(&self) -> usize {
        self.table.count() + self.admission.count()
    }

    pub fn subscription_count_of(&self, link: LinkId) -> usize {
        self.registry.count_of(link)
    }

    /// The link of each subscription that reads from history, with the time that it has come to.
    pub fn lagging_subscriptions(&self) -> impl Iterator<Item = (LinkId, Timestamp)> {
        self.table.iter().filter_map(|(key, subscription)| {
            Some((key.link, subscription.positions().oldest_position_behind()?))
        })
    }
}
