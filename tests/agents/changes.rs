//! Applying, changing, resetting and deleting a graph that has inputs.

use serde_json::{Value, json};
use tidings_graph::documents::GraphState;

use super::{Site, is_alive};

/// A chain of operators that pass their inputs on.
fn chain(names: &[&str]) -> String {
    let link = |(from, to)| format!("operator.{to} = {{ use = 'add', in = '{from}' }}\n");
    ["in"].iter().chain(names).zip(names).map(link).collect()
}

#[test]
fn sources_start_at_the_apply_or_at_since_and_the_status_counts_each_edge() {
    let site = Site::start(1);
    let _agent = site.agent("x");
    site.publish(0..2);
    site.apply(&chain(&["a", "b"]), "b", &["--no-wait"]).succeeded();
    site.publish(2..5);
    assert_eq!(site.await_outputs(3), [2, 3, 4]);
    let status = site.await_status("the counts", |it| it.edges.iter().all(|edge| edge.count == 3));
    assert_eq!((status.edges.len(), status.operators[1].measured_selectivity), (3, Some(1.0)));
    site.cluster.run_line("graph delete g");
    assert_eq!((site.statuses(), site.stages()), (vec![], vec![]));
    assert!(!site.processes("g.a").iter().any(|process| is_alive(process)));
    site.apply(&chain(&["a", "b"]), "b", &["--since", "start"]).succeeded();
    assert_eq!(site.await_outputs(8), [0, 1, 2, 2, 3, 3, 4, 4]);
}

#[test]
fn a_change_restarts_only_what_changed_and_keeps_its_state() {
    let site = Site::start(1);
    let _agent = site.agent("x");
    let graph = |attempts| {
        format!(
            "{}operator.b = {{ use = 'length', in = 'a', window = 9, max-attempts = {attempts} }}",
            chain(&["a"])
        )
    };
    site.apply(&graph(5), "b", &[]).succeeded();
    site.publish(0..3);
    site.await_outputs(3);
    let applied: Value =
        serde_json::from_str(&site.apply(&graph(7), "b", &["--json"]).succeeded()).unwrap();
    let changes = json!({ "added": [], "changed": ["b"], "removed": [], "unchanged": ["a"] });
    assert_eq!(applied["operators"], changes);
    site.publish(3..5);
    assert_eq!(site.await_outputs(5), [1, 2, 3, 4, 5]);
    assert_eq!(["g.a", "g.b"].map(|stage| site.processes(stage).len()), [1, 2]);
    let other_window = graph(7).replace("window = 9", "window = 2");
    site.apply(&other_window, "b", &[]).exited_with(4, "another window");
    site.apply(&other_window, "b", &["--reset"]).succeeded();
    site.publish(5..8);
    assert_eq!(site.await_outputs(8), [1, 1, 2, 2, 2, 3, 4, 5]);
}

#[test]
fn operators_come_and_go_under_load_with_no_input_lost_or_repeated() {
    let site = Site::start(1);
    let _agents = [site.agent("x"), site.agent("y")];
    site.apply(&chain(&["a", "b", "c"]), "c", &[]).succeeded();
    let publisher = site.feed(2400, 300);
    for names in [&["a", "c"][..], &["c"], &["b", "c"], &["d", "c", "a"]] {
        site.apply(&chain(names), names[names.len() - 1], &[]).succeeded();
    }
    publisher.wait().succeeded();
    assert_eq!(site.await_outputs(2400), Vec::from_iter(0..2400));
    site.await_status("the change to end", |status| status.state == GraphState::Running);
    assert_eq!(site.stages(), ["g.a", "g.c", "g.d"]);
}

#[test]
fn a_removed_operator_finishes_its_backlog_unless_that_is_discarded() {
    let site = Site::start(1);
    let _agent = site.agent("x");
    let with = |settings| {
        format!(
            "{}operator.b = {{ in = 'a', {settings} }}\noperator.c = {{ use = 'add', in = 'b' }}",
            chain(&["a"])
        )
    };
    site.apply(&with("use = 'slow', key = '$topic', partitions = 2"), "c", &[]).succeeded();
    site.publish(0..80);
    site.apply(&chain(&["a", "c"]), "c", &[]).succeeded();
    assert_eq!(site.await_outputs(80), Vec::from_iter(0..80));
    site.await_status("the change to end", |status| status.state == GraphState::Running);
    site.apply(&with("use = 'broken'"), "c", &[]).succeeded();
    site.publish(80..81);
    site.await_status("the input to wait", |status| status.operators[1].lag_seconds > Some(0.0));
    site.apply(&chain(&["a", "c"]), "c", &["--no-wait"]).succeeded();
    site.await_status("the advice", |it| it.problems.iter().any(|it| it.contains("--discard")));
    site.apply(&chain(&["a", "c"]), "c", &["--discard"]).succeeded();
    site.publish(81..82);
    assert_eq!(site.await_outputs(81)[79..], [79, 81]);
    assert_eq!(site.stages(), ["g.a", "g.c"]);
}

#[test]
fn after_a_reset_nothing_that_was_on_an_edge_counts_again() {
    let site = Site::start(1);
    let _agent = site.agent("x");
    let graph = format!(
        "{}operator.b = {{ use = 'length', in = ['a', 'in'], window = 99 }}",
        chain(&["a"])
    );
    site.apply(&graph, "b", &[]).succeeded();
    site.publish(0..2);
    assert_eq!(site.await_outputs(4), [1, 2, 3, 4]);
    site.cluster.run_line("graph reset g --since start");
    site.publish(2..3);
    site.await_status("the last input", |status| status.operators[0].totals.inputs == 3);
    assert_eq!(site.await_outputs(10), [1, 1, 2, 2, 3, 3, 4, 4, 5, 6]);
    site.cluster.run_line("graph reset g");
    site.publish(3..4);
    assert_eq!(site.await_outputs(12), [1, 1, 1, 2, 2, 2, 3, 3, 4, 4, 5, 6]);
}

#[test]
fn a_graph_is_deleted_even_with_no_agent_and_an_unknown_one_is_an_error() {
    let site = Site::start(1);
    let agent = site.agent("x");
    site.apply("operator.a = { use = 'add', in = 'in', key = 'id', partitions = 3 }", "a", &[])
        .succeeded();
    drop(agent);
    site.cluster.run_line("graph delete g");
    assert_eq!((site.statuses(), site.stages()), (vec![], vec![]));
    for command in ["delete", "reset"] {
        site.cluster.run(&["graph", command, "g"]).exited_with(2, "there is no graph \"g\"");
    }
}
