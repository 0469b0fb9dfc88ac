//! A `tidings` command, such as `run` or `agent`, that works on a local cluster as its administrator.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};

use anyhow::{Context as _, Result, bail};
use tidings_node::runtime::STOP_WITH_STDIN;
use tokio::process::{Child, ChildStdin, Command};

use super::cluster::LocalCluster;

/// A running command. Dropping this kills it, and it also stops if this process dies.
pub(crate) struct ClientProcess {
    name: String,
    child: Child,
    /// The command stops when this is closed.
    _stdin: Option<ChildStdin>,
    log: PathBuf,
}

impl ClientProcess {
    /// Spawns the cluster's program with `arguments`. Its standard error goes to `NAME.log` in the
    /// cluster's folder.
    pub fn start(cluster: &LocalCluster, name: &str, arguments: &[&str]) -> Result<Self> {
        let log = cluster.dir().join(format!("{name}.log"));
        let mut child = Command::new(cluster.program())
            .arg("--context")
            .arg(cluster.write_context()?)
            .args(arguments)
            .current_dir(cluster.dir())
            .env(STOP_WITH_STDIN, "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(File::options().create(true).append(true).open(&log)?)
            .kill_on_drop(true)
            .spawn()?;
        Ok(Self { name: name.to_owned(), _stdin: child.stdin.take(), child, log })
    }

    pub fn pid(&self) -> Result<u32> {
        self.child.id().with_context(|| format!("{} has ended", self.name))
    }

    /// Sends SIGKILL, and waits until the process is gone.
    pub async fn kill(mut self) -> Result<()> {
        Ok(self.child.kill().await?)
    }

    /// Waits until the command ends, and fails unless it has succeeded.
    pub async fn finish(mut self) -> Result<()> {
        let status = self.child.wait().await?;
        if status.success() { Ok(()) } else { self.fail(status) }
    }

    /// Returns only if the command stops, which is an error. This is safe to cancel.
    pub async fn watch(&mut self) -> Result<()> {
        let status = self.child.wait().await?;
        self.fail(status)
    }

    /// Fails if the command has stopped.
    pub fn check_running(&mut self) -> Result<()> {
        self.child.try_wait()?.map_or(Ok(()), |status| self.fail(status))
    }

    fn fail(&self, status: ExitStatus) -> Result<()> {
        let log = fs::read_to_string(&self.log)?;
        let last = log.lines().last().unwrap_or_default();
        bail!("{} stopped ({status}): {last}", self.name)
    }
}
