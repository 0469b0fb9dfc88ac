//! What a graph asks for in each input configuration, wherever it is placed.

use std::collections::BTreeMap;

use super::flow::{Flow, FlowNode};
use super::outcome::first_few;
use crate::model::{Graph, Operator, Rate, Source};

/// The most combinations of the sources' rates that a graph with a completeness may have.
pub const MAX_CONFIGURATIONS: usize = 256;

/// No rate counts as more than this, so that sums and products of rates stay finite.
const MAX_RATE: f64 = 1e60;

/// The demand in one input configuration.
#[derive(Clone, Debug)]
pub struct Case {
    /// Each source's samples per second.
    pub rates: Vec<f64>,
    pub probability: f64,
    /// The cores that one replica of each operator uses.
    pub loads: Vec<f64>,
    /// What the sources feed to each operator, scaled so that processed inputs are completeness.
    pub feeds: Vec<f64>,
}

/// The demand in all configurations.
#[derive(Clone, Debug)]
pub struct Demand {
    pub nodes: Vec<FlowNode>,
    /// The last has every source's highest rate, and so every operator's highest load.
    pub cases: Vec<Case>,
    /// Whether the rates have too many combinations, so that the highest stands for all.
    pub is_only_peak: bool,
    /// Whether any input counts towards completeness. If none does, none can be missing.
    pub has_inputs: bool,
}

impl Demand {
    pub fn of(graph: &Graph) -> Self {
        let count = graph.sources.iter().map(|source| source.rates.len().max(1));
        let is_only_peak = count.fold(1, usize::saturating_mul) > MAX_CONFIGURATIONS;
        let combinations = combinations(&graph.sources, is_only_peak);
        let sources = graph.sources.iter().enumerate();
        let sources = BTreeMap::from_iter(sources.map(|(index, source)| (&source.name, index)));
        let feeds_at = |rates: &[f64]| {
            let feed = |operator: &Operator| {
                let feeding = operator.inputs.iter().filter_map(|edge| sources.get(&edge.from));
                feeding.fold(0.0, |sum, &source| sum + rates[source].min(MAX_RATE))
            };
            Vec::from_iter(graph.operators.iter().map(feed))
        };
        let peak = &combinations.last().expect("there is a combination").0;
        // With no rates at all, completeness takes the sources to be equally busy.
        let stand_in = peak.iter().all(|&rate| rate == 0.0).then(|| vec![1.0; peak.len()]);
        let nodes = flow_nodes(graph, &feeds_at(stand_in.as_ref().unwrap_or(peak)));

        let (mut flow, all_on) = (Flow::default(), vec![[1.0]; nodes.len()]);
        let (mut cases, mut expected_inputs) = (Vec::new(), 0.0);
        for (rates, probability) in combinations {
            flow.push_inputs(&nodes, &feeds_at(&rates), &all_on);
            let loads = graph.operators.iter().zip(&flow.inputs);
            let loads =
                loads.map(|(of, [inputs])| of.cost.unwrap_or_default().as_secs_f64() * inputs);
            let loads = loads.collect();
            let feeds = feeds_at(stand_in.as_ref().unwrap_or(&rates));
            expected_inputs += probability * flow.processed(&nodes, &feeds, &all_on);
            cases.push(Case { rates, probability, loads, feeds });
        }
        let has_inputs = expected_inputs > 0.0;
        for case in &mut cases {
            for feed in &mut case.feeds {
                *feed = if has_inputs { *feed * case.probability / expected_inputs } else { 0.0 };
            }
        }
        Self { nodes, cases, is_only_peak, has_inputs }
    }

    pub fn peak(&self) -> &Case {
        self.cases.last().expect("there is a configuration")
    }

    /// The operators and edges, which is about the work of one pass over the graph.
    pub fn size(&self) -> u64 {
        self.nodes.iter().map(|node| 1 + node.upstream.len() as u64).sum()
    }

    /// What stands in for figures that the graph leaves out.
    pub fn assumptions(&self, graph: &Graph) -> Vec<String> {
        let mut assumptions = Vec::new();
        let mut assume = |names: Vec<&String>, key: &str, value: u8| {
            if !names.is_empty() {
                let names = first_few(names.iter(), ", ");
                assumptions
                    .push(format!("`{key}` is not given for {names}, and counts as {value}"));
            }
        };
        let sources = graph.sources.iter().filter(|source| source.rates.is_empty());
        assume(sources.map(|source| &source.name).collect(), "rates", 0);
        let programs = graph.operators.iter().filter(|operator| operator.uses.is_some());
        let costless = programs.clone().filter(|operator| operator.cost.is_none());
        assume(costless.map(|operator| &operator.name).collect(), "cost", 0);
        let feeding = programs.filter(|operator| {
            operator.selectivity.is_none()
                && graph.operators_fed_by(&operator.name).next().is_some()
        });
        assume(feeding.map(|operator| &operator.name).collect(), "selectivity", 1);
        if self.is_only_peak {
            assumptions.push(format!(
                "the rates have more than {MAX_CONFIGURATIONS} combinations, so each source counts \
                 with its highest"
            ));
        }
        assumptions
    }
}

/// Each choice of a rate for every source, with its probability, from the lowest to the highest.
fn combinations(sources: &[Source], is_only_peak: bool) -> Vec<(Vec<f64>, f64)> {
    let mut combinations = vec![(Vec::new(), 1.0)];
    for source in sources {
        let mut rates = source.rates.clone();
        rates.sort_by(|a, b| a.per_second.total_cmp(&b.per_second));
        if is_only_peak || rates.is_empty() {
            let per_second = rates.last().map_or(0.0, |rate| rate.per_second);
            rates = vec![Rate { per_second, share: 1.0 }];
        }
        let extend =
            |(before, probability): &(Vec<f64>, f64)| {
                Vec::from_iter(rates.iter().map(|rate| {
                    ([&before[..], &[rate.per_second]].concat(), probability * rate.share)
                }))
            };
        combinations = combinations.iter().flat_map(extend).collect();
    }
    combinations
}

fn flow_nodes(graph: &Graph, peak_feeds: &[f64]) -> Vec<FlowNode> {
    let (mut nodes, mut indexes, mut peak_outputs) = (Vec::new(), BTreeMap::new(), Vec::new());
    for (index, operator) in graph.operators.iter().enumerate() {
        let upstream = operator.inputs.iter().filter_map(|edge| indexes.get(&edge.from).copied());
        let upstream: Vec<usize> = upstream.collect();
        let inputs = upstream.iter().fold(peak_feeds[index], |sum, &from| sum + peak_outputs[from]);
        let selectivity = operator.selectivity.unwrap_or(1.0).min(MAX_RATE / inputs.max(1.0));
        peak_outputs.push(inputs * selectivity);
        indexes.insert(&operator.name, index);
        // A built-in pass-through is no operator of the user's, and feeds only a sink.
        let weight = if operator.uses.is_some() { 1.0 } else { 0.0 };
        nodes.push(FlowNode { upstream, selectivity, weight });
    }
    nodes
}
