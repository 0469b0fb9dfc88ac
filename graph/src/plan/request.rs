//! What the planner is given: a graph, the hosts, what runs already, and a limit on its work.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Graph, Operator};

/// The hosts of a graph's operators: by operator, for each replica, the host of each partition.
///
/// So `placement["sum"][1][3]` runs partition 3 of the second replica of `sum`. No host has partitions
/// of two replicas of one operator.
pub type Placement = BTreeMap<String, Vec<Vec<String>>>;

/// The [`PlanRequest::switching_share`] of a running graph. After a peak, the monitor and the agents
/// take about 5 s to switch replicas on, so this covers calm spells of 100 s and more.
pub const SWITCHING_SHARE: f64 = 0.05;

/// A machine that can run operators.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    /// The name of the host's agent.
    pub name: String,
    /// The cores that all graphs together may use.
    pub cpus: f64,
    /// The cores that other graphs use at their peaks.
    pub load: f64,
    /// The host's zone. All hosts without one count as one zone.
    pub zone: Option<String>,
    /// The labels that operators may ask for.
    pub labels: BTreeMap<String, String>,
    /// The graph's operators, by their names in the graph, that the host's folder does not define.
    pub cannot_run: BTreeSet<String>,
}

impl Host {
    /// An idle host that can run every operator that asks for no label.
    pub fn new(name: impl Into<String>, cpus: f64) -> Self {
        Self { name: name.into(), cpus, ..Self::default() }
    }

    /// `count` idle hosts, named from `host-1` on.
    pub fn alike(count: usize, cpus: f64) -> Vec<Self> {
        (1..=count).map(|number| Self::new(format!("host-{number}"), cpus)).collect()
    }

    /// The cores that other graphs leave.
    pub fn free_cpus(&self) -> f64 {
        (self.cpus - self.load).max(0.0)
    }

    pub(super) fn has_labels_of(&self, operator: &Operator) -> bool {
        operator.labels.iter().all(|(key, value)| self.labels.get(key) == Some(value))
    }

    pub(super) fn can_run(&self, operator: &Operator) -> bool {
        self.has_labels_of(operator) && !self.cannot_run.contains(&operator.name)
    }
}

/// How long the planner may search, in steps of a few nanoseconds. It stops sooner once it has proven
/// its plan to be the best, and it always finishes its greedy start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkLimit(pub u64);

impl WorkLimit {
    /// Some tens of milliseconds, for planning again after a host has died.
    pub const QUICK: Self = Self(20_000_000);
    /// About half a second, for admitting a graph.
    pub const NORMAL: Self = Self(500_000_000);
    /// About five seconds.
    pub const THOROUGH: Self = Self(5_000_000_000);
}

/// One question to the planner.
#[derive(Clone, Copy, Debug)]
pub struct PlanRequest<'a> {
    /// The graph. A missing cost or rate counts as 0, and a missing selectivity as 1, so fill in what
    /// has been measured.
    pub graph: &'a Graph,
    /// The live hosts, whose names differ.
    pub hosts: &'a [Host],
    /// Where the graph runs now. It stays there as far as that fits. Dead hosts may be named.
    pub running: Option<&'a Placement>,
    /// The share of the time, below 1, for which the wrong configuration may be in force. The planner
    /// aims so far above the graph's completeness that it holds even if nothing goes on in that time.
    /// If that cannot be had, there is a plan only if the operators whose replicas are always on make
    /// up the difference.
    pub switching_share: f64,
    /// When the search ends.
    pub work_limit: WorkLimit,
}

impl<'a> PlanRequest<'a> {
    /// A request with nothing running, no allowance for switching, and the normal limit.
    pub fn new(graph: &'a Graph, hosts: &'a [Host]) -> Self {
        Self { graph, hosts, running: None, switching_share: 0.0, work_limit: WorkLimit::NORMAL }
    }
}
