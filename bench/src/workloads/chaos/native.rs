//! The sources and readers of a chaos run that use the client library.
//!
//! A *source* publishes, and a *reader* subscribes. The *ledger* hands out the samples to publish, and
//! audits every delivery.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tidings_client::{Client, Event, Order, Sample, Subscription, Timestamp};
use tokio::time::{Instant, sleep, sleep_until};

use super::faults::MAX_FREEZE;
use super::ledger::Ledger;
use super::topic::{COUNTED_KEYS, Guarantee, PUBLISHERS, Topic};
use crate::measure::{Pace, scattered_name};
use crate::workloads::operator::KEY_ATTRIBUTE;

/// How long any one call may wait for the cluster to come back.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(180);
const PUBLISH_EVERY: Duration = Duration::from_millis(10);
const RETAIN_EVERY: Duration = Duration::from_millis(50);
/// The holder of the durable subscription drops it this often, as if it had crashed, and opens it again.
const HOLD_FOR: Duration = Duration::from_secs(5);
/// A group's back-off. With the default, a sample that several faults hit would outlast the run.
const BACKOFF: Duration = Duration::from_millis(50);

/// Publishes on `topic` until the ledger says to stop, and fails unless every sample is stored.
pub async fn publish(client: Client, topic: Topic, order: Order, ledger: &Ledger) -> Result<()> {
    let mut pace = Pace::new(PUBLISH_EVERY);
    let mut receipts = VecDeque::new();
    while let Some((number, payload)) = ledger.next(topic) {
        let mut sample = client.publish(topic.name()).payload(&payload).order(order);
        if topic == Topic::Counted {
            sample = sample.attribute(KEY_ATTRIBUTE, scattered_name(number % COUNTED_KEYS));
        }
        receipts.push_back(sample.timeout(CALL_TIMEOUT).send().await?);
        while let Some(outcome) = receipts.front().and_then(|receipt| receipt.outcome()) {
            outcome?;
            receipts.pop_front();
        }
        pace.step();
        pace.wait().await;
    }
    for receipt in receipts {
        receipt.await?;
    }
    Ok(())
}

/// The clients take turns to write one retained value. Each write must be what the next client then reads.
pub async fn retain(clients: [Client; 3], ledger: &Ledger) -> Result<()> {
    let topic = Topic::Retained;
    ledger.open("retained value", [(topic, Guarantee::OnceInOrder)]);
    while let Some((number, payload)) = ledger.next(topic) {
        let [writer, reader] =
            [0, 1].map(|next| &clients[(number as usize + next) % clients.len()]);
        writer.publish(topic.name()).payload(&payload).retain().timeout(CALL_TIMEOUT).await?;
        let value =
            reader.subscribe(topic.name()).retained().until_now().timeout(CALL_TIMEOUT).await?;
        read("retained value", value, ledger).await?;
        sleep(RETAIN_EVERY).await;
    }
    Ok(())
}

/// The next sample, or `None` at the subscription's end. Nothing removes history in a run, so a gap in it is an error.
pub async fn next_sample(reader: &str, subscription: &mut Subscription) -> Result<Option<Sample>> {
    while let Some(event) = subscription.next().await {
        match event.with_context(|| reader.to_owned())? {
            Event::Sample(sample) => return Ok(Some(sample)),
            Event::Gap(gap) if !gap.reason.is_best_effort() => {
                bail!("{reader}: {}", Event::Gap(gap));
            }
            _ => {}
        }
    }
    Ok(None)
}

/// Records a subscription's samples until it ends, and checks that stamps rise under total order.
pub async fn read(reader: &str, mut subscription: Subscription, ledger: &Ledger) -> Result<()> {
    let mut latest = None;
    while let Some(sample) = next_sample(reader, &mut subscription).await? {
        ledger.record(reader, sample.topic(), sample.payload(), Duration::ZERO)?;
        if sample.order() == Order::Total {
            if latest >= sample.stamp() {
                bail!("{reader}: a sample in total order came after one with a later stamp");
            }
            latest = sample.stamp();
        }
    }
    Ok(())
}

/// Reads a subscription that should never end.
pub async fn follow(reader: &str, subscription: Subscription, ledger: &Ledger) -> Result<()> {
    read(reader, subscription, ledger).await?;
    bail!("{reader}: the subscription ended")
}

/// A durable subscription or group, whose cursor the cluster keeps.
#[derive(Clone, Copy)]
pub enum Consumer {
    /// The durable subscription, which reads all inputs.
    Durable,
    /// A member of the group that reads the input with this index.
    Group(usize),
}

/// Reads as a durable subscription or a group member. Acknowledges each sample, and notes when the cluster
/// confirms that. Returns only if something is wrong.
pub async fn consume(client: Client, consumer: Consumer, ledger: &Ledger) -> Result<()> {
    let (reader, inputs, in_transit) = match consumer {
        Consumer::Durable => ("durable".to_owned(), 0..PUBLISHERS.len(), Duration::ZERO),
        // When one attempt is confirmed, another may still be on its way to a member through a
        // frozen broker.
        Consumer::Group(group) => {
            (format!("group-{group}"), group..group + 1, MAX_FREEZE + Duration::from_secs(1))
        }
    };
    ledger.open(&reader, inputs.map(|input| (Topic::Input(input), Guarantee::AtLeastOnce)));
    loop {
        let request = match consumer {
            Consumer::Durable => client.subscribe("chaos/in/+").durable(&reader),
            Consumer::Group(group) => {
                let member = client.subscribe(Topic::Input(group).name()).group(&reader);
                member.max_attempts(100).backoff([BACKOFF])
            }
        };
        let mut subscription = request.since(Timestamp::START).timeout(CALL_TIMEOUT).await?;
        let mut acknowledging = FuturesUnordered::new();
        let drop_at = Instant::now() + HOLD_FOR;
        loop {
            tokio::select! {
                sample = next_sample(&reader, &mut subscription) => {
                    let sample =
                        sample?.with_context(|| format!("{reader}: the subscription ended"))?;
                    let number =
                        ledger.record(&reader, sample.topic(), sample.payload(), in_transit)?;
                    acknowledging.push(async move { (sample.ack().await, sample, number) });
                }
                Some((outcome, sample, number)) = acknowledging.next() => {
                    // An acknowledgement that fails promises nothing, and its sample comes again.
                    if outcome.is_ok() {
                        ledger.confirm(&reader, sample.topic(), number);
                    }
                }
                () = sleep_until(drop_at), if matches!(consumer, Consumer::Durable) => break,
            }
        }
    }
}
