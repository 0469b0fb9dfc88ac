//! Internal to Tidings: links by QUIC and by TCP, TLS settings, and the real clock.
//!
//! A *link* is one authenticated connection between a client and a node, or between two nodes. A
//! [`Network`] carries out a core's actions on links and gives it their events, and knows nothing
//! of what the bytes mean.

mod address;
mod clock;
mod close_reason;
mod dial;
mod network;
mod open_files;
mod proxy_header;
mod quic;
mod tcp;
mod tls;
mod transports;
mod turn_queues;
mod verifiers;

pub use address::{bind_tcp, find_port, resolve_to_listen, transport_from_environment};
pub use clock::Clock;
pub use close_reason::{log_refused_handshake, tls_problem};
pub use ipnet::IpNet;
pub use network::Network;
pub use open_files::{max_connections, reserve_connection};
pub use proxy_header::{ProxyHeader, is_proxy};
pub use tls::{SharedTls, TlsSettings, tls_for_gateway};
