//! The hosts' names and zones, the faults in force, and so the delay, loss and partitions between
//! any two hosts. The network asks for the path of each packet.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use crate::scenario::{Fault, FaultKind, Scenario};
use crate::world::scheduler::HostId;

/// A connection fails after this long with no packet, as in `tidings-transport`.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(15);

/// What QUIC adds to the round trip before it considers a packet lost.
const ACK_DELAY: Duration = Duration::from_millis(25);

/// The present conditions from one host to another.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub delay: Duration,
    jitter: Duration,
    loss: f64,
    /// Whether a partition drops every packet.
    pub is_cut: bool,
    /// Whether a firewall lets only TCP pass.
    pub is_udp_blocked: bool,
}

impl Path {
    /// How long a sender waits before it first sends a lost packet again.
    pub fn retransmit_after(&self) -> Duration {
        2 * (self.delay + self.jitter) + ACK_DELAY
    }

    /// Draws how long one write takes, including the retransmissions that random loss causes.
    pub fn draw_latency(&self, random: &mut Rng) -> Duration {
        let mut latency =
            self.delay + Duration::from_nanos(random.u64(..=self.jitter.as_nanos() as u64));
        let mut losses = 0;
        while self.loss > 0.0 && losses < 8 && random.f64() < self.loss {
            latency += self.retransmit_after() * (1 << losses);
            losses += 1;
        }
        // QUIC would have given the connection up by then.
        latency.min(IDLE_TIMEOUT.max(self.delay + self.jitter))
    }
}

/// The combined effect on one host of the faults in force.
#[derive(Default)]
pub struct HostFaults {
    /// A crash, a power loss, a lost disk or a move keeps the process down.
    pub is_killed: bool,
    /// The machine itself is off the network, so not even its kernel answers.
    pub is_unplugged: bool,
    /// The process has had SIGTERM.
    pub is_told_to_stop: bool,
    pub is_frozen: bool,
    pub has_failing_writes: bool,
    pub has_full_disk: bool,
    /// The host's coordinator replica is suspended, as is every other.
    pub has_no_coordinator: bool,
    /// How much longer than usual a sync takes.
    pub extra_sync_time: Duration,
    /// The fraction by which the clocks run fast.
    pub clock_drift: Option<f64>,
    /// How far the wall clock is stepped forward.
    pub clock_ahead: Duration,
    /// How far the wall clock is stepped back.
    pub clock_behind: Duration,
}

/// Knows which hosts a fault's names select, and which faults are in force.
pub struct Paths<'a> {
    scenario: &'a Scenario,
    /// Each host's name and zone.
    hosts: Vec<(String, Option<String>)>,
    /// The faults in force, by their index in the scenario.
    faults: BTreeMap<usize, &'a Fault>,
}

impl<'a> Paths<'a> {
    pub fn new(scenario: &'a Scenario) -> Self {
        Self { scenario, hosts: Vec::new(), faults: BTreeMap::new() }
    }

    pub fn add_host(&mut self, name: String, zone: Option<String>) {
        self.hosts.push((name, zone));
    }

    /// Whether `names` has the host's name or its zone.
    pub fn is_among(&self, host: HostId, names: &[String]) -> bool {
        let (name, zone) = &self.hosts[host];
        names.iter().any(|named| named == name || Some(named) == zone.as_ref())
    }

    /// Puts the scenario's fault with this index in force, and returns that fault.
    pub fn begin_fault(&mut self, index: usize) -> &'a Fault {
        let fault = &self.scenario.faults[index];
        self.faults.insert(index, fault);
        fault
    }

    pub fn end_fault(&mut self, index: usize) {
        self.faults.remove(&index);
    }

    /// Sums up the faults in force that act on the host itself, rather than on its paths.
    pub fn faults_on(&self, host: HostId) -> HostFaults {
        let mut sum = HostFaults::default();
        for fault in self.faults.values() {
            let by = fault.by.unwrap_or_default().0;
            match fault.kind {
                FaultKind::CoordinatorLoss => sum.has_no_coordinator = true,
                _ if !self.is_among(host, &fault.targets) => {}
                FaultKind::Crash | FaultKind::LostDisk => sum.is_killed = true,
                FaultKind::PowerLoss | FaultKind::Move => {
                    sum.is_killed = true;
                    sum.is_unplugged = true;
                }
                FaultKind::Stop | FaultKind::Upgrade | FaultKind::RollBack => {
                    sum.is_told_to_stop = true
                }
                FaultKind::Freeze => sum.is_frozen = true,
                FaultKind::FailedWrite => sum.has_failing_writes = true,
                FaultKind::FullDisk => sum.has_full_disk = true,
                FaultKind::SlowDisk => sum.extra_sync_time += by,
                FaultKind::ClockDrift => sum.clock_drift = sum.clock_drift.or(fault.rate),
                FaultKind::ClockForward => sum.clock_ahead += by,
                FaultKind::ClockBack => sum.clock_behind += by,
                _ => {}
            }
        }
        sum
    }

    /// Whether the fault acts on packets from one host to the other. All faults but a one-way
    /// partition act in both directions.
    pub fn is_affected(&self, fault: &Fault, from: HostId, to: HostId) -> bool {
        let leads_out = |from, to| {
            let is_other = if fault.others.is_empty() {
                !self.is_among(to, &fault.targets)
            } else {
                self.is_among(to, &fault.others)
            };
            self.is_among(from, &fault.targets) && is_other
        };
        leads_out(from, to) || fault.kind != FaultKind::OneWayPartition && leads_out(to, from)
    }

    /// The scenario's path for the two hosts' zones, worsened by the faults in force.
    pub fn between(&self, from: HostId, to: HostId) -> Path {
        let network = self.scenario.network;
        let zones = [from, to].map(|host| self.hosts[host].1.as_ref());
        let joins =
            |[a, b]: &[String; 2]| zones == [Some(a), Some(b)] || zones == [Some(b), Some(a)];
        let link = self.scenario.links.iter().rfind(|link| joins(&link.between));
        let mut path = Path {
            delay: link.and_then(|link| link.delay).unwrap_or(network.delay).0,
            jitter: link.and_then(|link| link.jitter).unwrap_or(network.jitter).0,
            loss: link.and_then(|link| link.loss).unwrap_or(network.loss),
            is_cut: false,
            is_udp_blocked: link.and_then(|link| link.udp_blocked).unwrap_or(network.udp_blocked),
        };
        for fault in self.faults.values() {
            if !fault.kind.is_on_paths() || !self.is_affected(fault, from, to) {
                continue;
            }
            let by = fault.by.unwrap_or_default().0;
            match fault.kind {
                FaultKind::Partition | FaultKind::OneWayPartition => path.is_cut = true,
                FaultKind::Delay => path.delay += by,
                FaultKind::Jitter => path.jitter += by,
                FaultKind::Loss => path.loss = path.loss.max(fault.rate.unwrap_or_default()),
                _ => {}
            }
        }
        path
    }
}
