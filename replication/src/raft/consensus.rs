//! Drives the `raft` crate: feeds it messages and ticks, and turns each of its `Ready`s into log
//! changes and outputs. Only the [`Replica`](super::Replica) calls it.
//!
//! A leader's appends may leave before its own copy is synced. A vote or an acknowledgement leaves
//! only once everything before it is on disk.
//!
//! The *state machine* is the replica's caller, a lane or the coordinator, and *commands* are the entries
//! that it proposes. The *target* is the members that the group should have. A peer is *suspected* while
//! the failure detector takes it for dead.

use bytes::Bytes;
use raft::eraftpb::{Entry, Message, MessageType};
use raft::{INVALID_ID, SnapshotStatus, StateRole};
use tidings_protocol::planted::Bug;
use tidings_protocol::{Moment, NodeId};

use super::config::ReplicaConfig;
use super::election::Election;
use super::held_messages::{AwaitingWrite, HeldMessages};
use super::membership::Membership;
use super::message::{ConsensusMessage, Content, LastAcknowledgement, move_base_into_snapshot};
use super::output::{Output, OutputQueue};
use super::piggyback;
use super::raw_node::{self, RawNode};
use super::read_index::{ReadIndex, ReadIndexRound};
use crate::log::{Log, Snapshot};
use crate::members::{IdChange, Members, TargetMembers, is_membership, node_of};

/// A leader takes no proposal while this much of its log is unapplied.
const MAX_UNAPPLIED_BYTES: usize = 4 << 20;
/// A follower ignores further entries while this much waits for its disk, and its leader sends them again.
const MAX_UNWRITTEN_BYTES: usize = 16 << 20;

/// What came of a message from another replica.
pub enum StepOutcome {
    /// Raft took the message, or it could safely be dropped.
    Handled,
    /// No correct replica would send the message.
    Invalid,
    /// The leader's log begins after entry `base`, which this replica lacks, so it must pull a snapshot.
    NeedsSnapshot { base: u64 },
    /// The log ends at entry `found`, though this replica once acknowledged entry `promised`.
    LogShortened { found: u64, promised: u64 },
}

/// The Raft protocol of one replica. It owns the log, since the `raft` crate does.
pub struct Consensus {
    me: NodeId,
    raw: RawNode,
    membership: Membership,
    election: Election,
    read_index: ReadIndex,
    held: HeldMessages,
    last_acknowledgement: LastAcknowledgement,
    /// The leader and term as of the last [`Output::Leader`].
    announced: (Option<NodeId>, u64),
    /// The term of the last committed entry that was queued for the state machine.
    applied_term: u64,
    /// Whether the state machine has taken [`Output::ReadyToLead`], and no [`Output::Leader`] since.
    is_state_machine_ready: bool,
    /// The commit index at the last tick. A follower that has that much counts as caught up.
    committed_at_last_tick: u64,
}

impl Consensus {
    /// Starts Raft on `log` as a follower, with the members of the log's last checkpoint.
    pub fn new(log: Log, config: &ReplicaConfig) -> Self {
        let members = log.last_snapshot().members.clone();
        let raw = raw_node::start(log, config.me, &members, &config.target_members);
        let may_have_lost_power =
            config.may_have_lost_power || Bug::EveryRestartInDoubt.is_planted();
        let mut election =
            Election::new(config.me, config.timing, raw.raft.term, may_have_lost_power);
        election.set_voters(&members, &config.target_members);
        Self {
            me: config.me,
            membership: Membership::new(config.me, members, config.target_members.clone()),
            election,
            read_index: ReadIndex::new(config.me, config.boot),
            held: HeldMessages::default(),
            last_acknowledgement: LastAcknowledgement::default(),
            announced: (None, raw.raft.term),
            applied_term: 0,
            is_state_machine_ready: false,
            committed_at_last_tick: 0,
            raw,
        }
    }

    pub fn log(&self) -> &Log {
        self.raw.store()
    }

    pub fn log_mut(&mut self) -> &mut Log {
        self.raw.mut_store()
    }

    pub fn membership(&self) -> &Membership {
        &self.membership
    }

    /// The peers to fetch history from, and the log. One call gives both so that both can be borrowed at
    /// once.
    pub fn history_peers_and_log(&mut self) -> (&[NodeId], &mut Log) {
        (self.membership.history_peers(), self.raw.mut_store())
    }

    /// The group's leader, or `None` if this replica knows of none or suspects it.
    pub fn leader(&self) -> Option<NodeId> {
        Some(self.raw.raft.leader_id).filter(|&id| id != INVALID_ID).map(node_of)
    }

    fn is_leader(&self) -> bool {
        self.raw.raft.state == StateRole::Leader
    }

    /// Whether the applied members include this replica under its present Raft id. A replica that has lost
    /// its files has a new id, and is no member until a leader has swapped that id in.
    pub fn is_member(&self) -> bool {
        self.membership.applied().id_of(self.me) == Some(self.raw.raft.id)
    }

    /// True once this replica leads and its state machine has taken every entry of earlier terms.
    pub fn is_ready_leader(&self) -> bool {
        (self.is_state_machine_ready || Bug::LeadBeforeApplied.is_planted())
            && self.is_leader()
            && self.applied_term == self.raw.raft.term
    }

    /// Whether this is a ready leader that is not transferring its leadership, and has room for more
    /// entries.
    pub fn can_propose(&self) -> bool {
        self.is_ready_leader()
            && self.raw.raft.lead_transferee.is_none()
            && self.log().unapplied_bytes() < MAX_UNAPPLIED_BYTES
    }

    /// When [`campaign_if_due`](Self::campaign_if_due) must next be called.
    pub fn deadline(&self) -> Moment {
        self.election.deadline()
    }

    /// Appends commands to the log. Call it only if `can_propose`.
    pub fn propose(&mut self, commands: Vec<Bytes>) {
        raw_node::propose(&mut self.raw, commands);
    }

    /// Has the next `advance` ask for the leader's commit index. Returns the round that is reported once
    /// this replica has applied that much.
    pub fn request_read_index(&mut self) -> ReadIndexRound {
        self.read_index.request()
    }

    /// Sets the members that a leader moves the group toward, which also decide the order of campaigns.
    pub fn set_target_members(&mut self, target: TargetMembers) {
        self.membership.set_target(target);
        self.election.set_voters(self.membership.applied(), self.membership.target());
    }

    /// Notes the members of an applied entry or a snapshot, and updates the order of campaigns.
    fn set_applied_members(&mut self, members: Members) {
        self.membership.set_applied(members);
        self.election.set_voters(self.membership.applied(), self.membership.target());
    }

    /// Notes that the state machine is taking this output. It is ready to lead from when it takes
    /// `Output::ReadyToLead` until it takes the next `Output::Leader`.
    pub fn note_delivered(&mut self, output: &Output) {
        match output {
            Output::Leader(_) => self.is_state_machine_ready = false,
            Output::ReadyToLead { .. } => self.is_state_machine_ready = true,
            _ => {}
        }
    }

    /// Gives Raft a message from another replica. Raft does not see one that is meant for an old id of this
    /// replica, does not fit this log, must wait for the disk or for other pre-votes, or calls for a
    /// snapshot.
    pub fn step(&mut self, mut message: Message, outputs: &mut OutputQueue) -> StepOutcome {
        let from = node_of(message.from);
        let my_id = self.raw.raft.id;
        let last_index = self.raw.raft.raft_log.last_index();
        let is_stale = message.term < self.raw.raft.term;
        if message.msg_type == MessageType::MsgRequestPreVoteResponse {
            self.election.note_pre_vote_response(piggyback::take_power_loss_flag(&mut message));
        }
        if message.to != my_id {
            let change = IdChange { old: message.to, new: my_id };
            outputs.push_back(Output::send(from, Content::Rejoin(change)));
            return StepOutcome::Handled;
        }
        match message.msg_type {
            MessageType::MsgAppend
                if !message.entries.is_empty()
                    && self.log().tail().queued_bytes() >= MAX_UNWRITTEN_BYTES =>
            {
                return StepOutcome::Handled;
            }
            // A leader's heartbeat commits only entries that this replica told it were on disk.
            MessageType::MsgHeartbeat if !is_stale && message.commit > last_index => {
                return StepOutcome::LogShortened { found: last_index, promised: message.commit };
            }
            // Only in an earlier term can a follower have acknowledged more than this log holds.
            MessageType::MsgAppendResponse if message.index > last_index && !message.reject => {
                return if is_stale { StepOutcome::Handled } else { StepOutcome::Invalid };
            }
            MessageType::MsgRequestPreVoteResponse
                if !message.reject && !self.election.admit_pre_vote(from) =>
            {
                return StepOutcome::Handled;
            }
            MessageType::MsgSnapshot => {
                if !raw_node::has_committed_entry(&self.raw, message.index, message.log_term) {
                    return StepOutcome::NeedsSnapshot { base: message.index };
                }
                // Raft restores nothing from a point that its log has, and only responds.
                move_base_into_snapshot(&mut message);
            }
            _ => {}
        }
        let result = if self.proves_leadership(&message) {
            raw_node::answer_read_index_at_once(&mut self.raw, message)
        } else {
            self.raw.step(message)
        };
        self.forget_suspected_leader();
        match result {
            // The sender may be a member whom this replica does not know yet, or no longer.
            Ok(()) | Err(raft::Error::StepPeerNotFound) => StepOutcome::Handled,
            Err(_) => StepOutcome::Invalid,
        }
    }

    /// Whether the message is a read-index request whose sender makes a majority with this leader. Each of the two
    /// was in this term after the read began, so no later leader can have committed anything before it.
    fn proves_leadership(&self, message: &Message) -> bool {
        let voters = &self.membership.applied().voters;
        piggyback::read_index_requester_term(message) == Some(self.raw.raft.term)
            && voters.len() <= 3
            && voters.contains(&self.raw.raft.id)
            && voters.contains(&message.from)
    }

    /// Has a leader swap a node's old Raft id for its new one, which a replica takes when damage
    /// may have made it forget a vote or an entry. A node may ask this only for itself.
    pub fn handle_rejoin(&mut self, from: NodeId, change: IdChange) {
        if node_of(change.old) == from
            && node_of(change.new) == from
            && let Some(next) = self.membership.applied().with_id_change(change)
        {
            self.try_propose_members(&next);
        }
    }

    /// Proposes new members if that is possible now. They depend on nothing in the state machine, so
    /// unlike a command they need not wait until it has taken all outputs.
    fn try_propose_members(&mut self, next: &Members) {
        if self.can_propose() && self.membership.try_begin_change() {
            raw_node::propose(&mut self.raw, vec![next.to_entry()]);
        }
    }

    /// Takes the failure detector's verdict on a peer. A suspected peer is no longer followed or handed the
    /// leadership. When a member comes back, a leader sends heartbeats at once.
    pub fn handle_suspicion(&mut self, peer: NodeId, is_suspected: bool, now: Moment) {
        self.election.set_suspected(peer, is_suspected, now);
        self.forget_suspected_leader();
        if is_suspected && self.raw.raft.lead_transferee.map(node_of) == Some(peer) {
            self.raw.raft.abort_leader_transfer();
        }
        if !is_suspected && self.membership.applied().id_of(peer).is_some() {
            self.raw.ping();
        }
    }

    /// A follower that believes in a leader refuses to vote, which would slow the election to
    /// Raft's own timeout. Forgetting the leader is safe, since nothing here rests on a lease.
    fn forget_suspected_leader(&mut self) {
        if self.leader().is_some_and(|leader| self.election.is_suspected(leader)) {
            self.raw.raft.leader_id = INVALID_ID;
        }
    }

    /// Has a leader probe the peer again, since messages on the previous link may have been lost.
    pub fn handle_new_link(&mut self, peer: NodeId) {
        self.last_acknowledgement = LastAcknowledgement::default();
        if let Some(id) = self.membership.applied().id_of(peer) {
            self.raw.report_unreachable(id);
            self.raw.ping();
        }
    }

    /// Sends entries that were read from disk to the followers that wait for them, if this replica still leads.
    pub fn send_fetched(&mut self, entries: Vec<Entry>) {
        if self.is_leader() {
            raw_node::send_fetched(&mut self.raw, entries);
        }
    }

    /// Advances Raft's clock by one tick, and repeats any unanswered read-index request. A leader also
    /// takes its next step toward the target members or the preferred leader.
    pub fn tick(&mut self, now: Moment) {
        self.raw.tick();
        self.read_index.retry();
        let committed = self.raw.raft.raft_log.committed;
        let caught_up_index = std::mem::replace(&mut self.committed_at_last_tick, committed);
        if self.is_leader() {
            self.move_toward_target(caught_up_index, now);
        }
    }

    /// Has a leader transfer its leadership to a preferred voter, or else take one step toward the target
    /// members. A follower counts as caught up if it is not suspected and has `caught_up_index`.
    fn move_toward_target(&mut self, caught_up_index: u64, now: Moment) {
        let members = self.membership.applied();
        let target = self.membership.target();
        let is_caught_up = |id| {
            let progress = self.raw.raft.prs().get(id);
            !self.election.is_suspected(node_of(id))
                && progress.is_some_and(|progress| progress.matched >= caught_up_index)
        };
        let can_lead = |node| members.id_of(node).is_some_and(is_caught_up);
        let successor = self.election.choose_successor(target, can_lead, now);
        if let Some(id) = successor.and_then(|node| members.id_of(node)) {
            self.raw.transfer_leader(id);
            self.election.note_transfer_attempt(now);
        } else if let Some(next) = members.step_toward(target, self.raw.raft.id, is_caught_up) {
            self.try_propose_members(&next);
        }
    }

    /// Starts an election if it is this replica's turn. Call it after every change to the group.
    pub fn campaign_if_due(&mut self, now: Moment) {
        let raft = &self.raw.raft;
        let is_passive =
            self.leader().is_some() || !self.membership.applied().voters.contains(&raft.id);
        if self.election.should_campaign(is_passive, raft.term, raft.raft_log.last_term(), now) {
            self.raw.campaign().expect("a voter may campaign");
        }
    }

    /// Announces any new leader, makes any waiting read-index request, and handles all that Raft has ready.
    pub fn advance(&mut self, outputs: &mut OutputQueue) {
        let leader = self.leader();
        let term = self.raw.raft.term;
        if self.announced != (leader, term) {
            self.announced = (leader, term);
            outputs.push_back(Output::Leader(leader));
            self.membership.end_change();
            self.read_index.retry();
        }
        if let Some(context) = self.read_index.take_request() {
            // A request that Raft drops is made again at the next tick.
            self.raw.raft.step(piggyback::read_index_request(context, term)).ok();
        }
        while self.raw.has_ready() {
            self.handle_ready(outputs);
        }
    }

    /// Handles one of Raft's `Ready`s: queues its vote and entries for the disk, applies what is committed,
    /// and sends its messages. Those that vouch for the disk are held until the write has finished.
    fn handle_ready(&mut self, outputs: &mut OutputQueue) {
        let mut ready = self.raw.ready();
        let leader_messages = ready.take_messages();
        if let Some(state) = ready.hs() {
            self.log_mut().set_vote(state.term, state.vote);
        }
        let discarded = self.log_mut().append(ready.take_entries());
        if !discarded.is_empty() {
            outputs.push_back(Output::Discarded(discarded));
        }
        for response in ready.take_read_states() {
            self.read_index.handle_response(&response.request_ctx, response.index);
        }
        let membership_entries = self.apply_committed(ready.take_committed_entries(), outputs);
        // These follow the committed entries, so that subscribers hear of a commit before followers do.
        self.send(leader_messages, outputs);
        let ready_number = ready.number();
        let messages = ready.take_persisted_messages();
        self.raw.advance_append_async(ready);
        self.raw.advance_apply();
        for data in membership_entries {
            self.apply_membership(&data);
        }
        if self.log().tail().is_synced() {
            self.release(AwaitingWrite { ready_number, messages }, outputs);
        } else {
            self.held.hold(ready_number, messages, self.raw.store());
        }
    }

    /// Moves committed entries into history, and queues their commands for the state machine. Returns the data
    /// of the membership entries, which can be applied only once Raft has its `Ready` back.
    fn apply_committed(&mut self, entries: Vec<Entry>, outputs: &mut OutputQueue) -> Vec<Bytes> {
        let mut membership_entries = Vec::new();
        for entry in entries {
            debug_assert!(entry.index <= self.raw.raft.raft_log.committed, "applied <= committed");
            self.log_mut().apply_next();
            let begins_term = std::mem::replace(&mut self.applied_term, entry.term) != entry.term;
            if begins_term && entry.term == self.raw.raft.term {
                // Every earlier entry is queued by now, and a term's first entry is never a command.
                let missed_voters = self.election.take_missed_voters();
                if self.is_leader() {
                    outputs.push_back(Output::ReadyToLead { missed_voters });
                }
            }
            if entry.data.is_empty() {
                // This is a new leader's first entry, after which it answers read-index requests.
                self.read_index.retry();
            } else if is_membership(&entry.data) {
                membership_entries.push(entry.data);
            } else {
                outputs.push_back(Output::Committed(entry.data));
            }
        }
        membership_entries
    }

    /// Puts a committed membership entry into effect, after which a leader may propose the next change.
    fn apply_membership(&mut self, data: &[u8]) {
        if let Some(next) = Members::from_entry(data) {
            raw_node::change_members(&mut self.raw, self.membership.applied(), &next);
            self.set_applied_members(next);
            // Without a checkpoint, a restart would go back to asking the old members for their votes.
            self.log_mut().demand_checkpoint();
        }
        self.membership.end_change();
    }

    /// Queues an output for each read-index round whose entry has been applied.
    pub fn report_reached_read_indexes(&mut self, outputs: &mut OutputQueue) {
        while let Some(round) = self.read_index.take_reached(self.raw.store().applied()) {
            outputs.push_back(Output::ReadIndexReached(round));
        }
    }

    /// Starts a write of the log's queued changes, unless there are none or a write is in progress.
    pub fn start_write(&mut self, outputs: &mut OutputQueue) {
        if let Some(job) = self.log_mut().take_write() {
            self.held.start_write();
            outputs.push_back(Output::Disk(job));
        }
    }

    /// Notes that the write in progress has succeeded, and sends the messages that waited for it.
    pub fn finish_write(&mut self, outputs: &mut OutputQueue) {
        self.log_mut().finish_write();
        let held = self.held.finish_write();
        self.release(held, outputs);
    }

    /// Tells Raft that a `Ready` is on disk, and sends the messages that depended on that.
    fn release(&mut self, held: AwaitingWrite, outputs: &mut OutputQueue) {
        self.raw.on_persist_ready(held.ready_number);
        self.send(held.messages, outputs);
    }

    /// Queues Raft's messages as outputs, in their wire form. Redundant acknowledgements are dropped.
    fn send(&mut self, mut messages: Vec<Message>, outputs: &mut OutputQueue) {
        // Raft walks its followers in the order of a hash table, which differs from run to run.
        messages.sort_by_key(|message| message.to);
        for mut message in messages {
            if self.last_acknowledgement.check_redundant(&message) {
                continue;
            }
            match message.msg_type {
                MessageType::MsgRequestPreVoteResponse if self.election.may_have_lost_power() => {
                    piggyback::set_power_loss_flag(&mut message);
                }
                // Raft then tells the follower again after each heartbeat, until it has caught up.
                MessageType::MsgSnapshot => {
                    self.raw.report_snapshot(message.to, SnapshotStatus::Failure);
                }
                _ => {}
            }
            let to = node_of(message.to);
            if let Some(message) = ConsensusMessage::from_raft(message, self.raw.raft.id) {
                outputs.push_back(Output::send(to, Content::Consensus(message)));
            }
        }
    }

    /// Whether a fetched snapshot is still of use. This replica may since have been elected, or caught up by the log.
    pub fn needs_snapshot(&self, snapshot: &Snapshot) -> bool {
        !self.is_leader()
            && !raw_node::has_committed_entry(&self.raw, snapshot.applied, snapshot.term)
    }

    /// Starts Raft afresh, as after a restart, once a snapshot has been installed in the log.
    pub fn restart_from_snapshot(&mut self) {
        let log = raw_node::take_log(&mut self.raw);
        self.restart(log);
    }

    /// Replaces the log by an empty one that knows no members, and starts Raft under a new id, which is
    /// made from `new_incarnation`.
    pub fn discard_log(&mut self, new_incarnation: u32) {
        let log = raw_node::take_log(&mut self.raw).discard(new_incarnation);
        self.membership.end_change();
        self.held = HeldMessages::default();
        self.restart(log);
    }

    /// Starts Raft on `log`, with the members of its snapshot.
    fn restart(&mut self, log: Log) {
        let members = log.last_snapshot().members.clone();
        self.raw = raw_node::start(log, self.me, &members, self.membership.target());
        self.set_applied_members(members);
    }
}
