//! The metrics that one node reports about itself, its lanes, its links and its subscribers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Activity, IndexSizes, KeyedTotals, Latencies, rfc3339};
use crate::Timestamp;
use crate::access::Protocol;
use crate::health::Condition;
use crate::model::{GapReason, SkipReason};

/// One node's metrics.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Vitals {
    /// The release that the node runs.
    pub release: String,
    /// The address of the node's dashboard, if it listens for HTTP.
    pub dashboard: Option<String>,
    /// Whether the node takes clients.
    pub serving: bool,
    /// Whether the node is serving and its replicas have caught up, as `/ready` says.
    pub ready: bool,
    /// What the node sees wrong.
    pub conditions: Vec<Condition>,
    /// The memory that the node holds for clients.
    pub memory_held_bytes: u64,
    /// The node's setting `limits.memory`.
    pub memory_limit_bytes: u64,
    /// The node's setting `history.keep`.
    pub keep_seconds: u64,
    /// The durable subscription, group or MQTT session that holds a quarter or more of the node's
    /// room for history, with about how many bytes it holds.
    pub largest_backlog: Option<(String, u64)>,
    /// Whether the node has measured every durable subscription and group whose home lane it leads,
    /// so that none is missing from `laggards`.
    pub lags_known: bool,
    /// The clients that have signed in, including those that keep the node on standby.
    pub connections: BTreeMap<Protocol, u32>,
    /// The clients that use the node, not counting those that keep it on standby.
    pub clients: u32,
    /// The subscriptions that the node serves.
    pub subscriptions: u64,
    /// The size of the node's logs.
    pub stored_bytes: u64,
    /// The node's setting `history.limit`.
    pub limit_bytes: Option<u64>,
    /// The free space on the node's disk.
    pub free_bytes: Option<u64>,
    /// Whether publishes are refused for want of room.
    pub full: bool,
    /// The time until the first expiry among the certificates that the node shows or relies on.
    pub certificate_remaining_seconds: Option<u64>,
    /// The node that this node believes to be the coordinator's leader.
    pub coordinator: Option<String>,
    /// The node's view of each lane, by lane number.
    pub lanes: Vec<LaneVitals>,
    /// The most that each lane's indexes may hold.
    #[serde(default)]
    pub index_limits: IndexSizes,
    /// The node's link to each other member.
    pub links: Vec<LinkVitals>,
    /// The furthest behind of the node's subscribers, and of the durable subscriptions and groups
    /// whose home lanes it leads.
    pub laggards: Vec<Laggard>,
    /// The stages whose home lanes the node leads, up to a hundred.
    pub stages: Vec<StageVitals>,
    /// The node's rates over the last second.
    pub recent: Rates,
    /// The node's counts since it started.
    pub totals: Totals,
}

/// A lane, as one node sees it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LaneVitals {
    /// The node that this node believes to be the lane's leader.
    pub leader: Option<String>,
    /// The time of the newest committed entry that the node has of the lane.
    #[serde(with = "rfc3339")]
    pub head: Timestamp,
    /// The size of the node's replica.
    pub stored_bytes: u64,
    /// The samples that the node stored as the lane's leader, since it started.
    pub stored: u64,
    /// The samples that the node stored as the lane's leader in the last second.
    pub stored_per_second: u64,
    /// The keys, ids and schedules in the node's replica.
    #[serde(default)]
    pub indexes: IndexSizes,
    /// How long ago the earliest pending schedule was due. Zero unless the node leads the lane.
    #[serde(default)]
    pub schedule_overdue_seconds: f64,
    /// The samples that wait out a back-off, in the groups whose home lane this is. Zero unless the node
    /// leads the lane.
    #[serde(default)]
    pub awaiting_retry: u64,
}

/// The route from one node to a peer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LinkVitals {
    /// The peer's name.
    pub to: String,
    /// Whether the peer's heartbeats arrive.
    pub up: bool,
    /// The neighbour that relays, if the direct link is down or worse.
    pub via: Option<String>,
    /// The round-trip time, with an allowance for loss.
    pub round_trip_ms: Option<f64>,
    /// How often the peer has been taken for dead.
    pub times_suspected: u64,
}

/// A subscriber for which samples wait.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Laggard {
    /// The name of a durable subscription or group, or a client's id.
    pub name: String,
    /// True for a client that is catching up from history, and false for a durable subscription or group.
    pub client: bool,
    /// The age of the oldest sample that waits.
    pub lag_seconds: f64,
}

/// A stage: a durable subscription or group whose holder has reported an [`Activity`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StageVitals {
    /// The stage's name.
    pub name: String,
    /// What the active copy last reported. `None` while no copy is active.
    pub active: Option<Activity>,
    /// How many other copies wait.
    pub standbys: u32,
    /// How many keys the stage last reported. `None` if it keeps no state by key.
    #[serde(default)]
    pub keys: Option<u64>,
    /// The age of the oldest input that waits. `None` until that has been measured.
    pub lag_seconds: Option<f64>,
}

/// How busy a node is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rates {
    /// Samples a second that the node stored as a leader, or took as best-effort.
    pub published: u64,
    /// Samples a second that the node sent to subscribers.
    pub delivered: u64,
    /// The median time from a sample's stamp until a majority had the sample, estimated from
    /// [`Latencies`].
    pub latency_p50_ms: Option<f64>,
    /// The 99th percentile of the same latency.
    pub latency_p99_ms: Option<f64>,
}

/// A node's counters, which only rise.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Totals {
    /// Best-effort samples that the node took from publishers.
    pub best_effort: u64,
    /// The encoded size of the best-effort samples that the node took, and of the samples that it
    /// stored as a leader.
    pub published_bytes: u64,
    /// Samples sent to subscribers.
    pub delivered: u64,
    /// The encoded size of the samples sent to subscribers.
    pub delivered_bytes: u64,
    /// Batches that the node reported to their publishers as refused.
    pub refused_batches: u64,
    /// Samples that matched and were not sent.
    pub skipped: BTreeMap<SkipReason, u64>,
    /// Gap events sent to subscribers.
    pub gaps: BTreeMap<GapReason, u64>,
    /// Clients that were not let in.
    pub failed_sign_ins: u64,
    /// Connections that were closed to stay within `limits.memory`.
    pub evicted_clients: u64,
    /// Dead letters that the node stored as a leader.
    pub dead_letters: u64,
    /// Keyed writes, reads and schedules.
    #[serde(default)]
    pub keyed: KeyedTotals,
    /// The latencies of the samples that the node stored as a leader.
    pub latencies: Latencies,
}
