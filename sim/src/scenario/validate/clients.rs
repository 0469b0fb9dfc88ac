//! Validates a scenario's publishers, subscribers and QoS rule, and bounds the size of a run.

use tidings_protocol::topic::{Pattern, check_topic};
use tidings_protocol::wire::parse_interest;
use tidings_protocol::{Flow, Priority, Reliability};

use super::problem::{Problem, require};
use crate::scenario::{ClientSettings, Publisher, QosRule, Scenario, Span, Subscriber};

// A run keeps every sample and delivery in memory, so these bound its size.
const MAX_CLIENTS: usize = 120_000;
const MAX_DELIVERIES: f64 = 20e6;
const MAX_BYTES: f64 = 1e9;

/// Checks the `[client]` timings, every publisher and subscriber table, and the QoS rule.
pub(super) fn validate(scenario: &Scenario) -> Result<(), Problem> {
    let ClientSettings { keep_alive, stall, ping_timeout, suspect_timeout, .. } = scenario.client;
    let timings = [keep_alive, stall, ping_timeout, suspect_timeout];
    let is_sensible = |span: &Span| (Span::millis(1)..=Span::millis(3_600_000)).contains(span);
    require(timings.iter().all(is_sensible), "client", "each timing must be from 1ms to 1h")?;
    require(!scenario.publishers.is_empty(), "publisher", "a scenario needs a [[publisher]]")?;
    validate_placements(scenario)?;
    validate_publishers(scenario)?;
    if let Some(rule) = &scenario.qos_rule {
        validate_qos_rule(rule, scenario)?;
    }
    for (n, subscriber) in scenario.subscribers.iter().enumerate() {
        validate_subscriber(subscriber, &format!("subscriber.{n}"), scenario)?;
    }
    Ok(())
}

/// Checks the keys that all native clients have in common: `zone`, `count` and `broker`.
fn validate_placements(scenario: &Scenario) -> Result<(), Problem> {
    let publishers = scenario.publishers.iter().enumerate().map(|(n, table)| {
        (format!("publisher.{n}"), table.count, table.zone.as_ref(), table.broker.as_ref())
    });
    let subscribers = scenario.subscribers.iter().enumerate().map(|(n, table)| {
        (format!("subscriber.{n}"), table.count, table.zone.as_ref(), table.broker.as_ref())
    });
    let keyed_clients = scenario.keyed_clients.iter().enumerate().map(|(n, table)| {
        (format!("keyed.{n}"), table.count, table.zone.as_ref(), table.broker.as_ref())
    });
    let is_known = |zone: &String| {
        scenario.zones.contains(zone)
            || scenario.links.iter().any(|link| link.between.contains(zone))
    };
    let mut clients: usize = 0;
    for (key, count, zone, broker) in publishers.chain(subscribers).chain(keyed_clients) {
        require(
            zone.is_none_or(is_known),
            format!("{key}.zone"),
            "must be in `zones` or in a [[link]]",
        )?;
        clients = clients.saturating_add(count);
        let reason = format!("must be at least 1, and there may be {MAX_CLIENTS} clients in all");
        require(count > 0 && clients <= MAX_CLIENTS, format!("{key}.count"), reason)?;
        let exists = broker.is_none_or(|name| scenario.is_node_name(name));
        require(
            exists,
            format!("{key}.broker"),
            format!("the nodes are n1 to n{}", scenario.nodes),
        )?;
    }
    Ok(())
}

/// Checks each publisher table, and that all of them together keep the run within its size.
fn validate_publishers(scenario: &Scenario) -> Result<(), Problem> {
    let seconds = scenario.duration.0.as_secs_f64();
    let subscribing = scenario.each_publisher().filter(|(_, spec)| spec.subscription.is_some());
    // Each node adds one reader, since all history is replayed from every broker at the end.
    let readers = scenario.each_subscriber().count() + subscribing.count() + scenario.nodes;
    let mut samples = 0.0;
    let mut bytes = 0.0;
    for (n, publisher) in scenario.publishers.iter().enumerate() {
        validate_publisher(publisher, &format!("publisher.{n}"), scenario)?;
        let more = (publisher.rate * seconds + f64::from(publisher.burst)) * publisher.count as f64;
        samples += more;
        bytes += more * publisher.size.0 as f64;
        require(
            samples * readers as f64 <= MAX_DELIVERIES && bytes <= MAX_BYTES,
            format!("publisher.{n}.rate"),
            "a run may have 20 million deliveries and 1 GB of samples at most",
        )?;
    }
    Ok(())
}

/// Checks one publisher table, whose dotted key is `table`.
fn validate_publisher(
    publisher: &Publisher,
    table: &str,
    scenario: &Scenario,
) -> Result<(), Problem> {
    let check = |holds, key: &str, reason: &str| require(holds, format!("{table}.{key}"), reason);
    let limits = &scenario.node.limits;
    check((0.001..=1e6).contains(&publisher.rate), "rate", "must be from 0.001 to 1,000,000")?;
    check((1..=10_000).contains(&publisher.burst), "burst", "must be from 1 to 10,000")?;
    check(!publisher.priorities.is_empty(), "priorities", "needs a priority")?;
    check(!publisher.topics.is_empty(), "topics", "needs a topic")?;
    for topic in &publisher.topics {
        check_topic(topic, limits).or_else(|error| check(false, "topics", &error.to_string()))?;
    }
    let fits = limits.check_payload(publisher.size.0.max(64) as usize);
    fits.or_else(|error| check(false, "size", &error.to_string()))?;
    let flow = Flow::new(publisher.reliability, publisher.order, Priority::NORMAL);
    flow.map(drop).or_else(|error| check(false, "order", &error.to_string()))?;
    check(publisher.lifespan != Some(Span::default()), "lifespan", "must be above zero")?;
    check(publisher.period != Some(Span::default()), "period", "must be above zero")?;
    check(publisher.name.as_deref() != Some(""), "name", "cannot be empty")?;
    if let Some(quota) = publisher.quota {
        check(quota > 0, "quota", "must be above zero")?;
        let is_plain = publisher.name.is_none()
            && publisher.period.is_none()
            && publisher.subscription.is_none()
            && publisher.reliability != Reliability::BestEffort
            && scenario.qos_rule.is_none()
            && !publisher.topics.iter().any(|topic| topic.contains(['{', '}']));
        check(
            is_plain,
            "quota",
            "is simulated only for stored samples, with no name, period, subscription, QoS rule or braces in topics",
        )?;
    }
    if let Some(subscriber) = &publisher.subscription {
        check(publisher.name.is_none(), "name", "a named publisher cannot have a subscription")?;
        check(
            subscriber.denied.is_empty(),
            "subscription.denied",
            "a publisher is an administrator",
        )?;
        let is_placed =
            subscriber.count != 1 || subscriber.zone.is_some() || subscriber.broker.is_some();
        check(!is_placed, "subscription", "its count, zone and broker are its publisher's")?;
        validate_subscriber(subscriber, &format!("{table}.subscription"), scenario)?;
    }
    Ok(())
}

fn validate_qos_rule(rule: &QosRule, scenario: &Scenario) -> Result<(), Problem> {
    let pattern = Pattern::parse(&rule.pattern, &scenario.node.limits).map(drop);
    pattern.or_else(|error| require(false, "qos-rule.pattern", error.to_string()))?;
    let is_empty = tidings_protocol::QosRule::from(rule).is_empty();
    require(!is_empty, "qos-rule", "needs a reliability, a priority or a lifespan")?;
    require(rule.lifespan != Some(Span::default()), "qos-rule.lifespan", "must be above zero")
}

/// Checks one subscriber table, whose dotted key is `table`.
fn validate_subscriber(
    subscriber: &Subscriber,
    table: &str,
    scenario: &Scenario,
) -> Result<(), Problem> {
    let check = |holds, key: &str, reason: &str| require(holds, format!("{table}.{key}"), reason);
    let limits = &scenario.node.limits;
    subscriber.qos().validate().or_else(|error| require(false, table, error.to_string()))?;
    let parsed = parse_interest(&subscriber.patterns, subscriber.filter().as_deref(), limits);
    parsed.map(drop).or_else(|refusal| {
        check(false, "patterns", &tidings_client_core::Error::from(refusal).to_string())
    })?;
    check(
        subscriber.percent.is_none_or(|percent| percent <= 100),
        "percent",
        "must be from 0 to 100",
    )?;
    check(
        subscriber.idle_terms == 0 || subscriber.percent.is_some(),
        "idle-terms",
        "needs percent",
    )?;
    for topic in &subscriber.denied {
        check_topic(topic, limits).or_else(|error| check(false, "denied", &error.to_string()))?;
        check(
            !subscriber.patterns.contains(topic),
            "denied",
            "must leave something of each pattern",
        )?;
        check(subscriber.member.is_none(), "denied", "is only for a subscriber that is no member")?;
        check(
            !subscriber.patterns.iter().chain([topic]).any(|text| text.contains(['{', '}'])),
            "denied",
            "cannot be used with braces in topics",
        )?;
    }
    check(subscriber.at < scenario.duration, "at", "must be before the end")?;
    check((1..=1000).contains(&subscriber.workers), "workers", "must be from 1 to 1,000")?;
    check(
        (1..=256 << 20).contains(&subscriber.window.0),
        "window",
        "must be from 1 byte to 256 MiB",
    )
}
