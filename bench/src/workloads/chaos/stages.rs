//! The stages of a chaos run: `tidings run` processes that copy the inputs with `cat`, and the copies of
//! one keyed stage with partitions.

use anyhow::Result;
use futures_util::future::try_join_all;

use super::topic::{STAGES, Topic};
use crate::local_cluster::{ClientProcess, LocalCluster};
use crate::workloads::operator::{KEY_ATTRIBUTE, OperatorProgram};

const KEYED_COPIES: usize = 2;
const PARTITIONS: &str = "4";

/// The running stages. Dropping this kills their processes.
pub struct Stages {
    processes: Vec<ClientProcess>,
}

impl Stages {
    /// Spawns `STAGES` stages, each of which copies one input topic to an output topic of its own, and the
    /// copies of the stage that counts by key.
    pub fn start(cluster: &LocalCluster) -> Result<Self> {
        let start = |process: &str, stage: &str, output: Topic, rest: &[&str]| {
            let (input, output) = (output.source().name(), output.name());
            let common = ["run", stage, "--in", &input, "--out", &output, "--since", "start"];
            ClientProcess::start(cluster, process, &[&common, rest].concat())
        };
        let mut processes = Vec::new();
        for stage in 0..STAGES {
            let name = format!("stage-{stage}");
            processes.push(start(&name, &name, Topic::Output(stage), &["--", "cat"])?);
        }
        let command = OperatorProgram::Count.command(cluster)?;
        let mut keyed = vec!["--key", KEY_ATTRIBUTE, "--partitions", PARTITIONS];
        keyed.extend(["--protocol", "json", "--"]);
        keyed.extend(command.iter().map(String::as_str));
        for copy in 0..KEYED_COPIES {
            processes.push(start(&format!("totals-{copy}"), "totals", Topic::Totals, &keyed)?);
        }
        Ok(Self { processes })
    }

    /// Returns only if a stage stops, with the last line of its log.
    pub async fn watch(&mut self) -> Result<()> {
        try_join_all(self.processes.iter_mut().map(ClientProcess::watch)).await.map(drop)
    }
}
