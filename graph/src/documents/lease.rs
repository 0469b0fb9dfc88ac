//! An agent's lease, which says that it lives and what it can run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::definition::Definition;
use crate::model::Operator;
use crate::parameter::Piece;

/// The document `agent/NAME`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    /// Tells this process from any other that has had the name.
    pub instance: String,
    /// The name of the agent's machine.
    pub host: String,
    /// The agent's process on that machine.
    pub pid: u32,
    /// The processors that all its operators together may use.
    pub cpus: f64,
    /// The labels that operators may ask for.
    pub labels: BTreeMap<String, String>,
    /// The zone, by which replicas are kept apart.
    pub zone: Option<String>,
    /// The [outline](Self::outline) of each definition in the agent's folder.
    pub operators: BTreeMap<String, Definition>,
    /// Whether the agent's user is an administrator, and so may delete stages.
    pub is_administrator: bool,
    /// Whether the agent is handing its work over, and so takes none.
    pub is_leaving: bool,
    /// Whether the agent is the one that places operators.
    pub is_controller: bool,
}

impl Lease {
    /// What others need of a definition to judge a graph's values. Its environment and the fixed words of
    /// its commands may hold secrets, so they stay on the agent.
    pub fn outline(definition: &Definition) -> Definition {
        let outline = |command: &Vec<String>| {
            let has_value_first =
                |word| matches!(definition.pieces(word).first(), Some(Piece::Placeholder(_)));
            let kept = command.iter().filter(|word| has_value_first(word) || *word == "--");
            Vec::from_iter(kept.cloned())
        };
        Definition {
            command: outline(&definition.command),
            fallbacks: definition.fallbacks.iter().map(outline).collect(),
            env: BTreeMap::new(),
            ..definition.clone()
        }
    }

    /// Checks that the agent's folder defines the operator's program, and takes its values.
    pub fn check_defines(&self, operator: &Operator) -> Result<(), String> {
        let Some(name) = &operator.uses else { return Ok(()) };
        let definition = self.operators.get(name).ok_or(format!("{name:?} is not defined"))?;
        definition.invoke(&operator.parameters, &operator.options).map(drop)
    }

    /// Whether the operator may be placed on the agent.
    pub fn can_take(&self, operator: &Operator) -> bool {
        let has_label = |(key, value)| self.labels.get(key) == Some(value);
        !self.is_leaving
            && operator.labels.iter().all(has_label)
            && self.check_defines(operator).is_ok()
    }

    pub(super) fn check(&self) -> Result<(), String> {
        if self.cpus > 0.0 { Ok(()) } else { Err("its cpus must be above zero".into()) }
    }
}
