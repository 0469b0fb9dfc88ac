//! Opens a log after any kind of stop.
//!
//! A torn tail that was never synced is cut off. A damaged sealed segment is noted, to be repaired
//! from a peer. Anything else that is wrong is an error, and then no file is changed.
//!
//! A *sealed* segment is one that the checkpoint lists. A *promised* entry is one that the `promise` file
//! or the checkpoint shows to have been synced, so that its absence is damage and not a torn write.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;

use super::archive::Archive;
use super::checkpoint::Checkpoint;
use super::directory::{self, Listing};
use super::files::{self, SEGMENT_HEADER_BYTES};
use super::history::History;
use super::layout::Layout;
use super::raft_log::Log;
use super::segment::{Extent, Segment, check_header};
use super::setup;
use super::tail::{StoredEntry, TailFile};
use crate::disk::{Disk, FileChange, StorageError, apply_all};

/// Opens the log in a directory, and tidies up after any crash.
pub fn open_log(disk: &mut dyn Disk, layout: Layout) -> Result<Log, StorageError> {
    setup::finish_discarding(disk)?;
    let listing = directory::list(disk)?;
    let (log, repairs) = read_log(disk, &listing, layout)?;
    apply_all(disk, repairs)?;
    Ok(log)
}

/// Renames a damaged log's files out of the way, and opens an empty log. `incarnation` goes into the
/// replica's Raft id, and must be new to the group so that the replica counts as a new member.
pub fn open_replacement_log(
    disk: &mut dyn Disk,
    layout: Layout,
    incarnation: u32,
) -> Result<Log, StorageError> {
    setup::set_files_aside(disk, incarnation)?;
    setup::create_empty_log(disk, incarnation)?;
    open_log(disk, layout)
}

/// Reads a log without changing any file. Also returns the changes that must be made before it is used.
pub fn read_log(
    disk: &mut dyn Disk,
    listing: &Listing,
    layout: Layout,
) -> Result<(Log, Vec<FileChange>), StorageError> {
    let mut log = read_sealed_part(disk, listing, layout)?;
    let promised = log.last_snapshot().applied.max(directory::read_promise(disk));

    let log_files = listing.keys().filter(|file| !files::is_rewritten_segment(file));
    let first_indexes = log_files.filter_map(|file| files::first_index(file));
    let unsealed: Vec<u64> = first_indexes.filter(|&first| first > log.applied()).collect();
    let mut repairs = Vec::new();
    for &first_index in &unsealed {
        let is_newest = unsealed.last() == Some(&first_index);
        repairs.extend(read_unsealed_file(&mut log, disk, first_index, is_newest, promised)?);
    }

    let last_index = log.tail().last_index();
    if last_index < promised {
        return Err(StorageError::Shortened { found: last_index, promised });
    }
    if log.is_newer_than_vote() {
        return Err(StorageError::damaged_file(files::VOTE_FILE, "it is older than the log"));
    }
    repairs.extend(remove_leftovers(&log, listing));
    if !listing.contains_key(files::PROMISE_FILE) {
        repairs.push(FileChange::Create { file: files::PROMISE_FILE.into() });
    }
    repairs.extend([FileChange::SyncDirectory, files::write_promise(last_index)]);
    log.finish_recovery();
    Ok((log, repairs))
}

/// Reads the checkpoint, the vote, and the indexes of the sealed segments.
fn read_sealed_part(
    disk: &mut dyn Disk,
    listing: &Listing,
    layout: Layout,
) -> Result<Log, StorageError> {
    let checkpoint = directory::read_checkpoint(disk);
    // A later release's vote is refused before damage to the checkpoint could have it set aside.
    let vote = match directory::read_vote(disk) {
        Err(error) if !error.is_damage() => return Err(error),
        vote => vote,
    };
    let Checkpoint { sealed, terms, readable_from, snapshot } = checkpoint?;
    let vote = vote?;

    let mut segments = Vec::new();
    let mut damaged_files = BTreeSet::new();
    for extent in sealed {
        let (segment, is_intact) = read_sealed_segment(disk, listing, extent)?;
        if !is_intact {
            tracing::warn!("{} or its index is damaged", segment.extent.file);
            damaged_files.insert(segment.extent.file.clone());
        }
        segments.push(Arc::new(segment));
    }
    let archive = Archive { layout, sealed: segments.len(), segments };
    Ok(Log::new(History::new(archive, damaged_files, readable_from), terms, snapshot, vote))
}

/// Loads a sealed segment from its index alone. Also returns whether the index and the file's length are right.
fn read_sealed_segment(
    disk: &mut dyn Disk,
    listing: &Listing,
    extent: Extent,
) -> Result<(Segment, bool), StorageError> {
    let has_full_length = listing.get(&extent.file).is_some_and(|&length| length >= extent.length);
    match directory::read_index(disk, &extent.file) {
        Ok((indexed, blocks)) if indexed == extent => {
            Ok((Segment { extent, blocks }, has_full_length))
        }
        Err(error) if !error.is_damage() => Err(error),
        _ => Ok((Segment::unindexed(extent), false)),
    }
}

/// Reads all entries of one log file into `log`, and returns the changes that leave the file with just
/// those entries, durably. Entries through `promised` are known to have been synced.
fn read_unsealed_file(
    log: &mut Log,
    disk: &mut dyn Disk,
    first_index: u64,
    is_newest: bool,
    promised: u64,
) -> Result<Vec<FileChange>, StorageError> {
    let file = files::log_file(first_index);
    let previous_index = log.tail().last_index();
    if first_index != previous_index + 1 {
        let problem = format!("the log before it ends at entry {previous_index}");
        return Err(StorageError::damaged_file(&file, problem));
    }
    let content = directory::read_file(disk, &file)?;
    // A crash came while the file was being created. It is removed as a leftover.
    if is_newest && content.len() <= SEGMENT_HEADER_BYTES {
        return Ok(Vec::new());
    }
    check_header(&file, &content[..SEGMENT_HEADER_BYTES.min(content.len())])?;
    let RecordEnds { promised_end, intact_end } =
        read_records(log, &content, first_index, promised);

    let mut changes = Vec::new();
    let unreadable = &content[intact_end..];
    if !unreadable.is_empty() {
        let bad_index = log.tail().last_index() + 1;
        if !is_newest || bad_index <= promised || shows_synced(unreadable, bad_index, log.layout())
        {
            let problem = format!("entry {bad_index} does not match its checksum");
            return Err(StorageError::damaged_file(&file, problem));
        }
        tracing::warn!(
            "cutting {} bytes off {file} from entry {bad_index}, as a write that was torn",
            unreadable.len()
        );
        changes.push(FileChange::Truncate { file: file.clone(), length: intact_end as u64 });
    }
    if is_newest {
        // The records after the promise can be read, but a sync of them may have failed, after which
        // the system takes their pages for clean. Only writing them again makes them durable.
        let bytes = content[promised_end..intact_end].to_vec();
        changes.extend([
            FileChange::Write { file: file.clone(), offset: promised_end as u64, bytes },
            FileChange::Sync { file },
        ]);
    }
    Ok(changes)
}

/// Offsets in a log file.
struct RecordEnds {
    /// The end of the last record that is known to have been synced.
    promised_end: usize,
    /// The end of the last record that could be read.
    intact_end: usize,
}

/// Gives `log` the entries in a log file's `content`, up to the first that is not intact or not the next.
fn read_records(log: &mut Log, content: &Bytes, first_index: u64, promised: u64) -> RecordEnds {
    let format = log.layout().record_format();
    let mut rest = content.slice(SEGMENT_HEADER_BYTES..);
    let mut offset = SEGMENT_HEADER_BYTES;
    let mut promised_end = SEGMENT_HEADER_BYTES;
    while let Some(entry) = format.take(&mut rest, |index| index == log.tail().last_index() + 1) {
        let is_promised = entry.index <= promised;
        log.recover_entry(StoredEntry {
            entry,
            file_first_index: first_index,
            offset: offset as u64,
        });
        offset = content.len() - rest.len();
        if is_promised {
            promised_end = offset;
        }
    }
    log.recover_file(TailFile { first_index, length: offset as u64 });
    RecordEnds { promised_end, intact_end: offset }
}

/// Whether a record header anywhere in `bytes` was written after entry `index` had been synced. If so,
/// a failure to read that entry is damage and not a torn write.
fn shows_synced(bytes: &[u8], index: u64, layout: &Layout) -> bool {
    let format = layout.record_format();
    let mut headers = (0..bytes.len()).filter_map(|start| format.header(&bytes[start..]));
    headers.any(|header| header.synced_through >= index)
}

/// The changes that remove the segments and indexes that a crash left half written or half removed.
fn remove_leftovers(log: &Log, listing: &Listing) -> Vec<FileChange> {
    let mut used: BTreeSet<String> = log.tail().file_names().collect();
    for segment in log.archive().sealed_segments() {
        used.insert(segment.extent.file.clone());
        used.insert(files::index_file(&segment.extent.file));
    }
    let leftovers =
        listing.keys().filter(|file| files::is_segment_or_index(file) && !used.contains(*file));
    leftovers.map(|file| FileChange::Remove { file: file.clone() }).collect()
}
