//! Checks that an id is stored once within its window, and that its repeats are told so.
//!
//! The ledger has already checked that each `Duplicate` names a write with the same content, which some
//! operation has stored.

use std::collections::BTreeMap;
use std::time::Duration;

use super::ledger::{Ledger, describe};
use crate::check::violation::{Findings, Rule};
use crate::history::{KeyedOutcome, KeyedRequest, Operation, WriteRequest};
use crate::pattern::matches;

/// How long an id is remembered unless a policy says otherwise.
const DEFAULT_WINDOW: Duration = Duration::from_secs(600);

pub(super) fn check(ledger: &Ledger<'_>, findings: &mut Findings) {
    let mut last_stamps = BTreeMap::new();
    // When each id was first known to be stored.
    let mut known_at = BTreeMap::new();
    for (&stamp, write) in &ledger.writes {
        let Some(id) = write.request.scoped_id() else { continue };
        known_at.entry(id).or_insert(write.known_at);
        if let Some(earlier) = last_stamps.insert(id, stamp) {
            let is_late = short_window(ledger, id.0)
                .is_some_and(|window| stamp.time() - earlier.time() >= window);
            findings.require(is_late, Rule::Duplicate, || {
                format!("the id {:?} of {:?} was stored at {earlier} and at {stamp}", id.1, id.0)
            });
        }
    }
    for operation in ledger.operations {
        let KeyedRequest::Write(request) = &operation.request else { continue };
        let id = request.scoped_id();
        let is_remembered = id.is_some_and(|id| {
            short_window(ledger, id.0).is_none()
                && known_at.get(&id).is_some_and(|&at| at < operation.began_at)
        });
        let is_right = match ledger.outcome(operation) {
            KeyedOutcome::Stored(_)
            | KeyedOutcome::NotFound
            | KeyedOutcome::ConditionFailed(..) => !is_remembered,
            KeyedOutcome::Duplicate(first) => ledger.stamps_of(&request.label).contains(first),
            KeyedOutcome::IdReused(first) => match ledger.writes.get(first) {
                Some(other) => is_rival(other.request, request),
                None => may_have_unseen_rival(ledger, operation, request),
            },
            _ => true,
        };
        let rule = if operation.caller.is_restored() { Rule::Backup } else { Rule::Duplicate };
        findings.require(is_right, rule, || {
            format!("{}, with the id {id:?}, was told {:?}", describe(operation), operation.outcome)
        });
    }
}

/// The topic's dedup window, if that can end during the run. However the clocks step, ids age at most twice
/// as fast as true time.
fn short_window(ledger: &Ledger<'_>, topic: &str) -> Option<Duration> {
    let history = ledger.evidence.history;
    let policies = history.policies.iter().filter(|policy| matches(&policy.pattern, topic));
    let window = policies.filter_map(|policy| Some(policy.dedup?.0)).fold(DEFAULT_WINDOW, Ord::min);
    (window <= 2 * history.ended_at + ledger.evidence.clock_error).then_some(window)
}

/// Whether two writes have the same id and other content.
fn is_rival(one: &WriteRequest, other: &WriteRequest) -> bool {
    one.scoped_id() == other.scoped_id() && one.label != other.label
}

/// Whether a write that nobody has seen may have taken the id of `request` before `operation` ended.
fn may_have_unseen_rival(
    ledger: &Ledger<'_>,
    operation: &Operation,
    request: &WriteRequest,
) -> bool {
    let ended_at = operation.ended_at.unwrap_or(Duration::MAX);
    !ledger.is_complete_at(ended_at)
        && ledger.operations.iter().any(|other| {
            matches!(&other.request, KeyedRequest::Write(rival) if is_rival(rival, request))
                && *ledger.outcome(other) == KeyedOutcome::Unknown
                && other.began_at < ended_at
        })
}
