//! Where a graph is placed, and the measurements that the placement rests on.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::plan::ReplicaPlan;

/// The document `plan/GRAPH`. The controller makes it anew if it is missing or bad.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Deployment {
    /// The agent of each replica's partitions, and the active replicas in each configuration.
    pub replicas: ReplicaPlan,
    /// The index of the configuration in force.
    pub configuration: usize,
    /// The agent on which each removed operator finishes its inputs.
    pub retiring: BTreeMap<String, String>,
    /// What stood in for the figures that the file leaves out, by operator.
    pub estimates: BTreeMap<String, Estimate>,
    /// What is short, as sentences for the user.
    pub shortages: Vec<String>,
    /// A hash of what the plan was made for. The controller plans again when that changes.
    pub basis: String,
}

/// What has been measured of an operator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    /// The seconds of processor time for each input.
    pub cost: f64,
    /// The outputs for each input.
    pub selectivity: f64,
}

impl Deployment {
    /// A hash for [`basis`](Self::basis). Another release may give another, which costs one more plan.
    pub fn basis_of(grounds: &impl std::fmt::Debug) -> String {
        format!("{:032x}", tidings_protocol::digest(format!("{grounds:?}")))
    }

    /// The agents that have any part of an operator.
    pub fn agents_of(&self, operator: &str) -> BTreeSet<&str> {
        let placed = self.replicas.placement.get(operator).into_iter().flatten().flatten();
        placed.chain(self.retiring.get(operator)).map(String::as_str).collect()
    }

    /// Which of an operator's `count` partitions an agent has.
    pub fn partitions_on(&self, operator: &str, count: u32, agent: &str) -> BTreeSet<u32> {
        if self.retiring.get(operator).is_some_and(|name| name == agent) {
            return (0..count).collect();
        }
        let replicas = self.replicas.placement.get(operator).into_iter().flatten();
        let all = replicas.flat_map(|agents| (0..count).zip(agents));
        all.filter(|(_, name)| *name == agent).map(|(partition, _)| partition).collect()
    }

    /// Whether an agent's copy of an operator is switched on in the configuration in force.
    pub fn is_on(&self, operator: &str, agent: &str) -> bool {
        self.retiring.get(operator).is_some_and(|name| name == agent)
            || self.replicas.is_active(self.configuration, operator, agent)
    }
}
