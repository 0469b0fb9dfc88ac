//! Compares no replicas, static replicas and load-adaptive ones, on a small graph under peaks.
//!
//! The variants run side by side, each with a node and agents of its own. Their operators sleep, so they
//! compete for their agents' `--cpus` and hardly for the machine.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use futures_util::future::try_join_all;
use serde::Serialize;
use tidings_graph::documents::GraphStatus;

use super::agents::{Agents, PROGRAM};
use super::completeness::CompletenessMeter;
use super::plan::GraphsPlan;
use super::traffic::{INPUT_TOPIC, SinkAudit, Traffic, sink_topic};
use crate::local_cluster::{LocalCluster, Testbed};
use crate::measure::rounded;
use crate::workloads::operator::OperatorProgram;

/// The first is what the others are compared with.
const VARIANTS: [Variant; 5] = [
    Variant::None,
    Variant::Static,
    Variant::Adaptive(0.5),
    Variant::Adaptive(0.6),
    Variant::Adaptive(0.7),
];
const AGENTS: usize = 3;
/// Each operator, and what feeds it. Each gives one output for each input.
const OPERATORS: [(&str, &str); 6] =
    [("a", "feed"), ("b", "a"), ("c", "b"), ("d", "c"), ("e", "b"), ("f", "e")];
/// The operators that have sinks, of the same names.
const SINKS: [&str; 2] = ["d", "f"];
/// An agent can carry three replicas at the peak, and static replication gives each four.
const DECLARED_COST: Duration = Duration::from_millis(40);
/// The rest of the declared cost is for the way to the program and back.
const SLEEP: Duration = Duration::from_millis(37);
const LOW_PER_SECOND: u32 = 4;
const PEAK_PER_SECOND: u32 = 8;
const MAX_SLOWDOWN: f64 = 0.09;

/// The seconds of each phase. Plans allow for the monitor's hold after a peak only if calms last 100 s.
const PHASES: Phases = Phases { warm_up: 15, peak: 25, calm: 100 };
const QUICK_PHASES: Phases = Phases { warm_up: 1, peak: 2, calm: 8 };

#[derive(Clone, Copy)]
struct Phases {
    /// At the low rate, and not measured. A graph starts in the peak's configuration, and leaves it here.
    warm_up: u64,
    peak: u64,
    calm: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Variant {
    None,
    Static,
    /// With this completeness.
    Adaptive(f64),
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::Static => f.write_str("static"),
            Self::Adaptive(completeness) => write!(f, "completeness {completeness}"),
        }
    }
}

/// The result of each variant.
#[derive(Debug, Serialize)]
pub struct Replicas {
    peaks: u32,
    variants: Vec<VariantRun>,
}

#[derive(Debug, Serialize)]
struct VariantRun {
    replicas: String,
    /// How many replicas each agent was given.
    placed: BTreeMap<String, usize>,
    /// The mean of the processors that the agents reported as busy.
    cores: f64,
    /// The outputs of each sink that arrived during the peaks.
    peak_outputs_per_second: f64,
    /// The last two figures, over those with no replicas.
    relative_cost: f64,
    relative_peak_output: f64,
    promised_completeness: Option<f64>,
    /// That of the agents' plan, which aims above the promise.
    planned_completeness: Option<f64>,
    measured_completeness: f64,
    /// How often the configuration in force changed. Each peak should make two.
    switches: u32,
    audits: Vec<SinkAudit>,
}

impl Replicas {
    pub const COLUMNS: [&str; 7] = [
        "REPLICAS",
        "CORES",
        "COST",
        "OUTPUTS/S AT PEAKS",
        "OUTPUT",
        "PROMISED COMPLETENESS",
        "MEASURED",
    ];

    pub async fn measure(
        testbed: &Testbed,
        plan: &GraphsPlan,
        progress: &impl Fn(&str),
    ) -> Result<Self> {
        let phases = if plan.is_quick { QUICK_PHASES } else { PHASES };
        let seconds = phases.warm_up + u64::from(plan.peaks) * (phases.peak + phases.calm);
        progress(&format!("comparing {} ways to replicate, for {seconds} s", VARIANTS.len()));
        let mut clusters = Vec::new();
        for _ in VARIANTS {
            clusters.push(testbed.start_uniform(1, "").await?);
        }
        // All graphs are started before any is measured.
        let mut graphs = Vec::new();
        for (variant, cluster) in VARIANTS.into_iter().zip(&clusters) {
            let (program, file) = (OperatorProgram::Sleep(SLEEP), graph_file(variant, phases));
            let agents = Agents::run_graph(cluster, AGENTS, program, &file).await;
            graphs.push((variant, cluster, agents.context(variant)?));
        }
        let runs = graphs.iter_mut().map(async |(variant, cluster, agents)| {
            VariantRun::measure(*variant, cluster, agents, phases, plan).await.context(*variant)
        });
        let mut variants = try_join_all(runs).await?;
        let (cores, outputs) = (variants[0].cores, variants[0].peak_outputs_per_second);
        for run in &mut variants {
            run.relative_cost = rounded(run.cores / cores);
            run.relative_peak_output = rounded(run.peak_outputs_per_second / outputs);
        }
        Ok(Self { peaks: plan.peaks, variants })
    }

    pub fn missed_targets(&self) -> Vec<String> {
        let mut missed = Vec::new();
        for run in &self.variants {
            let Some(promise) = run.promised_completeness else { continue };
            if run.measured_completeness < promise {
                let measured = run.measured_completeness;
                missed.push(format!("a completeness of {promise} was measured as {measured}"));
            }
            if run.relative_peak_output < 1.0 - MAX_SLOWDOWN {
                missed.push(format!(
                    "with a completeness of {promise}, the output at peaks was {} of that with no \
                     replicas, not {} at least",
                    run.relative_peak_output,
                    1.0 - MAX_SLOWDOWN
                ));
            }
        }
        missed
    }

    pub fn rows(&self) -> Vec<[String; 7]> {
        let percent = |share: f64| format!("{:.0}%", 100.0 * share);
        let row = |run: &VariantRun| {
            [
                run.replicas.clone(),
                format!("{:.2}", run.cores),
                percent(run.relative_cost),
                format!("{:.2}", run.peak_outputs_per_second),
                percent(run.relative_peak_output),
                run.promised_completeness.map_or("-".into(), |promise| promise.to_string()),
                format!("{:.3}", run.measured_completeness),
            ]
        };
        self.variants.iter().map(row).collect()
    }

    pub fn audits(&self) -> impl Iterator<Item = &SinkAudit> {
        self.variants.iter().flat_map(|run| &run.audits)
    }
}

impl VariantRun {
    /// The relative figures are 1 until the caller has compared the variants.
    async fn measure(
        variant: Variant,
        cluster: &LocalCluster,
        agents: &mut Agents<'_>,
        phases: Phases,
        plan: &GraphsPlan,
    ) -> Result<Self> {
        let traffic = Traffic::connect(cluster, &SINKS, None, plan.payload_bytes).await?;
        let send = |rate, seconds| traffic.send_steadily(rate, Duration::from_secs(seconds));
        let cycles = async {
            let mut peaks: Vec<Range<Instant>> = Vec::new();
            for _ in 0..plan.peaks {
                let began = Instant::now();
                send(PEAK_PER_SECOND, phases.peak).await?;
                peaks.push(began..Instant::now());
                send(LOW_PER_SECOND, phases.calm).await?;
            }
            Ok(peaks)
        };
        let mut seen = Observations::default();
        let work = async {
            agents.observe_during(send(LOW_PER_SECOND, phases.warm_up), |_| {}).await?;
            agents.observe_during(cycles, |status| seen.add(status)).await
        };
        let (peaks, audits) = traffic.audit_during(work).await?;

        let outputs = SINKS.iter().flat_map(|sink| traffic.arrivals(sink));
        let at_peaks = outputs.filter(|(_, at)| peaks.iter().any(|peak| peak.contains(at))).count();
        let peak_time: Duration = peaks.iter().map(|peak| peak.end - peak.start).sum();
        let (_, status) = seen.latest.context("the graph had no status")?;
        let mut placed = BTreeMap::new();
        for copy in status.operators.iter().flat_map(|operator| &operator.copies) {
            *placed.entry(copy.agent.clone()).or_default() += 1;
        }
        Ok(Self {
            replicas: variant.to_string(),
            placed,
            cores: rounded(seen.core_seconds / seen.seconds),
            peak_outputs_per_second: rounded(
                at_peaks as f64 / SINKS.len() as f64 / peak_time.as_secs_f64(),
            ),
            relative_cost: 1.0,
            relative_peak_output: 1.0,
            promised_completeness: status.promised_completeness,
            planned_completeness: status.completeness.map(rounded),
            measured_completeness: rounded(seen.meter.completeness()),
            switches: seen.switches,
            audits,
        })
    }
}

/// Sums over the statuses of one graph.
#[derive(Default)]
struct Observations {
    latest: Option<(Instant, GraphStatus)>,
    seconds: f64,
    core_seconds: f64,
    switches: u32,
    meter: CompletenessMeter,
}

impl Observations {
    fn add(&mut self, status: &GraphStatus) {
        self.meter.observe(status);
        let now = Instant::now();
        if let Some((then, last)) = self.latest.replace((now, status.clone())) {
            let seconds = (now - then).as_secs_f64();
            self.seconds += seconds;
            self.core_seconds += seconds * last.operators.iter().map(|it| it.cores).sum::<f64>();
            self.switches += u32::from(last.configuration != status.configuration);
        }
    }
}

/// `graph apply` refuses static replicas that do not fit at the peak. So that variant's file declares only
/// the low rate, as if its author had not foreseen the peaks. It gets the same inputs as the others.
fn graph_file(variant: Variant, Phases { peak, calm, .. }: Phases) -> String {
    let mut file = String::new();
    if let Variant::Adaptive(completeness) = variant {
        file += &format!("completeness = {completeness}\n");
    }
    let [calm_share, peak_share] = [calm, peak].map(|part| part as f64 / (calm + peak) as f64);
    let rates = match variant {
        Variant::Static => LOW_PER_SECOND.to_string(),
        _ => format!(
            "[{{ per-second = {LOW_PER_SECOND}, share = {calm_share} }}, \
             {{ per-second = {PEAK_PER_SECOND}, share = {peak_share} }}]"
        ),
    };
    file += &format!("[source.feed]\ntopics = '{INPUT_TOPIC}'\nrates = {rates}\n");
    let replicas = if variant == Variant::None { 1 } else { 2 };
    for (name, from) in OPERATORS {
        file += &format!(
            "[operator.{name}]\nuse = '{PROGRAM}'\nin = '{from}'\ncost = '{DECLARED_COST:?}'\n\
             selectivity = 1.0\nreplicas = {replicas}\n"
        );
    }
    for name in SINKS {
        file += &format!("[sink.{name}]\nin = '{name}'\ntopic = '{}'\n", sink_topic(name));
    }
    file
}
