//! The names and formats of a replica's files.
//!
//! | File | Holds |
//! | --- | --- |
//! | `N.log` | A header, then one record for each entry from index N. |
//! | `N-X.history` | The same for what was kept of the entries from N, written in one go. |
//! | `SEGMENT.index` | The blocks of a sealed segment. |
//! | `checkpoint` | The sealed segments, and the state machine's state as of an applied entry. |
//! | `vote` | The Raft term and vote, and the replica's incarnation. |
//! | `promise` | The index of an entry that was synced. Appends do not sync this file, so it may lag. |

use tidings_protocol::format::Format;

use crate::disk::FileChange;

/// The format version that this release writes into each of a replica's files.
pub const FILES_VERSION: u8 = 1;
pub const SEGMENT: Format = Format { magic: b"TIDLOG", version: FILES_VERSION };
pub const INDEX: Format = Format { magic: b"TIDIDX", version: FILES_VERSION };
pub const VOTE: Format = Format { magic: b"TIDVOT", version: FILES_VERSION };
pub const CHECKPOINT: Format = Format { magic: b"TIDCKP", version: FILES_VERSION };
pub const PROMISE: Format = Format { magic: b"TIDPRM", version: FILES_VERSION };

pub const VOTE_FILE: &str = "vote";
pub const CHECKPOINT_FILE: &str = "checkpoint";
pub const PROMISE_FILE: &str = "promise";
/// The file beside a log in which the node saves the clock that measures how old history is.
pub const AGE_FILE: &str = "age";

/// A segment's header is a magic string, a version and a checksum, around an empty body.
pub const SEGMENT_HEADER_BYTES: usize = 11;

/// The name of the segment that Raft appends to from entry `first_index`. Names sort in log order.
pub fn log_file(first_index: u64) -> String {
    format!("{first_index:020}.log")
}

/// The name of a segment that is written in one go. `nonce` tells it from other files for the same entries.
pub fn rewritten_segment_file(first_index: u64, nonce: u64) -> String {
    format!("{first_index:020}-{nonce:016x}.history")
}

/// The name of the index file that goes with the segment file of this name.
pub fn index_file(segment: &str) -> String {
    format!("{segment}.index")
}

/// Whether this is the name of a segment that was written in one go, and so may lack entries.
pub fn is_rewritten_segment(file: &str) -> bool {
    file.ends_with(".history")
}

pub fn is_segment_or_index(file: &str) -> bool {
    first_index(file.strip_suffix(".index").unwrap_or(file)).is_some()
}

/// The first entry that a log file or history file may hold, or `None` for any other file.
pub fn first_index(file: &str) -> Option<u64> {
    if !is_rewritten_segment(file) && !file.ends_with(".log") {
        return None;
    }
    file.get(..20)?.parse().ok()
}

/// The change that records `index` as synced. Every promise has the same length, so it overwrites the last.
pub fn write_promise(index: u64) -> FileChange {
    FileChange::Write {
        file: PROMISE_FILE.into(),
        offset: 0,
        bytes: PROMISE.seal(&index.to_le_bytes()),
    }
}

/// Like [`write_promise`], for a promise that must itself survive power loss.
pub fn write_durable_promise(index: u64) -> [FileChange; 2] {
    [write_promise(index), FileChange::Sync { file: PROMISE_FILE.into() }]
}
