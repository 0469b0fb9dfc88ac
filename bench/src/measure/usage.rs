//! A process's use of CPU, memory, files and disk, as Linux's `/proc` reports it.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result};
use serde::Serialize;

/// What one node takes of its machine.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Usage {
    /// Resident memory.
    pub memory_bytes: u64,
    /// File descriptors, sockets included.
    pub open_files: u64,
    /// The lengths of all files in the node's directory.
    pub disk_bytes: u64,
}

impl Usage {
    /// The greater of each figure.
    pub(crate) fn max(self, other: Self) -> Self {
        Self {
            memory_bytes: self.memory_bytes.max(other.memory_bytes),
            open_files: self.open_files.max(other.open_files),
            disk_bytes: self.disk_bytes.max(other.disk_bytes),
        }
    }
}

/// Which figure of a process's resident memory to read.
#[derive(Clone, Copy)]
pub enum Memory {
    /// What is resident now.
    Resident,
    /// The most that has been resident since the process started.
    Peak,
}

/// Processes whose use of the machine is added up, such as the servers of one system.
#[derive(Clone)]
pub struct ProcessSet {
    pids: Vec<u32>,
}

impl FromIterator<u32> for ProcessSet {
    fn from_iter<I: IntoIterator<Item = u32>>(pids: I) -> Self {
        Self { pids: Vec::from_iter(pids) }
    }
}

impl ProcessSet {
    /// The processes that `parent` has started, and that still run.
    pub fn children_of(parent: u32) -> Result<Self> {
        let names = fs::read_dir("/proc")?.flatten().map(|entry| entry.file_name());
        let pids = names.filter_map(|name| name.to_str()?.parse().ok());
        Ok(pids.filter(|&pid| parent_of(pid) == Some(parent)).collect())
    }

    /// The CPU time that the processes have used so far, in user and kernel mode together.
    pub fn cpu_time(&self) -> Result<Duration> {
        let total: Option<Duration> = self.pids.iter().map(|&pid| cpu_time(pid)).sum();
        total.context("Linux's /proc does not give a node's time")
    }
}

#[cfg(feature = "peers")]
impl ProcessSet {
    pub fn count(&self) -> usize {
        self.pids.len()
    }

    /// The sum of each process's own figure.
    pub fn memory_bytes(&self, kind: Memory) -> Result<u64> {
        let total: Option<u64> = self.pids.iter().map(|&pid| memory_bytes(pid, kind)).sum();
        total.context("a server has ended")
    }
}

/// The id of a process's parent. `None` if `/proc` does not give it.
fn parent_of(pid: u32) -> Option<u32> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // After the name in parentheses come the state and the parent.
    stat.rsplit(')').next()?.split_whitespace().nth(1)?.parse().ok()
}

/// A process's CPU time so far, in user and kernel mode together. `None` if `/proc` does not give it.
fn cpu_time(pid: u32) -> Option<Duration> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // After the name in parentheses come eleven other fields, and then the clock ticks in user and
    // in kernel mode.
    let fields = stat.rsplit(')').next()?.split_whitespace();
    let ticks: Option<u64> = fields.skip(11).take(2).map(|field| field.parse::<u64>().ok()).sum();
    Some(Duration::from_secs(ticks?) / rustix::param::clock_ticks_per_second() as u32)
}

/// A process's resident memory. `None` if the process has ended, or the system has no `/proc`.
pub fn memory_bytes(pid: u32, kind: Memory) -> Option<u64> {
    let key = match kind {
        Memory::Resident => "VmRSS:",
        Memory::Peak => "VmHWM:",
    };
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix(key)?.strip_suffix("kB"))?;
    Some(1024 * kibibytes.trim().parse::<u64>().ok()?)
}

/// How many file descriptors the process has.
pub fn open_files(pid: u32) -> io::Result<u64> {
    Ok(fs::read_dir(format!("/proc/{pid}/fd"))?.count() as u64)
}

/// The size of a file, or of all files below a folder. A file that is removed meanwhile counts as 0.
pub fn disk_bytes(path: &Path) -> u64 {
    match path.read_dir() {
        Ok(entries) => entries.flatten().map(|entry| disk_bytes(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0, |file| file.len()),
    }
}
