//! Proposes entries for the cluster's event log, which the coordinator keeps.
//!
//! Every node records its own operators' actions and the gaps that its clients were told of. The
//! coordinator's leader also records nodes that go down or come back, and lanes that change leader.
//!
//! An observation is the leader's proposal that a node's or a lane's state is now some value, usually
//! with an event. The event log keeps each last value, so that a new leader does not record a change
//! again.

use std::collections::VecDeque;
use std::fmt::Display;
use std::time::Duration;

use tidings_broker::IoContext;
use tidings_coordinator::{ConfigRequest, EventLog, Observation, ObservationSubject};
use tidings_protocol::reports::cluster_event;
use tidings_protocol::vitals::{ClusterEvent, EventKind};
use tidings_protocol::wire::{LinkId, RequestId};
use tidings_protocol::{LaneId, Member, Moment, NodeId, Timestamp};

use crate::base::Replicas;
use crate::node_io::NodeIo;

/// While this many events wait for the coordinator, further ones are only logged.
const MAX_QUEUED: usize = 1024;
/// A node records its gaps of each reason together, and at most this often.
const RECORD_GAPS_EVERY: Duration = Duration::from_secs(10);
/// How long the leader lets its observations commit before it proposes what it sees again.
const OBSERVE_AGAIN_AFTER: Duration = Duration::from_millis(200);
/// A node that the leader has never heard is assumed to be starting, not down, for this long.
const STARTING_TIME: Duration = Duration::from_secs(5);
/// A span in which the coordinator had no leader is recorded only if it is this long. An ordinary
/// election is shorter.
const MIN_UNRECORDED_SPAN: Duration = Duration::from_secs(1);

/// The events that this node has yet to get into the event log.
pub struct EventRecorder {
    incarnation: u32,
    queued: VecDeque<ClusterEvent>,
    /// Whether the coordinator has an event from the queue that it has not yet committed.
    is_proposing: bool,
    record_gaps_at: Moment,
    observe_at: Moment,
    /// The last time at which the coordinator is known to have had a leader. After a start, it is the
    /// last time at which this node is known to have been running.
    watched_through: Option<Timestamp>,
}

/// The event for something that `user` did through this node.
pub fn action_event(user: &str, message: impl Display, io: &NodeIo) -> ClusterEvent {
    let mut event = cluster_event(io.time(), EventKind::Action, io.own_name(), message);
    event.user = Some(user.to_owned());
    event
}

impl EventRecorder {
    /// `last_running` is the latest time at which this node's files show it to have been running.
    pub fn new(incarnation: u32, last_running: Option<Timestamp>) -> Self {
        Self {
            incarnation,
            queued: VecDeque::new(),
            is_proposing: false,
            record_gaps_at: Moment(0),
            observe_at: Moment(0),
            watched_through: last_running,
        }
    }

    /// Queues the event for an action that changes nothing in the coordinator's log. The event is
    /// lost if this node dies before the coordinator has it.
    pub fn record_action(&mut self, user: &str, message: impl Display, io: &NodeIo) {
        self.enqueue(action_event(user, message, io));
    }

    /// Queues `event` for the coordinator. If the queue is full, the event goes only to this process's
    /// log.
    fn enqueue(&mut self, event: ClusterEvent) {
        if self.queued.len() < MAX_QUEUED {
            self.queued.push_back(event);
        } else {
            tracing::warn!(
                user = event.user,
                "too many events wait for the coordinator, so this is only logged: {:?}",
                event.message
            );
        }
    }

    /// Notes that the coordinator has decided on one of this node's own proposals, and proposes the
    /// next queued event.
    pub fn handle_decision(&mut self, replicas: &mut Replicas) {
        self.is_proposing = false;
        self.propose_next(replicas);
    }

    /// Proposes the oldest queued event, unless an earlier one awaits its decision. The event stays
    /// queued if the coordinator does not take it.
    fn propose_next(&mut self, replicas: &mut Replicas) {
        if self.is_proposing {
            return;
        }
        let Some(event) = self.queued.front().cloned() else { return };
        if replicas
            .coordinator
            .configure(LinkId::Own, RequestId(0), ConfigRequest::RecordEvent, Some(event))
            .is_ok()
        {
            self.queued.pop_front();
            self.is_proposing = true;
        }
    }

    /// Proposes queued events and the gaps that clients were told of. On the coordinator's leader, also
    /// proposes the changes that it sees in nodes and lanes. Called at each heartbeat.
    pub fn review(&mut self, replicas: &mut Replicas, io: &mut NodeIo) {
        if !io.knows_time() {
            return;
        }
        if io.now() >= self.record_gaps_at {
            self.enqueue_gaps(io);
        }
        self.propose_next(replicas);
        if io.now() >= self.observe_at && replicas.coordinator.replica().is_ready_leader() {
            let observations = self.observe_cluster(replicas, io);
            if observations.is_empty() {
                self.watched_through = Some(io.time());
            } else if replicas.coordinator.propose_observations(observations) {
                self.observe_at = io.now() + OBSERVE_AGAIN_AFTER;
                self.watched_through = Some(io.time());
            }
        } else if replicas.coordinator_leader().is_some_and(|leader| leader != io.me()) {
            self.watched_through = Some(io.time());
        }
    }

    /// Queues one event for each reason for which clients have been told of gaps since the last call.
    fn enqueue_gaps(&mut self, io: &mut NodeIo) {
        for (gap, count) in io.meters.take_gaps() {
            let message =
                format!("{gap} (told {count} {})", if count == 1 { "time" } else { "times" });
            self.enqueue(cluster_event(io.time(), EventKind::Gap, io.own_name(), message));
            self.record_gaps_at = io.now() + RECORD_GAPS_EVERY;
        }
    }

    /// Everything that this node, as the leader, sees differently from the event log.
    fn observe_cluster(&self, replicas: &Replicas, io: &NodeIo) -> Vec<Observation> {
        let event_log = replicas.coordinator.event_log();
        let mut all = Vec::new();
        if let Some(start_and_end) = self.observe_unrecorded_span(event_log, io) {
            all.extend(start_and_end);
        }
        for member in &io.map().members {
            all.extend(self.observe_node(member, event_log, io));
        }
        for (lane, leader) in replicas.lane_ids().zip(replicas.broker.leaders()) {
            if let Some(leader) = leader {
                all.extend(observe_lane(lane, leader, event_log, io));
            }
        }
        all
    }

    /// The start and the end of the span in which the coordinator had no leader. A new leader records
    /// that span, since nodes may have come and gone unseen in it.
    fn observe_unrecorded_span(
        &self,
        event_log: &EventLog,
        io: &NodeIo,
    ) -> Option<[Observation; 2]> {
        let last_event = event_log.since(Timestamp::START, 1).pop().map(|event| event.time);
        let from = self.watched_through?.max(last_event.unwrap_or_default());
        if io.time() - from < MIN_UNRECORDED_SPAN || event_log.last_values.is_empty() {
            return None;
        }
        let observation = |of, time, kind, message| {
            let event = cluster_event(time, kind, io.own_name(), message);
            Observation { subject: of, value: Some(from.0 as u32), event: Some(event) }
        };
        let lost = "the last that is known before the coordinator lost its majority";
        let regained = "the coordinator has a majority again";
        Some([
            observation(ObservationSubject::Unrecorded, from, EventKind::Unrecorded, lost),
            observation(ObservationSubject::Recording, io.time(), EventKind::Recording, regained),
        ])
    }

    /// The observation that a member is down, back or restarted, if the event log does not say so yet.
    /// The observed value is the member's incarnation, or `None` while it is down.
    fn observe_node(
        &self,
        member: &Member,
        event_log: &EventLog,
        io: &NodeIo,
    ) -> Option<Observation> {
        let Member { id, ref name, .. } = *member;
        let liveness = io.mesh.liveness();
        let silence = liveness.suspected_for(id, io.now());
        let value = if id == io.me() {
            Some(self.incarnation)
        } else if silence.is_some() {
            None
        } else {
            Some(io.mesh.heartbeat_if_reachable(id)?.incarnation)
        };
        let of = ObservationSubject::Node(id);
        let recorded = event_log.last_values.get(&of).copied();
        let is_starting = silence.is_some_and(|silence| silence < STARTING_TIME)
            && liveness.suspicion_counts().all(|(other, _)| other != id);
        if recorded == Some(value) || is_starting {
            return None;
        }
        let last_heartbeat = liveness.last_heartbeat(id);
        let (kind, message) = match (recorded, value) {
            // A node that is running when first seen has its value recorded, with no event.
            (None, Some(_)) => return Some(Observation { subject: of, value, event: None }),
            (_, None) if last_heartbeat.is_stopping => (EventKind::Down, "has been stopped"),
            (_, None) if last_heartbeat.is_disk_stalled => (EventKind::Down, "has a stalled disk"),
            (_, None) => (EventKind::Down, "has stopped answering"),
            (Some(None), Some(_)) => (EventKind::Up, "is back"),
            (Some(Some(_)), Some(_)) => (EventKind::Up, "has restarted"),
        };
        let time = io.time() - silence.unwrap_or_default();
        let event = cluster_event(time, kind, name.clone(), format_args!("{name} {message}"));
        Some(Observation { subject: of, value, event: Some(event) })
    }
}

/// The observation that `leader` leads `lane`, if the event log does not say so yet. A lane's first
/// leader is recorded with no event.
fn observe_lane(
    lane: LaneId,
    leader: NodeId,
    event_log: &EventLog,
    io: &NodeIo,
) -> Option<Observation> {
    let of = ObservationSubject::Lane(lane);
    let recorded = event_log.last_values.get(&of).copied().flatten().map(NodeId);
    if recorded == Some(leader) {
        return None;
    }
    let event = recorded.map(|old| {
        let name = io.map().name(leader);
        let message = format!("lane {lane} has passed from {} to {name}", io.map().name(old));
        cluster_event(io.time(), EventKind::Leader, name, message)
    });
    Some(Observation { subject: of, value: Some(leader.0), event })
}
