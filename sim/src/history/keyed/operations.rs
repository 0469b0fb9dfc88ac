//! The records of keyed operations: what a client asked for, when, and what it was told.

use std::time::Duration;

use tidings_protocol::keyed::Timing;
use tidings_protocol::{Stamp, Timestamp};

use super::caller::Caller;
use super::readers::Sighting;

/// What one action of a write does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepKind {
    /// Sets a key.
    Put {
        /// The key's TTL, in whole milliseconds.
        ttl: Option<Duration>,
    },
    /// Deletes a key.
    Delete,
    /// Stores a sample.
    Publish,
}

/// One action of a write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Step {
    /// A key's topic, or the topic to publish on.
    pub topic: String,
    /// What the action does there.
    pub kind: StepKind,
}

/// One atomic write.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WriteRequest {
    /// Names the write's content. Only writes that repeat each other have the same label.
    pub label: String,
    /// No id, one for the whole write, or one for each step.
    pub ids: Vec<String>,
    /// Each topic with the revision, or the last conditional write, that it must have.
    pub conditions: Vec<(String, Option<Stamp>)>,
    /// The actions, in order.
    pub steps: Vec<Step>,
    /// The number of bytes to which each payload is padded.
    pub size: usize,
}

/// The payload of step `index` of the write or schedule with this label.
fn payload(label: &str, index: usize, size: usize) -> String {
    let text = format!("{label}#{index}");
    let padding = " ".repeat(size.saturating_sub(text.len()));
    text + &padding
}

impl WriteRequest {
    /// The payload of the step with this index.
    pub fn payload(&self, index: usize) -> String {
        payload(&self.label, index, self.size)
    }

    /// The write's first id, with the topic for which the id counts.
    pub fn scoped_id(&self) -> Option<(&str, &str)> {
        Some((self.id_topic(), self.ids.first()?))
    }

    /// The topic that decides the write's lane: that of the first condition, or else the one of its ids.
    pub fn home_topic(&self) -> &str {
        self.conditions.first().map_or(self.id_topic(), |(topic, _)| topic)
    }

    /// The least key that is written, or else the topic with the condition, or else the least topic.
    fn id_topic(&self) -> &str {
        let keys = self.steps.iter().filter(|step| step.kind != StepKind::Publish);
        let topics = || self.steps.iter().map(|step| &step.topic);
        let conditional =
            topics().find(|&topic| self.conditions.iter().any(|(other, _)| other == topic));
        keys.map(|step| &step.topic)
            .min()
            .or(conditional)
            .or(topics().min())
            .expect("a write has a step")
    }
}

/// A request to make or replace a schedule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ScheduleRequest {
    /// Names this request alone, in the payload of its sample.
    pub label: String,
    /// The schedule's name, which other requests use too.
    pub name: String,
    /// The topic to publish on.
    pub topic: String,
    /// When the schedule fires.
    pub timing: Timing,
    /// For a cron line, the time between two due times. They are its multiples since 1970.
    pub period: Option<Duration>,
    /// Whether the sample is retained.
    pub is_retained: bool,
    /// The user that makes the schedule. `None` for an administrator.
    pub user: Option<String>,
    /// The number of bytes to which the payload is padded.
    pub size: usize,
}

impl ScheduleRequest {
    /// The payload of the schedule's sample.
    pub fn payload(&self) -> String {
        payload(&self.label, 0, self.size)
    }
}

/// What a keyed client asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeyedRequest {
    /// The value of the key with this topic.
    Get(String),
    /// The keys of this bucket.
    ListKeys(String),
    /// A write of keys or samples.
    Write(WriteRequest),
    /// A new schedule.
    Schedule(ScheduleRequest),
    /// The end of the schedule of this name.
    Cancel(String),
    /// The pending schedule of this name.
    Inspect(String),
    /// The pending schedules of the lane that has this name.
    ListSchedules(String),
}

impl KeyedRequest {
    /// Whether the request may store something.
    pub fn is_write(&self) -> bool {
        matches!(self, Self::Write(_) | Self::Schedule(_) | Self::Cancel(_))
    }
}

/// What a client was told of an operation. A stamp is that of a write's first step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeyedOutcome {
    /// No outcome has come, or the client has given up or crashed. A write may be stored, now or later.
    Unknown,
    /// The write or the cancellation was stored.
    Stored(Stamp),
    /// The write repeats one that was stored.
    Duplicate(Stamp),
    /// The schedule was stored, and is first due at this time.
    Scheduled(Stamp, Timestamp),
    /// There was no key to delete, or no schedule to cancel.
    NotFound,
    /// The condition with this index did not hold, since its topic had this revision.
    ConditionFailed(usize, Option<Stamp>),
    /// Other content was stored under the write's id.
    IdReused(Stamp),
    /// The client gave up before it had sent the write.
    Withdrawn,
    /// The request was refused, for this reason.
    Refused(String),
    /// The user lacks the right, or has been revoked.
    Denied,
    /// The key's value, with the time at which it expires.
    Value(Option<(Box<Sighting>, Option<Timestamp>)>),
    /// The keys without their bucket, or the names of the schedules.
    Names(Vec<String>),
    /// When the pending schedule is next due, and whether it repeats.
    Schedule(Option<(Timestamp, bool)>),
}

/// One keyed operation. It took effect, if at all, between `began_at` and `ended_at`.
#[derive(Clone, Debug)]
pub struct Operation {
    /// The client's name, such as `k1`.
    pub client: String,
    /// How often the client had restarted.
    pub incarnation: u32,
    /// Whether the client is one of the scenario's or an audit.
    pub caller: Caller,
    /// What the client asked for.
    pub request: KeyedRequest,
    /// The latest stamp that the client had been given by then: of its own writes, its reads and its watch.
    pub causal_past: Option<Stamp>,
    /// For an audit, the cluster time at which the audit began.
    pub audit_time: Timestamp,
    /// When the client asked.
    pub began_at: Duration,
    /// When the outcome came or the client gave up. `None` until then, and after a crash.
    pub ended_at: Option<Duration>,
    /// What the client was told.
    pub outcome: KeyedOutcome,
}

impl Operation {
    /// Whether an audit has found a timer that has yet to run: a key with a TTL, a schedule that fires
    /// once, or a repeating one that has not fired for a time before the audit.
    pub fn finds_timer(&self) -> bool {
        match self.outcome {
            KeyedOutcome::Value(Some((_, expires))) => expires.is_some(),
            KeyedOutcome::Schedule(Some((due, repeats))) => !repeats || due < self.audit_time,
            _ => false,
        }
    }
}
