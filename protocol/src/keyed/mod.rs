//! Keyed writes: ids, conditions, atomic batches, key-value buckets and schedules.
//!
//! All of them are one mechanism. A client sends a [`Write`] to the write's *home lane*, whose leader
//! decides on it and commits the decision and its samples as one entry. A key and a pending schedule
//! are each a retained sample, which the lane indexes, and a [`ReadQuery`] reads through that index.

mod cron;
mod due_time;
mod key;
mod outcome;
mod read;
mod schedule;
mod validation;
mod write;

pub use cron::{Cron, CronLine};
pub use due_time::parse_due_time;
pub use key::{
    KeyChange, MAX_KEY_BYTES, REMOVED_ATTRIBUTE, TTL_ATTRIBUTE, key_pattern, key_topic,
    split_key_topic,
};
pub use outcome::{WriteOutcome, stamp_of_action};
pub use read::{ReadAccess, ReadId, ReadQuery, ReadResponse, StoredValue};
pub use schedule::{
    DEAD_SCHEDULES_TOPIC, DUE_ATTRIBUTE, MISSED_ATTRIBUTE, NewSchedule, SCHEDULE_ATTRIBUTE,
    SCHEDULE_PREFIX, ScheduleInfo, StoredSchedule, Timing, check_schedule_name, schedule_topic,
};
pub use validation::{
    MAX_ACTIONS, MAX_ID_BYTES, MAX_KEYED_ITEMS, authorize_write, decode_batch, validate_write,
};
pub use write::{
    Action, Condition, DEFAULT_DEDUP_WINDOW, MAX_WRITES_PER_BATCH, NewSample, Write, Writes,
    home_lane_of_topic,
};
