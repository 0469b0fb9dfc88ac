//! Internal to Tidings: what must hold of each parser, whatever its input.

mod cursors;
mod filters;
mod frames;
mod segments;

use std::path::{Path, PathBuf};

pub struct Target {
    pub name: &'static str,
    /// Sound inputs, from which a search begins.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Panics if the parser is at fault, and otherwise says whether it accepted the input.
    pub try_input: fn(&[u8]) -> bool,
}

pub static TARGETS: [Target; 5] = [
    Target { name: "frames", seeds: frames::seeds, try_input: frames::try_input },
    Target { name: "filters", seeds: filters::seeds, try_input: filters::try_input },
    Target { name: "cursors", seeds: cursors::seeds, try_input: cursors::try_input },
    Target { name: "segments", seeds: segments::seeds, try_input: segments::try_input },
    Target {
        name: "mqtt",
        seeds: Vec::new,
        try_input: |script| tidings_sim::play_packets(script) > 0,
    },
];

fn project_file(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn project_text(path: &str) -> String {
    std::fs::read_to_string(project_file(path)).expect("it is part of the project")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The simulator has its own such test of MQTT.
    #[test]
    fn each_parser_accepts_its_seeds_and_is_not_upset_by_changes_to_them() {
        for Target { name, seeds, try_input } in &TARGETS[..4] {
            let (seeds, mut refused) = (seeds(), 0);
            assert!(seeds.iter().all(|seed| try_input(seed)), "{name}");
            for seed in 0..2000 {
                let mut random = fastrand::Rng::with_seed(seed);
                let mut input = random.choice(&seeds).unwrap().clone();
                for _ in 0..random.usize(1..4) {
                    let place = random.usize(..input.len());
                    input[place] = random.u8(..);
                }
                let tried = std::panic::catch_unwind(|| try_input(&input));
                refused += usize::from(!tried.unwrap_or_else(|_| panic!("{name}, seed {seed}")));
            }
            assert!((1..2000).contains(&refused), "{name} refused {refused}");
        }
    }
}
