//! `tidings bench`

mod backlog;
mod crowd;
mod endurance;
mod failover;
mod filters;
mod history;
mod idle;
mod latency;
mod load;
mod throughput;

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::value_parser;
use serde_json::json;
use tidings_client::{Context, Order, Reliability};

use self::backlog::Backlog;
use self::crowd::Crowd;
use self::endurance::Endurance;
use self::failover::{Blow, Gaps, Trial};
use self::filters::Filters;
use self::history::History;
use self::idle::{Idle, Past};
use self::latency::Latency;
use self::load::Load;
use self::throughput::Throughput;
use crate::failure::{Failure, Outcome};
use crate::local_cluster::LocalCluster;
use crate::terminal::{note, print, print_json, print_table};
use crate::values;

/// Without `--samples`, a throughput run publishes this much, and no more than that many.
const RUN_BYTES: u64 = 512 << 20;
const RUN_SAMPLES: u64 = 3_000_000;

/// Measure speed, failover or memory on a temporary three-node cluster, and audit every sample
#[derive(clap::Args)]
#[command(
    after_help = "With no subcommand it measures throughput. With --context it does so on that \
                        cluster, where its samples then stay."
)]
pub struct Bench {
    #[command(subcommand)]
    workload: Option<Workload>,
    /// The size of each payload, from 8 bytes
    #[arg(long, global = true, default_value = "128B")]
    size: ByteSize,
    /// The folder, and so the disk, that holds the temporary cluster [default: the system's]
    #[arg(long, global = true)]
    dir: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand, Clone, Copy)]
enum Workload {
    /// One publisher to one subscriber, as fast as they go
    Throughput {
        /// How many to publish [default: 3,000,000, or fewer to make 512 MiB]
        #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=1_000_000_000))]
        samples: Option<u64>,
        /// Measure only this [default: exactly-once, then best-effort]
        #[arg(long)]
        reliability: Option<Reliability>,
    },
    /// Kill, freeze and drain each broker under 1,000 samples a second
    Failover {
        /// How many times each broker suffers each fault
        #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
        rounds: u32,
    },
    /// Kill a broker that has very many connections
    Crowd {
        #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u16).range(1..=25_000))]
        clients: u16,
    },
    /// The memory that each idle MQTT connection takes in a single node
    Idle {
        #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u16).range(1..=25_000))]
        clients: u16,
    },
    /// Run at full load, and count the failovers, all of which are false
    Endurance {
        #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = values::duration)]
        duration: Duration,
    },
    /// Publisher against total order at 1,000 samples a second, and priority 9 behind a backlog
    Latency,
    /// The brokers' memory with a subscriber far behind
    Backlog {
        /// How far behind; each node stores this much
        #[arg(long, value_name = "SIZE", default_value = "2GiB")]
        behind: ByteSize,
    },
    /// A hundred distinct filters on one topic against very many, each sample matching one
    Filters {
        #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = value_parser!(u64).range(1..=100_000))]
        filters: u64,
        #[arg(long, value_name = "N", default_value_t = 2_000_000, value_parser = value_parser!(u64).range(1..=20_000_000))]
        samples: u64,
    },
    /// Replay, seeking, last values, a restart and memory, with many samples over many topics stored
    History {
        /// There is a topic for every ten
        #[arg(long, value_name = "N", default_value_t = 10_000_000, value_parser = value_parser!(u64).range(100..=1_000_000_000))]
        samples: u64,
        /// Make each its topic's current value, so that the brokers catalogue them all
        #[arg(long)]
        retain: bool,
    },
}

impl Bench {
    /// How many threads its clients need, if not just the main one.
    pub fn workers(&self) -> Option<usize> {
        let cores = std::thread::available_parallelism().ok().map(usize::from);
        cores.filter(|_| matches!(self.workload, Some(Workload::Crowd { .. })))
    }

    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        if !(8..=tidings_protocol::Limits::CEILING.payload_bytes as u64).contains(&self.size.0) {
            return Err(Failure::invalid(
                "--size is from 8 bytes, which number the sample, to 32 MiB",
            ));
        }
        let workload =
            self.workload.unwrap_or(Workload::Throughput { samples: None, reliability: None });
        match (workload, context) {
            (Workload::Throughput { samples, reliability }, Some(file)) if self.dir.is_none() => {
                self.throughput(&Context::from_file(file)?, samples, reliability).await
            }
            (_, Some(_)) => {
                Err(Failure::invalid("--context goes only with throughput, and without --dir"))
            }
            (Workload::Throughput { samples, reliability }, None) => {
                self.throughput(&self.cluster().await?.context, samples, reliability).await
            }
            (Workload::Failover { rounds }, None) => self.failover(rounds).await,
            (Workload::Crowd { clients }, None) => self.crowd(clients.into()).await,
            (Workload::Idle { clients }, None) => self.idle(clients.into()).await,
            (Workload::Endurance { duration }, None) => self.endurance(duration).await,
            (Workload::Latency, None) => self.latency().await,
            (Workload::Backlog { behind }, None) => self.backlog(behind).await,
            (Workload::Filters { filters, samples }, None) => self.filters(filters, samples).await,
            (Workload::History { samples, retain }, None) => self.history(samples, retain).await,
        }
    }

    async fn cluster(&self) -> Outcome<LocalCluster> {
        LocalCluster::of_three(&self.parent()).await
    }

    fn parent(&self) -> PathBuf {
        self.dir.clone().unwrap_or_else(std::env::temp_dir)
    }

    async fn throughput(
        &self,
        context: &Context,
        samples: Option<u64>,
        only: Option<Reliability>,
    ) -> Outcome {
        let samples = samples.unwrap_or(RUN_SAMPLES.min(RUN_BYTES / self.size.0));
        let mut runs = Vec::new();
        for reliability in
            only.map_or(vec![Reliability::ExactlyOnce, Reliability::BestEffort], |r| vec![r])
        {
            note(format_args!("publishing {samples} {reliability} samples of {}", self.size));
            runs.push(
                Throughput::measure(
                    context,
                    &Load::new(samples, self.size.0 as usize, reliability),
                )
                .await?,
            );
        }
        let row = |run: &Throughput| {
            let figures = [run.published_per_second, run.delivered_per_second, run.findings.lost];
            let [published, delivered, lost] = figures.map(|figure| figure.to_string());
            [run.reliability.to_string(), published, delivered, lost]
        };
        match self.json {
            true => print_json(&json!({ "runs": runs }))?,
            false => print_table(
                ["RELIABILITY", "PUBLISHED/S", "DELIVERED/S", "DROPPED"],
                runs.iter().map(row),
            )?,
        }
        runs.iter().try_for_each(Throughput::check)
    }

    async fn failover(&self, rounds: u32) -> Outcome {
        let (mut cluster, mut trials) = (self.cluster().await?, Vec::new());
        let blows = [Blow::Kill, Blow::Freeze, Blow::Drain];
        for blow in (0..rounds).flat_map(|_| blows) {
            for node in 0..cluster.nodes.len() {
                let trial = Trial::run(&mut cluster, node, blow, self.size.0 as usize).await?;
                let role = if trial.led_coordinator { ", the coordinator's leader" } else { "" };
                note(format_args!(
                    "{blow:?} {}{role}: a gap of {} ms; {}",
                    trial.node, trial.gap_ms, trial.findings
                ));
                trials.push(trial);
            }
        }
        let gaps = blows.map(|blow| Gaps::of(blow, &trials));
        let row = |Gaps { fault, trials, median_ms, worst_ms }: &Gaps| {
            [
                format!("{fault:?}"),
                trials.to_string(),
                format!("{median_ms} ms"),
                format!("{worst_ms} ms"),
            ]
        };
        match self.json {
            true => print_json(&json!({ "gaps": gaps, "trials": trials }))?,
            false => {
                print_table(["FAULT", "TRIALS", "MEDIAN GAP", "WORST GAP"], gaps.iter().map(row))?
            }
        }
        trials.iter().try_for_each(|trial| trial.findings.check())
    }

    async fn crowd(&self, clients: usize) -> Outcome {
        note(format_args!("connecting {clients} subscribers to one broker"));
        let run = Crowd::measure(&mut self.cluster().await?, clients).await?;
        let Crowd { median_ms, worst_ms, clients_after, false_failovers, moved_again, .. } = &run;
        Ok(match self.json {
            true => print_json(&run),
            false => print(format_args!(
                "half had resumed after {median_ms} ms and all after {worst_ms} ms; the survivors have {clients_after:?}; false failovers: {false_failovers}; clients that moved again: {moved_again}"
            )),
        }?)
    }

    async fn idle(&self, clients: usize) -> Outcome {
        let mut runs = Vec::new();
        for past in [Past::Connected, Past::Subscribed, Past::Persistent] {
            note(format_args!("making {clients} connections"));
            runs.push(Idle::measure(&self.parent(), clients, past).await?);
        }
        let row = |run: &Idle| [format!("{:?}", run.past), ByteSize(run.bytes_each).to_string()];
        Ok(match self.json {
            true => print_json(&json!({ "runs": runs })),
            false => print_table(["CLIENTS", "MEMORY EACH"], runs.iter().map(row)),
        }?)
    }

    async fn endurance(&self, duration: Duration) -> Outcome {
        note(format_args!(
            "publishing as fast as possible for {}",
            humantime::format_duration(duration)
        ));
        let run = Endurance::measure(&self.parent(), duration, self.size.0 as usize).await?;
        let Endurance { seconds, delivered, false_failovers } = run;
        Ok(match self.json {
            true => print_json(&run),
            false => print(format_args!(
                "{delivered} samples in {seconds} s; false failovers: {false_failovers}"
            )),
        }?)
    }

    async fn latency(&self) -> Outcome {
        let (mut cluster, size, mut cases) =
            (self.cluster().await?, self.size.0 as usize, Vec::new());
        note("measuring four cases, of about five seconds each");
        for order in [Order::Publisher, Order::Total] {
            cases.push(Latency::under_order(&mut cluster, order, size).await?);
        }
        for floods in [false, true] {
            cases.push(Latency::of_alarms(&mut cluster, floods, size).await?);
        }
        let row = |of: &Latency| {
            [of.case.to_owned(), format!("{} ms", of.median_ms), format!("{} ms", of.p99_ms)]
        };
        Ok(match self.json {
            true => print_json(&json!({ "cases": cases })),
            false => print_table(["CASE", "MEDIAN", "P99"], cases.iter().map(row)),
        }?)
    }

    async fn filters(&self, most: u64, samples: u64) -> Outcome {
        let mut runs = Vec::new();
        for filters in [100, most] {
            note(format_args!("publishing {samples} samples to {filters} filters"));
            runs.push(
                Filters::measure(
                    &mut self.cluster().await?,
                    filters,
                    samples,
                    self.size.0 as usize,
                )
                .await?,
            );
        }
        let row = |run: &Filters| {
            [
                run.filters.to_string(),
                run.delivered_per_second.to_string(),
                ByteSize(run.peak_node_bytes).to_string(),
            ]
        };
        Ok(match self.json {
            true => print_json(&json!({ "runs": runs })),
            false => {
                print_table(["FILTERS", "DELIVERED/S", "BROKER'S MEMORY"], runs.iter().map(row))
            }
        }?)
    }

    async fn history(&self, samples: u64, retain: bool) -> Outcome {
        let load = Load {
            topics: samples / 10,
            retain,
            ..Load::new(samples, self.size.0 as usize, Reliability::ExactlyOnce)
        };
        note(format_args!(
            "storing {samples} samples of {} over {} topics",
            self.size, load.topics
        ));
        let run = History::measure(&mut self.cluster().await?, &load).await?;
        match self.json {
            true => print_json(&run)?,
            false => print_table(["MEASURE", "RESULT"], run.rows())?,
        }
        run.findings.check()
    }

    async fn backlog(&self, behind: ByteSize) -> Outcome {
        let mut cluster = self.cluster().await?;
        note(format_args!("publishing {behind} past a subscriber that takes nothing"));
        let run = Backlog::measure(&mut cluster, behind.0, self.size.0 as usize).await?;
        let (peak, rate) = (ByteSize(run.peak_node_bytes), run.replayed_per_second);
        match self.json {
            true => print_json(&run)?,
            false => print(format_args!(
                "no node passed {peak}; caught up at {rate}/s; {}",
                run.findings
            ))?,
        }
        run.findings.check()
    }
}
