//! Gives a directory the files of a new log: for a new node, after damage, or after a discard that a
//! crash interrupted. All of this runs before the log is opened, and blocks.

use std::io;

use super::checkpoint::{Checkpoint, Snapshot, Vote};
use super::directory;
use super::files::{self, AGE_FILE};
use super::segment::{LogPosition, Segment};
use super::terms::Terms;
use crate::disk::{DAMAGED_FILE_PREFIX, Disk, FileChange, RESERVE_FILE, apply_all};
use crate::members::{Members, TargetMembers};

/// Makes the files of a new replica, which holds `history` and the state machine's `state` after it.
///
/// `founders` is empty for a replica that is to join an existing group. Every replica needs these
/// files, since a directory without them is taken for that of a replica which has lost its disk.
pub fn create_log(
    disk: &mut dyn Disk,
    history: &[Segment],
    state: Vec<u8>,
    founders: &TargetMembers,
) -> io::Result<()> {
    let sealed: Vec<_> = history.iter().map(|segment| segment.extent.clone()).collect();
    let LogPosition { index: applied, time: last_time } =
        sealed.last().map_or(LogPosition::default(), |extent| extent.last);
    // Restored history counts as term 1, and an empty log as term 0.
    let term = applied.min(1);
    let members = Members::founding(founders);
    let snapshot = Snapshot { applied, term, last_time, members, state: state.into() };
    let terms = Terms::starting_at(applied, term);
    let checkpoint = Checkpoint { sealed, terms, readable_from: 0, snapshot };
    write_initial_files(disk, &checkpoint, Vote { term, ..Vote::default() })
}

fn write_initial_files(disk: &mut dyn Disk, checkpoint: &Checkpoint, vote: Vote) -> io::Result<()> {
    apply_all(disk, checkpoint.save().into_iter().chain(vote.save()).collect())
}

/// Makes the files of an empty replica that knows no members. `incarnation` goes into its Raft id.
pub fn create_empty_log(disk: &mut dyn Disk, incarnation: u32) -> io::Result<()> {
    write_initial_files(disk, &Checkpoint::default(), Vote { incarnation, ..Vote::default() })
}

/// If the node stopped while it was discarding this log, removes the rest and makes an empty log.
pub fn finish_discarding(disk: &mut dyn Disk) -> io::Result<()> {
    let listing = directory::list(disk)?;
    let Ok(Vote { is_discarded: true, incarnation, .. }) = directory::read_vote(disk) else {
        return Ok(());
    };
    let is_data = |file: &String| files::is_segment_or_index(file) || file == files::PROMISE_FILE;
    let removals = listing.into_keys().filter(is_data).map(|file| FileChange::Remove { file });
    apply_all(disk, removals.collect())?;
    create_empty_log(disk, incarnation.wrapping_add(2) | 1)
}

/// Renames all of the log's files as damaged, with `label` in their new names. The vote goes first,
/// so that whatever a crash leaves behind is seen to be damaged too.
pub fn set_files_aside(disk: &mut dyn Disk, label: u32) -> io::Result<()> {
    let mut names: Vec<_> = disk.list()?.into_iter().map(|(name, _)| name).collect();
    names.retain(|name| {
        !name.starts_with(DAMAGED_FILE_PREFIX) && name != RESERVE_FILE && name != AGE_FILE
    });
    names.sort_by_key(|name| name != files::VOTE_FILE);
    let rename =
        |from| FileChange::Rename { to: format!("{DAMAGED_FILE_PREFIX}{label:08x}-{from}"), from };
    let mut changes: Vec<_> = names.into_iter().map(rename).collect();
    // The first rename is durable before any other is made.
    changes.insert(changes.len().min(1), FileChange::SyncDirectory);
    changes.push(FileChange::SyncDirectory);
    apply_all(disk, changes)
}
