//! For each topic that needs it, which stamps are the retained value and the last N, over all
//! lanes.
//!
//! Only the cleaner uses the catalog. It holds no payloads, is never the only copy of anything, and
//! is built anew at each start.
//!
//! A sample is *superseded* once it has fallen out of the last N that its topic's policy keeps.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use serde::{Deserialize, Serialize};
use tidings_protocol::format::encode;
use tidings_protocol::{Stamp, digest};

use crate::log::PackedMap;

/// Where the catalog is kept: a map from topics to bytes, which may outgrow memory and need not be
/// durable.
pub trait CatalogStore: Send {
    /// The bytes that were last set for the topic.
    fn get(&mut self, topic: &str) -> io::Result<Option<Vec<u8>>>;

    /// Replaces the topic's bytes. `None` removes the topic.
    fn set(&mut self, topic: &str, value: Option<Vec<u8>>) -> io::Result<()>;

    /// Removes every topic.
    fn clear(&mut self) -> io::Result<()>;
}

impl CatalogStore for BTreeMap<String, Vec<u8>> {
    fn get(&mut self, topic: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(BTreeMap::get(self, topic).cloned())
    }

    fn set(&mut self, topic: &str, value: Option<Vec<u8>>) -> io::Result<()> {
        match value {
            Some(value) => self.insert(topic.to_owned(), value),
            None => self.remove(topic),
        };
        Ok(())
    }

    fn clear(&mut self) -> io::Result<()> {
        BTreeMap::clear(self);
        Ok(())
    }
}

/// Past this size in memory, further topics go to the [`CatalogStore`].
const MAX_MEMORY_BYTES: usize = 96 << 20;

/// A store that keeps the records of topics that start with `$` in memory. Keys and schedules come by the
/// million, in no order, and a store on disk would cost more processor time than writing them did.
struct TieredStore {
    /// By a hash of the topic.
    memory: PackedMap,
    disk: Box<dyn CatalogStore>,
    /// Whether `disk` may have a topic that starts with `$`.
    has_overflowed: bool,
}

impl TieredStore {
    fn memory_key(topic: &str) -> Option<[u8; 12]> {
        topic
            .starts_with('$')
            .then(|| *digest(topic).to_le_bytes().first_chunk().expect("a digest is longer"))
    }
}

impl CatalogStore for TieredStore {
    fn get(&mut self, topic: &str) -> io::Result<Option<Vec<u8>>> {
        match Self::memory_key(topic).map(|key| self.memory.get(&key)) {
            Some(Some(value)) => Ok(Some(value.to_vec())),
            Some(None) if !self.has_overflowed => Ok(None),
            _ => self.disk.get(topic),
        }
    }

    fn set(&mut self, topic: &str, value: Option<Vec<u8>>) -> io::Result<()> {
        let Some(key) = Self::memory_key(topic) else { return self.disk.set(topic, value) };
        // Once a topic may be on disk, only those that are in memory already stay there.
        self.has_overflowed |= self.memory.bytes() >= MAX_MEMORY_BYTES;
        if self.has_overflowed && self.memory.get(&key).is_none() {
            return self.disk.set(topic, value);
        }
        self.memory.set(&key, value.as_deref(), |_| ());
        Ok(())
    }

    fn clear(&mut self) -> io::Result<()> {
        self.memory = PackedMap::default();
        self.has_overflowed = false;
        self.disk.clear()
    }
}

/// What the catalog knows of one topic.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TopicRecord {
    /// The highest stamp of any retained sample.
    pub retained: Option<Stamp>,
    /// The stamps of the last N samples, oldest first.
    last: Vec<Stamp>,
    /// The newest stamp that has been pushed out of `last`, and how many such samples are still
    /// stored. They stay superseded even if one of `last` is removed before them, as a retained
    /// value is when it expires.
    superseded: Option<(Stamp, u64)>,
}

impl TopicRecord {
    /// Adds a retained sample. Returns the older of this stamp and the previous current one, which
    /// is not the current value. `None` if the topic had no retained value.
    pub fn add_retained(&mut self, stamp: Stamp) -> Option<Stamp> {
        let replaced = self.retained.min(Some(stamp));
        self.retained = self.retained.max(Some(stamp));
        replaced
    }

    /// Adds a sample. Returns the stamp that this pushes out of the last N, which may be its own.
    pub fn add_to_last_n(&mut self, stamp: Stamp, last_n: u32) -> Option<Stamp> {
        self.last.insert(self.last.partition_point(|&old| old < stamp), stamp);
        if !self.is_superseded(self.last[0], last_n) {
            return None;
        }
        let old = self.last.remove(0);
        let (newest, count) = self.superseded.unwrap_or((old, 0));
        self.superseded = Some((newest.max(old), count + 1));
        Some(old)
    }

    /// Whether the sample is no longer among the last N.
    pub fn is_superseded(&self, stamp: Stamp, last_n: u32) -> bool {
        let newer = self.last.len() - self.last.partition_point(|&other| other <= stamp);
        newer >= last_n as usize || self.superseded.is_some_and(|(newest, _)| stamp <= newest)
    }

    /// Takes a sample out of the last N, or out of the count of superseded samples that are still
    /// stored.
    fn forget(&mut self, stamp: Stamp) {
        self.last.retain(|&kept| kept != stamp);
        if let Some((newest, count)) = self.superseded.filter(|&(newest, _)| stamp <= newest) {
            self.superseded = (count > 1).then_some((newest, count - 1));
        }
    }
}

/// The topics' records. Those in use stay in memory until `flush`, so that a busy topic's is
/// written once.
pub struct Catalog {
    store: TieredStore,
    /// Each record as it was read from the store, and as it is now.
    cached: BTreeMap<String, (TopicRecord, TopicRecord)>,
    /// Topics whose last superseded sample was dropped by a rewrite of this round, which is not yet
    /// in place.
    just_cleaned: BTreeSet<String>,
}

impl Catalog {
    pub fn new(disk: Box<dyn CatalogStore>) -> Self {
        let store = TieredStore { memory: PackedMap::default(), disk, has_overflowed: false };
        Self { store, cached: BTreeMap::new(), just_cleaned: BTreeSet::new() }
    }

    /// Call this once the rewrites of earlier rounds are in place and durable.
    pub fn begin_round(&mut self) {
        self.just_cleaned.clear();
    }

    /// Forgets a sample that compaction is taking out of history.
    pub fn forget(&mut self, topic: &str, stamp: Stamp) -> io::Result<()> {
        let record = self.record(topic)?;
        let had_superseded = record.superseded.is_some();
        record.forget(stamp);
        if had_superseded && record.superseded.is_none() {
            self.just_cleaned.insert(topic.to_owned());
        }
        Ok(())
    }

    /// Whether any file still holds a superseded sample of the topic.
    pub fn has_superseded(&mut self, topic: &str) -> io::Result<bool> {
        Ok(self.just_cleaned.contains(topic) || self.record(topic)?.superseded.is_some())
    }

    /// The topic's record, which is empty for an unknown topic.
    pub fn record(&mut self, topic: &str) -> io::Result<&mut TopicRecord> {
        if !self.cached.contains_key(topic) {
            let stored =
                self.store.get(topic)?.map(|bytes| postcard::from_bytes(&bytes)).transpose();
            let record: TopicRecord = stored.map_err(io::Error::other)?.unwrap_or_default();
            self.cached.insert(topic.to_owned(), (record.clone(), record));
        }
        Ok(&mut self.cached.get_mut(topic).expect("the record was just cached").1)
    }

    /// Writes the changed records to the store, and empties the cache. Call this after each block.
    pub fn flush(&mut self) -> io::Result<()> {
        for (topic, (stored, record)) in std::mem::take(&mut self.cached) {
            if record == stored {
                continue;
            }
            self.store.set(&topic, (record != TopicRecord::default()).then(|| encode(&record)))?;
        }
        Ok(())
    }

    pub fn clear(&mut self) -> io::Result<()> {
        self.cached.clear();
        self.store.clear()
    }
}

#[cfg(test)]
mod tests {
    use tidings_protocol::{LaneId, Timestamp};

    use super::*;

    #[test]
    fn a_sample_stays_superseded_when_a_newer_one_goes_first() {
        let stamp = |time| Stamp::new(Timestamp(time), LaneId(0));
        let mut record = TopicRecord::default();
        let pushed_out = [2, 3, 4, 5].map(|time| record.add_to_last_n(stamp(time), 2));
        assert_eq!(pushed_out, [None, None, Some(stamp(2)), Some(stamp(3))]);
        record.forget(stamp(5));
        assert_eq!([2, 3, 4].map(|time| record.is_superseded(stamp(time), 2)), [true, true, false]);
        assert_eq!(
            record.add_to_last_n(stamp(1), 2),
            Some(stamp(1)),
            "one from a lane that is read later"
        );
        for time in [3, 1, 4] {
            record.forget(stamp(time));
        }
        assert!(record.is_superseded(stamp(2), 2));
        record.forget(stamp(2));
        assert_eq!(record, TopicRecord::default(), "a topic with no samples needs no record");
    }
}
