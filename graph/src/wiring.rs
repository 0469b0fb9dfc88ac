//! What each operator of a graph subscribes to and publishes on.

use std::collections::BTreeSet;

use serde::Serialize;
use tidings_protocol::{Priority, Reliability, digest};

use crate::model::{Edge, Graph, Operator};
use crate::options::{Options, QueueOrder};

/// An operator's place in its graph, in terms of topics.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Wiring {
    /// One inlet for each of the operator's inputs, in their order.
    pub inlets: Vec<Inlet>,
    /// The operators that it feeds, and then the sinks.
    pub outlets: Vec<Outlet>,
    /// The filter of the operator's subscription: its own, and those of its sources.
    pub filter: Option<String>,
    /// Whether the operators that feed this one report to it how far they have come.
    pub gets_progress: bool,
}

/// One input of an operator.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Inlet {
    /// The edge, with its policies.
    pub edge: Edge,
    /// The source's patterns, or the edge's topic.
    pub patterns: Vec<String>,
    /// The partitions of the operator that the edge comes from. `None` if it comes from a source.
    pub upstream_partitions: Option<u32>,
}

/// One place to which an operator's outputs go.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Outlet {
    /// The name of the operator or the sink.
    pub to: String,
    /// Whether `to` names a sink.
    pub is_sink: bool,
    /// The edge's topic, or the sink's, which may hold `{field}`.
    pub topic: String,
    /// Whether the outputs are retained.
    pub retain: bool,
    /// The priority of the operator or the sink that gets the outputs. With `None` they keep that of their
    /// inputs, since a queue downstream is ordered by it.
    pub priority: Option<Priority>,
    /// The reliability of the outputs.
    pub reliability: Reliability,
    /// Whether an operator downstream goes by time, and so must be told how far this one has come.
    pub needs_progress: bool,
}

impl Wiring {
    /// The wiring of one of the graph's operators.
    pub fn of(graph: &Graph, operator: &Operator) -> Self {
        let inlet = |edge: &Edge| Inlet {
            edge: edge.clone(),
            patterns: match graph.source(&edge.from) {
                Some(source) => source.topics.clone(),
                None => vec![graph.edge_topic(&edge.from, &operator.name)],
            },
            upstream_partitions: graph.operator(&edge.from).map(|from| from.options.partitions),
        };
        let inlets = Vec::from_iter(operator.inputs.iter().map(inlet));
        // Any operator with a key may set timers.
        let timed = upstream_of(graph, |it| it.time_window.is_some() || it.key.is_some());
        let sorted =
            upstream_of(graph, |it| it.queue.is_some_and(|it| it.order == QueueOrder::Priority));
        let to_operators = graph.operators_fed_by(&operator.name).map(|(next, edge)| Outlet {
            to: next.name.clone(),
            is_sink: false,
            topic: graph.edge_topic(&operator.name, &next.name),
            retain: false,
            priority: (!sorted.contains(next.name.as_str())).then_some(next.priority),
            reliability: edge.delivery.reliability(),
            needs_progress: timed.contains(next.name.as_str()),
        });
        let to_sinks = graph.sinks_fed_by(&operator.name).map(|(sink, edge)| Outlet {
            to: sink.name.clone(),
            is_sink: true,
            topic: sink.topic.clone(),
            retain: sink.retain,
            priority: Some(sink.priority),
            reliability: edge.delivery.reliability(),
            needs_progress: false,
        });
        let filter = match (filter_of_sources(graph, &inlets), &operator.options.filter) {
            (Some(sources), Some(own)) => Some(format!("({sources}) AND ({own})")),
            (sources, own) => sources.or(own.clone()),
        };
        let gets_progress = timed.contains(operator.name.as_str())
            && inlets.iter().any(|inlet| inlet.upstream_partitions.is_some());
        Self { inlets, outlets: to_operators.chain(to_sinks).collect(), filter, gets_progress }
    }

    /// The patterns of all inlets, each once.
    pub fn patterns(&self) -> Vec<String> {
        let mut seen = BTreeSet::new();
        let all = self.inlets.iter().flat_map(|inlet| &inlet.patterns);
        all.filter(|pattern| seen.insert(*pattern)).cloned().collect()
    }
}

impl Graph {
    /// A hash of all in the graph that the operator's stage depends on. A running stage must restart if,
    /// and only if, this changes. Cost, selectivity, replicas and labels only affect placement.
    pub fn digest(&self, operator: &Operator) -> String {
        let Operator { uses, parameters, priority, options, .. } = operator;
        let parts = (uses, parameters, priority, options, Wiring::of(self, operator));
        format!("{:032x}", digest(serde_json::to_vec(&parts).expect("every key is text")))
    }
}

/// The operators whose options are wanted, and all those that feed one.
fn upstream_of(graph: &Graph, is_wanted: impl Fn(&Options) -> bool) -> BTreeSet<&str> {
    let mut names = BTreeSet::new();
    for operator in graph.operators.iter().rev() {
        if is_wanted(&operator.options) || names.contains(operator.name.as_str()) {
            names.insert(operator.name.as_str());
            names.extend(operator.inputs.iter().map(|edge| edge.from.as_str()));
        }
    }
    names
}

/// One filter that applies each source's filter to that source's topics alone.
fn filter_of_sources(graph: &Graph, inlets: &[Inlet]) -> Option<String> {
    let filter_of = |inlet: &Inlet| graph.source(&inlet.edge.from)?.filter.clone();
    let first = filter_of(inlets.first()?);
    if inlets.iter().all(|inlet| filter_of(inlet) == first) {
        return first;
    }
    let alternatives = inlets.iter().map(|inlet| {
        let topics = Vec::from_iter(inlet.patterns.iter().map(|pattern| topic_condition(pattern)));
        let topics = topics.join(" OR ");
        match filter_of(inlet) {
            Some(filter) => format!("(({topics}) AND ({filter}))"),
            None => format!("({topics})"),
        }
    });
    Some(Vec::from_iter(alternatives).join(" OR "))
}

/// The narrowest pattern that covers `pattern` and that a filter can test exactly. `LIKE` cannot fix the
/// level of a name that stands between a `+` and a `#`, so such names become `+`.
pub(crate) fn testable_pattern(pattern: &str) -> String {
    let mut is_after_wildcard = false;
    let levels = pattern.split('/').map(|level| {
        is_after_wildcard |= level == "+";
        if is_after_wildcard && level != "#" && pattern.ends_with('#') { "+" } else { level }
    });
    Vec::from_iter(levels).join("/")
}

/// A filter that is true of the topics that match the [`testable_pattern`] of `pattern`.
fn topic_condition(pattern: &str) -> String {
    let pattern = testable_pattern(pattern);
    let like = |level: &str| match level {
        "+" => "%".to_owned(),
        name => name.replace('!', "!!").replace('%', "!%").replace('_', "!_").replace('\'', "''"),
    };
    let levels = Vec::from_iter(pattern.split('/').filter(|level| *level != "#").map(like));
    let (head, too_deep) = (levels.join("/"), "%/".repeat(levels.len()));
    let mut condition = if levels.is_empty() {
        "$topic LIKE '%'".to_owned()
    } else if pattern.ends_with('#') {
        format!("($topic LIKE '{head}' ESCAPE '!' OR $topic LIKE '{head}/%' ESCAPE '!')")
    } else {
        format!("$topic LIKE '{head}' ESCAPE '!' AND $topic NOT LIKE '{too_deep}%'")
    };
    if pattern.starts_with(['+', '#']) {
        condition.push_str(" AND $topic NOT LIKE '$%'");
    }
    condition
}
