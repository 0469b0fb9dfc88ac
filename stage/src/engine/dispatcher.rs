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
use tidings_client::{Attributes, Error};

use super::checkpoints::{CheckpointSchedule, NextAction};
use super::jobs::{Blame, Jobs};
use super::paths::Paths;
use super::rows::Rows;
use super::state::SavedState;
use crate::plan::Plan;
use crate::program::{Request, Worker, line_protocol};
use crate::samples::{Input, InputOutcome, OUTPUT_OVERHEAD_BYTES, Output};

/// Without checkpoints, a step takes no further input that would make it larger than this.
const TARGET_STEP_BYTES: usize = 256 << 10;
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
    /// The join and window as of the newest input. Those in `saved` lag behind.
    rows: Rows,
    saved: SavedState,
    /// It is used only if the program has state.
    checkpoints: CheckpointSchedule,
    /// Jobs with lower ids are given out one at a time, because their round failed.
    one_at_a_time_below: u64,
}

impl Dispatcher {
    pub fn new(plan: Arc<Plan>, now: Instant) -> Self {
        Self {
            plan,
            jobs: Jobs::default(),
            rows: Rows::default(),
            saved: SavedState::default(),
            checkpoints: CheckpointSchedule::new(now),
            one_at_a_time_below: 0,
        }
    }

    pub fn jobs(&self) -> &Jobs {
        &self.jobs
    }

    /// The state that a new worker must restore, if the program has made a checkpoint.
    pub fn checkpoint(&self) -> Option<&RawValue> {
        self.saved.checkpoint()
    }

    /// Forgets every job, and goes on from what a step has `saved`.
    pub fn begin(
        &mut self,
        saved: Option<Vec<u8>>,
        workers: &mut Vec<Worker>,
    ) -> Result<(), Error> {
        self.saved = SavedState::decode(saved, &self.plan)?;
        self.rows = self.saved.rows().clone();
        self.jobs.clear();
        self.checkpoints.begin_at(self.jobs.first_id());
        for worker in workers.iter_mut() {
            worker.ignore_pending();
        }
        self.restore_checkpoint(workers);
        Ok(())
    }

    /// Makes a job of an input. It fails if a join or window has outgrown its limit.
    pub fn push(&mut self, input: Input) -> Result<(), Error> {
        let mut line = self.line_for(&input);
        let inherited = line_protocol::inherited_attributes(&input, &self.plan);
        if inherited.iter().next().is_some()
            && let Err(Error::Refused(limit)) =
                line_protocol::check_output(&self.plan.out, &inherited, &self.plan)
        {
            line = Err(format!("its attributes leave no room for the stage's: {limit}"));
        }
        self.jobs.push(input, inherited, line);
        self.rows.check_size(&self.plan)
    }

    /// Adds an input to any join or window, and returns the line that the program gets for it.
    /// `None` while a join is incomplete. An error is the reason for which the input becomes a dead
    /// letter.
    fn line_for(&mut self, input: &Input) -> Result<Option<Vec<u8>>, String> {
        let protocol = self.plan.protocol;
        if !self.plan.has_rows() {
            return line_protocol::encode_input(input, None, protocol).map(Some);
        }
        let Some(row) = self.rows.add(input, &self.plan)? else { return Ok(None) };
        line_protocol::encode_input(input, Some(&row), protocol).map(Some)
    }

    /// Removes the outcomes that may be stored now, in the order of their inputs.
    pub fn take_outcomes(&mut self) -> Vec<(Input, InputOutcome)> {
        let mut outcomes = Vec::new();
        let mut bytes = 0;
        loop {
            let belongs_in_step = if self.plan.has_checkpoints() {
                self.jobs.first_id() < self.checkpoints.confirmed()
            } else {
                outcomes.is_empty() || bytes + self.jobs.step_bytes(1) <= TARGET_STEP_BYTES
            };
            if !belongs_in_step {
                break;
            }
            let Some((input, outcome)) = self.jobs.pop_done() else { break };
            bytes += outcome.step_bytes(&input);
            self.saved.add_input(&input, &self.plan);
            outcomes.push((input, outcome));
        }
        outcomes
    }

    /// The state to save with the outcomes that have been taken.
    pub fn encode_state(&self) -> Vec<u8> {
        self.saved.encode()
    }

    /// Gives out jobs and checkpoint requests, each to the least busy worker, while any has room.
    pub fn dispatch(&mut self, workers: &mut [Worker], paths: &mut Paths, now: Instant) {
        while let Some(worker) = workers
            .iter_mut()
            .filter(|worker| worker.has_room(now))
            .min_by_key(|worker| worker.pending().len())
        {
            let next_job = self.jobs.first_waiting_id();
            match self.plan.checkpoint_every {
                // A checkpoint now would leave out the suspects, which have been passed over.
                Some(_) if self.jobs.has_suspects() => {}
                Some(interval) => {
                    match self.checkpoints.next_action(self.jobs.first_id(), next_job, now) {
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
            let Some((request, line)) = self.jobs.take_next() else { break };
            worker.send(request, line, now);
            paths.note_input_line(line);
        }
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
                let inherited = self.jobs.inherited_attributes(id);
                let outputs = line_protocol::parse_outputs(line, inherited, &self.plan)?;
                self.checkpoints.note_outputs(outputs.iter().map(Output::step_bytes).sum());
                worker.hold_answer(id, outputs);
                if self.plan.has_checkpoints() {
                    let retries_suspects = self.record_answers(worker.take_held_answers(), paths);
                    // A program with state must see the suspects before the inputs that follow
                    // them.
                    if retries_suspects { FollowUp::Restore } else { FollowUp::Nothing }
                } else {
                    FollowUp::Nothing
                }
            }
            Request::Canary => {
                line_protocol::parse_outputs(line, &Attributes::default(), &self.plan)?;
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
        let job_count = position - self.jobs.first_id();
        let max_bytes = MAX_STEP_BYTES.min(self.plan.max_line_bytes);
        if job_count > 1 && self.jobs.step_bytes(job_count) > max_bytes {
            self.checkpoints.reject(job_count);
            return Ok(FollowUp::Restore);
        }
        self.saved.set_checkpoint(state);
        self.checkpoints.confirm(position);
        Ok(FollowUp::Nothing)
    }

    /// Marks jobs as done with these outputs. Returns whether suspects now get their last attempt.
    pub fn record_answers(&mut self, answers: Vec<(u64, Vec<Output>)>, paths: &mut Paths) -> bool {
        if let Some(&(last, _)) = answers.last() {
            self.jobs.keep_as_canary(last);
            paths.note_answer();
        }
        let path = paths.active().unwrap_or(0);
        let mut retries_suspects = false;
        for (id, outputs) in answers {
            retries_suspects |= self.jobs.record_answer(id, InputOutcome::Answered(path, outputs));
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
    ) -> Vec<Output> {
        let mut extra_outputs = Vec::new();
        for line in lines {
            let parse = |inherited| {
                line_protocol::parse_outputs(line, inherited, &self.plan)
                    .expect("any line is an answer under the lines protocol")
            };
            match worker.pop_pending() {
                Some(Request::Job(id)) => {
                    worker.hold_answer(id, parse(self.jobs.inherited_attributes(id)))
                }
                Some(_) => {}
                None => extra_outputs.extend(parse(&Attributes::default())),
            }
        }
        self.record_answers(worker.take_held_answers(), paths);
        extra_outputs
    }

    /// Takes a program that has state back to its last checkpoint, and has the later jobs done
    /// again.
    pub fn restore_checkpoint(&mut self, workers: &mut Vec<Worker>) {
        if !self.plan.has_checkpoints() {
            return;
        }
        self.jobs.abandon_canary();
        self.jobs.requeue(self.checkpoints.confirmed()..self.jobs.end_id());
        self.checkpoints.rewind();
        let Some(state) = self.saved.checkpoint() else {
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

    /// Retires a worker that has failed with `problem`, and takes the `others` back to any
    /// checkpoint. The job that the worker was at, if any, is blamed.
    pub fn retire_failed(
        &mut self,
        worker: Worker,
        others: &mut Vec<Worker>,
        problem: &str,
    ) -> Blame {
        let oldest_request = worker.pending().front().copied();
        if let Some(last_job) = worker.open_jobs().last() {
            self.one_at_a_time_below = self.one_at_a_time_below.max(last_job + 1);
        }
        self.retire(worker);
        self.restore_checkpoint(others);
        match oldest_request {
            Some(Request::Job(id)) => {
                self.jobs.blame(id, &format!("the program {problem}"), self.plan.max_attempts)
            }
            _ => Blame { failures: 0, is_dead_letter: false },
        }
    }
}
