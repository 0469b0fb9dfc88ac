//! The command line of `tidings-bench`: picks rows, runs both sides of each in turn, and prints
//! them.
//!
//! A *row* is one workload in the results table. Its two *sides* are Tidings and what Tidings is compared
//! with, usually a *peer*: NATS or Mosquitto.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Parser;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use super::measurement::Measurement;
use super::report::{self, Results, three_figures};
use super::rows::{self, Row};
use super::workloads::{machine_limits, stages};
use crate::measure::Distribution;

/// A run that takes longer than this is taken to have lost a sample.
const RUN_TIMEOUT: Duration = Duration::from_secs(120);

/// Measure Tidings beside NATS and Mosquitto, on loopback and in TMPDIR
#[derive(Parser)]
pub struct Comparison {
    /// Just these rows, such as `publish`, `stages` or `limits`. A wrong name lists them [default: all]
    rows: Vec<String>,
    /// How often each side runs. The median counts
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// Run only Tidings, as for a profiler
    #[arg(long, conflicts_with = "plot")]
    alone: bool,
    /// Also draw peers.svg and scaling.svg in this folder
    #[arg(long, value_name = "DIR")]
    plot: Option<PathBuf>,
    #[arg(long, hide = true)]
    work_since: Option<u64>,
}

impl Comparison {
    /// Runs the comparison and prints its results. SIGINT, SIGTERM and SIGHUP stop it with its servers.
    pub async fn run_until_signalled(self) -> Result<()> {
        // The scaling workload starts this same program as its stage's worker.
        if let Some(since) = self.work_since {
            return stages::work(since);
        }
        let open_files = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files })?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut hangup = signal(SignalKind::hangup())?;
        // Dropping the run stops its servers.
        tokio::select! {
            outcome = self.run() => outcome,
            _ = tokio::signal::ctrl_c() => bail!("interrupted"),
            _ = terminate.recv() => bail!("terminated"),
            _ = hangup.recv() => bail!("hung up"),
        }
    }

    /// Whether the command line selects the row with this key.
    fn wants(&self, key: &str) -> bool {
        self.rows.is_empty() || self.rows.iter().any(|wanted| wanted == key)
    }

    /// Runs the rows and other workloads that the command line selects, prints their results, and draws any
    /// plots.
    async fn run(&self) -> Result<()> {
        let rows = Vec::from_iter(rows::beside_peers().into_iter().chain(rows::tenfold()));
        let keys =
            Vec::from_iter(rows.iter().map(|row| row.key).chain(["stages", "scaling", "limits"]));
        if let Some(wrong) = self.rows.iter().find(|key| !keys.contains(&key.as_str())) {
            bail!("there is no row {wrong:?}; the rows are {}", keys.join(", "));
        }
        if !self.alone {
            print_peer_versions()?;
        }
        println!("\n{}", report::HEADER);
        let mut all = Vec::new();
        for row in rows.into_iter().filter(|row| self.wants(row.key)) {
            let results = self.compare(row).await?;
            println!("{}", report::line(&results));
            all.push(results);
        }
        if self.wants("limits") {
            print_machine_limits().await?;
        }
        // The plot shows only the rows that have a peer on their other side.
        all.retain(|(row, _)| rows::tenfold().iter().all(|own| own.key != row.key));
        if let Some(dir) = &self.plot
            && !all.is_empty()
        {
            report::plot(&all, &dir.join("peers.svg"))?;
        }
        if self.wants("stages") {
            tokio::time::timeout(RUN_TIMEOUT * self.rounds.into(), self.print_stages())
                .await
                .context("an output never came")??;
        }
        if self.wants("scaling") {
            self.print_scaling().await?;
        }
        Ok(())
    }

    /// Runs the workload in which a stage adds workers to keep its SLA, and prints each breach.
    async fn print_scaling(&self) -> Result<()> {
        let scaling_run = tokio::time::timeout(RUN_TIMEOUT, stages::scaling())
            .await
            .context("an output never came")??;
        println!(
            "\nA worker was killed at {} s, and the last latency was {} s.",
            scaling_run.killed_at,
            three_figures(scaling_run.last().latency)
        );
        for breach in scaling_run.breaches() {
            println!(
                "Over the SLA at {} s, for {} s, and {} s at worst.",
                three_figures(breach.began),
                three_figures(breach.lasted),
                three_figures(breach.worst_latency)
            );
        }
        if let Some(dir) = &self.plot {
            report::plot_scaling(&scaling_run, &dir.join("scaling.svg"))?;
        }
        Ok(())
    }

    /// Runs the stage workloads once in each round, and prints the median and range of each figure.
    async fn print_stages(&self) -> Result<()> {
        let mut rounds = Vec::new();
        for _ in 0..self.rounds {
            // In the order of `measures` below.
            let mut figures =
                vec![stages::takeover(Signal::KILL).await?, stages::takeover(Signal::STOP).await?];
            figures.extend(stages::fallback("exit 1").await?);
            figures.extend(stages::fallback("sleep 60").await?);
            figures.push(stages::pass_through().await?);
            rounds.push(figures);
        }
        let stalled = format!(
            "gap when the program stalls, with a timeout of {:?}, ms",
            stages::STALL_TIMEOUT
        );
        let measures = [
            "gap when the active copy is killed, ms",
            "gap when it is frozen, ms",
            "gap when the program crashes, ms",
            "its return once it has recovered, ms",
            &stalled,
            "its return once it has recovered, ms",
            "samples a second through `cat`",
        ];
        println!("\n| Stages | Median | Range |\n| --- | --- | --- |");
        for (index, measure) in measures.into_iter().enumerate() {
            let values = Distribution::of(rounds.iter().map(|figures| figures[index]))
                .expect("there was a round");
            let [median, least, most] =
                [values.interpolated_median(), values.percentile(0), values.max()]
                    .map(three_figures);
            println!("| {measure} | {median} | {least} to {most} |");
        }
        Ok(())
    }

    /// Runs both sides of a row. The sides take turns, each with new servers, so that a slow spell
    /// of the machine falls on both.
    async fn compare(&self, row: Row) -> Result<Results> {
        let mut runs = [Vec::new(), Vec::new()];
        let sides = if self.alone { 1 } else { 2 };
        for _ in 0..self.rounds {
            for (side, name) in ["Tidings", row.against].into_iter().enumerate().take(sides) {
                let run = tokio::time::timeout(RUN_TIMEOUT, row.sides[side]())
                    .await
                    .context("a sample never came")
                    .flatten();
                let run = run.with_context(|| format!("{}: {name}", row.key))?;
                eprintln!("{}: {name}: {}{}", row.key, three_figures(run.value), row.unit);
                runs[side].push(run);
            }
        }
        Ok((row, runs.map(|runs| Measurement::median(&runs))))
    }
}

/// Prints the first line of each peer's version text. Fails if a peer is not installed.
fn print_peer_versions() -> Result<()> {
    for (program, flag) in [("nats-server", "--version"), ("mosquitto", "-h")] {
        let output = Command::new(program)
            .arg(flag)
            .output()
            .with_context(|| format!("{program} must be on PATH"))?;
        println!("{}", String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or(program));
    }
    Ok(())
}

/// Prints how fast the disk syncs and QUIC sends with no broker in the way, to put the other figures in
/// scale.
async fn print_machine_limits() -> Result<()> {
    let small_ms = machine_limits::append_and_sync(4 << 10, 1000)?;
    println!("\nAppend 4 KiB and sync: {} ms", three_figures(small_ms));
    let large_ms = machine_limits::append_and_sync(4 << 20, 200)?;
    println!("Append 4 MiB and sync: {} MB/s", three_figures(f64::from(4 << 20) / 1e3 / large_ms));
    println!("One QUIC stream: {} MB/s", three_figures(machine_limits::quic().await?));
    Ok(())
}
