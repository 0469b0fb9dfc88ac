//! The parts of keyed writes that are not about delivering batches: turning a publish's options into a
//! write, and reading keys and schedules.

mod options;
mod reads;

pub use options::{KeyedOptions, new_sample};
pub use reads::{PendingReads, ReadTicket};
