//! Clusters of real `tidings serve` processes on loopback.
//!
//! Every workload starts Tidings this way, as do `tidings dev`, `demo` and `sim live`. A node never
//! outlives the process that started it: see [`STOP_WITH_STDIN`](tidings_node::runtime::STOP_WITH_STDIN).

mod client_process;
mod cluster;
mod founding;
mod node;
mod testbed;

pub(crate) use client_process::ClientProcess;
pub use cluster::LocalCluster;
pub use node::LocalNode;
pub use testbed::Testbed;
