//! What becomes of keys, ids and schedules under policies, purges, limits, backups and recovery.

use serde_json::{Value, json};
use tidings_client::Client;

use crate::backups::RebuiltNode;
use crate::rig::{Cluster, FAST_MAINTENANCE, ProcessOutput, wait_for};

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

fn parse(output: ProcessOutput) -> Value {
    serde_json::from_str(&output.succeeded()).unwrap()
}

/// Stores two keys, an id, a conditional write and two schedules, one of them a user's. Returns the JSON of
/// the first key, of the sample with the id, and of the conditional one.
fn store_keyed_state(cluster: &Cluster) -> [Value; 3] {
    let ann = cluster.file("ann");
    for line in [
        "kv put config speed 1",
        "kv put config speed 2",
        "kv put config gone 1",
        "kv delete config gone",
        "kv put config lock me --ttl 1h",
        "pub later x --delay 1h --schedule later",
        "pub never x --delay 1h --schedule cancelled",
        "schedules cancel cancelled",
        "history set orders --dedup 1h",
        &format!("user add ann --publish ticks --out {ann}"),
    ] {
        cluster.run_line(line);
    }
    let tick =
        ["pub", "ticks", "tick", "--cron", "* * * * * *", "--schedule", "tick", "--context", &ann];
    cluster.run(&tick).succeeded();
    ["kv get config speed", "pub orders x --id first", "pub account x --if-last none"]
        .map(|line| cluster.json(&words(line)))
}

/// Checks a rebuilt node, and the report of its rebuild, against what [`store_keyed_state`] returned.
fn check_keyed_state(
    node: &RebuiltNode<'_>,
    report: &Value,
    [key, with_id, conditional]: &[Value; 3],
) {
    assert_eq!([&report["keys"], &report["schedules"]], [2, 2], "{report}");
    let run = |line: &str| node.run(&words(line));
    assert_eq!(parse(run("kv get config speed --json")), *key);
    assert_eq!(run("kv list config").succeeded(), "lock\nspeed\n");
    assert_eq!(run("kv get config gone").status, 2);
    assert_eq!(run("kv put config lock you --if-absent").status, 4);
    run(&format!("kv put config speed 3 --if-revision {}", key["revision"].as_str().unwrap()))
        .succeeded();
    let repeat = parse(run("pub orders x --id first --json"));
    assert_eq!((&repeat["stamp"], &repeat["duplicate"]), (&with_id["stamp"], &json!(true)));
    let stamp = conditional["stamp"].as_str().unwrap();
    run("pub account y --if-last none").exited_with(4, stamp);
    run(&format!("pub account y --if-last {stamp}")).succeeded();
    assert_eq!(run("sub ticks --count 1").succeeded(), "tick\n");
    run("schedules cancel later").succeeded();
}

#[test]
fn keys_ids_conditions_and_schedules_survive_a_backup_even_with_a_purge_pending() {
    for purges in [&[][..], &["$kv/#", "$tidings/#", "orders"]] {
        let cluster = Cluster::start(1);
        let [file, dir] = ["backup", "restored"].map(|name| cluster.file(name));
        let stored = store_keyed_state(&cluster);
        for pattern in purges {
            cluster.run(&["history", "purge", pattern, "--yes"]).succeeded();
        }
        cluster.run(&["backup", &file]).succeeded();
        let report = cluster.json(&["restore", &file, "--dir", &dir]);
        let restored = RebuiltNode::serve(&cluster, &dir, &["--listen", "127.0.0.1:0"]);
        let history =
            restored.run(&words("sub $kv/config/speed --since start --until now")).succeeded();
        assert_eq!(history, if purges.is_empty() { "1\n2\n" } else { "" });
        check_keyed_state(&restored, &report, &stored);
    }
}

#[test]
fn check_counts_keys_and_schedules_and_recover_keeps_them() {
    let mut cluster = Cluster::start(1);
    let dir = cluster.nodes[0].dir.to_str().unwrap().to_owned();
    let stored = store_keyed_state(&cluster);
    cluster.kill(0);
    let checked = cluster.json(&["check", &dir]);
    assert_eq!([&checked["keys"], &checked["schedules"]], [2, 2], "{checked}");
    let report = cluster.json(&["recover", &dir, "--accept-loss"]);
    check_keyed_state(&RebuiltNode::serve(&cluster, &dir, &[]), &report, &stored);
}

#[test]
fn a_ttl_and_a_delay_still_run_out_after_a_restore() {
    let cluster = Cluster::start(1);
    let [file, dir] = ["backup", "restored"].map(|name| cluster.file(name));
    cluster.run_line("kv put locks one me --ttl 5s");
    cluster.run_line("pub reminders once --delay 5s");
    cluster.run(&["backup", &file]).succeeded();
    cluster.run(&["restore", &file, "--dir", &dir]).succeeded();
    let restored = RebuiltNode::serve(&cluster, &dir, &["--listen", "127.0.0.1:0"]);
    wait_for("the key to expire", || restored.run(&words("kv get locks one")).status == 2);
    restored.run(&words("sub reminders --since start --count 1")).succeeded();
    assert_eq!(
        restored.run(&words("sub reminders --since start --until now")).succeeded(),
        "once\n"
    );
}

#[tokio::test]
async fn a_lanes_state_is_backed_up_in_small_parts() {
    const KEYS: usize = 8000;
    let cluster = Cluster::start(1);
    let [file, dir] = ["backup", "restored"].map(|name| cluster.file(name));
    let client = Client::connect(cluster.context()).await.unwrap();
    let bucket = client.bucket("large").unwrap();
    let key = |number: usize| format!("{number:01000}");
    for number in 0..KEYS {
        bucket.put(key(number), number.to_string()).send().await.unwrap();
    }
    client.flush().await.unwrap();
    let (mut backup, mut bytes) = (client.backup(), Vec::new());
    while let Some(part) = backup.next_part().await.unwrap() {
        assert!(part.len() < KEYS * 500, "a part has {} bytes", part.len());
        bytes.extend(part);
    }
    std::fs::write(&file, bytes).unwrap();
    assert_eq!(cluster.json(&["restore", &file, "--dir", &dir])["keys"], KEYS);
    let restored = RebuiltNode::serve(&cluster, &dir, &["--listen", "127.0.0.1:0"]);
    for number in [0, KEYS - 1] {
        assert_eq!(
            restored.run(&["kv", "get", "large", &key(number)]).succeeded().trim(),
            number.to_string()
        );
    }
}

#[test]
fn a_policy_or_a_purge_neither_counts_nor_removes_a_current_key_or_a_schedule() {
    let cluster = Cluster::with_history(1, FAST_MAINTENANCE);
    for line in ["kv put b one 1", "kv put b two 1", "pub t x --delay 1h --schedule s"] {
        cluster.run_line(line);
    }
    cluster.run_line("history set $tidings/# --keep 1ms");
    cluster.run_line("kv put b two 2");
    cluster.run_line("history set $kv/b/one --keep 1ms");
    cluster.run(&words("history set $kv/# --keep 1ms")).exited_with(2, "remove 1 stored samples");
    cluster.run_line("history set $kv/# --keep 1ms --yes");
    wait_for("the old value to go", || !cluster.replay("$kv/b/two", &[]).contains('1'));
    for pattern in ["$kv/#", "$tidings/#", "#"] {
        cluster.run(&["history", "purge", pattern, "--yes"]).succeeded();
    }
    assert_eq!(
        ["one", "two"].map(|key| cluster.json(&["kv", "get", "b", key])["value"]
            .to_string()
            .replace('"', "")),
        ["1", "2"]
    );
    cluster.run_line("schedules cancel s");
}

#[test]
fn dedup_is_set_apart_from_how_long_samples_are_kept() {
    let cluster = Cluster::with_history(1, FAST_MAINTENANCE);
    for line in [
        "history set t/# --last 1",
        "history set t/# --dedup 1h",
        "history set t/brief --dedup 200ms",
    ] {
        cluster.run_line(line);
    }
    let listed = cluster.json(&["history", "list"]);
    let settings = |index: usize| {
        json!([listed[index]["pattern"], listed[index]["last"], listed[index]["dedup"]])
    };
    assert_eq!(
        [settings(0), settings(1)],
        [json!(["t/brief", null, "200ms"]), json!(["t/#", 1, "1h"])]
    );
    let is_duplicate =
        |topic| cluster.json(&["pub", topic, "x", "--id", "one"])["duplicate"] == true;
    assert!(!is_duplicate("t/long") && !is_duplicate("t/brief"));
    wait_for("the id to be forgotten", || !is_duplicate("t/brief"));
    assert!(is_duplicate("t/long"));
    wait_for("the wider policy to trim the topic", || cluster.replay("t/brief", &[]) == "x\n");
    cluster.run_line("history unset t/brief");
    assert_eq!(cluster.json(&["history", "list"]).as_array().unwrap().len(), 1);
    assert_eq!(cluster.run(&words("history set t --dedup 0s")).status, 2);
}

#[test]
fn the_limits_on_keys_ids_and_schedules_are_set_in_the_config_file() {
    let cluster = Cluster::with_config(1, "[limits]\nkeys = 2\nids = 2\nschedules = 1\n");
    for line in ["kv put b 1 x", "kv put b 2 x", "kv put b 2 y", "pub t x --id 1", "pub t x --id 2"]
    {
        cluster.run_line(line);
    }
    cluster.run(&words("kv put b 3 x")).exited_with(4, "limits.keys");
    cluster.run(&words("pub t x --id 3")).exited_with(4, "limits.ids");
    assert_eq!(cluster.replay("t", &[]), "x\nx\n");
    // Each lane has its own count, so one of these names is the second in its lane.
    let mut outputs =
        (0..64).map(|name| cluster.run(&words(&format!("pub t x --delay 1h --schedule {name}"))));
    outputs.find(|output| output.status != 0).unwrap().exited_with(4, "limits.schedules");
}
