//! Giving dead letters back to a shared group or a stage.

use std::collections::BTreeSet;

use serde_json::json;
use tidings_client::{Client, Context, Error, Event, Priority, Timestamp};

use super::{coordinator, member};
use crate::rig::{
    Cluster, FAST_MAINTENANCE, Process, next_event, next_sample, store_numbers, wait_for,
};

/// Publishes the numbers below `count` as jobs, and has the group `g` give up on each.
async fn make_dead_letters(client: &Client, count: u32) {
    let mut jobs = member(client).max_unacked(2048).await.unwrap();
    store_numbers(client, |number| format!("jobs/{}", number % 2), 0..count).await;
    let mut refusals = tokio::task::JoinSet::new();
    for _ in 0..count {
        let sample = next_sample(&mut jobs).await;
        refusals.spawn(async move { sample.give_up("broken").await.unwrap() });
    }
    refusals.join_all().await;
    while client.subscriptions().await.unwrap()[0].dead_letters < count.into() {
        tokio::task::yield_now().await;
    }
    jobs.close().await.unwrap();
}

/// Acknowledges all that the group `g` has, and returns the numbers. The group's home lane has both the
/// copies and the marker that is published here, so nothing comes after the marker.
async fn drain(client: &Client) -> Vec<u32> {
    let mut jobs = member(client).max_unacked(2048).await.unwrap();
    let home = tidings_protocol::wire::home_lane("g", 6);
    for topic in (0..).map(|number| format!("jobs/marker{number}")) {
        let marker = client.publish(topic).id(format!("{:?}", std::time::Instant::now()));
        if marker.await.unwrap().unwrap().lane() == home {
            break;
        }
    }
    let mut numbers = Vec::new();
    loop {
        let Some(Event::Sample(sample)) = next_event(&mut jobs).await else { continue };
        sample.send_ack().unwrap();
        if !sample.topic().starts_with("jobs/marker") {
            numbers.push(sample.json().unwrap());
        } else if sample.stamp().unwrap().lane() == home {
            jobs.close().await.unwrap();
            return numbers;
        }
    }
}

#[tokio::test]
async fn a_dead_letter_comes_back_as_it_was_to_its_group_alone_and_can_die_again() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let mut jobs = member(&client).filter("site = 'leeds'").await.unwrap();
    let mut other = client.subscribe("#").group("other").await.unwrap();
    let publish =
        || client.publish("jobs/a").attribute("site", "leeds").priority(Priority::HIGHEST);
    publish().payload("work").await.unwrap();
    let original = next_sample(&mut jobs).await;
    original.give_up("broken").await.unwrap();
    for _ in 0..2 {
        assert_eq!(client.redrive("g", None).await.unwrap().count, 1);
        assert_eq!(client.redrive("g", None).await.unwrap().count, 0);
        let again = next_sample(&mut jobs).await;
        assert_eq!(
            (again.topic(), again.payload(), again.attributes(), again.priority(), again.attempt()),
            ("jobs/a", &b"work"[..], original.attributes(), Priority::HIGHEST, Some(1))
        );
        again.give_up("still broken").await.unwrap();
    }
    publish().payload("last").await.unwrap();
    for payload in [b"work", b"last"] {
        assert_eq!(next_sample(&mut other).await.payload(), payload);
    }
    assert_eq!(cluster.replay("#", &[]), "work\nlast\n");
    let shown = cluster.json(&["subscriptions", "show", "g"]);
    assert_eq!([&shown["dead_letters"], &shown["redriven"]], [3, 2]);
}

#[tokio::test]
async fn a_filter_leaves_the_other_dead_letters_for_a_later_redrive() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    make_dead_letters(&client, 6).await;
    // A sample that somebody else publishes there is no dead letter of the group's.
    client.publish("$dead/g").payload("9").attribute("tidings-topic", "jobs/1").await.unwrap();
    let odd = ["subscriptions", "redrive", "g", "--filter", "`tidings-topic` = 'jobs/1'"];
    assert_eq!(cluster.json(&odd), json!({"count": 3, "removed": 0, "out_of_scope": 0}));
    assert_eq!(cluster.json(&odd)["count"], 0);
    assert_eq!(drain(&client).await, [1, 3, 5]);
    cluster.run(&["subscriptions", "redrive", "g"]).exited_with(0, r#"given back to "g": 3"#);
    assert_eq!(drain(&client).await, [0, 2, 4]);

    // The samples are read again after a seek, and their copies are not.
    client.seek_since("g", Timestamp::START).await.unwrap();
    let mut replayed = member(&client).await.unwrap();
    let mut originals =
        client.subscribe("jobs/+").since(Timestamp::START).until_now().await.unwrap();
    let mut stamps = BTreeSet::new();
    while let Some(Event::Sample(sample)) = next_event(&mut originals).await {
        stamps.insert(sample.stamp());
    }
    while !stamps.is_empty() {
        let sample = next_sample(&mut replayed).await;
        assert!(stamps.remove(&sample.stamp()), "a copy came again");
        sample.send_ack().unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_redrives_give_each_dead_letter_once_while_nodes_are_killed() {
    const COUNT: u32 = 6000;
    let mut cluster = Cluster::start(3);
    let client = cluster.client().await;
    make_dead_letters(&client, COUNT).await;
    let leader = coordinator(&cluster);
    let mut copies = client.subscribe("$tidings/redrive/#").await.unwrap();
    let mut redrives = tokio::task::JoinSet::new();
    for filter in [Some("`tidings-topic` = 'jobs/1'"), None, None] {
        let client = cluster.client().await;
        redrives.spawn(async move { client.redrive("g", filter).await.unwrap().count });
    }
    next_sample(&mut copies).await;
    cluster.kill(leader);
    cluster.restart(leader);
    cluster.kill_all();
    cluster.restart_all();
    assert_eq!(redrives.join_all().await.iter().sum::<u64>(), u64::from(COUNT));
    cluster.await_health();
    assert_eq!(client.redrive("g", None).await.unwrap().count, 0);
    let mut numbers = drain(&client).await;
    numbers.sort_unstable();
    assert!(numbers.iter().copied().eq(0..COUNT), "{} came", numbers.len());
}

#[tokio::test]
async fn dead_letters_that_are_gone_or_out_of_scope_are_reported() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    make_dead_letters(&client, 3).await;
    client.purge("$dead/g", None).await.unwrap();
    let mut jobs = member(&client).await.unwrap();
    for topic in ["jobs/kept", "jobs/dropped"] {
        client.publish(topic).await.unwrap();
        next_sample(&mut jobs).await.give_up("broken").await.unwrap();
    }
    let mut narrower = client.subscribe("jobs/kept").group("g").update().await.unwrap();
    let output = cluster.run(&["subscriptions", "redrive", "g", "--json"]);
    assert!(output.stderr.contains("removed before any redrive: 3"), "{output:?}");
    let report: serde_json::Value = serde_json::from_str(&output.succeeded()).unwrap();
    assert_eq!(report, json!({"count": 1, "removed": 3, "out_of_scope": 1}));
    assert_eq!(next_sample(&mut narrower).await.topic(), "jobs/kept");
}

#[tokio::test]
async fn copies_outlast_their_policy_until_the_group_has_them() {
    let cluster = Cluster::with_history(1, FAST_MAINTENANCE);
    let client = cluster.client().await;
    make_dead_letters(&client, 2).await;
    assert_eq!(client.redrive("g", None).await.unwrap().count, 2);
    for pattern in ["$tidings/#", "$dead/#"] {
        cluster.run(&["history", "set", pattern, "--until-acked", "--yes"]).succeeded();
    }
    wait_for("the dead letters to be trimmed", || cluster.replay("$dead/g", &[]).is_empty());
    // The copies were stored later, and are of an age to be trimmed once this sample is.
    cluster.run_line("pub $dead/later x");
    wait_for("a later sample to be trimmed", || cluster.replay("$dead/later", &[]).is_empty());
    let mut jobs = member(&client).await.unwrap();
    for number in 0..2 {
        assert_eq!(next_sample(&mut jobs).await.json(), Ok(number));
    }
    // Trimming the topics of copies is no gap for a group that reads from the start.
    let mut late = client.subscribe("jobs/+").group("late").since(Timestamp::START).await.unwrap();
    assert_eq!(next_sample(&mut late).await.attempt(), Some(1));
}

#[tokio::test]
async fn a_stage_of_a_restricted_user_gets_its_dead_letters_back_once_it_is_mended() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let context = cluster.file("ann.toml");
    let rights = "--subscribe in/# --publish out --publish $dead/g";
    cluster.run_line(&format!("user add ann {rights} --out {context}"));
    let start = |script: &str| {
        let flags = ["--in", "in/#", "--out", "out", "--since", "start", "--max-attempts", "1"];
        let arguments = [&["run", "g"], &flags[..], &["--", "/bin/sh", "-c", script]].concat();
        let mut command = cluster.command(&arguments);
        command.env("TIDINGS_CONTEXT", &context);
        Process::start(command)
    };
    let broken = start("while read n; do [ $n = 2 ] && exit 1; echo $n; done");
    cluster.publish("in/a", "1\n2\n3", &[]);
    assert_eq!(cluster.run_line("sub $dead/g --since start --count 1 --timeout 60s"), "2\n");
    assert_eq!(cluster.run_line("sub out --since start --count 2 --timeout 60s"), "1\n3\n");
    drop(broken);

    let ann = Client::connect(Context::from_file(&context).unwrap()).await.unwrap();
    assert!(matches!(ann.redrive("g", None).await, Err(Error::Denied(_))));
    for count in [1, 0] {
        assert_eq!(client.redrive("g", None).await.unwrap().count, count);
    }
    let _mended = start("while read n; do echo mended $n; done");
    let outputs = cluster.run_line("sub out --since start --count 3 --timeout 60s");
    assert_eq!(outputs, "1\n3\nmended 2\n");
    assert_eq!(cluster.replay("in/#", &[]), "1\n2\n3\n");
    let shown = cluster.json(&["subscriptions", "show", "g"]);
    assert_eq!([&shown["dead_letters"], &shown["redriven"]], [1, 1]);
}

#[test]
fn a_redrive_that_cannot_apply_is_refused_with_the_reason() {
    let cluster = Cluster::start(1);
    cluster.run_line("sub a --durable d --count 0");
    cluster.run_line("sub a --group lossy --reliability best-effort --count 0");
    for (arguments, status, cause) in [
        ("nobody", 2, "there is no durable subscription or group"),
        ("d", 4, "only shared groups and stages"),
        ("lossy", 4, "makes no dead letters"),
        ("lossy --filter a>", 2, "bad filter"),
    ] {
        let line = format!("subscriptions redrive {arguments}");
        cluster.run(&Vec::from_iter(line.split(' '))).exited_with(status, cause);
    }
}
