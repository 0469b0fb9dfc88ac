//! Validates a scenario's `[[stage]]` tables, and that nothing else disturbs their topics and groups.

use super::problem::{Problem, require};
use crate::scenario::{Scenario, Span};

/// A run keeps every input, and every state that a copy has had, in memory.
const MAX_INPUTS: f64 = 20_000.0;

pub(super) fn validate(scenario: &Scenario) -> Result<(), Problem> {
    for (n, stage) in scenario.stages.iter().enumerate() {
        let check =
            |holds, key: &str, reason: &str| require(holds, format!("stage.{n}.{key}"), reason);
        let is_plain = stage.name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        let is_valid = is_plain && (1..=64).contains(&stage.name.len());
        check(is_valid, "name", "must be 1 to 64 letters, digits and '-'")?;
        let members = scenario.subscribers.iter().filter_map(|table| table.member.as_ref());
        let earlier = scenario.stages[..n].iter().map(|other| other.name.as_str());
        let mut taken = earlier.chain(members.map(|member| member.name()));
        check(!taken.any(|name| name == stage.name), "name", "is that of another stage or group")?;
        check((1..=9).contains(&stage.copies), "copies", "must be from 1 to 9")?;
        let inputs = stage.rate * stage.copies as f64 * scenario.duration.0.as_secs_f64();
        let reason = "must be at least 0.001, and give 20,000 inputs at most";
        check(stage.rate >= 0.001 && inputs <= MAX_INPUTS, "rate", reason)?;
        check((1..=1000).contains(&stage.keys), "keys", "must be from 1 to 1,000")?;
        check(stage.size <= 1000, "size", "must be at most 1,000")?;
        check(stage.moves >= Span::millis(10), "moves", "must be at least 10ms")?;
        check(stage.lag <= Span::millis(5000), "lag", "must be at most 5s")?;
        let are_in_time = stage.resets.iter().all(|&at| at < scenario.duration);
        check(
            are_in_time && stage.resets.is_sorted(),
            "resets",
            "must be in order, before the end",
        )?;
    }
    if scenario.stages.is_empty() {
        return Ok(());
    }
    require(
        scenario.node.history.limit.is_none() && !scenario.may_lose_log_end(),
        "stage.0",
        "cannot be checked under a storage limit, or where acknowledged samples may be lost",
    )?;
    let listeners = scenario.publishers.iter().filter_map(|table| table.subscription.as_ref());
    let patterns = scenario.subscribers.iter().chain(listeners).flat_map(|table| &table.patterns);
    let of_http = scenario.http_clients.iter().flat_map(|table| [&table.topics, &table.patterns]);
    let mut texts = patterns
        .chain(scenario.publishers.iter().flat_map(|table| &table.topics))
        .chain(of_http.flatten())
        .chain(scenario.qos_rule.iter().map(|rule| &rule.pattern))
        .chain(scenario.policies.iter().map(|policy| &policy.pattern))
        .chain(scenario.actions.iter().map(|action| &action.target));
    require(
        !texts.any(|text| text.split('/').next() == Some("$staged")),
        "stage.0",
        "no other client, rule, policy or purge may use the topics under $staged",
    )
}
