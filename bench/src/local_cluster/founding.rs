//! Picks the ports of a new local cluster, and writes its nodes' directories.

use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use tidings_node::runtime::{DEFAULT_PORT, Directory, Founding, Identity};
use tidings_protocol::{Member, NodeId};

const DEFAULT_MQTT_PORT: u16 = 1883;
const DEFAULT_HTTP_PORT: u16 = 7480;
/// Free ports are drawn from below the system's ephemeral range, so that no outgoing connection takes one.
const DRAWN_PORTS: Range<u16> = 10_000..31_900;
/// A node takes this many drawn ports in a row: its own, then one for MQTT and one for HTTP.
const PORTS_PER_NODE: u16 = 3;

/// A node's TCP addresses for MQTT and for HTTP. They follow from the node's own address, so they
/// are the same at every start.
pub fn gateway_addresses(address: SocketAddr) -> [SocketAddr; 2] {
    let ports = match address.port().checked_sub(DEFAULT_PORT) {
        Some(offset) if offset < 100 => [DEFAULT_MQTT_PORT + offset, DEFAULT_HTTP_PORT + offset],
        _ => [address.port() + 1, address.port() + 2],
    };
    ports.map(|port| SocketAddr::new(address.ip(), port))
}

/// Keeps every local cluster on this host from drawing a node's ports, also before the node has bound
/// them and while it is down. It holds the UDP port after the node's own, which the node does not use.
#[derive(Debug)]
pub struct PortClaim {
    _socket: UdpSocket,
}

impl PortClaim {
    /// Claims the ports of the node at `address`. `None` if they are claimed already, or are not among
    /// those that are drawn.
    pub fn of(address: SocketAddr) -> Option<Self> {
        let port = Some(address.port()).filter(|port| DRAWN_PORTS.contains(port))?;
        Some(Self { _socket: UdpSocket::bind((address.ip(), port + 1)).ok()? })
    }
}

/// Writes the directory of each founding node within `dir`, and returns the first node's identity. With
/// `any_port` the nodes get free ports at random, instead of those from `DEFAULT_PORT` up. The claims to
/// such ports are returned too, and must be kept while the cluster is in use. The key of the cluster's
/// root is not kept.
pub fn found_cluster(
    dir: &Path,
    nodes: u8,
    lanes: u8,
    any_port: bool,
) -> Result<(Identity, Vec<PortClaim>)> {
    let mut claims = Vec::new();
    let mut members = Vec::new();
    for number in 1..=nodes {
        let address = if any_port {
            let (address, claim) = draw_free_ports()?;
            claims.push(claim);
            address
        } else {
            let address = loopback(DEFAULT_PORT + u16::from(number - 1));
            check_ports(address).map_err(|problem| anyhow!("{problem}; try --any-port"))?;
            address
        };
        members.push(Member::new(NodeId(number.into()), format!("n{number}"), address.into()));
    }
    let (mut identities, _root) = Identity::found_cluster(members, lanes, Founding::NewRoot);
    // The first node is written last, since its directory is the sign that the cluster exists.
    for identity in identities.iter().rev() {
        Directory::lock(&dir.join(identity.map.name(identity.id)))?.initialise(identity)?;
    }
    Ok((identities.remove(0), claims))
}

fn loopback(port: u16) -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], port))
}

/// Checks that a node's port is free for UDP and TCP, and so are the gateway ports that go with it.
fn check_ports(address: SocketAddr) -> Result<(), String> {
    UdpSocket::bind(address).map_err(|error| format!("port {}: {error}", address.port()))?;
    for own in gateway_addresses(address).into_iter().chain([address]) {
        TcpListener::bind(own).map_err(|error| format!("port {}: {error}", own.port()))?;
    }
    Ok(())
}

/// Claims the ports of a node at `address`, if they are free. The claim comes first, since the check takes
/// the ports for a moment, and so could fail the start of another cluster's node.
fn claim_if_free(address: SocketAddr) -> Option<PortClaim> {
    PortClaim::of(address).filter(|_| check_ports(address).is_ok())
}

/// Draws the address of a node whose ports are all free, and claims those.
fn draw_free_ports() -> Result<(SocketAddr, PortClaim)> {
    let choices = DRAWN_PORTS.len() as u64 / u64::from(PORTS_PER_NODE);
    for _ in 0..100 {
        let choice = (tidings_auth::random() as u64 % choices) as u16;
        let address = loopback(DRAWN_PORTS.start + PORTS_PER_NODE * choice);
        if let Some(claim) = claim_if_free(address) {
            return Ok((address, claim));
        }
    }
    bail!("no free port was found")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_clusters_ports_are_free_for_its_nodes_and_cannot_be_drawn_again() {
        let dir = tempfile::TempDir::new().unwrap();
        let (identity, _claims) = found_cluster(dir.path(), 1, 1, true).unwrap();
        let address = identity.listen.socket_addr().unwrap();
        assert_eq!(check_ports(address), Ok(()));
        assert!(claim_if_free(address).is_none());
    }
}
