//! Durable subscriptions, groups and MQTT sessions as rows of a table and as JSON.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tidings_client::{MqttSessionInfo, SubscriptionInfo, SubscriptionKind};

use super::lag::Lag;
use crate::output::{or_dash, show_age, show_duration};

/// The columns of [`row`] and [`session_row`].
pub const HEADER: [&str; 7] = ["NAME", "KIND", "OWNER", "READS", "LAG", "OLDEST", "DEAD LETTERS"];

fn kind(info: &SubscriptionInfo) -> &'static str {
    match info.kind {
        SubscriptionKind::Group { .. } => "group",
        SubscriptionKind::Standby => "standby",
        _ => "durable",
    }
}

/// Whether dead letters are shown: for a shared group always, and for a stage once it has made one.
fn has_dead_letters(info: &SubscriptionInfo) -> bool {
    matches!(info.kind, SubscriptionKind::Group { .. }) || info.dead_letters > 0
}

/// The table row of a durable subscription or group. `lag` is `None` if it could not be measured.
pub fn row(info: &SubscriptionInfo, lag: &Option<Lag>) -> [String; 7] {
    let reads = info
        .channel
        .as_ref()
        .map_or_else(|| info.patterns.join(" "), |channel| format!("channel {channel}"));
    let count = lag.as_ref().map(Lag::show_count);
    let age = lag.as_ref().and_then(|lag| lag.age).map(show_age);
    let dead = has_dead_letters(info).then_some(info.dead_letters);
    [
        info.name.clone(),
        kind(info).into(),
        info.owner.clone(),
        reads,
        if info.is_expired { "expired".into() } else { or_dash(count) },
        or_dash(age),
        or_dash(dead),
    ]
}

const SESSION_KIND: &str = "mqtt-session";

/// The table row of an MQTT session.
pub fn session_row(session: &MqttSessionInfo, lag: &Option<Lag>) -> [String; 7] {
    let count = lag.as_ref().map(Lag::show_count);
    let age = lag.as_ref().and_then(|lag| lag.age).map(show_age);
    let client = session.client.clone();
    let owner = session.owner.clone();
    let reads = session.subscriptions.join(" ");
    [client, SESSION_KIND.into(), owner, reads, or_dash(count), or_dash(age), "-".into()]
}

/// An MQTT session as JSON.
pub fn describe_session(session: &MqttSessionInfo, lag: &Option<Lag>) -> Value {
    json!({
        "name": session.client,
        "owner": session.owner,
        "kind": SESSION_KIND,
        "patterns": session.subscriptions,
        "lag": lag.as_ref().map(|lag| lag.samples),
        "lag_is_exact": lag.as_ref().map(|lag| lag.is_exact),
        "lag_seconds": lag.as_ref().map(|lag| lag.age.unwrap_or_default().as_secs_f64()),
        "cursor": session.cursor.as_ref().map(ToString::to_string),
        "connected": session.is_connected,
        "last_used": session.since.to_string(),
        "expiry": show_duration(session.expiry),
    })
}

/// A durable subscription or group as JSON.
pub fn describe(info: &SubscriptionInfo, lag: &Option<Lag>) -> Value {
    let params: BTreeMap<_, _> =
        info.params.iter().map(|(key, value)| (key, Value::from(value))).collect();
    let mut object = json!({
        "name": info.name,
        "owner": info.owner,
        "kind": kind(info),
        "patterns": info.patterns,
        "filter": info.filter,
        "channel": info.channel,
        "params": info.channel.as_ref().map(|_| params),
        "order": info.order,
        "lag": lag.as_ref().map(|lag| lag.samples),
        "lag_is_exact": lag.as_ref().map(|lag| lag.is_exact),
        "lag_seconds": lag.as_ref().map(|lag| lag.age.unwrap_or_default().as_secs_f64()),
        "cursor": info.cursor.to_string(),
        "executed_through": info.cursor.executed_through().to_string(),
        "fence": info.fence,
        "last_used": info.last_used.to_string(),
        "expired": info.is_expired,
    });
    if let SubscriptionKind::Group { key, max_attempts, ack_timeout, backoff, .. } = &info.kind {
        object["key"] = json!(key);
        object["max_attempts"] = json!(max_attempts);
        object["ack_timeout"] = json!(show_duration(*ack_timeout));
        let steps = Vec::from_iter(backoff.iter().map(|&step| show_duration(step)));
        object["backoff"] = json!(steps.join(","));
        object["retrying"] = json!(info.retrying);
    }
    if has_dead_letters(info) {
        object["dead_letters"] = json!(info.dead_letters);
        object["redriven"] = json!(info.redriven);
    }
    object
}
