//! The DNS names that Tidings itself uses in certificates and handshakes, all under `.tidings`.
//!
//! | Name | Use |
//! | --- | --- |
//! | `node.tidings` | In every broker's certificate, so that a client may dial it by any address. |
//! | `ID.node.tidings`, `CLUSTER.cluster.tidings` | In a broker's certificate, to say which one it is. |
//! | `peer.tidings` | The server name that one node asks another for. |
//! | `administrator.tidings`, `SERIAL.user.tidings` | The role in a certificate that format 1 issued. |

use tidings_protocol::{ClusterId, NodeId};

/// A name that every broker's certificate from the cluster's own authority has.
pub const ANY_NODE: &str = "node.tidings";
/// Whoever asks for this server name is shown the node's own key, and not its certificate for clients.
pub const PEER: &str = "peer.tidings";
pub const FORMAT_1_ADMINISTRATOR: &str = "administrator.tidings";
const FORMAT_1_USER_SUFFIX: &str = ".user.tidings";
const CLUSTER_SUFFIX: &str = ".cluster.tidings";

/// The names in a broker's certificate. The first is also its common name.
pub fn of_broker(cluster: ClusterId, id: NodeId) -> Vec<String> {
    vec![format!("{id}.{ANY_NODE}"), ANY_NODE.to_owned(), format!("{cluster}{CLUSTER_SUFFIX}")]
}

/// Whether a host name is one of those that Tidings keeps for itself.
pub fn is_reserved(host: &str) -> bool {
    host.to_ascii_lowercase().ends_with(".tidings")
}

/// The serial in `SERIAL.user.tidings`. `None` for any other name.
pub fn parse_format_1_user(name: &str) -> Option<u64> {
    u64::from_str_radix(name.strip_suffix(FORMAT_1_USER_SUFFIX)?, 16).ok()
}

/// The cluster's id in the first of the names that has the cluster suffix.
pub fn find_cluster<'a>(mut names: impl Iterator<Item = &'a str>) -> Option<ClusterId> {
    let id = names.find_map(|name| name.strip_suffix(CLUSTER_SUFFIX))?;
    u32::from_str_radix(id, 16).ok().map(ClusterId)
}
