//! Reads every file of a stopped node, and changes none. This is `tidings check`.

use tidings_broker::lane::{Entry, LaneState};
use tidings_protocol::LaneId;
use tidings_replication::SalvagedItem;

use super::contents::{KeyedCounts, is_sample};
use super::salvage::SalvageReader;
use crate::base::RaftGroup;
use crate::data_dir::{Directory, Error, Identity};

/// What a check found in one Raft group's files.
#[derive(Debug)]
pub struct CheckReport {
    /// The group whose folder was read.
    pub group: RaftGroup,
    /// How many samples are in the files, including those that have been trimmed but not yet compacted.
    pub samples: u64,
    /// How many keys and pending schedules there are after the last entry in the files.
    pub keyed: KeyedCounts,
    /// One sentence for each piece of damage. Empty if the files are intact.
    pub problems: Vec<String>,
}

/// Returns the node's identity, and a report for each group in the order of [`RaftGroup::all`].
/// `progress` is told the size of each entry that is read.
pub fn check(
    directory: &Directory,
    progress: &dyn Fn(u64),
) -> Result<(Identity, Vec<CheckReport>), Error> {
    let identity = directory.identity()?;
    let mut reports = Vec::new();
    for group in RaftGroup::all(identity.cluster_identity.lanes) {
        let mut report =
            CheckReport { group, samples: 0, keyed: KeyedCounts::default(), problems: Vec::new() };
        if directory.folder(group).exists() {
            let reader = SalvageReader::open(directory, &identity.cluster_identity, group)?;
            check_group(reader, &mut report, progress)?;
        } else {
            report.problems.push("its folder is missing".into());
        }
        reports.push(report);
    }
    Ok((identity, reports))
}

/// Reads one Raft group's log, and adds its samples and its damage to `report`. `progress` is told
/// the size of each entry.
fn check_group(
    mut reader: SalvageReader<'_>,
    report: &mut CheckReport,
    progress: &dyn Fn(u64),
) -> Result<(), Error> {
    report.problems.extend(reader.take_problem());
    let mut state = LaneState::default();
    if report.group != RaftGroup::Coordinator {
        match LaneState::decode(&reader.checkpoint().1) {
            Ok(decoded) => state = decoded,
            Err(error) => report.problems.push(error.to_string()),
        }
    }
    while let Some((file, items)) = reader.next_segment()? {
        report.problems.extend(reader.take_problem());
        let mut has_hole = false;
        for item in items {
            let SalvagedItem::Entry { data, .. } = item else {
                has_hole = true;
                continue;
            };
            progress(data.len() as u64);
            if report.group != RaftGroup::Coordinator
                && let Ok(entry) = Entry::decode(&data)
            {
                // The lane's id goes only into the stamps, which are not used here.
                for stored in entry.stored(LaneId(0)) {
                    report.samples +=
                        stored.samples().filter(|(_, record, _)| is_sample(record)).count() as u64;
                }
                if entry.time > state.head {
                    state.apply(&entry);
                }
            }
        }
        if has_hole && !report.problems.iter().any(|problem| problem.contains(&file)) {
            report.problems.push(format!("{file} is damaged: entries are unreadable or missing"));
        }
    }
    report.keyed = KeyedCounts::of(&state);
    Ok(())
}
