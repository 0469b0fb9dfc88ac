//! Internal to Tidings: the MQTT and HTTP front ends of a node.
//!
//! [`Gateway`] does no I/O. It translates socket events into the requests that a native client would
//! send, and reads its broker's responses with the client library's own state machines, so it has no
//! delivery logic of its own. [`net`] gives it real sockets, and the simulator gives it simulated ones.

mod config;
mod context;
mod endpoint;
mod gateway;
mod http;
mod http_dispatch;
mod mqtt;
pub mod net;
mod output;
mod request;
mod socket;
mod takeover;
mod timers;

pub use config::{GatewayConfig, GatewaySettings};
pub use gateway::{Gateway, TurnInputs};
pub use mqtt::SavedSubscriptions;
pub use request::{Request, SignIn, StreamKey};
pub use socket::{
    ContentHead, HttpRequest, KeyedHeaders, ReadRoute, Rejection, Reply, SocketAction, SocketEvent,
    SocketId, WriteRoute,
};
