//! Watching keys.

use std::time::Duration;

use tidings_client::{Error, Watch, WatchEvent};

use super::assert_fails;
use crate::rig::{Cluster, TIMEOUT};

/// The watch's next `count` changes, each as a few words.
async fn next_changes(watch: &mut Watch, count: usize) -> Vec<String> {
    let mut changes = Vec::new();
    while changes.len() < count {
        match tokio::time::timeout(TIMEOUT, watch.next()).await.unwrap().unwrap().unwrap() {
            WatchEvent::Put(entry) => {
                changes.push(format!("{}={}", entry.key, str::from_utf8(&entry.value).unwrap()))
            }
            WatchEvent::Deleted { key, .. } => changes.push(format!("{key} deleted")),
            WatchEvent::Expired { key, .. } => changes.push(format!("{key} expired")),
            _ => {}
        }
    }
    changes
}

#[tokio::test]
async fn a_watch_gives_the_present_values_and_then_puts_deletions_and_expiries() {
    let cluster = Cluster::start(3);
    let bucket = cluster.client_of(0).await.bucket("b").unwrap();
    for (key, value) in [("p/a", "0"), ("p/a", "1"), ("p/empty", ""), ("p/gone", "1"), ("q", "1")] {
        bucket.put(key, value).await.unwrap();
    }
    bucket.delete("p/gone").await.unwrap();
    let watcher = cluster.client_of(1).await.bucket("b").unwrap();
    let mut whole = watcher.watch("p/#").await.unwrap();
    let mut changes = watcher.watch("p/#").changes_only().await.unwrap();
    let mut fast = watcher.watch("p/#").filter("speed > 5").await.unwrap();
    assert_fails(watcher.watch("#").filter("a) OR (b").await, "filter");

    bucket.put("p/a", "2").attribute("speed", 3).await.unwrap();
    bucket.put("q", "2").await.unwrap();
    bucket.delete("p/a").await.unwrap();
    bucket.put("p/b", "3").attribute("speed", 9).ttl(Duration::from_millis(100)).await.unwrap();
    let expected = ["p/a=1", "p/empty=", "p/a=2", "p/a deleted", "p/b=3", "p/b expired"];
    assert_eq!(next_changes(&mut whole, 6).await, expected);
    assert_eq!(next_changes(&mut changes, 4).await, expected[2..]);
    assert_eq!(next_changes(&mut fast, 3).await, expected[3..]);
}

#[tokio::test]
async fn a_watch_keeps_the_order_of_several_writers_when_its_broker_is_killed() {
    let mut cluster = Cluster::start(3);
    let mut watch = cluster.client_of(0).await.bucket("b").unwrap().watch("#").await.unwrap();
    let writers = [cluster.client_of(1).await, cluster.client_of(2).await];
    for number in 0..100 {
        if number == 50 {
            cluster.kill(0);
        }
        writers[number % 2].bucket("b").unwrap().put_json("k", &number).unwrap().await.unwrap();
    }
    let expected = Vec::from_iter((0..100).map(|number| format!("k={number}")));
    assert_eq!(next_changes(&mut watch, 100).await, expected);
}

#[tokio::test]
async fn a_watch_that_has_missed_a_change_ends_with_an_error() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let bucket = client.bucket("b").unwrap();
    let mut behind = bucket.watch("#").await.unwrap();
    // These are more than the broker sends ahead or queues, so the watch must read the rest from history.
    for _ in 0..40 {
        bucket.put("k", vec![b'x'; 1 << 20]).await.unwrap();
    }
    bucket.delete("k").await.unwrap();
    client.purge("$kv/b/#", None).await.unwrap();
    bucket.put("after", "1").await.unwrap();
    let error = loop {
        match tokio::time::timeout(TIMEOUT, behind.next()).await.unwrap().unwrap() {
            Ok(WatchEvent::Put(entry)) => assert_eq!(entry.key, "k", "the gap was passed over"),
            Ok(_) => {}
            Err(error) => break error,
        }
    };
    assert!(matches!(&error, Error::Failed(why) if why.contains("watch again")), "{error:?}");
    assert!(behind.next().await.is_none());
    assert_eq!(next_changes(&mut bucket.watch("#").await.unwrap(), 1).await, ["after=1"]);
}
