//! What a lane's replicas build from its log alone, and a checkpoint holds.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tidings_protocol::Timestamp;
use tidings_replication::StorageError;

use super::entry::{Content, Entry};
use super::publishers::Publishers;
use crate::group::Names;
use crate::history::Sieves;
use crate::session::Sessions;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct State {
    /// The time through which history is committed and applied.
    pub head: Timestamp,
    pub publishers: Publishers,
    pub sieves: Arc<Sieves>,
    pub names: Names,
    pub sessions: Sessions,
}

impl State {
    /// No bytes are the state before the first entry.
    pub fn decode(bytes: &[u8]) -> Result<Self, StorageError> {
        match bytes {
            [] => Ok(Self::default()),
            _ => postcard::from_bytes(bytes).map_err(|_| StorageError::damaged("the checkpoint")),
        }
    }

    pub fn apply(&mut self, entry: &Entry) {
        assert!(entry.time > self.head, "stamps rise along a lane");
        self.head = entry.last_time();
        self.publishers.apply(entry);
        match &entry.content {
            Content::Cut(cut) => Arc::make_mut(&mut self.sieves).apply(cut.clone()),
            Content::Amend { name, amendment, samples } => {
                self.names.apply(
                    name,
                    amendment,
                    entry.time,
                    samples.as_ref().map_or(0, |batch| batch.count),
                );
            }
            Content::Session { client, change, .. } => {
                self.sessions.apply(client, change, entry.time)
            }
            _ => {}
        }
    }
}
