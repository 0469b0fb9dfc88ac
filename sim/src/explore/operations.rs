//! Draws subscribers that are denied topics, and nodes that stop in order rather than crash.

use super::Dice;
use crate::scenario::{Kind, Scenario};

pub fn mix_in(dice: &mut Dice, scenario: &mut Scenario) {
    let topics = Vec::from_iter(scenario.publishers.iter().flat_map(|plan| plan.topics.clone()));
    for wants in scenario.subscribers.iter_mut().filter(|wants| wants.member.is_none()) {
        wants.denied.extend(dice.maybe(2, &topics).filter(|topic| !wants.patterns.contains(topic)));
    }
    let nodes = Vec::from_iter(scenario.node_names());
    for fault in
        scenario.faults.iter_mut().filter(|fault| matches!(fault.kind, Kind::Crash | Kind::Freeze))
    {
        if fault.targets.iter().all(|name| nodes.contains(name)) && dice.one_in(2) {
            fault.kind = Kind::Stop;
        }
    }
}
