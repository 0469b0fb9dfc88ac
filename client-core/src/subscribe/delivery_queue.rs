//! The last stage of a subscription: which received sample the application gets next, and when.
//!
//! An `Inbox` pushes the broker's runs of samples here. The options that depend on when the
//! application takes a sample are applied as it leaves: expiry, freshness, conflation, deadlines
//! and the latency budget. Every sample that is skipped is counted in an event.
//!
//! Flow control works by credit. The broker may send only a window of bytes ahead at each priority.
//! Bytes that leave a queue here become credit, which the inbox sends to the broker to let it send as
//! many more.

use std::collections::VecDeque;
use std::time::Duration;

use tidings_protocol::wire::SkipReason;
use tidings_protocol::{
    AckTracker, Moment, PerPriority, Priority, PriorityScheduler, PrioritySet, Requested, Run,
    Timestamp,
};

use super::conflation::Conflation;
use super::deadlines::TopicDeadlines;
use super::latency_budget::LatencyBudget;
use crate::error::Error;
use crate::event::{Event, EventQueue};
use crate::sample::{Delivered, ReceivedSample};

/// Conflation is constant and expected, so its count is reported no more often than this.
const CONFLATION_REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Reads the client's own clock and the cluster time. It is called only when the time matters.
pub type Clocks<'a> = &'a dyn Fn() -> (Moment, Timestamp);

/// A run of samples, and how far the application has read in it.
#[derive(Debug)]
struct QueuedRun {
    run: Run,
    /// The index of the run's next sample, and the byte at which it starts in the batch's body.
    next_index: u32,
    next_offset: usize,
}

/// The samples that one subscription has received and the application has not yet taken.
#[derive(Debug)]
pub struct DeliveryQueue {
    qos: Requested,
    max_unacked: usize,
    /// Each queue is bounded by the window, and by as much again of best-effort samples.
    queues: PerPriority<VecDeque<QueuedRun>>,
    queued_bytes: usize,
    /// The priorities whose queues are not empty.
    backlogged: PrioritySet,
    scheduler: PriorityScheduler,
    /// The bytes that have left each queue since the broker was last given credit.
    credit: PerPriority<u32>,
    /// The largest entry of `credit`.
    largest_credit: u32,
    conflation: Option<Box<Conflation>>,
    /// How many samples have been conflated away since that was last reported.
    unreported_conflated: u64,
    report_conflated_at: Moment,
    deadlines: Option<Box<TopicDeadlines>>,
    latency_budget: Option<Box<LatencyBudget>>,
    /// Samples published before this are history, to which the latency budget does not apply.
    live_from: Timestamp,
}

impl DeliveryQueue {
    pub fn new(qos: Requested, max_unacked: usize) -> Self {
        Self {
            qos,
            max_unacked,
            queues: PerPriority::default(),
            queued_bytes: 0,
            backlogged: PrioritySet::default(),
            scheduler: PriorityScheduler::default(),
            credit: PerPriority::default(),
            largest_credit: 0,
            conflation: qos.conflates().then(|| Conflation::new(qos.min_interval).into()),
            unreported_conflated: 0,
            report_conflated_at: Moment(0),
            deadlines: qos.deadline.map(TopicDeadlines::new).map(Box::new),
            latency_budget: qos.latency_budget.map(LatencyBudget::new).map(Box::new),
            live_from: Timestamp::START,
        }
    }

    /// Applies the latency budget only to samples that are published from `time` on.
    pub fn set_live_from(&mut self, time: Timestamp) {
        self.live_from = time;
    }

    pub fn push(&mut self, priority: Priority, run: Run) {
        self.queued_bytes += run.cost() as usize;
        let queue = &mut self.queues[priority];
        if queue.is_empty() {
            // Most subscriptions never hold more than one run, so allocate for just one.
            queue.reserve_exact(1);
        }
        queue.push_back(QueuedRun { run, next_index: 0, next_offset: 0 });
        self.backlogged.set(priority, true);
    }

    /// Counts `bytes` of the broker's window as free again.
    pub fn add_credit(&mut self, priority: Priority, bytes: u32) {
        self.credit[priority] = self.credit[priority].saturating_add(bytes);
        self.largest_credit = self.largest_credit.max(self.credit[priority]);
    }

    /// The most bytes that have been freed at any one priority, and not yet reported to the broker.
    pub fn largest_credit(&self) -> u32 {
        self.largest_credit
    }

    /// The bytes freed at each priority since the last call, for the caller to report to the broker.
    pub fn take_credit(&mut self) -> PerPriority<u32> {
        self.largest_credit = 0;
        std::mem::take(&mut self.credit)
    }

    pub fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    /// How much of each priority's window is taken, which a new broker must be told.
    pub fn queued_bytes_by_priority(&self) -> PerPriority<u32> {
        let bytes =
            |queue: &VecDeque<QueuedRun>| queue.iter().map(|queued| queued.run.cost()).sum();
        PerPriority(self.queues.0.each_ref().map(bytes))
    }

    /// Whether delivery must wait because too many samples are unacknowledged.
    pub fn is_paused(&self, acks: &AckTracker) -> bool {
        acks.open_count() >= self.max_unacked
    }

    pub fn is_empty(&self) -> bool {
        self.backlogged.is_empty() && self.conflation.as_deref().is_none_or(Conflation::is_empty)
    }

    /// Whether a queued sample is stamped at or before `time`.
    pub fn has_sample_through(&self, time: Timestamp) -> bool {
        let runs = self.backlogged.iter().flat_map(|priority| &self.queues[priority]);
        let mut stamps = runs.filter_map(|queued| queued.run.stamp_of(queued.next_index));
        stamps.any(|stamp| stamp.time() <= time)
    }

    /// Queues an event for the conflated samples that have not been reported, if there are any.
    pub fn report_conflated(&mut self, events: &mut EventQueue) {
        let count = std::mem::take(&mut self.unreported_conflated);
        if count > 0 {
            events.push(Event::Skipped { reason: SkipReason::Conflated, count });
        }
    }

    /// When there will be a sample or an event to deliver though nothing arrives.
    pub fn deadline(&self) -> Moment {
        let mut deadline = self.conflation.as_deref().map_or(Moment::NEVER, Conflation::deadline);
        if self.unreported_conflated > 0 {
            deadline = deadline.min(self.report_conflated_at);
        }
        if let Some(deadlines) = &self.deadlines {
            deadline = deadline.min(deadlines.deadline(self.backlogged));
        }
        deadline
    }

    /// The next sample to deliver. `None` if there is none, or if an event must go first.
    pub fn next(
        &mut self,
        acks: &mut AckTracker,
        events: &mut EventQueue,
        clocks: Clocks<'_>,
    ) -> Result<Option<Delivered>, Error> {
        if self.report_missed_deadline(events, clocks) {
            return Ok(None);
        }
        while let Some(sample) = self.next_candidate(acks, events, clocks)? {
            let can_be_too_old = sample.can_expire || self.qos.freshness.is_some();
            if !can_be_too_old && self.conflation.is_none() && self.latency_budget.is_none() {
                // The common case reads no clock.
                return Ok(Some(Delivered::new(sample, acks)));
            }
            let (now, time) = clocks();
            if let Some(reason) = sample.skip_reason(&self.qos, time) {
                sample.mark_skipped(acks);
                events.push(Event::Skipped { reason, count: 1 });
                continue;
            }
            if let Some(conflation) = &mut self.conflation {
                conflation.note_delivered(&sample, now);
            }
            if let Some(budget) = &mut self.latency_budget
                && sample.origin >= self.live_from
                && let Some(event) = budget.record(time - sample.origin, now)
            {
                events.push(event);
            }
            return Ok(Some(Delivered::new(sample, acks)));
        }
        self.report_missed_deadline(events, clocks);
        Ok(None)
    }

    /// Queues an event for one overdue topic, unless other events wait. Returns whether it did.
    fn report_missed_deadline(&mut self, events: &mut EventQueue, clocks: Clocks<'_>) -> bool {
        if let Some(deadlines) = &mut self.deadlines
            && events.is_empty()
            && let Some(event) = deadlines.poll_missed(self.backlogged, clocks().0)
        {
            events.push(event);
            return true;
        }
        false
    }

    /// The next sample that is neither a repeat nor conflated away. It may yet be too old. Under
    /// conflation, everything that is queued passes through the conflation first.
    fn next_candidate(
        &mut self,
        acks: &mut AckTracker,
        events: &mut EventQueue,
        clocks: Clocks<'_>,
    ) -> Result<Option<ReceivedSample>, Error> {
        while !self.is_paused(acks)
            && !events.is_half_full()
            && !self.conflation.as_deref().is_some_and(Conflation::is_full)
            && let Some(priority) = self.scheduler.pick(self.backlogged)
        {
            let sample = self.dequeue(priority)?;
            if let Some(stamp) = sample.stamp
                && !acks.open_sample(stamp, sample.track)
            {
                // The cursor already covers this sample.
                continue;
            }
            if let Some(deadlines) = &mut self.deadlines
                && let Some(resumed) =
                    deadlines.note_sample(sample.record().topic, priority, clocks().0)?
            {
                events.push(resumed);
            }
            let Some(conflation) = &mut self.conflation else { return Ok(Some(sample)) };
            if let Some(superseded) = conflation.offer(sample) {
                superseded.mark_skipped(acks);
                self.unreported_conflated += 1;
            }
        }
        let Some(conflation) = &mut self.conflation else { return Ok(None) };
        let (now, _) = clocks();
        let next = conflation.take(now);
        if self.unreported_conflated > 0 && now >= self.report_conflated_at {
            self.report_conflated_at = now + CONFLATION_REPORT_INTERVAL;
            self.report_conflated(events);
        }
        Ok(next)
    }

    /// Decodes the next sample of a priority whose queue is not empty. After a run's last sample, the
    /// run's bytes become credit.
    fn dequeue(&mut self, priority: Priority) -> Result<ReceivedSample, Error> {
        let QueuedRun { run, next_index, next_offset } =
            self.queues[priority].front_mut().expect("a backlogged priority has a run");
        let sample = ReceivedSample::decode(run, *next_index, *next_offset, &self.qos)?;
        *next_index += 1;
        *next_offset += sample.encoded.len();
        if *next_index == run.len() {
            let cost = run.cost();
            self.queues[priority].pop_front();
            self.queued_bytes -= cost as usize;
            self.backlogged.set(priority, !self.queues[priority].is_empty());
            self.add_credit(priority, cost);
        }
        Ok(sample)
    }
}
