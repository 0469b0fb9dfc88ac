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
use std::time::Duration;

use tidings_protocol::access::DEAD_LETTER_PREFIX;
use tidings_protocol::memory::{Holder, Lease, Purpose};
use tidings_protocol::planted::Bug;
use tidings_protocol::wire::{
    Gap, GapReason, GroupResponse, MemberHeartbeat, Notice, Refusal, Retry, Scope,
    SharedGroupOptions, SkipReason, Start, Subscribe, ToClient, Until, WorkOutcome, WorkRefusal,
};
use tidings_protocol::{
    Batch, Cursor, Limits, Moment, PerPriority, Priority, PriorityScheduler, Reliability, Run,
    Stamp, SubscriptionId, Timestamp,
};

use super::backlog::Backlog;
use super::context::{GroupContext, GroupOutput};
use super::dead_letter::dead_letter;
use super::failures::{FailedAttempt, Failures};
use super::job_queues::JobNumber;
use super::losses::Losses;
use super::placement::{member_for_key, mix};
use super::run_reader::RunReader;
use super::worker::{Assignment, Worker};
use crate::log::{ConsumerGroup, GroupChange};

/// The flow-control window of the group's subscription, for each priority.
const WINDOW_BYTES: u32 = 1 << 20;
/// A save takes no further dead letter once it has this many, or they are this large.
const MAX_SAVE_LETTERS: usize = 256;
const MAX_SAVE_LETTER_BYTES: usize = 256 << 10;
/// One round of giving out work looks at no more due retries once it has passed over this many.
const MAX_RETRIES_PASSED_OVER: usize = 1024;
/// While the backlog can set aside no more, the members are told so this often.
const BACKLOG_NOTICE_INTERVAL: Duration = Duration::from_secs(10);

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
    /// Whether a due retry goes before a first attempt. They take turns, so that neither starves.
    is_retrys_turn: bool,
    /// Whether the cursor has a change that should be saved at once.
    needs_save: bool,
    /// The samples whose dead letters are proposed and not yet applied.
    pending_dead_letters: Vec<Stamp>,
    /// The earliest time for the next notice that the backlog is full.
    backlog_notice_at: Moment,
    /// Responses for members, until [`take_responses`](Self::take_responses).
    responses: Vec<(u64, GroupResponse)>,
}

impl Dispatcher {
    /// Subscribes from the group's saved cursor.
    pub fn start(
        name: &str,
        group: &ConsumerGroup,
        options: &SharedGroupOptions,
        context: &mut GroupContext<'_>,
    ) -> Self {
        let id = context.next_subscription_id();
        let retries = context.retries(name);
        let redriven = Scope { patterns: vec![retries.redrive_topic(name)], ..Scope::default() };
        let mut cursor = group.cursor.clone();
        // The clocks and the id make the numbers of this dispatcher's reports unlike any other's.
        let mut losses = Losses::new(mix(mix(mix(id.0) ^ context.now.0) ^ context.time.0) >> 1);
        if let Some(span) = cursor.adapt_to_epochs(context.epochs) {
            losses.add_gap(Gap::new(GapReason::Epoch, span));
        }
        context.outputs.push(GroupOutput::Subscribe(Box::new(Subscribe {
            extra_scopes: vec![redriven],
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
            backlog: Backlog::new(cursor, Failures::new(group, retries, options), key_field),
            lease: context.memory.lease((Holder::Group(id), Purpose::ReadAhead)),
            losses,
            workers: BTreeMap::new(),
            // Tickets start from the time, which puts them above those of an earlier coordinator.
            last_ticket: context.time.0,
            scheduler: PriorityScheduler::default(),
            is_retrys_turn: true,
            needs_save: false,
            pending_dead_letters: Vec::new(),
            backlog_notice_at: Moment::default(),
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

    /// The cluster time at which the first waiting retry is due.
    pub fn next_due(&self) -> Option<Timestamp> {
        self.backlog.queues().first_due().map(|(due, _)| due)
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
        let mut reader = RunReader::new(run.clone());
        while let Some(single) = reader.next_sample() {
            self.last_ticket += 1;
            let member = match self.backlog.key_of(&single) {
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
        context: &GroupContext<'_>,
    ) {
        self.last_ticket = self.last_ticket.max(heartbeat.ticket);
        self.losses.handle_ack(heartbeat.last_losses_seen);
        let worker =
            self.workers.entry(member).or_insert_with(|| Worker::new(self.last_ticket + 1));
        // The tickets whose outcomes the member need not repeat.
        let mut settled = Vec::new();
        let mut first_progress = u64::MAX;
        for WorkOutcome { stamp, track, ticket, attempt: number, refusal } in heartbeat.outcomes {
            if let Some(refusal) = refusal {
                let attempt =
                    FailedAttempt { member, number, refused_ticket: Some(ticket), refusal };
                self.backlog.fail(stamp, track, attempt, context.time);
                if self.backlog.failures().is_saved(stamp) {
                    settled.push(ticket);
                } else {
                    worker.record_refusal(ticket, stamp);
                }
            } else {
                if group.cursor.is_done(stamp, track) {
                    settled.push(ticket);
                } else {
                    self.needs_save |= worker.record_ack(ticket, stamp, track);
                }
                self.backlog.acknowledge(stamp, track);
            }
            if let Some(held) = worker.complete(ticket) {
                first_progress = first_progress.min(ticket);
                self.backlog.release(held);
            }
        }
        for (ticket, reports) in heartbeat.still_working {
            if worker.note_still_working(ticket, reports) {
                first_progress = first_progress.min(ticket);
            }
        }
        worker.restart_timeouts(first_progress, context.now);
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

    /// Takes back the member's work through `last_ticket`. With a `failure` and its cluster time, each
    /// sample uses up an attempt.
    fn take_back(
        &mut self,
        member: u64,
        last_ticket: u64,
        failure: Option<(WorkRefusal, Timestamp)>,
    ) {
        let is_best_effort = self.is_best_effort();
        let Some(worker) = self.workers.get_mut(&member) else { return };
        while let Some(stamp) = worker.void_oldest(last_ticket) {
            if let Some((refusal, time)) = failure.clone() {
                let job = self.backlog.job(stamp);
                let attempt =
                    FailedAttempt { member, number: job.attempt, refused_ticket: None, refusal };
                self.backlog.fail(stamp, job.track, attempt, time);
            }
            self.backlog.release(stamp);
            if is_best_effort {
                self.losses.add_count(SkipReason::Unfinished, 1);
            }
        }
    }

    /// The member has timed out or lost its rights, so all that it holds has failed.
    pub fn handle_lost_member(&mut self, member: u64, time: Timestamp) {
        let failure = WorkRefusal::new("its member fell silent", Retry::HandOn);
        self.take_back(member, u64::MAX, Some((failure, time)));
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

    /// The next save to propose, with the dead letters that go in the same entry. `None` if
    /// nothing needs saving and `is_routine_save_due` says no for the present cursor. Also `None`
    /// while no member has acknowledged the report of a gap, since a cursor saved past the gap
    /// would hide it.
    pub fn next_save(
        &mut self,
        name: &str,
        group: &ConsumerGroup,
        is_routine_save_due: impl Fn(&Cursor) -> bool,
        context: &GroupContext<'_>,
    ) -> Option<(GroupChange, Vec<Batch>)> {
        let mut exhausted =
            Vec::from_iter(self.backlog.queues().exhausted().take(MAX_SAVE_LETTERS));
        exhausted.retain(|&stamp| {
            !self.drop_if_removed(stamp, context) && !self.drop_if_dead_letter(stamp)
        });
        if self.losses.has_unacknowledged_gap() {
            return None;
        }
        let mut letters = Vec::new();
        let mut bytes = 0;
        for (stamp, number) in exhausted.into_iter().zip(group.dead_letters + 1..) {
            if bytes >= MAX_SAVE_LETTER_BYTES {
                break;
            }
            let failure = self.backlog.failures().get(stamp).cloned().unwrap_or_default();
            let letter = dead_letter(name, number, self.backlog.job(stamp), &failure, context.time);
            bytes += letter.body.len();
            letters.push(letter);
            // The job is held until the letter is stored, so that its key's next sample waits.
            let track = self.backlog.hold(stamp).track;
            self.backlog.acknowledge(stamp, track);
            self.pending_dead_letters.push(stamp);
        }
        let needs_save = std::mem::take(&mut self.needs_save)
            || !letters.is_empty()
            || self.backlog.failures().has_changes();
        if !needs_save && !is_routine_save_due(self.backlog.cursor()) {
            return None;
        }
        let cursor = self.backlog.cursor().changes_since(&group.cursor);
        Some((
            GroupChange::Progress { cursor, failures: self.backlog.take_failure_changes() },
            letters,
        ))
    }

    /// Call this once a change to the group has been applied. Sends the best-effort work that
    /// waited for the saved cursor, and tells members which of their outcomes are now saved.
    pub fn handle_saved(&mut self, group: &ConsumerGroup) {
        self.backlog.handle_saved();
        for stamp in self.pending_dead_letters.drain(..) {
            self.backlog.release(stamp);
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
            let settled = worker.take_saved_outcomes(&group.cursor, self.backlog.failures());
            if !settled.is_empty() {
                self.responses.push((member, GroupResponse::Settled(settled)));
            }
        }
    }

    /// Takes back overdue work, and repeats the reports of losses and of a full backlog. Called once for
    /// each heartbeat interval.
    pub fn tick(&mut self, context: &GroupContext<'_>) {
        for member in Vec::from_iter(self.workers.keys().copied()) {
            let worker = self.workers.get_mut(&member).expect("the member was just listed");
            if let Some(last_ticket) = worker.last_overdue(self.options.ack_timeout, context.now) {
                worker.pause_until(context.now + context.config.member_timeout);
                let failure = WorkRefusal::new("it was not acknowledged in time", Retry::Backoff);
                self.take_back(member, last_ticket, Some((failure, context.time)));
            }
        }
        if let Some(waiting) = self.backlog.full_set_aside()
            && context.now >= self.backlog_notice_at
        {
            self.backlog_notice_at = context.now + BACKLOG_NOTICE_INTERVAL;
            self.broadcast(GroupResponse::Backlogged(waiting as u64));
        }
        self.report_losses();
    }

    /// Sends every member the report of gaps and skipped samples, if there is one.
    fn report_losses(&mut self) {
        if Bug::ReusedLossNumbers.is_planted() {
            self.losses.number_after(self.last_ticket);
        }
        if let Some(report) = self.losses.report() {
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

    /// Gives out as much work as members have room for.
    pub fn dispatch(&mut self, context: &mut GroupContext<'_>) {
        let id = self.subscription_id;
        self.backlog.open_jobs(|priority, bytes| {
            context.outputs.push(GroupOutput::Credit { id, priority, bytes })
        });
        self.backlog.release_due(context.time);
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
        self.dispatch_suspects(&willing, &mut free, context);
        self.dispatch_in_turn(&willing, &mut free, context);
        if self.losses.has_unreported_gap() {
            self.report_losses();
        }
    }

    /// A sample whose last attempt had no answer goes to a member only once that holds nothing else. So
    /// a sample that kills whoever gets it does not use up the attempts of samples that were queued
    /// beside it.
    fn dispatch_suspects(
        &mut self,
        willing: &[u64],
        free: &mut BTreeSet<u64>,
        context: &GroupContext<'_>,
    ) {
        for stamp in Vec::from_iter(self.backlog.queues().suspects().take(4 * willing.len())) {
            if self.drop_if_removed(stamp, context) {
                continue;
            }
            let member = self.member_for(stamp, willing, free);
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

    /// Offers each ready job once, by priority and then in order, with due retries and first attempts
    /// taking turns. A job whose member is full is passed over.
    fn dispatch_in_turn(
        &mut self,
        willing: &[u64],
        free: &mut BTreeSet<u64>,
        context: &GroupContext<'_>,
    ) {
        let mut last_untried: PerPriority<JobNumber> = PerPriority::default();
        let mut last_retry: PerPriority<JobNumber> = PerPriority::default();
        let mut retries_passed_over = 0;
        while !free.is_empty() {
            let queues = self.backlog.queues();
            let untried = |priority| queues.next_untried(priority, last_untried[priority]);
            let retry = |priority| {
                let next = queues.next_retry(priority, last_retry[priority]);
                next.filter(|_| retries_passed_over < MAX_RETRIES_PASSED_OVER)
            };
            let has_job = |&priority: &Priority| untried(priority).or(retry(priority)).is_some();
            let waiting = Priority::all().filter(has_job).collect();
            let Some(priority) = self.scheduler.pick(waiting) else { break };
            let (untried, retry) = (untried(priority), retry(priority));
            let retry = retry.filter(|_| self.is_retrys_turn || untried.is_none());
            let (number, stamp) = retry.or(untried).expect("the priority has a waiting job");
            let last_offered = if retry.is_some() { &mut last_retry } else { &mut last_untried };
            last_offered[priority] = number;
            if self.drop_if_removed(stamp, context) {
                continue;
            }
            if let Some(member) = self.member_for(stamp, willing, free)
                && free.contains(&member)
            {
                self.assign(stamp, member, context.now);
                self.is_retrys_turn = retry.is_none();
                if !self.workers[&member].has_room() {
                    free.remove(&member);
                }
            } else if retry.is_some() {
                retries_passed_over += 1;
            }
        }
    }

    /// The member that should get a job. A retry goes to another member than the one that failed, if
    /// there is one. `willing` are the members that take work, and `free` are those of them that have
    /// room now. A key's member need not be free.
    fn member_for(&self, stamp: Stamp, willing: &[u64], free: &BTreeSet<u64>) -> Option<u64> {
        let job = self.backlog.job(stamp);
        let is_eligible = |member: &u64| willing.len() == 1 || Some(*member) != job.failed_by;
        match job.key {
            Some(key) => member_for_key(key, willing.iter().copied().filter(is_eligible)),
            None => self.least_busy(free.iter().copied().filter(is_eligible)),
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
        worker.assign(
            self.last_ticket,
            Assignment { stamp, bytes, since: now, working_reports: 0, is_sent },
        );
        if is_sent {
            self.responses.push((member, job.work_message(self.last_ticket)));
        } else {
            let track = job.track;
            self.backlog.acknowledge(stamp, track);
            self.needs_save = true;
        }
    }
}
