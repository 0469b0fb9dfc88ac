//! What the controller does about load: switching replicas, measuring costs, and spreading.

use tidings_graph::documents::{GraphStatus, Role};

use super::{Site, agents_in};
use crate::rig::wait_for;

fn count_of(status: &GraphStatus, role: Role) -> usize {
    status.operators.iter().map(|operator| agents_in(operator, role).len()).sum()
}

#[test]
fn replicas_are_switched_off_at_a_peak_and_on_again_afterwards() {
    let site = Site::start(1);
    let _agents = [site.agent("x"), site.agent("y")];
    let graph = "completeness = 0.4\n\
        source.in.rates = [{ per-second = 20, share = 0.8 }, { per-second = 80, share = 0.2 }]\n\
        operator.a = { use = 'add', in = 'in', cost = '10ms', replicas = 2 }\n\
        operator.b = { use = 'add', in = 'a', cost = '10ms', replicas = 2 }";
    site.apply(graph, "b", &[]).succeeded();
    let is_in = |status: &GraphStatus, index| status.configuration.as_ref().unwrap().index == index;
    let is_calm = |status: &GraphStatus| is_in(status, 0) && count_of(status, Role::Hot) > 0;
    site.await_status("hot replicas", is_calm);
    let publisher = site.feed(300, 75);
    let peak =
        site.await_status("cold replicas", |it| is_in(it, 1) && count_of(it, Role::Cold) == 2);
    assert!(peak.sources[0].rate > 0.0, "{peak:?}");
    publisher.wait().succeeded();
    site.await_status("hot replicas again", is_calm);
    assert_eq!(site.await_outputs(300), Vec::from_iter(0..300));
}

#[test]
fn a_measured_cost_takes_room_as_a_declared_one_would() {
    let site = Site::start(1);
    let _agent = site.agent("x");
    site.apply("operator.a = { use = 'slow', in = 'in' }", "a", &[]).succeeded();
    site.publish(0..40);
    let status = site.await_status("a plan with the cost", |it| it.planned_cores >= Some(0.19));
    assert!(status.operators[0].measured_cost >= Some(0.019), "{status:?}");
    let other = "operator.a = { use = 'add', in = 'in', cost = '90ms' }";
    site.spawn_apply("h", other, "a", &[]).wait().exited_with(4, "processors are short");
}

#[test]
fn an_operator_that_outgrows_its_agent_spreads_and_comes_back() {
    let site = Site::start(1);
    let _agents = [site.agent("x"), site.agent("y")];
    let graph = "operator.a = { use = 'slow', in = 'in', sla = '1s', cost = '1ms' }";
    site.apply(graph, "a", &[]).succeeded();
    let holders = || agents_in(&site.status().operators[0], Role::Active).len();
    assert_eq!(holders(), 1);
    let publisher = site.feed(420, 70);
    wait_for("a second agent", || holders() == 2);
    publisher.wait().succeeded();
    assert_eq!(site.await_outputs(420), Vec::from_iter(0..420));
    site.await_status("one agent again", |it| it.is_running && it.operators[0].copies.len() == 1);
}
