//! The ids, keys and secrets of simulated nodes. Each follows from the node's index alone.

use tidings_auth::NodeKey;
use tidings_protocol::NodeId;
use tidings_protocol::access::NodeClaim;

use crate::world::scheduler::HostId;

/// The id that a node has if it is a founder. A node that joins later is given its id then.
pub fn founder_id(node: HostId) -> NodeId {
    NodeId(node as u32 + 1)
}

/// The secret in the node's join token, which the operator and the node both know.
pub fn join_secret_of(node: HostId) -> u128 {
    node as u128
}

/// The node's own key, before any other node has endorsed it.
pub fn key_of(node: HostId) -> NodeKey {
    NodeKey::from_seed([node as u8; 32])
}

/// What the certificate of the node with this id and key proves to its peers.
pub fn claim_of(id: NodeId, key: &NodeKey) -> NodeClaim {
    NodeClaim { id, key: key.public(), endorsers: key.endorsers(), has_format_1_key: false }
}
