//! The way from an input to its job, and from a job's verdict to a step.
//!
//! A plain stage makes a job of each input as it comes, and stores the jobs in that order. A stage with
//! a queue, partitions or edges first passes its inputs through an `Intake`. A keyed stage then passes
//! them through a `Sequencer`, which keeps the order itself: its calls become jobs only when a worker is
//! ready, and their verdicts go back to it as soon as they are in.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::value::RawValue;
use tidings_client::{Error, Timestamp};

use super::job::Purpose;
use super::jobs::Jobs;
use super::rows::Rows;
use super::state::SavedState;
use crate::fields::Reading;
use crate::keyed::{Arrival, Entry, Intake, Keys, PendingStep, Sequencer};
use crate::outcome::{Answer, Outcome, Verdict};
use crate::plan::{Plan, path_name};
use crate::policies::Consistency;
use crate::program::line_protocol;
use crate::routing::{self, Origin};
use crate::samples::{Input, StepContents};

/// Where inputs leave the queue on demand, at most this many wait outside it for their keys' turns.
const MAX_WAITING_FOR_KEYS: usize = 16;
/// How often a stage that must know how far its sources are complete asks for a mark. It asks less
/// often while no input comes.
const MIN_MARK_INTERVAL: Duration = Duration::from_millis(100);
const MAX_MARK_INTERVAL: Duration = Duration::from_secs(1);

/// All of a stage's inputs and state, except its jobs.
pub struct Pipeline {
    plan: Arc<Plan>,
    intake: Option<Intake>,
    sequencer: Option<Sequencer>,
    /// A plain stage's join and window as of the newest input. Those in `saved` lag behind.
    rows: Rows,
    saved: SavedState,
    step: PendingStep,
    last_mark: Timestamp,
    /// The mark that is wanted for the sake of progress, and how long after the last it was set.
    next_mark: Option<Timestamp>,
    mark_interval: Duration,
}

impl Pipeline {
    /// A pipeline with no state, which takes no input.
    pub fn idle(plan: Arc<Plan>) -> Self {
        Self {
            step: PendingStep::new(plan.clone()),
            plan,
            intake: None,
            sequencer: None,
            rows: Rows::default(),
            saved: SavedState::default(),
            last_mark: Timestamp::START,
            next_mark: None,
            mark_interval: MIN_MARK_INTERVAL,
        }
    }

    /// Goes on from what a step has `saved`, and the `keys` as of that step.
    pub fn new(
        plan: Arc<Plan>,
        saved: Option<Vec<u8>>,
        mut keys: Keys,
        now: Instant,
    ) -> Result<Self, Error> {
        let mut pipeline = Self::idle(plan.clone());
        if saved.is_none() && plan.is_keyed() {
            // The settings are saved at once, so that a copy with others is refused from the start.
            pipeline.step.add(Outcome::default(), now);
        }
        pipeline.saved = SavedState::decode(saved, &plan)?;
        pipeline.rows = pipeline.saved.rows().clone();
        pipeline.step.begin_with(&keys);
        if Intake::is_needed(&plan) {
            pipeline.intake = Some(Intake::new(plan.clone(), &mut keys, now)?);
        }
        if let Some(time) = pipeline.saved.time() {
            pipeline.sequencer = Some(Sequencer::new(plan, time.clone(), keys)?);
        }
        pipeline.plan_mark();
        Ok(pipeline)
    }

    pub fn has_room(&self, jobs: &Jobs) -> bool {
        self.intake.as_ref().map_or_else(|| jobs.has_room(), Intake::has_room)
    }

    /// Whether nothing is left to do or to store, except what waits for time or for a sender.
    pub fn is_idle(&self) -> bool {
        self.intake.as_ref().is_none_or(Intake::is_idle)
            && self.sequencer.as_ref().is_none_or(Sequencer::is_idle)
            && !self.step.has_outcomes()
    }

    /// When the oldest input that is not done was stored.
    pub fn oldest_time(&self, jobs: &Jobs) -> Option<Instant> {
        let in_progress =
            self.sequencer.as_ref().map_or_else(|| jobs.oldest_time(), Sequencer::oldest_time);
        in_progress.into_iter().chain(self.intake.as_ref().and_then(Intake::oldest_time)).min()
    }

    /// How many inputs wait in the intake.
    pub fn queued(&self) -> usize {
        self.intake.as_ref().map_or(0, Intake::len)
    }

    /// How many inputs are kept as keys, as of the last outcome that was put in a step.
    pub fn held(&self) -> usize {
        self.step.held_inputs()
    }

    /// The program's last checkpoint, if it has made one.
    pub fn checkpoint(&self) -> Option<&RawValue> {
        self.saved.checkpoint()
    }

    pub fn set_checkpoint(&mut self, state: Box<RawValue>, now: Instant) {
        self.saved.set_checkpoint(state);
        if self.is_lazy() {
            self.step.note_state_changed(now);
        }
    }

    fn is_lazy(&self) -> bool {
        matches!(self.plan.consistency, Consistency::Lazy(_))
    }

    /// Takes an input. It fails if a join or window has outgrown its limit.
    pub fn push(&mut self, input: Input, jobs: &mut Jobs) -> Result<(), Error> {
        self.mark_interval = Duration::ZERO;
        match &mut self.intake {
            Some(intake) => intake.push(input),
            None => self.add_job(Entry::new(input, Reading::PLAIN), jobs)?,
        }
        Ok(())
    }

    /// The stamp up to which the stage wants to know that it has had every input.
    pub fn wanted_mark(&self) -> Option<Timestamp> {
        let due = self.sequencer.as_ref().and_then(Sequencer::next_due);
        let due = due.filter(|&due| due > self.last_mark && self.plan.reads_sources());
        due.into_iter().chain(self.next_mark).min()
    }

    /// Records that every input which is stamped up to `through` has been pushed.
    pub fn push_mark(&mut self, through: Timestamp) {
        self.last_mark = self.last_mark.max(through);
        if let Some(intake) = &mut self.intake {
            intake.push_mark(through);
        }
        if self.next_mark.is_some_and(|wanted| wanted <= through) {
            self.plan_mark();
        }
    }

    /// Sets the next mark of a stage whose progress depends on how far it has read its sources.
    fn plan_mark(&mut self) {
        let plan = &self.plan;
        if plan.reads_sources() && (plan.reports_progress() || !plan.upstreams.is_empty()) {
            self.mark_interval =
                (2 * self.mark_interval).clamp(MIN_MARK_INTERVAL, MAX_MARK_INTERVAL);
            let time = plan.client.as_ref().and_then(|client| client.time_if_known());
            self.next_mark =
                Some(time.unwrap_or_default().max(self.last_mark) + self.mark_interval);
        }
    }

    /// Records that no input is to come, on any edge, whose source stamp is at most `through`.
    pub fn push_progress(&mut self, through: Timestamp) {
        if let Some(intake) = &mut self.intake {
            intake.push_progress(through);
        }
    }

    /// Says that no input is left, when the pipeline is idle. Returns true once every window has
    /// closed and the timers have fired.
    pub fn end(&mut self) -> bool {
        self.sequencer.as_mut().is_none_or(Sequencer::end)
    }

    pub fn key_count(&self) -> usize {
        self.sequencer.as_ref().map_or(0, Sequencer::key_count)
    }

    /// How many keys have a timer that has not fired.
    pub fn keys_with_timers(&self) -> usize {
        self.sequencer.as_ref().map_or(0, Sequencer::keys_with_timers)
    }

    /// Moves inputs on as far as they go without a worker. It fails if a join or window has outgrown
    /// its limit.
    pub fn advance(&mut self, jobs: &mut Jobs, now: Instant) -> Result<(), Error> {
        let Some(intake) = &mut self.intake else { return Ok(()) };
        intake.advance();
        let is_on_demand = self.plan.is_on_demand();
        if let Some(sequencer) = &mut self.sequencer {
            for (ticket, verdict) in jobs.take_finished_calls() {
                sequencer.finish(ticket, verdict);
            }
        }
        loop {
            // The inputs of windows, and those of a stage with no program, need no worker.
            let may_start = match &self.sequencer {
                Some(sequencer) if self.plan.time_window.is_some() => sequencer.uncalled() == 0,
                _ => !self.plan.has_program(),
            };
            if !self.pass_one(jobs, may_start || !is_on_demand, now)? {
                return Ok(());
            }
        }
    }

    /// Makes the next job, unless one is already waiting for a worker.
    pub fn refill(&mut self, jobs: &mut Jobs, now: Instant) -> Result<(), Error> {
        while !jobs.has_waiting() {
            let mut may_start = true;
            if let Some(sequencer) = &mut self.sequencer {
                sequencer.advance(now);
                if let Some(call) = sequencer.next_call() {
                    match call.line {
                        Ok(line) => jobs.push(Purpose::Call(call.ticket), call.origin, Ok(line)),
                        Err(reason) => {
                            sequencer.finish(call.ticket, Verdict::DeadLetter(reason, 0))
                        }
                    }
                    continue;
                }
                may_start = sequencer.uncalled() < MAX_WAITING_FOR_KEYS;
            }
            if !self.pass_one(jobs, may_start, now)? {
                break;
            }
        }
        Ok(())
    }

    /// A line other than those of the jobs, on which a program that keeps failing can be tried.
    pub fn trial_line(&mut self) -> Option<Vec<u8>> {
        self.sequencer.as_mut()?.trial_line()
    }

    /// Passes one arrival on from the intake, if there is room for it. Returns whether it did.
    fn pass_one(&mut self, jobs: &mut Jobs, may_start: bool, now: Instant) -> Result<bool, Error> {
        let Some(intake) = &mut self.intake else { return Ok(false) };
        if !self.sequencer.as_mut().map_or(jobs.has_room(), |sequencer| sequencer.advance(now)) {
            return Ok(false);
        }
        let arrival = intake.pop(may_start, now).or_else(|| {
            intake.advance();
            intake.pop(may_start, now)
        });
        let Some(arrival) = arrival else { return Ok(false) };
        match (&mut self.sequencer, arrival) {
            (Some(sequencer), arrival) => sequencer.push(arrival),
            (None, Arrival::Input(entry)) => self.add_job(entry, jobs)?,
            (None, Arrival::Done(outcome)) => jobs.push_done(outcome),
            (None, Arrival::Mark(through)) => jobs.push_done(Outcome::of_progress(through)),
        }
        Ok(true)
    }

    /// Makes a job of a plain stage's input. It fails if a join or window has outgrown its limit.
    fn add_job(&mut self, entry: Entry, jobs: &mut Jobs) -> Result<(), Error> {
        let (input, outcome) = entry.finish(&self.plan);
        let origin = Origin::of_input(&input, &self.plan);
        let line = self.line_for(&input, &origin);
        let line = match routing::check_room(&origin.attributes, &self.plan) {
            Ok(()) => line,
            Err(reason) => Err(Verdict::DeadLetter(reason, 0)),
        };
        jobs.push(Purpose::Store(outcome, Some(input)), origin, line);
        self.rows.check_size(&self.plan)
    }

    /// Adds an input to any join or window, and returns the line that the program gets for it. If the
    /// program is not to get it, as while a join is incomplete, it returns the verdict instead.
    fn line_for(&mut self, input: &Input, origin: &Origin) -> Result<Vec<u8>, Verdict> {
        let plan = &self.plan;
        if !plan.has_program() {
            let payload = Some(input.payload.clone());
            return Err(routing::verdict_for(payload, origin, &path_name(0), plan));
        }
        let dead = |reason| Verdict::DeadLetter(reason, 0);
        let mut row = None;
        if plan.has_rows() {
            let added = self.rows.add(input, plan).map_err(dead)?;
            row = Some(added.ok_or(Verdict::Answered(Answer::default()))?);
        }
        line_protocol::encode_input(input, row.as_deref(), plan.protocol).map_err(dead)
    }

    /// Puts the outcomes that are ready into the next step, in order. A program's last checkpoint covers
    /// the jobs before `checkpointed`, which must all be in one step with it.
    pub fn gather(&mut self, jobs: &mut Jobs, checkpointed: u64, now: Instant) {
        if let Some(sequencer) = &mut self.sequencer {
            while !self.step.is_full()
                && let Some(outcome) = sequencer.pop(now)
            {
                self.step.add(outcome, now);
            }
            return;
        }
        let waits_for_checkpoint = self.plan.has_checkpoints() && !self.is_lazy();
        while jobs.first_id() < checkpointed || !(waits_for_checkpoint || self.step.is_full()) {
            let Some((mut outcome, input, verdict)) = jobs.pop_done() else { break };
            if let Some(input) = input {
                self.saved.add_input(&input, &self.plan);
                routing::add_verdict(&mut outcome, input, verdict, &self.plan);
            }
            self.step.add(outcome, now);
        }
    }

    /// Adds outcomes that belong to no input to the next step, as many as fit.
    pub fn add_extra(&mut self, outcomes: &mut impl Iterator<Item = Outcome>, now: Instant) {
        while !self.step.is_full()
            && let Some(outcome) = outcomes.next()
        {
            self.step.add(outcome, now);
        }
    }

    /// Takes the next step if it is due, or with `flush` if there is anything to store.
    pub fn take_step(&mut self, flush: bool, now: Instant) -> Option<StepContents> {
        let (mut contents, saves_state) = self.step.take(flush, now)?;
        // A stage with keys saves its position with every step, even when it is lazy. The position is small,
        // and must match the removals of keys, which are never delayed.
        if self.plan.has_keyed_state() || (saves_state && self.plan.is_stateful()) {
            if let Some(sequencer) = &self.sequencer {
                self.saved.set_time(sequencer.saved());
            }
            self.saved.set_holds_inputs(self.held() > 0);
            contents.state = Some(self.saved.encode());
        }
        Some(contents)
    }
}
