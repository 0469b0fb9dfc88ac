//! A node's clients: signing them in, telling them the broker's status, and spreading them between
//! brokers. Native clients have QUIC links, and MQTT and HTTP clients come through the gateway.
//!
//! [`Clients`] is the front end that the rest of the node uses. What clients ask of the broker is
//! routed by the `requests` module.

mod balancer;
mod connections;
mod frontend;
mod mqtt_sessions;
mod peer_listeners;
mod roots;
mod status;
mod status_broadcast;

pub use self::frontend::Clients;
pub use self::mqtt_sessions::review_mqtt_sessions;
