//! Schedules: samples that a lane's leader publishes later, once or repeatedly.
//!
//! A pending schedule is the retained value of the topic `$tidings/schedules/NAME`, and no part of
//! history. So it is replicated, backed up and compacted as any retained value is, and no policy
//! removes it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::cron::CronLine;
use crate::access::Principal;
pub use crate::access::SCHEDULE_PREFIX;
use crate::model::Refusal;
use crate::{Priority, Timestamp, described};

/// A schedule's sample goes to this topic as a dead letter, if its user may no longer publish it.
pub const DEAD_SCHEDULES_TOPIC: &str = "$dead/$schedules";
/// On a sample that a schedule has published, the schedule's name.
pub const SCHEDULE_ATTRIBUTE: &str = "tidings-schedule";
/// On a sample that a schedule has published, the time at which it was due.
pub const DUE_ATTRIBUTE: &str = "tidings-due";
/// On a sample that a repeating schedule has published, how many earlier due times it stands for.
pub const MISSED_ATTRIBUTE: &str = "tidings-missed";

const MAX_NAME_BYTES: usize = 255;

/// Checks the name of a schedule.
pub fn check_schedule_name(name: &str) -> Result<(), Refusal> {
    let is_forbidden = |c: char| c.is_control() || matches!(c, '+' | '#');
    if (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(is_forbidden) {
        return Ok(());
    }
    Err(Refusal::Invalid(format!(
        "the name of a schedule is from 1 to {MAX_NAME_BYTES} bytes, with no '+', '#' or control character"
    )))
}

/// The topic whose retained value is the pending schedule of this name.
pub fn schedule_topic(name: &str) -> String {
    [SCHEDULE_PREFIX, name].concat()
}

/// When a schedule fires.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Timing {
    /// Once, this long after the schedule is stored.
    After(Duration),
    /// Once, at this cluster time, or at once if that has passed.
    At(Timestamp),
    /// At each time that the line names.
    Cron(CronLine),
}

/// What makes a sample into a schedule.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NewSchedule {
    /// The schedule replaces any pending one of this name.
    pub name: String,
    /// When the schedule fires.
    pub timing: Timing,
    /// The sender's own principal, whose rights are checked again each time that the schedule fires.
    #[serde(with = "described")]
    pub principal: Principal,
}

/// A pending schedule. The payload of its record is this in postcard, and then the
/// [`NewSample`](super::NewSample) to publish.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredSchedule {
    /// When the schedule next fires.
    pub due: Timestamp,
    /// The [`Principal::owner_id`] of `principal`.
    pub owner_id: u64,
    /// `None` for a schedule that fires once.
    pub cron: Option<CronLine>,
    /// Who made the schedule.
    #[serde(with = "described")]
    pub principal: Principal,
}

impl StoredSchedule {
    /// Reads just `due` and `owner_id` from the payload of a schedule's record.
    pub fn peek(payload: &[u8]) -> Option<(Timestamp, u64)> {
        postcard::from_bytes(payload).ok()
    }
}

/// A pending schedule, as it is listed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScheduleInfo {
    /// The name by which the schedule is replaced or cancelled.
    pub name: String,
    /// The topic that the schedule publishes on.
    pub topic: String,
    /// The priority of the schedule's sample.
    pub priority: Priority,
    /// The size of that sample's payload.
    pub payload_bytes: u64,
    /// When the schedule next fires.
    pub due: Timestamp,
    /// `None` for a schedule that fires once.
    pub cron: Option<CronLine>,
    /// The user who made the schedule.
    pub user: String,
}
