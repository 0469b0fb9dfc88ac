//! Internal to Tidings: runs it and its peers in turn on the same work. `bench/run.sh` builds and starts this.

mod measure;
mod report;
mod rows;
mod servers;
mod systems;
mod work;

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::measure::Measurement;
use crate::report::{Results, round};
use crate::rows::Row;
use crate::work::limits;

/// A run that takes longer has lost a sample.
const PATIENCE: Duration = Duration::from_secs(120);

/// Measure Tidings beside NATS and Mosquitto, on loopback and in TMPDIR
#[derive(Parser)]
struct Arguments {
    /// Just these rows, or `limits` for those of the machine [default: all]
    rows: Vec<String>,
    /// How often each side runs. The median counts
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Run only Tidings, as for a profiler
    #[arg(long, conflicts_with = "plot")]
    alone: bool,
    /// Also draw the ratios, in SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> Result<()> {
    let (arguments, files) = (Arguments::parse(), getrlimit(Resource::Nofile));
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    // Dropping the run ends its servers.
    tokio::select! {
        outcome = arguments.run() => outcome,
        _ = tokio::signal::ctrl_c() => bail!("interrupted"),
    }
}

impl Arguments {
    fn wants(&self, key: &str) -> bool {
        self.rows.is_empty() || self.rows.iter().any(|wanted| wanted == key)
    }

    async fn run(&self) -> Result<()> {
        let rows = Vec::from_iter(rows::beside_peers().into_iter().chain(rows::tenfold()));
        let keys = Vec::from_iter(rows.iter().map(|row| row.key).chain(["limits"]));
        ensure!(
            self.rows.iter().all(|key| keys.contains(&key.as_str())),
            "the rows are {}",
            keys.join(", ")
        );
        for (program, flag) in
            [("nats-server", "--version"), ("mosquitto", "-h")].into_iter().filter(|_| !self.alone)
        {
            let said = Command::new(program)
                .arg(flag)
                .output()
                .with_context(|| format!("{program} must be on PATH"))?;
            println!("{}", String::from_utf8_lossy(&said.stdout).lines().next().unwrap_or(program));
        }
        println!("\n{}", report::HEADER);
        let mut all = Vec::new();
        for row in rows.into_iter().filter(|row| self.wants(row.key)) {
            let results = self.compare(row).await?;
            println!("{}", report::line(&results));
            all.push(results);
        }
        if self.wants("limits") {
            println!(
                "\nAppend 4 KiB and sync: {} ms",
                round(limits::append_and_sync(4 << 10, 1000)?)
            );
            println!(
                "Append 4 MiB and sync: {} MB/s",
                round(f64::from(4 << 20) / 1e3 / limits::append_and_sync(4 << 20, 200)?)
            );
            println!("One QUIC stream: {} MB/s", round(limits::quic().await?));
        }
        self.plot.iter().try_for_each(|file| report::plot(&all, file))
    }

    /// The sides take turns, each with new servers, so that a slow spell of the machine falls on both.
    async fn compare(&self, row: Row) -> Result<Results> {
        let mut runs = [Vec::new(), Vec::new()];
        for _ in 0..self.rounds {
            for (side, name) in ["Tidings", row.against]
                .into_iter()
                .enumerate()
                .take(if self.alone { 1 } else { 2 })
            {
                let run = tokio::time::timeout(PATIENCE, row.sides[side]())
                    .await
                    .context("a sample never came")
                    .flatten();
                let run = run.with_context(|| format!("{}: {name}", row.key))?;
                eprintln!("{}: {name}: {}{}", row.key, round(run.value), row.unit);
                runs[side].push(run);
            }
        }
        Ok((row, runs.map(|runs| Measurement::median(&runs))))
    }
}
