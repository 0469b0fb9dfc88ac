//! The samples of `--lines` that are on their way, and the count of what became of them.

use std::collections::VecDeque;

use tidings_client::{Error, Receipt, Stamp};

use crate::failure::{Failure, Outcome, Status};

/// Reading waits while this many samples have no outcome.
const MOST_IN_FLIGHT: usize = 65_536;

#[derive(Debug, Default)]
pub struct Pipeline {
    /// Each with its line's number.
    receipts: VecDeque<(u64, Receipt)>,
    pub done: u64,
    pub last_stamp: Option<Stamp>,
    unknown: u64,
    is_best_effort: bool,
    /// Best-effort samples that were on their way to a broker that was lost.
    pub unconfirmed: u64,
    /// That of the earliest line.
    failure: Option<(u64, Failure)>,
}

impl Pipeline {
    pub fn new(is_best_effort: bool) -> Self {
        Self { is_best_effort, ..Self::default() }
    }

    pub fn push(&mut self, line: u64, receipt: Outcome<Receipt>) {
        match receipt {
            Ok(receipt) => self.receipts.push_back((line, receipt)),
            Err(failure) => self.fail(line, failure),
        }
    }

    fn fail(&mut self, line: u64, failure: Failure) {
        if self.failure.as_ref().is_none_or(|(earlier, _)| line < *earlier) {
            self.failure = Some((line, failure));
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn is_full(&self) -> bool {
        self.receipts.len() >= MOST_IN_FLIGHT
    }

    pub fn is_empty(&self) -> bool {
        self.receipts.is_empty()
    }

    /// Waits for the oldest sample, and counts it and any others that are ready. After one timeout
    /// the rest are given up too. It is safe to cancel.
    pub async fn settle_some(&mut self) {
        let Some((_, oldest)) = self.receipts.front() else { return };
        oldest.ready().await;
        let ready =
            self.receipts.iter().take_while(|(_, receipt)| receipt.outcome().is_some()).count();
        for _ in 0..if ready == 0 { self.receipts.len() } else { ready } {
            let (line, receipt) = self.receipts.pop_front().expect("it was counted");
            match receipt.give_up() {
                Ok(stamp) => (self.done, self.last_stamp) = (self.done + 1, stamp),
                Err(Error::OutcomeUnknown(_)) if self.is_best_effort => self.unconfirmed += 1,
                Err(error) => {
                    self.unknown += u64::from(matches!(error, Error::OutcomeUnknown(_)));
                    self.fail(line, error.into());
                }
            }
        }
    }

    /// Waits for every sample. `verb` is what has happened to those that succeeded.
    pub async fn finish(&mut self, verb: &str) -> Outcome {
        while !self.is_empty() {
            self.settle_some().await;
        }
        let Some((line, Failure { status, message })) = self.failure.take() else { return Ok(()) };
        let message = format!("line {line}: {message}; {} {verb}", self.done);
        Err(match self.unknown {
            0 => Failure::new(status, message),
            unknown => Failure::new(Status::Unknown, format!("{message}, {unknown} unknown")),
        })
    }
}
