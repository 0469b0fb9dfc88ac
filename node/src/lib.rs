//! Internal to Tidings: one process of a cluster. A broker and a coordinator replica share its
//! listener, its links to other nodes, and their heartbeats.
//!
//! [`Node`] does no I/O. [`runtime`] runs it on a real network and disk, and the simulator on others.

mod clients;
mod config;
mod message;
mod node;
mod outside;
mod peers;
pub mod runtime;
mod survey;

pub use config::{Group, NodeConfig};
pub use node::{Failure, Node};
pub use tidings_replication::{LogSizes, Timing};
