//! Draws what a real deployment adds: firewalls, nodes that move, copies of removed nodes, and upgrades.

use super::base::draw_fault;
use super::random::ScenarioRng;
use crate::scenario::{Action, ActionKind, Fault, FaultKind, Scenario};

/// May block UDP, and unless the scenario has no faults may also add moves, impostors and upgrades.
pub fn mix_in(random: &mut ScenarioRng, scenario: &mut Scenario) {
    if random.one_in(6) {
        match scenario.links.first_mut() {
            Some(link) if random.one_in(2) => link.udp_blocked = Some(true),
            _ => scenario.network.udp_blocked = true,
        }
    }
    if scenario.faults.is_empty() {
        return;
    }
    if random.one_in(6) {
        add_moves(random, scenario);
    }
    for removal in scenario.faults.clone() {
        if removal.kind == FaultKind::Remove && random.one_in(2) {
            scenario.faults.push(Fault { kind: FaultKind::Impostor, ..removal });
        }
    }
    if random.one_in(12) {
        add_upgrades(random, scenario);
    }
}

/// Moves some nodes or all, up to three times.
fn add_moves(random: &mut ScenarioRng, scenario: &mut Scenario) {
    scenario.host_names = random.one_in(3);
    for _ in 0..random.usize(1..=3) {
        let Some(mut fault) = draw_fault(random, &[FaultKind::Move], scenario) else { continue };
        if random.one_in(4) {
            fault.targets = scenario.node_names().collect();
        }
        scenario.faults.push(fault);
    }
}

/// Upgrades every node. Then either some are rolled back, or the operator finalizes, often too soon.
fn add_upgrades(random: &mut ScenarioRng, scenario: &mut Scenario) {
    let restart = |random: &mut ScenarioRng, kind, name, scenario: &Scenario| Fault {
        at: random.time_in(scenario),
        kind,
        targets: vec![name],
        lasts: Some(random.millis(1..400)),
        ..Fault::default()
    };
    let finalizes = !random.one_in(3);
    for name in scenario.node_names() {
        scenario.faults.push(restart(random, FaultKind::Upgrade, name.clone(), scenario));
        if !finalizes && random.one_in(2) {
            scenario.faults.push(restart(random, FaultKind::RollBack, name, scenario));
        }
    }
    if finalizes {
        let at = random.time_in(scenario);
        scenario.actions.push(Action { at, kind: ActionKind::Finalize, target: String::new() });
    }
}
