//! Which of a stage's paths is in use: the main program, or one of its fallbacks.
//!
//! The engine reports failures here and asks which path to start workers of. While a fallback is in
//! use, a better path is probed after each of its pauses, and is used again once it has recovered.
//!
//! Each path has a circuit *breaker*, which opens when the path fails and keeps it out of use for a
//! pause. A *probe* is one worker of such a path, which is tried on copies of inputs. A lower index
//! is a better path.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::value::RawValue;

use super::breaker::Breakers;
use super::probe::Probe;
use crate::plan::{Plan, path_name};
use crate::program::{Launcher, Report, Worker};

/// The choice among a stage's paths, each known by its index in the plan.
pub struct Paths {
    plan: Arc<Plan>,
    /// The path in use. `None` from a failure until a breaker allows another start.
    active: Option<usize>,
    /// What operators call each path.
    names: Vec<String>,
    breakers: Breakers,
    probe: Option<Probe>,
    /// The last input line that a fallback was given, on which a probe is tried.
    probe_line: Option<Vec<u8>>,
    failures_since_last_answer: u32,
    last_failure: String,
}

impl Paths {
    pub fn new(plan: Arc<Plan>, now: Instant) -> Self {
        Self {
            names: (0..plan.paths.len()).map(path_name).collect(),
            breakers: Breakers::new(plan.paths.len(), now),
            plan,
            active: None,
            probe: None,
            probe_line: None,
            failures_since_last_answer: 0,
            last_failure: String::new(),
        }
    }

    pub fn active(&self) -> Option<usize> {
        self.active
    }

    /// The name of the path in use, or of the main one if none is.
    pub fn name(&self) -> &str {
        &self.names[self.active.unwrap_or(0)]
    }

    /// The path in use, or else the best that its circuit breaker allows, which is then in use.
    /// `None` if none is allowed. If `is_restart` and the stage has fallbacks, a new choice is
    /// logged.
    pub fn choose(&mut self, is_restart: bool, now: Instant) -> Option<usize> {
        if self.active.is_none() {
            let path = self.breakers.choose(now)?;
            self.active = Some(path);
            if is_restart && self.plan.has_fallback() {
                (self.plan.log)(&format!("using {}", path_name(path)));
            }
        }
        self.active
    }

    /// Gives up the path in use, and any probe. `problem` completes a message that begins "the
    /// program". Returns false if no path was in use.
    pub fn fail_active(&mut self, problem: &str, now: Instant) -> bool {
        let Some(path) = self.active.take() else { return false };
        self.last_failure = format!("{} has failed: the program {problem}", path_name(path));
        (self.plan.log)(&self.last_failure);
        self.failures_since_last_answer += 1;
        self.breakers.open(path, now);
        self.probe = None;
        true
    }

    /// Makes the active path's next pause the shortest, because an input may be at fault rather
    /// than the program.
    pub fn reset_backoff(&mut self) {
        if let Some(path) = self.active {
            self.breakers.reset_backoff(path);
        }
    }

    /// Records that the program in use has answered an input.
    pub fn note_answer(&mut self) {
        self.failures_since_last_answer = 0;
    }

    /// How many times a path has failed since any answered an input, and the last failure's
    /// message.
    pub fn failures_since_last_answer(&self) -> (u32, &str) {
        (self.failures_since_last_answer, &self.last_failure)
    }

    /// Keeps a copy of an input's line for probes, if a fallback is in use.
    pub fn note_input_line(&mut self, line: &[u8]) {
        if self.active.is_some_and(|path| path > 0) {
            self.probe_line = Some(line.to_vec());
        }
    }

    /// Starts a probe of a better path if one is due, feeds it, and ends it if it has stalled.
    pub fn advance_probe(
        &mut self,
        launcher: &mut Launcher,
        checkpoint: Option<&RawValue>,
        now: Instant,
    ) {
        let Some(line) = &self.probe_line else { return };
        if self.probe.is_none()
            && let Some(active) = self.active
            && let Some(better) = self.breakers.due_before(active, now)
        {
            match launcher.start(better, checkpoint, now) {
                Ok(worker) => self.probe = Some(Probe::new(better, worker)),
                Err(_) => self.breakers.open(better, now),
            }
        }
        let Some(probe) = &mut self.probe else { return };
        probe.feed(line, now);
        if probe.worker().check_stall(self.plan.stall_timeout, now).is_some() {
            self.breakers.open(probe.path(), now);
            self.probe = None;
        }
    }

    pub fn is_probe(&self, worker_id: u64) -> bool {
        self.probe.as_ref().is_some_and(|probe| probe.worker().id() == worker_id)
    }

    /// Handles a report of the probe's worker. If it shows that the probed path has recovered, that
    /// path is in use from now on, and its worker is returned.
    pub fn handle_probe_report(
        &mut self,
        report: Report,
        max_answer_time: Duration,
        now: Instant,
    ) -> Option<Worker> {
        let mut probe = self.probe.take()?;
        let path = probe.path();
        let has_recovered = match report.lines {
            Ok(lines) => probe.check_answers(&lines, &self.plan, max_answer_time, now).ok(),
            Err(_) => None,
        };
        match has_recovered {
            None => self.breakers.open(path, now),
            Some(false) => self.probe = Some(probe),
            Some(true) => {
                (self.plan.log)(&format!("{} has recovered, and is used again", path_name(path)));
                self.breakers.close(path, now);
                self.active = Some(path);
                return Some(probe.into_worker());
            }
        }
        None
    }
}
