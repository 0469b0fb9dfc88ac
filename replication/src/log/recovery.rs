//! Opens a log after any kind of stop.
//!
//! A torn tail that was never synced is cut off. Anything else that is wrong is an error, and then
//! no file is changed.

use std::collections::BTreeMap;

use bytes::{Buf, Bytes};
use serde::de::DeserializeOwned;
use tidings_protocol::format::{Format, FormatError};

use super::files::{self, Checkpoint, RecordFormat, SEGMENT_HEADER_BYTES, SegmentIndex};
use super::{Log, Placed, Segment};
use crate::{Change, Disk, ReplicaConfig, StorageError};

struct Directory<'a> {
    disk: &'a mut dyn Disk,
    lengths: BTreeMap<String, u64>,
}

impl Directory<'_> {
    fn read(&mut self, file: &str) -> Result<Option<Bytes>, StorageError> {
        let whole = |&length: &u64| self.disk.read(file, 0, length as usize);
        Ok(self.lengths.get(file).map(whole).transpose()?)
    }

    fn open<T: DeserializeOwned>(
        &mut self,
        file: &str,
        format: Format,
    ) -> Result<Option<T>, StorageError> {
        let open = |bytes: Bytes| format.open(&bytes).map_err(|why| StorageError::file(file, why));
        self.read(file)?.map(open).transpose()
    }
}

impl Log {
    /// Also returns the owner's state from the last checkpoint, if there is one.
    pub fn open(
        disk: &mut dyn Disk,
        config: &ReplicaConfig,
    ) -> Result<(Self, Option<Vec<u8>>), StorageError> {
        let mut directory = Directory { lengths: disk.list()?.into_iter().collect(), disk };
        let checkpoint: Option<Checkpoint> =
            directory.open(files::CHECKPOINT_FILE, files::CHECKPOINT)?;
        let promised = checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.applied);
        let mut log = Self::empty(config);
        log.vote = directory.open(files::VOTE_FILE, files::VOTE)?.unwrap_or_default();

        let number = |file: &String| file.strip_suffix(".log")?.parse().ok();
        let firsts: Vec<u64> = directory.lengths.keys().filter_map(number).collect();
        let mut repairs = Vec::new();
        for &first in &firsts {
            if first != log.last_index + 1 {
                let problem = format!("the log before it ends at entry {}", log.last_index);
                return Err(StorageError::file(&files::segment_file(first), problem));
            }
            if !log.load_index(&mut directory, first, promised)? {
                let newest = firsts.last() == Some(&first);
                repairs.extend(log.load_segment(&mut directory, first, promised, newest)?);
            }
        }
        if log.last_index < promised {
            return Err(StorageError::Shortened { found: log.last_index, promised });
        }
        if log.terms.last().is_some_and(|&(_, term)| term > log.vote.term) {
            return Err(StorageError::file(
                files::VOTE_FILE,
                "it is missing or older than the log",
            ));
        }

        // A process that was killed leaves writes that can be read but that power loss would still
        // undo. They count as synced from here on, so they must be.
        let newest = log.segments.last().map(|newest| files::segment_file(newest.first_index));
        repairs.extend(newest.map(|file| Change::Sync { file }));
        repairs.push(Change::SyncDirectory);
        repairs.iter().try_for_each(|change| directory.disk.apply(change))?;
        log.synced = log.last_index;
        log.bytes_until_checkpoint = log.sizes.checkpoint_bytes;
        Ok((log, checkpoint.map(|checkpoint| checkpoint.state)))
    }

    fn empty(config: &ReplicaConfig) -> Self {
        Self {
            sizes: config.sizes,
            records: RecordFormat { salt: config.salt },
            summarize: config.summarize,
            voters: config.voters.iter().map(|voter| voter.0.into()).collect(),
            vote: Default::default(),
            segments: Vec::new(),
            indexed_segments: 0,
            terms: Vec::new(),
            index: Default::default(),
            tail: Default::default(),
            cached_bytes: 0,
            unapplied_bytes: 0,
            last_index: 0,
            applied: 0,
            synced: 0,
            syncing: None,
            changes: Vec::new(),
            needs_sync: false,
            bytes_until_checkpoint: 0,
            wanted: Default::default(),
            fetched: Vec::new(),
        }
    }

    /// Takes in a segment by its index file alone. False if the segment must be read instead.
    fn load_index(
        &mut self,
        directory: &mut Directory<'_>,
        first_index: u64,
        applied: u64,
    ) -> Result<bool, StorageError> {
        let file = files::index_file(first_index);
        let index = match directory.read(&file)?.map(|bytes| files::INDEX.open(&bytes)) {
            Some(Ok(index)) => index,
            None | Some(Err(FormatError::Damaged)) => return Ok(false),
            Some(Err(unknown)) => return Err(StorageError::file(&file, unknown)),
        };
        let SegmentIndex { last_index, terms, blocks } = index;
        let length = directory.lengths[&files::segment_file(first_index)];
        let is_whole =
            blocks.last().is_some_and(|end| end.offset + u64::from(end.length) == length);
        if !is_whole || last_index >= applied || self.indexed_segments < self.segments.len() {
            return Ok(false);
        }
        self.segments.push(Segment { first_index, length });
        self.indexed_segments += 1;
        self.terms.extend(terms);
        self.index.blocks.extend(blocks);
        (self.last_index, self.applied) = (last_index, last_index);
        Ok(true)
    }

    /// Reads a whole segment, and returns the change that cuts off its torn tail if it has one.
    fn load_segment(
        &mut self,
        directory: &mut Directory<'_>,
        first_index: u64,
        applied: u64,
        newest: bool,
    ) -> Result<Option<Change>, StorageError> {
        let file = files::segment_file(first_index);
        let mut rest = directory.read(&file)?.unwrap_or_default();
        let length = rest.len();
        if newest && length <= SEGMENT_HEADER_BYTES {
            return Ok(Some(Change::Remove { file }));
        }
        let header = &rest[..SEGMENT_HEADER_BYTES.min(length)];
        files::SEGMENT.open::<()>(header).map_err(|why| StorageError::file(&file, why))?;
        rest.advance(SEGMENT_HEADER_BYTES);

        let mut offset = SEGMENT_HEADER_BYTES as u64;
        while let Some(entry) = self.records.take(&mut rest, self.last_index + 1) {
            self.push(Placed { entry, segment: first_index, offset });
            if self.last_index <= applied {
                self.apply_next();
            }
            offset = (length - rest.len()) as u64;
        }
        // Copies, so that the few entries still in memory do not keep the whole file there.
        for placed in self.tail.iter_mut().filter(|placed| placed.segment == first_index) {
            placed.entry.data = Bytes::copy_from_slice(&placed.entry.data);
        }
        self.segments.push(Segment { first_index, length: offset });
        if rest.is_empty() {
            return Ok(None);
        }

        let broken = self.last_index + 1;
        let mut later_headers = (0..rest.len()).filter_map(|at| self.records.header(&rest[at..]));
        if !newest || later_headers.any(|later| later.synced_through >= broken) {
            return Err(StorageError::file(&file, format!("entry {broken} is damaged")));
        }
        tracing::warn!(
            "cutting {} bytes off {file} from entry {broken}, as a write that was torn",
            rest.len()
        );
        Ok(Some(Change::Truncate { file, length: offset }))
    }
}
