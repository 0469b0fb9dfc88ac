//! The samples that a shared group has read and not yet finished, and the cursor that passes the
//! finished ones.
//!
//! A run that the dispatcher receives is opened into one *job* for each sample. A job is then in
//! one place: behind an earlier job of its key, in one of the three ready queues, or held. It is
//! closed once it is acknowledged and nobody holds it.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;

use bytes::Bytes;
use tidings_filter::KeyField;
use tidings_protocol::planted::Bug;
use tidings_protocol::wire::GroupResponse;
use tidings_protocol::{
    AckTracker, Batch, Cursor, Order, PerPriority, Position, Priority, PriorityScheduler,
    PrioritySet, PublisherId, Run, Stamp, Track,
};

/// No more runs are opened while there are this many jobs.
const MAX_JOBS: usize = 8192;
/// No more runs are opened while the jobs' samples take this much.
const MAX_JOB_BYTES: usize = 16 << 20;
/// The approximate memory that a job takes besides its sample.
const JOB_OVERHEAD_BYTES: usize = 400;

/// Jobs are numbered from 1 as they are opened, and are given out in that order.
pub type JobNumber = u64;

/// One stored sample that some member must process.
#[derive(Debug)]
pub struct Job {
    /// A run of just this sample.
    pub run: Run,
    pub track: Track,
    /// The hash of the sample's key, if the group has a key.
    pub key: Option<u128>,
    number: JobNumber,
    pub failed_attempts: u32,
    /// Why the last attempt failed.
    pub failure: String,
    /// The member whose attempt failed last.
    pub failed_by: Option<u64>,
    /// Whether the job is given out: to a member, or to be stored as a dead letter.
    is_held: bool,
}

impl Job {
    /// The message that gives the job to a member. The member quotes `ticket` when it reports the
    /// outcome.
    pub fn work_message(&self, ticket: u64) -> GroupResponse {
        GroupResponse::Work { run: self.run.clone(), ticket, attempt: self.failed_attempts + 1 }
    }

    pub fn stamp(&self) -> Stamp {
        self.run.stamp_of(0).expect("a job's sample is stored")
    }
}

/// A run whose samples are not all jobs yet.
#[derive(Debug)]
struct UnopenedRun {
    run: Run,
    next_index: u32,
    /// Where the sample at `next_index` starts in the run's body.
    next_offset: usize,
}

/// A shared group's unfinished samples. A job's *key* is the value of the group's key field, and
/// the jobs of one key are done in order.
#[derive(Debug)]
pub struct Backlog {
    acks: AckTracker,
    order: Order,
    key_field: Option<KeyField>,
    max_attempts: u32,
    /// The runs that wait to become jobs. The flow-control window of the group's subscription
    /// bounds them.
    unopened: PerPriority<VecDeque<UnopenedRun>>,
    unopened_bytes: usize,
    scheduler: PriorityScheduler,
    jobs: BTreeMap<Stamp, Job>,
    job_bytes: usize,
    last_job_number: JobNumber,
    /// Each key's jobs in order. Only the first may be given out.
    by_key: BTreeMap<u128, VecDeque<Stamp>>,
    /// The jobs that are ready for a first attempt.
    untried: PerPriority<BTreeMap<JobNumber, Stamp>>,
    /// The jobs that are ready for another attempt.
    retries: BTreeMap<JobNumber, Stamp>,
    /// The jobs that have used up their attempts, and wait to become dead letters.
    exhausted: VecDeque<Stamp>,
    /// The number of failures at each open job, and at samples that an earlier coordinator had
    /// open.
    failed_attempts: BTreeMap<Stamp, u32>,
}

impl Backlog {
    /// An empty backlog that goes on from a saved cursor and its saved failure counts.
    pub fn new(
        cursor: Cursor,
        failed_attempts: &[(Stamp, u32)],
        key_field: Option<KeyField>,
        max_attempts: u32,
    ) -> Self {
        Self {
            order: cursor.order,
            acks: AckTracker::new(cursor),
            key_field,
            max_attempts,
            unopened: PerPriority::default(),
            unopened_bytes: 0,
            scheduler: PriorityScheduler::default(),
            jobs: BTreeMap::new(),
            job_bytes: 0,
            last_job_number: 0,
            by_key: BTreeMap::new(),
            untried: PerPriority::default(),
            retries: BTreeMap::new(),
            exhausted: VecDeque::new(),
            failed_attempts: failed_attempts.iter().copied().collect(),
        }
    }

    /// The approximate memory that the backlog takes.
    pub fn memory_bytes(&self) -> usize {
        self.unopened_bytes + self.job_bytes + JOB_OVERHEAD_BYTES * self.jobs.len()
    }

    /// The cursor that has passed every acknowledged sample.
    pub fn cursor(&self) -> &Cursor {
        self.acks.executed()
    }

    /// The failure counts to save with the cursor. Those that the cursor has passed are forgotten.
    pub fn attempts_to_save(&mut self) -> Vec<(Stamp, u32)> {
        let position = &self.acks.executed().position;
        self.failed_attempts.retain(|stamp, _| stamp.time() > position.floor(stamp.lane()));
        self.failed_attempts.iter().map(|(&stamp, &count)| (stamp, count)).collect()
    }

    /// The job with this stamp, which must be open.
    pub fn job(&self, stamp: Stamp) -> &Job {
        &self.jobs[&stamp]
    }

    /// The first job of this priority that is ready for a first attempt and is numbered above
    /// `after`.
    pub fn next_untried(&self, priority: Priority, after: JobNumber) -> Option<(JobNumber, Stamp)> {
        let mut later = self.untried[priority].range((Bound::Excluded(after), Bound::Unbounded));
        later.next().map(|(&number, &stamp)| (number, stamp))
    }

    /// The jobs that have failed before and are ready for another attempt, oldest first.
    pub fn retries(&self) -> impl Iterator<Item = Stamp> {
        self.retries.values().copied()
    }

    /// The next job that should become a dead letter.
    pub fn first_exhausted(&self) -> Option<Stamp> {
        self.exhausted.front().copied()
    }

    /// Takes the next job that has used up its attempts, and is to become a dead letter.
    pub fn pop_exhausted(&mut self) -> Option<Stamp> {
        self.exhausted.pop_front()
    }

    /// Takes a run of stored samples, whose last has the stamp `last`.
    pub fn receive(&mut self, run: Run, last: Stamp) {
        let track = Track::of(run.batch.flow, self.order);
        self.acks.receive(last, track, run.len());
        self.unopened_bytes += run.cost() as usize;
        self.unopened[track.priority()].push_back(UnopenedRun {
            run,
            next_index: 0,
            next_offset: 0,
        });
    }

    /// The subscription has been sent everything that it wants through `position`.
    pub fn handle_progress(&mut self, position: &Position) {
        self.acks.advance(position);
    }

    /// A run of only the sample at `index`, and the hash of its key. The sample's bytes start at
    /// `offset`.
    pub fn single_sample(&self, run: &Run, index: u32, offset: usize) -> (Run, Option<u128>) {
        let rest = Batch { body: run.batch.body.slice(offset..), ..run.batch };
        let (record, encoded) =
            rest.records().next().expect("a run has the samples that it counts");
        let key = self
            .key_field
            .as_ref()
            .map(|field| field.key_of(&rest.filter_input(record)).unwrap_or_default());
        let key_hash = key.map(|key| PublisherId::named(&key).0);
        // A copy, so that one open sample does not keep its whole block in memory.
        let batch = Batch { body: Bytes::copy_from_slice(encoded), ..rest };
        (Run { batch, stamp: run.stamp, indexes: Some(vec![run.offset(index)]) }, key_hash)
    }

    /// Turns waiting runs into jobs while there is room. For each run that is used up, calls
    /// `credit` with its priority and the bytes to give back to the subscription's flow-control
    /// window.
    pub fn open_jobs(&mut self, mut credit: impl FnMut(Priority, u32)) {
        while let Some(priority) = self.scheduler.pick(self.priorities_to_open()) {
            let front = &self.unopened[priority][0];
            let (single, key) = self.single_sample(&front.run, front.next_index, front.next_offset);
            let front = &mut self.unopened[priority][0];
            front.next_index += 1;
            front.next_offset += single.batch.body.len();
            if front.next_index == front.run.len() {
                credit(priority, front.run.cost());
                self.unopened_bytes -= front.run.cost() as usize;
                self.unopened[priority].pop_front();
            }
            self.open_job(single, key);
        }
    }

    /// The priorities that have unopened runs and room for another job. A priority with no job
    /// ready for a first attempt may fill the backlog to twice its bounds, so that it is not shut
    /// out by the jobs of another priority.
    fn priorities_to_open(&self) -> PrioritySet {
        let has_room = |priority: &Priority| {
            let scale = if self.untried[*priority].is_empty() { 2 } else { 1 };
            self.jobs.len() < scale * MAX_JOBS && self.job_bytes < scale * MAX_JOB_BYTES
        };
        self.unopened.keys_where(|runs| !runs.is_empty()).iter().filter(has_room).collect()
    }

    /// Makes a job of a single sample, unless that was acknowledged before it was read.
    fn open_job(&mut self, run: Run, key: Option<u128>) {
        let stamp = run.stamp_of(0).expect("the backlog receives only stored samples");
        let track = Track::of(run.batch.flow, self.order);
        if !self.acks.open_sample(stamp, track) {
            return;
        }
        self.last_job_number += 1;
        self.job_bytes += run.batch.body.len();
        let job = Job {
            run,
            track,
            key,
            number: self.last_job_number,
            failed_attempts: self.failed_attempts.get(&stamp).copied().unwrap_or(0),
            failure: "its last attempt failed".into(),
            failed_by: None,
            is_held: false,
        };
        self.jobs.insert(stamp, job);
        if let Some(key) = key
            && !Bug::NoKeyOrder.is_planted()
        {
            let queue = self.by_key.entry(key).or_default();
            queue.push_back(stamp);
            if queue.len() > 1 {
                return;
            }
        }
        self.make_ready(stamp);
    }

    /// Puts the job in the ready queue that suits its number of failures.
    fn make_ready(&mut self, stamp: Stamp) {
        let job = &self.jobs[&stamp];
        if job.failed_attempts == 0 {
            self.untried[job.track.priority()].insert(job.number, stamp);
        } else if job.failed_attempts < self.max_attempts {
            self.retries.insert(job.number, stamp);
        } else {
            self.exhausted.push_back(stamp);
        }
    }

    /// Marks the job as given out, until [`release`](Self::release).
    pub fn hold(&mut self, stamp: Stamp) -> &Job {
        let job = self.jobs.get_mut(&stamp).expect("only an open job is held");
        job.is_held = true;
        self.untried[job.track.priority()].remove(&job.number);
        self.retries.remove(&job.number);
        job
    }

    /// Takes a held job back: it is closed if it has been acknowledged, and is otherwise ready
    /// again. `failure` is the member that failed at it, and why.
    pub fn release(&mut self, stamp: Stamp, failure: Option<(u64, String)>) {
        let job = self.jobs.get_mut(&stamp).expect("a held job stays open");
        job.is_held = false;
        if self.acks.executed().is_done(stamp, job.track) {
            self.close(stamp);
            return;
        }
        if let Some((member, why)) = failure {
            job.failed_attempts += 1;
            job.failed_by = Some(member);
            job.failure = why;
            self.failed_attempts.insert(stamp, job.failed_attempts);
        }
        self.make_ready(stamp);
    }

    /// Marks a sample as done, even if it has not been read yet. A held job stays open, and so
    /// keeps its key, until it is released.
    pub fn acknowledge(&mut self, stamp: Stamp, track: Track) {
        self.failed_attempts.remove(&stamp);
        if let Some(job) = self.jobs.get(&stamp) {
            self.acks.acknowledge(stamp, job.track);
            if !job.is_held {
                self.close(stamp);
            }
        } else if !self.acks.executed().is_done(stamp, track) {
            self.acks.acknowledge_early(stamp, track);
        }
    }

    /// Forgets a job, and makes the next job of its key ready.
    fn close(&mut self, stamp: Stamp) {
        let job = self.jobs.remove(&stamp).expect("only an open job is closed");
        self.job_bytes -= job.run.batch.body.len();
        self.untried[job.track.priority()].remove(&job.number);
        self.retries.remove(&job.number);
        self.exhausted.retain(|&other| other != stamp);
        let Some(key) = job.key else { return };
        let Some(queue) = self.by_key.get_mut(&key) else { return };
        let index =
            queue.iter().position(|&queued| queued == stamp).expect("a job is in its key's queue");
        queue.remove(index);
        match queue.front() {
            Some(&next) if index == 0 => self.make_ready(next),
            Some(_) => {}
            None => drop(self.by_key.remove(&key)),
        }
    }
}
