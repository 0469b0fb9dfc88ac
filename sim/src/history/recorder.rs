//! The history of one run, and the calls by which simulated and live clients add to it.
//!
//! An audit is a subscription that reads the stored samples again at the end of a run, so that they can be
//! checked. "Consumer group" means a durable subscription, a shared or standby group, or a stage.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use tidings_client_core::Error;
use tidings_protocol::{Order, Reliability, Stamp};

use super::{
    ActionLog, DeadLetter, DeviceLog, Granted, KeyedRecord, PublishOutcome, PublishedSample,
    PublisherLog, Purpose, StageRecord, SubscriptionLog,
};
use crate::pattern::matches;
use crate::scenario::{
    Action, ActionKind, KeyedStage, Policy, Publisher, QosRule, Scenario, Subscriber,
};

/// How many subscriptions, from the first, get audits that resume from their saved cursors.
const SUBSCRIBERS_RESUMED: usize = 4;

/// The pattern of every consumer group's dead-letter topic.
const DEAD_LETTERS: &str = "$dead/+";

/// Everything that the clients of one run did and saw.
#[derive(Debug, Default)]
pub struct RunRecord {
    /// The scenario's QoS rule, which publishers set before they begin.
    pub rule: Option<QosRule>,
    /// The scenario's policies, and one that keeps dead letters if they could otherwise be removed.
    pub policies: Vec<Policy>,
    /// All dead letters and outputs of steps, in order of arrival.
    pub dead_letters: Vec<DeadLetter>,
    /// Every publisher identity, in order of creation.
    pub publishers: Vec<PublisherLog>,
    /// Every sample, in the order published. A sample's index is its id.
    pub published: Vec<PublishedSample>,
    /// The scenario's subscriptions, and then the audits.
    pub subscriptions: Vec<SubscriptionLog>,
    /// One record for each MQTT client.
    pub devices: Vec<DeviceLog>,
    /// The operations and subscriptions of the keyed clients.
    pub keyed: KeyedRecord,
    /// One record for each of the scenario's keyed stages.
    pub stages: Vec<StageRecord>,
    /// One record for each of the scenario's actions, in the same order.
    pub actions: Vec<ActionLog>,
    /// How long the warm-up took. The times of `devices` include it.
    pub warm_up: Duration,
    /// The highest stamp that any client had seen when the closing audits began.
    pub audited_through: Option<Stamp>,
    /// The time of the latest event, which in the end is the length of the run.
    pub ended_at: Duration,
    /// How long after an event its time may have been recorded. Zero in a simulation.
    pub imprecision: Duration,
}

impl RunRecord {
    /// The history of a run of the scenario that has yet to begin.
    pub fn new(scenario: &Scenario) -> Self {
        let mut policies = scenario.policies.clone();
        // Dead letters are kept until their reader has them, however late that is.
        if scenario.subscribers.iter().any(Subscriber::has_outputs) && scenario.trims() {
            policies.push(Policy { pattern: DEAD_LETTERS.into(), all: true, ..Policy::default() });
        }
        // A keyed stage reads its inputs again after a reset.
        if !scenario.stages.is_empty() && scenario.trims() {
            let pattern = KeyedStage::PATTERN.into();
            policies.push(Policy { pattern, all: true, ..Policy::default() });
        }
        let record_of = |stage: &KeyedStage| StageRecord {
            copies: vec![Default::default(); stage.copies],
            ..StageRecord::default()
        };
        let stages = scenario.stages.iter().map(record_of).collect();
        let devices = scenario
            .each_device()
            .map(|spec| DeviceLog { spec: spec.clone(), ..DeviceLog::default() })
            .collect();
        let planned =
            |spec: &Action| ActionLog { spec: spec.clone(), began_at: None, ended_at: None };
        let actions = scenario.actions.iter().map(planned).collect();
        let rule = scenario.qos_rule.clone();
        Self { rule, policies, devices, stages, actions, ..Self::default() }
    }

    /// Whether every subscriber that starts at time zero has been confirmed or refused.
    pub fn is_ready(&self) -> bool {
        let is_answered = |subscription: &SubscriptionLog| {
            subscription.confirmed_at.is_some() || subscription.ended.is_some()
        };
        self.subscriptions.iter().all(|subscription| {
            is_answered(subscription) || !subscription.subscriber.at.0.is_zero()
        })
    }

    /// How long a run waits after the publishing for everything to arrive. Slow subscribers get
    /// the time that their own work takes.
    pub fn recovery_timeout(&self, scenario: &Scenario) -> Duration {
        let slowest = self
            .subscriptions
            .iter()
            .map(|subscription| subscription.subscriber.work.0)
            .max()
            .unwrap_or_default();
        scenario.recovery_bound().max(Duration::from_secs(30))
            + slowest * self.published.len() as u32
            + scenario.mqtt_backlog_time()
            + scenario.subscribers.iter().map(|table| self.backoff_time(table)).sum::<Duration>()
    }

    /// How long the subscriber's shared group may keep a sample back for its refusals. In a keyed group
    /// the waits of a key's samples add up. Jitter adds up to a fifth.
    pub fn backoff_time(&self, subscriber: &Subscriber) -> Duration {
        let Some(member) = &subscriber.member else { return Duration::ZERO };
        let waits = |value, failures: u32| -> Duration {
            let wait =
                |nth| member.backoff_step(nth).max(member.own_delay(value).unwrap_or_default());
            (1..=failures.min(member.max_attempts - 1)).map(wait).sum()
        };
        let own = waits(0, member.max_attempts).max(waits(1, member.max_attempts));
        let ahead = self.published.iter().filter(|_| member.keyed);
        let ahead = ahead.map(|sample| waits(sample.value, member.refusals(sample.value)));
        (own + ahead.sum::<Duration>()).mul_f64(1.2)
    }

    /// Patterns that match every published sample: `#`, and each `$` topic, which `#` leaves out.
    pub fn all_patterns(&self) -> Vec<String> {
        let topics = self.published.iter().map(|sample| sample.topic.as_str());
        let hidden: BTreeSet<&str> = topics.filter(|topic| topic.starts_with('$')).collect();
        hidden.into_iter().chain(["#"]).map(String::from).collect()
    }

    /// The actions of one kind that have begun.
    pub fn begun_actions(&self, kind: ActionKind) -> impl Iterator<Item = &ActionLog> {
        self.actions
            .iter()
            .filter(move |action| action.spec.kind == kind && action.began_at.is_some())
    }

    /// The seek or deletion that is planned for the subscription's consumer group, if any.
    pub fn action_on_group(&self, subscription: &SubscriptionLog) -> Option<&ActionLog> {
        let name = subscription.subscriber.member.as_ref()?.name();
        self.actions
            .iter()
            .find(|action| action.spec.kind.is_on_durable() && action.spec.target == name)
    }
}

// Publishing.
impl RunRecord {
    /// Adds a publisher identity and returns its index. `subscription` is the index of the client's own
    /// subscription, if it has one.
    pub fn add_publisher(
        &mut self,
        name: String,
        spec: &Publisher,
        subscription: Option<usize>,
        scenario: &Scenario,
    ) -> usize {
        let owns_name = spec.name.is_some() && scenario.owns_name(spec);
        if let Some(subscription) = subscription {
            self.subscriptions[subscription].begin_causal_past();
        }
        self.publishers.push(PublisherLog {
            name,
            spec: spec.clone(),
            owns_name,
            subscription,
            mismatches: BTreeSet::new(),
        });
        self.publishers.len() - 1
    }

    /// Draws and records the publisher's next sample, and returns its id. The caller sends the
    /// sample.
    pub fn publish(&mut self, publisher: usize, random: &mut Rng, at: Duration) -> usize {
        let log = &self.publishers[publisher];
        let spec = &log.spec;
        let topic = spec.topics[random.usize(..spec.topics.len())].clone();
        let value = random.u8(..100);
        let requested_priority = spec.priorities[random.usize(..spec.priorities.len())];
        let is_clear = value < spec.clears;
        let rule = self.rule.as_ref().filter(|rule| matches(&rule.pattern, &topic));
        let reliability = rule.and_then(|rule| rule.reliability).unwrap_or(spec.reliability);
        let strongest_order =
            if reliability == Reliability::BestEffort { Order::Publisher } else { Order::Total };
        let causes =
            log.subscription.map(|subscription| self.subscriptions[subscription].take_causes());
        self.published.push(PublishedSample {
            publisher,
            topic,
            // No filter takes a sample that has no value.
            value: if is_clear { 100 } else { value },
            size: if is_clear { 0 } else { spec.size.0 as usize },
            is_retained: spec.retain,
            is_clear,
            requested_priority,
            priority: rule.and_then(|rule| rule.priority).unwrap_or(requested_priority),
            reliability,
            order: log.order().min(strongest_order),
            lifespan: rule.and_then(|rule| rule.lifespan).or(spec.lifespan).map(|span| span.0),
            causes: causes.unwrap_or_default(),
            at,
            last_at: at,
            outcome: PublishOutcome::Pending,
            was_refused: false,
            settled_at: Duration::MAX,
        });
        self.published.len() - 1
    }

    /// Records the result that the library gave for publishing the sample with this id.
    pub fn settle(&mut self, id: usize, outcome: Result<Option<Stamp>, Error>, at: Duration) {
        let sample = &mut self.published[id];
        sample.settled_at = at;
        sample.was_refused = matches!(outcome, Err(Error::Refused(_) | Error::Denied(_)));
        sample.outcome = match outcome {
            Ok(Some(stamp)) => PublishOutcome::Stored(stamp),
            Ok(None) if sample.is_best_effort() => PublishOutcome::Relayed,
            Ok(None) => PublishOutcome::StoredBefore,
            Err(Error::OutcomeUnknown(_)) => PublishOutcome::Unknown,
            Err(_) => PublishOutcome::NotStored,
        };
    }
}

// Subscribing.
impl RunRecord {
    /// Adds a subscription that has yet to be requested, and returns its index.
    pub fn add_subscription(
        &mut self,
        name: String,
        subscriber: Subscriber,
        purpose: Purpose,
    ) -> usize {
        self.subscriptions.push(SubscriptionLog::new(name, subscriber, purpose));
        self.subscriptions.len() - 1
    }

    /// Adds a subscription to all dead letters and returns its index, unless the scenario has
    /// neither a shared group nor a stage.
    pub(crate) fn add_dead_letter_subscription(&mut self) -> Option<usize> {
        if !self.subscriptions.iter().any(|subscription| subscription.subscriber.has_outputs()) {
            return None;
        }
        let subscriber = Subscriber {
            patterns: vec![DEAD_LETTERS.into()],
            since_start: true,
            ..Subscriber::default()
        };
        Some(self.add_subscription(
            "the reader of dead letters".into(),
            subscriber,
            Purpose::DeadLetters,
        ))
    }

    /// Records a sample that came to the dead-letter subscription. `count` is the number of a stage's
    /// output, and `None` for a dead letter.
    pub(crate) fn record_dead_letter(
        &mut self,
        topic: &str,
        payload: &[u8],
        count: Option<i64>,
        at: Duration,
    ) {
        let group = topic.trim_start_matches("$dead/").to_owned();
        self.dead_letters.push(DeadLetter { group, id: id_in(payload), count, at });
    }

    /// If the subscription's group has been redriven, and the sample has another stamp than its original,
    /// records the sample as a copy. Returns whether it is one.
    pub(crate) fn record_if_redriven(
        &mut self,
        subscription: usize,
        payload: &[u8],
        stamp: Option<Stamp>,
    ) -> bool {
        let member = self.subscriptions[subscription].subscriber.member.as_ref();
        let is_redriven = self
            .begun_actions(ActionKind::Redrive)
            .any(|action| member.is_some_and(|member| member.name() == action.spec.target));
        let id = id_in(payload).filter(|&id| is_redriven && id < self.published.len());
        let (Some(id), Some(stamp)) = (id, stamp) else { return false };
        let mut deliveries = self.subscriptions.iter().flat_map(SubscriptionLog::samples);
        let original = self.published[id].outcome.stamp();
        let original = original.or_else(|| deliveries.find(|&(_, other)| other == id)?.0.stamp);
        drop(deliveries);
        let is_copy = original.is_some_and(|original| original != stamp);
        if is_copy {
            self.subscriptions[subscription].redriven.push((id, stamp));
        }
        is_copy
    }

    /// Records a delivery to a subscription. Returns the sample's id, or `None` if no such sample
    /// was published.
    pub fn deliver(
        &mut self,
        subscription: usize,
        (topic, payload): (&str, &[u8]),
        stamp: Option<Stamp>,
        granted: Granted,
        at: Duration,
    ) -> Option<usize> {
        let id = id_in(payload).filter(|&id: &usize| {
            self.published
                .get(id)
                .is_some_and(|sent| sent.topic == topic && sent.payload(id).as_bytes() == payload)
        });
        self.subscriptions[subscription].record_delivery(id, stamp, granted, at);
        id
    }
}

// The audits, which are the subscriptions that read history again at the end of a run.
impl RunRecord {
    /// Sets `audited_through` to the highest stamp that any client has seen. The checkers then require
    /// subscribers to get every matching sample up to that stamp.
    pub(crate) fn mark_audit_point(&mut self) {
        let acknowledged = self.published.iter().filter_map(|sample| sample.outcome.stamp());
        let delivered = self.subscriptions.iter().flat_map(|subscription| &subscription.deliveries);
        self.audited_through =
            acknowledged.chain(delivered.filter_map(|delivery| delivery.stamp)).max();
    }

    /// Adds the audits and returns their indices: a replay from each broker, and a resumption from
    /// each kept cursor and from its last execution timestamp.
    pub fn add_audits(&mut self, brokers: &[String]) -> Range<usize> {
        self.mark_audit_point();
        let first_audit = self.subscriptions.len();
        self.add_replays(brokers);
        for original in 0..first_audit.min(SUBSCRIBERS_RESUMED) {
            self.add_resumptions(original);
        }
        first_audit..self.subscriptions.len()
    }

    /// Adds a replay of all history from each broker, and a read of the retained values if any exist.
    fn add_replays(&mut self, brokers: &[String]) {
        let patterns = self.all_patterns();
        // Replays use total order if any subscriber does, so that their sequences can be compared.
        let has_total_order = self
            .subscriptions
            .iter()
            .any(|subscription| subscription.subscriber.order == Some(Order::Total));
        for broker in brokers {
            let subscriber = Subscriber {
                broker: Some(broker.clone()),
                patterns: patterns.clone(),
                order: has_total_order.then_some(Order::Total),
                since_start: true,
                ..Subscriber::default()
            };
            if self.published.iter().any(|sample| sample.is_retained) {
                let values =
                    Subscriber { since_start: false, retained: true, ..subscriber.clone() };
                self.add_subscription(
                    format!("the retained values from {broker}"),
                    values,
                    Purpose::Selection,
                );
            }
            self.add_subscription(format!("the replay from {broker}"), subscriber, Purpose::Replay);
        }
    }

    /// For each cursor that the subscription with the index `of` has kept, adds an audit that resumes from
    /// the cursor and one that resumes from its last execution timestamp.
    fn add_resumptions(&mut self, of: usize) {
        let original = &self.subscriptions[of];
        if original.subscriber.starts_with_selection()
            || !matches!(original.purpose, Purpose::Subscriber)
        {
            return;
        }
        let name = original.name.clone();
        let subscriber = Subscriber {
            patterns: original.subscriber.patterns.clone(),
            percent: original.subscriber.percent,
            reliability: original.subscriber.reliability,
            order: Some(original.subscriber.qos().order()),
            ..Subscriber::default()
        };
        for (executed, cursor) in original.kept_cursors() {
            let starts = [
                ("timestamp", cursor.executed_through().into()),
                ("cursor", tidings_client_core::After::Cursor(cursor.into())),
            ];
            for (kind, after) in starts {
                let name = format!("{name} resumed from its {kind} after {executed} samples");
                self.add_subscription(
                    name,
                    subscriber.clone(),
                    Purpose::Resume { of, executed, after },
                );
            }
        }
    }
}

/// The sample id in a payload that begins `{"id":7,`, or in a step's output, which is `id:7`.
fn id_in(payload: &[u8]) -> Option<usize> {
    str::from_utf8(payload).ok()?.split([':', ',']).nth(1)?.parse().ok()
}
