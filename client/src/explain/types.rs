//! The public arguments and results of `Client::explain`.

use std::fmt;

use serde::Serialize;

use crate::{Gap, GapReason, Stamp, Timestamp};

/// The samples to explain.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Sought {
    /// The sample that has this stamp.
    Stamp(Stamp),
    /// The first samples on a topic since a time.
    Topic {
        /// A topic, or a pattern.
        topic: String,
        /// Samples stamped before this time are left out.
        since: Timestamp,
        /// The most samples to explain.
        count: usize,
    },
}

/// The subscriber for which samples are explained.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Subscriber {
    /// A durable subscription or group, by its name.
    Name(String),
    /// A client that is connected, or an MQTT session, by its id.
    Client(String),
}

/// What became of a sample. A later variant means that the sample got further on its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Verdict {
    /// No lane has the sample, or ever had it.
    NeverStored,
    /// The sample is not stored yet, because its schedule is pending.
    Scheduled,
    /// The subscriber does not ask for the sample's topic, or did not yet.
    NoPatternMatched,
    /// The subscriber may not read the sample, or the user of its schedule could no longer publish it.
    Denied,
    /// A term of the filter, or a strict request, keeps the sample back.
    FilteredOut,
    /// The sample has been removed from history, or its group has made it a dead letter.
    Evicted,
    /// The sample's lifespan has ended, or it is older than the subscription's freshness.
    Expired,
    /// The sample waits for the subscriber, for its acknowledgement, or for its group to try it again.
    Pending,
    /// The subscriber is done with the sample.
    Acknowledged,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NeverStored => "never stored",
            Self::Scheduled => "scheduled",
            Self::NoPatternMatched => "no pattern matched",
            Self::Denied => "denied",
            Self::FilteredOut => "filtered out",
            Self::Evicted => "evicted",
            Self::Expired => "expired",
            Self::Pending => "pending",
            Self::Acknowledged => "acknowledged",
        })
    }
}

/// The answer for one sample, or for a span from which samples are gone.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// The sample's stamp. `None` if the explanation is not about one sample.
    pub stamp: Option<Stamp>,
    /// The sample's topic, or the topic that was asked about. `None` if it is not known.
    pub topic: Option<String>,
    /// What became of the sample.
    pub verdict: Verdict,
    /// The grounds for the verdict, and any doubt about it, in words for a person.
    pub reason: String,
    /// The part of the filter that does not hold.
    pub term: Option<String>,
    /// The name of the schedule that has published the sample, or was to publish it.
    pub schedule: Option<String>,
    /// When the sample's next attempt in its group is due, or else when its schedule is or was due.
    pub due: Option<Timestamp>,
    /// How many attempts at the sample have failed, if its group is to try it again.
    pub attempts: Option<u32>,
}

impl Explanation {
    pub(super) fn new(verdict: Verdict, reason: impl Into<String>) -> Self {
        Self {
            stamp: None,
            topic: None,
            verdict,
            reason: reason.into(),
            term: None,
            schedule: None,
            due: None,
            attempts: None,
        }
    }

    /// Adds a sentence to the reason.
    pub(super) fn add_remark(&mut self, sentence: &str) {
        self.reason.extend([". ", sentence]);
    }

    /// The explanation for a span from which samples have been removed.
    pub(super) fn of_gap(gap: Gap) -> Self {
        let verdict =
            if gap.reason == GapReason::Expired { Verdict::Expired } else { Verdict::Evicted };
        let since = if gap.from > Timestamp::START.plus(1) {
            format!(" from {}", gap.from)
        } else {
            String::new()
        };
        Self::new(
            verdict,
            format!(
                "samples{since} through {} are no longer in history: {}. Whether there were any, and who had them first, is not recorded",
                gap.to, gap.reason
            ),
        )
    }
}
