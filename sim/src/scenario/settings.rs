//! A scenario's tables for the cluster-wide settings that are made before publishing begins.

use serde::{Deserialize, Serialize};
use tidings_protocol::{Priority, Reliability};

use super::span::Span;

/// The `[qos-rule]` table. Publishers start once the rule has reached them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct QosRule {
    /// The topics to which the rule applies.
    pub pattern: String,
    /// If set, this replaces the reliability of a publish call.
    pub reliability: Option<Reliability>,
    /// If set, this replaces the priority of a publish call.
    pub priority: Option<Priority>,
    /// If set, this replaces the lifespan of a publish call.
    pub lifespan: Option<Span>,
}

impl From<&QosRule> for tidings_protocol::QosRule {
    fn from(written: &QosRule) -> Self {
        let mut rule = Self::new(&written.pattern);
        rule.reliability = written.reliability;
        rule.priority = written.priority;
        rule.lifespan = written.lifespan.map(|span| span.0);
        rule
    }
}

/// A `[[policy]]` table, which says what history keeps. Publishers start once it is in force.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Policy {
    /// The topics to which the policy applies.
    pub pattern: String,
    /// The age at which a sample is removed.
    pub keep: Option<Span>,
    /// The total size above which the oldest samples are removed.
    pub max_bytes: Option<u64>,
    /// How many of each topic's newest samples are kept.
    pub last: Option<u32>,
    /// Whether every sample is kept for ever.
    pub all: bool,
    /// Whether a sample is kept until each durable subscription and group has acknowledged it.
    pub until_acked: bool,
    /// How long ids are remembered.
    pub dedup: Option<Span>,
}

impl From<&Policy> for tidings_protocol::Policy {
    fn from(written: &Policy) -> Self {
        let mut policy = Self::new(&written.pattern);
        policy.keep = written.keep.map(|span| span.0);
        policy.max_bytes = written.max_bytes;
        policy.last = written.last;
        policy.all = written.all;
        policy.until_acked = written.until_acked;
        policy.dedup = written.dedup.map(|span| span.0);
        policy
    }
}
