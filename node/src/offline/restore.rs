//! Makes the replicas of a cluster of one from a backup. The caller supplies the bytes and the disks,
//! so the simulator restores with the same code as the command line.

use std::io::{self, BufRead};
use std::sync::Arc;

use tidings_broker::lane::{Entry, LaneState};
use tidings_protocol::{ClusterIdentity, ClusterMap, Epoch, Rules, Settings, Timestamp};
use tidings_replication::Disk;

use super::backup_reader::BackupReader;
use super::rebuild::{ClusterWriter, LaneSummary};
use crate::admin::{BackupFrame, BackupHeader};
use crate::base::RaftGroup;

/// Which side of a restore failed.
#[derive(Debug)]
pub enum RestoreError {
    /// The backup cannot be read, or is damaged.
    Backup(io::Error),
    /// The new replicas cannot be written.
    Disk(io::Error),
}

/// The replicas that were made from a backup.
pub struct Restored<D> {
    /// The backup's cluster identity, with one founder and a new epoch.
    pub cluster_identity: ClusterIdentity,
    /// The disks that were written, in the order of [`RaftGroup::all`].
    pub disks: Vec<D>,
    pub(super) lanes: Vec<LaneSummary>,
    pub(super) rules: Rules,
    pub(super) settings: Settings,
    /// The backup had every sample that was stamped at this time or before.
    pub intact_through: Timestamp,
    /// The new cluster stamps from this time on.
    pub began: Timestamp,
}

/// What becomes of the passwords in a backup, some of which may have been changed or revoked since.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Passwords {
    /// The passwords work as they did when the backup was taken.
    Keep,
    /// The users stay, and need new passwords.
    Void,
}

/// Writes the replicas of the only member of `map`, each on an empty disk from `new_disk`.
///
/// The new cluster stamps later than the wall time `wall`, and later than anything in the backup.
/// `progress` is told how many bytes have been read in all.
pub fn restore_onto<D: Disk>(
    backup: impl BufRead,
    mut new_disk: impl FnMut(RaftGroup) -> io::Result<D>,
    map: &ClusterMap,
    (wall, passwords): (Timestamp, Passwords),
    progress: &dyn Fn(u64),
) -> Result<Restored<D>, RestoreError> {
    let (mut reader, header) = BackupReader::open(backup).map_err(RestoreError::Backup)?;
    let BackupHeader {
        cluster,
        lanes,
        mut epochs,
        intact_through,
        latest,
        rules,
        mut settings,
        ..
    } = header;
    if passwords == Passwords::Void {
        Arc::make_mut(&mut settings.users).clear_passwords();
    }
    // A credential may have been revoked since the backup was taken.
    Arc::make_mut(&mut settings.users).void_credentials(|_| true);
    let mut writer = ClusterWriter::new(cluster);
    while let Some(frame) = reader.next_frame().map_err(RestoreError::Backup)? {
        let damaged = || RestoreError::Backup(reader.damage_error());
        match (frame, writer.last_lane()) {
            (BackupFrame::Lane(state), _) => {
                let state = LaneState::decode(&state).map_err(|_| damaged())?;
                let disk = new_disk(writer.next_group()).map_err(RestoreError::Disk)?;
                writer.add_lane(state, disk);
            }
            (BackupFrame::Entries(entries), Some(lane)) => {
                for data in entries {
                    let entry = Entry::decode(&data).map_err(|_| damaged())?;
                    lane.append(&entry, data).map_err(RestoreError::Disk)?;
                }
            }
            _ => return Err(damaged()),
        }
        progress(reader.bytes_read());
    }
    let began = writer.first_free_time(wall.max(latest));
    epochs.push(Epoch { intact_through, began });
    let cluster_identity = ClusterIdentity { cluster, lanes, founders: 1, epochs };
    let coordinator_disk = new_disk(RaftGroup::Coordinator).map_err(RestoreError::Disk)?;
    let (disks, lanes) = writer
        .finish(coordinator_disk, map, began, rules.clone(), settings.clone())
        .map_err(RestoreError::Disk)?;
    Ok(Restored { cluster_identity, disks, lanes, rules, settings, intact_through, began })
}
