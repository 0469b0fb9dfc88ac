//! The JSON form of samples and events, as `tidings sub --json` and the gateways write them.
//!
//! The field names and the event kinds are part of the documented output.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Serialize, Serializer};
use serde_json::json;
use tidings_protocol::{Order, Priority, Reliability};

use super::kinds::Event;
use crate::sample::Sample;

/// The fields of a sample's JSON object. A payload that is UTF-8 goes in `payload`, and any other in
/// `payload_base64`.
#[derive(Serialize)]
struct JsonSample<'a> {
    topic: &'a str,
    stamp: Option<String>,
    publisher: String,
    sequence: u64,
    reliability: Reliability,
    order: Order,
    priority: Priority,
    attributes: BTreeMap<&'a str, serde_json::Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    payload: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    payload_base64: Option<String>,
    cursor: String,
    executed_through: String,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    retained: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    standby: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    fence: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    attempt: Option<u32>,
}

/// The object that `tidings sub --json` prints.
impl Serialize for Sample {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let payload = str::from_utf8(self.payload()).ok();
        let cursor = self.cursor();
        let attributes = self.attributes();
        let object = JsonSample {
            topic: self.topic(),
            stamp: self.stamp().map(|stamp| stamp.to_string()),
            publisher: self.publisher().to_string(),
            sequence: self.sequence(),
            reliability: self.reliability(),
            order: self.order(),
            priority: self.priority(),
            attributes: attributes.iter().map(|(name, value)| (name, value.into())).collect(),
            payload,
            payload_base64: payload.is_none().then(|| STANDARD.encode(self.payload())),
            cursor: cursor.to_string(),
            executed_through: cursor.executed_through().to_string(),
            retained: self.is_retained(),
            standby: self.is_standby(),
            fence: self.fence(),
            attempt: self.attempt(),
        };
        object.serialize(serializer)
    }
}

impl Event {
    /// One word for the kind of event, as in the `event` field of its JSON.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Sample(_) => "sample",
            Self::Subscribed => "subscribed",
            Self::Restricted => "restricted",
            Self::Standby => "standby",
            Self::Active { .. } => "active",
            Self::Ranked { .. } => "ranked",
            Self::Reached { .. } => "reached",
            Self::Mismatch(_) => "mismatch",
            Self::Overruled(_) => "overruled",
            Self::Refused { .. } => "refused",
            Self::DeadlineMissed { .. } => "deadline",
            Self::Resumed { .. } => "resumed",
            Self::BudgetBroken { .. } => "budget-broken",
            Self::BudgetRestored => "budget-restored",
            Self::Waiting { .. } => "waiting",
            Self::Skipped { .. } => "skipped",
            Self::Backlogged { .. } => "backlogged",
            Self::Gap(_) => "gap",
            Self::Failover { .. } => "failover",
            Self::Disconnected { .. } => "disconnected",
        }
    }
}

/// A sample serializes as a [`Sample`] does. Any other event is an object with the fields `event`
/// and `message`, and its own details.
impl Serialize for Event {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = match self {
            Self::Sample(sample) => return sample.serialize(serializer),
            Self::Failover { from, to, .. } => json!({ "from": from, "to": to }),
            Self::Disconnected { from, .. } => json!({ "from": from }),
            Self::Waiting { lane } => json!({ "lane": lane }),
            Self::Skipped { reason, count } => json!({ "reason": reason, "count": count }),
            Self::Gap(gap) => {
                json!({ "reason": gap.reason, "from": gap.from.to_string(), "to": gap.to.to_string() })
            }
            Self::Mismatch(mismatch) => json!({
                "property": mismatch.shortfall.property(),
                "topic": mismatch.topic,
                "publisher": mismatch.publisher.to_string(),
                "withheld": mismatch.withheld,
            }),
            Self::Refused { reason, count } => json!({ "reason": reason, "count": count }),
            Self::Overruled(rule) => json!({ "pattern": rule.pattern }),
            Self::DeadlineMissed { topic } | Self::Resumed { topic } => json!({ "topic": topic }),
            Self::Active { fence } => json!({ "fence": fence }),
            Self::Ranked { rank, count } => json!({ "rank": rank, "count": count }),
            Self::Reached { time } => json!({ "time": time.to_string() }),
            Self::Backlogged { waiting } => json!({ "waiting": waiting }),
            _ => json!({}),
        };
        object["event"] = self.kind().into();
        object["message"] = self.to_string().into();
        object.serialize(serializer)
    }
}
