//! Carries events between the agenda, the network and the hosts.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tidings_node::Node;
use tidings_protocol::{ClusterMap, MemberState, NodeId};

use super::agenda::{Agenda, Event, HostId};
use super::device::Device;
use super::host::{Client, Host, Input, Role};
use super::http_client::HttpClient;
use super::members::unrest;
use super::network::Network;
use super::observer::Observer;
use super::operator::{Operator, proof_of, settings_of};
use super::paths::Paths;
use super::server::{Server, Stage, first_map};
use super::sockets;
use crate::check::{Rule, Violation};
use crate::history::{History, Purpose};
use crate::scenario::{Fault, Kind, Scenario, Subscriber};
use crate::timeline::{Happening, Timeline};

/// During a warm-up, clients start this far apart, or with more than three nodes, that much closer.
const CLIENT_SPACING: Duration = Duration::from_millis(2);
const WARM_UP_PATIENCE: Duration = Duration::from_secs(60);
/// Where time zero stands until the warm-up has ended.
const NOT_YET: Duration = Duration::from_secs(1 << 30);

pub struct Engine<'a> {
    pub(super) scenario: &'a Scenario,
    pub(super) agenda: Agenda,
    /// The agenda's time at the scenario's time zero.
    pub(super) zero: Duration,
    pub(super) random: Rng,
    pub(super) network: Network<'a>,
    pub(super) hosts: Vec<Host>,
    pub history: History,
    /// Of all that any node has had.
    pub(super) newest_map: Arc<ClusterMap>,
    operator: Option<HostId>,
    /// The operator has added them. Until then, no client that signs in as one starts.
    pub(super) has_users: bool,
    pub(super) observer: Observer,
}

impl<'a> Engine<'a> {
    /// No host starts before the agenda's time `start`.
    pub fn new(scenario: &'a Scenario, seed: u64, start: Duration) -> Self {
        let (mut random, timing) = (Rng::with_seed(seed), scenario.node.failover);
        let (settled, spacing) = match scenario.warm_up {
            true => {
                (3 * timing.election_timeout(), 3 * CLIENT_SPACING / scenario.nodes.max(3) as u32)
            }
            false => Default::default(),
        };
        let founders = scenario.founders();
        let mut engine = Self {
            scenario,
            agenda: Agenda::default(),
            zero: if scenario.warm_up { NOT_YET } else { Duration::ZERO },
            network: Network::new(
                Paths::new(scenario),
                (0..scenario.nodes)
                    .map(|node| (node < founders).then_some(NodeId(node as u32 + 1)))
                    .collect(),
                random.fork(),
            ),
            random,
            hosts: Vec::new(),
            history: History::new(scenario),
            newest_map: first_map(scenario),
            operator: None,
            has_users: false,
            observer: Observer::new(scenario.nodes),
        };
        engine.agenda.now = start;
        for (node, name) in scenario.node_names().enumerate() {
            let at = Duration::from_micros(engine.random.u64(..20_000));
            engine.add(
                name,
                scenario.zone_of_node(node).cloned(),
                Role::Server(Box::new(Server::new(node, scenario, engine.newest_map.clone()))),
                at,
            );
        }
        let mut starts = (0..).map(|n| settled + spacing * n);
        for ((name, plan), at) in scenario.each_publisher().zip(&mut starts) {
            let client = Client::of_publisher(name, plan, &mut engine.history);
            engine.sign_in_next_as(scenario.limited_user_of(plan));
            engine.add_client(client, at);
        }
        for ((name, wants), at) in scenario.each_subscriber().zip(starts) {
            let reading = engine.history.add_reading(name, wants.clone(), Purpose::Subscriber);
            engine.add_reader(reading, if scenario.warm_up { at } else { wants.at.0 });
        }
        for (place, plan) in scenario.each_device().enumerate() {
            // So that the others have subscribed, as a rule, before it makes its will.
            let at = settled + CLIENT_SPACING * if plan.once { 250 } else { 1 };
            let device = Device::new(place, plan.version, scenario.nodes);
            engine.network.socket_flags.insert(engine.hosts.len(), sockets::MQTT);
            engine.add(format!("MQTT client {}", place + 1), None, Role::Device(device.into()), at);
        }
        for (place, plan) in scenario.each_http_client().enumerate() {
            let name = format!("HTTP client {}", place + 1);
            let wants = Subscriber {
                patterns: plan.patterns.clone(),
                since_start: true,
                ..Subscriber::default()
            };
            let reading = engine.history.add_reading(name.clone(), wants, Purpose::Subscriber);
            engine.history.readings[reading].is_over_http = true;
            let client = HttpClient::new(name.clone(), plan, reading);
            engine.network.socket_flags.insert(engine.hosts.len(), sockets::HTTP);
            engine.add(name, None, Role::Http(client.into()), settled);
        }
        if let Some(reading) = engine.history.add_dead_letter_reading() {
            engine.add_reader(reading, settled);
        }
        let settings = settings_of(scenario, &engine.history.policies);
        let changes_members = scenario.faults.iter().any(|fault| fault.kind.is_on_members());
        if changes_members || !settings.is_empty() || !scenario.actions.is_empty() {
            let operator = Some(Operator::new(founders..scenario.nodes, settings));
            engine.operator = Some(engine.hosts.len());
            engine.add_client(
                Client { name: "the operator".into(), operator, ..Client::default() },
                settled,
            );
        }
        engine
    }

    /// Fixes time zero, if the scenario has a warm-up once every client is ready, and plans the faults.
    pub fn warm_up(&mut self) -> Result<(), Violation> {
        let (scenario, timing) = (self.scenario, self.scenario.node.failover);
        let wants_standby =
            scenario.client.standby && scenario.founders() > 1 + scenario.coordinators;
        let limit = 3 * timing.election_timeout()
            + CLIENT_SPACING * self.hosts.len() as u32
            + WARM_UP_PATIENCE;
        while scenario.warm_up
            && !(self.history.is_ready()
                && self.hosts.iter().all(|host| host.is_connected(wants_standby)))
        {
            if self.agenda.now > limit {
                let detail =
                    "the clients could not all connect and subscribe before any fault".into();
                return Err(Violation { rule: Rule::Stalled, detail });
            }
            self.run_agenda_until(self.agenda.now + Duration::from_millis(500))?;
        }
        if scenario.warm_up {
            // So that faults fall anywhere between two heartbeats, and between two keep-alives.
            let phase =
                timing.heartbeat.max(scenario.client.keep_alive.0).mul_f64(self.random.f64());
            self.zero = self.agenda.now + phase;
            self.history.warm_up = self.zero;
            (0..self.hosts.len()).for_each(|host| self.wake(host, self.agenda.now));
        }
        for (n, fault) in scenario.faults.iter().enumerate() {
            self.agenda.plan(self.zero + fault.at.0, Event::Begin(n));
            self.agenda.plan(self.zero + fault.ends(scenario), Event::Finish(n));
        }
        Ok(())
    }

    fn add(&mut self, name: String, zone: Option<String>, role: Role, at: Duration) {
        self.agenda.plan(at, Event::Boot(self.hosts.len()));
        self.hosts.push(Host::new(role));
        self.network.paths.add_host(name, zone);
        self.network.is_running.push(false);
    }

    fn add_client(&mut self, client: Client, at: Duration) {
        self.add(client.name.clone(), client.zone.clone(), Role::Client(Box::new(client)), at);
    }

    /// Gives the host that is added next a user's certificate, in place of an administrator's.
    fn sign_in_next_as(&mut self, user: Option<String>) {
        self.network.users.extend(user.map(|user| (self.hosts.len(), proof_of(user))));
    }

    pub(super) fn add_reader(&mut self, reading: usize, at: Duration) {
        self.sign_in_next_as(self.scenario.user_of(&self.history.readings[reading].wants));
        self.add_client(Client::of_reading(reading, &self.history), at);
    }

    pub fn start_audits(&mut self) -> Range<usize> {
        let brokers = self.newest_map.members.iter().filter(|member| member.takes_clients());
        let audits =
            self.history.add_audits(&Vec::from_iter(brokers.map(|member| member.name.clone())));
        audits.clone().for_each(|reading| self.add_reader(reading, self.agenda.now));
        audits
    }

    /// The scenario's time, which stands at zero during the warm-up.
    pub fn now(&self) -> Duration {
        self.agenda.now.saturating_sub(self.zero)
    }

    pub fn note_heartbeat_rate(&mut self) {
        let node_seconds = self.agenda.now.as_secs_f64() * self.scenario.nodes as f64;
        self.observer.timeline.heartbeat_rate =
            Some(self.observer.heartbeats as f64 / node_seconds);
    }

    /// Notes what has been written since the last call.
    pub fn note_traffic(&mut self) {
        self.observer.timeline.traffic = std::mem::take(&mut self.network.traffic);
        self.observer.timeline.clients =
            (0..self.scenario.nodes).map(|host| self.node(host).map_or(0, Node::clients)).collect();
    }

    pub fn publishers_have_settled(&self) -> bool {
        self.hosts.iter().all(Host::has_settled)
    }

    fn node(&self, host: HostId) -> Option<&Node> {
        if let Role::Server(server) = &self.hosts[host].role { server.node.as_ref() } else { None }
    }

    pub(super) fn operator(&self) -> Option<&Operator> {
        let Role::Client(client) = &self.hosts[self.operator?].role else { return None };
        client.operator.as_ref()
    }

    /// What the operator has yet to do, or the cluster about its members and replicas.
    pub fn unrest(&self) -> Option<String> {
        if self.operator().is_some_and(|operator| !operator.is_done()) {
            return Some("a change to the members or users had not been made".into());
        }
        if let Some(action) = self.history.actions.iter().find(|action| action.ended_at.is_none()) {
            let error = self.operator().and_then(|operator| operator.actions.last_error.as_ref());
            return Some(format!(
                "the {} had not been confirmed, and its last error was {error:?},",
                action.plan.kind
            ));
        }
        let nodes = self.scenario.node_names().enumerate();
        unrest(&self.newest_map, nodes.filter_map(|(host, name)| Some((name, self.node(host)?))))
    }

    pub(super) fn operate(&mut self, act: impl FnOnce(&mut Operator)) {
        let host = self.operator.expect("the scenario changes the members");
        if let Role::Client(client) = &mut self.hosts[host].role {
            client.operator.as_mut().map(act);
        }
        self.wake(host, self.agenda.now);
    }

    pub fn finish(self) -> (History, Timeline, u64) {
        let trace_hash = self.observer.trace_hash();
        (self.history, self.observer.timeline, trace_hash)
    }

    pub fn run_until(&mut self, time: Duration) -> Result<(), Violation> {
        self.run_agenda_until(self.zero + time)
    }

    fn run_agenda_until(&mut self, limit: Duration) -> Result<(), Violation> {
        while let Some(event) = self.agenda.next_before(limit) {
            self.history.ended_at = self.now();
            self.handle(event)?;
            let mut events = std::mem::take(&mut self.network.events);
            events.drain(..).for_each(|(host, event)| self.give(host, Input::Net(event)));
            self.network.events = events;
        }
        Ok(())
    }

    fn handle(&mut self, event: Event) -> Result<(), Violation> {
        match event {
            Event::Turn(host) if self.hosts[host].turn_at == Some(self.agenda.now) => {
                self.hosts[host].turn_at = None;
                if self.network.is_running[host] {
                    self.observer.trace_turn(host, self.agenda.now);
                    match self.hosts[host].role {
                        Role::Server(_) => self.server_turn(host)?,
                        Role::Client(_) => self.client_turn(host)?,
                        Role::Device(_) => self.device_turn(host),
                        Role::Http(_) => self.http_turn(host),
                    }
                }
            }
            Event::Turn(_) => {}
            Event::Boot(host) => {
                self.hosts[host].has_booted = true;
                self.conform(host)?;
            }
            Event::Packet(packet) => self.network.handle(packet, &mut self.agenda),
            Event::Disk(host, job) => {
                if let Role::Server(server) = &mut self.hosts[host].role
                    && let Some(done) = server.finish_disk_job(job, &mut self.random)
                {
                    self.give(host, done);
                }
            }
            Event::Begin(fault) => self.change_fault(fault, true)?,
            Event::Finish(fault) => self.change_fault(fault, false)?,
        }
        Ok(())
    }

    fn give(&mut self, host: HostId, input: Input) {
        self.observer.trace_input(host, &input, self.agenda.now);
        self.hosts[host].inputs.push_back(input);
        self.wake(host, self.agenda.now);
    }

    pub(super) fn wake(&mut self, id: HostId, at: Duration) {
        let host = &mut self.hosts[id];
        let at = at.max(host.busy_until).max(self.agenda.now);
        if host.turn_at.is_none_or(|planned| at < planned) {
            host.turn_at = Some(at);
            self.agenda.plan(at, Event::Turn(id));
        }
    }

    fn change_fault(&mut self, place: usize, begins: bool) -> Result<(), Violation> {
        let fault = &self.scenario.faults[place];
        if begins {
            self.network.paths.faults.insert(place, fault);
            self.observer
                .timeline
                .happenings
                .push((self.now(), Happening::Struck { fault: place }));
        } else {
            self.network.paths.faults.remove(&place);
        }
        if begins && fault.kind == Kind::Reset {
            self.network.reset(fault, &mut self.agenda);
        }
        for node in self.scenario.nodes_named(&fault.targets) {
            let is_removed = |other: &Fault| {
                other.kind == Kind::Remove
                    && self.scenario.nodes_named(&other.targets).contains(&node)
                    && other.at.0 <= self.now()
            };
            match (fault.kind, begins) {
                (Kind::Join, true) => self.operate(|operator| operator.invite(node)),
                (Kind::Remove, true) => {
                    self.operate(|operator| operator.set_state(node, MemberState::Leaving))
                }
                (Kind::Drain, _) if self.scenario.faults.iter().any(is_removed) => {}
                (Kind::Drain, true) => {
                    self.operate(|operator| operator.set_state(node, MemberState::Drained))
                }
                (Kind::Drain, false) => {
                    self.operate(|operator| operator.set_state(node, MemberState::Active))
                }
                _ => {}
            }
        }
        for host in 0..self.hosts.len() {
            let is_target = self.network.paths.is_among(host, &fault.targets);
            if is_target && fault.kind.is_outage() {
                self.hosts[host].troubled_at = Some(self.agenda.now);
            }
            if is_target || host < self.scenario.nodes {
                self.conform(host)?;
            }
            if let (true, Role::Server(server)) = (is_target, &mut self.hosts[host].role) {
                match fault.kind {
                    Kind::PowerLoss if begins => server.lose_power(&mut self.random),
                    Kind::FailedWrite => server.is_doomed = begins,
                    kind if kind.is_damage() && begins => server.damage(kind, &mut self.random),
                    _ => {}
                }
            }
        }
        Ok(())
    }

    /// Brings a host into the state that the faults in force call for.
    pub(super) fn conform(&mut self, id: HostId) -> Result<(), Violation> {
        let is_told_to_stop = self.network.paths.faults_on(id, Kind::Stop).next().is_some();
        if !is_told_to_stop
            && matches!(&self.hosts[id].role, Role::Server(server) if server.is_stopping)
        {
            self.stop(id);
        }
        let awaits_user = self.network.users.contains_key(&id) && !self.has_users;
        let (paths, host) = (&self.network.paths, &mut self.hosts[id]);
        let suffers = |kind| paths.faults_on(id, kind).next().is_some();
        let total = |kind| {
            paths.faults_on(id, kind).filter_map(|fault| Some(fault.by?.0)).sum::<Duration>()
        };
        // A node cannot start without writing.
        let awaits_repair =
            !host.is_up() && (suffers(Kind::FailedWrite) || suffers(Kind::FullDisk));
        let has_place = !matches!(&host.role, Role::Server(server) if matches!(server.stage, Stage::Absent | Stage::Retired));
        let should_be_up = host.has_booted
            && has_place
            && !suffers(Kind::Crash)
            && !suffers(Kind::PowerLoss)
            && !suffers(Kind::LostDisk)
            && !awaits_repair
            && !awaits_user
            && (host.is_up() || !is_told_to_stop);
        let is_running = should_be_up && !suffers(Kind::Freeze);
        let has_no_coordinator =
            paths.faults.values().any(|fault| fault.kind == Kind::CoordinatorLoss);
        if let Role::Server(server) = &mut host.role {
            let drift =
                paths.faults_on(id, Kind::ClockDrift).find_map(|fault| fault.rate).unwrap_or(0.0);
            server.clocks.set(
                drift,
                total(Kind::ClockForward),
                total(Kind::ClockBack),
                self.agenda.now,
            );
            server.room.set(suffers(Kind::FullDisk).then(|| server.room.get().unwrap_or(0)));
            server.set_sync_time(
                self.scenario.machine.sync.0 + total(Kind::SlowDisk),
                &mut self.agenda,
            );
        }
        match (host.is_up(), should_be_up) {
            (false, true) => self.start(id)?,
            (true, false) => self.stop(id),
            _ => {}
        }
        if let Role::Server(server) = &mut self.hosts[id].role {
            server.node.iter_mut().for_each(|node| node.suspend_coordinator(has_no_coordinator));
            server.is_stopping =
                is_told_to_stop && server.node.as_mut().map(Node::begin_stopping).is_some();
        }
        if !std::mem::replace(&mut self.network.is_running[id], is_running) && is_running {
            self.network.thaw(id, &mut self.agenda);
        }
        self.wake(id, self.agenda.now);
        Ok(())
    }

    fn start(&mut self, id: HostId) -> Result<(), Violation> {
        let (now, scenario) = (self.agenda.now, self.scenario);
        match &mut self.hosts[id].role {
            Role::Server(server) => server
                .start(now, scenario.nodes, &mut self.random)
                .map_err(|why| crashed(id, "did not start", why))?,
            Role::Client(client) => {
                let time = now.saturating_sub(self.zero);
                client.start(scenario, &mut self.history, &mut self.random, now, time);
            }
            Role::Device(_) | Role::Http(_) => {}
        }
        Ok(())
    }

    pub(super) fn stop(&mut self, id: HostId) {
        let now = self.now();
        self.network.is_running[id] = false;
        self.network.crash(id, &mut self.agenda);
        self.network.events.retain(|(host, _)| *host != id);
        self.hosts[id].inputs.clear();
        self.hosts[id].troubled_at = Some(self.agenda.now);
        match &mut self.hosts[id].role {
            Role::Server(server) => {
                server.stop(&mut self.random);
                self.observer.watch(id, None, now);
            }
            Role::Client(client) => {
                client.core = None;
                if let Some(subscribing) = &mut client.subscribing {
                    subscribing.crash(&mut self.history);
                }
            }
            Role::Device(_) | Role::Http(_) => unreachable!("no fault can name one"),
        }
    }
}

pub(super) fn crashed(node: HostId, what: &str, why: tidings_node::Failure) -> Violation {
    Violation { rule: Rule::Crashed, detail: format!("n{} {what}: {why}", node + 1) }
}
