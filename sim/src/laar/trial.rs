//! Runs every strategy on one random graph, with the same arrivals.

use std::fmt;

use fastrand::Rng;
use tidings_graph::{
    Graph, Host, PlanRequest, ReplicaPlan, SWITCHING_SHARE, WorkLimit, plan_replicas,
};

use super::cluster::Cluster;
use super::deployment::{Shape, random_deployment};
use super::input::ticks;

const SHAPE: Shape = Shape { operators: 24, sources: 1, hosts: 6 };
/// Less than agents have for a new graph, which keeps a hundred graphs within a minute.
const WORK_LIMIT: WorkLimit = WorkLimit(2 * WorkLimit::QUICK.0);

/// How a graph's operators are replicated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strategy {
    /// One replica of each.
    NoReplicas,
    /// Two replicas of each, always on.
    Static,
    /// Two replicas of each, which are switched off as far as this completeness allows.
    Adaptive(f64),
}

impl Strategy {
    /// The strategies that are compared.
    pub const ALL: [Self; 5] = [
        Self::NoReplicas,
        Self::Adaptive(0.5),
        Self::Adaptive(0.6),
        Self::Adaptive(0.7),
        Self::Static,
    ];

    /// The completeness that the strategy promises.
    pub fn promise(self) -> Option<f64> {
        match self {
            Self::Adaptive(completeness) => Some(completeness),
            Self::NoReplicas | Self::Static => None,
        }
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoReplicas => f.write_str("no replicas"),
            Self::Static => f.write_str("static replicas"),
            Self::Adaptive(completeness) => write!(f, "completeness {completeness}"),
        }
    }
}

/// What one strategy did on one graph.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Measured {
    /// The processor time with no failure, over that of no replicas.
    pub processor_time: f64,
    /// The output during the peaks with no failure, over that of no replicas.
    pub output_at_peaks: f64,
    /// The inputs that were processed under the pessimistic failure, over all that the arrivals cause.
    pub completeness: f64,
}

/// What all strategies did on one graph.
#[derive(Clone, Debug, PartialEq)]
pub struct Trial {
    /// The seed of the graph and its arrivals.
    pub seed: u64,
    /// A result for each of [`Strategy::ALL`], or `None` if the planner found no plan.
    pub results: [Option<Measured>; 5],
}

/// Draws a graph of 24 operators on 6 hosts, and simulates ten minutes of each strategy.
pub fn compare_on(seed: u64) -> Trial {
    let (graph, hosts) = random_deployment(SHAPE, seed);
    let plans = Strategy::ALL.map(|strategy| plan(&graph, &hosts, strategy));
    let Some(unreplicated) = &plans[0] else { return Trial { seed, results: [None; 5] } };
    let ticks = ticks(&graph.sources[0], &unreplicated.configurations, &mut Rng::with_seed(!seed));
    let baseline = Cluster::new(&graph, &hosts, unreplicated).run(&ticks, false);
    let measure = |plan: ReplicaPlan| {
        let cluster = Cluster::new(&graph, &hosts, &plan);
        let healthy = cluster.run(&ticks, false);
        Measured {
            processor_time: healthy.processor_seconds / baseline.processor_seconds,
            output_at_peaks: healthy.output_at_peaks / baseline.output_at_peaks,
            completeness: cluster.run(&ticks, true).processed / cluster.ideal_inputs(&ticks),
        }
    };
    Trial { seed, results: plans.map(|plan| plan.map(measure)) }
}

fn plan(graph: &Graph, hosts: &[Host], strategy: Strategy) -> Option<ReplicaPlan> {
    let mut graph = Graph { completeness: strategy.promise(), ..graph.clone() };
    if strategy == Strategy::NoReplicas {
        for operator in &mut graph.operators {
            operator.replicas = 1;
        }
    }
    let request = PlanRequest {
        switching_share: SWITCHING_SHARE,
        work_limit: WORK_LIMIT,
        ..PlanRequest::new(&graph, hosts)
    };
    match plan_replicas(&request) {
        Ok(plan) => Some(plan),
        // Admission refuses static replicas for overloading the hosts, which is what is to be shown.
        Err(no_plan) => (strategy == Strategy::Static).then_some(no_plan.best_effort),
    }
}
