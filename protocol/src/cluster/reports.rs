//! Builds the reports that nodes give to operators.
//!
//! The client library exports the report types, which applications only read. These constructors are free
//! functions rather than methods, so that they do not become part of that library's API.

use std::fmt;
use std::net::SocketAddr;

use super::Member;
use super::health::HealthState;
use super::status::{ClusterStatus, NodeStatus, RaftGroupStatus};
use super::vitals::{ClientInfo, ClusterEvent, EventKind, NodeOverview, Vitals};
use crate::Timestamp;
use crate::access::Protocol;

/// A status with no responses in it yet.
pub fn empty_status(cluster: String, reported_by: String) -> ClusterStatus {
    ClusterStatus {
        cluster,
        reported_by,
        nodes: Vec::new(),
        coordinator: RaftGroupStatus::default(),
        lanes: Vec::new(),
        failures_tolerated: 0,
        problems: Vec::new(),
        warnings: Vec::new(),
        state: HealthState::Unknown,
    }
}

/// The status of a member that has not responded.
pub fn status_of_silent_node(member: &Member) -> NodeStatus {
    let build = member.build.clone();
    NodeStatus {
        name: member.name.clone(),
        address: member.address,
        zone: member.zone.clone(),
        release: build.as_ref().map(|build| build.release.clone()),
        formats: build.map(|build| build.formats).unwrap_or_default(),
        roles: member.roles.to_string().split(',').map(str::to_owned).collect(),
        state: member.state,
        fed_by: None,
        times_suspected: 0,
        up: false,
        can_stop: false,
        clients: 0,
        subscriptions: 0,
        stored_bytes: 0,
    }
}

/// A client as it is listed. `since` is when it connected.
pub fn client_info(
    [id, user, broker]: [&str; 3],
    (protocol, address, since): (Protocol, SocketAddr, Timestamp),
    subscriptions: u32,
) -> ClientInfo {
    ClientInfo {
        id: id.into(),
        user: user.into(),
        protocol,
        broker: broker.into(),
        address,
        since,
        subscriptions,
    }
}

/// An entry about `node` for the cluster's event log, with no user set. A long message is truncated.
pub fn cluster_event(
    time: Timestamp,
    kind: EventKind,
    node: String,
    message: impl fmt::Display,
) -> ClusterEvent {
    let mut message = message.to_string();
    if let Some((end, _)) = message.char_indices().nth(ClusterEvent::MAX_CHARACTERS) {
        message.replace_range(end.., "…");
    }
    ClusterEvent { time, kind, node, user: None, message }
}

/// A member's row of the overview. `vitals` is `None` if it did not respond.
pub fn node_overview(member: &Member, vitals: Option<Vitals>) -> NodeOverview {
    NodeOverview {
        name: member.name.clone(),
        address: member.address,
        zone: member.zone.clone(),
        state: member.state,
        vitals,
    }
}
