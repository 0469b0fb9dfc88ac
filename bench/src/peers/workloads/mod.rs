//! The workloads of the comparison. Each fails unless every sample arrives.

pub mod idle;
pub mod keyed;
pub mod latency;
pub mod machine_limits;
mod parameters;
pub mod scale;
pub mod stages;
pub mod throughput;

pub use parameters::{RUN_TIME, SIZE};
