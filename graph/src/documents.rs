//! The JSON documents of the bucket `$graphs`, through which commands and agents work together.
//!
//! | Key | Document | Written by |
//! | --- | --- | --- |
//! | `spec/GRAPH` | [`Spec`] | `graph apply`, `reset` and `delete`, and the controller as a change goes on |
//! | `plan/GRAPH` | [`Deployment`] | `graph apply` and the controller |
//! | `agent/NAME` | [`Lease`] | that agent, with a TTL |
//! | `status/GRAPH/AGENT` | [`Report`] | that agent, with a TTL |
//! | `placement-version` | none | whoever places operators, so that two cannot take the same processors |
//!
//! A reader [inserts](Documents::insert) the bucket's entries into [`Documents`], and asks it for a
//! graph's [status](Documents::status).

mod change;
mod deployment;
mod lease;
mod merge;
mod report;
mod spec;
mod status;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use serde::de::DeserializeOwned;
use tidings_protocol::Stamp;

pub use change::{ApplyOptions, Changes};
pub use deployment::{Deployment, Estimate};
pub use lease::Lease;
use merge::Merge;
pub use report::{CopyReport, Flow, Report, Role, Totals, Work};
pub use spec::{Phase, Spec, Task};
pub use status::{
    AgentStatus, ConfigurationStatus, CopyStatus, EdgeStatus, GraphState, GraphStatus,
    OperatorStatus, SinkStatus, SourceStatus,
};

/// The name of the bucket.
pub const BUCKET: &str = "$graphs";
/// The key that every change of a placement writes, on condition that nobody else has meanwhile.
pub const PLACEMENT_VERSION_KEY: &str = "placement-version";

/// The key of a graph's [`Spec`].
pub fn spec_key(graph: &str) -> String {
    format!("spec/{graph}")
}

/// The key of a graph's [`Deployment`].
pub fn plan_key(graph: &str) -> String {
    format!("plan/{graph}")
}

/// The key of an agent's [`Lease`].
pub fn lease_key(agent: &str) -> String {
    format!("agent/{agent}")
}

/// The key of an agent's [`Report`] on a graph.
pub fn report_key(graph: &str, agent: &str) -> String {
    format!("status/{graph}/{agent}")
}

/// What a reader knows of the bucket.
#[derive(Clone, Debug, Default)]
pub struct Documents {
    specs: BTreeMap<String, Spec>,
    deployments: BTreeMap<String, Deployment>,
    leases: BTreeMap<String, Lease>,
    /// By graph, and then by agent.
    reports: BTreeMap<String, BTreeMap<String, Report>>,
    /// The revision of every key, even of one that is bad.
    revisions: BTreeMap<String, Stamp>,
    /// What is wrong with each key that cannot be used.
    bad: BTreeMap<String, String>,
}

impl Documents {
    /// Takes a key's new value. A value that cannot be used counts as absent, and is among the
    /// [`problems`](Self::problems). Keys of unknown kinds are left to later releases.
    pub fn insert(&mut self, key: &str, value: &[u8], revision: Stamp) {
        self.remove(key);
        self.revisions.insert(key.to_owned(), revision);
        if let Err(cause) = self.parse(key, value) {
            let problem = format!("the key {key:?} of the bucket {BUCKET} is bad: {cause:.300}");
            self.bad.insert(key.to_owned(), problem);
        }
    }

    fn parse(&mut self, key: &str, value: &[u8]) -> Result<(), String> {
        match Vec::from_iter(key.split('/'))[..] {
            ["spec", graph] => {
                let spec: Spec = from_json(value)?;
                spec.check(graph)?;
                self.specs.insert(graph.to_owned(), spec);
            }
            ["plan", graph] => {
                self.deployments.insert(graph.to_owned(), from_json(value)?);
            }
            ["agent", agent] => {
                let lease: Lease = from_json(value)?;
                lease.check()?;
                self.leases.insert(agent.to_owned(), lease);
            }
            ["status", graph, agent] => {
                let report = from_json(value)?;
                self.reports.entry(graph.to_owned()).or_default().insert(agent.to_owned(), report);
            }
            _ => {}
        }
        Ok(())
    }

    /// Forgets a key that was deleted or has expired.
    pub fn remove(&mut self, key: &str) {
        self.revisions.remove(key);
        self.bad.remove(key);
        match Vec::from_iter(key.split('/'))[..] {
            ["spec", graph] => drop(self.specs.remove(graph)),
            ["plan", graph] => drop(self.deployments.remove(graph)),
            ["agent", agent] => drop(self.leases.remove(agent)),
            ["status", graph, agent] => {
                if let Some(reports) = self.reports.get_mut(graph) {
                    reports.remove(agent);
                    if reports.is_empty() {
                        self.reports.remove(graph);
                    }
                }
            }
            _ => {}
        }
    }

    /// The revision of a key, good or bad. `None` if it is absent.
    pub fn revision(&self, key: &str) -> Option<Stamp> {
        self.revisions.get(key).copied()
    }

    /// The names of the graphs, with those whose spec is bad.
    pub fn graph_names(&self) -> BTreeSet<&str> {
        let bad = self.bad.keys().filter_map(|key| key.strip_prefix("spec/"));
        self.specs.keys().map(String::as_str).chain(bad).collect()
    }

    /// The good specs, by graph.
    pub fn specs(&self) -> &BTreeMap<String, Spec> {
        &self.specs
    }

    /// Where a graph is placed.
    pub fn deployment(&self, graph: &str) -> Option<&Deployment> {
        self.deployments.get(graph)
    }

    /// The live agents, by name.
    pub fn leases(&self) -> &BTreeMap<String, Lease> {
        &self.leases
    }

    /// The live agents' reports on a graph, each with its agent's name.
    pub fn reports(&self, graph: &str) -> impl Iterator<Item = (&str, &Report)> {
        let is_live = |(agent, report): &(&String, &Report)| {
            self.leases.get(*agent).is_some_and(|lease| lease.instance == report.instance)
        };
        let all = self.reports.get(graph).into_iter().flatten();
        all.filter(is_live).map(|(agent, report)| (agent.as_str(), report))
    }

    /// The processors that an agent's operators are using, over all graphs.
    pub fn cores_in_use(&self, agent: &str) -> f64 {
        let reports = self.specs.keys().flat_map(|graph| self.reports(graph));
        let own = reports.filter(|(name, _)| *name == agent);
        own.flat_map(|(_, report)| report.operators.values())
            .fold(0.0, |sum, copy| sum + copy.cores)
    }

    /// What is wrong with each bad key, by key.
    pub fn problems(&self) -> &BTreeMap<String, String> {
        &self.bad
    }

    /// All that the documents say of one graph. `None` if there is no such graph.
    pub fn status(&self, graph: &str) -> Option<GraphStatus> {
        let revision = self.revision(&spec_key(graph))?;
        let is_about_graph = |key: &str| {
            let mut levels = key.split('/');
            levels.next() != Some("agent") && levels.next() == Some(graph)
        };
        let bad = self.bad.iter().filter(|(key, _)| is_about_graph(key));
        let problems = Vec::from_iter(bad.map(|(_, problem)| problem.clone()));
        let Some(spec) = self.specs.get(graph) else {
            let (name, state) = (graph.to_owned(), GraphState::Invalid);
            return Some(GraphStatus { name, state, problems, ..GraphStatus::default() });
        };
        let merge = Merge {
            spec,
            revision: revision.to_string(),
            deployment: self.deployments.get(graph),
            leases: &self.leases,
            reports: self.reports(graph).collect(),
        };
        Some(merge.status(problems))
    }

    /// The status of every graph, by name.
    pub fn statuses(&self) -> Vec<GraphStatus> {
        self.graph_names().into_iter().filter_map(|graph| self.status(graph)).collect()
    }
}

fn from_json<T: DeserializeOwned>(value: &[u8]) -> Result<T, String> {
    serde_json::from_slice(value).map_err(|error| error.to_string())
}
