//! Runs each workload of `tidings bench`, prints what it measured, and then checks that.

use std::time::Duration;

use bytesize::ByteSize;
use clap::ValueEnum;
use serde_json::json;
use tidings_bench::local_cluster::Testbed;
use tidings_bench::measure::Usage;
use tidings_bench::workloads::{
    Backlog, Case, Chaos, Disruption, Endurance, FailoverTrial, FaultKind, Filters, FlowAudit,
    GapSummary, Graphs, GraphsPart, GraphsPlan, Growth, History, Idle, Keyed, KeyedPlan, Latency,
    Load, MassFailover, Neighbours, PriorActivity, Soak, Throughput, UpgradeStep,
};
use tidings_client::{Context, Order, Reliability, TransportChoice};
use tidings_transport::transport_from_environment;

use crate::failure::{Failure, Outcome};
use crate::output::{note, print, print_json, print_table};

/// Without `--samples`, a throughput run publishes this many bytes, but `RUN_SAMPLES` samples at
/// most.
const RUN_BYTES: u64 = 512 << 20;
const RUN_SAMPLES: u64 = 3_000_000;

/// The flags that all workloads share. Each method is the subcommand of the same name.
pub struct Runner {
    /// The size of each payload, in bytes.
    pub size: usize,
    pub testbed: Testbed,
    pub json: bool,
}

impl Runner {
    /// Kills nodes at random under mixed QoS, and prints one node's use of memory, files and disk over
    /// time, with the audit of what each subscriber got.
    pub async fn soak(&self, duration: Duration) -> Outcome {
        note(format_args!(
            "killing nodes under mixed QoS for {}",
            humantime::format_duration(duration)
        ));
        let run = Soak::measure(&self.testbed, duration, self.size).await?;
        let audit =
            |one: &FlowAudit| [one.subscriber.into(), one.flow.clone(), one.findings.to_string()];
        let usage = |(peak, tenth): (&Usage, u32)| {
            let [memory, disk] =
                [peak.memory_bytes, peak.disk_bytes].map(|bytes| ByteSize(bytes).to_string());
            [tenth.to_string(), memory, peak.open_files.to_string(), disk]
        };
        if self.json {
            print_json(&run)?;
        } else {
            print_table(["SUBSCRIBER", "FLOW", "AUDIT"], run.audits.iter().map(audit))?;
            print(format_args!(
                "\nThere were {} kills. In each tenth of the run, n1 took at most:",
                run.kills
            ))?;
            print_table(
                ["TENTH", "MEMORY", "OPEN FILES", "DISK"],
                run.usage.iter().zip(1..).map(usage),
            )?;
        }
        Ok(run.check()?)
    }

    /// Kills and freezes nodes, or upgrades them, and audits what each kind of client got.
    pub async fn chaos(&self, nodes: u8, duration: Duration, disruption: Disruption) -> Outcome {
        let span = humantime::format_duration(duration);
        match &disruption {
            Disruption::Faults { seed } => note(format_args!(
                "killing and freezing a cluster of {nodes} for {span}, with seed {seed}"
            )),
            Disruption::Upgrade(program) => note(format_args!(
                "upgrading a cluster of {nodes} to {}, back, and again, over {span}",
                program.display()
            )),
        }
        let run = Chaos::measure(&self.testbed, nodes, duration, self.size, &disruption).await?;
        if self.json {
            print_json(&run)?;
        } else {
            print_table(Chaos::COLUMNS, run.rows())?;
            print("")?;
            print_table(Chaos::KEYED_COLUMNS, run.keyed_rows())?;
            print("")?;
            match disruption {
                Disruption::Faults { .. } => print(&run.faults)?,
                Disruption::Upgrade(_) => {
                    print_table(UpgradeStep::COLUMNS, run.steps.iter().map(UpgradeStep::row))?
                }
            }
        }
        Ok(run.check()?)
    }

    /// Measures how much a demanding client disturbs an ordinary one, in every case or `only` one.
    pub async fn neighbours(&self, only: Option<Case>, duration: Duration) -> Outcome {
        let mut runs = Vec::new();
        for &case in only.as_ref().map_or(Case::value_variants(), std::slice::from_ref) {
            if matches!(case, Case::SilentHandshakes)
                && transport_from_environment() == Ok(Some(TransportChoice::Tcp))
            {
                let problem =
                    format!("{} is about QUIC, and TIDINGS_TRANSPORT is tcp", case.name());
                if only.is_some() {
                    return Err(Failure::invalid(problem));
                }
                note(format_args!("{problem}, so that case is left out"));
                continue;
            }
            note(format_args!("running {}", case.name()));
            let run = Neighbours::measure(&self.testbed, case, duration).await;
            runs.push(run.map_err(|error| Failure::from(error).at(case.name()))?);
        }
        if self.json {
            print_json(&json!({ "cases": runs }))?;
        } else {
            print_table(Neighbours::COLUMNS, runs.iter().map(Neighbours::row))?;
        }
        for run in &runs {
            run.check()?;
        }
        Ok(())
    }

    /// Measures the rate from one publisher to one subscriber, at exactly-once and then best-effort, or
    /// `only` at one reliability.
    pub async fn throughput(
        &self,
        context: &Context,
        samples: Option<u64>,
        only: Option<Reliability>,
    ) -> Outcome {
        let samples = samples.unwrap_or(RUN_SAMPLES.min(RUN_BYTES / self.size as u64));
        let mut runs = Vec::new();
        let reliabilities = match only {
            Some(reliability) => vec![reliability],
            None => vec![Reliability::ExactlyOnce, Reliability::BestEffort],
        };
        for reliability in reliabilities {
            note(format_args!("publishing {samples} {reliability} samples of {} bytes", self.size));
            runs.push(
                Throughput::measure(context, &Load::new(samples, self.size, reliability)).await?,
            );
        }
        let row = |run: &Throughput| {
            let figures = [run.published_per_second, run.delivered_per_second, run.findings.lost];
            let [published, delivered, lost] = figures.map(|figure| figure.to_string());
            [run.reliability.to_string(), published, delivered, lost]
        };
        if self.json {
            print_json(&json!({ "runs": runs }))?;
        } else {
            print_table(
                ["RELIABILITY", "PUBLISHED/S", "DELIVERED/S", "DROPPED"],
                runs.iter().map(row),
            )?;
        }
        for run in &runs {
            run.check()?;
        }
        Ok(())
    }

    /// Kills, freezes and drains each node `rounds` times, and prints how long deliveries paused.
    pub async fn failover(&self, rounds: u32) -> Outcome {
        let mut cluster = self.testbed.start_three().await?;
        let mut trials = Vec::new();
        let kinds = [FaultKind::Kill, FaultKind::Freeze, FaultKind::Drain];
        for kind in (0..rounds).flat_map(|_| kinds) {
            for node in 0..cluster.nodes.len() {
                let trial = FailoverTrial::run(&mut cluster, node, kind, self.size).await?;
                let role = if trial.led_coordinator { ", the coordinator's leader" } else { "" };
                note(format_args!(
                    "{kind:?} {}{role}: a gap of {} ms; {}",
                    trial.node, trial.gap_ms, trial.findings
                ));
                trials.push(trial);
            }
        }
        let gaps = kinds.map(|kind| GapSummary::of(kind, &trials));
        let row = |GapSummary { fault, trials, median_ms, worst_ms }: &GapSummary| {
            [
                format!("{fault:?}"),
                trials.to_string(),
                format!("{median_ms} ms"),
                format!("{worst_ms} ms"),
            ]
        };
        if self.json {
            print_json(&json!({ "gaps": gaps, "trials": trials }))?;
        } else {
            print_table(["FAULT", "TRIALS", "MEDIAN GAP", "WORST GAP"], gaps.iter().map(row))?;
        }
        for trial in &trials {
            trial.findings.check()?;
        }
        Ok(())
    }

    /// Kills a broker that has `clients` subscribers, and prints how long they took to resume elsewhere.
    pub async fn crowd(&self, clients: usize) -> Outcome {
        note(format_args!("connecting {clients} subscribers to one broker"));
        let run = MassFailover::measure(&mut self.testbed.start_three().await?, clients).await?;
        let MassFailover {
            median_ms, worst_ms, clients_after, false_failovers, moved_again, ..
        } = &run;
        if self.json {
            print_json(&run)?;
        } else {
            print(format_args!(
                "half had resumed after {median_ms} ms and all after {worst_ms} ms; the survivors have {clients_after:?}; false failovers: {false_failovers}; clients that moved again: {moved_again}"
            ))?;
        }
        Ok(())
    }

    /// Measures the memory of an idle MQTT connection: a bare one, a subscribed one and a persistent one.
    pub async fn idle(&self, clients: usize) -> Outcome {
        let mut runs = Vec::new();
        for activity in
            [PriorActivity::Connected, PriorActivity::Subscribed, PriorActivity::Persistent]
        {
            note(format_args!("making {clients} connections"));
            runs.push(Idle::measure(&self.testbed, clients, activity).await?);
        }
        let row =
            |run: &Idle| [format!("{:?}", run.activity), ByteSize(run.bytes_each).to_string()];
        if self.json {
            print_json(&json!({ "runs": runs }))?;
        } else {
            print_table(["CLIENTS", "MEMORY EACH"], runs.iter().map(row))?;
        }
        Ok(())
    }

    /// Publishes at full speed with no fault, and counts the failovers that the load alone caused.
    pub async fn endurance(&self, duration: Duration) -> Outcome {
        note(format_args!(
            "publishing as fast as possible for {}",
            humantime::format_duration(duration)
        ));
        let run = Endurance::measure(&self.testbed, duration, self.size).await?;
        let Endurance { seconds, delivered, false_failovers } = run;
        if self.json {
            print_json(&run)?;
        } else {
            print(format_args!(
                "{delivered} samples in {seconds} s; false failovers: {false_failovers}"
            ))?;
        }
        Ok(())
    }

    /// Measures latency under publisher order and total order, and that of urgent samples without and with
    /// a flood of others.
    pub async fn latency(&self) -> Outcome {
        let mut cluster = self.testbed.start_three().await?;
        let size = self.size;
        let mut cases = Vec::new();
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
        if self.json {
            print_json(&json!({ "cases": cases }))?;
        } else {
            print_table(["CASE", "MEDIAN", "P99"], cases.iter().map(row))?;
        }
        Ok(())
    }

    /// Compares the delivery rate and the broker's memory with 100 filters and with `max_filters`.
    pub async fn filters(&self, max_filters: u64, samples: u64) -> Outcome {
        let mut runs = Vec::new();
        for filters in [100, max_filters] {
            note(format_args!("publishing {samples} samples to {filters} filters"));
            runs.push(
                Filters::measure(
                    &mut self.testbed.start_three().await?,
                    filters,
                    samples,
                    self.size,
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
        if self.json {
            print_json(&json!({ "runs": runs }))?;
        } else {
            print_table(["FILTERS", "DELIVERED/S", "BROKER'S MEMORY"], runs.iter().map(row))?;
        }
        Ok(())
    }

    /// Stores `samples` over a tenth as many topics, as retained values if `retain`, and measures replay,
    /// seeking and a restart.
    pub async fn history(&self, samples: u64, retain: bool) -> Outcome {
        let load = Load {
            topics: samples / 10,
            retain,
            ..Load::new(samples, self.size, Reliability::ExactlyOnce)
        };
        note(format_args!(
            "storing {samples} samples of {} bytes over {} topics",
            self.size, load.topics
        ));
        let run = History::measure(&mut self.testbed.start_three().await?, &load).await?;
        if self.json {
            print_json(&run)?;
        } else {
            print_table(["MEASURE", "RESULT"], run.rows())?;
        }
        Ok(run.findings.check()?)
    }

    /// Stores very many keys, ids and schedules, and judges memory, restarts and the lateness of schedules.
    /// With `tenfold`, a run of a tenth the size comes first, and the two are compared.
    pub async fn keyed(&self, plan: KeyedPlan, tenfold: bool) -> Outcome {
        plan.validate()?;
        let tenth = tenfold.then_some(KeyedPlan { count: plan.count / 10, ..plan });
        let mut runs = Vec::new();
        for plan in tenth.into_iter().chain([plan]) {
            let run = Keyed::measure(&self.testbed, &plan, |step| note(step)).await?;
            if !self.json {
                if !runs.is_empty() {
                    print("")?;
                }
                print_table(Keyed::COLUMNS, run.rows())?;
                print("")?;
                print_table(Keyed::MEMORY_COLUMNS, run.memory_rows())?;
            }
            runs.push(run);
        }
        let growth = match &runs[..] {
            [smaller, larger] => larger.growth_from(smaller),
            _ => Vec::new(),
        };
        if self.json {
            print_json(&json!({ "runs": runs, "growth": growth }))?;
        } else if tenfold {
            print("")?;
            print_table(Growth::COLUMNS, growth.iter().map(Growth::row))?;
        }
        for run in &runs {
            run.check()?;
        }
        Ok(())
    }

    /// Measures keyed stages, agents and graphs, and judges each part by its targets.
    pub async fn graphs(&self, plan: &GraphsPlan, parts: &[GraphsPart]) -> Outcome {
        let run = Graphs::measure(&self.testbed, plan, parts, |step| note(step)).await?;
        if self.json {
            print_json(&run)?;
        } else {
            print_table(Graphs::COLUMNS, run.rows())?;
            if let Some(rows) = run.replica_rows() {
                print("")?;
                print_table(Graphs::REPLICA_COLUMNS, rows)?;
            }
        }
        Ok(run.check()?)
    }

    /// Lets a subscriber fall `behind` by that many bytes, and measures the nodes' peak memory and the rate
    /// at which it catches up.
    pub async fn backlog(&self, behind: ByteSize) -> Outcome {
        if behind.0 < self.size as u64 {
            return Err(Failure::invalid("--behind must be at least the size of one sample"));
        }
        let mut cluster = self.testbed.start_three().await?;
        note(format_args!("publishing {behind} past a subscriber that takes nothing"));
        let run = Backlog::measure(&mut cluster, behind.0, self.size).await?;
        let peak = ByteSize(run.peak_node_bytes);
        let rate = run.replayed_per_second;
        if self.json {
            print_json(&run)?;
        } else {
            print(format_args!("no node passed {peak}; caught up at {rate}/s; {}", run.findings))?;
        }
        Ok(run.findings.check()?)
    }
}
