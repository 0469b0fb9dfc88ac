//! The guarantees, as tests on a [`History`]. They see only what clients saw, and use none of the
//! broker's logic, not even its pattern matching.

mod completeness;
mod progress;
mod soundness;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::Serialize;
use tidings_client::{Reliability, Stamp};

use crate::history::{Fate, History, Published};
use crate::scenario::{Kind, Scenario, Subscriber};

/// The promise that was broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    Lost,
    /// Delivered though unpublished, unmatched, reported as not stored, or from before the request.
    Unwanted,
    Expired,
    Repeated,
    OutOfOrder,
    /// A sample has two stamps, or a stamp two samples.
    Stamp,
    /// A sample was passed over without a count.
    SilentSkip,
    Cursor,
    ExecutionTimestamp,
    ReplicasDiffer,
    Stalled,
    /// A node panicked or stopped of its own accord.
    Crashed,
    Expectation,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Violation {
    pub rule: Rule,
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", serde_json::json!(self.rule).as_str().unwrap_or_default(), self.detail)
    }
}

/// The first breach of each rule.
#[derive(Debug, Default)]
struct Findings(BTreeMap<Rule, String>);

impl Findings {
    fn require(&mut self, holds: bool, rule: Rule, detail: impl FnOnce() -> String) {
        if !holds {
            self.0.entry(rule).or_insert_with(detail);
        }
    }
}

/// A history, with what follows from it.
struct Evidence<'a> {
    history: &'a History,
    /// By id, the stamp of each sample that was acknowledged or that anyone received.
    stamps: Vec<Option<Stamp>>,
    /// How far a client's idea of cluster time may be off.
    clock_error: Duration,
    /// With no fault, even best-effort samples are delivered or accounted for.
    is_calm: bool,
}

impl<'a> Evidence<'a> {
    fn new(history: &'a History, scenario: &Scenario) -> Self {
        let acknowledged = |sample: &Published| match sample.fate {
            Fate::Stored(stamp) => Some(stamp),
            _ => None,
        };
        let mut stamps: Vec<_> = history.published.iter().map(acknowledged).collect();
        for delivery in history.readings.iter().flat_map(|reading| &reading.deliveries) {
            delivery.id.inspect(|&id| stamps[id] = stamps[id].or(delivery.stamp));
        }
        let network = scenario.network;
        let paths = scenario.links.iter().map(|link| {
            (link.delay.unwrap_or(network.delay), link.jitter.unwrap_or(network.jitter))
        });
        let slowest = paths
            .chain([(network.delay, network.jitter)])
            .map(|(delay, jitter)| delay.0 + jitter.0)
            .max();
        let slowing =
            scenario.faults.iter().filter(|fault| matches!(fault.kind, Kind::Delay | Kind::Jitter));
        let one_way = slowest.unwrap_or_default()
            + slowing.filter_map(|fault| Some(fault.by?.0)).sum::<Duration>();
        Self {
            history,
            stamps,
            is_calm: scenario.faults.is_empty(),
            clock_error: Duration::from_millis(100) + 4 * one_way,
        }
    }

    /// Whether the sample could have expired by then.
    fn may_have_expired(&self, sample: &Published, at: Duration) -> bool {
        sample.lifespan.is_some_and(|lifespan| sample.at + lifespan <= at + self.clock_error)
    }
}

/// Judges a run. If `cut_short` says why it did not finish, only what was delivered is judged.
pub fn check(
    history: &History,
    scenario: &Scenario,
    cut_short: Option<Violation>,
) -> Vec<Violation> {
    let (evidence, mut findings) = (Evidence::new(history, scenario), Findings::default());
    soundness::check(&evidence, &mut findings);
    if let Some(Violation { rule, detail }) = cut_short {
        findings.0.insert(rule, detail);
    } else {
        completeness::check(&evidence, &mut findings);
        progress::check(history, scenario, &mut findings);
    }
    findings.0.into_iter().map(|(rule, detail)| Violation { rule, detail }).collect()
}

/// Whether a run still has something to wait for: a subscriber that lacks a sample or a count.
pub fn is_incomplete(history: &History, scenario: &Scenario) -> bool {
    let mut findings = Findings::default();
    completeness::check(&Evidence::new(history, scenario), &mut findings);
    !findings.0.is_empty()
}

/// Samples with the same key must arrive in the order published.
fn flow_of(sample: &Published) -> (usize, Reliability, u8) {
    (sample.publisher, sample.reliability, sample.priority.level())
}

fn is_wanted(wants: &Subscriber, sample: &Published) -> bool {
    let hides = |pattern: &str| sample.topic.starts_with('$') && pattern.starts_with(['+', '#']);
    wants.percent.is_none_or(|percent| sample.value < percent)
        && wants
            .patterns
            .iter()
            .any(|pattern| !hides(pattern) && matches(pattern, Some(&sample.topic)))
}

/// `topic` is `None` once it has no levels left.
fn matches(pattern: &str, topic: Option<&str>) -> bool {
    fn split(text: &str) -> (&str, Option<&str>) {
        text.split_once('/').map_or((text, None), |(first, rest)| (first, Some(rest)))
    }
    match (split(pattern), topic.map(split)) {
        (("#", _), _) => true,
        ((wanted, more), Some((level, rest))) if wanted == "+" || wanted == level => {
            more.map_or(rest.is_none(), |more| matches(more, rest))
        }
        _ => false,
    }
}
