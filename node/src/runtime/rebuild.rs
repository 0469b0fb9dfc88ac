//! Writes the files of a cluster of one from what a backup or a survivor holds.

use std::fs;
use std::path::PathBuf;

use bytes::Bytes;
use tidings_broker::lane::{Entry, State};
use tidings_coordinator::founding_state;
use tidings_protocol::format::encode;
use tidings_protocol::{ClusterId, LaneId, Rules, Settings, Timestamp};
use tidings_replication::{Draft, FileDisk, LogSizes, Mark, Roster, apply_all, found};
use tidings_transport::Clock;

use super::directory::IDENTITY_FILE;
use super::{Directory, Error, Identity};
use crate::Group;

/// The old cluster may have run on and issued more fencing numbers, but not this many.
const FENCES_SKIPPED: u64 = 1 << 32;

/// What a rebuilt lane holds.
#[derive(Clone, Debug, Default)]
pub struct LaneSummary {
    pub samples: u64,
    /// The time of the last.
    pub last: Option<Timestamp>,
    /// Its durable subscriptions and groups.
    pub names: usize,
    /// Spans that could not be read.
    pub losses: Vec<(Timestamp, Timestamp)>,
    /// Whether its checkpoint was lost, and with it names and the record of what was trimmed.
    pub lost_state: bool,
}

pub struct Rebuilt {
    pub identity: Identity,
    pub lanes: Vec<LaneSummary>,
    pub settings: Settings,
    pub rules: usize,
    /// Whether part of the coordinator's log, and so maybe some settings, could not be read.
    pub lost_settings: bool,
    /// Later samples may have been lost. `None` if no lane lost its end.
    pub intact_through: Option<Timestamp>,
    /// Where the files that were there before now are.
    pub old_files: Option<PathBuf>,
}

/// The new files grow in a folder of their own, and count for nothing until they are moved out.
pub(super) struct Rebuild<'a> {
    directory: &'a Directory,
    cluster: ClusterId,
    workshop: PathBuf,
    lanes: Vec<LaneWork>,
}

pub(super) struct LaneWork {
    folder: PathBuf,
    disk: FileDisk,
    draft: Draft,
    pub state: State,
    pub summary: LaneSummary,
}

impl LaneWork {
    /// The time of the last entry that it was given.
    pub fn last_time(&self) -> Timestamp {
        self.draft.last().time
    }

    /// Takes an entry that stores samples or tells of a loss.
    pub fn push(&mut self, entry: &Entry, data: Bytes) -> Result<(), Error> {
        if entry.time <= self.last_time() {
            return Err(Error::at(&self.folder)("the entries for it are out of order"));
        }
        self.summary.losses.extend(entry.loss());
        if let Some(stored) = entry.clone().into_stored(LaneId(0)) {
            let is_kept = |&(stamp, record, _): &(
                tidings_protocol::Stamp,
                tidings_protocol::Record<'_>,
                _,
            )| {
                record.retention.is_candidate()
                    || !self.state.sieves.removes(record.topic, stamp.time())
            };
            self.summary.samples += stored.samples().filter(is_kept).count() as u64;
            self.summary.last = Some(stored.last_time());
        }
        self.draft.push(self.draft.last().index + 1, data);
        apply_all(&mut self.disk, self.draft.take_changes()).map_err(Error::at(&self.folder))
    }
}

impl<'a> Rebuild<'a> {
    pub fn begin(directory: &'a Directory, cluster: ClusterId) -> Result<Self, Error> {
        let workshop = directory.path.join("rebuilding");
        if workshop.exists() {
            fs::remove_dir_all(&workshop).map_err(Error::at(&workshop))?;
        }
        Ok(Self { directory, cluster, workshop, lanes: Vec::new() })
    }

    fn folder(&self, group: Group) -> Result<PathBuf, Error> {
        let folder = self.workshop.join(group.to_string());
        fs::create_dir_all(&folder).map_err(Error::at(&folder)).map(|()| folder)
    }

    pub fn lanes(&mut self) -> &mut [LaneWork] {
        &mut self.lanes
    }

    pub fn add_lane(&mut self, state: State) -> Result<&mut LaneWork, Error> {
        let group = Group::Lane(LaneId(self.lanes.len() as u8));
        let (folder, draft) = (
            self.folder(group)?,
            Draft::new(group.layout(self.cluster, LogSizes::default()), Mark::default(), 0),
        );
        self.lanes.push(LaneWork {
            disk: FileDisk::new(folder.clone()),
            folder,
            draft,
            state,
            summary: LaneSummary::default(),
        });
        Ok(self.lanes.last_mut().expect("it was added"))
    }

    /// A time after all that the lanes hold, from which the rebuilt cluster stamps.
    pub fn new_beginning(&self) -> Timestamp {
        let ends = self.lanes.iter().map(|lane| lane.state.head.max(lane.last_time()));
        ends.fold(Clock::start().now().wall, Timestamp::max).plus(1)
    }

    /// Puts the new files in place of any old ones, which are kept. The identity goes first and comes
    /// last, so that no node starts on a mixture.
    pub fn finish(
        mut self,
        identity: Identity,
        began: Timestamp,
        (rules, settings): (Rules, Settings),
    ) -> Result<Rebuilt, Error> {
        let founders = Group::Coordinator.roster(&identity.map);
        let (folder, mut lanes, rule_count) =
            (self.folder(Group::Coordinator)?, Vec::new(), rules.list.len());
        let draft = Draft::new(
            Group::Coordinator.layout(self.cluster, LogSizes::default()),
            Mark::default(),
            0,
        );
        close(
            draft,
            Timestamp::START,
            founding_state(rules, settings.clone()),
            (folder, &founders),
        )?;
        for LaneWork { folder, draft, mut state, summary, .. } in std::mem::take(&mut self.lanes) {
            (state.head, state.names.last_fence) = (began, state.names.last_fence + FENCES_SKIPPED);
            // Nobody could use a name while the cluster was gone.
            state
                .names
                .all
                .values_mut()
                .filter(|name| !name.is_expired)
                .for_each(|name| name.last_used = began);
            state.sessions.0.values_mut().for_each(|session| session.since = began);
            lanes.push(LaneSummary { names: state.names.all.len(), ..summary });
            close(draft, began, encode(&state), (folder, &founders))?;
        }
        let (home, groups) = (&self.directory.path, || {
            Group::all(identity.founding.lanes).map(|group| group.to_string())
        });
        let attic = home.join(format!("before-{}", began.0 / 1_000_000));
        for name in [IDENTITY_FILE.to_owned()]
            .into_iter()
            .chain(groups())
            .filter(|name| home.join(name).exists())
        {
            fs::create_dir_all(&attic)
                .and_then(|()| fs::rename(home.join(&name), attic.join(&name)))
                .map_err(Error::at(&attic))?;
            self.directory.sync()?;
        }
        groups().try_for_each(|name| {
            fs::rename(self.workshop.join(&name), home.join(&name))
                .map_err(Error::at(home.join(name)))
        })?;
        self.directory.sync()?;
        self.directory.write_identity(&identity)?;
        let old_files = attic.exists().then_some(attic);
        Ok(Rebuilt {
            identity,
            lanes,
            settings,
            rules: rule_count,
            lost_settings: false,
            intact_through: None,
            old_files,
        })
    }
}

impl Drop for Rebuild<'_> {
    fn drop(&mut self) {
        // What is left is of no use, and the next rebuilding removes it if this cannot.
        fs::remove_dir_all(&self.workshop).ok();
    }
}

fn close(
    draft: Draft,
    time: Timestamp,
    state: Vec<u8>,
    (folder, founders): (PathBuf, &Roster),
) -> Result<(), Error> {
    let (mut disk, last) =
        (FileDisk::new(folder.clone()), Mark { index: draft.last().index + 1, time });
    let (segments, changes) = draft.finish(last);
    apply_all(&mut disk, changes)
        .and_then(|()| found(&mut disk, &segments, state, founders))
        .map_err(Error::at(folder))
}
