//! A scenario's publishers and subscribers, on the real client library.
//!
//! They record what they do in the simulator's `RunRecord`, so that its checkers can judge a live
//! run. A `publisher_index` or `subscription_index` is an index into that history.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fastrand::Rng;
use tidings_bench::measure::Pace;
use tidings_client::{
    Advertise, Client, Connect, Context, Error, Event, Receipt, Sample, Subscribe, Subscription,
    Timestamp,
};
use tidings_sim::history::{Granted, Purpose, RunRecord};
use tidings_sim::scenario::{ClientSettings, Publisher, Scenario};
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep, sleep_until};

use crate::commands::subscribe::request_qos;

/// The slack that the checkers give every time, since a client may wait this long for a processor.
const TIMING_TOLERANCE: Duration = Duration::from_millis(50);

/// What the clients of one live run share.
pub struct LiveRun {
    context: Context,
    settings: ClientSettings,
    duration: Duration,
    seed: u64,
    /// The instant from which the scenario's times count.
    time_zero: SetOnce<Instant>,
    history: Mutex<RunRecord>,
}

impl LiveRun {
    pub fn new(context: Context, scenario: &Scenario, seed: u64) -> Self {
        let mut history = RunRecord::new(scenario);
        history.imprecision = TIMING_TOLERANCE;
        let time_zero = SetOnce::new();
        let history = Mutex::new(history);
        Self {
            context,
            settings: scenario.client,
            duration: scenario.duration.0,
            seed,
            time_zero,
            history,
        }
    }

    /// Sets time zero to now, which starts the publishers.
    pub fn begin(&self) -> Instant {
        let now = Instant::now();
        self.time_zero.set(now).expect("a run begins once");
        now
    }

    /// Waits until the run has begun, and returns when that was.
    pub async fn time_zero(&self) -> Instant {
        *self.time_zero.wait().await
    }

    /// The time since time zero, or zero before the run has begun.
    pub fn now(&self) -> Duration {
        self.time_zero.get().map(Instant::elapsed).unwrap_or_default()
    }

    /// Locks the record of the run, and sets the time at which it ends to now.
    pub fn history(&self) -> MutexGuard<'_, RunRecord> {
        let mut history = self.history.lock().expect("no client panics");
        history.ended_at = self.now();
        history
    }

    /// Prepares a connection with the scenario's client settings, and a preferred zone and broker.
    pub fn connect(&self, zone: &Option<String>, broker: &Option<String>) -> Connect {
        let mut context = self.context.clone();
        if let Some(zone) = zone {
            context = context.zone(zone);
        }
        let mut connect =
            Client::connect(context).standby(self.settings.standby).timing(self.settings.timing());
        if let Some(broker) = broker {
            connect = connect.broker(broker);
        }
        connect
    }

    /// Advertises if the publisher has a period, and notes its events for the rest of the run.
    pub async fn record_publisher_events(self: Arc<Self>, client: Client, publisher_index: usize) {
        let spec = self.history().publishers[publisher_index].spec.clone();
        let mut advertise = client.advertise(&spec.topics[0]).reliability(spec.reliability);
        advertise = spec.topics[1..].iter().fold(advertise, Advertise::pattern);
        if let Some(order) = spec.order {
            advertise = advertise.order(order);
        }
        let _advertisement = match spec.period {
            Some(period) => Some(advertise.period(period.0).await.expect("it was validated")),
            None => None,
        };
        while let Some(event) = client.next_event().await {
            self.history().publishers[publisher_index].record_event(&event);
        }
    }

    /// Publishes as `spec` says, for the scenario's duration. Ends when every sample has its outcome.
    pub async fn publish(self: Arc<Self>, client: Client, publisher_index: usize, spec: Publisher) {
        self.time_zero().await;
        let mut pace = Pace::new(spec.interval());
        let mut random = Rng::with_seed(self.seed ^ publisher_index as u64);
        let mut awaited = VecDeque::<(usize, Receipt)>::new();
        while self.now() < self.duration || !awaited.is_empty() {
            tokio::select! {
                biased;
                () = async { awaited[0].1.ready().await }, if !awaited.is_empty() => {
                    let (id, receipt) = awaited.pop_front().expect("it was ready");
                    self.history().settle(id, receipt.give_up(), self.now());
                }
                () = pace.wait(), if self.now() < self.duration => {
                    pace.step();
                    for _ in 0..spec.burst {
                        let id = self.history().publish(publisher_index, &mut random, self.now());
                        match self.send(&client, id, &spec).await {
                            Ok(receipt) => awaited.push_back((id, receipt)),
                            Err(error) => self.history().settle(id, Err(error), self.now()),
                        }
                    }
                }
                else => {}
            }
        }
        client.flush().await.expect("the client is open");
    }

    /// Publishes the sample that the history has under `id`.
    async fn send(&self, client: &Client, id: usize, spec: &Publisher) -> Result<Receipt, Error> {
        let sample = self.history().published[id].clone();
        let payload = sample.payload(id);
        let mut publish = client.publish(&sample.topic).payload(&payload).timeout(spec.timeout.0);
        publish = publish.reliability(spec.reliability).priority(sample.requested_priority);
        if let Some(order) = spec.order {
            publish = publish.order(order);
        }
        if let Some(lifespan) = &spec.lifespan {
            publish = publish.lifespan(lifespan.0);
        }
        publish.send().await
    }

    /// Subscribes at the subscriber's start time, consumes until the subscription ends, and records how it
    /// ended. Only a replay ends normally: the scenario's own subscribers read until they are aborted.
    pub async fn read(self: Arc<Self>, client: Client, subscription_index: usize) {
        let at = self.history().subscriptions[subscription_index].subscriber.at.0;
        if !at.is_zero() {
            sleep_until(self.time_zero().await + at).await;
        }
        let ended = match self.subscribe(&client, subscription_index) {
            Ok(subscription) => self.consume(subscription, subscription_index).await,
            Err(error) => Err(error),
        };
        self.history().subscriptions[subscription_index].ended = Some(ended.map(|()| self.now()));
    }

    /// Opens the subscription that the history describes at `subscription_index`, and records when it was
    /// requested.
    fn subscribe(&self, client: &Client, subscription_index: usize) -> Result<Subscription, Error> {
        let log = &mut self.history().subscriptions[subscription_index];
        log.requested_at = self.now();
        let spec = &log.subscriber;
        let mut request = client.subscribe(&spec.patterns[0]).explicit_ack();
        request = spec.patterns[1..].iter().fold(request, Subscribe::pattern);
        if let Some(filter) = spec.filter() {
            request = request.filter(filter);
        }
        request = request_qos(request, spec.qos()).window_bytes(spec.window.0 as u32);
        if spec.since_start {
            request = request.since(Timestamp::START);
        }
        match &log.purpose {
            Purpose::Subscriber => request.open(),
            Purpose::Replay => request.until_now().open(),
            Purpose::Selection | Purpose::Restored { .. } | Purpose::DeadLetters => {
                unreachable!("such a scenario is refused")
            }
            Purpose::Resume { after, .. } => request.after(after.clone()).until_now().open(),
        }
    }

    /// Records a delivery, and returns the sample's id if the history knows the sample.
    fn deliver(&self, subscription_index: usize, sample: &Sample) -> Option<usize> {
        let granted = Granted {
            reliability: sample.reliability(),
            order: sample.order(),
            priority: sample.priority(),
        };
        self.history().deliver(
            subscription_index,
            (sample.topic(), sample.payload()),
            sample.stamp(),
            granted,
            self.now(),
        )
    }

    /// Records each delivery and event until the subscription ends. To mimic parallel workers, it keeps up
    /// to one unacknowledged sample for each worker, and acknowledges them in random order.
    async fn consume(
        &self,
        mut subscription: Subscription,
        subscription_index: usize,
    ) -> Result<(), Error> {
        let spec = self.history().subscriptions[subscription_index].subscriber.clone();
        let mut unacknowledged = Vec::new();
        let mut random = Rng::with_seed(self.seed ^ subscription_index as u64);
        loop {
            let has_free_worker = unacknowledged.len() < spec.workers;
            tokio::select! {
                biased;
                event = subscription.next(), if has_free_worker => match event.transpose()? {
                    Some(Event::Sample(sample)) => {
                        let id = self.deliver(subscription_index, &sample);
                        unacknowledged.push((id, sample));
                    }
                    Some(event) => self.history().subscriptions[subscription_index].record_event(&event, self.now()),
                    None => return Ok(()),
                },
                () = std::future::ready(()), if !unacknowledged.is_empty() => {
                    if !spec.work.0.is_zero() {
                        sleep(spec.work.0).await;
                    }
                    let index = random.usize(..unacknowledged.len());
                    let (id, sample) = unacknowledged.swap_remove(index);
                    sample.ack().await?;
                    let cursor = || subscription.cursor().expect("it is confirmed").into();
                    self.history().subscriptions[subscription_index].execute(id, &mut random, cursor);
                }
            }
        }
    }
}
