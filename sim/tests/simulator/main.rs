//! Tests of the production cores under simulated faults, and of the simulator's checkers and
//! reports.

mod checkers;
mod deployment;
mod drawn;
mod keyed;
mod laar;
mod overlay;
mod packets;
mod regressions;
mod scenarios;
mod stages;

use tidings_sim::report::{ReportBuilder, ScenarioReport};
use tidings_sim::scenario::{BUILT_IN, Scenario};
use tidings_sim::simulate;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn built_in(name: &str) -> Scenario {
    Scenario::parse(BUILT_IN.iter().find(|(known, _)| *known == name).unwrap().1).unwrap()
}

/// Runs the scenario with the seeds from 1 to `runs`.
fn run_and_report(scenario: Scenario, runs: u64) -> ScenarioReport {
    let mut builder = ReportBuilder::default();
    for seed in 1..=runs {
        builder.add(simulate(&scenario, seed), &scenario);
    }
    builder.finish(scenario, None)
}
