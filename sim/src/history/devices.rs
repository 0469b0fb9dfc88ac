//! The records of what MQTT clients, called devices, did and saw. Their times count from the start of the
//! run, so unlike other records they include the warm-up before publishing begins.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::scenario::MqttClientSpec;

/// The payload of an MQTT message, as JSON. The first number is the sender's index among the
/// devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum MqttPayload {
    /// An ordinary message, with its index in the sender's [`DeviceLog::sent`].
    Message(usize, usize),
    /// A will, with its connection's index in the sender's [`DeviceLog::connections`].
    Will(usize, usize),
}

/// A message that a device published.
#[derive(Clone, Copy, Debug)]
pub struct SentMessage {
    /// When the device first sent the message.
    pub at: Duration,
    /// Whether the broker accepted the message. `None` until the broker has responded.
    pub is_stored: Option<bool>,
    /// How many PUBLISH packets carried the message.
    pub transmissions: u32,
    /// When the last of those packets was sent.
    pub last_at: Duration,
}

/// A message that a device received.
#[derive(Clone, Copy, Debug)]
pub struct ReceivedMessage {
    /// The payload, which identifies the message.
    pub payload: MqttPayload,
    /// The index of the connection on which the message came.
    pub connection: usize,
}

/// One attempt of a device to connect, and what became of it.
#[derive(Clone, Copy, Debug, Default)]
pub struct MqttConnection {
    /// Whether a broker sent a successful CONNACK.
    pub was_accepted: bool,
    /// Whether the device sent DISCONNECT, which cancels its will.
    pub sent_disconnect: bool,
    /// When the device abandoned the connection, or saw it close.
    pub ended_at: Option<Duration>,
    /// When the device dialled.
    pub began_at: Duration,
}

/// Everything that one MQTT client did and saw.
#[derive(Debug, Default)]
pub struct DeviceLog {
    /// The device's table in the scenario.
    pub spec: MqttClientSpec,
    /// When the first SUBACK came.
    pub subscribed_at: Option<Duration>,
    /// The device's own messages, in the order published.
    pub sent: Vec<SentMessage>,
    /// The messages from all devices, in order of arrival.
    pub received: Vec<ReceivedMessage>,
    /// The device's connections, oldest first.
    pub connections: Vec<MqttConnection>,
    /// Descriptions of what a broker did that the MQTT standard forbids.
    pub protocol_errors: Vec<String>,
}
