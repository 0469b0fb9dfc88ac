//! Keeps the records of the keys that were lately read, so that most reads need no disk.

use std::collections::BTreeMap;

use bytes::Bytes;
use tidings_protocol::Timestamp;

/// When the newer generation has grown to this size, the older one is dropped.
const GENERATION_BYTES: usize = 4 << 20;
/// The approximate memory that a cached record takes besides its bytes.
const OVERHEAD_BYTES: usize = 100;

/// Encoded records by their times, in two generations. A record that is used moves to the newer one.
#[derive(Debug, Default)]
pub struct ValueCache {
    newer: BTreeMap<Timestamp, Bytes>,
    newer_bytes: usize,
    older: BTreeMap<Timestamp, Bytes>,
}

impl ValueCache {
    pub fn get(&mut self, time: Timestamp) -> Option<Bytes> {
        if let Some(record) = self.newer.get(&time) {
            return Some(record.clone());
        }
        let record = self.older.remove(&time)?;
        self.insert(time, record.clone());
        Some(record)
    }

    pub fn insert(&mut self, time: Timestamp, record: Bytes) {
        if self.newer_bytes + record.len() > GENERATION_BYTES {
            self.older = std::mem::take(&mut self.newer);
            self.newer_bytes = 0;
        }
        self.newer_bytes += OVERHEAD_BYTES + record.len();
        self.newer.insert(time, record);
    }
}
