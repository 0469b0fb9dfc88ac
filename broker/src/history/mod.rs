//! History: what is kept of the lanes' logs, and for how long.
//!
//! The node runs the [`Cleaner`] in rounds, on its maintenance thread. A round counts what each
//! block holds. From that it asks each lane's leader for [`RangeTombstone`]s, which readers apply
//! at once, and it compacts this node's own files when that is worth it.

mod age_clock;
mod backlogs;
mod block_stats;
mod catalog;
mod changelog_index;
mod cleaner;
mod compaction;
mod config;
mod disposition;
mod expiries;
mod round;
mod trimming;

pub use self::age_clock::{AgeClock, AgeLag};
pub use self::catalog::CatalogStore;
pub use self::cleaner::Cleaner;
pub use self::config::{HistoryConfig, WhenFull};
pub use self::round::{Backlog, BacklogCandidate, CleanerInput, CleanerReport, LaneInput};
pub use crate::log::keys::{self, keys_of};
pub use crate::log::{RangeTombstone, RangeTombstoneId, RangeTombstones};
