//! Works out a node's settings at each start, from its configuration and what it saved last time.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use tidings_auth::JoinToken;
use tidings_gateway::GatewayConfig;
use tidings_node::runtime::{Identity, RuntimeSettings};
use tidings_protocol::{Address, CurrentAuthority, Member};

use crate::config::{DEFAULT_PORT, NodeConfig, check_dialable};

/// Where a node listens if neither its configuration nor its last start says.
pub fn default_listen() -> Address {
    (Ipv4Addr::LOCALHOST, DEFAULT_PORT).into()
}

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
    warn_of_other_authority(identity, config);
    let remembers = config_file.is_none();
    let (listen, advertise) = resolve_addresses(identity, config, remembers)?;
    let (last_zone, last_roles, last_listeners, last_client_address) = if remembers {
        (
            member.zone.clone(),
            member.roles,
            identity.listeners.clone(),
            identity.advertise_client.clone(),
        )
    } else {
        Default::default()
    };
    let zone = config.zone.clone().or(last_zone);
    let advertise_client = config.advertise_client(last_client_address);
    if advertise_client != config.advertise_client(identity.advertise_client.clone()) {
        tracing::warn!(
            "the advertise-client of the last start is in neither the config file nor the flags, so it is off"
        );
    }
    let listeners = config.listeners(&last_listeners)?;
    if identity.map.authorities.current == CurrentAuthority::External
        && listeners.key_files.node.is_none()
    {
        return Err("the cluster has no authority of its own, so the node needs --node-certificate, --node-key and --node-authority".into());
    }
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
        advertise_client,
        peers: config.peer.clone().unwrap_or_default(),
        transport: config.transport.unwrap_or_default(),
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

/// Fails if the token or configuration names a cluster, node name or number of lanes other than
/// the node's own, since those are fixed at its first start.
fn check_fixed_settings(
    identity: &Identity,
    member: &Member,
    config: &NodeConfig,
    token: Option<&JoinToken>,
) -> Result<(), String> {
    if token.is_some_and(|token| token.cluster != identity.cluster_identity.cluster) {
        return Err("the node here belongs to another cluster than the token; to join, use an empty directory".into());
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

/// Warns if the configuration names an authority that the cluster does not have, as it may after a rotation.
fn warn_of_other_authority(identity: &Identity, config: &NodeConfig) {
    let roots = identity.map.authorities.roots(identity.format_1_authority.as_ref(), None);
    if let Some(path) = config.keys.authority_outside(&roots) {
        tracing::warn!(
            "{} is not an authority of this cluster, and is ignored; to move to it, see `tidings cluster rotate-authority`",
            path.display()
        );
    }
}

/// The address to listen on, and the one to advertise if that differs. `remembers` says whether settings
/// that are left out are as at the last start.
fn resolve_addresses(
    identity: &Identity,
    config: &NodeConfig,
    remembers: bool,
) -> Result<(Address, Option<Address>), String> {
    // Other nodes dial this one, so with peers it moves only when told to, even under a config file.
    let has_peers = identity.map.members.len() != 1;
    let listen = match &config.listen {
        Some(listen) if listen.port() == 0 && has_peers => listen.with_port(identity.listen.port()),
        Some(listen) => listen.clone(),
        None if has_peers || remembers => identity.listen.clone(),
        None => default_listen(),
    };
    // What was advertised for one address to listen on is taken not to lead to another.
    let keeps_advertise = if has_peers {
        listen == identity.listen || listen.is_unspecified()
    } else {
        remembers && (config.listen.is_none() || listen.is_unspecified())
    };
    let last_advertise = identity.advertise.clone().filter(|_| keeps_advertise);
    let advertise = config.advertise.clone().or(last_advertise);
    check_dialable(advertise.as_ref().unwrap_or(&listen))?;
    Ok((listen, advertise))
}
