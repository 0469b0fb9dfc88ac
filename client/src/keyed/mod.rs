//! Key-value buckets, transactions, and the listing and cancelling of schedules.

mod bucket;
mod entry;
mod get;
mod listing;
mod put;
mod read;
mod schedules;
mod transaction;
mod watch;

pub use bucket::{Bucket, Entries, Keys};
pub use entry::Entry;
pub use get::Get;
pub use put::{Delete, Put};
pub use schedules::{Schedule, Schedules};
pub use transaction::{Committed, Transaction};
pub use watch::{Watch, WatchEvent, WatchOptions};
