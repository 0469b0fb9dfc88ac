//! The cores keep their promises in random scenarios.

use tidings_sim::explore::{draw, try_seed};
use tidings_sim::scenario::Scenario;

fn explore(seeds: impl IntoIterator<Item = u64>) {
    let failures: Vec<_> = seeds.into_iter().filter_map(|seed| try_seed(seed).err()).collect();
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn random_scenarios_keep_every_guarantee() {
    explore(1..=100);
}

#[test]
fn more_random_scenarios_keep_every_guarantee() {
    explore(101..=200);
}

#[test]
fn a_drawn_scenario_can_be_saved_and_read_again() {
    for seed in 1..=1000 {
        let scenario = draw(seed);
        assert_eq!(Scenario::parse(&scenario.to_toml()), Ok(scenario), "seed {seed}");
    }
}
