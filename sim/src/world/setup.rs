//! Turns a scenario into the hosts that a run begins with, and staggers their first starts.
//!
//! A host is one simulated machine, a node or a client. The warm-up is the time before publishing, in which
//! clients connect.

use std::time::Duration;

use super::clients::{
    HttpClient, KeyedProgram, MqttClient, NativeClient, Operator, StageProgram, operator_settings,
};
use super::environment::Environment;
use super::host::Role;
use super::server::Server;
use crate::history::{Caller, Purpose, RunRecord};
use crate::scenario::{Scenario, Subscriber};

/// During a warm-up, clients start this far apart. With more than three nodes they start closer.
pub const CLIENT_SPACING: Duration = Duration::from_millis(2);

/// A host that has yet to be added to the engine and its network.
pub struct NewHost {
    /// The name by which faults can target the host.
    pub name: String,
    pub zone: Option<String>,
    /// The user that a client signs in as. With `None` the client is an administrator.
    pub user: Option<String>,
    pub role: Role,
    /// When the host first starts, counted from the start of the run.
    pub boot_at: Duration,
}

impl NewHost {
    fn new(name: String, role: Role, boot_at: Duration) -> Self {
        Self { name, zone: None, user: None, role, boot_at }
    }

    fn native(client: NativeClient, user: Option<String>, boot_at: Duration) -> Self {
        let (name, zone) = client.name_and_zone();
        Self { name, zone, user, role: Role::Native(Box::new(client)), boot_at }
    }

    /// A client that audits the keyed topics of a run of `scenario`, through the broker of this name.
    pub fn keyed_audit(
        broker: Option<String>,
        caller: Caller,
        scenario: &Scenario,
        boot_at: Duration,
    ) -> Self {
        let name = format!("the audit of {}", broker.as_deref().unwrap_or("the backup"));
        let program = KeyedProgram::audit(name.clone(), caller, scenario);
        Self::native(NativeClient::keyed(name, None, broker, program), None, boot_at)
    }

    /// A client that only runs the subscription with this index in the history.
    pub fn subscriber(
        subscription: usize,
        history: &RunRecord,
        scenario: &Scenario,
        boot_at: Duration,
    ) -> Self {
        let user = scenario.user_of(&history.subscriptions[subscription].subscriber);
        Self::native(NativeClient::subscriber(subscription, history), user, boot_at)
    }
}

/// The nodes, then the clients, and last the operator if there is one. This also adds the
/// scenario's subscriptions to the history.
pub fn initial_hosts(env: &mut Environment<'_>) -> Vec<NewHost> {
    let scenario = env.scenario;
    let mut hosts = Vec::new();
    for (node, name) in scenario.node_names().enumerate() {
        let boot_at = Duration::from_micros(env.random.u64(..20_000));
        let server = Server::new(node, scenario, env.observer.newest_map().clone());
        let zone = scenario.zone_of_node(node).cloned();
        hosts.push(NewHost { zone, ..NewHost::new(name, Role::Server(Box::new(server)), boot_at) });
    }
    // With a warm-up, clients start once the nodes have had time to elect their leaders.
    let clients_at = if scenario.warm_up {
        3 * scenario.node.failover.election_timeout()
    } else {
        Duration::ZERO
    };
    let history = &mut env.history;
    add_native_clients(&mut hosts, scenario, history, clients_at);
    add_gateway_clients(&mut hosts, scenario, history, clients_at);
    add_keyed_clients(&mut hosts, scenario, clients_at);
    add_stage_clients(&mut hosts, scenario, clients_at);
    if let Some(subscription) = history.add_dead_letter_subscription() {
        hosts.push(NewHost::subscriber(subscription, history, scenario, clients_at));
    }
    let settings = operator_settings(scenario, &history.policies);
    let changes_members = scenario.faults.iter().any(|fault| fault.kind.is_on_members());
    if changes_members || !settings.is_empty() || !scenario.actions.is_empty() {
        let operator = Operator::new(scenario.founders()..scenario.nodes, settings);
        hosts.push(NewHost::native(NativeClient::for_operator(operator), None, clients_at));
    }
    hosts
}

/// Appends the publishers and then the subscribers. With a warm-up they start one by one from `first_at`.
/// With none, the publishers start at `first_at` and each subscriber when it is due to subscribe.
fn add_native_clients(
    hosts: &mut Vec<NewHost>,
    scenario: &Scenario,
    history: &mut RunRecord,
    first_at: Duration,
) {
    let spacing = if scenario.warm_up {
        3 * CLIENT_SPACING / scenario.nodes.max(3) as u32
    } else {
        Duration::ZERO
    };
    let mut starts = (0..).map(|n| first_at + spacing * n);
    for ((name, spec), at) in scenario.each_publisher().zip(&mut starts) {
        let client = NativeClient::publisher(name, spec, history);
        hosts.push(NewHost::native(client, scenario.limited_user_of(spec), at));
    }
    for ((name, subscriber), at) in scenario.each_subscriber().zip(starts) {
        let subscription = history.add_subscription(name, subscriber.clone(), Purpose::Subscriber);
        let boot_at = if scenario.warm_up { at } else { subscriber.at.0 };
        hosts.push(NewHost::subscriber(subscription, history, scenario, boot_at));
    }
}

/// Appends the keyed clients, and if there are any also one that follows all of their topics.
fn add_keyed_clients(hosts: &mut Vec<NewHost>, scenario: &Scenario, boot_at: Duration) {
    for (name, spec) in scenario.each_keyed_client() {
        let program = KeyedProgram::workload(name.clone(), spec, scenario);
        let client = NativeClient::keyed(name, spec.zone.clone(), spec.broker.clone(), program);
        hosts.push(NewHost::native(client, spec.user_name(), boot_at));
    }
    if !scenario.keyed_clients.is_empty() {
        let name = "the reader of keyed topics".to_owned();
        let program = KeyedProgram::follower(name.clone(), scenario);
        hosts.push(NewHost::native(NativeClient::keyed(name, None, None, program), None, boot_at));
    }
}

/// Appends the copies of the keyed stages, and an auditor for each stage.
fn add_stage_clients(hosts: &mut Vec<NewHost>, scenario: &Scenario, boot_at: Duration) {
    let mut brokers = Vec::from_iter(scenario.node_names()).into_iter().rev().cycle();
    for (name, (stage, copy)) in scenario.each_stage_copy() {
        let program = StageProgram::copy(stage, copy, scenario);
        let client = NativeClient::of_stage(name, brokers.next(), program);
        hosts.push(NewHost::native(client, None, boot_at));
    }
    for (stage, spec) in scenario.stages.iter().enumerate() {
        let name = format!("the auditor of {}", spec.name);
        let client = NativeClient::of_stage(name, None, StageProgram::auditor(stage, scenario));
        hosts.push(NewHost::native(client, None, boot_at));
    }
}

/// Appends the MQTT and HTTP clients, which start from `first_at`, and adds each HTTP event stream to the
/// history.
fn add_gateway_clients(
    hosts: &mut Vec<NewHost>,
    scenario: &Scenario,
    history: &mut RunRecord,
    first_at: Duration,
) {
    for (index, spec) in scenario.each_device().enumerate() {
        // A device with only a will starts late, so that the others have usually subscribed by then.
        let boot_at = first_at + CLIENT_SPACING * if spec.once { 250 } else { 1 };
        let device = MqttClient::new(index, spec.version, scenario.nodes);
        hosts.push(NewHost::new(
            format!("MQTT client {}", index + 1),
            Role::Mqtt(device.into()),
            boot_at,
        ));
    }
    for (index, spec) in scenario.each_http_client().enumerate() {
        let name = format!("HTTP client {}", index + 1);
        let subscriber = Subscriber {
            patterns: spec.patterns.clone(),
            since_start: true,
            ..Subscriber::default()
        };
        let subscription = history.add_subscription(name.clone(), subscriber, Purpose::Subscriber);
        history.subscriptions[subscription].is_over_http = true;
        let client = HttpClient::new(name.clone(), spec, subscription);
        hosts.push(NewHost::new(name, Role::Http(client.into()), first_at));
    }
}
