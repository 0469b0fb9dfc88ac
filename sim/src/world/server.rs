//! A node's machine: its clocks, its disks, and the production core when that is running.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use fastrand::Rng;
use tidings_node::{Caretaker, Chore, Failure, Group, LogSizes, Node, NodeConfig};
use tidings_protocol::{ClusterId, Founding, Member, Moment, NodeId, Now, Timestamp};
use tidings_replication::{DiskDone, DiskJob, found};

use super::agenda::{Agenda, Event, HostId};
use super::disk::{Room, SimulatedDisk};
use super::host::Input;
use super::network::address_of;
use crate::scenario::{Kind, Scenario};

/// The wall clock when a simulation begins, in 2027.
const EPOCH: Timestamp = Timestamp(1_800_000_000_000_000_000);
const SMALL_LOGS: LogSizes = LogSizes {
    segment_bytes: 16 << 10,
    block_bytes: 1 << 10,
    cache_bytes: 2 << 10,
    checkpoint_bytes: 6 << 10,
};

/// Both of a machine's clocks run at one rate. Only the wall clock steps.
#[derive(Debug, Default)]
pub struct Clocks {
    /// A true time, and the monotonic clock at that time.
    anchor: (Duration, Duration),
    drift: f64,
    skew: Duration,
    ahead: Duration,
    behind: Duration,
}

impl Clocks {
    fn monotonic(&self, at: Duration) -> Duration {
        let passed = at - self.anchor.0;
        self.anchor.1 + if self.drift == 0.0 { passed } else { passed.mul_f64(1.0 + self.drift) }
    }

    pub fn read(&self, at: Duration) -> Now {
        let monotonic = self.monotonic(at);
        Now {
            moment: Moment(0) + monotonic,
            wall: EPOCH + monotonic + self.skew + self.ahead - self.behind,
        }
    }

    /// The true time, no earlier than `at`, when the monotonic clock will have reached `moment`.
    pub fn when(&self, moment: Moment, at: Duration) -> Duration {
        let left = moment - self.read(at).moment;
        at + if self.drift == 0.0 {
            left
        } else {
            left.div_f64(1.0 + self.drift) + Duration::from_nanos(2)
        }
    }

    pub fn set(&mut self, drift: f64, ahead: Duration, behind: Duration, at: Duration) {
        *self = Self { anchor: (at, self.monotonic(at)), drift, ahead, behind, ..*self };
    }
}

enum Job {
    Disk(Group, DiskJob),
    /// It is all done when it ends, so the node has moved on since it was given.
    Chore(Chore),
}

pub struct Server {
    host: HostId,
    config: NodeConfig,
    pub node: Option<Node>,
    pub clocks: Clocks,
    sync_time: Duration,
    /// Its next write fails.
    pub is_doomed: bool,
    /// A write has failed, so it is right to stop.
    pub has_failed: bool,
    /// Its files have been tampered with, so it may find that it must start again.
    pub is_damaged: bool,
    pub room: Room,
    disks: Vec<SimulatedDisk>,
    caretaker: Option<Caretaker>,
    jobs: BTreeMap<u64, Job>,
    last_job: u64,
}

impl Server {
    pub fn new(host: HostId, scenario: &Scenario) -> Self {
        let member =
            |(node, name)| Member { id: NodeId(node as u32 + 1), name, address: address_of(node) };
        let members = scenario.node_names().enumerate().map(member).collect();
        let config = NodeConfig {
            founding: Founding {
                cluster: ClusterId(1),
                lanes: scenario.node.lanes,
                members,
                epochs: Vec::new(),
            },
            me: NodeId(host as u32 + 1),
            zone: scenario.zone_of_node(host).cloned(),
            limits: scenario.node.limits,
            timing: scenario.node.failover,
            history: scenario.node.history,
            sizes: if scenario.small_logs { SMALL_LOGS } else { LogSizes::default() },
            boot: 0,
        };
        let skew = scenario.machine.clock_skew.0 * host as u32 / (scenario.nodes as u32 - 1).max(1);
        let room = Room::default();
        let mut disks: Vec<_> =
            Group::all(scenario.node.lanes).map(|_| SimulatedDisk::new(room.clone())).collect();
        disks
            .iter_mut()
            .for_each(|disk| found(disk, &[], Vec::new()).expect("a new disk has room"));
        Self {
            host,
            config,
            node: None,
            clocks: Clocks { skew, ..Clocks::default() },
            sync_time: scenario.machine.sync.0,
            is_doomed: false,
            has_failed: false,
            is_damaged: false,
            room,
            disks,
            caretaker: None,
            jobs: BTreeMap::new(),
            last_job: 0,
        }
    }

    pub fn start(&mut self, at: Duration, random: &mut Rng) -> Result<(), Failure> {
        let config = NodeConfig { boot: random.u64(..), ..self.config.clone() };
        self.node = Some(Node::open(config, &mut self.disks, self.clocks.read(at))?);
        self.caretaker =
            Some(Caretaker::new(self.config.founding.lanes, Box::new(BTreeMap::new())));
        self.has_failed = false;
        Ok(())
    }

    pub fn stop(&mut self, random: &mut Rng) {
        self.node = None;
        for job in std::mem::take(&mut self.jobs).into_values() {
            if let Job::Disk(group, DiskJob::Write(changes)) = job {
                self.disks[group.index()].apply_part(&changes, random);
            }
        }
    }

    pub fn lose_power(&mut self, random: &mut Rng) {
        self.disks.iter_mut().for_each(|disk| disk.lose_power(random));
    }

    pub fn damage(&mut self, kind: Kind, random: &mut Rng) {
        self.is_damaged = true;
        let (place, bit) = (random.usize(..self.disks.len()), random.u8(..8));
        match kind {
            Kind::BitFlip => self.disks[place].damage(random, |bytes, at| bytes[at] ^= 1 << bit),
            Kind::Truncation => self.disks[place].damage(random, Vec::truncate),
            _ => self.disks.fill_with(|| SimulatedDisk::new(self.room.clone())),
        }
    }

    /// When a disk recovers, so do the jobs that it is working on.
    pub fn set_sync_time(&mut self, sync_time: Duration, agenda: &mut Agenda) {
        if sync_time < std::mem::replace(&mut self.sync_time, sync_time) {
            self.jobs
                .keys()
                .for_each(|&job| agenda.plan(agenda.now + sync_time, Event::Disk(self.host, job)));
        }
    }

    pub fn start_disk_jobs(&mut self, agenda: &mut Agenda, random: &mut Rng) {
        let next = |node: &mut Node| {
            node.poll_disk()
                .map(|(group, job)| Job::Disk(group, job))
                .or_else(|| node.poll_chore().map(Job::Chore))
        };
        while let Some(job) = self.node.as_mut().and_then(next) {
            let usual = match &job {
                Job::Disk(_, DiskJob::Write(changes)) => {
                    self.sync_time
                        * changes.iter().filter(|change| change.is_sync()).count().max(1) as u32
                }
                Job::Disk(_, DiskJob::Read { .. }) => self.sync_time / 10,
                Job::Chore(_) => 4 * self.sync_time,
            };
            self.last_job += 1;
            agenda.plan(
                agenda.now + usual.mul_f64(0.5 + random.f64()),
                Event::Disk(self.host, self.last_job),
            );
            self.jobs.insert(self.last_job, job);
        }
    }

    /// `None` if the job died with its process.
    pub fn finish_disk_job(&mut self, number: u64, random: &mut Rng) -> Option<Input> {
        Some(match self.jobs.remove(&number)? {
            Job::Disk(group, DiskJob::Write(changes)) if self.is_doomed => {
                (self.is_doomed, self.has_failed) = (false, true);
                self.disks[group.index()].apply_part(&changes, random);
                Input::Disk(group, DiskDone::Written(Err(io::Error::other("an injected fault"))))
            }
            Job::Disk(group, job) => Input::Disk(group, job.run(&mut self.disks[group.index()])),
            Job::Chore(chore) => {
                Input::Chore(Box::new(self.caretaker.as_mut()?.run(chore, &mut self.disks)))
            }
        })
    }
}
