//! Reads single records from a lane's log by their times, for reads of keys and for schedules.
//!
//! The log is read a block at a time, with one scan in progress. The scans sweep through the log in
//! order, so each block is read once for all the records that are wanted from it, and none waits for ever.
//!
//! A scan also notes where the block's keys lie in its file. A later read of any of those takes just
//! the record's own bytes from the disk, which is hundreds of times cheaper than a block.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use tidings_protocol::Timestamp;
use tidings_replication::{DiskJob, FileRange, Places, ScanQuery, StorageError};

use super::locations::{Location, Locations};
use crate::log::Entry;

/// One disk job reads no further record once it has this many, or this many bytes.
const MAX_RANGES: usize = 256;
const MAX_RANGE_BYTES: usize = 1 << 20;

/// The records that are wanted from one lane's log.
#[derive(Debug, Default)]
pub struct RecordLoader {
    /// The records to scan for. The waiting reads and the upcoming schedules bound these, and `located`.
    wanted: BTreeSet<Timestamp>,
    /// The scan in progress, or else the next one, is for records later than this.
    position: Timestamp,
    is_scanning: bool,
    locations: Locations,
    /// Whether any of `wanted` may be a key, so that the locations in scanned blocks are worth noting.
    wants_locations: bool,
    /// The records to read by themselves, oldest request first.
    located: VecDeque<(Arc<str>, Location)>,
    /// The records that the disk job in progress reads.
    reading: Vec<Location>,
}

impl RecordLoader {
    /// The token of the loader's scans. The lane view numbers its own from far below this.
    pub const SCAN_TOKEN: u64 = u64::MAX;

    /// Like [`request`](Self::request), for the record of a key.
    pub fn request_key(&mut self, time: Timestamp) {
        match self.locations.find(time) {
            Some((file, location)) => self.located.push_back((file.clone(), location)),
            None => {
                self.wants_locations = true;
                self.request(time);
            }
        }
    }

    /// The disk job to start now, if any.
    pub fn poll_read(&mut self) -> Option<DiskJob> {
        if self.located.is_empty() || !self.reading.is_empty() {
            return None;
        }
        let mut taken = Vec::new();
        let mut bytes = 0;
        while taken.len() < MAX_RANGES
            && bytes < MAX_RANGE_BYTES
            && let Some((file, location)) = self.located.pop_front()
        {
            bytes += location.range().length;
            taken.push((file, location));
        }
        taken.sort_unstable_by_key(|(_, location)| location.time());
        let mut files: Vec<(Arc<str>, Vec<FileRange>)> = Vec::new();
        for (file, location) in taken {
            match files.last_mut() {
                Some((last, ranges)) if *last == file => ranges.push(location.range()),
                _ => files.push((file, vec![location.range()])),
            }
            self.reading.push(location);
        }
        Some(DiskJob::ReadRanges(files))
    }

    /// Takes the result of the disk job, and returns the records that were intact. The others are scanned
    /// for, which also finds any damage.
    pub fn handle_ranges(&mut self, ranges: Vec<Bytes>) -> Vec<(Timestamp, Option<Bytes>)> {
        let mut records = Vec::with_capacity(ranges.len());
        let mut ranges = ranges.into_iter();
        for location in std::mem::take(&mut self.reading) {
            match ranges.next().filter(|bytes| location.matches(bytes)) {
                Some(record) => records.push((location.time(), Some(record))),
                None => {
                    self.locations.forget_block_of(location.time());
                    self.wants_locations = true;
                    self.request(location.time());
                }
            }
        }
        records
    }

    /// Asks for the applied record with this time.
    pub fn request(&mut self, time: Timestamp) {
        self.wanted.insert(time);
    }

    /// The scan to start now, if any.
    pub fn poll_scan(&mut self) -> Option<ScanQuery> {
        if self.is_scanning || self.wanted.is_empty() {
            return None;
        }
        let next = self.wanted.range(self.position.plus(1)..).next().or(self.wanted.first())?;
        self.position = next.previous();
        self.is_scanning = true;
        Some(ScanQuery { track: None, keys: None, from: self.position, backward: false })
    }

    /// Takes the result of the scan. Returns each wanted time that the scan has passed, with a copy of its
    /// encoded record, or with `None` if the log has no such record.
    pub fn handle_scanned(
        &mut self,
        entries: &[Bytes],
        through: Timestamp,
        places: Option<Places>,
    ) -> Result<Vec<(Timestamp, Option<Bytes>)>, StorageError> {
        if let Some(places) = places.filter(|_| self.wants_locations) {
            self.locations.add_block(entries, places)?;
        }
        self.is_scanning = false;
        let through = through.max(self.position);
        let span = (Bound::Excluded(self.position), Bound::Included(through));
        self.position = through;
        let mut passed = Vec::from_iter(self.wanted.range(span).map(|&time| (time, None)));
        let mut rest = &mut passed[..];
        while let Some(&(first, _)) = rest.first() {
            let begun = entries.partition_point(|bytes| Entry::time_of(bytes) <= Some(first));
            let mut found = 1;
            if let Some(bytes) = entries[..begun].last() {
                let entry = Entry::decode(bytes)?;
                found = rest.partition_point(|&(time, _)| time <= entry.last_time()).max(1);
                copy_records(&entry, &mut rest[..found]);
            }
            rest = &mut rest[found..];
        }
        for (time, _) in &passed {
            self.wanted.remove(time);
        }
        self.wants_locations &= !self.wanted.is_empty();
        Ok(passed)
    }
}

/// Fills in the records that `entry` has of those in `wanted`, which is in the order of times.
fn copy_records(entry: &Entry, wanted: &mut [(Timestamp, Option<Bytes>)]) {
    for (time, record, encoded) in entry.records() {
        if let Ok(index) = wanted.binary_search_by_key(&time, |&(time, _)| time)
            && !record.is_withdrawn()
        {
            // A copy, so that one record does not keep its whole block in memory.
            wanted[index].1 = Some(Bytes::copy_from_slice(encoded));
        }
    }
}
