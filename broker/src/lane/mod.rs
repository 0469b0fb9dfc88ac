//! A lane: a Raft group whose log is also the history of its publishers' samples.
//!
//! [`Lane`] is this node's replica. While the node leads, the replica's `Leader` turns clients'
//! requests into entries. The types of the log are exported here too, for the tools that read a
//! lane's files.

mod leader;
mod pipeline;
mod proposed;
mod publish_queue;
mod replica;
mod retained_changes;
mod truncation;

pub use self::replica::Lane;
pub(crate) use self::replica::{Committed, LaneOutput};
pub use crate::log::{
    Content, Entry, LaneState, Page, StoredBatch, TableId, encode_lost_span, summarize,
};
