//! `tidings sim live`: a scenario's schedule, on real processes.
//!
//! Time zero is the instant at which publishing begins, and from which the scenario's times count. The
//! `History` here is the simulator's record of what clients did, not the cluster's stored samples.

use std::sync::Arc;
use std::time::Duration;

use rustix::process::Signal;
use tidings_bench::local_cluster::{LocalCluster, Testbed};
use tidings_client::Client;
use tidings_client::status::ClusterStatus;
use tidings_protocol::REPLICAS;
use tidings_sim::Run;
use tidings_sim::check::{Rule, Violation, check, is_incomplete};
use tidings_sim::history::Purpose;
use tidings_sim::scenario::{FaultKind, Network, Scenario};
use tidings_sim::timeline::{ClusterEvent, Timeline};
use tokio::task::JoinSet;
use tokio::time::{sleep, sleep_until, timeout_at};

use super::live_clients::LiveRun;
use crate::failure::{Failure, Outcome};

const MAX_CLIENTS: usize = 200;
const MAX_NODES: usize = 9;
/// How long a run waits before time zero, and again once nothing is missing, to catch repeats.
const LINGER: Duration = Duration::from_millis(300);

/// Refuses a scenario that asks for something which only the simulator can do.
pub fn check_supported(scenario: &Scenario) -> Outcome {
    let refuse =
        |what: &str| Err(Failure::invalid(format!("`sim live` cannot {what}; `sim run` can")));
    if !scenario.devices.is_empty() || !scenario.http_clients.is_empty() {
        return refuse("run MQTT clients or HTTP clients");
    }
    for fault in &scenario.faults {
        let is_on_nodes =
            fault.targets.iter().all(|name| scenario.node_names().any(|node| node == *name));
        if !matches!(fault.kind, FaultKind::Crash | FaultKind::Freeze) || !is_on_nodes {
            return refuse(&format!(
                "inject \"{fault}\", but only crashes and freezes of named nodes"
            ));
        }
    }
    let usual = Scenario::default();
    let unsupported = [
        (
            scenario.network != Network::default() || !scenario.links.is_empty(),
            "add delay or loss, or block UDP",
        ),
        (scenario.host_names, "give nodes host names"),
        (!scenario.keyed_clients.is_empty(), "run keyed clients"),
        (!scenario.stages.is_empty(), "run keyed stages"),
        (scenario.machine != usual.machine, "change the speed of this machine"),
        (scenario.small_logs || !scenario.warm_up, "shrink the logs or skip the warm-up"),
        (
            scenario.trims()
                || scenario.publishers.iter().any(|spec| spec.retain)
                || scenario
                    .subscribers
                    .iter()
                    .any(|spec| spec.starts_with_selection() || spec.member.is_some()),
            "run policies, retained samples, durable subscriptions or groups",
        ),
        (!scenario.actions.is_empty(), "make an operator's actions"),
        (scenario.publishers.iter().any(|spec| spec.quota.is_some()), "set quotas"),
        (scenario.coordinators > 0, "dedicate coordinators"),
        (scenario.subscribers.iter().any(|spec| !spec.denied.is_empty()), "deny topics"),
        (scenario.nodes > MAX_NODES, "run more than 9 nodes"),
        (scenario.expect.false_suspicions.is_some(), "count false suspicions"),
        (
            scenario.each_publisher().count() + scenario.each_subscriber().count() > MAX_CLIENTS,
            "run more than 200 clients",
        ),
    ];
    for (is_asked_for, what) in unsupported {
        if is_asked_for {
            return refuse(what);
        }
    }
    Ok(())
}

/// Starts a cluster with the scenario's nodes, and waits until the lanes' leaders are spread evenly.
async fn start_cluster(scenario: &Scenario) -> Outcome<LocalCluster> {
    let config = |node| {
        let mut table = toml::Table::try_from(scenario.node).expect("settings are a TOML table");
        if let Some(zone) = scenario.zone_of_node(node) {
            table.insert("zone".to_owned(), zone.as_str().into());
        }
        table.to_string()
    };
    let configs: Vec<String> = (0..scenario.nodes).map(config).collect();
    let mut cluster = Testbed::of_current_exe(None)?.start(&configs, scenario.node.lanes).await?;
    let names: Vec<String> = scenario.node_names().collect();
    let voters = if scenario.nodes < REPLICAS { 1 } else { REPLICAS };
    let is_balanced = |status: &ClusterStatus| {
        let led_by = |name| status.lanes.iter().filter(|lane| lane.leader.as_ref() == name).count();
        names.iter().all(|name| led_by(Some(name)) <= status.lanes.len().div_ceil(voters))
    };
    cluster.wait_until(is_balanced).await?;
    Ok(cluster)
}

/// The tasks of a scenario's clients, which are aborted when dropped.
struct ClientTasks {
    /// These end once every sample has its outcome.
    publishers: JoinSet<()>,
    /// These read subscriptions and events, and never end.
    readers: JoinSet<()>,
    /// The publishers' connections, which stay open for the whole run.
    clients: Vec<Client>,
}

/// Connects the scenario's clients, and waits until they are all ready for time zero.
async fn start_clients(scenario: &Scenario, live_run: &Arc<LiveRun>) -> Outcome<ClientTasks> {
    let mut tasks =
        ClientTasks { publishers: JoinSet::new(), readers: JoinSet::new(), clients: Vec::new() };
    for (name, spec) in scenario.each_subscriber() {
        let subscription_index =
            live_run.history().add_subscription(name, spec.clone(), Purpose::Subscriber);
        let client = live_run.connect(&spec.zone, &spec.broker).await?;
        tasks.readers.spawn(live_run.clone().read(client, subscription_index));
    }
    if let Some(rule) = &scenario.qos_rule {
        live_run.connect(&None, &None).await?.set_qos_rule(rule.into()).await?;
    }
    for (name, spec) in scenario.each_publisher() {
        let mut connect = live_run.connect(&spec.zone, &spec.broker);
        if let Some(publisher_name) = &spec.name {
            connect = connect.publisher(publisher_name);
        }
        let client = connect.await?;
        let mut history = live_run.history();
        let subscription_index = spec.subscription.clone().map(|subscriber| {
            history.add_subscription(name.clone(), subscriber, Purpose::Subscriber)
        });
        let publisher_index = history.add_publisher(name, spec, subscription_index, scenario);
        if let Some(subscription_index) = subscription_index {
            tasks.readers.spawn(live_run.clone().read(client.clone(), subscription_index));
        }
        tasks
            .readers
            .spawn(live_run.clone().record_publisher_events(client.clone(), publisher_index));
        tasks.publishers.spawn(live_run.clone().publish(
            client.clone(),
            publisher_index,
            spec.clone(),
        ));
        tasks.clients.push(client);
    }
    let lacks_rule = |client: &Client| scenario.qos_rule.is_some() && client.qos_rules().is_empty();
    let ready = async {
        while !live_run.history().is_ready() || tasks.clients.iter().any(lacks_rule) {
            sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(scenario.recovery_bound().max(Duration::from_secs(30)), ready)
        .await
        .map_err(|_| Failure::failed("the subscribers were not confirmed"))?;
    Ok(tasks)
}

/// Plays the scenario once on a new cluster, replays history from every node, and checks it all.
pub async fn run(scenario: &Scenario, seed: u64) -> Outcome<Run> {
    let mut cluster = start_cluster(scenario).await?;
    let names: Vec<String> = scenario.node_names().collect();
    let live_run = Arc::new(LiveRun::new(cluster.context.clone(), scenario, seed));
    let ClientTasks { publishers, mut readers, clients: _clients } =
        start_clients(scenario, &live_run).await?;
    sleep(LINGER).await;
    let time_zero = live_run.begin();
    let timeline = inject(&mut cluster, scenario, &live_run).await?;

    sleep_until(time_zero + scenario.duration.0).await;
    let deadline = tokio::time::Instant::now() + live_run.history().recovery_timeout(scenario);
    let audited = async {
        publishers.join_all().await;
        cluster.wait_until_healthy().await?;
        let audits = live_run.history().add_audits(&names);
        let mut auditors = JoinSet::new();
        for subscription_index in audits {
            let broker =
                live_run.history().subscriptions[subscription_index].subscriber.broker.clone();
            auditors.spawn(
                live_run.clone().read(live_run.connect(&None, &broker).await?, subscription_index),
            );
        }
        auditors.join_all().await;
        Outcome::Ok(())
    };
    let audited = timeout_at(deadline, audited).await.ok().transpose()?;
    while is_incomplete(&live_run.history(), scenario) && tokio::time::Instant::now() < deadline {
        sleep(Duration::from_millis(50)).await;
    }
    sleep(LINGER).await;
    readers.shutdown().await;
    let history = std::mem::take(&mut *live_run.history());
    let stalled =
        Violation { rule: Rule::Stalled, detail: "publishing or a replay did not end".into() };
    let violations = check(&history, scenario, audited.is_none().then_some(stalled));
    Ok(Run { seed, history, timeline, violations, trace_hash: None })
}

/// Kills, freezes and revives nodes by the scenario's schedule, and returns when each fault really began.
/// At the schedule's end every node is running again.
async fn inject(
    cluster: &mut LocalCluster,
    scenario: &Scenario,
    live_run: &LiveRun,
) -> Outcome<Timeline> {
    let faults = scenario.faults.iter().enumerate();
    // Each change is its time, whether it is a fault's end, and that fault's index.
    let mut changes: Vec<_> = faults
        .flat_map(|(n, fault)| [(fault.at.0, false, n), (fault.ends(scenario), true, n)])
        .collect();
    changes.sort_unstable();
    let mut timeline = Timeline::default();
    let mut in_force = vec![false; scenario.faults.len()];
    for (at, ends, index) in changes {
        sleep_until(live_run.time_zero().await + at).await;
        in_force[index] = !ends;
        if !ends {
            timeline.events.push((live_run.now(), ClusterEvent::FaultBegan { fault: index }));
        }
        for node in &mut cluster.nodes {
            let active = scenario.faults.iter().zip(&in_force).filter(|(_, in_force)| **in_force);
            let suffers = |kind| {
                active
                    .clone()
                    .any(|(fault, _)| fault.kind == kind && fault.targets.contains(&node.name))
            };
            let is_killed = suffers(FaultKind::Crash);
            let is_frozen = suffers(FaultKind::Freeze);
            if is_killed {
                node.kill()?;
            } else if !node.is_started() {
                node.start()?;
            }
            node.signal(if is_frozen { Signal::STOP } else { Signal::CONT })?;
        }
    }
    Ok(timeline)
}
