//! The open log of one replica, which is also the storage that the `raft` crate reads.
//!
//! The log does no I/O. Its [`Tail`] queues file changes, and the replica takes them a job at a
//! time. An applied entry is never replaced, and a file is removed only after a checkpoint that no
//! longer lists it is durable.
//!
//! A *segment* is one file of entries. It is *sealed* once it will never grow and the checkpoint lists it.
//! A *command* is an entry that the state machine proposed.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;

use bytes::Bytes;
use raft::eraftpb::{self, ConfState, Entry, HardState};
use raft::{GetEntriesContext, RaftState};

use super::archive::Archive;
use super::cache::EntryCache;
use super::checkpoint::{Checkpoint, Snapshot, Vote};
use super::entry::{commands, entry_type, is_command};
use super::files;
use super::history::History;
use super::layout::Layout;
use super::record::record_bytes;
use super::segment::{Block, LogPosition, Segment};
use super::tail::{StoredEntry, Tail, TailFile};
use super::terms::Terms;
use crate::disk::{DAMAGED_FILE_PREFIX, DiskJob, FileChange};
use crate::members::{Members, is_membership};

/// A replica's entries, vote and checkpoint. [`open_log`](super::open_log) makes one from its files.
#[derive(Debug)]
pub struct Log {
    history: History,
    tail: Tail,
    cache: EntryCache,
    terms: Terms,
    vote: Vote,
    /// The snapshot in the last checkpoint.
    snapshot: Snapshot,
    /// How many more bytes of entries may be applied before a checkpoint is due.
    bytes_until_checkpoint: usize,
    /// How many more writes must finish before every file that the archive names is on disk.
    writes_awaited: u8,
    /// The members that Raft is told of when it starts on this log.
    initial_members: ConfState,
    /// Entries that Raft asked for and that must first be read from disk. One for each follower at most.
    wanted: RefCell<BTreeSet<u64>>,
    /// The entries of a block that was read for Raft, while they are being sent.
    fetched: Vec<Entry>,
}

impl Log {
    /// A log that has no entries beyond its sealed segments.
    pub(super) fn new(history: History, terms: Terms, snapshot: Snapshot, vote: Vote) -> Self {
        Self {
            tail: Tail::starting_after(history.applied()),
            cache: EntryCache::starting_after(history.applied()),
            bytes_until_checkpoint: history.archive().layout.sizes.checkpoint_bytes,
            history,
            terms,
            vote,
            snapshot,
            writes_awaited: 0,
            initial_members: ConfState::default(),
            wanted: RefCell::default(),
            fetched: Vec::new(),
        }
    }

    /// A log with no entries, vote or members. No file is made for it.
    pub fn empty(layout: Layout) -> Self {
        let archive = Archive { layout, segments: Vec::new(), sealed: 0 };
        let history = History::new(archive, BTreeSet::new(), 0);
        Self::new(history, Terms::default(), Snapshot::default(), Vote::default())
    }

    /// The applied entries.
    pub fn history(&self) -> &History {
        &self.history
    }

    /// The end of the log, and the progress of its writes.
    pub fn tail(&self) -> &Tail {
        &self.tail
    }

    /// The list of segments and blocks by which applied entries are found.
    pub fn archive(&self) -> &Archive {
        self.history.archive()
    }

    pub fn layout(&self) -> &Layout {
        &self.archive().layout
    }

    /// The index of the last applied entry.
    pub fn applied(&self) -> u64 {
        self.history.applied()
    }

    /// The snapshot in the last checkpoint.
    pub fn last_snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// The part of the replica's Raft id that changes when its files are replaced or discarded.
    pub fn incarnation(&self) -> u32 {
        self.vote.incarnation
    }

    /// Sets the members that Raft reads when it starts on this log.
    pub fn set_initial_members(&mut self, members: &Members) {
        self.initial_members = members.conf_state();
    }

    /// Saves Raft's term and vote, if either has changed.
    pub fn set_vote(&mut self, term: u64, voted_for: u64) {
        debug_assert!(term >= self.vote.term, "a term never falls");
        let vote = Vote { term, voted_for, ..self.vote };
        if vote != self.vote {
            self.vote = vote;
            self.tail.queue(vote.save());
        }
    }

    pub fn unapplied_bytes(&self) -> usize {
        self.cache.unapplied_bytes()
    }

    /// The commands that are not yet applied, oldest first.
    pub fn unapplied_commands(&self) -> impl DoubleEndedIterator<Item = &Bytes> {
        let unapplied = self.cache.entries_from(self.applied() + 1);
        unapplied.filter(|entry| is_command(entry)).map(|entry| &entry.data)
    }

    /// Appends entries, first dropping any that they replace. Returns the commands that were dropped.
    pub fn append(&mut self, entries: Vec<Entry>) -> Vec<Bytes> {
        let mut discarded = Vec::new();
        for entry in entries {
            discarded.extend(commands(self.truncate_from(entry.index)).map(|(_, data)| data));
            let stored = self.tail.append(entry, &self.history.archive().layout);
            self.cache_entry(stored);
        }
        discarded
    }

    /// Adds the log's next entry to the cache, and notes its term.
    fn cache_entry(&mut self, mut stored: StoredEntry) {
        stored.entry.entry_type = entry_type(&stored.entry.data);
        self.terms.push(stored.entry.index, stored.entry.term);
        self.cache.push(stored);
    }

    /// Drops the entries from `index` on, and returns them.
    fn truncate_from(&mut self, index: u64) -> Vec<Entry> {
        if index > self.tail.last_index() {
            return Vec::new();
        }
        assert!(index > self.applied(), "an applied entry is never replaced");
        let dropped = self.cache.truncate_from(index);
        self.tail.truncate_from(&dropped[0]);
        self.terms.truncate_from(index);
        dropped.into_iter().map(|stored| stored.entry).collect()
    }

    /// Moves the next entry into history. It must be committed, and on disk here.
    pub fn apply_next(&mut self) {
        let index = self.applied() + 1;
        let stored = self.cache.get(index);
        let bytes = record_bytes(&stored.entry);
        self.history.push(stored);
        self.bytes_until_checkpoint = self.bytes_until_checkpoint.saturating_sub(bytes);
        self.cache.note_applied(index, self.layout().sizes.cache_bytes);
    }

    /// Ends the newest segment early, so that it is sealed as soon as all of its entries are applied.
    pub fn roll_segment(&mut self) {
        self.tail.roll(self.applied());
        self.demand_checkpoint();
    }

    /// Makes a checkpoint due, however little has been applied since the last.
    pub fn demand_checkpoint(&mut self) {
        self.bytes_until_checkpoint = 0;
    }

    /// Whether a checkpoint was demanded, enough has been applied since the last, or a segment can be
    /// sealed.
    pub fn is_checkpoint_due(&self) -> bool {
        self.bytes_until_checkpoint == 0 || self.can_seal()
    }

    /// Whether the oldest unsealed segment will get no more entries, and all of its entries are applied.
    fn can_seal(&self) -> bool {
        self.tail.is_oldest_file_complete(self.applied()) && self.history.has_unsealed_segment()
    }

    /// Seals the oldest unsealed segment, and queues the write of its index. A checkpoint must follow.
    fn seal_next(&mut self) {
        self.tail.queue(self.history.seal_next());
        self.tail.forget_oldest_file();
    }

    /// Saves the state machine's state as of the last applied entry, and seals the segments that have ended.
    pub fn checkpoint(&mut self, encode_state: impl FnOnce() -> Vec<u8>, members: Members) {
        // The last state is freed first, so that a large one is not in memory twice.

        self.snapshot.state = Bytes::new();
        let state = encode_state();
        // A large state is saved less often, so that it stays a small part of all writing.
        self.bytes_until_checkpoint = self.layout().sizes.checkpoint_bytes.max(4 * state.len());
        while self.can_seal() {
            self.seal_next();
        }
        let LogPosition { index: applied, time: last_time } = self.archive().last();
        let term = self.terms.term_of(applied);
        self.snapshot = Snapshot { applied, term, last_time, members, state: state.into() };
        self.write_checkpoint();
    }

    /// Queues a checkpoint file with the present sealed segments and the last snapshot. The archive counts
    /// as not yet on disk until the write that carries this file has finished.
    fn write_checkpoint(&mut self) {
        self.writes_awaited = if self.tail.is_writing() { 2 } else { 1 };
        let sealed = self.history.prepare_checkpoint();
        self.terms.forget_before(self.history.base());
        let sealed_through = sealed.last().map_or(0, |extent| extent.last.index);
        let checkpoint = Checkpoint {
            sealed,
            terms: self.terms.through(sealed_through),
            readable_from: self.history.readable_from(),
            snapshot: self.snapshot.clone(),
        };
        self.tail.queue(checkpoint.save());
    }

    /// Deals with a damaged file. The vote and the checkpoint are written again from memory, and a
    /// segment is marked for repair. A file that has since been replaced is ignored.
    pub fn handle_damage(&mut self, file: &str) {
        match file {
            files::VOTE_FILE => self.tail.queue(self.vote.save()),
            files::CHECKPOINT_FILE => self.write_checkpoint(),
            _ => {
                let Some(position) = self.archive().position_of(file) else { return };
                if !self.history.mark_damaged(file) {
                    return;
                }
                // Only a sealed segment can be repaired.
                if position >= self.archive().sealed {
                    self.roll_segment();
                }
            }
        }
        tracing::warn!("{file} is damaged, and will be repaired");
    }

    /// Records on disk that this replica once acknowledged entries through `index`, which it now lacks. The
    /// next start then finds the log too short, and treats it as damaged.
    pub fn record_lost_acknowledged_entries(&mut self, index: u64) {
        self.tail.record_lost_acknowledged_entries(index);
    }

    /// Keeps history from being read until entry `index` is applied, since fetched segments may lack
    /// samples whose removal that entry records.
    pub fn distrust_history_until(&mut self, index: u64) {
        self.history.distrust_until(index);
    }

    /// Puts `new` in place of the sealed segments at `positions`, whose files go once that is durable.
    /// With `keep_as_damaged` the old files are renamed instead, as the last trace of lost entries.
    pub fn replace_segments(
        &mut self,
        positions: Range<usize>,
        new: Vec<Segment>,
        keep_as_damaged: bool,
    ) {
        let old = self.history.replace(positions, new);
        self.write_checkpoint();
        for segment in old {
            if keep_as_damaged {
                let from = segment.extent.file.clone();
                let to = format!("{DAMAGED_FILE_PREFIX}{from}");
                self.tail.queue([FileChange::Rename { from, to }]);
            }
            self.tail.queue(segment.removal_changes());
        }
    }

    /// Goes on from another replica's snapshot. `segments` hold the history between the last applied entry
    /// and the snapshot. The log must not hold the snapshot's entry, so any later entries are in conflict.
    pub fn install_snapshot(&mut self, snapshot: Snapshot, segments: Vec<Segment>) {
        self.truncate_from(snapshot.applied + 1);
        while self.history.has_unsealed_segment() {
            self.seal_next();
        }
        self.history.extend_sealed(segments);
        let unused_files = self.tail.skip_to(snapshot.applied);
        self.cache = EntryCache::starting_after(snapshot.applied);
        self.terms = Terms::starting_at(snapshot.applied, snapshot.term);
        if snapshot.term > self.vote.term {
            self.set_vote(snapshot.term, 0);
        }
        self.snapshot = snapshot;
        self.write_checkpoint();
        self.tail.queue(unused_files.into_iter().map(|file| FileChange::Remove { file }));
    }

    /// Returns an empty log whose first write deletes this log's files. That write begins by marking
    /// the files as discarded, so that a crash part-way is not taken for damage.
    pub fn discard(mut self, new_incarnation: u32) -> Self {
        let mut new = Self::empty(*self.layout());
        new.vote.incarnation = new_incarnation;
        new.tail.queue(Vote { is_discarded: true, ..self.vote }.save());
        for segment in &self.archive().segments {
            new.tail.queue(segment.removal_changes());
        }
        new.tail.queue(self.tail.file_names().map(|file| FileChange::Remove { file }));
        // These changes remove the files of an abandoned transfer.
        if let Some(DiskJob::Write(changes)) = self.tail.take_write() {
            new.tail.queue(changes);
        }
        new.tail.queue(files::write_durable_promise(0));
        new.write_checkpoint();
        new.tail.queue(new.vote.save());
        new
    }

    /// Queues changes to files that the log does not use, such as segments that are being built.
    pub fn queue_changes(&mut self, changes: impl IntoIterator<Item = FileChange>) {
        self.tail.queue(changes);
    }

    /// Starts a write of everything that is queued, unless a write is in progress.
    pub fn take_write(&mut self) -> Option<DiskJob> {
        self.tail.take_write()
    }

    /// Notes that the write in progress has succeeded.
    pub fn finish_write(&mut self) {
        self.tail.finish_write();
        self.writes_awaited = self.writes_awaited.saturating_sub(1);
    }

    /// Whether every file that the archive names is on disk.
    pub fn is_archive_written(&self) -> bool {
        self.writes_awaited == 0
    }

    /// Whether the segment can be read yet. A rewritten segment joins the archive before its last bytes are
    /// on disk.
    pub fn is_readable(&self, segment: &Segment) -> bool {
        self.is_archive_written() || !segment.is_rewritten()
    }

    /// The block's entries, if they are all in the cache and the block has not been rewritten.
    pub fn cached_block(&self, block: &Block) -> Option<Vec<Entry>> {
        let first = block.after.index + 1;
        if first < self.cache.first_index() || block.after.index < self.history.base() {
            return None;
        }
        let count = (block.last.index - block.after.index) as usize;
        Some(self.cache.entries_from(first).take(count).cloned().collect())
    }

    /// Takes the index of an entry that Raft wants to send to a follower, and that must be read from disk.
    pub fn take_wanted_index(&mut self) -> Option<u64> {
        self.wanted.get_mut().pop_first()
    }

    /// Makes entries that were read from disk available to Raft, in place of the last such entries.
    pub fn set_fetched(&mut self, entries: Vec<Entry>) {
        self.fetched = entries;
    }

    /// Takes the next entry that recovery has read, and applies it if the checkpoint includes it.
    pub(super) fn recover_entry(&mut self, stored: StoredEntry) {
        let index = stored.entry.index;
        self.tail.note_recovered_entry(index);
        self.cache_entry(stored);
        if index <= self.snapshot.applied {
            self.apply_next();
        }
    }

    /// Takes a log file whose entries have all been given to [`Self::recover_entry`].
    pub(super) fn recover_file(&mut self, file: TailFile) {
        self.cache.detach_from_file_buffer(file.first_index);
        self.tail.note_recovered_file(file);
    }

    /// Whether some entry has a later term than the vote, which means that the vote file is stale.
    pub(super) fn is_newer_than_vote(&self) -> bool {
        self.terms.last_term().is_some_and(|term| term > self.vote.term)
    }

    /// Counts the recovered entries as durable, and as no reason for a checkpoint.
    pub(super) fn finish_recovery(&mut self) {
        self.tail.finish_recovery();
        self.bytes_until_checkpoint = self.layout().sizes.checkpoint_bytes;
    }

    #[cfg(test)]
    pub(super) fn cached_entry_count(&self) -> u64 {
        self.cache.entries_from(self.cache.first_index()).count() as u64
    }
}

impl raft::Storage for Log {
    fn initial_state(&self) -> raft::Result<RaftState> {
        // The commit index is not saved. What a checkpoint applied was committed, and the leader tells
        // the rest. Every membership entry but the last was committed too. A replica that forgot this
        // would campaign among voters whose majority need not overlap the group's.
        let newest_first = self.cache.entries_from(self.cache.first_index()).rev();
        let last_but_one = newest_first.filter(|entry| is_membership(&entry.data)).nth(1);
        let commit = last_but_one.map_or(0, |entry| entry.index).max(self.applied());
        let Vote { term, voted_for, .. } = self.vote;
        let hard_state = HardState { term, vote: voted_for, commit, ..HardState::default() };
        Ok(RaftState::new(hard_state, self.initial_members.clone()))
    }

    /// Gives entries from memory, or else notes that they must be read. Raft can wait only for entries
    /// that it sends to a follower. All others that it asks for are unapplied, and so in the cache.
    fn entries(
        &self,
        low: u64,
        high: u64,
        max_bytes: impl Into<Option<u64>>,
        context: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        if low <= self.history.base() {
            return Err(raft::StorageError::Compacted.into());
        }
        if low >= self.cache.first_index() {
            let max_bytes = max_bytes.into().unwrap_or(u64::MAX);
            return Ok(copy_entries(self.cache.entries_from(low), high, max_bytes));
        }
        if let Some(start) = self.fetched.iter().position(|entry| entry.index == low) {
            return Ok(copy_entries(self.fetched[start..].iter(), high, u64::MAX));
        }
        assert!(context.can_async(), "entry {low} is needed at once, and is not in memory");
        self.wanted.borrow_mut().insert(low);
        Err(raft::StorageError::LogTemporarilyUnavailable.into())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        if index < self.history.base() {
            Err(raft::StorageError::Compacted.into())
        } else if index > self.tail.last_index() {
            Err(raft::StorageError::Unavailable.into())
        } else {
            Ok(self.terms.term_of(index))
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.history.base() + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.tail.last_index())
    }

    /// A snapshot with no data, which only says where the log begins. The follower then pulls the
    /// state and the history at its own pace.
    fn snapshot(&self, _: u64, _: u64) -> raft::Result<eraftpb::Snapshot> {
        let mut snapshot = eraftpb::Snapshot::default();
        let metadata = snapshot.mut_metadata();
        metadata.index = self.history.base();
        metadata.term = self.terms.term_of(metadata.index);
        Ok(snapshot)
    }
}

/// Copies the entries below index `high`, until `max_bytes` is reached. The first is copied whatever its size.
fn copy_entries<'a>(
    entries: impl Iterator<Item = &'a Entry>,
    high: u64,
    max_bytes: u64,
) -> Vec<Entry> {
    let mut copied = Vec::new();
    let mut bytes = 0;
    for entry in entries {
        if entry.index >= high || (!copied.is_empty() && bytes >= max_bytes) {
            break;
        }
        bytes += record_bytes(entry) as u64;
        copied.push(entry.clone());
    }
    copied
}
