//! `tidings bench chaos`: every kind of client at once, on real processes that are killed and
//! frozen, or upgraded.
//!
//! Each source publishes numbered samples on a topic of its own, and each reader reports what it
//! gets to one [`Ledger`]. A feature joins the run as a source in [`Topic::all`], as a reader, or
//! as both.

mod faults;
mod http;
mod keyed;
mod keyed_ledger;
mod ledger;
mod mqtt;
mod native;
mod stages;
mod topic;
mod totals;
mod upgrade;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, try_join_all};
use serde::Serialize;
use tidings_client::{Client, Order, Timestamp};

pub use self::faults::Faults;
use self::keyed_ledger::{Counter, KeyedAudit};
use self::ledger::{Ledger, ReaderAudit};
use self::native::Consumer;
use self::stages::Stages;
use self::topic::{Guarantee, PUBLISHERS, Topic};
use self::upgrade::Upgrade;
pub use self::upgrade::UpgradeStep;
use crate::error::InvalidInput;
use crate::local_cluster::{LocalCluster, Testbed};

const GROUPS: usize = 3;
const ALL_TOPICS: &str = "chaos/#";
const MAX_SIZE: usize = 16 << 10;

/// How long the readers may take over the last samples.
const MAX_DRAIN_TIME: Duration = Duration::from_secs(60);

/// One client of the run, as a future on the run's only thread.
type Task<'a> = LocalBoxFuture<'a, Result<()>>;

/// What is done to the cluster while its clients work.
pub enum Disruption {
    /// Nodes are killed and frozen.
    Faults {
        /// Decides the schedule.
        seed: u32,
    },
    /// The nodes are upgraded to this `tidings` binary, rolled back, and upgraded again for good.
    Upgrade(PathBuf),
}

/// The result of a chaos run.
#[derive(Debug, Serialize)]
pub struct Chaos {
    nodes: u8,
    seed: Option<u32>,
    seconds: u64,
    /// How many faults of each kind were injected.
    pub faults: Faults,
    /// The steps of an upgrade, in order. A run of faults has none.
    pub steps: Vec<UpgradeStep>,
    audits: Vec<ReaderAudit>,
    keyed: Vec<KeyedAudit>,
}

impl Chaos {
    /// The header for [`Self::rows`].
    pub const COLUMNS: [&str; 7] =
        ["READER", "DELIVERED", "LOST", "REPEATED", "REORDERED", "UNDONE", "PROMISE"];
    /// The header for [`Self::keyed_rows`].
    pub const KEYED_COLUMNS: [&str; 4] = ["KEYED WRITES", "CHECKED", "VIOLATIONS", "PROMISE"];

    /// Runs a cluster of `nodes` under `disruption` for `duration`, with payloads of `size` bytes. An upgrade
    /// takes longer if its steps need that. The run ends early at a violation.
    pub async fn measure(
        testbed: &Testbed,
        nodes: u8,
        duration: Duration,
        size: usize,
        disruption: &Disruption,
    ) -> Result<Self> {
        if size > MAX_SIZE {
            bail!(InvalidInput("chaos takes a --size of 16 KiB at most".into()));
        }
        let mut cluster = testbed.start_uniform(nodes.into(), "").await?;
        cluster.start_with_gateways(&[]).await?;
        let ledger = &Ledger::new(size);
        let mut stages = Stages::start(&cluster)?;
        let (sources, mut readers) = clients(&cluster, ledger).await?;
        readers.push(stages.watch().boxed_local());

        let started = Instant::now();
        let mut faults = Faults::default();
        let mut steps = Vec::new();
        let run = async {
            let disrupt = async {
                let should_stop = || ledger.is_broken();
                match disruption {
                    Disruption::Faults { seed } => {
                        faults.inject(&mut cluster, duration, *seed, should_stop).await?;
                    }
                    Disruption::Upgrade(program) => {
                        let upgrade = Upgrade::prepare(testbed, program).await?;
                        steps = upgrade.run(&mut cluster, duration, should_stop).await?;
                    }
                }
                ledger.stop_publishing();
                Ok(())
            };
            tokio::try_join!(try_join_all(sources), disrupt)?;
            let ended = Instant::now();
            loop {
                // The pause also gives a repeat of the last samples the time to show.
                tokio::time::sleep(Duration::from_secs(1)).await;
                if ledger.is_broken() || ledger.is_complete() || ended.elapsed() > MAX_DRAIN_TIME {
                    return replay_from_each_node(&mut cluster, ledger).await;
                }
            }
        };
        tokio::select! {
            outcome = run => outcome?,
            Err(failure) = try_join_all(readers) => return Err(failure),
        }
        Ok(Self {
            nodes,
            seed: match disruption {
                Disruption::Faults { seed } => Some(*seed),
                Disruption::Upgrade(_) => None,
            },
            seconds: started.elapsed().as_secs(),
            faults,
            steps,
            audits: ledger.audits(),
            keyed: ledger.keyed.audits(),
        })
    }

    /// A table row for each reader, summed over all of its topics.
    pub fn rows(&self) -> impl Iterator<Item = [String; 7]> {
        self.audits.chunk_by(|one, next| one.reader == next.reader).map(|audits| {
            let sum =
                |count: fn(&ReaderAudit) -> u64| audits.iter().map(count).sum::<u64>().to_string();
            [
                audits[0].reader.clone(),
                sum(|account| account.findings.delivered),
                sum(|account| account.findings.lost),
                sum(|account| account.findings.duplicated),
                sum(|account| account.findings.out_of_order),
                sum(|account| account.undone),
                verdict(audits.iter().all(|account| account.holds)),
            ]
        })
    }

    /// A table row for each promise about buckets, ids, schedules and keyed state.
    pub fn keyed_rows(&self) -> impl Iterator<Item = [String; 4]> {
        self.keyed.iter().map(|audit| {
            let [checked, violations] = [audit.checked, audit.violations].map(|n| n.to_string());
            [audit.promise.into(), checked, violations, verdict(audit.holds)]
        })
    }

    /// Fails if any reader's guarantee, or any promise about keyed writes, was not kept.
    pub fn check(&self) -> Result<()> {
        if let Some(audit) = self.keyed.iter().find(|audit| audit.violations > 0) {
            bail!("{audit}");
        }
        // A run that stops at a repeat leaves other samples undelivered, so the repeat is reported
        // before any loss.
        let violated = self.audits.iter().filter(|account| !account.holds);
        if let Some(account) = violated.min_by_key(|account| !account.is_broken()) {
            bail!("{account}");
        }
        match self.keyed.iter().find(|audit| !audit.holds) {
            Some(audit) => bail!("{audit}"),
            None => Ok(()),
        }
    }
}

fn verdict(holds: bool) -> String {
    if holds { "kept" } else { "BROKEN" }.into()
}

/// Connects every client, and returns the sources and the readers. Sources end when the ledger
/// stops publishing, and readers end only if something is wrong.
///
/// An MQTT client publishes too, but counts as a reader because it never ends. The plain readers
/// have subscribed by the time this returns.
async fn clients<'a>(
    cluster: &LocalCluster,
    ledger: &'a Ledger,
) -> Result<(Vec<Task<'a>>, Vec<Task<'a>>)> {
    let mut brokers = cluster.nodes.iter().cycle().map(|node| &node.name);
    let mut connect =
        || Client::connect(cluster.context.clone()).broker(brokers.next().expect("it has nodes"));
    let mut sources = Vec::new();
    let mut readers = Vec::new();
    for (publisher, order) in PUBLISHERS.into_iter().enumerate() {
        sources.push(
            native::publish(connect().await?, Topic::Input(publisher), order, ledger).boxed_local(),
        );
    }
    let retaining = [connect().await?, connect().await?, connect().await?];
    sources.push(native::retain(retaining, ledger).boxed_local());

    for (reader, order) in [("plain", Order::Publisher), ("total order", Order::Total)] {
        let subscription = connect().await?.subscribe(ALL_TOPICS).order(order).await?;
        ledger.open(reader, Topic::all().map(|topic| (topic, topic.guarantee())));
        readers.push(native::follow(reader, subscription, ledger).boxed_local());
    }
    let groups = (0..GROUPS).flat_map(|group| [Consumer::Group(group); 2]);
    for consumer in groups.chain([Consumer::Durable]) {
        readers.push(native::consume(connect().await?, consumer, ledger).boxed_local());
    }

    let sharing = [connect().await?, connect().await?, connect().await?];
    for counter in [Counter::Plain, Counter::Transactional] {
        sources.push(keyed::count(sharing.clone(), counter, ledger).boxed_local());
    }
    sources.push(keyed::repeat_ids(sharing.clone(), ledger).boxed_local());
    sources.push(keyed::schedule(sharing, ledger).boxed_local());
    for (reader, topic) in [("ids", Topic::Ids), ("outbox", Topic::Outbox)] {
        let subscription = connect().await?.subscribe(topic.name()).await?;
        ledger.open(reader, [(topic, topic.guarantee())]);
        readers.push(native::follow(reader, subscription, ledger).boxed_local());
    }
    let client = connect().await?;
    let fired = client.subscribe(Topic::Scheduled.name()).pattern(keyed::CRON_TOPIC).await?;
    readers.push(keyed::follow_schedules(fired, ledger).boxed_local());

    let counted = native::publish(connect().await?, Topic::Counted, Order::Total, ledger);
    sources.push(counted.boxed_local());
    let outputs = connect().await?.subscribe(Topic::Totals.name()).await?;
    readers.push(totals::follow(outputs, ledger).boxed_local());

    for qos in 0..=2 {
        let addresses = Vec::from_iter(cluster.nodes.iter().map(|node| node.mqtt));
        readers.push(mqtt::run(addresses, qos, ledger).boxed_local());
    }
    let addresses = Vec::from_iter(cluster.nodes.iter().map(|node| node.http));
    sources.push(http::post(addresses.clone(), ledger).boxed_local());
    readers.push(http::listen(addresses, ledger).boxed_local());
    Ok((sources, readers))
}

/// Audits what each node has stored, which shows a repeat that no live reader was given.
async fn replay_from_each_node(cluster: &mut LocalCluster, ledger: &Ledger) -> Result<()> {
    for node in 0..cluster.nodes.len() {
        let reader = format!("replay from {}", cluster.nodes[node].name);
        let stored = Topic::all().filter(|topic| topic.guarantee() != Guarantee::AtMostOnce);
        ledger.open(&reader, stored.map(|topic| (topic, topic.guarantee())));
        let client = cluster.client_of(node).await?;
        let replay = client.subscribe(ALL_TOPICS).since(Timestamp::START).until_now().await?;
        native::read(&reader, replay, ledger).await?;
    }
    Ok(())
}
