//! Draws a topology, a workload and faults from a seed, and shrinks the scenarios that fail.
//!
//! `base` draws a plain scenario, and each other module mixes one kind of feature into that. Tests
//! name seeds that catch known bugs, so a change to the order of draws invalidates those seeds.

mod actions;
mod base;
mod clocks;
mod deployment;
mod gateways;
mod history;
mod keyed;
mod members;
mod operations;
mod qos;
mod random;
mod resources;
mod restarts;
mod retries;
mod stages;

use bytesize::ByteSize;

use self::random::ScenarioRng;
use crate::check::Violation;
use crate::scenario::{Scenario, is_valid};
use crate::simulate;

/// A seed whose scenario broke a rule.
#[derive(Debug)]
pub struct Failure {
    /// The seed, both of the scenario and of its run.
    pub seed: u64,
    /// What the run broke. There is at least one.
    pub violations: Vec<Violation>,
}

/// Draws the seed's scenario, and runs it with the same seed.
pub fn try_seed(seed: u64) -> Result<(), Failure> {
    let violations = simulate(&draw(seed), seed).violations;
    if violations.is_empty() { Ok(()) } else { Err(Failure { seed, violations }) }
}

impl Failure {
    /// The seed's scenario, less every fault, action and keyed client that is not needed to break the
    /// first violation's rule.
    pub fn shrink(&self) -> Scenario {
        let rule = self.violations[0].rule;
        let mut scenario = draw(self.seed);
        let still_fails = |smaller: &Scenario| {
            is_valid(smaller)
                && simulate(smaller, self.seed).violations.iter().any(|v| v.rule == rule)
        };
        loop {
            let Some(smaller) = reductions(&scenario).find(still_fails) else { return scenario };
            scenario = smaller;
        }
    }
}

/// Copies of the scenario that each lack one fault, action, table of keyed clients or stage, the later ones
/// first.
fn reductions(scenario: &Scenario) -> impl Iterator<Item = Scenario> + use<> {
    let mut all = Vec::new();
    let mut add = |count: usize, remove: fn(&mut Scenario, usize)| {
        for index in (0..count).rev() {
            let mut smaller = scenario.clone();
            remove(&mut smaller, index);
            all.push(smaller);
        }
    };
    add(scenario.faults.len(), |smaller, index| _ = smaller.faults.remove(index));
    add(scenario.actions.len(), |smaller, index| _ = smaller.actions.remove(index));
    add(scenario.keyed_clients.len(), |smaller, index| _ = smaller.keyed_clients.remove(index));
    add(scenario.stages.len(), |smaller, index| _ = smaller.stages.remove(index));
    all.into_iter()
}

/// The valid scenario that belongs to a seed. The seed's remainders choose the features, so that
/// any run of consecutive seeds covers them all.
pub fn draw(seed: u64) -> Scenario {
    let mut scenario = base::draw_scenario(seed);
    let random = &mut ScenarioRng::for_part(seed, 32);
    let is_about_history = seed % 5 >= 3;
    if is_about_history {
        history::mix_in(random, &mut scenario);
    } else {
        qos::mix_in(random, &mut scenario);
    }
    if seed.is_multiple_of(2) {
        members::mix_in(&mut ScenarioRng::for_part(seed, 16), &mut scenario);
    }
    history::add_disk_faults(random, &mut scenario);
    // When a link with eight or more subscriptions fills up, they catch up from history together. Only a
    // wide window lets the link fill.
    for subscriber in &mut scenario.subscribers {
        if random.one_in(4) {
            subscriber.idle_subscriptions = 8;
            if scenario.publishers[0].size > ByteSize::kib(16) {
                subscriber.window = ByteSize::mib(64);
            }
        }
    }
    if seed.is_multiple_of(3) && !scenario.faults.is_empty() {
        operations::mix_in(&mut ScenarioRng::for_part(seed, 24), &mut scenario);
    }
    // These features would upset the checks on timing that apply to a run with no fault.
    if !scenario.faults.is_empty() {
        match seed % 7 {
            0 | 1 => gateways::add_mqtt(&mut ScenarioRng::for_part(seed, 8), &mut scenario),
            2 => gateways::add_http(&mut ScenarioRng::for_part(seed, 8), &mut scenario),
            _ => {}
        }
        restarts::mix_in(&mut ScenarioRng::for_part(seed, 40), &mut scenario, seed % 4 == 3);
        if seed % 13 < 3 {
            resources::mix_in(&mut ScenarioRng::for_part(seed, 12), &mut scenario);
        }
        if seed % 6 == 4 {
            clocks::mix_in(&mut ScenarioRng::for_part(seed, 48), &mut scenario);
        }
        actions::mix_in(&mut ScenarioRng::for_part(seed, 56), &mut scenario, is_about_history);
    }
    if seed.is_multiple_of(11) {
        actions::add_quota(&mut ScenarioRng::for_part(seed, 4), &mut scenario);
    }
    deployment::mix_in(&mut ScenarioRng::for_part(seed, 29), &mut scenario);
    if seed % 19 >= 10 {
        keyed::mix_in(&mut ScenarioRng::for_part(seed, 20), &mut scenario);
        if seed % 19 >= 16 {
            retries::mix_in(&mut ScenarioRng::for_part(seed, 36), &mut scenario);
        }
    }
    if matches!(seed % 19, 0 | 4 | 13 | 17) {
        stages::mix_in(&mut ScenarioRng::for_part(seed, 44), &mut scenario);
    }
    scenario.faults.sort_by_key(|fault| fault.at);
    history::fit_rates_to_keys(&mut scenario);
    scenario
}
