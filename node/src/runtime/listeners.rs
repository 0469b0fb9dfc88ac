//! Opens a node's MQTT and HTTP listeners, and works out the addresses at which clients reach them.
//! In each function, `public` is the address at which native clients reach the node.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;

use tidings_gateway::net::{OriginGuard, Sockets, TlsKeys};
use tidings_protocol::access::ListenerKind;
use tidings_protocol::memory::MemoryBudget;
use tidings_protocol::{Address, Limits, TransportChoice};
use tidings_transport::{find_port, resolve_to_listen};

use crate::data_dir::{Error, ListenerConfig};

/// A function for `map_err` that says that `address` cannot be listened on.
pub fn cannot_listen(address: &Address) -> impl FnOnce(io::Error) -> Error {
    |error| Error::Listen { address: address.clone(), error }
}

/// Checks that a node could listen on `address`, and returns it with a free port in place of port 0.
pub fn check_listen(address: &Address, transport: TransportChoice) -> Result<Address, Error> {
    let found = resolve_to_listen(address).and_then(|resolved| find_port(resolved, transport));
    Ok(address.with_port(found.map_err(cannot_listen(address))?.port()))
}

/// Binds every listener in `config`. `hosts` are the names that they answer to.
pub fn open_listeners(
    config: &ListenerConfig,
    hosts: Vec<String>,
    keys: TlsKeys,
    limits: &Limits,
    memory: &MemoryBudget,
) -> Result<Sockets, Error> {
    let mut resolved = BTreeMap::new();
    for (&kind, address) in &config.addresses {
        resolved.insert(kind, resolve_to_listen(address).map_err(cannot_listen(address))?);
    }
    let allowed = OriginGuard { hosts, origins: config.origins.clone() };
    Sockets::listen(&resolved, keys, allowed, config.proxies.clone(), limits, memory)
        .map_err(|(address, error)| Error::Listen { address: address.into(), error })
}

/// The address at which clients reach each listener. One that is bound to all interfaces is reached at the
/// node's public host.
pub fn public_addresses(
    config: &ListenerConfig,
    public: &Address,
    sockets: &Sockets,
) -> BTreeMap<ListenerKind, Address> {
    let of_listener = |(&kind, bound): (&ListenerKind, &SocketAddr)| {
        let given = &config.addresses[&kind];
        (kind, if given.is_unspecified() { public } else { given }.with_port(bound.port()))
    };
    sockets.addresses.iter().map(of_listener).collect()
}

/// The URL of the dashboard, by HTTPS if the node has that. `None` if the node has no HTTP listener.
pub fn dashboard_url(
    config: &ListenerConfig,
    listeners: &BTreeMap<ListenerKind, Address>,
) -> Option<String> {
    let (kind, address) = [ListenerKind::Https, ListenerKind::Http]
        .iter()
        .find_map(|kind| listeners.get_key_value(kind))?;
    let scheme = kind.name();
    Some(match config.hosts.first() {
        // A host name is preferred to the address, unless the listener is local to this machine.
        Some(host) if !host.contains(':') && !address.is_loopback() => {
            format!("{scheme}://{host}:{}/", address.port())
        }
        _ => format!("{scheme}://{address}/"),
    })
}
