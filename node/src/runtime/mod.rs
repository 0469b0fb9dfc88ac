//! Runs a [`Node`](crate::Node) on a real network and disk. [`Server`] is the event loop, and the other
//! files are the threads that do its slow work.
//!
//! This module also exports the data directory, and the tools that work on a stopped node.

mod certificate_reloader;
mod crypto_pool;
mod defaults;
mod disk_threads;
mod host_boot;
mod join;
mod key_texts;
mod listeners;
mod maintenance_thread;
mod memory_limit;
mod server;

pub use self::defaults::{DEFAULT_LANES, DEFAULT_PORT, STOP_WITH_STDIN};
pub use self::join::join;
pub use self::listeners::check_listen;
pub use self::server::{RuntimeSettings, Server};
pub use crate::data_dir::{
    Directory, Error, Founding, Identity, KeyFiles, ListenerConfig, NodeCertificateFiles,
    ROOT_KEY_FILE, write_private,
};
pub use crate::offline::{
    CheckReport, KeyedCounts, LaneSummary, Passwords, Rebuilt, RebuiltAuthority, check, is_backup,
    recover, repair, restore, users_with_passwords, verify_backup,
};
pub use tidings_transport::IpNet;
