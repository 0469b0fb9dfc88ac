//! Draws a keyed stage, with faults for its copies.

use std::time::Duration;

use super::base::draw_fault;
use super::random::ScenarioRng;
use crate::scenario::{Fault, FaultKind, KeyedStage, Policy, Scenario, Span};

/// Adds the stage, unless the scenario may lose its inputs. Replaced values are mostly compacted away
/// within the run, so that followers race with that.
pub fn mix_in(random: &mut ScenarioRng, scenario: &mut Scenario) {
    if scenario.node.history.limit.is_some() || scenario.may_lose_log_end() {
        return;
    }
    let mut resets =
        Vec::from_iter((0..random.pick(&[0, 0, 1, 2])).map(|_| random.time_in(scenario)));
    resets.sort();
    scenario.stages.push(KeyedStage {
        copies: random.pick(&[1, 2, 2, 3, 3]),
        rate: random.pick(&[5.0, 15.0, 30.0]),
        keys: random.pick(&[1, 5, 40]),
        size: random.pick(&[0, 200]),
        moves: Span::millis(random.pick(&[200, 1000, 4000])),
        lag: Span::millis(random.pick(&[0, 50, 600])),
        resets,
        ..KeyedStage::default()
    });
    if scenario.trims() {
        // No policy bears on a stage's keys.
        if random.one_in(2) {
            let keep = Some(Span::millis(50));
            scenario.policies.push(Policy {
                pattern: "$tidings/#".into(),
                keep,
                ..Policy::default()
            });
        }
    } else if !scenario.faults.is_empty() && !random.one_in(3) {
        scenario.node.history.grace = Duration::from_millis(random.pick(&[150, 600]));
        scenario.node.history.upkeep = Duration::from_millis(100);
    }
    if scenario.faults.is_empty() {
        return;
    }
    let copies = Vec::from_iter(scenario.each_stage_copy().map(|(name, _)| name));
    for _ in 0..random.usize(..4) {
        let kinds = [FaultKind::Crash, FaultKind::Freeze, FaultKind::Partition, FaultKind::Reset];
        if let Some(fault) = draw_fault(random, &kinds, scenario) {
            let fault = Fault { targets: random.some(&copies, 1), ..fault };
            scenario.faults.extend((!fault.is_on_no_path()).then_some(fault));
        }
    }
}
