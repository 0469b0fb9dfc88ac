//! Draws the operations of one of the scenario's keyed clients, from what that client has learnt so far.
//!
//! Clients of one rate act at the same instants, so that their writes meet in the leader's uncommitted entries.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use tidings_protocol::Stamp;
use tidings_protocol::keyed::{CronLine, Timing};

use crate::history::{
    KeyedOutcome, KeyedRecord, KeyedRequest, ScheduleRequest, Step, StepKind, WriteRequest,
};
use crate::scenario::{KeyedClient, Workload};

pub struct WorkloadRunner {
    spec: KeyedClient,
    /// When the next operation is due.
    next_at: Duration,
    ends_at: Duration,
    /// The revision of each key, or the last conditional write on each topic, as the client last heard it.
    revisions: BTreeMap<String, Option<Stamp>>,
    /// The client's last write that had an id and was stored.
    repeatable: Option<WriteRequest>,
}

impl WorkloadRunner {
    /// While this many operations await their outcomes, the client skips those that fall due.
    pub const MAX_IN_FLIGHT: usize = 12;

    pub fn new(spec: KeyedClient, ends_at: Duration) -> Self {
        Self {
            spec,
            next_at: Duration::ZERO,
            ends_at,
            revisions: BTreeMap::new(),
            repeatable: None,
        }
    }

    pub fn restart(&mut self) {
        self.revisions.clear();
        self.repeatable = None;
    }

    pub fn is_finished(&self) -> bool {
        self.next_at >= self.ends_at
    }

    pub fn next_at(&self) -> Option<Duration> {
        (!self.is_finished()).then_some(self.next_at)
    }

    /// How many operations to begin now. Some of the `ended` ones are followed at once by another, which
    /// finds out whether all replicas already show their effect.
    pub fn count_due(&mut self, ended: usize, random: &mut Rng, now: Duration) -> usize {
        let is_due = now >= self.next_at;
        if is_due {
            let interval = self.spec.interval();
            self.next_at = interval * (now.as_nanos() / interval.as_nanos() + 1) as u32;
        }
        if now >= self.ends_at {
            return 0;
        }
        usize::from(is_due) + (0..ended).filter(|_| random.u8(..4) == 0).count()
    }

    /// Takes note of the revisions in the outcomes of the `ended` operations.
    pub fn learn(&mut self, ended: &[usize], record: &KeyedRecord) {
        for operation in ended.iter().map(|&index| &record.operations[index]) {
            match (&operation.request, &operation.outcome) {
                (KeyedRequest::Get(topic), KeyedOutcome::Value(value)) => {
                    let revision = value.as_ref().map(|(sighting, _)| sighting.stamp);
                    self.revisions.insert(topic.clone(), revision);
                }
                (KeyedRequest::Write(write), &KeyedOutcome::ConditionFailed(index, current)) => {
                    self.revisions.insert(write.conditions[index].0.clone(), current);
                }
                (KeyedRequest::Write(write), &KeyedOutcome::Stored(first)) => {
                    // The revisions of the later steps come with the next read or failed condition.
                    let Step { topic, kind } = &write.steps[0];
                    self.revisions
                        .insert(topic.clone(), (*kind != StepKind::Delete).then_some(first));
                    if !write.ids.is_empty() {
                        self.repeatable = Some(write.clone());
                    }
                }
                _ => {}
            }
        }
    }

    /// Draws the next operation of `record`. `latest` is the latest stamp that the client knows.
    pub fn draw(
        &self,
        record: &KeyedRecord,
        latest: Option<Stamp>,
        random: &mut Rng,
        now: Duration,
    ) -> KeyedRequest {
        let label = format!("op{}", record.operations.len());
        let mut write = match (self.spec.workload, random.u8(..20), &self.repeatable) {
            (Workload::Ids, ..) => return KeyedRequest::Write(self.draw_with_id(random, now)),
            (Workload::Schedules, ..) => return self.draw_on_schedule(label, latest, random),
            // A repeat gets its first outcome, although its conditions no longer hold.
            (_, 0, Some(earlier)) => return KeyedRequest::Write(earlier.clone()),
            (Workload::Conditions, ..) => self.draw_conditional(random),
            (Workload::Bucket, 0..8, _) => return KeyedRequest::Get(self.draw_topic(random)),
            (Workload::Bucket, 8, _) => return KeyedRequest::ListKeys(self.spec.name.clone()),
            (Workload::Bucket, 9..12, _) => self.draw_transaction(random),
            (Workload::Bucket, ..) => self.draw_on_key(random),
        };
        if random.u8(..5) == 0 {
            write.ids.push(label.clone());
        }
        KeyedRequest::Write(WriteRequest { label, size: self.spec.size, ..write })
    }

    fn draw_topic(&self, random: &mut Rng) -> String {
        self.spec.topic(random.usize(..self.spec.items))
    }

    fn draw_delay(&self, random: &mut Rng) -> Duration {
        Duration::from_millis(random.u64(1..=self.spec.delay.0.as_millis() as u64))
    }

    /// The condition that the topic is as the client last heard.
    fn condition_on(&self, topic: &str) -> (String, Option<Stamp>) {
        (topic.to_owned(), self.revisions.get(topic).copied().flatten())
    }

    fn outbox_step(&self) -> Step {
        Step { topic: self.spec.outbox_topic(), kind: StepKind::Publish }
    }

    fn draw_key_step(&self, topic: String, random: &mut Rng) -> Step {
        let kind = match random.u8(..5) {
            0 => StepKind::Delete,
            1 => StepKind::Put { ttl: Some(self.draw_delay(random)) },
            _ => StepKind::Put { ttl: None },
        };
        Step { topic, kind }
    }

    /// A put or a deletion: plain, as a compare-and-set, or only if the key is absent.
    fn draw_on_key(&self, random: &mut Rng) -> WriteRequest {
        let topic = self.draw_topic(random);
        let conditions = match random.u8(..6) {
            0 | 1 => Vec::new(),
            2 => vec![(topic.clone(), None)],
            _ => vec![self.condition_on(&topic)],
        };
        WriteRequest {
            conditions,
            steps: vec![self.draw_key_step(topic, random)],
            ..Default::default()
        }
    }

    /// Changes to up to three keys under conditions on up to two, with a sample for the outbox among them.
    fn draw_transaction(&self, random: &mut Rng) -> WriteRequest {
        let first = random.usize(..self.spec.items);
        let mut steps = Vec::new();
        for item in (first..).take(random.usize(2..=3).min(self.spec.items)) {
            steps.push(self.draw_key_step(self.spec.topic(item % self.spec.items), random));
        }
        steps.insert(random.usize(..=steps.len()), self.outbox_step());
        let conditions =
            (0..random.usize(..=2)).map(|_| self.condition_on(&self.draw_topic(random)));
        WriteRequest { conditions: conditions.collect(), steps, ..Default::default() }
    }

    /// A sample, or an atomic batch, that must follow the topic's last conditional write.
    fn draw_conditional(&self, random: &mut Rng) -> WriteRequest {
        let step = Step { topic: self.draw_topic(random), kind: StepKind::Publish };
        let conditions = vec![self.condition_on(&step.topic)];
        let steps = match random.u8(..6) {
            0 => vec![step.clone(), self.outbox_step(), step],
            1 => vec![step, self.outbox_step()],
            _ => vec![step],
        };
        WriteRequest { conditions, steps, ..Default::default() }
    }

    /// A write whose number decides its id, topic and shape, so that all clients draw the same ones. Most
    /// numbers are recent, and some are old. One write in eight has other content.
    fn draw_with_id(&self, random: &mut Rng, now: Duration) -> WriteRequest {
        let newest = (now.as_secs_f64() * self.spec.rate) as usize;
        let oldest = if random.u8(..4) == 0 { 0 } else { newest.saturating_sub(1) };
        let number = random.usize(oldest..=newest);
        // Neighbouring numbers have the same id on different topics, where it counts apart.
        let (id, items) = (number / self.spec.items, self.spec.items);
        let step = |offset| Step {
            topic: self.spec.topic((number + offset) % items),
            kind: StepKind::Publish,
        };
        let (ids, steps) = match number % 7 {
            0 => (vec![id.to_string()], vec![step(0), self.outbox_step(), step(1)]),
            1 => (vec![id.to_string(), format!("{id}b")], vec![step(0), step(0)]),
            _ => (vec![id.to_string()], vec![step(0)]),
        };
        let variant = if random.u8(..8) == 0 { "other" } else { "usual" };
        let label = format!("{}-{number}-{variant}", self.spec.name);
        WriteRequest { label, ids, steps, ..Default::default() }
    }

    fn draw_on_schedule(
        &self,
        label: String,
        latest: Option<Stamp>,
        random: &mut Rng,
    ) -> KeyedRequest {
        let name = format!("{}/{}", self.spec.name, random.usize(..self.spec.items));
        let delay = self.draw_delay(random);
        let mut period = None;
        let timing = match (random.u8(..20), latest) {
            (0..4, _) => return KeyedRequest::Cancel(name),
            (4..8, _) => return KeyedRequest::Inspect(name),
            (8, _) => return KeyedRequest::ListSchedules(name),
            (9 | 10, _) => {
                let seconds = random.u64(1..=2);
                period = Some(Duration::from_secs(seconds));
                let line = format!("*/{seconds} * * * * *");
                Timing::Cron(CronLine { line, time_zone: "Europe/Berlin".into() })
            }
            // This time may have passed already.
            (11..14, Some(latest)) => Timing::At(latest.time() + delay),
            _ => Timing::After(delay),
        };
        let is_retained = period.is_none() && random.u8(..4) == 0;
        let topic = if is_retained { self.spec.retained_topic() } else { self.draw_topic(random) };
        let (user, size) = (self.spec.user_name(), self.spec.size);
        KeyedRequest::Schedule(ScheduleRequest {
            label,
            name,
            topic,
            timing,
            period,
            is_retained,
            user,
            size,
        })
    }
}
