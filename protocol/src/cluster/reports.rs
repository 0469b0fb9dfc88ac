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
use crate::access::{Protocol, Role, User};
use crate::{AuthorityId, Timestamp, Transport};

/// A status with no responses in it yet.
pub fn empty_status(cluster: String, feature_level: u8, reported_by: String) -> ClusterStatus {
    ClusterStatus {
        cluster,
        feature_level,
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
        address: member.address.clone(),
        client_address: member.address_for_clients().clone(),
        key: member.key,
        links: Default::default(),
        feature_levels: build.as_ref().map(|build| build.feature_levels),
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

/// The administrator in a member's own `context.toml`, as it is listed among the users.
pub fn node_administrator(member: &Member) -> User {
    let name = format!("{}{}", super::NODE_ADMINISTRATOR_PREFIX, member.name);
    User { name, role: Role::Administrator, ..User::default() }
}

/// A client as it is listed. `since` is when it connected.
pub fn client_info(
    [id, user, broker]: [&str; 3],
    (protocol, transport, address): (Protocol, Transport, SocketAddr),
    authority: Option<AuthorityId>,
    since: Timestamp,
    subscriptions: u32,
) -> ClientInfo {
    ClientInfo {
        id: id.into(),
        user: user.into(),
        protocol,
        transport,
        authority: authority.map(|id| id.to_string()),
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
        address: member.address.clone(),
        zone: member.zone.clone(),
        state: member.state,
        vitals,
    }
}
