//! One entry as it lies in a segment.

use bytes::{Buf, BufMut, Bytes};
use raft::eraftpb::Entry;
use tidings_protocol::planted::Bug;

/// Length, index, term, `synced_through`, the data's checksum, and the header's own.
const HEADER_BYTES: usize = 36;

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
        let (mut fields, checksum) = bytes.get(..HEADER_BYTES)?.split_last_chunk()?;
        (self.header_checksum(fields).to_le_bytes() == *checksum).then(|| RecordHeader {
            length: fields.get_u32_le() as usize,
            index: fields.get_u64_le(),
            term: fields.get_u64_le(),
            synced_through: fields.get_u64_le(),
            checksum: fields.get_u32_le(),
        })
    }

    /// Takes the entry at the start of `bytes`, if it is there intact and its index is `wanted`.
    pub fn take(self, bytes: &mut Bytes, wanted: impl FnOnce(u64) -> bool) -> Option<Entry> {
        let header = self.header(bytes).filter(|header| wanted(header.index))?;
        let end = HEADER_BYTES + header.length;
        if crc32fast::hash(bytes.get(HEADER_BYTES..end)?) != header.checksum
            && !Bug::NoChecksums.is_planted()
        {
            return None;
        }
        let data = bytes.split_to(end).slice(HEADER_BYTES..);
        Some(Entry { index: header.index, term: header.term, data, ..Entry::default() })
    }

    /// Every intact entry in `bytes` with an index in `(after, through]`, each with whether
    /// something unreadable lies before it, and at last whether that is so of the end.
    pub fn salvage(
        self,
        mut bytes: Bytes,
        mut after: u64,
        through: u64,
    ) -> (Vec<(bool, Entry)>, bool) {
        let (mut found, mut skipped) = (Vec::new(), false);
        while !bytes.is_empty() && after < through {
            if let Some(entry) = self.take(&mut bytes, |index| after < index && index <= through) {
                after = entry.index;
                found.push((std::mem::take(&mut skipped), entry));
            } else {
                bytes.advance(1);
                skipped = true;
            }
        }
        (found, skipped)
    }

    fn header_checksum(self, fields: &[u8]) -> u32 {
        crc32fast::hash(fields) ^ self.salt
    }
}

pub fn record_bytes(entry: &Entry) -> usize {
    HEADER_BYTES + entry.data.len()
}
