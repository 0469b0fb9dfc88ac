//! Internal to Tidings: what must hold of each parser, whatever its input.

mod cursors;
mod filters;
mod fixtures;
mod frames;
mod graphs;
mod keyed;
mod segments;

/// One parser to fuzz, with the properties that must hold of it.
pub struct Target {
    /// The name by which `fuzz/run.sh` selects the target.
    pub name: &'static str,
    /// Returns valid inputs, from which a search begins.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Panics if the parser is at fault, and otherwise returns whether the parser accepted the
    /// input.
    pub try_input: fn(&[u8]) -> bool,
}

/// Every target. The MQTT target is last, since it runs a whole node.
pub static TARGETS: [Target; 7] = [
    Target { name: "frames", seeds: frames::seeds, try_input: frames::try_input },
    Target { name: "filters", seeds: filters::seeds, try_input: filters::try_input },
    Target { name: "cursors", seeds: cursors::seeds, try_input: cursors::try_input },
    Target { name: "segments", seeds: segments::seeds, try_input: segments::try_input },
    Target { name: "keyed", seeds: keyed::seeds, try_input: keyed::try_input },
    Target { name: "graphs", seeds: graphs::seeds, try_input: graphs::try_input },
    Target {
        name: "mqtt",
        seeds: Vec::new,
        try_input: |script| tidings_sim::play_packets(script) > 0,
    },
];

#[cfg(test)]
mod tests {
    use super::*;

    /// MQTT is left out, since the simulator has its own such test.
    #[test]
    fn each_parser_accepts_its_seeds_and_is_not_upset_by_changes_to_them() {
        for Target { name, seeds, try_input } in &TARGETS[..6] {
            let seeds = seeds();
            let mut refused = 0;
            assert!(seeds.iter().all(|seed| try_input(seed)), "{name}");
            for seed in 0..2000 {
                let mut random = fastrand::Rng::with_seed(seed);
                let mut input = random.choice(&seeds).unwrap().clone();
                for _ in 0..random.usize(1..4) {
                    let offset = random.usize(..input.len());
                    input[offset] = random.u8(..);
                }
                let tried = std::panic::catch_unwind(|| try_input(&input));
                refused += usize::from(!tried.unwrap_or_else(|_| panic!("{name}, seed {seed}")));
            }
            assert!((1..2000).contains(&refused), "{name} refused {refused}");
        }
    }
}
