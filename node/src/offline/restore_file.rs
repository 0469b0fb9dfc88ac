//! Checks a backup file, or makes a data directory from one. The command line calls it.

use std::fs::File;
use std::io::BufReader;

use std::path::Path;

use tidings_auth::Root;
use tidings_coordinator::founding_map;
use tidings_protocol::{Address, Member, NodeId, Timestamp};
use tidings_transport::Clock;

use super::backup_reader::BackupReader;
use super::restore::{Passwords, RestoreError, restore_onto};
use super::staging::{Rebuilt, RebuiltAuthority, StagingFolder, save_root_key};
use crate::admin::AuthorityKind;
use crate::data_dir::{Directory, Error, Founding, Identity};

fn open(path: &Path) -> Result<BufReader<File>, Error> {
    File::open(path).map(BufReader::new).map_err(Error::at(path))
}

/// Reads a whole backup, and returns the time through which it has every sample.
pub fn verify_backup(path: &Path) -> Result<Timestamp, Error> {
    let (mut reader, header) = BackupReader::open(open(path)?).map_err(Error::at(path))?;
    while reader.next_frame().map_err(Error::at(path))?.is_some() {}
    Ok(header.intact_through)
}

/// The names of the users in a backup that can sign in by password.
pub fn users_with_passwords(path: &Path) -> Result<Vec<String>, Error> {
    let (_, header) = BackupReader::open(open(path)?).map_err(Error::at(path))?;
    Ok(header.settings.users.with_passwords())
}

/// Makes the vacant `directory` that of a new cluster's only node, which has the given name and
/// address. The cluster is under the operator's `root`, if that is given. `progress` is told how many bytes of the backup have been read in all.
pub fn restore(
    backup: &Path,
    directory: &Directory,
    (name, address): (String, Address),
    passwords: Passwords,
    root: Option<Root>,
    progress: &dyn Fn(u64),
) -> Result<Rebuilt, Error> {
    let (_, header) = BackupReader::open(open(backup)?).map_err(Error::at(backup))?;
    let file = open(backup)?;
    if Identity::read(directory.path())?.is_some() {
        let problem = "it holds a node already; restore into a new directory";
        return Err(Error::at(directory.path())(problem));
    }
    directory.check_vacant(u8::MAX)?;
    let staging = StagingFolder::begin(directory)?;
    let member = Member::new(NodeId(1), name, address);
    let map = founding_map(vec![member.clone()]);
    let wall = Clock::start().now().wall;
    let restored =
        restore_onto(file, |group| staging.new_disk(group), &map, (wall, passwords), progress)
            .map_err(|error| match error {
                RestoreError::Backup(error) => Error::at(backup)(error),
                RestoreError::Disk(error) => staging.blame(error),
            })?;
    let founding = match root {
        Some(root) => Founding::Under(root),
        None if header.authority == AuthorityKind::External => Founding::External,
        None => Founding::NewRoot,
    };
    let is_external = matches!(founding, Founding::External);
    let (current, new_root) = founding.authority(header.cluster);
    let authority = match new_root.map(|root| save_root_key(directory, &root)).transpose()? {
        Some(root_key) if header.authority == AuthorityKind::Operators => {
            RebuiltAuthority::ReplacedOperators { root_key }
        }
        Some(root_key) => RebuiltAuthority::New { root_key },
        None if is_external => RebuiltAuthority::External,
        None => RebuiltAuthority::Kept,
    };
    let identity =
        Identity::of_founders(restored.cluster_identity, vec![member], current).remove(0);
    let old_files = staging.install(&identity, restored.began)?;
    Ok(Rebuilt {
        authority,
        lanes: restored.lanes,
        settings: restored.settings,
        rules: restored.rules.list.len(),
        lost_settings: false,
        intact_through: Some(restored.intact_through),
        old_files,
    })
}
