//! Errors of storage. They tell damage, which another replica can repair, from failures of the
//! device or the process, which it cannot.

use std::io;

use tidings_protocol::format::FormatError;

/// Why a replica cannot use its files.
#[derive(Debug, thiserror::Error)]
pub enum StorageError {
    /// The operating system refused, and the files may be intact.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// A file is missing, unreadable, or not as it was written.
    #[error("{file} is damaged: {problem}")]
    Damaged {
        /// The file's name, or a description of the damaged data.
        file: String,
        /// A clause for the operator that says what is wrong.
        problem: String,
    },
    /// A file has a format that this release does not know.
    #[error("cannot use {file}: {problem}")]
    Unknown {
        /// A name within the replica's directory.
        file: String,
        /// How the format differs from the expected one.
        problem: FormatError,
    },
    /// The cluster is at a feature level that this release does not know. The text says what to do.
    #[error("{0}")]
    FeatureLevel(String),
    /// Damage to a replica that its group cannot do without, so that it must not start empty.
    #[error("{0}, and no other node can replace this replica; see `tidings check --repair`")]
    Irreplaceable(Box<StorageError>),
    /// Entries that were once synced are missing from the end of the log.
    #[error("the log ends at entry {found}, but entry {promised} was once safely in it")]
    Shortened {
        /// The index of the last entry that the log has.
        found: u64,
        /// The index of an entry that is known to have been synced.
        promised: u64,
    },
}

impl StorageError {
    /// The error for a damaged file. `problem` is a clause for the operator.
    pub(crate) fn damaged_file(file: &str, problem: impl ToString) -> Self {
        Self::Damaged { file: file.to_owned(), problem: problem.to_string() }
    }

    /// Classifies a failed read as damage or as an I/O error.
    pub(crate) fn from_read(file: &str, error: io::Error) -> Self {
        if is_data_loss(&error) { Self::damaged_file(file, error) } else { error.into() }
    }

    /// Classifies a failure to decode as damage or as an unknown format.
    pub(crate) fn from_format(file: &str, problem: FormatError) -> Self {
        match problem {
            FormatError::Damaged => Self::damaged_file(file, "it does not match its checksum"),
            problem => Self::Unknown { file: file.to_owned(), problem },
        }
    }

    /// The error for an entry or checkpoint that the state machine cannot decode. `what` names the data.
    pub fn damaged(what: &str) -> Self {
        Self::damaged_file(what, "it cannot be decoded")
    }

    /// Whether the files are at fault, and not the device or this release.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged { .. } | Self::Shortened { .. })
    }
}

/// Whether a failed read means that the bytes are gone, and not that the process lacks a resource.
pub fn is_data_loss(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::NotFound
        || error.raw_os_error() == Some(rustix::io::Errno::IO.raw_os_error())
}
