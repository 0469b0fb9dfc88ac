//! Validates a scenario's `[[keyed]]` tables, and that no other table disturbs their topics.

use tidings_protocol::wire::check_name;

use super::problem::{Problem, require};
use crate::pattern::matches;
use crate::scenario::{ActionKind, KeyedClient, Scenario, Span, Workload};

/// A run keeps every operation in memory, and each watcher gets every change.
const MAX_OPERATIONS: f64 = 200_000.0;

pub(super) fn validate(scenario: &Scenario) -> Result<(), Problem> {
    let mut operations = 0.0;
    for (n, table) in scenario.keyed_clients.iter().enumerate() {
        validate_table(table, n, scenario)?;
        operations += table.rate * table.count as f64 * scenario.duration.0.as_secs_f64();
        let reason = "a run may have 200,000 keyed operations at most";
        require(operations <= MAX_OPERATIONS, format!("keyed.{n}.rate"), reason)?;
    }
    for (n, policy) in scenario.policies.iter().enumerate() {
        require(
            policy.dedup.is_none() || policy.pattern.starts_with(KeyedClient::IDS_PREFIX),
            format!("policy.{n}.dedup"),
            format!("is simulated only for a pattern under {}", KeyedClient::IDS_PREFIX),
        )?;
    }
    if scenario.keyed_clients.is_empty() { Ok(()) } else { validate_other_clients(scenario) }
}

/// Checks the table with the index `n`.
fn validate_table(table: &KeyedClient, n: usize, scenario: &Scenario) -> Result<(), Problem> {
    let check = |holds, key: &str, reason: &str| require(holds, format!("keyed.{n}.{key}"), reason);
    check_name("a bucket", &table.name)
        .or_else(|refusal| check(false, "name", &refusal.into_reason()))?;
    let is_plain = table.name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
    check(is_plain, "name", "may have only letters, digits and '-'")?;
    check(table.count <= 100, "count", "must be from 1 to 100")?;
    check((0.001..=10_000.0).contains(&table.rate), "rate", "must be from 0.001 to 10,000")?;
    check((1..=100).contains(&table.items), "items", "must be from 1 to 100")?;
    let fits = scenario.node.limits.check_payload(table.size.max(64).saturating_mul(4));
    check(fits.is_ok(), "size", "may be a quarter of the limit on payloads")?;
    let delays = Span::millis(1)..=Span::millis(5000);
    check(delays.contains(&table.delay), "delay", "must be from 1ms to 5s")?;
    check(
        !table.watch || table.retained_pattern().is_some() && !table.user,
        "watch",
        "needs the workload bucket or schedules, and no user",
    )?;
    check(
        !table.user || table.workload == Workload::Schedules,
        "user",
        "needs the workload schedules",
    )?;
    let agrees = |other: &KeyedClient| {
        (other.workload, &other.name) != (table.workload, &table.name)
            || (other.user, other.items) == (table.user, table.items)
    };
    check(
        scenario.keyed_clients[..n].iter().all(agrees),
        "name",
        "all who share a workload and a name must agree on `items` and `user`",
    )?;
    let mut purges = scenario.actions.iter().filter(|action| action.kind == ActionKind::Purge);
    let is_purged = table.workload == Workload::Conditions
        && purges.any(|purge| (0..table.items).any(|n| matches(&purge.target, &table.topic(n))));
    check(!is_purged, "workload", "conditions cannot be checked on topics that are purged")
}

/// Checks that only keyed clients use the keyed topics, since the others' checkers know nothing of them.
fn validate_other_clients(scenario: &Scenario) -> Result<(), Problem> {
    let listeners = scenario.publishers.iter().filter_map(|table| table.subscription.as_ref());
    let patterns = scenario.subscribers.iter().chain(listeners).flat_map(|table| &table.patterns);
    let of_http = scenario.http_clients.iter().flat_map(|table| [&table.topics, &table.patterns]);
    let mut texts = patterns
        .chain(scenario.publishers.iter().flat_map(|table| &table.topics))
        .chain(of_http.flatten())
        .chain(scenario.qos_rule.iter().map(|rule| &rule.pattern));
    require(
        !texts.any(|text| matches!(text.split('/').next(), Some("$kv" | "$keyed"))),
        "keyed.0",
        "no other client, and no QoS rule, may use the topics under $kv or $keyed",
    )
}
