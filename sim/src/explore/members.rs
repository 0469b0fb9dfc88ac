//! Draws more nodes than there are replicas, and changes to who they are.

use std::time::Duration;

use super::{Dice, draw_fault};
use crate::scenario::{Fault, Kind, Scenario, Span, Subscriber};

pub fn mix_in(dice: &mut Dice, scenario: &mut Scenario) {
    let founders = scenario.nodes + dice.pick(&[0, 0, 1, 3]);
    let is_calm = scenario.faults.is_empty();
    scenario.nodes = (founders + if is_calm { 0 } else { dice.0.usize(..=3) }).clamp(founders, 8);
    if dice.one_in(2) {
        scenario.zones =
            ["east", "west", "north", "south"].map(String::from)[..dice.0.usize(2..=4)].to_vec();
    }
    scenario.coordinators =
        dice.maybe(5, &[1, 3]).filter(|&count| count < scenario.nodes).unwrap_or(0);
    scenario.node.failover.replace_after = Duration::from_millis(dice.pick(&[200, 600, 600_000]));
    let names: Vec<_> = scenario.node_names().collect();
    let publishers = scenario.publishers.iter_mut().map(|plan| &mut plan.broker);
    for broker in publishers.chain(scenario.subscribers.iter_mut().map(|wants| &mut wants.broker)) {
        *broker = dice.maybe(2, &names[scenario.coordinators..]).or(broker.take());
    }
    // These begin to want samples while their brokers' feeds are running.
    for name in names[..founders.min(names.len())].iter().skip(scenario.coordinators + 3) {
        let at = dice.time_in(scenario);
        scenario.subscribers.push(Subscriber {
            broker: Some(name.clone()),
            at,
            ..Subscriber::default()
        });
    }
    if is_calm {
        return;
    }
    let at =
        |dice: &mut Dice| Span::millis(dice.0.u64(..scenario.duration.0.as_millis() as u64 / 2));
    for name in &names[founders..] {
        scenario.faults.push(Fault {
            at: at(dice),
            kind: Kind::Join,
            targets: vec![name.clone()],
            ..Fault::default()
        });
    }
    let kinds = [Kind::Drain, Kind::Remove, Kind::Remove, Kind::Crash, Kind::Partition];
    for _ in 0..dice.0.usize(1..=5) {
        let Some(fault) = draw_fault(dice, &kinds, scenario).filter(|fault| !fault.is_on_no_path())
        else {
            continue;
        };
        scenario.faults.push(fault);
        if !scenario.has_sound_members() {
            scenario.faults.pop();
        }
    }
    let has_spare_clock = scenario.constant_nodes().len() >= 3;
    scenario.faults.retain(|fault| has_spare_clock || !fault.kind.is_on_clocks());
    scenario.faults.sort_by_key(|fault| fault.at);
}
