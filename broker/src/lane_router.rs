//! This broker's replicas and its view of the lanes, and the way from here to each lane's leader.
//!
//! A request for a lane goes to the local replica if this broker leads the lane, and otherwise to
//! the leader's broker. Nothing is queued here: when no leader is in reach, the request is dropped
//! and its sender repeats it.

use tidings_protocol::wire::{Stream, mqtt_session_lane};
use tidings_protocol::{LaneId, Moment, NodeId, Priority, Timestamp};
use tidings_replication::{Disk, ReplicaConfig, ScanQuery, StorageError};

use crate::config::BrokerConfig;
use crate::feed::{LaneView, Source};
use crate::io_context::IoContext;
use crate::lane::Lane;
use crate::log::RangeTombstone;
use crate::message::{
    BrokerMessage, FeedRequest, RoutedClaim, RoutedPublish, RoutedRead, RoutedSessionRequest, Scan,
};

/// While this much waits on the link to a lane's leader, further batches and steps are not
/// forwarded, and their clients send them again.
pub const MAX_FORWARD_BACKLOG_BYTES: usize = 32 << 20;

/// Reads of keys and their responses may be many or large, so they stay off the control stream.
pub const READ_STREAM: Stream = Stream::Samples(Priority::NORMAL);

/// A lane's replica can no longer keep its promises, so the node must stop.
#[derive(Debug)]
pub struct LaneFailure {
    /// The lane whose replica failed.
    pub lane: LaneId,
    /// What was wrong with its files or its disk.
    pub error: StorageError,
}

/// Every lane, as this broker reaches it.
pub struct LaneRouter {
    me: NodeId,
    /// By lane. The replicas are blank unless the node has been made a store.
    lanes: Vec<Lane>,
    view: LaneView,
    /// The lane that was last suggested to a new publisher.
    last_suggested: usize,
}

impl LaneRouter {
    /// Opens the replica of each lane. `replicas` gives each lane's disk and configuration, in order.
    pub fn open<'a>(
        replicas: impl ExactSizeIterator<Item = (&'a mut dyn Disk, ReplicaConfig)>,
        config: &BrokerConfig,
        now: Moment,
    ) -> Result<Self, LaneFailure> {
        let count = replicas.len() as u8;
        let mut lanes = Vec::new();
        for ((disk, replica_config), lane) in replicas.zip(LaneId::all(u8::MAX)) {
            let opened = Lane::open(lane, count, disk, (&replica_config, config.limits), now);
            lanes.push(opened.map_err(|error| LaneFailure { lane, error })?);
        }
        let heads: Vec<_> = lanes.iter().map(Lane::head).collect();
        let source = if config.is_store { Source::Own } else { Source::None };
        let view = LaneView::new(config.me, config.boot, source, &heads);
        Ok(Self { me: config.me, lanes, view, last_suggested: 0 })
    }

    pub fn count(&self) -> u8 {
        self.lanes.len() as u8
    }

    pub fn all(&self) -> &[Lane] {
        &self.lanes
    }

    pub fn all_mut(&mut self) -> &mut [Lane] {
        &mut self.lanes
    }

    pub fn lane(&mut self, lane: LaneId) -> &mut Lane {
        &mut self.lanes[lane.index()]
    }

    pub fn view(&self) -> &LaneView {
        &self.view
    }

    pub fn view_mut(&mut self) -> &mut LaneView {
        &mut self.view
    }

    /// The lane's leader, according to the local replica, or to the feed if this broker reads one. The
    /// feed may be out of date, so only the replica is believed about whether this broker leads.
    pub fn leader(&self, lane: LaneId) -> Option<NodeId> {
        let by_replica = self.lanes[lane.index()].led_by();
        if self.view.source() == Source::Own || by_replica == Some(self.me) {
            by_replica
        } else {
            self.view.leader(lane).filter(|&leader| leader != self.me)
        }
    }

    /// The lane's leader, if it is known and is another broker.
    pub fn remote_leader(&self, lane: LaneId) -> Option<NodeId> {
        self.leader(lane).filter(|&leader| leader != self.me)
    }

    /// A lane for a new publisher: the next that this broker leads, or else simply the next.
    pub fn suggest_lane(&mut self) -> LaneId {
        let count = self.lanes.len();
        let mut in_turn = (1..=count).map(|step| (self.last_suggested + step) % count);
        let led_here = in_turn.find(|&lane| self.leader(LaneId(lane as u8)) == Some(self.me));
        self.last_suggested = led_here.unwrap_or((self.last_suggested + 1) % count);
        LaneId(self.last_suggested as u8)
    }

    /// Sends a batch to its lane's leader. Gives it back if the link to the leader is full.
    pub fn send_publish(
        &mut self,
        request: RoutedPublish,
        io: &mut dyn IoContext,
    ) -> Option<RoutedPublish> {
        let lane = request.publish.lane;
        let stream = Stream::Samples(request.publish.batch.flow.priority);
        // With no leader or no link, the batch is dropped. The publisher still holds it, and is
        // asked for it when a leader is in reach.
        let leader = self.leader(lane)?;
        if leader == self.me {
            self.lane(lane).handle_publish(request);
        } else if io.peer_backlog(leader, stream)? < MAX_FORWARD_BACKLOG_BYTES {
            io.send_peer(leader, stream, BrokerMessage::Publish(request));
        } else {
            return Some(request);
        }
        None
    }

    /// Sends a request to take or delete a publisher's name to its lane's leader. With no remote leader
    /// known, the local replica gets it.
    pub fn send_claim(&mut self, routed: RoutedClaim, io: &mut dyn IoContext) {
        let lane = routed.claim.lane;
        match self.remote_leader(lane) {
            Some(leader) => io.send_peer(leader, Stream::Control, BrokerMessage::Claim(routed)),
            None => self.lane(lane).handle_claim(routed),
        }
    }

    /// Sends the request to the lane's leader. With no remote leader known, the local replica gets it.
    pub fn send_mqtt_session_request(
        &mut self,
        lane: LaneId,
        request: RoutedSessionRequest,
        io: &mut dyn IoContext,
    ) {
        match self.remote_leader(lane) {
            Some(leader) => {
                io.send_peer(leader, Stream::Control, BrokerMessage::MqttSession(request.into()))
            }
            None => self.lane(lane).handle_mqtt_session_request(request),
        }
    }

    /// Gives a read to this broker's own replica of `lane`, or if it reads a feed, to the lane's leader.
    pub fn send_read(&mut self, lane: LaneId, read: RoutedRead, io: &mut dyn IoContext) {
        if self.view.source() == Source::Own || self.leader(lane) == Some(self.me) {
            self.lane(lane).handle_read(read);
        } else if let Some(leader) = self.leader(lane)
            && io
                .peer_backlog(leader, READ_STREAM)
                .is_some_and(|bytes| bytes < MAX_FORWARD_BACKLOG_BYTES)
        {
            io.send_peer(leader, READ_STREAM, BrokerMessage::Read(read.into()));
        }
    }

    /// Asks the lane to commit a tombstone, which removes a span of history. A leader usually finds the
    /// same tombstones by itself, so a remote leader is asked only if the tombstone `is_overdue`.
    pub fn request_tombstone(
        &mut self,
        lane: LaneId,
        tombstone: RangeTombstone,
        is_overdue: bool,
        io: &mut dyn IoContext,
    ) {
        match self.remote_leader(lane) {
            Some(leader) if is_overdue => {
                let message = BrokerMessage::RangeTombstone { lane, tombstone: tombstone.into() };
                io.send_peer(leader, Stream::Control, message);
            }
            _ => self.lane(lane).handle_tombstone(tombstone),
        }
    }

    /// Asks the lane's leader to commit a mark: an entry with no samples, which moves the head to
    /// `time`. A broker that reads a feed asks through the feed, which then reports the new head at
    /// once.
    pub fn request_mark(&mut self, lane: LaneId, time: Timestamp, io: &mut dyn IoContext) {
        match (self.view.source(), self.remote_leader(lane)) {
            (Source::Peer(_), _) => self.view.send_request(FeedRequest::Mark(lane, time), io),
            (_, Some(leader)) => {
                io.send_peer(leader, Stream::Control, BrokerMessage::Mark { lane, time })
            }
            (_, None) => self.lane(lane).handle_mark_request(time),
        }
    }

    /// Gives a peer's message to the replica of its lane. `None` if the message is not for a lane
    /// of this cluster, or is otherwise one that no broker would send.
    pub fn handle_peer_message(
        &mut self,
        from: NodeId,
        message: BrokerMessage,
        io: &dyn IoContext,
    ) -> Option<()> {
        let lanes = &mut self.lanes;
        match message {
            // A node that is no store promises nothing, since it may be about to discard its
            // replicas.
            BrokerMessage::Raft { .. } if !io.map().placement.holders.contains(&self.me) => {}
            BrokerMessage::Raft { lane, message } => {
                if !lanes.get_mut(lane.index())?.replica.handle_message(from, message) {
                    return None;
                }
            }
            BrokerMessage::Publish(request) => {
                lanes.get_mut(request.publish.lane.index())?.handle_publish(request)
            }
            BrokerMessage::Mark { lane, time } => {
                lanes.get_mut(lane.index())?.handle_mark_request(time)
            }
            BrokerMessage::RangeTombstone { lane, tombstone } => {
                lanes.get_mut(lane.index())?.handle_tombstone(*tombstone)
            }
            BrokerMessage::Read(read) => {
                let lane = read.query.lane(lanes.len() as u8);
                lanes.get_mut(lane.index())?.handle_read(*read)
            }
            BrokerMessage::Claim(routed) => {
                lanes.get_mut(routed.claim.lane.index())?.handle_claim(routed)
            }
            BrokerMessage::MqttSession(routed) => {
                let lane = mqtt_session_lane(&routed.request.client, lanes.len() as u8);
                lanes[lane.index()].handle_mqtt_session_request(*routed);
            }
            _ => return None,
        }
        Some(())
    }

    /// Changes where the view reads the lanes, as [`LaneView::switch`] does.
    pub fn switch_source(&mut self, source: Source, is_view_needed: bool, io: &mut dyn IoContext) {
        self.view.switch(source, is_view_needed, &self.lanes, io);
    }

    /// Queues a read of one page of the lane's history, on all topics, at a replica that is at least as
    /// far as this broker's own. The page comes back through the view with `token`.
    pub fn scan(&mut self, token: u64, lane: LaneId, query: ScanQuery) {
        let min_head = self.lanes[lane.index()].head();
        self.view.scan(token, Scan { lane, query, patterns: None, min_head });
    }

    /// Checks the MQTT wills, steps and schedules that write retained values, which wait for read-index on the other
    /// lanes as any retained write does. Returns whether any became ready to be proposed.
    pub fn advance_retained(&mut self) -> bool {
        let mut any_ready = false;
        for lane in &mut self.lanes {
            any_ready |= lane.advance_retained(self.view.read_index());
        }
        any_ready
    }

    /// Starts the view's waiting read-index rounds and scans. Returns whether a local replica got
    /// any.
    pub fn start_view_requests(&mut self, io: &mut dyn IoContext) -> bool {
        self.view.start_requests(&mut self.lanes, io)
    }
}
