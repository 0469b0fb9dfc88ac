//! The log as the `raft` crate reads it.

use raft::eraftpb::{Entry, HardState, Snapshot};
use raft::{GetEntriesContext, RaftState, StorageError};

use super::{Log, is_membership};

impl raft::Storage for Log {
    fn initial_state(&self) -> raft::Result<RaftState> {
        // The commit index is not saved. What a checkpoint applied was committed, and the leader
        // tells the rest. So was each change of members that another follows, and to forget that
        // would be to campaign among voters whose majority need not overlap the group's.
        let mut changes =
            self.cache.iter().rev().filter(|placed| is_membership(&placed.entry.data));
        let commit = changes.nth(1).map_or(0, |placed| placed.entry.index).max(self.applied());
        let (term, vote) = (self.vote.term, self.vote.voted_for);
        let hard_state = HardState { term, vote, commit, ..HardState::default() };
        Ok(RaftState::new(hard_state, self.members.clone()))
    }

    /// Raft can wait only for entries that it sends to a follower. All else that it asks for is
    /// unapplied, and so in memory.
    fn entries(
        &self,
        low: u64,
        high: u64,
        most_bytes: impl Into<Option<u64>>,
        context: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        if low <= self.base {
            return Err(StorageError::Compacted.into());
        }
        let most_bytes = most_bytes.into().unwrap_or(u64::MAX);
        if let Some(start) = low.checked_sub(self.first_cached()) {
            let cached = self.cache.range(start as usize..).map(|placed| &placed.entry);
            return Ok(take(cached, high, most_bytes));
        }
        if let Some(start) = self.fetched.iter().position(|entry| entry.index == low) {
            return Ok(take(self.fetched[start..].iter(), high, u64::MAX));
        }
        assert!(context.can_async(), "entry {low} is needed at once, and is not in memory");
        self.wanted.borrow_mut().insert(low);
        Err(StorageError::LogTemporarilyUnavailable.into())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match index {
            _ if index < self.base => Err(StorageError::Compacted.into()),
            _ if index > self.tail.last_index => Err(StorageError::Unavailable.into()),
            _ => Ok(self.term_of(index)),
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.base + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.tail.last_index)
    }

    /// It only says where the log begins. The follower pulls the rest at its own pace.
    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        let metadata = snapshot.mut_metadata();
        (metadata.index, metadata.term) = (self.base, self.term_of(self.base));
        Ok(snapshot)
    }
}

/// Entries below `high`, until `most_bytes` is reached. The first is always taken.
fn take<'a>(entries: impl Iterator<Item = &'a Entry>, high: u64, most_bytes: u64) -> Vec<Entry> {
    let mut bytes = 0;
    let fits = |entry: &&Entry| {
        let before = bytes;
        bytes += super::record_bytes(entry) as u64;
        entry.index < high && (before == 0 || before < most_bytes)
    };
    entries.take_while(fits).cloned().collect()
}
