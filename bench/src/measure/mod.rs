//! The instruments that all workloads share. Nothing here starts a process or opens a connection.

mod audit;
mod distribution;
mod names;
mod pace;
mod usage;

pub use audit::{Audit, Fault, Findings};
pub use distribution::milliseconds;
pub(crate) use distribution::{Distribution, rounded};
pub(crate) use names::scattered_name;
pub use pace::Pace;
pub use usage::Usage;
pub(crate) use usage::{Memory, ProcessSet, disk_bytes, memory_bytes, open_files};
