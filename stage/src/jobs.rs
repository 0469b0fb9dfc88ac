//! The inputs that are not yet stored as done, in order, and which of them are to blame for failures.

use std::collections::{BTreeSet, VecDeque};
use std::time::SystemTime;

use tidings_client::Sample;

use crate::Output;
use crate::dialect::{OUTPUT_BYTES, attribute_bytes};

/// No further input is taken while there are this many, or their lines and outputs have this many bytes.
const MOST_JOBS: usize = 16_384;
const MOST_BYTES: usize = 32 << 20;
/// When so many inputs have failed one after another, the program is taken to be at fault.
const MOST_SUSPECTS: usize = 16;

#[derive(Debug)]
pub struct Input {
    pub topic: String,
    pub payload: Vec<u8>,
    /// When it was stored, or else when it came.
    pub time: SystemTime,
    /// A line of a file has none.
    pub sample: Option<Sample>,
}

#[derive(Debug, PartialEq)]
pub enum Done {
    /// By the path in that place.
    Answered(usize, Vec<Output>),
    /// With the reason, and after so many attempts.
    Dead(String, u32),
}

impl Done {
    pub(crate) fn bytes(&self, input: &Input) -> usize {
        match self {
            Self::Answered(_, outputs) => outputs.iter().map(Output::bytes).sum(),
            Self::Dead(reason, _) => {
                let attributes =
                    input.sample.as_ref().map_or(0, |sample| attribute_bytes(&sample.attributes()));
                4 * OUTPUT_BYTES
                    + reason.len()
                    + input.topic.len()
                    + input.payload.len()
                    + attributes
            }
        }
    }
}

struct Job {
    input: Input,
    /// One that is done from the start has none.
    line: Option<Vec<u8>>,
    done: Option<Done>,
    failures: u32,
    /// The program has answered another since this one began to fail.
    is_proven: bool,
    /// If so, and it is done again after a restore, its answer says nothing new of the program.
    was_answered: bool,
}

impl Job {
    fn bytes(&self) -> usize {
        self.input.payload.len()
            + self.line.as_ref().map_or(0, Vec::len)
            + self.done.as_ref().map_or(0, |done| done.bytes(&self.input))
    }
}

/// Each job has a number, and none is used twice.
#[derive(Default)]
pub struct Jobs {
    all: VecDeque<Job>,
    pub first: u64,
    bytes: usize,
    waiting: BTreeSet<u64>,
    /// They are passed over, to learn whether the program can answer anything.
    suspects: Vec<u64>,
    /// Since the last dead letter. A program that is broken must not turn every input into one.
    has_answered: bool,
}

impl Jobs {
    pub fn end(&self) -> u64 {
        self.first + self.all.len() as u64
    }

    pub fn has_room(&self) -> bool {
        self.all.len() < MOST_JOBS && self.bytes < MOST_BYTES
    }

    pub fn oldest(&self) -> Option<&Input> {
        self.all.front().map(|job| &job.input)
    }

    pub fn has_suspects(&self) -> bool {
        !self.suspects.is_empty()
    }

    pub fn clear(&mut self) {
        *self = Self { first: self.end(), ..Self::default() };
    }

    /// With no line it yields nothing, and with an error it is a dead letter.
    pub fn push(&mut self, input: Input, line: Result<Option<Vec<u8>>, String>) {
        let (line, done) = match line {
            Ok(Some(line)) => (Some(line), None),
            Ok(None) => (None, Some(Done::Answered(0, Vec::new()))),
            Err(reason) => (None, Some(Done::Dead(reason, 0))),
        };
        self.waiting.extend(line.is_some().then(|| self.end()));
        let job = Job { input, line, done, failures: 0, is_proven: false, was_answered: false };
        self.bytes += job.bytes();
        self.all.push_back(job);
    }

    /// Every job before this one has been given out, or needs no answer.
    pub fn given_through(&self) -> u64 {
        self.waiting.first().copied().unwrap_or(self.end())
    }

    /// Outputs that wait behind a slow one must not grow without end.
    pub fn take_next(&mut self) -> Option<(u64, &[u8])> {
        let id =
            *self.waiting.first().filter(|&&id| self.bytes < 2 * MOST_BYTES || id == self.first)?;
        self.waiting.remove(&id);
        Some((id, self.all[(id - self.first) as usize].line.as_deref()?))
    }

    fn set(&mut self, id: u64, done: Option<Done>) {
        let job = &mut self.all[(id - self.first) as usize];
        self.bytes -= job.bytes();
        job.done = done;
        self.bytes += job.bytes();
    }

    /// Returns whether earlier ones, which were passed over, now get their last attempt.
    pub fn answer(&mut self, id: u64, done: Done) -> bool {
        self.set(id, Some(done));
        let is_repeat =
            std::mem::replace(&mut self.all[(id - self.first) as usize].was_answered, true);
        if is_repeat && self.suspects.iter().all(|&suspect| suspect > id) {
            return false;
        }
        self.has_answered = true;
        let suspects = std::mem::take(&mut self.suspects);
        suspects.iter().for_each(|&id| self.all[(id - self.first) as usize].is_proven = true);
        self.waiting.extend(&suspects);
        !suspects.is_empty()
    }

    /// Has them done again, but for those that are dead or passed over.
    pub fn rewind(&mut self, ids: impl Iterator<Item = u64>) {
        for id in ids {
            let job = &self.all[(id - self.first) as usize];
            if job.line.is_some()
                && !matches!(job.done, Some(Done::Dead(..)))
                && !self.suspects.contains(&id)
            {
                self.set(id, None);
                self.waiting.insert(id);
            }
        }
    }

    /// For a job that has been rewound. Gives how often it has failed.
    pub fn blame(&mut self, id: u64, reason: &str, most_attempts: u32) -> u32 {
        let job = &mut self.all[(id - self.first) as usize];
        job.failures += 1;
        let (failures, is_proven) = (job.failures, job.is_proven);
        if failures >= most_attempts {
            self.waiting.remove(&id);
            match std::mem::take(&mut self.has_answered) || is_proven {
                true => self.set(id, Some(Done::Dead(reason.to_owned(), failures))),
                false => self.suspects.push(id),
            }
        }
        if self.waiting.last() < self.suspects.iter().max() || self.suspects.len() >= MOST_SUSPECTS
        {
            self.waiting.extend(self.suspects.drain(..));
        }
        failures
    }

    /// What the first so many would take in a step.
    pub fn step_bytes(&self, count: u64) -> usize {
        self.all
            .iter()
            .take(count as usize)
            .filter_map(|job| Some(job.done.as_ref()?.bytes(&job.input)))
            .sum()
    }

    /// The first, if it is done.
    pub fn pop(&mut self) -> Option<(Input, Done)> {
        self.bytes -= self.all.front().filter(|job| job.done.is_some())?.bytes();
        let Job { input, done, .. } = self.all.pop_front()?;
        self.first += 1;
        Some((input, done?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives which are dead, or `None` for those that are not done after many attempts.
    fn fates(fails: impl Fn(u64, u32) -> bool) -> Vec<Option<bool>> {
        fates_after(|id| id..id + 1, fails)
    }

    /// A failure undoes the jobs that `undone` gives.
    fn fates_after(
        undone: fn(u64) -> std::ops::Range<u64>,
        fails: impl Fn(u64, u32) -> bool,
    ) -> Vec<Option<bool>> {
        let mut jobs = Jobs::default();
        for _ in 0..5 {
            jobs.push(
                Input {
                    topic: "t".into(),
                    payload: Vec::new(),
                    time: SystemTime::UNIX_EPOCH,
                    sample: None,
                },
                Ok(Some(Vec::new())),
            );
        }
        for turn in 0..200 {
            let Some((id, _)) = jobs.take_next() else { break };
            if fails(id, turn) {
                jobs.rewind(undone(id));
                jobs.blame(id, "it exited", 3);
            } else {
                jobs.answer(id, Done::Answered(0, Vec::new()));
            }
        }
        jobs.all.iter().map(|job| Some(matches!(job.done.as_ref()?, Done::Dead(..)))).collect()
    }

    #[test]
    fn inputs_that_are_done_again_do_not_prove_that_a_broken_program_works() {
        let dead = fates_after(|_| 0..5, |id, _| id > 0).into_iter().map(|fate| fate == Some(true));
        assert_eq!(Vec::from_iter(dead), [false, true, false, false, false]);
    }

    #[test]
    fn inputs_that_always_fail_die_though_they_come_first_or_together() {
        assert_eq!(
            fates(|id, _| [0, 1, 3].contains(&id)),
            [true, true, false, true, false].map(Some)
        );
    }

    #[test]
    fn a_broken_program_costs_no_input_and_an_outage_one_at_most() {
        assert_eq!(fates(|_, _| true), [None; 5]);
        assert_eq!(
            fates(|_, turn| (1..100).contains(&turn)),
            [false, true, false, false, false].map(Some)
        );
    }
}
