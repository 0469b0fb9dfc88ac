//! The cores keep their promises behind firewalls, at new addresses, against impostors and through upgrades.

use std::time::Duration;

use tidings_sim::explore::draw;
use tidings_sim::scenario::{ActionKind, FaultKind, Scenario};
use tidings_sim::{Run, simulate};

use crate::built_in;
use crate::scenarios::loses_nothing;

/// Runs a scenario of three seconds with the given keys and tables, which must pass.
fn run(text: &str) -> Run {
    let run = simulate(&Scenario::parse(&format!("duration = '3s'\n{text}")).unwrap(), 1);
    assert_eq!(run.violations, []);
    run
}

#[test]
fn with_udp_blocked_nothing_is_lost_and_failover_stays_fast() {
    loses_nothing("udp-blocked", 5);
}

#[test]
fn only_a_connection_that_crosses_the_firewall_opens_later() {
    let text = "nodes = 1
        zones = ['inside']
        link = [{ between = ['inside', 'outside'], udp-blocked = true }]
        publisher = [{}]
        subscriber = [{ zone = 'inside', at = '2s' }, { zone = 'outside', at = '2s' }]
        warm-up = false";
    let subscriptions = run(text).history.subscriptions;
    let [inside, outside] = [0, 1].map(|n| subscriptions[n].confirmed_at.unwrap());
    assert!((240..270).contains(&(outside - inside).as_millis()), "{inside:?}, {outside:?}");
}

#[test]
fn a_tcp_link_is_reset_when_its_broker_is_killed_but_not_when_the_power_fails() {
    let moves_after = |kind| {
        let text = format!(
            "network.udp-blocked = true
            fault = [{{ at = '1s', kind = '{kind}', targets = ['n1'] }}]
            publisher = [{{ broker = 'n2' }}]
            subscriber = [{{ broker = 'n1' }}]"
        );
        let moves = run(&text).history.subscriptions.swap_remove(0).failovers;
        moves.iter().find_map(|at| at.checked_sub(Duration::from_secs(1))).unwrap().as_millis()
    };
    assert!(moves_after("crash") < 10);
    assert!(moves_after("power-loss") > 100);
}

#[test]
fn nodes_that_restart_at_new_addresses_find_each_other_and_their_clients_carry_on() {
    loses_nothing("new-addresses", 3);
    let by_name = Scenario { host_names: true, ..built_in("new-addresses") };
    assert_eq!(simulate(&by_name, 1).violations, []);
}

#[test]
fn no_member_lets_a_copy_of_a_removed_node_in() {
    let run = loses_nothing("impostor", 2).plotted_run;
    assert!(run.timeline.impostor_links > 100, "{}", run.timeline.impostor_links);
}

#[test]
fn finalizing_is_refused_until_the_last_node_has_the_next_release() {
    let finalize = loses_nothing("new-release", 3).plotted_run.history.actions.swap_remove(0);
    let times = [finalize.began_at, finalize.ended_at].map(|at| at.unwrap().as_millis());
    assert!(times[0] < 6000 && (8500..10_000).contains(&times[1]), "{times:?}");
}

#[test]
fn a_scenario_that_could_not_finalize_or_has_no_node_to_copy_is_refused() {
    let problem = |text: &str| {
        Scenario::parse(&format!("nodes = 2\npublisher = [{{}}]\n{text}")).unwrap_err()
    };
    let finalizing = |faults: &[(&str, &str, u8)]| {
        let faults = faults.iter().map(|(kind, node, at)| {
            format!("{{ at = '{at}s', kind = '{kind}', targets = ['{node}'], for = '500ms' }},")
        });
        problem(&format!(
            "action = [{{ at = '3s', kind = 'finalize' }}]\nfault = [{}]",
            String::from_iter(faults)
        ))
    };
    assert!(finalizing(&[("upgrade", "n1", 1)]).contains("n2 does not"));
    let late = [("upgrade", "n1", 1), ("roll-back", "n2", 2), ("upgrade", "n2", 4)];
    assert!(finalizing(&late).contains("the last roll-back"));
    assert!(
        problem("fault = [{ at = '1s', kind = 'impostor', targets = ['n1'] }]")
            .contains("a copy of a node")
    );
}

#[test]
fn the_seeds_that_the_tests_explore_cover_every_kind_of_deployment() {
    let drawn = Vec::from_iter((1..=200).map(draw));
    let faults = || drawn.iter().flat_map(|scenario| &scenario.faults);
    for kind in [FaultKind::Move, FaultKind::Impostor, FaultKind::Upgrade, FaultKind::RollBack] {
        assert!(faults().any(|fault| fault.kind == kind), "{kind}");
    }
    assert!(drawn.iter().any(|scenario| scenario.network.udp_blocked));
    assert!(drawn.iter().any(|scenario| scenario.host_names));
    assert!(
        drawn
            .iter()
            .flat_map(|scenario| &scenario.actions)
            .any(|action| action.kind == ActionKind::Finalize)
    );
}
