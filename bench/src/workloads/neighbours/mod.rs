//! Noisy neighbours: clients that ask much of a broker within its limits, each beside a bystander
//! that must not notice.
//!
//! The *bystander* is a modest client of the same broker, whose latency is measured. A *case* is one kind
//! of noisy neighbour.

mod bystander;
mod gateways;
mod native;
mod progress;

use std::time::Duration;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use clap::ValueEnum;
use serde::Serialize;
use tidings_client::Client;

use self::bystander::Bystander;
use self::progress::Count;
use crate::error::error_message;
use crate::local_cluster::{LocalCluster, Testbed};
use crate::measure::milliseconds;

const CONFIG: &str = "[limits]\nmemory = '256MiB'\n";
/// A case fails if any node's resident memory passes this.
const MAX_NODE_BYTES: u64 = 400 << 20;
/// A case fails unless the 99th percentile of the bystander's latency is under this.
const MAX_P99_MS: f64 = 50.0;

/// A kind of noisy neighbour. The variants' doc comments are the help of `--case`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Case {
    /// A filter of 2,200 distance_km terms replays 50,000 samples
    CostlyReplay,
    /// A filter of 300 LIKE terms follows a busy topic
    CostlyFilter,
    /// 1,000 MQTT subscribers with one LIKE each follow a busy topic
    ManyFilters,
    /// One MQTT connection joins 50 groups from the start of 100 MB, and reads nothing
    StalledGroups,
    /// 150 MQTT uploads of 8 MiB are never finished
    UnfinishedUploads,
    /// 100 MQTT connections replay 100 MB, and read nothing
    StalledReplays,
    /// 30 POSTs of 8 MiB are made at once, again and again, beside small ones that must pass
    LargePosts,
    /// One node's disk is full while 10 MB a second are published
    FullFollower,
    /// QUIC handshakes come from an address that never answers
    SilentHandshakes,
    /// 20 subscriptions of 1,024 wildcard patterns each replay 50,000 samples
    ManyPatterns,
    /// A filter that names 2,000 different fields follows a busy topic
    ManyFields,
    /// 150 WebSocket messages of 8 MiB are never finished
    UnfinishedWebsockets,
    /// 100 HTTP event streams replay 100 MB, and read nothing
    StalledStreams,
    /// One connection makes subscriptions with 60 KB filters until it is refused, and goes on trying
    LargeSubscriptions,
}

impl Case {
    /// The name that `--case` takes, such as `costly-replay`.
    pub fn name(self) -> String {
        self.to_possible_value().expect("none is skipped").get_name().to_owned()
    }

    /// What this case's [`Count`] counts.
    fn unit(self) -> &'static str {
        match self {
            Self::CostlyReplay
            | Self::CostlyFilter
            | Self::ManyFilters
            | Self::ManyPatterns
            | Self::ManyFields => "samples got",
            Self::StalledGroups | Self::StalledReplays | Self::StalledStreams => "subscribed",
            Self::UnfinishedUploads | Self::UnfinishedWebsockets => "uploads begun",
            Self::LargePosts | Self::FullFollower => "stored",
            Self::SilentHandshakes => "Retry packets",
            Self::LargeSubscriptions => "refusals",
        }
    }

    /// Stores history or fills a disk, if the case needs that. This part is not measured.
    async fn prepare(self, cluster: &mut LocalCluster) -> Result<()> {
        match self {
            Self::CostlyReplay | Self::ManyPatterns => native::store(cluster, 50_000, 100).await,
            Self::StalledGroups | Self::StalledReplays | Self::StalledStreams => {
                native::store(cluster, 10_000, 10_000).await
            }
            Self::FullFollower => native::fill_last_disk(cluster).await,
            _ => Ok(()),
        }
    }

    /// Runs the case's clients against the first node. Returns only if something is wrong.
    async fn disturb(self, cluster: &LocalCluster, count: &Count) -> Result<()> {
        let node = &cluster.nodes[0];
        let client = Client::connect(cluster.context.clone()).broker(&node.name).await?;
        match self {
            Self::CostlyReplay => native::costly_replay(&client, count).await,
            Self::CostlyFilter => native::costly_filter(&client, count).await,
            Self::ManyFilters => {
                let subscribers = gateways::many_filters(node.mqtt, count);
                tokio::try_join!(subscribers, native::keep_busy(&client)).map(drop)
            }
            Self::StalledGroups => gateways::stalled_groups(node.mqtt, count).await,
            Self::UnfinishedUploads => gateways::unfinished_uploads(node.mqtt, count).await,
            Self::StalledReplays => gateways::stalled_replays(node.mqtt, count).await,
            Self::LargePosts => gateways::large_posts(node.http, count).await,
            Self::FullFollower => native::publish_bulk(&client, count).await,
            Self::SilentHandshakes => {
                native::silent_handshakes(&cluster.context, node.address, count).await
            }
            Self::ManyPatterns => native::many_patterns(&client, count).await,
            Self::ManyFields => native::many_fields(&client, count).await,
            Self::UnfinishedWebsockets => gateways::unfinished_websockets(node.http, count).await,
            Self::StalledStreams => gateways::stalled_streams(node.http, count).await,
            Self::LargeSubscriptions => native::large_subscriptions(&client, count).await,
        }
    }
}

/// How a new cluster of three and its bystander fared beside one case.
#[derive(Debug, Serialize)]
pub struct Neighbours {
    /// Which noisy neighbour ran.
    pub case: Case,
    /// How many events show that the case reached the broker.
    pub count: u64,
    /// What `count` counts.
    pub unit: &'static str,
    /// The 99th percentile of the bystander's latency, from when a sample was due to its delivery.
    pub p99_ms: f64,
    /// The bystander's highest latency.
    pub worst_ms: f64,
    /// How often a sound node was suspected meanwhile.
    pub suspicions: u64,
    /// The highest resident memory of any node.
    pub peak_node_bytes: u64,
    /// What went wrong for the case's own clients.
    pub problem: Option<String>,
}

impl Neighbours {
    /// The header for [`Self::row`].
    pub const COLUMNS: [&str; 7] =
        ["CASE", "IT HAD", "P99", "WORST", "SUSPICIONS", "PEAK MEMORY", "VERDICT"];

    /// Runs one case for `duration` on a new cluster.
    pub async fn measure(testbed: &Testbed, case: Case, duration: Duration) -> Result<Self> {
        let mut cluster = testbed.start_uniform(3, CONFIG).await?;
        cluster.start_with_gateways(&[]).await?;
        let observer = cluster.client_of(1).await?;
        case.prepare(&mut cluster).await?;
        // A node whose disk takes no write asks to be treated as failed, so that its clients move.
        let sound_nodes = if case == Case::FullFollower { 2 } else { 3 };
        let suspicions = async || -> Result<u64> {
            Ok(observer.status().await?.nodes[..sound_nodes]
                .iter()
                .map(|node| node.times_suspected)
                .sum())
        };
        let suspicions_before = suspicions().await?;
        let count = Count::default();
        let bystander =
            Bystander::start(&cluster.context, &cluster.nodes[0].name, duration).await?;
        let disturbed = tokio::time::timeout(duration, case.disturb(&cluster, &count)).await;
        let latencies = bystander.finish().await?;
        let peak_node_bytes = cluster.peak_node_bytes()?;
        // A case that went well is still running when its time is up.
        let problem = match disturbed {
            Ok(Err(error)) => Some(error_message(&error)),
            _ => None,
        };
        Ok(Self {
            case,
            count: count.get(),
            unit: case.unit(),
            p99_ms: milliseconds(latencies.percentile(99)),
            worst_ms: milliseconds(latencies.max()),
            suspicions: suspicions().await?.saturating_sub(suspicions_before),
            peak_node_bytes,
            problem,
        })
    }

    /// The first bound that the run broke, or `None` if it passed.
    fn broken_bound(&self) -> Option<String> {
        if self.suspicions > 0 {
            Some("a node was suspected".into())
        } else if self.p99_ms >= MAX_P99_MS {
            Some(format!("the p99 is not under {MAX_P99_MS} ms"))
        } else if self.peak_node_bytes > MAX_NODE_BYTES {
            Some(format!("a node passed {}", ByteSize(MAX_NODE_BYTES)))
        } else if self.problem.is_none() && self.count == 0 {
            Some(format!("it had no {}", self.unit))
        } else {
            self.problem.clone()
        }
    }

    /// The result as a table row.
    pub fn row(&self) -> [String; 7] {
        [
            self.case.name(),
            format!("{} {}", self.count, self.unit),
            format!("{} ms", self.p99_ms),
            format!("{} ms", self.worst_ms),
            self.suspicions.to_string(),
            ByteSize(self.peak_node_bytes).to_string(),
            self.broken_bound().unwrap_or_else(|| "passed".into()),
        ]
    }

    /// Fails if the bystander or a node suffered, or the case itself did not work.
    pub fn check(&self) -> Result<()> {
        match self.broken_bound() {
            Some(fault) => bail!("{}: {fault}", self.case.name()),
            None => Ok(()),
        }
    }
}
