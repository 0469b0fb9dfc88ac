//! The records of subscriptions: what each received, executed and was told.
//!
//! An audit is a subscription that reads the stored samples again at the end of a run, so that they can be
//! checked. "Consumer group" means a durable subscription, a shared or standby group, or a stage.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use tidings_client_core::{After, Error, Event, MemberRole};
use tidings_protocol::wire::{Gap, SkipReason};
use tidings_protocol::{Cursor, Order, Priority, Reliability, Stamp};

use crate::scenario::Subscriber;

/// How many of one subscriber's cursors are resumed from at the end.
const CURSORS_KEPT: usize = 2;

/// The QoS that a delivered sample states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Granted {
    /// The weaker of the offered and the requested reliability.
    pub reliability: Reliability,
    /// The weaker of the offered and the requested order.
    pub order: Order,
    /// The priority with which the sample was published.
    pub priority: Priority,
}

/// One sample that the library gave to a subscriber.
#[derive(Clone, Copy, Debug)]
pub struct Delivery {
    /// The sample's id. `None` unless topic and payload are exactly those of a published sample.
    pub id: Option<usize>,
    /// The stamp that came with the sample. A best-effort sample has none.
    pub stamp: Option<Stamp>,
    /// The QoS that came with the sample.
    pub granted: Granted,
    /// When the subscriber took the sample.
    pub at: Duration,
    /// The subscriber's incarnation at that time.
    pub incarnation: u32,
    /// How many samples the subscriber had executed by then.
    pub executed_before: usize,
    /// The subscriber's role in its consumer group at that time.
    pub role: MemberRole,
}

/// An acknowledgement by a member of a durable subscription or group.
#[derive(Clone, Copy, Debug)]
pub struct Acknowledgement {
    /// The id of the acknowledged sample.
    pub id: usize,
    /// The role in which the member had received the sample.
    pub role: MemberRole,
    /// When the member acknowledged the sample.
    pub at: Duration,
    /// Whether the cluster has confirmed that it saved the acknowledgement.
    pub is_confirmed: bool,
}

/// A refusal by a member of a shared group.
#[derive(Clone, Copy, Debug)]
pub struct RefusedAttempt {
    /// The id of the refused sample.
    pub id: usize,
    /// The number of the attempt, from 1.
    pub attempt: u32,
    /// How long the sample must wait for its next attempt. `None` if the member gave it up.
    pub wait: Option<Duration>,
    /// When the member refused the sample.
    pub at: Duration,
    /// When the cluster confirmed that it had saved the refusal.
    pub confirmed_at: Option<Duration>,
}

/// A sample on a `$dead/` topic: a shared group's dead letter, or the output of a stage's step.
#[derive(Clone, Debug)]
pub struct DeadLetter {
    /// The name of the consumer group that stored the sample.
    pub group: String,
    /// The id of the published sample that the payload names, if the payload can be read.
    pub id: Option<usize>,
    /// For a step's output, its number from 1 according to the stage's state.
    pub count: Option<i64>,
    /// When the reader of dead letters got the sample.
    pub at: Duration,
}

/// An event that says that a topic missed its deadline, or that it resumed.
#[derive(Clone, Debug)]
pub struct DeadlineEvent {
    /// The topic that fell silent or resumed.
    pub topic: String,
    /// True if the deadline was missed, and false if the topic resumed.
    pub is_missed: bool,
    /// When the subscriber took the event.
    pub at: Duration,
    /// The subscriber's incarnation at that time.
    pub incarnation: u32,
    /// How many deliveries preceded the event.
    pub delivered_before: usize,
}

/// Why a subscription exists, which decides what it must receive.
#[derive(Clone, Debug, Default)]
pub enum Purpose {
    /// One of the scenario's subscribers.
    #[default]
    Subscriber,
    /// An audit that reads all of history from one broker.
    Replay,
    /// An audit that reads each topic's retained value or last samples from one broker.
    Selection,
    /// A replay of all history from a node that was restored from the backup.
    Restored {
        /// When the backup began.
        as_of: Duration,
    },
    /// The subscription that follows all groups' dead letters throughout the run.
    DeadLetters,
    /// An audit that resumes another subscription from a point in its past.
    Resume {
        /// The index of the original subscription.
        of: usize,
        /// How many samples the original had executed at the point of resumption.
        executed: usize,
        /// The cursor or last execution timestamp that the original had at that point.
        after: After,
    },
}

/// One subscribe request, which lasts until the subscriber crashes or is fenced.
#[derive(Clone, Copy, Debug)]
pub struct Incarnation {
    /// When the request was made.
    pub requested_at: Duration,
    /// When the request was confirmed, if it was.
    pub confirmed_at: Option<Duration>,
}

/// One subscription, across all restarts of its subscriber.
#[derive(Clone, Debug, Default)]
pub struct SubscriptionLog {
    /// What violations call the subscription, such as `s1` or "the replay from n2".
    pub name: String,
    /// What the subscription requests.
    pub subscriber: Subscriber,
    /// Whether the subscription is one of the scenario's or an audit.
    pub purpose: Purpose,
    /// When the request was made that fixed the subscription's starting point.
    pub requested_at: Duration,
    /// When the subscription was first confirmed.
    pub confirmed_at: Option<Duration>,
    /// Every sample that was delivered, in order, including repeats.
    pub deliveries: Vec<Delivery>,
    /// The ids of the samples that the subscriber finished, in that order. Members of consumer
    /// groups have `acknowledgements` instead.
    pub executed: Vec<usize>,
    /// How many samples the subscriber was told were skipped, by reason.
    pub skipped: BTreeMap<SkipReason, u64>,
    /// The gaps that the subscriber was told of.
    pub gaps: Vec<Gap>,
    /// For a member of a consumer group, the samples that it acknowledged.
    pub acknowledgements: Vec<Acknowledgement>,
    /// For a member of a shared group, the stored samples that it refused.
    pub refusals: Vec<RefusedAttempt>,
    /// For such a member, the id and the new stamp of each redriven copy that it got. These are not among
    /// the `deliveries`.
    pub redriven: Vec<(usize, Stamp)>,
    /// The fencing numbers under which the subscriber was the holder, each with whether the subscriber
    /// knows that it no longer holds under that number.
    pub leases: BTreeMap<u64, bool>,
    /// The QoS properties about which the subscriber got a mismatch event.
    pub mismatches: BTreeSet<&'static str>,
    /// The deadline events, in order.
    pub deadline_events: Vec<DeadlineEvent>,
    /// Whether the subscriber was ever told that its latency budget was broken.
    pub budget_was_broken: bool,
    /// The times at which the subscriber moved to another broker.
    pub failovers: Vec<Duration>,
    /// The number of the present incarnation, from 0. It rises whenever the subscriber starts over.
    pub incarnation: u32,
    /// Each incarnation in which the subscriber made a request, by number.
    pub incarnations: BTreeMap<u32, Incarnation>,
    /// Whether this is an HTTP event stream, which begins a new incarnation with each connection.
    pub is_over_http: bool,
    /// When the subscription came to its planned end, or why it failed. `None` while it runs.
    pub ended: Option<Result<Duration, Error>>,
    /// A random choice of past cursors, each with how many samples had been executed by then.
    cursors: Vec<(usize, Cursor)>,
    /// If the client also publishes, the ids that were delivered since it last published.
    causes: Option<Vec<usize>>,
}

impl SubscriptionLog {
    pub(super) fn new(name: String, subscriber: Subscriber, purpose: Purpose) -> Self {
        Self { name, subscriber, purpose, ..Self::default() }
    }

    /// Records an event other than a sample that the subscription yielded.
    pub fn record_event(&mut self, event: &Event, at: Duration) {
        match event {
            Event::Subscribed => {
                self.confirmed_at.get_or_insert(at);
                if let Some(incarnation) = self.incarnations.get_mut(&self.incarnation) {
                    incarnation.confirmed_at.get_or_insert(at);
                }
            }
            Event::Skipped { reason, count, .. } => {
                *self.skipped.entry(*reason).or_default() += count
            }
            Event::Gap(gap) => self.gaps.push(*gap),
            Event::Failover { .. } => self.failovers.push(at),
            Event::Mismatch(mismatch) => {
                self.mismatches.insert(mismatch.shortfall.property());
            }
            Event::BudgetBroken { .. } => self.budget_was_broken = true,
            Event::DeadlineMissed { topic, .. } | Event::Resumed { topic, .. } => {
                self.deadline_events.push(DeadlineEvent {
                    topic: topic.clone(),
                    is_missed: matches!(event, Event::DeadlineMissed { .. }),
                    at,
                    incarnation: self.incarnation,
                    delivered_before: self.deliveries.len(),
                });
            }
            _ => {}
        }
    }

    /// The time whose stored samples the subscription sees: when the backup began if it reads a restored
    /// node, and otherwise when it was requested.
    pub fn as_of(&self) -> Duration {
        if let Purpose::Restored { as_of } = self.purpose { as_of } else { self.requested_at }
    }

    /// Starts to track which samples the client's next publishes depend on, for a new publisher identity.
    /// They depend on all that has been executed, since that is in the cursor which the client resumes
    /// from.
    pub(super) fn begin_causal_past(&mut self) {
        self.causes = Some(self.executed.clone());
    }

    /// The ids that were delivered since the last call, which the client's next sample depends on.
    pub(super) fn take_causes(&mut self) -> Vec<usize> {
        self.causes.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// The cursors to resume from at the end, each with how many samples had been executed by then.
    pub(super) fn kept_cursors(&self) -> Vec<(usize, Cursor)> {
        self.cursors.clone()
    }

    /// Appends a delivery with the role `Plain`, which the caller changes for a member of a consumer group.
    /// `id` is `None` if no such sample was published.
    pub(super) fn record_delivery(
        &mut self,
        id: Option<usize>,
        stamp: Option<Stamp>,
        granted: Granted,
        at: Duration,
    ) {
        self.deliveries.push(Delivery {
            id,
            stamp,
            granted,
            at,
            incarnation: self.incarnation,
            executed_before: self.executed.len(),
            role: MemberRole::Plain,
        });
        if let Some(causes) = &mut self.causes {
            causes.extend(id);
        }
    }

    /// Records that the subscriber knows that it is no longer the holder, under any fencing number that it
    /// had.
    pub(crate) fn lose_leases(&mut self) {
        for is_lost in self.leases.values_mut() {
            *is_lost = true;
        }
    }

    /// Whether the subscriber has restarted or moved to another broker.
    pub(crate) fn was_interrupted(&self) -> bool {
        self.incarnation > 0 || !self.failovers.is_empty()
    }

    /// When the subscription came to its planned end. `None` while it runs, or if it failed.
    pub(crate) fn completed_at(&self) -> Option<Duration> {
        self.ended.as_ref()?.as_ref().ok().copied()
    }

    /// Records that the subscriber has finished a sample. `cursor` gives the cursor with that
    /// sample done, and is called only if reservoir sampling keeps that cursor for the audits.
    pub fn execute(
        &mut self,
        id: Option<usize>,
        random: &mut Rng,
        cursor: impl FnOnce() -> Cursor,
    ) {
        self.executed.extend(id);
        if random.usize(..self.executed.len().max(1)) < CURSORS_KEPT {
            if self.cursors.len() == CURSORS_KEPT {
                self.cursors.swap_remove(random.usize(..CURSORS_KEPT));
            }
            self.cursors.push((self.executed.len(), cursor()));
        }
    }

    /// The deliveries of published samples, with their ids.
    pub fn samples(&self) -> impl Iterator<Item = (&Delivery, usize)> + Clone {
        self.deliveries.iter().filter_map(|delivery| Some((delivery, delivery.id?)))
    }
}
