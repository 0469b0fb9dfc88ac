//! The effect of each policy that a graph's file can set.

use std::collections::BTreeSet;
use std::fs;

use rustix::process::Signal;
use tidings_graph::documents::{GraphStatus, Role};

use super::{apply, await_samples, await_status, operator, start_agent};
use crate::rig::{Cluster, Process, numbered_lines, wait_for};

/// A graph in which each of the operators reads the topic `in`, and feeds the topic `out/OPERATOR`.
fn side_by_side(operators: &[(&str, &str)]) -> String {
    let mut graph = String::from("source.in.topics = 'in'\n");
    for (name, keys) in operators {
        let input = if keys.contains("in = ") { "" } else { "in = 'in', " };
        graph += &format!("operator.{name} = {{ {input}{keys}, stall-timeout = '60s' }}\n");
        graph += &format!("sink.{name} = {{ in = '{name}', topic = 'out/{name}' }}\n");
    }
    graph
}

/// Starts an agent on which no operator has to wait for a processor.
fn start_roomy_agent(cluster: &Cluster) -> Process {
    start_agent(cluster, "x", &["--cpus", "8"])
}

fn start(operators: &[(&str, &str)]) -> (Cluster, Process) {
    let cluster = Cluster::start(1);
    let agent = start_roomy_agent(&cluster);
    apply(&cluster, &side_by_side(operators));
    (cluster, agent)
}

/// Waits until the operator's programs have begun `count` inputs.
fn await_begun(cluster: &Cluster, name: &str, count: usize) {
    let begun = || fs::read_to_string(cluster.file(&format!("g.{name}"))).unwrap_or_default();
    wait_for(&format!("{name} to begin {count} inputs"), || begun().lines().count() >= count);
}

/// Lets the operator `hold` answer.
fn release(cluster: &Cluster) {
    fs::write(cluster.file("release"), "").unwrap();
}

#[track_caller]
fn assert_numbers(cluster: &Cluster, topic: &str, wanted: impl IntoIterator<Item = u32>) {
    let wanted = Vec::from_iter(wanted.into_iter().map(|number| number.to_string()));
    assert_eq!(await_samples(cluster, topic, wanted.len()), wanted, "on {topic}");
}

#[test]
fn under_twice_the_load_that_fits_the_higher_sink_keeps_its_inputs_and_the_lower_sheds() {
    const INPUTS: u64 = 300;
    let cluster = Cluster::start(1);
    let _agent = start_agent(&cluster, "x", &["--cpus", "1"]);
    // An input takes 40 ms in all, and one comes every 20 ms. With equal turns, all three would shed.
    let mut graph = String::from("source.in.topics = 'in'\n");
    for (name, from, seconds) in
        [("first", "in", 0.003), ("high", "first", 0.003), ("low", "in", 0.034)]
    {
        graph += &format!(
            "operator.{name} = {{ use = 'work', in = '{from}', parameters.seconds = {seconds}, \
             queue = {{ size = 50, when-full = 'drop-oldest' }} }}\n"
        );
    }
    graph += "sink.high = { in = 'high', topic = 'out/high', priority = 8 }\n\
              sink.low = { in = 'low', topic = 'out/low', priority = 2 }";
    apply(&cluster, &graph);
    cluster.publish("in", &numbered_lines(0..INPUTS as u32), &["--rate", "50"]);

    let shed = |status: &GraphStatus, name| operator(status, name).totals.shed;
    let kept = |status: &GraphStatus, name| operator(status, name).totals.outputs;
    let status = await_status(&cluster, "every input to be answered or shed", |it| {
        kept(it, "high") + shed(it, "high") + shed(it, "first") == INPUTS
            && kept(it, "low") + shed(it, "low") == INPUTS
    });
    assert_eq!(operator(&status, "first").priority, 8);
    let [high, low] = ["high", "low"].map(|name| {
        await_samples(&cluster, &format!("out/{name}"), kept(&status, name) as usize).len() as u64
    });
    assert!(high >= INPUTS * 95 / 100 && low <= INPUTS * 3 / 4, "{high} and {low} of {INPUTS}");
    let drawing = cluster.run_line("graph show g");
    assert!(drawing.contains(&format!("{} shed", INPUTS - low)), "{drawing}");
}

#[test]
fn an_input_that_takes_longer_than_the_processing_cap_yields_the_default() {
    let (cluster, _agent) = start(&[("a", "use = 'hold', processing-cap = '1s', default = '999'")]);
    cluster.publish("in", "100\n1\n101\n", &[]);
    assert_numbers(&cluster, "out/a", [100, 999, 101]);
    await_status(&cluster, "the count", |it| operator(it, "a").totals.capped == 1);
}

#[test]
fn replicas_are_in_different_zones_and_the_hot_one_goes_on_when_the_other_dies() {
    let cluster = Cluster::start(1);
    let zones = [("a1", "a", "4"), ("a2", "a", "4"), ("b1", "b", "1")];
    let agents = zones.map(|(name, zone, cpus)| {
        (name, start_agent(&cluster, name, &["--zone", zone, "--cpus", cpus]))
    });
    apply(&cluster, &side_by_side(&[("a", "use = 'count', key = '$topic', replicas = 2")]));
    cluster.publish("in", &numbered_lines(0..3), &[]);
    assert_numbers(&cluster, "out/a", 1..=3);
    let agent_in = |status: &GraphStatus, role| {
        let mut copies = operator(status, "a").copies.iter();
        copies.find(|copy| copy.role == role).map(|copy| copy.agent.clone())
    };
    let status = await_status(&cluster, "a holder and a hot replica", |it| {
        agent_in(it, Role::Hot).is_some() && agent_in(it, Role::Active).is_some()
    });
    let [holder, standby] = [Role::Active, Role::Hot].map(|role| agent_in(&status, role).unwrap());
    assert_eq!(BTreeSet::from([&holder[..1], &standby[..1]]), BTreeSet::from(["a", "b"]));

    // With only the standby's agent left, no other can have taken the work.
    for (_, agent) in agents.iter().filter(|(name, _)| *name != standby) {
        agent.signal(Signal::KILL);
    }
    cluster.publish("in", &numbered_lines(0..2), &[]);
    assert_numbers(&cluster, "out/a", 1..=5);
}

#[test]
fn a_snapshot_holds_outputs_back_and_like_strong_consistency_loses_no_state() {
    let snapshot = "use = 'count', key = '$topic', consistency = 'snapshot', snapshot-every = '1h'";
    let (cluster, agent) = start(&[
        ("strong", "use = 'count', key = '$topic'"),
        ("lazy", "use = 'count', key = '$topic', consistency = 'lazy'"),
        ("snapshot", snapshot),
    ]);
    cluster.publish("in", &numbered_lines(0..3), &[]);
    await_begun(&cluster, "snapshot", 3);
    assert_numbers(&cluster, "out/strong", 1..=3);
    assert_numbers(&cluster, "out/lazy", 1..=3);
    assert_eq!(cluster.replay("out/snapshot", &[]), "");

    drop(agent);
    let agent = start_roomy_agent(&cluster);
    cluster.publish("in", "3", &[]);
    assert_numbers(&cluster, "out/strong", 1..=4);
    // The lazy count starts again unless its state happened to be stored before the failure.
    let lazy = await_samples(&cluster, "out/lazy", 4);
    assert!(lazy == ["1", "2", "3", "1"] || lazy == ["1", "2", "3", "4"], "{lazy:?}");
    // The snapshot's inputs are all done again, and an agent that is stopped stores their outputs.
    await_begun(&cluster, "snapshot", 3 + 4);
    agent.signal(Signal::INT);
    agent.wait().succeeded();
    assert_numbers(&cluster, "out/snapshot", 1..=4);
}

#[test]
fn a_queue_keeps_what_its_size_order_and_rule_say_and_counts_the_rest() {
    let (cluster, _agent) = start(&[
        ("oldest", "use = 'hold', queue = { size = 5, when-full = 'drop-oldest' }"),
        ("newest", "use = 'hold', queue = { size = 5, when-full = 'drop-newest' }"),
        ("block", "use = 'hold', queue = { size = 5 }"),
        ("lifo", "use = 'hold', queue = { size = 50, order = 'lifo' }"),
    ]);
    cluster.publish("in", "0", &[]);
    for name in ["oldest", "newest", "block", "lifo"] {
        await_begun(&cluster, name, 1);
    }
    cluster.publish("in", &numbered_lines(1..20), &[]);
    await_status(&cluster, "the queues to fill", |it| {
        ["oldest", "newest", "block", "lifo"].map(|name| operator(it, name).queued) == [5, 5, 5, 19]
    });
    release(&cluster);
    assert_numbers(&cluster, "out/oldest", [0].into_iter().chain(15..20));
    assert_numbers(&cluster, "out/newest", 0..6);
    assert_numbers(&cluster, "out/block", 0..20);
    assert_numbers(&cluster, "out/lifo", [0].into_iter().chain((1..20).rev()));
    await_status(&cluster, "the counts", |it| {
        ["oldest", "newest", "block"].map(|name| operator(it, name).totals.shed) == [14, 14, 0]
    });
}

#[test]
fn what_a_dead_agent_had_begun_is_done_again_unless_its_edge_is_at_most_once() {
    let (cluster, agent) = start(&[
        ("exact", "use = 'hold'"),
        ("once", "use = 'hold', in = [{ from = 'in', delivery = 'at-most-once' }]"),
    ]);
    cluster.publish("in", "0", &[]);
    await_begun(&cluster, "exact", 1);
    await_begun(&cluster, "once", 1);
    drop(agent);
    release(&cluster);
    let _agent = start_roomy_agent(&cluster);
    cluster.publish("in", "1", &[]);
    assert_numbers(&cluster, "out/exact", [0, 1]);
    assert_numbers(&cluster, "out/once", [1]);
}

#[test]
fn a_best_effort_edge_carries_samples_and_stores_none() {
    let (cluster, _agent) = start(&[
        ("a", "use = 'work'"),
        ("stored", "use = 'work', in = 'a'"),
        ("loose", "use = 'work', in = [{ from = 'a', delivery = 'best-effort' }]"),
    ]);
    wait_for("a sample to cross the edge", || {
        cluster.publish("in", "7", &[]);
        !cluster.replay("out/loose", &[]).is_empty()
    });
    assert_eq!(await_samples(&cluster, "$graphs/g/a/stored", 1)[0], "7");
    assert_eq!(cluster.replay("$graphs/g/a/loose", &[]), "");
}

#[test]
fn a_sample_that_misses_its_edges_deadline_is_rerouted_or_dropped_and_counted() {
    let rerouted = "use = 'hold', in = [{ from = 'in', deadline = '2s', fallback = 'missed' }]";
    let dropped = "use = 'hold', in = [{ from = 'in', deadline = '2s' }]";
    let (cluster, _agent) = start(&[("rerouted", rerouted), ("dropped", dropped)]);
    cluster.publish("in", "0", &[]);
    await_begun(&cluster, "rerouted", 1);
    await_begun(&cluster, "dropped", 1);
    cluster.publish("in", &numbered_lines(1..4), &[]);
    // The deadline of the waiting samples has to pass.
    std::thread::sleep(std::time::Duration::from_millis(2100));
    release(&cluster);
    assert_numbers(&cluster, "missed", 1..4);
    await_status(&cluster, "the counts", |it| {
        it.edges.iter().filter(|edge| !edge.is_to_sink).all(|edge| edge.expired == 3)
    });
    cluster.publish("in", "4", &[]);
    assert_numbers(&cluster, "out/rerouted", [0, 4]);
    assert_numbers(&cluster, "out/dropped", [0, 4]);
}
