//! Owns a node's clocks. The node sets them at the start of each turn, and feeds them its peers'
//! readings. Every part then reads the same times from here.
//!
//! History expires by the age clock. That clock follows cluster time, but catches up only gradually after
//! an outage or a jump of the clocks, so that readers have time to come back before samples are removed.

use std::time::Duration;

use tidings_broker::history::{AgeClock, AgeLag};
use tidings_protocol::{ClusterMap, Moment, NodeId, Now, Timestamp};
use tidings_replication::ClusterClock;

use crate::base::NodeConfig;

/// The monotonic time, the wall clock, cluster time, and the clock by which history ages.
pub struct NodeClock {
    cluster: ClusterClock,
    age: AgeClock,
    /// This node's own clocks at the start of the turn.
    now: Now,
    /// Cluster time at the start of the turn, or at the last peer reading since.
    cluster_time: Timestamp,
}

impl NodeClock {
    pub fn new(config: &NodeConfig, age: AgeClock, now: Now) -> Self {
        let cluster = ClusterClock::new(config.me, config.map.members.len(), now);
        Self { cluster, age, now, cluster_time: now.wall }
    }

    /// Sets the node's own clocks at the start of a turn, and works out cluster time from them.
    pub fn set_now(&mut self, now: Now) {
        self.cluster.observe_own(now);
        self.now = now;
        self.cluster_time = self.cluster.read(now.moment);
    }

    /// Sets which nodes have a vote on cluster time.
    pub fn set_members(&mut self, map: &ClusterMap) {
        self.cluster.set_members(map.members.len(), |id| map.has_removed(id));
    }

    /// Keeps cluster time from falling behind a stamp that a lane has issued.
    pub fn observe_stamp(&mut self, stamp_time: Timestamp, now: Moment) {
        self.cluster.observe_stamp(stamp_time, now);
    }

    /// Takes the clock readings from a peer's heartbeat. `wall` counts toward the median that cluster
    /// time follows. `time_if_ahead` is the peer's cluster time, if that is ahead of the median.
    pub fn observe_peer(
        &mut self,
        peer: NodeId,
        wall: Timestamp,
        time_if_ahead: Option<Timestamp>,
    ) {
        let now = self.now.moment;
        if let Some(time) = time_if_ahead {
            self.cluster.observe_peer_time(time, now);
        }
        self.cluster.observe(peer, wall, now);
        self.cluster_time = self.cluster.read(now);
    }

    /// Notes that a majority of the stores is up. Cluster time then waits only a little longer for the
    /// clocks of absent nodes before it counts as known.
    pub fn note_majority(&mut self) {
        self.cluster.limit_wait_for_absent_members(self.now.moment);
    }

    /// Moves the age clock on. It follows cluster time only while cluster time is known and the node has
    /// a majority. `furthest_peer` is the highest age clock reading of any peer that is up.
    pub fn advance_age(&mut self, has_store_majority: bool, furthest_peer: Option<Timestamp>) {
        let time = (self.is_known() && has_store_majority).then_some(self.cluster_time);
        self.age.advance(self.now.moment, time, furthest_peer);
    }

    pub fn now(&self) -> Moment {
        self.now.moment
    }

    pub fn cluster_time(&self) -> Timestamp {
        self.cluster_time
    }

    /// Whether enough clocks have been heard for cluster time to be trusted.
    pub fn is_known(&self) -> bool {
        self.cluster.is_known(self.now.moment)
    }

    /// This node's own wall clock.
    pub fn own_wall(&self) -> Timestamp {
        self.now.wall
    }

    /// The median of the nodes' wall clocks. Credentials begin and expire by this time rather than
    /// by cluster time, since others issue and check them too, by their own clocks.
    pub fn median_wall(&self) -> Timestamp {
        self.cluster.wall_time(self.now.moment)
    }

    /// How far cluster time is ahead of the median, after the wall clocks were set back.
    pub fn lead(&self) -> Duration {
        self.cluster.lead()
    }

    /// Cluster time, if it is ahead of the median of the wall clocks because those were set back. Peers
    /// need it then, since they cannot work it out from the wall clocks.
    pub fn time_if_ahead(&self) -> Option<Timestamp> {
        self.cluster.time_if_ahead(self.now.moment)
    }

    /// The reading of the clock by which history ages. `None` until that clock has started.
    pub fn history_age(&self) -> Option<Timestamp> {
        self.age.reading()
    }

    /// How far the age clock is behind cluster time.
    pub fn age_lag(&self) -> AgeLag {
        self.age.lag(self.now.moment, self.cluster_time)
    }
}
