//! Turns the reports of a status poll into the status that `cluster status` and `cluster health` show.
//! It holds no state.
//!
//! In a status poll, one node asks each of the others for its own view. A condition is a problem or
//! warning that a node reports.

use std::collections::BTreeMap;

use tidings_coordinator::{Presence, plan_replica_set};
use tidings_protocol::health::{ConditionKind, HealthState, Severity, merge_health};
use tidings_protocol::reports::{empty_status, status_of_silent_node};
use tidings_protocol::status::{ClusterStatus, RaftGroupStatus};
use tidings_protocol::{ClusterIdentity, ClusterMap, Member, MemberState, NodeId, ReplicaSet};

use crate::base::RaftGroup;
use crate::mesh::StatusReport;

/// Conditions of these kinds are left out of the nodes' lists, since a poll finds the same problems
/// by itself, and more exactly.
const FOUND_BY_POLL: [ConditionKind; 6] = [
    ConditionKind::NodeDown,
    ConditionKind::NoAnswer,
    ConditionKind::LaneHasNoLeader,
    ConditionKind::CoordinatorHasNoLeader,
    ConditionKind::ReplicaLagging,
    ConditionKind::RedundancyLost,
];

type Reports = BTreeMap<NodeId, StatusReport>;

/// What the reports say of one Raft group.
struct GroupHealth {
    group: RaftGroup,
    status: RaftGroupStatus,
    /// The nodes whose replicas have caught up and are not damaged.
    healthy: Vec<NodeId>,
}

/// The cluster's status, as the node `me` sees it. A member with no report counts as down.
pub fn summarize(
    me: NodeId,
    cluster_identity: &ClusterIdentity,
    map: &ClusterMap,
    reports: &Reports,
) -> ClusterStatus {
    let mut status =
        empty_status(cluster_identity.cluster.to_string(), map.feature_level, map.name(me));
    let conditions = |member: &Member| reports.get(&member.id).map(|report| &report.conditions[..]);
    let conditions_by_node = map.members.iter().map(|member| (&*member.name, conditions(member)));
    let health = merge_health(&map.name(me), conditions_by_node);
    for condition in &health.conditions {
        if FOUND_BY_POLL.contains(&condition.kind) {
            continue;
        }
        if condition.severity == Severity::Warning {
            status.warnings.push(condition.message.clone());
        } else {
            status.problems.push(condition.message.clone());
        }
    }
    for member in &map.members {
        add_node(member, map, reports, &mut status);
    }
    status.problems.extend(placement_problem(map, reports));

    let mut groups = Vec::new();
    for group in RaftGroup::all(cluster_identity.lanes) {
        groups.push(assess_group(group, map, reports, &mut status.problems));
    }
    // `None` is the least `Option`, so one group without a majority makes the result `None`.
    let spare_without =
        |stopped| groups.iter().map(|group| spare_voters(group, map, stopped)).min().flatten();
    status.failures_tolerated = spare_without(None).unwrap_or(0);
    for (node, member) in status.nodes.iter_mut().zip(&map.members) {
        node.can_stop = spare_without(Some(member.id)).is_some();
    }

    status.lanes = groups.into_iter().map(|group| group.status).collect();
    status.coordinator = status.lanes.remove(0);
    let has_leaderless_lane = status.lanes.iter().any(|lane| lane.leader.is_none());
    status.state = if status.problems.is_empty() {
        HealthState::Healthy
    } else if health.state == HealthState::Down || has_leaderless_lane {
        HealthState::Down
    } else if health.state == HealthState::Unknown {
        HealthState::Unknown
    } else {
        HealthState::Degraded
    };
    status
}

/// The names of the members among `ids`, in the map's order.
fn names(map: &ClusterMap, ids: &[NodeId]) -> Vec<String> {
    let members = map.members.iter().filter(|member| ids.contains(&member.id));
    members.map(|member| member.name.clone()).collect()
}

/// Describes why the placement of replicas is not yet stable: they are moving or about to move, or some
/// node has another version of the cluster map. `None` if it is stable.
fn placement_problem(map: &ClusterMap, reports: &Reports) -> Option<String> {
    let presence = |id| {
        if reports.contains_key(&id) {
            Presence::Up { is_blank: true, has_clients: true }
        } else {
            Presence::Down
        }
    };
    let planned = plan_replica_set(map, presence);
    if !map.placement.is_settled || planned != map.placement.target {
        let stores = names(map, &planned.stores).join(", ");
        let coordinators = names(map, &planned.coordinators).join(", ");
        Some(format!(
            "replicas are still moving: the lanes to {stores}, and the coordinator to {coordinators}"
        ))
    } else if reports.values().any(|report| report.map_version != map.version) {
        Some("a change to the members has not reached every node".into())
    } else {
        None
    }
}

/// Adds one member's row to `status`, with that member's problems and warnings.
fn add_node(member: &Member, map: &ClusterMap, reports: &Reports, status: &mut ClusterStatus) {
    let mut node = status_of_silent_node(member);
    let suspicions = reports.values().filter_map(|report| report.suspicion_counts.get(&member.id));
    node.times_suspected = suspicions.copied().max().unwrap_or(0);
    let mut add_problem = |text: &str| status.problems.push(format!("{} {text}", member.name));
    if let Some(report) = reports.get(&member.id) {
        node.up = true;
        node.clients = report.clients;
        node.links =
            report.links.iter().map(|&(peer, transport)| (map.name(peer), transport)).collect();
        node.subscriptions = report.subscriptions;
        node.stored_bytes = report.stored_bytes;
        node.fed_by = report.source.filter(|&id| id != member.id).map(|id| map.name(id));
        for &other in report.suspects.iter().filter(|other| reports.contains_key(other)) {
            add_problem(&format!("does not hear {}", map.name(other)));
        }
        if report.source.is_none() {
            add_problem("has no node to read the lanes from");
        }
        if member.build.is_none() {
            add_problem("has not registered with the coordinator");
        }
        // Both ends of a relayed session report it, so only the lower id's report is shown.
        for &(other, via) in report.relayed_peers.iter().filter(|(other, _)| *other > member.id) {
            add_problem(&format!("reaches {} only through {}", map.name(other), map.name(via)));
        }
    } else {
        add_problem("is down or out of reach");
    }
    match member.state {
        MemberState::Drained => status.warnings.push(format!("{} is drained", member.name)),
        MemberState::Leaving => add_problem(&describe_removal(member, map)),
        _ => {}
    }
    status.nodes.push(node);
}

/// Says that `member` is being removed. The removal stalls while the only nodes that could take the
/// member's replicas are drained, so the text names such a node if there is one.
fn describe_removal(member: &Member, map: &ClusterMap) -> String {
    let ReplicaSet { stores, coordinators } = &map.placement.target;
    let is_drained_successor = |other: &&Member| {
        let could_take_over =
            |set: &&Vec<NodeId>| set.contains(&member.id) && !set.contains(&other.id);
        other.state == MemberState::Drained && [stores, coordinators].iter().any(could_take_over)
    };
    match map.members.iter().find(is_drained_successor) {
        Some(Member { name, .. }) => {
            format!("is being removed, and may need {name} to be resumed or removed first")
        }
        None => "is being removed".into(),
    }
}

/// How many more healthy voters a group could lose, once the node `stopped` has stopped. `None` if
/// the group would have no majority.
fn spare_voters(health: &GroupHealth, map: &ClusterMap, stopped: Option<NodeId>) -> Option<u32> {
    let remains = |&&id: &&NodeId| health.healthy.contains(&id) && Some(id) != stopped;
    let spare_in = |replica_set| {
        let voters = health.group.voters(replica_set);
        let majority = voters.len() / 2 + 1;
        voters.iter().filter(remains).count().checked_sub(majority).map(|spare| spare as u32)
    };
    map.placement.replica_sets().map(spare_in).into_iter().min().flatten()
}

/// Works out one group's status, and adds to `problems` if the group has no leader or a lagging replica.
fn assess_group(
    group: RaftGroup,
    map: &ClusterMap,
    reports: &Reports,
    problems: &mut Vec<String>,
) -> GroupHealth {
    let is_coordinator = group == RaftGroup::Coordinator;
    let target = &map.placement.target;
    let replicas = if is_coordinator { &target.coordinators } else { &target.stores };
    let mut status = RaftGroupStatus::default();
    let mut caught_up = Vec::new();
    let mut lagging = Vec::new();
    // Every node learns the coordinator's log, so every node can lag behind it.
    for (&id, report) in reports.iter().filter(|(id, _)| is_coordinator || replicas.contains(id)) {
        if let Some(&(Some(leader), true)) = report.groups.get(group.index()) {
            status.leader = Some(map.name(leader));
            if replicas.contains(&id) {
                caught_up.push(id);
            }
        } else {
            lagging.push(id);
        }
    }
    let title = group.title();
    if status.leader.is_none() {
        problems.push(format!("{title} has no leader"));
    } else if !lagging.is_empty() {
        problems.push(format!("{title} has not caught up on {}", names(map, &lagging).join(", ")));
    }
    status.replicas = names(map, replicas);
    status.caught_up = names(map, &caught_up);
    let is_damaged = |id: &NodeId| {
        reports[id].conditions.iter().any(|found| found.kind == ConditionKind::ReplicaDamaged)
    };
    caught_up.retain(|id| !is_damaged(id));
    GroupHealth { group, status, healthy: caught_up }
}

#[cfg(test)]
mod tests {
    use tidings_coordinator::founding_map;

    use super::*;

    #[test]
    fn a_removal_names_the_drained_node_that_holds_it_up() {
        let member = |id| Member::new(NodeId(id), format!("n{id}"), ([127, 0, 0, 1], 1).into());
        let mut map = founding_map((1..=4).map(member).collect());
        map.members[1].state = MemberState::Drained;
        assert_eq!(describe_removal(&map.members[0], &map), "is being removed");
        map.members[3].state = MemberState::Drained;
        assert_eq!(
            describe_removal(&map.members[0], &map),
            "is being removed, and may need n4 to be resumed or removed first"
        );
    }
}
