//! `tidings kv`: buckets of keys, with conditions, TTLs and watches.

use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use super::{
    add_user, cluster_with_clock, feed, json, json_lines, jump_ahead, restart_everything, run,
    spawn, time_of,
};
use crate::rig::{Cluster, FAST_MAINTENANCE, Process, wait_for};

/// Runs `kv put` with these arguments, and returns the revision that it prints.
#[track_caller]
fn put(cluster: &Cluster, arguments: &str) -> String {
    run(cluster, &format!("kv put {arguments}")).succeeded().trim_end().to_owned()
}

#[test]
fn every_broker_reads_the_last_write_across_failover_and_restarts() {
    let mut cluster = Cluster::start(3);
    run(&cluster, "kv get config pump/speed").exited_with(2, "no key \"pump/speed\"");
    for (value, writer, reader) in [("-1", 1, 2), ("2", 2, 3), ("3", 3, 1)] {
        let revision = put(&cluster, &format!("config pump/speed {value} --broker n{writer}"));
        assert_eq!(
            json(&cluster, &format!("kv get config pump/speed --broker n{reader}")),
            json!({ "key": "pump/speed", "value": value, "revision": revision })
        );
    }
    put(&cluster, "config gone .");
    cluster.kill(0);
    put(&cluster, "config pump/speed 4");
    run(&cluster, "kv delete config gone").exited_with(0, "deleted");
    cluster.restart(0);
    assert_eq!(cluster.run_line("kv get config pump/speed --broker n1"), "4\n");
    restart_everything(&mut cluster);
    assert_eq!(cluster.run_line("kv list config"), "pump/speed\n");
    run(&cluster, "kv delete config gone").exited_with(0, "nothing was deleted");
}

#[test]
fn a_write_under_a_stale_revision_exits_4_and_names_the_present_one() {
    let cluster = Cluster::start(1);
    let first = put(&cluster, "b k one --if-absent");
    run(&cluster, "kv put b k two --if-absent").exited_with(4, &first);
    let second = put(&cluster, &format!("b k two --if-revision {first}"));
    let stale = run(&cluster, &format!("kv put b k three --if-revision {first} --json"));
    assert_eq!(serde_json::from_str::<Value>(&stale.stdout).unwrap()["current"], second);
    stale.exited_with(4, &second);
    run(&cluster, &format!("kv delete b k --if-revision {first}")).exited_with(4, &second);
    assert_eq!(cluster.run_line("kv get b k"), "two\n");
    cluster.run_line(&format!("kv delete b k --if-revision {second}"));
    run(&cluster, &format!("kv put b k four --if-revision {second}")).exited_with(4, "\"k\"");
    let once = "b k five --if-absent --id five";
    assert_eq!(put(&cluster, once), put(&cluster, once));
}

#[test]
fn a_value_may_be_empty_or_binary_and_come_from_a_file_or_standard_input() {
    let cluster = Cluster::with_config(1, "[limits]\npayload-bytes = '1 KiB'\n");
    put(&cluster, "b empty ''");
    assert_eq!(json(&cluster, "kv get b empty")["value"], "");
    assert_eq!(json(&cluster, "kv watch b empty --count 1")["event"], "put");
    feed(&cluster, "kv put b binary", b"\xff\0").succeeded();
    assert_eq!(json(&cluster, "kv get b binary")["value_base64"], "/wA=");
    std::fs::write(cluster.file("value"), "é\x1b[2J\r\n").unwrap();
    put(&cluster, &format!("b 'schlüssel 1' --file {}", cluster.file("value")));
    assert_eq!(run(&cluster, "kv get b 'schlüssel 1' --raw").succeeded(), "é\x1b[2J\r\n");
    run(&cluster, "kv put b big --file /dev/zero").exited_with(4, "limits.payload-bytes");
    run(&cluster, "kv put b brief . --ttl 0s").exited_with(2, "above zero");
    assert_eq!(cluster.run_line("kv list b"), "binary\nempty\nschlüssel 1\n");
}

#[test]
fn keys_and_values_are_escaped_on_a_terminal() {
    let cluster = Cluster::start(1);
    put(&cluster, "b a\u{202e}z '\x1b[2J\u{9b}'");
    for line in ["get b a\u{202e}z", "list b", "list b --json", "watch b --count 1"] {
        // `script` runs the command with a pseudo-terminal as its output.
        let mut script = Command::new("script");
        let command = format!("'{}' kv {line}", env!("CARGO_BIN_EXE_tidings"));
        script.args(["-qec", &command, "/dev/null"]);
        script.env("TIDINGS_CONTEXT", cluster.file("context.toml"));
        let shown = Process::start(script).wait().succeeded();
        assert!(shown.contains("\\u{") && shown.is_ascii() && !shown.contains('\x1b'), "{shown:?}");
    }
}

#[test]
fn a_list_has_the_matching_keys_of_one_bucket_in_order() {
    let cluster = Cluster::start(1);
    let revision = put(&cluster, "b pump/1/speed 40");
    for arguments in ["b valve .", "b pump/2/speed .", "b pump/1/mode .", "b2 pump/3/speed ."] {
        put(&cluster, arguments);
    }
    assert_eq!(cluster.run_line("kv list b"), "pump/1/mode\npump/1/speed\npump/2/speed\nvalve\n");
    assert_eq!(cluster.run_line("kv list b pump/+/speed"), "pump/1/speed\npump/2/speed\n");
    assert_eq!(
        json_lines(&cluster, "kv list b pump/1/#")[1..],
        [json!({ "key": "pump/1/speed", "value": "40", "revision": revision })]
    );
    assert_eq!(cluster.run_line("kv list unused"), "");
}

#[test]
fn a_watcher_gets_present_values_and_then_puts_deletions_and_expiries() {
    let cluster = Cluster::start(1);
    put(&cluster, "b old replaced");
    put(&cluster, "b old 1");
    put(&cluster, "b removed .");
    cluster.run_line("kv delete b removed");
    let watch = |flags: &str| {
        spawn(&cluster, &format!("kv watch b --timeout 60s {flags}")).wait_for_stderr("watching")
    };
    let all = watch("--count 5");
    let filtered = watch("--changes-only --filter 'n > 4' --count 3 --json");
    put(&cluster, "b old 2 -a n=2");
    cluster.run_line("kv delete b old");
    let revision = put(&cluster, r#"b lock '{"n":5}' --ttl 200ms"#);
    assert_eq!(
        all.wait().succeeded(),
        "put old 1\nput old 2\ndeleted old\nput lock {\"n\":5}\nexpired lock\n"
    );
    let output = filtered.wait().succeeded();
    let events = Vec::from_iter(output.lines().map(|line| line.parse::<Value>().unwrap()));
    let kinds = Vec::from_iter(events.iter().map(|event| &event["event"]));
    assert_eq!(kinds, ["deleted", "put", "expired"]);
    assert_eq!(events[1]["revision"], revision);
    assert!(time_of(&events[2]["revision"]) >= time_of(&events[1]["expires"]));
    run(&cluster, "kv watch b --timeout 1s").exited_with(3, "");
}

#[test]
fn a_lock_is_held_through_a_restart_until_its_ttl_ends() {
    let mut cluster = cluster_with_clock("");
    let held = put(&cluster, "locks job ann --if-absent --ttl 10m");
    jump_ahead(&mut cluster, Duration::from_secs(5 * 60));
    run(&cluster, "kv put locks job bob --if-absent").exited_with(4, &held);
    jump_ahead(&mut cluster, Duration::from_secs(11 * 60));
    wait_for("the lock to expire", || run(&cluster, "kv get locks job").status == 2);
    put(&cluster, "locks job bob --if-absent");
}

#[test]
fn only_keyed_writes_publish_under_kv_and_anyone_may_subscribe_there() {
    let cluster = Cluster::start(1);
    let revision = put(&cluster, "b k kept");
    for flags in
        ["", "--retain", "--id 1", "--delay 1ms", "--lines --atomic", "--reliability best-effort"]
    {
        run(&cluster, &format!("pub $kv/b/k forged {flags}")).exited_with(2, "tidings kv put");
    }
    let sample = json(&cluster, "sub $kv/b/# --retained --until now");
    assert_eq!([&sample["payload"], &sample["stamp"]], ["kept", &revision]);
}

#[test]
fn the_rights_on_a_keys_topic_apply_to_the_key() {
    let cluster = Cluster::start(1);
    let ann = add_user(&cluster, "ann", "--publish $kv/b/own/# --subscribe $kv/b/own/#");
    put(&cluster, "b another secret");
    put(&cluster, &format!("b own/k mine {ann}"));
    for line in ["kv put b another x", "kv delete b another", "kv get b another", "kv list c"] {
        run(&cluster, &format!("{line} {ann}")).exited_with(4, "may not");
    }
    assert_eq!(run(&cluster, &format!("kv list b {ann}")).succeeded(), "own/k\n");
    assert_eq!(
        run(&cluster, &format!("kv watch b --count 1 {ann}")).succeeded(),
        "put own/k mine\n"
    );
}

#[test]
fn at_the_limit_on_keys_a_new_key_is_refused_and_the_others_stay() {
    let cluster = Cluster::with_config(1, "[limits]\nkeys = 2\n");
    put(&cluster, "b one .");
    put(&cluster, "b two .");
    run(&cluster, "kv put b three .").exited_with(4, "limits.keys");
    put(&cluster, "b two replaced");
    assert_eq!(cluster.run_line("kv list b"), "one\ntwo\n");
    cluster.run_line("kv delete b one");
    put(&cluster, "b three .");
}

#[test]
fn a_value_outlives_the_history_of_its_key() {
    let mut cluster = Cluster::with_history(1, FAST_MAINTENANCE);
    put(&cluster, "b k old");
    let revision = put(&cluster, "b k new");
    cluster.run_line("history set $kv/# --keep 1s --yes");
    wait_for("the old value to go", || !cluster.replay("$kv/#", &[]).contains("old"));
    restart_everything(&mut cluster);
    assert_eq!(
        json(&cluster, "kv get b k"),
        json!({ "key": "k", "value": "new", "revision": revision })
    );
}
