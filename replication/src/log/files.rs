//! The names and formats of a replica's files.
//!
//! | File | Holds |
//! | --- | --- |
//! | `N.log` | A header, then one record for each entry from number N. |
//! | `N-X.history` | The same for what was kept of the entries from N, written in one go. |
//! | `SEGMENT.index` | The blocks of a sealed segment. |
//! | `checkpoint` | The sealed segments, and the owner's state as of an applied entry. |
//! | `vote` | The Raft term and vote, and which life of its node the replica is. |
//! | `promise` | An entry that was synced. It is itself never synced, so it may lag. |

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidings_protocol::Timestamp;
use tidings_protocol::format::Format;

use super::segment::Extent;
use crate::Change;
use crate::replica::Members;

pub const FILES_VERSION: u8 = 1;
pub const SEGMENT: Format = Format { magic: b"TIDLOG", version: FILES_VERSION };
pub const INDEX: Format = Format { magic: b"TIDIDX", version: FILES_VERSION };
pub const VOTE: Format = Format { magic: b"TIDVOT", version: FILES_VERSION };
pub const CHECKPOINT: Format = Format { magic: b"TIDCKP", version: FILES_VERSION };
pub const PROMISE: Format = Format { magic: b"TIDPRM", version: FILES_VERSION };

pub const VOTE_FILE: &str = "vote";
pub const CHECKPOINT_FILE: &str = "checkpoint";
pub const PROMISE_FILE: &str = "promise";

/// Magic, version and checksum, around an empty body.
pub const SEGMENT_HEADER_BYTES: usize = 11;

pub fn log_file(first_index: u64) -> String {
    format!("{first_index:020}.log")
}

pub fn history_file(first_index: u64, nonce: u64) -> String {
    format!("{first_index:020}-{nonce:016x}.history")
}

pub fn index_file(segment: &str) -> String {
    format!("{segment}.index")
}

pub fn is_history(file: &str) -> bool {
    file.ends_with(".history")
}

/// The first entry that a segment of either kind may hold.
pub fn first_index(file: &str) -> Option<u64> {
    file.get(..20).filter(|_| is_history(file) || file.ends_with(".log"))?.parse().ok()
}

/// Always of one length, so that it overwrites the last.
pub fn promise(index: u64) -> Change {
    Change::Write {
        file: PROMISE_FILE.into(),
        offset: 0,
        bytes: PROMISE.seal(&index.to_le_bytes()),
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vote {
    pub term: u64,
    pub voted_for: u64,
    /// Zero at first. A replica that takes the place of a damaged or discarded one draws another.
    pub life: u32,
    /// The other files are being deleted.
    pub is_discarded: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub sealed: Vec<Extent>,
    /// The first entry of each term in the sealed segments, and that term.
    pub terms: Vec<(u64, u64)>,
    pub trusted_from: u64,
    pub snapshot: Snapshot,
}

/// All that another replica needs, beside history, to go on from an entry.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    pub applied: u64,
    pub term: u64,
    pub last_time: Timestamp,
    pub members: Members,
    /// The owner's. It is empty before the first entry.
    pub state: Bytes,
}
