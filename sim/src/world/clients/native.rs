//! A client process on the production client core. This stands in for the library's driver: it
//! moves events between the core and the network, and lets each of the client's programs act.
//!
//! A program is the application on top of the core: a publisher, a subscriber, a keyed program, or the operator,
//! which makes administrative requests.

use std::collections::VecDeque;
use std::time::Duration;

use tidings_client_core::{Config, Core, Error};
use tidings_protocol::Moment;

use super::keyed::KeyedProgram;
use super::keyed_stage::StageProgram;
use super::operator::Operator;
use super::publisher::PublisherProgram;
use super::subscriber::SubscriberProgram;
use crate::history::{Purpose, RunRecord, SubscriptionLog};
use crate::scenario::Publisher;
use crate::world::environment::Environment;
use crate::world::network::{first_address_of, name_of};
use crate::world::scheduler::HostId;
use crate::world::turn::{Input, SHORTEST_TURN, Turn, TurnOutcome};

/// The most node addresses that a client is configured with.
const MAX_ADDRESSES: usize = 9;
/// How often a keyed program looks whether the policies are in force.
const POLICY_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A client that publishes, subscribes, does both, runs a keyed program, or is the operator.
#[derive(Default)]
pub struct NativeClient {
    name: String,
    zone: Option<String>,
    /// The broker that the client asks for.
    broker: Option<String>,
    /// `None` while the process is down.
    core: Option<Core>,
    /// The client's table in the scenario, if the client publishes.
    spec: Option<Publisher>,
    publishing: Option<PublisherProgram>,
    subscribing: Option<SubscriberProgram>,
    keyed: Option<KeyedProgram>,
    stage: Option<StageProgram>,
    operator: Option<Operator>,
}

impl NativeClient {
    /// A publisher. If its table has a subscription, this adds that to the history.
    pub fn publisher(name: String, spec: &Publisher, history: &mut RunRecord) -> Self {
        let mut subscribing = None;
        if let Some(subscriber) = &spec.subscription {
            let subscription =
                history.add_subscription(name.clone(), subscriber.clone(), Purpose::Subscriber);
            subscribing = Some(SubscriberProgram::new(subscription));
        }
        Self {
            name,
            zone: spec.zone.clone(),
            broker: spec.broker.clone(),
            spec: Some(spec.clone()),
            subscribing,
            ..Self::default()
        }
    }

    /// A client that only runs the subscription with this index in the history.
    pub fn subscriber(subscription: usize, history: &RunRecord) -> Self {
        let SubscriptionLog { name, subscriber, .. } = &history.subscriptions[subscription];
        Self {
            name: name.clone(),
            zone: subscriber.zone.clone(),
            broker: subscriber.broker.clone(),
            subscribing: Some(SubscriberProgram::new(subscription)),
            ..Self::default()
        }
    }

    /// A client that runs a keyed program, in `zone` and asking for `broker`.
    pub fn keyed(
        name: String,
        zone: Option<String>,
        broker: Option<String>,
        program: KeyedProgram,
    ) -> Self {
        Self { name, zone, broker, keyed: Some(program), ..Self::default() }
    }

    /// A client that plays a part in a keyed stage, and asks for `broker`.
    pub fn of_stage(name: String, broker: Option<String>, program: StageProgram) -> Self {
        Self { name, broker, stage: Some(program), ..Self::default() }
    }

    pub fn for_operator(operator: Operator) -> Self {
        Self { name: "the operator".into(), operator: Some(operator), ..Self::default() }
    }

    /// The client's name and zone, by either of which a fault can target it.
    pub fn name_and_zone(&self) -> (String, Option<String>) {
        (self.name.clone(), self.zone.clone())
    }

    pub fn operator(&self) -> Option<&Operator> {
        self.operator.as_ref()
    }

    pub fn operator_mut(&mut self) -> Option<&mut Operator> {
        self.operator.as_mut()
    }

    pub fn is_up(&self) -> bool {
        self.core.is_some()
    }

    /// Whether the client has a broker, and also a standby if it needs one.
    pub fn is_connected(&self, needs_standby: bool) -> bool {
        self.core.as_ref().is_some_and(|core| {
            core.is_ready() && core.broker().is_some() && (core.has_standby() || !needs_standby)
        })
    }

    /// Whether the client has nothing left to publish, and awaits no outcome.
    pub fn has_settled(&self) -> bool {
        if let Some(keyed) = &self.keyed {
            return self.core.as_ref().is_some_and(|core| keyed.is_finished(core));
        }
        if let Some(stage) = &self.stage {
            return self.core.as_ref().is_some_and(|core| stage.is_finished(core));
        }
        match (&self.publishing, &self.core) {
            (Some(publishing), Some(core)) => publishing.is_finished(core),
            _ => self.spec.is_none(),
        }
    }

    /// Starts the process with a new core. After a crash a publisher counts as a new one, unless it has a
    /// publisher name that no other client claims.
    pub fn start(&mut self, env: &mut Environment<'_>) {
        let scenario = env.scenario;
        let first =
            if scenario.nodes > MAX_ADDRESSES { env.random.usize(..scenario.nodes) } else { 0 };
        let known_nodes = (first..).take(scenario.nodes.min(MAX_ADDRESSES));
        let known_nodes = known_nodes.map(|node| node % scenario.nodes);
        let needs_names = scenario.host_names || scenario.moves_away_from(known_nodes.clone());
        let address_of =
            |node| if needs_names { name_of(node) } else { first_address_of(node).into() };
        let config = Config {
            addresses: known_nodes.map(address_of).collect(),
            fixed_addresses: false,
            cluster: None,
            zone: self.zone.clone(),
            broker: self.broker.clone(),
            name: self.spec.as_ref().and_then(|spec| spec.name.clone()),
            secret: None,
            standby: scenario.client.standby,
            timing: scenario.client.timing(),
            buffer_bytes: 32 << 20,
            seed: env.random.u128(..),
            is_inspecting: false,
        };
        self.core = Some(Core::new(config, Moment(0) + env.now()));
        let Some(spec) = &self.spec else { return };
        let first_at = env.scenario_time() + spec.interval().mul_f64(env.random.f64());
        self.publishing = Some(match self.publishing.take() {
            Some(earlier) if earlier.owns_name(&env.history) => earlier.resume(first_at),
            _ => {
                let subscription = self.subscribing.as_ref().map(SubscriberProgram::log_index);
                let identity =
                    env.history.add_publisher(self.name.clone(), spec, subscription, scenario);
                PublisherProgram::new(identity, first_at, scenario.duration.0)
            }
        });
    }

    /// Kills the process. Only what its programs have saved survives.
    pub fn stop(&mut self, history: &mut RunRecord) {
        self.core = None;
        if let Some(subscribing) = &mut self.subscribing {
            subscribing.restart(history);
        }
        if let Some(keyed) = &mut self.keyed {
            keyed.restart(&mut history.keyed);
        }
        if let Some(stage) = &mut self.stage {
            stage.restart(&mut history.stages);
        }
    }

    /// Gives the core its inputs, lets the programs act, and sends what the core has written.
    pub fn take_turn(
        &mut self,
        host: HostId,
        inputs: &mut VecDeque<Input>,
        env: &mut Environment<'_>,
    ) -> Turn {
        let moment = Moment(0) + env.now();
        let core = self.core.as_mut().expect("only a process that is up has turns");
        for input in inputs.drain(..) {
            core.handle_net(input.into_net_event());
        }
        core.advance(moment);
        // The subscriber polls at every turn, so it needs no wake-ups.
        while core.subscriptions.poll_woken().is_some() {}
        // The library closes a client that no broker lets sign in.
        if let (Some(denial @ Error::Denied(_)), Some(subscribing)) =
            (core.rejection(), &self.subscribing)
        {
            env.history.subscriptions[subscribing.log_index()].ended.get_or_insert(Err(denial));
        }

        let programs_wake_at = self.run_programs(env);

        let core = self.core.as_mut().expect("no program stops the process");
        if core.is_dirty() {
            core.advance(moment);
        }
        while let Some(action) = core.poll_net() {
            if let Some(response) = env.perform(host, action) {
                core.handle_net(response);
            }
        }
        let deadline = core.deadline() - Moment(0);
        let wake_at = programs_wake_at.map_or(deadline, |at| deadline.min(env.time_zero + at));
        let outcome = match &mut self.operator {
            Some(operator) => TurnOutcome::OperatorRan {
                wake_at,
                has_made_settings: operator.has_made_settings(),
                invited: operator.take_invited(),
            },
            None => TurnOutcome::Waiting { wake_at },
        };
        Turn { cpu_time: SHORTEST_TURN, outcome }
    }

    /// Lets each program act if the core is ready. Returns the scenario's time at which one of them
    /// next has something to do.
    fn run_programs(&mut self, env: &mut Environment<'_>) -> Option<Duration> {
        let core = self.core.as_mut()?;
        let moment = Moment(0) + env.now();
        let time = env.scenario_time();
        // Publishing and the operator's actions wait for time zero.
        let is_warming_up = env.now() < env.time_zero;
        let Environment { scenario, history, random, .. } = env;
        let mut subscriber_at = None;
        let mut publisher_at = None;
        let mut keyed_at = None;
        let mut changes_at = None;
        let mut actions_at = None;
        // The subscriber goes first, so that the publisher's samples causally follow the cursor that it
        // resumes from.
        if let Some(subscribing) = &mut self.subscribing
            && core.is_ready()
        {
            subscriber_at = subscribing.act(core, history, random, time, moment);
        }
        if let Some(publishing) = &mut self.publishing
            && core.is_ready()
        {
            publisher_at = if is_warming_up {
                Some(Duration::ZERO)
            } else {
                publishing.act(core, history, random, time, moment)
            };
        }
        if (self.keyed.is_some() || self.stage.is_some()) && core.is_ready() {
            // No publisher begins before the policies are in force, so the first sample shows that they are.
            let awaits_policies = !history.policies.is_empty()
                && history.published.is_empty()
                && time < scenario.duration.0;
            keyed_at = if is_warming_up {
                Some(Duration::ZERO)
            } else if awaits_policies {
                Some(time + POLICY_POLL_INTERVAL)
            } else if let Some(stage) = &mut self.stage {
                stage.act(core, &mut history.stages, random, (time, moment))
            } else {
                let keyed = self.keyed.as_mut().expect("the client has one of the two programs");
                keyed.act(core, &mut history.keyed, random, time, moment)
            };
        }
        if let Some(operator) = &mut self.operator
            && core.is_ready()
        {
            changes_at = operator.make_changes(core, time);
            if core.is_ready() && operator.has_made_settings() {
                actions_at = if is_warming_up {
                    Some(Duration::ZERO)
                } else {
                    operator.run_actions(core, scenario, history, time, moment)
                };
            }
        }
        [subscriber_at, publisher_at, keyed_at, changes_at, actions_at].into_iter().flatten().min()
    }
}
