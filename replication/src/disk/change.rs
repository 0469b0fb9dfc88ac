//! The operations on a directory of files, which real and simulated disks both implement.

use std::io;

use bytes::Bytes;

/// The start of the name of a damaged file that is kept for the operator.
pub const DAMAGED_FILE_PREFIX: &str = "damaged-";

/// Some bytes of a file.
#[derive(Clone, Copy, Debug)]
pub struct FileRange {
    /// Bytes from the start of the file.
    pub offset: u64,
    /// How many bytes there are.
    pub length: usize,
}

/// One directory of files. Every call blocks until it is done.
pub trait Disk {
    /// Every file's name and length.
    fn list(&mut self) -> io::Result<Vec<(String, u64)>>;

    /// Reads `length` bytes from `offset`, or fewer if the file ends first.
    fn read(&mut self, file: &str, offset: u64, length: usize) -> io::Result<Bytes>;

    /// Reads several ranges of one file, each as [`read`](Self::read) does.
    fn read_ranges(&mut self, file: &str, ranges: &[FileRange]) -> io::Result<Vec<Bytes>> {
        ranges.iter().map(|range| self.read(file, range.offset, range.length)).collect()
    }

    /// Makes one change, which is durable only after a later sync.
    fn apply(&mut self, change: &FileChange) -> io::Result<()>;

    /// The space that is left on the device.
    fn free_bytes(&mut self) -> io::Result<u64>;
}

/// One step of a write. Power loss may undo any change to a file until `Sync`, and any change to
/// the directory until `SyncDirectory`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FileChange {
    /// Makes an empty file, in place of any that has the name.
    Create {
        /// A name within the directory.
        file: String,
    },
    /// Writes at a stated offset, so that the write can be repeated after the disk filled part-way.
    Write {
        /// A file that exists.
        file: String,
        /// Bytes from the start of the file.
        offset: u64,
        /// The data, which replaces whatever is at the offset.
        bytes: Vec<u8>,
    },
    /// Like `Write`, for data that its owner keeps and that is too large to copy.
    WriteShared {
        /// A file that exists.
        file: String,
        /// Bytes from the start of the file.
        offset: u64,
        /// The data, which replaces whatever is at the offset.
        bytes: Bytes,
    },
    /// Drops the end of a file.
    Truncate {
        /// A file that exists.
        file: String,
        /// How many bytes are kept.
        length: u64,
    },
    /// Makes a file's content durable, but not its name.
    Sync {
        /// A file that exists.
        file: String,
    },
    /// Renames a file atomically.
    Rename {
        /// The present name.
        from: String,
        /// The new name. Any file that has this name is replaced.
        to: String,
    },
    /// Deletes a file.
    Remove {
        /// A file that a [`DiskJob`](crate::DiskJob) allows to be missing.
        file: String,
    },
    /// Makes all earlier creations, renames and removals durable.
    SyncDirectory,
}

impl FileChange {
    /// Whether the change syncs a file or the directory.
    pub fn is_sync(&self) -> bool {
        matches!(self, Self::Sync { .. } | Self::SyncDirectory)
    }

    /// Whether the change removes or sets aside an unused file, which may well be missing already.
    pub(super) fn tolerates_missing_file(&self) -> bool {
        match self {
            Self::Remove { .. } => true,
            Self::Rename { to, .. } => to.starts_with(DAMAGED_FILE_PREFIX),
            _ => false,
        }
    }

    /// The changes that leave `file` with either its old content or the new, whenever power fails.
    /// The new content is `parts`, one after another.
    pub fn replace(file: &str, parts: impl IntoIterator<Item = impl Into<Bytes>>) -> Vec<Self> {
        let temporary = format!("{file}.new");
        let mut changes = vec![Self::Create { file: temporary.clone() }];
        let mut end = 0;
        for bytes in parts.into_iter().map(Into::into) {
            let offset = end;
            end += bytes.len() as u64;
            changes.push(Self::WriteShared { file: temporary.clone(), offset, bytes });
        }
        changes.extend([
            Self::Sync { file: temporary.clone() },
            Self::Rename { from: temporary, to: file.to_owned() },
            Self::SyncDirectory,
        ]);
        changes
    }

    /// The file, the offset and the data, if the change is a write.
    pub fn as_write(&self) -> Option<(&str, u64, &[u8])> {
        match self {
            Self::Write { file, offset, bytes } => Some((file, *offset, bytes)),
            Self::WriteShared { file, offset, bytes } => Some((file, *offset, bytes)),
            _ => None,
        }
    }
}
