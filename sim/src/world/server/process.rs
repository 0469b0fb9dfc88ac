//! A node's process, from joining the cluster to leaving it. This stands in for the real runtime:
//! it opens the production core, and moves inputs and outputs between that and the simulation.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tidings_auth::JoinToken;
use tidings_node::{
    CPU_COST_PER_ENTRY, JoinClient, Node, NodeConfig, RaftGroup, ReplicaFailure, RestoreError,
    founding_map, restore_onto,
};
use tidings_protocol::access::ANONYMOUS;
use tidings_protocol::memory::MemoryBudget;
use tidings_protocol::wire::{Candidate, JoinApproval, JoinRequest, NetEvent};
use tidings_protocol::{ClusterId, ClusterIdentity, ClusterMap, FeatureLevels, Member};

use super::clocks::Clocks;
use super::sockets;
use super::storage::Storage;
use crate::scenario::{FaultKind, Scenario};
use crate::world::environment::Environment;
use crate::world::network::{Addresses, HostFaults, claim_of, founder_id, join_secret_of, key_of};
use crate::world::releases::THIS_RELEASE;
use crate::world::scheduler::{HostId, Scheduler};
use crate::world::turn::{Input, SHORTEST_TURN, Turn, TurnOutcome};

/// The most inputs that a node handles in one turn, as in the real driver.
const INPUTS_PER_TURN: usize = 32;
/// A node that failed to join tries again after this long.
const JOIN_RETRY_DELAY: Duration = Duration::from_millis(50);

/// Where a node stands with the cluster. It only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq)]
enum MemberStatus {
    /// The node is not a founder, and has no join token yet.
    Uninvited,
    /// The node has a join token, and has yet to be admitted.
    Invited,
    Member,
    /// The node has learnt that it was removed, and is never started again.
    Removed,
}

/// The cluster map with which the scenario's founders begin.
pub fn first_map(scenario: &Scenario) -> Arc<ClusterMap> {
    let addresses = Addresses::new(scenario);
    let member = |(node, name)| Member {
        key: Some(key_of(node).public()),
        zone: scenario.zone_of_node(node).cloned(),
        roles: scenario.roles_of_node(node),
        ..Member::new(founder_id(node), name, addresses.advertised_by(node))
    };
    let founders = scenario.node_names().enumerate().take(scenario.founders());
    founding_map(founders.map(member).collect()).into()
}

/// One node's machine. While its process is up, it has either an `applicant`, which asks to join, or a
/// `node`.
pub struct Server {
    host: HostId,
    status: MemberStatus,
    /// Stands in for the configuration and identity files, which survive restarts.
    config: NodeConfig,
    /// The feature levels of the release that the node next starts with.
    installed: FeatureLevels,
    clocks: Clocks,
    storage: Storage,
    /// The production core that asks to join the cluster.
    applicant: Option<JoinClient>,
    /// The production core of a member.
    node: Option<Node>,
    /// Whether the node has had SIGTERM, and is handing over its work.
    is_stopping: bool,
}

// Starting and stopping.
impl Server {
    /// A machine whose process is down. A founder's disks are initialised from `map`.
    pub fn new(host: HostId, scenario: &Scenario, map: Arc<ClusterMap>) -> Self {
        let config = NodeConfig {
            memory: MemoryBudget::new(scenario.node.limits.memory),
            cluster_identity: ClusterIdentity {
                cluster: ClusterId(1),
                lanes: scenario.node.lanes,
                founders: map.last_id.0,
                epochs: Vec::new(),
            },
            map,
            key: key_of(host),
            format_1_authority: None,
            address: Addresses::new(scenario).advertised_by(host),
            client_address: None,
            peers: Vec::new(),
            feature_levels: THIS_RELEASE,
            roles: scenario.roles_of_node(host),
            me: founder_id(host),
            zone: scenario.zone_of_node(host).cloned(),
            limits: scenario.node.limits,
            timing: scenario.node.failover,
            history: scenario.node.history,
            gateway: Default::default(),
            guest: Some(ANONYMOUS.into()),
            dashboard: None,
            sizes: scenario.log_sizes(),
            cpu_cost_per_turn: CPU_COST_PER_ENTRY * scenario.machine.slice as usize,
            incarnation: 0,
            may_have_lost_power: false,
        };
        let skew = scenario.machine.clock_skew.0 * host as u32 / (scenario.nodes as u32 - 1).max(1);
        let mut server = Self {
            host,
            status: MemberStatus::Uninvited,
            config,
            installed: THIS_RELEASE,
            clocks: Clocks::with_skew(skew),
            storage: Storage::new(host, scenario.node.lanes, scenario.machine.sync.0),
            applicant: None,
            node: None,
            is_stopping: false,
        };
        if host < scenario.founders() {
            server.become_member().expect("a new disk has room");
        }
        server
    }

    /// Writes the first files of each Raft group, and marks the node as a member.
    fn become_member(&mut self) -> io::Result<()> {
        let NodeConfig { me, cluster_identity, map, .. } = &self.config;
        for (group, disk) in RaftGroup::all(cluster_identity.lanes).zip(self.storage.disks_mut()) {
            group.create_files(disk, *me, cluster_identity, map)?;
        }
        self.status = MemberStatus::Member;
        Ok(())
    }

    /// Replaces the node's files with those of a one-node cluster that is made from the backup.
    pub fn restore(&mut self, backup: &[u8], now: Duration) -> Result<(), RestoreError> {
        let new_disk = |_| Ok(self.storage.new_disk());
        let restored = restore_onto(
            backup,
            new_disk,
            &self.config.map,
            (self.clocks.read(now).wall, tidings_node::Passwords::Keep),
            &|_| {},
        )?;
        *self.storage.disks_mut() = restored.disks;
        self.config.cluster_identity = restored.cluster_identity;
        Ok(())
    }

    /// Gives the node its join token, unless it has had one.
    pub fn invite(&mut self) {
        if self.status == MemberStatus::Uninvited {
            self.status = MemberStatus::Invited;
        }
    }

    /// Installs the release with these feature levels. A process that is up goes on with the one it has.
    pub fn install(&mut self, release: FeatureLevels) {
        self.installed = release;
    }

    /// The feature levels of the release that the node last started with.
    pub fn feature_levels(&self) -> FeatureLevels {
        self.config.feature_levels
    }

    /// Whether the node has any reason to run.
    pub fn is_invited_or_member(&self) -> bool {
        matches!(self.status, MemberStatus::Invited | MemberStatus::Member)
    }

    pub fn is_up(&self) -> bool {
        self.node.is_some() || self.applicant.is_some()
    }

    /// Whether the node has had SIGTERM, and has yet to exit.
    pub fn is_stopping(&self) -> bool {
        self.is_stopping
    }

    /// The production core, if the node is a member and is up.
    pub fn node(&self) -> Option<&Node> {
        self.node.as_ref()
    }

    pub fn node_mut(&mut self) -> Option<&mut Node> {
        self.node.as_mut()
    }

    pub fn clocks(&self) -> &Clocks {
        &self.clocks
    }

    /// Starts the process. An invited node asks the other nodes to let it join, and a member recovers from
    /// its disks.
    pub fn start(
        &mut self,
        now: Duration,
        addresses: &Addresses,
        random: &mut Rng,
    ) -> Result<(), ReplicaFailure> {
        assert!(!self.is_up(), "a node has one process at a time");
        self.config.address = addresses.advertised_by(self.host);
        self.config.peers = addresses.peers_of(self.host);
        self.config.feature_levels = self.installed;
        if self.status == MemberStatus::Invited {
            self.applicant = Some(self.new_applicant(now, addresses));
            return Ok(());
        }
        let memory = MemoryBudget::new(self.config.limits.memory);
        let config = NodeConfig { incarnation: random.u64(..), memory, ..self.config.clone() };
        self.node = Some(Node::open(config, self.storage.disks_mut(), self.clocks.read(now))?);
        self.storage.attach_process(self.config.cluster_identity.lanes);
        Ok(())
    }

    /// The core that asks to join, with a token that has the other nodes' present addresses.
    fn new_applicant(&self, now: Duration, addresses: &Addresses) -> JoinClient {
        let secret = join_secret_of(self.host);
        let candidate = Candidate {
            name: Some(format!("n{}", self.host + 1)),
            key: Some(self.config.key.public()),
            address: self.config.address.clone(),
            zone: self.config.zone.clone(),
            roles: self.config.roles,
            feature_levels: self.config.feature_levels,
            has_certificate: false,
            wall: self.clocks.read(now).wall,
        };
        let others =
            addresses.others(self.host).map(|(node, address)| (address, key_of(node).public()));
        let token = JoinToken::new(secret, self.config.cluster_identity.cluster, others.collect());
        JoinClient::new(JoinRequest { secret, candidate }, token)
    }

    /// Kills the process, which tears any write in progress.
    pub fn stop(&mut self, random: &mut Rng) {
        self.node = None;
        self.applicant = None;
        self.is_stopping = false;
        self.storage.abort_jobs(random);
    }
}

// Faults.
impl Server {
    /// Sets the clocks and the disk's speed and room, which a process depends on as it starts.
    pub fn apply_hardware_faults(&mut self, faults: &HostFaults, env: &mut Environment<'_>) {
        let drift = faults.clock_drift.unwrap_or(0.0);
        self.clocks.set(drift, faults.clock_ahead, faults.clock_behind, env.now());
        self.storage.set_full(faults.has_full_disk);
        let sync_time = env.scenario.machine.sync.0 + faults.extra_sync_time;
        self.storage.set_sync_time(sync_time, &mut env.scheduler);
    }

    /// Suspends or resumes the coordinator replica, and passes on SIGTERM, if the core is running.
    pub fn apply_process_faults(&mut self, faults: &HostFaults) {
        if let Some(node) = &mut self.node {
            node.suspend_coordinator(faults.has_no_coordinator);
            if faults.is_told_to_stop {
                node.begin_stopping();
            }
        }
        self.is_stopping = faults.is_told_to_stop && self.node.is_some();
    }

    /// Applies a fault's one-time effect on the disks: a power loss, damage, or making the next write fail.
    /// `begins` is false when the fault ends.
    pub fn switch_disk_fault(&mut self, kind: FaultKind, begins: bool, random: &mut Rng) {
        match kind {
            FaultKind::PowerLoss if begins => {
                self.config.may_have_lost_power = true;
                self.storage.lose_power(random);
            }
            FaultKind::FailedWrite => self.storage.set_fails_next_write(begins),
            _ if kind.is_damage() && begins => self.storage.damage(kind, random),
            _ => {}
        }
    }
}

// Turns.
impl Server {
    /// Runs the process once. An error is a failure of the core that no injected fault explains.
    pub fn take_turn(
        &mut self,
        inputs: &mut VecDeque<Input>,
        env: &mut Environment<'_>,
    ) -> Result<Turn, ReplicaFailure> {
        let Some(node) = &mut self.node else { return Ok(self.take_applicant_turn(inputs, env)) };
        let now = env.now();
        let machine = env.scenario.machine;
        let mut cpu_time = SHORTEST_TURN;
        for input in inputs.drain(..inputs.len().min(INPUTS_PER_TURN)) {
            let is_handshake = matches!(input, Input::Net(NetEvent::Opened { .. }));
            cpu_time += if is_handshake { machine.handshake.0 } else { machine.message.0 };
            match input {
                Input::Net(event) => sockets::deliver(node, event),
                Input::Disk(group, done) => node.handle_disk(group, done),
                Input::Maintenance(done) => node.handle_maintenance_outcome(*done),
            }
        }
        if let Err(failure) = node.advance(self.clocks.read(now)) {
            if !self.storage.explains(&failure) {
                return Err(failure);
            }
            return Ok(Turn { cpu_time: Duration::ZERO, outcome: TurnOutcome::Exited });
        }
        let work = node.work();
        cpu_time += machine.apply.0 * work.entries + work.matching;
        while let Some(action) = sockets::poll_action(node) {
            cpu_time += machine.message.0;
            if let Some(response) = env.perform(self.host, action) {
                sockets::deliver(node, response);
            }
        }
        let outcome = self.finish_turn(!inputs.is_empty(), env);
        Ok(Turn { cpu_time, outcome })
    }

    /// Observes the core, starts its disk jobs, saves what it has learnt, and decides what comes next.
    fn finish_turn(&mut self, has_more_inputs: bool, env: &mut Environment<'_>) -> TurnOutcome {
        let node = self.node.as_mut().expect("the core has just run");
        let now = env.now();
        let watched = env.network.node_id(self.host).map(|id| (id, &mut *node));
        let suspected = env.observer.watch(self.host, watched, env.scenario_time());
        let new_map = node.poll_map();
        let is_removed = node.is_removed();
        let has_handed_over = node.has_handed_over();
        let wake_at =
            if has_more_inputs { now } else { self.clocks.true_time_of(node.deadline(), now) };
        // At this point a real node saves its host's boot id, by which it recognises a power loss.
        if self.config.may_have_lost_power && node.knows_every_leader() {
            self.config.may_have_lost_power = false;
        }
        self.storage.start_jobs(node, &mut env.scheduler, &mut env.random);
        if let Some(map) = new_map {
            if !self.storage.is_full() {
                self.config.map = map.clone();
            }
            // A node that is told of its removal makes up a map, which is not the cluster's.
            if !is_removed {
                env.observer.record_map(map);
            }
        }
        if is_removed {
            self.status = MemberStatus::Removed;
            TurnOutcome::Removed
        } else if has_handed_over {
            TurnOutcome::Exited
        } else {
            TurnOutcome::NodeRan { wake_at, suspected }
        }
    }

    /// A turn of a node that is asking to join. The process exits once it has a response.
    fn take_applicant_turn(
        &mut self,
        inputs: &mut VecDeque<Input>,
        env: &mut Environment<'_>,
    ) -> Turn {
        let applicant = self.applicant.as_mut().expect("only a process that is up has turns");
        let now = env.now();
        for input in inputs.drain(..) {
            applicant.handle_net(input.into_net_event());
        }
        let Some(response) = applicant.advance(self.clocks.read(now)) else {
            while let Some(action) = applicant.poll_net() {
                if let Some(event) = env.perform(self.host, action) {
                    applicant.handle_net(event);
                }
            }
            let wake_at = self.clocks.true_time_of(applicant.deadline(), now);
            return Turn { cpu_time: Duration::ZERO, outcome: TurnOutcome::Waiting { wake_at } };
        };
        if !response.is_ok_and(|approval| self.save_approval(approval).is_ok()) {
            return Turn { cpu_time: JOIN_RETRY_DELAY, outcome: TurnOutcome::Exited };
        }
        env.network.admit_node(self.host, claim_of(self.config.me, &self.config.key));
        Turn { cpu_time: Duration::ZERO, outcome: TurnOutcome::Joined }
    }

    /// Saves the cluster's approval of the node's join, and creates the node's files. If the disk has
    /// no room, the node must apply again.
    fn save_approval(&mut self, approval: JoinApproval) -> io::Result<()> {
        let JoinApproval { id, cluster_identity, map, endorsements, .. } = approval;
        self.config.key.set_endorsements(&endorsements).expect("a member's endorsements are sound");
        self.config.me = id;
        self.config.cluster_identity = cluster_identity;
        self.config.map = map.into();
        self.become_member()
    }

    /// Starts the disk jobs that the core asks for, for a caller that drives the core by itself.
    pub fn start_disk_jobs(&mut self, scheduler: &mut Scheduler, random: &mut Rng) {
        if let Some(node) = &mut self.node {
            self.storage.start_jobs(node, scheduler, random);
        }
    }

    /// Handles a disk event. Returns the job's result, unless the job is no longer in progress.
    pub fn finish_disk_job(&mut self, number: u64, random: &mut Rng) -> Option<Input> {
        self.storage.finish_job(number, random)
    }
}
