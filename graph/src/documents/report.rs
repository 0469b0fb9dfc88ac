//! What one agent says of its part of one graph.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::deployment::Estimate;

/// The document `status/GRAPH/AGENT`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// The instance in the agent's lease.
    pub instance: String,
    /// The revision of the spec that the agent has acted on.
    pub spec_revision: String,
    /// The operators that the agent runs, or has run since the graph's last reset.
    pub operators: BTreeMap<String, CopyReport>,
    /// The samples per second that arrive at each source, if this agent's rate monitor measures them.
    pub source_rates: BTreeMap<String, f64>,
    /// What keeps this agent, as the controller, from going on with the graph.
    pub problem: Option<String>,
}

/// One agent's copy of one operator.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CopyReport {
    /// Whether the copy is still there. Only the counts remain of one that is not.
    pub is_present: bool,
    /// Whether the copy runs the operator as the spec now has it.
    pub is_current: bool,
    /// What the copy does for each partition that it has joined.
    pub roles: BTreeMap<u32, Role>,
    /// What has become of the inputs.
    pub totals: Totals,
    /// The inputs, by the source or operator that they come from.
    pub inputs: BTreeMap<String, Flow>,
    /// The outputs, by sink.
    pub sinks: BTreeMap<String, Flow>,
    /// Outputs per second, each counted once.
    pub output_rate: f64,
    /// The processors in use, as holder and as hot standby.
    pub cores: f64,
    /// The age of the oldest input that is not done.
    pub lag_seconds: f64,
    /// How many inputs wait for a worker.
    pub queued: usize,
    /// How many inputs the copy has acknowledged, and keeps as keys until they are done.
    pub held: usize,
    /// How many workers run.
    pub workers: usize,
    /// The recent work, from which cost and selectivity follow.
    pub work: Work,
    /// Why the copy does not run.
    pub error: Option<String>,
    /// The stage's latest message for its operator.
    pub last_message: Option<String>,
}

/// What a copy does for a partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// It has not joined the partition's group.
    #[default]
    Absent,
    /// It is joining, or loading the keys.
    Loading,
    /// It stands by, and runs no program.
    Cold,
    /// It stands by, and runs the program.
    Hot,
    /// It holds the partition, and stores its steps.
    Active,
}

/// Counts of what has become of an operator's inputs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    /// The inputs that are done.
    pub inputs: u64,
    /// The outputs, each counted once.
    pub outputs: u64,
    /// The inputs that a full queue has dropped.
    pub shed: u64,
    /// The inputs that came after their windows had closed.
    pub late: u64,
    /// The inputs that took longer than the processing cap.
    pub capped: u64,
    /// The dead letters.
    pub dead_letters: u64,
}

impl Totals {
    /// Adds other counts to these.
    pub fn add(&mut self, other: &Self) {
        self.inputs = self.inputs.saturating_add(other.inputs);
        self.outputs = self.outputs.saturating_add(other.outputs);
        self.shed = self.shed.saturating_add(other.shed);
        self.late = self.late.saturating_add(other.late);
        self.capped = self.capped.saturating_add(other.capped);
        self.dead_letters = self.dead_letters.saturating_add(other.dead_letters);
    }
}

/// The samples on one edge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Flow {
    /// How many there have been.
    pub count: u64,
    /// Samples per second.
    pub rate: f64,
    /// How many have missed the edge's deadline.
    pub expired: u64,
}

impl Flow {
    /// Adds another copy's share of the edge.
    pub fn add(&mut self, other: &Self) {
        self.count = self.count.saturating_add(other.count);
        self.rate += other.rate;
        self.expired = self.expired.saturating_add(other.expired);
    }
}

/// Sums over an operator's recent inputs, in which older ones weigh less.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Work {
    /// The inputs that the program has had.
    pub inputs: f64,
    /// Their outputs.
    pub outputs: f64,
    /// The time that workers have spent on them.
    pub seconds: f64,
}

impl Work {
    /// Adds further work.
    pub fn add(&mut self, other: &Self) {
        self.inputs += other.inputs;
        self.outputs += other.outputs;
        self.seconds += other.seconds;
    }

    /// The cost and the selectivity. `None` before the first input.
    pub fn estimate(&self) -> Option<Estimate> {
        let (cost, selectivity) = (self.seconds / self.inputs, self.outputs / self.inputs);
        let is_sound = [cost, selectivity].iter().all(|it| it.is_finite() && *it >= 0.0);
        (self.inputs >= 1.0 && is_sound).then_some(Estimate { cost, selectivity })
    }
}
