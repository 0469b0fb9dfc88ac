//! The cores under simulated faults.

mod checkers;
mod drawn;
mod overlay;
mod packets;
mod regressions;
mod scenarios;

use tidings_sim::report::{Study, Tally};
use tidings_sim::scenario::{BUILT_IN, Scenario};
use tidings_sim::simulate;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn built_in(name: &str) -> Scenario {
    Scenario::parse(BUILT_IN.iter().find(|(known, _)| *known == name).unwrap().1).unwrap()
}

fn study(scenario: Scenario, runs: u64) -> Study {
    let mut tally = Tally::default();
    (1..=runs).for_each(|seed| tally.add(simulate(&scenario, seed), &scenario));
    tally.finish(scenario, None)
}
