//! Tells the scenario's own keyed clients from the audits.

use std::time::Duration;

/// Who makes an operation or reads a subscription.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// One of the scenario's clients, or the reader that follows them all.
    Client,
    /// A client that reads everything again at the end of a run.
    Audit,
    /// An audit of the node that was restored from the backup.
    Restored {
        /// When the backup began.
        as_of: Duration,
    },
}

impl Caller {
    /// Whether the caller sees the restored node, whose timers run apart from the cluster's.
    pub fn is_restored(self) -> bool {
        matches!(self, Self::Restored { .. })
    }
}
