//! Keyed writes while nodes are killed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use tidings_client::{Bucket, Error, Timestamp};

use super::{assert_fails, current_of, history_of, keys_of};
use crate::rig::{Cluster, TIMEOUT, next_sample, wait_for};

/// What the clients that add to the counter share.
#[derive(Default)]
struct Tally {
    successes: AtomicU64,
    unknown: AtomicU64,
    should_stop: AtomicBool,
}

/// Adds to the counter by compare-and-set until told to stop, and returns the counts that it stored.
async fn keep_adding(bucket: Bucket, timeout: Duration, tally: Arc<Tally>) -> Vec<u64> {
    let mut stored = Vec::new();
    while !tally.should_stop.load(Ordering::SeqCst) {
        let acknowledged = tally.successes.load(Ordering::SeqCst);
        let entry = match bucket.get("count").timeout(timeout).await {
            Err(Error::Unreachable(_)) => continue,
            other => other.unwrap().unwrap(),
        };
        let count: u64 = entry.json().unwrap();
        assert!(count >= acknowledged, "read {count} after {acknowledged} were acknowledged");
        let put = bucket.put_json("count", &(count + 1)).unwrap().if_revision(entry.revision);
        match put.timeout(timeout).await {
            Ok(_) => {
                stored.push(count + 1);
                tally.successes.fetch_add(1, Ordering::SeqCst);
            }
            Err(Error::OutcomeUnknown(_)) => _ = tally.unknown.fetch_add(1, Ordering::SeqCst),
            Err(Error::Conflict(_) | Error::Unreachable(_)) => {}
            Err(error) => panic!("{error:?}"),
        }
    }
    stored
}

/// Has 16 clients add to a counter while each node is killed in turn, and then all at once. Checks the
/// count, and returns how many outcomes were unknown.
async fn count_through_kills(timeout: Duration) -> u64 {
    let mut cluster = Cluster::start(3);
    let observer = cluster.client().await;
    let counter = observer.bucket("counter").unwrap();
    counter.put("count", "0").await.unwrap();
    let mut clients = Vec::new();
    for index in 0..16 {
        clients.push(cluster.client_of(index % 3).await);
    }
    let tally = Arc::new(Tally::default());
    let adders = Vec::from_iter(clients.iter().map(|client| {
        tokio::spawn(keep_adding(client.bucket("counter").unwrap(), timeout, tally.clone()))
    }));
    let await_progress = || {
        let enough = tally.successes.load(Ordering::SeqCst) + 20;
        wait_for("the counter to rise", || tally.successes.load(Ordering::SeqCst) >= enough);
    };
    for node in 0..3 {
        await_progress();
        cluster.kill(node);
        await_progress();
        cluster.restart(node);
        cluster.await_health();
    }
    cluster.kill_all();
    cluster.restart_all();
    await_progress();

    tally.should_stop.store(true, Ordering::SeqCst);
    let mut stored = Vec::new();
    for (adder, client) in adders.into_iter().zip(&clients) {
        stored.extend(adder.await.unwrap());
        client.flush().await.unwrap();
    }
    let successes = stored.len() as u64;
    let unknown = tally.unknown.load(Ordering::SeqCst);
    let count: u64 = counter.get("count").await.unwrap().unwrap().json().unwrap();
    assert_eq!(BTreeSet::from_iter(&stored).len(), stored.len(), "two clients stored one count");
    assert!(
        (successes..=successes + unknown).contains(&count),
        "the count is {count} after {successes} successes and {unknown} unknown outcomes"
    );
    let history = history_of(&observer, "$kv/counter/count").await;
    assert!(history.iter().map(|sample| sample.json::<u64>().unwrap()).eq(0..=count));
    unknown
}

#[tokio::test(flavor = "multi_thread")]
async fn a_counter_equals_the_successes_of_sixteen_patient_clients_while_nodes_are_killed() {
    assert_eq!(count_through_kills(TIMEOUT).await, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn with_short_timeouts_a_counter_exceeds_the_successes_only_by_unknown_outcomes() {
    count_through_kills(Duration::from_millis(500)).await;
}

#[tokio::test]
async fn ids_conditions_ttls_and_schedules_outlast_a_kill_of_all_nodes() {
    let mut cluster = Cluster::start(3);
    let client = cluster.client().await;
    let with_id = client.publish("t").payload("once").id("1").await.unwrap();
    let conditional = client.publish("t").if_last(None).await.unwrap();
    let distant = client.publish("distant").delay(Duration::from_secs(3600)).id("1");
    let distant = distant.written().await.unwrap();
    let soon = Duration::from_secs(2);
    client.bucket("b").unwrap().put("brief", "1").ttl(soon).await.unwrap();
    let mut dues = Vec::new();
    for number in 0..20 {
        let schedule = client.publish("fired").json(&number).unwrap().delay(soon * number / 10);
        dues.push(schedule.written().await.unwrap().due.unwrap());
    }
    client.close().await;
    cluster.kill_all();
    cluster.restart_all();

    let client = cluster.client().await;
    let repeat = client.publish("t").payload("once").id("1").written().await.unwrap();
    assert_eq!((repeat.is_duplicate, repeat.stamp), (true, with_id));
    assert_eq!(current_of(client.publish("t").if_last(None).await), conditional);
    let repeat = client.publish("distant").delay(Duration::from_secs(3600)).id("1");
    let repeat = repeat.written().await.unwrap();
    assert_eq!((repeat.is_duplicate, &repeat.schedule), (true, &distant.schedule));

    let mut fired = client.subscribe("fired").since(Timestamp::START).await.unwrap();
    let mut numbers = BTreeSet::new();
    for _ in 0..dues.len() {
        let sample = next_sample(&mut fired).await;
        let number: usize = sample.json().unwrap();
        assert!(numbers.insert(number) && sample.stamp().unwrap().time() >= dues[number]);
    }
    let mut pending = client.schedules().await.unwrap();
    let only = pending.next().await.unwrap().unwrap();
    assert_eq!((Some(only.name), Some(only.due)), (distant.schedule, distant.due));
    assert!(pending.next().await.is_none());
    assert_eq!(history_of(&client, "fired").await.len(), dues.len());
    assert_eq!(client.bucket("b").unwrap().get("brief").await, Ok(None));
}

#[tokio::test]
async fn a_write_that_times_out_unsent_is_never_stored_and_its_neighbours_are() {
    let mut cluster = Cluster::start(1);
    let client = cluster.client().await;
    let bucket = client.bucket("b").unwrap();
    cluster.kill_all();
    let disconnected = async {
        while client.broker().is_some() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(TIMEOUT, disconnected).await.unwrap();

    let brief = Duration::from_millis(50);
    let before = bucket.put("before", "1").send().await.unwrap();
    let withdrawn = bucket.put("withdrawn", "1").timeout(brief).send().await.unwrap();
    let after = bucket.put("after", "1").send().await.unwrap();
    assert!(matches!(withdrawn.await, Err(Error::Unreachable(why)) if why.contains("not stored")));
    assert!(matches!(bucket.get("before").timeout(brief).await, Err(Error::Unreachable(_))));

    cluster.restart_all();
    client.flush().await.unwrap();
    for (key, receipt) in [("before", before), ("after", after)] {
        let revision = bucket.get(key).await.unwrap().map(|entry| entry.revision);
        assert_eq!(receipt.outcome(), Some(Ok(revision)));
    }
    assert_eq!(keys_of(&bucket, "#").await, ["after", "before"]);

    client.close().await;
    assert_fails(bucket.get("after").await, "closed");
    assert_fails(bucket.put("after", "2").await, "closed");
}
