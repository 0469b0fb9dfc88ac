//! A lane's indexes of keyed writes, which every replica builds from the log alone.
//!
//! The value of a key and the sample of a schedule stay in the log, as retained records. An index says
//! only which record is current.

use serde::{Deserialize, Serialize};
use tidings_protocol::access::BUCKET_PREFIX;
use tidings_protocol::keyed::{KeyChange, SCHEDULE_PREFIX, StoredSchedule};
use tidings_protocol::topic::Pattern;
use tidings_protocol::{Record, Timestamp, decode_attributes};

use super::keyed_entry::KeyedEntry;
use super::table::{Row, Table};

/// One entry forgets at most this many ids more than it adds, so that applying it is quick.
pub const MAX_FORGOTTEN_IDS: usize = 4096;

/// Names one of the tables that a lane keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableId {
    /// The keys of the lane's buckets, by `BUCKET/KEY`.
    Keys,
    /// The pending schedules, by name.
    Schedules,
    /// The remembered ids, by the hash of their topic and text.
    Ids,
    /// The last conditional write on each topic that is no key, by topic.
    ConditionalTopics,
}

impl TableId {
    pub(crate) const COUNT: usize = 4;

    /// The table and the row's name for a key's or a schedule's topic. `None` for any other topic.
    pub(crate) fn of_record(topic: &str) -> Option<(Self, &str)> {
        let key = topic.strip_prefix(BUCKET_PREFIX).map(|name| (Self::Keys, name));
        key.or_else(|| topic.strip_prefix(SCHEDULE_PREFIX).map(|name| (Self::Schedules, name)))
    }

    /// The table and the row's name by which a condition on `topic` is judged.
    pub(crate) fn of_condition(topic: &str) -> (Self, &str) {
        topic
            .strip_prefix(BUCKET_PREFIX)
            .map_or((Self::ConditionalTopics, topic), |name| (Self::Keys, name))
    }
}

/// What one record does to an index.
#[derive(Clone, Copy, Debug)]
pub struct RowChange<'a> {
    pub table: TableId,
    pub name: &'a str,
    /// `None` removes the row.
    pub row: Option<Row>,
}

impl<'a> RowChange<'a> {
    /// The change that a record with this `time` makes. `None` unless it is of a key or a schedule.
    pub fn of(record: &Record<'a>, time: Timestamp) -> Option<Self> {
        let (table, name) = TableId::of_record(record.topic)?;
        if !record.retention.may_be_current() || record.is_clear() {
            return Some(Self { table, name, row: None });
        }
        let mut row = Row { time, ..Row::default() };
        if table == TableId::Schedules {
            let (due, owner_id) = StoredSchedule::peek(record.payload)?;
            row = Row {
                deadline: Some(due),
                tag: owner_id,
                record_bytes: record.payload.len() as u32,
                time,
            };
        } else if let KeyChange::Put { ttl: Some(ttl) } =
            KeyChange::of(&decode_attributes(record.attributes)?)
        {
            row.deadline = Some(time + ttl);
        }
        Some(Self { table, name, row: Some(row) })
    }
}

/// The indexes of one lane. `limits.keys`, `limits.ids` and `limits.schedules` bound them.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Tables([Table; TableId::COUNT]);

impl std::ops::Index<TableId> for Tables {
    type Output = Table;

    fn index(&self, id: TableId) -> &Table {
        &self.0[id as usize]
    }
}

impl Tables {
    /// How many rows a table has.
    pub fn count(&self, id: TableId) -> usize {
        self[id].count()
    }

    /// What a table counts as against its limit, in which long names weigh more.
    pub fn load(&self, id: TableId) -> usize {
        self[id].load()
    }

    /// When the earliest pending schedule is due, or [`Timestamp::END`] if there is none.
    pub fn first_due(&self) -> Timestamp {
        self[TableId::Schedules].first_deadline()
    }

    /// Indexes a committed record of a key or a schedule, and ignores any other record.
    pub(crate) fn apply_record(&mut self, record: &Record<'_>, time: Timestamp) {
        if let Some(RowChange { table, name, row }) = RowChange::of(record, time) {
            self.0[table as usize].set(name.as_bytes(), row);
        }
    }

    /// Applies what a committed entry records besides its samples.
    pub(crate) fn apply(&mut self, entry: &KeyedEntry) {
        let ids = &mut self.0[TableId::Ids as usize];
        let old = ids.deadlines().take_while(|&(deadline, _)| deadline <= entry.forget_ids_through);
        let old = old.take(MAX_FORGOTTEN_IDS + entry.ids.len()).map(|(_, hash)| hash.to_vec());
        for hash in Vec::from_iter(old) {
            ids.set(&hash, None);
        }
        for (hash, row) in &entry.ids {
            ids.set(hash, Some(*row));
        }
        for &(ref topic, time) in &entry.conditional_topics {
            let row = Row { time, ..Row::default() };
            self.0[TableId::ConditionalTopics as usize].set(topic.as_bytes(), Some(row));
        }
    }

    /// Forgets the conditional writes on `pattern` that a purge has removed from history.
    pub(crate) fn apply_purge(&mut self, pattern: &Pattern, through: Timestamp) {
        let table = &mut self.0[TableId::ConditionalTopics as usize];
        let prefix = literal_prefix(pattern.as_str()).as_bytes();
        let mut purged = Vec::new();
        for (topic, row) in
            table.starting_at(prefix).take_while(|(topic, _)| topic.starts_with(prefix))
        {
            if row.time <= through
                && str::from_utf8(topic).is_ok_and(|topic| pattern.matches(topic))
            {
                purged.push(topic.to_vec());
            }
        }
        for topic in purged {
            table.set(&topic, None);
        }
    }
}

/// The text that every topic which matches `pattern` starts with.
pub fn literal_prefix(pattern: &str) -> &str {
    match pattern.find(['+', '#']) {
        // `a/#` matches `a` too.
        Some(wildcard) if pattern[wildcard..] == *"#" => &pattern[..wildcard.saturating_sub(1)],
        Some(wildcard) => &pattern[..wildcard],
        None => pattern,
    }
}
