//! Internal to Tidings: processing graphs, from their files to the plans of their replicas.
//!
//! [`read_graph`] checks a graph's file and flattens its composites into a [`Graph`]. A [`Definition`]
//! is one program of an agent's operators folder. Nothing here does I/O: the caller reads the files.

mod definition;
pub mod documents;
mod file;
pub mod limits;
mod model;
mod monitor;
mod options;
mod parameter;
mod plan;
mod wiring;

pub use definition::{Definition, Invocation};
pub use file::{Files, Mistake, Mistakes, read_definition, read_graph};
pub use model::{Edge, Graph, Operator, Rate, Sink, Source};
pub use monitor::{RateMonitor, nearest_configuration};
pub use options::{
    Consistency, DEFAULT_MAX_AHEAD, Delivery, Options, Protocol, Queue, QueueOrder, TimeWindow,
    WhenFull,
};
pub use parameter::{Parameter, ParameterType, ParameterValue, Values};
pub use plan::{
    Configuration, Host, MAX_CONFIGURATIONS, NoPlan, Overload, Placement, PlanRequest, ReplicaPlan,
    SWITCHING_SHARE, Shortage, WorkLimit, plan_replicas,
};
pub use wiring::{Inlet, Outlet, Wiring};
