//! Validates a scenario's history policies, retained samples, durable subscriptions and groups.

use std::collections::BTreeMap;

use tidings_protocol::{Order, Reliability, Setting};

use super::problem::{Problem, require};
use crate::scenario::{Membership, Scenario, Subscriber};

pub(super) fn validate(scenario: &Scenario) -> Result<(), Problem> {
    validate_policies(scenario)?;
    validate_publishers(scenario)?;
    validate_subscribers(scenario)
}

fn validate_policies(scenario: &Scenario) -> Result<(), Problem> {
    scenario.node.history.validate().or_else(|reason| require(false, "node.history", reason))?;
    for (n, written) in scenario.policies.iter().enumerate() {
        let policy = tidings_protocol::Policy::from(written);
        let key = format!("policy.{n}");
        require(policy.sets_retention(), &key, "needs keep, max-bytes, last, all or until-acked")?;
        require(
            scenario.policies[..n].iter().all(|other| other.pattern != written.pattern),
            &key,
            "its pattern has a policy already",
        )?;
        Setting::Policy(policy)
            .validate(&scenario.node.limits)
            .or_else(|refusal| require(false, &key, tidings_client_core::Error::from(refusal)))?;
    }
    Ok(())
}

/// Checks each publisher's retained samples, and that its own subscription uses no history feature.
fn validate_publishers(scenario: &Scenario) -> Result<(), Problem> {
    for (n, spec) in scenario.publishers.iter().enumerate() {
        let check =
            |holds, key: &str, reason: &str| require(holds, format!("publisher.{n}.{key}"), reason);
        let is_stored = spec.reliability != Reliability::BestEffort && scenario.qos_rule.is_none();
        check(
            !spec.retain || is_stored,
            "retain",
            "is simulated only for stored samples, and with no QoS rule",
        )?;
        check(
            spec.clears <= if spec.retain { 100 } else { 0 },
            "clears",
            "is a percentage, and needs `retain`",
        )?;
        check(
            spec.subscription.as_ref().is_none_or(|subscriber| {
                subscriber.member.is_none() && !subscriber.starts_with_selection()
            }),
            "subscription",
            "must be a plain one",
        )?;
    }
    Ok(())
}

/// Checks where each subscriber starts, and that all members of one durable subscription or group ask for
/// the same.
fn validate_subscribers(scenario: &Scenario) -> Result<(), Problem> {
    let mut terms_by_group = BTreeMap::new();
    for (n, subscriber) in scenario.subscribers.iter().enumerate() {
        let check = |holds, key: &str, reason: &str| {
            require(holds, format!("subscriber.{n}.{key}"), reason)
        };
        let starts = [subscriber.since_start, subscriber.last.is_some(), subscriber.retained];
        check(
            starts.iter().filter(|&&is_set| is_set).count() <= 1,
            "last",
            "since-start, last and retained exclude each other",
        )?;
        check(subscriber.last != Some(0), "last", "must be above zero")?;
        let is_simple = subscriber.qos()
            == tidings_protocol::Requested { order: subscriber.order, ..Default::default() };
        check(
            is_simple || subscriber.member.is_none() && !subscriber.starts_with_selection(),
            "member",
            "with last, retained or a name, only order is simulated of the QoS",
        )?;
        let Some(member) = &subscriber.member else { continue };
        validate_membership(member, subscriber, &format!("subscriber.{n}"))?;
        let terms = (
            subscriber.patterns.clone(),
            subscriber.percent,
            subscriber.order,
            subscriber.since_start,
            Membership { hot: false, ..member.clone() },
        );
        let first_terms = terms_by_group.entry(member.name()).or_insert_with(|| terms.clone());
        check(*first_terms == terms, "member", "all who share a name must ask for the same")?;
    }
    Ok(())
}

/// Checks the `member` key of the subscriber table whose dotted key is `table`.
fn validate_membership(
    member: &Membership,
    subscriber: &Subscriber,
    table: &str,
) -> Result<(), Problem> {
    let check = |holds, key: &str, reason: &str| require(holds, format!("{table}.{key}"), reason);
    check(
        member.names().count() == 1 && !subscriber.starts_with_selection(),
        "member",
        "needs one of durable, group and standby, and neither last nor retained",
    )?;
    tidings_protocol::wire::check_name("a member", member.name()).or_else(|refusal| {
        check(false, "member", &tidings_client_core::Error::from(refusal).to_string())
    })?;
    let has_shared_options = Membership {
        durable: member.durable.clone(),
        standby: member.standby.clone(),
        hot: member.hot,
        steps: member.steps,
        ..Membership::default()
    } != *member;
    check(
        member.group.is_some() || !has_shared_options,
        "member",
        "keyed, max-attempts, ack-timeout, refuses, backoff, own-delay and gives-up need `group`",
    )?;
    check(
        member.backoff.len() <= 32
            && member.backoff.iter().chain(&member.own_delay).all(|wait| wait.0.as_secs() < 60),
        "member",
        "a backoff has at most 32 steps, and each wait must be under 1m",
    )?;
    check(
        !member.hot && !member.steps || member.standby.is_some(),
        "member",
        "hot and steps need `standby`",
    )?;
    check(
        (1..=1000).contains(&member.max_attempts) && !member.ack_timeout.0.is_zero(),
        "member",
        "max-attempts must be from 1 to 1,000, and ack-timeout above zero",
    )?;
    check(
        member.group.is_none() || member.keyed || subscriber.order <= Some(Order::None),
        "order",
        "a group has an order only if it is keyed",
    )
}
