//! `tidings agent` processes on a local cluster, with one graph, and what they report of it.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use serde_json::json;
use tidings_client::{Client, Watch, WatchEvent};
use tidings_graph::documents::{BUCKET, Documents, GraphStatus, OperatorStatus, Role};
use tokio::time::timeout;

use crate::local_cluster::{ClientProcess, LocalCluster};
use crate::workloads::operator::OperatorProgram;

/// The graph's name, which is also that of its file.
const GRAPH: &str = "bench";
const OPERATORS_FOLDER: &str = "operators";
/// What every operator of the graph must `use`.
pub const PROGRAM: &str = "program";
/// Each agent lets one worker be busy at a time.
const CPUS: &str = "1";
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// The agents `a1`, `a2` and so on. Dropping this kills them.
pub struct Agents<'a> {
    cluster: &'a LocalCluster,
    processes: BTreeMap<String, ClientProcess>,
    _client: Client,
    changes: Watch,
    documents: Documents,
}

impl<'a> Agents<'a> {
    /// Starts `count` agents that define `program`, and applies the graph whose file has this text.
    /// Returns once that runs.
    pub async fn run_graph(
        cluster: &'a LocalCluster,
        count: usize,
        program: OperatorProgram,
        graph: &str,
    ) -> Result<Self> {
        let folder = cluster.dir().join(OPERATORS_FOLDER);
        fs::create_dir(&folder)?;
        // A list of strings in JSON is one in TOML too.
        let (command, protocol) = (json!(program.command(cluster)?), program.protocol());
        let definition = format!("command = {command}\nprotocol = \"{protocol}\"\n");
        fs::write(folder.join(format!("{PROGRAM}.toml")), definition)?;
        let file = format!("{GRAPH}.toml");
        fs::write(cluster.dir().join(&file), graph)?;

        let client = Client::connect(cluster.context.clone()).await?;
        let mut agents = Self {
            cluster,
            processes: BTreeMap::new(),
            changes: client.bucket(BUCKET)?.watch("#").await?,
            _client: client,
            documents: Documents::default(),
        };
        for number in 1..=count {
            agents.start(&format!("a{number}")).await?;
        }
        ClientProcess::start(cluster, "apply", &["graph", "apply", &file])?.finish().await?;
        agents.wait_until("the graph to run", |status| status.is_running).await?;
        Ok(agents)
    }

    /// Starts an agent, and waits until it has its lease. It must have none from before.
    pub async fn start(&mut self, name: &str) -> Result<()> {
        let arguments = ["agent", "--operators", OPERATORS_FOLDER, "--cpus", CPUS, "--name", name];
        let process = ClientProcess::start(self.cluster, name, &arguments)?;
        self.processes.insert(name.to_owned(), process);
        let started = Instant::now();
        while !self.documents.leases().contains_key(name) {
            if started.elapsed() > WAIT_TIMEOUT {
                bail!("the agent {name} did not become ready");
            }
            self.take_change().await?;
        }
        Ok(())
    }

    /// Sends an agent SIGKILL, and waits until it is gone.
    pub async fn kill(&mut self, name: &str) -> Result<()> {
        self.processes.remove(name).context("no such agent runs")?.kill().await
    }

    /// Waits for the next change of the bucket, which agents make several times a second. Fails if an
    /// agent has stopped. This is safe to cancel.
    async fn take_change(&mut self) -> Result<()> {
        let event = timeout(Duration::from_secs(1), self.changes.next()).await;
        for process in self.processes.values_mut() {
            process.check_running()?;
        }
        let Ok(event) = event else { return Ok(()) };
        match event.context("the watch of the graphs' bucket ended")?? {
            WatchEvent::Put(entry) => {
                self.documents.insert(&entry.key, &entry.value, entry.revision);
            }
            WatchEvent::Deleted { key, .. } | WatchEvent::Expired { key, .. } => {
                self.documents.remove(&key);
            }
            _ => {}
        }
        Ok(())
    }

    /// Waits until the graph's status passes `test`, and returns that status.
    pub async fn wait_until(
        &mut self,
        awaited: &str,
        test: impl Fn(&GraphStatus) -> bool,
    ) -> Result<GraphStatus> {
        let started = Instant::now();
        loop {
            let status = self.documents.status(GRAPH).unwrap_or_default();
            if test(&status) {
                return Ok(status);
            }
            if started.elapsed() > WAIT_TIMEOUT {
                let problems = status.problems.join("; ");
                bail!("waited in vain for {awaited}; the graph is {}: {problems}", status.state);
            }
            self.take_change().await?;
        }
    }

    /// Runs `work`, and meanwhile shows `observe` the graph's status after each change.
    pub async fn observe_during<T>(
        &mut self,
        work: impl Future<Output = Result<T>>,
        mut observe: impl FnMut(&GraphStatus),
    ) -> Result<T> {
        tokio::pin!(work);
        loop {
            observe(&self.documents.status(GRAPH).context("the graph is gone")?);
            tokio::select! {
                outcome = &mut work => return outcome,
                change = self.take_change() => change?,
            }
        }
    }
}

/// How many of an operator's copies the plan has switched on, and their agents report as running the
/// program.
pub fn working_copies(operator: &OperatorStatus) -> usize {
    operator.copies.iter().filter(|copy| copy.is_on && copy.role >= Role::Hot).count()
}

/// The agents that hold any partition of an operator.
pub fn holders(operator: &OperatorStatus) -> impl Iterator<Item = &str> {
    let active = operator.copies.iter().filter(|copy| copy.role == Role::Active);
    active.map(|copy| copy.agent.as_str())
}
