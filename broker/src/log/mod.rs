//! What a lane's log holds, and the state that every replica builds from it.
//!
//! Everything here is deterministic data with no I/O. [`Entry`] and [`LaneState`] are written to
//! disk in postcard, so the order of their fields and variants is part of the file format.

mod consumer_groups;
mod entry;
pub mod keys;
mod mqtt_sessions;
mod named_publishers;
mod publishers;
mod range_tombstone;
mod route;
mod state;
mod stored;

pub use self::consumer_groups::{ConsumerGroup, ConsumerGroups, GroupChange};
pub use self::entry::{Content, Entry, Verdict, encode_lost_span, summarize};
pub use self::mqtt_sessions::{
    ConnectionAddress, Incarnation, MqttSession, MqttSessionChange, MqttSessions,
};
pub use self::publishers::Publishers;
pub use self::range_tombstone::{RangeTombstone, RangeTombstoneId, RangeTombstones, Spared};
pub use self::route::Route;
pub use self::state::LaneState;
pub use self::stored::{Page, StoredBatch};
