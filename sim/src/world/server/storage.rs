//! A node's disks, and the jobs in progress on them. The server starts the jobs that its core asks
//! for. A job takes effect all at once when its scheduled event comes, unless a fault tears it.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use fastrand::Rng;
use tidings_node::{MaintenanceTask, MaintenanceWorker, Node, RaftGroup};
use tidings_replication::{DiskDone, DiskJob};

use super::disk::{FreeSpace, SimulatedDisk};
use crate::scenario::FaultKind;
use crate::world::scheduler::{Event, HostId, Scheduler};
use crate::world::turn::Input;

/// Disk work that a node has asked for.
enum Job {
    /// A read or write of one Raft group's files.
    Disk(RaftGroup, DiskJob),
    /// A task for the maintenance worker. It runs only when its time is up, so the node has moved on
    /// since it asked, as with a real thread.
    Maintenance(Box<MaintenanceTask>),
}

/// One drive, which holds a directory for each Raft group and outlives the node's process.
pub struct Storage {
    host: HostId,
    /// The directories, by the index of their group.
    disks: Vec<SimulatedDisk>,
    free_space: FreeSpace,
    sync_time: Duration,
    /// `None` until the node's process has started once.
    maintenance_worker: Option<MaintenanceWorker>,
    /// The jobs in progress, by number.
    jobs: BTreeMap<u64, Job>,
    last_job: u64,
    fails_next_write: bool,
    /// Whether a write of the present process has failed.
    has_failed_write: bool,
    /// Whether a fault has ever damaged the files.
    is_damaged: bool,
}

impl Storage {
    /// Empty directories for the coordinator's group and for each lane.
    pub fn new(host: HostId, lanes: u8, sync_time: Duration) -> Self {
        let free_space = FreeSpace::default();
        Self {
            host,
            disks: RaftGroup::all(lanes).map(|_| SimulatedDisk::new(free_space.clone())).collect(),
            free_space,
            sync_time,
            maintenance_worker: None,
            jobs: BTreeMap::new(),
            last_job: 0,
            fails_next_write: false,
            has_failed_write: false,
            is_damaged: false,
        }
    }

    /// The directories, for what a node does to them directly as it starts.
    pub fn disks_mut(&mut self) -> &mut Vec<SimulatedDisk> {
        &mut self.disks
    }

    /// An empty directory on the same drive.
    pub fn new_disk(&self) -> SimulatedDisk {
        SimulatedDisk::new(self.free_space.clone())
    }

    /// Prepares for a new process of the node.
    pub fn attach_process(&mut self, lanes: u8) {
        debug_assert!(self.jobs.is_empty(), "jobs end with their process");
        self.maintenance_worker = Some(MaintenanceWorker::new(lanes, Box::new(BTreeMap::new())));
        self.has_failed_write = false;
    }

    /// Drops the jobs of a process that has died. A random prefix of each write still reaches the disk.
    pub fn abort_jobs(&mut self, random: &mut Rng) {
        for job in std::mem::take(&mut self.jobs).into_values() {
            if let Job::Disk(group, DiskJob::Write(changes)) = job {
                self.disks[group.index()].apply_part(&changes, random);
            }
        }
    }

    /// Whether an injected fault explains why the node has stopped with this failure.
    pub fn explains(&self, failure: &tidings_node::ReplicaFailure) -> bool {
        self.has_failed_write || self.is_damaged && failure.error.is_damage()
    }

    /// Whether a `full-disk` fault is in force.
    pub fn is_full(&self) -> bool {
        self.free_space.get().is_some()
    }

    /// Begins or ends a `full-disk` fault. While the drive is full, its only room is what the node has
    /// freed meanwhile.
    pub fn set_full(&mut self, is_full: bool) {
        let free_space = if is_full { Some(self.free_space.get().unwrap_or(0)) } else { None };
        self.free_space.set(free_space);
    }

    /// Changes the disk's speed. When a slow disk recovers, its jobs in progress end soon too.
    pub fn set_sync_time(&mut self, sync_time: Duration, scheduler: &mut Scheduler) {
        if sync_time < self.sync_time {
            for &job in self.jobs.keys() {
                scheduler.schedule(scheduler.now() + sync_time, Event::Disk(self.host, job));
            }
        }
        self.sync_time = sync_time;
    }

    pub fn set_fails_next_write(&mut self, fails: bool) {
        self.fails_next_write = fails;
    }

    /// Loses or tears whatever was not synced.
    pub fn lose_power(&mut self, random: &mut Rng) {
        for disk in &mut self.disks {
            disk.lose_power(random);
        }
    }

    /// Flips a bit in one file, truncates one file, or erases all files, according to `kind`.
    pub fn damage(&mut self, kind: FaultKind, random: &mut Rng) {
        debug_assert!(kind.is_damage());
        self.is_damaged = true;
        let index = random.usize(..self.disks.len());
        let bit = random.u8(..8);
        match kind {
            FaultKind::BitFlip => {
                self.disks[index].damage(random, |bytes, at| bytes[at] ^= 1 << bit)
            }
            FaultKind::Truncation => self.disks[index].damage(random, Vec::truncate),
            _ => self.disks.fill_with(|| SimulatedDisk::new(self.free_space.clone())),
        }
    }

    /// Takes every job that the node asks for, and schedules its end after a random time.
    pub fn start_jobs(&mut self, node: &mut Node, scheduler: &mut Scheduler, random: &mut Rng) {
        while let Some(job) = poll_job(node) {
            let mean_time = match &job {
                Job::Disk(_, DiskJob::Write(changes)) => {
                    let syncs = changes.iter().filter(|change| change.is_sync()).count();
                    self.sync_time * syncs.max(1) as u32
                }
                Job::Disk(_, DiskJob::Read { .. } | DiskJob::ReadRanges(_)) => self.sync_time / 10,
                Job::Maintenance(_) => 4 * self.sync_time,
            };
            self.last_job += 1;
            let ends_at = scheduler.now() + mean_time.mul_f64(0.5 + random.f64());
            scheduler.schedule(ends_at, Event::Disk(self.host, self.last_job));
            self.jobs.insert(self.last_job, job);
        }
    }

    /// Carries out the job and returns its result for the node. Returns `None` if the job died with
    /// its process, or has already ended early.
    pub fn finish_job(&mut self, number: u64, random: &mut Rng) -> Option<Input> {
        Some(match self.jobs.remove(&number)? {
            Job::Disk(group, DiskJob::Write(changes)) if self.fails_next_write => {
                self.fails_next_write = false;
                self.has_failed_write = true;
                self.disks[group.index()].apply_part(&changes, random);
                Input::Disk(group, DiskDone::Written(Err(io::Error::other("an injected fault"))))
            }
            Job::Disk(group, job) => Input::Disk(group, job.run(&mut self.disks[group.index()])),
            Job::Maintenance(task) => {
                let done = self.maintenance_worker.as_mut()?.run(*task, &mut self.disks);
                Input::Maintenance(Box::new(done))
            }
        })
    }
}

fn poll_job(node: &mut Node) -> Option<Job> {
    if let Some((group, job)) = node.poll_disk() {
        return Some(Job::Disk(group, job));
    }
    node.poll_maintenance_task().map(|task| Job::Maintenance(Box::new(task)))
}
