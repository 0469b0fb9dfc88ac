//! The sources and readers of a chaos run that use buckets, ids and schedules.
//!
//! Each source has several clients, on different brokers. Calls wait for the cluster to come back, so no
//! outcome is unknown. The exception is a cancellation, whose timeout is fixed.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context as _, Result, bail};
use futures_util::future::try_join_all;
use tidings_client::{Bucket, Client, Error, Order, Sample, Stamp, Subscription, Timestamp, Value};
use tidings_protocol::keyed::{DUE_ATTRIBUTE, MISSED_ATTRIBUTE};
use tokio::time::sleep;

use super::keyed_ledger::Counter;
use super::ledger::Ledger;
use super::native::{CALL_TIMEOUT, next_sample};
use super::topic::Topic;

/// The key that a counter's conditions are on.
const COUNT_KEY: &str = "count";
/// A transaction gives this key the same value. So reads of the two keys form one history.
const COPY_KEY: &str = "copy";
/// The topic of the repeating schedule. Its samples have no numbers, so it is outside `chaos/#`.
pub const CRON_TOPIC: &str = "every-second";
/// The longest pause between two operations of one client. Pauses are random, so that operations overlap in
/// many ways.
const MAX_PAUSE: Duration = Duration::from_millis(80);
/// A late repeat is of one of this many latest ids, so it often comes after a failover.
const RECENT_IDS: u64 = 100;
/// How many schedules each client may be making or cancelling at a time.
const SCHEDULERS_PER_CLIENT: usize = 3;
const MAX_DELAY: Duration = Duration::from_secs(2);
/// One in this many schedules is cancelled, before its due time or after.
const CANCEL_EVERY: u64 = 3;
/// How long the repeating schedule may take to fire again, once the faults are over.
const MAX_CRON_WAIT: Duration = Duration::from_secs(30);

async fn pause() {
    sleep(MAX_PAUSE.mul_f64(fastrand::f64())).await;
}

fn now() -> Timestamp {
    SystemTime::now().into()
}

/// Each client adds to the counter, and also reads it, until the ledger says to stop.
pub async fn count(clients: [Client; 3], counter: Counter, ledger: &Ledger) -> Result<()> {
    let (name, key_to_read) = match counter {
        Counter::Plain => ("counter", COUNT_KEY),
        Counter::Transactional => ("orders", COPY_KEY),
    };
    let work = async |client: &Client| {
        let bucket = client.bucket(name)?;
        let adding = async {
            while ledger.is_publishing() {
                add_one(client, &bucket, counter, ledger).await?;
                pause().await;
            }
            anyhow::Ok(())
        };
        let reading = async {
            while ledger.is_publishing() {
                read(&bucket, key_to_read, counter, ledger).await?;
                pause().await;
            }
            anyhow::Ok(())
        };
        tokio::try_join!(adding, reading).map(|_| bucket.clone())
    };
    let buckets = try_join_all(clients.iter().map(work)).await.context(name)?;
    for bucket in &buckets {
        for key in [COUNT_KEY, key_to_read] {
            read(bucket, key, counter, ledger).await?;
        }
    }
    ledger.keyed.close_counter(counter);
    Ok(())
}

/// Reads one of a counter's keys, and returns the count and the key's revision.
async fn read(
    bucket: &Bucket,
    key: &str,
    counter: Counter,
    ledger: &Ledger,
) -> Result<(u64, Option<Stamp>)> {
    let operation = ledger.keyed.begin(counter);
    let (count, revision) = match bucket.get(key).timeout(CALL_TIMEOUT).await? {
        Some(entry) => (entry.json()?, Some(entry.revision)),
        None => (0, None),
    };
    ledger.keyed.record_read(operation, count);
    Ok((count, revision))
}

/// Reads the counter, and tries once to raise it.
async fn add_one(
    client: &Client,
    bucket: &Bucket,
    counter: Counter,
    ledger: &Ledger,
) -> Result<()> {
    let (count, revision) = read(bucket, COUNT_KEY, counter, ledger).await?;
    let value = (count + 1).to_string();
    let put = match revision {
        Some(revision) => bucket.put(COUNT_KEY, &value).if_revision(revision),
        None => bucket.put(COUNT_KEY, &value).if_absent(),
    };
    let operation = ledger.keyed.begin(counter);
    let outcome = match counter {
        Counter::Plain => put.timeout(CALL_TIMEOUT).await.map(drop),
        Counter::Transactional => {
            ledger.mark_attempted(Topic::Outbox, count);
            let payload = ledger.payload(count);
            let sample = client.publish(Topic::Outbox.name()).payload(&payload).order(Order::Total);
            let transaction = client.transaction().put(put).put(bucket.put(COPY_KEY, &value));
            transaction.publish(sample).timeout(CALL_TIMEOUT).await.map(drop)
        }
    };
    let has_won = match outcome {
        Ok(()) => true,
        Err(Error::Conflict(_)) => false,
        Err(error) => return Err(error.into()),
    };
    ledger.keyed.record_write(operation, count, has_won);
    Ok(())
}

/// All clients publish each sample at once, with the same id. Then one of them repeats an earlier sample.
pub async fn repeat_ids(clients: [Client; 3], ledger: &Ledger) -> Result<()> {
    let publish = async |client: &Client, number: u64| {
        let (id, payload) = (number.to_string(), ledger.payload(number));
        let sample = client.publish(Topic::Ids.name()).payload(&payload).id(&id);
        let written =
            sample.timeout(CALL_TIMEOUT).written().await.context("a sample with an id")?;
        anyhow::Ok((written.stamp, written.is_duplicate))
    };
    while let Some((number, _)) = ledger.next(Topic::Ids) {
        let answers = try_join_all(clients.iter().map(|client| publish(client, number))).await?;
        ledger.keyed.record_id(number, &answers);
        let earlier = fastrand::u64(number.saturating_sub(RECENT_IDS)..=number);
        let answer = publish(&clients[fastrand::usize(..clients.len())], earlier).await?;
        ledger.keyed.record_id(earlier, &[answer]);
        pause().await;
    }
    Ok(())
}

/// Makes a repeating schedule, and then schedules that fire once, until the ledger says to stop. Returns
/// when all of those are due, so that one which fires despite its cancellation will show.
pub async fn schedule(clients: [Client; 3], ledger: &Ledger) -> Result<()> {
    let repeating = clients[0].publish(CRON_TOPIC).cron("* * * * * *").schedule(CRON_TOPIC);
    repeating.timeout(CALL_TIMEOUT).await.context("the repeating schedule")?;
    let schedulers = (0..clients.len() * SCHEDULERS_PER_CLIENT).map(|index| {
        let [maker, canceller] = [0, 1].map(|next| &clients[(index + next) % clients.len()]);
        make_and_cancel(maker, canceller, ledger)
    });
    try_join_all(schedulers).await.context("a schedule")?;
    let (ended, waiting_since) = (now(), Instant::now());
    sleep(MAX_DELAY).await;
    while !ledger.keyed.has_cron_reached(ended) && waiting_since.elapsed() < MAX_CRON_WAIT {
        pause().await;
    }
    ledger.keyed.close_cron(ended);
    Ok(())
}

/// Makes one schedule after another, and has another client cancel some.
async fn make_and_cancel(maker: &Client, canceller: &Client, ledger: &Ledger) -> Result<()> {
    let topic = Topic::Scheduled;
    while let Some((number, payload)) = ledger.next(topic) {
        let name = format!("chaos-{number}");
        let delay = MAX_DELAY.mul_f64(fastrand::f64());
        let sample = maker.publish(topic.name()).payload(&payload).order(Order::Total);
        let due = now() + delay;
        ledger.keyed.record_schedule(number, due);
        sample.deliver_at(due).schedule(&name).timeout(CALL_TIMEOUT).await?;
        if number % CANCEL_EVERY == CANCEL_EVERY - 1 {
            sleep(delay.mul_f64(1.25 * fastrand::f64())).await;
            match canceller.cancel_schedule(&name).await {
                Ok(true) => ledger.mark_cancelled(topic, number),
                // The cancellation came too late or was never sent, so the sample is owed.
                Ok(false) | Err(Error::Unreachable(_)) => {}
                Err(Error::OutcomeUnknown(_)) => ledger.mark_in_doubt(topic, number),
                Err(error) => return Err(error.into()),
            }
        }
        pause().await;
    }
    Ok(())
}

/// The time by which a sample had been published: that of its stamp, or now if that is earlier.
fn published_by(sample: &Sample) -> Result<Timestamp> {
    Ok(sample.stamp().context("a schedule's sample had no stamp")?.time().min(now()))
}

/// Reads the samples of the schedules, and checks when they fired. Returns only if something is wrong.
pub async fn follow_schedules(mut subscription: Subscription, ledger: &Ledger) -> Result<()> {
    let reader = "schedules";
    ledger.open(reader, [(Topic::Scheduled, Topic::Scheduled.guarantee())]);
    while let Some(sample) = next_sample(reader, &mut subscription).await? {
        if sample.topic() != CRON_TOPIC {
            let number = ledger.record(reader, sample.topic(), sample.payload(), Duration::ZERO)?;
            ledger.keyed.record_firing(number, published_by(&sample)?);
            continue;
        }
        let attributes = sample.attributes();
        let due = attributes.text(DUE_ATTRIBUTE).and_then(|text| text.parse().ok());
        let (Some(due), Some(&Value::Integer(missed))) = (due, attributes.get(MISSED_ATTRIBUTE))
        else {
            bail!("a repeating schedule's sample lacked {DUE_ATTRIBUTE} or {MISSED_ATTRIBUTE}");
        };
        ledger.keyed.record_cron_firing(due, missed.try_into()?, published_by(&sample)?);
    }
    bail!("{reader}: the subscription ended")
}
