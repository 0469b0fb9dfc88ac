//! The files that Raft still appends to, and the changes that wait to be made to any file.

use std::collections::VecDeque;

use raft::eraftpb::Entry;
use tidings_protocol::planted::Bug;

use super::files::{self, log_file};
use super::record::record_bytes;
use super::segment::Layout;
use crate::{Change, DiskJob};

#[derive(Clone, Debug)]
pub struct Placed {
    pub entry: Entry,
    /// The first index of its file.
    pub file: u64,
    pub offset: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct TailFile {
    pub first_index: u64,
    pub length: u64,
}

#[derive(Debug, Default)]
pub struct Tail {
    /// The segments that are not sealed.
    pub files: VecDeque<TailFile>,
    /// Whether the next entry starts a file, however short the newest is.
    pub rolls: bool,
    pub last_index: u64,
    pub synced: u64,
    /// The last entry of the write in progress, if there is one.
    syncing: Option<u64>,
    changes: Vec<Change>,
    /// Whether `changes` has appends to the newest file with no sync after them.
    needs_sync: bool,
}

impl Tail {
    pub fn append(&mut self, entry: Entry, layout: &Layout) -> Placed {
        let is_full = |newest: &TailFile| newest.length >= layout.sizes.segment_bytes;
        let rolls = std::mem::take(&mut self.rolls);
        if self
            .files
            .back()
            .is_none_or(|newest| newest.first_index < entry.index && (rolls || is_full(newest)))
        {
            self.start_file(entry.index);
        }
        let newest = self.files.back_mut().expect("there is a file with room");
        let (file, offset) = (newest.first_index, newest.length);
        newest.length += record_bytes(&entry) as u64;
        if !self.needs_sync {
            self.changes.push(Change::Write { file: log_file(file), offset, bytes: Vec::new() });
        }
        if let Some(Change::Write { bytes, .. }) = self.changes.last_mut() {
            layout.records().write(&entry, self.synced, bytes);
        }
        (self.needs_sync, self.last_index) = (true, entry.index);
        Placed { entry, file, offset }
    }

    /// The old file is synced first, so only the newest can ever be torn.
    fn start_file(&mut self, first_index: u64) {
        let (file, bytes) = (log_file(first_index), files::SEGMENT.seal(&()));
        let length = bytes.len() as u64;
        self.queue([
            Change::Create { file: file.clone() },
            Change::Write { file: file.clone(), offset: 0, bytes },
            Change::Sync { file },
            Change::SyncDirectory,
        ]);
        self.files.push_back(TailFile { first_index, length });
    }

    fn sync_newest(&mut self) {
        if let (true, Some(newest)) = (std::mem::take(&mut self.needs_sync), self.files.back()) {
            self.changes.push(Change::Sync { file: log_file(newest.first_index) });
        }
    }

    /// They are made once every entry so far is durable.
    pub fn queue(&mut self, changes: impl IntoIterator<Item = Change>) {
        if !Bug::AcknowledgeBeforeSync.is_planted() {
            self.sync_newest();
        }
        self.needs_sync = false;
        self.changes.extend(changes);
    }

    /// Drops an entry and all after it. Each step is durable before the next, so that no crash
    /// leaves new entries among old ones, or a promise of what is gone.
    pub fn truncate_from(&mut self, dropped: &Placed) {
        self.last_index = dropped.entry.index - 1;
        self.synced = self.synced.min(self.last_index);
        self.syncing = self.syncing.map(|last| last.min(self.last_index));
        self.queue([
            files::promise(self.synced),
            Change::Sync { file: files::PROMISE_FILE.into() },
        ]);
        while let Some(later) = self.files.back().filter(|last| last.first_index > dropped.file) {
            self.changes.extend([
                Change::Remove { file: log_file(later.first_index) },
                Change::SyncDirectory,
            ]);
            self.files.pop_back();
            // A repair may be waiting for the earlier file to end.
            self.rolls |= !Bug::LostRoll.is_planted();
        }
        self.files.back_mut().expect("the entry had a file").length = dropped.offset;
        let file = log_file(dropped.file);
        self.changes.extend([
            Change::Truncate { file: file.clone(), length: dropped.offset },
            Change::Sync { file },
        ]);
    }

    /// Whether everything that it was given is on disk.
    pub fn is_synced(&self) -> bool {
        self.syncing.is_none() && self.changes.is_empty()
    }

    pub fn is_writing(&self) -> bool {
        self.syncing.is_some()
    }

    /// Whether there are changes that no write in progress covers.
    pub fn has_unwritten(&self) -> bool {
        !self.changes.is_empty()
    }

    /// The bytes that wait for the next write.
    pub fn backlog(&self) -> usize {
        let bytes = |change: &Change| {
            if let Change::Write { bytes, .. } = change { bytes.len() } else { 0 }
        };
        self.changes.iter().map(bytes).sum()
    }

    /// Everything that waits to be written, unless a write is in progress.
    pub fn take_write(&mut self) -> Option<DiskJob> {
        if self.syncing.is_some() || self.changes.is_empty() {
            return None;
        }
        let promises = self.last_index > self.synced && !Bug::AcknowledgeBeforeSync.is_planted();
        self.queue(promises.then(|| files::promise(self.last_index)));
        self.syncing = Some(self.last_index);
        Some(DiskJob::Write(std::mem::take(&mut self.changes)))
    }

    pub fn written(&mut self) {
        self.synced = self.syncing.take().expect("a write was in progress");
    }
}
