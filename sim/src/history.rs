//! What the clients did and saw, which is all that the checkers are given. Simulated and live runs
//! record it alike. Times count from the start of the run.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use tidings_client::{After, Cursor, Error, Event, Order, Priority, Reliability, Stamp};

use crate::scenario::{Publisher, Scenario, Subscriber};

/// How many of one subscriber's cursors are resumed from at the end, and of how many subscribers.
const CURSORS_KEPT: usize = 2;
const SUBSCRIBERS_PROBED: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Pending,
    Stored(Stamp),
    Relayed,
    NotStored,
    Unknown,
}

/// One publish call. Its place in [`History::published`] is its id, which its payload carries.
#[derive(Clone, Debug)]
pub struct Published {
    /// The publisher, counted anew each time that it starts.
    pub publisher: usize,
    pub topic: String,
    pub value: u8,
    pub size: usize,
    pub priority: Priority,
    pub reliability: Reliability,
    pub order: Option<Order>,
    pub lifespan: Option<Duration>,
    pub at: Duration,
    pub fate: Fate,
    pub settled_at: Duration,
}

impl Published {
    /// JSON, padded with spaces to its size.
    pub fn payload(&self, id: usize) -> String {
        let json = format!(r#"{{"id":{id},"value":{}}}"#, self.value);
        let padding = " ".repeat(self.size.saturating_sub(json.len()));
        json + &padding
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Delivery {
    /// `None` unless topic and payload are exactly those of a published sample.
    pub id: Option<usize>,
    pub stamp: Option<Stamp>,
    pub at: Duration,
    /// How many times the subscriber had restarted, and how many samples it had executed.
    pub life: u32,
    pub executed_before: usize,
}

#[derive(Clone, Debug)]
pub enum Purpose {
    /// One of the scenario's subscribers.
    Subscriber,
    /// All of history from one broker, at the end.
    Replay,
    /// The rest of another reading, of which `executed` samples were done.
    Resume { of: usize, executed: usize, after: After },
}

/// One subscription, across all restarts of its subscriber.
#[derive(Clone, Debug)]
pub struct Reading {
    pub name: String,
    pub wants: Subscriber,
    pub purpose: Purpose,
    pub requested_at: Duration,
    pub confirmed_at: Option<Duration>,
    pub deliveries: Vec<Delivery>,
    /// Ids, in the order in which they were acknowledged.
    pub executed: Vec<usize>,
    pub skipped: u64,
    pub gaps: u64,
    /// When it moved to another broker.
    pub moves: Vec<Duration>,
    pub life: u32,
    pub ended: Option<Result<Duration, Error>>,
    cursors: Vec<(usize, Cursor)>,
}

#[derive(Debug, Default)]
pub struct History {
    pub published: Vec<Published>,
    pub readings: Vec<Reading>,
    /// The highest stamp that any client had seen when the closing audits began.
    pub audited_through: Option<Stamp>,
    pub ended_at: Duration,
}

impl History {
    /// Draws the next sample, and returns its id.
    pub fn publish(
        &mut self,
        publisher: usize,
        plan: &Publisher,
        random: &mut Rng,
        at: Duration,
    ) -> usize {
        self.published.push(Published {
            publisher,
            topic: plan.topics[random.usize(..plan.topics.len())].clone(),
            value: random.u8(..100),
            size: plan.size.0 as usize,
            priority: plan.priorities[random.usize(..plan.priorities.len())],
            reliability: plan.reliability,
            order: plan.order,
            lifespan: plan.lifespan.map(|span| span.0),
            at,
            fate: Fate::Pending,
            settled_at: Duration::MAX,
        });
        self.published.len() - 1
    }

    pub fn settle(&mut self, id: usize, outcome: Result<Option<Stamp>, Error>, at: Duration) {
        self.published[id].settled_at = at;
        self.published[id].fate = match outcome {
            Ok(stamp) => stamp.map_or(Fate::Relayed, Fate::Stored),
            Err(Error::OutcomeUnknown(_)) => Fate::Unknown,
            Err(_) => Fate::NotStored,
        };
    }

    /// Whether every subscriber that starts at time zero has been confirmed.
    pub fn is_ready(&self) -> bool {
        self.readings
            .iter()
            .all(|reading| reading.confirmed_at.is_some() || !reading.wants.at.0.is_zero())
    }

    /// How long a run waits after the publishing for everything to arrive. Slow subscribers get
    /// the time that their own work takes.
    pub fn patience(&self, scenario: &Scenario) -> Duration {
        let slowest =
            scenario.subscribers.iter().map(|wants| wants.work.0).max().unwrap_or_default();
        scenario.recovery_bound().max(Duration::from_secs(30))
            + slowest * self.published.len() as u32
    }

    /// Returns the reading's place.
    pub fn add_reading(&mut self, name: String, wants: Subscriber, purpose: Purpose) -> usize {
        let (deliveries, executed, moves, cursors) = Default::default();
        self.readings.push(Reading {
            name,
            wants,
            purpose,
            requested_at: Duration::ZERO,
            confirmed_at: None,
            deliveries,
            executed,
            skipped: 0,
            gaps: 0,
            moves,
            life: 0,
            ended: None,
            cursors,
        });
        self.readings.len() - 1
    }

    /// Returns the sample's id.
    pub fn deliver(
        &mut self,
        reading: usize,
        topic: &str,
        payload: &[u8],
        stamp: Option<Stamp>,
        at: Duration,
    ) -> Option<usize> {
        let number = str::from_utf8(payload)
            .ok()
            .and_then(|text| text.split([':', ',']).nth(1)?.parse().ok());
        let id = number.filter(|&id: &usize| {
            self.published
                .get(id)
                .is_some_and(|sent| sent.topic == topic && sent.payload(id).as_bytes() == payload)
        });
        let Reading { deliveries, executed, life, .. } = &mut self.readings[reading];
        deliveries.push(Delivery { id, stamp, at, life: *life, executed_before: executed.len() });
        id
    }

    /// Adds the readings that close a run, and returns their places: a replay from each broker,
    /// and a resumption from each kept cursor and from its last execution timestamp.
    pub fn add_audits(&mut self, brokers: &[String]) -> std::ops::Range<usize> {
        let acknowledged = self.published.iter().filter_map(|sample| match sample.fate {
            Fate::Stored(stamp) => Some(stamp),
            _ => None,
        });
        let delivered = self.readings.iter().flat_map(|reading| &reading.deliveries);
        self.audited_through =
            acknowledged.chain(delivered.filter_map(|delivery| delivery.stamp)).max();
        let first = self.readings.len();
        let topics = self.published.iter().map(|sample| sample.topic.as_str());
        let hidden: BTreeSet<&str> = topics.filter(|topic| topic.starts_with('$')).collect();
        let everything: Vec<String> = hidden.into_iter().chain(["#"]).map(String::from).collect();
        for broker in brokers {
            let patterns = everything.clone();
            let wants = Subscriber {
                broker: Some(broker.clone()),
                patterns,
                since_start: true,
                ..Subscriber::default()
            };
            self.add_reading(format!("the replay from {broker}"), wants, Purpose::Replay);
        }
        for of in 0..first.min(SUBSCRIBERS_PROBED) {
            let Reading { name, wants, cursors, .. } = self.readings[of].clone();
            let Subscriber { patterns, percent, reliability, .. } = wants;
            let wants = Subscriber { patterns, percent, reliability, ..Subscriber::default() };
            for (executed, cursor) in cursors {
                let places =
                    [("timestamp", cursor.executed_through().into()), ("cursor", cursor.into())];
                for (kind, after) in places {
                    let name = format!("{name} resumed from its {kind} after {executed} samples");
                    self.add_reading(name, wants.clone(), Purpose::Resume { of, executed, after });
                }
            }
        }
        first..self.readings.len()
    }
}

impl Reading {
    pub fn note(&mut self, event: &Event, at: Duration) {
        match event {
            Event::Subscribed => _ = self.confirmed_at.get_or_insert(at),
            Event::Skipped { count, .. } => self.skipped += count,
            Event::Gap(_) => self.gaps += 1,
            Event::Failover { .. } => self.moves.push(at),
            _ => {}
        }
    }

    /// `cursor` gives the cursor with this sample done. A fair few of those are kept.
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
}
