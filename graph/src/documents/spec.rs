//! A graph as it was applied, how far its latest change has come, and what each operator runs meanwhile.
//!
//! A stage has one cursor for all its inputs, so edges cannot come and go while it runs: it would pass
//! over the first samples of a new edge, and leave the last ones of an old edge. So such a change has a
//! *cut*, a time at which all the operators that it touches are stopped. What a source had before the
//! cut goes to the operators that read it then, and what it has afterwards to those that read it now.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tidings_protocol::Timestamp;

use crate::limits;
use crate::model::{Edge, Graph, Operator};

/// The document `spec/GRAPH`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    /// The graph, with its composites flattened.
    pub graph: Graph,
    /// When the graph was last applied or reset.
    pub applied: Timestamp,
    /// When the graph was first applied or last reset. All its stages begin anew when this changes.
    pub epoch: Timestamp,
    /// How far the latest change has come.
    pub phase: Phase,
    /// The time of the first sample that counts on each edge, by operator and then by the edge's origin.
    pub starts: BTreeMap<String, BTreeMap<String, Timestamp>>,
    /// The time from which each operator's stage first read.
    pub beginnings: BTreeMap<String, Timestamp>,
    /// The operators whose stages are to be deleted. None of them runs until that is done.
    pub obsolete: BTreeSet<String>,
    /// The operators that may have had inputs stored as keys when the graph was changed. They finish those
    /// inputs, whatever their options are now.
    pub input_holders: BTreeSet<String>,
}

/// How far a change has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "name", rename_all = "kebab-case")]
pub enum Phase {
    /// The graph is new or being reset, and nothing runs.
    Clearing {
        /// Where the sources will start. With `None` they start once the old stages have stopped.
        since: Option<Timestamp>,
    },
    /// Edges come or go, and the operators that change are stopping for the cut.
    Stopping {
        /// The graph that ran before.
        previous: Graph,
        /// Where the sources of new operators will start. With `None` they start at the cut.
        since: Option<Timestamp>,
        /// Whether what is on the old edges will be dropped.
        discards: bool,
    },
    /// The new graph runs, and the old edges are being emptied.
    Draining {
        /// The graph that ran before.
        previous: Graph,
        /// The time of the cut.
        cut: Timestamp,
    },
    /// The graph runs.
    Running,
    /// Nothing runs, and the spec goes once the stages have gone.
    Deleting,
}

/// What an operator's stage runs at present.
#[derive(Clone, Debug, PartialEq)]
pub struct Task<'a> {
    /// The graph that gives the operator its wiring.
    pub graph: Cow<'a, Graph>,
    /// The operator, with any old edges that it is emptying.
    pub operator: Operator,
    /// Where the stage starts if it does not exist yet.
    pub since: Timestamp,
    /// For each of the operator's inputs, the times of the first and the last sample that count.
    pub spans: Vec<(Option<Timestamp>, Option<Timestamp>)>,
    /// A running stage must restart if, and only if, this changes.
    pub identity: String,
}

impl Spec {
    /// Whether the controller has yet to finish a change.
    pub fn is_changing(&self) -> bool {
        self.phase != Phase::Running || !self.obsolete.is_empty()
    }

    /// The graph that ran before the change of edges that is under way.
    pub fn previous(&self) -> Option<&Graph> {
        match &self.phase {
            Phase::Stopping { previous, .. } | Phase::Draining { previous, .. } => Some(previous),
            _ => None,
        }
    }

    /// The operators that the change under way removes.
    pub fn removed_operators(&self) -> impl Iterator<Item = &Operator> {
        let before = self.previous().into_iter().flat_map(|graph| &graph.operators);
        before.filter(|operator| self.graph.operator(&operator.name).is_none())
    }

    /// The edges into an operator that the change under way removes.
    pub fn removed_inputs(&self, operator: &str) -> Vec<&Edge> {
        let Some(previous) = self.previous() else { return Vec::new() };
        let stays = |edge: &Edge| {
            let mut now = self.graph.operator(operator).into_iter().flat_map(|it| &it.inputs);
            now.any(|other| other.from == edge.from)
        };
        let before = previous.operator(operator).into_iter().flat_map(|it| &it.inputs);
        before.filter(|edge| !stays(edge)).collect()
    }

    /// The senders that stay in the graph and have stopped feeding an operator, each with the time of that.
    pub fn ended_inputs(&self, operator: &str) -> Vec<(&str, Timestamp)> {
        let Phase::Draining { cut, .. } = self.phase else { return Vec::new() };
        let senders = self.removed_inputs(operator).into_iter().map(|edge| edge.from.as_str());
        senders.filter(|from| self.graph.operator(from).is_some()).map(|from| (from, cut)).collect()
    }

    /// Whether an operator's stage should run in this phase.
    pub fn runs(&self, name: &str) -> bool {
        let operator = self.graph.operator(name);
        !self.obsolete.contains(name)
            && match &self.phase {
                Phase::Clearing { .. } | Phase::Deleting => false,
                Phase::Stopping { previous, .. } => (previous.operator(name).zip(operator))
                    .is_some_and(|(old, new)| previous.digest(old) == self.graph.digest(new)),
                Phase::Draining { previous, .. } => operator.or(previous.operator(name)).is_some(),
                Phase::Running => operator.is_some(),
            }
    }

    /// What an operator's stage runs in this phase. `None` if it must not run.
    pub fn task(&self, name: &str) -> Option<Task<'_>> {
        if !self.runs(name) {
            return None;
        }
        let removed = self.removed_inputs(name);
        let (graph, cut) = match &self.phase {
            Phase::Draining { previous, cut } if self.graph.operator(name).is_none() => {
                (Cow::Borrowed(previous), Some(*cut))
            }
            Phase::Draining { previous, cut } if !removed.is_empty() => {
                (Cow::Owned(with_inputs(&self.graph, name, &removed, previous)), Some(*cut))
            }
            _ => (Cow::Borrowed(&self.graph), None),
        };
        let operator = graph.operator(name)?.clone();
        let start_of = |edge: &Edge| {
            let start = self.starts.get(name).and_then(|starts| starts.get(&edge.from));
            start.copied().unwrap_or(self.epoch)
        };
        let since = operator.inputs.iter().map(start_of).min()?;
        let beginning = self.beginnings.get(name).copied().unwrap_or(since);
        let span = |edge: &Edge| {
            if graph.source(&edge.from).is_none() {
                return (Some(start_of(edge)), None);
            }
            let is_removed = removed.iter().any(|old| old.from == edge.from);
            // An edge that is as old as its stage gets no lower bound, so that moving the stage's cursor
            // back replays earlier samples.
            let first = Some(start_of(edge)).filter(|start| *start > beginning);
            (first, cut.filter(|_| is_removed).map(Timestamp::previous))
        };
        let spans = Vec::from_iter(operator.inputs.iter().map(span));
        let identity = format!("{} {} {spans:?}", self.epoch, graph.digest(&operator));
        Some(Task { graph, operator, since, spans, identity })
    }

    /// Checks what agents and the planner rely on, since anyone who may write the key may have made it.
    pub(super) fn check(&self, name: &str) -> Result<(), String> {
        for graph in [&self.graph].into_iter().chain(self.previous()) {
            if graph.name != name || name.contains('.') {
                return Err(format!("it holds the graph {:?}", graph.name));
            }
            check_graph(graph)?;
        }
        Ok(())
    }
}

/// `graph` with some of the edges that one operator had in `previous`. Only that operator's wiring is
/// meant to be taken from it.
fn with_inputs(graph: &Graph, name: &str, inputs: &[&Edge], previous: &Graph) -> Graph {
    let mut graph = graph.clone();
    for edge in inputs {
        if let Some(source) = previous.source(&edge.from) {
            graph.sources.retain(|other| other.name != source.name);
            graph.sources.push(source.clone());
        } else if let Some(origin) = previous.operator(&edge.from)
            && graph.operator(&edge.from).is_none()
        {
            graph.operators.insert(0, Operator { inputs: Vec::new(), ..origin.clone() });
        }
    }
    for operator in graph.operators.iter_mut().filter(|operator| operator.name == name) {
        operator.inputs.extend(inputs.iter().copied().cloned());
    }
    graph
}

fn check_graph(graph: &Graph) -> Result<(), String> {
    let is_amount = |number: f64| (0.0..1e15).contains(&number);
    let is_share = |number: f64| (0.0..=1.0).contains(&number);
    if graph.operators.len() > limits::OPERATORS
        || graph.sources.len().max(graph.sinks.len()) > limits::SOURCES_OR_SINKS
        || !graph.completeness.is_none_or(is_share)
    {
        return Err("the graph is past a limit".into());
    }
    let mut known = BTreeSet::new();
    for source in &graph.sources {
        let has_good_rates = source.rates.len() <= limits::RATES
            && source.rates.iter().all(|rate| is_amount(rate.per_second) && is_share(rate.share));
        if source.topics.is_empty() || !has_good_rates || !known.insert(&source.name) {
            return Err(format!("the source {:?} is not valid", source.name));
        }
    }
    for operator in &graph.operators {
        let options = &operator.options;
        let is_valid = (1..=limits::EDGES).contains(&operator.inputs.len())
            && operator.inputs.iter().all(|edge| known.contains(&edge.from))
            && (1..=limits::REPLICAS).contains(&operator.replicas)
            && (1..=limits::PARTITIONS).contains(&options.partitions)
            && (1..=limits::WORKERS).contains(&options.max_workers)
            && options.window.is_none_or(|count| (1..=limits::INPUTS).contains(&count))
            && operator.selectivity.is_none_or(is_amount);
        if !is_valid || !known.insert(&operator.name) {
            return Err(format!("the operator {:?} is not valid", operator.name));
        }
    }
    match graph.sinks.iter().find(|it| !it.inputs.iter().all(|edge| known.contains(&edge.from))) {
        Some(sink) => Err(format!("the sink {:?} is not valid", sink.name)),
        None => Ok(()),
    }
}
