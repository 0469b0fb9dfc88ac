//! The public [`Event`] type, and the sentence that each event displays as.

use std::fmt;
use std::time::Duration;

use tidings_protocol::wire::{Gap, Notice, SkipReason};
use tidings_protocol::{LaneId, Mismatch, QosRule, Timestamp};

use crate::sample::Sample;

/// A sample, or news about a subscription or publisher. Each event displays as a sentence.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A sample that matched.
    Sample(Sample),
    /// The broker has confirmed the subscription. Only `Subscribe::open` shows this.
    Subscribed,
    /// The user may read only some of the topics that the subscription asks for, and gets just
    /// those.
    Restricted,
    /// Another member of the standby group is active. This comes again if the group moves away from
    /// this member, and when a standby is switched to hot.
    Standby,
    /// The place of this member's id among the distinct ids of the standby group's live members. It
    /// comes only to a member that has an id, at first and whenever it changes.
    #[non_exhaustive]
    Ranked {
        /// How many of the ids sort before this member's.
        rank: u32,
        /// How many ids there are, with this member's.
        count: u32,
    },
    /// Every stored sample that is stamped at or before the time that the application asked to be told of
    /// has been yielded.
    #[non_exhaustive]
    Reached {
        /// The time that was asked for.
        time: Timestamp,
    },
    /// This member of the standby group is now the active one.
    #[non_exhaustive]
    Active {
        /// The fencing number, which is higher than that of any earlier active member. A resource
        /// that remembers the highest number it has seen can refuse a member which does not yet
        /// know that it was replaced.
        fence: u64,
    },
    /// A subscription requests more than a publisher offers. Both of them get this event.
    Mismatch(Mismatch),
    /// For a publisher: an operator's rule has changed what one of its samples offers.
    Overruled(QosRule),
    /// For a publisher: a broker refused samples that were best-effort, or whose receipts had been
    /// dropped.
    #[non_exhaustive]
    Refused {
        /// Why the broker refused them. Of several reasons since the last such event, the latest.
        reason: String,
        /// The number of samples since the last such event.
        count: u64,
    },
    /// A topic that the subscription has seen has been silent for its deadline.
    #[non_exhaustive]
    DeadlineMissed {
        /// The topic that is silent.
        topic: String,
    },
    /// A topic that missed its deadline has had a sample again.
    #[non_exhaustive]
    Resumed {
        /// The topic that is no longer silent.
        topic: String,
    },
    /// More of the recent samples were late than the latency budget allows.
    #[non_exhaustive]
    BudgetBroken {
        /// The latency of the last sample, from its publish call to its delivery.
        latency: Duration,
    },
    /// The latency budget holds again.
    BudgetRestored,
    /// The confirmation, or samples in causal or total order, wait until this lane has a leader.
    #[non_exhaustive]
    Waiting {
        /// The lane that has no leader.
        lane: LaneId,
    },
    /// A known number of matching samples were not delivered.
    #[non_exhaustive]
    Skipped {
        /// Why the samples were skipped.
        reason: SkipReason,
        /// The number of samples since the last such event.
        count: u64,
    },
    /// So many of the shared group's samples wait for a retry, or behind one of their key, that the
    /// group reads no newer ones until some are done. Nothing is lost.
    #[non_exhaustive]
    Backlogged {
        /// How many samples wait.
        waiting: u64,
    },
    /// An unknown number of samples may be missing.
    Gap(Gap),
    /// The client has moved to another broker. Stored samples go on with no gap and no repeat.
    /// Best-effort samples that were published in between are missed.
    #[non_exhaustive]
    Failover {
        /// The name of the broker that the client left.
        from: String,
        /// The name of the broker that the client now uses.
        to: String,
        /// Why the client left the first broker.
        reason: String,
    },
    /// The client has lost its broker and has no other at hand. It keeps trying, and `Failover`
    /// follows when it succeeds.
    #[non_exhaustive]
    Disconnected {
        /// The name of the broker that the client lost.
        from: String,
        /// Why the connection ended.
        reason: String,
    },
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sample(sample) => write!(f, "a sample on {:?}", sample.topic()),
            Self::Mismatch(mismatch) => write!(f, "mismatch: {mismatch}"),
            Self::Overruled(rule) => write!(f, "overruled: {rule}"),
            Self::Refused { reason, count } => write!(f, "refused {count}: {reason}"),
            Self::DeadlineMissed { topic } => write!(f, "deadline missed on {topic:?}"),
            Self::Resumed { topic } => write!(f, "resumed on {topic:?}"),
            Self::BudgetBroken { latency } => {
                write!(f, "latency budget broken: the last sample took {latency:?}")
            }
            Self::BudgetRestored => f.write_str("latency budget restored"),
            Self::Restricted => {
                f.write_str("restricted: the user may read only some of these topics")
            }
            Self::Subscribed => f.write_str("subscribed"),
            Self::Standby => f.write_str("standby: another member is active"),
            Self::Ranked { rank, count } => write!(f, "ranked {rank} among {count} members"),
            Self::Reached { time } => write!(f, "every sample through {time} has come"),
            Self::Active { fence } => write!(f, "active, with fencing number {fence}"),
            Self::Waiting { lane } => write!(f, "waiting for lane {lane}, which has no leader"),
            Self::Skipped { reason, count } => write!(f, "skipped {count}: {reason}"),
            Self::Backlogged { waiting } => write!(
                f,
                "backlogged: {waiting} samples wait for a retry or behind one, so the group reads no newer ones until some are done; mend what fails, or give samples up"
            ),
            Self::Gap(gap) => write!(f, "gap: {gap}"),
            Self::Failover { from, to, reason } => {
                write!(f, "failover from {from} to {to}: {reason}")
            }
            Self::Disconnected { from, reason } => write!(f, "disconnected from {from}: {reason}"),
        }
    }
}

impl Event {
    /// The event that passes a broker's notice on to the application.
    pub(crate) fn from_notice(notice: Notice) -> Self {
        match notice {
            Notice::Restricted => Self::Restricted,
            Notice::Gap(gap) => Self::Gap(gap),
            Notice::Mismatch(mismatch) => Self::Mismatch(mismatch),
            Notice::Waiting { lane } => Self::Waiting { lane },
        }
    }
}
