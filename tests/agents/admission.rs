//! Which graphs `graph apply` admits.

use super::Site;

/// An operator that needs 0.6 processors.
const HEAVY: &str = "operator.a = { use = 'add', in = 'in', cost = '60ms' }";

#[test]
fn a_refusal_says_what_is_short_and_leaves_what_runs_untouched() {
    let site = Site::start(1);
    site.apply(HEAVY, "a", &[]).exited_with(4, "no agent is running");
    let _agent = site.agent("x");
    site.apply(HEAVY, "a", &[]).succeeded();
    site.publish(0..1);
    site.await_outputs(1);
    let spec = || site.cluster.run_line("kv get $graphs spec/g");
    let before = spec();
    for (settings, status, cause) in [
        ("use = 'add', cost = '200ms'", 4, "processors are short"),
        ("use = 'add', replicas = 2", 4, "needs 2 hosts"),
        ("use = 'add', labels = { gpu = 'yes' }", 4, "gpu=yes"),
        ("use = 'unheard'", 4, "no agent defines \"unheard\""),
        ("use = 'add', parameters = { amount = 'much' }", 4, "must be a whole number"),
        ("use = 'add', key = 'id'", 4, "another key; apply it with --reset"),
        ("use = 'add', colour = 'red'", 2, "colour"),
    ] {
        let graph = format!("operator.a = {{ in = 'in', {settings} }}");
        site.apply(&graph, "a", &[]).exited_with(status, cause);
    }
    site.apply(HEAVY, "a", &["--since", "2200-01-01T00:00:00Z"]).exited_with(2, "in the future");
    assert!(site.apply(HEAVY, "a", &[]).succeeded().contains("unchanged"));
    site.publish(1..2);
    assert_eq!(site.await_outputs(2), [0, 1]);
    assert_eq!((spec(), site.processes("g.a").len()), (before, 1));
}

#[test]
fn of_concurrent_applies_only_one_gets_the_room_until_it_is_deleted() {
    let site = Site::start(1);
    let _agent = site.agent("x");
    let applies = ["p", "q", "r", "s"].map(|name| site.spawn_apply(name, HEAVY, "a", &[]));
    let mut exits = applies.map(|apply| apply.wait().status);
    exits.sort_unstable();
    assert_eq!((exits, site.statuses().len()), ([0, 4, 4, 4], 1));
    site.cluster.run(&["graph", "delete", &site.statuses()[0].name]).succeeded();
    site.apply(HEAVY, "a", &[]).succeeded();
}

#[test]
fn an_operator_goes_to_an_agent_that_has_its_labels_and_its_definition() {
    let site = Site::start(1);
    let agent = |folder, name| {
        let flags = ["--cpus", "1", "--name", name, "--label", "gpu=yes"];
        site.spawn_agent(folder, &flags).wait_for_stderr("is ready")
    };
    let _agents = [site.agent("x"), agent("empty", "y"), agent("defined", "z")];
    site.apply("operator.a = { use = 'add', in = 'in', labels = { gpu = 'yes' } }", "a", &[])
        .succeeded();
    assert_eq!(site.status().operators[0].copies[0].agent, "z");
}

#[test]
fn a_stage_that_was_started_by_hand_is_not_taken_over() {
    let site = Site::start(1);
    let _agent = site.agent("x");
    let run = ["run", "g.a", "--in", "other", "--out", "elsewhere", "--", "/bin/cat"];
    let _stage = site.cluster.spawn(&run).wait_for_stderr("with fencing number");
    site.apply(HEAVY, "a", &[]).exited_with(4, "the name \"g.a\" is taken");
}
