//! The Raft log, which is also the history: checksummed segment files, with a tail in memory.
//!
//! The log does no I/O after recovery. It queues [`Change`]s, and hands them over a job at a time,
//! so that everything which arrives during one sync shares the next.

mod files;
mod index;
mod recovery;
mod storage;

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;
use raft::eraftpb::Entry;
use tidings_protocol::planted::Bug;
use tidings_protocol::{Timestamp, Track, TrackSet};

pub(crate) use self::files::Vote;
use self::files::{Checkpoint, RecordFormat, SegmentIndex, record_bytes, segment_file};
pub(crate) use self::index::Block;
use self::index::Index;
use crate::{Change, DiskJob, StorageError};

/// What the log needs to know of an entry to find it again by time.
#[derive(Clone, Copy, Debug)]
pub struct Summary {
    /// The highest stamp in the entry. It rises along the log.
    pub last_time: Timestamp,
    /// The tracks in which a subscription may find its samples.
    pub tracks: TrackSet,
}

/// Tests shrink these, to reach with a few samples what takes gigabytes in production.
#[derive(Clone, Copy, Debug)]
pub struct LogSizes {
    pub segment_bytes: u64,
    pub block_bytes: usize,
    /// How much of the applied log stays in memory, for followers and readers that lag a little.
    pub cache_bytes: usize,
    /// How much log a restart replays, unless the owner's state is large.
    pub checkpoint_bytes: usize,
}

impl Default for LogSizes {
    fn default() -> Self {
        Self {
            segment_bytes: 32 << 20,
            block_bytes: 256 << 10,
            cache_bytes: 4 << 20,
            checkpoint_bytes: 8 << 20,
        }
    }
}

#[derive(Clone, Debug)]
struct Placed {
    entry: Entry,
    segment: u64,
    offset: u64,
}

#[derive(Clone, Copy, Debug)]
struct Segment {
    first_index: u64,
    length: u64,
}

#[derive(Debug)]
pub(crate) struct Log {
    sizes: LogSizes,
    records: RecordFormat,
    summarize: fn(&[u8]) -> Option<Summary>,
    voters: Vec<u64>,
    vote: Vote,
    segments: Vec<Segment>,
    /// How many of the first segments have an index file.
    indexed_segments: usize,
    /// The first entry of each term, and that term.
    terms: Vec<(u64, u64)>,
    index: Index,
    /// Every entry that is not yet applied, after up to `cache_bytes` that are. The leader bounds
    /// the former by holding back proposals.
    tail: VecDeque<Placed>,
    cached_bytes: usize,
    unapplied_bytes: usize,
    last_index: u64,
    applied: u64,
    synced: u64,
    /// The last entry of the write in progress, if there is one.
    syncing: Option<u64>,
    changes: Vec<Change>,
    /// Whether `changes` has appends to the newest segment with no sync after them.
    needs_sync: bool,
    bytes_until_checkpoint: usize,
    /// Entries that Raft asked for and that must first be read. One for each follower at most.
    wanted: RefCell<BTreeSet<u64>>,
    /// A block that was read for Raft, while it is being sent.
    fetched: Vec<Entry>,
}

impl Log {
    pub fn applied(&self) -> u64 {
        self.applied
    }

    pub fn unapplied_bytes(&self) -> usize {
        self.unapplied_bytes
    }

    pub fn stored_bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.length).sum()
    }

    /// The highest stamp that has been applied.
    pub fn last_time(&self) -> Timestamp {
        self.index.last_time()
    }

    pub fn set_vote(&mut self, vote: Vote) {
        if std::mem::replace(&mut self.vote, vote) != vote {
            self.changes.extend(Change::replace(files::VOTE_FILE, files::VOTE.seal(&vote)));
        }
    }

    /// Appends, first dropping any entries that these replace.
    pub fn append(&mut self, entries: Vec<Entry>) {
        for entry in entries {
            if entry.index <= self.last_index {
                self.truncate_from(entry.index);
            }
            if self.segments.last().is_none_or(|last| last.length >= self.sizes.segment_bytes) {
                self.start_segment(entry.index);
            }
            let segment = self.segments.last_mut().expect("there is a segment with room");
            let (first_index, offset) = (segment.first_index, segment.length);
            segment.length += record_bytes(&entry) as u64;
            if !matches!(self.changes.last(), Some(Change::Append { .. })) {
                let file = segment_file(first_index);
                self.changes.push(Change::Append { file, bytes: Vec::new() });
            }
            if let Some(Change::Append { bytes, .. }) = self.changes.last_mut() {
                self.records.write(&entry, self.synced, bytes);
            }
            self.needs_sync = true;
            self.push(Placed { entry, segment: first_index, offset });
        }
    }

    fn push(&mut self, placed: Placed) {
        let Entry { index, term, .. } = placed.entry;
        assert_eq!(index, self.last_index + 1, "entries are consecutive");
        if self.terms.last().is_none_or(|&(_, last)| last != term) {
            self.terms.push((index, term));
        }
        self.last_index = index;
        self.unapplied_bytes += record_bytes(&placed.entry);
        self.tail.push_back(placed);
    }

    /// The old segment is synced first, so only the newest can ever be torn.
    fn start_segment(&mut self, first_index: u64) {
        self.sync_newest_segment();
        let (file, bytes) = (segment_file(first_index), files::SEGMENT.seal(&()));
        self.segments.push(Segment { first_index, length: bytes.len() as u64 });
        self.changes.extend([
            Change::Create { file: file.clone() },
            Change::Append { file: file.clone(), bytes },
            Change::Sync { file },
            Change::SyncDirectory,
        ]);
    }

    fn sync_newest_segment(&mut self) {
        if let (true, Some(newest)) = (std::mem::take(&mut self.needs_sync), self.segments.last()) {
            self.changes.push(Change::Sync { file: segment_file(newest.first_index) });
        }
    }

    /// Each step is durable before the next, so that no crash leaves new entries among old ones.
    fn truncate_from(&mut self, index: u64) {
        assert!(index > self.applied, "an applied entry is never replaced");
        let dropped = self.tail.split_off((index - self.first_cached()) as usize);
        self.unapplied_bytes -= dropped.iter().map(|old| record_bytes(&old.entry)).sum::<usize>();
        let Placed { segment, offset, .. } = dropped[0];
        while let Some(later) = self.segments.pop_if(|last| last.first_index > segment) {
            let file = segment_file(later.first_index);
            self.changes.extend([Change::Remove { file }, Change::SyncDirectory]);
        }
        self.segments.last_mut().expect("the entry had a segment").length = offset;
        let file = segment_file(segment);
        let cut = Change::Truncate { file: file.clone(), length: offset };
        self.changes.extend([cut, Change::Sync { file }]);
        self.needs_sync = false;
        self.terms.retain(|&(first, _)| first < index);
        self.last_index = index - 1;
        self.synced = self.synced.min(self.last_index);
        self.syncing = self.syncing.map(|last| last.min(self.last_index));
    }

    /// Notes that the next entry is committed, on disk here, and with its owner.
    pub fn apply_next(&mut self) {
        self.applied += 1;
        let placed = &self.tail[(self.applied - self.first_cached()) as usize];
        let bytes = record_bytes(&placed.entry);
        self.index.push(placed, (self.summarize)(&placed.entry.data), self.sizes.block_bytes);
        self.unapplied_bytes -= bytes;
        self.cached_bytes += bytes;
        self.bytes_until_checkpoint = self.bytes_until_checkpoint.saturating_sub(bytes);
        while self.cached_bytes > self.sizes.cache_bytes {
            let oldest = self.tail.pop_front().expect("cached bytes are in the tail");
            self.cached_bytes -= record_bytes(&oldest.entry);
        }
    }

    pub fn checkpoint_is_due(&self) -> bool {
        self.bytes_until_checkpoint == 0
    }

    /// Saves the owner's state as of the last applied entry, and indexes the segments before it.
    pub fn checkpoint(&mut self, state: Vec<u8>) {
        // A large state is saved less often, so that it stays a small part of all writing.
        self.bytes_until_checkpoint = self.sizes.checkpoint_bytes.max(4 * state.len());
        while let [full, next, ..] = self.segments[self.indexed_segments..]
            && next.first_index <= self.applied
        {
            let within =
                |&(first, _): &(u64, u64)| (full.first_index..next.first_index).contains(&first);
            let index = SegmentIndex {
                last_index: next.first_index - 1,
                terms: self.terms.iter().copied().filter(within).collect(),
                blocks: self.index.of_segment(full.first_index).to_vec(),
            };
            let file = files::index_file(full.first_index);
            self.changes.extend(Change::replace(&file, files::INDEX.seal(&index)));
            self.indexed_segments += 1;
        }
        let checkpoint = files::CHECKPOINT.seal(&Checkpoint { applied: self.applied, state });
        self.changes.extend(Change::replace(files::CHECKPOINT_FILE, checkpoint));
    }

    /// Whether everything that the log was given is on disk.
    pub fn is_synced(&self) -> bool {
        self.syncing.is_none() && self.changes.is_empty()
    }

    /// Whether there are changes that no write in progress covers.
    pub fn has_unwritten(&self) -> bool {
        !self.changes.is_empty()
    }

    /// Everything that waits to be written, unless a write is in progress.
    pub fn take_write(&mut self) -> Option<DiskJob> {
        if self.syncing.is_some() || self.changes.is_empty() {
            return None;
        }
        if !Bug::AcknowledgeBeforeSync.is_planted() {
            self.sync_newest_segment();
        }
        self.syncing = Some(self.last_index);
        Some(DiskJob::Write(std::mem::take(&mut self.changes)))
    }

    pub fn written(&mut self) {
        self.synced = self.syncing.take().expect("a write was in progress");
    }

    fn first_cached(&self) -> u64 {
        self.last_index + 1 - self.tail.len() as u64
    }

    pub fn next_block_with(&self, track: Track, after: Timestamp) -> Option<Block> {
        self.index.next_with(track, after)
    }

    /// The block's entries, if they are all in memory.
    pub fn cached(&self, block: &Block) -> Option<Vec<Bytes>> {
        let start = block.first_index.checked_sub(self.first_cached())? as usize;
        let placed = self.tail.range(start..start + block.entries as usize);
        Some(placed.map(|placed| placed.entry.data.clone()).collect())
    }

    pub fn read_job(id: u64, block: &Block) -> DiskJob {
        let Block { segment, offset, length, .. } = *block;
        DiskJob::Read { id, file: segment_file(segment), offset, length: length as usize }
    }

    /// Checks and decodes what a read job returned.
    pub fn decode(&self, block: &Block, mut bytes: Bytes) -> Result<Vec<Entry>, StorageError> {
        let damaged = |index| {
            StorageError::file(&segment_file(block.segment), format!("entry {index} is damaged"))
        };
        let take = |index| self.records.take(&mut bytes, index).ok_or_else(|| damaged(index));
        block.indexes().map(take).collect()
    }

    /// A block that Raft waits for.
    pub fn take_wanted(&mut self) -> Option<Block> {
        self.wanted.get_mut().pop_first().and_then(|index| self.index.holding(index))
    }

    pub fn set_fetched(&mut self, entries: Vec<Entry>) {
        self.fetched = entries;
    }
}

#[cfg(test)]
mod tests;
