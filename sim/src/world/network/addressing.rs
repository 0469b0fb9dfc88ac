//! Where simulated hosts are, by name and by IP address, and how a link shows its protocol.

use std::net::{IpAddr, SocketAddr};

use tidings_protocol::Address;
use tidings_protocol::wire::LinkId;

use crate::scenario::Scenario;
use crate::world::scheduler::HostId;

/// The bit that is set in the number of an accepted link that an MQTT client has dialled.
pub const MQTT_LINK: u64 = 1 << 31;
/// The bit that is set in the number of an accepted link that an HTTP client has dialled.
pub const HTTP_LINK: u64 = 1 << 32;

/// Whether this is a node's end of a client's link, with one of `protocol_bits` (`MQTT_LINK`, `HTTP_LINK`)
/// set.
pub fn is_accepted_from(link: LinkId, protocol_bits: u64) -> bool {
    matches!(link, LinkId::Accepted(number) if number & protocol_bits != 0)
}

const FIRST_PORT: u16 = 7400;

/// The IP address that the host has until it first moves. It exists only in the simulation.
pub fn first_address_of(host: HostId) -> SocketAddr {
    address_after(host, 0)
}

/// The port tells which host an address belongs to, and the IP address how often that host has moved.
fn address_after(host: HostId, moves: u16) -> SocketAddr {
    let [high, low] = moves.to_be_bytes();
    ([127, high, low, 1], FIRST_PORT + host as u16).into()
}

/// The node's host name, which follows the node when it moves.
pub fn name_of(node: HostId) -> Address {
    let text = format!("n{}.tidings.test:{}", node + 1, first_address_of(node).port());
    text.parse().expect("that is a host name with a port")
}

/// The present address of every host.
pub struct Addresses {
    /// How often each node has moved. Clients never do.
    moves: Vec<u16>,
    has_host_names: bool,
    needs_peers: bool,
}

impl Addresses {
    /// The addresses before any node has moved.
    pub fn new(scenario: &Scenario) -> Self {
        Self {
            moves: vec![0; scenario.nodes],
            has_host_names: scenario.host_names,
            needs_peers: !scenario.host_names && scenario.moves_away_from(0..scenario.nodes),
        }
    }

    /// Gives the node a new IP address. Nothing answers at the old one ever again.
    pub fn move_node(&mut self, node: HostId) {
        self.moves[node] += 1;
    }

    pub fn ip_of(&self, host: HostId) -> SocketAddr {
        address_after(host, self.moves.get(host).copied().unwrap_or(0))
    }

    /// What the node tells the cluster that its address is.
    pub fn advertised_by(&self, node: HostId) -> Address {
        if self.has_host_names { name_of(node) } else { self.ip_of(node).into() }
    }

    /// Every node but `node`, with its advertised address.
    pub fn others(&self, node: HostId) -> impl Iterator<Item = (HostId, Address)> {
        let others = (0..self.moves.len()).filter(move |&other| other != node);
        others.map(|other| (other, self.advertised_by(other)))
    }

    /// The `--peer` flags that the node starts with. It has some only if it has moved, and no node can be
    /// relied on to stay where the map says.
    pub fn peers_of(&self, node: HostId) -> Vec<Address> {
        if !self.needs_peers || self.moves[node] == 0 {
            return Vec::new();
        }
        self.others(node).map(|(_, address)| address).collect()
    }

    /// The node that has or had this address, and the IP address that a dial goes to.
    pub fn resolve(&self, address: &Address) -> (HostId, IpAddr) {
        let node = (address.port() - FIRST_PORT).into();
        (node, address.socket_addr().unwrap_or_else(|| self.ip_of(node)).ip())
    }
}
