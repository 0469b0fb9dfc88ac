//! Tries a better path on copies of inputs while a fallback is in use, and discards its outputs.

use std::time::{Duration, Instant};

use crate::plan::Plan;
use crate::program::{Request, Worker, line_protocol};

/// So many good answers show that the path has recovered.
const ANSWERS_NEEDED: u32 = 5;

/// One worker of a path that has failed, on trial to see whether that path works again.
pub struct Probe {
    path: usize,
    worker: Worker,
    good_answers: u32,
}

impl Probe {
    pub fn new(path: usize, worker: Worker) -> Self {
        Self { path, worker, good_answers: 0 }
    }

    pub fn path(&self) -> usize {
        self.path
    }

    pub fn worker(&self) -> &Worker {
        &self.worker
    }

    pub fn into_worker(self) -> Worker {
        self.worker
    }

    /// Sends the worker an input's line, unless it has yet to answer the last.
    pub fn feed(&mut self, line: &[u8], now: Instant) {
        if self.worker.is_idle() {
            // The id is never looked up, since the answer is discarded.
            self.worker.send(Request::Job(0), line, now);
        }
        self.worker.flush();
    }

    /// Checks the worker's answers, and returns whether the path has now recovered. An answer that
    /// is malformed, or that took longer than `max_answer_time`, is an error.
    pub fn check_answers(
        &mut self,
        lines: &[Vec<u8>],
        plan: &Plan,
        max_answer_time: Duration,
        now: Instant,
    ) -> Result<bool, String> {
        let busy = self.worker.measure_answers(lines, now)?;
        for line in lines {
            if self.worker.pop_pending() != Some(Request::Ignored) {
                line_protocol::check_answer(line, plan)?;
                self.good_answers += 1;
            }
        }
        // The first answer is not timed, since it includes the program's start.
        if self.good_answers > 1 && busy > max_answer_time {
            return Err(format!("took {busy:.1?} for an answer, which is too slow for the SLA"));
        }
        Ok(self.good_answers >= ANSWERS_NEEDED)
    }
}
