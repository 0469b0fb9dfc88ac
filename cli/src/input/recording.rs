//! Reads back what `sub --json` has written, for the commands that run stages with no cluster.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use tidings_client::{Priority, Value};
use tidings_stage::Input;

use crate::failure::{Failure, Outcome};

/// A line that `sub --json` wrote. Its `cursor` field tells it from a payload that happens to be JSON.
#[derive(Deserialize)]
pub struct Recorded {
    pub topic: String,
    payload: Option<String>,
    payload_base64: Option<String>,
    stamp: Option<String>,
    #[serde(default)]
    priority: Priority,
    #[serde(default)]
    attributes: BTreeMap<String, serde_json::Value>,
    #[serde(rename = "cursor")]
    _cursor: String,
}

/// A line that `sub --json` wrote for something other than a sample.
#[derive(Deserialize)]
pub struct RecordedEvent {
    #[serde(rename = "event")]
    _event: String,
}

impl Recorded {
    pub fn into_input(self) -> Outcome<Input> {
        let payload = match (self.payload, self.payload_base64) {
            (Some(text), _) => text.into_bytes(),
            (None, Some(encoded)) => STANDARD.decode(encoded).map_err(Failure::invalid)?,
            (None, None) => return Err(Failure::invalid("the sample has no payload")),
        };
        let mut input = Input::new(self.topic, payload);
        input.details.priority = self.priority;
        input.details.stamp =
            self.stamp.map(|text| text.parse()).transpose().map_err(Failure::invalid)?;
        for (name, value) in self.attributes {
            let value = match value {
                serde_json::Value::String(text) => Value::Text(text),
                other => Value::read(&other.to_string()),
            };
            input.details.attributes.insert(name, value);
        }
        Ok(input)
    }
}
