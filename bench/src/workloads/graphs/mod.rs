//! `tidings bench graphs`: keyed stages, agents and graphs, on real processes.
//!
//! Each part has a file and a cluster of its own. `agents` runs a graph, and `traffic` publishes its inputs
//! and audits its outputs.

mod agents;
mod completeness;
mod keys;
mod plan;
mod replicas;
mod scaling;
mod takeover;
mod traffic;

use anyhow::{Context as _, Result, bail};
use serde::Serialize;

use self::keys::ManyKeys;
pub use self::plan::{GraphsPart, GraphsPlan};
use self::replicas::Replicas;
use self::scaling::Scaling;
use self::takeover::Takeover;
use self::traffic::SinkAudit;
use crate::local_cluster::Testbed;

/// The results of the parts that were run.
#[derive(Debug, Default, Serialize)]
pub struct Graphs {
    takeover: Option<Takeover>,
    keys: Option<ManyKeys>,
    scaling: Option<Scaling>,
    replicas: Option<Replicas>,
    /// Each target that the run has missed, in words. A quick run is too short to be judged, and has none.
    missed: Vec<String>,
}

impl Graphs {
    /// The header for [`Self::rows`].
    pub const COLUMNS: [&str; 2] = ["MEASURE", "RESULT"];
    /// The header for [`Self::replica_rows`].
    pub const REPLICA_COLUMNS: [&str; 7] = Replicas::COLUMNS;

    /// Runs the parts one after another. `progress` is told of each step as it begins or ends.
    pub async fn measure(
        testbed: &Testbed,
        plan: &GraphsPlan,
        parts: &[GraphsPart],
        progress: impl Fn(&str),
    ) -> Result<Self> {
        plan.validate()?;
        let mut run = Self::default();
        if parts.contains(&GraphsPart::Takeover) {
            let part = Takeover::measure(testbed, plan, &progress).await.context("takeover")?;
            run.missed.extend(part.missed_targets());
            run.takeover = Some(part);
        }
        if parts.contains(&GraphsPart::Keys) {
            let part = ManyKeys::measure(testbed, plan, &progress).await.context("keys")?;
            run.missed.extend(part.missed_target());
            run.keys = Some(part);
        }
        if parts.contains(&GraphsPart::Scaling) {
            let part = Scaling::measure(testbed, plan, &progress).await.context("scaling")?;
            run.missed.extend(part.missed_targets());
            run.scaling = Some(part);
        }
        if parts.contains(&GraphsPart::Replicas) {
            let part = Replicas::measure(testbed, plan, &progress).await.context("replicas")?;
            run.missed.extend(part.missed_targets());
            run.replicas = Some(part);
        }
        if plan.is_quick {
            run.missed.clear();
        }
        Ok(run)
    }

    /// A table row for each measure of the takeover, the keys and the scaling, and one for the audit.
    pub fn rows(&self) -> Vec<[String; 2]> {
        let mut rows = Vec::new();
        rows.extend(self.takeover.iter().flat_map(Takeover::rows));
        rows.extend(self.keys.iter().flat_map(ManyKeys::rows));
        rows.extend(self.scaling.iter().flat_map(Scaling::rows));
        let outputs: u64 = self.audits().map(SinkAudit::expected).sum();
        let verdict = if self.audits().all(|audit| audit.holds) { "kept" } else { "BROKEN" };
        rows.push([format!("each of {outputs} outputs arrives once"), verdict.into()]);
        rows
    }

    /// A table row for each way of replicating, if that part was run.
    pub fn replica_rows(&self) -> Option<Vec<[String; 7]>> {
        self.replicas.as_ref().map(Replicas::rows)
    }

    /// Fails if an output was lost, repeated or wrong, or a target was missed.
    pub fn check(&self) -> Result<()> {
        if let Some(audit) = self.audits().find(|audit| !audit.holds) {
            bail!("{audit}");
        }
        if !self.missed.is_empty() {
            bail!("a target was missed: {}", self.missed.join("; "));
        }
        Ok(())
    }

    fn audits(&self) -> impl Iterator<Item = &SinkAudit> {
        let takeover = self.takeover.iter().flat_map(Takeover::audits);
        let keys = self.keys.iter().flat_map(ManyKeys::audits);
        let scaling = self.scaling.iter().flat_map(Scaling::audits);
        takeover.chain(keys).chain(scaling).chain(self.replicas.iter().flat_map(Replicas::audits))
    }
}
