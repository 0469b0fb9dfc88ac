//! History policies, by which an operator says how long samples are kept.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::Refusal;

/// How long samples on matching topics are kept. Of several that match, the most specific applies.
///
/// `keep`, `max_bytes` and `last` combine, and a sample goes when any of them says so.
///
/// `dedup` is decided apart from the rest, by the most specific policy that sets it. A policy that sets
/// only `dedup` has no effect on how long samples are kept.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Policy {
    /// The topics that the policy applies to.
    pub pattern: String,
    /// Keep samples for this long.
    pub keep: Option<Duration>,
    /// Keep the newest samples that fit in this many bytes, all topics together.
    pub max_bytes: Option<u64>,
    /// Keep this many of the newest samples of each topic.
    pub last: Option<u32>,
    /// Keep samples for ever, even at the storage limit.
    pub all: bool,
    /// Keep each sample until every durable subscription and group has acknowledged it, even at the
    /// storage limit.
    pub until_acked: bool,
    /// Remember the id of each sample for this long, in place of 10 minutes.
    #[serde(default)]
    pub dedup: Option<Duration>,
}

impl Policy {
    /// The most that `last` may be.
    pub const MAX_LAST: u32 = 1000;

    /// The most that `dedup` may be.
    pub const MAX_DEDUP: Duration = Duration::from_secs(366 * 24 * 3600);

    /// A policy that sets nothing yet.
    pub fn new(pattern: impl Into<String>) -> Self {
        Self { pattern: pattern.into(), ..Self::default() }
    }

    /// Whether the policy sets nothing.
    pub fn is_empty(&self) -> bool {
        !self.sets_retention() && self.dedup.is_none()
    }

    /// Whether the policy says how long samples are kept.
    pub fn sets_retention(&self) -> bool {
        self.has_bound() || self.all || self.until_acked
    }

    /// Whether the policy limits age, size or count.
    fn has_bound(&self) -> bool {
        self.keep.is_some() || self.max_bytes.is_some() || self.last.is_some()
    }

    /// Checks the values and their combination. The caller checks the pattern.
    pub(super) fn validate(&self) -> Result<(), Refusal> {
        let modes = u8::from(self.has_bound()) + u8::from(self.all) + u8::from(self.until_acked);
        let problem = if modes > 1 {
            "`all` and `until-acked` each stand alone".into()
        } else if self.keep == Some(Duration::ZERO) || self.max_bytes == Some(0) {
            "`keep` and `max-bytes` must be above zero".into()
        } else if self.last.is_some_and(|last| !(1..=Self::MAX_LAST).contains(&last)) {
            format!("`last` must be from 1 to {}", Self::MAX_LAST)
        } else if self.dedup.is_some_and(|dedup| dedup.is_zero() || dedup > Self::MAX_DEDUP) {
            "`dedup` must be above zero, and at most 366 days".into()
        } else {
            return Ok(());
        };
        Err(Refusal::Invalid(problem))
    }
}
