//! Applying, changing, resetting and deleting a graph that has inputs.

use serde_json::{Value, json};
use tidings_graph::documents::GraphState;

use super::{Site, is_alive};
use crate::rig::{numbered_lines, wait_for};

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
fn a_keyed_operator_comes_and_goes_behind_a_backlog_of_mixed_priorities_with_no_repeat() {
    let site = Site::start(1);
    let _agent = site.agent("x");
    let slow = "operator.a = { use = 'slow', in = 'in' }\n";
    site.apply(slow, "a", &[]).succeeded();
    site.publish(0..100);
    site.cluster.publish("in/a", &numbered_lines(100..200), &["--priority", "9"]);
    site.await_outputs(20);
    let keyed = "operator.k = { use = 'add', in = 'a', key = '$topic' }\n\
                 sink.more = { in = 'k', topic = 'more' }";
    site.apply(&format!("{slow}{keyed}"), "a", &[]).succeeded();
    site.apply(slow, "a", &[]).succeeded();
    site.publish(200..201);
    wait_for("the last output", || site.await_outputs(201).contains(&200));
    assert_eq!(site.await_outputs(201), Vec::from_iter(0..201));
}

/// Three parts of a graph. Because of `k`, the inputs of `held` from the fast branch wait for the slow one.
const TWO_BRANCHES: &str = "operator.fast = { use = 'add', in = 'in' }
    operator.slow = { use = 'slow', in = 'in' }
    sink.ends = { in = ['fast', 'slow'], topic = 'ends' }\n";
const HELD: &str = "operator.held = { use = 'length', in = ['fast', 'slow'], window = 1 }
    sink.held = { in = 'held', topic = 'held' }\n";
const KEYED: &str = "operator.k = { use = 'add', in = 'held', key = '$topic' }
    sink.k = { in = 'k', topic = 'k' }\n";

#[test]
fn inputs_that_wait_for_a_slow_sender_are_finished_whether_their_operator_stays_or_goes() {
    for stays in [true, false] {
        let site = Site::start(1);
        let _agent = site.spawn_agent("defined", &["--cpus", "4"]).wait_for_stderr("is ready");
        site.apply(&[TWO_BRANCHES, HELD, KEYED].concat(), "fast", &[]).succeeded();
        site.publish(0..200);
        site.await_status("inputs to wait", |it| it.operators.iter().any(|it| it.queued > 100));
        let after = [TWO_BRANCHES, if stays { HELD } else { "" }].concat();
        site.apply(&after, "fast", &[]).succeeded();
        site.await_status("the change to end", |status| status.state == GraphState::Running);
        site.cluster.run_line("sub ends --since start --count 400 --timeout 60s");
        let sent =
            site.cluster.replay("$graphs/g/+/held", &["--filter", "`tidings-progress` IS NULL"]);
        let count = sent.lines().count();
        assert!(if stays { count == 400 } else { count > 200 }, "{count}");
        site.cluster.run_line(&format!("sub held --since start --count {count} --timeout 60s"));
        assert_eq!(site.cluster.replay("held", &[]).lines().count(), count);
    }
}

#[test]
fn an_operator_that_loses_its_queue_finishes_the_inputs_that_it_held() {
    let site = Site::start(1);
    let _agent = site.agent("x");
    site.apply("operator.a = { use = 'slow', in = 'in', queue.order = 'lifo' }", "a", &[])
        .succeeded();
    site.publish(0..150);
    site.await_outputs(5);
    site.apply("operator.a = { use = 'slow', in = 'in' }", "a", &[]).succeeded();
    assert_eq!(site.await_outputs(150), Vec::from_iter(0..150));
}

#[test]
fn a_source_keeps_its_topics_or_is_replaced_and_each_filter_holds_on_its_side_of_the_change() {
    let site = Site::start(1);
    let _agent = site.agent("x");
    let reading = |name: &str, settings: &str| {
        format!(
            "source.{name} = {{ {settings} }}\noperator.a = {{ use = 'slow', in = ['in', '{name}'] }}"
        )
    };
    site.apply(&reading("old", "topics = 'x/#', filter = 'side = 1'"), "a", &[]).succeeded();
    let publish =
        |numbers, side| site.cluster.publish("x/a", &numbered_lines(numbers), &["-a", side]);
    publish(0..150, "side=1");
    publish(500..502, "side=2");
    site.apply(&reading("old", "topics = 'x/a'"), "a", &[])
        .exited_with(4, "no longer read \"x/#\"");
    site.apply(&reading("new", "topics = 'x/a', filter = 'side = 2'"), "a", &["--no-wait"])
        .succeeded();
    publish(600..602, "side=1");
    publish(150..151, "side=2");
    assert_eq!(site.await_outputs(151), Vec::from_iter(0..151));
}

#[test]
fn an_operator_that_no_agent_can_run_any_more_is_removed_by_discarding() {
    let site = Site::start(1);
    let agent = site.agent("x");
    site.apply(&format!("{}operator.b = {{ use = 'slow', in = 'a' }}", chain(&["a"])), "b", &[])
        .succeeded();
    drop(agent);
    std::fs::remove_file(site.cluster.file("defined/slow.toml")).unwrap();
    let _agent = site.agent("x");
    site.apply(&chain(&["a"]), "a", &[]).exited_with(4, "--discard");
    site.apply(&chain(&["a"]), "a", &["--discard"]).succeeded();
    assert_eq!(site.stages(), ["g.a"]);
}

#[test]
fn a_reset_under_load_repeats_no_output() {
    let site = Site::start(1);
    let _agent = site.agent("x");
    site.apply(&chain(&["a"]), "a", &[]).succeeded();
    let publisher = site.feed(3000, 1000);
    for _ in 0..4 {
        site.cluster.run_line("graph reset g");
    }
    publisher.wait().succeeded();
    site.publish(3000..3001);
    wait_for("the last output", || site.await_outputs(1).contains(&3000));
    assert!(site.await_outputs(1).is_sorted_by(|a, b| a < b));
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
