//! A node's data directory: `lock`, `node.toml`, `boot-id`, a folder for each Raft group, and `catalog`.
//! Whoever has a [`Directory`] holds its lock, so no other process changes those files.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use tidings_replication::FileDisk;

use super::error::Error;
use super::identity::{IDENTITY_FILE, Identity};
use super::private_file::write_private;
use crate::base::{RaftGroup, ReplicaFailure};

/// The file in a data directory that a new root's key is written to, for the operator to take away.
pub const ROOT_KEY_FILE: &str = "root-key.pem";

/// A data directory that this process has to itself.
#[derive(Debug)]
pub struct Directory {
    path: PathBuf,
    _lock: File,
}

impl Directory {
    /// Locks the directory at `path`, and creates it first if need be. Fails if another process has it.
    pub fn lock(path: &Path) -> Result<Self, Error> {
        create_private_folder(path)?;
        let lock = File::create(path.join("lock")).map_err(Error::at(path))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: path.to_owned(), _lock: lock }),
            Err(TryLockError::WouldBlock) => Err(Error::at(path)("another process is using it")),
            Err(TryLockError::Error(error)) => Err(Error::at(path)(error)),
        }
    }

    /// Creates the files of a new node. `node.toml` is written last, so an attempt that is cut short
    /// leaves no node behind.
    pub fn initialise(&self, identity: &Identity) -> Result<(), Error> {
        let lanes = identity.cluster_identity.lanes;
        self.check_vacant(lanes)?;
        self.make_folders(lanes)?;
        for (group, mut disk) in RaftGroup::all(lanes).zip(self.disks(lanes)) {
            group
                .create_files(&mut disk, identity.id, &identity.cluster_identity, &identity.map)
                .map_err(Error::at(self.folder(group)))?;
        }
        self.write_identity(identity)
    }

    /// Fails if the coordinator or any of the first `lanes` lanes has a log here. An initialisation
    /// that was cut short has left no log, and so may be tried again.
    pub fn check_vacant(&self, lanes: u8) -> Result<(), Error> {
        let is_log = |entry: fs::DirEntry| {
            entry.path().extension().is_some_and(|kind| kind == "log" || kind == "history")
        };
        for group in RaftGroup::all(lanes) {
            if self.folder(group).read_dir().is_ok_and(|entries| entries.flatten().any(is_log)) {
                let problem = format!("it holds a node's data, but {IDENTITY_FILE} is missing");
                return Err(Error::at(&self.path)(problem));
            }
        }
        Ok(())
    }

    /// Creates each group's folder if it is missing. A replica whose folder has been lost gets an empty
    /// one, and so joins its group anew.
    ///
    /// The logs have samples and password hashes, so the folders are private even if the directory is not.
    pub(crate) fn make_folders(&self, lanes: u8) -> Result<(), Error> {
        for group in RaftGroup::all(lanes) {
            create_private_folder(&self.folder(group))?;
        }
        self.sync()
    }

    /// Makes the directory's list of entries durable.
    pub(crate) fn sync(&self) -> Result<(), Error> {
        File::open(&self.path).and_then(|folder| folder.sync_all()).map_err(Error::at(&self.path))
    }

    /// Removes the temporary files of [`write_private`] that a killed process has left, which may hold keys.
    pub(crate) fn remove_temporary_files(&self) -> Result<(), Error> {
        for entry in self.path.read_dir().into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with(".tmp") && entry.path().is_file() {
                fs::remove_file(entry.path()).map_err(Error::at(entry.path()))?;
            }
        }
        Ok(())
    }

    /// Reads `node.toml`, which must exist.
    pub(crate) fn identity(&self) -> Result<Identity, Error> {
        Identity::read(&self.path)?.ok_or_else(|| {
            Error::at(&self.path)(format!("there is no node here: it has no {IDENTITY_FILE}"))
        })
    }

    /// Replaces `node.toml`, atomically and durably.
    pub(crate) fn write_identity(&self, identity: &Identity) -> Result<(), Error> {
        let path = self.path.join(IDENTITY_FILE);
        write_private(&path, &identity.to_toml()).map_err(Error::at(path))?;
        // The directory may itself be new, so its parent is synced too. If the parent cannot be read,
        // then somebody else made the directory.
        match File::open(self.path.join("..")) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
            parent => parent.and_then(|parent| parent.sync_all()).map_err(Error::at(&self.path)),
        }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The folder of the catalog, which is scratch space for compaction.
    pub(crate) fn catalog_folder(&self) -> PathBuf {
        self.path.join("catalog")
    }

    pub(crate) fn folder(&self, group: RaftGroup) -> PathBuf {
        self.path.join(group.to_string())
    }

    /// A new handle on each group's folder, in the order of [`RaftGroup::all`].
    pub(crate) fn disks(&self, lanes: u8) -> Vec<FileDisk> {
        RaftGroup::all(lanes).map(|group| FileDisk::new(self.folder(group))).collect()
    }

    /// The error that blames a replica's failure on that replica's folder.
    pub(crate) fn blame_folder(&self, failure: ReplicaFailure) -> Error {
        Error::at(self.folder(failure.group))(failure.error)
    }
}

/// Creates a folder, and any missing parents, that only its owner can enter.
fn create_private_folder(path: &Path) -> Result<(), Error> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(Error::at(path))
}
