//! The record of what keyed clients did and saw: their operations, and the samples that their readers got.
//!
//! A payload names the write that it belongs to, so that whoever sees the payload knows of that write.

mod caller;
mod operations;
mod readers;

use std::time::Duration;

pub use self::caller::Caller;
pub use self::operations::{
    KeyedOutcome, KeyedRequest, Operation, ScheduleRequest, Step, StepKind, WriteRequest,
};
pub use self::readers::{Content, Firing, ReaderLog, ReaderStart, Sighting};

/// Everything that the keyed clients of one run did and saw.
#[derive(Debug, Default)]
pub struct KeyedRecord {
    /// Every operation, in the order begun.
    pub operations: Vec<Operation>,
    /// Every subscription to keyed topics. A client that restarts has a new one.
    pub readers: Vec<ReaderLog>,
    /// When the closing audits began. Live readers are owed all that was known to be stored by then.
    pub audited_at: Option<Duration>,
}
