//! The requests by which one replica reads another's snapshot and history, and how the responses are
//! built. The requester has one request outstanding, so it sets the pace.
//!
//! A *command* is an entry that the state machine proposed. A frame's *bodies* are byte strings that travel
//! after the encoded message, so that they need not be copied.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidings_protocol::format::encode;

use crate::log::{Block, DecodedBlock, Log, Snapshot, commands};

/// Roughly the most data in one response.
const CHUNK_BYTES: usize = 512 << 10;

/// A request for the next part of a snapshot or of history.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PullRequest {
    /// Asks for a snapshot of entry `min_index` or later. The requester has the first `offset` bytes of the
    /// snapshot of entry `partial_index`, and gets the next ones if that is still the responder's snapshot.
    Snapshot { min_index: u64, partial_index: u64, offset: u64 },
    /// Asks for the first commands among the entries in `(after, through]`.
    History { after: u64, through: u64 },
}

/// One command of history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PulledCommand {
    pub index: u64,
    /// Travels as one of the frame's bodies.
    #[serde(skip)]
    pub data: Bytes,
}

/// The response to a [`PullRequest`]. A replica that is merely behind does not respond at all.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PullResponse {
    /// The bytes from `offset` of the snapshot of entry `applied`.
    Snapshot {
        applied: u64,
        offset: u64,
        is_last: bool,
        #[serde(skip)]
        bytes: Bytes,
    },
    /// All commands that the responder keeps through entry `reached`. They may reflect any removal through
    /// entry `readable_from`, so the requester must apply that entry before it reads them.
    History { commands: Vec<PulledCommand>, reached: u64, readable_from: u64 },
    /// The responder's own copy of the next requested entry is damaged.
    Unavailable,
}

impl PullResponse {
    /// Visits the byte strings that travel as the frame's bodies.
    pub fn bodies(&mut self, visit: &mut dyn FnMut(&mut Bytes)) {
        match self {
            Self::Snapshot { bytes, .. } => visit(bytes),
            Self::History { commands, .. } => {
                for command in commands {
                    visit(&mut command.data);
                }
            }
            Self::Unavailable => {}
        }
    }

    /// The next chunk of the log's last snapshot. A snapshot travels as its *head*, which is the snapshot
    /// encoded with an empty state, and then the state. A requester that cannot resume gets the head.
    pub fn snapshot_chunk(partial_index: u64, offset: u64, log: &Log) -> Self {
        let snapshot = log.last_snapshot();
        let Snapshot { applied, ref state, .. } = *snapshot;
        let head = encode(&Snapshot { state: Bytes::new(), ..snapshot.clone() });
        match (offset as usize).checked_sub(head.len()) {
            Some(start) if partial_index == applied && start <= state.len() => {
                let chunk_bytes = CHUNK_BYTES.min(2 * log.layout().sizes.block_bytes);
                let end = state.len().min(start + chunk_bytes);
                let bytes = state.slice(start..end);
                Self::Snapshot { applied, offset, is_last: end == state.len(), bytes }
            }
            _ => Self::Snapshot { applied, offset: 0, is_last: false, bytes: head.into() },
        }
    }

    /// The response to a request for `(after, through]`, from what was intact of the first block after `after`.
    pub fn history_from_block(
        block: &Block,
        decoded: DecodedBlock,
        after: u64,
        through: u64,
        log: &Log,
    ) -> Self {
        let intact_through = if decoded.is_intact {
            block.last.index
        } else {
            decoded.entries.last().map_or(0, |entry| entry.index)
        };
        let mut reached = intact_through.min(through);
        let mut pulled = Vec::new();
        let mut bytes = 0;
        let is_wanted = |&(index, _): &(u64, Bytes)| after < index && index <= through;
        for (index, data) in commands(decoded.entries).filter(is_wanted) {
            if bytes >= CHUNK_BYTES {
                reached = index - 1;
                break;
            }
            bytes += data.len();
            pulled.push(PulledCommand { index, data });
        }
        if reached > after { Self::history(pulled, reached, log) } else { Self::Unavailable }
    }

    /// The response that `commands` are all that the log keeps of the requested entries through `reached`.
    pub fn history(commands: Vec<PulledCommand>, reached: u64, log: &Log) -> Self {
        let readable_from = log.applied().max(log.history().readable_from());
        Self::History { commands, reached, readable_from }
    }
}
