//! `tidings explain`

use serde_json::Value;

use crate::rig::{BRISK, Cluster, wait_for};

fn stamp_of(cluster: &Cluster, line: &str) -> String {
    let stored = cluster.json(&Vec::from_iter(["pub"].into_iter().chain(line.split(' '))));
    stored["stamp"].as_str().unwrap().to_owned()
}

fn explain(cluster: &Cluster, line: &str) -> Value {
    cluster.json(&Vec::from_iter(["explain"].into_iter().chain(line.split(' '))))
}

#[test]
fn each_verdict_is_given_for_a_durable_subscription() {
    let cluster = Cluster::with_history(3, BRISK);
    let ann = cluster.file("ann.toml");
    cluster.order(&format!("user add ann --subscribe a/# --out {ann}"));
    cluster.order("user deny ann --subscribe a/secret");
    let read = || {
        cluster
            .run(&[
                "sub",
                "a/#",
                "--filter",
                "n > 0 AND n < 5",
                "--durable",
                "d",
                "--until",
                "now",
                "--context",
                &ann,
            ])
            .succeeded()
    };
    read();
    let acknowledged = stamp_of(&cluster, "a/x done -a n=1");
    assert_eq!(read(), "done\n");
    let cases = [
        (acknowledged, "acknowledged"),
        (stamp_of(&cluster, "a/x . -a n=1"), "pending"),
        (stamp_of(&cluster, "b . -a n=1"), "no-pattern-matched"),
        (stamp_of(&cluster, "a/x . -a n=7"), "filtered-out"),
        (stamp_of(&cluster, "a/secret . -a n=1"), "denied"),
        (stamp_of(&cluster, "a/x . -a n=1 --lifespan 2s"), "expired"),
        (stamp_of(&cluster, "a/purged . -a n=1"), "evicted"),
    ];
    let of = |stamp: &str| explain(&cluster, &format!("{stamp} --subscription d"))[0].take();
    assert_eq!(of("2026-01-01T00:00:00Z@0")["verdict"], "never-stored");
    cluster.order("history purge a/purged --yes");
    wait_for("expiry and the purge", || {
        cases[5..].iter().all(|(stamp, _)| of(stamp)["verdict"] != "pending")
    });
    for (stamp, verdict) in &cases {
        assert_eq!(of(stamp)["verdict"], *verdict, "{}", of(stamp));
    }
    assert_eq!(of(&cases[3].0)["term"], "n < 5");
    assert!(
        cluster
            .order(&format!("explain {} --subscription d", cases[3].0))
            .contains("filtered out: n < 5 is false")
    );

    let by_topic = explain(&cluster, "--topic a/x --since start --count 3 --subscription d");
    let verdicts = Vec::from_iter(by_topic.as_array().unwrap().iter().map(|one| &one["verdict"]));
    assert_eq!(verdicts, ["acknowledged", "pending", "filtered-out"]);
    assert_eq!(
        explain(&cluster, "--topic a/none --since start --subscription d")[0]["verdict"],
        "never-stored"
    );
    cluster.run(&["explain", &cases[0].0, "--subscription", "nope"]).failed(2, "no durable");
}

#[test]
fn a_plain_subscriber_on_another_broker_is_explained_by_its_id() {
    let cluster = Cluster::start(3);
    let earlier = stamp_of(&cluster, "t early");
    let mut reader = cluster.spawn(&["sub", "t", "--broker", "n3"]);
    let said = reader.line_with("subscribed");
    let id = said.rsplit_once("client ").unwrap().1.trim_end_matches(')');
    let verdict =
        |stamp: &str| explain(&cluster, &format!("{stamp} --client {id}"))[0]["verdict"].take();
    let (wanted, other) = (stamp_of(&cluster, "t x"), stamp_of(&cluster, "u x"));
    wait_for("an acknowledgement", || verdict(&wanted) == "acknowledged");
    assert_eq!([verdict(&other), verdict(&earlier)], ["no-pattern-matched"; 2]);

    reader.signal(rustix::process::Signal::STOP);
    assert_eq!(verdict(&stamp_of(&cluster, "t x")), "pending");
    cluster.run(&["explain", &wanted, "--client", "nobody"]).failed(2, "no client");
}

#[test]
fn a_dead_letter_is_no_success_and_a_change_of_rights_is_owned_up_to() {
    let cluster = crate::access::with_secrets();
    let of =
        |line: &str| explain(&cluster, &format!("--topic a/secret --since start {line}"))[0].take();
    wait_for("the dead letter", || of("--subscription all")["verdict"] == "evicted");
    let ann = cluster.file("ann.toml");
    cluster.order(&format!("user certificate ann --out {ann}"));
    cluster.order(&format!("sub a/# --durable own --since start --until now --context {ann}"));
    cluster.order("user unset ann --subscribe a/secret");
    assert!(
        of("--subscription own")["reason"].as_str().unwrap().contains("rights were different then")
    );
}
