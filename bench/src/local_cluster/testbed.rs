//! Makes the temporary clusters that workloads, `tidings demo` and `tidings sim live` run on.

use std::path::PathBuf;

use anyhow::Result;
use tidings_node::runtime::DEFAULT_LANES;

use super::cluster::LocalCluster;

/// Which program temporary clusters run, and where they keep their data.
pub struct Testbed {
    /// The `tidings` binary.
    pub program: PathBuf,
    /// Each cluster gets a temporary folder within this one, so this decides which disk is measured.
    pub parent_dir: PathBuf,
}

impl Testbed {
    /// For use within the `tidings` binary, whose nodes are further copies of the running program.
    /// Without `parent_dir`, clusters go in the system's temporary folder.
    pub fn of_current_exe(parent_dir: Option<PathBuf>) -> Result<Self> {
        Ok(Self {
            program: std::env::current_exe()?,
            parent_dir: parent_dir.unwrap_or_else(std::env::temp_dir),
        })
    }

    /// Starts a new cluster, and waits until it is healthy. `configs` has the text of each node's
    /// configuration file, and so also gives the number of nodes.
    pub async fn start(&self, configs: &[String], lanes: u8) -> Result<LocalCluster> {
        let mut cluster =
            LocalCluster::temporary(&self.program, &self.parent_dir, configs.len() as u8, lanes)?;
        for (node, config) in cluster.nodes.iter_mut().zip(configs) {
            let file = node.dir.with_extension("toml");
            std::fs::write(&file, config)?;
            node.set_config_file(file);
            node.start()?;
        }
        cluster.wait_until_healthy().await?;
        Ok(cluster)
    }

    /// Starts a cluster with the default number of lanes, whose nodes all have the same `config`.
    pub(crate) async fn start_uniform(&self, nodes: usize, config: &str) -> Result<LocalCluster> {
        self.start(&vec![config.to_owned(); nodes], DEFAULT_LANES).await
    }

    /// Starts a cluster of three nodes with the default settings.
    pub async fn start_three(&self) -> Result<LocalCluster> {
        self.start_uniform(3, "").await
    }
}
