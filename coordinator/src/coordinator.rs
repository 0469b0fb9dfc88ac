//! One node's replica of the coordinator. The node feeds it messages and polls it.
//!
//! It applies committed entries to the [`State`], and keeps asking the leader for the one entry that
//! its node most needs. While it leads, it also proposes what other nodes ask for, and moves replicas.
//!
//! The *map* lists the cluster's members and the *placement*: which nodes store the lanes, and
//! which vote in the coordinator. A placement is *settled* once every Raft group has the members
//! that it names.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tidings_protocol::planted::Bug;
use tidings_protocol::vitals::ClusterEvent;
use tidings_protocol::wire::{LinkId, Refusal, RequestId};
use tidings_protocol::{ClusterMap, FeatureLevels, Member, Moment, NodeId, Rules, Settings};
use tidings_replication::{
    Disk, DiskJob, Output, ReadIndexRound, Replica, ReplicaConfig, StorageError,
};

use crate::changes::{ConfigRequest, PendingChanges, Requester};
use crate::event_log::{EventLog, Observation};
use crate::message::{CoordinatorMessage, Entry};
use crate::placement::{Presence, plan_replica_set};
use crate::registry::Registry;
use crate::state::State;
use crate::stored::{decode_entry, decode_state, encode_entry, encode_state};

/// How often a node repeats a request to the leader, until it has applied the entry.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// An action for the node to carry out, or an event for it to act on.
#[derive(Debug)]

pub enum CoordinatorOutput {
    /// A message for another node's coordinator. It may be lost, since it is repeated if needed.
    Send {
        /// The other node.
        to: NodeId,
        /// The argument for that node's [`Coordinator::handle_message`].
        message: CoordinatorMessage,
    },
    /// A job whose result must be given to [`Replica::handle_disk`].
    Disk(DiskJob),
    /// The response to [`Coordinator::configure`].
    Configured {
        /// The link that was given to `configure`.
        link: LinkId,
        /// The request id that was given to `configure`.
        id: RequestId,
        /// `Ok` once the change is committed and has been applied on this node.
        result: Result<(), Refusal>,
    },
    /// The replica's files cannot be used, and the node must stop.
    Failed(StorageError),
}

/// One replica of the coordinator. It also keeps its own node's description in the map up to date.
pub struct Coordinator {
    replica: Replica,
    state: State,
    /// This node as it describes itself.
    own_member: Member,
    /// The feature levels that this node knows.
    feature_levels: FeatureLevels,
    /// The map that this node started with.
    initial_map: ClusterMap,
    /// The version of the placement that this node has seen every lane reach.
    lanes_placement_version: Option<u64>,
    pending_changes: PendingChanges,
    /// The entry that this node last asked the leader for.
    last_requested: Option<Entry>,
    next_request_at: Moment,
    /// The entries to propose as leader: the newest that each node has asked for.
    requested_entries: BTreeMap<NodeId, Entry>,
    /// The entry to propose as leader that came of the last review of the placement.
    placement_entry: Option<Entry>,
    reached_read_index: ReadIndexRound,
}

impl Coordinator {
    /// Opens the replica's files. `own_member` describes this node, and `initial_map` is the map that it has saved.
    pub fn open(
        disk: &mut dyn Disk,
        config: &ReplicaConfig,
        (own_member, initial_map): (Member, ClusterMap),
        now: Moment,
    ) -> Result<Self, StorageError> {
        let (replica, state) = Replica::open(disk, config, now)?;
        let feature_levels =
            own_member.build.as_ref().map(|build| build.feature_levels).unwrap_or_default();
        Ok(Self {
            replica,
            state: decode_state(&state, feature_levels)?,
            feature_levels,
            own_member,
            initial_map,
            lanes_placement_version: None,
            pending_changes: PendingChanges::new(config.me, config.boot),
            last_requested: None,
            next_request_at: now,
            requested_entries: BTreeMap::new(),
            placement_entry: None,
            reached_read_index: ReadIndexRound::default(),
        })
    }

    /// The Raft replica, for the work that the node does alike for every Raft group, such as
    /// passing in the results of disk jobs. Only the coordinator may poll it.
    pub fn replica(&mut self) -> &mut Replica {
        &mut self.replica
    }

    /// The latest round of [`Replica::request_read_index`] that the state has caught up with.
    pub fn reached_read_index(&self) -> ReadIndexRound {
        self.reached_read_index
    }

    /// The members and invitations, or `None` until this replica has applied the cluster's first map.
    pub fn registry(&self) -> Option<&Registry> {
        self.state.registry.as_ref()
    }

    /// The QoS rules as of the last applied entry.
    pub fn rules(&self) -> &Rules {
        &self.state.applied_settings.rules
    }

    /// The policies, channels, users and other settings as of the last applied entry.
    pub fn settings(&self) -> &Arc<Settings> {
        &self.state.applied_settings.settings
    }

    /// The cluster's events as of the last applied entry.
    pub fn event_log(&self) -> &EventLog {
        &self.state.event_log
    }

    /// Asks for a change, and for `event` to be recorded if it succeeds. The response is
    /// [`CoordinatorOutput::Configured`], unless too many changes wait and this returns an error.
    pub fn configure(
        &mut self,
        link: LinkId,
        id: RequestId,
        request: ConfigRequest,
        event: Option<ClusterEvent>,
    ) -> Result<(), String> {
        self.next_request_at = Moment(0);
        self.pending_changes.push(Requester { link, id }, request, event)
    }

    /// Proposes what this node has seen of nodes and lanes, for the event log. Returns whether it
    /// did, which only a ready leader can. The proposal may still be lost.
    pub fn propose_observations(&mut self, observations: Vec<Observation>) -> bool {
        let can_propose = self.replica.can_propose() && self.replica.has_delivered_all_outputs();
        if can_propose {
            self.replica.propose(vec![encode_entry(&Entry::Observe(observations))]);
        }
        can_propose
    }

    /// Has a leader decide, by each node's `presence`, whether to move replicas or forget a leaving node.
    /// Every node calls this periodically. `lanes_placement_version` is the version of the placement that
    /// this node's replicas of all lanes have reached, if they have.
    pub fn review_placement(
        &mut self,
        lanes_placement_version: Option<u64>,
        presence: impl Fn(NodeId) -> Presence,
    ) {
        self.lanes_placement_version = lanes_placement_version;
        if self.needed_entry() != self.last_requested {
            self.next_request_at = Moment(0);
        }
        if self.replica.is_ready_leader()
            && let Some(registry) = self.registry()
        {
            self.placement_entry = self.decide_placement(registry, presence);
        }
    }

    /// The entry that moves replicas if any should move, or else one that forgets a node which has left.
    fn decide_placement(
        &self,
        registry: &Registry,
        presence: impl Fn(NodeId) -> Presence,
    ) -> Option<Entry> {
        let map = &registry.map;
        let planned = plan_replica_set(map, &presence);
        if planned != map.placement.target {
            return Some(Entry::Place(map.version, planned));
        }
        let can_forget = |member: &&Member| {
            let has_clients = matches!(presence(member.id), Presence::Up { has_clients: true, .. });
            // A placement that never settled may have made a voter that the map no longer names as one.
            let may_vote =
                self.replica.may_need_vote_of(member.id) && !Bug::ForgottenVoter.is_planted();
            !has_clients && registry.may_forget(member) && !may_vote
        };
        map.members.iter().find(can_forget).map(|member| Entry::Forget(member.id))
    }

    /// Takes a message from node `from`. Returns false for one that no replica would send.
    #[must_use]
    pub fn handle_message(&mut self, from: NodeId, message: CoordinatorMessage) -> bool {
        match message {
            CoordinatorMessage::Raft(message) => self.replica.handle_message(from, message),
            CoordinatorMessage::Propose(entry) => {
                // An entry kept for a later term could undo a newer change. Its sender repeats it instead.
                if self.replica.leader() == Some(self.own_member.id) {
                    self.requested_entries.insert(from, *entry);
                }
                true
            }
        }
    }

    /// When `poll` must next be called, if nothing else happens.
    pub fn deadline(&self) -> Moment {
        self.replica.deadline().min(self.next_request_at)
    }

    /// The next output, or `None` if there is nothing to do until the next input or the deadline.
    pub fn poll(&mut self, now: Moment) -> Option<CoordinatorOutput> {
        loop {
            let output = if let Some(output) = self.replica.poll(now) {
                self.handle_replica_output(output, now)
            } else if now >= self.next_request_at {
                self.fail_change_with_missed_outcome().or_else(|| self.request_needed_entry(now))
            } else if self.propose_waiting_entries()
                || self.replica.checkpoint_if_due(|| encode_state(&self.state))
            {
                // The replica now has more to do.
                continue;
            } else {
                return None;
            };
            if output.is_some() {
                return output;
            }
        }
    }

    /// Acts on one of the replica's outputs, and returns whatever comes of it for the node.
    fn handle_replica_output(&mut self, output: Output, now: Moment) -> Option<CoordinatorOutput> {
        match output {
            Output::Send { to, message } => {
                let message = CoordinatorMessage::Raft(message);
                return Some(CoordinatorOutput::Send { to, message });
            }
            Output::Disk(job) => return Some(CoordinatorOutput::Disk(job)),
            Output::Failed(error) => return Some(CoordinatorOutput::Failed(error)),
            Output::Committed(entry) => {
                let output = self.apply(&entry);
                if self.needed_entry() != self.last_requested {
                    self.next_request_at = now;
                }
                return output;
            }
            Output::Restored(state) => match decode_state(&state, self.feature_levels) {
                Ok(state) => {
                    self.state = state;
                    self.next_request_at = now;
                }
                Err(error) => return Some(CoordinatorOutput::Failed(error)),
            },
            Output::Leader(leader) => {
                if leader != Some(self.own_member.id) {
                    self.requested_entries.clear();
                }
                self.next_request_at = now;
            }
            Output::ReadyToLead { .. } | Output::Discarded(_) => {}
            Output::ReadIndexReached(round) => self.reached_read_index = round,
            Output::Scanned { .. } | Output::RangesRead(_) => {
                unreachable!("the coordinator never scans")
            }
        }
        None
    }

    /// Applies a committed entry. If it is a change that was asked for on this node, returns the response.
    fn apply(&mut self, entry: &[u8]) -> Option<CoordinatorOutput> {
        let entry = match decode_entry(entry) {
            Ok(entry) => entry,
            Err(error) => return Some(CoordinatorOutput::Failed(error)),
        };
        let applied = self.state.apply(entry);
        // The entries that follow a finalization may be of kinds that this release cannot read.
        let level = self.state.feature_level().max(self.feature_levels.oldest);
        if let Err(advice) = self.feature_levels.check(level) {
            return Some(CoordinatorOutput::Failed(StorageError::FeatureLevel(advice)));
        }
        let (applied, result) = applied?;
        let Requester { link, id } =
            self.pending_changes.pop_oldest_if(|change| *change == applied)?;
        Some(CoordinatorOutput::Configured { link, id, result })
    }

    /// If this node's oldest pending change was applied without its outcome being seen here, as
    /// when it came within a snapshot, returns a response that tells the requester so.
    fn fail_change_with_missed_outcome(&mut self) -> Option<CoordinatorOutput> {
        let applied = &self.state.applied_settings;
        let Requester { link, id } =
            self.pending_changes.pop_oldest_if(|change| applied.has_applied(change.id))?;
        let reason = "the change was put to the coordinator, but this node missed the outcome; look whether it was made";
        Some(CoordinatorOutput::Configured {
            link,
            id,
            result: Err(Refusal::Refused(reason.into())),
        })
    }

    /// The entry that this node most needs in the log, if any. In order: the cluster's first map,
    /// its own up-to-date description, word that the placement has settled, and its oldest pending
    /// change.
    fn needed_entry(&self) -> Option<Entry> {
        let Some(Registry { map, .. }) = self.registry() else {
            return Some(Entry::Bootstrap(self.initial_map.clone()));
        };
        let is_outdated = |known: &Member| *known != known.updated_by(&self.own_member);
        if map.member(self.own_member.id).is_some_and(is_outdated) {
            return Some(Entry::Register(self.own_member.clone()));
        }
        let placement = &map.placement;
        if !placement.is_settled
            && self.lanes_placement_version == Some(placement.version)
            && self.replica.has_target_members()
        {
            return Some(Entry::Settle(placement.version));
        }
        self.pending_changes.oldest().cloned().map(Entry::Configure)
    }

    /// Asks the leader for the needed entry, and sets the time to ask again. Returns the message to send,
    /// if another node leads.
    fn request_needed_entry(&mut self, now: Moment) -> Option<CoordinatorOutput> {
        self.last_requested = self.needed_entry();
        let Some(entry) = self.last_requested.clone() else {
            self.next_request_at = Moment::NEVER;
            return None;
        };
        self.next_request_at = now + RETRY_INTERVAL;
        let leader = self.replica.leader()?;
        if leader == self.own_member.id {
            self.requested_entries.insert(leader, entry);
            return None;
        }
        Some(CoordinatorOutput::Send {
            to: leader,
            message: CoordinatorMessage::Propose(entry.into()),
        })
    }

    /// Has a ready leader propose every entry that waits. Returns whether it proposed any.
    fn propose_waiting_entries(&mut self) -> bool {
        let has_entries = self.placement_entry.is_some() || !self.requested_entries.is_empty();
        if !has_entries || !self.replica.can_propose() {
            return false;
        }
        let requested = std::mem::take(&mut self.requested_entries).into_values();
        let entries = self.placement_entry.take().into_iter().chain(requested);
        self.replica.propose(entries.map(|entry| encode_entry(&entry)).collect());
        true
    }
}
