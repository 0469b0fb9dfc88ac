//! Keyed writes in one lane: ids, conditions, atomic batches, buckets and schedules.
//!
//! The replicated indexes are in `log`. This module has what `lane` drives on top of them:
//!
//! | Module | Job |
//! | --- | --- |
//! | `writer` | The leader's part, which turns a batch of writes or a due timer into an entry. |
//! | `decision` | Whether one write is stored, a duplicate or refused. |
//! | `pending`, `entry_builder` | The indexes as they will be, and the entry that is being made. |
//! | `scheduler`, `firing` | Which schedules are due next, and what becomes of each. |
//! | `reads`, `listing`, `loader`, `locations`, `value_cache` | Linearizable reads on any replica, and values from the log. |

mod context;
mod counters;
mod decision;
mod entry_builder;
mod firing;
mod listing;
mod loader;
mod locations;
mod pending;
mod reads;
mod scheduler;
mod value_cache;
mod writer;

pub use self::context::{KeyedContext, UsersCertainty};
pub use self::counters::WriteCounters;
pub use self::loader::RecordLoader;
pub use self::reads::Reads;
pub use self::writer::{KeyedWriter, Proposal};
