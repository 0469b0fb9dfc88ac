//! Picks the ports of a new local cluster, and writes its nodes' directories.

use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use tidings_node::runtime::{DEFAULT_PORT, Directory, Founding, Identity};
use tidings_protocol::{Member, NodeId};

const DEFAULT_MQTT_PORT: u16 = 1883;
const DEFAULT_HTTP_PORT: u16 = 7480;

/// A node's TCP addresses for MQTT and for HTTP. They follow from the node's own address, so they
/// are the same at every start.
pub fn gateway_addresses(address: SocketAddr) -> [SocketAddr; 2] {
    let ports = match address.port().checked_sub(DEFAULT_PORT) {
        Some(offset) if offset < 100 => [DEFAULT_MQTT_PORT + offset, DEFAULT_HTTP_PORT + offset],
        _ => [address.port() + 1, address.port() + 2],
    };
    ports.map(|port| SocketAddr::new(address.ip(), port))
}

/// The sockets that hold a node's ports while those of the other nodes are chosen.
struct Reservation {
    address: SocketAddr,
    _udp: UdpSocket,
    _tcp: Vec<TcpListener>,
}

/// Writes the directory of each founding node within `dir`, and returns the first node's identity. With
/// `any_port` the nodes get free ports at random, instead of those from `DEFAULT_PORT` up. The key of
/// the cluster's root is not kept.
pub fn found_cluster(dir: &Path, nodes: u8, lanes: u8, any_port: bool) -> Result<Identity> {
    // The sockets stay open to the end, so that no two nodes are given the same port.
    let mut reservations = Vec::new();
    for offset in 0..u16::from(nodes) {
        reservations.push(if any_port {
            reserve_free_port()?
        } else {
            reserve_port(DEFAULT_PORT + offset)
                .map_err(|problem| anyhow!("{problem}; try --any-port"))?
        });
    }
    let mut members = Vec::new();
    for (reservation, number) in reservations.iter().zip(1..) {
        members.push(Member::new(NodeId(number), format!("n{number}"), reservation.address.into()));
    }
    let (mut identities, _root) = Identity::found_cluster(members, lanes, Founding::NewRoot);
    // The first node is written last, since its directory is the sign that the cluster exists.
    for identity in identities.iter().rev() {
        Directory::lock(&dir.join(identity.map.name(identity.id)))?.initialise(identity)?;
    }
    Ok(identities.remove(0))
}

/// Binds a node's port for UDP and TCP, and the gateway ports that go with it.
fn reserve_port(port: u16) -> Result<Reservation, String> {
    let address = SocketAddr::from(([127, 0, 0, 1], port));
    let udp = UdpSocket::bind(address).map_err(|error| format!("port {port}: {error}"))?;
    let mut tcp = Vec::new();
    for own in gateway_addresses(address).into_iter().chain([address]) {
        tcp.push(TcpListener::bind(own).map_err(|error| format!("port {}: {error}", own.port()))?);
    }
    Ok(Reservation { address, _udp: udp, _tcp: tcp })
}

/// Picks a port below the system's ephemeral range, so that nothing takes it while its node is down.
fn reserve_free_port() -> Result<Reservation> {
    for _ in 0..100 {
        // Each node takes three ports in a row.
        let port = 10_000 + 3 * (tidings_auth::random() % 7_300) as u16;
        if let Ok(reservation) = reserve_port(port) {
            return Ok(reservation);
        }
    }
    bail!("no free port was found")
}
