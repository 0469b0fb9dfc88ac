//! What a lane's log holds, and the state that every replica builds from it.
//!
//! Everything here is deterministic data with no I/O. [`Entry`] and [`LaneState`] are written to
//! disk in postcard, so the order of their fields and variants is part of the file format.

mod changelogs;
mod consumer_groups;
mod entry;
mod failure;
mod group_origins;
mod keyed_entry;
pub mod keys;
mod mqtt_sessions;
mod named_publishers;
mod packed_map;
mod publishers;
mod range_tombstone;
mod retries;
mod route;
mod state;
mod stored;
mod table;
mod tables;

pub use self::consumer_groups::{ConsumerGroup, ConsumerGroups, GroupChange};
pub use self::entry::{Content, Entry, Part, Verdict, encode_lost_span, summarize};
pub use self::failure::{Failure, forget_passed};
pub(crate) use self::group_origins::GroupOrigins;
pub use self::keyed_entry::{Cause, IdHash, KeyedEntry};
pub use self::mqtt_sessions::{
    ConnectionAddress, Incarnation, MqttSession, MqttSessionChange, MqttSessions,
};
pub use self::packed_map::PackedMap;
pub use self::publishers::Publishers;
pub use self::range_tombstone::{RangeTombstone, RangeTombstoneId, RangeTombstones, Spared};
pub use self::retries::GroupRetries;
pub use self::route::Route;
pub use self::state::LaneState;
pub use self::stored::{Page, StoredBatch};
pub use self::table::Row;
pub use self::tables::{MAX_FORGOTTEN_IDS, RowChange, TableId, Tables, literal_prefix};
