//! The output of `tidings cluster status`, as tables.

use bytesize::ByteSize;
use tidings_client::status::{ClusterStatus, MemberState, NodeStatus, RaftGroupStatus};

use crate::failure::Outcome;
use crate::output::{escape, or_dash, print, print_table};

/// Says how many nodes are up, and how many more may fail.
pub fn tolerance(status: &ClusterStatus) -> String {
    let up = status.nodes.iter().filter(|node| node.up).count();
    let all = status.nodes.len();
    match status.failures_tolerated {
        0 => format!("{up} of {all} nodes up; the cluster cannot survive a node's failure"),
        more => format!("{up} of {all} nodes up; {more} may fail"),
    }
}

/// Prints the nodes, then the Raft groups, then any warnings and problems.
pub fn show(status: &ClusterStatus) -> Outcome {
    print(escape(&format!("cluster {}: {}", status.cluster, tolerance(status))) + "\n")?;

    let header = [
        "NODE",
        "STATE",
        "ADDRESS",
        "ZONE",
        "ROLES",
        "FED BY",
        "CLIENTS",
        "SUBSCRIPTIONS",
        "STORED",
        "LINKS",
        "RELEASE",
        "LEVELS",
        "FORMATS",
    ];
    print_table(header, status.nodes.iter().map(node_row))?;
    print(feature_level(status))?;
    let formats = status
        .nodes
        .iter()
        .map(|node| Vec::from_iter(node.formats.keys().cloned()))
        .max_by_key(Vec::len);
    print(escape(&format!("formats: {}", formats.unwrap_or_default().join(", "))) + "\n")?;
    let group_row = |name, group: &RaftGroupStatus| {
        [name, or_dash(group.leader.clone()), group.replicas.join(" "), group.caught_up.join(" ")]
    };
    let lanes =
        status.lanes.iter().enumerate().map(|(n, lane)| group_row(format!("lane {n}"), lane));
    let groups = [group_row("coordinator".into(), &status.coordinator)].into_iter().chain(lanes);
    print_table(["GROUP", "LEADER", "REPLICAS", "CAUGHT UP"], groups)?;
    for warning in &status.warnings {
        print(format!("warning: {}", escape(warning)))?;
    }
    for problem in &status.problems {
        print(format!("problem: {}", escape(problem)))?;
    }
    Ok(())
}

/// Says what the cluster's feature level is, and whether it can be raised.
fn feature_level(status: &ClusterStatus) -> String {
    let level = status.feature_level;
    let newest = status.nodes.iter().map(|node| node.feature_levels.map(|levels| levels.newest));
    match newest.min().flatten().filter(|&shared| shared > level) {
        Some(shared) => {
            format!("feature level: {level}, which `tidings cluster finalize` raises to {shared}")
        }
        None => format!("feature level: {level}"),
    }
}

/// The transport of all of a node's links, or that of each if they differ. `None` if it has no link.
fn links(node: &NodeStatus) -> Option<String> {
    let first = node.links.values().next()?;
    if node.links.values().all(|transport| transport == first) {
        return Some(first.to_string());
    }
    let each = node.links.iter().map(|(peer, transport)| format!("{peer}:{transport}"));
    Some(Vec::from_iter(each).join(" "))
}

/// One node's cells in the table of nodes. Its counts are dashes while it is down.
fn node_row(node: &NodeStatus) -> [String; 13] {
    let if_up = |text: String| or_dash(node.up.then_some(text));
    let liveness = if node.up { "up" } else { "down" };
    let membership = match node.state {
        MemberState::Drained => ", drained",
        MemberState::Leaving => ", leaving",
        _ => "",
    };
    let format_versions = Vec::from_iter(node.formats.values().map(u8::to_string)).join(" ");
    [
        node.name.clone(),
        format!("{liveness}{membership}"),
        if node.client_address == node.address {
            node.address.to_string()
        } else {
            format!("{} (clients: {})", node.address, node.client_address)
        },
        or_dash(node.zone.clone()),
        if node.roles.len() > 1 { "both".into() } else { node.roles.concat() },
        or_dash(node.fed_by.clone()),
        if_up(node.clients.to_string()),
        if_up(node.subscriptions.to_string()),
        if_up(ByteSize(node.stored_bytes).to_string()),
        or_dash(links(node)),
        or_dash(node.release.clone()),
        or_dash(node.feature_levels),
        or_dash(node.release.is_some().then_some(format_versions)),
    ]
}
