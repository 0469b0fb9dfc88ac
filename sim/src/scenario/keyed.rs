//! A scenario's tables for the clients that use buckets, ids, conditions and schedules.
//!
//! Their topics are under `$kv/` and `$keyed/`, which `#` does not match. So they share the lanes, disks
//! and faults with the other clients, but no samples.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::span::Span;

/// The patterns of all that keyed clients store, which includes the dead letters of their schedules.
pub const KEYED_PATTERNS: [&str; 3] = ["$kv/#", "$keyed/#", "$dead/$schedules"];

/// What a [`KeyedClient`] does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    /// Gets, lists, puts and deletes keys, with conditions and TTLs, and runs transactions with an outbox.
    #[default]
    Bucket,
    /// Publishes samples and atomic batches under ids that the other clients use too.
    Ids,
    /// Publishes samples and atomic batches on the condition that it knows the topic's last one.
    Conditions,
    /// Makes, replaces, inspects and cancels schedules.
    Schedules,
}

/// A `[[keyed]]` table, which describes `count` identical clients. They are named from `k1`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct KeyedClient {
    /// What the clients do.
    pub workload: Workload,
    /// Clients with the same workload and name contend for the same keys, ids, topics or schedules.
    pub name: String,
    /// How many clients the table stands for.
    pub count: usize,
    /// The zone that the clients are in.
    pub zone: Option<String>,
    /// The node that the clients ask for, such as `n1`. With `None` the cluster assigns one.
    pub broker: Option<String>,
    /// About how many operations each client begins in a second.
    pub rate: f64,
    /// How many keys, topics or names of schedules the clients use.
    pub items: usize,
    /// The number of bytes to which a payload is padded, unless other clients must repeat it.
    pub size: usize,
    /// The longest TTL of a key, and the longest delay of a schedule.
    pub delay: Span,
    /// How long a client waits for an operation's outcome before it gives up.
    pub timeout: Span,
    /// Whether each client also watches the bucket, or the topic of the retained schedules.
    pub watch: bool,
    /// Whether the clients make their schedules as a user, whose rights an action can take away.
    pub user: bool,
}

impl Default for KeyedClient {
    fn default() -> Self {
        Self {
            workload: Workload::Bucket,
            name: "shared".into(),
            count: 1,
            zone: None,
            broker: None,
            rate: 20.0,
            items: 4,
            size: 32,
            delay: Span::millis(500),
            timeout: Span::millis(30_000),
            watch: false,
            user: false,
        }
    }
}

impl KeyedClient {
    /// The topics of the workload `ids` are under this prefix. A policy may shorten only their dedup window.
    pub const IDS_PREFIX: &str = "$keyed/ids/";

    /// The time between two operations.
    pub fn interval(&self) -> Duration {
        Duration::from_secs_f64(1.0 / self.rate)
    }

    /// The topic of the key, or the topic to publish on, that has this number.
    pub fn topic(&self, item: usize) -> String {
        let name = &self.name;
        match self.workload {
            Workload::Bucket => format!("$kv/{name}/key/{item}"),
            Workload::Ids => format!("{}{name}/{item}", Self::IDS_PREFIX),
            Workload::Conditions => format!("$keyed/conditions/{name}/{item}"),
            Workload::Schedules => format!("$keyed/fired/{name}/{item}"),
        }
    }

    /// The topic of the samples that transactions and atomic batches publish on the side.
    pub fn outbox_topic(&self) -> String {
        format!("$keyed/outbox/{}", self.name)
    }

    /// The topic on which schedules publish retained samples.
    pub fn retained_topic(&self) -> String {
        format!("$keyed/fired/{}/retained", self.name)
    }

    /// The pattern of the bucket's keys, or of the schedules' retained topic. `None` for other workloads.
    pub fn retained_pattern(&self) -> Option<String> {
        match self.workload {
            Workload::Bucket => Some(format!("$kv/{}/#", self.name)),
            Workload::Schedules => Some(self.retained_topic()),
            Workload::Ids | Workload::Conditions => None,
        }
    }

    /// The pattern of the topics that the clients' schedules publish on.
    pub fn fired_pattern(&self) -> String {
        format!("$keyed/fired/{}/#", self.name)
    }

    /// The user that the clients sign in as. With `None` they are administrators.
    pub fn user_name(&self) -> Option<String> {
        self.user.then(|| format!("scheduler-{}", self.name))
    }
}
