//! The tools that work on the files of a stopped node, or on a backup: check, repair, recover and
//! restore. The command line reaches them through [`runtime`](crate::runtime).
//!
//! All but the check write a new cluster of one node. They do so in a staging folder, so that a
//! failure leaves the old files as they were.

mod backup_reader;
mod check;
mod contents;
mod rebuild;
mod recover;
mod restore;
mod restore_file;
mod salvage;
mod staging;

pub use self::backup_reader::is_backup;
pub use self::check::{CheckReport, check};
pub use self::contents::KeyedCounts;
pub use self::rebuild::LaneSummary;
pub use self::recover::{recover, repair};
pub use self::restore::{Passwords, RestoreError, Restored, restore_onto};
pub use self::restore_file::{restore, users_with_passwords, verify_backup};
pub use self::staging::{Rebuilt, RebuiltAuthority};
