//! MQTT 5 and 3.1.1. References such as MQTT-3.1.0-1 are to the OASIS standard for MQTT 5.
//!
//! The gateway has a [`Connection`] for each socket. After the CONNECT, the connection opens its MQTT
//! session in the session's home lane through `session_lease`, and from then on passes packets to `session`.

mod connect;
mod connection;
mod disconnect;
mod keep_alive;
mod keyed;
mod message;
mod packet;
mod session;
mod session_lease;

pub use self::connection::Connection;
pub use self::session::SavedSubscriptions;
