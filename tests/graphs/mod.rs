//! Whole graphs, from their files to their sinks: exact results, the policies, `graph show` and the example.
//!
//! The agents' operators are in `operators/`.

mod exactness;
mod example;
mod policies;
mod show;

use std::fs;

use tidings_graph::documents::{GraphStatus, OperatorStatus};

use crate::rig::{Cluster, Process, wait_for};

const OPERATORS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/graphs/operators");

fn start_agent(cluster: &Cluster, name: &str, flags: &[&str]) -> Process {
    let arguments = [&["agent", "--operators", OPERATORS, "--name", name], flags].concat();
    cluster.spawn(&arguments).wait_for_stderr("is ready")
}

/// Applies the graph `g`, and waits until it runs.
fn apply(cluster: &Cluster, graph: &str) {
    let file = cluster.file("g.toml");
    fs::write(&file, graph).unwrap();
    cluster.run(&["graph", "apply", &file, "--operators", OPERATORS]).succeeded();
}

/// Waits until `condition` is true of the graph `g`, and returns that status.
fn await_status(
    cluster: &Cluster,
    what: &str,
    condition: impl Fn(&GraphStatus) -> bool,
) -> GraphStatus {
    let mut status = GraphStatus::default();
    wait_for(what, || {
        std::thread::sleep(std::time::Duration::from_millis(100));
        status = serde_json::from_value(cluster.json(&["graph", "show", "g"])).unwrap();
        condition(&status)
    });
    status
}

fn operator<'a>(status: &'a GraphStatus, name: &str) -> &'a OperatorStatus {
    status.operators.iter().find(|operator| operator.name == name).unwrap()
}

/// Waits until `count` samples are stored under `pattern`, and returns the payloads of all that are.
fn await_samples(cluster: &Cluster, pattern: &str, count: usize) -> Vec<String> {
    cluster.run_line(&format!("sub {pattern} --since start --count {count} --timeout 60s"));
    cluster.replay(pattern, &[]).lines().map(str::to_owned).collect()
}
