//! The applied part of an open log: it grows the [`Archive`] as entries are applied, and knows which
//! segments are damaged and whether history may be read yet.
//!
//! A segment is *sealed* once it will never grow. A *key* is a 32-bit hash, such as of a topic, by which a
//! scan skips blocks.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::archive::{Archive, ScanQuery};
use super::files::log_file;
use super::segment::{Block, Extent, Segment};
use super::tail::StoredEntry;
use crate::disk::FileChange;

/// An [`Archive`] together with the state that only its own replica needs.
#[derive(Debug)]
pub struct History {
    archive: Archive,
    /// The keys of the entries in the block that is still growing.
    growing_block_keys: Vec<u32>,
    /// A copy of [`Archive::base`] as of the last checkpoint.
    base: u64,
    /// The size of the sealed segments as of the last checkpoint.
    sealed_bytes: u64,
    /// The segment files that hold something unreadable, and wait for repair.
    damaged_files: BTreeSet<String>,
    /// History may not be read until this entry is applied. Some segment was rewritten by a replica
    /// that had applied the entry, and so may lack samples whose removal the entry records.
    readable_from: u64,
}

impl History {
    /// The history of a log that has been opened as far as its sealed segments.
    pub fn new(archive: Archive, damaged_files: BTreeSet<String>, readable_from: u64) -> Self {
        Self {
            growing_block_keys: Vec::new(),
            base: archive.base(),
            sealed_bytes: archive.stored_bytes(),
            archive,
            damaged_files,
            readable_from,
        }
    }

    pub fn archive(&self) -> &Archive {
        &self.archive
    }

    /// The index of the last applied entry.
    pub fn applied(&self) -> u64 {
        self.archive.last().index
    }

    /// The entry after which Raft's log begins. Earlier entries can be fetched only as history.
    pub fn base(&self) -> u64 {
        self.base
    }

    /// The size of all segments. The node asks at every turn, so this walks only the unsealed ones.
    pub fn stored_bytes(&self) -> u64 {
        let unsealed = &self.archive.segments[self.archive.sealed..];
        self.sealed_bytes + unsealed.iter().map(|segment| segment.extent.length).sum::<u64>()
    }

    /// The entry that must be applied before history may be read.
    pub fn readable_from(&self) -> u64 {
        self.readable_from
    }

    /// Whether history may be read. Until the state machine has applied every removal that the segments may
    /// reflect, a reader could miss samples without being told of a gap.
    pub fn is_trusted(&self) -> bool {
        self.applied() >= self.readable_from
    }

    /// Keeps history from being read until entry `index` is applied.
    pub fn distrust_until(&mut self, index: u64) {
        self.readable_from = self.readable_from.max(index);
    }

    /// The segment files that wait for repair.
    pub fn damaged_files(&self) -> &BTreeSet<String> {
        &self.damaged_files
    }

    /// Whether the segment's file is known to be damaged, and waits for repair.
    pub fn is_damaged(&self, segment: &Segment) -> bool {
        self.damaged_files.contains(&segment.extent.file)
    }

    /// Notes that a segment file needs repair. Returns false if that was known already.
    pub fn mark_damaged(&mut self, file: &str) -> bool {
        self.damaged_files.insert(file.to_owned())
    }

    /// Indexes the entry that has just been applied. An entry that is first in its file begins a new
    /// segment.
    pub fn push(&mut self, stored: &StoredEntry) {
        let last = self.archive.last();
        debug_assert_eq!(stored.entry.index, last.index + 1, "entries are applied in order");
        let Archive { layout, segments, .. } = &mut self.archive;
        let keys = &mut self.growing_block_keys;
        let begins_file = stored.file_first_index == stored.entry.index;
        if begins_file {
            if !keys.is_empty()
                && let Some(previous) = segments.last_mut()
            {
                Arc::make_mut(previous).close_block(keys);
            }
            segments.push(Arc::new(Segment::new(log_file(stored.file_first_index), last)));
        }
        let segment = segments.last_mut().expect("the entry's file is a segment");
        Arc::make_mut(segment).push(&stored.entry, layout, keys);
    }

    pub fn has_unsealed_segment(&self) -> bool {
        self.archive.sealed < self.archive.segments.len()
    }

    /// Seals the oldest unsealed segment, and returns the changes that write its index.
    pub fn seal_next(&mut self) -> [FileChange; 3] {
        let is_newest = self.archive.sealed + 1 == self.archive.segments.len();
        let segment = Arc::make_mut(&mut self.archive.segments[self.archive.sealed]);
        if is_newest {
            segment.close_block(&mut self.growing_block_keys);
        } else {
            // The growing block is in a later segment. This one's last block is open only if it has no keys.
            segment.close_block(&mut Vec::new());
        }
        self.archive.sealed += 1;
        segment.write_index()
    }

    /// Adds fetched segments after the present ones, all of which must be sealed.
    pub fn extend_sealed(&mut self, segments: Vec<Segment>) {
        assert!(!self.has_unsealed_segment(), "sealed segments come first");
        self.archive.segments.extend(segments.into_iter().map(Arc::new));
        self.archive.sealed = self.archive.segments.len();
    }

    /// The positions of the segments that `files` names, if they are still consecutive, sealed and undamaged.
    pub fn find_intact_sealed(&self, files: &[String]) -> Option<Range<usize>> {
        let start = self.archive.position_of(&files[0])?;
        let positions = start..start + files.len();
        let found = self.archive.sealed_segments().get(positions.clone())?;
        let is_unchanged = found.iter().map(|segment| &segment.extent.file).eq(files);
        let is_intact = !found.iter().any(|segment| self.is_damaged(segment));
        (is_unchanged && is_intact).then_some(positions)
    }

    /// Puts `new` in place of the sealed segments at `positions`, and returns the old segments.
    pub fn replace(&mut self, positions: Range<usize>, new: Vec<Segment>) -> Vec<Arc<Segment>> {
        assert!(positions.end <= self.archive.sealed, "only sealed segments are replaced");
        // The new segments may lack samples that an entry since the last checkpoint removed.
        self.distrust_until(self.applied());
        self.archive.sealed = self.archive.sealed + new.len() - positions.len();
        let old: Vec<_> =
            self.archive.segments.splice(positions, new.into_iter().map(Arc::new)).collect();
        for segment in &old {
            self.damaged_files.remove(&segment.extent.file);
        }
        old
    }

    /// Brings `base` and `sealed_bytes` up to date, and returns the extents that a checkpoint must list.
    pub fn prepare_checkpoint(&mut self) -> Vec<Extent> {
        let sealed = self.archive.sealed_segments();
        self.base = self.archive.base();
        self.sealed_bytes = sealed.iter().map(|segment| segment.extent.length).sum();
        sealed.iter().map(|segment| segment.extent.clone()).collect()
    }

    /// Whether `block` is the one that is growing, and so far has none of the query's keys. That
    /// block has no key filter yet, so a search of the archive cannot skip it.
    pub fn is_growing_without_match(&self, block: &Block, query: &ScanQuery) -> bool {
        let is_growing = block.keys.is_none()
            && block.last == self.archive.last()
            && self.has_unsealed_segment();
        let lacks_all =
            |keys: &[u32]| !keys.iter().any(|key| self.growing_block_keys.contains(key));
        is_growing && query.keys.as_deref().is_some_and(lacks_all)
    }
}
