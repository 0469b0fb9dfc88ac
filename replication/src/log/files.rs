//! The formats of a replica's files.
//!
//! | File | Holds |
//! | --- | --- |
//! | `N.log` | A header, then one record for each entry from number N. |
//! | `N.index` | The blocks and terms of a segment that is full and wholly committed. |
//! | `vote` | The Raft term and vote. |
//! | `checkpoint` | The owner's state as of an applied entry. |

use bytes::{Buf, BufMut, Bytes};
use raft::eraftpb::Entry;
use serde::{Deserialize, Serialize};
use tidings_protocol::format::Format;

use super::index::Block;

pub const SEGMENT: Format = Format { magic: b"TIDLOG", version: 1 };
pub const INDEX: Format = Format { magic: b"TIDIDX", version: 1 };
pub const VOTE: Format = Format { magic: b"TIDVOT", version: 1 };
pub const CHECKPOINT: Format = Format { magic: b"TIDCKP", version: 1 };

pub const VOTE_FILE: &str = "vote";
pub const CHECKPOINT_FILE: &str = "checkpoint";

/// Magic, version and checksum, around an empty body.
pub const SEGMENT_HEADER_BYTES: usize = 11;
/// Length, index, term, `synced_through`, the data's checksum, and the header's own.
pub const RECORD_HEADER_BYTES: usize = 36;

pub fn segment_file(first_index: u64) -> String {
    format!("{first_index:020}.log")
}

pub fn index_file(first_index: u64) -> String {
    format!("{first_index:020}.index")
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vote {
    pub term: u64,
    pub voted_for: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    pub applied: u64,
    #[serde(with = "serde_bytes")]
    pub state: Vec<u8>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SegmentIndex {
    pub last_index: u64,
    /// The first entry of each term, and that term.
    pub terms: Vec<(u64, u64)>,
    pub blocks: Vec<Block>,
}

/// Reads and writes records. The salt is particular to the group, so that neither another group's
/// file nor a payload that holds a copy of a log passes for this log's records.
#[derive(Clone, Copy, Debug)]
pub struct RecordFormat {
    pub salt: u32,
}

#[derive(Debug)]
pub struct RecordHeader {
    length: usize,
    index: u64,
    term: u64,
    /// The last entry that was known to be on disk when this one was written. It lets recovery
    /// tell damage from a write that was torn.
    pub synced_through: u64,
    checksum: u32,
}

impl RecordFormat {
    pub fn write(self, entry: &Entry, synced_through: u64, out: &mut Vec<u8>) {
        let start = out.len();
        out.put_u32_le(entry.data.len() as u32);
        out.put_u64_le(entry.index);
        out.put_u64_le(entry.term);
        out.put_u64_le(synced_through);
        out.put_u32_le(crc32fast::hash(&entry.data));
        out.put_u32_le(self.header_checksum(&out[start..]));
        out.put_slice(&entry.data);
    }

    /// The header at the start of `bytes`, if one is there intact.
    pub fn header(self, bytes: &[u8]) -> Option<RecordHeader> {
        let (mut fields, checksum) = bytes.get(..RECORD_HEADER_BYTES)?.split_last_chunk()?;
        (self.header_checksum(fields).to_le_bytes() == *checksum).then(|| RecordHeader {
            length: fields.get_u32_le() as usize,
            index: fields.get_u64_le(),
            term: fields.get_u64_le(),
            synced_through: fields.get_u64_le(),
            checksum: fields.get_u32_le(),
        })
    }

    /// Takes entry number `index` from the start of `bytes`, if it is there intact.
    pub fn take(self, bytes: &mut Bytes, index: u64) -> Option<Entry> {
        let header = self.header(bytes).filter(|header| header.index == index)?;
        let end = RECORD_HEADER_BYTES + header.length;
        if crc32fast::hash(bytes.get(RECORD_HEADER_BYTES..end)?) != header.checksum {
            return None;
        }
        let data = bytes.split_to(end).slice(RECORD_HEADER_BYTES..);
        Some(Entry { index, term: header.term, data, ..Entry::default() })
    }

    fn header_checksum(self, fields: &[u8]) -> u32 {
        crc32fast::hash(fields) ^ self.salt
    }
}

pub fn record_bytes(entry: &Entry) -> usize {
    RECORD_HEADER_BYTES + entry.data.len()
}
