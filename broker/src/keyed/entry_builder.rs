//! Builds one entry of keyed writes. It stamps each record as it is added, and keeps the leader's
//! pending rows in step, so that the next decision sees the last.

use tidings_protocol::keyed::{KeyChange, NewSample, StoredSchedule, Write, schedule_topic};
use tidings_protocol::{
    Attributes, Batch, Flow, LaneId, Limits, PublisherId, Record, Retention, Timestamp,
    decode_attributes, encode_attributes,
};

use super::pending::PendingRows;
use crate::log::{
    Cause, Content, Entry, IdHash, KeyedEntry, Part, Row, RowChange, TableId, Tables,
};
use crate::slots::Slots;

/// Consecutive records of one flow, which become one batch.
struct OpenBatch {
    first: Timestamp,
    flow: Flow,
    count: u32,
    body: Vec<u8>,
}

/// An entry that is being made.
pub struct EntryBuilder<'a> {
    applied: &'a Tables,
    pending: &'a mut PendingRows,
    slots: Slots,
    publisher: PublisherId,
    /// The time from which the samples' lifespans count.
    origin: Timestamp,
    entry_time: Timestamp,
    /// The time that the next record gets.
    next_time: Timestamp,
    batches: Vec<OpenBatch>,
    bytes: usize,
    ids: Vec<(IdHash, Row)>,
    conditional_topics: Vec<(String, Timestamp)>,
}

impl<'a> EntryBuilder<'a> {
    /// Begins an entry of samples of `publisher`, at the lane's first time from `earliest`.
    pub fn new(
        (applied, pending): (&'a Tables, &'a mut PendingRows),
        (slots, earliest): (Slots, Timestamp),
        publisher: PublisherId,
        origin: Timestamp,
    ) -> Self {
        let entry_time = slots.first_fit(earliest, 1);
        Self {
            applied,
            pending,
            slots,
            publisher,
            origin,
            entry_time,
            next_time: entry_time,
            batches: Vec::new(),
            bytes: 0,
            ids: Vec::new(),
            conditional_topics: Vec::new(),
        }
    }

    pub fn slots(&self) -> Slots {
        self.slots
    }

    pub fn lane(&self) -> LaneId {
        self.slots.lane
    }

    /// The time that the next record gets.
    pub fn next_time(&self) -> Timestamp {
        self.next_time
    }

    /// The size of the records so far.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The row as it is after every proposed entry, and after what this one has so far.
    pub fn row(&self, table: TableId, name: &[u8]) -> Option<Row> {
        self.pending.get(self.applied, table, name)
    }

    /// The number to check against the table's limit.
    pub fn load(&self, table: TableId) -> usize {
        self.pending.load(self.applied, table)
    }

    /// Adds a record, and returns its time.
    pub fn push(&mut self, flow: Flow, record: Record<'_>) -> Timestamp {
        let time = self.next_time;
        self.next_time = self.slots.first_fit(time.plus(1), 1);
        let is_continued = self.batches.last().is_some_and(|batch| {
            batch.flow == flow
                && batch.first.plus(batch.count) == time
                && batch.count < Batch::MAX_SAMPLES
                && batch.body.len() < Batch::FULL_BYTES
        });
        if !is_continued {
            self.batches.push(OpenBatch { first: time, flow, count: 0, body: Vec::new() });
        }
        let batch = self.batches.last_mut().expect("a batch is open");
        let before = batch.body.len();
        record.append_to(&mut batch.body);
        batch.count += 1;
        self.bytes += batch.body.len() - before;
        if let Some(RowChange { table, name, row }) = RowChange::of(&record, time) {
            self.pending.set(time, table, name.as_bytes(), row);
        }
        time
    }

    /// Adds the record that changes a key. `attributes` are the client's own, encoded.
    pub fn push_key(&mut self, topic: &str, change: KeyChange, attributes: &[u8], payload: &[u8]) {
        let mut record = Record {
            topic,
            attributes,
            expires_after_us: None,
            retention: Retention::Retained,
            payload,
        };
        let marked;
        if change != (KeyChange::Put { ttl: None }) || payload.is_empty() {
            marked = with_attributes(attributes, |attributes| change.mark(attributes, payload));
            record.attributes = &marked;
        }
        self.push(Write::FLOW, record);
    }

    /// Adds the record that makes a schedule pending, or with `None` removes it.
    pub fn push_schedule(
        &mut self,
        name: &str,
        schedule: Option<(&StoredSchedule, &NewSample<'_>)>,
    ) {
        let payload = schedule.as_ref().map(tidings_protocol::format::encode).unwrap_or_default();
        let record = Record {
            topic: &schedule_topic(name),
            attributes: &[],
            expires_after_us: None,
            retention: Retention::OnlyCurrent,
            payload: &payload,
        };
        self.push(Write::FLOW, record);
    }

    /// Has the lane remember an id.
    pub fn add_id(&mut self, hash: IdHash, row: Row) {
        self.pending.set(self.entry_time, TableId::Ids, &hash, Some(row));
        self.ids.push((hash, row));
    }

    /// Has the lane remember `time` as that of the topic's last conditional write.
    pub fn add_conditional_topic(&mut self, topic: &str, time: Timestamp) {
        let row = Row { time, ..Row::default() };
        self.pending.set(time, TableId::ConditionalTopics, topic.as_bytes(), Some(row));
        self.conditional_topics.push((topic.to_owned(), time));
    }

    /// The finished entry. The ids whose deadlines are no later than `forget_ids_through` go with it.
    pub fn finish(self, cause: Cause, forget_ids_through: Timestamp) -> Entry {
        let Self { publisher, origin, entry_time, ids, conditional_topics, .. } = self;
        let mut parts = Vec::with_capacity(self.batches.len());
        for OpenBatch { first, flow, count, body } in self.batches {
            // One write may store any number of samples, so they are numbered by their times.
            let batch =
                Batch { publisher, flow, sequence: first.0, count, origin, body: body.into() };
            parts.push(Part::new((first.0 - entry_time.0) as u32, batch));
        }
        let keyed = KeyedEntry { cause, forget_ids_through, ids, conditional_topics };
        Entry { time: entry_time, content: Content::Keyed { keyed: keyed.into(), parts } }
    }
}

/// Encoded attributes with the additions that `add` makes. The client's limits do not apply to those.
pub fn with_attributes(encoded: &[u8], add: impl FnOnce(&mut Attributes)) -> Vec<u8> {
    let mut attributes = decode_attributes(encoded).unwrap_or_default();
    add(&mut attributes);
    let unlimited =
        Limits { attributes: usize::MAX, attribute_bytes: usize::MAX, ..Limits::CEILING };
    encode_attributes(&attributes, &unlimited).expect("there is no limit")
}
