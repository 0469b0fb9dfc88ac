//! What commands use of this machine: signals, systemd, the data folder, contexts and root keys.
//!
//! Clusters of local processes are in `tidings_bench::local_cluster`, so that the benchmarks can
//! start them without depending on this crate.

pub mod context_file;
mod data_dir;
pub mod root_key;
mod saved_contexts;
pub mod signals;
pub mod systemd;

pub use data_dir::default_dir;
pub use saved_contexts::SavedContexts;
