//! `tidings dev`: runs a local cluster until it is interrupted.

use std::path::PathBuf;
use std::time::Duration;

use tidings_bench::local_cluster::{LocalCluster, LocalNode};
use tidings_node::runtime::{Directory, write_private};

use crate::config::{DEFAULT_LANES, MAX_LANES, NodeConfig};
use crate::failure::{Failure, Outcome};
use crate::local::context_file::save_context;
use crate::local::default_dir;
use crate::local::signals::interruption;
use crate::output::note;

/// Run a cluster of real processes on this machine, until Ctrl-C
#[derive(clap::Args)]
#[command(
    after_help = "Once the cluster is healthy, DIR holds context.toml and nodes.json. A node that \
                        dies is not restarted: nodes.json has the command that does so."
)]
pub struct Dev {
    /// How many nodes a new cluster has [default: 3]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=9))]
    brokers: Option<u8>,
    /// Where the cluster keeps its data [default: tidings/dev in the user's data folder]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Give a new cluster any free ports, rather than 7400, 1883 for MQTT and 7480 for HTTP, and up
    #[arg(long)]
    any_port: bool,
    /// A file of lanes, limits, failover timings, history and gateway settings for every node, as for `serve`
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Sites whose pages may use the cluster, such as http://localhost:8000
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<String>,
}

impl Dev {
    pub async fn run(self) -> Outcome {
        tokio::select! {
            biased;
            () = interruption()? => Ok(()),
            outcome = self.supervise() => outcome,
        }
    }

    /// How many lanes a new cluster gets.
    fn lanes(&self) -> Outcome<u8> {
        let Some(file) = &self.config else { return Ok(DEFAULT_LANES) };
        let lanes = NodeConfig::default().with_file_defaults(file)?.lanes;
        // A number that is out of range is left for the nodes to refuse, since they name the file.
        Ok(lanes.filter(|lanes| (1..=MAX_LANES).contains(lanes)).unwrap_or(DEFAULT_LANES))
    }

    /// Starts the cluster, writes its `context.toml` and `nodes.json`, and then reports each node
    /// that stops, and keeps the context working. Returns only with an error.
    async fn supervise(&self) -> Outcome {
        let dir = self.dir.clone().map_or_else(|| default_dir("dev"), Ok)?;
        let _lock = Directory::lock(&dir)?;
        let listing = dir.join("nodes.json");
        if listing.exists() {
            std::fs::remove_file(&listing)?;
        }
        let program = std::env::current_exe()?;
        let mut cluster =
            LocalCluster::open(&program, &dir, self.brokers, self.lanes()?, self.any_port)?;
        if let Some(file) = &self.config {
            let file = std::path::absolute(file)?;
            for node in &mut cluster.nodes {
                node.set_config_file(file.clone());
            }
        }
        cluster.start_with_gateways(&self.allow_origin).await?;
        let advice = save_context(&cluster.context, &dir, self.dir.is_none())?;
        write_private(
            &listing,
            &serde_json::to_string_pretty(&cluster.nodes).map_err(Failure::failed)?,
        )?;
        for node in &cluster.nodes {
            let LocalNode { name, address, mqtt, http, pid, .. } = node;
            note(format_args!(
                "{name} is up on {address}, with MQTT on {mqtt} and HTTP on {http}, as process {pid}"
            ));
        }
        note("`tidings dashboard` prints a link to the dashboard");
        note(format_args!("the cluster in {} is ready; {advice}", dir.display()));
        loop {
            tokio::time::sleep(Duration::from_millis(20)).await;
            if cluster.refresh_context()
                && let Err(failure) = save_context(&cluster.context, &dir, self.dir.is_none())
            {
                note(format_args!("warning: {}", failure.message));
            }
            for node in &mut cluster.nodes {
                if let Some(status) = node.reap() {
                    note(format_args!(
                        "{} stopped ({status}); see {}",
                        node.name,
                        node.log_file().display()
                    ));
                }
            }
        }
    }
}
