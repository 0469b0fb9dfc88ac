//! The stages of a chaos run: `tidings run` processes that copy the inputs with `cat`.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Result, bail};
use futures_util::future::select_all;
use tidings_node::runtime::STOP_WITH_STDIN;
use tokio::process::{Child, Command};

use super::topic::{STAGES, Topic};
use crate::local_cluster::LocalCluster;

/// The running stages. Dropping this kills their processes.
pub struct Stages {
    /// Each process with the write end of its standard input. The stage stops if that is closed.
    processes: Vec<(Child, Option<tokio::process::ChildStdin>)>,
    logs: Vec<PathBuf>,
}

impl Stages {
    /// Spawns `STAGES` stages, each of which copies one input topic to an output topic of its own.
    pub fn start(cluster: &LocalCluster) -> Result<Self> {
        let context = cluster.write_context()?;
        let mut stages = Self { processes: Vec::new(), logs: Vec::new() };
        for stage in 0..STAGES {
            let name = format!("stage-{stage}");
            let output = Topic::Output(stage);
            let log = cluster.dir().join(format!("{name}.log"));
            let mut child = Command::new(cluster.program())
                .arg("--context")
                .arg(&context)
                .args(["run", &name, "--in", &output.source().name(), "--out", &output.name()])
                .args(["--since", "start", "--", "cat"])
                .env(STOP_WITH_STDIN, "1")
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .stderr(File::create(&log)?)
                .kill_on_drop(true)
                .spawn()?;
            let stdin = child.stdin.take();
            stages.processes.push((child, stdin));
            stages.logs.push(log);
        }
        Ok(stages)
    }

    /// Returns only if a stage stops, with the last line of its log.
    pub async fn watch(&mut self) -> Result<()> {
        let ends = self.processes.iter_mut().map(|(child, _)| Box::pin(child.wait()));
        let (status, stage, _) = select_all(ends).await;
        let log = fs::read_to_string(&self.logs[stage])?;
        let last = log.lines().last().unwrap_or_default();
        bail!("stage-{stage} stopped ({}): {last}", status?)
    }
}
