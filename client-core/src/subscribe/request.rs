//! What the application asks of a subscription. The library's builder and the gateways fill it in.

use tidings_protocol::wire::{GroupKind, SavedState, Scope, Start, Until};
use tidings_protocol::{Cursor, Requested};

use super::after::After;

/// A subscription as the application asked for it.
#[derive(Clone, Debug)]
pub struct Request {
    /// The patterns, filter or channel that select the samples.
    pub scope: Scope,
    /// The QoS that the subscriber requests.
    pub qos: Requested,
    /// Where to begin. It is ignored if there is a `cursor`.
    pub start: Start,
    /// The cursor to resume after, if the application has saved one.
    pub cursor: Option<Cursor>,
    /// Where the subscription ends by itself.
    pub until: Until,
    /// The broker sends no more of a priority while this many bytes of it wait in the client.
    pub window_bytes: u32,
    /// Delivery pauses while this many samples are unacknowledged. `None` takes a default that
    /// depends on the kind of subscription.
    pub max_unacked: Option<usize>,
    /// `None` for a plain subscription, which keeps its own cursor.
    pub membership: Option<Membership>,
}

impl Request {
    /// A plain subscription to `patterns`, from now and for ever, with the default QoS.
    pub fn new(patterns: Vec<String>) -> Self {
        Self {
            scope: Scope { patterns, ..Scope::default() },
            membership: None,
            qos: Requested::default(),
            start: Start::Now,
            cursor: None,
            until: Until::Forever,
            window_bytes: 4 << 20,
            max_unacked: None,
        }
    }

    /// Makes the subscription resume after a stamp or a cursor.
    pub fn resume_after(&mut self, after: After) {
        match after {
            After::Stamp(stamp) => self.start = Start::AfterStamp(stamp),
            After::Cursor(cursor) => self.cursor = Some(cursor.into()),
        }
    }
}

/// The durable subscription or group that a request is about.
#[derive(Clone, Debug)]
pub struct Membership {
    /// The name under which the cluster keeps its cursor.
    pub name: String,
    /// What the request does with it.
    pub intent: GroupIntent,
}

/// What a request does with a durable subscription or group. An operator's seek or deletion also
/// runs as a subscription, which yields no samples and ends once the change is made.
#[derive(Clone, Debug)]
pub enum GroupIntent {
    /// Becomes a member, and creates the group if it is new.
    Join {
        /// How the group divides its samples among its members.
        kind: GroupKind,
        /// Whether a member of a standby group also receives while it is on standby.
        is_hot: bool,
        /// Whether to change the group's options if they differ, which is otherwise refused.
        update: bool,
    },
    /// Moves the cursor to the request's start. The value says what becomes of any saved state.
    Seek(Option<SavedState>),
    /// Deletes the group and its cursor. With a fencing number, it does so only while the group has that.
    Delete(Option<u64>),
    /// Gives back the group's dead letters from before the request's start. If there is a filter, only
    /// those that pass it.
    Redrive(Option<String>),
}
