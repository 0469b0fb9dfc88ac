//! Carries out what the map asks of this node's lane replicas: to catch up, to serve as the broker's
//! source (where it reads the lanes), or to be discarded. It reports their progress to the coordinator.
//! [`Membership`](super::Membership) calls it.

use tidings_broker::IoContext;
use tidings_coordinator::Presence;
use tidings_protocol::{Moment, NodeId};
use tidings_replication::Timing;

use super::source_selection::choose_source;
use crate::base::{RaftGroup, ReadIndex, Replicas};
use crate::maintenance::Maintenance;
use crate::mesh::Heartbeat;
use crate::node_io::NodeIo;

/// The state of this node's lane replicas, taken together.
pub struct LaneRole {
    timing: Timing,
    /// Whether the replicas have shown that they hold all that was committed, and have followed
    /// their leaders since.
    is_current: bool,
    /// The read-index that will make the replicas current.
    catching_up: Option<ReadIndex>,
    /// When every lane last had a leader.
    all_led_at: Moment,
    /// A read-index on the coordinator, which shows that the map is not an old one before replicas
    /// are discarded because of it.
    confirming_discard: Option<ReadIndex>,
}

impl LaneRole {
    pub fn new(timing: Timing, now: Moment) -> Self {
        Self {
            timing,
            is_current: false,
            catching_up: None,
            all_led_at: now,
            confirming_discard: None,
        }
    }

    /// Whether the replicas have caught up, and have followed their leaders since.
    pub fn is_current(&self) -> bool {
        self.is_current
    }

    /// Checks whether the replicas have caught up, chooses where the broker reads the lanes, discards
    /// replicas that are no longer wanted, and tells the coordinator how far the replicas have followed
    /// the map. `own` is this node's present heartbeat.
    pub fn review(
        &mut self,
        own: &Heartbeat,
        replicas: &mut Replicas,
        maintenance: &mut Maintenance,
        io: &mut NodeIo,
    ) {
        self.review_catch_up(replicas, io);
        let source = choose_source(&replicas.broker, self.is_current, io);
        if source != replicas.broker.source() {
            replicas.broker.set_source(source, io);
        }
        if io.may_hold_lanes() || own.is_blank {
            self.confirming_discard = None;
        } else {
            self.discard_once_confirmed(replicas, maintenance, io.now());
        }
        let follows_placement = io.may_hold_lanes()
            && replicas.broker.replicas().all(|replica| replica.has_target_members());
        let followed_version = follows_placement.then_some(io.map().placement.version);
        replicas.coordinator.review_placement(followed_version, |id| self.presence(id, own, io));
    }

    /// Clears `is_current` if the replicas are not following their leaders, and otherwise sets it
    /// once a read-index on the lanes has passed.
    fn review_catch_up(&mut self, replicas: &mut Replicas, io: &NodeIo) {
        if replicas.broker.lanes().iter().all(|lane| lane.led_by().is_some()) {
            self.all_led_at = io.now();
        }
        let is_following = io.may_hold_lanes()
            && io.mesh.has_store_majority()
            && io.now() - self.all_led_at < self.timing.election_timeout()
            && replicas.broker.replicas().all(|replica| replica.is_member_with_history());
        if !is_following {
            self.is_current = false;
            self.catching_up = None;
        } else if !self.is_current && self.catching_up.is_none() {
            self.catching_up = Some(replicas.read_index(|group| group != RaftGroup::Coordinator));
        }
        if self.catching_up.take_if(|read_index| replicas.has_reached(read_index)).is_some() {
            self.is_current = true;
        }
    }

    /// Deletes lane files that the map no longer wants here, once the map is known to be current and
    /// no maintenance task is reading the files.
    fn discard_once_confirmed(
        &mut self,
        replicas: &mut Replicas,
        maintenance: &mut Maintenance,
        now: Moment,
    ) {
        let Some(read_index) = &self.confirming_discard else {
            self.confirming_discard = Some(replicas.coordinator_read_index());
            return;
        };
        let next_try = now + 2 * self.timing.heartbeat;
        if replicas.has_reached(read_index) && maintenance.try_release_lane_files(next_try) {
            for lane in replicas.lane_ids() {
                replicas.broker.lane(lane).discard();
            }
        }
    }

    /// Whether a member is up, down, or down for so long that it should be replaced (`Away`). The
    /// coordinator's leader places replicas by this.
    fn presence(&self, id: NodeId, own: &Heartbeat, io: &NodeIo) -> Presence {
        let heartbeat = if id == io.me() { Some(own) } else { io.mesh.heartbeat_if_reachable(id) };
        if let Some(&Heartbeat { is_blank, clients, .. }) = heartbeat {
            return Presence::Up { is_blank, has_clients: clients > 0 };
        }
        match io.mesh.liveness().suspected_for(id, io.now()) {
            Some(silence) if silence >= self.timing.replace_after => Presence::Away,
            _ => Presence::Down,
        }
    }
}
