//! Puts, publishes with ids, and gets, at full speed. Both systems get the very same keys, ids and values.

use std::time::Instant;

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::throughput::read_back;
use super::{RUN_TIME, SIZE};
use crate::measure::scattered_name;
use crate::peers::measurement::{Measurement, Meter};
use crate::peers::payload::Payload;
use crate::peers::systems::{Keyed, KeyedClient};

/// How many keys are put, or ids published. Each is new, which spares JetStream the removal of an old value.
const COUNT: u64 = 200_000;
/// How many writes are in flight, as in the rows of ordinary publishing.
const WRITE_WINDOW: usize = 4000;
/// How many gets are in flight.
const GET_WINDOW: usize = 512;
/// After the timed part, one in this many ids is published again.
const REPEAT_EVERY: u64 = 100;

/// The rate of acknowledged puts. Afterwards every key is read back.
pub async fn puts(system: impl Keyed) -> Result<Measurement> {
    let client = system.bucket_client().await?;
    let meter = Meter::start(system.servers())?;
    let client = tokio::spawn(put_all(client)).await??;
    let measurement = meter.stop(COUNT)?;
    system.await_replicas(&scattered_name(COUNT - 1)).await?;
    tokio::spawn(get_each(client, 0..COUNT)).await??;
    Ok(measurement)
}

/// The rate of gets of random keys, each of which must give its own value.
pub async fn gets(system: impl Keyed) -> Result<Measurement> {
    let client = tokio::spawn(put_all(system.bucket_client().await?)).await??;
    system.await_replicas(&scattered_name(COUNT - 1)).await?;
    let meter = Meter::start(system.servers())?;
    let end = meter.started + RUN_TIME;
    let mut random = fastrand::Rng::with_seed(1);
    let numbers = std::iter::from_fn(move || (Instant::now() < end).then(|| random.u64(..COUNT)));
    meter.stop(tokio::spawn(get_each(client, numbers)).await??)
}

/// The rate of acknowledged publishes that each have a new id. Afterwards some are repeated, which must be
/// recognised, and the topic must hold each sample once.
pub async fn publishes_with_ids(system: impl Keyed) -> Result<Measurement> {
    let client = system.id_client().await?;
    let meter = Meter::start(system.servers())?;
    let client = tokio::spawn(publish_each(client, 0..COUNT)).await??;
    let measurement = meter.stop(COUNT)?;
    ensure!(client.duplicates() == 0, "a new id was taken for a duplicate");
    // A last new sample follows the repeats, so that the replay would come across any that was stored.
    let repeats = (0..COUNT).step_by(REPEAT_EVERY as usize);
    let client = publish_each(client, repeats.chain([COUNT])).await?;
    ensure!(client.duplicates() == COUNT / REPEAT_EVERY, "a repeated id was not recognised");
    read_back(&system, &[COUNT + 1], SIZE).await?;
    Ok(measurement)
}

/// Puts `COUNT` keys, and gives the client back once all are acknowledged.
async fn put_all<C: KeyedClient>(mut client: C) -> Result<C> {
    let mut values = Payload::new(0, SIZE);
    for number in 0..COUNT {
        client.put(&scattered_name(number), values.numbered(number)).await?;
        client.settle(WRITE_WINDOW - 1).await?;
    }
    client.settle(0).await?;
    Ok(client)
}

/// Publishes the samples with these numbers, and gives the client back once all are acknowledged.
async fn publish_each<C: KeyedClient>(
    mut client: C,
    numbers: impl Iterator<Item = u64>,
) -> Result<C> {
    let mut payloads = Payload::new(0, SIZE);
    for number in numbers {
        client.publish(&scattered_name(number), payloads.numbered(number)).await?;
        client.settle(WRITE_WINDOW - 1).await?;
    }
    client.settle(0).await?;
    Ok(client)
}

/// Gets the keys with these numbers, and fails unless each has its own value. Returns how many there were.
async fn get_each(client: impl KeyedClient, mut numbers: impl Iterator<Item = u64>) -> Result<u64> {
    let mut values = Payload::new(0, SIZE);
    let mut in_flight = FuturesUnordered::new();
    let mut count = 0;
    loop {
        for number in numbers.by_ref().take(GET_WINDOW - in_flight.len()) {
            in_flight.push(get(&client, number));
        }
        let Some((number, value)) = in_flight.next().await.transpose()? else { return Ok(count) };
        ensure!(
            value.as_deref() == Some(values.numbered(number)),
            "the key {} did not have the value that was put",
            scattered_name(number)
        );
        count += 1;
    }
}

async fn get(client: &impl KeyedClient, number: u64) -> Result<(u64, Option<Bytes>)> {
    Ok((number, client.get(&scattered_name(number)).await?))
}
