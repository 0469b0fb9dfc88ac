//! `tidings graph show` and `GET /v1/graphs`.

use std::io::{BufRead, BufReader, read_to_string};

use serde_json::Value;

use super::{apply, await_status, operator, start_agent};
use crate::http::send_request;
use crate::rig::{Cluster, numbered_lines};

const GRAPH: &str = "source.in = { topics = 'in', rates = 10 }
    operator.a = { use = 'work', in = 'in', cost = '3ms', replicas = 2 }
    sink.out = { in = 'a', topic = 'out', priority = 7 }";

#[test]
fn show_draws_the_edges_the_replicas_and_what_is_wrong() {
    let cluster = Cluster::start(1);
    cluster.run(&["graph", "show", "g"]).exited_with(2, "there is no graph \"g\"");
    let agents = ["x", "y"].map(|name| start_agent(&cluster, name, &["--cpus", "1"]));
    apply(&cluster, GRAPH);
    cluster.publish("in", &numbered_lines(0..25), &[]);
    await_status(&cluster, "the outputs", |it| {
        it.sinks[0].count == 25 && operator(it, "a").measured_cost.is_some()
    });
    let drawing = cluster.run_line("graph show g");
    for text in [
        "the graph g is running\nconfiguration 1 of 1, in up to 10/s",
        "from in: ",
        "/s, lag 0ms, 25 in all",
        "operator a: uses work, priority 7, 2 replicas",
        "(declared 3.00ms), selectivity 1.00",
        " on x (host ",
        "): active",
        "): hot standby",
        "sink out: out, priority 7",
    ] {
        assert!(drawing.contains(text), "{text:?} is not in\n{drawing}");
    }
    drop(agents);
    await_status(&cluster, "the leases to end", |it| it.agents.is_empty());
    let drawing = cluster.run_line("graph show g");
    assert!(drawing.contains("NOT RUNNING") && drawing.contains("problem: no agent"), "{drawing}");
}

#[test]
fn watch_follows_a_graph_through_a_restart_of_the_cluster_until_it_is_deleted() {
    let mut cluster = Cluster::start(1);
    let _agents = ["x", "y"].map(|name| start_agent(&cluster, name, &["--cpus", "1"]));
    apply(&cluster, GRAPH);
    let mut watcher = cluster.spawn(&["graph", "show", "g", "--watch", "--json"]);
    let mut lines = BufReader::new(watcher.child.stdout.take().unwrap()).lines();
    let mut next_count = || {
        let status: Value = serde_json::from_str(&lines.next().unwrap().unwrap()).unwrap();
        status["sinks"][0]["count"].as_u64().unwrap()
    };
    assert_eq!(next_count(), 0);
    cluster.kill(0);
    cluster.restart(0);
    cluster.publish("in", &numbered_lines(0..3), &[]);
    assert!((0..60).any(|_| next_count() == 3));
    cluster.run_line("graph delete g");
    watcher.wait().exited_with(2, "there is no graph");
}

#[test]
fn http_gives_the_graphs_only_to_a_user_who_may_read_their_bucket() {
    let cluster = Cluster::secured(1);
    let _agents = ["x", "y"].map(|name| start_agent(&cluster, name, &["--cpus", "1"]));
    apply(&cluster, GRAPH);
    // These keys come first in the bucket, and fill more than one round of reads.
    for number in 0..20 {
        cluster.run_line(&format!("kv put $graphs a/{number} 1"));
    }
    let get_as = |user: &str, pattern: &str| {
        cluster.run_line(&format!("user add {user} --subscribe {pattern}"));
        let token = cluster.run_line(&format!("user token {user}"));
        let header = format!("Authorization: Bearer {}", token.trim());
        let (status, _, body) =
            send_request(cluster.nodes[0].http, "GET /v1/graphs", &[&header], "");
        (status, serde_json::from_str::<Value>(&read_to_string(body).unwrap()).unwrap())
    };
    let (status, body) = get_as("viewer", "$kv/$graphs/#");
    assert_eq!((status, &body["graphs"][0]["state"]), (200, &"running".into()), "{body}");
    assert_eq!(body["graphs"][0]["operators"][0]["copies"].as_array().unwrap().len(), 2);
    let (status, body) = get_as("other", "out");
    assert_eq!(status, 403, "{body}");
    assert_eq!(send_request(cluster.nodes[0].http, "GET /v1/graphs", &[], "").0, 401);
}
