//! The jobs that are not finished with, in order, and which of them are to blame for failures.
//!
//! The `Dispatcher` owns them. An input becomes a dead letter only if the program answers something
//! between two of that input's failures, so a program that fails on everything loses no input.
//!
//! To find that out, an input with one attempt left becomes a **suspect**, and is passed over until
//! the program has answered another. If there is no other, the program is given a **canary**: the
//! last input that it did answer, whose new answer is discarded.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use super::job::{Job, Purpose};
use crate::keyed::Ticket;
use crate::outcome::{Answer, Outcome, Verdict};
use crate::program::Request;
use crate::routing::Origin;
use crate::samples::Input;

/// No further input is taken while there are this many jobs, or they occupy this many bytes.
const MAX_JOBS: usize = 16_384;
const MAX_BYTES: usize = 32 << 20;
/// With this many suspects and no canary, the program is taken to be at fault and all are tried
/// again.
const MAX_SUSPECTS: usize = 16;

/// What a worker's failure has meant for the job that it was working on.
#[derive(Default)]
pub struct Blame {
    /// How often the job has failed. It is 0 if the worker was at no job.
    pub failures: u32,
    pub is_dead_letter: bool,
}

/// The queue of jobs. Their ids are consecutive, and none is used twice.
#[derive(Default)]
pub struct Jobs {
    queue: VecDeque<Job>,
    /// The id of the job at the front of the queue.
    first_id: u64,
    memory_bytes: usize,
    /// The jobs that are waiting to be given to a worker.
    waiting: BTreeSet<u64>,
    suspects: Vec<u64>,
    /// The calls that have their verdicts, which have not been taken.
    finished_calls: Vec<u64>,
    /// The line of the last input that was answered.
    canary: Option<Vec<u8>>,
    /// Whether `canary` is that, and not just a line to try.
    is_canary_answered: bool,
    is_canary_due: bool,
    /// True from when the canary is sent until it is answered or abandoned.
    is_canary_in_flight: bool,
}

impl Jobs {
    /// The id of the oldest job, or of the next to be pushed if there is none.
    pub fn first_id(&self) -> u64 {
        self.first_id
    }

    /// The id of the next job to be pushed.
    pub fn end_id(&self) -> u64 {
        self.first_id + self.queue.len() as u64
    }

    /// The id before which no job is waiting to be given out.
    pub fn first_waiting_id(&self) -> u64 {
        self.waiting.first().copied().unwrap_or(self.end_id())
    }

    pub fn has_room(&self) -> bool {
        self.queue.len() < MAX_JOBS && self.memory_bytes < MAX_BYTES
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// When the oldest job's input was stored.
    pub fn oldest_time(&self) -> Option<Instant> {
        self.queue.iter().find_map(Job::time)
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Whether [`take_next`](Self::take_next) would give a request.
    pub fn has_next(&self) -> bool {
        // The outputs that queue up behind a slow job must not grow without bound.
        let has_memory = |&id: &u64| self.memory_bytes < 2 * MAX_BYTES || id == self.first_id;
        self.is_canary_due || self.waiting.first().is_some_and(has_memory)
    }

    pub fn has_suspects(&self) -> bool {
        !self.suspects.is_empty()
    }

    fn index_of(&self, id: u64) -> usize {
        debug_assert!((self.first_id..self.end_id()).contains(&id), "the job is in the queue");
        (id - self.first_id) as usize
    }

    fn job(&self, id: u64) -> &Job {
        &self.queue[self.index_of(id)]
    }

    fn job_mut(&mut self, id: u64) -> &mut Job {
        let index = self.index_of(id);
        &mut self.queue[index]
    }

    pub fn origin(&self, id: u64) -> &Origin {
        &self.job(id).origin
    }

    /// Forgets every job. Their ids are not used again.
    pub fn clear(&mut self) {
        *self = Self { first_id: self.end_id(), ..Self::default() };
    }

    /// Adds a job that sends `line` to the program, or that has its verdict without.
    pub fn push(&mut self, purpose: Purpose, origin: Origin, line: Result<Vec<u8>, Verdict>) {
        if line.is_ok() {
            self.waiting.insert(self.end_id());
        }
        let job = Job::new(purpose, origin, line);
        self.memory_bytes += job.memory_bytes();
        self.queue.push_back(job);
    }

    /// Adds an outcome that has only to be stored in its turn.
    pub fn push_done(&mut self, outcome: Outcome) {
        let verdict = Verdict::Answered(Answer::default());
        self.push(Purpose::Store(outcome, None), Origin::default(), Err(verdict));
    }

    /// The next request for a worker, and its line: the canary if that is due, or else the oldest
    /// waiting job. `None` if nothing waits, or if memory is short and the job is not the first in
    /// the queue.
    pub fn take_next(&mut self) -> Option<(Request, &[u8])> {
        if self.is_canary_due {
            self.is_canary_due = false;
            self.is_canary_in_flight = true;
            return Some((Request::Canary, self.canary.as_deref()?));
        }
        if !self.has_next() {
            return None;
        }
        let id = self.waiting.pop_first()?;
        Some((Request::Job(id), self.job(id).line.as_deref()?))
    }

    /// Sets or clears a job's verdict, and keeps the total of memory right.
    fn set_verdict(&mut self, id: u64, verdict: Option<Verdict>) {
        if verdict.is_some() {
            self.waiting.remove(&id);
            if matches!(self.job(id).purpose, Purpose::Call(_)) {
                self.finished_calls.push(id);
            }
        }
        self.memory_bytes -= self.job(id).memory_bytes();
        self.job_mut(id).verdict = verdict;
        self.memory_bytes += self.job(id).memory_bytes();
    }

    /// Gives a job its verdict. Returns whether suspects now get their last attempt.
    pub fn record_answer(&mut self, id: u64, verdict: Verdict) -> bool {
        self.set_verdict(id, Some(verdict));
        let is_repeat = std::mem::replace(&mut self.job_mut(id).was_answered, true);
        // A job that is only replayed on the way to the suspects shows nothing new about the
        // program.
        if is_repeat && self.suspects.iter().all(|&suspect| suspect > id) {
            return false;
        }
        self.note_program_works()
    }

    /// Keeps a job's line, to try the program on if later inputs fail.
    pub fn keep_as_canary(&mut self, id: u64) {
        let index = self.index_of(id);
        self.canary.clone_from(&self.queue[index].line);
        self.is_canary_answered = true;
    }

    pub fn has_answered_canary(&self) -> bool {
        self.is_canary_answered
    }

    /// Takes a line that is no job's as the canary, since the program has not answered any job yet.
    pub fn set_trial_canary(&mut self, line: Option<Vec<u8>>) {
        if !self.is_canary_due {
            self.canary = line;
        }
    }

    /// Gives up on a canary that is in flight. It has proved nothing, so the suspects are tried
    /// again.
    pub fn abandon_canary(&mut self) {
        if self.is_canary_in_flight {
            self.is_canary_in_flight = false;
            self.waiting.extend(self.suspects.drain(..));
        }
    }

    /// Records that the program has answered, so that every suspect gets its last attempt. Returns
    /// whether there were any.
    pub fn note_program_works(&mut self) -> bool {
        self.is_canary_due = false;
        self.is_canary_in_flight = false;
        let had_suspects = self.has_suspects();
        for id in std::mem::take(&mut self.suspects) {
            self.job_mut(id).is_on_last_attempt = true;
            self.waiting.insert(id);
        }
        had_suspects
    }

    /// Has these jobs done again, except for dead letters, defaults, suspects and jobs that need no answer.
    pub fn requeue(&mut self, ids: impl Iterator<Item = u64>) {
        for id in ids {
            if self.job(id).can_be_redone() && !self.suspects.contains(&id) {
                self.set_verdict(id, None);
                self.waiting.insert(id);
            }
        }
    }

    /// Counts a failure against a job that has been requeued, which may make it a suspect or a dead
    /// letter.
    pub fn blame(&mut self, id: u64, reason: &str, max_attempts: u32) -> Blame {
        let job = self.job_mut(id);
        job.failures += 1;
        let blame = Blame { failures: job.failures, is_dead_letter: job.is_on_last_attempt };
        if blame.is_dead_letter {
            self.set_verdict(id, Some(Verdict::DeadLetter(reason.to_owned(), blame.failures)));
        } else if blame.failures + 1 >= max_attempts {
            self.make_suspect(id);
        }
        blame
    }

    /// Sets a job aside as a suspect, and decides what the program is tried on instead: a later
    /// input, or the canary. With neither, or with too many suspects, the suspects are simply tried
    /// again.
    fn make_suspect(&mut self, id: u64) {
        self.waiting.remove(&id);
        self.suspects.push(id);
        let has_no_later_input = self.waiting.last() < self.suspects.iter().max();
        if self.canary.is_some() && (has_no_later_input || self.suspects.len() > 1) {
            self.is_canary_due = true;
        } else if has_no_later_input || self.suspects.len() >= MAX_SUSPECTS {
            self.waiting.extend(self.suspects.drain(..));
        }
    }

    /// The bytes that the outcomes of the first `count` jobs would take in a step.
    pub fn step_bytes(&self, count: u64) -> usize {
        self.queue.iter().take(count as usize).map(Job::step_bytes).sum()
    }

    /// Removes the oldest job of a plain stage, if it has its verdict.
    pub fn pop_done(&mut self) -> Option<(Outcome, Option<Input>, Verdict)> {
        self.queue.front()?.verdict.as_ref()?;
        let job = self.queue.pop_front()?;
        self.memory_bytes -= job.memory_bytes();
        self.first_id += 1;
        let Purpose::Store(outcome, input) = job.purpose else {
            unreachable!("a plain stage makes no calls")
        };
        Some((outcome, input, job.verdict?))
    }

    /// Takes the verdicts on a keyed stage's calls, whatever their order.
    pub fn take_finished_calls(&mut self) -> Vec<(Ticket, Verdict)> {
        let mut finished = Vec::with_capacity(self.finished_calls.len());
        for id in std::mem::take(&mut self.finished_calls) {
            self.memory_bytes -= self.job(id).memory_bytes();
            let job = self.job_mut(id);
            (job.line, job.origin) = (None, Origin::default());
            if let Purpose::Call(ticket) = std::mem::replace(&mut job.purpose, Purpose::Returned) {
                finished.extend(job.verdict.take().map(|verdict| (ticket, verdict)));
            }
        }
        while self.queue.front().is_some_and(|job| matches!(job.purpose, Purpose::Returned)) {
            self.queue.pop_front();
            self.first_id += 1;
        }
        finished
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs five jobs on a program for which `fails(job, turn)` says when it fails. Returns whether
    /// each job is a dead letter, or `None` if it has no outcome after many attempts.
    fn fates(fails: impl Fn(u64, u32) -> bool) -> Vec<Option<bool>> {
        fates_after(|id| id..id + 1, fails)
    }

    /// Like `fates`, where the failure of a job requeues the jobs that `undone` gives for it.
    fn fates_after(
        undone: fn(u64) -> std::ops::Range<u64>,
        fails: impl Fn(u64, u32) -> bool,
    ) -> Vec<Option<bool>> {
        let mut jobs = Jobs::default();
        for _ in 0..5 {
            jobs.push(Purpose::Store(Outcome::default(), None), Origin::default(), Ok(Vec::new()));
        }
        let mut canary = 0;
        for turn in 0..200 {
            match jobs.take_next().map(|(next, _)| next) {
                Some(Request::Canary) if fails(canary, turn) => jobs.abandon_canary(),
                Some(Request::Canary) => _ = jobs.note_program_works(),
                Some(Request::Job(id)) if fails(id, turn) => {
                    jobs.requeue(undone(id));
                    jobs.blame(id, "it exited", 3);
                }
                Some(Request::Job(id)) => {
                    jobs.record_answer(id, Verdict::Answered(Answer::default()));
                    jobs.keep_as_canary(id);
                    canary = id;
                }
                _ => break,
            }
        }
        let is_dead = |verdict: &Verdict| matches!(verdict, Verdict::DeadLetter(..));
        jobs.queue.iter().map(|job| job.verdict.as_ref().map(is_dead)).collect()
    }

    #[test]
    fn inputs_that_fail_at_the_very_end_die_too() {
        let dead = [false, false, true, true, true].map(Some);
        assert_eq!(fates(|id, _| id > 1), dead);
        assert_eq!(
            fates_after(|_| 0..5, |id, _| id > 1),
            dead,
            "though each failure undoes all jobs"
        );
    }

    #[test]
    fn inputs_that_always_fail_die_though_they_come_first_or_together() {
        assert_eq!(
            fates(|id, _| [0, 1, 3].contains(&id)),
            [true, true, false, true, false].map(Some)
        );
    }

    #[test]
    fn a_broken_program_and_an_outage_cost_no_input() {
        assert_eq!(fates(|_, _| true), [None; 5]);
        assert_eq!(fates(|_, turn| turn > 0), [Some(false), None, None, None, None]);
        assert_eq!(fates(|_, turn| (1..100).contains(&turn)), [Some(false); 5]);
    }
}
