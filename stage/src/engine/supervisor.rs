//! [`Engine`]: keeps workers of the best working path running, and routes what they write.
//!
//! `run_live` and `run_offline` drive it. A worker that fails is replaced, or else its whole path
//! is given up for a while. What no restart could mend stops the stage, but only after every
//! outcome that can be stored has been taken.
//!
//! A *job* is one input with its progress. A *report* is what a worker has written, or the end of
//! its output. A *probe* is a worker that tries out a better path while a fallback is in use. A
//! worker is *closing* once its input is closed, while its last lines are collected. To *retire* a
//! worker is to kill it and have its unfinished jobs done again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tidings_client::{Error, Timestamp};

use super::dispatcher::{Dispatcher, FollowUp};
use super::gate::Gate;
use super::paths::Paths;
use super::scaler::{Scaler, ScalingDecision};
use super::stop::Stop;
use crate::keyed::Keys;
use crate::measurements::Load;
use crate::plan::{Plan, Protocol, path_name};
use crate::program::{CloseReason, ClosingWorker, Launcher, OutputEnd, Report, Request, Worker};
use crate::samples::{Input, StepContents};

/// How often timeouts are checked while there is work or trouble, and while there is none.
const BUSY_TICK: Duration = Duration::from_millis(10);
const IDLE_TICK: Duration = Duration::from_millis(250);
/// A short processing cap is checked this many times within its length.
const CHECKS_PER_CAP: u32 = 4;

/// Turns a stage's inputs into outcomes.
///
/// Call [`advance`](Self::advance) after any other call, and again after each [`wait`](Self::wait).
pub struct Engine {
    plan: Arc<Plan>,
    dispatcher: Dispatcher,
    paths: Paths,
    scaler: Scaler,
    launcher: Launcher,
    gate: Gate,
    /// The workers of the path in use.
    workers: Vec<Worker>,
    /// No job is given out while a worker is closing.
    closing: Option<ClosingWorker>,
    stop: Option<Stop>,
    /// No path is given up for breaking the SLA until this job is the oldest. Otherwise one slow
    /// input would be started again for ever.
    sla_exempt_below: u64,
    /// The time that all workers together have spent on requests.
    busy: Duration,
}

impl Engine {
    pub fn new(plan: Plan) -> Self {
        let plan = Arc::new(plan);
        let now = Instant::now();
        Self {
            dispatcher: Dispatcher::new(plan.clone(), now),
            paths: Paths::new(plan.clone(), now),
            scaler: Scaler::new(plan.sla, plan.max_workers, now),
            launcher: Launcher::new(plan.clone()),
            gate: Gate::new(&plan),
            plan,
            workers: Vec::new(),
            closing: None,
            stop: None,
            sla_exempt_below: 0,
            busy: Duration::ZERO,
        }
    }

    /// Forgets every input, and goes on from the state that a step has `saved`, and the `keys` as of that
    /// step. It fails if they were saved under other settings.
    pub fn begin(&mut self, saved: Option<Vec<u8>>, keys: Keys) -> Result<(), Error> {
        self.dispatcher.begin(saved, keys, &mut self.workers)?;
        self.closing = None;
        self.stop = None;
        Ok(())
    }

    /// Whether the engine takes another input.
    pub fn has_room(&self) -> bool {
        self.dispatcher.pipeline().has_room(self.dispatcher.jobs()) && self.stop.is_none()
    }

    /// Whether every outcome has been taken, and what is left waits for time or for a sender.
    pub fn is_idle(&self) -> bool {
        self.dispatcher.jobs().is_empty() && self.dispatcher.pipeline().is_idle()
    }

    /// How hard the engine is working.
    pub fn load(&self) -> Load {
        let now = Instant::now();
        Load {
            busy: self.busy,
            gate_wait: self.gate.waited(now),
            lag: self.lag(now),
            queued: self.dispatcher.pipeline().queued(),
            held: self.dispatcher.pipeline().held(),
            keys: self.dispatcher.pipeline().key_count(),
            workers: self.workers.len(),
        }
    }

    fn lag(&self, now: Instant) -> Duration {
        let oldest = self.dispatcher.pipeline().oldest_time(self.dispatcher.jobs());
        oldest.map_or(Duration::ZERO, |time| now.saturating_duration_since(time))
    }

    /// How many keys have a timer that has not fired.
    pub fn keys_with_timers(&self) -> usize {
        self.dispatcher.pipeline().keys_with_timers()
    }

    /// The name of the path in use, and how many workers it has.
    pub fn activity(&self) -> (String, u32) {
        (self.paths.active().map_or("none".into(), path_name), self.workers.len() as u32)
    }

    /// How many times a path has failed since any answered an input, and the last failure's
    /// message.
    pub fn failures_since_last_answer(&self) -> (u32, &str) {
        self.paths.failures_since_last_answer()
    }

    /// Takes an input. It fails if a join or window has outgrown its limit, and the engine is then
    /// of no further use.
    pub fn push(&mut self, input: Input) -> Result<(), Error> {
        self.scaler.note_input();
        self.dispatcher.push(input)
    }

    /// The stamp at which the engine wants a [mark](Self::push_mark), if no input comes to move its time.
    pub fn wanted_mark(&self) -> Option<Timestamp> {
        self.dispatcher.pipeline().wanted_mark()
    }

    /// Says that every input which is stamped up to `through` has been pushed.
    pub fn push_mark(&mut self, through: Timestamp) {
        self.dispatcher.pipeline_mut().push_mark(through);
    }

    /// Says that no input is to come, on any edge, whose source stamp is at most `through`.
    pub fn push_progress(&mut self, through: Timestamp) {
        self.dispatcher.pipeline_mut().push_progress(through);
    }

    /// Takes what is to be stored now, as one step.
    pub fn take_step(&mut self) -> Option<StepContents> {
        self.next_step(false)
    }

    /// Like [`take_step`](Self::take_step), but also takes what the stage's consistency holds back.
    pub fn flush_step(&mut self) -> Option<StepContents> {
        self.next_step(true)
    }

    fn next_step(&mut self, flush: bool) -> Option<StepContents> {
        let now = Instant::now();
        self.advance_inputs(now);
        self.dispatcher.gather(now);
        let pipeline = self.dispatcher.pipeline_mut();
        let Some(stop) = &mut self.stop else { return pipeline.take_step(flush, now) };
        pipeline.add_extra(&mut stop.extra, now);
        let step = pipeline.take_step(true, now);
        stop.is_drained = step.is_none();
        step
    }

    /// Moves inputs on as far as they go without a worker.
    fn advance_inputs(&mut self, now: Instant) {
        if let Err(error) = self.dispatcher.advance(now) {
            self.stop.get_or_insert(Stop::new(error));
        }
    }

    /// Closes the remaining windows and fires the timers. Then closes the workers one after another, in
    /// case they have more to write. Call it whenever the engine is idle after the last input, until it
    /// returns true to say that the engine has finished.
    pub fn wind_down(&mut self) -> bool {
        if self.closing.is_some() || self.stop.is_some() || !self.dispatcher.pipeline_mut().end() {
            return false;
        }
        let Some(worker) = self.workers.pop() else { return true };
        if self.plan.has_checkpoints() {
            // The last checkpoint has shown that no line is missing or extra.
            return true;
        }
        self.scaler.shut_down();
        self.closing = Some(self.begin_closing(worker, CloseReason::Finished, Instant::now()));
        false
    }

    /// Checks for stalls, starts or stops workers, and gives out jobs.
    ///
    /// It fails if the stage's only program cannot be started at all, or if trying again could not
    /// help. All that could be stored has been taken by then.
    pub fn advance(&mut self) -> Result<(), Error> {
        let now = Instant::now();
        let result = self.advance_workers(now);
        self.gate.settle(&mut self.workers, now);
        result
    }

    fn advance_workers(&mut self, now: Instant) -> Result<(), Error> {
        self.advance_inputs(now);
        if let Some(closing) = self.closing.take_if(|closing| closing.is_overdue(now)) {
            self.finish_closing(closing, false, now);
        }
        if let Some(stop) = &self.stop {
            return if stop.is_drained { Err(stop.error.clone()) } else { Ok(()) };
        }
        if !self.plan.has_program() {
            self.paths.choose(false, now);
            return Ok(());
        }
        if self.closing.is_some() || self.scaler.wanted_workers() == 0 {
            return Ok(());
        }
        self.enforce_cap(now);
        if let Some((index, problem)) = self.find_stalled_worker(now) {
            // Only with no fallback to turn to is it worth the time to find out what is wrong.
            if !self.plan.has_fallback() {
                let worker = self.workers.remove(index);
                self.closing = Some(self.begin_closing(worker, CloseReason::Stalled(problem), now));
                return Ok(());
            }
            self.fail_worker(index, &problem, now);
        }
        self.review_sla(now);
        self.adjust_workers(now)?;
        // A worker beyond the wanted number gets no more jobs, so that it can be stopped.
        let in_service = self.workers.len().min(self.scaler.wanted_workers());
        let workers = &mut self.workers[..in_service];
        self.dispatcher.dispatch(workers, &mut self.paths, &mut self.gate, now)?;
        for worker in &mut self.workers {
            worker.flush();
        }
        self.paths.advance_probe(&mut self.launcher, self.dispatcher.checkpoint(), now);
        Ok(())
    }

    /// Replaces each worker that has been at one job for longer than the processing cap. That is no
    /// failure of its path.
    fn enforce_cap(&mut self, now: Instant) {
        let Some(limit) = self.plan.cap.as_ref().map(|cap| cap.limit) else { return };
        while let Some((index, job)) = (self.workers.iter_mut().enumerate())
            .find_map(|(index, worker)| Some((index, worker.job_over(limit, now)?)))
        {
            let worker = self.workers.remove(index);
            self.dispatcher.retire_capped(worker, job, &mut self.workers);
            self.busy += limit;
            self.scaler.note_busy(limit);
            self.advance_inputs(now);
        }
    }

    /// The index of the first worker whose answer is overdue, and the problem to report.
    fn find_stalled_worker(&self, now: Instant) -> Option<(usize, String)> {
        self.workers.iter().enumerate().find_map(|(index, worker)| {
            Some((index, worker.check_stall(self.plan.stall_timeout, now)?))
        })
    }

    /// Tells the scaler how long the oldest input has waited. The scaler may then want more or
    /// fewer workers, or give up the path because it cannot keep the SLA.
    fn review_sla(&mut self, now: Instant) {
        if self.plan.sla.is_none() {
            return;
        }
        let jobs = self.dispatcher.jobs();
        let latency = self.lag(now);
        let is_starting = jobs.first_id() < self.sla_exempt_below
            || self.workers.len() < self.scaler.wanted_workers()
            || !self.workers.iter().all(Worker::has_answered)
            || self.gate.is_holding_up(now);
        match self.scaler.review(latency, is_starting, now) {
            Some(ScalingDecision::GiveUp) => {
                self.sla_exempt_below = jobs.first_waiting_id();
                let problem = format!("keeps breaking the SLA, with a latency of {latency:.1?}");
                self.fail_path(&problem, now);
            }
            Some(ScalingDecision::AddWorker | ScalingDecision::RemoveWorker) => {
                let wanted = self.scaler.wanted_workers();
                (self.plan.log)(&format!("workers: {wanted}, at a latency of {latency:.1?}"));
            }
            None => {}
        }
    }

    /// Stops a spare worker once it is idle, or starts workers until there are as many as are
    /// wanted.
    fn adjust_workers(&mut self, now: Instant) -> Result<(), Error> {
        let wanted = self.scaler.wanted_workers();
        if self.workers.len() > wanted {
            self.workers.pop_if(|last| last.is_quiet(now));
        }
        while self.workers.len() < wanted {
            let is_restart = self.launcher.attempts() > 0;
            let Some(path) = self.paths.choose(is_restart, now) else { break };
            match self.launcher.start(path, self.dispatcher.checkpoint(), now) {
                Ok(worker) => self.workers.push(worker),
                Err(problem) if !is_restart && !self.plan.has_fallback() => {
                    return Err(Error::Invalid(problem));
                }
                Err(problem) => self.fail_path(&problem, now),
            }
        }
        Ok(())
    }

    /// Waits for a report to pass to [`handle`](Self::handle). `None` means that it is time to
    /// check the timeouts, or that the stage's turn at the gate has come. It is safe to cancel.
    pub async fn wait(&mut self) -> Option<Report> {
        let is_busy = !self.is_idle()
            || self.closing.is_some()
            || self.stop.is_some()
            || self.paths.active() != Some(0);
        let cap_tick = self.plan.cap.as_ref().map_or(BUSY_TICK, |cap| cap.limit / CHECKS_PER_CAP);
        let tick = if is_busy { cap_tick.min(BUSY_TICK) } else { IDLE_TICK };
        tokio::select! {
            biased;
            report = tokio::time::timeout(tick, self.launcher.next_report()) => report.ok().flatten(),
            () = self.gate.wait() => None,
        }
    }

    /// Routes a report to the probe, the closing worker or a worker in service. One from a worker
    /// that has been retired is dropped.
    pub async fn handle(&mut self, report: Report) {
        let now = Instant::now();
        let id = report.worker_id;
        if self.paths.is_probe(id) {
            let max_answer_time = self.scaler.max_answer_time();
            if let Some(recovered) = self.paths.handle_probe_report(report, max_answer_time, now) {
                self.retire_workers();
                self.workers.push(recovered);
                self.dispatcher.restore_checkpoint(&mut self.workers);
            }
        } else if let Some(mut closing) = self.closing.take_if(|closing| closing.worker_id() == id)
        {
            match report.lines {
                Ok(lines) => {
                    closing.add_lines(lines, self.plan.max_line_bytes, now);
                    self.closing = Some(closing);
                }
                Err(end) => self.finish_closing(closing, end == OutputEnd::Closed, now),
            }
        } else if let Some(index) = self.workers.iter().position(|worker| worker.id() == id) {
            match report.lines {
                Ok(lines) => self.handle_lines(index, lines, now),
                Err(end) => self.handle_output_end(index, end, now).await,
            }
        }
    }

    /// Takes the lines that the worker at `index` has written as answers, and fails the worker if
    /// one is bad. Too many lines under the `lines` protocol may have put answers with the wrong
    /// inputs, and so can stop the stage.
    fn handle_lines(&mut self, index: usize, lines: Vec<Vec<u8>>, now: Instant) {
        let worker = &self.workers[index];
        // Under `json` a stray line is never taken for an answer, so it is an ordinary failure. So
        // it is too if none of the worker's lines have counted yet and a fallback can take over.
        let must_stop = lines.len() > worker.pending().len()
            && self.plan.protocol == Protocol::Lines
            && (worker.has_finished_round() || !self.plan.has_fallback());
        if must_stop {
            self.close_for_extra_lines(index, lines, now);
        } else if let Err(problem) = self.take_answers(index, &lines, now) {
            self.fail_worker(index, &problem, now);
        }
    }

    /// Passes a worker's answers to the dispatcher. An error is a clause that completes a message
    /// which begins "the program".
    fn take_answers(
        &mut self,
        index: usize,
        lines: &[Vec<u8>],
        now: Instant,
    ) -> Result<(), String> {
        let worker = &mut self.workers[index];
        let busy = worker.measure_answers(lines, now)?;
        self.busy += busy;
        self.scaler.note_busy(busy);
        let mut must_restore = false;
        for line in lines {
            match self.dispatcher.take_answer(worker, line, &mut self.paths)? {
                FollowUp::Nothing => {}
                FollowUp::Restore => must_restore = true,
                FollowUp::CheckpointTooLarge => {
                    self.stop = Some(Stop::checkpoint_too_large(&self.plan))
                }
            }
        }
        self.dispatcher.record_answers(worker.take_complete_round(), &mut self.paths);
        if must_restore {
            self.dispatcher.restore_checkpoint(&mut self.workers);
        }
        Ok(())
    }

    /// Fails a worker that has closed its output or written too long a line. If that line was a
    /// checkpoint, the stage stops instead.
    async fn handle_output_end(&mut self, index: usize, end: OutputEnd, now: Instant) {
        let worker = &mut self.workers[index];
        let problem = match (end, worker.pending().front()) {
            (OutputEnd::Closed, _) => worker.reap().await,
            (OutputEnd::LineTooLong, Some(Request::Checkpoint(_))) => {
                self.stop = Some(Stop::checkpoint_too_large(&self.plan));
                return;
            }
            (OutputEnd::LineTooLong, _) => {
                format!("wrote a line of over {} bytes", self.plan.max_line_bytes)
            }
        };
        self.fail_worker(index, &problem, now);
    }

    fn begin_closing(&self, worker: Worker, reason: CloseReason, now: Instant) -> ClosingWorker {
        ClosingWorker::begin(worker, reason, self.plan.stall_timeout, now)
    }

    /// Collects the rest of what a worker with too many lines writes, and retires all the others.
    fn close_for_extra_lines(&mut self, index: usize, lines: Vec<Vec<u8>>, now: Instant) {
        let worker = self.workers.remove(index);
        let mut closing = self.begin_closing(worker, CloseReason::ExtraLines, now);
        closing.add_lines(lines, self.plan.max_line_bytes, now);
        self.retire_workers();
        if let Some(earlier) = self.closing.replace(closing) {
            let (worker, ..) = earlier.finish();
            self.dispatcher.retire(worker);
        }
    }

    /// Ends the wait for a closing worker, and retires it. If its last lines show that the program
    /// writes too few or too many, the stage stops. Any other stall is an ordinary failure.
    /// `has_exited` is whether the worker ended by itself.
    fn finish_closing(&mut self, closing: ClosingWorker, has_exited: bool, now: Instant) {
        let (mut worker, reason, lines) = closing.finish();
        match reason {
            CloseReason::Stalled(_) if has_exited && lines.is_empty() => {
                self.stop = Some(Stop::too_few_lines());
            }
            CloseReason::Stalled(problem) => {
                self.handle_failure(worker, &problem, now);
                return;
            }
            CloseReason::ExtraLines | CloseReason::Finished => {
                if let Some(first_extra) = lines.get(worker.pending().len()) {
                    // The inputs of earlier rounds count as done, though their true answers may be
                    // among these lines. So these are stored too.
                    let is_shifted =
                        worker.has_finished_round() && self.plan.protocol == Protocol::Lines;
                    let extra = is_shifted.then(|| {
                        self.dispatcher.take_last_lines(&mut worker, &lines, &mut self.paths)
                    });
                    self.stop = Some(Stop::too_many_lines(first_extra, extra));
                }
            }
        }
        self.dispatcher.retire(worker);
    }

    fn retire_workers(&mut self) {
        for worker in self.workers.drain(..) {
            self.dispatcher.retire(worker);
        }
    }

    fn fail_worker(&mut self, index: usize, problem: &str, now: Instant) {
        let worker = self.workers.remove(index);
        self.handle_failure(worker, problem, now);
    }

    /// Retires a failed worker. One of several is just replaced, unless it had never answered or
    /// its input has failed before. Otherwise its whole path has failed.
    fn handle_failure(&mut self, worker: Worker, problem: &str, now: Instant) {
        let had_answered = worker.has_answered();
        let blame = self.dispatcher.retire_failed(worker, &mut self.workers, problem, now);
        let blame = match blame {
            Ok(blame) => blame,
            Err(error) => {
                self.stop = Some(Stop::new(error));
                return;
            }
        };
        if blame.failures == 1 || blame.is_dead_letter {
            self.paths.reset_backoff();
        }
        if had_answered && blame.failures <= 1 && !self.workers.is_empty() {
            (self.plan.log)(&format!("a worker {problem}; it is replaced"));
        } else {
            self.fail_path(problem, now);
        }
    }

    /// Gives up the path in use with all its workers. `problem` completes a message that begins
    /// "the program".
    fn fail_path(&mut self, problem: &str, now: Instant) {
        let had_path = self.paths.fail_active(problem, now);
        if had_path {
            self.retire_workers();
            self.dispatcher.restore_checkpoint(&mut self.workers);
        }
    }
}
