//! The nodes of a local cluster together: opening it, waiting for its health, and stopping it.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow, bail};
use rustix::process::Signal;
use tempfile::TempDir;
use tidings_client::status::ClusterStatus;
use tidings_client::{Client, Context};
use tidings_node::runtime::{Identity, write_private};
use tidings_protocol::keyed::home_lane_of_topic;
use tidings_protocol::{ClusterMap, Member, MemberState, NodeId};

use super::founding::{PortClaim, found_cluster};
use super::node::LocalNode;
use crate::error::{InvalidInput, error_message};
use crate::measure::{Memory, ProcessSet};

/// The most nodes that a local cluster is founded with.
const MAX_FOUNDERS: u8 = 9;
const CONTEXT_FILE: &str = "context.toml";
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// A node that has not stopped this long after SIGINT is killed.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
const STATUS_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const STATUS_TIMEOUT: Duration = Duration::from_secs(5);

/// A cluster on loopback. Dropping it stops its nodes, and removes a temporary cluster's files.
pub struct LocalCluster {
    /// The founding nodes that are still members, in the order of their names.
    pub nodes: Vec<LocalNode>,
    /// Connects to the cluster as its administrator. Its credential is from one node, and ends when that
    /// node is removed: see [`Self::refresh_context`].
    pub context: Context,
    /// When each node's own files were last written, as of the latest refresh of `context`.
    files_written: Vec<Option<SystemTime>>,
    program: PathBuf,
    dir: PathBuf,
    _temporary_dir: Option<TempDir>,
    _port_claims: Vec<PortClaim>,
}

impl LocalCluster {
    /// Founds a cluster in `dir`, or finds the one that is there. Its nodes are not yet started.
    ///
    /// `program` is the `tidings` binary. `brokers` defaults to three, and must match an existing cluster.
    /// `lanes` and `any_port` apply only to a new cluster. With `any_port` the nodes get free ports at
    /// random, instead of the default ones.
    pub fn open(
        program: &Path,
        dir: &Path,
        brokers: Option<u8>,
        lanes: u8,
        any_port: bool,
    ) -> Result<Self> {
        let dir = std::path::absolute(dir)?;
        let (newest, mut port_claims) = match newest_identity(&dir)? {
            Some(newest) => (newest, Vec::new()),
            None => found_cluster(&dir, brokers.unwrap_or(3), lanes, any_port)?,
        };
        let founders = newest.cluster_identity.founders;
        if brokers.is_some_and(|brokers| u32::from(brokers) != founders) {
            let problem = format!("{}: the cluster here has {founders} brokers", dir.display());
            bail!(InvalidInput(problem));
        }
        let mut nodes = Vec::new();
        let mut credential = None;
        for member in by_preference(&newest.map).filter(|member| member.id.0 <= founders) {
            let node_dir = dir.join(&member.name);
            // In an empty folder, `serve` would found a cluster of its own.
            let Some(identity) = Identity::read(&node_dir)? else {
                bail!("{}: the node's data is missing", node_dir.display());
            };
            let Some(address) = identity.listen.socket_addr() else {
                bail!("{} has moved to {}, so it is not local", member.name, identity.listen);
            };
            if credential.is_none() {
                credential = Some(identity.administrator_credential()?);
            }
            // A new cluster has its claims already. If another cluster has the ports, the node will say so.
            port_claims.extend(PortClaim::of(address));
            nodes.push(LocalNode::new(program, member.name.clone(), node_dir, address));
        }
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        let Some(credential) = credential else {
            bail!("{}: every node that was founded here has been removed", dir.display());
        };
        let addresses = newest.map.members.iter().map(Member::address_for_clients).cloned();
        let context = Context::new(addresses.collect(), credential)
            .of_cluster(newest.cluster_identity.cluster);
        Ok(Self {
            nodes,
            context,
            files_written: Vec::new(),
            program: program.to_owned(),
            dir,
            _temporary_dir: None,
            _port_claims: port_claims,
        })
    }

    /// Takes `context` from the directory of the first node that is staying in the cluster, so that it works
    /// after a removal or a rotation of the authority. Returns whether the context has changed.
    pub fn refresh_context(&mut self) -> bool {
        // A node rewrites `node.toml` when its map changes. Both files are replaced whole.
        let files = self
            .nodes
            .iter()
            .flat_map(|node| ["node.toml", CONTEXT_FILE].map(|name| node.dir.join(name)));
        let written = Vec::from_iter(files.map(|file| file.metadata().ok()?.modified().ok()));
        if written == self.files_written {
            return false;
        }
        self.files_written = written;
        let Ok(Some(newest)) = newest_identity(&self.dir) else { return false };
        let context = by_preference(&newest.map).find_map(|member| {
            let node = self.nodes.iter().find(|node| node.name == member.name)?;
            Context::from_file(node.dir.join(CONTEXT_FILE)).ok()
        });
        let Some(context) = context else { return false };
        // A context that is tied to the node's file would have clients read that at each dial.
        let context = Context::new(context.addresses().to_vec(), context.credential().clone())
            .of_cluster(newest.cluster_identity.cluster);
        let has_changed = context.to_toml() != self.context.to_toml();
        self.context = context;
        has_changed
    }

    /// Founds a cluster on free ports, in a new folder within `parent_dir`. Its nodes are not yet
    /// started.
    pub(crate) fn temporary(
        program: &Path,
        parent_dir: &Path,
        nodes: u8,
        lanes: u8,
    ) -> Result<Self> {
        let dir = TempDir::with_prefix_in("tidings-", parent_dir)?;
        let mut cluster = Self::open(program, dir.path(), Some(nodes), lanes, true)?;
        cluster._temporary_dir = Some(dir);
        Ok(cluster)
    }

    /// The `tidings` binary that the nodes run.
    pub(crate) fn program(&self) -> &Path {
        &self.program
    }

    /// The folder that holds the nodes' directories.
    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    /// Writes the administrator's context for other processes to use, and returns the file's path.
    pub(crate) fn write_context(&self) -> Result<PathBuf> {
        let file = self.dir.join(CONTEXT_FILE);
        write_private(&file, &self.context.to_toml())?;
        Ok(file)
    }

    /// Starts every node with anonymous MQTT and HTTP, and waits until the cluster is healthy. A node that
    /// is running is killed first. Web pages from `allowed_origins` may use the gateways.
    pub async fn start_with_gateways(&mut self, allowed_origins: &[String]) -> Result<()> {
        for node in &mut self.nodes {
            node.kill()?;
            node.enable_gateways(allowed_origins);
            node.start()?;
        }
        self.wait_until_healthy().await?;
        Ok(())
    }

    /// Fails if a node has stopped of its own accord, with the last line of its log.
    pub(crate) fn check_running(&mut self) -> Result<()> {
        for node in &mut self.nodes {
            if node.reap().is_some() {
                let log = std::fs::read_to_string(node.log_file())?;
                let last = log.lines().last().unwrap_or_default().trim_start_matches("error: ");
                bail!("{} stopped: {last}", node.name);
            }
        }
        Ok(())
    }

    /// Waits until the cluster's status shows no problem, and returns that status.
    pub async fn wait_until_healthy(&mut self) -> Result<ClusterStatus> {
        self.wait_until(|_| true).await
    }

    /// Waits until the cluster is healthy and its status passes `test`, for a minute at most.
    pub async fn wait_until(
        &mut self,
        test: impl Fn(&ClusterStatus) -> bool,
    ) -> Result<ClusterStatus> {
        let started = Instant::now();
        loop {
            self.refresh_context();
            let status = self.poll_status().await;
            self.check_running()?;
            let problem = match status {
                Ok(status) if status.problems.is_empty() && test(&status) => return Ok(status),
                Ok(status) if status.problems.is_empty() => {
                    "it is healthy, but not in the awaited state".to_owned()
                }
                Ok(status) => status.problems.join("; "),
                Err(error) => error_message(&error),
            };
            if started.elapsed() > START_TIMEOUT {
                bail!("the cluster did not become ready: {problem}");
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Connects, fetches the cluster's status, and disconnects.
    async fn poll_status(&self) -> Result<ClusterStatus> {
        let client = Client::connect(self.context.clone()).timeout(STATUS_CONNECT_TIMEOUT).await?;
        let status = tokio::time::timeout(STATUS_TIMEOUT, client.status()).await;
        client.close().await;
        Ok(status.map_err(|_| anyhow!("the broker did not answer"))??)
    }

    /// Connects a client to the node at `index`. First waits until that node leads a lane, unless some lane
    /// has no replica on it. Afterwards waits until the client has its standby link.
    pub async fn client_of(&mut self, index: usize) -> Result<Client> {
        let name = self.nodes[index].name.clone();
        self.wait_until(|status| {
            let mut lanes = status.lanes.iter();
            lanes.any(|lane| lane.leader.as_ref() == Some(&name) || !lane.replicas.contains(&name))
        })
        .await?;
        let client = Client::connect(self.context.clone()).broker(&name).await?;
        let started = Instant::now();
        while self.nodes.len() > 1 && !client.has_standby() && started.elapsed() < START_TIMEOUT {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        if client.broker() != Some(name) {
            bail!("a client did not get the broker that it asked for");
        }
        Ok(client)
    }

    /// The index of the node that leads the lane in which keyed writes to `topic` are decided.
    pub(crate) async fn home_leader(&self, topic: &str) -> Result<usize> {
        let lanes = self.poll_status().await?.lanes;
        let home = home_lane_of_topic(topic, lanes.len() as u8);
        let leader = lanes[usize::from(home.0)].leader.as_ref();
        let index = self.nodes.iter().position(|node| Some(&node.name) == leader);
        index.ok_or_else(|| anyhow!("the home lane of {topic} has no leader"))
    }

    /// The nodes' present processes, for reading their use of CPU and memory.
    pub(crate) fn processes(&self) -> ProcessSet {
        self.nodes.iter().map(|node| node.pid).collect()
    }

    /// The highest resident memory that any one node has reached since it last started.
    pub(crate) fn peak_node_bytes(&self) -> Result<u64> {
        let mut peak = 0;
        for node in &self.nodes {
            peak = peak.max(node.memory_bytes(Memory::Peak)?);
        }
        Ok(peak)
    }
}

/// Of the founders' identities in `dir`, the one with the newest map. `None` if no cluster has been
/// founded there.
fn newest_identity(dir: &Path) -> Result<Option<Identity>> {
    let mut identities = Vec::new();
    for number in 1..=MAX_FOUNDERS {
        identities.extend(Identity::read(&dir.join(format!("n{number}")))?);
    }
    // A founding writes the first node's directory last. That may be deleted once the node is removed.
    let first = NodeId(1);
    if !identities.iter().any(|identity| identity.id == first || identity.map.has_removed(first)) {
        return Ok(None);
    }
    Ok(identities.into_iter().rev().max_by_key(|identity| identity.map.version))
}

/// The members in the order in which to take a credential from them, which puts those that are leaving last.
fn by_preference(map: &ClusterMap) -> impl Iterator<Item = &Member> {
    let mut members = Vec::from_iter(&map.members);
    members.sort_by_key(|member| member.state == MemberState::Leaving);
    members.into_iter()
}

impl Drop for LocalCluster {
    fn drop(&mut self) {
        for node in &self.nodes {
            node.signal(Signal::INT).ok();
            // A frozen node acts on SIGINT only once it runs again.
            node.signal(Signal::CONT).ok();
        }
        let started = Instant::now();
        for node in &mut self.nodes {
            while node.is_started() && node.reap().is_none() && started.elapsed() < STOP_TIMEOUT {
                std::thread::sleep(Duration::from_millis(5));
            }
            node.kill().ok();
        }
    }
}
