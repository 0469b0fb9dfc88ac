//! The queues in which a shared group's jobs wait to be given out. The `Backlog` owns them, and its
//! bounds on jobs bound them.

use std::collections::BTreeMap;
use std::ops::Bound;

use tidings_protocol::{PerPriority, Priority, Stamp, Timestamp};

/// Jobs are numbered from 1 as they are opened, and each queue is in that order.
pub type JobNumber = u64;

/// One of the queues.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Queue {
    /// The jobs that are ready for a first attempt.
    Untried(Priority),
    /// The jobs that were refused, and are due for another attempt.
    Retries(Priority),
    /// The jobs whose last attempt had no answer, and which are due for another.
    Suspects,
    /// The jobs whose next attempt is due at this cluster time.
    Due(Timestamp),
    /// The jobs that wait to become dead letters.
    Exhausted,
}

/// The stamps of the jobs in each [`Queue`].
#[derive(Debug, Default)]
pub struct JobQueues {
    untried: PerPriority<BTreeMap<JobNumber, Stamp>>,
    retries: PerPriority<BTreeMap<JobNumber, Stamp>>,
    suspects: BTreeMap<JobNumber, Stamp>,
    by_due_time: BTreeMap<(Timestamp, JobNumber), Stamp>,
    exhausted: BTreeMap<JobNumber, Stamp>,
}

impl JobQueues {
    pub fn insert(&mut self, queue: Queue, number: JobNumber, stamp: Stamp) {
        match queue {
            Queue::Untried(priority) => self.untried[priority].insert(number, stamp),
            Queue::Retries(priority) => self.retries[priority].insert(number, stamp),
            Queue::Suspects => self.suspects.insert(number, stamp),
            Queue::Due(time) => self.by_due_time.insert((time, number), stamp),
            Queue::Exhausted => self.exhausted.insert(number, stamp),
        };
    }

    pub fn remove(&mut self, queue: Queue, number: JobNumber) {
        match queue {
            Queue::Untried(priority) => self.untried[priority].remove(&number),
            Queue::Retries(priority) => self.retries[priority].remove(&number),
            Queue::Suspects => self.suspects.remove(&number),
            Queue::Due(time) => self.by_due_time.remove(&(time, number)),
            Queue::Exhausted => self.exhausted.remove(&number),
        };
    }

    /// The first untried job of this priority that is numbered above `after`.
    pub fn next_untried(&self, priority: Priority, after: JobNumber) -> Option<(JobNumber, Stamp)> {
        first_after(&self.untried[priority], after)
    }

    /// The first refused job of this priority that is due and is numbered above `after`.
    pub fn next_retry(&self, priority: Priority, after: JobNumber) -> Option<(JobNumber, Stamp)> {
        first_after(&self.retries[priority], after)
    }

    pub fn suspects(&self) -> impl Iterator<Item = Stamp> {
        self.suspects.values().copied()
    }

    pub fn exhausted(&self) -> impl Iterator<Item = Stamp> {
        self.exhausted.values().copied()
    }

    /// The waiting job that is due first, and when.
    pub fn first_due(&self) -> Option<(Timestamp, Stamp)> {
        self.by_due_time.first_key_value().map(|(&(time, _), &stamp)| (time, stamp))
    }
}

fn first_after(queue: &BTreeMap<JobNumber, Stamp>, after: JobNumber) -> Option<(JobNumber, Stamp)> {
    if queue.is_empty() {
        return None;
    }
    let mut later = queue.range((Bound::Excluded(after), Bound::Unbounded));
    later.next().map(|(&number, &stamp)| (number, stamp))
}
