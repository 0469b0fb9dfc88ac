//! The log files that Raft still appends to, and the queue of changes to all of a replica's files.
//!
//! The queue leaves one [`DiskJob`] at a time, so everything that arrives during one sync shares
//! the next. Any change other than an append is made only after the appends before it are synced.
//!
//! A file is *sealed* once it will never grow and has its index. A *promise* is an index written to the
//! `promise` file, which tells recovery that the log was synced at least that far.

use std::collections::VecDeque;

use raft::eraftpb::Entry;
use tidings_protocol::planted::Bug;

use super::files::{self, log_file};
use super::layout::Layout;
use super::record::record_bytes;
use crate::disk::{DiskJob, FileChange};

/// An entry, and where its record is on disk.
#[derive(Clone, Debug)]
pub struct StoredEntry {
    pub entry: Entry,
    /// The index of the first entry in its log file, which names that file.
    pub file_first_index: u64,
    /// Where the entry's record begins in that file, in bytes.
    pub offset: u64,
}

/// A log file that is not sealed.
#[derive(Clone, Copy, Debug)]
pub struct TailFile {
    pub first_index: u64,
    /// The file's length once all queued changes are made.
    pub length: u64,
}

/// The writing end of a log.
#[derive(Debug, Default)]
pub struct Tail {
    /// The unsealed files, oldest first.
    files: VecDeque<TailFile>,
    /// Whether the next entry starts a new file, however short the newest is.
    should_roll: bool,
    last_index: u64,
    /// The last entry that is known to be on disk.
    synced_through: u64,
    /// The last entry of the write in progress, if there is one.
    writing_through: Option<u64>,
    /// The changes for the next write. The replica bounds them by [`Self::queued_bytes`].
    queued: Vec<FileChange>,
    /// Whether `queued` ends with an append to the newest file, with no sync after it.
    needs_sync: bool,
}

impl Tail {
    /// The tail of a log whose sealed segments end at `last_index`.
    pub fn starting_after(last_index: u64) -> Self {
        Self { last_index, ..Self::default() }
    }

    /// The index of the log's last entry, whether or not it is on disk yet.
    pub fn last_index(&self) -> u64 {
        self.last_index
    }

    /// The names of the unsealed files, oldest first.
    pub fn file_names(&self) -> impl Iterator<Item = String> {
        self.files.iter().map(|file| log_file(file.first_index))
    }

    /// Queues the record of the log's next entry, in a new file if one is due.
    pub fn append(&mut self, entry: Entry, layout: &Layout) -> StoredEntry {
        assert_eq!(entry.index, self.last_index + 1, "entries are consecutive");
        let should_roll = std::mem::take(&mut self.should_roll);
        let needs_new_file = self.files.back().is_none_or(|newest| {
            let has_entries = newest.first_index < entry.index;
            has_entries && (should_roll || newest.length >= layout.sizes.segment_bytes)
        });
        if needs_new_file {
            self.start_file(entry.index);
        }
        let newest = self.files.back_mut().expect("there is a file with room");
        let TailFile { first_index: file_first_index, length: offset } = *newest;
        newest.length += record_bytes(&entry) as u64;
        // Consecutive records share one `Write`.
        if !self.needs_sync {
            let file = log_file(file_first_index);
            self.queued.push(FileChange::Write { file, offset, bytes: Vec::new() });
        }
        if let Some(FileChange::Write { bytes, .. }) = self.queued.last_mut() {
            layout.record_format().write(&entry, self.synced_through, bytes);
        }
        self.needs_sync = true;
        self.last_index = entry.index;
        StoredEntry { entry, file_first_index, offset }
    }

    /// Begins a log file. The previous file is synced first, so only the newest can ever be torn.
    fn start_file(&mut self, first_index: u64) {
        let file = log_file(first_index);
        let header = files::SEGMENT.seal(&());
        let length = header.len() as u64;
        self.queue([
            FileChange::Create { file: file.clone() },
            FileChange::Write { file: file.clone(), offset: 0, bytes: header },
            FileChange::Sync { file },
            FileChange::SyncDirectory,
        ]);
        self.files.push_back(TailFile { first_index, length });
    }

    /// Queues a sync of the newest file, if it has appends that no queued sync covers.
    fn sync_appends(&mut self) {
        if std::mem::take(&mut self.needs_sync)
            && !Bug::AcknowledgeBeforeSync.is_planted()
            && let Some(newest) = self.files.back()
        {
            self.queued.push(FileChange::Sync { file: log_file(newest.first_index) });
        }
    }

    /// Queues changes, to be made once every entry so far is durable.
    pub fn queue(&mut self, changes: impl IntoIterator<Item = FileChange>) {
        self.sync_appends();
        self.queued.extend(changes);
    }

    /// Drops an entry and all after it. Each step is durable before the next, so that no crash
    /// leaves new entries among old ones, or a promise of entries that are gone.
    pub fn truncate_from(&mut self, dropped: &StoredEntry) {
        self.last_index = dropped.entry.index - 1;
        self.synced_through = self.synced_through.min(self.last_index);
        self.writing_through = self.writing_through.map(|last| last.min(self.last_index));
        self.queue(files::write_durable_promise(self.synced_through));
        while let Some(newest) = self.files.back()
            && newest.first_index > dropped.file_first_index
        {
            self.queued.extend([
                FileChange::Remove { file: log_file(newest.first_index) },
                FileChange::SyncDirectory,
            ]);
            self.files.pop_back();
            // A repair may be waiting for the earlier file to end.
            self.should_roll |= !Bug::LostSegmentRoll.is_planted();
        }
        self.files.back_mut().expect("the entry had a file").length = dropped.offset;
        let file = log_file(dropped.file_first_index);
        self.queued.extend([
            FileChange::Truncate { file: file.clone(), length: dropped.offset },
            FileChange::Sync { file },
        ]);
    }

    /// Has the next entry start a new file, so that the segment of entry `applied` can be sealed.
    pub fn roll(&mut self, applied: u64) {
        // If the newest file has no applied entry, that segment has ended already. A group that cannot
        // commit would otherwise begin a file for every entry.
        self.should_roll |= self.files.back().is_some_and(|newest| newest.first_index <= applied);
    }

    /// Whether the oldest file will get no more entries, and all of its entries are applied.
    pub fn is_oldest_file_complete(&self, applied: u64) -> bool {
        match self.files.get(1) {
            Some(next) => next.first_index <= applied + 1,
            None => self.should_roll && self.last_index == applied,
        }
    }

    /// Stops tracking the oldest file, which has been sealed.
    pub fn forget_oldest_file(&mut self) {
        self.files.pop_front();
    }

    /// Continues the log after entry `index` of a snapshot. Returns the files that are no longer used.
    pub fn skip_to(&mut self, index: u64) -> Vec<String> {
        let unused = self.file_names().collect();
        self.files.clear();
        self.last_index = index;
        unused
    }

    /// Writes a promise of entries through `index`, which this replica acknowledged but now lacks. The next
    /// start then finds the log too short, and treats it as damaged.
    pub fn record_lost_acknowledged_entries(&mut self, index: u64) {
        // This keeps the next write from adding a lower promise of its own.
        self.synced_through = self.last_index;
        self.queue(files::write_durable_promise(index));
    }

    /// Whether every entry and change so far is on disk.
    pub fn is_synced(&self) -> bool {
        !self.is_writing() && !self.has_queued_changes()
    }

    /// Whether a write has been taken, and has not yet finished.
    pub fn is_writing(&self) -> bool {
        self.writing_through.is_some()
    }

    /// Whether there are changes that no write in progress covers.
    pub fn has_queued_changes(&self) -> bool {
        !self.queued.is_empty()
    }

    /// The bytes that wait for the next write.
    pub fn queued_bytes(&self) -> usize {
        self.queued.iter().filter_map(FileChange::as_write).map(|(.., bytes)| bytes.len()).sum()
    }

    /// Starts a write of everything that is queued, unless a write is in progress.
    pub fn take_write(&mut self) -> Option<DiskJob> {
        if self.is_writing() || !self.has_queued_changes() {
            return None;
        }
        self.sync_appends();
        if self.last_index > self.synced_through && !Bug::AcknowledgeBeforeSync.is_planted() {
            self.queued.push(files::write_promise(self.last_index));
        }
        self.writing_through = Some(self.last_index);
        Some(DiskJob::Write(std::mem::take(&mut self.queued)))
    }

    /// Notes that the write in progress has succeeded.
    pub fn finish_write(&mut self) {
        self.synced_through = self.writing_through.take().expect("a write was in progress");
        debug_assert!(self.synced_through <= self.last_index, "only entries of the log are synced");
    }

    /// Notes an entry that recovery has read from disk.
    pub fn note_recovered_entry(&mut self, index: u64) {
        self.last_index = index;
    }

    /// Notes a file that recovery has read to its end.
    pub fn note_recovered_file(&mut self, file: TailFile) {
        self.files.push_back(file);
    }

    /// Notes that all recovered entries are durable.
    pub fn finish_recovery(&mut self) {
        self.synced_through = self.last_index;
    }
}
