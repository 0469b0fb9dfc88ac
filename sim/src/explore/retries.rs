//! Draws a shared group that backs off, and redrives of its dead letters.

use super::actions::insert_action;
use super::base::{PATTERNS, draw_fault, draw_subscriber};
use super::random::ScenarioRng;
use crate::scenario::{ActionKind, Fault, FaultKind, Membership, Scenario, Span, Subscriber};

/// Adds the group with one or two members, and unless the scenario has no faults also faults for those
/// members and up to two redrives.
pub fn mix_in(random: &mut ScenarioRng, scenario: &mut Scenario) {
    let name = "retrying";
    let keyed = random.one_in(2);
    let member = Membership {
        group: Some(name.into()),
        keyed,
        // A key's waits add up.
        refuses: if keyed { 2 } else { 10 },
        max_attempts: random.pick(&[2, 3, 4]),
        ack_timeout: Span::millis(random.pick(&[300, 2000, 2000])),
        backoff: random.some(&[30, 300, 600].map(Span::millis), 2),
        own_delay: random.maybe(2, &[0, 500].map(Span::millis)),
        gives_up: random.one_in(2),
        ..Membership::default()
    };
    let patterns = random.some(&PATTERNS[..3], 1).into_iter().map(String::from).collect::<Vec<_>>();
    let first_member = scenario.each_subscriber().count() + 1;
    let members = random.usize(1..=2);
    for _ in 0..members {
        let Subscriber { zone, broker, work, workers, .. } = draw_subscriber(random, scenario);
        scenario.subscribers.push(Subscriber {
            zone,
            broker,
            work,
            workers,
            patterns: patterns.clone(),
            since_start: true,
            member: Some(member.clone()),
            ..Subscriber::default()
        });
    }
    if scenario.faults.is_empty() {
        return;
    }
    if let Some(fault) = draw_fault(random, &[FaultKind::Crash, FaultKind::Freeze], scenario) {
        let target = format!("s{}", first_member + random.usize(..members));
        scenario.faults.push(Fault { targets: vec![target], ..fault });
    }
    if scenario.node.history.limit.is_none() {
        for _ in 0..random.usize(..=2) {
            insert_action(random, scenario, ActionKind::Redrive, name.into());
        }
    }
}
