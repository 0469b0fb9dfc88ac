//! Lists the health conditions (problems and warnings) that a node sees, of itself and of the cluster.
//! Status reports and metrics both carry this list. It holds no state.

use std::time::Duration;

use bytesize::ByteSize;
use tidings_broker::{IoContext, StorageStatus};
use tidings_protocol::NodeId;
use tidings_protocol::health::{Condition, ConditionKind, cluster_condition, node_condition};
use tidings_protocol::spelling::show_age;

use super::keyed_vitals::add_keyed_conditions;
use crate::base::Replicas;
use crate::maintenance::Maintenance;
use crate::mesh::Fullness;
use crate::node_io::NodeIo;

/// A smaller difference between clocks is not worth a warning.
const NOTABLE_CLOCK_OFFSET: Duration = Duration::from_secs(2);
/// An ordinary restart sets the age clock, by which history expires, back by less than this.
const NOTABLE_AGE_LAG: Duration = Duration::from_secs(15 * 60);

/// Everything that this node sees wrong now.
pub fn conditions(
    replicas: &mut Replicas,
    maintenance: &Maintenance,
    io: &NodeIo,
) -> Vec<Condition> {
    let mut all = maintenance.conditions(replicas, io);
    add_cluster_conditions(&mut all, replicas, maintenance, io);
    add_clock_conditions(&mut all, io);
    add_own_conditions(&mut all, maintenance, io);
    add_keyed_conditions(&mut all, &replicas.broker, io);
    all
}

/// Adds the nodes that are down, and what that means for the cluster.
fn add_cluster_conditions(
    all: &mut Vec<Condition>,
    replicas: &mut Replicas,
    maintenance: &Maintenance,
    io: &NodeIo,
) {
    let liveness = io.mesh.liveness();
    for peer in liveness.suspects() {
        let name = io.map().name(peer);
        all.push(node_condition(ConditionKind::NodeDown, &name, "is down or out of reach"));
    }
    let voters = io.map().placement.target.lane_voters();
    if !io.mesh.has_store_majority() {
        let reached = voters.iter().filter(|&&id| liveness.is_up(id)).count();
        let text = format!(
            "the majority is lost: {} reaches {reached} of the {} nodes that vote on samples, so nothing can be stored",
            io.own_name(),
            voters.len()
        );
        all.push(cluster_condition(ConditionKind::MajorityLost, text));
        return;
    }
    for (leader, lane) in replicas.broker.leaders().zip(replicas.lane_ids()) {
        if leader.is_none() {
            let text = format!("lane {lane} has no leader");
            all.push(cluster_condition(ConditionKind::LaneHasNoLeader, text));
        }
    }
    if replicas.coordinator_leader().is_none() {
        let text = "the coordinator has no leader";
        all.push(cluster_condition(ConditionKind::CoordinatorHasNoLeader, text));
    }
    if let StorageStatus::Full(reason) = &replicas.broker.storage_status {
        let text = format!("samples are {reason}");
        all.push(cluster_condition(ConditionKind::PublishesRefused, text));
    }
    let is_healthy = |id: NodeId| {
        if id == io.me() {
            !maintenance.is_lagging(io) && maintenance.space().fullness() != Fullness::DiskFull
        } else {
            let heartbeat = io.mesh.heartbeat_if_reachable(id);
            heartbeat.is_some_and(|peer| !peer.is_lagging && peer.fullness != Fullness::DiskFull)
        }
    };
    if voters.len() > 1 && !voters.iter().copied().all(is_healthy) {
        let text =
            "not every store is up and caught up, so the cluster would not survive another failure";
        all.push(cluster_condition(ConditionKind::RedundancyLost, text));
    }
}

/// Adds any disagreement between this node's wall clock, the median, cluster time and the age clock.
fn add_clock_conditions(all: &mut Vec<Condition>, io: &NodeIo) {
    let own = io.clock.own_wall();
    let median = io.clock.median_wall();
    let (offset, side) =
        if own > median { (own - median, "ahead of") } else { (median - own, "behind") };
    if offset >= NOTABLE_CLOCK_OFFSET {
        let text = format!("has a clock that is {} {side} the others'", show_age(offset));
        all.push(node_condition(ConditionKind::ClockSkew, &io.own_name(), text));
    }
    let lead = io.clock.lead();
    if lead >= NOTABLE_CLOCK_OFFSET {
        let text = format!(
            "cluster time is {} ahead of the nodes' clocks, which have been set back; stamps are too, and durations pass 1% slowly until the clocks catch up",
            show_age(lead)
        );
        all.push(cluster_condition(ConditionKind::ClockSkew, text));
    }
    if let Some(history_age) = io.clock.history_age()
        && io.time() - history_age >= NOTABLE_AGE_LAG
    {
        let text = format!(
            "history and names age by a clock that is {} behind, since the cluster was down or its clocks jumped; it catches up in as long again",
            show_age(io.time() - history_age)
        );
        all.push(cluster_condition(ConditionKind::AgeingLags, text));
    }
}

/// Adds the problems of this node's own replicas, links and memory.
fn add_own_conditions(all: &mut Vec<Condition>, maintenance: &Maintenance, io: &NodeIo) {
    let me = io.own_name();
    let mut add = |kind, text: String| all.push(node_condition(kind, &me, text));
    if maintenance.is_lagging(io) && io.mesh.has_store_majority() {
        add(ConditionKind::ReplicaLagging, "has replicas that have not caught up".into());
    }
    for (peer, reason) in io.mesh.link_errors() {
        add(
            ConditionKind::LinkRefused,
            format!("cannot link to {}: {reason}", io.map().name(peer)),
        );
    }
    for peer in io.mesh.undialable().filter_map(|id| io.map().member(id)) {
        let text = format!(
            "gets no answer from {} at {}, and nor may clients; check its --advertise",
            peer.name, peer.address
        );
        add(ConditionKind::BadAddress, text);
    }
    let held = ByteSize(io.memory().held_bytes() as u64);
    let limit = ByteSize(io.memory().limit() as u64);
    if held.0 > limit.0 / 2 {
        let text = format!(
            "holds {held} for clients, and limits.memory is {limit}; the largest holders wait"
        );
        add(ConditionKind::MemoryShort, text);
    }
}
