//! The samples of `pub --lines` that are in flight.
//!
//! A receipt is the client library's handle on the outcome of one published sample.

use std::collections::VecDeque;

use tidings_client::{Error, Receipt};

use super::tally::Tally;
use crate::failure::{Failure, Outcome, Status};
use crate::output::DataOutput;

/// Reading waits while this many samples have no outcome.
const MAX_IN_FLIGHT: usize = 65_536;

/// The receipts that are awaited, oldest first, and the outcomes so far.
#[derive(Debug, Default)]
pub struct Pipeline {
    /// Each receipt with its line's number. There are `MAX_IN_FLIGHT` at most.
    receipts: VecDeque<(u64, Receipt)>,
    pub tally: Tally,
    /// Where the name of each schedule is printed, if it is.
    names: Option<DataOutput>,
    /// Reliable samples that may or may not have been stored.
    unknown: u64,
    is_best_effort: bool,
    /// Best-effort samples that were on their way to a broker that was lost.
    pub unconfirmed: u64,
    /// The earliest line that failed, with its failure.
    failure: Option<(u64, Failure)>,
}

impl Pipeline {
    pub fn new(is_best_effort: bool, tally: Tally, names: Option<DataOutput>) -> Self {
        Self { is_best_effort, tally, names, ..Self::default() }
    }

    /// Adds a line's receipt, or the reason why the line could not be sent.
    pub fn push(&mut self, line: u64, receipt: Outcome<Receipt>) {
        debug_assert!(!self.is_full(), "the caller reads no line while the pipeline is full");
        match receipt {
            Ok(receipt) => self.receipts.push_back((line, receipt)),
            Err(failure) => self.fail(line, failure),
        }
    }

    /// Records a line's failure, unless an earlier line has failed too. Outcomes may come out of order.
    fn fail(&mut self, line: u64, failure: Failure) {
        if self.failure.as_ref().is_none_or(|(earlier, _)| line < *earlier) {
            self.failure = Some((line, failure));
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn is_full(&self) -> bool {
        self.receipts.len() >= MAX_IN_FLIGHT
    }

    pub fn is_empty(&self) -> bool {
        self.receipts.is_empty()
    }

    /// Waits for the oldest sample, and counts it and any later ones that are ready. If the oldest
    /// times out, all the rest are given up too. This is safe to cancel.
    pub async fn settle_some(&mut self) {
        let Some((_, oldest)) = self.receipts.front() else { return };
        oldest.ready().await;
        let ready =
            self.receipts.iter().take_while(|(_, receipt)| receipt.outcome().is_some()).count();
        // If even the oldest has no outcome, its timeout has run out.
        let settled = if ready == 0 { self.receipts.len() } else { ready };
        for _ in 0..settled {
            let (line, receipt) = self.receipts.pop_front().expect("it was counted");
            match receipt.give_up_written() {
                Ok(written) => {
                    if let Some(name) = &written.schedule {
                        self.print_name(line, name);
                    }
                    self.tally.count(written);
                }
                Err(Error::OutcomeUnknown(_)) if self.is_best_effort => self.unconfirmed += 1,
                Err(error) => {
                    self.unknown += u64::from(matches!(error, Error::OutcomeUnknown(_)));
                    self.fail(line, error.into());
                }
            }
        }
    }

    /// Prints the name of a line's schedule, if names are printed. Even a closed pipe is a failure, since
    /// status 0 would say that every line was published.
    fn print_name(&mut self, line: u64, name: &str) {
        if let Some(output) = &mut self.names
            && let Err(error) = output.line(name).and_then(|()| output.flush())
        {
            self.fail(line, Failure::failed(error).at("cannot print the name of its schedule"));
        }
    }

    /// Waits for every sample, and returns the earliest line's failure, if any.
    pub async fn finish(&mut self) -> Outcome {
        while !self.is_empty() {
            self.settle_some().await;
        }
        let Some((line, Failure { status, message })) = self.failure.take() else { return Ok(()) };
        let message = format!("line {line}: {message}; {}", self.tally);
        Err(match self.unknown {
            0 => Failure::new(status, message),
            unknown => Failure::new(Status::Unknown, format!("{message}, {unknown} unknown")),
        })
    }
}
