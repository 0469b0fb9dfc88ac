//! A node's settings for its gateway.

use std::collections::BTreeMap;
use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use tidings_protocol::Address;
use tidings_protocol::access::ListenerKind;
use tidings_protocol::wire::Subscribe;

/// The `[gateway]` table of a node's configuration file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct GatewaySettings {
    /// The Receive Maximum in the CONNACK: how many QoS 1 and 2 messages an MQTT 5 client may have in flight.
    pub receive_maximum: u16,
    /// The longest Keep Alive that an MQTT 5 client may have, which a client that asks for none also gets.
    /// `None` leaves the choice to the client.
    #[serde(with = "humantime_serde")]
    pub keep_alive: Option<Duration>,
    /// How many bytes of samples of each priority may wait in memory for a slow client. The rest stay on
    /// disk until the client catches up.
    pub window: ByteSize,
}

impl Default for GatewaySettings {
    fn default() -> Self {
        Self { receive_maximum: 1024, keep_alive: None, window: ByteSize::mib(4) }
    }
}

impl GatewaySettings {
    /// Checks each setting's range. The error names the setting that is wrong.
    pub fn validate(&self) -> Result<(), String> {
        let is_seconds =
            |span: Duration| span.subsec_nanos() == 0 && (1..=65_535).contains(&span.as_secs());
        if self.receive_maximum == 0 {
            return Err("gateway.receive-maximum must be from 1 to 65535".into());
        }
        if !self.keep_alive.is_none_or(is_seconds) {
            return Err("gateway.keep-alive must be whole seconds, from 1s to 65535s".into());
        }
        if !(1..=Subscribe::MAX_WINDOW_BYTES.into()).contains(&self.window.0) {
            return Err("gateway.window must be from 1B to 256MiB".into());
        }
        Ok(())
    }
}

/// The configuration that a [`Gateway`](crate::Gateway) starts with.
#[derive(Clone, Debug, Default)]
pub struct GatewayConfig {
    /// The operator's settings. Their `window` also applies to HTTP event streams.
    pub mqtt: GatewaySettings,
    /// The public address of each of this node's listeners, to which other nodes may redirect clients.
    pub listeners: BTreeMap<ListenerKind, Address>,
}
