//! Examines the files of a stopped replica, and reads what is intact of them whatever is not.

use std::collections::VecDeque;

use bytes::Bytes;

use super::files::{self, Checkpoint, SEGMENT_HEADER_BYTES};
use super::recovery::Directory;
use super::{Layout, Log, owners};
use crate::{Disk, StorageError};

#[derive(Debug)]
pub enum Piece {
    Entry {
        index: u64,
        data: Bytes,
    },
    /// Some entries after the last piece, up to this one at most, cannot be read.
    Hole {
        through: u64,
    },
}

#[derive(Debug)]
struct Source {
    file: String,
    /// The last entry and the length, if the checkpoint has them.
    end: Option<(u64, u64)>,
}

/// It changes no file.
#[derive(Debug)]
pub struct Salvage {
    layout: Layout,
    /// The owner's state and the entry as of which it holds, if the checkpoint is intact.
    pub state: Option<(u64, Bytes)>,
    /// Why a node could not start with these files, or what it would have to repair.
    pub problem: Option<StorageError>,
    /// Whether the replica has ever heard from its group.
    pub is_blank: bool,
    sources: VecDeque<Source>,
    after: u64,
    promised: u64,
}

impl Salvage {
    pub fn begin(disk: &mut dyn Disk, layout: Layout) -> Result<Self, StorageError> {
        let mut directory = Directory::list(disk)?;
        let (problem, is_blank) = match Log::read(&mut directory, layout) {
            Ok((log, _)) => {
                let damaged = log.damaged.first().map(|file| {
                    StorageError::file(file, "it or its index is cut short or changed")
                });
                (damaged, log.vote.life != 0 && log.tail.last_index == 0)
            }
            Err(error) if error.is_damage() => (Some(error), false),
            Err(error) => return Err(error),
        };
        let checkpoint =
            directory.open::<Checkpoint>(files::CHECKPOINT_FILE, files::CHECKPOINT).ok();
        let promise =
            directory.open(files::PROMISE_FILE, files::PROMISE).map_or(0, u64::from_le_bytes);
        let sealed = checkpoint.iter().flat_map(|checkpoint| &checkpoint.sealed);
        let mut sources: VecDeque<_> = sealed
            .map(|extent| Source {
                file: extent.file.clone(),
                end: Some((extent.last.index, extent.length)),
            })
            .collect();
        let sealed_end = sources.back().and_then(|source| source.end).map_or(0, |end| end.0);
        let follows = |file: &&String| {
            files::first_index(file).is_some_and(|first| first > sealed_end)
                && (checkpoint.is_none() || !files::is_history(file))
        };
        sources.extend(
            directory
                .lengths
                .keys()
                .filter(follows)
                .map(|file| Source { file: file.clone(), end: None }),
        );
        let state =
            checkpoint.map(|Checkpoint { snapshot, .. }| (snapshot.applied, snapshot.state));
        let promised = promise.max(state.as_ref().map_or(0, |state| state.0));
        Ok(Self { layout, state, problem, is_blank, sources, after: 0, promised })
    }

    /// The name and the pieces of the next segment. The last entries may never have been committed.
    pub fn next_segment(
        &mut self,
        disk: &mut dyn Disk,
    ) -> Result<Option<(String, Vec<Piece>)>, StorageError> {
        let Some(Source { file, end }) = self.sources.pop_front() else {
            let through = std::mem::take(&mut self.promised);
            return Ok((through > self.after)
                .then(|| ("the log's end".into(), vec![Piece::Hole { through }])));
        };
        let mut bytes = match Directory::unlisted(disk).read(&file) {
            Err(error) if error.is_damage() => Bytes::new(),
            read => read?,
        };
        let (through, length) = end.unwrap_or((u64::MAX, bytes.len() as u64));
        let is_short = (bytes.len() as u64) < length;
        bytes.truncate(length as usize);
        let header = bytes.split_to(SEGMENT_HEADER_BYTES.min(bytes.len()));
        match files::SEGMENT.open::<()>(&header).map_err(|why| StorageError::format(&file, why)) {
            Err(error) if !error.is_damage() => return Err(error),
            opened => self.problem = self.problem.take().or(opened.err().filter(|_| end.is_some())),
        }
        let (found, ends_badly) = self.layout.records().salvage(bytes, self.after, through);
        let (mut pieces, is_dense) = (Vec::new(), !files::is_history(&file));
        // Where a file of the log begins shows what is missing before it, unless that was rewritten.
        let mut expected =
            files::first_index(&file).filter(|_| is_dense).unwrap_or(0).max(self.after + 1);
        for (follows_damage, entry) in found {
            if (follows_damage && !is_dense || is_dense && entry.index > expected)
                && entry.index > self.after + 1
            {
                pieces.push(Piece::Hole { through: entry.index - 1 });
            }
            (self.after, expected) = (entry.index, entry.index + 1);
            pieces.extend(owners(vec![entry]).map(|(index, data)| Piece::Entry { index, data }));
        }
        let next = self.sources.front().and_then(|next| files::first_index(&next.file));
        if let Some(through) = end
            .map(|end| end.0)
            .or(next.map(|first| first - 1))
            .filter(|&through| through > self.after)
        {
            pieces.extend((is_short || ends_badly || is_dense).then_some(Piece::Hole { through }));
            self.after = through;
        }
        Ok(Some((file, pieces)))
    }
}
