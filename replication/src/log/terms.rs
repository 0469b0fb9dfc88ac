//! The Raft term of each entry, kept in memory so that Raft never waits for the disk to learn one.

use serde::{Deserialize, Serialize};

/// The index of the first entry of each term, with that term, in rising order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Terms(Vec<(u64, u64)>);

impl Terms {
    /// The terms of a log that begins with a snapshot of this entry.
    pub fn starting_at(index: u64, term: u64) -> Self {
        Self(vec![(index, term)])
    }

    /// The term of an entry, or 0 for one before all known terms.
    pub fn term_of(&self, index: u64) -> u64 {
        self.0[..self.count_begun_by(index)].last().map_or(0, |&(_, term)| term)
    }

    pub fn last_term(&self) -> Option<u64> {
        self.0.last().map(|&(_, term)| term)
    }

    /// Notes an entry that was appended to the log.
    pub fn push(&mut self, index: u64, term: u64) {
        if self.last_term() != Some(term) {
            self.0.push((index, term));
        }
    }

    /// Forgets the entries from `index` on.
    pub fn truncate_from(&mut self, index: u64) {
        self.0.retain(|&(first, _)| first < index);
    }

    /// Forgets the terms that ended before `index`.
    pub fn forget_before(&mut self, index: u64) {
        self.0.drain(..self.count_begun_by(index).saturating_sub(1));
    }

    /// A copy without the terms that begin after `index`.
    pub fn through(&self, index: u64) -> Self {
        Self(self.0.iter().copied().filter(|&(first, _)| first <= index).collect())
    }

    /// How many of the known terms begin at or before entry `index`.
    fn count_begun_by(&self, index: u64) -> usize {
        self.0.partition_point(|&(first, _)| first <= index)
    }
}
