//! Internal to Tidings: runs a program between topics, on the public client library.
//!
//! `program` runs one process and speaks its line protocol. `engine` gives inputs to such processes
//! and keeps them running. `keyed` has the logic of keys, windows, timers and queues, with no I/O.
//! [`run_live`] feeds the engine from a standby group and commits its steps, and [`run_offline`]
//! runs it without a cluster.

#![expect(clippy::disallowed_methods, reason = "it times real processes, and is no core")]

mod agent;
mod cpu_gate;
mod engine;
mod fields;
mod graph_test;
mod keyed;
mod live;
mod measurements;
mod offline;
mod operator_plan;
mod operators;
mod outcome;
mod plan;
mod policies;
mod program;
mod reaper;
mod routing;
mod samples;
mod template;
mod time;

pub use agent::{
    AgentOptions, Applied, apply_graph, assist_controller, delete_graph, read_documents,
    reset_graph, run_agent,
};
pub use cpu_gate::CpuGate;
pub use graph_test::GraphTest;
pub use live::{
    Assignment, Control, Measurements, PartitionMeasurements, Role, Source, StageGroups,
    run_controlled, run_live,
};
pub use measurements::{Counts, Load};
pub use offline::run_offline;
pub use operator_plan::operator_plan;
pub use operators::{Repository, load_graph};
pub use plan::{Log, MAX_PARTITIONS, Plan, Protocol};
pub use policies::{
    Consistency, Destination, InputEdge, ProcessingCap, Queue, QueueOrder, TimeWindow, Upstream,
    WhenFull,
};
pub use samples::{Details, Input, Output, OutputKind, PROGRESS_ATTRIBUTE};
pub use template::TopicTemplate;
