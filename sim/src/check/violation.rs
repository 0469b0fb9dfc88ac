//! The rules that a run can break, and the collection of breaches that the checkers add to.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

/// A guarantee that a run can break. Its name is printed in kebab case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    /// A sample that a subscriber was owed never came.
    Lost,
    /// A sample was delivered though it was unpublished, unmatched, denied, reported as not stored,
    /// or from before the request.
    Unwanted,
    /// A sample was delivered after its lifespan had ended.
    Expired,
    /// A sample was delivered though it was older than the subscription's freshness.
    Stale,
    /// A sample was delivered or stored twice where once was promised.
    Repeated,
    /// Two samples of one flow came in the wrong order.
    OutOfOrder,
    /// A sample came before a sample that had caused it.
    Causal,
    /// A subscription with total order got samples out of stamp order.
    Total,
    /// A delivery does not state the weaker of offer and request.
    Granted,
    /// An event about mismatched QoS was missing or false.
    Mismatch,
    /// Less urgent samples passed waiting urgent ones too often.
    Priority,
    /// A priority with waiting samples went too long with no turn.
    Starved,
    /// A delivery broke `min-interval` or `latest-only`.
    Conflation,
    /// A deadline event was missing, early or out of turn.
    Deadline,
    /// A latency budget was wrongly confirmed or refused, or an event about it was missing or
    /// false.
    Budget,
    /// A holder went on after it had been replaced, or was never told.
    Fencing,
    /// A publish was refused for no good reason.
    Refused,
    /// A sample has two stamps, or a stamp two samples.
    Stamp,
    /// A sample was skipped and not counted.
    SilentSkip,
    /// More samples were counted as skipped than the stated reason applies to.
    WrongCount,
    /// Resuming from a cursor repeated or lost a sample, or a stage's state disagreed with its
    /// outputs.
    Cursor,
    /// Resuming from a last execution timestamp lost a sample.
    ExecutionTimestamp,
    /// A sample whose outcome was in doubt is in the history of only some brokers.
    ReplicasDiffer,
    /// A gap covers a sample that its policy keeps, or that a durable subscription or group needed.
    RemovedEarly,
    /// History still holds a sample that its policy should have removed.
    KeptTooLong,
    /// A subscription did not begin with exactly the retained values or the last samples.
    Selection,
    /// A retained write has an earlier stamp than one that was acknowledged before it began.
    RetainedOrder,
    /// A sample was delivered after its purge had been confirmed.
    Purged,
    /// A durable subscription did not go on from where a seek or a deletion had put it.
    Seek,
    /// A restored backup lacks a sample that was acknowledged before it began.
    Backup,
    /// A revoked user went on receiving, or was never told.
    Revoked,
    /// A user published faster than its quota allows.
    Quota,
    /// A shared group tried a sample too often, or wrongly made it a dead letter.
    Attempts,
    /// A keyed group delivered a sample before the previous sample of its key was done.
    KeyOrder,
    /// A shared group retried a sample before its wait was over, or repeated an attempt that was refused.
    Backoff,
    /// A sample that waited for its retry held up the samples of other keys.
    HeldUp,
    /// A dead letter was redriven twice, or not at all.
    Redrive,
    /// A read or a condition fits no order of the writes that agrees with real time.
    Linearizable,
    /// A reader got only a part of an atomic batch or a transaction.
    Atomic,
    /// A key expired early, or never.
    Ttl,
    /// A watch missed a change, or ended up with other values than the present ones.
    Watch,
    /// An id was stored twice within its window, or its repeat got another answer than the first stamp.
    Duplicate,
    /// A schedule fired twice for one due time, fired when it was not pending, or never fired.
    Schedule,
    /// A schedule fired before it was due.
    Early,
    /// A keyed stage had keys, or stored outputs, that one undisturbed pass over its inputs does not give.
    KeyedState,
    /// A subscription was told that it had reached a time while it still lacked an earlier sample.
    Reached,
    /// An MQTT connection ended with no DISCONNECT, and its will did not come.
    Will,
    /// A broker broke a rule of MQTT, or lost an MQTT session.
    Mqtt,
    /// A member kept a link to a copy of a removed node, or took a frame from it.
    Impostor,
    /// The cluster was finalized at a feature level that a member did not know.
    FeatureLevel,
    /// Something did not finish in time although no fault was in force.
    Stalled,
    /// A node panicked or stopped of its own accord.
    Crashed,
    /// A bound in the scenario's `[expect]` table was exceeded, or could not be measured.
    Expectation,
}

/// One breach of a rule.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Violation {
    /// The rule that was broken.
    pub rule: Rule,
    /// A description that names the client and the sample concerned.
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", serde_json::json!(self.rule).as_str().unwrap_or_default(), self.detail)
    }
}

/// The first breach of each rule.
#[derive(Debug, Default)]
pub struct Findings(BTreeMap<Rule, String>);

impl Findings {
    /// Records a breach unless the condition holds. `detail` is called only for a rule's first breach.
    pub fn require(&mut self, holds: bool, rule: Rule, detail: impl FnOnce() -> String) {
        if !holds {
            self.0.entry(rule).or_insert_with(detail);
        }
    }

    /// Records a breach in place of any earlier breach of its rule.
    pub fn replace(&mut self, violation: Violation) {
        self.0.insert(violation.rule, violation.detail);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The breaches, in the order in which [`Rule`] declares their rules.
    pub fn into_violations(self) -> Vec<Violation> {
        self.0.into_iter().map(|(rule, detail)| Violation { rule, detail }).collect()
    }
}
