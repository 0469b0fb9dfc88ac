//! The rows of the comparison: which workload runs on which two systems, and the target for each.

use anyhow::Result;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use rustix::process::Signal;
use tidings_client::Reliability::{BestEffort, ExactlyOnce};

use crate::peers::measurement::Measurement;
use crate::peers::systems::{JetStream, Mqtt, Nats, Tidings};
use crate::peers::workloads::latency::{failover, latency};
use crate::peers::workloads::throughput::{acknowledged, fan_out, fill, replay};
use crate::peers::workloads::{SIZE, idle, keyed, scale};

/// Starts one system, runs a workload on it once, and stops it.
pub type Side = fn() -> LocalBoxFuture<'static, Result<Measurement>>;

/// One line of the results table.
pub struct Row {
    /// The name that selects the row on the command line.
    pub key: &'static str,
    /// The workload, in words.
    pub work: &'static str,
    /// The unit of the figure. A higher figure is better for a rate, and a lower one for all else.
    pub unit: &'static str,
    /// What Tidings is compared with, in words.
    pub against: &'static str,
    /// How many times better Tidings should be.
    pub min_ratio: Option<f64>,
    /// The bound that the figure of Tidings should stay under.
    pub max_value: Option<f64>,
    /// First Tidings, then what it is compared with.
    pub sides: [Side; 2],
}

const RATE: &str = "/s";
const UNSYNCED: &str = "JetStream, unsynced";
const SYNCED: &str = "JetStream, synced";
const CORE: &str = "NATS core, TLS";
const MILLION: u64 = 1_000_000;

impl Row {
    /// How many times better Tidings is. Below 1 it is worse.
    pub fn ratio(&self, [ours, theirs]: &[Measurement; 2]) -> f64 {
        if self.unit == RATE { ours.value / theirs.value } else { theirs.value / ours.value }
    }

    /// Whether the results meet the row's targets.
    pub fn is_met(&self, results: &[Measurement; 2]) -> bool {
        self.min_ratio.is_none_or(|least| self.ratio(results) >= least)
            && self.max_value.is_none_or(|max_value| results[0].value < max_value)
    }
}

/// Makes a [`Row`]. The last two arguments are futures, which are made anew for each run.
macro_rules! row {
    ($key:literal, $work:literal, $unit:expr, $against:expr, $least:expr, $max_value:expr, $ours:expr, $theirs:expr) => {
        Row {
            key: $key,
            work: $work,
            unit: $unit,
            against: $against,
            min_ratio: $least.into(),
            max_value: $max_value.into(),
            sides: [
                || async { $ours.await }.boxed_local(),
                || async { $theirs.await }.boxed_local(),
            ],
        }
    };
}

async fn three_reliable_nodes() -> Result<Tidings> {
    Tidings::start(3, ExactlyOnce).await
}

async fn one_best_effort_node() -> Result<Tidings> {
    Tidings::start(1, BestEffort).await
}

/// Stores `samples` samples in a new Tidings cluster, and measures how fast they are replayed.
async fn replay_ours(samples: u64) -> Result<Measurement> {
    let system = three_reliable_nodes().await?;
    fill(&system, samples).await?;
    replay(&system, samples).await
}

/// Measures a replay of a million samples from JetStream, and gives the better result of its push consumer
/// and its pull consumer.
async fn replay_theirs() -> Result<Measurement> {
    let mut system = JetStream::start(false).await?;
    fill(&system, MILLION).await?;
    let pushed = replay(&system, MILLION).await?;
    system.pulls = true;
    let pulled = replay(&system, MILLION).await?;
    Ok(if pushed.value > pulled.value { pushed } else { pulled })
}

/// The rows that compare Tidings with NATS or Mosquitto.
pub fn beside_peers() -> Vec<Row> {
    vec![
        row!(
            "publish",
            "acknowledged publish",
            RATE,
            UNSYNCED,
            3.0,
            None,
            acknowledged(three_reliable_nodes().await?, 1, 4000, SIZE),
            acknowledged(JetStream::start(false).await?, 1, 4000, SIZE)
        ),
        row!(
            "synced",
            "acknowledged publish",
            RATE,
            SYNCED,
            6.0,
            None,
            acknowledged(three_reliable_nodes().await?, 1, 4000, SIZE),
            acknowledged(JetStream::start(true).await?, 1, 4000, SIZE)
        ),
        row!(
            "hundred",
            "100 publishers, one in flight each",
            RATE,
            SYNCED,
            1.5,
            None,
            acknowledged(three_reliable_nodes().await?, 100, 1, SIZE),
            acknowledged(JetStream::start(true).await?, 100, 1, SIZE)
        ),
        row!(
            "large",
            "16 KiB payloads",
            RATE,
            SYNCED,
            1.2,
            None,
            acknowledged(three_reliable_nodes().await?, 1, 512, 16 << 10),
            acknowledged(JetStream::start(true).await?, 1, 512, 16 << 10)
        ),
        row!(
            "puts",
            "key-value puts",
            RATE,
            SYNCED,
            2.0,
            None,
            keyed::puts(three_reliable_nodes().await?),
            keyed::puts(JetStream::start_bucket().await?)
        ),
        row!(
            "ids",
            "publish with ids",
            RATE,
            SYNCED,
            2.0,
            None,
            keyed::publishes_with_ids(three_reliable_nodes().await?),
            keyed::publishes_with_ids(JetStream::start(true).await?)
        ),
        row!(
            "gets",
            "key-value gets",
            RATE,
            SYNCED,
            1.0,
            None,
            keyed::gets(three_reliable_nodes().await?),
            keyed::gets(JetStream::start_bucket().await?)
        ),
        row!(
            "latency",
            "publish to delivery",
            " ms",
            SYNCED,
            3.0,
            None,
            latency(three_reliable_nodes().await?),
            latency(JetStream::start(true).await?)
        ),
        row!(
            "unsynced",
            "publish to delivery",
            " ms",
            UNSYNCED,
            None,
            None,
            latency(three_reliable_nodes().await?),
            latency(JetStream::start(false).await?)
        ),
        row!(
            "one",
            "best-effort, 1 → 1",
            RATE,
            CORE,
            2.0,
            None,
            fan_out(one_best_effort_node().await?, 1),
            fan_out(Nats::start().await?, 1)
        ),
        row!(
            "ten",
            "best-effort, 1 → 10",
            RATE,
            CORE,
            1.5,
            None,
            fan_out(one_best_effort_node().await?, 10),
            fan_out(Nats::start().await?, 10)
        ),
        row!(
            "quick",
            "best-effort latency",
            " ms",
            CORE,
            0.8,
            None,
            latency(one_best_effort_node().await?),
            latency(Nats::start().await?)
        ),
        row!(
            "replay",
            "replay of 1,000,000",
            RATE,
            UNSYNCED,
            4.0,
            None,
            replay_ours(MILLION),
            replay_theirs()
        ),
        row!(
            "kill",
            "gap after a kill",
            " ms",
            UNSYNCED,
            15.0,
            300.0,
            failover(three_reliable_nodes().await?, Signal::KILL),
            failover(JetStream::start(false).await?, Signal::KILL)
        ),
        row!(
            "freeze",
            "gap after a freeze",
            " ms",
            UNSYNCED,
            15.0,
            300.0,
            failover(three_reliable_nodes().await?, Signal::STOP),
            failover(JetStream::start(false).await?, Signal::STOP)
        ),
        row!(
            "qos0",
            "MQTT QoS 0",
            RATE,
            "Mosquitto",
            2.0,
            None,
            fan_out(Mqtt::tidings(0).await?, 1),
            fan_out(Mqtt::mosquitto(0).await?, 1)
        ),
        row!(
            "qos1",
            "MQTT QoS 1",
            RATE,
            "Mosquitto",
            1.0,
            None,
            fan_out(Mqtt::tidings(1).await?, 1),
            fan_out(Mqtt::mosquitto(1).await?, 1)
        ),
        row!(
            "connection",
            "an idle connection",
            " KiB",
            CORE,
            1.0,
            None,
            idle::connections(one_best_effort_node().await?),
            idle::connections(Nats::start().await?)
        ),
        row!(
            "session",
            "an idle MQTT connection",
            " KiB",
            "Mosquitto",
            None,
            None,
            idle::connections(Mqtt::tidings(0).await?),
            idle::connections(Mqtt::mosquitto(0).await?)
        ),
        row!(
            "idle",
            "an idle node, of a core",
            "%",
            UNSYNCED,
            None,
            3.0,
            idle::cpu_percent(three_reliable_nodes().await?),
            idle::cpu_percent(JetStream::start(false).await?)
        ),
    ]
}

/// The rows that compare Tidings with itself, under ten times as much of something. The rate should
/// hold.
pub fn tenfold() -> Vec<Row> {
    vec![
        row!(
            "filters",
            "earthquakes through 1,000 filters",
            RATE,
            "100 filters",
            None,
            None,
            scale::filters(1000),
            scale::filters(100)
        ),
        row!(
            "subscribers",
            "best-effort, 1 → 100",
            RATE,
            "1 → 10",
            None,
            None,
            fan_out(one_best_effort_node().await?, 100),
            fan_out(one_best_effort_node().await?, 10)
        ),
        row!(
            "topics",
            "10,000 topics and subscriptions",
            RATE,
            "1,000",
            None,
            None,
            scale::topics(10_000),
            scale::topics(1000)
        ),
        row!(
            "backlog",
            "replay of 10,000,000",
            RATE,
            "1,000,000",
            None,
            None,
            replay_ours(10 * MILLION),
            replay_ours(MILLION)
        ),
    ]
}
