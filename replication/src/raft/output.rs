//! What a replica gives its state machine. The order of outputs is part of their meaning.
//!
//! The *state machine* is the replica's caller, a lane or the coordinator. A *command* is an entry that it
//! proposed.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use tidings_protocol::{NodeId, Timestamp};

use super::message::{Content, RaftMessage};
use super::read_index::ReadIndexRound;
use crate::disk::{DiskJob, StorageError};

/// Outputs that wait for [`Replica::poll`](crate::Replica::poll), oldest first. The state machine
/// takes all of them in each turn, so a queue holds only what one turn has caused.
pub type OutputQueue = VecDeque<Output>;

/// Where the commands of one block lie in their segment, until compaction or repair replaces that.
#[derive(Debug)]
pub struct Places {
    /// The segment's file.
    pub file: Arc<str>,
    /// For each command, the offset in the file just past its last byte.
    pub ends: Vec<u64>,
}

/// An action for the state machine to carry out, or an event for it to act on.
#[derive(Debug)]
pub enum Output {
    /// A message for another replica of the group. It may be lost, since it is repeated if needed.
    Send {
        /// The node of the other replica.
        to: NodeId,
        /// The argument for that replica's [`handle_message`](crate::Replica::handle_message).
        message: RaftMessage,
    },
    /// A job whose result must be given to [`Replica::handle_disk`](crate::Replica::handle_disk).
    Disk(DiskJob),
    /// The next command that is synced on a majority, this replica among them.
    Committed(Bytes),
    /// The leader or the term changed. `None` means that no leader is known. Proposals that have not been
    /// output as `Committed` may be lost.
    Leader(Option<NodeId>),
    /// This replica leads, and every command of earlier terms has been output. Only now is the state
    /// machine up to date, so that it may decide what to propose.
    ReadyToLead {
        /// The replica was elected after a restart without hearing from every voter, so an absent voter
        /// may hold acknowledged entries that this log lacks.
        missed_voters: bool,
    },
    /// Uncommitted commands that a leader's log has replaced.
    Discarded(Vec<Bytes>),
    /// Every command has been output that was committed before the
    /// [`request_read_index`](crate::Replica::request_read_index) call which gave this round.
    ReadIndexReached(ReadIndexRound),
    /// The response to [`Replica::scan`](crate::Replica::scan).
    Scanned {
        /// The token that the scan was started with.
        token: u64,
        /// Commands in log order. They include all that the query wants as far as `through`.
        entries: Vec<Bytes>,
        /// The time from which the next scan should go on.
        through: Timestamp,
        /// Where the commands lie on disk. `None` if there are none, or their block is still growing.
        places: Option<Places>,
    },
    /// The bytes of a [`DiskJob::ReadRanges`] that the state machine made. Nothing has checked them.
    RangesRead(Vec<Bytes>),
    /// The replica has installed a snapshot, and the state machine must take on this state. The commands
    /// that were skipped are in history.
    Restored(Bytes),
    /// The replica can no longer keep what it has acknowledged, and its node must stop.
    Failed(StorageError),
}

impl Output {
    pub(super) fn send(to: NodeId, content: Content) -> Self {
        Self::Send { to, message: RaftMessage(content) }
    }
}
