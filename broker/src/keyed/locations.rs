//! Where the records of keys lie in a replica's files, for the blocks that have been scanned lately.
//!
//! A location has a checksum, taken while its block was known to be intact. So a record that is read by
//! itself is still checked, and a location that compaction has outdated is noticed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bytes::Bytes;
use tidings_protocol::Timestamp;
use tidings_protocol::access::BUCKET_PREFIX;
use tidings_replication::{FileRange, Places, StorageError};

use crate::log::Entry;

/// Past this many locations, which take 24 bytes each, the block that was added first is forgotten.
const MAX_LOCATIONS: usize = 1_400_000;
/// What a block counts as besides its locations.
const BLOCK_OVERHEAD: usize = 8;

/// Where one record is.
#[derive(Clone, Copy, Debug)]
pub struct Location {
    time: Timestamp,
    offset: u64,
    length: u32,
    checksum: u32,
}

impl Location {
    pub fn time(self) -> Timestamp {
        self.time
    }

    pub fn range(self) -> FileRange {
        FileRange { offset: self.offset, length: self.length as usize }
    }

    /// Whether `bytes` are the record.
    pub fn matches(self, bytes: &[u8]) -> bool {
        bytes.len() == self.length as usize && crc32fast::hash(bytes) == self.checksum
    }
}

#[derive(Debug)]
struct BlockLocations {
    file: Arc<str>,
    /// In the order of their times. Empty once the block has been found to be outdated.
    locations: Box<[Location]>,
}

/// The known locations in one replica.
#[derive(Debug, Default)]
pub struct Locations {
    /// By the time of each block's first location.
    blocks: BTreeMap<Timestamp, BlockLocations>,
    /// The keys of `blocks`, in the order in which they were added.
    added: VecDeque<Timestamp>,
    count: usize,
}

impl Locations {
    /// The file and the location of the record with this time, if they are known.
    pub fn find(&self, time: Timestamp) -> Option<(&Arc<str>, Location)> {
        let (_, block) = self.blocks.range(..=time).next_back()?;
        let index = block.locations.binary_search_by_key(&time, |location| location.time).ok()?;
        Some((&block.file, block.locations[index]))
    }

    /// Forgets the locations in the block of the record with this time.
    pub fn forget_block_of(&mut self, time: Timestamp) {
        if let Some((_, block)) = self.blocks.range_mut(..=time).next_back() {
            self.count -= std::mem::take(&mut block.locations).len();
        }
    }

    /// Notes where the keys' records are among the `entries` of one block.
    pub fn add_block(&mut self, entries: &[Bytes], places: Places) -> Result<(), StorageError> {
        let mut locations = Vec::new();
        for (bytes, end) in entries.iter().zip(places.ends) {
            let entry = Entry::decode(bytes)?;
            // An entry ends with the bodies of its batches.
            let mut offset =
                end - entry.batches().map(|(_, batch)| batch.body.len() as u64).sum::<u64>();
            for (time, record, encoded) in entry.records() {
                if record.retention.may_be_current() && record.topic.starts_with(BUCKET_PREFIX) {
                    let (length, checksum) = (encoded.len() as u32, crc32fast::hash(encoded));
                    locations.push(Location { time, offset, length, checksum });
                }
                offset += encoded.len() as u64;
            }
        }
        let (Some(&Location { time: first, .. }), Some(last)) =
            (locations.first(), locations.last())
        else {
            return Ok(());
        };
        // The blocks that this one overlaps are from before a compaction.
        for outdated in Vec::from_iter(self.blocks.range(first..=last.time).map(|(&time, _)| time))
        {
            self.remove(outdated);
            self.added.retain(|&time| time != outdated);
        }
        self.count += BLOCK_OVERHEAD + locations.len();
        self.blocks
            .insert(first, BlockLocations { file: places.file, locations: locations.into() });
        self.added.push_back(first);
        while self.count > MAX_LOCATIONS
            && let Some(oldest) = self.added.pop_front()
        {
            self.remove(oldest);
        }
        Ok(())
    }

    fn remove(&mut self, first: Timestamp) {
        let block = self.blocks.remove(&first).expect("each added block is there once");
        self.count -= BLOCK_OVERHEAD + block.locations.len();
    }
}
