//! A scenario's tables for the clients that use a gateway: MQTT devices and HTTP clients.
//!
//! Devices talk only to each other, on topics that no native client's pattern matches. HTTP clients
//! share their topics with the native clients.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::span::Span;

/// The protocol version that a [`MqttClientSpec`] speaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum MqttVersion {
    /// MQTT 3.1.1.
    #[serde(rename = "3.1.1")]
    V3,
    /// MQTT 5.
    #[default]
    #[serde(rename = "5")]
    V5,
}

/// An `[[mqtt]]` table. Each device has a persistent MQTT session and a will, publishes, and
/// subscribes to what all devices publish.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct MqttClientSpec {
    /// How many devices the table stands for.
    pub count: usize,
    /// The version that every connection uses.
    pub version: MqttVersion,
    /// The MQTT QoS, 1 or 2, for publishing and subscribing alike.
    pub qos: u8,
    /// The mean number of messages per second from each device.
    pub rate: f64,
    /// How many unacknowledged messages the device lets its broker send.
    pub receive_maximum: u16,
    /// The mean time after which the device moves to another broker, with or without a DISCONNECT.
    pub roams: Option<Span>,
    /// Whether the device only registers a will, and never reconnects once it has been accepted.
    pub once: bool,
}

impl Default for MqttClientSpec {
    fn default() -> Self {
        Self {
            count: 1,
            version: MqttVersion::V5,
            qos: 2,
            rate: 50.0,
            receive_maximum: 20,
            roams: None,
            once: false,
        }
    }
}

/// An `[[http]]` table. Each client posts one sample at a time, and reads an event stream from the
/// start of history, as a browser does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct HttpClient {
    /// How many clients the table stands for.
    pub count: usize,
    /// The most posts per second from each client.
    pub rate: f64,
    /// Each post's topic is drawn from these.
    pub topics: Vec<String>,
    /// The topic patterns of the event stream.
    pub patterns: Vec<String>,
    /// Whether the posted samples are retained.
    pub retain: bool,
}

impl HttpClient {
    /// A client abandons a request that receives nothing for this long. A quiet event stream
    /// therefore resumes again and again.
    pub const MAX_SILENCE: Duration = Duration::from_secs(2);
}

impl Default for HttpClient {
    fn default() -> Self {
        Self {
            count: 1,
            rate: 20.0,
            topics: vec!["samples".into()],
            patterns: vec!["#".into()],
            retain: false,
        }
    }
}
