//! The folder in which a node's files are rebuilt. The new files count for nothing until they have been
//! moved out of it, so a rebuild that fails before then leaves the node as it was.

use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::{fs, io};

use tidings_auth::Root;
use tidings_protocol::{Settings, Timestamp};
use tidings_replication::FileDisk;

use super::rebuild::LaneSummary;
use crate::base::RaftGroup;
use crate::data_dir::{Directory, Error, IDENTITY_FILE, Identity, ROOT_KEY_FILE, write_private};

/// What a restore, a recovery or a repair has put in a data directory.
pub struct Rebuilt {
    /// What each lane holds, by lane number.
    pub lanes: Vec<LaneSummary>,
    /// The policies, channels and users that were kept.
    pub settings: Settings,
    /// How many QoS rules were kept.
    pub rules: usize,
    /// Whether part of the coordinator's log, and so maybe some settings, could not be read.
    pub lost_settings: bool,
    /// Samples later than this may have been lost. `None` if no lane lost its end.
    pub intact_through: Option<Timestamp>,
    /// The folder that now has the directory's earlier files. `None` if there were none.
    pub old_files: Option<PathBuf>,
    /// What has become of the certificate authority.
    pub authority: RebuiltAuthority,
}

/// The certificate authority of a rebuilt cluster.
pub enum RebuiltAuthority {
    /// Clients go on trusting the same root.
    Kept,
    /// A new root has replaced one that Tidings had made.
    New {
        /// The file that has the new root's key.
        root_key: PathBuf,
    },
    /// A new root has replaced the operator's, whose key was not given.
    ReplacedOperators {
        /// The file that has the new root's key.
        root_key: PathBuf,
    },
    /// The cluster has none, so the node needs the operator's certificate.
    External,
}

/// Writes a new root's key for the operator to take away, and returns the file. It replaces the key of any
/// earlier root, which no longer counts.
pub fn save_root_key(directory: &Directory, root: &Root) -> Result<PathBuf, Error> {
    let path = directory.path().join(ROOT_KEY_FILE);
    write_private(&path, &root.to_pem()).map_err(Error::at(&path))?;
    Ok(path)
}

/// The folder `rebuilding` in a data directory. Dropping this removes the folder.
pub struct StagingFolder<'a> {
    directory: &'a Directory,
    path: PathBuf,
}

impl<'a> StagingFolder<'a> {
    /// Begins a rebuild, and removes whatever an earlier attempt has left in the folder.
    pub fn begin(directory: &'a Directory) -> Result<Self, Error> {
        let path = directory.path().join("rebuilding");
        if path.exists() {
            fs::remove_dir_all(&path).map_err(Error::at(&path))?;
        }
        Ok(Self { directory, path })
    }

    /// An empty disk for a group's new files.
    pub fn new_disk(&self, group: RaftGroup) -> io::Result<FileDisk> {
        let folder = self.path.join(group.to_string());
        // The folder keeps its mode when it is moved into place, and will hold samples and password hashes.
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        Ok(FileDisk::new(folder))
    }

    /// The error that blames a failed write on this folder.
    pub fn blame(&self, error: io::Error) -> Error {
        Error::at(&self.path)(error)
    }

    /// Puts the new files in place of any old ones, and returns the folder in which those are kept.
    /// `node.toml` is moved away first and written last, so that no node starts on a mixture.
    pub fn install(self, identity: &Identity, began: Timestamp) -> Result<Option<PathBuf>, Error> {
        let root = self.directory.path();
        let group_folders =
            || RaftGroup::all(identity.cluster_identity.lanes).map(|group| group.to_string());
        let old_files = root.join(format!("before-{}", began.0 / 1_000_000));
        for name in [IDENTITY_FILE.to_owned()].into_iter().chain(group_folders()) {
            if root.join(&name).exists() {
                fs::create_dir_all(&old_files).map_err(Error::at(&old_files))?;
                fs::rename(root.join(&name), old_files.join(&name))
                    .map_err(Error::at(&old_files))?;
                self.directory.sync()?;
            }
        }
        for name in group_folders() {
            fs::rename(self.path.join(&name), root.join(&name))
                .map_err(Error::at(root.join(name)))?;
        }
        self.directory.sync()?;
        self.directory.write_identity(identity)?;
        Ok(old_files.exists().then_some(old_files))
    }
}

impl Drop for StagingFolder<'_> {
    fn drop(&mut self) {
        // What is left is of no use, and the next rebuild removes it if this cannot.
        fs::remove_dir_all(&self.path).ok();
    }
}
