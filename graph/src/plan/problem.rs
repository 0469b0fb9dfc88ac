//! The choice of active replicas for one placement, in numbers.
//!
//! An operator is **protected** in a configuration if it has several replicas and all are active. Only
//! then does it go on under the pessimistic failure, so any other operator is best left with one active
//! replica. A **gain** is a part of the completeness, and a **cost** is the expected cores that
//! protection adds to those of one replica each.

use super::demand::{Case, Demand};
use super::packing::{Choice, Packing, Shares};

/// For each operator and each of its replicas, the host of each partition.
pub type Layout = Vec<Vec<Vec<usize>>>;

/// What a search has decided about an operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Open,
    Protected,
    Unprotected,
}

/// A graph's demand on one placement.
#[derive(Debug)]
pub struct Problem<'a> {
    pub demand: &'a Demand,
    /// The cores that are free on each host.
    pub free: &'a [f64],
    /// Where each replica of each operator puts its load.
    pub replicas: Vec<Vec<Shares>>,
}

impl<'a> Problem<'a> {
    pub fn new(demand: &'a Demand, free: &'a [f64], layout: &Layout) -> Self {
        let shares = |partitions: &Vec<usize>| {
            let mut hosts = partitions.clone();
            hosts.sort_unstable();
            let same_host = hosts.chunk_by(|a, b| a == b);
            same_host.map(|run| (run[0], run.len() as f64 / hosts.len() as f64)).collect()
        };
        let replicas = layout.iter().map(|replicas| replicas.iter().map(shares).collect());
        Self { demand, free, replicas: replicas.collect() }
    }

    pub fn operators(&self) -> usize {
        self.replicas.len()
    }

    pub fn is_replicated(&self, operator: usize) -> bool {
        self.replicas[operator].len() > 1
    }

    /// What it costs to protect each operator in a configuration.
    pub fn protection_costs(&self, case: &Case) -> Vec<f64> {
        let extra = self.replicas.iter().map(|replicas| replicas.len().saturating_sub(1) as f64);
        extra.zip(&case.loads).map(|(extra, load)| case.probability * extra * load).collect()
    }

    pub fn packing<'b>(&'b self, case: &'b Case, choices: Vec<Choice>) -> Packing<'b> {
        Packing::new(&self.replicas, &case.loads, self.free, choices)
    }

    pub fn all_on(&self) -> Vec<Choice> {
        vec![Choice::All; self.operators()]
    }

    /// The choices in which only each operator's first replica is active.
    pub fn first_replicas(&self) -> Vec<Choice> {
        let first =
            |operator| if self.is_replicated(operator) { Choice::One(0) } else { Choice::All };
        (0..self.operators()).map(first).collect()
    }

    /// 1 for each operator that `choices` protect, and 0 for the others.
    pub fn protected(&self, choices: &[Choice]) -> Vec<[f64; 1]> {
        let is_protected =
            |operator| self.is_replicated(operator) && choices[operator] == Choice::All;
        (0..self.operators()).map(|operator| [f64::from(is_protected(operator))]).collect()
    }
}
