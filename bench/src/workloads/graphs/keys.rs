//! The rate of a stage that keeps a count for each key, with a thousand keys and with very many.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use bytesize::ByteSize;
use serde::Serialize;

use super::plan::{FEW_KEYS, GraphsPlan};
use super::traffic::{INPUT_TOPIC, SinkAudit, Traffic, sink_topic};
use crate::local_cluster::{ClientProcess, Testbed};
use crate::measure::{Memory, ProcessSet, memory_bytes, rounded};
use crate::workloads::operator::{KEY_ATTRIBUTE, OperatorProgram};

const STAGE: &str = "totals";
const MIN_RATIO: f64 = 0.5;

/// The two runs, and how they compare.
#[derive(Debug, Serialize)]
pub struct ManyKeys {
    few: KeyedRun,
    many: KeyedRun,
    /// The rate with many keys, over that with few.
    ratio: f64,
}

/// One stage on a cluster of its own. It is timed once all of its keys exist.
#[derive(Debug, Serialize)]
struct KeyedRun {
    keys: u64,
    /// How many inputs were timed. As many came before them.
    inputs: u64,
    /// From the first publish to the last output.
    per_second: u64,
    /// The processors that were in use meanwhile.
    cores: Cores,
    /// The most resident memory that `tidings run` has had.
    peak_stage_bytes: u64,
    peak_node_bytes: u64,
    audits: Vec<SinkAudit>,
}

#[derive(Debug, Serialize)]
struct Cores {
    stage: f64,
    /// The program has one thread, so it would be the bottleneck only near 1.
    program: f64,
    nodes: f64,
}

impl ManyKeys {
    pub async fn measure(
        testbed: &Testbed,
        plan: &GraphsPlan,
        progress: &impl Fn(&str),
    ) -> Result<Self> {
        let run = async |keys| {
            progress(&format!("counting {} inputs over {keys} keys, twice", plan.keys));
            KeyedRun::measure(testbed, keys, plan).await
        };
        let (few, many) = (run(FEW_KEYS).await?, run(plan.keys).await?);
        Ok(Self { ratio: rounded(many.per_second as f64 / few.per_second as f64), few, many })
    }

    pub fn missed_target(&self) -> Option<String> {
        let (keys, ratio) = (self.many.keys, self.ratio);
        (ratio < MIN_RATIO).then(|| {
            format!("with {keys} keys the stage kept {ratio} of its rate, not {MIN_RATIO} at least")
        })
    }

    pub fn rows(&self) -> [[String; 2]; 3] {
        let [few, many] = [&self.few, &self.many].map(|run| {
            let Cores { stage, program, .. } = run.cores;
            [
                format!("a stage with {} keys", run.keys),
                format!(
                    "{}/s in {}; {stage:.2} cores, and {program:.2} for its program",
                    run.per_second,
                    ByteSize(run.peak_stage_bytes)
                ),
            ]
        });
        [few, many, ["the second rate over the first".into(), format!("{:.2}", self.ratio)]]
    }

    pub fn audits(&self) -> impl Iterator<Item = &SinkAudit> {
        self.few.audits.iter().chain(&self.many.audits)
    }
}

impl KeyedRun {
    /// Both runs have the same number of inputs, so that they differ in nothing but their keys.
    async fn measure(testbed: &Testbed, keys: u64, plan: &GraphsPlan) -> Result<Self> {
        let cluster = testbed.start_three().await?;
        let (out, command) = (sink_topic(STAGE), OperatorProgram::Count.command(&cluster)?);
        let mut arguments = vec!["run", STAGE, "--in", INPUT_TOPIC, "--out", &out];
        arguments.extend(["--key", KEY_ATTRIBUTE, "--protocol", "json", "--since", "start", "--"]);
        arguments.extend(command.iter().map(String::as_str));
        let mut stage = ClientProcess::start(&cluster, STAGE, &arguments)?;
        let pid = stage.pid()?;

        let inputs = plan.keys;
        let traffic = Traffic::connect(&cluster, &[STAGE], Some(keys), plan.payload_bytes).await?;
        let send_all = async || {
            for _ in 0..inputs {
                traffic.send().await?;
            }
            traffic.drain().await
        };
        let work = async {
            send_all().await?;
            let users =
                [ProcessSet::from_iter([pid]), ProcessSet::children_of(pid)?, cluster.processes()];
            let cpu_times = || users.iter().map(ProcessSet::cpu_time).collect::<Result<Vec<_>>>();
            let (before, started) = (cpu_times()?, Instant::now());
            send_all().await?;
            let (after, seconds) = (cpu_times()?, started.elapsed().as_secs_f64());
            let [stage, program, nodes] =
                [0, 1, 2].map(|user| rounded((after[user] - before[user]).as_secs_f64() / seconds));
            Ok((started, Cores { stage, program, nodes }))
        };
        let ((started, cores), audits) = tokio::select! {
            outcome = traffic.audit_during(work) => outcome?,
            Err(error) = stage.watch() => return Err(error),
        };
        let last = traffic.arrivals(STAGE).pop().filter(|&(_, at)| at > started);
        let span: Duration = last.context("the stage gave no more outputs")?.1 - started;
        Ok(Self {
            keys,
            inputs,
            per_second: (inputs as f64 / span.as_secs_f64()) as u64,
            cores,
            peak_stage_bytes: memory_bytes(pid, Memory::Peak)
                .context("Linux's /proc does not give the stage's memory")?,
            peak_node_bytes: cluster.peak_node_bytes()?,
            audits,
        })
    }
}
