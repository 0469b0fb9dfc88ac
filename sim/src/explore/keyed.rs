//! Draws clients that use buckets, ids, conditions and schedules, with policies, actions and faults for them.

use super::actions::insert_action;
use super::base::draw_fault;
use super::random::ScenarioRng;
use crate::scenario::{
    ActionKind, Fault, FaultKind, KeyedClient, Policy, Scenario, Span, Workload,
};

const WORKLOADS: [Workload; 6] = {
    use Workload::*;
    [Bucket, Bucket, Ids, Conditions, Schedules, Schedules]
};

/// Adds one or two workloads, each with several clients. The publishers slow down to make room, so that the
/// scenario takes about as long to run as without.
pub fn mix_in(random: &mut ScenarioRng, scenario: &mut Scenario) {
    for publisher in scenario.publishers.iter_mut().filter(|table| table.quota.is_none()) {
        publisher.rate *= 0.6;
    }
    for (number, workload) in random.some(&WORKLOADS, 2).into_iter().enumerate() {
        add_clients(random, scenario, workload, format!("w{number}"));
    }
    if scenario.trims() {
        add_policies(random, scenario);
    }
    if scenario.faults.is_empty() {
        return;
    }
    add_actions(random, scenario);
    let clients = Vec::from_iter(scenario.each_keyed_client().map(|(name, _)| name));
    for _ in 0..random.usize(..3) {
        let kinds = [FaultKind::Crash, FaultKind::Freeze, FaultKind::Partition, FaultKind::Reset];
        if let Some(fault) = draw_fault(random, &kinds, scenario) {
            scenario.faults.push(Fault { targets: random.some(&clients, 1), ..fault });
        }
    }
}

/// Adds two or three clients that contend with each other, most of them on brokers of their own.
fn add_clients(
    random: &mut ScenarioRng,
    scenario: &mut Scenario,
    workload: Workload,
    name: String,
) {
    let nodes = Vec::from_iter(scenario.node_names());
    let first_broker = random.usize(..nodes.len());
    let user = workload == Workload::Schedules && random.one_in(3);
    let shared = KeyedClient {
        workload,
        name,
        user,
        rate: random.pick(&[5.0, 10.0, 25.0]),
        items: random.pick(if workload == Workload::Schedules { &[3, 8, 20] } else { &[1, 3, 6] }),
        size: random.pick(&[16, 16, 300]),
        delay: Span::millis(random.pick(&[60, 400, 1500])),
        ..KeyedClient::default()
    };
    for number in 0..random.usize(2..=3) {
        let broker = nodes[(first_broker + number) % nodes.len()].clone();
        scenario.keyed_clients.push(KeyedClient {
            zone: random.maybe(2, &scenario.zones),
            broker: (!random.one_in(4)).then_some(broker),
            timeout: Span::millis(random.pick(&[100, 1000, 30_000, 30_000])),
            watch: shared.retained_pattern().is_some() && !user && random.one_in(2),
            ..shared.clone()
        });
    }
}

/// Keys and pending schedules must outlast any policy, and ids must last for their window.
fn add_policies(random: &mut ScenarioRng, scenario: &mut Scenario) {
    for pattern in ["$kv/#", "$keyed/#", "$keyed/ids/#"] {
        let mut policy = Policy { pattern: pattern.into(), ..Policy::default() };
        match random.u8(..6) {
            0 | 1 => policy.all = true,
            2 => policy.last = Some(1),
            3 => policy.keep = Some(Span::millis(100)),
            _ => continue,
        }
        if pattern.starts_with(KeyedClient::IDS_PREFIX) {
            policy.dedup = Some(Span::millis(1000));
        }
        scenario.policies.push(policy);
    }
}

/// May take a scheduling user's rights away, purge the keyed topics' history, and take a backup.
fn add_actions(random: &mut ScenarioRng, scenario: &mut Scenario) {
    let mut actions = Vec::new();
    if let Some((name, _)) = scenario.each_keyed_client().find(|(_, table)| table.user) {
        actions.push((random.pick(&[ActionKind::Revoke, ActionKind::Deny]), name));
    }
    if let Some(pattern) = random.maybe(8, &["$kv/#", "$keyed/fired/#", "$keyed/ids/#"]) {
        actions.push((ActionKind::Purge, pattern.into()));
    }
    if random.one_in(12) && scenario.actions.iter().all(|action| action.kind != ActionKind::Backup)
    {
        actions.push((ActionKind::Backup, String::new()));
    }
    for (kind, target) in actions {
        insert_action(random, scenario, kind, target);
    }
}
