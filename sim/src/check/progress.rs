//! Once the faults have stopped, nothing takes longer than the scenario's bound.

use std::time::Duration;

use super::{Findings, Rule};
use crate::history::{Fate, History, Purpose};
use crate::scenario::Scenario;

pub(super) fn check(history: &History, scenario: &Scenario, findings: &mut Findings) {
    let bound = scenario.recovery_bound();
    let calm_from =
        scenario.faults.iter().map(|fault| fault.ends(scenario)).max().unwrap_or_default();
    for (id, sample) in history.published.iter().enumerate() {
        let taken = sample.settled_at.saturating_sub(sample.at.max(calm_from));
        findings.require(sample.fate == Fate::Pending || taken <= bound, Rule::Stalled, || {
            format!("sample {id} had no outcome for {taken:?} with no fault in force")
        });
    }
    for reading in history.readings.iter().filter(|r| matches!(r.purpose, Purpose::Subscriber)) {
        let (mut free_from, rest) =
            (Duration::ZERO, reading.wants.min_interval.unwrap_or_default().0);
        for (delivery, id) in reading.samples() {
            // The time that the subscriber's own work takes is not held against the network.
            let owed_from = history.published[id].at.max(calm_from).max(reading.requested_at);
            let taken = delivery.at.saturating_sub(owed_from.max(free_from));
            findings.require(taken <= bound + rest, Rule::Stalled, || {
                format!("{} waited {taken:?} for sample {id} with no fault in force", reading.name)
            });
            if !reading.wants.work.0.is_zero() {
                free_from = delivery.at + reading.wants.work.0;
            }
        }
    }
}
