//! The rows that a leader has changed in entries which are proposed and not yet applied.
//!
//! A leader decides from the applied indexes and these changes together, so that it can decide on a
//! write without waiting for the one before it to commit.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use tidings_protocol::Timestamp;
use tidings_protocol::planted::Bug;

use crate::log::{Row, TableId, Tables};

/// The latest change to each row of one table, with the time of the record that makes it.
type LatestChanges = BTreeMap<Arc<[u8]>, (Timestamp, Option<Row>)>;

/// The replica's limit on unapplied entries bounds these changes.
#[derive(Debug, Default)]
pub struct PendingRows {
    latest: [LatestChanges; TableId::COUNT],
    /// Every change, oldest first.
    changes: VecDeque<(Timestamp, TableId, Arc<[u8]>)>,
    /// Whether any change, since there last were none, has given a key a TTL.
    has_key_deadlines: bool,
}

impl PendingRows {
    /// The row as it will be once all that is proposed has been applied.
    pub fn get(&self, applied: &Tables, table: TableId, name: &[u8]) -> Option<Row> {
        match self.latest[table as usize].get(name) {
            Some(&(_, row))
                if !Bug::NoPendingWrites.is_planted() || table == TableId::Schedules =>
            {
                row
            }
            _ => applied[table].get(name),
        }
    }

    /// Whether a proposed entry changes the row.
    pub fn is_changed(&self, table: TableId, name: &[u8]) -> bool {
        self.latest[table as usize].contains_key(name)
    }

    /// False if no proposed entry gives a key a TTL.
    pub fn may_have_key_deadlines(&self) -> bool {
        self.has_key_deadlines
    }

    /// The most that the table's load can be once all that is proposed has been applied.
    pub fn load(&self, applied: &Tables, table: TableId) -> usize {
        applied[table].load() + self.latest[table as usize].len()
    }

    /// Records a change that is applied once the lane's head has reached `time`.
    pub fn set(&mut self, time: Timestamp, table: TableId, name: &[u8], row: Option<Row>) {
        self.has_key_deadlines |=
            table == TableId::Keys && row.is_some_and(|row| row.deadline.is_some());
        let name = Arc::<[u8]>::from(name);
        self.latest[table as usize].insert(name.clone(), (time, row));
        self.changes.push_back((time, table, name));
    }

    /// Forgets the changes that the lane has applied.
    pub fn handle_head(&mut self, head: Timestamp) {
        while self.changes.front().is_some_and(|&(time, ..)| time <= head)
            && let Some((_, table, name)) = self.changes.pop_front()
        {
            if let Entry::Occupied(latest) = self.latest[table as usize].entry(name)
                && latest.get().0 <= head
            {
                latest.remove();
            }
        }
        self.has_key_deadlines &= !self.changes.is_empty();
    }
}
