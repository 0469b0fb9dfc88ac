//! The state of a member of a shared group: the samples it has been assigned, and their outcomes.
//!
//! The group coordinator assigns samples one at a time, each under a rising ticket. A stored sample
//! is first queued, then in progress in the application, and then has an outcome, which heartbeats
//! repeat until the coordinator reports it as settled. A `GroupMember` owns the [`GroupWorker`].
//!
//! A ticket is the number of one assignment. An outcome is the application's acknowledgement or refusal
//! of the sample, and it is settled once the coordinator has saved it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use tidings_protocol::wire::{
    Loss, MemberHeartbeat, Retry, SharedGroupOptions, SkipReason, WorkOutcome, WorkRefusal,
};
use tidings_protocol::{
    Cursor, Order, PerPriority, PriorityScheduler, Reliability, Requested, Run, Stamp, Track,
};

use crate::error::Error;
use crate::event::{Event, EventQueue};
use crate::sample::{Delivered, MemberRole, ReceivedSample};
use crate::subscribe::Clocks;

/// Best-effort samples are dropped, with a count, while this many bytes of them are queued.
const MAX_BEST_EFFORT_BYTES: usize = 4 << 20;
/// The memory that a queued sample is taken to occupy besides its record.
const SAMPLE_OVERHEAD_BYTES: usize = 256;
/// The worker asks for no more samples while this many outcomes are unsettled.
const MAX_UNSETTLED_OUTCOMES: usize = SharedGroupOptions::MAX_IN_FLIGHT as usize;
const MAX_OUTCOMES_PER_HEARTBEAT: usize = 2 * MAX_UNSETTLED_OUTCOMES;

/// A sample that the coordinator has given to this member, with the assignment's ticket and the number
/// of this attempt at the sample, from 1.
#[derive(Debug)]
struct Assignment {
    sample: ReceivedSample,
    ticket: u64,
    attempt: u32,
}

/// One member's share of a shared group's work.
#[derive(Debug)]
pub struct GroupWorker {
    qos: Requested,
    /// Whether the group has a key, without which it keeps no order.
    has_key: bool,
    /// How many stored samples the application takes at once.
    capacity: u32,
    cursor_at_join: Arc<Cursor>,
    /// The samples that wait for the application. They are bounded, since the coordinator assigns no
    /// more stored samples than the worker has capacity for.
    queues: PerPriority<VecDeque<Assignment>>,
    best_effort_bytes: usize,
    scheduler: PriorityScheduler,
    /// The tickets of the stored samples that are queued, or were returned unstarted.
    queued_tickets: BTreeSet<u64>,
    /// The stored samples that the application has been given and has not finished, by ticket. Each
    /// has the number of its attempt.
    in_progress: BTreeMap<u64, (Stamp, Track, u32)>,
    /// For those of them of which the application has said that it is still working, how often it has.
    still_working: BTreeMap<u64, u64>,
    /// The outcomes that the coordinator has not yet reported as settled, by ticket.
    outcomes: BTreeMap<u64, WorkOutcome>,
    /// The tickets whose outcomes are new since the last heartbeat.
    unsent_tickets: Vec<u64>,
    highest_ticket: u64,
    /// Samples with a lower ticket have been reassigned to other members.
    revoked_below: u64,
    /// The number of the coordinator's last `Losses` message, which lists gaps and skipped samples. A
    /// repeat of the message is recognised by it.
    last_losses_number: u64,
    /// Whether a `Losses` message has come that no heartbeat has acknowledged yet.
    owes_losses_ack: bool,
    /// Whether the application is waiting for a sample.
    is_waiting: bool,
    /// True if a sample was reassigned while the application was busy with it, and the application
    /// has done nothing since. The worker then reports no capacity.
    is_stuck: bool,
    /// The capacity that the last heartbeat gave the coordinator.
    reported_capacity: u32,
}

impl GroupWorker {
    pub fn new(qos: Requested, has_key: bool, capacity: u32, cursor: Cursor) -> Self {
        Self {
            qos,
            has_key,
            capacity,
            cursor_at_join: cursor.into(),
            queues: PerPriority::default(),
            best_effort_bytes: 0,
            scheduler: PriorityScheduler::default(),
            queued_tickets: BTreeSet::new(),
            in_progress: BTreeMap::new(),
            still_working: BTreeMap::new(),
            outcomes: BTreeMap::new(),
            unsent_tickets: Vec::new(),
            highest_ticket: 0,
            revoked_below: 0,
            last_losses_number: 0,
            owes_losses_ack: false,
            is_waiting: false,
            is_stuck: false,
            reported_capacity: 0,
        }
    }

    /// Queues a sample that the coordinator has assigned, unless it is a repeat or already revoked.
    pub fn handle_work(
        &mut self,
        run: &Run,
        ticket: u64,
        attempt: u32,
        events: &mut EventQueue,
    ) -> Result<(), Error> {
        let lanes = self.cursor_at_join.position.lanes();
        if run.len() != 1 || run.stamp.is_some_and(|stamp| stamp.lane().0 >= lanes) {
            return Err(Error::Failed("the broker sent a malformed sample".into()));
        }
        let mut sample = ReceivedSample::decode(run, 0, 0, &self.qos)?;
        if !self.has_key {
            sample.order = Order::None;
        }
        sample.reliability = sample.reliability.min(Reliability::AtLeastOnce);
        self.highest_ticket = self.highest_ticket.max(ticket);
        if sample.stamp.is_some() {
            let is_repeat = self.queued_tickets.contains(&ticket)
                || self.in_progress.contains_key(&ticket)
                || self.outcomes.contains_key(&ticket);
            if is_repeat || ticket < self.revoked_below {
                return Ok(());
            }
            self.queued_tickets.insert(ticket);
        } else if self.best_effort_bytes >= MAX_BEST_EFFORT_BYTES {
            events.push(Event::Skipped { reason: SkipReason::QueueFull, count: 1 });
            return Ok(());
        } else {
            self.best_effort_bytes += memory_bytes(&sample);
        }
        self.queues[sample.track.priority()].push_back(Assignment { sample, ticket, attempt });
        Ok(())
    }

    /// Forgets the stored samples with tickets below `ticket`, which other members now have.
    pub fn revoke_below(&mut self, ticket: u64) {
        if ticket <= self.revoked_below {
            return;
        }
        self.revoked_below = ticket;
        self.highest_ticket = self.highest_ticket.max(ticket);
        for queue in &mut self.queues.0 {
            queue.retain(|queued| queued.ticket >= ticket || queued.sample.stamp.is_none());
        }
        self.queued_tickets = self.queued_tickets.split_off(&ticket);
        let kept = self.in_progress.split_off(&ticket);
        let revoked = std::mem::replace(&mut self.in_progress, kept);
        if !revoked.is_empty() && !self.is_waiting {
            self.is_stuck = true;
        }
    }

    /// True once the coordinator counts this member and the group is reading, so that the member will
    /// get its share of what is published. The coordinator shows that by sending a ticket above 0.
    pub fn is_admitted(&self) -> bool {
        self.highest_ticket > 0
    }

    /// Stops repeating the outcomes that the coordinator has recorded.
    pub fn handle_settled(&mut self, tickets: &[u64]) {
        for ticket in tickets {
            self.outcomes.remove(ticket);
        }
    }

    /// Tells the application what the group has missed. The coordinator repeats the message until a
    /// heartbeat echoes its `number`.
    pub fn handle_losses(&mut self, number: u64, losses: Vec<Loss>, events: &mut EventQueue) {
        self.owes_losses_ack = true;
        if number == self.last_losses_number {
            return;
        }
        self.last_losses_number = number;
        for loss in losses {
            events.push(match loss {
                Loss::Gap(gap) => Event::Gap(gap),
                Loss::Skipped(reason, count) => Event::Skipped { reason, count },
            });
        }
    }

    /// The next sample for the application. Samples that are too old are acknowledged and counted
    /// in `events` instead.
    pub fn next(&mut self, clocks: Clocks<'_>, events: &mut EventQueue) -> Option<Delivered> {
        self.is_stuck = false;
        self.is_waiting = true;
        while let Some(priority) =
            self.scheduler.pick(self.queues.keys_where(|queue| !queue.is_empty()))
        {
            let Assignment { sample, ticket, attempt } = self.queues[priority].pop_front()?;
            match sample.stamp {
                Some(stamp) => {
                    self.queued_tickets.remove(&ticket);
                    self.in_progress.insert(ticket, (stamp, sample.track, attempt));
                }
                None => self.best_effort_bytes -= memory_bytes(&sample),
            }
            let (_, time) = clocks();
            let Some(reason) = sample.skip_reason(&self.qos, time) else {
                self.is_waiting = false;
                let role = MemberRole::Worker { ticket, attempt };
                return Some(Delivered::in_shared_group(sample, self.cursor_at_join.clone(), role));
            };
            if let Some(stamp) = sample.stamp {
                self.record_outcome(WorkOutcome {
                    stamp,
                    track: sample.track,
                    ticket,
                    attempt,
                    refusal: None,
                });
            }
            events.push(Event::Skipped { reason, count: 1 });
        }
        None
    }

    /// Records a sample's outcome for the next heartbeat. The first outcome of a ticket stands for
    /// as long as it is unsettled.
    pub fn record_outcome(&mut self, outcome: WorkOutcome) {
        self.in_progress.remove(&outcome.ticket);
        self.is_stuck = false;
        self.unsent_tickets.push(outcome.ticket);
        self.outcomes.entry(outcome.ticket).or_insert(outcome);
    }

    /// Has heartbeats ask that the ack timeout of this ticket be restarted. Fails unless the sample is
    /// in progress.
    pub fn still_working(&mut self, ticket: u64) -> Result<(), Error> {
        if self.in_progress.contains_key(&ticket) {
            *self.still_working.entry(ticket).or_default() += 1;
            Ok(())
        } else if ticket < self.revoked_below {
            Err(Error::Refused(
                "the group has taken the sample back, so another member may be working on it"
                    .into(),
            ))
        } else {
            Err(Error::Invalid("the sample has been acknowledged or refused already".into()))
        }
    }

    /// Notes that the application never began a sample, so leaving costs that sample no attempt.
    pub fn return_unstarted(&mut self, ticket: u64) {
        if self.in_progress.remove(&ticket).is_some() {
            self.queued_tickets.insert(ticket);
        }
    }

    /// Refuses every sample in progress as the member leaves, so that each uses up an attempt.
    pub fn refuse_in_progress(&mut self) {
        for (ticket, (stamp, track, attempt)) in std::mem::take(&mut self.in_progress) {
            let reason = "its member left without acknowledging it";
            let refusal = Some(WorkRefusal::new(reason, Retry::HandOn));
            self.record_outcome(WorkOutcome { stamp, track, ticket, attempt, refusal });
        }
    }

    /// Whether the outcome that was recorded for `ticket` no longer awaits the coordinator's
    /// confirmation.
    pub fn is_settled(&self, ticket: u64) -> bool {
        !self.outcomes.contains_key(&ticket)
    }

    pub fn is_all_settled(&self) -> bool {
        self.outcomes.is_empty()
    }

    /// The capacity to report, which is 0 while the worker should be assigned nothing more.
    fn present_capacity(&self) -> u32 {
        if self.is_stuck || self.outcomes.len() >= MAX_UNSETTLED_OUTCOMES {
            0
        } else {
            self.capacity
        }
    }

    /// The approximate memory of the queued samples. It is summed on each call, since the queues are
    /// short.
    pub fn queued_bytes(&self) -> usize {
        self.queues.0.iter().flatten().map(|queued| memory_bytes(&queued.sample)).sum()
    }

    /// Whether the worker has something to say that should not wait for the next regular heartbeat.
    pub fn has_outgoing(&self) -> bool {
        self.owes_losses_ack
            || !self.unsent_tickets.is_empty()
            || self.present_capacity() != self.reported_capacity
    }

    /// Writes the worker's part of a heartbeat: its capacity and its outcomes. All unsettled outcomes
    /// are included if `repeat_all` is set, and otherwise only those not yet sent.
    pub fn fill_heartbeat(&mut self, heartbeat: &mut MemberHeartbeat, repeat_all: bool) {
        let unsent_tickets = std::mem::take(&mut self.unsent_tickets);
        heartbeat.outcomes = if repeat_all {
            self.outcomes.values().take(MAX_OUTCOMES_PER_HEARTBEAT).cloned().collect()
        } else {
            let unsent = unsent_tickets.iter().filter_map(|ticket| self.outcomes.get(ticket));
            unsent.take(MAX_OUTCOMES_PER_HEARTBEAT).cloned().collect()
        };
        self.still_working.retain(|ticket, _| self.in_progress.contains_key(ticket));
        heartbeat.still_working = Vec::from_iter(self.still_working.clone());
        self.reported_capacity = self.present_capacity();
        self.owes_losses_ack = false;
        heartbeat.max_in_flight = self.reported_capacity;
        heartbeat.ticket = self.highest_ticket;
        heartbeat.last_losses_seen = self.last_losses_number;
    }
}

fn memory_bytes(sample: &ReceivedSample) -> usize {
    SAMPLE_OVERHEAD_BYTES + sample.encoded.len()
}
