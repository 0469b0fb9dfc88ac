//! What publishers, subscribers and the operator tell each other: offers, rules, names and replies.

use std::time::Duration;

use serde_json::{Value, json};
use tidings_client::{Client, Error, Event, Order, Reliability, Shortfall, SkipReason};

use crate::rig::{Cluster, PATIENCE, next_event, next_sample};

async fn shortfall(event: impl Future<Output = Option<Event>>) -> Shortfall {
    match tokio::time::timeout(PATIENCE, event).await.unwrap() {
        Some(Event::Mismatch(mismatch)) => mismatch.shortfall,
        other => panic!("expected a mismatch, not {other:?}"),
    }
}

#[tokio::test]
async fn both_ends_learn_why_a_strict_subscription_withholds_a_sample() {
    let cluster = Cluster::start(3);
    let (publisher, subscriber) = (cluster.client_of(0).await, cluster.client_of(1).await);
    let mut strict = subscriber.subscribe("n").order(Order::Total).strict().await.unwrap();
    publisher.publish("n").payload("weak").order(Order::Publisher).await.unwrap();
    let due = Shortfall::Order { requested: Order::Total, offered: Order::Publisher };
    assert_eq!(shortfall(publisher.next_event()).await, due);
    assert_eq!(shortfall(next_event(&mut strict)).await, due);
    let count = next_event(&mut strict).await;
    assert!(matches!(count, Some(Event::Skipped { reason: SkipReason::Withheld, count: 1, .. })));
    publisher.publish("n").payload("strong").await.unwrap();
    assert_eq!(next_sample(&mut strict).await.payload(), b"strong");
}

#[tokio::test]
async fn an_advertisement_shows_a_mismatch_before_any_sample_whichever_comes_first() {
    let mut cluster = Cluster::start(3);
    let (publisher, subscriber) = (cluster.client_of(0).await, cluster.client_of(1).await);
    let (deadline, period) = (Duration::from_secs(1), Duration::from_secs(5));
    let mut earlier = subscriber.subscribe("a/b").deadline(deadline).await.unwrap();
    let offer = publisher.advertise("a/+").period(period).reliability(Reliability::AtLeastOnce);
    let _advertisement = offer.await.unwrap();
    let due = Shortfall::Deadline { deadline, period: Some(period) };
    assert_eq!(shortfall(publisher.next_event()).await, due);
    assert_eq!(shortfall(next_event(&mut earlier)).await, due);
    drop(earlier);

    cluster.kill(0);
    let (requested, offered) = (Reliability::ExactlyOnce, Reliability::AtLeastOnce);
    let mut later = subscriber.subscribe("#").reliability(requested).await.unwrap();
    let due = Shortfall::Reliability { requested, offered };
    assert_eq!(shortfall(next_event(&mut later)).await, due);
    assert_eq!(shortfall(publisher.next_event()).await, due);
}

#[test]
fn pub_and_sub_both_report_a_mismatch() {
    let cluster = Cluster::start(1);
    let subscriber = cluster.spawn(&["sub", "t", "--order", "total", "--count", "1", "--json"]);
    let subscriber = subscriber.once_it_says("order total");
    cluster.run(&["pub", "t", "x", "--order", "none"]).failed(0, "requests order total");
    let output = subscriber.end().succeeded();
    let lines: Vec<Value> =
        output.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!([&lines[0]["property"], &lines[1]["order"]], ["order", "none"]);
    cluster
        .run(&["sub", "t", "--order", "total", "--min-interval", "1s"])
        .failed(4, "min-interval");
}

#[test]
fn a_rule_changes_what_a_publisher_offers_until_it_is_unset_and_outlasts_a_restart() {
    let mut cluster = Cluster::start(1);
    let set = ["qos", "set", "alarms/#", "--reliability", "exactly-once", "--priority", "9"];
    cluster.run(&set).succeeded();
    cluster.kill(0);
    cluster.restart(0);
    cluster.await_health();
    let rules: Value =
        serde_json::from_str(&cluster.run(&["qos", "list", "--json"]).succeeded()).unwrap();
    assert_eq!([&rules[0]["pattern"], &rules[0]["priority"]], [&json!("alarms/#"), &json!(9)]);

    let publish = |topic, text| cluster.run(&["pub", topic, text, "--reliability", "best-effort"]);
    publish("alarms/fire", "ruled").succeeded();
    publish("other", "not matched").succeeded();
    cluster.run(&["qos", "unset", "alarms/#"]).succeeded();
    publish("alarms/fire", "no rule").succeeded();
    assert_eq!(cluster.replay("#", &[]), "ruled\n");
    assert_eq!(cluster.replay("#", &["--filter", "$priority = 9"]), "ruled\n");
    cluster.run(&["qos", "unset", "alarms/#"]).failed(2, "no rule");
    cluster.run(&["qos", "set", "#", "--lifespan", "0s"]).failed(2, "above zero");
    cluster.run(&["qos", "set", "#", "--reliability", "best-effort"]).succeeded();
    cluster.run(&["pub", "t", "x"]).failed(0, "sets reliability best-effort\n1 sent");
}

#[test]
fn a_script_that_retries_under_a_name_stores_each_line_once() {
    let mut cluster = Cluster::start(3);
    let publish = |cluster: &Cluster, first, lines: &str| {
        let arguments = ["pub", "t", "--lines", "--publisher", "loader", "--sequence", first];
        cluster.spawn(&arguments).feed(lines.as_bytes()).end()
    };
    publish(&cluster, "1", "a\nb\n").succeeded();
    cluster.kill(0);
    publish(&cluster, "1", "a\nb\nc\n").failed(0, "1 stored, 2 skipped");
    publish(&cluster, "9", "z\n").failed(4, "next sequence number is 4");
    cluster.run(&["qos", "set", "t", "--priority", "7"]).succeeded();
    cluster.restart(0);
    cluster.await_health();
    publish(&cluster, "1", "a\n").failed(4, "a QoS rule moves");
    assert_eq!(cluster.replay("t", &[]), "a\nb\nc\n");
}

#[tokio::test]
async fn a_newer_holder_of_a_name_fences_the_older_and_keeps_its_identity() {
    let cluster = Cluster::start(3);
    let mut subscription = cluster.client().await.subscribe("n").await.unwrap();
    let (mut holders, mut identities) = (Vec::new(), Vec::new());
    for _ in 0..2 {
        let holder = Client::connect(cluster.context()).publisher("name").await.unwrap();
        for reliability in [Reliability::ExactlyOnce, Reliability::BestEffort] {
            holder.publish("n").reliability(reliability).await.unwrap();
            identities.push(next_sample(&mut subscription).await.publisher());
        }
        holders.push(holder);
    }
    assert_eq!(identities, [identities[0]; 4]);
    let refused = holders[0].publish("n").await;
    assert!(matches!(refused, Err(Error::Refused(why)) if why.contains("newer holder")));
    assert_eq!(cluster.replay("n", &[]), "\n\n");
}

#[test]
fn a_request_gets_its_reply_or_the_reason_why_not() {
    let mut cluster = Cluster::start(3);
    let request = |cluster: &Cluster, topic| {
        cluster.run(&["request", topic, "hello", "--broker", "n2", "--timeout", "60s"])
    };
    request(&cluster, "shout").failed(3, "nobody is listening");
    assert_eq!(cluster.replay("#", &[]), "");

    let replier =
        cluster.spawn(&["reply", "shout", "--broker", "n1", "--", "/usr/bin/tr", "a-z", "A-Z"]);
    let replier = replier.once_it_says("subscribed");
    let _failing = cluster.spawn(&["reply", "fail", "--", "/bin/false"]).once_it_says("subscribed");
    assert_eq!(request(&cluster, "shout").succeeded(), "HELLO");
    request(&cluster, "fail").failed(1, "the replier failed");

    cluster.kill(0);
    let _replier = replier.once_it_says("failover");
    crate::rig::wait_for("a reply after the failover", || {
        request(&cluster, "shout").stdout == "HELLO"
    });
}

#[tokio::test]
async fn each_new_holder_of_a_name_hears_of_a_mismatch() {
    let cluster = Cluster::start(1);
    let _subscription = cluster.client().await.subscribe("t").order(Order::Total).await.unwrap();
    for _ in 0..2 {
        let holder = Client::connect(cluster.context()).publisher("importer").await.unwrap();
        holder.publish("t").order(Order::None).await.unwrap();
        let event = tokio::time::timeout(Duration::from_secs(10), holder.next_event()).await;
        assert!(matches!(event, Ok(Some(Event::Mismatch(_)))), "{event:?}");
    }
}
