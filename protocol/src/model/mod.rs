//! The data model: samples and their batches, topics, QoS, stamps, cursors and limits.
//!
//! Every other folder builds on these types, and they depend on none of those folders.

mod ack_tracker;
mod address;
mod agreement;
mod attributes;
mod batch;
mod cursor;
pub mod described;
mod epoch;
mod feature_level;
pub mod format;
mod gap;
mod ids;
mod limits;
mod link_id;
mod log_limiter;
mod name;
mod position;
mod priority_scheduler;
mod qos;
mod record;
mod refusal;
mod scope;
mod sets;
pub mod spelling;
mod stamp;
mod time;
pub mod topic;
mod track;

pub use ack_tracker::AckTracker;
pub use address::{Address, Transport, TransportChoice};
pub use agreement::{Advert, Mismatch, Requested, Shortfall};
pub use attributes::{Attributes, decode_attributes, encode_attributes};
pub use batch::{Batch, Run};
pub use cursor::{Cursor, CursorError, CursorToken};
pub use epoch::Epoch;
pub use feature_level::{FIRST_FEATURE_LEVEL, FeatureLevels};
pub use gap::{Gap, GapReason, SkipReason};
pub use ids::{
    AuthorityId, ClusterId, LaneId, NodeId, NodePublicKey, PublisherId, SubscriptionId, digest,
};
pub use limits::{LimitError, Limits, any_limits};
pub use link_id::LinkId;
pub use log_limiter::LogLimiter;
pub use name::{check_name, home_lane};
pub use position::{Pick, Position, Selection};
pub use priority_scheduler::PriorityScheduler;
pub use qos::{Flow, Order, Priority, QosError, Reliability};
pub use record::{Record, Records, Retention};
pub use refusal::Refusal;
pub use scope::{Scope, parse_interest};
pub use sets::{PerPriority, PerTrack, PrioritySet, TrackSet};
pub use stamp::{SLOT_NANOSECONDS, Stamp, StampError};
pub use time::{Moment, Now, Timestamp};
pub use track::Track;
