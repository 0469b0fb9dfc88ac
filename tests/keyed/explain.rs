//! `tidings explain` of schedules, keys, retries, redrives and scoped rights.

use std::time::Duration;

use serde_json::Value;

use super::{
    add_user, cluster_with_clock, first_sample, json, jump_ahead, run, spawn, text, time_of,
};
use crate::rig::{Cluster, wait_for};

/// The explanation of one stamp for the durable subscription or group `name`.
#[track_caller]
fn explain(cluster: &Cluster, stamp: &str, name: &str) -> Value {
    json(cluster, &format!("explain {stamp} --subscription {name}"))[0].take()
}

#[track_caller]
fn assert_says(explanation: &Value, verdict: &str, words: &str) {
    let has_words = text(&explanation["reason"]).contains(words);
    assert!(explanation["verdict"] == verdict && has_words, "{explanation}");
}

#[test]
fn a_schedule_is_explained_while_it_is_pending_and_once_it_has_fired_or_was_denied() {
    let mut cluster = cluster_with_clock("");
    cluster.run_line("sub t/# --durable d --until now");
    let ann = add_user(&cluster, "ann", "--publish t/denied");
    let made = json(&cluster, "pub t/fired . --delay 5m --schedule mine");
    cluster.run_line(&format!("pub t/denied . --delay 5m --schedule anns {ann}"));
    cluster.run_line("user unset ann --publish t/denied");
    let of_topic = |cluster: &Cluster, topic: &str| {
        let all = json(cluster, &format!("explain --topic {topic} --since start --subscription d"));
        assert_eq!(all.as_array().unwrap().len(), 1, "{all}");
        all[0].clone()
    };
    let pending = of_topic(&cluster, "t/fired");
    assert_says(&pending, "scheduled", text(&made["due"]));
    assert!(pending["schedule"] == "mine" && pending["due"] == made["due"], "{pending}");
    assert_eq!(of_topic(&cluster, "$tidings/#")["verdict"], "never-stored");

    jump_ahead(&mut cluster, Duration::from_secs(6 * 60));
    first_sample(&cluster, "t/fired");
    let letter = first_sample(&cluster, "$dead/$schedules");
    let letter = text(&letter["stamp"]);
    assert_says(&of_topic(&cluster, "t/fired"), "pending", "comes from the schedule \"mine\"");
    let denied = of_topic(&cluster, "t/denied");
    assert_says(&denied, "denied", "may not publish");
    assert_says(&denied, "denied", letter);
    assert_says(&explain(&cluster, letter, "d"), "no-pattern-matched", "not on \"t/denied\"");
}

#[test]
fn a_put_is_explained_with_what_has_become_of_its_key() {
    let cluster = Cluster::start(1);
    cluster.run_line("sub $kv/b/# --durable d --until now");
    let write = |line: &str| text(&json(&cluster, &format!("kv {line}"))["revision"]).to_owned();
    let cases = [
        (write("put b k one"), "it was replaced at revision"),
        (write("put b k two"), "it was deleted at revision"),
        (write("delete b k"), "records that the key \"k\" was deleted"),
        (write("put b k three"), "present value of the key \"k\""),
        (write("put b lock . --ttl 1ms"), "it expired at revision"),
    ];
    cluster.run_line("sub $kv/b/lock --since start --count 2 --timeout 60s");
    let by_topic = json(&cluster, "explain --topic $kv/b/# --since start --subscription d");
    for (index, (revision, words)) in cases.iter().enumerate() {
        assert_says(&explain(&cluster, revision, "d"), "pending", words);
        assert_says(&by_topic[index], "pending", words);
    }
    assert_says(&by_topic[5], "pending", "records that the key \"lock\" expired");
}

#[test]
fn a_sample_that_waits_for_a_retry_is_explained_with_its_attempts_and_due_time() {
    let cluster = Cluster::start(1);
    let stamp = json(&cluster, "pub jobs .")["stamp"].take();
    let _worker =
        spawn(&cluster, "sub jobs --group g --since start --backoff 0,1h --exec 'exit 1'")
            .wait_for_stderr("subscribed");
    wait_for("two failures", || explain(&cluster, text(&stamp), "g")["attempts"] == 2);
    let waiting = explain(&cluster, text(&stamp), "g");
    assert_says(&waiting, "pending", "2 attempts have failed, and the group waits to retry it at");
    assert!((time_of(&waiting["due"]) - time_of(&stamp)).as_secs() >= 3600, "{waiting}");
}

#[test]
fn a_redriven_sample_is_followed_to_its_copy() {
    let cluster = Cluster::start(1);
    cluster.run_line("sub jobs --durable other --until now");
    let [original, left] =
        [1, 2].map(|n| json(&cluster, &format!("pub jobs . -a n={n}"))["stamp"].take());
    let (original, left) = (text(&original), text(&left));
    let member = "sub jobs --group g --since start --max-attempts 1";
    let mut failing = spawn(&cluster, &format!("{member} --exec 'exit 1'"));
    cluster.run_line("sub $dead/g --since start --count 2 --timeout 60s");
    failing.signal(rustix::process::Signal::TERM);
    failing.child.wait().unwrap();
    assert_says(&explain(&cluster, original, "g"), "evicted", "gave up");

    run(&cluster, "subscriptions redrive g --filter 'n = 1'").succeeded();
    assert_says(&explain(&cluster, original, "g"), "pending", "It was redriven as");
    assert!(!text(&explain(&cluster, left, "g")["reason"]).contains("redriven"));
    let copy = json(&cluster, &format!("{member} --count 1 --timeout 60s"))["stamp"].take();
    let copy = text(&copy);
    wait_for("the acknowledgement", || explain(&cluster, copy, "g")["verdict"] == "acknowledged");
    assert_says(&explain(&cluster, original, "g"), "acknowledged", copy);
    assert_eq!(explain(&cluster, copy, "g")["topic"], "jobs");
    assert_says(&explain(&cluster, copy, "other"), "no-pattern-matched", "redriven to \"g\" alone");
}

#[test]
fn a_scoped_token_is_explained_by_its_own_rights() {
    let cluster = Cluster::start(1);
    cluster.run_line("user add ann --subscribe t/#");
    let token = cluster.run_line("user token ann --subscribe t/open");
    let mut context: toml::Table =
        std::fs::read_to_string(cluster.file("context.toml")).unwrap().parse().unwrap();
    context["credential"].as_table_mut().unwrap().retain(|field, _| field == "authority");
    context.insert("token".into(), token.trim().into());
    let file = cluster.file("token.toml");
    std::fs::write(&file, context.to_string()).unwrap();

    let mut reader = spawn(&cluster, &format!("sub t/# --durable d --context {file}"));
    let said = reader.next_stderr_line_with("subscribed");
    let id = said.rsplit_once("client ").unwrap().1.trim_end_matches(')');
    let stamp = json(&cluster, "pub t/secret .")["stamp"].take();
    let connected = json(&cluster, &format!("explain {} --client {id}", text(&stamp)));
    assert_says(&connected[0], "denied", "this token of the user \"ann\" may not read it");
    let by_name = explain(&cluster, text(&stamp), "d");
    assert!(text(&by_name["reason"]).contains("has a scoped token"), "{by_name}");
}
