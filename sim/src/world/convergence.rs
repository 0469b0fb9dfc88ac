//! Tests whether the cluster has converged after its faults: every member is running and has the newest
//! map, that map describes each member as it is now, and the replicas are where the placement rules put
//! them. The map is the coordinator's list of members and of where the replicas are.

use std::collections::BTreeSet;

use tidings_node::Node;
use tidings_protocol::{ClusterMap, Member, MemberState, REPLICAS, Roles};

use super::environment::Environment;
use super::network::Network;
use super::scheduler::HostId;
use super::server::Server;
use crate::scenario::FaultKind;

/// Describes what keeps the cluster from having converged, if anything does. `servers` has each node's name
/// and machine, in the order of the hosts.
pub fn why_not_converged<'a>(
    servers: impl Iterator<Item = (String, &'a Server)>,
    env: &Environment<'_>,
) -> Option<String> {
    let newest = env.observer.newest_map();
    let mut members = Vec::new();
    for (host, (name, server)) in servers.enumerate() {
        let Some(member) = newest.member_named(&name) else { continue };
        let Some(node) = server.node() else {
            return Some(format!("{name} was a member that was not running"));
        };
        let problem = problem_of_node(node, member, newest)
            .or_else(|| problem_of_entry(member, host, server, &env.network));
        if let Some(problem) = problem {
            return Some(format!("{name} {problem}"));
        }
        members.push(host);
    }
    // Two nodes that have both moved can get by through a relay, without ever finding each other.
    let moved = env.scenario.nodes_with_fault(FaultKind::Move);
    for &host in members.iter().filter(|host| moved.contains(host)) {
        let is_unlinked =
            |other: &&HostId| **other != host && !env.network.are_linked(host, **other);
        if let Some(other) = members.iter().find(is_unlinked) {
            return Some(format!(
                "n{} had moved, and still had no link to n{}",
                host + 1,
                other + 1
            ));
        }
    }
    if is_well_placed(newest) {
        return None;
    }
    Some(format!("the replicas were not where they should be, but {:?},", newest.placement))
}

/// Why this running member has not converged, as words to follow its name. `None` if it has.
fn problem_of_node(node: &Node, member: &Member, newest: &ClusterMap) -> Option<&'static str> {
    if node.suspects().count() > 0 {
        Some("still suspected another node")
    } else if node.map() != newest {
        Some("still had an old map")
    } else if member.state != MemberState::Active {
        Some("was still drained or leaving")
    } else if node.has_lane_files() && !newest.placement.holders.contains(&member.id) {
        Some("still had replicas that were not its to have")
    } else {
        None
    }
}

/// How the map's entry for a node is out of date, as words to follow the node's name. `None` if it is not.
fn problem_of_entry(
    member: &Member,
    host: HostId,
    server: &Server,
    network: &Network<'_>,
) -> Option<&'static str> {
    if member.address != network.addresses().advertised_by(host) {
        Some("was still on the map at an old address")
    } else if member
        .build
        .as_ref()
        .is_none_or(|build| build.feature_levels != server.feature_levels())
    {
        Some("was not on the map with the release that it ran")
    } else {
        None
    }
}

/// Whether there are as many stores and voters as the members allow, with the stores in as many
/// zones as possible.
fn is_well_placed(map: &ClusterMap) -> bool {
    let target = &map.placement.target;
    let members_other_than =
        |roles| Vec::from_iter(map.members.iter().filter(|member| member.roles != roles));
    let brokers = members_other_than(Roles::Coordinator);
    let coordinators = members_other_than(Roles::Broker);
    let stores =
        Vec::from_iter(brokers.iter().copied().filter(|member| target.stores.contains(&member.id)));
    let voters = coordinators.iter().filter(|member| target.coordinators.contains(&member.id));
    map.placement.is_settled
        && stores.len() == brokers.len().min(REPLICAS)
        && count_zones(&stores) == count_zones(&brokers).min(REPLICAS)
        && voters.count() == if coordinators.len() < REPLICAS { 1 } else { REPLICAS }
}

fn count_zones(members: &[&Member]) -> usize {
    BTreeSet::from_iter(members.iter().filter_map(|member| member.zone.as_ref())).len()
}
