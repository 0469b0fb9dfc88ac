//! An agent's name, its rights, its folder and its end.

use rustix::process::Signal;
use serde_json::Value;
use tidings_graph::documents::{GraphState, Role};

use super::{Site, agents_in, is_alive};
use crate::rig::{Cluster, wait_for};

const ADD: &str = "operator.a = { use = 'add', in = 'in' }";

#[test]
fn a_live_agents_name_is_refused_and_a_dead_ones_is_taken_back() {
    let site = Site::start(1);
    let first = site.agent("x");
    site.apply(ADD, "a", &[]).succeeded();
    let twin = site.spawn_agent("defined", &["--cpus", "1", "--name", "x"]);
    twin.wait().exited_with(4, "a live agent has the name \"x\"");
    drop(first);
    let frozen = site.agent("x");
    site.publish(0..3);
    assert_eq!(site.await_outputs(3), [0, 1, 2]);
    frozen.signal(Signal::STOP);
    let _last = site.agent("x");
    frozen.signal(Signal::CONT);
    frozen.wait().exited_with(4, "has taken the name");
    site.publish(3..5);
    assert_eq!(site.await_outputs(5), [0, 1, 2, 3, 4]);
}

#[test]
fn agents_with_no_name_get_different_ones_and_bad_flags_are_refused() {
    let site = Site::start(1);
    let _first = site.spawn_agent("defined", &["--cpus", "1"]).wait_for_stderr("is ready");
    site.spawn_agent("defined", &["--cpus", "1"]).wait_for_stderr("-2\" is ready");
    for (folder, flags, cause) in [
        ("defined", &["--cpus", "0"][..], "expected a number"),
        ("defined", &["--cpus", "NaN"], "expected a number"),
        ("defined", &["--cpus", "1", "--name", "a/b"], "letters, digits"),
        ("defined", &["--cpus", "1", "--label", "gpu"], "KEY=VALUE"),
        ("missing", &["--cpus", "1"], "cannot read the operators folder"),
    ] {
        site.spawn_agent(folder, flags).wait().exited_with(2, cause);
    }
}

#[test]
fn a_stopped_agent_hands_its_work_over_before_it_exits() {
    let site = Site::start(1);
    let first = site.agent("x");
    site.apply(ADD, "a", &[]).succeeded();
    let second = site.agent("y");
    let publisher = site.feed(600, 300);
    site.await_outputs(50);
    first.signal(Signal::TERM);
    first.wait().succeeded();
    let status = site.status();
    assert_eq!((status.agents.len(), &*status.operators[0].copies[0].agent), (1, "y"));
    publisher.wait().succeeded();
    assert_eq!(site.await_outputs(600), Vec::from_iter(0..600));
    second.signal(Signal::TERM);
    second.wait().succeeded();
    assert!(site.status().problems[0].starts_with("no agent is running"));
}

#[test]
fn a_killed_agent_leaves_no_process_behind_even_if_its_program_is_stuck() {
    let site = Site::start(1);
    let agent = site.agent("x");
    site.apply("operator.a = { use = 'stuck', in = 'in' }", "a", &[]).succeeded();
    site.publish(0..1);
    wait_for("the program and its child", || site.processes("g.a").len() >= 2);
    assert!(site.processes("g.a").iter().any(|process| is_alive(process)));
    drop(agent);
    wait_for("both to end", || !site.processes("g.a").iter().any(|process| is_alive(process)));
}

#[test]
fn an_agent_runs_only_what_its_folder_defines_whatever_the_bucket_says() {
    let site = Site::start(1);
    let _agent = site.agent("x");
    site.apply(ADD, "a", &[]).succeeded();
    let get = |key| site.cluster.run(&["kv", "get", "$graphs", key]).succeeded();
    let put =
        |key, value: &str| site.cluster.run(&["kv", "put", "$graphs", key, value]).succeeded();
    let mut spec: Value = serde_json::from_str(&get("spec/g")).unwrap();
    spec["graph"]["name"] = "other".into();
    spec["graph"]["operators"][0]["uses"] = "../defined/add".into();
    put("plan/other", &get("plan/g"));
    put("spec/other", &spec.to_string());
    for key in ["spec/junk", "plan/g", "agent/junk", "status/junk/x"] {
        put(key, "[not json");
    }
    wait_for("the problem to show", || {
        site.statuses()[2].problems.iter().any(|it| it.contains("no agent defines"))
    });
    site.await_status("a new plan", |status| status.state == GraphState::Running);
    assert_eq!(site.statuses()[1].state, GraphState::Invalid);
    assert!(site.cluster.run(&["graph", "list"]).stderr.contains("\"agent/junk\""));
    put("spec/g", "{}");
    site.publish(0..3);
    assert_eq!(site.await_outputs(3), [0, 1, 2]);
    assert_eq!((site.processes("g.a").len(), site.processes("other.a").len()), (1, 0));
    for graph in ["g", "junk", "other"] {
        site.cluster.run(&["graph", "delete", graph]).succeeded();
    }
    assert_eq!((site.statuses(), site.stages()), (vec![], vec![]));
}

#[test]
fn a_program_that_keeps_failing_is_shown_as_a_problem() {
    let site = Site::start(1);
    let _agent = site.agent("x");
    site.apply("operator.a = { use = 'broken', in = 'in' }", "a", &[]).succeeded();
    site.publish(0..1);
    let status = site.await_status("a problem", |status| status.state == GraphState::Degraded);
    assert!(status.problems[0].starts_with("\"a\" has failed on the agent \"x\""), "{status:?}");
}

#[test]
fn an_agent_is_told_which_rights_it_needs_and_runs_with_just_those() {
    let site = Site::on(Cluster::secured(1));
    let (cluster, context) = (&site.cluster, site.cluster.file("worker-context.toml"));
    cluster.run_line(&format!("user add worker --role monitor --out {context}"));
    let start =
        || site.spawn_agent("defined", &["--cpus", "1", "--name", "x", "--context", &context]);
    start().wait().exited_with(4, "'$kv/$graphs/#'");
    cluster.run_line(
        "user allow worker --publish $kv/$graphs/# --subscribe $kv/$graphs/# --publish $graphs/# \
         --subscribe $graphs/# --publish $dead/# --publish $late/# --subscribe in/#",
    );
    let _agent = start().wait_for_stderr("is ready");
    let graph = format!("{ADD}\noperator.b = {{ use = 'add', in = 'a' }}");
    site.apply(&graph, "b", &[]).exited_with(4, "may not publish on \"out\"");
    cluster.run_line("user allow worker --publish out");
    site.publish(0..3);
    assert_eq!(site.await_outputs(3), [0, 1, 2]);
    site.apply(ADD, "a", &[]).succeeded();
    assert_eq!(agents_in(&site.status().operators[0], Role::Active), ["x"]);
    assert_eq!(site.stages(), ["g.a"]);
    cluster
        .run(&["graph", "reset", "g", "--context", &context])
        .exited_with(4, "only an administrator");
    cluster.run_line("graph reset g --since start");
    assert_eq!(site.await_outputs(6), [0, 0, 1, 1, 2, 2]);
    cluster.run_line("graph delete g");
    assert_eq!(site.stages(), [""; 0]);
}

#[test]
fn an_operator_waits_until_it_may_read_all_of_its_source_and_publish_on_its_sink() {
    let site = Site::on(Cluster::secured(1));
    let (cluster, context) = (&site.cluster, site.cluster.file("worker-context.toml"));
    // The group of the agents' election is then an administrator's.
    drop(site.agent("first"));
    cluster.run_line(&format!(
        "user add worker --role monitor --publish $kv/$graphs/# --subscribe $kv/$graphs/# \
         --publish $graphs/# --subscribe $graphs/# --publish $dead/# --publish $late/# \
         --name $graphs --subscribe in/b --out {context}"
    ));
    let flags = ["--cpus", "1", "--name", "x", "--context", &context];
    let _agent = site.spawn_agent("defined", &flags).wait_for_stderr("is ready");
    let graph = format!("{ADD}\nsink.each = {{ in = 'a', topic = 'each/{{tidings-path}}' }}");
    cluster.run_line("user allow worker --publish out");
    site.apply(&graph, "a", &[]).exited_with(4, "may not publish on \"each/+\"");
    site.publish(0..3);
    cluster.run_line("user allow worker --publish each/#");
    let cause = "may read only some of the topics of \"in/#\"";
    site.await_status("the cause", |it| it.problems.iter().any(|it| it.contains(cause)));
    cluster.run_line("user allow worker --subscribe in/#");
    assert_eq!(site.await_outputs(3), [0, 1, 2]);
}
