//! How a graph's spec changes: by a command, and then phase by phase by the controller.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use tidings_protocol::topic::Pattern;
use tidings_protocol::{Limits, Timestamp};

use super::spec::{Phase, Spec};
use crate::model::{Graph, Operator};

/// The flags of `graph apply`.
#[derive(Clone, Copy, Debug, Default)]
pub struct ApplyOptions {
    /// Where the sources of new operators start.
    pub since: Option<Timestamp>,
    /// Whether all operators lose their state and start again.
    pub resets: bool,
    /// Whether what is on the way over removed edges is dropped.
    pub discards: bool,
}

/// What applying a graph does to each operator.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Changes {
    /// The operators that are new.
    pub added: Vec<String>,
    /// The operators that restart.
    pub changed: Vec<String>,
    /// The operators that go.
    pub removed: Vec<String>,
    /// The operators that go on undisturbed.
    pub unchanged: Vec<String>,
}

impl Changes {
    /// What `new` does to the operators of `old`.
    pub fn between(old: &Graph, new: &Graph) -> Self {
        let mut changes = Self::default();
        for operator in &new.operators {
            let list = match old.operator(&operator.name) {
                None => &mut changes.added,
                Some(before) if old.digest(before) != new.digest(operator) => &mut changes.changed,
                Some(_) => &mut changes.unchanged,
            };
            list.push(operator.name.clone());
        }
        let removed = old.operators.iter().filter(|it| new.operator(&it.name).is_none());
        changes.removed.extend(removed.map(|operator| operator.name.clone()));
        changes
    }
}

impl Spec {
    /// The spec of a graph that is new, and whose sources start at `since`, or else `now`.
    pub fn first(graph: Graph, since: Option<Timestamp>, now: Timestamp) -> Spec {
        Spec {
            graph,
            applied: now,
            epoch: now,
            phase: Phase::Clearing { since: since.or(Some(now)) },
            starts: BTreeMap::new(),
            beginnings: BTreeMap::new(),
            obsolete: BTreeSet::new(),
            input_holders: BTreeSet::new(),
        }
    }

    /// The spec after `graph apply`. The error says why the change cannot be made.
    pub fn apply(
        old: &Spec,
        graph: Graph,
        options: ApplyOptions,
        now: Timestamp,
    ) -> Result<Spec, String> {
        if old.phase == Phase::Deleting {
            return Err(format!(
                "the graph is being deleted; let `tidings graph delete {}` finish first",
                graph.name
            ));
        }
        if options.resets {
            // The old stages work until their agents stop them, so starting at `now` would repeat outputs.
            let (phase, obsolete) = (Phase::Clearing { since: options.since }, stages_of(old));
            return Ok(Spec { phase, obsolete, ..Spec::first(graph, None, now) });
        }
        let mut spec = old.clone();
        let is_rewired = edges_of(&old.graph) != edges_of(&graph);
        match &old.phase {
            Phase::Clearing { since } => {
                spec.phase = Phase::Clearing { since: options.since.or(*since) };
            }
            Phase::Stopping { previous, since, discards } => {
                check_keeps_state(previous, &graph)?;
                check_keeps_inputs(previous, &graph, options.discards || *discards)?;
                let (since, discards) = (options.since.or(*since), options.discards || *discards);
                spec.phase = Phase::Stopping { previous: previous.clone(), since, discards };
            }
            Phase::Draining { .. } if is_rewired && !options.discards => {
                return Err(
                    "the edges that the last change removed are not empty yet; wait for that, \
                            or drop what is on them with --discard"
                        .into(),
                );
            }
            _ => {
                check_keeps_state(&old.graph, &graph)?;
                check_keeps_inputs(&old.graph, &graph, options.discards)?;
                if options.discards {
                    spec = Spec::drained(&spec);
                }
                if is_rewired {
                    let ApplyOptions { since, discards, .. } = options;
                    spec.phase = Phase::Stopping { previous: old.graph.clone(), since, discards };
                }
            }
        }
        if graph != old.graph {
            let holders = old.graph.operators.iter().filter(|it| it.options.may_hold_inputs());
            spec.input_holders.extend(holders.map(|operator| operator.name.clone()));
        }
        spec.graph = graph;
        if spec != *old {
            spec.applied = now;
        }
        Ok(spec)
    }

    /// The spec after `graph delete`.
    pub fn deleting(old: &Spec) -> Spec {
        Spec { phase: Phase::Deleting, obsolete: stages_of(old), ..old.clone() }
    }

    /// The next spec, once all that must not run has stopped and the obsolete stages are deleted. Every
    /// sample so far is stamped before `cut`, and no later one is.
    pub fn stopped(old: &Spec, cut: Timestamp) -> Spec {
        let mut spec = Spec { obsolete: BTreeSet::new(), ..old.clone() };
        let (previous, since) = match &old.phase {
            Phase::Clearing { since } => (None, *since),
            Phase::Stopping { previous, since, .. } => (Some(previous), *since),
            _ => return spec,
        };
        for operator in &old.graph.operators {
            let before = previous.and_then(|graph| graph.operator(&operator.name));
            let starts = spec.starts.entry(operator.name.clone()).or_default();
            for from in operator.inputs.iter().map(|edge| &edge.from) {
                if before.is_none_or(|it| it.inputs.iter().all(|edge| edge.from != *from)) {
                    let reads_history = before.is_none() && old.graph.source(from).is_some();
                    starts.insert(from.clone(), since.filter(|_| reads_history).unwrap_or(cut));
                }
            }
            if let (None, Some(first)) = (before, starts.values().min()) {
                spec.beginnings.insert(operator.name.clone(), *first);
            }
        }
        spec.phase = match previous {
            Some(previous) => Phase::Draining { previous: previous.clone(), cut },
            None => Phase::Running,
        };
        let loses_edges = previous.is_some_and(|it| !edges_of(it).is_subset(&edges_of(&old.graph)));
        if loses_edges && matches!(old.phase, Phase::Stopping { discards: false, .. }) {
            return spec;
        }
        Spec::drained(&spec)
    }

    /// The next spec, once the removed edges are empty.
    pub fn drained(old: &Spec) -> Spec {
        let mut spec = Spec { phase: Phase::Running, ..old.clone() };
        spec.obsolete.extend(old.removed_operators().map(|operator| operator.name.clone()));
        spec.input_holders.retain(|name| old.graph.operator(name).is_some());
        spec.beginnings.retain(|name, _| old.graph.operator(name).is_some());
        let edges = edges_of(&old.graph);
        spec.starts.retain(|to, starts| {
            starts.retain(|from, _| edges.contains(&(from.as_str(), to.as_str())));
            !starts.is_empty()
        });
        spec
    }
}

/// Every operator that may have a stage.
fn stages_of(spec: &Spec) -> BTreeSet<String> {
    let operators = spec.graph.operators.iter().chain(spec.removed_operators());
    operators.map(|operator| operator.name.clone()).chain(spec.obsolete.clone()).collect()
}

/// The origin and the end of each edge into an operator.
fn edges_of(graph: &Graph) -> BTreeSet<(&str, &str)> {
    let mut edges = BTreeSet::new();
    for operator in &graph.operators {
        edges.extend(operator.inputs.iter().map(|edge| (&*edge.from, &*operator.name)));
    }
    edges
}

fn check_keeps_state(old: &Graph, new: &Graph) -> Result<(), String> {
    let advice = "apply it with --reset, which clears the state of the whole graph";
    for operator in &new.operators {
        let name = &operator.name;
        if let Some(what) = old.operator(name).and_then(|old| change_of_state(old, operator)) {
            return Err(format!(
                "the operator {name:?} cannot keep its state with another {what}; {advice}"
            ));
        }
    }
    for (sources, operators) in [(old, new), (new, old)] {
        if let Some(source) =
            sources.sources.iter().find(|it| operators.operator(&it.name).is_some())
        {
            let name = &source.name;
            return Err(format!(
                "{name:?} is a source in one version and an operator in the other; rename it, or {advice}"
            ));
        }
    }
    Ok(())
}

/// Refuses a change that would drop inputs, unless the user `discards` them: those in the open windows of a
/// removed operator, and those that wait on topics which a source loses.
fn check_keeps_inputs(old: &Graph, new: &Graph, discards: bool) -> Result<(), String> {
    if discards {
        return Ok(());
    }
    let mut removed = old.operators.iter().filter(|it| new.operator(&it.name).is_none());
    if let Some(operator) = removed.find(|it| it.options.time_window.is_some()) {
        return Err(format!(
            "removing or renaming the operator {:?} would drop the inputs in its open windows; keep \
             it until the windows that you need have closed, and then remove it with --discard",
            operator.name
        ));
    }
    let parse = |text: &String| Pattern::parse(text, &Limits::CEILING).ok();
    for source in &new.sources {
        let patterns = Vec::from_iter(source.topics.iter().filter_map(parse));
        let is_kept = |old: &Pattern| patterns.iter().any(|pattern| pattern.covers(old));
        let before = old.source(&source.name).into_iter().flat_map(|it| &it.topics);
        if let Some(lost) = before.filter_map(parse).find(|old| !is_kept(old)) {
            return Err(format!(
                "the source {:?} would no longer read {:?}, and its operators would skip what waits \
                 there; give the source a new name so that they finish it, or drop it with --discard",
                source.name,
                lost.as_str()
            ));
        }
    }
    Ok(())
}

/// The first setting that differs, of those that give a stage's saved state its meaning.
fn change_of_state(old: &Operator, new: &Operator) -> Option<&'static str> {
    let (old, new) = (&old.options, &new.options);
    let differences = [
        (old.key != new.key, "key"),
        (old.partitions != new.partitions, "number of partitions"),
        (old.window != new.window || old.time_window != new.time_window, "window"),
        (old.time != new.time, "time field"),
        (old.join != new.join, "join"),
        (old.checkpoint_every.is_some() != new.checkpoint_every.is_some(), "kind of state"),
    ];
    differences.into_iter().find(|(differs, _)| *differs).map(|(_, what)| what)
}
