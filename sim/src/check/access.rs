//! Revocation and quotas.

use std::time::Duration;

use super::{Evidence, Findings, Rule};
use crate::history::{ActionLog, Fate, Reading};
use crate::scenario::{ActionKind, Publisher};

/// With no fault in force for this long, every broker knows what the coordinator has committed.
const SPREADING: Duration = Duration::from_secs(2);
/// A library may be this many seconds ahead of its user's rate, and a broker lets twice as much through.
const BURST_SECONDS: f64 = 1.0;

impl<'a> Evidence<'a> {
    /// The revocation of the reading's user, if that has begun.
    pub(super) fn revocation_of(&self, reading: &Reading) -> Option<&'a ActionLog> {
        let user = self.scenario.user_of(&reading.wants)?;
        let mut revocations = self.history.begun(ActionKind::Revoke);
        revocations
            .find(|action| self.scenario.user_named(&action.plan.target).as_ref() == Some(&user))
    }
}

pub(super) fn check_what_came(evidence: &Evidence<'_>, findings: &mut Findings) {
    for reading in &evidence.history.readings {
        if let Some(revoked_at) = evidence.revocation_of(reading).and_then(|action| action.ended_at)
        {
            check_revoked(evidence, reading, revoked_at, findings);
        }
    }
    for plan in &evidence.scenario.publishers {
        if let Some(quota) = plan.quota {
            check_quota(evidence, plan, quota.into(), findings);
        }
    }
}

fn check_revoked(
    evidence: &Evidence<'_>,
    reading: &Reading,
    revoked_at: Duration,
    findings: &mut Findings,
) {
    let scenario = evidence.scenario;
    for (_, id) in reading.samples() {
        let at = evidence.history.published[id].at;
        let is_spared = |fault: &crate::scenario::Fault| {
            fault.at.0 > at || fault.ends(scenario) + 2 * SPREADING < at
        };
        let is_known = revoked_at + SPREADING < at && scenario.faults.iter().all(is_spared);
        findings.require(!is_known, Rule::Revoked, || {
            format!(
                "{} got sample {id}, published {:?} after its user was revoked",
                reading.name,
                at - revoked_at
            )
        });
    }
}

/// Each library keeps to the rate by itself, and each broker holds all of the user's clients to it together.
fn check_quota(evidence: &Evidence<'_>, plan: &Publisher, quota: f64, findings: &mut Findings) {
    let (history, scenario) = (evidence.history, evidence.scenario);
    let of_user =
        history.published.iter().filter(|sample| history.speakers[sample.publisher].plan == *plan);
    let (mut taken, mut stored_at) = (vec![0.0; history.speakers.len()], Vec::new());
    for sample in of_user.filter(|sample| sample.fate != Fate::NotStored) {
        taken[sample.publisher] += 1.0;
        let allowed = quota * (sample.at.as_secs_f64() + BURST_SECONDS) + 1.0;
        findings.require(taken[sample.publisher] <= allowed, Rule::Quota, || {
            format!(
                "{} had published more than {allowed:.0} samples at {:?}",
                history.speakers[sample.publisher].name, sample.at
            )
        });
        if matches!(sample.fate, Fate::Stored(_)) {
            stored_at.push(sample.settled_at);
        }
    }
    let stays_on_one = scenario.faults.is_empty() && scenario.warm_up && plan.broker.is_some();
    // A broker that restarts has forgotten what the user has published.
    let brokers = if stays_on_one { 1 } else { scenario.nodes * (1 + scenario.faults.len()) };
    stored_at.sort();
    for (count, at) in (1..).zip(stored_at) {
        let seconds = at.as_secs_f64();
        // A broker takes a batch whole, and that may hold all that one library has published.
        let last_batch = quota * (seconds + BURST_SECONDS) + 1.0;
        let allowed = brokers as f64 * (quota * (seconds + 2.0 * BURST_SECONDS) + last_batch);
        findings.require(f64::from(count) <= allowed, Rule::Quota, || {
            format!("a user with a rate of {quota} had {count} samples stored at {at:?}")
        });
    }
}
