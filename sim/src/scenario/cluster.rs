//! A scenario's tables for the cluster: the nodes' configuration, their speed, and the network.

use serde::{Deserialize, Serialize};
use tidings_node::{CPU_COST_PER_ENTRY, CPU_COST_PER_TURN, HistoryConfig, Timing};
use tidings_protocol::Limits;

use super::span::Span;

/// The `[node]` table: the keys of a node's configuration that bear on its behaviour.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NodeSettings {
    /// How many lanes the cluster is founded with.
    pub lanes: u8,
    /// The limits on sizes, counts and memory, as in `serve --config`.
    pub limits: Limits,
    /// The timing of heartbeats, suspicion and elections, as in `serve --config`.
    pub failover: Timing,
    /// How long and how much history is kept, as in `serve --config`.
    pub history: HistoryConfig,
}

impl Default for NodeSettings {
    fn default() -> Self {
        Self {
            lanes: 6,
            limits: Limits::default(),
            failover: Timing::default(),
            history: HistoryConfig::default(),
        }
    }
}

/// The `[network]` table, which applies to every path that no [`Link`] describes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Network {
    /// The one-way delay.
    pub delay: Span,
    /// The largest random addition to the delay.
    pub jitter: Span,
    /// The chance that a write must be sent again.
    pub loss: f64,
    /// Whether a firewall drops UDP, so that native connections fall back to TCP.
    pub udp_blocked: bool,
}

impl Default for Network {
    fn default() -> Self {
        Self { delay: Span::micros(100), jitter: Span::micros(50), loss: 0.0, udp_blocked: false }
    }
}

/// A `[[link]]` table: the path between two zones. Keys left out come from [`Network`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Link {
    /// The two zones, in either order.
    pub between: [String; 2],
    /// The one-way delay.
    pub delay: Option<Span>,
    /// The largest random addition to the delay.
    pub jitter: Option<Span>,
    /// The chance that a write must be sent again.
    pub loss: Option<f64>,
    /// Whether a firewall drops UDP, so that native connections fall back to TCP.
    pub udp_blocked: Option<bool>,
}

/// The `[machine]` table: how much simulated time a node's disk and processor take.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Machine {
    /// The mean time of one disk sync. Reads and maintenance tasks take time in proportion.
    pub sync: Span,
    /// Processor time for each message that a node receives or sends.
    pub message: Span,
    /// Processor time for each connection that opens.
    pub handshake: Span,
    /// Processor time for applying one log entry. Matching takes as long as the broker itself estimates.
    pub apply: Span,
    /// How many log entries' worth of work a node does in one turn, before it reads its links
    /// again.
    pub slice: u32,
    /// The nodes' wall clocks are spread evenly over this span.
    pub clock_skew: Span,
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            sync: Span::millis(1),
            message: Span::micros(5),
            handshake: Span::micros(500),
            apply: Span::micros(1),
            slice: (CPU_COST_PER_TURN / CPU_COST_PER_ENTRY) as u32,
            clock_skew: Span::default(),
        }
    }
}
