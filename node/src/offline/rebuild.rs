//! Writes the replicas of a cluster of one, on any [`Disk`], from what a backup or a surviving node
//! holds. Restore, recover and repair all end here.
//!
//! A replica's checkpoint is its saved state as of some log entry, like a Raft snapshot.

use std::io;

use bytes::Bytes;
use tidings_broker::lane::{Entry, LaneState, encode_lost_span};
use tidings_coordinator::founding_state;
use tidings_protocol::format::encode;
use tidings_protocol::{ClusterId, ClusterMap, LaneId, Rules, Settings, Timestamp};
use tidings_replication::{
    Disk, LogPosition, LogSizes, SegmentBuilder, TargetMembers, apply_all, create_log,
};

use super::contents::{KeyedCounts, is_sample};
use crate::base::RaftGroup;

/// Fencing numbers jump by this much in a rebuild, so that none is used twice. The old cluster may have
/// run on and issued more, but not this many.
const FENCES_SKIPPED: u64 = 1 << 32;

/// What a rebuilt lane holds.
#[derive(Clone, Debug, Default)]
pub struct LaneSummary {
    /// How many samples the lane has, without those that a policy or a purge has removed.
    pub samples: u64,
    /// The time of the last sample. `None` if the lane has none.
    pub last: Option<Timestamp>,
    /// How many durable subscriptions and groups live in the lane.
    pub consumer_groups: usize,
    /// How many keys and pending schedules live in the lane.
    pub keyed: KeyedCounts,
    /// The first and last time of each span that could not be read.
    pub losses: Vec<(Timestamp, Timestamp)>,
    /// Whether the lane's checkpoint was lost, and with it consumer groups and the record of what
    /// was trimmed.
    pub lost_state: bool,
}

/// Writes the log of one new lane replica.
pub struct LaneWriter<D> {
    disk: D,
    log: SegmentBuilder,
    /// What will become the lane's checkpoint.
    state: LaneState,
    summary: LaneSummary,
}

impl<D: Disk> LaneWriter<D> {
    /// The time of the last entry that the lane's state includes.
    pub fn state_head(&self) -> Timestamp {
        self.state.head
    }

    /// Records that the lane's checkpoint could not be read, so that its state began empty.
    pub fn note_lost_state(&mut self) {
        self.summary.lost_state = true;
    }

    /// Applies `entry` to the lane's state, unless the state already includes it.
    pub fn replay(&mut self, entry: &Entry) {
        if entry.time > self.state.head {
            self.state.apply(entry);
        }
    }

    /// Appends an entry that stores samples or records a span of time as lost. `data` is the entry's
    /// encoding.
    pub fn append(&mut self, entry: &Entry, data: Bytes) -> io::Result<()> {
        if entry.time <= self.log.last().time {
            return Err(io::Error::other("the entries for a lane are out of order"));
        }
        self.summary.losses.extend(entry.lost_span());
        // The lane's id goes only into the stamps, of which just the times are used here.
        for stored in entry.stored(LaneId(0)) {
            let kept = stored.samples().filter(|(_, record, _)| is_sample(record)).filter(
                |(stamp, record, _)| {
                    record.retention.may_be_current()
                        || !self.state.range_tombstones.removes(record.topic, stamp.time())
                },
            );
            self.summary.samples += kept.count() as u64;
            self.summary.last = Some(stored.last_time());
        }
        self.log.push(self.log.last().index + 1, data);
        apply_all(&mut self.disk, self.log.take_changes())
    }

    /// Appends an entry that records the span from `from` to `to` as lost, unless that span is empty.
    pub fn append_loss(&mut self, from: Timestamp, to: Timestamp) -> io::Result<()> {
        if from > to {
            return Ok(());
        }
        let data = encode_lost_span(from, to);
        self.append(&Entry::decode(&data).expect("the entry was just encoded"), data)
    }

    /// Ends the lane's log and writes its checkpoint. `began` is the time at which the new cluster
    /// begins.
    fn finish(self, began: Timestamp, members: &TargetMembers) -> io::Result<(D, LaneSummary)> {
        let Self { mut disk, log, mut state, mut summary } = self;
        state.head = began;
        state.groups.last_fence += FENCES_SKIPPED;
        // Nobody could use a consumer group or an MQTT session while the cluster was gone, so that
        // time does not count toward their expiry.
        for group in state.groups.all.values_mut().filter(|group| !group.is_expired) {
            group.last_used = began;
        }
        for session in state.mqtt_sessions.0.values_mut() {
            session.since = began;
        }
        summary.consumer_groups = state.groups.all.len();
        summary.keyed = KeyedCounts::of(&state);
        finish_replica(log, began, encode(&state), &mut disk, members)?;
        Ok((disk, summary))
    }
}

/// Writes all the replicas of the new cluster. The lanes are added in order.
pub struct ClusterWriter<D> {
    cluster: ClusterId,
    lanes: Vec<LaneWriter<D>>,
}

impl<D: Disk> ClusterWriter<D> {
    pub fn new(cluster: ClusterId) -> Self {
        Self { cluster, lanes: Vec::new() }
    }

    /// The group that [`add_lane`](Self::add_lane) next needs an empty disk for.
    pub fn next_group(&self) -> RaftGroup {
        RaftGroup::Lane(LaneId(self.lanes.len() as u8))
    }

    fn empty_log(&self, group: RaftGroup) -> SegmentBuilder {
        SegmentBuilder::new(
            group.layout(self.cluster, LogSizes::default()),
            LogPosition::default(),
            0,
        )
    }

    /// Begins the next lane, with this state and an empty log.
    pub fn add_lane(&mut self, state: LaneState, disk: D) -> &mut LaneWriter<D> {
        let log = self.empty_log(self.next_group());
        self.lanes.push(LaneWriter { disk, log, state, summary: LaneSummary::default() });
        self.last_lane().expect("a lane was just added")
    }

    pub fn last_lane(&mut self) -> Option<&mut LaneWriter<D>> {
        self.lanes.last_mut()
    }

    /// A time after `wall` and after all that the lanes hold, from which the new cluster can stamp.
    pub fn first_free_time(&self, wall: Timestamp) -> Timestamp {
        let ends = self.lanes.iter().map(|lane| lane.state.head.max(lane.log.last().time));
        ends.fold(wall, Timestamp::max).plus(1)
    }

    /// Writes each replica's checkpoint. Returns the disks in the order of [`RaftGroup::all`], and what
    /// each lane holds.
    pub fn finish(
        self,
        mut coordinator_disk: D,
        map: &ClusterMap,
        began: Timestamp,
        rules: Rules,
        settings: Settings,
    ) -> io::Result<(Vec<D>, Vec<LaneSummary>)> {
        // The map has one member, so every group has the same members as the coordinator.
        let members = RaftGroup::Coordinator.target_members(map);
        let log = self.empty_log(RaftGroup::Coordinator);
        let state = founding_state(rules, settings);
        finish_replica(log, Timestamp::START, state, &mut coordinator_disk, &members)?;
        let mut disks = vec![coordinator_disk];
        let mut summaries = Vec::new();
        for lane in self.lanes {
            let (disk, summary) = lane.finish(began, &members)?;
            disks.push(disk);
            summaries.push(summary);
        }
        Ok((disks, summaries))
    }
}

/// Seals a replica's log at `time`, and writes the checkpoint that has `state` and `members`.
fn finish_replica(
    log: SegmentBuilder,
    time: Timestamp,
    state: Vec<u8>,
    disk: &mut dyn Disk,
    members: &TargetMembers,
) -> io::Result<()> {
    let last = LogPosition { index: log.last().index + 1, time };
    let (segments, changes) = log.finish(last);
    apply_all(disk, changes)?;
    create_log(disk, &segments, state, members)
}
