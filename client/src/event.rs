//! What a subscription yields.

use std::collections::VecDeque;
use std::fmt;
use std::mem::discriminant;

use tidings_protocol::wire::{GapReason, Notice, SkipReason};
use tidings_protocol::{LaneId, Timestamp};

use crate::Sample;

/// A sample, or news of the subscription. Each kind of news displays as a sentence.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A sample that matched.
    Sample(Sample),
    /// The broker has confirmed the subscription. Only [`open`](crate::Subscribe::open) shows this.
    Subscribed,
    /// The subscription cannot be confirmed until this lane has a leader.
    #[non_exhaustive]
    Waiting {
        /// The lane.
        lane: LaneId,
    },
    /// A known number of matching samples were not delivered.
    #[non_exhaustive]
    Skipped {
        /// Why.
        reason: SkipReason,
        /// How many, since the last such event.
        count: u64,
    },
    /// An unknown number of samples may be missing.
    Gap(Gap),
    /// The client has moved to another broker. Stored samples go on with no gap and no repeat.
    /// Best-effort samples that were published in between are missed.
    #[non_exhaustive]
    Failover {
        /// The broker that it left.
        from: String,
        /// The broker that it now uses.
        to: String,
        /// Why it left.
        reason: String,
    },
    /// The client has lost its broker and has no other at hand. It keeps trying, and `Failover`
    /// follows when it succeeds.
    #[non_exhaustive]
    Disconnected {
        /// The broker that it lost.
        from: String,
        /// How.
        reason: String,
    },
}

/// A span of cluster time in which samples may be missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gap {
    /// Why.
    pub reason: GapReason,
    /// Its start.
    pub from: Timestamp,
    /// Its end.
    pub to: Timestamp,
}

impl fmt::Display for Gap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "samples from {} to {} may be missing: {}", self.from, self.to, self.reason)
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sample(sample) => write!(f, "a sample on {:?}", sample.topic()),
            Self::Subscribed => f.write_str("subscribed"),
            Self::Waiting { lane } => write!(f, "waiting for lane {lane}, which has no leader"),
            Self::Skipped { reason, count } => write!(f, "skipped {count}: {reason}"),
            Self::Gap(gap) => write!(f, "gap: {gap}"),
            Self::Failover { from, to, reason } => {
                write!(f, "failover from {from} to {to}: {reason}")
            }
            Self::Disconnected { from, reason } => write!(f, "disconnected from {from}: {reason}"),
        }
    }
}

#[doc(hidden)]
impl From<Notice> for Event {
    fn from(notice: Notice) -> Self {
        match notice {
            Notice::Gap { reason, from, to } => Self::Gap(Gap { reason, from, to }),
            Notice::Waiting { lane } => Self::Waiting { lane },
        }
    }
}

/// News that waits for the application. Counts add up and gaps widen, so no loss goes untold. Of
/// other kinds, the oldest gives way when the queue is full.
#[derive(Debug, Default)]
pub(crate) struct Events(VecDeque<Event>);

impl Events {
    const MOST: usize = 256;

    pub fn push(&mut self, event: Event) {
        for waiting in &mut self.0 {
            match (waiting, &event) {
                (
                    Event::Skipped { reason, count },
                    Event::Skipped { reason: same, count: more },
                ) if reason == same => {
                    return *count += more;
                }
                (Event::Gap(gap), Event::Gap(other)) if gap.reason == other.reason => {
                    return (gap.from, gap.to) = (gap.from.min(other.from), gap.to.max(other.to));
                }
                _ => {}
            }
        }
        let is_alike = |waiting: &Event| discriminant(waiting) == discriminant(&event);
        let is_loss = matches!(event, Event::Skipped { .. } | Event::Gap(_));
        if self.0.len() >= Self::MOST
            && !is_loss
            && let Some(oldest) = self.0.iter().position(is_alike)
        {
            self.0.remove(oldest);
        }
        self.0.push_back(event);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn pop(&mut self) -> Option<Event> {
        self.0.pop_front()
    }
}
