//! One `tidings serve` process of a local cluster, which may be killed and started again.

use std::fs::File;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use rustix::process::{Pid, Signal, kill_process};
use serde::Serialize;
use tidings_node::runtime::STOP_WITH_STDIN;

use super::founding::gateway_addresses;
use crate::measure::{Memory, Usage, memory_bytes};

/// How long a node may take to hand over its work and stop, after SIGTERM.
const TERMINATE_TIMEOUT: Duration = Duration::from_secs(60);

/// A node and the command that starts it. Serialized, it is an entry of `tidings dev`'s `nodes.json`.
#[derive(Debug, Serialize)]
pub struct LocalNode {
    /// `n1`, `n2` and so on.
    pub name: String,
    /// The process id of the latest start, or 0 before the first.
    pub pid: u32,
    /// The node's data directory. Its log and config file lie beside that.
    pub dir: PathBuf,
    /// The address for native clients and other nodes, by UDP and TCP.
    pub address: SocketAddr,
    /// Where MQTT clients connect, after [`Self::enable_gateways`].
    pub mqtt: SocketAddr,
    /// Where HTTP clients connect, after [`Self::enable_gateways`].
    pub http: SocketAddr,
    command: Vec<PathBuf>,
    #[serde(skip)]
    child: Option<Child>,
}

impl LocalNode {
    /// A node whose directory exists already, and which is not yet started.
    pub(super) fn new(program: &Path, name: String, dir: PathBuf, address: SocketAddr) -> Self {
        // A node that has a config file remembers no flag, so the address is given at every start.
        let mut command = vec![program.to_owned()];
        command.extend(["serve", "--listen", &address.to_string(), "--dir"].map(PathBuf::from));
        command.push(dir.clone());
        let [mqtt, http] = gateway_addresses(address);
        Self { name, pid: 0, dir, address, mqtt, http, command, child: None }
    }

    /// The file to which each start appends the node's standard error.
    pub fn log_file(&self) -> PathBuf {
        self.dir.with_extension("log")
    }

    /// Passes `--config` from the next start on.
    pub fn set_config_file(&mut self, file: PathBuf) {
        self.command.extend(["--config".into(), file]);
    }

    /// From the next start on, runs another `tidings` binary. The command must not have been wrapped.
    pub(crate) fn set_program(&mut self, program: &Path) {
        self.command[0] = program.to_owned();
    }

    /// From the next start on, runs `wrapper` with the node's own command as further arguments.
    pub(crate) fn wrap_command(&mut self, wrapper: &[&str]) {
        self.command.splice(..0, wrapper.iter().map(PathBuf::from));
    }

    /// From the next start on, accepts anonymous MQTT and HTTP clients, and pages from `origins`.
    pub fn enable_gateways(&mut self, origins: &[String]) {
        let [mqtt, http] = [self.mqtt, self.http].map(|address| address.to_string());
        self.command.extend(["--anonymous", "--mqtt", &mqtt, "--http", &http].map(PathBuf::from));
        for origin in origins {
            self.command.extend(["--allow-origin", origin].map(PathBuf::from));
        }
    }

    /// Spawns the process in a process group of its own, without waiting until the node is ready.
    pub fn start(&mut self) -> Result<()> {
        let log = File::options().create(true).append(true).open(self.log_file())?;
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).env(STOP_WITH_STDIN, "1").process_group(0);
        let child = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(log).spawn()?;
        self.pid = child.id();
        self.child = Some(child);
        Ok(())
    }

    /// Whether the node has been started, and not killed or reaped since.
    pub fn is_started(&self) -> bool {
        self.child.is_some()
    }

    /// Sends the process a signal. Does nothing once it has been reaped, since its id may be another's by
    /// then.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        if let Some(child) = &self.child {
            kill_process(Pid::from_child(child), signal)?;
        }
        Ok(())
    }

    /// Sends SIGKILL, and waits until the process is gone.
    pub fn kill(&mut self) -> Result<()> {
        self.signal(Signal::KILL)?;
        if let Some(mut child) = self.child.take() {
            child.wait()?;
        }
        Ok(())
    }

    /// Sends SIGTERM, and waits until the node has handed over its work and stopped without an error.
    pub(crate) async fn terminate(&mut self) -> Result<()> {
        self.signal(Signal::TERM)?;
        let started = Instant::now();
        while started.elapsed() < TERMINATE_TIMEOUT {
            match self.reap() {
                Some(status) if status.success() => return Ok(()),
                Some(status) => bail!("{} did not stop cleanly ({status})", self.name),
                None => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
        bail!("{} did not stop after SIGTERM", self.name)
    }

    /// Returns the exit status if the process has ended, and only on the first call after that.
    pub fn reap(&mut self) -> Option<ExitStatus> {
        let status = self.child.as_mut()?.try_wait().ok()??;
        self.child = None;
        Some(status)
    }

    /// The process's resident memory, now or at its peak. Fails if the node is not running.
    pub(crate) fn memory_bytes(&self, kind: Memory) -> Result<u64> {
        memory_bytes(self.pid, kind)
            .ok_or_else(|| anyhow!("Linux's /proc does not give the memory of {}", self.name))
    }

    /// The memory, open files and disk space that the node has now.
    pub(crate) fn usage(&self) -> Result<Usage> {
        let open_files = crate::measure::open_files(self.pid)?;
        Ok(Usage {
            memory_bytes: self.memory_bytes(Memory::Resident)?,
            open_files,
            disk_bytes: crate::measure::disk_bytes(&self.dir),
        })
    }
}
