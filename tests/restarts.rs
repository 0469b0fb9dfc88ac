//! What must hold when every node is killed and started again.

use std::fs;
use std::time::Duration;

use tidings_client::{Client, Context, Error};

use crate::rig::{Cluster, Process, numbered_lines, segment_files, tidings_command, wait_for};

#[test]
fn stages_store_each_output_once_though_a_restarted_node_has_a_long_log_to_apply() {
    const INPUTS: u32 = 15_000;
    let mut cluster = Cluster::start(1);
    let outputs = Vec::from_iter((0..8).map(|stage| format!("out/{stage}")));
    let stage = |out: &String| {
        let name = out.replace('/', "-");
        cluster.spawn(&["run", &name, "--in", "in", "--since", "start", "--out", out, "--", "cat"])
    };
    let _stages = Vec::from_iter(outputs.iter().map(stage));
    // At this rate each input is a log entry of its own, and so is each step.
    let publisher = cluster.spawn(&["pub", "in", "--lines", "--rate", "1000", "--timeout", "2m"]);
    let publisher = publisher.write_stdin(numbered_lines(0..INPUTS).as_bytes());
    for stored in (INPUTS / 2..INPUTS).step_by(500).map(|count| count.to_string()) {
        cluster.run_line(&format!("sub out/0 --since start --count {stored}"));
        cluster.kill_all();
        cluster.restart_all();
    }
    publisher.wait().succeeded();
    for output in &outputs {
        cluster.run_line(&format!("sub {output} --since start --count {INPUTS}"));
        let stored = cluster.replay(output, &[]);
        assert!(
            stored == numbered_lines(0..INPUTS),
            "{output} has {} samples",
            stored.lines().count()
        );
    }
}

#[test]
fn a_user_is_never_refused_for_good_by_a_node_that_has_just_started() {
    let mut cluster = Cluster::start(3);
    let file = cluster.file("ann.toml");
    cluster.run_line(&format!("user add ann --publish old --out {file}"));
    cluster.run_line("user add bob --publish old");
    let token = cluster.run_line("user token bob");

    cluster.run_line("user allow ann --publish new");
    cluster.run_line("user revoke bob --yes");
    cluster.kill_all();
    cluster.restart(0);
    let alone = cluster.run(&["--context", &file, "pub", "new", "1", "--timeout", "1s"]);
    alone.exited_with(3, "try again");
    let bearer = format!("Authorization: Bearer {}", token.trim());
    let (status, body) =
        crate::http::post(cluster.nodes[0].http, "/v1/publish/old", &[&bearer], "");
    assert!(status == 503 && body.to_string().contains("try again"), "{status} {body}");
    let waiting = cluster.spawn(&["--context", &file, "pub", "new", "2", "--timeout", "60s"]);
    for node in 1..3 {
        cluster.restart(node);
    }
    waiting.wait().succeeded();
}

#[tokio::test]
async fn a_node_that_may_have_missed_a_grant_says_to_try_again_instead_of_denying() {
    let mut cluster = Cluster::start(3);
    let file = cluster.file("ann.toml");
    cluster.run_line(&format!("user add ann --publish old --out {file}"));
    let ann = Client::connect(Context::from_file(file).unwrap()).broker("n1").await.unwrap();
    let publish = || ann.publish("new").timeout(Duration::from_millis(200));
    assert!(matches!(publish().await, Err(Error::Denied(_))));
    for node in 1..3 {
        cluster.kill(node);
    }
    let first_outcome_but_denied = async {
        loop {
            match publish().await {
                Err(Error::Denied(_)) => tokio::time::sleep(Duration::from_millis(50)).await,
                other => return other,
            }
        }
    };
    let outcome =
        tokio::time::timeout(Duration::from_secs(20), first_outcome_but_denied).await.unwrap();
    assert!(
        matches!(&outcome, Err(Error::Unreachable(why)) if why.contains("try again")),
        "{outcome:?}"
    );
}

#[test]
fn a_superseded_sample_does_not_come_back_when_a_node_restarts() {
    let mut cluster = Cluster::with_history(1, "upkeep = '50ms'\ngrace = '1s'");
    cluster.run_line("history set t --last 1");
    cluster.run_line("pub t old --publisher a");
    // Compaction drops this expired value first, which leaves the old sample as the topic's last on disk.
    let newer = ["pub", "t", "--publisher", "b", "--retain", "--lifespan", "1ms"];
    cluster.spawn(&newer).write_stdin(&vec![b'x'; 4 << 20]).wait().succeeded();
    let is_small =
        |file: &std::path::PathBuf| file.metadata().is_ok_and(|file| file.len() < 1 << 20);
    wait_for("the expired value to leave the disk", || {
        segment_files(&cluster.nodes[0].dir).iter().all(is_small)
    });
    cluster.kill_all();
    cluster.restart_all();
    assert_eq!(cluster.run_line("sub t --last 1 --until now"), "");
}

#[test]
fn readers_and_health_are_told_of_samples_that_only_a_late_node_held() {
    let mut cluster = Cluster::start(3);
    cluster.publish("t", &numbered_lines(0..3), &[]);
    cluster.await_health();
    cluster.kill(1);
    let lanes = (0..6).map(|lane| cluster.nodes[0].dir.join(format!("lane-{lane}")));
    let files = lanes.flat_map(|lane| lane.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    let before = Vec::from_iter(files.map(|file| (fs::read(&file).unwrap(), file)));
    cluster.publish("t", &numbered_lines(3..6), &[]);
    cluster.kill(0);
    cluster.kill(2);
    // The first node's host loses power, and its disk loses what it had synced last.
    fs::write(cluster.nodes[0].dir.join("boot-id"), "an earlier boot").unwrap();
    for (bytes, file) in before.iter().filter(|(_, file)| !file.ends_with("vote")) {
        fs::write(file, bytes).unwrap();
    }
    for node in 0..2 {
        cluster.restart(node);
    }
    wait_for("two nodes to go on alone", || cluster.run(&["pub", "t", "6"]).status == 0);
    let live = cluster
        .spawn(&["sub", "t", "--fail-on-gap", "--timeout", "30s"])
        .wait_for_stderr("subscribed");
    cluster.restart(2);
    live.wait().exited_with(1, "the nodes restarted without the only one that held them");
    let replay = cluster.run(&["sub", "t", "--since", "start", "--until", "now"]);
    assert!(replay.stdout == "0\n1\n2\n6\n" && replay.stderr.contains("gap"), "{replay:?}");
    let health = cluster.json(&["cluster", "health", "--wait", "60s"]).to_string();
    assert!(health.contains("may have lost acknowledged samples"), "{health}");
}

#[test]
fn every_kind_of_client_keeps_its_promise_while_nodes_are_killed_and_frozen() {
    let home = tempfile::TempDir::new().unwrap();
    let line = ["bench", "chaos", "--duration", "15s", "--seed", "1", "--json"];
    let report = Process::start(tidings_command(home.path(), &line)).wait().succeeded();
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    assert!(report["faults"]["whole_cluster_kills"].as_u64() > Some(0), "{}", report["faults"]);
    let audits = report["audits"].as_array().unwrap();
    for reader in [
        "plain",
        "total order",
        "durable",
        "group-0",
        "retained value",
        "mqtt-qos-2",
        "event stream",
        "ids",
        "outbox",
        "schedules",
        "keyed totals",
        "replay from n3",
    ] {
        assert!(
            audits.iter().any(|audit| audit["reader"] == reader && audit["holds"] == true),
            "{reader}"
        );
    }
    let keyed = report["keyed"].as_array().unwrap();
    assert!(keyed.len() == 6 && keyed.iter().all(|audit| audit["holds"] == true), "{keyed:?}");
}
