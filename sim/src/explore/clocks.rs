//! Draws steps of every node's wall clock, and retained writes that would show a clock's effect on their order.

use super::{Dice, TOPICS};
use crate::scenario::{Fault, Kind, Publisher, Scenario, Span};

pub fn mix_in(dice: &mut Dice, scenario: &mut Scenario) {
    let nodes = Vec::from_iter(scenario.node_names());
    for _ in 0..dice.0.usize(1..=3) {
        scenario.faults.push(Fault {
            at: dice.time_in(scenario),
            kind: dice.pick(&[Kind::ClockForward, Kind::ClockBack]),
            targets: nodes.clone(),
            lasts: Some(Span::millis(dice.0.u64(1..2500))),
            by: Some(Span::millis(dice.pick(&[300, 5000, 3_600_000, 3_600_000]))),
            ..Fault::default()
        });
    }
    if scenario.qos_rule.is_none() && dice.one_in(2) {
        let topics = vec![dice.pick(&TOPICS).to_owned()];
        for broker in nodes.iter().rev().take(2) {
            let (broker, topics) = (Some(broker.clone()), topics.clone());
            scenario.publishers.push(Publisher {
                broker,
                topics,
                rate: 30.0,
                retain: true,
                ..Publisher::default()
            });
        }
    }
}
