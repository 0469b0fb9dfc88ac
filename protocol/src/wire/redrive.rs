//! A redrive gives dead letters back to the group or stage that made them.
//!
//! For each dead letter the group's home lane stores a *copy* on the group's *redrive topic*, which
//! the group reads beside its own patterns. A copy's payload is the whole record of the original
//! sample, so no other subscriber of the original topic gets it.

use serde::{Deserialize, Serialize};

use crate::access::REDRIVE_PREFIX;
use crate::{Record, Records};

/// What a redrive has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Redriven {
    /// How many dead letters this redrive gave back.
    pub count: u64,
    /// How many of all the group's dead letters were removed from history before any redrive took
    /// them.
    pub removed: u64,
    /// How many dead letters were left because the group's present patterns and filter do not select
    /// their samples.
    pub out_of_scope: u64,
}

/// If `record` is a redriven copy, the encoded record of the sample that it gives back. Those are
/// the last bytes of the copy's own encoding.
pub fn redriven_record<'a>(record: &Record<'a>) -> Option<&'a [u8]> {
    if !record.topic.starts_with(REDRIVE_PREFIX) {
        return None;
    }
    let (_, encoded) = Records(record.payload).next()?;
    (encoded.len() == record.payload.len()).then_some(encoded)
}
