//! Random graphs, with hosts that one replica of each operator fits at the peak, and two do not.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use tidings_graph::{Edge, Graph, Host, Operator, Rate, Source};

/// The cores of each host.
const CPUS: f64 = 4.0;
/// The share of the time for which a source has its higher rate.
const PEAK_SHARE: f64 = 0.2;

/// The size of a deployment.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// How many operators there are, each with two replicas.
    pub operators: usize,
    /// How many sources there are, each with two rates. There are no more than operators.
    pub sources: usize,
    /// How many hosts there are.
    pub hosts: usize,
}

/// A graph with no completeness yet, and its hosts.
///
/// The mean out-degree is from 1.5 to 3, and each selectivity from 0.5 to 1.5. A source's peak is 1.75
/// to 2.25 times its low rate. At the peak, all replicas need 1.2 to 1.6 times the hosts' cores, and
/// the heaviest operator may need three times as much as the lightest.
pub fn random_deployment(shape: Shape, seed: u64) -> (Graph, Vec<Host>) {
    let mut random = Rng::with_seed(seed);
    let edges = random_edges(shape, &mut random);
    let mut between = |low: f64, high: f64| low + (high - low) * random.f64();
    let mut graph = Graph { name: format!("random-{seed}"), ..Graph::default() };
    for index in 0..shape.sources {
        let low = between(10.0, 20.0);
        let rates = vec![
            Rate { per_second: low, share: 1.0 - PEAK_SHARE },
            Rate { per_second: low * between(1.75, 2.25), share: PEAK_SHARE },
        ];
        let name = format!("source-{index}");
        graph.sources.push(Source { topics: vec![name.clone()], name, rates, filter: None });
    }
    let weights = Vec::from_iter((0..shape.operators).map(|_| between(0.5, 1.5)));
    let cores_of_one_each = between(1.2, 1.6) * CPUS * shape.hosts as f64 / 2.0;
    let cores_for_weight = cores_of_one_each / weights.iter().sum::<f64>();
    let mut peak_outputs = Vec::new();
    for (index, weight) in weights.into_iter().enumerate() {
        let (mut inputs, mut peak_inputs) = (Vec::new(), 0.0);
        if let Some(source) = graph.sources.get(index) {
            inputs.push(Edge::new(&source.name));
            peak_inputs += source.rates[1].per_second;
        }
        for &(_, from) in edges.range((index, 0)..(index + 1, 0)) {
            inputs.push(Edge::new(&graph.operators[from].name));
            peak_inputs += peak_outputs[from];
        }
        let selectivity = between(0.5, 1.5);
        peak_outputs.push(peak_inputs * selectivity);
        graph.operators.push(Operator {
            cost: Some(Duration::from_secs_f64(weight * cores_for_weight / peak_inputs)),
            selectivity: Some(selectivity),
            replicas: 2,
            ..Operator::new(format!("operator-{index}"), Some("work".into()), inputs)
        });
    }
    (graph, Host::alike(shape.hosts, CPUS))
}

/// The edges between operators, as `(to, from)`. The first operators read the sources, and each other
/// one reads at least one that comes before it.
fn random_edges(shape: Shape, random: &mut Rng) -> BTreeSet<(usize, usize)> {
    let Shape { operators, sources, .. } = shape;
    let mut edges = BTreeSet::from_iter((sources..operators).map(|to| (to, random.usize(..to))));
    let out_degree = 1.5 + 1.5 * random.f64();
    let count = ((out_degree * operators as f64).round() as usize).min((sources..operators).sum());
    while edges.len() < count {
        let (to, from) = (random.usize(sources..operators), random.usize(..operators));
        if from < to {
            edges.insert((to, from));
        }
    }
    edges
}
