//! Small graphs and documents for the unit tests of agents.

use serde::Serialize;
use tidings_client::{LaneId, Stamp, Timestamp};
use tidings_graph::documents::{Documents, Lease, Spec, lease_key, spec_key};
use tidings_graph::{Edge, Graph, Operator, Rate, Source};

/// A chain of pass-throughs after the source `in`, which has 10 samples a second.
pub fn graph(name: &str, operators: &[&str]) -> Graph {
    let rates = vec![Rate { per_second: 10.0, share: 1.0 }];
    let source = Source { name: "in".into(), topics: vec!["in/#".into()], filter: None, rates };
    let link = |(from, to): (&&str, &&str)| Operator::new(*to, None, vec![Edge::new(*from)]);
    let operators = ["in"].iter().chain(operators).zip(operators).map(link).collect();
    Graph { name: name.into(), sources: vec![source], operators, ..Graph::default() }
}

/// The revision of every key.
pub fn revision() -> Stamp {
    Stamp::new(Timestamp(1), LaneId::all(1).next().unwrap())
}

pub fn put(documents: &mut Documents, key: &str, value: &impl Serialize) {
    documents.insert(key, &serde_json::to_vec(value).unwrap(), revision());
}

/// Adds agents that have one processor each.
pub fn add_agents(documents: &mut Documents, names: &[&str]) {
    for name in names {
        put(documents, &lease_key(name), &Lease { cpus: 1.0, ..Lease::default() });
    }
}

/// Adds a graph that runs, and returns its spec.
pub fn add_graph(documents: &mut Documents, graph: Graph) -> Spec {
    let spec = Spec::stopped(&Spec::first(graph, None, Timestamp(1)), Timestamp(2));
    put(documents, &spec_key(&spec.graph.name), &spec);
    spec
}
