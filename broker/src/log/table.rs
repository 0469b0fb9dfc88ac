//! One index of a lane's keyed writes: rows by name, and also by the time at which each runs out.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tidings_protocol::Timestamp;

use super::packed_map::PackedMap;

/// A row counts once against a limit for each this many bytes, so that long names cannot fill memory.
const BYTES_PER_COUNT: usize = 128;
/// The length of a deadline at the start of a key in the index of deadlines.
const DEADLINE_BYTES: usize = 8;

/// What a lane knows of one key, id, schedule or topic without reading its log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row {
    /// The time in the stamp of the record that the row stands for.
    pub time: Timestamp,
    /// When a key or an id expires, or a schedule is due.
    pub deadline: Option<Timestamp>,
    /// For an id, the digest of its write's content. For a schedule, the id of its owner.
    pub tag: u64,
    /// The size of a schedule's record.
    pub record_bytes: u32,
}

impl Row {
    /// The most bytes that a row takes in postcard.
    const MAX_BYTES: usize = 36;

    /// Whether the row's deadline has come by `time`.
    pub fn is_due(self, time: Timestamp) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= time)
    }

    /// The row as a table holds it. The deadline counts from the row's time, which takes fewer bytes.
    fn encode(self, buffer: &mut [u8; Self::MAX_BYTES]) -> &[u8] {
        let Self { time, deadline, tag, record_bytes } = self;
        let span = deadline.map(|deadline| deadline.0.wrapping_sub(time.0));
        postcard::to_slice(&(time, span, tag, record_bytes), buffer).expect("a row fits")
    }

    fn try_decode(bytes: &[u8]) -> postcard::Result<Self> {
        let (time, span, tag, record_bytes): (Timestamp, Option<u64>, _, _) =
            postcard::from_bytes(bytes)?;
        let deadline = span.map(|span| Timestamp(time.0.wrapping_add(span)));
        Ok(Self { time, deadline, tag, record_bytes })
    }

    fn decode(bytes: &[u8]) -> Self {
        Self::try_decode(bytes).expect("a table holds only rows")
    }
}

/// Rows by name. A checkpoint holds only the rows, and the index of deadlines is built again from them.
#[derive(Clone, Debug, Default)]
pub struct Table {
    rows: PackedMap,
    /// For each row that has a deadline, a key of that deadline in big-endian and then the row's name.
    deadlines: PackedMap,
}

fn deadline_key(deadline: Timestamp, name: &[u8]) -> Vec<u8> {
    [&deadline.0.to_be_bytes(), name].concat()
}

impl Table {
    /// How many rows there are.
    pub fn count(&self) -> usize {
        self.rows.len()
    }

    /// The number to check against the table's limit: its rows, or more if their names are long.
    pub fn load(&self) -> usize {
        self.rows.len().max(self.rows.bytes() / BYTES_PER_COUNT)
    }

    pub fn get(&self, name: &[u8]) -> Option<Row> {
        self.rows.get(name).map(Row::decode)
    }

    /// The rows in the order of their names, from the first whose name is at least `first`.
    pub fn starting_at<'a>(
        &'a self,
        first: &[u8],
    ) -> impl Iterator<Item = (&'a [u8], Row)> + use<'a> {
        self.rows.starting_at(first).map(|(name, row)| (name, Row::decode(row)))
    }

    /// The deadlines with their rows' names in order, from the first that is at least `(deadline, name)`.
    pub fn deadlines_from<'a>(
        &'a self,
        deadline: Timestamp,
        name: &[u8],
    ) -> impl Iterator<Item = (Timestamp, &'a [u8])> + use<'a> {
        self.deadlines.starting_at(&deadline_key(deadline, name)).map(|(key, _)| {
            let (deadline, name) =
                key.split_first_chunk::<DEADLINE_BYTES>().expect("the key starts with a deadline");
            (Timestamp(u64::from_be_bytes(*deadline)), name)
        })
    }

    /// All deadlines with their rows' names, the earliest first.
    pub fn deadlines(&self) -> impl Iterator<Item = (Timestamp, &[u8])> {
        self.deadlines_from(Timestamp::START, &[])
    }

    /// The earliest deadline, or [`Timestamp::END`] if no row has one.
    pub fn first_deadline(&self) -> Timestamp {
        self.deadlines().next().map_or(Timestamp::END, |(deadline, _)| deadline)
    }

    /// Sets a row, or with `None` removes it. Returns the row that was there.
    pub fn set(&mut self, name: &[u8], row: Option<Row>) -> Option<Row> {
        let mut buffer = [0; Row::MAX_BYTES];
        let encoded = row.map(|row| row.encode(&mut buffer));
        let old = self.rows.set(name, encoded, Row::decode);
        if let Some(deadline) = old.and_then(|old| old.deadline) {
            self.deadlines.set(&deadline_key(deadline, name), None, |_| ());
        }
        if let Some(deadline) = row.and_then(|row| row.deadline) {
            self.deadlines.set(&deadline_key(deadline, name), Some(&[]), |_| ());
        }
        old
    }
}

impl Serialize for Table {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.rows.serialize(to)
    }
}

impl<'de> Deserialize<'de> for Table {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let rows = PackedMap::deserialize(from)?;
        let mut by_deadline = Vec::new();
        for (name, row) in rows.starting_at(&[]) {
            let row = Row::try_decode(row).map_err(serde::de::Error::custom)?;
            by_deadline.extend(row.deadline.map(|deadline| (deadline, name)));
        }
        by_deadline.sort_unstable();
        let mut deadlines = PackedMap::default();
        for (deadline, name) in by_deadline {
            deadlines.push(&deadline_key(deadline, name), &[]);
        }
        Ok(Self { rows, deadlines })
    }
}
