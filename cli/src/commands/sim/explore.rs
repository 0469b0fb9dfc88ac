//! `tidings sim explore`: runs random scenarios on every core, and shrinks the first that fails.

use std::sync::atomic::{AtomicU64, Ordering};

use indicatif::ProgressBar;
use serde_json::json;
use tidings_sim::explore::{self, try_seed};

use crate::failure::{Failure, Outcome};
use crate::output::{note, print, print_json};

/// Run random topologies, workloads and faults, and check every guarantee in each
#[derive(clap::Args)]
pub struct Explore {
    /// How many seeds to try
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..1 << 62))]
    seeds: u64,
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(..1 << 62))]
    first_seed: u64,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Explore {
    /// Tries the seeds. If one fails, prints its violations and a smaller scenario that still fails.
    pub fn run(self) -> Outcome {
        let Some(failure) = self.first_failure()? else {
            if self.json {
                print_json(
                    &json!({ "passed": true, "seeds": self.seeds, "first_seed": self.first_seed }),
                )?;
            } else {
                print(format_args!("{} seeds passed, from {}", self.seeds, self.first_seed))?;
            }
            return Ok(());
        };
        let seed = failure.seed;
        let replay = format!("tidings sim explore --seeds 1 --first-seed {seed}");
        for violation in &failure.violations {
            note(violation);
        }
        let shrunken = failure.shrink();
        if self.json {
            let violations = &failure.violations;
            let scenario = shrunken.to_toml();
            print_json(&json!({
                "passed": false,
                "seed": seed,
                "violations": violations,
                "replay": replay,
                "scenario": scenario,
            }))?;
        } else {
            note(format_args!(
                "it still fails with {} of its {} faults:",
                shrunken.faults.len(),
                explore::draw(seed).faults.len()
            ));
            for fault in &shrunken.faults {
                note(format_args!(
                    "  from {:?} to {:?}: {fault}",
                    fault.at.0,
                    fault.ends(&shrunken)
                ));
            }
            print(format_args!(
                "# tidings sim run THIS-FILE --seed {seed}\n{}",
                shrunken.to_toml()
            ))?;
        }
        Err(Failure::failed(format!("seed {seed} failed; to replay it, run: {replay}")))
    }

    /// The failure with the lowest seed, however the threads happen to be scheduled.
    fn first_failure(&self) -> Outcome<Option<explore::Failure>> {
        let next = AtomicU64::new(self.first_seed);
        let end = AtomicU64::new(self.first_seed + self.seeds);
        let progress = ProgressBar::new(self.seeds);
        // Each thread takes the next seed. A failure lowers `end`, so only lower seeds are still tried.
        let work = || loop {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            if seed >= end.load(Ordering::Relaxed) {
                return None;
            }
            progress.inc(1);
            if let Err(failure) = try_seed(seed) {
                end.fetch_min(failure.seed, Ordering::Relaxed);
                return Some(failure);
            }
        };
        let threads = std::thread::available_parallelism()?.get();
        let first = std::thread::scope(|scope| {
            let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
            let failures = workers
                .into_iter()
                .filter_map(|worker| worker.join().expect("a run catches its panics"));
            failures.min_by_key(|failure| failure.seed)
        });
        progress.finish_and_clear();
        Ok(first)
    }
}
