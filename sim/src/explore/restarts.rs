//! Draws nodes that work through their logs in small slices, and clusters that are killed whole, again and again.

use std::time::Duration;

use super::Dice;
use crate::scenario::{Fault, Kind, Membership, Scenario, Span, Subscriber};

/// Time for the cluster to work between its restarts.
const EXTRA_TIME: Duration = Duration::from_secs(3);

pub fn mix_in(dice: &mut Dice, scenario: &mut Scenario, kills_all: bool) {
    // A run's logs are short, so its turns shrink and its entries take longer. A restarted node then spends
    // as long over its log as a real one does.
    if kills_all || dice.one_in(4) {
        scenario.machine.slice = dice.pick(&[1, 3, 20]);
        scenario.machine.apply = Span::micros(if kills_all { 300 } else { dice.pick(&[1, 20]) });
    }
    if !kills_all {
        return;
    }
    // Small logs have so many checkpoints that a restart has little to apply.
    scenario.small_logs &= dice.one_in(3);
    // A stage's outputs are kept for the checker, so at a storage limit it could never finish.
    if scenario.node.history.limit.is_none() {
        let member =
            Membership { standby: Some("restarted".into()), steps: true, ..Membership::default() };
        scenario.subscribers.push(Subscriber { member: Some(member), ..Subscriber::default() });
    }
    let before = scenario.duration.0;
    scenario.duration.0 += EXTRA_TIME;
    for plan in &mut scenario.publishers {
        plan.rate *= before.div_duration_f64(scenario.duration.0);
    }
    for _ in 0..dice.0.usize(2..=4) {
        let mut at = dice.time_in(scenario);
        // Some kills come while the nodes are still starting after the last.
        while at < scenario.duration {
            let lasts = Span::millis(dice.0.u64(1..200));
            let kind = dice.pick(&[Kind::Crash, Kind::Crash, Kind::PowerLoss]);
            let targets = scenario.node_names().collect();
            scenario.faults.push(Fault {
                at,
                kind,
                targets,
                lasts: Some(lasts),
                ..Fault::default()
            });
            if !dice.one_in(3) {
                break;
            }
            at.0 += lasts.0 + Duration::from_millis(dice.0.u64(1..300));
        }
    }
}
