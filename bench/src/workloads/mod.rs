//! The workloads that need only Tidings. Each subcommand of `tidings bench` runs one of them.
//!
//! A workload is a result type with a function that runs it, usually `measure`. It prints nothing, and its
//! serialized fields are the command's `--json` output. Where a result has a `check`, the caller prints the
//! result first and checks it afterwards, so that a failed run still shows its figures.

mod backlog;
mod chaos;
mod endurance;
mod failover;
mod filters;
mod graphs;
mod history;
mod idle;
mod keyed;
mod latency;
mod load;
mod mass_failover;
mod mqtt_socket;
mod neighbours;
mod operator;
mod soak;
mod throughput;

pub use backlog::Backlog;
pub use chaos::{Chaos, Disruption, Faults, UpgradeStep};
pub use endurance::Endurance;
pub use failover::{FailoverTrial, FaultKind, GapSummary};
pub use filters::Filters;
pub use graphs::{Graphs, GraphsPart, GraphsPlan};
pub use history::History;
pub use idle::{Idle, PriorActivity};
pub use keyed::{Growth, Keyed, KeyedPlan};
pub use latency::Latency;
pub use load::Load;
pub use mass_failover::MassFailover;
pub use neighbours::{Case, Neighbours};
pub use operator::OperatorProgram;
pub use soak::{FlowAudit, Soak};
pub use throughput::Throughput;
