//! [`Written`]: all that the application is told of a publish that succeeded.

use tidings_protocol::{Stamp, Timestamp};

/// The details of a publish or a write that succeeded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Written {
    /// The stamp of the sample, which for a duplicate is that of the first copy. `None` for a best-effort
    /// sample, a schedule, a named publisher's repeat, and the deletion of a key that was absent.
    pub stamp: Option<Stamp>,
    /// True if nothing was stored now, because the same was stored before under this id or sequence
    /// number.
    pub is_duplicate: bool,
    /// The name of the schedule, by which it can be cancelled or replaced.
    pub schedule: Option<String>,
    /// When the schedule first fires. `None` for a duplicate, which may have fired already.
    pub due: Option<Timestamp>,
}
