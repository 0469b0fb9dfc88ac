//! Each key's join and window by count. Every value is stored on its own, so an input changes only
//! the few that it adds and pushes out.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::store::RecordKind;
use crate::fields::{Key, KeyMap};
use crate::outcome::Change;
use crate::plan::Plan;
use crate::program::line_protocol::payload_as_json;
use crate::samples::Input;

/// One value as it is stored.
#[derive(Serialize, Deserialize)]
pub struct StoredRow {
    key: Key,
    /// The topic of a join's value. `None` for a row of the window.
    topic: Option<String>,
    json: String,
}

/// One key's values as JSON, each with its id.
#[derive(Default)]
struct Rows {
    latest: BTreeMap<String, (u64, String)>,
    window: VecDeque<(u64, String)>,
}

/// The joins and windows by count of one partition.
#[derive(Default)]
pub struct KeyRows {
    keys: KeyMap<Rows>,
    next_id: u64,
}

impl KeyRows {
    /// Goes on from the `stored` values, which are in the order of their ids.
    pub fn restore(stored: Vec<(u64, StoredRow)>) -> Self {
        let mut all = Self::default();
        for (id, StoredRow { key, topic, json }) in stored {
            all.next_id = id + 1;
            let rows = all.keys.entry(key).or_default();
            match topic {
                Some(topic) => _ = rows.latest.insert(topic, (id, json)),
                None => rows.window.push_back((id, json)),
            }
        }
        all
    }

    pub fn key_count(&self) -> usize {
        self.keys.len()
    }

    /// Adds an input, and returns the row that the program gets for it. There is none until every
    /// pattern of a join has had a sample with this key. After an error nothing has changed.
    pub fn add(
        &mut self,
        key: &Key,
        input: &Input,
        changes: &mut Vec<Change>,
        plan: &Plan,
    ) -> Result<Option<String>, String> {
        let value = payload_as_json(&input.payload)?.get().to_owned();
        let none = Rows::default();
        let rows = self.keys.get(key).unwrap_or(&none);
        let (joined, is_complete) =
            if plan.join { join(rows, &input.topic, &value, plan) } else { (String::new(), true) };
        let row = if plan.join { &joined } else { &value };
        let length = plan.window.filter(|_| is_complete);
        let excess = length.map_or(0, |length| (rows.window.len() + 1).saturating_sub(length));
        let list = length.map(|_| {
            let kept = rows.window.iter().skip(excess).map(|(_, row)| row.as_str());
            format!("[{}]", Vec::from_iter(kept.chain([row.as_str()])).join(","))
        });
        let max_bytes = plan.max_state_bytes();
        if joined.len() + list.as_ref().map_or(0, String::len) > max_bytes {
            return Err(format!("a key's join and window may have {max_bytes} bytes"));
        }

        let rows = self.keys.entry(key.clone()).or_default();
        let stored = |topic, json: &str| StoredRow { key: key.clone(), topic, json: json.into() };
        if plan.join {
            let old_id = rows.latest.get(&input.topic).map(|(id, _)| *id);
            let id = old_id.unwrap_or(self.next_id);
            let topic = Some(input.topic.clone());
            changes.push(RecordKind::Row.put(id, &stored(topic, &value), old_id.is_none()));
            rows.latest.insert(input.topic.clone(), (id, value.clone()));
        }
        if list.is_some() {
            let id = self.next_id + 1;
            changes.extend(rows.window.drain(..excess).map(|(id, _)| RecordKind::Row.remove(id)));
            changes.push(RecordKind::Row.put(id, &stored(None, row), true));
            rows.window.push_back((id, row.clone()));
        }
        self.next_id += 2;
        Ok(is_complete.then(|| list.unwrap_or(joined)))
    }
}

/// The join as it is with `value` on `topic`, and whether every pattern has a value in it.
fn join(rows: &Rows, topic: &str, value: &str, plan: &Plan) -> (String, bool) {
    let mut latest: BTreeMap<&str, &str> =
        rows.latest.iter().map(|(topic, (_, json))| (topic.as_str(), json.as_str())).collect();
    latest.insert(topic, value);
    let has_value =
        |pattern: &String| latest.keys().any(|topic| tidings_client::matches(pattern, topic));
    let members =
        latest.iter().map(|(&topic, json)| format!("{}:{json}", serde_json::Value::from(topic)));
    (format!("{{{}}}", Vec::from_iter(members).join(",")), plan.patterns.iter().all(has_value))
}
