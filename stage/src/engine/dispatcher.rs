//! What each worker is asked, what its answers mean, and which outcomes may go in the next step.
//!
//! The engine owns the workers and lends them here. Outcomes leave in the order of their inputs.
//! For a program with state, an outcome leaves only once a checkpoint covers it, and after any
//! failure the program goes back to that checkpoint.
//!
//! A *job* is one input with its progress. A *round* is the requests that a worker is sent
//! together, whose answers count only once all have come. A *suspect* is a job that keeps failing,
//! and is set aside until the program answers another, or a *canary*: an input that it has answered
//! before. See `jobs.rs`.

use std::sync::Arc;
use std::time::Instant;

use serde_json::value::RawValue;
use tidings_client::Error;

use super::checkpoints::{CheckpointSchedule, NextAction};
use super::gate::Gate;
use super::jobs::{Blame, Jobs};
use super::paths::Paths;
use super::pipeline::Pipeline;
use crate::keyed::Keys;
use crate::outcome::{Outcome, Verdict};
use crate::plan::Plan;
use crate::program::{Request, Worker, line_protocol};
use crate::routing::{self, Origin};
use crate::samples::{Input, OUTPUT_OVERHEAD_BYTES};

/// A checkpoint that turns out to cover more than this is given up for an earlier one. That keeps a
/// step within the cluster's limit of 16,384 outputs.
const MAX_STEP_BYTES: usize = 16_384 * OUTPUT_OVERHEAD_BYTES;

/// What the engine must do because of one answer.
pub enum FollowUp {
    Nothing,
    /// The program must go back to its last checkpoint, once the rest of its report has been taken.
    Restore,
    /// The stage must stop, because the program's state is too large to save.
    CheckpointTooLarge,
}

/// The jobs of a stage, and its state.
pub struct Dispatcher {
    plan: Arc<Plan>,
    jobs: Jobs,
    pipeline: Pipeline,
    /// It is used only if the program has state.
    checkpoints: CheckpointSchedule,
    /// Jobs with lower ids are given out one at a time, because their round failed.
    one_at_a_time_below: u64,
}

impl Dispatcher {
    pub fn new(plan: Arc<Plan>, now: Instant) -> Self {
        Self {
            pipeline: Pipeline::idle(plan.clone()),
            plan,
            jobs: Jobs::default(),
            checkpoints: CheckpointSchedule::new(now),
            one_at_a_time_below: 0,
        }
    }

    pub fn jobs(&self) -> &Jobs {
        &self.jobs
    }

    pub fn pipeline(&self) -> &Pipeline {
        &self.pipeline
    }

    pub fn pipeline_mut(&mut self) -> &mut Pipeline {
        &mut self.pipeline
    }

    /// The state that a new worker must restore, if the program has made a checkpoint.
    pub fn checkpoint(&self) -> Option<&RawValue> {
        self.pipeline.checkpoint()
    }

    /// Forgets every job, and goes on from what a step has `saved` and the `keys` as of that step.
    pub fn begin(
        &mut self,
        saved: Option<Vec<u8>>,
        keys: Keys,
        workers: &mut Vec<Worker>,
    ) -> Result<(), Error> {
        self.pipeline = Pipeline::new(self.plan.clone(), saved, keys, Instant::now())?;
        self.jobs.clear();
        self.checkpoints.begin_at(self.jobs.first_id());
        for worker in workers.iter_mut() {
            worker.ignore_pending();
        }
        self.restore_checkpoint(workers);
        Ok(())
    }

    /// Takes an input. It fails if a join or window has outgrown its limit.
    pub fn push(&mut self, input: Input) -> Result<(), Error> {
        self.pipeline.push(input, &mut self.jobs)
    }

    /// Moves inputs on as far as they go without a worker. It fails like [`push`](Self::push).
    pub fn advance(&mut self, now: Instant) -> Result<(), Error> {
        self.pipeline.advance(&mut self.jobs, now)
    }

    /// Puts the outcomes that may be stored now into the next step.
    pub fn gather(&mut self, now: Instant) {
        self.pipeline.gather(&mut self.jobs, self.checkpoints.confirmed(), now);
    }

    /// Gives out jobs and checkpoint requests, each to the least busy worker, while any has room. It fails
    /// like [`push`](Self::push).
    pub fn dispatch(
        &mut self,
        workers: &mut [Worker],
        paths: &mut Paths,
        gate: &mut Gate,
        now: Instant,
    ) -> Result<(), Error> {
        while let Some(worker) = workers
            .iter_mut()
            .filter(|worker| worker.has_room(now) && gate.may_admit(worker))
            .min_by_key(|worker| worker.pending().len())
        {
            self.pipeline.refill(&mut self.jobs, now)?;
            let next_job = self.jobs.first_waiting_id();
            match self.plan.checkpoint_every {
                // A checkpoint now would leave out the suspects, which have been passed over.
                Some(_) if self.jobs.has_suspects() => {}
                Some(interval) => {
                    // A lazy stage stores jobs before their checkpoint.
                    let first_job = self.jobs.first_id().min(self.checkpoints.confirmed());
                    match self.checkpoints.next_action(first_job, next_job, now) {
                        NextAction::Checkpoint(position) => {
                            let line = line_protocol::CHECKPOINT_REQUEST;
                            worker.send(Request::Checkpoint(position), line, now);
                            self.checkpoints.note_request(position, interval, now);
                            continue;
                        }
                        NextAction::Wait => break,
                        NextAction::GiveJob => {}
                    }
                }
                None => {
                    // A round of one job shows which input a failure is due to.
                    let is_isolating =
                        next_job < self.one_at_a_time_below || self.jobs.has_suspects();
                    if is_isolating && !worker.is_idle() {
                        break;
                    }
                }
            }
            if !self.jobs.has_next() {
                break;
            }
            if !gate.admit(worker, now) {
                continue;
            }
            let Some((request, line)) = self.jobs.take_next() else { break };
            worker.send(request, line, now);
            paths.note_input_line(line);
        }
        Ok(())
    }

    /// Takes a worker's answer to its oldest pending request. An error completes a message that
    /// begins "the program", and leaves that request pending so that the failure counts against it.
    pub fn take_answer(
        &mut self,
        worker: &mut Worker,
        line: &[u8],
        paths: &mut Paths,
    ) -> Result<FollowUp, String> {
        let follow_up = match worker.pending()[0] {
            Request::Job(id) => {
                let origin = self.jobs.origin(id);
                let verdict = line_protocol::parse_answer(line, origin, paths.name(), &self.plan)?;
                let is_dead_letter = matches!(verdict, Verdict::DeadLetter(..));
                self.checkpoints.note_outputs(verdict.step_bytes(0));
                worker.hold_answer(id, verdict);
                if self.plan.has_checkpoints() {
                    let retries_suspects = self.record_answers(worker.take_held_answers(), paths);
                    // A program with state must see the suspects before the inputs that follow
                    // them, and a dead letter must leave no trace in it.
                    if retries_suspects || is_dead_letter {
                        FollowUp::Restore
                    } else {
                        FollowUp::Nothing
                    }
                } else {
                    FollowUp::Nothing
                }
            }
            Request::Canary => {
                line_protocol::check_answer(line, &self.plan)?;
                self.jobs.note_program_works();
                paths.note_answer();
                // The canary has changed any state that the program has.
                FollowUp::Restore
            }
            Request::Checkpoint(position) => self.take_checkpoint(position, line)?,
            Request::Ignored => FollowUp::Nothing,
        };
        worker.pop_pending();
        Ok(follow_up)
    }

    /// Takes `line` as the program's state before the job with id `position`. If the state is too
    /// large, the stage must stop. If the outputs that it covers are too large for one step, the
    /// program must go back and make an earlier checkpoint.
    fn take_checkpoint(&mut self, position: u64, line: &[u8]) -> Result<FollowUp, String> {
        if line.len() > self.plan.max_state_bytes() {
            return Ok(FollowUp::CheckpointTooLarge);
        }
        let state = line_protocol::parse_checkpoint(line)?;
        let job_count = position.saturating_sub(self.jobs.first_id());
        let max_bytes = MAX_STEP_BYTES.min(self.plan.max_line_bytes);
        if job_count > 1 && self.jobs.step_bytes(job_count) > max_bytes {
            self.checkpoints.reject(job_count);
            return Ok(FollowUp::Restore);
        }
        self.pipeline.set_checkpoint(state, Instant::now());
        self.checkpoints.confirm(position);
        Ok(FollowUp::Nothing)
    }

    /// Marks jobs as done with these verdicts. Returns whether suspects now get their last attempt.
    pub fn record_answers(&mut self, answers: Vec<(u64, Verdict)>, paths: &mut Paths) -> bool {
        if let Some(&(last, _)) = answers.last() {
            self.jobs.keep_as_canary(last);
            paths.note_answer();
        }
        let mut retries_suspects = false;
        for (id, verdict) in answers {
            retries_suspects |= self.jobs.record_answer(id, verdict);
        }
        retries_suspects
    }

    /// Takes the last lines of a `lines` program that wrote too many. Returns the outputs that are
    /// left once each pending request has had a line.
    pub fn take_last_lines(
        &mut self,
        worker: &mut Worker,
        lines: &[Vec<u8>],
        paths: &mut Paths,
    ) -> Vec<Outcome> {
        let mut extra = Vec::new();
        for line in lines {
            let parse = |origin| {
                line_protocol::parse_answer(line, origin, paths.name(), &self.plan)
                    .expect("any line is an answer under the lines protocol")
            };
            match worker.pop_pending() {
                Some(Request::Job(id)) => worker.hold_answer(id, parse(self.jobs.origin(id))),
                Some(_) => {}
                None => {
                    let mut outcome = Outcome::default();
                    let (verdict, input) = (parse(&Origin::default()), Input::new("", &line[..]));
                    routing::add_verdict(&mut outcome, input, verdict, &self.plan);
                    extra.push(outcome);
                }
            }
        }
        self.record_answers(worker.take_held_answers(), paths);
        extra
    }

    /// Takes a program that has state back to its last checkpoint, and has the later jobs done
    /// again.
    pub fn restore_checkpoint(&mut self, workers: &mut Vec<Worker>) {
        if !self.plan.has_checkpoints() {
            return;
        }
        self.jobs.abandon_canary();
        // The jobs that a lazy stage has stored since the checkpoint are lost to the state.
        self.checkpoints.begin_at(self.checkpoints.confirmed().max(self.jobs.first_id()));
        self.jobs.requeue(self.checkpoints.confirmed()..self.jobs.end_id());
        self.checkpoints.rewind();
        let Some(state) = self.pipeline.checkpoint() else {
            // Before the first checkpoint, the only way back is to start the program again.
            workers.retain(|worker| !worker.has_had_request());
            return;
        };
        // A program with checkpoints has only one worker.
        if let Some(worker) = workers.first_mut() {
            worker.ignore_pending();
            worker.restore(state, Instant::now());
        }
    }

    /// Kills a worker, and has its open jobs done again.
    pub fn retire(&mut self, worker: Worker) {
        if worker.pending().contains(&Request::Canary) {
            self.jobs.abandon_canary();
        }
        self.jobs.requeue(worker.open_jobs());
    }

    /// Retires a worker whose job has taken longer than the processing cap, and gives that job the
    /// default output. The `others` go back to any checkpoint.
    pub fn retire_capped(&mut self, worker: Worker, id: u64, others: &mut Vec<Worker>) {
        self.retire(worker);
        let verdict = routing::default_verdict(self.jobs.origin(id), &self.plan);
        self.jobs.record_answer(id, verdict);
        self.restore_checkpoint(others);
    }

    /// Retires a worker that has failed with `problem`, and takes the `others` back to any
    /// checkpoint. The job that the worker was at, if any, is blamed.
    pub fn retire_failed(
        &mut self,
        worker: Worker,
        others: &mut Vec<Worker>,
        problem: &str,
        now: Instant,
    ) -> Result<Blame, Error> {
        // Whether the program works at all shows only on some other input.
        if !self.jobs.has_answered_canary() {
            self.pipeline.refill(&mut self.jobs, now)?;
            self.jobs.set_trial_canary(self.pipeline.trial_line());
        }
        let oldest_request = worker.pending().front().copied();
        if let Some(last_job) = worker.open_jobs().last() {
            self.one_at_a_time_below = self.one_at_a_time_below.max(last_job + 1);
        }
        self.retire(worker);
        self.restore_checkpoint(others);
        Ok(match oldest_request {
            Some(Request::Job(id)) => {
                self.jobs.blame(id, &format!("the program {problem}"), self.plan.max_attempts)
            }
            _ => Blame::default(),
        })
    }
}
