//! `tidings bench`: the flags of the workloads in `tidings-bench` that need no peer.

mod runner;

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{ValueEnum, value_parser};
use tidings_bench::local_cluster::Testbed;
use tidings_bench::workloads::{
    Case, Disruption, GraphsPart, GraphsPlan, KeyedPlan, OperatorProgram,
};
use tidings_client::{Context, Reliability};

use self::runner::Runner;
use crate::config::values;
use crate::failure::{Failure, Outcome};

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

#[derive(clap::Subcommand)]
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
    /// Kill nodes at random under mixed QoS, and follow one node's memory, open files and disk
    Soak {
        #[arg(long, value_name = "DURATION", default_value = "20m", value_parser = values::duration)]
        duration: Duration,
    },
    /// Kill and freeze one, most or all nodes under every kind of client, and audit what each got
    Chaos {
        #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = values::duration)]
        duration: Duration,
        #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u8).range(1..=9))]
        nodes: u8,
        /// Decides the schedule of faults [default: a random one]
        #[arg(long, value_name = "N")]
        seed: Option<u32>,
        /// Instead of faults, upgrade to this tidings binary node by node, roll back, upgrade again and finalize
        #[arg(long, value_name = "PROGRAM", conflicts_with = "seed")]
        upgrade_to: Option<PathBuf>,
    },
    /// Run clients that ask much of a broker, each beside a bystander that must not notice
    Neighbours {
        /// Run only this case
        #[arg(long, value_name = "NAME")]
        case: Option<Case>,
        /// How long each case lasts
        #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = values::duration)]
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
        /// Make each its topic's current value, so that the brokers must index every topic
        #[arg(long)]
        retain: bool,
    },
    /// Load times, memory, gets, restarts and the lateness of schedules, with many keys, ids and schedules stored
    Keyed {
        /// How many keys, and as many ids and pending schedules
        #[arg(long, value_name = "N", default_value_t = 1_000_000)]
        count: u64,
        /// How many further schedules fire each second
        #[arg(long, value_name = "N", default_value_t = 5000)]
        rate: u32,
        /// For how long they fire
        #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = values::duration)]
        duration: Duration,
        /// Run with a tenth of the count first, and print how time and memory grow
        #[arg(long)]
        tenfold: bool,
    },
    /// Kill agents, keep a million keys, outgrow an agent, and compare ways to replicate operators
    Graphs {
        /// Run only this part; may be repeated
        #[arg(long, value_name = "NAME")]
        part: Vec<GraphsPart>,
        /// Run each part for a few seconds, and audit it without judging its figures
        #[arg(long)]
        quick: bool,
        /// How many times an agent is killed [default: 10]
        #[arg(long, value_name = "N")]
        kills: Option<u32>,
        /// How many keys are compared with a thousand [default: 1,000,000]
        #[arg(long, value_name = "N")]
        keys: Option<u64>,
        /// How many peaks the replicas are compared over, at about two minutes each [default: 2]
        #[arg(long, value_name = "N")]
        peaks: Option<u32>,
    },
    /// The program that the workloads' stages run. It counts each key's inputs
    #[command(hide = true)]
    Operator {
        /// Instead, sleep this long for each line, and then repeat it
        #[arg(long, value_name = "DURATION", value_parser = values::duration)]
        sleep: Option<Duration>,
    },
}

impl Bench {
    /// How many worker threads the workload's clients need. `None` means that the main thread is
    /// enough.
    pub fn worker_threads(&self) -> Option<usize> {
        match self.workload {
            Some(Workload::Crowd { .. }) => {
                std::thread::available_parallelism().ok().map(usize::from)
            }
            _ => None,
        }
    }

    /// Whether this is a stage's program, whose standard input nothing else may read.
    pub fn is_operator(&self) -> bool {
        matches!(self.workload, Some(Workload::Operator { .. }))
    }

    pub async fn run(self, context: Option<PathBuf>) -> Outcome {
        if !(8..=tidings_protocol::Limits::CEILING.payload_bytes as u64).contains(&self.size.0) {
            return Err(Failure::invalid(
                "--size is from 8 bytes, which number the sample, to 32 MiB",
            ));
        }
        let workload =
            self.workload.unwrap_or(Workload::Throughput { samples: None, reliability: None });
        let testbed = Testbed::of_current_exe(self.dir.clone())?;
        let runner = Runner { size: self.size.0 as usize, testbed, json: self.json };
        match (workload, context) {
            (Workload::Operator { sleep }, _) => {
                Ok(sleep.map_or(OperatorProgram::Count, OperatorProgram::Sleep).run()?)
            }
            (Workload::Throughput { samples, reliability }, Some(file)) if self.dir.is_none() => {
                runner.throughput(&Context::from_file(file)?, samples, reliability).await
            }
            (_, Some(_)) => {
                Err(Failure::invalid("--context goes only with throughput, and without --dir"))
            }
            (Workload::Throughput { samples, reliability }, None) => {
                runner
                    .throughput(&runner.testbed.start_three().await?.context, samples, reliability)
                    .await
            }
            (Workload::Failover { rounds }, None) => runner.failover(rounds).await,
            (Workload::Crowd { clients }, None) => runner.crowd(clients.into()).await,
            (Workload::Idle { clients }, None) => runner.idle(clients.into()).await,
            (Workload::Endurance { duration }, None) => runner.endurance(duration).await,
            (Workload::Soak { duration }, None) => runner.soak(duration).await,
            (Workload::Chaos { duration, nodes, seed, upgrade_to }, None) => {
                let seed = seed.unwrap_or_else(|| tidings_auth::random() as u32);
                let disruption =
                    upgrade_to.map_or(Disruption::Faults { seed }, Disruption::Upgrade);
                runner.chaos(nodes, duration, disruption).await
            }
            (Workload::Neighbours { case, duration }, None) => {
                runner.neighbours(case, duration).await
            }
            (Workload::Latency, None) => runner.latency().await,
            (Workload::Backlog { behind }, None) => runner.backlog(behind).await,
            (Workload::Filters { filters, samples }, None) => {
                runner.filters(filters, samples).await
            }
            (Workload::History { samples, retain }, None) => runner.history(samples, retain).await,
            (Workload::Keyed { count, rate, duration, tenfold }, None) => {
                let plan = KeyedPlan { count, payload_bytes: runner.size, rate, duration };
                runner.keyed(plan, tenfold).await
            }
            (Workload::Graphs { part, quick, kills, keys, peaks }, None) => {
                let usual = GraphsPlan::new(runner.size, quick);
                let plan = GraphsPlan {
                    kills: kills.unwrap_or(usual.kills),
                    keys: keys.unwrap_or(usual.keys),
                    peaks: peaks.unwrap_or(usual.peaks),
                    ..usual
                };
                let parts = if part.is_empty() { GraphsPart::value_variants() } else { &part };
                runner.graphs(&plan, parts).await
            }
        }
    }
}
