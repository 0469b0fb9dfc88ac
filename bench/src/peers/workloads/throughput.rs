//! Samples a second, at full speed.

use std::time::Instant;

use anyhow::{Result, ensure};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::{RUN_TIME, SIZE};
use crate::peers::measurement::{Measurement, Meter};
use crate::peers::payload::{Payload, SequenceCheck};
use crate::peers::systems::{Publisher, Start, Subscriber, System};

/// How far a publisher may be ahead of its slowest subscriber, so that neither side drops anything.
const MAX_LEAD: u64 = 8192;
/// The clock is read, and progress is reported, once in this many samples.
const STRIDE: u64 = 512;
/// The MQTT Receive Maximum of Tidings, which bounds a publisher's unacknowledged messages.
const MQTT_WINDOW: usize = 1024;

/// The rate of `publishers` that each keep `window` samples in flight, timed until the last
/// acknowledgement. Afterwards everything is read back.
pub async fn acknowledged(
    system: impl System,
    publishers: usize,
    window: usize,
    size: usize,
) -> Result<Measurement> {
    let mut connected = Vec::new();
    let mut tasks = JoinSet::new();
    for _ in 0..publishers {
        connected.push(system.publisher().await?);
    }
    let meter = Meter::start(system.servers())?;
    for (number, mut publisher) in connected.into_iter().enumerate() {
        let mut payload = Payload::new(number, size);
        let end = meter.started + RUN_TIME;
        tasks.spawn(async move {
            while Instant::now() < end {
                for _ in 0..window.min(STRIDE as usize) {
                    publisher.send(payload.next()).await?;
                    publisher.settle(window - 1).await?;
                }
            }
            publisher.settle(0).await.map(|()| (number, payload.made))
        });
    }
    let mut sent = vec![0; publishers];
    for outcome in tasks.join_all().await {
        let (number, made) = outcome?;
        sent[number] = made;
    }
    let measurement = meter.stop(sent.iter().sum())?;
    read_back(&system, &sent, size).await?;
    Ok(measurement)
}

/// Replays the topic, and fails unless it holds just the `sent` count of each publisher, in order.
pub(super) async fn read_back(system: &impl System, sent: &[u64], size: usize) -> Result<()> {
    let mut subscriber = system.subscriber(Start::Beginning).await?;
    let mut audit = SequenceCheck::new(sent.len(), size);
    let total: u64 = sent.iter().sum();
    let reading = tokio::spawn(async move {
        for _ in 0..total {
            subscriber.next(|payload| audit.check(payload)).await??;
        }
        anyhow::Ok(audit.received)
    });
    ensure!(reading.await?? == sent, "what was stored differs from what was sent");
    Ok(())
}

/// Stores `samples` samples, for [`replay`].
pub async fn fill(system: &impl System, samples: u64) -> Result<()> {
    let mut publisher = system.publisher().await?;
    let mut payload = Payload::new(0, SIZE);
    while payload.made < samples {
        publisher.send(payload.next()).await?;
        publisher.settle(4000).await?;
    }
    publisher.settle(0).await
}

/// The rate of replaying what [`fill`] has stored, timed from connecting until the last sample.
pub async fn replay(system: &impl System, samples: u64) -> Result<Measurement> {
    let meter = Meter::start(system.servers())?;
    read_back(system, &[samples], SIZE).await?;
    meter.stop(samples)
}

/// Deliveries a second, over all `subscribers`, of what one publisher sends as fast as they all take it.
pub async fn fan_out(system: impl System, subscribers: usize) -> Result<Measurement> {
    let mut tasks = JoinSet::new();
    let mut counts = Vec::new();
    for _ in 0..subscribers {
        let subscriber = system.subscriber(Start::Now).await?;
        let (progress, count) = watch::channel(0);
        tasks.spawn(receive_forever(subscriber, progress));
        counts.push(count);
    }
    let publisher = system.publisher().await?;
    let meter = Meter::start(system.servers())?;
    tasks.spawn(publish_ahead(publisher, counts));
    let sent = tasks.join_next().await.expect("there is a task")??;
    meter.stop(sent * subscribers as u64)
}

/// Checks samples as they come, and reports their count to `progress`. Ends only if it fails.
async fn receive_forever(
    mut subscriber: impl Subscriber,
    progress: watch::Sender<u64>,
) -> Result<u64> {
    let mut audit = SequenceCheck::new(1, SIZE);
    loop {
        for _ in 0..STRIDE {
            subscriber.next(|payload| audit.check(payload)).await??;
        }
        progress.send_replace(audit.received[0]);
    }
}

/// Publishes for `RUN_TIME`, never more than `MAX_LEAD` ahead of any subscriber's count. Returns
/// how many samples it sent, once all subscribers have them.
async fn publish_ahead(
    mut publisher: impl Publisher,
    mut counts: Vec<watch::Receiver<u64>>,
) -> Result<u64> {
    let mut payload = Payload::new(0, SIZE);
    let end = Instant::now() + RUN_TIME;
    loop {
        for _ in 0..STRIDE {
            publisher.send(payload.next()).await?;
            publisher.settle(MQTT_WINDOW - 1).await?;
        }
        let is_over = Instant::now() >= end;
        if is_over {
            publisher.settle(0).await?;
        }
        let allowed_lead = if is_over { 0 } else { MAX_LEAD };
        for count in &mut counts {
            if count.wait_for(|&received| received + allowed_lead >= payload.made).await.is_err() {
                // The subscriber has failed, and its own error says more, so that is left to end
                // the run.
                return std::future::pending().await;
            }
        }
        if is_over {
            return Ok(payload.made);
        }
    }
}
