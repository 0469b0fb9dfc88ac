//! The state machine behind one open socket. The gateway calls it, and it dispatches by protocol.

use tidings_protocol::wire::Refusal;

use crate::http::{ControlCall, EventStream, ReadCall};
use crate::mqtt::Connection;

/// An MQTT connection, or an HTTP request that outlasts the turn in which it is served.
pub enum Endpoint {
    Mqtt(Box<Connection>),
    EventStream(Box<EventStream>),
    Read(Box<ReadCall>),
    Control(ControlCall),
}

impl Endpoint {
    /// Whether the endpoint counts as a connected client, which a one-off request does not.
    pub fn is_client(&self) -> bool {
        !matches!(self, Self::Read(_) | Self::Control(_))
    }

    /// About how much memory waits to be written to the client.
    pub fn unsent_bytes(&self) -> usize {
        match self {
            Self::Mqtt(connection) => connection.unsent_bytes(),
            Self::EventStream(stream) => stream.unsent_bytes(),
            Self::Read(call) => call.unsent_bytes(),
            Self::Control(_) => 0,
        }
    }

    /// Notes that the driver has written `bytes` more of the output, which makes room for further samples.
    pub fn handle_written(&mut self, bytes: usize) {
        match self {
            Self::Mqtt(connection) => connection.handle_written(bytes),
            Self::EventStream(stream) => stream.handle_written(bytes),
            Self::Read(call) => call.handle_written(bytes),
            Self::Control(_) => {}
        }
    }

    pub fn handle_closed(&mut self) {
        match self {
            Self::Mqtt(connection) => connection.handle_closed(),
            Self::EventStream(stream) => stream.handle_closed(),
            Self::Read(call) => call.handle_closed(),
            Self::Control(call) => call.handle_closed(),
        }
    }

    /// Makes the endpoint end when it is next advanced, because the node has refused its sign-in or has
    /// since withdrawn its access. A control request ignores this.
    pub fn handle_refused(&mut self, refusal: Refusal) {
        match self {
            Self::Mqtt(connection) => connection.handle_refused(refusal),
            Self::EventStream(stream) => stream.handle_refused(refusal),
            Self::Read(call) => call.handle_refused(refusal),
            Self::Control(_) => {}
        }
    }
}
