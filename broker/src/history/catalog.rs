//! For each topic that needs it, which stamps are the retained value and the last N, over all
//! lanes. It holds no payloads, is never the only copy of anything, and is built anew at each start.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use serde::{Deserialize, Serialize};
use tidings_protocol::Stamp;
use tidings_protocol::format::encode;

/// A map that may outgrow memory.
pub trait CatalogStore: Send {
    fn get(&mut self, topic: &str) -> io::Result<Option<Vec<u8>>>;

    /// `None` removes it.
    fn set(&mut self, topic: &str, value: Option<Vec<u8>>) -> io::Result<()>;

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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Card {
    pub retained: Option<Stamp>,
    /// Oldest first.
    last: Vec<Stamp>,
    /// The newest that has been pushed out of `last`, and how many such are still stored. They stay
    /// superseded though one of `last` goes before them, as a retained value does when it expires.
    superseded: Option<(Stamp, u64)>,
}

impl Card {
    /// Gives the stamp that is no longer, or never was, the current value.
    pub fn retain(&mut self, stamp: Stamp) -> Option<Stamp> {
        let loser = self.retained.min(Some(stamp));
        self.retained = self.retained.max(Some(stamp));
        loser
    }

    /// Gives the stamp that is not among the last `most`.
    pub fn add(&mut self, stamp: Stamp, most: u32) -> Option<Stamp> {
        self.last.insert(self.last.partition_point(|&old| old < stamp), stamp);
        let old = self.is_superseded(self.last[0], most).then(|| self.last.remove(0))?;
        let (newest, count) = self.superseded.unwrap_or((old, 0));
        self.superseded = Some((newest.max(old), count + 1));
        Some(old)
    }

    pub fn is_superseded(&self, stamp: Stamp, most: u32) -> bool {
        let newer = self.last.len() - self.last.partition_point(|&other| other <= stamp);
        newer >= most as usize || self.superseded.is_some_and(|(newest, _)| stamp <= newest)
    }

    fn forget(&mut self, stamp: Stamp) {
        self.last.retain(|&kept| kept != stamp);
        if let Some((newest, count)) = self.superseded.filter(|&(newest, _)| stamp <= newest) {
            self.superseded = (count > 1).then_some((newest, count - 1));
        }
    }
}

/// Cards that are in use stay in memory until `flush`, so that a busy topic's is written once.
pub struct Catalog {
    store: Box<dyn CatalogStore>,
    /// Each as it was read, and as it is.
    in_use: BTreeMap<String, (Card, Card)>,
    /// Topics whose last superseded sample was dropped by a rewrite of this round, which is not yet in place.
    just_cleaned: BTreeSet<String>,
}

impl Catalog {
    pub fn new(store: Box<dyn CatalogStore>) -> Self {
        Self { store, in_use: BTreeMap::new(), just_cleaned: BTreeSet::new() }
    }

    /// The rewrites of earlier rounds are in place and durable.
    pub fn begin_round(&mut self) {
        self.just_cleaned.clear();
    }

    /// Forgets a sample that compaction is taking out of history.
    pub fn forget(&mut self, topic: &str, stamp: Stamp) -> io::Result<()> {
        let card = self.card(topic)?;
        let had_superseded = card.superseded.is_some();
        card.forget(stamp);
        if had_superseded && card.superseded.is_none() {
            self.just_cleaned.insert(topic.to_owned());
        }
        Ok(())
    }

    /// Whether any file still holds a superseded sample of the topic.
    pub fn has_superseded(&mut self, topic: &str) -> io::Result<bool> {
        Ok(self.just_cleaned.contains(topic) || self.card(topic)?.superseded.is_some())
    }

    pub fn card(&mut self, topic: &str) -> io::Result<&mut Card> {
        if !self.in_use.contains_key(topic) {
            let stored =
                self.store.get(topic)?.map(|bytes| postcard::from_bytes(&bytes)).transpose();
            let card: Card = stored.map_err(io::Error::other)?.unwrap_or_default();
            self.in_use.insert(topic.to_owned(), (card.clone(), card));
        }
        Ok(&mut self.in_use.get_mut(topic).expect("it is in use").1)
    }

    /// Call it after each block.
    pub fn flush(&mut self) -> io::Result<()> {
        for (topic, (_, card)) in
            std::mem::take(&mut self.in_use).into_iter().filter(|(_, (read, card))| read != card)
        {
            self.store.set(&topic, (card != Card::default()).then(|| encode(&card)))?;
        }
        Ok(())
    }

    pub fn clear(&mut self) -> io::Result<()> {
        self.in_use.clear();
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
        let mut card = Card::default();
        let pushed_out = [2, 3, 4, 5].map(|time| card.add(stamp(time), 2));
        assert_eq!(pushed_out, [None, None, Some(stamp(2)), Some(stamp(3))]);
        card.forget(stamp(5));
        assert_eq!([2, 3, 4].map(|time| card.is_superseded(stamp(time), 2)), [true, true, false]);
        assert_eq!(card.add(stamp(1), 2), Some(stamp(1)), "one from a lane that is read later");
        [3, 1, 4].into_iter().for_each(|time| card.forget(stamp(time)));
        assert!(card.is_superseded(stamp(2), 2));
        card.forget(stamp(2));
        assert_eq!(card, Card::default(), "a topic with no samples needs no card");
    }
}
