//! A scenario's tables for keyed stages.
//!
//! Their topics are under `$staged/`, which `#` does not match. So they share the lanes, disks and faults
//! with the other clients, but no samples.

use serde::{Deserialize, Serialize};

use super::span::Span;

/// A `[[stage]]` table, which describes one keyed stage. The copies of all stages are named from `c1`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct KeyedStage {
    /// The name of the stage's standby group.
    pub name: String,
    /// How many copies stand by for the stage. They ask for the nodes in turn.
    pub copies: usize,
    /// About how many inputs each copy publishes in a second.
    pub rate: f64,
    /// How many keys the inputs have.
    pub keys: usize,
    /// The number of bytes that are added to each key's value.
    pub size: usize,
    /// About how often each copy draws a new preference, and whether to be hot.
    pub moves: Span,
    /// The longest that a standby leaves the changes to its keys unread.
    pub lag: Span,
    /// When the stage is reset to the start of its inputs.
    pub resets: Vec<Span>,
}

impl Default for KeyedStage {
    fn default() -> Self {
        Self {
            name: "totals".into(),
            copies: 2,
            rate: 20.0,
            keys: 8,
            size: 0,
            moves: Span::millis(1000),
            lag: Span::millis(50),
            resets: Vec::new(),
        }
    }
}

impl KeyedStage {
    /// The pattern of every stage's inputs and outputs.
    pub const PATTERN: &str = "$staged/#";

    /// The topic of the inputs.
    pub fn input_topic(&self) -> String {
        format!("$staged/{}/in", self.name)
    }

    /// The topic of the retained outputs of the key with this number, or with `#` of all keys.
    pub fn output_topic(&self, key: impl std::fmt::Display) -> String {
        format!("$staged/{}/out/{key}", self.name)
    }
}
