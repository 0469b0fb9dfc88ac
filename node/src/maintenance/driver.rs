//! Prepares each maintenance task from the state of the replicas, and passes what the task found to
//! the replicas and to the other parts of this folder. The node calls it in every turn.
//!
//! A task scrubs (reads files back to find damage) and runs the cleaner, which trims and compacts
//! history. A range tombstone is a log entry that removes a pattern's samples in a span of time.

use std::collections::BTreeSet;

use tidings_broker::IoContext;
use tidings_broker::history::{CleanerInput, CleanerReport, HistoryConfig, LaneInput};
use tidings_broker::lane::Lane;
use tidings_protocol::health::{Condition, ConditionKind, node_condition};
use tidings_protocol::planted::Bug;
use tidings_protocol::wire::GapReason;
use tidings_protocol::{LaneId, Moment, NodeId, Timestamp};

use super::lag_check::LagCheck;
use super::mqtt_groups::end_abandoned_groups;
use super::pins::{backlogs_to_measure, pins};
use super::purges::PurgeProgress;
use super::removals::WantedTombstones;
use super::schedule::Schedule;
use super::space::StorageSpace;
use super::worker::{MaintenanceOutcome, MaintenanceTask};
use crate::base::{NodeConfig, RaftGroup, Replicas};
use crate::node_io::NodeIo;

/// For this many maintenance intervals after this node last proved to be caught up, the cleaner may rely
/// on that proof.
const READ_INDEX_VALID_INTERVALS: u32 = 10;

/// What the next task has been asked to do beyond the usual.
#[derive(Default)]
struct NextTask {
    /// Set if a status poll waits for the scrub.
    is_scrub_urgent: bool,
    /// Set if the lanes' files may have been discarded, so that the worker must forget what it knows of
    /// them.
    forget_lanes: bool,
    /// Set if the cleaner's last write found no room, so that disk space kept in reserve should be freed.
    needs_reserve: bool,
}

/// The node's side of maintenance.
pub struct Maintenance {
    config: HistoryConfig,
    schedule: Schedule,
    space: StorageSpace,
    lag_check: LagCheck,
    purges: PurgeProgress,
    removals: WantedTombstones,
    next_task: NextTask,
    /// A task that has begun, until the runtime takes it.
    untaken_task: Option<MaintenanceTask>,
    /// What the worker has reported, until the next turn acts on it.
    outcome: Option<MaintenanceOutcome>,
    /// Whether the cleaner had more to do when it last ran.
    cleaner_has_more: bool,
    /// Whether a replica was damaged, full or being fetched again when the last task began.
    has_unhealthy_replica: bool,
    /// No retained value that was replaced or cleared by this time can still pass for current in this
    /// node's files.
    clean_through: Timestamp,
    /// Whether every file has been checked for damage since the node started.
    has_scrubbed_all: bool,
}

impl Maintenance {
    pub fn new(config: &NodeConfig, now: Moment) -> Self {
        Self {
            config: config.history,
            schedule: Schedule::new(config.history.upkeep, config.incarnation, now),
            space: StorageSpace::new(config.history),
            lag_check: LagCheck::default(),
            purges: PurgeProgress::default(),
            removals: WantedTombstones::default(),
            next_task: NextTask::default(),
            untaken_task: None,
            outcome: None,
            cleaner_has_more: false,
            has_unhealthy_replica: false,
            clean_through: Timestamp::default(),
            has_scrubbed_all: false,
        }
    }

    /// How full this node's storage is.
    pub fn space(&self) -> &StorageSpace {
        &self.space
    }

    pub fn poll_task(&mut self) -> Option<MaintenanceTask> {
        self.untaken_task.take()
    }

    /// Keeps the worker's report for [`apply_outcome`](Self::apply_outcome).
    pub fn handle_outcome(&mut self, outcome: MaintenanceOutcome) {
        self.outcome = Some(outcome);
    }

    pub fn deadline(&self) -> Moment {
        self.schedule.deadline()
    }

    /// Brings the next task forward.
    pub fn hurry(&mut self) {
        self.schedule.hurry();
    }

    /// Has the newest files scrubbed soon. Returns the task's number, for
    /// [`has_finished`](Self::has_finished).
    pub fn request_scrub(&mut self) -> u64 {
        self.next_task.is_scrub_urgent = true;
        self.schedule.hurry();
        self.schedule.next_number()
    }

    pub fn has_finished(&self, task_number: u64) -> bool {
        self.schedule.has_finished(task_number)
    }

    /// Forgets all that is known of the lanes' files, so that they can be discarded. Returns false,
    /// and forgets nothing, while a task is reading those files.
    ///
    /// No task begins before `next_try`, when the caller will try again. On a slow disk a task would
    /// otherwise always be running.
    pub fn try_release_lane_files(&mut self, next_try: Moment) -> bool {
        if !Bug::NoMaintenancePause.is_planted() {
            self.schedule.pause_until(next_try);
        }
        if !self.schedule.is_idle() {
            return false;
        }
        self.next_task.forget_lanes = true;
        self.cleaner_has_more = false;
        self.clean_through = Timestamp::default();
        self.lag_check = LagCheck::default();
        self.removals = WantedTombstones::default();
        self.space.forget_measurements();
        self.purges.set_compacted(false);
        true
    }

    /// The time through which no replaced or cleared retained value can pass for current in this node's
    /// files, for its heartbeat. A replica that is being repaired may yet fetch older values, so this is
    /// then the start of time.
    pub fn clean_through(&self, replicas: &mut Replicas) -> Timestamp {
        if replicas.any_needs_repair() { Timestamp::START } else { self.clean_through }
    }

    /// A hash of the purges, for this node's heartbeat. `None` unless purges are many and all their
    /// samples are gone from this node's files.
    pub fn compacted_purges(&self, replicas: &mut Replicas) -> Option<u64> {
        self.purges.compacted_digest(replicas)
    }

    /// Whether this node should be a store, and has a replica that is behind, damaged or out of room.
    pub fn is_lagging(&self, io: &NodeIo) -> bool {
        io.is_target_store() && (self.has_unhealthy_replica || self.lag_check.is_lagging(io.now()))
    }

    /// Tells the broker whether there is room for publishes, and begins a task if one is due.
    /// `may_rewrite` is false while a backup reads the files.
    pub fn advance(&mut self, replicas: &mut Replicas, may_rewrite: bool, io: &NodeIo) {
        if io.may_hold_lanes() {
            self.lag_check.advance(self.config.upkeep, replicas, io);
        }
        let stored_bytes = replicas.broker.stored_bytes();
        let write_found_no_room = replicas.iter_mut().any(|replica| replica.is_disk_full());
        self.space.update_fullness(stored_bytes, write_found_no_room);
        // A cluster in which no node has saved its age clock cannot tell a jump of the clocks from age.
        let is_age_unsaved = io.clock.history_age().is_some() && !self.schedule.has_saved_age();
        if write_found_no_room || is_age_unsaved || self.space.needs_eviction(stored_bytes) {
            self.schedule.hurry();
        }
        replicas.broker.storage_status = self.space.cluster_room(stored_bytes, io);
        if io.now() >= self.schedule.deadline() {
            self.begin_task(write_found_no_room, may_rewrite, replicas, io);
        }
    }

    /// Builds the next task from the replicas' present state, and leaves it for the runtime to take.
    fn begin_task(
        &mut self,
        write_found_no_room: bool,
        may_rewrite: bool,
        replicas: &mut Replicas,
        io: &NodeIo,
    ) {
        self.has_unhealthy_replica = write_found_no_room || replicas.any_needs_repair();
        let number = self.schedule.begin(io.now());
        self.purges.begin_task(replicas.broker.lanes());
        let latest_lane_time = replicas.broker.latest_lane_time();
        let age_to_save = io
            .clock
            .history_age()
            .and_then(|history_age| self.schedule.take_age_to_save(history_age, latest_lane_time));
        let asked = std::mem::take(&mut self.next_task);
        self.untaken_task = Some(MaintenanceTask {
            archives: replicas.iter_mut().map(|replica| replica.archive().cloned()).collect(),
            cleaner_input: self.cleaner_input(number, may_rewrite, replicas, io),
            is_scrub_urgent: asked.is_scrub_urgent,
            forget_lanes: asked.forget_lanes,
            least_free_bytes: self.config.least_free.0,
            needs_reserve: asked.needs_reserve || write_found_no_room,
            age_to_save,
        });
    }

    /// Gathers what the cleaner needs. Returns `None` if the node does not know the time, holds no
    /// lanes, or has a lane whose files are being changed.
    fn cleaner_input(
        &self,
        task_number: u64,
        may_rewrite: bool,
        replicas: &mut Replicas,
        io: &NodeIo,
    ) -> Option<CleanerInput> {
        if !io.knows_time() || !io.may_hold_lanes() {
            return None;
        }
        let clean_everywhere_through = other_holders(replicas, io)
            .into_iter()
            .map(|id| io.mesh.liveness().last_heartbeat(id).clean_through)
            .fold(self.clean_through(replicas), Timestamp::min);
        let lanes = replicas.broker.lanes();
        let lane_input = |(lane, id): (&Lane, LaneId)| {
            Some(LaneInput {
                archive: lane.replica.archive()?.clone(),
                range_tombstones: lane.state().range_tombstones.clone(),
                pins: pins(lanes, id),
            })
        };
        let stored_bytes = replicas.broker.stored_bytes();
        let backlog_queries = if self.space.may_have_large_backlog(stored_bytes) {
            backlogs_to_measure(lanes, self.space.largest_backlog_title(), task_number as usize)
        } else {
            Vec::new()
        };
        let max_age = READ_INDEX_VALID_INTERVALS * self.config.upkeep;
        Some(CleanerInput {
            config: self.config,
            settings: replicas.coordinator.settings().clone(),
            lanes: lanes.iter().zip(replicas.lane_ids()).map(lane_input).collect::<Option<_>>()?,
            time: io.time(),
            age_time: io.clock.history_age().unwrap_or_default(),
            backlog_candidates: backlog_queries,
            up_to_date_at: self
                .lag_check
                .caught_up_at()
                .filter(|&time| io.time() - time <= max_age),
            all_clean_through: clean_everywhere_through,
            stored_bytes,
            may_rewrite,
            // The nonce names the cleaner's new files. Inverting the bits keeps it out of the lower half
            // of the range, from which replicas number their own files.
            nonce: !task_number,
        })
    }

    /// Acts on the worker's report, if one has come since the last turn.
    pub fn apply_outcome(&mut self, replicas: &mut Replicas, io: &mut NodeIo) {
        let Some(outcome) = self.outcome.take() else { return };
        self.schedule.finish(io.now());
        self.space.set_free_bytes(outcome.free_bytes);
        self.has_scrubbed_all = outcome.has_scrubbed_all;
        for (group, file) in &outcome.damaged {
            replicas.get_mut(*group).handle_damage(file);
        }
        if let Some(output) = outcome.cleaner_output {
            self.apply_cleaner_output(output, replicas, io);
        }
        if self.cleaner_has_more || self.next_task.is_scrub_urgent || !self.has_scrubbed_all {
            self.schedule.hurry();
        }
        if let Some(caught_up_at) = self.lag_check.caught_up_at() {
            end_abandoned_groups(caught_up_at, &mut replicas.broker, io);
        }
    }

    /// Records the cleaner's measurements, and has the replicas do what it asks: repair damaged files,
    /// start new segments, swap in compacted ones, and commit range tombstones.
    fn apply_cleaner_output(
        &mut self,
        output: CleanerReport,
        replicas: &mut Replicas,
        io: &mut NodeIo,
    ) {
        self.cleaner_has_more = output.has_more;
        self.space.handle_measurements(output.can_stay_under_limit, output.largest_backlog);
        self.next_task.needs_reserve = output.needs_room;
        self.purges.set_compacted(output.has_compacted_purges);
        if output.has_compacted_purges {
            self.purges.merge_if_all_compacted(&other_holders(replicas, io), replicas, io);
        }
        if let Some(clean_through) = output.clean_through {
            self.clean_through = clean_through;
        }
        for (lane, file) in &output.damaged {
            replicas.get_mut(RaftGroup::Lane(*lane)).handle_damage(file);
        }
        for lane in output.rolls {
            replicas.get_mut(RaftGroup::Lane(lane)).roll_segment();
        }
        for (lane, old_files, new_segments) in output.rewrites {
            replicas.get_mut(RaftGroup::Lane(lane)).replace_segments(&old_files, new_segments);
        }
        self.removals.propose(
            output.range_tombstones,
            self.config.upkeep,
            &mut replicas.broker,
            io,
        );
        // The tombstone of a retained value can go only once every lane has reached its time.
        for lane in replicas.lane_ids() {
            if replicas.broker.lane(lane).head() < output.latest_retained_tombstone {
                replicas.broker.request_mark(lane, output.latest_retained_tombstone, io);
            }
        }
    }

    /// The problems and warnings about this node's storage, for health reports.
    pub fn conditions(&self, replicas: &mut Replicas, io: &NodeIo) -> Vec<Condition> {
        let me = io.own_name();
        let mut conditions = Vec::new();
        let lanes_to_check = if io.is_target_store() { u8::MAX } else { 0 };
        for (replica, group) in replicas.iter_mut().zip(RaftGroup::all(lanes_to_check)) {
            if let Some(damage) = replica.health_problem() {
                let text = format!("cannot vouch for {}: {damage}", group.title());
                conditions.push(node_condition(ConditionKind::ReplicaDamaged, &me, text));
            }
        }
        conditions.extend(self.space.shortage_condition(&me));
        conditions.extend(self.space.eviction_condition(&me, &replicas.broker, io.time()));
        for (lane, id) in replicas.broker.lanes().iter().zip(replicas.lane_ids()) {
            if let Some(state) = lane.leader_state()
                && let Some(found) = state.range_tombstones.reach_of(GapReason::Truncated)
                && io.time() - found < self.config.keep
            {
                let text = format!(
                    "leads lane {id}, which may have lost acknowledged samples: the nodes restarted without the only one that held them, as was found at {found}"
                );
                conditions.push(node_condition(ConditionKind::HistoryLost, &me, text));
            }
        }
        conditions.extend(self.space.backlog_condition(&me, replicas.broker.stored_bytes()));
        if !self.has_scrubbed_all {
            let text = "is still checking its history since it started";
            conditions.push(node_condition(ConditionKind::Checking, &me, text));
        }
        conditions
    }
}

/// The other nodes that may have lane files. The lanes' own members are included, since a new store
/// may be copying old values, and the lanes may know of that store before this node's map does.
fn other_holders(replicas: &mut Replicas, io: &NodeIo) -> BTreeSet<NodeId> {
    let mut holders = BTreeSet::from_iter(io.map().placement.holders.iter().copied());
    for replica in replicas.broker.replicas() {
        holders.extend(replica.members());
    }
    holders.remove(&io.me());
    holders
}
