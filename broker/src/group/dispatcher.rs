//! Shares a shared group's samples among its members. The dispatcher subscribes as any subscriber
//! would, keeps what it reads in a [`Backlog`], and gives out one sample at a time.
//!
//! The group's `GroupState` drives it, sends its responses to members, and proposes its saves.
//!
//! A member is known by its *caller* number, which its client draws at random. A *job* is one
//! unfinished sample, and a member *holds* the jobs that it has been given. Each giving-out has a
//! *ticket*, a rising number by which the member reports the outcome. A ticket is *settled* once
//! the member need not repeat that report.

use std::collections::{BTreeMap, BTreeSet};

use tidings_protocol::access::DEAD_LETTER_PREFIX;
use tidings_protocol::memory::{Holder, Lease, Purpose};
use tidings_protocol::wire::{
    Gap, GapReason, GroupResponse, MemberHeartbeat, Notice, Refusal, SharedGroupOptions,
    SkipReason, Start, Subscribe, ToClient, Until, WorkOutcome,
};
use tidings_protocol::{
    Batch, Cursor, Limits, Moment, PerPriority, Priority, PriorityScheduler, Reliability, Run,
    Stamp, SubscriptionId,
};

use super::backlog::{Backlog, JobNumber};
use super::context::{GroupContext, GroupOutput};
use super::dead_letter::dead_letter;
use super::losses::Losses;
use super::worker::{Assignment, Worker};
use crate::log::{ConsumerGroup, GroupChange};

/// The flow-control window of the group's subscription, for each priority.
const WINDOW_BYTES: u32 = 1 << 20;

/// Reads a shared group's samples and gives them out. It is replaced when the group's generation
/// changes, as after an update or a seek.
#[derive(Debug)]
pub struct Dispatcher {
    subscription_id: SubscriptionId,
    /// Whether the subscription is confirmed, so that best-effort samples reach it.
    is_subscribed: bool,
    generation: u64,
    options: SharedGroupOptions,
    backlog: Backlog,
    /// Charges the backlog to the memory budget.
    lease: Lease,
    losses: Losses,
    /// By caller number.
    workers: BTreeMap<u64, Worker>,
    last_ticket: u64,
    scheduler: PriorityScheduler,
    /// Whether an acknowledgement or a failure is not yet saved.
    needs_save: bool,
    /// The sample whose dead letter is proposed and not yet applied.
    pending_dead_letter: Option<Stamp>,
    /// Responses for members, until [`take_responses`](Self::take_responses).
    responses: Vec<(u64, GroupResponse)>,
}

impl Dispatcher {
    /// Subscribes from the group's saved cursor.
    pub fn start(
        group: &ConsumerGroup,
        options: &SharedGroupOptions,
        context: &mut GroupContext<'_>,
    ) -> Self {
        let id = context.next_subscription_id();
        let mut cursor = group.cursor.clone();
        let mut losses = Losses::default();
        if let Some(span) = cursor.adapt_to_epochs(context.epochs) {
            losses.add_gap(Gap::new(GapReason::Epoch, span));
        }
        context.outputs.push(GroupOutput::Subscribe(Box::new(Subscribe {
            extra_scopes: Vec::new(),
            id,
            scope: group.spec.scope.clone(),
            is_probe: false,
            is_resumed: false,
            qos: options.requested(group.spec.order),
            start: Start::After(cursor.position.clone()),
            until: Until::Forever,
            window_bytes: WINDOW_BYTES,
            held_bytes: PerPriority::default(),
        })));
        let key_field = options.key_field(&Limits::CEILING).unwrap_or_default();
        Self {
            subscription_id: id,
            is_subscribed: false,
            generation: group.generation,
            options: options.clone(),
            backlog: Backlog::new(cursor, &group.attempts, key_field, options.max_attempts),
            lease: context.memory.lease((Holder::Group(id), Purpose::ReadAhead)),
            losses,
            workers: BTreeMap::new(),
            // Tickets start from the time, which puts them above those of an earlier coordinator.
            last_ticket: context.time.0,
            scheduler: PriorityScheduler::default(),
            needs_save: false,
            pending_dead_letter: None,
            responses: Vec::new(),
        }
    }

    pub fn subscription_id(&self) -> SubscriptionId {
        self.subscription_id
    }

    /// The generation of the group that the dispatcher was started for.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Charges the backlog's present size to the node's memory budget.
    pub fn update_memory_lease(&mut self) {
        self.lease.set_roughly(self.backlog.memory_bytes());
    }

    /// The responses to send, each with its member.
    pub fn take_responses(&mut self) -> Vec<(u64, GroupResponse)> {
        std::mem::take(&mut self.responses)
    }

    /// The member's lowest valid ticket: its work with lower tickets has been taken back. 0 until
    /// the member is known and the group is subscribed.
    pub fn min_valid_ticket(&self, member: u64) -> u64 {
        match self.workers.get(&member) {
            Some(worker) if self.is_subscribed => worker.min_valid_ticket(),
            _ => 0,
        }
    }

    /// Whether the group gives out each sample at most once, and never retries it.
    fn is_best_effort(&self) -> bool {
        self.options.reliability == Some(Reliability::BestEffort)
    }

    /// Takes what delivery sends to the group's subscription. An error means that the subscription
    /// has ended, and so must the members.
    pub fn handle_delivery(
        &mut self,
        message: ToClient,
        context: &mut GroupContext<'_>,
    ) -> Result<(), Refusal> {
        match message {
            ToClient::Deliver { run, .. } => match run.stamp_of(run.len() - 1) {
                Some(last) => self.backlog.receive(run, last),
                None => self.dispatch_unstored(&run, context),
            },
            ToClient::Subscribed { .. } => self.is_subscribed = true,
            ToClient::Skipped { reason, count, .. } => self.losses.add_count(reason, count),
            ToClient::HistoryGap { gap, .. }
            | ToClient::Notice { notice: Notice::Gap(gap), .. } => self.losses.add_gap(gap),
            ToClient::Notice { notice, .. } => self.broadcast(GroupResponse::Notice(notice)),
            ToClient::Progress { position, .. } => self.backlog.handle_progress(&position),
            ToClient::Ended { refusal, .. } => return Err(refusal),
            _ => {}
        }
        Ok(())
    }

    fn broadcast(&mut self, response: GroupResponse) {
        for &member in self.workers.keys() {
            self.responses.push((member, response.clone()));
        }
    }

    /// Gives out best-effort samples, which go to a member at once or never.
    fn dispatch_unstored(&mut self, run: &Run, context: &mut GroupContext<'_>) {
        let willing = self.workers.iter().filter(|(_, worker)| worker.takes_work());
        let members = Vec::from_iter(willing.map(|(&member, _)| member));
        let mut offset = 0;
        for index in 0..run.len() {
            let (single, key) = self.backlog.single_sample(run, index, offset);
            offset += single.batch.body.len();
            self.last_ticket += 1;
            let member = match key {
                Some(key) => member_for_key(key, members.iter().copied()),
                None => members.get(self.last_ticket as usize % members.len().max(1)).copied(),
            };
            match member {
                Some(member) if context.peers_have_room => {
                    let work =
                        GroupResponse::Work { run: single, ticket: self.last_ticket, attempt: 1 };
                    self.responses.push((member, work));
                }
                _ => self.losses.add_count(SkipReason::QueueFull, 1),
            }
        }
        context.outputs.push(GroupOutput::Credit {
            id: self.subscription_id,
            priority: run.batch.flow.priority,
            bytes: run.cost(),
        });
    }

    /// Takes the outcomes that a member reports, and how many samples it will take at once.
    /// `is_late` says that a newer heartbeat has already come: the outcomes are then still true,
    /// but the capacity is stale. A member that is leaving gives back all its work.
    pub fn handle_heartbeat(
        &mut self,
        member: u64,
        heartbeat: MemberHeartbeat,
        is_late: bool,
        group: &ConsumerGroup,
        now: Moment,
    ) {
        self.last_ticket = self.last_ticket.max(heartbeat.ticket);
        self.losses.handle_ack(heartbeat.last_losses_seen);
        let worker =
            self.workers.entry(member).or_insert_with(|| Worker::new(self.last_ticket + 1));
        // The tickets whose outcomes the member need not repeat.
        let mut settled = Vec::new();
        let mut first_completed = u64::MAX;
        for WorkOutcome { stamp, track, ticket, refusal } in heartbeat.outcomes {
            if refusal.is_some() || group.cursor.is_done(stamp, track) {
                settled.push(ticket);
            } else {
                self.needs_save |= worker.record_ack(ticket, stamp, track);
            }
            if refusal.is_none() {
                self.backlog.acknowledge(stamp, track);
            }
            if let Some(held) = worker.complete(ticket) {
                first_completed = first_completed.min(ticket);
                self.needs_save |= refusal.is_some();
                let shorten =
                    |why: String| why.chars().take(WorkOutcome::MAX_REASON_CHARACTERS).collect();
                self.backlog.release(held, refusal.map(|why| (member, shorten(why))));
            }
        }
        worker.restart_timeouts(first_completed, now);
        if !settled.is_empty() {
            self.responses.push((member, GroupResponse::Settled(settled)));
        }
        if !is_late {
            worker.set_capacity(if heartbeat.is_leaving { 0 } else { heartbeat.max_in_flight });
        }
        if heartbeat.is_leaving {
            self.take_back(member, u64::MAX, None);
        }
    }

    /// Takes back the member's work through `last_ticket`. With a `failure`, each sample uses up an
    /// attempt.
    fn take_back(&mut self, member: u64, last_ticket: u64, failure: Option<&str>) {
        let is_best_effort = self.is_best_effort();
        let Some(worker) = self.workers.get_mut(&member) else { return };
        while let Some(stamp) = worker.void_oldest(last_ticket) {
            self.backlog.release(stamp, failure.map(|why| (member, why.to_owned())));
            if is_best_effort {
                self.losses.add_count(SkipReason::Unfinished, 1);
            }
            self.needs_save |= failure.is_some();
        }
    }

    /// The member has timed out or lost its rights, so all that it holds has failed.
    pub fn handle_lost_member(&mut self, member: u64) {
        self.take_back(member, u64::MAX, Some("its member fell silent"));
        self.workers.remove(&member);
    }

    /// Sends the member's work again, because the path to it has changed and messages may have been
    /// lost.
    pub fn resend(&mut self, member: u64) {
        let Some(worker) = self.workers.get(&member) else { return };
        for (ticket, stamp) in worker.sent() {
            self.responses.push((member, self.backlog.job(stamp).work_message(ticket)));
        }
    }

    /// The next save to propose, with the dead letter that goes in the same entry. `None` if
    /// nothing needs saving and `is_routine_save_due` says no for the present cursor. Also `None`
    /// while no member has acknowledged the report of a gap, since a cursor saved past the gap
    /// would hide it.
    pub fn next_save(
        &mut self,
        name: &str,
        group: &ConsumerGroup,
        is_routine_save_due: impl Fn(&Cursor) -> bool,
        context: &GroupContext<'_>,
    ) -> Option<(GroupChange, Option<Batch>)> {
        while let Some(stamp) = self.backlog.first_exhausted() {
            if !self.drop_if_removed(stamp, context) && !self.drop_if_dead_letter(stamp) {
                break;
            }
        }
        if self.losses.has_unacknowledged_gap() {
            return None;
        }
        self.pending_dead_letter = self.backlog.pop_exhausted();
        let mut letter = None;
        if let Some(stamp) = self.pending_dead_letter {
            // The job is held until the letter is stored, so that its key's next sample waits.
            let job = self.backlog.hold(stamp);
            let track = job.track;
            letter = Some(dead_letter(name, group.dead_letters + 1, job, context.time));
            self.backlog.acknowledge(stamp, track);
        }
        let needs_save = std::mem::take(&mut self.needs_save) || letter.is_some();
        if !needs_save && !is_routine_save_due(self.backlog.cursor()) {
            return None;
        }
        let attempts = self.backlog.attempts_to_save();
        Some((
            GroupChange::Save { serial: 0, cursor: self.backlog.cursor().clone(), attempts },
            letter,
        ))
    }

    /// Call this once a change to the group has been applied. Sends the best-effort work that
    /// waited for the saved cursor, and tells members which of their acknowledgements are now
    /// saved.
    pub fn handle_saved(&mut self, group: &ConsumerGroup) {
        if let Some(stamp) = self.pending_dead_letter.take() {
            self.backlog.release(stamp, None);
        }
        for (&member, worker) in &mut self.workers {
            worker.send_unsent(|ticket, stamp| {
                let job = self.backlog.job(stamp);
                let is_saved = group.cursor.is_done(stamp, job.track);
                if is_saved {
                    self.responses.push((member, job.work_message(ticket)));
                }
                is_saved
            });
            let settled = worker.take_saved_acks(&group.cursor);
            if !settled.is_empty() {
                self.responses.push((member, GroupResponse::Settled(settled)));
            }
        }
    }

    /// Takes back overdue work, and repeats the report of losses. Called once for each heartbeat
    /// interval.
    pub fn tick(&mut self, context: &GroupContext<'_>) {
        for member in Vec::from_iter(self.workers.keys().copied()) {
            let worker = self.workers.get_mut(&member).expect("the member was just listed");
            if let Some(last_ticket) = worker.last_overdue(self.options.ack_timeout, context.now) {
                worker.pause_until(context.now + context.config.member_timeout);
                self.take_back(member, last_ticket, Some("it was not acknowledged in time"));
            }
        }
        self.report_losses();
    }

    /// Sends every member the report of gaps and skipped samples, if there is one. A new report
    /// takes its number from the tickets.
    fn report_losses(&mut self) {
        self.last_ticket += 1;
        if let Some(report) = self.losses.report(self.last_ticket) {
            self.broadcast(report);
        }
    }

    /// Turns a job into a gap if its sample has been removed from history while it waited here.
    /// Returns whether it did.
    fn drop_if_removed(&mut self, stamp: Stamp, context: &GroupContext<'_>) -> bool {
        let job = self.backlog.job(stamp);
        let Some((record, _)) = job.run.batch.records().next() else { return false };
        // What a selection picked may be a retained value, which outlasts history.
        let selection = self.backlog.cursor().position.selection();
        let is_picked = selection
            .is_some_and(|selection| stamp.time() <= selection.as_of[stamp.lane().index()]);
        if is_picked && record.retention.may_be_current() {
            return false;
        }
        let tombstones = &context.lanes[stamp.lane().index()].state().range_tombstones;
        let Some(reason) = tombstones.removal(record.topic, stamp.time()) else { return false };
        self.backlog.acknowledge(stamp, job.track);
        self.losses.add_gap(Gap::new(reason, (stamp.time(), stamp.time())));
        self.needs_save = true;
        true
    }

    /// Gives up on an exhausted job if its sample is itself a dead letter, and returns whether it
    /// did. Otherwise groups that read each other's dead letters would pass one round for ever.
    fn drop_if_dead_letter(&mut self, stamp: Stamp) -> bool {
        let job = self.backlog.job(stamp);
        let is_dead_letter =
            job.run.batch.records().any(|(record, _)| record.topic.starts_with(DEAD_LETTER_PREFIX));
        if is_dead_letter {
            self.backlog.acknowledge(stamp, job.track);
            self.losses.add_count(SkipReason::DeadLetter, 1);
            self.needs_save = true;
        }
        is_dead_letter
    }

    /// Gives out as much work as members have room for, retries first.
    pub fn dispatch(&mut self, context: &mut GroupContext<'_>) {
        let id = self.subscription_id;
        self.backlog.open_jobs(|priority, bytes| {
            context.outputs.push(GroupOutput::Credit { id, priority, bytes })
        });
        // Keys are hashed over the willing members. Only the free ones can take a sample now.
        let mut willing = Vec::new();
        let mut free = BTreeSet::new();
        for (&member, worker) in &self.workers {
            if worker.takes_work() && !worker.is_paused(context.now) {
                willing.push(member);
                if context.peers_have_room && worker.has_room() {
                    free.insert(member);
                }
            }
        }
        self.dispatch_retries(&willing, &mut free, context);
        self.dispatch_first_attempts(&willing, &mut free, context);
        if self.losses.has_unreported_gap() {
            self.report_losses();
        }
    }

    /// A retry goes to another member than the one that failed, and only once that member holds
    /// nothing else. So a sample that kills whoever gets it does not use up the attempts of samples
    /// that were queued beside it. `willing` are the members that take work, and `free` are those
    /// of them that have room now.
    fn dispatch_retries(
        &mut self,
        willing: &[u64],
        free: &mut BTreeSet<u64>,
        context: &GroupContext<'_>,
    ) {
        for stamp in Vec::from_iter(self.backlog.retries().take(4 * willing.len())) {
            if self.drop_if_removed(stamp, context) {
                continue;
            }
            let job = self.backlog.job(stamp);
            let others = willing
                .iter()
                .copied()
                .filter(|&member| willing.len() == 1 || Some(member) != job.failed_by);
            let member = match job.key {
                Some(key) => member_for_key(key, others),
                None => self.least_busy(others.filter(|member| free.contains(member))),
            };
            // The chosen member gets nothing else in this call, so that it runs empty for the
            // retry.
            if let Some(member) = member
                && free.remove(&member)
                && self.workers[&member].held_count() == 0
            {
                self.assign(stamp, member, context.now);
            }
        }
    }

    /// Offers each waiting job once, by priority and then in order. A job whose key belongs to a
    /// full member is passed over.
    fn dispatch_first_attempts(
        &mut self,
        willing: &[u64],
        free: &mut BTreeSet<u64>,
        context: &GroupContext<'_>,
    ) {
        let mut last_offered: PerPriority<JobNumber> = PerPriority::default();
        while !free.is_empty() {
            let next = |priority| self.backlog.next_untried(priority, last_offered[priority]);
            let waiting = Priority::all().filter(|&priority| next(priority).is_some()).collect();
            let Some(priority) = self.scheduler.pick(waiting) else { break };
            let (number, stamp) = next(priority).expect("the priority has a waiting job");
            last_offered[priority] = number;
            if self.drop_if_removed(stamp, context) {
                continue;
            }
            let member = match self.backlog.job(stamp).key {
                Some(key) => member_for_key(key, willing.iter().copied()),
                None => self.least_busy(free.iter().copied()),
            };
            if let Some(member) = member
                && free.contains(&member)
            {
                self.assign(stamp, member, context.now);
                if !self.workers[&member].has_room() {
                    free.remove(&member);
                }
            }
        }
    }

    /// The member that holds least. A hash breaks ties, so that idle members all get some work.
    fn least_busy(&self, members: impl Iterator<Item = u64>) -> Option<u64> {
        members.min_by_key(|member| {
            (self.workers[member].held_count(), mix(member ^ self.last_ticket))
        })
    }

    /// Gives the job with this stamp to a member, under a new ticket. In a best-effort group it is
    /// sent later, by `handle_saved`.
    fn assign(&mut self, stamp: Stamp, member: u64, now: Moment) {
        // A best-effort group never repeats a sample, so the sample is saved as done before any
        // member has it.
        let is_sent = !self.is_best_effort();
        let job = self.backlog.hold(stamp);
        self.last_ticket += 1;
        let worker = self.workers.get_mut(&member).expect("work goes only to members");
        let bytes = job.run.batch.body.len();
        worker.assign(self.last_ticket, Assignment { stamp, bytes, since: now, is_sent });
        if is_sent {
            self.responses.push((member, job.work_message(self.last_ticket)));
        } else {
            let track = job.track;
            self.backlog.acknowledge(stamp, track);
            self.needs_save = true;
        }
    }
}

/// The member that gets the samples with this key, or `None` if there are no members. By rendezvous
/// hashing, a key moves only when its member leaves, or to a member that joins.
fn member_for_key(key: u128, members: impl Iterator<Item = u64>) -> Option<u64> {
    members.max_by_key(|member| mix(mix(key as u64 ^ (key >> 64) as u64) ^ member))
}

/// Scrambles the bits of a number, as a cheap hash. It is the finaliser of SplitMix64.
fn mix(bits: u64) -> u64 {
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}
