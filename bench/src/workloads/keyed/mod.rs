//! `tidings bench keyed`: what very many keys, ids and pending schedules cost in time and memory.

mod firing;
mod items;
mod plan;
mod restart;

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use bytesize::ByteSize;
use serde::Serialize;
use tidings_client::status::ClusterStatus;
use tidings_client::{Client, Policy};

use self::firing::Firing;
use self::items::{ID_TOPIC, Items, Kind, SCHEDULE_TOPIC, bucket_topic};
pub use self::plan::KeyedPlan;
use self::restart::time_restart;
use crate::local_cluster::{LocalCluster, Testbed};
use crate::measure::{Memory, milliseconds};

/// The target for each node's peak of resident memory.
const MAX_MEMORY: ByteSize = ByteSize::mib(600);
/// The target for the time from a restart until the nodes serve.
const MAX_RESTART_MS: f64 = 3000.0;
/// The target for the lateness of schedules, at the 99th percentile.
const MAX_LATENESS_MS: f64 = 100.0;
/// Ids are remembered for this long, so that none is forgotten however slow the machine is.
const DEDUP_WINDOW: Duration = Duration::from_secs(3600);
/// How long random keys are read.
const GET_TIME: Duration = Duration::from_secs(2);
/// How many random items of each kind are checked after the restarts.
const SPOT_CHECKS: usize = 1000;

/// One node's resident memory, in bytes.
#[derive(Debug, Serialize)]
struct NodeMemory {
    node: String,
    /// Before anything was stored.
    empty_bytes: u64,
    /// Once all was stored, and the schedules that were due had fired.
    loaded_bytes: u64,
    /// After the restart of all nodes, and the checks that follow it.
    restarted_bytes: u64,
    /// The most at any time.
    peak_bytes: u64,
}

/// The failovers that the load alone has caused.
#[derive(Debug, Serialize)]
struct Failovers {
    /// How often a node was suspected.
    suspicions: u64,
    /// How many lanes ended with another leader than they began with.
    moved_lanes: usize,
    /// How many of the clients ended on another broker than they began on.
    moved_clients: usize,
}

/// The result of storing very many keys, ids and schedules on three nodes.
#[derive(Debug, Serialize)]
pub struct Keyed {
    count: u64,
    load_keys_ms: f64,
    load_ids_ms: f64,
    /// The time to store the schedules that stay pending, and those that fire.
    load_schedules_ms: f64,
    gets_per_second: u64,
    firing: Firing,
    failovers: Failovers,
    /// From starting the killed leader of the bucket's lane until it has served each kind of request.
    restart_one_ms: f64,
    /// The same for every node, after all were killed.
    restart_all_ms: f64,
    memory: Vec<NodeMemory>,
    /// Each target that the run has missed, in words.
    missed: Vec<String>,
}

impl Keyed {
    /// The header for [`Self::rows`].
    pub const COLUMNS: [&str; 2] = ["MEASURE", "RESULT"];
    /// The header for [`Self::memory_rows`].
    pub const MEMORY_COLUMNS: [&str; 5] = ["NODE", "EMPTY", "LOADED", "RESTARTED", "PEAK"];

    /// Runs `plan` on a new cluster, and tells `announce` as each step begins. Fails at a wrong answer.
    pub async fn measure(
        testbed: &Testbed,
        plan: &KeyedPlan,
        announce: impl Fn(&str),
    ) -> Result<Self> {
        plan.validate()?;
        let count = plan.count;
        let mut cluster = testbed.start_three().await?;
        // A new cluster moves leaders to spread them, which would count as failovers.
        cluster.wait_until(are_leaders_spread).await?;
        let clients =
            [cluster.client_of(0).await?, cluster.client_of(1).await?, cluster.client_of(2).await?];
        let [writer, subscriber, _] = &clients;
        let mut policy = Policy::new(ID_TOPIC);
        policy.dedup = Some(DEDUP_WINDOW);
        writer.set_policy(policy).await?;
        let status_before = writer.status().await?;
        let mut memory = NodeMemory::of_empty(&cluster)?;
        let items = Items::new(writer.clone(), plan.payload_bytes)?;

        announce(&format!("putting {count} keys"));
        let load_keys = items.put(0..count).await.context("putting keys")?;
        announce(&format!("publishing {count} ids"));
        let load_ids = items.publish(0..count).await.context("publishing ids")?;
        announce(&format!(
            "storing {count} schedules, and firing {} more at {} a second",
            plan.firing_count(),
            plan.rate
        ));
        let subscription = subscriber.subscribe(SCHEDULE_TOPIC).await?;
        let (firing, load_schedules) =
            Firing::measure(&items, subscription, plan).await.context("the schedules")?;
        announce("getting random keys");
        let gets_per_second = time_gets(&items, count).await?;
        let failovers = Failovers::since(&status_before, &cluster, &clients).await?;
        for (memory, node) in memory.iter_mut().zip(&cluster.nodes) {
            memory.loaded_bytes = node.memory_bytes(Memory::Resident)?;
        }
        for client in clients {
            client.close().await;
        }

        announce("restarting one node, and then all");
        let leader = cluster.home_leader(&bucket_topic()).await?;
        let mut restarts = Vec::new();
        for victims in [&[leader][..], &[0, 1, 2]] {
            // A restart resets a node's peak.
            NodeMemory::note_peaks(&mut memory, &cluster)?;
            restarts.push(time_restart(&mut cluster, victims, plan).await?);
            cluster.wait_until_healthy().await?;
        }
        spot_check(&cluster, plan).await.context("after the restarts")?;
        for (memory, node) in memory.iter_mut().zip(&cluster.nodes) {
            memory.restarted_bytes = node.memory_bytes(Memory::Resident)?;
        }
        NodeMemory::note_peaks(&mut memory, &cluster)?;

        let mut run = Self {
            count,
            load_keys_ms: milliseconds(load_keys),
            load_ids_ms: milliseconds(load_ids),
            load_schedules_ms: milliseconds(load_schedules),
            gets_per_second,
            firing,
            failovers,
            restart_one_ms: milliseconds(restarts[0]),
            restart_all_ms: milliseconds(restarts[1]),
            memory,
            missed: Vec::new(),
        };
        run.missed = run.missed_targets();
        Ok(run)
    }

    fn missed_targets(&self) -> Vec<String> {
        let mut missed = Vec::new();
        for NodeMemory { node, peak_bytes, .. } in &self.memory {
            if *peak_bytes >= MAX_MEMORY.0 {
                missed
                    .push(format!("{node} took {}, not under {MAX_MEMORY}", ByteSize(*peak_bytes)));
            }
        }
        for (what, ms, max_ms) in [
            ("serving after a restart of one node", self.restart_one_ms, MAX_RESTART_MS),
            ("serving after a restart of all nodes", self.restart_all_ms, MAX_RESTART_MS),
            ("firing a schedule, at p99,", self.firing.p99_ms, MAX_LATENESS_MS),
        ] {
            if ms > max_ms {
                missed.push(format!("{what} took {ms} ms, not {max_ms} ms at most"));
            }
        }
        if 2 * self.firing.timed < self.firing.due {
            missed.push(
                "storing schedules slowed so much that most came due before it ended, and were not timed"
                    .into(),
            );
        }
        missed
    }

    /// Fails if a schedule fired wrongly, or a target was missed.
    pub fn check(&self) -> Result<()> {
        self.firing.check()?;
        if !self.missed.is_empty() {
            bail!("with {} of each, a target was missed: {}", self.count, self.missed.join("; "));
        }
        Ok(())
    }

    /// A table row for each measure: its name and its result.
    pub fn rows(&self) -> [[String; 2]; 9] {
        let Firing { due, timed, early, lost, repeated, p50_ms, p99_ms, max_ms } = self.firing;
        let Failovers { suspicions, moved_lanes, moved_clients } = self.failovers;
        let load = |what: &str, count: u64, ms: f64| {
            [format!("store {count} {what}"), format!("{ms} ms, {:.0}/s", count as f64 * 1e3 / ms)]
        };
        [
            load("keys", self.count, self.load_keys_ms),
            load("ids", self.count, self.load_ids_ms),
            load("schedules", self.count + due, self.load_schedules_ms),
            ["get random keys".into(), format!("{}/s", self.gets_per_second)],
            [
                format!("fire {due} schedules"),
                format!("{early} early, {lost} lost, {repeated} twice"),
            ],
            [
                format!("lateness of {timed}"),
                format!("{p50_ms} ms p50, {p99_ms} ms p99, {max_ms} ms max"),
            ],
            [
                "failovers meanwhile".into(),
                format!(
                    "{suspicions} suspicions, {moved_lanes} lanes and {moved_clients} clients moved"
                ),
            ],
            ["one killed node serves again".into(), format!("{} ms", self.restart_one_ms)],
            ["all killed nodes serve again".into(), format!("{} ms", self.restart_all_ms)],
        ]
    }

    /// A table row for each node's resident memory.
    pub fn memory_rows(&self) -> impl Iterator<Item = [String; 5]> {
        self.memory.iter().map(|of| {
            let [empty, loaded, restarted, peak] =
                [of.empty_bytes, of.loaded_bytes, of.restarted_bytes, of.peak_bytes]
                    .map(|bytes| ByteSize(bytes).to_string());
            [of.node.clone(), empty, loaded, restarted, peak]
        })
    }

    /// How each time and the memory have grown, from a `smaller` run to this one.
    pub fn growth_from(&self, smaller: &Self) -> Vec<Growth> {
        let pairs = smaller.costs().into_iter().zip(self.costs());
        Vec::from_iter(pairs.map(|((measure, smaller), (_, larger))| Growth {
            measure,
            smaller,
            larger,
            ratio: larger / smaller,
        }))
    }

    /// The figures that should grow no faster than the count. Memory is that of the node with the most.
    fn costs(&self) -> [(&'static str, f64); 10] {
        let mib = |bytes: fn(&NodeMemory) -> u64| {
            self.memory.iter().map(bytes).max().unwrap_or(0) as f64 / f64::from(1 << 20)
        };
        // Both runs fire equally many schedules, whose share of the time would flatter the ratio.
        let pending_share = self.count as f64 / (self.count + self.firing.due) as f64;
        [
            ("store the keys, ms", self.load_keys_ms),
            ("store the ids, ms", self.load_ids_ms),
            ("store the pending schedules, ms", self.load_schedules_ms * pending_share),
            ("get 100,000 random keys, ms", 1e8 / self.gets_per_second as f64),
            ("lateness at p99, ms", self.firing.p99_ms),
            ("restart one node, ms", self.restart_one_ms),
            ("restart all nodes, ms", self.restart_all_ms),
            ("memory when loaded, MiB", mib(|of| of.loaded_bytes)),
            ("peak memory, MiB", mib(|of| of.peak_bytes)),
            (
                "peak above an empty node, MiB",
                mib(|of| of.peak_bytes.saturating_sub(of.empty_bytes)),
            ),
        ]
    }
}

/// One figure of two runs of different sizes.
#[derive(Debug, Serialize)]
pub struct Growth {
    measure: &'static str,
    smaller: f64,
    larger: f64,
    ratio: f64,
}

impl Growth {
    /// The header for [`Self::row`].
    pub const COLUMNS: [&str; 4] = ["MEASURE", "A TENTH", "ALL", "RATIO"];

    /// The figure as a row of a table.
    pub fn row(&self) -> [String; 4] {
        let Self { measure, smaller, larger, ratio } = *self;
        [measure.into(), format!("{smaller:.1}"), format!("{larger:.1}"), format!("{ratio:.2}")]
    }
}

impl NodeMemory {
    fn of_empty(cluster: &LocalCluster) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for node in &cluster.nodes {
            all.push(Self {
                node: node.name.clone(),
                empty_bytes: node.memory_bytes(Memory::Resident)?,
                loaded_bytes: 0,
                restarted_bytes: 0,
                peak_bytes: 0,
            });
        }
        Ok(all)
    }

    /// Raises each node's peak to that of its present process.
    fn note_peaks(all: &mut [Self], cluster: &LocalCluster) -> Result<()> {
        for (memory, node) in all.iter_mut().zip(&cluster.nodes) {
            memory.peak_bytes = memory.peak_bytes.max(node.memory_bytes(Memory::Peak)?);
        }
        Ok(())
    }
}

impl Failovers {
    /// What has happened since the status `before`, when each node had one of `clients`.
    async fn since(
        before: &ClusterStatus,
        cluster: &LocalCluster,
        clients: &[Client],
    ) -> Result<Self> {
        let after = clients[0].status().await?;
        let suspicions = |status: &ClusterStatus| {
            status.nodes.iter().map(|node| node.times_suspected).sum::<u64>()
        };
        let lanes = before.lanes.iter().zip(&after.lanes);
        let brokers = clients.iter().map(Client::broker).zip(&cluster.nodes);
        Ok(Self {
            suspicions: suspicions(&after).saturating_sub(suspicions(before)),
            moved_lanes: lanes.filter(|(before, after)| before.leader != after.leader).count(),
            moved_clients: brokers.filter(|(now, first)| now.as_ref() != Some(&first.name)).count(),
        })
    }
}

/// Whether each node leads its share of the lanes.
fn are_leaders_spread(status: &ClusterStatus) -> bool {
    status.nodes.iter().all(|node| {
        let led = status.lanes.iter().filter(|lane| lane.leader.as_ref() == Some(&node.name));
        led.count() >= status.lanes.len() / status.nodes.len()
    })
}

/// Gets random keys of the first `count` for `GET_TIME`, and returns the gets a second.
async fn time_gets(items: &Items, count: u64) -> Result<u64> {
    let started = Instant::now();
    let mut random = fastrand::Rng::with_seed(1);
    let numbers =
        std::iter::from_fn(|| (started.elapsed() < GET_TIME).then(|| random.u64(..count)));
    let gets = items.check_each(Kind::Key, numbers).await?;
    Ok((gets as f64 / started.elapsed().as_secs_f64()) as u64)
}

/// Checks random items of each kind.
async fn spot_check(cluster: &LocalCluster, plan: &KeyedPlan) -> Result<()> {
    let items = Items::new(Client::connect(cluster.context.clone()).await?, plan.payload_bytes)?;
    for kind in [Kind::Key, Kind::Id, Kind::Schedule] {
        let numbers = std::iter::repeat_with(|| fastrand::u64(..plan.count));
        items.check_each(kind, numbers.take(SPOT_CHECKS)).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A run that just meets every target.
    fn run_at_the_targets() -> Keyed {
        let peak_bytes = MAX_MEMORY.0 - 1;
        Keyed {
            count: 1000,
            load_keys_ms: 10.0,
            load_ids_ms: 10.0,
            load_schedules_ms: 10.0,
            gets_per_second: 1000,
            firing: Firing { due: 10, timed: 5, p99_ms: 100.0, ..Firing::default() },
            failovers: Failovers { suspicions: 0, moved_lanes: 0, moved_clients: 0 },
            restart_one_ms: 3000.0,
            restart_all_ms: 3000.0,
            memory: vec![NodeMemory {
                node: "n1".into(),
                empty_bytes: 0,
                loaded_bytes: 0,
                restarted_bytes: 0,
                peak_bytes,
            }],
            missed: Vec::new(),
        }
    }

    #[test]
    fn each_target_is_judged() {
        assert_eq!(run_at_the_targets().missed_targets(), [""; 0]);
        let changes: [fn(&mut Keyed); 5] = [
            |run| run.memory[0].peak_bytes += 1,
            |run| run.restart_one_ms += 1.0,
            |run| run.restart_all_ms += 1.0,
            |run| run.firing.p99_ms += 1.0,
            |run| run.firing.timed -= 1,
        ];
        for change in changes {
            let mut run = run_at_the_targets();
            change(&mut run);
            run.missed = run.missed_targets();
            assert!(run.missed.len() == 1 && run.check().is_err(), "{run:?}");
        }
    }
}
