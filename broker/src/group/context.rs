//! What the coordinator lends to one group for the length of a call, and what the group asks for in
//! return.

use std::sync::Arc;
use std::time::Duration;

use tidings_protocol::access::Grant;
use tidings_protocol::memory::MemoryBudget;
use tidings_protocol::wire::{Changelog, Subscribe, ToClient};
use tidings_protocol::{Epoch, LaneId, Limits, Moment, Priority, SubscriptionId, Timestamp};

use crate::history::HistoryConfig;
use crate::lane::Lane;
use crate::log::{Content, GroupOrigins, GroupRetries, Route};

/// A member that misses this many heartbeats is gone.
pub const HEARTBEATS_PER_TIMEOUT: u32 = 5;

/// The longest that a group in use may go without a save. Expiry counts from the last save, so this
/// is well short of `expiry`.
pub fn max_unsaved_use(expiry: Duration) -> Duration {
    (expiry / 4).min(Duration::from_secs(3600))
}

/// Where a request came from, and what its broker has granted that connection.
#[derive(Debug)]
pub struct Caller {
    pub route: Route,
    pub grant: Arc<Grant>,
}

/// What the coordinator needs the broker to do.
#[derive(Debug)]
pub enum GroupOutput {
    Respond(Route, ToClient),
    Propose(LaneId, Content),
    /// Start a shared group's subscription on the broker's internal link, `LinkId::Groups`.
    Subscribe(Box<Subscribe>),
    /// Give these bytes back to that subscription's flow-control window, so that it is sent more.
    Credit {
        id: SubscriptionId,
        priority: Priority,
        bytes: u32,
    },
    Unsubscribe(SubscriptionId),
}

/// A group's surroundings during one call.
pub struct GroupContext<'a> {
    /// The group's home lane, which this broker leads.
    pub lane: LaneId,
    pub lanes: &'a [Lane],
    pub now: Moment,
    /// Cluster time.
    pub time: Timestamp,
    pub config: &'a HistoryConfig,
    pub limits: &'a Limits,
    pub epochs: &'a [Epoch],
    /// For each lane, a time after which it has stored no sample.
    pub last_stored: &'a [Timestamp],
    /// Whether this broker has led the lane long enough to have heard from every live member.
    pub knows_members: bool,
    /// Whether the links to other brokers can take more work.
    pub peers_have_room: bool,
    pub memory: &'a MemoryBudget,
    pub last_subscription_id: &'a mut u64,
    pub outputs: &'a mut Vec<GroupOutput>,
}

impl<'a> GroupContext<'a> {
    /// What the lane has committed of the retries and redrives of the group `name`.
    pub fn retries(&self, name: &str) -> &'a GroupRetries {
        self.lanes[self.lane.index()].state().retries.of(name)
    }

    /// When the lane's groups were made, and who has moved them.
    pub fn origins(&self) -> &'a GroupOrigins {
        &self.lanes[self.lane.index()].state().group_origins
    }

    /// The changelog in which the group `name` keeps its keys, if it has stored any.
    pub fn changelog(&self, name: &str) -> Option<&'a Changelog> {
        self.lanes[self.lane.index()].state().changelogs.of(name)
    }

    /// An unused id for a subscription on the broker's internal link, `LinkId::Groups`.
    pub fn next_subscription_id(&mut self) -> SubscriptionId {
        *self.last_subscription_id += 1;
        SubscriptionId(*self.last_subscription_id)
    }
}
