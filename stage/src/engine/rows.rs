//! Joins and windows: the state that a stage keeps on behalf of its program.
//!
//! A **row** is what the program then gets in place of one payload. The fields of [`Rows`] are part
//! of the stage's saved state, so their names must not change.
//!
//! A *join* gives the program the latest payload of every input topic, as one JSON object. A
//! *window* gives it the last few payloads or joined rows, as a JSON list.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use tidings_client::Error;

use crate::plan::Plan;
use crate::program::line_protocol::payload_as_json;
use crate::samples::Input;

/// The inputs that a stage's join and window still hold.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rows {
    /// For a join, the latest payload of each topic.
    latest: BTreeMap<String, Box<RawValue>>,
    /// For a window, the last payloads or joined rows, oldest first.
    window: VecDeque<Box<RawValue>>,
}

impl Rows {
    /// Adds an input, and returns the row that the program gets for it. There is none until every
    /// pattern of a join has had a sample. After an error nothing has changed.
    pub fn add(&mut self, input: &Input, plan: &Plan) -> Result<Option<String>, String> {
        let mut row = payload_as_json(&input.payload)?;
        if input.topic.len() + row.get().len() > plan.max_state_bytes() {
            return Err(format!("a join or window may have {} bytes", plan.max_state_bytes()));
        }
        if plan.join {
            self.latest.insert(input.topic.clone(), row);
            if !plan.patterns.iter().all(|pattern| self.has_value_for(pattern)) {
                return Ok(None);
            }
            row = to_json(&self.latest);
        }
        if let Some(length) = plan.window {
            let excess = (self.window.len() + 1).saturating_sub(length);
            self.window.drain(..excess);
            self.window.push_back(row);
            row = to_json(&self.window);
        }
        Ok(Some(row.get().to_owned()))
    }

    pub fn is_empty(&self) -> bool {
        self.latest.is_empty() && self.window.is_empty()
    }

    fn has_value_for(&self, pattern: &str) -> bool {
        self.latest.keys().any(|topic| tidings_client::matches(pattern, topic))
    }

    /// Fails if the join and window have outgrown their limit. That stops the stage, since no one
    /// input is to blame and every later one would fail too.
    pub fn check_size(&self, plan: &Plan) -> Result<(), Error> {
        // The constants are for the punctuation of JSON.
        let join_bytes: usize =
            self.latest.iter().map(|(topic, value)| topic.len() + value.get().len() + 4).sum();
        let window_bytes: usize = self.window.iter().map(|row| row.get().len() + 1).sum();
        let max_bytes = plan.max_state_bytes();
        if join_bytes + window_bytes > max_bytes {
            return Err(Error::Refused(format!(
                "a join and window may have {max_bytes} bytes: lower --window, join fewer topics, or raise the setting limits.payload-bytes"
            )));
        }
        Ok(())
    }
}

fn to_json(value: &impl Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("its keys are text")
}
