//! The rolling upgrade of `bench chaos --upgrade-to`: to another program, back, there again, and final.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow, bail};
use serde::Serialize;
use tidings_client::FeatureLevels;
use tidings_client::status::ClusterStatus;
use tokio::process::Command;
use tokio::time::{sleep, timeout};

use crate::local_cluster::{LocalCluster, Testbed};

const FINALIZE_TIMEOUT: Duration = Duration::from_secs(60);

/// A step of the upgrade, and what the cluster reported once it was healthy again.
#[derive(Debug, Serialize)]
pub struct UpgradeStep {
    /// `upgrade`, `rollback` or `finalize`.
    step: &'static str,
    /// The node that was restarted. `None` for `finalize`.
    node: Option<String>,
    millis: u64,
    feature_level: u8,
    /// The range of each node, by its name.
    feature_levels: BTreeMap<String, FeatureLevels>,
}

impl UpgradeStep {
    /// The header for [`Self::row`].
    pub const COLUMNS: [&str; 5] = ["STEP", "NODE", "TOOK", "FEATURE LEVEL", "NODES' LEVELS"];

    /// The step as a row of a table.
    pub fn row(&self) -> [String; 5] {
        let ranges = self.feature_levels.iter().map(|(node, levels)| format!("{node}: {levels}"));
        [
            self.step.to_owned(),
            self.node.clone().unwrap_or("-".into()),
            format!("{} ms", self.millis),
            self.feature_level.to_string(),
            Vec::from_iter(ranges).join(", "),
        ]
    }
}

/// A `tidings` binary, and the feature levels that it knows.
struct Release {
    program: PathBuf,
    levels: FeatureLevels,
}

/// The two releases between which a cluster moves. They may be the same.
pub struct Upgrade {
    old: Release,
    new: Release,
}

impl Upgrade {
    /// Learns the levels of `program` from a cluster of one that runs nothing else. In the real run, a
    /// status that was merely out of date would look like that of a program with no new level.
    pub async fn prepare(testbed: &Testbed, program: &Path) -> Result<Self> {
        let probe = async {
            let mut cluster = LocalCluster::temporary(program, &testbed.parent_dir, 1, 1)?;
            cluster.nodes[0].start()?;
            let status = cluster.wait_until(|status| !ranges(status).is_empty()).await?;
            anyhow::Ok(status.nodes[0].feature_levels.expect("the wait was for that"))
        };
        let levels = probe.await.with_context(|| program.display().to_string())?;
        Ok(Self {
            old: Release { program: testbed.program.clone(), levels: FeatureLevels::OWN },
            new: Release { program: program.to_owned(), levels },
        })
    }

    /// Takes every step, with pauses that add up to `duration`, unless `should_stop` first. Fails if the
    /// cluster does not come to report the expected level and ranges after a step.
    pub async fn run(
        &self,
        cluster: &mut LocalCluster,
        duration: Duration,
        should_stop: impl Fn() -> bool,
    ) -> Result<Vec<UpgradeStep>> {
        let rounds = [("upgrade", &self.new), ("rollback", &self.old), ("upgrade", &self.new)];
        let pause = duration / (rounds.len() * cluster.nodes.len() + 2) as u32;
        let mut expected = Expected {
            level: self.old.levels.newest,
            ranges: cluster.nodes.iter().map(|node| (node.name.clone(), self.old.levels)).collect(),
        };
        expected.wait(cluster).await.context("before the upgrade")?;
        let mut steps = Vec::new();
        for (step, release) in rounds {
            for index in 0..cluster.nodes.len() {
                sleep(pause).await;
                if should_stop() {
                    return Ok(steps);
                }
                let started = Instant::now();
                let name = cluster.nodes[index].name.clone();
                expected.ranges.insert(name.clone(), release.levels);
                let restart = async {
                    let node = &mut cluster.nodes[index];
                    node.terminate().await?;
                    node.set_program(&release.program);
                    node.start()?;
                    expected.wait(cluster).await
                };
                let status = restart.await.with_context(|| format!("the {step} of {name}"))?;
                steps.push(record(step, Some(name), started, &status));
            }
        }
        sleep(pause).await;
        let started = Instant::now();
        self.finalize(cluster).await?;
        expected.level = self.new.levels.newest;
        let status = expected.wait(cluster).await.context("after finalizing")?;
        steps.push(record("finalize", None, started, &status));
        sleep(pause).await;
        Ok(steps)
    }

    /// Runs `cluster finalize` with the new program, as an operator would.
    async fn finalize(&self, cluster: &LocalCluster) -> Result<()> {
        let mut command = Command::new(&self.new.program);
        command.arg("--context").arg(cluster.write_context()?).args(["cluster", "finalize"]);
        let output =
            timeout(FINALIZE_TIMEOUT, command.stdin(Stdio::null()).kill_on_drop(true).output())
                .await
                .map_err(|_| anyhow!("`cluster finalize` did not end"))??;
        if !output.status.success() {
            let message = String::from_utf8_lossy(&output.stderr);
            bail!("`cluster finalize` failed: {}", message.trim().trim_start_matches("error: "));
        }
        Ok(())
    }
}

/// What the cluster must report after a step.
struct Expected {
    level: u8,
    ranges: BTreeMap<String, FeatureLevels>,
}

impl Expected {
    /// Waits until the cluster is healthy, and reports this.
    async fn wait(&self, cluster: &mut LocalCluster) -> Result<ClusterStatus> {
        let is_met = |status: &ClusterStatus| {
            status.feature_level == self.level && ranges(status) == self.ranges
        };
        cluster.wait_until(is_met).await.with_context(|| {
            format!("waiting for feature level {} and the ranges {:?}", self.level, self.ranges)
        })
    }
}

/// The range of each node that has reported one.
fn ranges(status: &ClusterStatus) -> BTreeMap<String, FeatureLevels> {
    status.nodes.iter().filter_map(|node| Some((node.name.clone(), node.feature_levels?))).collect()
}

fn record(
    step: &'static str,
    node: Option<String>,
    started: Instant,
    status: &ClusterStatus,
) -> UpgradeStep {
    UpgradeStep {
        step,
        node,
        millis: started.elapsed().as_millis() as u64,
        feature_level: status.feature_level,
        feature_levels: ranges(status),
    }
}
