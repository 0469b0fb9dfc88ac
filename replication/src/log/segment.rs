//! A file of committed entries, and one small summary for each block of it.

use std::sync::Arc;

use bytes::Bytes;
use raft::eraftpb::Entry;
use serde::{Deserialize, Serialize};
use tidings_protocol::{Timestamp, Track, TrackSet};

use super::files::{self, SEGMENT_HEADER_BYTES};
use super::keys::Keys;
use super::record::{RecordFormat, record_bytes};
use super::{LogSizes, is_membership};
use crate::{Change, Disk, StorageError};

/// What the log needs to know of an entry to find it again.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    /// The lowest and the highest stamp in the entry. They rise along the log.
    pub first_time: Timestamp,
    pub last_time: Timestamp,
    /// The tracks in which a subscription may find its samples.
    pub tracks: TrackSet,
}

/// What is the same for all of a group's segments.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The same on every replica of this group, and different from other groups'.
    pub salt: u32,
    pub sizes: LogSizes,
    /// Also adds the keys by which a scan may ask for the entry.
    pub summarize: fn(&Bytes, &mut Vec<u32>) -> Option<Summary>,
    /// Makes the entry that stands for those of a span of time, of which no copy is intact.
    pub loss: fn(Timestamp, Timestamp) -> Bytes,
}

impl Layout {
    pub(crate) fn records(&self) -> RecordFormat {
        RecordFormat { salt: self.salt }
    }

    pub(crate) fn summary(&self, data: &Bytes, keys: &mut Vec<u32>) -> Option<Summary> {
        (!is_membership(data)).then(|| (self.summarize)(data, keys))?
    }
}

/// A point in the log: an entry's number, and the highest stamp through it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub index: u64,
    pub time: Timestamp,
}

/// Entries that are read together.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Block {
    pub(crate) offset: u64,
    pub(crate) length: u64,
    pub after: Mark,
    pub last: Mark,
    pub(crate) tracks: TrackSet,
    /// `None` while the block grows, when it may have any.
    pub(crate) keys: Option<Arc<Keys>>,
}

impl Block {
    pub fn bytes(&self) -> u64 {
        self.length
    }

    pub fn may_have(&self, key: u32) -> bool {
        self.keys.as_ref().is_none_or(|keys| keys.may_have(key))
    }

    /// The entries of what was read of it, up to the first that is not intact, and whether that
    /// is all of them.
    pub(crate) fn decode(&self, records: RecordFormat, mut bytes: Bytes) -> (Vec<Entry>, bool) {
        let (is_whole, mut entries, mut after) =
            (bytes.len() as u64 == self.length, Vec::new(), self.after.index);
        while let Some(entry) =
            records.take(&mut bytes, |index| after < index && index <= self.last.index)
        {
            after = entry.index;
            entries.push(entry);
        }
        (entries, is_whole && bytes.is_empty())
    }
}

/// What a checkpoint says of a sealed segment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub file: String,
    pub after: Mark,
    pub last: Mark,
    /// Anything in the file beyond this is not part of it.
    pub length: u64,
}

#[derive(Clone, Debug)]
pub struct Segment {
    pub extent: Extent,
    pub blocks: Vec<Block>,
}

impl Segment {
    pub(crate) fn new(file: String, after: Mark) -> Self {
        let extent = Extent { file, after, last: after, length: SEGMENT_HEADER_BYTES as u64 };
        Self { extent, blocks: Vec::new() }
    }

    /// For one whose index is lost: a single block that may hold anything.
    pub(crate) fn unindexed(extent: Extent) -> Self {
        let (offset, Extent { after, last, .. }) = (SEGMENT_HEADER_BYTES as u64, &extent);
        let (length, tracks) = (extent.length - offset, Track::all().collect());
        let block = Block { offset, length, after: *after, last: *last, tracks, keys: None };
        Self { extent, blocks: vec![block] }
    }

    /// Notes the next record of the file. `keys` are those of the block that is growing.
    pub(crate) fn push(&mut self, entry: &Entry, layout: &Layout, keys: &mut Vec<u32>) {
        if self.blocks.last().is_none_or(|block| block.keys.is_some()) {
            let Extent { last, length: offset, .. } = self.extent;
            let tracks = TrackSet::default();
            self.blocks.push(Block { offset, length: 0, after: last, last, tracks, keys: None });
        }
        let (block, summary) = (
            self.blocks.last_mut().expect("a block is growing"),
            layout.summary(&entry.data, keys),
        );
        block.length += record_bytes(entry) as u64;
        block.last.index = entry.index;
        if let Some(Summary { last_time, tracks, .. }) = summary {
            block.last.time = last_time;
            tracks.iter().for_each(|track| block.tracks.set(track, true));
        }
        (self.extent.last, self.extent.length) = (block.last, block.offset + block.length);
        if block.length >= layout.sizes.block_bytes as u64 {
            self.close_block(keys);
        }
    }

    pub(crate) fn close_block(&mut self, keys: &mut Vec<u32>) {
        if let Some(block) = self.blocks.last_mut().filter(|block| block.keys.is_none()) {
            block.keys = Some(Arc::new(Keys::of(std::mem::take(keys))));
        }
    }

    pub(crate) fn write_index(&self) -> [Change; 3] {
        let (file, bytes) = (
            files::index_file(&self.extent.file),
            files::INDEX.seal(&(&self.extent, &self.blocks)),
        );
        [
            Change::Create { file: file.clone() },
            Change::Write { file: file.clone(), offset: 0, bytes },
            Change::Sync { file },
        ]
    }

    /// Whether it was written in one go, of what was kept.
    pub fn is_rewritten(&self) -> bool {
        files::is_history(&self.extent.file)
    }

    /// The changes that remove its files.
    pub fn removal(&self) -> [Change; 2] {
        [self.extent.file.clone(), files::index_file(&self.extent.file)]
            .map(|file| Change::Remove { file })
    }

    /// Reads and checks one of its blocks. It gives each entry's number and data.
    pub fn read(
        &self,
        block: &Block,
        layout: &Layout,
        disk: &mut dyn Disk,
    ) -> Result<Vec<(u64, Bytes)>, StorageError> {
        let file = &self.extent.file;
        let bytes = disk
            .read(file, block.offset, block.length as usize)
            .map_err(|error| StorageError::reading(file, error))?;
        match block.decode(layout.records(), bytes) {
            (entries, true) => Ok(super::owners(entries).collect()),
            _ => Err(StorageError::file(
                file,
                format!("an entry after {} does not match its checksum", block.after.index),
            )),
        }
    }

    /// Checks what [`read`](Self::read) never looks at: the header, and a sealed one's index.
    pub fn verify_frame(&self, is_sealed: bool, disk: &mut dyn Disk) -> Result<(), StorageError> {
        let file = &self.extent.file;
        let header = disk
            .read(file, 0, SEGMENT_HEADER_BYTES)
            .map_err(|error| StorageError::reading(file, error))?;
        files::SEGMENT.open::<()>(&header).map_err(|why| StorageError::format(file, why))?;
        if is_sealed {
            let (index, expected) =
                (files::index_file(file), files::INDEX.seal(&(&self.extent, &self.blocks)));
            if disk
                .read(&index, 0, usize::MAX)
                .map_err(|error| StorageError::reading(&index, error))?
                != expected
            {
                return Err(StorageError::file(&index, "it has changed"));
            }
        }
        Ok(())
    }
}
