//! The numbered keys, ids and schedules of `bench keyed`: how each is written, and checked afterwards.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use tidings_client::{Bucket, Client, Receipt, Timestamp};
use tidings_protocol::keyed::key_topic;

use crate::measure::scattered_name;

const BUCKET: &str = "bench";
/// The topic of the samples with ids. One lane remembers them all.
pub const ID_TOPIC: &str = "bench/ids";
/// The topic that every schedule publishes on.
pub const SCHEDULE_TOPIC: &str = "bench/scheduled";
/// A load waits while this many writes have no outcome.
const MAX_WRITES_IN_FLIGHT: usize = 16_384;
const MAX_CHECKS_IN_FLIGHT: usize = 512;

/// What an item is stored as.
#[derive(Clone, Copy)]
pub enum Kind {
    Key,
    Id,
    Schedule,
}

/// Writes and checks items through one client. An item's name and payload follow from its number.
pub struct Items {
    client: Client,
    bucket: Bucket,
    /// The size of each payload, which is at least 8.
    payload_bytes: usize,
}

/// A topic whose home lane is that of the bucket.
pub fn bucket_topic() -> String {
    key_topic(BUCKET, "any").expect("the names are valid")
}

impl Items {
    pub fn new(client: Client, payload_bytes: usize) -> Result<Self> {
        Ok(Self { bucket: client.bucket(BUCKET)?, client, payload_bytes })
    }

    fn payload(&self, number: u64) -> Vec<u8> {
        let mut payload = vec![b'.'; self.payload_bytes];
        payload[..8].copy_from_slice(&number.to_le_bytes());
        payload
    }

    /// Puts the keys with these numbers, and returns how long that took.
    pub async fn put(&self, numbers: impl Iterator<Item = u64>) -> Result<Duration> {
        load(numbers, async |number| {
            let (key, value) = (scattered_name(number), self.payload(number));
            Ok(self.bucket.put(&key, &value).send().await?)
        })
        .await
    }

    /// Publishes the samples with these numbers, each with a new id, and returns how long that took.
    pub async fn publish(&self, numbers: impl Iterator<Item = u64>) -> Result<Duration> {
        load(numbers, async |number| self.send_with_id(number).await).await
    }

    async fn send_with_id(&self, number: u64) -> Result<Receipt> {
        let (id, payload) = (scattered_name(number), self.payload(number));
        Ok(self.client.publish(ID_TOPIC).payload(&payload).id(&id).send().await?)
    }

    /// Stores a schedule for each number and due time, and returns how long that took.
    pub async fn schedule(
        &self,
        schedules: impl Iterator<Item = (u64, Timestamp)>,
    ) -> Result<Duration> {
        load(schedules, async |(number, due)| {
            let (name, payload) = (scattered_name(number), self.payload(number));
            let sample = self.client.publish(SCHEDULE_TOPIC).payload(&payload);
            Ok(sample.deliver_at(due).schedule(&name).send().await?)
        })
        .await
    }

    /// Fails unless the key has its value, a repeat of the id is recognised, or the schedule is pending.
    pub async fn check(&self, kind: Kind, number: u64) -> Result<()> {
        let name = scattered_name(number);
        match kind {
            Kind::Key => {
                let entry = self.bucket.get(&name).await?;
                let is_right = entry.is_some_and(|entry| entry.value == self.payload(number));
                ensure!(is_right, "the key {name} did not have the value that was put");
            }
            Kind::Id => {
                let written = self.send_with_id(number).await?.written().await?;
                ensure!(written.is_duplicate, "a repeat of the id {name} was stored");
            }
            Kind::Schedule => {
                let schedule = self.client.schedule(&name).await?;
                let is_right = schedule.is_some_and(|schedule| schedule.topic == SCHEDULE_TOPIC);
                ensure!(is_right, "the schedule {name} was no longer pending");
            }
        }
        Ok(())
    }

    /// Checks the items with these numbers, many at a time. Returns how many there were.
    pub async fn check_each(&self, kind: Kind, numbers: impl Iterator<Item = u64>) -> Result<u64> {
        let checks = stream::iter(numbers).map(|number| self.check(kind, number));
        let done = checks.buffer_unordered(MAX_CHECKS_IN_FLIGHT);
        done.try_fold(0, async |count, ()| Ok(count + 1)).await
    }
}

/// Sends one write for each item, and returns the time until the last was acknowledged. Fails unless each
/// was stored as a new one.
async fn load<T>(
    items: impl Iterator<Item = T>,
    send: impl AsyncFn(T) -> Result<Receipt>,
) -> Result<Duration> {
    let started = Instant::now();
    let mut receipts = VecDeque::new();
    let mut items = items.peekable();
    while let Some(item) = items.next() {
        receipts.push_back(send(item).await?);
        let keep = if items.peek().is_some() { MAX_WRITES_IN_FLIGHT } else { 0 };
        while receipts.len() > keep
            && let Some(oldest) = receipts.pop_front()
        {
            ensure!(!oldest.written().await?.is_duplicate, "a new write was taken for a duplicate");
        }
    }
    Ok(started.elapsed())
}
