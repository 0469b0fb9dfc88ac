//! Works out a node's settings at each start, from its configuration and what it saved last time.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use tidings_auth::JoinToken;
use tidings_gateway::GatewayConfig;
use tidings_node::runtime::{Identity, RuntimeSettings};
use tidings_protocol::Member;

use crate::config::{DEFAULT_PORT, NodeConfig};

/// Where a node listens if neither its configuration nor its last start says.
pub const DEFAULT_LISTEN: SocketAddr =
    SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), DEFAULT_PORT);

/// The settings for this start. What `config` leaves out is as at the last start, unless there is a
/// config file: a key that is deleted from that file goes back to its default.
///
/// Fails if the configuration would change something that is fixed. `member` is the node's own entry
/// in `identity`'s map.
pub fn resolve_settings(
    identity: &Identity,
    member: &Member,
    config: &NodeConfig,
    config_file: Option<PathBuf>,
    token: Option<&JoinToken>,
) -> Result<RuntimeSettings, String> {
    check_fixed_settings(identity, member, config, token)?;
    let remembers = config_file.is_none();
    let (listen, advertise) = resolve_addresses(identity, member, config, remembers)?;
    let (last_zone, last_roles, last_listeners) = if remembers {
        (member.zone.clone(), member.roles, identity.listeners.clone())
    } else {
        Default::default()
    };
    let zone = config.zone.clone().or(last_zone);
    let listeners = config.listeners(&last_listeners)?;
    if listeners != config.listeners(&identity.listeners)?
        || zone.is_none() && member.zone.is_some()
    {
        tracing::warn!(
            "listeners, keys or a zone of the last start are in neither the config file nor the flags, so they are off"
        );
    }
    Ok(RuntimeSettings {
        listen,
        advertise,
        config_file,
        zone,
        roles: config.roles().unwrap_or(last_roles),
        limits: config.limits,
        timing: config.failover,
        history: config.history,
        listeners,
        gateway: GatewayConfig { mqtt: config.gateway, listeners: Default::default() },
        guest: config.guest(),
        certificate_lifetime: config.keys.lifetime(),
    })
}

/// Fails if the token or configuration names a cluster, authority, node name or number of lanes other than
/// the node's own, since those are fixed at its first start.
fn check_fixed_settings(
    identity: &Identity,
    member: &Member,
    config: &NodeConfig,
    token: Option<&JoinToken>,
) -> Result<(), String> {
    if let Some(token) = token
        && !token.is_for(identity.cluster_identity.cluster, &identity.authority.certificate)
    {
        return Err("the node here belongs to another cluster than the token; to join, use an empty directory".into());
    }
    if config.keys.has_other_authority_than(&identity.authority) {
        return Err("the cluster was founded under another authority, which is final".into());
    }
    if config.name.as_ref().is_some_and(|name| *name != member.name) {
        return Err(format!("the node here is named {}, and cannot be renamed", member.name));
    }
    let lanes = identity.cluster_identity.lanes;
    if config.lanes.is_some_and(|wanted| wanted != lanes) {
        return Err(format!("the cluster was founded with {lanes} lanes, which is final"));
    }
    Ok(())
}

/// The address to listen on, and the one to advertise if that differs. Only a cluster's sole node
/// may move. `remembers` says whether settings that are left out are as at the last start.
fn resolve_addresses(
    identity: &Identity,
    member: &Member,
    config: &NodeConfig,
    remembers: bool,
) -> Result<(SocketAddr, Option<SocketAddr>), String> {
    let has_peers = identity.map.members.len() != 1;
    // Other nodes know this node by its address, so with peers it is kept even under a config file.
    let keeps_address = has_peers || remembers && config.listen.is_none();
    let listen = match config.listen {
        Some(listen) if listen.port() == 0 && has_peers => {
            SocketAddr::new(listen.ip(), identity.listen.port())
        }
        Some(listen) => SocketAddr::new(listen.ip(), listen.port()),
        None if keeps_address => identity.listen,
        None => DEFAULT_LISTEN,
    };
    let last_advertise = if keeps_address { identity.advertise } else { None };
    let advertise = config.advertise.or(last_advertise);
    if has_peers && advertise.unwrap_or(listen) != member.address {
        return Err(format!(
            "the other nodes know this one as {}, so it cannot move; remove it from the cluster, and join again from an empty directory",
            member.address
        ));
    }
    Ok((listen, advertise))
}
