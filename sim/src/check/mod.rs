//! The guarantees, as tests on a [`RunRecord`]. The checkers see only what clients saw, and use none
//! of the broker's logic, not even its pattern matching.
//!
//! Most modules check one guarantee. A `check_deliveries` function judges what did arrive, and holds
//! at any moment. A `check_completeness` function judges what is missing, once a run has ended.
//!
//! A `RunRecord` is the record of a run, while plain "history" is the cluster's stored samples. A sample's
//! `id` is its index in `RunRecord::published`. A checker's comment states what the checker requires, and
//! each breach goes into `Findings`.

mod access;
mod clocks;
mod completeness;
mod conflation;
mod evidence;
mod groups;
mod keyed;
mod mismatches;
mod mqtt;
mod named_publishers;
mod order;
mod priority;
mod progress;
mod qos;
mod removal;
mod retention;
mod retries;
mod seeks;
mod selection;
mod skips;
mod soundness;
mod stages;
mod timeliness;
mod violation;

use self::evidence::Evidence;
use self::violation::Findings;
pub use self::violation::{Rule, Violation};
use crate::history::RunRecord;
use crate::scenario::Scenario;

/// Checks a run, and returns the first breach of each rule. If the run was `cut_short` by a
/// violation, that is reported too, and missing samples are not.
pub fn check(
    history: &RunRecord,
    scenario: &Scenario,
    cut_short: Option<Violation>,
) -> Vec<Violation> {
    let evidence = Evidence::new(history, scenario);
    let mut findings = Findings::default();
    soundness::check(&evidence, &mut findings);
    named_publishers::check(&evidence, &mut findings);
    mqtt::check_deliveries(history, scenario, &mut findings);
    groups::check_deliveries(&evidence, &mut findings);
    retries::check_deliveries(&evidence, &mut findings);
    keyed::check_deliveries(&evidence, &mut findings);
    stages::check_deliveries(history, scenario, &mut findings);
    access::check_deliveries(&evidence, &mut findings);
    selection::check_retained_order(&evidence, &mut findings);
    removal::check_purges(&evidence, &mut findings);
    removal::check_truncation_gaps(&evidence, &mut findings);
    removal::check_trimming(&evidence, &mut findings);
    for subscription in
        history.subscriptions.iter().filter(|subscription| !subscription.subscriber.is_shared())
    {
        order::check(&evidence, subscription, &mut findings);
        selection::check_deliveries(&evidence, subscription, &mut findings);
        if subscription.subscriber.member.is_some() {
            continue;
        }
        priority::check(&evidence, subscription, &mut findings);
        conflation::check(&evidence, subscription, &mut findings);
        timeliness::check_deadline(&evidence, subscription, &mut findings);
        timeliness::check_budget(&evidence, subscription, &mut findings);
        mismatches::check_events_are_true(&evidence, subscription, &mut findings);
        skips::check(&evidence, subscription, &mut findings);
    }
    if let Some(violation) = cut_short {
        findings.replace(violation);
    } else {
        completeness::check(&evidence, &mut findings);
        mqtt::check_completeness(history, &mut findings);
        retries::check_completeness(&evidence, &mut findings);
        keyed::check_completeness(&evidence, &mut findings);
        stages::check_completeness(history, scenario, &mut findings);
        progress::check(history, scenario, &mut findings);
    }
    findings.into_violations()
}

/// Whether a run still has something to wait for: a subscriber that lacks a sample or an event.
pub fn is_incomplete(history: &RunRecord, scenario: &Scenario) -> bool {
    let mut findings = Findings::default();
    let evidence = Evidence::new(history, scenario);
    completeness::check(&evidence, &mut findings);
    mqtt::check_completeness(history, &mut findings);
    retries::check_completeness(&evidence, &mut findings);
    stages::check_completeness(history, scenario, &mut findings);
    // The keyed checks cost the most, so they wait until nothing else is missing.
    if findings.is_empty() {
        keyed::check_completeness(&evidence, &mut findings);
    }
    !findings.is_empty()
}
