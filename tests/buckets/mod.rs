//! Keyed writes through the client library, against real nodes: buckets, transactions, ids, conditions and
//! schedules.

mod failures;
mod keys;
mod publishing;
mod watches;

use std::fmt::Debug;

use tidings_client::{Bucket, Client, Conflict, Error, Event, Sample, Stamp, Timestamp};

use crate::rig::next_event;

/// The key's value as text. `None` if the key is absent.
async fn text_of(bucket: &Bucket, key: &str) -> Option<String> {
    let entry = bucket.get(key).await.unwrap()?;
    Some(String::from_utf8(entry.value.to_vec()).unwrap())
}

/// The stamp that a failed condition reports. Panics on any other result.
#[track_caller]
fn current_of<T: Debug>(result: Result<T, Error>) -> Option<Stamp> {
    match result {
        Err(Error::Conflict(Conflict::Condition { current, .. })) => current,
        other => panic!("expected a failed condition, not {other:?}"),
    }
}

/// Asserts that the result is an error whose message contains `cause`.
#[track_caller]
fn assert_fails<T: Debug>(result: Result<T, Error>, cause: &str) {
    let error = result.unwrap_err();
    assert!(error.to_string().contains(cause), "{error:?}");
}

/// Every sample that is stored under `pattern`.
async fn history_of(client: &Client, pattern: &str) -> Vec<Sample> {
    let mut past = client.subscribe(pattern).since(Timestamp::START).until_now().await.unwrap();
    let mut samples = Vec::new();
    while let Some(event) = next_event(&mut past).await {
        if let Event::Sample(sample) = event {
            samples.push(sample);
        }
    }
    samples
}

async fn keys_of(bucket: &Bucket, pattern: &str) -> Vec<String> {
    let mut listing = bucket.keys(pattern).await.unwrap();
    let mut keys = Vec::new();
    while let Some(key) = listing.next().await {
        keys.push(key.unwrap());
    }
    keys
}
