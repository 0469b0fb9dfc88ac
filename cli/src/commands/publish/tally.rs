//! The count of what became of the samples of one `pub`, as a sentence and as JSON.

use std::fmt;

use serde_json::json;
use tidings_client::{Committed, Conflict, Error, Stamp, Timestamp, Written};

use crate::failure::Failure;
use crate::output::show_time;

/// Counts the samples that succeeded. It goes by their outcomes rather than by the flags, since a
/// QoS rule may change their reliability.
#[derive(Clone, Debug, Default)]
pub struct Tally {
    /// Whether `--sequence` numbered the samples.
    is_numbered: bool,
    stored: u64,
    scheduled: u64,
    /// Samples that were not stored again, because their ids were known.
    duplicates: u64,
    /// Other samples that got no stamp. An earlier run stored them if they are numbered, and otherwise
    /// they were best-effort.
    unstamped: u64,
    last: LastSample,
    /// If a condition did not hold, the stamp of its topic's last conditional write.
    current: Option<Option<Stamp>>,
}

/// The last sample that has a stamp or is a schedule.
#[derive(Clone, Debug, Default)]
struct LastSample {
    stamp: Option<Stamp>,
    is_duplicate: bool,
    schedule: Option<String>,
    due: Option<Timestamp>,
}

impl Tally {
    pub fn new(is_numbered: bool) -> Self {
        Self { is_numbered, ..Self::default() }
    }

    /// Counts one sample by its outcome.
    pub fn count(&mut self, written: Written) {
        let Written { stamp, is_duplicate, schedule, due, .. } = written;
        match (stamp, &schedule) {
            (None, None) => {
                self.unstamped += 1;
                return;
            }
            _ if is_duplicate => self.duplicates += 1,
            (_, Some(_)) => self.scheduled += 1,
            (Some(_), None) => self.stored += 1,
        }
        self.last = LastSample { stamp, is_duplicate, schedule, due };
    }

    /// Counts the samples of an atomic batch.
    pub fn count_batch(&mut self, committed: &Committed) {
        let Committed { stamps, is_duplicate, .. } = committed;
        let count = if *is_duplicate { &mut self.duplicates } else { &mut self.stored };
        *count += stamps.len() as u64;
        let stamp = stamps.last().copied();
        self.last = LastSample { stamp, is_duplicate: *is_duplicate, ..LastSample::default() };
    }

    /// Turns the error of a write into a failure, and keeps what a failed condition has revealed.
    pub fn record_error(&mut self, error: Error) -> Failure {
        if let Error::Conflict(Conflict::Condition { current, .. }) = &error {
            self.current = Some(*current);
        }
        error.into()
    }

    /// What became of the sample of a run that had only one.
    pub fn describe_one(&self) -> String {
        let LastSample { stamp, is_duplicate, schedule, due } = &self.last;
        match (schedule, stamp, due) {
            (Some(name), ..) if *is_duplicate => {
                format!("duplicate: this id was scheduled before, as {name:?}")
            }
            (Some(name), _, Some(due)) => {
                format!("scheduled as {name:?}, due at {}", show_time(*due))
            }
            (None, Some(stamp), _) if *is_duplicate => {
                format!("duplicate: this id was stored before, as {stamp}")
            }
            (None, Some(stamp), _) => format!("stored as {stamp}"),
            _ => self.to_string(),
        }
    }

    /// The last sample's stamp, if it has one.
    pub fn last_stamp(&self) -> Option<Stamp> {
        self.last.stamp
    }

    /// The object that `pub --json` prints.
    pub fn to_json(&self) -> serde_json::Value {
        let skipped = if self.is_numbered { self.unstamped } else { 0 };
        let mut report = json!({
            "published": self.stored + self.scheduled + self.unstamped - skipped,
            "stored": self.stored,
            "scheduled": self.scheduled,
            "skipped": skipped,
            "duplicates": self.duplicates,
            "stamp": self.last.stamp.map(|stamp| stamp.to_string()),
            "duplicate": self.last.is_duplicate,
            "schedule": self.last.schedule,
            "due": self.last.due.map(|due| due.to_string()),
        });
        if let Some(current) = self.current {
            report["current"] = current.map(|stamp| stamp.to_string()).into();
        }
        report
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.stored, self.unstamped, self.is_numbered) {
            _ if self.last.schedule.is_some() => write!(f, "{} scheduled", self.scheduled),
            (stored, 0, _) => write!(f, "{stored} stored"),
            (stored, old, true) => write!(
                f,
                "{stored} stored, {old} skipped because an earlier run stored their numbers"
            ),
            (0, sent, false) => write!(f, "{sent} sent"),
            (stored, sent, false) => write!(f, "{stored} stored, {sent} sent"),
        }?;
        match self.duplicates {
            0 => Ok(()),
            1 => write!(f, ", 1 duplicate"),
            duplicates => write!(f, ", {duplicates} duplicates"),
        }
    }
}
