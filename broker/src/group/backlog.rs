//! The samples that a shared group has read and not yet finished, and the cursor that passes the
//! finished ones.
//!
//! A run that the dispatcher receives is opened into one *job* for each sample. A job is then in
//! one place: behind an earlier job of its key, in one of the [`JobQueues`], or held. It is closed
//! once it is acknowledged and nobody holds it.
//!
//! A job that has failed is *set aside* until it is closed, and so are the jobs behind it in its key.
//! Those have bounds of their own, so that they do not keep the group from reading other samples.

use std::collections::{BTreeMap, VecDeque};

use tidings_filter::KeyField;
use tidings_protocol::planted::Bug;
use tidings_protocol::wire::GroupResponse;
use tidings_protocol::{
    AckTracker, Cursor, Order, PerPriority, Position, Priority, PriorityScheduler, PrioritySet,
    PublisherId, Run, Stamp, Timestamp, Track,
};

use super::failures::{FailedAttempt, Failures};
use super::job_queues::{JobNumber, JobQueues, Queue};
use super::run_reader::RunReader;
use crate::log::Failure;

/// No more runs are opened while this many jobs are not set aside.
const MAX_JOBS: usize = 8192;
/// No more runs are opened while the samples of those jobs take this much.
const MAX_JOB_BYTES: usize = 16 << 20;
/// No more runs are opened while this many jobs are set aside. The members are told.
const MAX_SET_ASIDE: usize = 200_000;
/// The same holds while the samples of those jobs take this much.
const MAX_SET_ASIDE_BYTES: usize = 128 << 20;
/// The approximate memory that a job takes besides its sample.
const JOB_OVERHEAD_BYTES: usize = 400;
/// The approximate memory that the record of a failure takes.
const FAILURE_BYTES: usize = 150;

/// One stored sample that some member must process.
#[derive(Debug)]
pub struct Job {
    /// A run of just this sample.
    pub run: Run,
    pub track: Track,
    /// The hash of the sample's key, if the group has a key.
    pub key: Option<u128>,
    number: JobNumber,
    /// The number of the attempt for which the job was last given out.
    pub attempt: u32,
    /// The member whose attempt failed last.
    pub failed_by: Option<u64>,
    place: Place,
    is_set_aside: bool,
}

/// Where a job is.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    BehindKey,
    Queued(Queue),
    /// The job is given out: to a member, or to be stored as a dead letter.
    Held,
}

impl Job {
    /// The message that gives the job to a member. The member quotes `ticket` when it reports the
    /// outcome.
    pub fn work_message(&self, ticket: u64) -> GroupResponse {
        GroupResponse::Work { run: self.run.clone(), ticket, attempt: self.attempt }
    }

    pub fn stamp(&self) -> Stamp {
        self.run.stamp_of(0).expect("a job's sample is stored")
    }
}

/// A shared group's unfinished samples. A job's *key* is the value of the group's key field, and
/// the jobs of one key are done in order.
#[derive(Debug)]
pub struct Backlog {
    acks: AckTracker,
    order: Order,
    key_field: Option<KeyField>,
    /// The runs that wait to become jobs. The flow-control window of the group's subscription
    /// bounds them.
    unopened: PerPriority<VecDeque<RunReader>>,
    unopened_bytes: usize,
    scheduler: PriorityScheduler,
    /// Boxed, since a tree whose keys come in order is half empty.
    jobs: BTreeMap<Stamp, Box<Job>>,
    job_bytes: usize,
    /// How many of the jobs are set aside, and the size of their samples.
    set_aside_count: usize,
    set_aside_bytes: usize,
    last_job_number: JobNumber,
    /// Each key's jobs in order. Only the first may be given out.
    by_key: BTreeMap<u128, VecDeque<Stamp>>,
    queues: JobQueues,
    failures: Failures,
}

impl Backlog {
    /// An empty backlog that goes on from a saved cursor and its saved failures.
    pub fn new(cursor: Cursor, failures: Failures, key_field: Option<KeyField>) -> Self {
        Self {
            order: cursor.order,
            acks: AckTracker::new(cursor),
            key_field,
            unopened: PerPriority::default(),
            unopened_bytes: 0,
            scheduler: PriorityScheduler::default(),
            jobs: BTreeMap::new(),
            job_bytes: 0,
            set_aside_count: 0,
            set_aside_bytes: 0,
            last_job_number: 0,
            by_key: BTreeMap::new(),
            queues: JobQueues::default(),
            failures,
        }
    }

    /// The approximate memory that the backlog takes.
    pub fn memory_bytes(&self) -> usize {
        let overhead = JOB_OVERHEAD_BYTES * self.jobs.len() + FAILURE_BYTES * self.failures.count();
        self.unopened_bytes + self.job_bytes + overhead
    }

    /// The cursor that has passed every acknowledged sample.
    pub fn cursor(&self) -> &Cursor {
        self.acks.executed()
    }

    pub fn queues(&self) -> &JobQueues {
        &self.queues
    }

    pub fn failures(&self) -> &Failures {
        &self.failures
    }

    /// The changes of failures to save with the cursor.
    pub fn take_failure_changes(&mut self) -> Vec<(Stamp, Option<Failure>)> {
        self.failures.take_changes(&self.acks.executed().position)
    }

    /// The last changes that were taken have been saved.
    pub fn handle_saved(&mut self) {
        self.failures.handle_saved();
    }

    /// How many jobs are set aside, if they have reached their bounds and so stop all reading.
    pub fn full_set_aside(&self) -> Option<usize> {
        let is_full =
            self.set_aside_count >= MAX_SET_ASIDE || self.set_aside_bytes >= MAX_SET_ASIDE_BYTES;
        is_full.then_some(self.set_aside_count)
    }

    /// The job with this stamp, which must be open.
    pub fn job(&self, stamp: Stamp) -> &Job {
        &self.jobs[&stamp]
    }

    /// Takes a run of stored samples, whose last has the stamp `last`.
    pub fn receive(&mut self, run: Run, last: Stamp) {
        let track = Track::of(run.batch.flow, self.order);
        self.acks.receive(last, track, run.len());
        self.unopened_bytes += run.cost() as usize;
        self.unopened[track.priority()].push_back(RunReader::new(run));
    }

    /// The subscription has been sent everything that it wants through `position`.
    pub fn handle_progress(&mut self, position: &Position) {
        self.acks.advance(position);
    }

    /// The hash of the key of a run's single sample, if the group has a key.
    pub fn key_of(&self, single: &Run) -> Option<u128> {
        let field = self.key_field.as_ref()?;
        let (record, _) = single.batch.records().next()?;
        let key = field.key_of(&single.batch.filter_input(record)).unwrap_or_default();
        Some(PublisherId::named(&key).0)
    }

    /// Turns waiting runs into jobs while there is room. For each run that is used up, calls
    /// `credit` with its priority and the bytes to give back to the subscription's flow-control
    /// window.
    pub fn open_jobs(&mut self, mut credit: impl FnMut(Priority, u32)) {
        while let Some(priority) = self.scheduler.pick(self.priorities_to_open()) {
            let front = &mut self.unopened[priority][0];
            let single = front.next_sample().expect("a run has the samples that it counts");
            if front.is_used_up() {
                credit(priority, front.cost());
                self.unopened_bytes -= front.cost() as usize;
                self.unopened[priority].pop_front();
            }
            self.open_job(single);
        }
    }

    /// The priorities that have unopened runs and room for another job. A priority with no job
    /// ready for a first attempt may fill the backlog to twice its bounds, so that it is not shut
    /// out by the jobs of another priority.
    fn priorities_to_open(&self) -> PrioritySet {
        let has_room = |&priority: &Priority| {
            let scale = if self.queues.next_untried(priority, 0).is_none() { 2 } else { 1 };
            self.jobs.len() - self.set_aside_count < scale * MAX_JOBS
                && self.job_bytes - self.set_aside_bytes < scale * MAX_JOB_BYTES
                && self.full_set_aside().is_none()
        };
        self.unopened.keys_where(|runs| !runs.is_empty()).iter().filter(has_room).collect()
    }

    /// Makes a job of a single sample, unless that was acknowledged before it was read.
    fn open_job(&mut self, run: Run) {
        let stamp = run.stamp_of(0).expect("the backlog receives only stored samples");
        let track = Track::of(run.batch.flow, self.order);
        if !self.acks.open_sample(stamp, track) {
            self.failures.forget(stamp);
            return;
        }
        self.last_job_number += 1;
        self.job_bytes += run.batch.body.len();
        let key = self.key_of(&run);
        let job = Job {
            run,
            track,
            key,
            number: self.last_job_number,
            attempt: 0,
            failed_by: None,
            place: Place::BehindKey,
            is_set_aside: false,
        };
        self.jobs.insert(stamp, Box::new(job));
        let mut previous = None;
        if let Some(key) = key
            && !Bug::NoKeyOrder.is_planted()
        {
            let queue = self.by_key.entry(key).or_default();
            previous = queue.back().copied();
            queue.push_back(stamp);
        }
        let is_held_up =
            self.set_aside_count > 0 && previous.is_some_and(|last| self.jobs[&last].is_set_aside);
        if is_held_up || self.failures.get(stamp).is_some() {
            self.set_aside(stamp);
        }
        if previous.is_none() {
            self.enqueue(stamp);
        }
    }

    fn set_aside(&mut self, stamp: Stamp) {
        let job = self.jobs.get_mut(&stamp).expect("only an open job is set aside");
        if !std::mem::replace(&mut job.is_set_aside, true) {
            self.set_aside_count += 1;
            self.set_aside_bytes += job.run.batch.body.len();
        }
    }

    /// Moves an open job, out of any queue that it is in.
    fn move_to(&mut self, stamp: Stamp, place: Place) -> &mut Job {
        let job = self.jobs.get_mut(&stamp).expect("only an open job is moved");
        if let Place::Queued(old) = std::mem::replace(&mut job.place, place) {
            self.queues.remove(old, job.number);
        }
        if let Place::Queued(new) = place {
            self.queues.insert(new, job.number, stamp);
        }
        job
    }

    /// Puts a job that is first of its key in the queue that suits its failures.
    fn enqueue(&mut self, stamp: Stamp) {
        let queue = match self.failures.get(stamp) {
            None => Queue::Untried(self.jobs[&stamp].track.priority()),
            Some(failure) if self.failures.is_final(failure) => Queue::Exhausted,
            Some(failure) => Queue::Due(failure.due),
        };
        self.move_to(stamp, Place::Queued(queue));
    }

    /// Makes the jobs ready whose next attempt is due at cluster time `time`.
    pub fn release_due(&mut self, time: Timestamp) {
        while let Some((due, stamp)) = self.queues.first_due()
            && due <= time
        {
            let queue = match self.failures.get(stamp) {
                Some(failure) if failure.is_suspect => Queue::Suspects,
                _ => Queue::Retries(self.jobs[&stamp].track.priority()),
            };
            self.move_to(stamp, Place::Queued(queue));
        }
    }

    /// Marks the job as given out for its next attempt, until [`release`](Self::release).
    pub fn hold(&mut self, stamp: Stamp) -> &Job {
        let failed = self.failures.get(stamp).map_or(0, |failure| failure.attempts);
        let job = self.move_to(stamp, Place::Held);
        job.attempt = failed.saturating_add(1);
        job
    }

    /// Takes a held job back: it is closed if it has been acknowledged, and is otherwise queued again.
    pub fn release(&mut self, stamp: Stamp) {
        if self.acks.executed().is_done(stamp, self.jobs[&stamp].track) {
            self.close(stamp);
        } else {
            self.enqueue(stamp);
        }
    }

    /// Records a failed attempt at cluster time `time`, unless the sample is done. The sample need not
    /// have been read yet, since an earlier coordinator may have given it out.
    pub fn fail(&mut self, stamp: Stamp, track: Track, attempt: FailedAttempt, time: Timestamp) {
        let job = self.jobs.get_mut(&stamp);
        let track = job.as_ref().map_or(track, |job| job.track);
        // No coordinator has had this many samples open, so a member must be making them up.
        let is_invented = job.is_none() && self.failures.count() >= 2 * MAX_SET_ASIDE;
        let member = attempt.member;
        if is_invented
            || self.acks.executed().is_done(stamp, track)
            || !self.failures.record(stamp, attempt, time)
        {
            return;
        }
        let Some(job) = job else { return };
        job.failed_by = Some(member);
        let is_queued = matches!(job.place, Place::Queued(_));
        if !job.is_set_aside {
            let of_key = job.key.and_then(|key| self.by_key.get(&key));
            for held_up in of_key.cloned().unwrap_or_else(|| [stamp].into()) {
                self.set_aside(held_up);
            }
        }
        if is_queued {
            self.enqueue(stamp);
        }
    }

    /// Marks a sample as done, even if it has not been read yet. A held job stays open, and so
    /// keeps its key, until it is released.
    pub fn acknowledge(&mut self, stamp: Stamp, track: Track) {
        self.failures.forget(stamp);
        if let Some(job) = self.jobs.get(&stamp) {
            self.acks.acknowledge(stamp, job.track);
            if job.place != Place::Held {
                self.close(stamp);
            }
        } else if !self.acks.executed().is_done(stamp, track) {
            self.acks.acknowledge_early(stamp, track);
        }
    }

    /// Forgets a job, and queues the next job of its key.
    fn close(&mut self, stamp: Stamp) {
        let job = self.jobs.remove(&stamp).expect("only an open job is closed");
        self.job_bytes -= job.run.batch.body.len();
        if job.is_set_aside {
            self.set_aside_count -= 1;
            self.set_aside_bytes -= job.run.batch.body.len();
        }
        if let Place::Queued(queue) = job.place {
            self.queues.remove(queue, job.number);
        }
        let Some(key) = job.key else { return };
        let Some(queue) = self.by_key.get_mut(&key) else { return };
        let index =
            queue.iter().position(|&queued| queued == stamp).expect("a job is in its key's queue");
        queue.remove(index);
        match queue.front() {
            Some(&next) if index == 0 => self.enqueue(next),
            Some(_) => {}
            None => drop(self.by_key.remove(&key)),
        }
    }
}
