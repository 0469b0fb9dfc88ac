//! Keeps a node in step with the cluster map, which lists the members and where the replicas belong: it
//! adopts each newer map, and tells the mesh, the replicas and the broker. The node calls it.
//!
//! A map comes from this node's coordinator replica or from a peer, and its version only rises.

use std::sync::Arc;

use tidings_broker::IoContext;
use tidings_protocol::{ClusterMap, NodeId};

use super::handover::Handover;
use super::lane_role::LaneRole;
use crate::base::{NodeConfig, RaftGroup, Replicas};
use crate::maintenance::Maintenance;
use crate::mesh::Heartbeat;
use crate::node_io::NodeIo;

/// What the cluster map asks of this node, and how far the node has carried that out.
pub struct Membership {
    lane_role: LaneRole,
    handover: Handover,
    /// The newest map, until the runtime takes it for saving.
    unsaved_map: Option<Arc<ClusterMap>>,
    /// Whether the map or a peer has changed, so that the review should not wait for a heartbeat.
    is_dirty: bool,
}

impl Membership {
    /// Applies the map that the node saved, and then its coordinator replica's map if that is newer.
    pub fn start(config: &NodeConfig, replicas: &mut Replicas, io: &mut NodeIo) -> Self {
        let mut membership = Self {
            lane_role: LaneRole::new(config.timing, io.now()),
            handover: Handover::default(),
            unsaved_map: None,
            is_dirty: true,
        };
        membership.apply_map(config.map.clone(), replicas, io);
        membership.adopt_committed_map(replicas, io);
        membership
    }

    /// Adopts the map of this node's coordinator replica, if it is newer than the one in use.
    pub fn adopt_committed_map(&mut self, replicas: &mut Replicas, io: &mut NodeIo) {
        if let Some(registry) = replicas.coordinator.registry()
            && registry.map.version > io.map().version
        {
            self.adopt_if_newer(registry.map.clone(), replicas, io);
        }
    }

    /// Adopts `map`, and offers it for saving, if it is newer than the one in use.
    pub fn adopt_if_newer(&mut self, map: ClusterMap, replicas: &mut Replicas, io: &mut NodeIo) {
        if map.version > io.map().version {
            let map = Arc::new(map);
            self.unsaved_map = Some(map.clone());
            self.apply_map(map, replicas, io);
        }
    }

    /// Puts `map` to use in the mesh, the replicas and the broker, and makes a review due at once.
    fn apply_map(&mut self, map: Arc<ClusterMap>, replicas: &mut Replicas, io: &mut NodeIo) {
        io.set_map(map);
        self.set_target_members(replicas, io.map());
        replicas.broker.handle_map(io);
        self.is_dirty = true;
    }

    /// Tells each replica which members its group should have, and which voters should avoid leading.
    fn set_target_members(&self, replicas: &mut Replicas, map: &ClusterMap) {
        for (replica, group) in replicas.iter_mut().zip(RaftGroup::all(u8::MAX)) {
            let mut members = group.target_members(map);
            for id in self.handover.stopping_nodes() {
                if members.voters.contains(id) && !members.last_resort_leaders.contains(id) {
                    members.last_resort_leaders.push(*id);
                }
            }
            replica.set_target_members(members);
        }
    }

    /// Offers `map` for saving without this node, whose id is `me`, so that the node never starts again.
    pub fn note_own_removal(&mut self, me: NodeId, map: &ClusterMap) {
        let mut map = map.clone();
        map.members.retain(|member| member.id != me);
        self.unsaved_map = Some(map.into());
    }

    /// Takes the newest map, if it has changed since the last call, for the runtime to save.
    pub fn poll_unsaved_map(&mut self) -> Option<Arc<ClusterMap>> {
        self.unsaved_map.take()
    }

    /// Notes that a peer has come or gone, so that [`review`](Self::review) is due at once.
    pub fn mark_dirty(&mut self) {
        self.is_dirty = true;
    }

    pub fn is_dirty(&self) -> bool {
        self.is_dirty
    }

    /// Whether this node's lane replicas have caught up, and have followed their leaders since.
    pub fn lanes_are_current(&self) -> bool {
        self.lane_role.is_current()
    }

    /// Reviews what this node's lane replicas should be doing. Called at each heartbeat, and whenever
    /// the membership [is dirty](Self::is_dirty). `own` is this node's present heartbeat.
    pub fn review(
        &mut self,
        own: &Heartbeat,
        replicas: &mut Replicas,
        maintenance: &mut Maintenance,
        io: &mut NodeIo,
    ) {
        self.is_dirty = false;
        self.lane_role.review(own, replicas, maintenance, io);
    }

    /// Moves leaderships away from the nodes that are stopping. Called after each heartbeat is sent.
    pub fn review_stopping(&mut self, own_is_stopping: bool, replicas: &mut Replicas, io: &NodeIo) {
        let has_changed = self.handover.update(own_is_stopping, io);
        if has_changed {
            self.set_target_members(replicas, io.map());
        }
    }

    /// Whether this node is stopping and may now exit: other nodes have taken over its clients and
    /// leaderships, or none can.
    pub fn has_handed_over(&self, client_count: u32, replicas: &mut Replicas, io: &NodeIo) -> bool {
        self.handover.is_complete(client_count, replicas, io)
    }
}
