//! The gaps in operators' outputs when their agent is killed, with a hot replica and with none.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use serde::Serialize;
use tidings_graph::documents::{AgentStatus, GraphStatus, OperatorStatus};
use tokio::time::sleep;

use super::agents::{Agents, PROGRAM, holders, working_copies};
use super::plan::GraphsPlan;
use super::traffic::{INPUT_TOPIC, SinkAudit, Traffic, sink_topic};
use crate::local_cluster::Testbed;
use crate::measure::{Distribution, Fault, milliseconds};
use crate::workloads::operator::{KEY_ATTRIBUTE, OperatorProgram};

const AGENTS: usize = 3;
/// Each operator with its number of replicas. It counts the source's inputs by key, and has a sink of its
/// own name.
const OPERATORS: [(&str, u32); 4] = [("hot-1", 2), ("hot-2", 2), ("single-1", 1), ("single-2", 1)];
const KEYS: u64 = 100;
const INPUTS_PER_SECOND: u32 = 100;
/// How long all runs undisturbed before each kill, at least. Up to half as much again is added at random,
/// so that kills do not keep step with the agents' heartbeats.
const CALM: Duration = Duration::from_secs(1);
const MAX_HOT_GAP_MS: f64 = 1000.0;
const MAX_UNREPLICATED_GAP_MS: f64 = 3000.0;

/// The result of killing several agents, one at a time.
#[derive(Debug, Serialize)]
pub struct Takeover {
    /// The gaps of the operators that had a hot replica.
    hot: Gaps,
    /// The gaps of the operators that had to be placed elsewhere.
    unreplicated: Gaps,
    kills: Vec<Kill>,
    audits: Vec<SinkAudit>,
}

#[derive(Debug, Serialize)]
struct Kill {
    agent: String,
    /// Whether the agent was the one that places operators.
    was_controller: bool,
    /// One for each operator that the agent held.
    outages: Vec<Outage>,
}

#[derive(Debug, Serialize)]
struct Outage {
    operator: String,
    had_replica: bool,
    /// The longest time between two outputs, from the kill until the graph was whole on the other agents.
    gap_ms: f64,
    /// From the kill to the output of the first input that was published after it.
    failover_ms: f64,
}

/// Sums up the outages of one kind of operator.
#[derive(Debug, Serialize)]
struct Gaps {
    outages: usize,
    median_ms: f64,
    worst_ms: f64,
}

impl Gaps {
    fn of(kills: &[Kill], had_replica: bool) -> Result<Self> {
        let gaps = Distribution::of(outages(kills, had_replica).map(|outage| outage.gap_ms));
        let gaps = gaps.context("no killed agent held an operator of each kind")?;
        Ok(Self { outages: gaps.count(), median_ms: gaps.percentile(50), worst_ms: gaps.max() })
    }
}

impl Takeover {
    pub async fn measure(
        testbed: &Testbed,
        plan: &GraphsPlan,
        progress: &impl Fn(&str),
    ) -> Result<Self> {
        progress(&format!("killing an agent {} times", plan.kills));
        let cluster = testbed.start_three().await?;
        let mut agents =
            Agents::run_graph(&cluster, AGENTS, OperatorProgram::Count, &graph_file()).await?;
        let sinks = OPERATORS.map(|(name, _)| name);
        let traffic = Traffic::connect(&cluster, &sinks, Some(KEYS), plan.payload_bytes).await?;
        let kill_all = async {
            let mut kills = Vec::new();
            for _ in 0..plan.kills {
                let kill = kill_one(&mut agents, &traffic, &kills).await?;
                progress(&kill.describe());
                kills.push(kill);
            }
            Ok(kills)
        };
        let work = async {
            tokio::select! {
                kills = kill_all => kills,
                Err(error) = traffic.send_steadily(INPUTS_PER_SECOND, Duration::MAX) => Err(error),
            }
        };
        let (kills, audits) = traffic.audit_during(work).await?;
        let (hot, unreplicated) = (Gaps::of(&kills, true)?, Gaps::of(&kills, false)?);
        Ok(Self { hot, unreplicated, kills, audits })
    }

    pub fn missed_targets(&self) -> Vec<String> {
        let mut missed = Vec::new();
        for (what, ms, max_ms) in [
            ("a hot replica's takeover", self.hot.worst_ms, MAX_HOT_GAP_MS),
            ("running an operator elsewhere", self.unreplicated.worst_ms, MAX_UNREPLICATED_GAP_MS),
        ] {
            if ms > max_ms {
                missed.push(format!("{what} took {ms} ms, not {max_ms} ms at most"));
            }
        }
        missed
    }

    pub fn rows(&self) -> [[String; 2]; 2] {
        [("with a hot replica", &self.hot), ("with no replica", &self.unreplicated)].map(
            |(kind, Gaps { outages, median_ms, worst_ms })| {
                [
                    format!("gap when an agent is killed, {kind}"),
                    format!("median {median_ms} ms, worst {worst_ms} ms, of {outages}"),
                ]
            },
        )
    }

    pub fn audits(&self) -> &[SinkAudit] {
        &self.audits
    }
}

impl Kill {
    fn describe(&self) -> String {
        let role = if self.was_controller { ", the controller" } else { "" };
        let gaps = self.outages.iter().map(|it| format!("{} {} ms", it.operator, it.gap_ms));
        format!("killed {}{role}: {}", self.agent, Vec::from_iter(gaps).join(", "))
    }
}

fn outages(kills: &[Kill], had_replica: bool) -> impl Iterator<Item = &Outage> {
    kills.iter().flat_map(|kill| &kill.outages).filter(move |it| it.had_replica == had_replica)
}

fn graph_file() -> String {
    let mut file =
        format!("[source.feed]\ntopics = '{INPUT_TOPIC}'\nrates = {INPUTS_PER_SECOND}\n");
    for (name, replicas) in OPERATORS {
        let topic = sink_topic(name);
        file += &format!(
            "[operator.{name}]\nuse = '{PROGRAM}'\nin = 'feed'\nkey = '{KEY_ATTRIBUTE}'\n\
             cost = '1ms'\nreplicas = {replicas}\n\
             [sink.{name}]\nin = '{name}'\ntopic = '{topic}'\n"
        );
    }
    file
}

/// Kills an agent, waits until the others run all of the graph, and starts the agent again.
async fn kill_one(agents: &mut Agents<'_>, traffic: &Traffic, earlier: &[Kill]) -> Result<Kill> {
    let calm = async {
        traffic.wait_for_outputs(traffic.sent_count()).await?;
        sleep(CALM.mul_f64(1.0 + fastrand::f64() / 2.0)).await;
        Ok(())
    };
    agents.observe_during(calm, |_| {}).await?;
    let before = agents.wait_until("all replicas to be hot", is_whole).await?;
    let victim = choose_victim(&before, earlier).context("there is no agent")?;

    let fault = Fault { at: Instant::now(), next_number: traffic.sent_count() };
    agents.kill(&victim.name).await?;
    let has_recovered = |status: &GraphStatus| {
        is_whole(status) && status.agents.iter().all(|agent| agent.name != victim.name)
    };
    agents.wait_until("the other agents to take over", has_recovered).await?;
    traffic.wait_for_outputs(traffic.sent_count()).await?;

    let mut outages = Vec::new();
    for operator in held_by(&before, victim) {
        let arrivals = traffic.arrivals(&operator.name);
        let since_kill = arrivals.windows(2).filter(|pair| pair[1].1 > fault.at);
        let gap = since_kill.map(|pair| pair[1].1 - pair[0].1).max();
        let Some((gap, failover)) = gap.zip(fault.failover_time(&arrivals)) else {
            bail!("{} gave no output after the kill", operator.name);
        };
        outages.push(Outage {
            operator: operator.name.clone(),
            had_replica: operator.replicas > 1,
            gap_ms: milliseconds(gap),
            failover_ms: milliseconds(failover),
        });
    }
    agents.start(&victim.name).await?;
    Ok(Kill { agent: victim.name.clone(), was_controller: victim.is_controller, outages })
}

fn is_whole(status: &GraphStatus) -> bool {
    status.is_running
        && status.agents.iter().any(|agent| agent.is_controller)
        && status.operators.iter().all(|it| working_copies(it) == it.replicas as usize)
}

fn held_by<'a>(
    status: &'a GraphStatus,
    agent: &AgentStatus,
) -> impl Iterator<Item = &'a OperatorStatus> {
    status.operators.iter().filter(|operator| holders(operator).any(|name| name == agent.name))
}

/// An agent that holds the kind of operator that has been measured less. If there is a choice, every other
/// kill is of the controller.
fn choose_victim<'a>(status: &'a GraphStatus, earlier: &[Kill]) -> Option<&'a AgentStatus> {
    let wants_replica = outages(earlier, true).count() <= outages(earlier, false).count();
    let wants_controller = earlier.last().is_none_or(|kill| !kill.was_controller);
    status.agents.iter().max_by_key(|agent| {
        let has_kind = held_by(status, agent).any(|it| (it.replicas > 1) == wants_replica);
        (has_kind, agent.is_controller == wants_controller, held_by(status, agent).count())
    })
}
