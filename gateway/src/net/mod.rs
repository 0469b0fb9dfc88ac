//! The gateway's real socket driver: TCP and TLS listeners for MQTT and for HTTP.
//!
//! The sockets have a thread of their own, so that handshakes and system calls hold up no heartbeat. The
//! node's thread talks to that thread through [`Sockets`].

mod acceptor;
mod connection_info;
mod dashboard;
mod errors;
mod http_server;
mod keyed_routes;
mod login;
mod origin_guard;
mod replies;
mod router_state;
mod socket_handle;
mod sockets;
mod tls_keys;
mod uploads;
mod websocket;

pub use tidings_protocol::access::ListenerKind;
pub use tidings_transport::max_connections;

pub use self::origin_guard::OriginGuard;
pub use self::sockets::Sockets;
pub use self::tls_keys::TlsKeys;
