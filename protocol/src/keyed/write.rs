//! A write: actions that one lane carries out together or not at all, if their conditions hold.
//!
//! Writes travel as the body of a [`Batch`](crate::Batch), one after another in postcard, where an
//! ordinary batch has records. So they are numbered, resent and recognised as ordinary samples are.

use std::borrow::Cow;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::key::split_key_topic;
use super::schedule::{NewSchedule, SCHEDULE_PREFIX, schedule_topic};
use crate::access::Principal;
use crate::model::home_lane;
use crate::{Flow, LaneId, Order, Priority, Record, Reliability, Retention, Stamp, described};

/// How long an id is remembered, unless a policy says otherwise.
pub const DEFAULT_DEDUP_WINDOW: Duration = Duration::from_secs(600);
/// The most writes in one batch. A lane remembers each one's outcome until the sender has it.
pub const MAX_WRITES_PER_BATCH: u32 = 512;

/// The lane that decides on the keyed writes to `topic`. All keys of a bucket have the same one.
pub fn home_lane_of_topic(topic: &str, lanes: u8) -> LaneId {
    let name = match split_key_topic(topic) {
        Some((bucket, _)) => bucket,
        None => topic.strip_prefix(SCHEDULE_PREFIX).unwrap_or(topic),
    };
    home_lane(name, lanes)
}

/// One atomic write.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Write<'a> {
    /// No id, one id for the whole write, or one for each action. An id counts for the write's
    /// [`id_topic`](Self::id_topic).
    #[serde(borrow)]
    pub ids: Vec<Cow<'a, str>>,
    /// Either conditions on keys of the write's bucket, or one on a topic that the write publishes on.
    #[serde(borrow)]
    pub conditions: Vec<Condition<'a>>,
    /// Each action takes one stamp, in this order.
    #[serde(borrow)]
    pub actions: Vec<Action<'a>>,
}

/// What must be so for a write to be stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Condition<'a> {
    /// A key's topic, or any other topic.
    #[serde(borrow)]
    pub topic: Cow<'a, str>,
    /// The key's revision, or the stamp of the topic's last conditional write. `None` holds if there is none.
    pub expected: Option<Stamp>,
}

/// One thing that a write does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Action<'a> {
    /// Stores a sample.
    Publish(#[serde(borrow)] NewSample<'a>),
    /// Sets a key.
    Put {
        /// The key's topic, from [`key_topic`](super::key_topic).
        #[serde(borrow)]
        topic: Cow<'a, str>,
        /// The attributes, as `encode_attributes` gives them.
        #[serde(borrow, with = "serde_bytes")]
        attributes: Cow<'a, [u8]>,
        /// The application's bytes.
        #[serde(borrow, with = "serde_bytes")]
        value: Cow<'a, [u8]>,
        /// How long after its stamp the key expires.
        ttl: Option<Duration>,
    },
    /// Deletes the key with this topic, if it exists.
    Delete(#[serde(borrow)] Cow<'a, str>),
    /// Has a sample published later. It must be the write's only action.
    Schedule(Box<NewSchedule>, #[serde(borrow)] NewSample<'a>),
    /// Removes a pending schedule. It must be the write's only action.
    Cancel {
        /// The schedule's name.
        name: String,
        /// The sender's own principal.
        #[serde(with = "described")]
        principal: Box<Principal>,
    },
}

/// A sample that a write stores, now or when its schedule fires.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NewSample<'a> {
    /// The topic to publish on.
    #[serde(borrow)]
    pub topic: Cow<'a, str>,
    /// The attributes, as `encode_attributes` gives them.
    #[serde(borrow, with = "serde_bytes")]
    pub attributes: Cow<'a, [u8]>,
    /// The application's bytes.
    #[serde(borrow, with = "serde_bytes")]
    pub payload: Cow<'a, [u8]>,
    /// The QoS that the sample offers, which may not be best-effort.
    pub flow: Flow,
    /// Microseconds until the sample's lifespan ends, from its batch's origin or from the firing of its
    /// schedule. `None` is for ever.
    pub expires_after_us: Option<u64>,
    /// Whether the sample becomes its topic's retained value.
    pub is_retained: bool,
}

impl NewSample<'_> {
    /// The sample as a lane stores it.
    pub fn record(&self) -> Record<'_> {
        Record {
            topic: &self.topic,
            attributes: &self.attributes,
            expires_after_us: self.expires_after_us,
            retention: if self.is_retained { Retention::Retained } else { Retention::None },
            payload: &self.payload,
        }
    }
}

impl Action<'_> {
    /// The topic of the record that the action stores.
    pub fn topic(&self) -> Cow<'_, str> {
        match self {
            Self::Publish(NewSample { topic, .. })
            | Self::Put { topic, .. }
            | Self::Delete(topic) => Cow::Borrowed(topic),
            Self::Schedule(schedule, _) => schedule_topic(&schedule.name).into(),
            Self::Cancel { name, .. } => schedule_topic(name).into(),
        }
    }

    /// Whether the action puts or deletes a key.
    pub fn is_on_key(&self) -> bool {
        matches!(self, Self::Put { .. } | Self::Delete(_))
    }

    /// Adds to `hasher` what a repeat of the action must have in common with it. That leaves out QoS and
    /// timing, which a retry may work out anew. Lanes store the result, so the formula must never change.
    fn hash_content(&self, hasher: &mut crc32fast::Hasher) {
        let (kind, parts): (u8, [&[u8]; 3]) = match self {
            Self::Publish(sample) | Self::Schedule(_, sample) => (
                sample.is_retained.into(),
                [sample.topic.as_bytes(), &sample.attributes, &sample.payload],
            ),
            Self::Put { topic, attributes, value, .. } => {
                (2, [topic.as_bytes(), attributes, value])
            }
            Self::Delete(topic) => (3, [topic.as_bytes(), &[], &[]]),
            Self::Cancel { name, .. } => (4, [name.as_bytes(), &[], &[]]),
        };
        let lengths = [kind.into(), parts[0].len(), parts[1].len(), parts[2].len()];
        hasher.update(lengths.map(|length| (length as u32).to_le_bytes()).as_flattened());
        for part in parts {
            hasher.update(part);
        }
    }
}

impl Write<'_> {
    /// The flow of the samples of keys. With a write's [`priority`](Self::priority), it is also the flow
    /// of the batch that carries the write.
    pub const FLOW: Flow = Flow {
        reliability: Reliability::ExactlyOnce,
        order: Order::Total,
        priority: Priority::NORMAL,
    };

    /// The topic that decides the write's lane: that of its first condition, or else its
    /// [`id_topic`](Self::id_topic).
    pub fn home_topic(&self) -> Cow<'_, str> {
        match self.conditions.first() {
            Some(condition) => Cow::Borrowed(&condition.topic),
            None => self.id_topic(),
        }
    }

    /// The topic for which the write's ids count: the key that sorts first among those that it writes, or
    /// else the topic with its condition, or else its topic that sorts first.
    ///
    /// The order of the write's parts has no effect on this, so a repeat in another order is recognised. It is
    /// always a topic that the write writes, so a user cannot use up the ids of a key that it may only read.
    pub fn id_topic(&self) -> Cow<'_, str> {
        let keys = self.actions.iter().filter(|action| action.is_on_key());
        let conditional =
            self.conditions.first().filter(|condition| split_key_topic(&condition.topic).is_none());
        keys.map(Action::topic)
            .min()
            .or(conditional.map(|condition| Cow::Borrowed(&*condition.topic)))
            .or_else(|| self.actions.iter().map(Action::topic).min())
            .unwrap_or_default()
    }

    /// The topic whose policy says how long the write's ids are remembered: its `id_topic`, or the topic
    /// that its schedule publishes on.
    pub fn policy_topic(&self) -> Cow<'_, str> {
        match &self.actions[..] {
            [Action::Schedule(_, sample)] => Cow::Borrowed(&sample.topic),
            _ => self.id_topic(),
        }
    }

    /// The lane that the write must be sent to, in a cluster of `lanes` lanes.
    pub fn home_lane(&self, lanes: u8) -> LaneId {
        home_lane_of_topic(&self.home_topic(), lanes)
    }

    /// The priority at which the write travels: the highest of its actions.
    pub fn priority(&self) -> Priority {
        let priorities = self.actions.iter().map(|action| match action {
            Action::Publish(sample) | Action::Schedule(_, sample) => sample.flow.priority,
            _ => Self::FLOW.priority,
        });
        priorities.max().unwrap_or_default()
    }

    /// Whether the write sets the retained value of a topic that other lanes may write too.
    pub fn has_retained_sample(&self) -> bool {
        self.actions
            .iter()
            .any(|action| matches!(action, Action::Publish(sample) if sample.is_retained))
    }

    /// A checksum of the content that the id at `index` stands for.
    pub fn content_digest(&self, index: usize) -> u32 {
        let covered =
            if self.ids.len() == 1 { &self.actions } else { &self.actions[index..=index] };
        let mut hasher = crc32fast::Hasher::new();
        for action in covered {
            action.hash_content(&mut hasher);
        }
        hasher.finalize()
    }

    /// Encodes the write at the end of a batch's body.
    pub fn append_to(&self, body: &mut Vec<u8>) {
        postcard::to_io(self, body).expect("a vector takes any write");
    }
}

/// Iterates over the writes in a batch's body. Iteration stops at malformed bytes, and the field holds
/// the bytes that are not yet read.
#[derive(Clone, Debug)]
pub struct Writes<'a>(pub &'a [u8]);

impl<'a> Iterator for Writes<'a> {
    type Item = Write<'a>;

    fn next(&mut self) -> Option<Write<'a>> {
        let (write, rest) = postcard::take_from_bytes(self.0).ok()?;
        self.0 = rest;
        Some(write)
    }
}
