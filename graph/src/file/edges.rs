//! Checks the edges of one file: each comes from something, none closes a cycle, and no part is idle.

use std::collections::{BTreeMap, BTreeSet};

use super::mistake::Report;
use super::order::topological_order;
use super::parts::{Link, Parts};
use crate::parameter::unknown;

/// The source or operator that an edge comes from. What follows a dot is a sink of that composite.
pub(super) fn origin(link: &Link) -> &str {
    link.edge.from.split('.').next().unwrap_or_default()
}

/// Reports the mistakes, and returns the indexes of the operators, each after those that feed it. With
/// a cycle there is no such order, and they come as they are written.
pub(super) fn check_edges(parts: &Parts<'_>, report: &Report) -> Vec<usize> {
    let sources = parts.sources.iter().map(|part| ("source", &part.value.name, part.node));
    let operators = parts.operators.iter().map(|part| ("operator", &part.value.name, part.node));
    let feeders = Vec::from_iter(sources.chain(operators));
    let names = BTreeSet::from_iter(feeders.iter().map(|(_, name, _)| name.as_str()));
    let inputs = parts.operators.iter().map(|part| &part.links);
    let inputs = Vec::from_iter(inputs.chain(parts.sinks.iter().map(|part| &part.links)));

    // A part that seems to feed nothing is most often the one that a broken edge was meant to name.
    let mut are_edges_whole =
        !parts.sinks.is_empty() && inputs.iter().all(|links| !links.is_empty());
    for link in inputs.iter().copied().flatten().filter(|link| !names.contains(origin(link))) {
        are_edges_whole = false;
        let from = &link.edge.from;
        let problem = if parts.sinks.iter().any(|sink| sink.value.name == *from) {
            format!("the input {from:?} is a sink, which feeds nothing; name what feeds that sink")
        } else if from.contains(['/', '#', '+']) {
            format!("unknown input {from:?}; put topics in a [source.NAME], and name that here")
        } else if report.has_room() {
            unknown("input", from, names.iter().copied())
        } else {
            // The report is full, so the search for the nearest name would be wasted.
            format!("unknown input {from:?}")
        };
        report.add(&link.place, problem);
    }
    let order = sort(parts, report);
    if are_edges_whole && order.is_some() {
        let read = BTreeSet::from_iter(inputs.iter().copied().flatten().map(origin));
        for (kind, name, node) in
            feeders.iter().filter(|(_, name, _)| !read.contains(name.as_str()))
        {
            let advice = "name it in the `in` of a sink or an operator, or remove it";
            report.add(&node.place, format!("the {kind} {name:?} feeds nothing; {advice}"));
        }
    }
    order.unwrap_or_else(|| (0..parts.operators.len()).collect())
}

fn sort(parts: &Parts<'_>, report: &Report) -> Option<Vec<usize>> {
    let operators = &parts.operators;
    let name = |index: usize| operators[index].value.name.as_str();
    let indexes = BTreeMap::from_iter((0..operators.len()).map(|index| (name(index), index)));
    let inputs = Vec::from_iter(operators.iter().map(|operator| {
        operator.links.iter().filter_map(|link| indexes.get(origin(link)).copied()).collect()
    }));
    let cycle = match topological_order(&inputs) {
        Ok(order) => return Some(order),
        Err(cycle) => cycle,
    };
    let (first, last) = (cycle[0], cycle[cycle.len() - 1]);
    let closing = operators[first].links.iter().find(|link| origin(link) == name(last));
    let names = Vec::from_iter(cycle.iter().chain([&first]).map(|&index| name(index)));
    report.add(
        &closing.expect("the last of a cycle feeds the first").place,
        format!(
            "a cycle: {}; a graph is acyclic, so remove one of these edges",
            names.join(" -> ")
        ),
    );
    None
}
