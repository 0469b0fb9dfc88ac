//! The time of each key's newest sample in the changelogs of one lane, as of the lane's horizon.
//!
//! A *changelog* holds a stage's keys as retained samples, and the *horizon* is the time by which a value
//! must have been replaced for compaction to drop it. A stage may replace many thousands of values in a
//! second, which the catalog's store could not keep up with. So this index is in memory, and knows each
//! sample's size, by which a block's statistics are corrected with no need to count it again. Keys past
//! its bound go to the catalog.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;

use tidings_protocol::access::MarkerTopic;
use tidings_protocol::{LaneId, Record, Stamp, Timestamp, digest};

use super::catalog::Catalog;

/// The most keys of one lane that are held in memory. Each takes about 50 bytes.
const MAX_KEYS_IN_MEMORY: usize = 2 << 20;

/// What is known of one changelog.
#[derive(Debug, Default)]
struct IndexedChangelog {
    /// By a hash of the key, the time and the encoded size of its newest sample.
    newest: BTreeMap<u128, (Timestamp, u32)>,
    /// Whether the keys that are not in `newest` are in the catalog.
    has_overflowed: bool,
    /// The time of the first sample that was indexed.
    first: Timestamp,
    /// The time of the sample that cleared the marker, and so freed every key.
    ended_at: Option<Timestamp>,
}

/// What the indexing of a sample has made droppable.
pub enum Freed {
    Nothing,
    /// One sample, of this time and size.
    Sample(Timestamp, u32),
    /// Samples of unknown size, from the first time through the second.
    Span(Timestamp, Timestamp),
}

/// The changelogs of one lane.
#[derive(Debug)]
pub struct ChangelogIndex {
    lane: LaneId,
    /// Every sample through this time has been indexed, and no later one. It never passes the horizon.
    through: Timestamp,
    /// By marker topic.
    changelogs: BTreeMap<String, IndexedChangelog>,
    /// How many more keys fit in memory.
    room: usize,
}

impl ChangelogIndex {
    pub fn new(lane: LaneId) -> Self {
        let room = MAX_KEYS_IN_MEMORY;
        Self { lane, through: Timestamp::START, changelogs: BTreeMap::new(), room }
    }

    pub fn through(&self) -> Timestamp {
        self.through
    }

    /// Records that every sample through `time` has been added.
    pub fn advance(&mut self, time: Timestamp) {
        self.through = time;
    }

    /// Adds the next sample, of `bytes` bytes. One that is of no changelog is ignored.
    pub fn add(
        &mut self,
        record: &Record<'_>,
        (time, bytes): (Timestamp, u32),
        catalog: &mut Catalog,
    ) -> io::Result<Freed> {
        let Some((marker, key)) = MarkerTopic::split(record.topic) else {
            return Ok(Freed::Nothing);
        };
        if !self.changelogs.contains_key(marker.topic) {
            let new = IndexedChangelog { first: time, ..IndexedChangelog::default() };
            self.changelogs.insert(marker.topic.to_owned(), new);
        }
        let changelog = self.changelogs.get_mut(marker.topic).expect("it was just added");
        if key.is_empty() && record.is_clear() {
            changelog.ended_at = Some(time);
            self.room += std::mem::take(&mut changelog.newest).len();
            return Ok(Freed::Span(changelog.first, time));
        }
        let hash = digest(key);
        if let Some(newest) = changelog.newest.get_mut(&hash) {
            let (old_time, old_bytes) = std::mem::replace(newest, (time, bytes));
            return Ok(Freed::Sample(old_time, old_bytes));
        }
        changelog.has_overflowed |= self.room == 0;
        if changelog.has_overflowed {
            let old = catalog.record(record.topic)?.add_retained(Stamp::new(time, self.lane));
            return Ok(old.map_or(Freed::Nothing, |old| Freed::Span(old.time(), old.time())));
        }
        self.room -= 1;
        changelog.newest.insert(hash, (time, bytes));
        Ok(Freed::Nothing)
    }

    /// When a changelog's sample of this `time` was replaced or freed, if it was by the index's time.
    pub fn replaced_at(
        &self,
        topic: &str,
        time: Timestamp,
        catalog: &mut Catalog,
    ) -> io::Result<Option<Timestamp>> {
        let Some((marker, key)) = MarkerTopic::split(topic) else { return Ok(None) };
        let Some(changelog) = self.changelogs.get(marker.topic) else { return Ok(None) };
        let in_memory = || Some(changelog.newest.get(&digest(key))?.0);
        let mut newest = changelog.ended_at.or_else(in_memory);
        if newest.is_none() && changelog.has_overflowed {
            newest = catalog.record(topic)?.retained.map(Stamp::time);
        }
        Ok(newest.filter(|&newest| newest > time))
    }

    /// Forgets a changelog's sample that compaction is dropping.
    pub fn forget(
        &mut self,
        topic: &str,
        time: Timestamp,
        catalog: &mut Catalog,
    ) -> io::Result<()> {
        let Some((marker, key)) = MarkerTopic::split(topic) else { return Ok(()) };
        let Some(changelog) = self.changelogs.get_mut(marker.topic) else { return Ok(()) };
        if changelog.has_overflowed {
            catalog.record(topic)?.retained.take_if(|newest| newest.time() == time);
        }
        if changelog.ended_at == Some(time) {
            self.changelogs.remove(marker.topic);
        } else if let Entry::Occupied(newest) = changelog.newest.entry(digest(key))
            && newest.get().0 == time
        {
            newest.remove();
            self.room += 1;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tidings_protocol::Retention;

    use super::*;

    #[test]
    fn a_value_is_replaced_alike_in_memory_and_past_its_bound_until_the_changelog_ends() {
        let mut catalog = Catalog::new(Box::new(BTreeMap::new()));
        let mut index = ChangelogIndex { room: 1, ..ChangelogIndex::new(LaneId(0)) };
        let marker = MarkerTopic::format("g", 1, "ann#1");
        let [a, b] = ["a", "b"].map(|key| format!("{marker}/{key}"));
        let samples = [(&a, "1"), (&b, "1"), (&a, "2"), (&b, ""), (&marker, "")];
        let mut replaced_after_each = Vec::new();
        for ((topic, value), time) in samples.into_iter().zip(1..) {
            let payload = value.as_bytes();
            let record =
                Record { topic, payload, retention: Retention::Retained, ..Record::WITHDRAWN };
            index.add(&record, (Timestamp(time), 10), &mut catalog).unwrap();
            replaced_after_each.push([(&a, 1), (&b, 2), (&a, 3)].map(|(topic, time)| {
                index
                    .replaced_at(topic, Timestamp(time), &mut catalog)
                    .unwrap()
                    .map_or(0, |at| at.0)
            }));
        }
        assert_eq!(replaced_after_each, [[0, 0, 0], [0, 0, 0], [3, 0, 0], [3, 4, 0], [5, 5, 5]]);
        for ((topic, _), time) in samples.into_iter().zip(1..) {
            index.forget(topic, Timestamp(time), &mut catalog).unwrap();
        }
        assert!(index.changelogs.is_empty());
        assert_eq!((index.room, catalog.record(&b).unwrap().retained), (1, None));
    }
}
