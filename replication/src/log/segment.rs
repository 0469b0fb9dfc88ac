//! A segment is one file of applied entries. It is divided into blocks, and memory holds only a
//! small summary of each block, by which a scan decides whether to read it.
//!
//! A *key* is a 32-bit hash, such as of a topic, by which a scan skips blocks. A segment's last block is
//! *growing* until it is closed and given its filter of keys. A *command* is an entry that the state
//! machine proposed.

use std::sync::Arc;

use bytes::Bytes;
use raft::eraftpb::Entry;
use serde::{Deserialize, Serialize};
use tidings_protocol::{Timestamp, Track, TrackSet};

use super::entry::{commands, is_command};
use super::files::{self, SEGMENT_HEADER_BYTES};
use super::key_filter::KeyFilter;
use super::layout::Layout;
use super::record::{RecordFormat, record_bytes};
use crate::disk::{Disk, FileChange, StorageError};

/// A point in the log, just after some entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogPosition {
    /// The entry's index, or 0 at the start of the log.
    pub index: u64,
    /// The highest stamp through that entry.
    pub time: Timestamp,
}

/// The summary of a run of entries that are read together.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Block {
    /// Where the block's records are in the segment file, in bytes.
    pub(crate) offset: u64,
    pub(crate) length: u64,
    /// The position just before the block's first entry.
    pub after: LogPosition,
    /// The position of the block's last entry.
    pub last: LogPosition,
    /// The tracks of all samples in the block.
    pub(crate) tracks: TrackSet,
    /// A Bloom filter of the entries' keys. `None` while the block grows or if its index is lost, and the
    /// block may then have any key.
    pub(crate) keys: Option<Arc<KeyFilter>>,
}

/// The entries of a block, up to the first that is not intact.
#[derive(Debug)]
pub struct DecodedBlock {
    pub entries: Vec<Entry>,
    /// Whether `entries` are all of the block's entries.
    pub is_intact: bool,
}

impl Block {
    /// The block's size on disk.
    pub fn bytes(&self) -> u64 {
        self.length
    }

    /// False only if no entry in the block has the key.
    pub fn may_have(&self, key: u32) -> bool {
        self.keys.as_ref().is_none_or(|keys| keys.may_have(key))
    }

    /// For each command among the block's `entries`, the offset in the file just past its last byte. `None`
    /// while the block is growing.
    pub(crate) fn command_ends(&self, entries: &[Entry]) -> Option<Vec<u64>> {
        self.keys.as_ref()?;
        let mut end = self.offset;
        let mut ends = Vec::with_capacity(entries.len());
        for entry in entries {
            end += record_bytes(entry) as u64;
            if is_command(entry) {
                ends.push(end);
            }
        }
        Some(ends)
    }

    /// Decodes and checks the bytes that were read for this block.
    pub(crate) fn decode(&self, format: RecordFormat, mut bytes: Bytes) -> DecodedBlock {
        let has_full_length = bytes.len() as u64 == self.length;
        let mut entries = Vec::new();
        let mut after = self.after.index;
        while let Some(entry) =
            format.take(&mut bytes, |index| after < index && index <= self.last.index)
        {
            after = entry.index;
            entries.push(entry);
        }
        DecodedBlock { entries, is_intact: has_full_length && bytes.is_empty() }
    }
}

/// A segment's file, and the part of the log that it covers. A checkpoint lists one for each sealed segment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    /// The file's name within the replica's directory.
    pub file: String,
    /// The position at which the previous segment ends.
    pub after: LogPosition,
    /// The position at which this segment ends. A rewritten segment need not hold that entry.
    pub last: LogPosition,
    /// The segment's size in bytes. Anything in the file beyond this is not part of the segment.
    pub length: u64,
}

/// The index of one file of applied entries.
#[derive(Clone, Debug)]
pub struct Segment {
    /// The file, and the part of the log that it covers.
    pub extent: Extent,
    /// The blocks in log order. A rewritten segment from which everything was removed has none.
    pub blocks: Vec<Block>,
}

impl Segment {
    /// An empty segment in `file`, whose entries will follow position `after`.
    pub(crate) fn new(file: String, after: LogPosition) -> Self {
        let extent = Extent { file, after, last: after, length: SEGMENT_HEADER_BYTES as u64 };
        Self { extent, blocks: Vec::new() }
    }

    /// A segment whose index is lost, as a single block that may hold anything.
    pub(crate) fn unindexed(extent: Extent) -> Self {
        let offset = SEGMENT_HEADER_BYTES as u64;
        let block = Block {
            offset,
            length: extent.length - offset,
            after: extent.after,
            last: extent.last,
            tracks: Track::all().collect(),
            keys: None,
        };
        Self { extent, blocks: vec![block] }
    }

    /// Indexes the next record of the file. `keys` gathers the keys of the block that is growing.
    pub(crate) fn push(&mut self, entry: &Entry, layout: &Layout, keys: &mut Vec<u32>) {
        let has_growing_block = self.blocks.last().is_some_and(|block| block.keys.is_none());
        if !has_growing_block {
            let Extent { last, length: offset, .. } = self.extent;
            let tracks = TrackSet::default();
            self.blocks.push(Block { offset, length: 0, after: last, last, tracks, keys: None });
        }
        let block = self.blocks.last_mut().expect("a block is growing");
        block.length += record_bytes(entry) as u64;
        block.last.index = entry.index;
        if let Some(summary) = layout.summary(&entry.data, keys) {
            block.last.time = summary.last_time;
            for track in summary.tracks.iter() {
                block.tracks.set(track, true);
            }
        }
        self.extent.last = block.last;
        self.extent.length = block.offset + block.length;
        if block.length >= layout.sizes.block_bytes as u64 {
            self.close_block(keys);
        }
    }

    /// Reads the growing block from disk, and returns a copy of its summary with a filter of the keys that
    /// it holds so far. `None` if no block is growing, or it cannot be read.
    pub fn index_growing_block(&self, layout: &Layout, disk: &mut dyn Disk) -> Option<Block> {
        let block = self.blocks.last().filter(|block| block.keys.is_none())?;
        let mut keys = Vec::new();
        for (_, data) in self.read(block, layout, disk).ok()? {
            layout.summary(&data, &mut keys);
        }
        Some(Block { keys: Some(Arc::new(KeyFilter::of(keys))), ..block.clone() })
    }

    /// Ends the growing block, if there is one, and moves `keys` into its filter.
    pub(crate) fn close_block(&mut self, keys: &mut Vec<u32>) {
        if let Some(block) = self.blocks.last_mut()
            && block.keys.is_none()
        {
            block.keys = Some(Arc::new(KeyFilter::of(std::mem::take(keys))));
        }
    }

    /// The content of the segment's index file.
    fn encode_index(&self) -> Vec<u8> {
        files::INDEX.seal(&(&self.extent, &self.blocks))
    }

    /// The changes that write and sync the segment's index file.
    pub(crate) fn write_index(&self) -> [FileChange; 3] {
        let file = files::index_file(&self.extent.file);
        [
            FileChange::Create { file: file.clone() },
            FileChange::Write { file: file.clone(), offset: 0, bytes: self.encode_index() },
            FileChange::Sync { file },
        ]
    }

    /// Whether a [`SegmentBuilder`](crate::SegmentBuilder) wrote the segment, so that it may lack entries.
    pub fn is_rewritten(&self) -> bool {
        files::is_rewritten_segment(&self.extent.file)
    }

    /// The changes that remove the segment's file and its index.
    pub fn removal_changes(&self) -> [FileChange; 2] {
        [self.extent.file.clone(), files::index_file(&self.extent.file)]
            .map(|file| FileChange::Remove { file })
    }

    /// Reads and checks one of the segment's blocks, and returns the index and data of each command.
    pub fn read(
        &self,
        block: &Block,
        layout: &Layout,
        disk: &mut dyn Disk,
    ) -> Result<Vec<(u64, Bytes)>, StorageError> {
        let file = &self.extent.file;
        let bytes = disk
            .read(file, block.offset, block.length as usize)
            .map_err(|error| StorageError::from_read(file, error))?;
        let decoded = block.decode(layout.record_format(), bytes);
        if !decoded.is_intact {
            let problem =
                format!("an entry after {} does not match its checksum", block.after.index);
            return Err(StorageError::damaged_file(file, problem));
        }
        Ok(commands(decoded.entries).collect())
    }

    /// Checks what [`read`](Self::read) never looks at: the file's header, and a sealed segment's index file.
    pub(crate) fn verify_header_and_index(
        &self,
        is_sealed: bool,
        disk: &mut dyn Disk,
    ) -> Result<(), StorageError> {
        let file = &self.extent.file;
        let header = disk
            .read(file, 0, SEGMENT_HEADER_BYTES)
            .map_err(|error| StorageError::from_read(file, error))?;
        check_header(file, &header)?;
        if is_sealed {
            let index_file = files::index_file(file);
            let on_disk = disk
                .read(&index_file, 0, usize::MAX)
                .map_err(|error| StorageError::from_read(&index_file, error))?;
            if on_disk != self.encode_index() {
                return Err(StorageError::damaged_file(&index_file, "it has changed"));
            }
        }
        Ok(())
    }
}

/// Checks the bytes that precede a segment file's first record.
pub fn check_header(file: &str, header: &[u8]) -> Result<(), StorageError> {
    files::SEGMENT.open(header).map_err(|problem| StorageError::from_format(file, problem))
}
