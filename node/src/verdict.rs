//! What the reports of a survey say about the cluster.

use std::collections::BTreeMap;
use std::time::Duration;

use tidings_coordinator::{Presence, plan};
use tidings_protocol::spelling::show_age;
use tidings_protocol::status::{ClusterStatus, GroupStatus, NodeStatus};
use tidings_protocol::{ClusterMap, Founding, Member, MemberState, NodeId, Seating};

use crate::Group;
use crate::survey::Report;

/// A smaller difference between clocks is not worth a warning.
const NOTABLE_OFFSET: Duration = Duration::from_secs(2);

type Reports = BTreeMap<NodeId, Report>;

pub fn summarize(
    me: NodeId,
    founding: &Founding,
    map: &ClusterMap,
    reports: &Reports,
) -> ClusterStatus {
    let mut status = ClusterStatus::new(founding.cluster.to_string(), map.name(me));
    map.members.iter().for_each(|member| add_node(member, map, reports, &mut status));
    if let Some(lead) =
        reports.values().map(|report| report.time_lead).max().filter(|&lead| lead >= NOTABLE_OFFSET)
    {
        status.warnings.push(format!(
            "cluster time is {} ahead of the nodes' clocks, which have been set back; stamps are too, and durations pass 1% slowly until the clocks catch up",
            show_age(lead)
        ));
    }
    let presence = |id| {
        if reports.contains_key(&id) {
            Presence::Up { is_blank: true, has_clients: true }
        } else {
            Presence::Down
        }
    };
    let planned = plan(map, presence);
    if !map.placement.is_settled || planned != map.placement.target {
        let (stores, coordinators) =
            (names(map, &planned.stores).join(", "), names(map, &planned.coordinators).join(", "));
        status.problems.push(format!("replicas are still moving: the lanes to {stores}, and the coordinator to {coordinators}"));
    } else if reports.values().any(|report| report.map_version != map.version) {
        status.problems.push("a change to the members has not reached every node".into());
    }
    let judged: Vec<_> = Group::all(founding.lanes)
        .map(|group| judge(group, map, reports, &mut status.problems))
        .collect();
    status.failures_tolerated = judged.iter().map(|&(_, spare)| spare).min().unwrap_or(0);
    status.lanes = judged.into_iter().map(|(group, _)| group).collect();
    status.coordinator = status.lanes.remove(0);
    status
}

fn names(map: &ClusterMap, ids: &[NodeId]) -> Vec<String> {
    map.members
        .iter()
        .filter(|member| ids.contains(&member.id))
        .map(|member| member.name.clone())
        .collect()
}

fn add_node(member: &Member, map: &ClusterMap, reports: &Reports, status: &mut ClusterStatus) {
    let (mut node, mut problems, mut warnings) = (NodeStatus::down(member), Vec::new(), Vec::new());
    node.times_suspected = reports
        .values()
        .filter_map(|report| report.suspicions.get(&member.id))
        .copied()
        .max()
        .unwrap_or(0);
    if let Some(report) = reports.get(&member.id) {
        (node.up, node.clients, node.subscriptions, node.stored_bytes) =
            (true, report.clients, report.subscriptions, report.stored_bytes);
        node.fed_by =
            report.source.filter(|&source| source != member.id).map(|source| map.name(source));
        let unheard = report.suspects.iter().filter(|other| reports.contains_key(other));
        problems.extend(unheard.map(|&other| format!("does not hear {}", map.name(other))));
        problems.extend(
            report.source.is_none().then(|| "has no node to read the lanes from".to_owned()),
        );
        problems.extend(
            member.build.is_none().then(|| "has not registered with the coordinator".to_owned()),
        );
        // Both ends of a detour report it.
        let detours = report.detours.iter().filter(|(other, _)| *other > member.id);
        problems.extend(detours.map(|&(other, via)| {
            format!("reaches {} only through {}", map.name(other), map.name(via))
        }));
        problems.extend(report.problems.iter().cloned());
        warnings.extend(report.warnings.iter().cloned());
        let (own, median) = report.clocks;
        let (offset, side) =
            if own > median { (own - median, "ahead of") } else { (median - own, "behind") };
        if offset >= NOTABLE_OFFSET {
            warnings.push(format!("has a clock that is {} {side} the others'", show_age(offset)));
        }
    } else {
        problems.push("is down or out of reach".into());
    }
    match member.state {
        MemberState::Drained => warnings.push("is drained".into()),
        MemberState::Leaving => problems.push(describe_removal(member, map)),
        _ => {}
    }
    let about = |text: String| format!("{} {text}", member.name);
    status.problems.extend(problems.into_iter().map(about));
    status.warnings.extend(warnings.into_iter().map(about));
    status.nodes.push(node);
}

/// A node keeps its seats while the only spares are drained, which is otherwise just a warning.
fn describe_removal(member: &Member, map: &ClusterMap) -> String {
    let Seating { stores, coordinators } = &map.placement.target;
    let is_drained_spare = |other: &&Member| {
        let awaits =
            |seats: &&Vec<NodeId>| seats.contains(&member.id) && !seats.contains(&other.id);
        other.state == MemberState::Drained && [stores, coordinators].iter().any(awaits)
    };
    match map.members.iter().find(is_drained_spare) {
        Some(Member { name, .. }) => {
            format!("is being removed, and may need {name} to be resumed or removed first")
        }
        None => "is being removed".into(),
    }
}

/// Also gives how many more of its voters it can do without.
fn judge(
    group: Group,
    map: &ClusterMap,
    reports: &Reports,
    problems: &mut Vec<String>,
) -> (GroupStatus, u32) {
    let (target, title) = (&map.placement.target, group.title());
    let replicas = if group == Group::Coordinator { &target.coordinators } else { &target.stores };
    let (mut status, mut caught_up, mut lagging) = (GroupStatus::default(), Vec::new(), Vec::new());
    for (&id, report) in
        reports.iter().filter(|(id, _)| group == Group::Coordinator || replicas.contains(id))
    {
        match report.groups.get(group.index()) {
            Some(&(Some(leader), true)) => {
                status.leader = Some(map.name(leader));
                caught_up.extend(replicas.contains(&id).then_some(id));
            }
            _ => lagging.push(id),
        }
    }
    if status.leader.is_none() {
        problems.push(format!("{title} has no leader"));
    } else if !lagging.is_empty() {
        problems.push(format!("{title} has not caught up on {}", names(map, &lagging).join(", ")));
    }
    (status.replicas, status.caught_up) = (names(map, replicas), names(map, &caught_up));
    let spare = |voters: &[NodeId]| {
        voters
            .iter()
            .filter(|id| caught_up.contains(id))
            .count()
            .saturating_sub(voters.len() / 2 + 1)
    };
    (
        status,
        map.placement
            .seatings()
            .map(|seating| spare(group.voters(seating)) as u32)
            .into_iter()
            .min()
            .unwrap_or(0),
    )
}

#[cfg(test)]
mod tests {
    use tidings_coordinator::founding_map;

    use super::*;

    #[test]
    fn a_removal_names_the_drained_spare_that_holds_it_up() {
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
