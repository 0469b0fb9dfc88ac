//! Draws the operator's actions, and publishers with a quota.

use super::base::{PATTERNS, TOPICS, draw_subscriber};
use super::random::ScenarioRng;
use crate::scenario::{Action, ActionKind, Membership, Publisher, Scenario, Subscriber};

/// May add a revocation and a backup. If `is_about_history`, which says that the scenario has had
/// `history::mix_in`, this may also add purges, and a seek or deletion of a durable subscription.
pub fn mix_in(random: &mut ScenarioRng, scenario: &mut Scenario, is_about_history: bool) {
    let mut actions = Vec::new();
    let users = scenario.each_subscriber().filter(|(_, subscriber)| !subscriber.denied.is_empty());
    if let Some(subscriber) = random.maybe(2, &Vec::from_iter(users.map(|(name, _)| name))) {
        actions.push((ActionKind::Revoke, subscriber));
    }
    if random.one_in(12) {
        actions.push((ActionKind::Backup, String::new()));
    }
    if is_about_history && random.one_in(3) {
        actions.extend(
            random
                .some(&PATTERNS, 2)
                .into_iter()
                .map(|pattern| (ActionKind::Purge, pattern.into())),
        );
    }
    if is_about_history && random.one_in(3) {
        let name = "moved".to_owned();
        let member = Some(Membership { durable: Some(name.clone()), ..Membership::default() });
        let subscriber =
            Subscriber { member, reliability: None, ..draw_subscriber(random, scenario) };
        scenario.subscribers.push(subscriber);
        actions.push((
            random.pick(&[ActionKind::SeekToStart, ActionKind::SeekToNow, ActionKind::Delete]),
            name,
        ));
    }
    for (kind, target) in actions {
        let at = random.time_in(scenario);
        scenario.actions.push(Action { at, kind, target });
    }
    scenario.actions.sort_by_key(|action| action.at);
}

/// Adds publishers on one broker that together offer more than their user's rate. Does nothing under a QoS
/// rule, with which quotas are not simulated.
pub fn add_quota(random: &mut ScenarioRng, scenario: &mut Scenario) {
    if scenario.qos_rule.is_some() {
        return;
    }
    let quota = random.pick(&[5, 20]);
    scenario.publishers.push(Publisher {
        // After a failover, resent samples count against the rate again, so a longer backlog would outlast a recovery.
        count: if scenario.faults.is_empty() { 3 } else { 2 },
        broker: scenario.node_names().last(),
        rate: 2.0 * f64::from(quota),
        topics: random.some(&TOPICS.map(String::from), 2),
        quota: Some(quota),
        ..Publisher::default()
    });
}

/// Adds an action at a random time, in its place among the others. Any `finalize` stays last.
pub fn insert_action(
    random: &mut ScenarioRng,
    scenario: &mut Scenario,
    kind: ActionKind,
    target: String,
) {
    let at = random.time_in(scenario);
    let is_earlier = |action: &&Action| action.at <= at && action.kind != ActionKind::Finalize;
    let place = scenario.actions.iter().take_while(is_earlier).count();
    scenario.actions.insert(place, Action { at, kind, target });
}
