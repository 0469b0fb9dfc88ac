//! The event loop. It routes each due event to the network or to a host, begins and ends faults, and
//! carries out what one host's turn means for other hosts. `run` drives it.
//!
//! A host is one simulated machine, a node or a client. True time is the simulator's own clock. The
//! scenario's time counts from time zero, when the warm-up (in which clients connect) ends and publishing
//! begins.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use tidings_node::Node;
use tidings_protocol::{MemberState, NodeId};

use super::clients::{Operator, credential_of};
use super::convergence;
use super::environment::Environment;
use super::frame_samples::FrameSamples;
use super::host::Host;
use super::impostors::Impostors;
use super::network::Network;
use super::observer::Observer;
use super::releases::{NEXT_RELEASE, THIS_RELEASE, check_feature_level};
use super::scheduler::{Event, HostId, Scheduler};
use super::server::{Server, first_map};
use super::setup::{CLIENT_SPACING, NewHost, initial_hosts};
use super::turn::{Input, TurnOutcome};
use crate::check::{Rule, Violation};
use crate::history::{Caller, RunRecord};
use crate::scenario::{Fault, FaultKind, Scenario};
use crate::timeline::{ClusterEvent, Timeline};

/// How often [`Engine::wait_for`] tests its condition.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const WARM_UP_TIMEOUT: Duration = Duration::from_secs(60);
/// How often an impostor dials the members again.
const IMPOSTOR_INTERVAL: Duration = Duration::from_millis(200);
/// Where time zero stands until the warm-up has ended.
const FAR_FUTURE: Duration = Duration::from_secs(1 << 30);

/// One simulated cluster with its clients. An error from any method ends the run.
pub struct Engine<'a> {
    env: Environment<'a>,
    hosts: Vec<Host>,
    /// The host that runs the operator, if the scenario needs one.
    operator: Option<HostId>,
    /// Whether the operator has added the users. Until then no client that signs in as a user starts.
    users_exist: bool,
    impostors: Impostors,
    /// `None` unless the caller has asked for samples of the frames.
    frame_samples: Option<FrameSamples>,
}

// Setting up, and running.
impl<'a> Engine<'a> {
    /// Creates the scenario's hosts. None of them starts before the true time `start`.
    pub fn new(scenario: &'a Scenario, seed: u64, start: Duration) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut env = Environment {
            scenario,
            scheduler: Scheduler::starting_at(start),
            network: Network::new(scenario, random.fork()),
            random,
            history: RunRecord::new(scenario),
            observer: Observer::new(scenario.nodes, first_map(scenario)),
            time_zero: if scenario.warm_up { FAR_FUTURE } else { Duration::ZERO },
        };
        let hosts = initial_hosts(&mut env);
        let mut engine = Self {
            env,
            hosts: Vec::new(),
            operator: None,
            users_exist: false,
            impostors: Impostors::default(),
            frame_samples: None,
        };
        for host in hosts {
            engine.add_host(host);
        }
        engine.operator = engine.hosts.iter().position(|host| host.operator().is_some());
        engine
    }

    /// Adds the host to the engine and the network, and schedules its first start.
    fn add_host(&mut self, NewHost { name, zone, user, role, boot_at }: NewHost) {
        let id = self.env.network.add_host(name, zone, user.map(credential_of), role.link_flag());
        assert_eq!(id, self.hosts.len(), "the engine and the network number hosts alike");
        self.env.scheduler.schedule(boot_at, Event::Boot(id));
        self.hosts.push(Host::new(id, role));
    }

    /// Starts a new client for the subscription with this index in the history.
    pub fn start_subscriber(&mut self, subscription: usize) {
        self.add_host(NewHost::subscriber(
            subscription,
            &self.env.history,
            self.env.scenario,
            self.env.now(),
        ));
    }

    /// Starts a client that audits the keyed topics, if `scenario` has keyed clients.
    pub fn start_keyed_audit(
        &mut self,
        broker: Option<String>,
        caller: Caller,
        scenario: &Scenario,
    ) {
        if !scenario.keyed_clients.is_empty() {
            self.add_host(NewHost::keyed_audit(broker, caller, scenario, self.env.now()));
        }
    }

    /// Adds the audits (the subscriptions that read the stored samples again, to check them) to the
    /// history, starts a client for each, and returns their indices.
    pub fn start_audits(&mut self) -> Range<usize> {
        let members = self.env.observer.newest_map().members.iter();
        let brokers = members.filter(|member| member.takes_clients());
        let names = Vec::from_iter(brokers.map(|member| member.name.clone()));
        let audits = self.env.history.add_audits(&names);
        for audit in audits.clone() {
            self.start_subscriber(audit);
        }
        self.env.history.keyed.audited_at = Some(self.now());
        for name in names {
            self.start_keyed_audit(Some(name), Caller::Audit, self.env.scenario);
        }
        audits
    }

    /// A second engine whose clock starts at the present time, and whose only node is restored from the
    /// operator's backup. `one_node` is that engine's scenario.
    pub fn restore_backup<'b>(&mut self, one_node: &'b Scenario) -> Result<Engine<'b>, Violation> {
        let now = self.env.now();
        let mut restored = Engine::new(one_node, self.env.random.u64(..), now);
        restored.env.time_zero = self.env.time_zero;
        let backup = self.operator().expect("the operator took the backup").backup();
        let server = restored.hosts[0].server_mut().expect("nodes come first");
        server.restore(backup, now).map_err(|error| Violation {
            rule: Rule::Backup,
            detail: format!("the backup could not be restored: {error:?}"),
        })?;
        Ok(restored)
    }

    /// Runs until every client has connected and subscribed, and then fixes time zero.
    pub fn warm_up(&mut self) -> Result<(), Violation> {
        let scenario = self.env.scenario;
        let timing = scenario.node.failover;
        let needs_standby =
            scenario.client.standby && scenario.founders() > 1 + scenario.coordinators;
        let limit = 3 * timing.election_timeout()
            + CLIENT_SPACING * self.hosts.len() as u32
            + WARM_UP_TIMEOUT;
        while !(self.env.history.is_ready()
            && self.hosts.iter().all(|host| host.is_connected(needs_standby)))
        {
            if self.env.now() > limit {
                let detail =
                    "the clients could not all connect and subscribe before any fault".into();
                return Err(Violation { rule: Rule::Stalled, detail });
            }
            self.run_until_true_time(self.env.now() + Duration::from_millis(500))?;
        }
        // A random phase lets faults fall anywhere between two heartbeats, and between two keep-alives.
        let phase =
            timing.heartbeat.max(scenario.client.keep_alive.0).mul_f64(self.env.random.f64());
        let now = self.env.now();
        self.env.time_zero = now + phase;
        self.env.history.warm_up = self.env.time_zero;
        for host in &mut self.hosts {
            host.schedule_turn(now, &mut self.env.scheduler);
        }
        Ok(())
    }

    /// Schedules the beginning and end of every fault. Time zero must be fixed by now.
    pub fn schedule_faults(&mut self) {
        let Environment { scenario, scheduler, time_zero, .. } = &mut self.env;
        assert!(*time_zero != FAR_FUTURE, "the warm-up comes first");
        for (index, fault) in scenario.faults.iter().enumerate() {
            scheduler.schedule(*time_zero + fault.at.0, Event::FaultBegins(index));
            scheduler.schedule(*time_zero + fault.ends(scenario), Event::FaultEnds(index));
        }
    }

    /// Handles every event before this time of the scenario.
    pub fn run_until(&mut self, time: Duration) -> Result<(), Violation> {
        self.run_until_true_time(self.env.time_zero + time)
    }

    /// Runs until the condition holds or the scenario's time is `deadline`. Returns whether it holds.
    pub fn wait_for(
        &mut self,
        deadline: Duration,
        condition: impl Fn(&Self) -> bool,
    ) -> Result<bool, Violation> {
        while !condition(self) {
            if self.now() >= deadline {
                return Ok(false);
            }
            self.run_until(self.now() + POLL_INTERVAL)?;
        }
        Ok(true)
    }

    /// Begins to keep samples of the frames that hosts receive.
    pub fn begin_sampling_frames(&mut self) {
        self.frame_samples = Some(FrameSamples::default());
    }

    /// Ends the run, and returns the frames that were kept.
    pub fn into_frame_samples(self) -> Vec<Vec<u8>> {
        self.frame_samples.unwrap_or_default().into_frames()
    }

    /// Ends the run, and returns its records and the hash of all its events.
    pub fn finish(self) -> (RunRecord, Timeline, u64) {
        let (timeline, trace_hash) = self.env.observer.finish();
        (self.env.history, timeline, trace_hash)
    }
}

// Looking at the run.
impl Engine<'_> {
    /// The scenario's time, which stands at zero during the warm-up.
    pub fn now(&self) -> Duration {
        self.env.scenario_time()
    }

    pub fn history(&self) -> &RunRecord {
        &self.env.history
    }

    pub fn history_mut(&mut self) -> &mut RunRecord {
        &mut self.env.history
    }

    /// Puts the mean rate of heartbeats so far into the timeline.
    pub fn record_heartbeat_rate(&mut self) {
        self.env.observer.record_heartbeat_rate(self.env.now());
    }

    /// Puts the traffic since the last call, and each node's present client count, into the timeline.
    pub fn record_traffic(&mut self) {
        let nodes = 0..self.env.scenario.nodes;
        let clients = nodes.map(|host| self.node(host).map_or(0, Node::client_count)).collect();
        self.env.observer.record_load(self.env.network.take_traffic(), clients);
    }

    /// Whether every client has stopped publishing, and has the outcome of all that it published. A keyed audit
    /// must also have ended.
    pub fn publishers_have_settled(&self) -> bool {
        self.hosts.iter().all(Host::has_settled)
    }

    /// Describes a change or action that the operator has yet to make, or else why the members and replicas
    /// have not settled. `None` once nothing is left.
    pub fn why_not_converged(&self) -> Option<String> {
        if self.operator().is_some_and(|operator| !operator.has_made_changes()) {
            return Some("a change to the members or users had not been made".into());
        }
        if let Some(action) =
            self.env.history.actions.iter().find(|action| action.ended_at.is_none())
        {
            let error = self.operator().and_then(Operator::last_action_error);
            return Some(format!(
                "the {} had not been confirmed, and its last error was {error:?},",
                action.spec.kind
            ));
        }
        convergence::why_not_converged(self.servers(), &self.env)
    }

    /// Each node's name and machine.
    fn servers(&self) -> impl Iterator<Item = (String, &Server)> {
        self.env.scenario.node_names().zip(self.hosts.iter().map_while(Host::server))
    }

    /// The host's node core, if the host is a node that is up.
    fn node(&self, host: HostId) -> Option<&Node> {
        self.hosts[host].server().and_then(Server::node)
    }

    fn operator(&self) -> Option<&Operator> {
        self.hosts[self.operator?].operator()
    }
}

// Handling events.
impl Engine<'_> {
    /// Handles every event before `limit`, and after each gives the hosts what the network has for them.
    fn run_until_true_time(&mut self, limit: Duration) -> Result<(), Violation> {
        while let Some(event) = self.env.scheduler.next_before(limit) {
            self.env.history.ended_at = self.now();
            self.handle_event(event)?;
            while let Some((host, event)) = self.env.network.poll_event() {
                if let Some(samples) = &mut self.frame_samples {
                    samples.handle(host, &event);
                }
                self.hosts[host].deliver(Input::Net(event), &mut self.env);
            }
        }
        Ok(())
    }

    fn handle_event(&mut self, event: Event) -> Result<(), Violation> {
        match event {
            Event::Turn(host) => {
                if let Some(outcome) = self.hosts[host].take_turn(&mut self.env)? {
                    self.finish_turn(host, outcome)?;
                }
            }
            Event::Boot(host) => {
                self.hosts[host].boot();
                self.reconcile(host)?;
            }
            Event::Packet(packet) => self.env.network.handle(packet, &mut self.env.scheduler),
            Event::Disk(host, job) => {
                let server = self.hosts[host].server_mut().expect("only nodes have disks");
                if let Some(done) = server.finish_disk_job(job, &mut self.env.random) {
                    self.hosts[host].deliver(done, &mut self.env);
                }
            }
            Event::FaultBegins(fault) => self.switch_fault(fault, true)?,
            Event::FaultEnds(fault) => self.switch_fault(fault, false)?,
            Event::ImpostorsDial(fault) => self.dial_as_impostors(fault),
        }
        Ok(())
    }

    /// Does what the outcome of a host's turn calls for: schedules its next turn, restarts or stops it, or
    /// starts the hosts that were waiting for the operator.
    fn finish_turn(&mut self, host: HostId, outcome: TurnOutcome) -> Result<(), Violation> {
        match outcome {
            TurnOutcome::Waiting { wake_at } => self.wake(host, wake_at),
            TurnOutcome::NodeRan { wake_at, suspected } => {
                self.check_node(host)?;
                self.record_suspicions(host, &suspected);
                self.wake(host, wake_at);
            }
            TurnOutcome::OperatorRan { wake_at, has_made_settings, invited } => {
                self.wake(host, wake_at);
                if has_made_settings && !self.users_exist {
                    self.users_exist = true;
                    for client in self.env.network.hosts_with_users() {
                        self.reconcile(client)?;
                    }
                }
                for node in invited {
                    self.hosts[node].server_mut().expect("only nodes are invited").invite();
                    self.reconcile(node)?;
                }
            }
            TurnOutcome::Joined => {
                self.instruct_operator(|operator| operator.handle_joined(host));
                self.restart(host)?;
            }
            TurnOutcome::Exited => self.restart(host)?,
            TurnOutcome::Removed => self.reconcile(host)?,
        }
        Ok(())
    }

    /// Checks the rules that no client could see broken, after a turn of this node.
    fn check_node(&mut self, host: HostId) -> Result<(), Violation> {
        if !self.hosts[host].has_inputs()
            && let Some(node) = self.hosts[host].server().and_then(Server::node)
        {
            self.impostors.check(host, node.map(), &self.env.network)?;
        }
        let releases = self.servers().map(|(name, server)| (name, server.feature_levels()));
        check_feature_level(self.env.observer.newest_map(), releases)
    }

    /// Has a copy of each target of the fault with this index dial every node, and do so again while the
    /// fault lasts.
    fn dial_as_impostors(&mut self, index: usize) {
        let Environment { scenario, network, observer, .. } = &mut self.env;
        let fault = &scenario.faults[index];
        for removed in scenario.nodes_named(&fault.targets) {
            for (member, server) in self.hosts.iter().map_while(Host::server).enumerate() {
                if let Some(node) = server.node() {
                    observer.record_impostor_links(self.impostors.dial(
                        removed,
                        member,
                        node.map(),
                        network,
                    ));
                }
            }
        }
        let ends = fault.ends(scenario);
        if self.now() + IMPOSTOR_INTERVAL < ends {
            self.env
                .scheduler
                .schedule(self.env.now() + IMPOSTOR_INTERVAL, Event::ImpostorsDial(index));
        }
    }

    /// Ensures that the host takes a turn at the true time `at`, or as soon after that as it is free.
    fn wake(&mut self, host: HostId, at: Duration) {
        self.hosts[host].schedule_turn(at, &mut self.env.scheduler);
    }

    /// Starts, stops, freezes or thaws the host, as the faults in force demand.
    fn reconcile(&mut self, host: HostId) -> Result<(), Violation> {
        let awaits_user = !self.users_exist && self.env.network.signs_in_as_user(host);
        self.hosts[host].reconcile(awaits_user, &mut self.env)
    }

    /// Stops the host's process, and starts it again at once unless a fault prevents that.
    fn restart(&mut self, host: HostId) -> Result<(), Violation> {
        self.hosts[host].stop(&mut self.env);
        self.reconcile(host)
    }

    /// Gives the operator something to do, and a turn in which to do it.
    fn instruct_operator(&mut self, instruct: impl FnOnce(&mut Operator)) {
        let host = self.operator.expect("a scenario that changes the members has an operator");
        instruct(self.hosts[host].operator_mut().expect("this host runs the operator"));
        self.wake(host, self.env.now());
    }

    /// Puts into the timeline that the node `by` has begun to suspect these nodes.
    fn record_suspicions(&mut self, by: HostId, suspected: &[NodeId]) {
        for node in 0..self.env.scenario.nodes {
            if self.env.network.node_id(node).is_some_and(|id| suspected.contains(&id)) {
                let event = ClusterEvent::Suspected {
                    node,
                    by,
                    is_false: self.is_false_suspicion(node, by),
                };
                self.env.observer.record(self.env.scenario_time(), event);
            }
        }
    }

    /// Whether `node` is running and in reach of `by`, and neither has had an outage lately.
    fn is_false_suspicion(&self, node: HostId, by: HostId) -> bool {
        let recovery_time = 2 * self.env.scenario.node.failover.max_suspicion_timeout();
        let has_recovered = |host: HostId| {
            self.hosts[host].last_outage_at().is_none_or(|at| self.env.now() > at + recovery_time)
        };
        let paths = self.env.network.paths();
        let is_cut = paths.between(node, by).is_cut || paths.between(by, node).is_cut;
        self.env.network.is_running(node) && !is_cut && has_recovered(node) && has_recovered(by)
    }

    /// Begins the scenario's fault with this index, or ends it if `begins` is false.
    fn switch_fault(&mut self, index: usize, begins: bool) -> Result<(), Violation> {
        let scenario = self.env.scenario;
        let fault = &scenario.faults[index];
        if begins {
            self.env
                .observer
                .record(self.env.scenario_time(), ClusterEvent::FaultBegan { fault: index });
            self.env.network.begin_fault(index, &mut self.env.scheduler);
            if fault.kind == FaultKind::Impostor {
                self.env.scheduler.schedule(self.env.now(), Event::ImpostorsDial(index));
            }
        } else {
            self.env.network.end_fault(index);
        }
        for node in scenario.nodes_named(&fault.targets) {
            self.request_membership_change(node, fault.kind, begins);
            if begins {
                self.redeploy(node, fault.kind);
            }
        }
        for host in 0..self.hosts.len() {
            let is_target = self.env.network.paths().is_among(host, &fault.targets);
            if is_target && fault.kind.is_outage() {
                self.hosts[host].record_outage(self.env.now());
            }
            // Every node is reconciled, since a loss of the coordinator has no targets.
            if is_target || host < scenario.nodes {
                self.reconcile(host)?;
            }
            if is_target && let Some(server) = self.hosts[host].server_mut() {
                server.switch_disk_fault(fault.kind, begins, &mut self.env.random);
            }
        }
        Ok(())
    }

    /// Changes the address or the release that the node next starts with, if the fault is of such a kind.
    fn redeploy(&mut self, node: HostId, kind: FaultKind) {
        let server = self.hosts[node].server_mut().expect("nodes come first");
        match kind {
            FaultKind::Move => self.env.network.move_node(node),
            FaultKind::Upgrade => server.install(NEXT_RELEASE),
            FaultKind::RollBack => server.install(THIS_RELEASE),
            _ => {}
        }
    }

    /// Has the operator invite, drain, resume or remove the node, if the fault is of such a kind.
    fn request_membership_change(&mut self, node: HostId, kind: FaultKind, begins: bool) {
        let scenario = self.env.scenario;
        let has_removed_node = |fault: &Fault| {
            fault.kind == FaultKind::Remove
                && scenario.nodes_named(&fault.targets).contains(&node)
                && fault.at.0 <= self.now()
        };
        let state = match (kind, begins) {
            (FaultKind::Join, true) => {
                self.instruct_operator(|operator| operator.invite(node));
                return;
            }
            (FaultKind::Remove, true) => MemberState::Leaving,
            // Draining or resuming a node that is leaving would undo its removal.
            (FaultKind::Drain, _) if scenario.faults.iter().any(has_removed_node) => return,
            (FaultKind::Drain, true) => MemberState::Drained,
            (FaultKind::Drain, false) => MemberState::Active,
            _ => return,
        };
        self.instruct_operator(|operator| operator.set_state(node, state));
    }
}
