//! The contents of the `vote` and `checkpoint` files, each of which is always replaced whole.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidings_protocol::Timestamp;

use super::files;
use super::segment::Extent;
use super::terms::Terms;
use crate::disk::FileChange;
use crate::members::Members;

/// Raft's term and vote, and the replica's incarnation. Here an incarnation is the part of a Raft id that
/// changes when a replica loses its files, so that the group takes it for a new member.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vote {
    pub term: u64,
    /// The Raft id that the replica voted for in `term`, or 0.
    pub voted_for: u64,
    /// Zero at first. A replica that takes the place of a damaged or discarded one draws an odd number.
    pub incarnation: u32,
    /// True while the replica's other files are being deleted.
    pub is_discarded: bool,
}

impl Vote {
    /// The changes that atomically make this the content of the `vote` file.
    pub fn save(&self) -> Vec<FileChange> {
        FileChange::replace(files::VOTE_FILE, [files::VOTE.seal(self)])
    }
}

/// Everything that a restart needs apart from the vote and the unsealed log files.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The segments that will never grow, oldest first. Recovery removes any history file that is not
    /// listed here.
    pub sealed: Vec<Extent>,
    /// The terms of the entries in the sealed segments.
    pub terms: Terms,
    /// The index of the entry that must be applied before history may be read, since the segments may
    /// already lack samples whose removal that entry records.
    pub readable_from: u64,
    pub snapshot: Snapshot,
}

impl Checkpoint {
    /// The changes that atomically make this the content of the `checkpoint` file.
    pub fn save(&self) -> Vec<FileChange> {
        let mut head = self.clone();
        let state = std::mem::take(&mut head.snapshot.state);
        FileChange::replace(files::CHECKPOINT_FILE, files::CHECKPOINT.seal_in_parts(&head, state))
    }
}

/// All that a replica needs, beside history, to go on from an entry.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    /// The index of the last entry that the snapshot includes.
    pub applied: u64,
    /// The term of that entry.
    pub term: u64,
    /// The highest stamp through that entry.
    pub last_time: Timestamp,
    pub members: Members,
    /// The state machine's encoded state. It is empty before the first entry. It must stay the last
    /// field of a [`Checkpoint`].
    pub state: Bytes,
}
