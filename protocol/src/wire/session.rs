//! What a client and a broker say to each other.
//!
//! `Publish`, `Deliver` and `Skipped` travel on the stream of their priority, and the rest on the
//! control stream.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Answer, Message, Question, QuestionId};
use crate::filter::{Filter, FilterError};
use crate::topic::{Pattern, TopicError};
use crate::{
    Batch, BrokerInfo, ClusterId, Flow, LaneId, LimitError, Limits, Mismatch, NodeId, PerPriority,
    Position, Priority, PublisherId, Requested, Rules, Run, Stamp, SubscriptionId, Timestamp,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToBroker {
    /// The first message. Answered by `Welcome`.
    Hello {
        zone: Option<String>,
    },
    /// The client now uses this broker, rather than keeping it on standby.
    Attach,
    /// Answered by `Pong`.
    Ping,
    /// Asks the coordinator which brokers to use. Answered by `Brokers`.
    Locate,
    Publish(Publish),
    /// Answered by `Subscribed` or `Ended`.
    Subscribe(Subscribe),
    /// The application has taken this much of a subscription's window.
    Credit {
        id: SubscriptionId,
        priority: Priority,
        bytes: u32,
    },
    Unsubscribe {
        id: SubscriptionId,
    },
    /// Answered by `Answer`.
    Ask {
        id: QuestionId,
        question: Question,
    },
    /// Ends an advertisement.
    Retract {
        id: QuestionId,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Publish {
    pub lane: LaneId,
    /// Rises with each broker that the publisher moves to, and fences the earlier ones.
    pub session: u32,
    /// Tells the holders of a publisher's name apart. It is 0 without a name.
    pub holder: u64,
    /// The highest stamp that the client has been handed, if the flow offers causal order.
    pub past: Option<Stamp>,
    /// Rises each time that the publisher starts to resend.
    pub attempt: u32,
    /// The publisher has the outcome of every sample of this flow that is numbered below this.
    pub settled_below: u64,
    pub batch: Batch,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Subscribe {
    pub id: SubscriptionId,
    pub patterns: Vec<String>,
    pub filter: Option<String>,
    pub qos: Requested,
    pub start: Start,
    pub until: Until,
    /// How many bytes of each priority the client will hold.
    pub window_bytes: u32,
    /// How many it holds already, from an earlier broker.
    pub held_bytes: PerPriority<u32>,
}

impl Subscribe {
    /// The most that a subscription's window may be.
    pub const MOST_WINDOW_BYTES: u32 = 256 << 20;

    /// Checks the request. Library and broker both do.
    pub fn parse(&self, limits: &Limits) -> Result<(Vec<Pattern>, Option<Filter>), Refusal> {
        if !(1..=Self::MOST_WINDOW_BYTES).contains(&self.window_bytes) {
            return Err(Refusal::Invalid("a window is from 1 byte to 256 MiB".into()));
        }
        self.qos.validate().map_err(|error| Refusal::Refused(error.to_string()))?;
        parse_interest(&self.patterns, self.filter.as_deref(), limits)
    }
}

/// A subscription's patterns, sorted and each once, and its filter.
pub fn parse_interest(
    patterns: &[String],
    filter: Option<&str>,
    limits: &Limits,
) -> Result<(Vec<Pattern>, Option<Filter>), Refusal> {
    if patterns.is_empty() {
        return Err(Refusal::Invalid("a subscription needs a pattern".into()));
    }
    limits.check_patterns(patterns.len())?;
    limits.check_pattern_bytes(patterns.iter().map(String::len).sum())?;
    let pattern = |text: &String| {
        Pattern::parse(text, limits).map_err(|error| match error {
            TopicError::Limit(limit) => limit.into(),
            _ => Refusal::Invalid(format!("bad pattern {text:?}: {error}")),
        })
    };
    let mut patterns = patterns.iter().map(pattern).collect::<Result<Vec<_>, _>>()?;
    patterns.sort_unstable();
    patterns.dedup();
    let filter =
        filter.map(|text| Filter::parse(text, limits)).transpose().map_err(
            |error| match error {
                FilterError::Limit(limit) => limit.into(),
                FilterError::Syntax { .. } => Refusal::Invalid(format!("bad filter {error}")),
            },
        )?;
    Ok((patterns, filter))
}

/// Where a subscription begins.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Start {
    Now,
    Since(Timestamp),
    AfterStamp(Stamp),
    After(Position),
}

/// Where a subscription ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Until {
    Forever,
    Now,
    Time(Timestamp),
    /// What `Now` came to in each lane.
    Lanes(Vec<Timestamp>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToClient {
    Welcome(Welcome),
    Pong {
        time: Timestamp,
    },
    /// Live brokers, best first.
    Brokers(Vec<BrokerInfo>),
    /// Sent whenever it changes.
    Standing(Standing),
    /// What became of the batch that starts at `sequence`.
    Outcome {
        publisher: PublisherId,
        flow: Flow,
        sequence: u64,
        outcome: Outcome,
    },
    /// Send again whatever has no outcome: because a batch of this attempt was turned away, or,
    /// with `None`, because the way to the lane's leader has changed.
    Resend {
        attempt: Option<u32>,
    },
    /// `start` and `until` are what to present to the next broker.
    Subscribed {
        id: SubscriptionId,
        start: Position,
        until: Until,
        /// Under a latency budget, how long samples have lately taken to reach this broker.
        delay: Option<Duration>,
    },
    Deliver {
        id: SubscriptionId,
        run: Run,
    },
    /// Samples that matched and were not sent. It counts as a run.
    Skipped {
        id: SubscriptionId,
        priority: Priority,
        reason: SkipReason,
        count: u64,
    },
    /// Every track has been sent through `position`. It holds only once the client has the number
    /// of runs given for each priority, since it may overtake them.
    Progress {
        id: SubscriptionId,
        position: Position,
        runs: PerPriority<u64>,
        complete: bool,
    },
    Notice {
        id: SubscriptionId,
        notice: Notice,
    },
    Ended {
        id: SubscriptionId,
        refusal: Refusal,
    },
    Answer {
        id: QuestionId,
        answer: Result<Answer, Refusal>,
    },
    /// To the publisher.
    Mismatch(Mismatch),
    /// Sent whenever they change.
    Rules(Rules),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Welcome {
    pub cluster: ClusterId,
    pub node: NodeId,
    pub name: String,
    /// The names of all members, up or not.
    pub members: Vec<String>,
    pub lanes: u8,
    /// The lane that a new publisher should take.
    pub lane: LaneId,
    pub limits: Limits,
    pub time: Timestamp,
    pub standing: Standing,
    pub rules: Rules,
    /// The answer to `Locate`, given unasked.
    pub brokers: Vec<BrokerInfo>,
}

/// A broker's word on itself and on the others.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    /// False while it is cut off from the majority or cannot follow its lanes.
    pub serving: bool,
    /// False until it has heard enough clocks to know the cluster's time.
    pub knows_time: bool,
    pub suspects: Vec<NodeId>,
    /// How many clients are connected. A change in this alone is not announced.
    pub crowd: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// Synced on a majority. The first sample has this time, and the rest follow a nanosecond apart.
    Stored(Timestamp),
    /// A best-effort batch reached the broker.
    Relayed,
    Refused(String),
    /// It came from a session that its publisher has left.
    Fenced,
    /// The lane has forgotten the publisher, and cannot tell a resend from a new batch.
    SessionExpired,
    /// Another holder has claimed the publisher's name.
    Superseded,
}

/// Why a request was not carried out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    Invalid(String),
    Refused(String),
    /// The broker could not read its history. Another may.
    Failed(String),
}

impl From<LimitError> for Refusal {
    fn from(error: LimitError) -> Self {
        Self::Refused(error.to_string())
    }
}

/// Something that a subscriber must be told.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    Gap {
        reason: GapReason,
        from: Timestamp,
        to: Timestamp,
    },
    Mismatch(Mismatch),
    /// The subscription's confirmation, or its ordered samples, wait while this lane has no leader.
    Waiting {
        lane: LaneId,
    },
}

/// Why samples that matched a subscription were not delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum SkipReason {
    /// Their lifespan had ended.
    Expired,
    /// They were best-effort, and the subscriber's queue was full.
    QueueFull,
    /// They were best-effort, and later samples of their flow had arrived by another broker.
    Overtaken,
    /// They were older than the subscription's freshness.
    Stale,
    /// A newer sample of their topic took their place, under min-interval or latest-only.
    Conflated,
    /// They offered less than a strict subscription requested.
    Withheld,
}

impl fmt::Display for SkipReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Expired => "their lifespan had ended",
            Self::QueueFull => "they were best-effort and the subscriber's queue was full",
            Self::Stale => "they were no longer fresh",
            Self::Conflated => "newer samples of their topics took their place",
            Self::Withheld => "they offered less than the strict subscription requested",
            Self::Overtaken => "they were best-effort and later ones had arrived first",
        })
    }
}

/// Why an unknown number of samples may be missing over a span.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum GapReason {
    /// A link between brokers was down or full. Only best-effort samples are affected.
    BestEffortLink,
    /// The subscriber was between brokers. Only best-effort samples are affected.
    BestEffortFailover,
}

impl fmt::Display for GapReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::BestEffortFailover => {
                "the subscriber was between brokers, which affects only best-effort samples"
            }
            Self::BestEffortLink => {
                "a link between brokers was down or full, which affects only best-effort samples"
            }
        })
    }
}

impl Message for ToBroker {
    fn bodies(&mut self, visit: &mut dyn FnMut(&mut Bytes)) {
        if let Self::Publish(publish) = self {
            visit(&mut publish.batch.body);
        }
    }
}

impl Message for ToClient {
    fn bodies(&mut self, visit: &mut dyn FnMut(&mut Bytes)) {
        if let Self::Deliver { run, .. } = self {
            visit(&mut run.batch.body);
        }
    }
}
