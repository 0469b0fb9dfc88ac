//! Reads of keys and of pending schedules.
//!
//! A read is linearizable: the replica that serves it first makes sure, by read-index, that it has all
//! that its lane had committed when the read came. A read or its response may be lost, so the client
//! repeats it.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::key::{check_key_topic, key_pattern};
use super::schedule::{ScheduleInfo, check_schedule_name};
use super::write::home_lane_of_topic;
use crate::access::{Grant, Role, TopicAcl};
use crate::model::{Refusal, home_lane};
use crate::{LaneId, Stamp, Timestamp};

/// Matches a response to its read. It is unique within one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ReadId(pub u64);

/// What a client wants to read. The responses named here are variants of [`ReadResponse`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ReadQuery {
    /// The value of the key with this topic. The response is `Value`.
    Key(String),
    /// A page of the keys that the user may read. The response is `Names`.
    Keys {
        /// The bucket to list.
        bucket: String,
        /// The pattern that the keys must match, such as `#`.
        pattern: String,
        /// The page starts at the first key that sorts at or after this.
        from: String,
    },
    /// The pending schedule of this name. The response is `Schedule`.
    Schedule(String),
    /// A page of one lane's pending schedules that the user may see. The response is `Names`.
    Schedules {
        /// The lane to list.
        lane: LaneId,
        /// The page starts at the first name that sorts at or after this.
        from: String,
    },
}

/// Which keys and schedules a reader may see.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ReadAccess {
    /// All that the query asks for.
    All,
    /// The keys whose topics are in this set.
    Topics(TopicAcl),
    /// The schedules with this [owner](crate::access::Principal::owner_id).
    Owner(u64),
}

impl ReadQuery {
    /// The most reads that one connection may have waiting in a lane, with a listing counted by its
    /// [`weight`](Self::weight). Further ones get [`ReadResponse::Retry`].
    pub const MAX_IN_FLIGHT: usize = 1024;

    /// How many single reads the query counts as.
    pub fn weight(&self) -> usize {
        match self {
            Self::Key(_) | Self::Schedule(_) => 1,
            Self::Keys { .. } | Self::Schedules { .. } => Self::MAX_IN_FLIGHT / 4,
        }
    }

    /// The lane that has the answer, in a cluster of `lanes` lanes.
    pub fn lane(&self, lanes: u8) -> LaneId {
        match self {
            Self::Key(topic) => home_lane_of_topic(topic, lanes),
            Self::Keys { bucket: name, .. } | Self::Schedule(name) => home_lane(name, lanes),
            Self::Schedules { lane, .. } => *lane,
        }
    }

    /// Checks the query, and that the user may make it. Returns what the response must be limited to.
    pub fn authorize(&self, grant: &Grant, lanes: u8) -> Result<ReadAccess, Refusal> {
        match self {
            Self::Key(topic) => {
                check_key_topic(topic)?;
                grant.check_read(topic)?;
                return Ok(ReadAccess::All);
            }
            Self::Keys { bucket, pattern, .. } => {
                let acl = grant.subscription_acl(&[key_pattern(bucket, pattern)?], None)?;
                return Ok(acl.map_or(ReadAccess::All, ReadAccess::Topics));
            }
            Self::Schedule(name) => check_schedule_name(name)?,
            Self::Schedules { lane, .. } if lane.0 < lanes => {}
            Self::Schedules { .. } => return Err(Refusal::Invalid("there is no such lane".into())),
        }
        if grant.is_unrestricted || grant.role >= Role::Monitor {
            Ok(ReadAccess::All)
        } else {
            Ok(ReadAccess::Owner(grant.principal().owner_id()))
        }
    }

    /// The approximate memory that the query occupies.
    pub fn memory_bytes(&self) -> usize {
        128 + match self {
            Self::Key(text) | Self::Schedule(text) | Self::Schedules { from: text, .. } => {
                text.len()
            }
            Self::Keys { bucket, pattern, from } => bucket.len() + pattern.len() + from.len(),
        }
    }
}

/// The response to a [`ReadQuery`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ReadResponse {
    /// The key's value. `None` if the key is absent.
    Value(Option<StoredValue>),
    /// The schedule. `None` if none of that name is pending, or the user may not see it.
    Schedule(Option<Box<ScheduleInfo>>),
    /// One page of a listing.
    Names {
        /// Keys without their bucket, or the names of schedules, in the order of their bytes.
        names: Vec<String>,
        /// The `from` of the next page, if there is one.
        next: Option<String>,
    },
    /// The read cannot be served just now. The client should repeat it shortly.
    Retry,
    /// The read is not valid or not allowed, or the value is damaged.
    Refused(Refusal),
}

impl ReadResponse {
    /// Whether the response is large enough that it should not be queued on a link which is full.
    pub fn is_large(&self) -> bool {
        match self {
            Self::Value(Some(stored)) => stored.attributes.len() + stored.value.len() > 1024,
            Self::Names { .. } => true,
            _ => false,
        }
    }
}

/// A key's present value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredValue {
    /// The stamp of the put.
    pub revision: Stamp,
    /// When the key expires, if it has a TTL.
    pub expires: Option<Timestamp>,
    /// The put's attributes, as `encode_attributes` gives them.
    pub attributes: Bytes,
    /// The application's bytes.
    pub value: Bytes,
}
