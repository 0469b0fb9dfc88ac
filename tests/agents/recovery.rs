//! Agents and brokers that die, freeze and come back.

use std::collections::BTreeMap;

use rustix::process::Signal;
use tidings_graph::documents::{GraphState, GraphStatus, Role};

use super::{Site, agents_in};

fn runs_without(status: &GraphStatus, agent: &str) -> bool {
    let mut copies = status.operators.iter().flat_map(|operator| &operator.copies);
    status.state == GraphState::Running && copies.all(|copy| copy.agent != agent)
}

#[test]
fn each_input_counts_once_while_the_controller_dies_and_a_holder_freezes() {
    let site = Site::start(1);
    let mut agents = BTreeMap::from(["w", "x", "y", "z"].map(|name| (name, site.agent(name))));
    let graph = "operator.a = { use = 'add', in = 'in', replicas = 2 }\n\
                 operator.b = { use = 'add', in = 'a', key = '$topic', partitions = 3 }";
    let applied = site.apply(graph, "b", &[]).succeeded();
    let publisher = site.feed(2000, 250);
    let status =
        site.await_status(&applied, |it| agents_in(&it.operators[0], Role::Hot).len() == 1);
    let controller = &status.agents.iter().find(|agent| agent.is_controller).unwrap().name;
    agents.remove(controller.as_str());
    let is_gone = |it: &GraphStatus| it.agents.len() == 3 && runs_without(it, controller);
    let status = site.await_status("the dead agent's work to move", is_gone);
    let holder = agents_in(&status.operators[0], Role::Active)[0];
    agents[holder].signal(Signal::STOP);
    site.await_status("the frozen agent's work to move", |status| runs_without(status, holder));
    agents[holder].signal(Signal::CONT);
    site.await_status("it to be back", |it| it.agents.len() == 3 && runs_without(it, holder));
    publisher.wait().succeeded();
    assert_eq!(site.await_outputs(2000), Vec::from_iter(0..2000));
}

#[test]
fn what_cannot_be_placed_is_a_problem_until_an_agent_joins() {
    let site = Site::start(1);
    let able = site.agent("x");
    let _unable =
        site.spawn_agent("empty", &["--cpus", "1", "--name", "y"]).wait_for_stderr("is ready");
    site.apply("operator.a = { use = 'add', in = 'in' }", "a", &[]).succeeded();
    drop(able);
    site.await_status("the problem", |it| {
        it.problems.iter().any(|it| it.contains("no agent defines"))
    });
    site.publish(0..3);
    let _joiner = site.agent("z");
    assert_eq!(site.await_outputs(3), [0, 1, 2]);
    site.await_status("the problem to go", |status| runs_without(status, "x"));
}

#[test]
fn agents_keep_what_they_run_while_the_cluster_is_away() {
    let mut site = Site::start(1);
    let mut agents = [site.agent("x"), site.agent("y")];
    let graph = "operator.a = { use = 'add', in = 'in', cost = '60ms' }\n\
                 operator.b = { use = 'add', in = 'a', cost = '60ms' }";
    site.apply(graph, "b", &[]).succeeded();
    site.publish(0..2);
    site.await_outputs(2);
    let placement = |status: &GraphStatus| {
        Vec::from_iter(status.operators.iter().map(|operator| operator.copies[0].agent.clone()))
    };
    let before = placement(&site.status());
    site.cluster.kill(0);
    for agent in &mut agents {
        agent.next_stderr_line_with("cannot renew the lease");
    }
    site.cluster.restart(0);
    site.publish(2..4);
    assert_eq!(site.await_outputs(4), [0, 1, 2, 3]);
    let status = site.await_status("all to be well", |status| status.state == GraphState::Running);
    assert_eq!(placement(&status), before);
}
