//! A checked graph with its composites flattened, as the cluster stores it.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidings_protocol::Priority;

use crate::options::{Delivery, Options};
use crate::parameter::Values;

/// An acyclic graph of sources, operators and sinks.
///
/// A source and an operator never share a name. A sink may have the name of either.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Graph {
    /// The name under which the cluster keeps the graph.
    pub name: String,
    /// The share of the work, from 0 to 1, that must go on at once when a host dies. With `None`, all
    /// replicas are always on.
    pub completeness: Option<f64>,
    /// The sources, in the order of the file.
    pub sources: Vec<Source>,
    /// The operators. Each comes after all those that feed it.
    pub operators: Vec<Operator>,
    /// The sinks, in the order of the file.
    pub sinks: Vec<Sink>,
}

/// Topics that a graph reads.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Source {
    /// The name that edges use.
    pub name: String,
    /// The patterns of the topics. There is at least one.
    pub topics: Vec<String>,
    /// Only the samples of which this is true enter the graph.
    pub filter: Option<String>,
    /// The expected rates, lowest first, whose shares add up to 1. Empty if the file gives none.
    pub rates: Vec<Rate>,
}

/// One of the rates at which a source is expected to run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rate {
    /// Samples per second.
    pub per_second: f64,
    /// The share of the time for which the source has this rate.
    pub share: f64,
}

/// One stage of a graph.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operator {
    /// The name in the file. Within a composite it is `COMPOSITE.NAME`, and the pass-through before a
    /// sink is `to:SINK`.
    pub name: String,
    /// The name of the definition in the agents' operators folder. `None` for the built-in pass-through,
    /// which every agent can run.
    pub uses: Option<String>,
    /// The values that the graph gives. Each agent adds the defaults of its own definition.
    pub parameters: Values,
    /// The edges that lead here. There is at least one, and no two have the same origin.
    pub inputs: Vec<Edge>,
    /// The processor time for each input, if the file gives it.
    #[serde(default, with = "humantime_serde")]
    pub cost: Option<Duration>,
    /// The outputs for each input, if the file gives it.
    pub selectivity: Option<f64>,
    /// How many copies run, on different agents.
    pub replicas: u32,
    /// The labels that an agent must have to run the operator.
    pub labels: BTreeMap<String, String>,
    /// The highest priority of the sinks that the operator feeds, directly or not.
    pub priority: Priority,
    /// The options of the operator's stage, and its policies.
    pub options: Options,
}

/// An input of an operator or a sink.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Edge {
    /// The name of a source or an operator.
    pub from: String,
    /// How hard the edge tries to deliver a sample.
    pub delivery: Delivery,
    /// A sample that has waited this long on the edge is late.
    #[serde(default, with = "humantime_serde")]
    pub deadline: Option<Duration>,
    /// The topic to which late samples are rerouted. With `None` they are dropped.
    pub fallback: Option<String>,
}

/// Topics on which a graph publishes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sink {
    /// The name in the file.
    pub name: String,
    /// The edges that lead here. Each comes from an operator, and none has a deadline or delivers at
    /// most once: a pass-through stands before the sink for those.
    pub inputs: Vec<Edge>,
    /// The topic, which may hold `{field}`.
    pub topic: String,
    /// Whether the samples are retained.
    pub retain: bool,
    /// The priority of the samples, which is passed back to all that feeds the sink.
    pub priority: Priority,
}

impl Graph {
    /// The source with this name.
    pub fn source(&self, name: &str) -> Option<&Source> {
        self.sources.iter().find(|source| source.name == name)
    }

    /// The operator with this name.
    pub fn operator(&self, name: &str) -> Option<&Operator> {
        self.operators.iter().find(|operator| operator.name == name)
    }

    /// The operators that the source or operator `from` feeds, each with its edge.
    pub fn operators_fed_by<'a>(
        &'a self,
        from: &'a str,
    ) -> impl Iterator<Item = (&'a Operator, &'a Edge)> {
        self.operators.iter().filter_map(move |operator| {
            Some((operator, operator.inputs.iter().find(|edge| edge.from == from)?))
        })
    }

    /// The sinks that the operator `from` feeds, each with its edge.
    pub fn sinks_fed_by<'a>(&'a self, from: &'a str) -> impl Iterator<Item = (&'a Sink, &'a Edge)> {
        self.sinks.iter().filter_map(move |sink| {
            Some((sink, sink.inputs.iter().find(|edge| edge.from == from)?))
        })
    }

    /// The name of an operator's stage.
    pub fn stage_name(&self, operator: &str) -> String {
        format!("{}.{operator}", self.name)
    }

    /// The topic of the edge between two operators. An edge from a source or to a sink has none of its
    /// own.
    pub fn edge_topic(&self, from: &str, to: &str) -> String {
        format!("$graphs/{}/{from}/{to}", self.name)
    }

    /// Gives each operator the highest priority of the sinks that it feeds.
    pub fn pass_priorities_back(&mut self) {
        for index in (0..self.operators.len()).rev() {
            let name = &self.operators[index].name;
            let of_sinks = self.sinks_fed_by(name).map(|(sink, _)| sink.priority);
            let of_operators = self.operators_fed_by(name).map(|(next, _)| next.priority);
            let highest = of_sinks.chain(of_operators).max().unwrap_or_default();
            self.operators[index].priority = highest;
        }
    }
}

impl Operator {
    /// An operator with one replica and default options. With `uses` as `None` it is a pass-through.
    pub fn new(name: impl Into<String>, uses: Option<String>, inputs: Vec<Edge>) -> Self {
        Self {
            name: name.into(),
            uses,
            parameters: Values::new(),
            inputs,
            cost: None,
            selectivity: None,
            replicas: 1,
            labels: BTreeMap::new(),
            priority: Priority::NORMAL,
            options: Options::default(),
        }
    }
}

impl Edge {
    /// An edge that delivers exactly once, with no deadline.
    pub fn new(from: impl Into<String>) -> Self {
        Self { from: from.into(), ..Self::default() }
    }
}
