//! Filters and patterns, evaluated by real brokers on real data.

use serde::Deserialize;
use tidings_client::{Error, Event, Subscription, Timestamp};

use crate::rig::{Cluster, data, next_event, next_sample};

#[derive(Deserialize)]
struct Case {
    filter: String,
    matches: usize,
}

/// How many samples come before the subscription's end, or before one on the topic `end`.
async fn count(subscription: &mut Subscription) -> usize {
    let mut count = 0;
    while let Some(event) = next_event(subscription).await {
        match event {
            tidings_client::Event::Sample(sample) if sample.topic() == "end" => break,
            tidings_client::Event::Sample(_) => count += 1,
            _ => {}
        }
    }
    count
}

#[tokio::test]
async fn each_filter_on_the_quake_feed_gives_its_count_live_and_replayed() {
    let (cluster, cases) =
        (Cluster::start(3), std::fs::read_to_string(data("quake-filters.jsonl")).unwrap());
    let cases: Vec<Case> = cases.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(cases.len(), 30);
    let (client, mut live) = (cluster.client().await, Vec::new());
    for Case { filter, .. } in &cases {
        let request = client.subscribe("quakes/#").pattern("end");
        live.push(request.filter(format!("$topic = 'end' OR ({filter})")).await.unwrap());
    }
    for line in std::fs::read_to_string(data("quakes.jsonl")).unwrap().lines() {
        let net = serde_json::from_str::<serde_json::Value>(line).unwrap()["net"].take();
        let topic = format!("quakes/{}", net.as_str().unwrap());
        client.publish(topic).payload(line).send().await.unwrap();
    }
    client.publish("end").await.unwrap();

    for (Case { filter, matches }, live) in cases.iter().zip(&mut live) {
        assert_eq!(count(live).await, *matches, "live: {filter}");
        let replay = client.subscribe("quakes/#").filter(filter).since(Timestamp::START);
        assert_eq!(
            count(&mut replay.until_now().await.unwrap()).await,
            *matches,
            "replayed: {filter}"
        );
    }
}

#[tokio::test]
async fn overlapping_patterns_give_one_copy_and_a_bad_filter_fails_alone() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let mut overlapping =
        client.subscribe("a/#").pattern("+/b").pattern("a/b").pattern("a/b").await.unwrap();
    let Err(Error::Invalid(problem)) = client.subscribe("#").filter("mag >").await else {
        panic!()
    };
    assert!(problem.contains("column 6"), "{problem}");
    let costly = || client.subscribe("big").filter(format!("s LIKE '%{}b%'", "_".repeat(1000)));
    let live = costly().await.unwrap();
    client
        .publish("big")
        .json(&serde_json::json!({ "s": "a".repeat(1 << 16) }))
        .unwrap()
        .await
        .unwrap();
    for mut subscription in [live, costly().since(Timestamp::START).await.unwrap()] {
        // Judging the sample stalls the broker, which a busy machine may report as an event.
        let end = loop {
            match subscription.next().await {
                Some(Ok(event)) if !matches!(event, Event::Sample(_)) => {}
                end => break end,
            }
        };
        assert!(
            matches!(&end, Some(Err(Error::Refused(why))) if why.contains("costly")),
            "{end:?}"
        );
    }
    for topic in ["a/b", "$SYS/b", "a/c"] {
        client.publish(topic).await.unwrap();
    }
    assert_eq!(next_sample(&mut overlapping).await.topic(), "a/b");
    assert_eq!(next_sample(&mut overlapping).await.topic(), "a/c");
}
