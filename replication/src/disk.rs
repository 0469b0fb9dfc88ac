//! The files of one replica, and the jobs that a core gives whoever holds them.

use std::io;

use bytes::Bytes;
use tidings_protocol::format::FormatError;

/// One directory of files.
pub trait Disk {
    /// Every file's name and length.
    fn list(&mut self) -> io::Result<Vec<(String, u64)>>;

    /// Exactly `length` bytes, or an error.
    fn read(&mut self, file: &str, offset: u64, length: usize) -> io::Result<Bytes>;

    fn apply(&mut self, change: &Change) -> io::Result<()>;
}

/// Power loss may undo any change to a file until `Sync`, and any to the directory until
/// `SyncDirectory`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// Makes an empty file, in place of any that has the name.
    Create {
        file: String,
    },
    Append {
        file: String,
        bytes: Vec<u8>,
    },
    Truncate {
        file: String,
        length: u64,
    },
    Sync {
        file: String,
    },
    Rename {
        from: String,
        to: String,
    },
    Remove {
        file: String,
    },
    SyncDirectory,
}

impl Change {
    /// The changes that leave `file` with either its old content or the new, whenever power fails.
    pub fn replace(file: &str, bytes: Vec<u8>) -> [Self; 5] {
        let draft = format!("{file}.new");
        [
            Self::Create { file: draft.clone() },
            Self::Append { file: draft.clone(), bytes },
            Self::Sync { file: draft.clone() },
            Self::Rename { from: draft, to: file.to_owned() },
            Self::SyncDirectory,
        ]
    }
}

/// A replica has at most one `Write` outstanding. Reads touch only bytes that will never change, so
/// they may run beside it.
#[derive(Debug)]
pub enum DiskJob {
    Write(Vec<Change>),
    Read { id: u64, file: String, offset: u64, length: usize },
}

#[derive(Debug)]
pub enum DiskDone {
    Written(io::Result<()>),
    Read { id: u64, result: io::Result<Bytes> },
}

impl DiskJob {
    pub fn run(self, disk: &mut dyn Disk) -> DiskDone {
        match self {
            Self::Write(changes) => {
                DiskDone::Written(changes.iter().try_for_each(|change| disk.apply(change)))
            }
            Self::Read { id, file, offset, length } => {
                DiskDone::Read { id, result: disk.read(&file, offset, length) }
            }
        }
    }
}

/// Why a replica cannot use its files.
#[derive(Debug, thiserror::Error)]
pub enum StorageError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("cannot use {file}: {problem}")]
    File { file: String, problem: String },
    #[error("the log ends at entry {found}, but entry {promised} was once safely in it")]
    Shortened { found: u64, promised: u64 },
}

impl StorageError {
    pub(crate) fn file(file: &str, problem: impl ToString) -> Self {
        Self::File { file: file.to_owned(), problem: problem.to_string() }
    }

    /// For state that its owner cannot decode.
    pub fn damaged(what: &str) -> Self {
        Self::file(what, FormatError::Damaged)
    }
}
