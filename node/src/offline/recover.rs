//! Makes a cluster of one from whatever can be read of a stopped node's files. This is
//! `tidings recover` and `tidings check --repair`. What cannot be read becomes a gap.

use std::sync::Arc;

use tidings_auth::is_operators_root;
use tidings_broker::lane::{Entry, LaneState};
use tidings_coordinator::replay_settings;
use tidings_protocol::{
    ClusterIdentity, CurrentAuthority, Epoch, LaneId, Member, NodeId, Rules, Settings, Timestamp,
};
use tidings_replication::{FileDisk, SalvagedItem};
use tidings_transport::Clock;

use super::rebuild::{ClusterWriter, LaneWriter};
use super::salvage::SalvageReader;
use super::staging::{Rebuilt, RebuiltAuthority, StagingFolder, save_root_key};
use crate::base::RaftGroup;
use crate::data_dir::{Directory, Error, Founding, Identity};

/// Why a node is being rebuilt.
#[derive(Clone, Copy, PartialEq)]
enum Mode {
    /// The node survives a larger cluster, whose other members may have committed more than it has.
    Recover,
    /// The node is its cluster's only member.
    Repair,
}

/// What could be read of the coordinator's log.
struct SalvagedSettings {
    rules: Rules,
    settings: Settings,
    /// Whether some changes may be missing.
    is_partial: bool,
}

/// Makes a surviving node the only member of a new epoch, with a new key that shuts the other nodes out.
/// The certificate authority is new too, unless it is the operator's.
/// `progress` is told the size of each entry that is read.
pub fn recover(directory: &Directory, progress: &dyn Fn(u64)) -> Result<Rebuilt, Error> {
    rebuild(directory, Mode::Recover, progress)
}

/// Rebuilds the only node of a cluster from what is intact. Its credentials stay valid.
/// `progress` is told the size of each entry that is read.
pub fn repair(directory: &Directory, progress: &dyn Fn(u64)) -> Result<Rebuilt, Error> {
    rebuild(directory, Mode::Repair, progress)
}

/// Copies all that is readable into a staging folder, and then puts the copy in place of the node's
/// files. If any lane may have lost its end, a new epoch begins, so that subscribers are told of the gap.
fn rebuild(directory: &Directory, mode: Mode, progress: &dyn Fn(u64)) -> Result<Rebuilt, Error> {
    let mut identity = directory.identity()?;
    let member = member_if_store(&identity).map_err(Error::at(directory.path()))?;
    let cluster_identity = &identity.cluster_identity;
    directory.make_folders(cluster_identity.lanes)?;
    let SalvagedSettings { rules, mut settings, is_partial } = salvage_settings(
        SalvageReader::open(directory, cluster_identity, RaftGroup::Coordinator)?,
    )?;

    let staging = StagingFolder::begin(directory)?;
    let mut writer = ClusterWriter::new(cluster_identity.cluster);
    // For each lane that may lack its end, the time through which it is whole.
    let mut intact_ends = Vec::new();
    for group in LaneId::all(cluster_identity.lanes).map(RaftGroup::Lane) {
        let reader = SalvageReader::open(directory, cluster_identity, group)?;
        let lost_checkpoint = reader.has_lost_checkpoint();
        let state =
            LaneState::decode(&reader.checkpoint().1).map_err(|error| reader.blame(error))?;
        let disk = staging.new_disk(group).map_err(|error| staging.blame(error))?;
        let lane = writer.add_lane(state, disk);
        let ends_in_hole = copy_entries(reader, lane, &staging, progress)?;
        if lost_checkpoint {
            lane.note_lost_state();
            intact_ends.push(Timestamp::START);
        } else if ends_in_hole || mode == Mode::Recover {
            intact_ends.push(lane.state_head());
        }
    }

    let began = writer.first_free_time(Clock::start().now().wall);
    let intact_through = intact_ends.into_iter().min();
    if let Some(intact_through) = intact_through {
        identity.cluster_identity.epochs.push(Epoch { intact_through, began });
    }
    let mut authority = RebuiltAuthority::Kept;
    if mode == Mode::Recover {
        (identity, authority) = survivor_identity(identity, member, directory)?;
        // A credential may have been revoked in the part of the log that this node never got.
        Arc::make_mut(&mut settings.users).void_credentials(|_| true);
    }
    let rule_count = rules.list.len();
    let (_, lanes) = staging
        .new_disk(RaftGroup::Coordinator)
        .and_then(|disk| writer.finish(disk, &identity.map, began, rules, settings.clone()))
        .map_err(|error| staging.blame(error))?;
    let old_files = staging.install(&identity, began)?;
    Ok(Rebuilt {
        lanes,
        settings,
        rules: rule_count,
        lost_settings: is_partial,
        intact_through,
        old_files,
        authority,
    })
}

/// The node's own entry in its map. The error says where the lanes are, if the node is not a store.
fn member_if_store(identity: &Identity) -> Result<Member, String> {
    let stores = &identity.map.placement.settled.stores;
    let member = identity
        .member()
        .ok_or("this node has been removed from its cluster; use one that was not")?;
    if stores.contains(&member.id) {
        return Ok(member.clone());
    }
    let names = Vec::from_iter(stores.iter().map(|&id| identity.map.name(id)));
    Err(format!("this node does not have the lanes; they are on {}", names.join(", ")))
}

/// The identity of a survivor as node 1 of its own cluster. It keeps its name, zone, addresses and feature
/// level, and any certificate or authority of the operator's.
fn survivor_identity(
    old: Identity,
    member: Member,
    directory: &Directory,
) -> Result<(Identity, RebuiltAuthority), Error> {
    let alone = Member { zone: member.zone, ..Member::new(NodeId(1), member.name, member.address) };
    let cluster = old.cluster_identity.cluster;
    let format_1 = old.format_1_authority.filter(|keys| is_operators_root(&keys.certificate));
    let (current, outcome) = match old.map.authorities.current {
        CurrentAuthority::External => (CurrentAuthority::External, RebuiltAuthority::Kept),
        CurrentAuthority::Format1 if format_1.is_some() => {
            (CurrentAuthority::Format1, RebuiltAuthority::Kept)
        }
        CurrentAuthority::Issuing(issuing) if issuing.is_operators => {
            (CurrentAuthority::Issuing(issuing), RebuiltAuthority::Kept)
        }
        _ => {
            let (current, root) = Founding::NewRoot.authority(cluster);
            let root_key = save_root_key(directory, &root.expect("the root is new"))?;
            (current, RebuiltAuthority::New { root_key })
        }
    };
    let cluster_identity = ClusterIdentity { founders: 1, ..old.cluster_identity };
    let mut new = Identity::of_founders(cluster_identity, vec![alone], current).remove(0);
    new.map.feature_level = old.map.feature_level;
    new.format_1_authority = format_1;
    new.listen = old.listen;
    new.advertise = old.advertise;
    new.advertise_client = old.advertise_client;
    new.listeners.key_files.node = old.listeners.key_files.node;
    Ok((new, outcome))
}

/// Replays the readable entries of the coordinator's log onto its checkpoint.
fn salvage_settings(mut reader: SalvageReader<'_>) -> Result<SalvagedSettings, Error> {
    let mut is_partial = reader.has_lost_checkpoint();
    let (checkpoint_index, state) = reader.checkpoint();
    let mut entries = Vec::new();
    while let Some((_, pieces)) = reader.next_segment()? {
        for piece in pieces {
            match piece {
                SalvagedItem::Entry { index, data } if index > checkpoint_index => {
                    entries.push(data)
                }
                SalvagedItem::Entry { .. } => {}
                SalvagedItem::Hole { through } => is_partial |= through > checkpoint_index,
            }
        }
    }
    let (rules, settings) =
        replay_settings(&state, &entries).map_err(|error| reader.blame(error))?;
    Ok(SalvagedSettings { rules, settings, is_partial })
}

/// Copies a lane's readable entries to `lane`, and records each unreadable span as a loss. Returns
/// whether the log ends in such a span.
fn copy_entries(
    mut reader: SalvageReader<'_>,
    lane: &mut LaneWriter<FileDisk>,
    staging: &StagingFolder<'_>,
    progress: &dyn Fn(u64),
) -> Result<bool, Error> {
    let write_error = |error| staging.blame(error);
    let mut read_through = Timestamp::START;
    // Whether something unreadable follows the last entry that was read.
    let mut is_in_hole = false;
    while let Some((_, pieces)) = reader.next_segment()? {
        for piece in pieces {
            let SalvagedItem::Entry { data, .. } = piece else {
                is_in_hole = true;
                continue;
            };
            progress(data.len() as u64);
            let entry = Entry::decode(&data).map_err(|error| reader.blame(error))?;
            if is_in_hole {
                lane.append_loss(read_through.plus(1), entry.time.previous())
                    .map_err(write_error)?;
                is_in_hole = false;
            }
            read_through = entry.last_time();
            lane.replay(&entry);
            if entry.count() > 0 || entry.lost_span().is_some() {
                lane.append(&entry, data).map_err(write_error)?;
            }
        }
    }
    if is_in_hole {
        lane.append_loss(read_through.plus(1), lane.state_head()).map_err(write_error)?;
    }
    Ok(is_in_hole)
}
