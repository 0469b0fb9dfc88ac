//! The disk work that a replica asks its driver for, and the results that it gets back.

use std::io;
use std::sync::Arc;

use bytes::Bytes;

use super::change::{Disk, FileChange, FileRange};

/// Disk work for the driver. A replica has at most one `Write` outstanding. Reads touch only bytes
/// that will never change, so they may run beside that write.
#[derive(Debug)]
pub enum DiskJob {
    /// Changes to make in order, stopping at the first failure.
    Write(Vec<FileChange>),
    /// A read of part of a file.
    Read {
        /// Comes back in [`DiskDone::Read`].
        id: u64,
        /// A segment, which may have been removed since the job was made.
        file: String,
        /// Bytes from the start of the file.
        offset: u64,
        /// The most bytes to read.
        length: usize,
    },
    /// Reads of small parts of segments, by file. The files may have been removed since the job was made.
    ReadRanges(Vec<(Arc<str>, Vec<FileRange>)>),
}

/// The result of a [`DiskJob`].
#[derive(Debug)]
pub enum DiskDone {
    /// A write has finished, or has failed in a way that must not be retried.
    Written(io::Result<()>),
    /// The disk filled during a write. These are the changes that are still to be made.
    Full(Vec<FileChange>),
    /// A read has finished.
    Read {
        /// The id of the [`DiskJob::Read`].
        id: u64,
        /// The bytes, which are fewer than were asked for if the file is too short.
        result: io::Result<Bytes>,
    },
    /// The bytes of each range of a [`DiskJob::ReadRanges`] in order. They are empty for a file that could
    /// not be read.
    ReadRanges(Vec<Bytes>),
}

impl DiskJob {
    /// Does the job, blocking the calling thread.
    pub fn run(self, disk: &mut dyn Disk) -> DiskDone {
        match self {
            Self::Write(changes) => write(disk, changes),
            Self::ReadRanges(files) => {
                let mut all = Vec::new();
                for (file, ranges) in files {
                    let read = disk.read_ranges(&file, &ranges);
                    all.extend(read.unwrap_or_else(|_| vec![Bytes::new(); ranges.len()]));
                }
                DiskDone::ReadRanges(all)
            }
            Self::Read { id, file, offset, length } => {
                DiskDone::Read { id, result: disk.read(&file, offset, length) }
            }
        }
    }
}

/// Makes the changes now, blocking the thread, so a core must not call this. A full disk is an error.
pub fn apply_all(disk: &mut dyn Disk, changes: Vec<FileChange>) -> io::Result<()> {
    match write(disk, changes) {
        DiskDone::Written(result) => result,
        _ => Err(io::ErrorKind::StorageFull.into()),
    }
}

/// Makes the changes in order, up to the first failure. If the disk is full, returns those that are left.
fn write(disk: &mut dyn Disk, mut changes: Vec<FileChange>) -> DiskDone {
    for (position, change) in changes.iter().enumerate() {
        match disk.apply(change) {
            Ok(()) => {}
            Err(error)
                if error.kind() == io::ErrorKind::NotFound && change.tolerates_missing_file() => {}
            // A failed sync is never retried. It may have discarded the data that it was to write,
            // and a second sync would not say so.
            Err(error) if is_disk_full(&error) && !change.is_sync() => {
                return DiskDone::Full(changes.split_off(position));
            }
            Err(error) => return DiskDone::Written(Err(error)),
        }
    }
    DiskDone::Written(Ok(()))
}

fn is_disk_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}
