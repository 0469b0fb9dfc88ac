//! The definition of a consumer group (a durable subscription, shared group or standby group), on
//! which all its members must agree.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidings_filter::KeyField;

use super::Backoff;
use crate::model::{Refusal, Scope};
use crate::topic::Pattern;
use crate::{Limits, Order, Reliability, Requested};

/// What every member of a durable subscription or group must agree on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupSpec {
    /// How the samples are divided among the members.
    pub kind: GroupKind,
    /// Which samples the group gets.
    pub scope: Scope,
    /// The order in which the group gets them.
    pub order: Order,
}

/// How a consumer group divides its samples among its members.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "EncodedKind", into = "EncodedKind")]
pub enum GroupKind {
    /// One holder gets every sample. A new member takes over, and fences the old holder.
    Durable,
    /// Each sample goes to one of the members.
    Shared(SharedGroupOptions),
    /// One holder gets every sample, and the other members wait to take over if it fails.
    Standby,
}

/// A [`GroupKind`] as logs, checkpoints and backups hold it. Format 1 has the first three variants.
#[derive(Serialize, Deserialize)]
enum EncodedKind {
    Durable,
    /// A shared group from before there was a back-off. This variant is only read.
    Format1Shared {
        key: Option<String>,
        max_attempts: u32,
        ack_timeout: Duration,
        reliability: Option<Reliability>,
        strict: bool,
        freshness: Option<Duration>,
    },
    Standby,
    Shared(SharedGroupOptions),
}

impl From<GroupKind> for EncodedKind {
    fn from(kind: GroupKind) -> Self {
        match kind {
            GroupKind::Durable => Self::Durable,
            GroupKind::Shared(options) => Self::Shared(options),
            GroupKind::Standby => Self::Standby,
        }
    }
}

impl From<EncodedKind> for GroupKind {
    fn from(kind: EncodedKind) -> Self {
        match kind {
            EncodedKind::Durable => Self::Durable,
            EncodedKind::Format1Shared {
                key,
                max_attempts,
                ack_timeout,
                reliability,
                strict,
                freshness,
            } => Self::Shared(SharedGroupOptions {
                key,
                max_attempts,
                ack_timeout,
                backoff: Backoff::default(),
                reliability,
                strict,
                freshness,
            }),
            EncodedKind::Standby => Self::Standby,
            EncodedKind::Shared(options) => Self::Shared(options),
        }
    }
}

impl GroupKind {
    /// The words for the kind in messages to users.
    pub fn display_name(&self) -> &'static str {
        match self {
            Self::Durable => "durable subscription",
            Self::Shared(_) => "shared group",
            Self::Standby => "standby group",
        }
    }
}

/// How a shared group delivers and retries samples.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SharedGroupOptions {
    /// An attribute or JSON field. Samples with the same value in it go to one member at a time, in order.
    pub key: Option<String>,
    /// How many times a sample is tried before it becomes a dead letter.
    pub max_attempts: u32,
    /// How long a member has to finish a sample before that attempt counts as failed.
    pub ack_timeout: Duration,
    /// How long a sample waits after each failed attempt.
    pub backoff: Backoff,
    /// As in [`Requested`]. The group reads once for all its members, so they must agree on this
    /// and the next two fields.
    pub reliability: Option<Reliability>,
    /// Whether samples that offer less than is requested are withheld.
    pub strict: bool,
    /// Samples that are older than this are skipped.
    pub freshness: Option<Duration>,
}

impl fmt::Display for SharedGroupOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = self.key.as_ref().map_or("no key".into(), |key| format!("the key {key:?}"));
        write!(
            f,
            "{key}, {} attempts, an ack timeout of {:?}, a back-off of {}",
            self.max_attempts, self.ack_timeout, self.backoff
        )?;
        if let Some(reliability) = self.reliability {
            write!(f, ", reliability {reliability}")?;
        }
        if let Some(freshness) = self.freshness {
            write!(f, ", freshness {freshness:?}")?;
        }
        f.write_str(if self.strict { ", strict" } else { "" })
    }
}

impl SharedGroupOptions {
    /// The most samples that one member may hold at once.
    pub const MAX_IN_FLIGHT: u32 = 4096;
    /// The `max_attempts` of a group that sets none.
    pub const DEFAULT_MAX_ATTEMPTS: u32 = 5;
    /// The `ack_timeout` of a group that sets none.
    pub const DEFAULT_ACK_TIMEOUT: Duration = Duration::from_secs(30);

    /// The topic of a group's dead letters.
    pub fn dead_letter_topic(group: &str) -> String {
        format!("$dead/{group}")
    }

    /// Parses `key`. `None` if the group has no key.
    pub fn key_field(&self, limits: &Limits) -> Result<Option<KeyField>, Refusal> {
        let field = self.key.as_ref().map(|key| KeyField::parse(key, limits));
        field.transpose().map_err(|error| Refusal::Invalid(format!("bad key {error}")))
    }

    /// The QoS of the one subscription by which the group reads, in `order`.
    pub fn requested(&self, order: Order) -> Requested {
        let Self { reliability, strict, freshness, .. } = *self;
        // Publisher order is the default, so it counts as requested, and can cause a mismatch, only
        // in a strict group with a key.
        let is_requested = order != Order::Publisher || (self.key.is_some() && strict);
        let order = is_requested.then_some(order);
        Requested { reliability, order, strict, freshness, ..Requested::default() }
    }

    /// Checks the options of the group named `group`, which subscribes to `patterns`.
    pub fn validate(
        &self,
        group: &str,
        patterns: &[Pattern],
        limits: &Limits,
    ) -> Result<(), Refusal> {
        let dead = Self::dead_letter_topic(group);
        if self.max_attempts == 0 || self.ack_timeout.is_zero() {
            return Err(Refusal::Invalid(
                "a group's attempts and ack timeout must be above zero".into(),
            ));
        }
        if patterns.iter().any(|pattern| pattern.matches(&dead)) {
            return Err(Refusal::Refused(format!(
                "the group would receive its own dead letters, on {dead:?}"
            )));
        }
        self.key_field(limits).map(drop)
    }
}
