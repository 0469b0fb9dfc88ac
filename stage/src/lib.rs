//! Internal to Tidings: runs a program between topics, on the public client library.
//!
//! An [`Engine`] gives inputs to worker processes and keeps them running. [`run_live`] feeds it from a standby
//! group and commits its steps, and [`run_offline`] does without a cluster.

#![expect(clippy::disallowed_methods, reason = "it times real processes, and is no core")]

mod breaker;
mod closing;
mod dialect;
mod engine;
mod jobs;
mod live;
mod offline;
mod plan;
mod probe;
mod rows;
mod scaler;
mod worker;

pub use dialect::Output;
pub use engine::Engine;
pub use jobs::{Done, Input};
pub use live::{Source, run_live};
pub use offline::run_offline;
pub use plan::{Plan, Protocol};
