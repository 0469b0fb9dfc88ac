//! Checks keyed stages against one undisturbed pass over the inputs that were stored.
//!
//! A *pass* is a stage's work from its first input on, until a reset. A *position* is how many inputs a pass
//! has done.

use std::collections::{BTreeMap, BTreeSet};

use tidings_client_core::Error;

use super::violation::{Findings, Rule};
use crate::history::{RunRecord, StageKeys, StageOutput, StageRecord};
use crate::scenario::{KeyedStage, Scenario};

/// Requires that all outputs, and all keys that any copy has had, are exactly those of the undisturbed pass,
/// and that no copy was told of a time too soon or was fenced without cause.
pub(super) fn check_deliveries(history: &RunRecord, scenario: &Scenario, findings: &mut Findings) {
    for (record, spec) in history.stages.iter().zip(&scenario.stages) {
        check_keys(record, findings);
        check_outputs(record, spec, findings);
        for &(time, received) in &record.reached {
            let missed = record.inputs.get(received).filter(|(stamp, _)| stamp.time() <= time);
            findings.require(missed.is_none(), Rule::Reached, || {
                format!("{} was told of {time} before it had the input {missed:?}", spec.name)
            });
        }
        for (at, error) in &record.failures {
            let is_after_reset = record.resets.first().is_some_and(|first| first <= at);
            findings.require(
                !matches!(error, Error::Fenced(_)) || is_after_reset,
                Rule::Fencing,
                || format!("a copy of {} was not put on standby at {at:?}: {error}", spec.name),
            );
        }
    }
}

/// Every state that a follower gave must be that of its position, and a takeover must go on from the keys
/// of the saved position.
fn check_keys(record: &StageRecord, findings: &mut Findings) {
    let mut loads = Vec::from_iter(&record.loads);
    loads.sort_by_key(|load| load.keys.position());
    let mut expected = StageKeys::default();
    for load in loads {
        let position = load.keys.position();
        // The auditor may have yet to read so far.
        let Some(inputs) = record.inputs.get(expected.position()..position) else { break };
        for &(_, input) in inputs {
            expected.process(input);
        }
        findings.require(load.keys == expected, Rule::KeyedState, || {
            format!("copy {} had {:?} where {:?} were stored", load.copy, load.keys.0, expected.0)
        });
    }
    for &(saved, current) in &record.takeovers {
        findings.require(saved == current, Rule::KeyedState, || {
            format!("a copy took over after {saved} inputs with the keys of {current}")
        });
    }
}

/// The outputs of each pass must be the first so many of the undisturbed pass, and only a reset may begin
/// another pass.
fn check_outputs(record: &StageRecord, spec: &KeyedStage, findings: &mut Findings) {
    let mut passes = BTreeSet::new();
    for outputs in record.outputs.chunk_by(|one, next| one.pass == next.pass) {
        let is_new = passes.insert(outputs[0].pass) && passes.len() <= 1 + record.resets.len();
        findings.require(is_new, Rule::KeyedState, || {
            format!("{} began again with no reset, at {:?}", spec.name, outputs[0])
        });
        let mut keys = StageKeys::default();
        for (position, output) in outputs.iter().enumerate() {
            let expected = record.inputs.get(position).map(|&(_, input)| StageOutput {
                topic: spec.output_topic(input.key),
                pass: output.pass,
                text: keys.process(input).1,
            });
            findings.require(Some(output) == expected.as_ref(), Rule::KeyedState, || {
                format!("{} stored {output:?} in place of {expected:?}", spec.name)
            });
        }
    }
}

/// Requires that the last pass has done every input, that each key's last output is retained, and that the
/// copies have settled: each with all the keys and its rank, and the most preferred active.
pub(super) fn check_completeness(
    history: &RunRecord,
    scenario: &Scenario,
    findings: &mut Findings,
) {
    for (record, KeyedStage { name, .. }) in history.stages.iter().zip(&scenario.stages) {
        let mut require = |holds, what: &str| {
            findings
                .require(holds, Rule::Stalled, || format!("{name} {what}: {:?}", record.copies));
        };
        let inputs = record.inputs.len();
        let last_pass = record.outputs.chunk_by(|one, next| one.pass == next.pass).next_back();
        require(last_pass.map_or(0, <[_]>::len) == inputs, "has not done all its inputs");
        let copies = &record.copies;
        require(copies.iter().all(|copy| copy.position == inputs), "has a copy that lacks keys");
        let count = copies.len() as u32;
        let is_ranked = copies.iter().zip(0..).all(|(copy, rank)| copy.rank == Some((rank, count)));
        require(is_ranked, "has a copy with the wrong rank");
        let active = Vec::from_iter(copies.iter().filter(|copy| copy.is_active));
        let highest = copies.iter().map(|copy| copy.preference).max();
        let is_preferred = matches!(active[..], [only] if Some(only.preference) == highest);
        require(is_preferred, "is not with its most preferred copy");
        require(active.iter().all(|copy| copy.awaited_time.is_none()), "still awaits a time");
        let is_retained = record
            .retained
            .as_ref()
            .is_some_and(|retained| last_by_topic(retained) == last_by_topic(&record.outputs));
        findings.require(is_retained, Rule::Selection, || {
            format!("{name} has the retained outputs {:?}, which are not its last", record.retained)
        });
    }
}

fn last_by_topic(outputs: &[StageOutput]) -> BTreeMap<&str, &StageOutput> {
    let mut last = BTreeMap::new();
    for output in outputs {
        last.insert(output.topic.as_str(), output);
    }
    last
}
