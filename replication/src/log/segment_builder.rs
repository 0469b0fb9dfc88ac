//! Builds history files, for compaction, repair, a snapshot, or a restored backup.
//!
//! The builder does no I/O: its caller takes the file changes and has them made.

use bytes::Bytes;
use raft::eraftpb::Entry;

use super::files;
use super::layout::Layout;
use super::segment::{LogPosition, Segment};
use crate::disk::FileChange;

/// A run of new segments. They are no part of the log until a checkpoint lists them.
#[derive(Debug)]
pub struct SegmentBuilder {
    layout: Layout,
    /// Makes the file names differ from those of any earlier files for the same entries.
    nonce: u64,
    /// Never empty. The last segment is the one being written.
    segments: Vec<Segment>,
    /// The keys of the block that is growing.
    keys: Vec<u32>,
    /// The changes that the caller has yet to take.
    changes: Vec<FileChange>,
}

impl SegmentBuilder {
    /// Begins segments that follow `after`. The `nonce` goes into their file names, and must not have
    /// been used for the same entries before.
    pub fn new(layout: Layout, after: LogPosition, nonce: u64) -> Self {
        let mut builder =
            Self { layout, nonce, segments: Vec::new(), keys: Vec::new(), changes: Vec::new() };
        builder.start_segment(after);
        builder
    }

    /// Queues the creation of a file with its header, for the entries that follow `after`.
    fn start_segment(&mut self, after: LogPosition) {
        let file = files::rewritten_segment_file(after.index + 1, self.nonce);
        let header =
            FileChange::Write { file: file.clone(), offset: 0, bytes: files::SEGMENT.seal(&()) };
        self.changes.extend([FileChange::Create { file: file.clone() }, header]);
        self.segments.push(Segment::new(file, after));
    }

    /// Closes the current segment's last block, and queues a sync of its file and the write of its index.
    fn end_segment(&mut self) {
        let segment = self.segments.last_mut().expect("a builder has a segment");
        segment.close_block(&mut self.keys);
        self.changes.push(FileChange::Sync { file: segment.extent.file.clone() });
        self.changes.extend(segment.write_index());
    }

    /// The position of the last entry that was pushed, or the starting position if there is none.
    pub fn last(&self) -> LogPosition {
        self.segments[self.segments.len() - 1].extent.last
    }

    /// Adds a command. Indexes must rise, and need not be consecutive.
    pub fn push(&mut self, index: u64, data: Bytes) {
        assert!(index > self.last().index, "entries are in order");
        if self.segments[self.segments.len() - 1].extent.length >= self.layout.sizes.segment_bytes {
            self.end_segment();
            self.start_segment(self.last());
        }
        let segment = self.segments.last_mut().expect("a builder has a segment");
        if !matches!(self.changes.last(), Some(FileChange::Write { .. })) {
            let file = segment.extent.file.clone();
            let offset = segment.extent.length;
            self.changes.push(FileChange::Write { file, offset, bytes: Vec::new() });
        }
        let entry = Entry { index, data, ..Entry::default() };
        if let Some(FileChange::Write { bytes, .. }) = self.changes.last_mut() {
            self.layout.record_format().write(&entry, 0, bytes);
        }
        segment.push(&entry, &self.layout, &mut self.keys);
    }

    /// Takes the changes that have built up. Taking them often keeps the builder's memory small.
    pub fn take_changes(&mut self) -> Vec<FileChange> {
        std::mem::take(&mut self.changes)
    }

    /// Returns the segments, and the remaining changes that make them durable. The last segment covers the
    /// log through `last`, which may lie beyond the last command if later entries were removed.
    pub fn finish(mut self, last: LogPosition) -> (Vec<Segment>, Vec<FileChange>) {
        self.segments.last_mut().expect("a builder has a segment").extent.last = last;
        self.end_segment();
        self.changes.push(FileChange::SyncDirectory);
        (self.segments, self.changes)
    }

    /// Gives up, and returns the changes that remove whatever has been written.
    pub fn abandon(self) -> Vec<FileChange> {
        self.segments.iter().flat_map(Segment::removal_changes).collect()
    }
}
