//! What runs say about failover, in figures and as a page.

mod failover;
mod page;
mod plots;
mod traffic;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use bytesize::ByteSize;
use serde::Serialize;

use self::failover::Spans;
pub use self::page::page;
pub use self::plots::sweep_plot;
pub use self::traffic::LinkTraffic;
use crate::Run;
use crate::check::{Rule, Violation};
use crate::history::{Fate, Purpose};
use crate::scenario::{Scenario, Span};
use crate::timeline::{Happening, Traffic};

/// Milliseconds, by nearest rank.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Percentiles {
    pub count: usize,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub max: f64,
}

impl Percentiles {
    pub const COLUMNS: [&str; 6] = ["Milliseconds", "p50", "p90", "p99", "Worst", "Count"];

    fn of(mut spans: Vec<Duration>) -> Option<Self> {
        spans.sort_unstable();
        let rank =
            |percent: usize| spans.get((spans.len() * percent).div_ceil(100).checked_sub(1)?);
        let at = |percent| rank(percent).map(|span| (span.as_secs_f64() * 1e5).round() / 100.0);
        Some(Self { count: spans.len(), p50: at(50)?, p90: at(90)?, p99: at(99)?, max: at(100)? })
    }
}

/// Gathers the runs of one scenario, keeping only the one that is drawn.
#[derive(Default)]
pub struct Tally {
    summary: Summary,
    spans: Spans,
    latencies: Vec<Duration>,
    heartbeat_rates: Option<f64>,
    traffic: Traffic,
    trace: Option<DefaultHasher>,
    /// The first that broke a rule, or else the first.
    shown: Option<Run>,
}

/// The figures of all runs of one scenario. A live run cannot measure those that are optional.
#[derive(Debug, Default, Serialize)]
pub struct Summary {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variant: Option<String>,
    pub passed: bool,
    pub seed: u64,
    pub runs: u64,
    pub published: u64,
    pub acknowledged: u64,
    pub not_stored: u64,
    pub unknown: u64,
    pub delivered: u64,
    pub latency_ms: Option<Percentiles>,
    pub failover_ms: Option<Percentiles>,
    pub failovers_not_measured: u64,
    pub detection_ms: Option<Percentiles>,
    pub election_ms: Option<Percentiles>,
    pub resume_ms: Option<Percentiles>,
    pub reconnect_ms: Option<Percentiles>,
    pub false_suspicions: Option<u64>,
    pub heartbeats_per_node_per_second: Option<f64>,
    pub control_bytes_per_node_per_second: Option<u64>,
    pub link_bytes_per_second: Vec<LinkTraffic>,
    pub fed_samples: u64,
    /// When the publishing ended, in the last run.
    pub clients_per_node: Vec<u32>,
    pub trace_hash: Option<String>,
    pub violations: Vec<Violation>,
}

/// One scenario or variant, and what came of it.
pub struct Study {
    pub scenario: Scenario,
    pub summary: Summary,
    pub shown: Run,
}

impl Tally {
    pub fn add(&mut self, run: Run, scenario: &Scenario) {
        let (summary, history) = (&mut self.summary, &run.history);
        if summary.runs == 0 {
            summary.seed = run.seed;
        }
        summary.runs += 1;
        summary.fed_samples += run.timeline.fed_samples;
        summary.clients_per_node.clone_from(&run.timeline.clients);
        summary.published += history.published.len() as u64;
        summary.acknowledged +=
            history.published.iter().filter(|s| matches!(s.fate, Fate::Stored(_))).count() as u64;
        let count = |fate| history.published.iter().filter(|s| s.fate == fate).count() as u64;
        summary.not_stored += count(Fate::NotStored);
        summary.unknown += count(Fate::Unknown) + count(Fate::Pending);
        let before = self.latencies.len();
        self.latencies.extend(latencies(&run).map(|(_, latency)| latency));
        summary.delivered += (self.latencies.len() - before) as u64;
        self.spans.add(&run, scenario);
        if let Some(hash) = run.trace_hash {
            hash.hash(self.trace.get_or_insert_default());
            let is_false = |(_, what): &&(Duration, Happening)| {
                matches!(what, Happening::Suspected { is_false: true, .. })
            };
            *summary.false_suspicions.get_or_insert(0) +=
                run.timeline.happenings.iter().filter(is_false).count() as u64;
        }
        run.timeline
            .heartbeat_rate
            .inspect(|rate| *self.heartbeat_rates.get_or_insert(0.0) += rate);
        for (&link, bytes) in &run.timeline.traffic {
            self.traffic
                .entry(link)
                .or_default()
                .iter_mut()
                .zip(bytes)
                .for_each(|(total, more)| *total += more);
        }
        let is_first_failure = summary.violations.is_empty() && !run.violations.is_empty();
        let seeded = |v: &Violation| Violation {
            rule: v.rule,
            detail: format!("seed {}: {}", run.seed, v.detail),
        };
        summary.violations.extend(run.violations.iter().map(seeded));
        if self.shown.is_none() || is_first_failure {
            self.shown = Some(run);
        }
    }

    /// There must have been a run.
    pub fn finish(self, scenario: Scenario, variant: Option<String>) -> Study {
        let Spans { failover, detection, election, resume, reconnect, unmeasured } = self.spans;
        let runs = self.summary.runs as f64;
        let links = LinkTraffic::all(&self.traffic, &scenario, runs);
        let mut summary = Summary {
            variant,
            control_bytes_per_node_per_second: links
                .iter()
                .map(|link| link.control)
                .reduce(|sum, more| sum + more)
                .map(|sum| sum / scenario.nodes as u64),
            link_bytes_per_second: links,
            latency_ms: Percentiles::of(self.latencies),
            failover_ms: Percentiles::of(failover),
            failovers_not_measured: unmeasured,
            detection_ms: Percentiles::of(detection),
            election_ms: Percentiles::of(election),
            resume_ms: Percentiles::of(resume),
            reconnect_ms: Percentiles::of(reconnect),
            heartbeats_per_node_per_second: self
                .heartbeat_rates
                .map(|sum| (10.0 * sum / runs).round() / 10.0),
            trace_hash: self.trace.map(|trace| format!("{:016x}", trace.finish())),
            ..self.summary
        };
        summary.check_expectations(&scenario);
        summary.passed = summary.violations.is_empty();
        Study { scenario, summary, shown: self.shown.expect("there was a run") }
    }
}

impl Summary {
    fn check_expectations(&mut self, scenario: &Scenario) {
        let (expect, millis) = (scenario.expect, |span: Span| span.0.as_secs_f64() * 1e3);
        let bounds = [
            (
                "the median failover in ms",
                expect.failover_median.map(millis),
                self.failover_ms.map(|ms| ms.p50),
            ),
            (
                "the worst failover in ms",
                expect.failover_worst.map(millis),
                self.failover_ms.map(|ms| ms.max),
            ),
            (
                "the count of false suspicions",
                expect.false_suspicions.map(|n| n as f64),
                self.false_suspicions.map(|n| n as f64),
            ),
        ];
        for (what, most, found) in bounds {
            let detail = match (most, found) {
                (Some(most), Some(found)) if found > most => {
                    format!("{what} is {found}, above {most}")
                }
                (Some(_), None) => format!("{what} could not be measured"),
                _ => continue,
            };
            self.violations.push(Violation { rule: Rule::Expectation, detail });
        }
    }

    /// A row for each timing that was measured.
    pub fn timing_rows(&self) -> impl Iterator<Item = [String; 6]> {
        let all = [
            ("failover", self.failover_ms),
            ("· detection", self.detection_ms),
            ("· election", self.election_ms),
            ("· resume", self.resume_ms),
            ("reconnection", self.reconnect_ms),
            ("latency", self.latency_ms),
        ];
        all.into_iter().filter_map(|(name, figures)| {
            let Percentiles { count, p50, p90, p99, max } = figures?;
            let [p50, p90, p99, max] = [p50, p90, p99, max].map(|ms| format!("{ms:.1}"));
            Some([name.to_owned(), p50, p90, p99, max, count.to_string()])
        })
    }

    /// The counts, as a sentence.
    pub fn counts(&self) -> String {
        let Self { published, acknowledged, delivered, runs, seed, .. } = self;
        let mut text = format!(
            "Runs: {runs}, from seed {seed}. Published {published}, acknowledged {acknowledged}, delivered {delivered}."
        );
        if self.not_stored + self.unknown > 0 {
            text +=
                &format!(" Not stored: {}. Outcome unknown: {}.", self.not_stored, self.unknown);
        }
        if self.failovers_not_measured > 0 {
            text +=
                &format!(" Failovers that could not be measured: {}.", self.failovers_not_measured);
        }
        if let (Some(wrong), Some(rate)) =
            (self.false_suspicions, self.heartbeats_per_node_per_second)
        {
            text +=
                &format!(" False suspicions: {wrong}. Heartbeats from each node: {rate} a second.");
        }
        if let Some((control, busiest)) = self
            .control_bytes_per_node_per_second
            .zip(self.link_bytes_per_second.iter().map(LinkTraffic::total).max())
        {
            text += &format!(
                " Control traffic from each: {}/s. The busiest link: {}/s.",
                ByteSize(control),
                ByteSize(busiest)
            );
        }
        text
    }

    pub const SWEEP_COLUMNS: [&str; 7] = [
        "Variant",
        "Failover p50 ms",
        "p99 ms",
        "Reconnection p50 ms",
        "p99 ms",
        "Heartbeats/s",
        "False suspicions",
    ];

    /// Its row in the table of a sweep.
    pub fn sweep_row(&self) -> [String; 7] {
        let (failover, reconnect) = (self.failover_ms, self.reconnect_ms);
        let show = |figure: Option<f64>| figure.map_or("-".into(), |figure| format!("{figure:.1}"));
        [
            self.variant.clone().unwrap_or_default(),
            show(failover.map(|ms| ms.p50)),
            show(failover.map(|ms| ms.p99)),
            show(reconnect.map(|ms| ms.p50)),
            show(reconnect.map(|ms| ms.p99)),
            show(self.heartbeats_per_node_per_second),
            self.false_suspicions.map_or("-".into(), |count| count.to_string()),
        ]
    }
}

/// When each sample reached one of the scenario's subscribers, and how long after its publish call.
fn latencies(run: &Run) -> impl Iterator<Item = (Duration, Duration)> {
    let subscribers = run
        .history
        .readings
        .iter()
        .filter(|reading| matches!(reading.purpose, Purpose::Subscriber));
    let deliveries = subscribers.flat_map(|reading| &reading.deliveries);
    deliveries.filter_map(|delivery| {
        Some((delivery.at, delivery.at - run.history.published[delivery.id?].at))
    })
}
