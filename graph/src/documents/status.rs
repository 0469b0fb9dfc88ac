//! A graph's status, as `graph show`, `graph list` and the dashboard give it.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::report::{Role, Totals};

/// All that is known of one graph. Counts are the live agents', since each began or the graph was reset.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GraphStatus {
    /// The graph's name.
    pub name: String,
    /// How the graph stands.
    pub state: GraphState,
    /// Whether every replica has joined as the spec now has it, and every partition has a holder.
    pub is_running: bool,
    /// When the graph was last applied or reset, in RFC 3339.
    pub applied: String,
    /// The completeness that the file asks for.
    pub promised_completeness: Option<f64>,
    /// The completeness of the plan.
    pub completeness: Option<f64>,
    /// The expected processor time of the plan, in cores.
    pub planned_cores: Option<f64>,
    /// The configuration in force.
    pub configuration: Option<ConfigurationStatus>,
    /// The sources, in the order of the file.
    pub sources: Vec<SourceStatus>,
    /// The operators. Each comes after all those that feed it.
    pub operators: Vec<OperatorStatus>,
    /// The sinks, in the order of the file.
    pub sinks: Vec<SinkStatus>,
    /// The edges into the operators, and then those into the sinks.
    pub edges: Vec<EdgeStatus>,
    /// The removed operators that are finishing their inputs.
    pub retiring: Vec<String>,
    /// The live agents, whether or not they run any of this graph.
    pub agents: Vec<AgentStatus>,
    /// What is wrong or awaited, as sentences for the user.
    pub problems: Vec<String>,
}

/// How a graph stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GraphState {
    /// Copies are joining, and nothing is known to be wrong.
    #[default]
    Starting,
    /// All runs as planned.
    Running,
    /// Something is short or has failed. The problems say what.
    Degraded,
    /// A change or a reset is under way.
    Changing,
    /// The graph's stages are being deleted.
    Deleting,
    /// The graph's spec cannot be read.
    Invalid,
}

impl fmt::Display for GraphState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Degraded => "degraded",
            Self::Changing => "changing",
            Self::Deleting => "deleting",
            Self::Invalid => "invalid",
        })
    }
}

/// The input configuration in force.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ConfigurationStatus {
    /// Its index in the plan, from 0 for the lowest rates.
    pub index: usize,
    /// How many configurations the plan has.
    pub count: usize,
    /// Its samples per second, by source.
    pub rates: BTreeMap<String, f64>,
}

/// One source.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SourceStatus {
    /// The source's name.
    pub name: String,
    /// The patterns that it reads.
    pub topics: Vec<String>,
    /// Samples per second: as the rate monitor counts them, or else on its busiest edge.
    pub rate: f64,
}

/// One operator, with the sums of its copies.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OperatorStatus {
    /// The operator's name.
    pub name: String,
    /// The definition that it uses. `None` for the built-in pass-through.
    pub uses: Option<String>,
    /// The name of its stage.
    pub stage: String,
    /// Its priority, from its sinks.
    pub priority: u8,
    /// How many replicas the file asks for.
    pub replicas: u32,
    /// How many partitions it has.
    pub partitions: u32,
    /// Whether every partition has a holder that runs the operator as the spec now has it.
    pub is_running: bool,
    /// One copy for each agent that has any part of the operator, by replica.
    pub copies: Vec<CopyStatus>,
    /// The seconds of processor time for each input, as the file has it.
    pub declared_cost: Option<f64>,
    /// The same as measured. `None` before the first input.
    pub measured_cost: Option<f64>,
    /// The outputs for each input, as the file has it.
    pub declared_selectivity: Option<f64>,
    /// The same as measured. `None` before the first input.
    pub measured_selectivity: Option<f64>,
    /// Inputs per second.
    pub input_rate: f64,
    /// Outputs per second.
    pub output_rate: f64,
    /// The processors in use, with those of hot replicas.
    pub cores: f64,
    /// The age of the oldest input that is not done. `None` while no copy holds any partition.
    pub lag_seconds: Option<f64>,
    /// How many inputs wait for a worker.
    pub queued: usize,
    /// What has become of the inputs.
    #[serde(flatten)]
    pub totals: Totals,
}

/// One agent's part of an operator.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CopyStatus {
    /// The agent's name.
    pub agent: String,
    /// The replica that the copy belongs to, from 0. `None` while it only hands its work over.
    pub replica: Option<usize>,
    /// Whether the plan has the replica switched on in the configuration in force.
    pub is_on: bool,
    /// The busiest of the copy's roles.
    pub role: Role,
    /// The copy's role for each of its partitions.
    pub partitions: BTreeMap<u32, Role>,
    /// How many workers run.
    pub workers: usize,
    /// The processors in use.
    pub cores: f64,
    /// Why the copy does not run.
    pub error: Option<String>,
    /// The stage's latest message for its operator.
    pub last_message: Option<String>,
}

/// One sink.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SinkStatus {
    /// The sink's name, which a source or an operator may have too.
    pub name: String,
    /// The topic, which may hold `{field}`.
    pub topic: String,
    /// The priority of its samples.
    pub priority: u8,
    /// Samples per second.
    pub rate: f64,
    /// How many samples it has had.
    pub count: u64,
}

/// One edge.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EdgeStatus {
    /// The name of a source or an operator.
    pub from: String,
    /// The name of an operator or a sink.
    pub to: String,
    /// Whether `to` names a sink.
    pub is_to_sink: bool,
    /// The samples per second that are taken from the edge.
    pub rate: f64,
    /// How many have been taken.
    pub count: u64,
    /// The lag of the operator at the edge's end. `None` for a sink, and while that does not run.
    pub lag_seconds: Option<f64>,
    /// How many samples have missed the edge's deadline.
    pub expired: u64,
    /// What the queue at the edge's end has shed. The edges into one operator share this count.
    pub shed: u64,
    /// What has come after its window had closed. The edges into one operator share this count.
    pub late: u64,
}

/// One live agent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AgentStatus {
    /// The agent's name.
    pub name: String,
    /// The name of its machine.
    pub host: String,
    /// The processors that it offers.
    pub cpus: f64,
    /// The processors that this graph is using there.
    pub cores: f64,
    /// Its zone.
    pub zone: Option<String>,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// Whether it is the one that places operators.
    pub is_controller: bool,
    /// Whether it is handing its work over.
    pub is_leaving: bool,
}
