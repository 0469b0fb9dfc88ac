//! Mixed QoS for a long time while nodes are killed at random, with what the nodes use along the way.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use futures_util::future::try_join_all;
use serde::Serialize;
use tidings_client::{Client, Event, Order, Priority, Reliability, Subscription};

use crate::local_cluster::{LocalCluster, Testbed};
use crate::measure::{Audit, Findings, Pace, Usage};

const CONFIG: &str = "[history]\nkeep = '30s'\ngrace = '5s'\n";
/// Each flow publishes this many samples at each tick, which makes 500 a second.
const BURST: u64 = 10;
const TICK: Duration = Duration::from_millis(20);
/// Each flow's samples go round this many topics.
const TOPICS: u64 = 100;
/// How long the subscribers may take over the last samples.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);
/// The run is reported in so many parts.
const PARTS: u32 = 10;

/// The QoS of each flow. Each has a publisher of its own. The group reads only the first flow.
const FLOWS: [(Reliability, Order, Priority); 5] = [
    (Reliability::ExactlyOnce, Order::Total, Priority::NORMAL),
    (Reliability::ExactlyOnce, Order::Publisher, Priority::NORMAL),
    (Reliability::ExactlyOnce, Order::Causal, Priority::LOWEST),
    (Reliability::AtLeastOnce, Order::Publisher, Priority::HIGHEST),
    (Reliability::BestEffort, Order::Publisher, Priority::NORMAL),
];

/// The index in `FLOWS` of the flow whose samples are retained.
const RETAINED_FLOW: usize = 1;

/// The result of a soak run.
#[derive(Debug, Serialize)]
pub struct Soak {
    /// How many times a node was killed.
    pub kills: u32,
    /// One for each pair of a subscriber and a flow that it reads.
    pub audits: Vec<FlowAudit>,
    /// The most that the first node used, in each tenth of the run.
    pub usage: Vec<Usage>,
}

/// What one subscriber got of one flow.
#[derive(Debug, Serialize)]
pub struct FlowAudit {
    /// `plain`, `total`, `durable` or `group`.
    pub subscriber: &'static str,
    /// The flow's reliability, order and priority.
    pub flow: String,
    /// The counts of samples.
    #[serde(flatten)]
    pub findings: Findings,
    /// Whether the subscriber got all that its QoS guarantees.
    pub holds: bool,
}

/// One subscriber, or all members of the group.
struct Reader {
    name: &'static str,
    /// One audit for each flow that the reader subscribes to.
    audits: RefCell<Vec<Audit>>,
}

impl Soak {
    /// Runs three nodes for `duration`, with payloads of `size` bytes.
    pub async fn measure(testbed: &Testbed, duration: Duration, size: usize) -> Result<Self> {
        let mut cluster = testbed.start_uniform(3, CONFIG).await?;
        let mut clients = Vec::new();
        for node in (0..3).cycle().take(2 * FLOWS.len()) {
            clients.push(cluster.client_of(node).await?);
        }
        let (publishers, subscribers) = clients.split_at(FLOWS.len());
        let readers = [("plain", 5), ("total", 5), ("durable", 5), ("group", 1)].map(Reader::new);
        let [plain, total, durable, group] = &readers;
        let reading = try_join_all([
            plain.read(subscribers[0].subscribe("soak/#").explicit_ack().await?),
            total
                .read(subscribers[1].subscribe("soak/#").order(Order::Total).explicit_ack().await?),
            durable.read(subscribers[2].subscribe("soak/#").durable("soak").await?),
            group.read(
                subscribers[3]
                    .subscribe("soak/0/+")
                    .group("soakers")
                    .max_attempts(100)
                    .backoff([Duration::from_millis(100)])
                    .await?,
            ),
            group.read(
                subscribers[4]
                    .subscribe("soak/0/+")
                    .group("soakers")
                    .max_attempts(100)
                    .backoff([Duration::from_millis(100)])
                    .await?,
            ),
        ]);
        let started = Instant::now();
        let is_over = Cell::new(false);
        let publishing =
            publishers.iter().zip(0..).map(|(client, flow)| publish(client, flow, size, &is_over));
        let run = async {
            let inject_faults = async {
                let injected = inject_faults(&mut cluster, started, duration).await;
                is_over.set(true);
                injected
            };
            let (published, (kills, usage)) =
                tokio::try_join!(try_join_all(publishing), inject_faults)?;
            let ended = Instant::now();
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                let audits =
                    Vec::from_iter(readers.iter().flat_map(|reader| reader.audits(&published)));
                if audits.iter().all(|account| account.holds) || ended.elapsed() > DRAIN_TIMEOUT {
                    return Ok(Self { kills, audits, usage });
                }
            }
        };
        tokio::select! {
            soak = run => soak,
            Err(failure) = reading => Err(failure),
        }
    }

    /// Fails if any subscriber did not get what its QoS guarantees.
    pub fn check(&self) -> Result<()> {
        match self.audits.iter().find(|account| !account.holds) {
            Some(FlowAudit { subscriber, flow, findings, .. }) => {
                bail!("the {subscriber} subscriber of {flow}: {findings}")
            }
            None => Ok(()),
        }
    }
}

/// Publishes the flow with this index until `is_over`, and returns how many samples that made.
async fn publish(client: &Client, flow: usize, size: usize, is_over: &Cell<bool>) -> Result<u64> {
    let (reliability, order, priority) = FLOWS[flow];
    let mut pace = Pace::new(TICK);
    let mut payload = vec![b'.'; size];
    let mut receipts = VecDeque::new();
    let mut published = 0u64;
    while !is_over.get() {
        pace.wait().await;
        pace.step();
        for number in published..published + BURST {
            payload[..8].copy_from_slice(&number.to_le_bytes());
            let sample =
                client.publish(format!("soak/{flow}/{}", number % TOPICS)).payload(&payload);
            let mut sample = sample.reliability(reliability).order(order).priority(priority);
            if flow == RETAINED_FLOW {
                sample = sample.retain();
            }
            let receipt = sample.send().await?;
            if reliability != Reliability::BestEffort {
                receipts.push_back(receipt);
            }
        }
        published += BURST;
        while let Some(outcome) = receipts.front().and_then(|receipt| receipt.outcome()) {
            outcome?;
            receipts.pop_front();
        }
    }
    for receipt in receipts {
        receipt.await?;
    }
    Ok(published)
}

/// Kills a node, restarts it and awaits health, over and over. Returns the number of kills, and the
/// first node's peak usage in each part of the run. So that a leak would show, that node is spared
/// after the first part.
async fn inject_faults(
    cluster: &mut LocalCluster,
    started: Instant,
    duration: Duration,
) -> Result<(u32, Vec<Usage>)> {
    let mut random = fastrand::Rng::with_seed(tidings_auth::random() as u64);
    let mut kills = 0;
    let mut usage = Vec::new();
    let mut kill_at = Duration::ZERO;
    for part in 1..=PARTS {
        let mut peak = Usage::default();
        loop {
            tokio::time::sleep(Duration::from_millis(250)).await;
            peak = peak.max(cluster.nodes[0].usage()?);
            if started.elapsed() >= kill_at {
                let first_candidate = if part > 1 { 1 } else { 0 };
                let victim = &mut cluster.nodes[random.usize(first_candidate..3)];
                victim.kill()?;
                tokio::time::sleep(Duration::from_millis(random.u64(..3000))).await;
                victim.start()?;
                cluster.wait_until_healthy().await?;
                kills += 1;
                kill_at = started.elapsed() + Duration::from_millis(random.u64(..20_000));
            }
            if started.elapsed() >= duration * part / PARTS {
                break;
            }
        }
        usage.push(peak);
    }
    Ok((kills, usage))
}

impl Reader {
    /// A reader with this name, which audits the first `flows` of `FLOWS`.
    fn new((name, flows): (&'static str, usize)) -> Self {
        Self { name, audits: RefCell::new((0..flows).map(|_| Audit::default()).collect()) }
    }

    /// Audits and acknowledges every sample. Returns only if something is wrong.
    async fn read(&self, mut subscription: Subscription) -> Result<()> {
        while let Some(event) = subscription.next().await {
            let Event::Sample(sample) = event? else { continue };
            let flow = sample.topic().split('/').nth(1).and_then(|flow| flow.parse::<usize>().ok());
            let (flow, number) = flow
                .zip(sample.payload().first_chunk())
                .context("a sample arrived that was never published")?;
            self.audits.borrow_mut()[flow].record(u64::from_le_bytes(*number) as usize);
            sample.send_ack()?;
        }
        bail!("the {} subscription ended", self.name)
    }

    /// The verdict on each flow, given how many samples each has `published`.
    fn audits(&self, published: &[u64]) -> Vec<FlowAudit> {
        let account = |((audit, &published), (reliability, order, priority)): ((&Audit, _), _)| {
            let findings = audit.findings(published);
            let is_whole = findings.lost == 0 || reliability == Reliability::BestEffort;
            let is_exact = findings.duplicated + findings.out_of_order == 0 || self.name == "group";
            let flow = format!("{reliability}, {order}, {priority}");
            FlowAudit {
                subscriber: self.name,
                flow,
                findings,
                holds: is_whole && is_exact && findings.delivered > 0,
            }
        };
        self.audits.borrow().iter().zip(published).zip(FLOWS).map(account).collect()
    }
}
