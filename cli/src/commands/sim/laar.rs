//! `tidings sim laar` and `tidings sim planner`: load-adaptive replicas on random graphs.

use std::path::PathBuf;
use std::time::Instant;

use clap::value_parser;
use indicatif::ProgressBar;
use serde_json::json;
use tidings_graph::{PlanRequest, WorkLimit, plan_replicas};
use tidings_sim::laar::{Comparison, Shape, compare_on, cost_plot, random_deployment};

use crate::failure::{Failure, Outcome};
use crate::output::{print, print_json, print_table};

/// Compare no replicas, static replicas and load-adaptive replicas on random graphs
#[derive(clap::Args)]
pub struct Laar {
    /// How many graphs of 24 operators to simulate
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u64).range(1..=10_000))]
    graphs: u64,
    /// The seed of the first graph
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Write a plot of cost against completeness
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Laar {
    /// Prints the comparison, and fails if a measured completeness is below its promise.
    pub fn run(self) -> Outcome {
        let progress = ProgressBar::new(self.graphs);
        let seeds = progress.wrap_iter((0..self.graphs).map(|graph| self.seed.wrapping_add(graph)));
        let trials = Vec::from_iter(seeds.map(compare_on));
        progress.finish_and_clear();
        let comparison = Comparison::of(&trials);
        if self.json {
            print_json(&comparison)?;
        } else {
            print_table(Comparison::COLUMNS, comparison.rows())?;
            print("\nEach figure is the mean over the graphs, with its range. Processor time and")?;
            print(
                "output at peaks are relative to no replicas. Completeness is measured under the",
            )?;
            print("pessimistic failure.")?;
        }
        if let Some(path) = &self.plot {
            std::fs::write(path, cost_plot(&trials))
                .map_err(|error| Failure::failed(error).at(path.display()))?;
        }
        match comparison.seeds_below_promise.first() {
            None => Ok(()),
            Some(seed) => Err(Failure::failed(format!(
                "a measured completeness was below its promise; to replay it, run: tidings sim laar \
                 --graphs 1 --seed {seed}"
            ))),
        }
    }
}

/// Time the planner of load-adaptive replicas on random graphs, and show how good its plans are
#[derive(clap::Args)]
pub struct Planner {
    /// The operators of each graph, each with two replicas
    #[arg(long, value_name = "N", default_value_t = 96, value_parser = value_parser!(u16).range(8..=1024))]
    operators: u16,
    /// The input configurations, which are a power of 2, as each source has two rates
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = parse_configurations)]
    configurations: u16,
    /// How many hosts there are
    #[arg(long, value_name = "N", default_value_t = 24, value_parser = value_parser!(u16).range(2..=1024))]
    hosts: u16,
    /// The completeness to plan for
    #[arg(long, value_name = "SHARE", default_value_t = 0.6, value_parser = parse_share)]
    completeness: f64,
    /// How many graphs to plan
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u64).range(1..=10_000))]
    graphs: u64,
    /// The seed of the first graph
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn parse_configurations(text: &str) -> Result<u16, &'static str> {
    let count = text.parse().ok().filter(|count: &u16| count.is_power_of_two());
    count.filter(|count| (2..=256).contains(count)).ok_or("expected a power of 2 from 2 to 256")
}

fn parse_share(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|share| (0.0..=1.0).contains(share))
        .ok_or("expected a number from 0 to 1")
}

impl Planner {
    /// Plans each graph with each of the planner's work limits.
    pub fn run(self) -> Outcome {
        let shape = Shape {
            operators: self.operators.into(),
            sources: self.configurations.ilog2() as usize,
            hosts: self.hosts.into(),
        };
        let efforts = [
            ("quick", WorkLimit::QUICK),
            ("normal", WorkLimit::NORMAL),
            ("thorough", WorkLimit::THOROUGH),
        ];
        let (mut rows, mut objects) = (Vec::new(), Vec::new());
        let progress = ProgressBar::new(self.graphs);
        for seed in progress.wrap_iter((0..self.graphs).map(|graph| self.seed.wrapping_add(graph)))
        {
            let (mut graph, hosts) = random_deployment(shape, seed);
            graph.completeness = Some(self.completeness);
            for (effort, work_limit) in efforts {
                let start = Instant::now();
                let planned =
                    plan_replicas(&PlanRequest { work_limit, ..PlanRequest::new(&graph, &hosts) });
                let seconds = start.elapsed().as_secs_f64();
                let plan = planned.as_ref().unwrap_or_else(|no_plan| &no_plan.best_effort);
                let remark = if planned.is_ok() { "" } else { " (no plan)" };
                rows.push([
                    seed.to_string(),
                    effort.to_owned(),
                    format!("{seconds:.2}"),
                    format!("{:.4}{remark}", plan.completeness),
                    format!("{:.3}", plan.cost),
                    format!("{:.3}", plan.lower_bound),
                    format!("{:.2}%", plan.gap * 100.0),
                ]);
                objects.push(json!({
                    "seed": seed,
                    "effort": effort,
                    "seconds": seconds,
                    "feasible": planned.is_ok(),
                    "completeness": plan.completeness,
                    "cost": plan.cost,
                    "static_cost": plan.static_cost,
                    "lower_bound": plan.lower_bound,
                    "gap": plan.gap,
                }));
            }
        }
        progress.finish_and_clear();
        if self.json {
            return Ok(print_json(&json!({ "plans": objects }))?);
        }
        let header = ["SEED", "EFFORT", "SECONDS", "COMPLETENESS", "COST", "LOWER BOUND", "GAP"];
        Ok(print_table(header, rows)?)
    }
}
