//! Examines the files of a stopped replica, and reads every intact command, whatever is damaged around
//! it. The offline commands that check and rebuild a node use this. No file is changed.

use std::collections::VecDeque;

use bytes::Bytes;

use super::checkpoint::Checkpoint;
use super::directory::{self, Listing};
use super::entry::is_command;
use super::files::{self, SEGMENT_HEADER_BYTES};
use super::layout::Layout;
use super::record::SalvagedEntry;
use super::recovery::read_log;
use super::segment::{Extent, check_header};
use crate::disk::{Disk, StorageError};

/// One thing that [`Salvage`] found in a segment. Items come in log order.
#[derive(Debug)]
pub enum SalvagedItem {
    /// An intact command.
    Entry {
        /// The entry's index in the Raft log.
        index: u64,
        /// The bytes that the state machine proposed.
        data: Bytes,
    },
    /// Some entries after the previous item cannot be read.
    Hole {
        /// The highest index that the unreadable entries may have.
        through: u64,
    },
}

/// A segment file that is still to be read.
#[derive(Debug)]
struct Source {
    file: String,
    /// Where the segment ends, if the checkpoint lists it.
    extent: Option<Extent>,
}

/// A read-only pass over one replica's files, a segment at a time.
#[derive(Debug)]
pub struct Salvage {
    layout: Layout,
    /// The index of the checkpoint's entry and the state machine's state there, if the checkpoint is intact.
    pub state: Option<(u64, Bytes)>,
    /// Why a node could not start with these files, or what it would have to repair.
    pub problem: Option<StorageError>,
    /// True if the replica has replaced a damaged or discarded one, and has had no entry from its group since.
    pub is_blank: bool,
    sources: VecDeque<Source>,
    /// The last index that the items so far account for.
    read_through: u64,
    /// The last entry that is known to have been synced, or 0 once the log's end has been checked.
    promised: u64,
}

impl Salvage {
    /// Examines the directory. Damage goes into `problem`, so an error is an I/O failure or an unknown format.
    pub fn begin(disk: &mut dyn Disk, layout: Layout) -> Result<Self, StorageError> {
        let listing = directory::list(disk)?;
        let (problem, is_blank) = match read_log(disk, &listing, layout) {
            Ok((log, _)) => {
                let damage = log.history().damaged_files().first().map(|file| {
                    StorageError::damaged_file(file, "it or its index is cut short or changed")
                });
                (damage, log.incarnation() != 0 && log.tail().last_index() == 0)
            }
            Err(error) if error.is_damage() => (Some(error), false),
            Err(error) => return Err(error),
        };
        let checkpoint = directory::read_checkpoint(disk).ok();
        let promise = directory::read_promise(disk);
        let sources = find_sources(checkpoint.as_ref(), &listing);
        let state =
            checkpoint.map(|Checkpoint { snapshot, .. }| (snapshot.applied, snapshot.state));
        let promised = promise.max(state.as_ref().map_or(0, |&(applied, _)| applied));
        Ok(Self { layout, state, problem, is_blank, sources, read_through: 0, promised })
    }

    /// The name and the items of the next segment, or `None` at the end of the log. The last entries
    /// may never have been committed.
    pub fn next_segment(
        &mut self,
        disk: &mut dyn Disk,
    ) -> Result<Option<(String, Vec<SalvagedItem>)>, StorageError> {
        let Some(Source { file, extent }) = self.sources.pop_front() else {
            return Ok(self.take_missing_end());
        };
        let mut bytes = match directory::read_file(disk, &file) {
            Err(error) if error.is_damage() => Bytes::new(),
            read => read?,
        };
        let length = extent.as_ref().map_or(bytes.len() as u64, |extent| extent.length);
        let is_short = (bytes.len() as u64) < length;
        bytes.truncate(length as usize);
        let header = bytes.split_to(SEGMENT_HEADER_BYTES.min(bytes.len()));
        match check_header(&file, &header) {
            Err(error) if !error.is_damage() => return Err(error),
            // `begin` has judged the headers of unsealed files already.
            Err(error) if extent.is_some() && self.problem.is_none() => self.problem = Some(error),
            _ => {}
        }

        let sealed_through = extent.map(|extent| extent.last.index);
        let format = self.layout.record_format();
        let (entries, ends_in_damage) =
            format.salvage(bytes, self.read_through, sealed_through.unwrap_or(u64::MAX));
        let mut items = self.items_of(&file, entries);

        let next_first_index = self.sources.front().and_then(|next| files::first_index(&next.file));
        if let Some(through) = sealed_through.or(next_first_index.map(|first| first - 1))
            && through > self.read_through
        {
            // An intact history file may end early, since its last entries may have been removed.
            if is_short || ends_in_damage || !files::is_rewritten_segment(&file) {
                items.push(SalvagedItem::Hole { through });
            }
            self.read_through = through;
        }
        Ok(Some((file, items)))
    }

    /// The commands among a file's intact entries, with a hole wherever entries are lost before one.
    fn items_of(&mut self, file: &str, entries: Vec<SalvagedEntry>) -> Vec<SalvagedItem> {
        // A log file holds consecutive entries from the index in its name, so a skipped index is a
        // loss. A history file skips removed entries, so only unreadable bytes show a loss.
        let is_consecutive = !files::is_rewritten_segment(file);
        let mut expected = files::first_index(file).unwrap_or(0).max(self.read_through + 1);
        let mut items = Vec::new();
        for SalvagedEntry { entry, follows_damage } in entries {
            let follows_loss = if is_consecutive { entry.index > expected } else { follows_damage };
            if follows_loss && entry.index > self.read_through + 1 {
                items.push(SalvagedItem::Hole { through: entry.index - 1 });
            }
            self.read_through = entry.index;
            expected = entry.index + 1;
            if is_command(&entry) {
                items.push(SalvagedItem::Entry { index: entry.index, data: entry.data });
            }
        }
        items
    }

    /// A hole for the entries that were once synced but are missing after the last file. `None` if none are
    /// missing, and on every later call.
    fn take_missing_end(&mut self) -> Option<(String, Vec<SalvagedItem>)> {
        let through = std::mem::take(&mut self.promised);
        if through <= self.read_through {
            return None;
        }
        Some(("the log's end".into(), vec![SalvagedItem::Hole { through }]))
    }
}

/// The segments to read, in order: those that the checkpoint lists, and then the log files after them.
/// With no checkpoint, every log file and history file is read.
fn find_sources(checkpoint: Option<&Checkpoint>, listing: &Listing) -> VecDeque<Source> {
    let sealed = checkpoint.map_or(&[][..], |checkpoint| &checkpoint.sealed);
    let sealed_through = sealed.last().map_or(0, |extent| extent.last.index);
    let mut sources = VecDeque::new();
    for extent in sealed {
        sources.push_back(Source { file: extent.file.clone(), extent: Some(extent.clone()) });
    }
    for file in listing.keys() {
        let follows_sealed = files::first_index(file).is_some_and(|first| first > sealed_through);
        if follows_sealed && (checkpoint.is_none() || !files::is_rewritten_segment(file)) {
            sources.push_back(Source { file: file.clone(), extent: None });
        }
    }
    sources
}
