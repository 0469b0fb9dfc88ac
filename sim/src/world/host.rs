//! What nodes and clients have in common: a process that is started and stopped, a queue of inputs,
//! and turns on a processor. The engine calls a host, and the host calls the program of its role.

use std::collections::VecDeque;
use std::time::Duration;

use super::clients::{HttpClient, MqttClient, NativeClient, Operator};
use super::environment::Environment;
use super::network::{HTTP_LINK, HostFaults, MQTT_LINK};
use super::scheduler::{Event, HostId, Scheduler};
use super::server::Server;
use super::turn::{Input, Turn, TurnOutcome};
use crate::check::{Rule, Violation};

/// The program that a host runs.
pub enum Role {
    Server(Box<Server>),
    Native(Box<NativeClient>),
    Mqtt(Box<MqttClient>),
    Http(Box<HttpClient>),
}

impl Role {
    /// The flag that tells a node which protocol the host's connections speak. Zero is the native one.
    pub fn link_flag(&self) -> u64 {
        match self {
            Self::Server(_) | Self::Native(_) => 0,
            Self::Mqtt(_) => MQTT_LINK,
            Self::Http(_) => HTTP_LINK,
        }
    }
}

/// One simulated machine with one process. Its times are by the simulator's own clock, which no
/// fault skews.
pub struct Host {
    id: HostId,
    role: Role,
    has_booted: bool,
    /// What has arrived since the last turn. The queue has no bound, and a stop empties it.
    inputs: VecDeque<Input>,
    /// When the next turn is. Turn events at any other time have been superseded.
    turn_at: Option<Duration>,
    /// When the processor will have finished the last turn.
    busy_until: Duration,
    last_outage_at: Option<Duration>,
}

impl Host {
    pub fn new(id: HostId, role: Role) -> Self {
        Self {
            id,
            role,
            has_booted: false,
            inputs: VecDeque::new(),
            turn_at: None,
            busy_until: Duration::ZERO,
            last_outage_at: None,
        }
    }

    pub fn server(&self) -> Option<&Server> {
        if let Role::Server(server) = &self.role { Some(server) } else { None }
    }

    pub fn server_mut(&mut self) -> Option<&mut Server> {
        if let Role::Server(server) = &mut self.role { Some(server) } else { None }
    }

    pub fn operator(&self) -> Option<&Operator> {
        if let Role::Native(client) = &self.role { client.operator() } else { None }
    }

    pub fn operator_mut(&mut self) -> Option<&mut Operator> {
        if let Role::Native(client) = &mut self.role { client.operator_mut() } else { None }
    }

    /// Whether the warm-up need not wait for this host any longer. The warm-up is the time before
    /// publishing, in which clients connect. With `needs_standby`, a native client must also have its
    /// standby link.
    pub fn is_connected(&self, needs_standby: bool) -> bool {
        match &self.role {
            Role::Server(_) | Role::Http(_) => true,
            Role::Native(client) => client.is_connected(needs_standby),
            Role::Mqtt(device) => device.is_ready(),
        }
    }

    /// Whether the host has nothing left to publish, and awaits no outcome.
    pub fn has_settled(&self) -> bool {
        match &self.role {
            Role::Server(_) => true,
            Role::Native(client) => client.has_settled(),
            Role::Mqtt(device) => device.has_settled(),
            Role::Http(client) => client.has_settled(),
        }
    }

    /// Whether anything has arrived that the host has yet to handle.
    pub fn has_inputs(&self) -> bool {
        !self.inputs.is_empty()
    }

    /// When the host last stopped, or when an outage of the host last began or ended.
    pub fn last_outage_at(&self) -> Option<Duration> {
        self.last_outage_at
    }

    /// Notes that an outage began or ended now, so that a suspicion of the host soon after is not counted
    /// as false.
    pub fn record_outage(&mut self, now: Duration) {
        self.last_outage_at = Some(now);
    }

    /// Queues an input, and schedules a turn to handle it.
    pub fn deliver(&mut self, input: Input, env: &mut Environment<'_>) {
        env.observer.trace_input(self.id, &input, env.now());
        self.inputs.push_back(input);
        self.schedule_turn(env.now(), &mut env.scheduler);
    }

    /// Ensures a turn by `at`, or as soon after that as the processor is free.
    pub fn schedule_turn(&mut self, at: Duration, scheduler: &mut Scheduler) {
        let at = at.max(self.busy_until).max(scheduler.now());
        if self.turn_at.is_none_or(|scheduled| at < scheduled) {
            self.turn_at = Some(at);
            scheduler.schedule(at, Event::Turn(self.id));
        }
    }

    /// Handles a turn event. Returns `None` if the event was superseded, or the host is down or frozen.
    pub fn take_turn(
        &mut self,
        env: &mut Environment<'_>,
    ) -> Result<Option<TurnOutcome>, Violation> {
        let now = env.now();
        if self.turn_at != Some(now) {
            return Ok(None);
        }
        self.turn_at = None;
        if !env.network.is_running(self.id) {
            return Ok(None);
        }
        debug_assert!(self.busy_until <= now, "a host's turns do not overlap");
        env.observer.trace_turn(self.id, now);
        let Turn { cpu_time, outcome } = match &mut self.role {
            Role::Server(server) => server
                .take_turn(&mut self.inputs, env)
                .map_err(|why| crashed(self.id, "stopped", why))?,
            Role::Native(client) => client.take_turn(self.id, &mut self.inputs, env),
            Role::Mqtt(device) => device.take_turn(self.id, &mut self.inputs, env),
            Role::Http(client) => client.take_turn(self.id, &mut self.inputs, env),
        };
        self.busy_until = now + cpu_time;
        Ok(Some(outcome))
    }

    /// Allows the process to start, which the next [`Self::reconcile`] does.
    pub fn boot(&mut self) {
        self.has_booted = true;
    }

    /// Brings the host into the state that the faults in force demand. `awaits_user` keeps a client
    /// down because the user that it signs in as does not exist yet.
    pub fn reconcile(
        &mut self,
        awaits_user: bool,
        env: &mut Environment<'_>,
    ) -> Result<(), Violation> {
        let faults = env.network.paths().faults_on(self.id);
        // A node that has not handed over its work by the end of a `stop` fault is killed.
        if !faults.is_told_to_stop && self.server().is_some_and(Server::is_stopping) {
            self.stop(env);
        }
        let should_be_up = !awaits_user && self.may_be_up(&faults);
        if let Some(server) = self.server_mut() {
            server.apply_hardware_faults(&faults, env);
        }
        match (self.is_up(), should_be_up) {
            (false, true) => self.start(env)?,
            (true, false) => self.stop(env),
            _ => {}
        }
        if let Some(server) = self.server_mut() {
            server.apply_process_faults(&faults);
        }
        env.network.set_running(self.id, should_be_up && !faults.is_frozen, &mut env.scheduler);
        self.schedule_turn(env.now(), &mut env.scheduler);
        Ok(())
    }

    /// Whether the process exists, though it may be frozen.
    fn is_up(&self) -> bool {
        match &self.role {
            Role::Server(server) => server.is_up(),
            Role::Native(client) => client.is_up(),
            Role::Mqtt(_) | Role::Http(_) => self.has_booted,
        }
    }

    /// Whether the process should exist, given the faults in force and whether a node belongs in the
    /// cluster.
    fn may_be_up(&self, faults: &HostFaults) -> bool {
        // These faults let a running process go on. A node cannot start without writing.
        let cannot_start =
            faults.has_failing_writes || faults.has_full_disk || faults.is_told_to_stop;
        self.has_booted
            && self.server().is_none_or(Server::is_invited_or_member)
            && !faults.is_killed
            && (self.is_up() || !cannot_start)
    }

    fn start(&mut self, env: &mut Environment<'_>) -> Result<(), Violation> {
        match &mut self.role {
            Role::Server(server) => server
                .start(env.now(), env.network.addresses(), &mut env.random)
                .map_err(|why| crashed(self.id, "did not start", why))?,
            Role::Native(client) => client.start(env),
            Role::Mqtt(_) | Role::Http(_) => {}
        }
        Ok(())
    }

    /// Kills the process. It has no chance to close its connections.
    pub fn stop(&mut self, env: &mut Environment<'_>) {
        env.network.crash(self.id, &mut env.scheduler);
        self.inputs.clear();
        self.record_outage(env.now());
        match &mut self.role {
            Role::Server(server) => {
                server.stop(&mut env.random);
                env.observer.watch(self.id, None, env.scenario_time());
            }
            Role::Native(client) => client.stop(&mut env.history),
            Role::Mqtt(_) | Role::Http(_) => unreachable!("no fault can name a gateway's client"),
        }
    }
}

/// The violation for a node that failed with no injected fault to explain it.
fn crashed(node: HostId, what: &str, why: tidings_node::ReplicaFailure) -> Violation {
    Violation { rule: Rule::Crashed, detail: format!("n{} {what}: {why}", node + 1) }
}
