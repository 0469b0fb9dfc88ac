//! Owns the addresses of the other nodes' MQTT and HTTP listeners, so that the gateway can redirect
//! its clients when this broker cannot serve them.

use std::collections::BTreeMap;

use tidings_broker::IoContext;
use tidings_protocol::access::ListenerKind;
use tidings_protocol::{Address, NodeId};

use crate::node_io::NodeIo;

/// The listeners that each peer announced in its present peer session.
#[derive(Default)]
pub struct PeerListeners(BTreeMap<NodeId, BTreeMap<ListenerKind, Address>>);

impl PeerListeners {
    pub fn insert(&mut self, peer: NodeId, listeners: BTreeMap<ListenerKind, Address>) {
        self.0.insert(peer, listeners);
    }

    pub fn remove(&mut self, peer: NodeId) {
        self.0.remove(&peer);
    }

    /// The listeners of the other serving brokers. Another zone's listener is included only if this
    /// zone has none of that kind.
    pub fn alternatives(&self, io: &NodeIo) -> Vec<(ListenerKind, Address)> {
        let map = io.map();
        let serving = io.mesh.liveness().trusted().filter(|(_, heartbeat)| heartbeat.is_serving);
        let brokers = serving.filter_map(|(id, _)| map.member(id));
        let mut listeners = Vec::new();
        for broker in brokers.filter(|broker| broker.takes_clients()) {
            let is_near = broker.zone.as_deref() == map.zone(io.me());
            for (&kind, address) in self.0.get(&broker.id).into_iter().flatten() {
                listeners.push((is_near, kind, address));
            }
        }
        let has_near =
            |wanted| listeners.iter().any(|&(is_near, kind, _)| is_near && kind == wanted);
        let best = listeners.iter().filter(|&&(is_near, kind, _)| is_near || !has_near(kind));
        best.map(|&(_, kind, address)| (kind, address.clone())).collect()
    }
}
