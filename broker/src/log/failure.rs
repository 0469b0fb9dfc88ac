//! The record of a shared group's failed sample, which its lane saves and its dispatcher keeps.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tidings_protocol::{Position, Stamp, Timestamp};

/// How a sample of a shared group has failed so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    /// How many attempts have failed.
    pub attempts: u32,
    /// The cluster time before which no further attempt is made.
    pub due: Timestamp,
    /// The ticket of the last refusal, by which a repeat of that refusal is recognised.
    pub refused_ticket: u64,
    /// Whether a member has ever died or left while it held the sample.
    pub was_handed_on: bool,
    /// Whether the last attempt ended with no answer, so that the sample may be what stops members.
    pub is_suspect: bool,
    /// Set once the sample is to become a dead letter, with this reason.
    pub final_reason: Option<String>,
}

impl Failure {
    /// The failure that format 1 recorded as just a count.
    pub fn from_count(attempts: u32) -> Self {
        Self { attempts, is_suspect: true, ..Self::default() }
    }
}

/// Forgets the oldest failures, as far as `position` has passed their samples.
pub fn forget_passed(failures: &mut BTreeMap<Stamp, Failure>, position: &Position) {
    while let Some(oldest) = failures.first_entry()
        && oldest.key().time() <= position.floor(oldest.key().lane())
    {
        oldest.remove();
    }
}
