//! One member of a Raft group: the `raft` crate, its log, and the rules on what must be on disk
//! before a message leaves.

mod barrier;
mod election;
mod message;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use raft::eraftpb::{Entry, Message, MessageType};
use raft::{INVALID_ID, ProgressState, RawNode, StateRole};
use tidings_protocol::{Moment, NodeId, Timestamp, Track};

use self::barrier::Barrier;
pub use self::barrier::Round;
use self::election::Election;
pub use self::message::RaftMessage;
use crate::log::{Block, Log, Vote};
use crate::{Disk, DiskDone, DiskJob, LogSizes, StorageError, Summary, Timing};

const TICKS_PER_ELECTION: usize = 10;
/// Together these bound what a leader has in flight to each follower.
const MESSAGE_BYTES: u64 = 256 << 10;
const MESSAGES_IN_FLIGHT: usize = 32;
/// A leader takes no proposal while this much of its log is unapplied.
const UNAPPLIED_BYTES: usize = 4 << 20;

#[derive(Clone, Debug)]
pub struct ReplicaConfig {
    pub me: NodeId,
    /// In the order in which they campaign. The first leads whenever it is well.
    pub voters: Vec<NodeId>,
    /// The same on every replica of this group, and different from other groups'.
    pub salt: u32,
    /// Different each time the node starts.
    pub boot: u64,
    pub timing: Timing,
    pub sizes: LogSizes,
    pub summarize: fn(&[u8]) -> Option<Summary>,
}

#[derive(Debug)]
pub enum Output {
    Send {
        to: NodeId,
        message: RaftMessage,
    },
    Disk(DiskJob),
    /// The next entry that is synced on a majority, this replica among them.
    Committed(Bytes),
    /// The leader or the term changed. Proposals that have not come out as `Committed` may be lost.
    Leader(Option<NodeId>),
    /// Everything committed before that [`Replica::barrier`] call has come out.
    Reached(Round),
    /// Answers [`Replica::scan`]: the entries hold all that was asked for through the time given.
    Scanned {
        token: u64,
        result: Result<(Vec<Bytes>, Timestamp), StorageError>,
    },
    /// The replica can no longer keep its promises, and its node must stop.
    Failed(StorageError),
}

/// Call the `handle_` methods and the requests in any order, then [`poll`](Self::poll) until it
/// gives `None`.
pub struct Replica {
    me: NodeId,
    raw: RawNode<Log>,
    election: Election,
    barrier: Barrier,
    tick: Duration,
    tick_at: Moment,
    announced: (Option<NodeId>, u64),
    /// The term of the last applied entry.
    applied_term: u64,
    /// Votes and acknowledgements that wait for the next write, and that write's last `Ready`.
    unwritten: Held,
    /// The same for the write in progress.
    writing: Held,
    /// Blocks being read, each for a scan's token or else for followers. Callers bound their scans.
    reads: BTreeMap<u64, (Block, Option<u64>)>,
    next_read: u64,
    failed: bool,
    /// Whether anything has happened since `poll` last found nothing to do.
    stirred: bool,
    outputs: VecDeque<Output>,
}

#[derive(Debug, Default)]
struct Held {
    ready: u64,
    messages: Vec<Message>,
}

impl Replica {
    /// Also returns the state from the last checkpoint. The entries after it come out again.
    pub fn open(
        disk: &mut dyn Disk,
        config: &ReplicaConfig,
        now: Moment,
    ) -> Result<(Self, Option<Vec<u8>>), StorageError> {
        let (log, state) = Log::open(disk, config)?;
        // Raft draws its timeout from the thread's generator. A range of one keeps runs repeatable.
        let turn = config.voters.iter().position(|&id| id == config.me).unwrap_or_default();
        let timeout = TICKS_PER_ELECTION + 2 * turn;
        let raft_config = raft::Config {
            id: config.me.0.into(),
            applied: log.applied(),
            election_tick: TICKS_PER_ELECTION,
            min_election_tick: timeout,
            max_election_tick: timeout + 1,
            heartbeat_tick: 2,
            max_size_per_msg: MESSAGE_BYTES,
            max_inflight_msgs: MESSAGES_IN_FLIGHT,
            check_quorum: true,
            pre_vote: true,
            ..raft::Config::default()
        };
        let silent = slog::Logger::root(slog::Discard, slog::o!());
        let raw = RawNode::new(&raft_config, log, &silent).expect("the configuration is valid");
        let replica = Self {
            me: config.me,
            election: Election::new(config.me, &config.voters, config.timing, raw.raft.term),
            barrier: Barrier::new(config.me, config.boot),
            tick: config.timing.election_timeout() / TICKS_PER_ELECTION as u32,
            tick_at: now,
            announced: (None, raw.raft.term),
            applied_term: 0,
            unwritten: Held::default(),
            writing: Held::default(),
            reads: BTreeMap::new(),
            next_read: 0,
            failed: false,
            stirred: true,
            outputs: VecDeque::new(),
            raw,
        };
        Ok((replica, state))
    }

    pub fn leader(&self) -> Option<NodeId> {
        Some(self.raw.raft.leader_id).filter(|&id| id != INVALID_ID).map(|id| NodeId(id as u32))
    }

    /// Whether this replica leads, has room, and has handed out every entry of earlier terms, so
    /// that its owner knows the whole log that a proposal will follow.
    pub fn can_propose(&self) -> bool {
        let raft = &self.raw.raft;
        raft.state == StateRole::Leader
            && self.applied_term == raft.term
            && raft.lead_transferee.is_none()
            && self.raw.store().unapplied_bytes() < UNAPPLIED_BYTES
    }

    /// Appends entries, none of them empty. Call it only after `poll` gave `None`, and only if
    /// [`can_propose`](Self::can_propose).
    pub fn propose(&mut self, entries: Vec<Bytes>) {
        self.stirred = true;
        let entries = entries.into_iter().map(|data| Entry { data, ..Entry::default() }).collect();
        let (msg_type, from) = (MessageType::MsgPropose, self.me.0.into());
        let proposal = Message { msg_type, from, entries, ..Message::default() };
        self.raw.step(proposal).expect("a settled leader takes proposals");
    }

    /// Asks for [`Output::Reached`] with this round or a later one.
    pub fn barrier(&mut self) -> Round {
        self.stirred = true;
        self.barrier.request()
    }

    /// Asks for the next committed samples of `track` that are stamped later than `after`.
    /// Other entries may come with them.
    pub fn scan(&mut self, token: u64, track: Track, after: Timestamp) {
        let log = self.raw.store();
        let found = match log.next_block_with(track, after) {
            None => (Vec::new(), log.last_time()),
            Some(block) => match log.cached(&block) {
                Some(entries) => (entries, block.last_time),
                None => return self.read(block, Some(token)),
            },
        };
        self.outputs.push_back(Output::Scanned { token, result: Ok(found) });
    }

    fn read(&mut self, block: Block, token: Option<u64>) {
        self.next_read += 1;
        self.reads.insert(self.next_read, (block, token));
        self.outputs.push_back(Output::Disk(Log::read_job(self.next_read, &block)));
    }

    /// Saves the owner's state if enough has been applied since the last time. Call it only after
    /// `poll` gave `None`, and poll again if it returns true.
    pub fn checkpoint_if_due(&mut self, state: impl FnOnce() -> Vec<u8>) -> bool {
        let due = self.raw.store().checkpoint_is_due();
        if due {
            self.stirred = true;
            self.raw.mut_store().checkpoint(state());
        }
        due
    }

    pub fn stored_bytes(&self) -> u64 {
        self.raw.store().stored_bytes()
    }

    /// Returns false for a message that no replica would send.
    #[must_use]
    pub fn handle_message(&mut self, from: NodeId, message: RaftMessage) -> bool {
        self.stirred = true;
        let Some(message) = message.into_raft(from, self.me) else { return false };
        let found = self.raw.raft.raft_log.last_index();
        let is_current = message.term >= self.raw.raft.term;
        match message.msg_type {
            // A leader's heartbeat commits only entries that this replica told it were on disk.
            MessageType::MsgHeartbeat if is_current && message.commit > found => {
                self.fail(StorageError::Shortened { found, promised: message.commit });
                return true;
            }
            MessageType::MsgAppendResponse if message.index > found && !message.reject => {
                return !is_current;
            }
            _ => {}
        }
        let accepted = self.raw.step(message).is_ok();
        self.forget_suspected_leader();
        accepted
    }

    /// Passes on the failure detector's verdict. Every peer is suspected at first.
    pub fn handle_suspicion(&mut self, peer: NodeId, suspected: bool, now: Moment) {
        self.stirred = true;
        self.election.set_suspected(peer, suspected, now);
        self.forget_suspected_leader();
        if suspected && self.raw.raft.lead_transferee == Some(peer.0.into()) {
            self.raw.raft.abort_leader_transfer();
        }
        if !suspected {
            self.raw.ping();
        }
    }

    /// A follower that believes in a leader refuses to vote, which would slow the election to
    /// Raft's own timeout. Forgetting is safe, since nothing here rests on a lease.
    fn forget_suspected_leader(&mut self) {
        if self.leader().is_some_and(|leader| self.election.is_suspected(leader)) {
            self.raw.raft.leader_id = INVALID_ID;
        }
    }

    /// A link to `peer` opened, so whatever was in flight on the last one may be lost.
    pub fn handle_new_link(&mut self, peer: NodeId) {
        self.stirred = true;
        self.raw.report_unreachable(peer.0.into());
        self.raw.ping();
    }

    pub fn handle_disk(&mut self, done: DiskDone) {
        self.stirred = true;
        match done {
            // After a failed write or sync, nobody knows what the file holds until it is read again.
            DiskDone::Written(Err(error)) => self.fail(error.into()),
            DiskDone::Written(Ok(())) => {
                self.raw.mut_store().written();
                let held = std::mem::take(&mut self.writing);
                self.release(held);
            }
            DiskDone::Read { id, result } => {
                let (block, token) = self.reads.remove(&id).expect("the read was asked for");
                let log = self.raw.store();
                let entries = result.map_err(Into::into).and_then(|read| log.decode(&block, read));
                match (token, entries) {
                    (Some(token), entries) => {
                        let data = |all: Vec<Entry>| all.into_iter().map(|e| e.data).collect();
                        let result = entries.map(|entries| (data(entries), block.last_time));
                        self.outputs.push_back(Output::Scanned { token, result });
                    }
                    (None, Ok(entries)) => self.send_fetched(&block, entries),
                    (None, Err(error)) => self.fail(error),
                }
            }
        }
    }

    fn send_fetched(&mut self, block: &Block, entries: Vec<Entry>) {
        if self.raw.raft.state != StateRole::Leader {
            return;
        }
        let waits = |(&id, progress): (&u64, &raft::Progress)| {
            block.indexes().contains(&progress.next_idx).then_some(id)
        };
        let mut followers: Vec<u64> = self.raw.raft.prs().iter().filter_map(waits).collect();
        followers.sort_unstable();
        self.raw.mut_store().set_fetched(entries);
        for follower in followers {
            // The second call asks for the next block, which is then read while this one travels.
            self.raw.raft.send_append(follower);
            self.raw.raft.send_append(follower);
        }
        self.raw.mut_store().set_fetched(Vec::new());
    }

    fn fail(&mut self, error: StorageError) {
        self.failed = true;
        self.outputs.push_back(Output::Failed(error));
    }

    /// When `poll` must next be called, if nothing else happens.
    pub fn deadline(&self) -> Moment {
        self.tick_at.min(self.election.deadline())
    }

    pub fn poll(&mut self, now: Moment) -> Option<Output> {
        if self.outputs.is_empty() && !self.failed && (self.stirred || now >= self.deadline()) {
            self.run_timers(now);
            self.advance();
            self.stirred = !self.outputs.is_empty();
        }
        self.outputs.pop_front()
    }

    fn run_timers(&mut self, now: Moment) {
        if now >= self.tick_at {
            // One tick however long the node was stalled, which is no evidence against a leader.
            self.tick_at = now + self.tick;
            self.raw.tick();
            self.barrier.retry();
            self.hand_over_if_due(now);
        }
        if self.election.should_campaign(self.leader().is_some(), self.raw.raft.term, now) {
            self.raw.campaign().expect("a voter may campaign");
        }
    }

    fn hand_over_if_due(&mut self, now: Moment) {
        if self.raw.raft.state == StateRole::Leader
            && let Some(successor) = self.election.successor(now)
            && let Some(progress) = self.raw.raft.prs().get(successor.0.into())
            && progress.state == ProgressState::Replicate
            && progress.next_idx > self.raw.raft.raft_log.committed
        {
            self.raw.transfer_leader(successor.0.into());
            self.election.handed_over(now);
        }
    }

    fn advance(&mut self) {
        let current = (self.leader(), self.raw.raft.term);
        if std::mem::replace(&mut self.announced, current) != current {
            self.outputs.push_back(Output::Leader(current.0));
            self.barrier.retry();
        }
        if let Some(question) = self.barrier.take_question() {
            self.raw.read_index(question);
        }
        while self.raw.has_ready() {
            self.take_ready();
        }
        while let Some(round) = self.barrier.take_reached(self.raw.store().applied()) {
            self.outputs.push_back(Output::Reached(round));
        }
        while let Some(block) = self.raw.mut_store().take_wanted() {
            if !self.reads.values().any(|read| *read == (block, None)) {
                self.read(block, None);
            }
        }
        if let Some(job) = self.raw.mut_store().take_write() {
            self.writing = std::mem::take(&mut self.unwritten);
            self.outputs.push_back(Output::Disk(job));
        }
    }

    fn take_ready(&mut self) {
        let mut ready = self.raw.ready();
        // A leader's appends may leave before its own copy is synced. Nothing else may.
        self.send(ready.take_messages());
        if let Some(state) = ready.hs() {
            self.raw.mut_store().set_vote(Vote { term: state.term, voted_for: state.vote });
        }
        self.raw.mut_store().append(ready.take_entries());
        for answer in ready.take_read_states() {
            self.barrier.answer(&answer.request_ctx, answer.index);
        }
        for entry in ready.take_committed_entries() {
            self.raw.mut_store().apply_next();
            self.applied_term = entry.term;
            if entry.data.is_empty() {
                // A new leader's first entry, after which it answers read-index requests.
                self.barrier.retry();
            } else {
                self.outputs.push_back(Output::Committed(entry.data));
            }
        }
        let (number, messages) = (ready.number(), ready.take_persisted_messages());
        self.raw.advance_append_async(ready);
        self.raw.advance_apply();
        let log = self.raw.store();
        if log.is_synced() {
            return self.release(Held { ready: number, messages });
        }
        let held = if log.has_unwritten() { &mut self.unwritten } else { &mut self.writing };
        held.ready = number;
        held.messages.extend(messages);
    }

    fn release(&mut self, held: Held) {
        self.raw.on_persist_ready(held.ready);
        self.send(held.messages);
    }

    fn send(&mut self, mut messages: Vec<Message>) {
        // Raft walks its followers in the order of a hash table.
        messages.sort_by_key(|message| message.to);
        for message in messages {
            let to = NodeId(message.to as u32);
            let wire = RaftMessage::from_raft(message, self.me);
            self.outputs.extend(wire.map(|message| Output::Send { to, message }));
        }
    }
}
