//! This node's replica of one lane: its Raft replica, the state applied from its log, and its
//! leader's part.
//!
//! The broker gives it requests through the `handle_` methods, then calls `poll` until that returns
//! `None`. Nothing is decided from the state until this node leads and has applied every earlier
//! term.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use tidings_protocol::format::encode_large;
use tidings_protocol::planted::Bug;
use tidings_protocol::wire::{Gap, GapReason, ToClient};
use tidings_protocol::{LaneId, Limits, Moment, NodeId, Timestamp};
use tidings_replication::{
    Disk, DiskJob, Output, RaftMessage, ReadIndexRound, Replica, ReplicaConfig, StorageError,
};

use super::leader::Leader;

use super::truncation::DiscardedBatches;
use crate::history::AgeLag;
use crate::keyed::{KeyedContext, Reads, RecordLoader};
use crate::log::{
    Cause, Content, Entry, Incarnation, LaneState, Page, RangeTombstone, Route, StoredBatch,
};
use crate::message::{ReadReply, RoutedClaim, RoutedPublish, RoutedRead, RoutedSessionRequest};
use crate::read_index::ReadIndex;
use crate::slots::Slots;

/// What a lane needs the broker to do, or to know.
#[derive(Debug)]
pub enum LaneOutput {
    /// A Raft message for another replica.
    Send {
        to: NodeId,
        message: RaftMessage,
    },
    Disk(DiskJob),
    /// A response to a client.
    Respond {
        route: Route,
        message: ToClient,
    },
    ReadReply(ReadReply),
    Committed(Committed),
    /// The replica has installed a checkpoint at `head`. The entries before it were not seen here,
    /// and must be read from history.
    Restored {
        head: Timestamp,
    },
    /// The leader or the term has changed. Batches that have no outcome yet may be lost.
    LeaderChanged,
    /// The replica has completed this read-index round.
    ReadIndex(ReadIndexRound),
    /// The result of the scan of history that was started with this token.
    Scanned {
        token: u64,
        result: Result<Page, StorageError>,
    },
    Failed(StorageError),
}

/// What came of applying one committed entry.
#[derive(Debug)]
pub struct Committed {
    /// The time that the lane's history now reaches.
    pub head: Timestamp,
    pub batches: Vec<StoredBatch>,
    /// The name of the consumer group that the entry changed.
    pub changed_group: Option<String>,
    /// Set if the entry reports samples that were lost when the log was truncated. Live readers
    /// have already passed those stamps, so the broker must tell them.
    pub gap: Option<Gap>,
    /// For an entry of keyed writes, why it was proposed.
    pub keyed_cause: Option<Cause>,
}

/// This node's replica of one lane.
pub struct Lane {
    slots: Slots,
    me: NodeId,
    limits: Limits,
    /// The Raft replica and its log, which the node also drives for disk jobs and membership.
    pub replica: Replica,
    state: LaneState,
    /// The latest read-index round of `replica` that is complete.
    pub reached: ReadIndexRound,
    /// The leader that the replica last announced. `leader` is reset with each announcement.
    led_by: Option<NodeId>,
    leader: Leader,
    /// Whether this node leads, and `state` has every entry of earlier terms. Both this and `state`
    /// follow the replica's outputs in order, so it cannot be true early however slowly they are
    /// taken.
    is_ready_leader: bool,
    /// Batches that a new leader made this replica drop, until it is known whether they are lost.
    discarded: Option<DiscardedBatches>,
    /// Responses for `poll` to give out: at most one for each request since the last call.
    responses: VecDeque<(Route, ToClient)>,
    reads: Reads,
    loader: RecordLoader,
    /// When the leader's next key expires or its next schedule is due, as of the last `poll`.
    timers_due_at: Moment,
}

impl Lane {
    /// Opens the replica of `lane`, one of `lanes` in the cluster, from its files.
    pub(crate) fn open(
        lane: LaneId,
        lanes: u8,
        disk: &mut dyn Disk,
        (config, limits): (&ReplicaConfig, Limits),
        now: Moment,
    ) -> Result<Self, StorageError> {
        let (replica, state) = Replica::open(disk, config, now)?;
        let state = LaneState::decode(&state)?;
        let slots = Slots { lane, lanes };

        Ok(Self {
            slots,
            me: config.me,
            limits,
            replica,
            state,
            reached: ReadIndexRound::default(),
            led_by: None,
            leader: Leader::new(slots),
            is_ready_leader: false,
            discarded: None,
            responses: VecDeque::new(),
            reads: Reads::new(lane),
            loader: RecordLoader::default(),
            timers_due_at: Moment::NEVER,
        })
    }

    /// The time through which history is committed and applied here.
    pub fn head(&self) -> Timestamp {
        self.state.head
    }

    /// The last time in the log, committed or not.
    pub fn last_time(&self) -> Timestamp {
        let last = self.replica.last_unapplied().and_then(|bytes| Entry::decode(bytes).ok());
        last.map_or(self.head(), |entry| entry.last_time())
    }

    /// What has been applied, which may lag the log. Decisions need
    /// [`leader_state`](Self::leader_state).
    pub fn state(&self) -> &LaneState {
        &self.state
    }

    /// Deletes this node's copy of the log, and the applied state with it. As with
    /// `Replica::discard`, nothing happens while the replica is writing, so call it until the
    /// replica is blank.
    pub fn discard(&mut self) {
        self.replica.discard();
        if self.replica.is_blank() {
            self.state = LaneState::default();
            self.reads = Reads::new(self.slots.lane);
            self.loader = RecordLoader::default();
        }
    }

    /// The state to decide from: `Some` once this node leads the lane and has applied every earlier
    /// term.
    pub fn leader_state(&self) -> Option<&LaneState> {
        let is_early = Bug::LeadBeforeApplied.is_planted()
            && self.led_by == Some(self.me)
            && self.replica.is_ready_leader();
        (self.is_ready_leader || is_early).then_some(&self.state)
    }

    /// If this replica has dropped samples that may have been acknowledged and are stored nowhere
    /// else, the tombstone that reports them as a gap. It is returned again at intervals, until the
    /// log has it.
    pub(crate) fn poll_truncation(&mut self, now: Moment) -> Option<RangeTombstone> {
        let discarded = self.discarded.as_mut().filter(|found| found.is_due(self.reached, now))?;
        let tombstone = discarded.report(&self.state, now);
        if tombstone.is_none() {
            self.discarded = None;
        }
        tombstone
    }

    /// Checks on the MQTT wills, steps and schedules that are retained, which must wait to learn the other
    /// lanes' highest stamps. Returns whether any became ready to be proposed.
    pub(crate) fn advance_retained(&mut self, read_index: &mut ReadIndex) -> bool {
        self.leader.advance_retained(read_index)
    }

    /// Takes a read of a key or a schedule, which waits until this replica is known to be up to date.
    pub(crate) fn handle_read(&mut self, read: RoutedRead) {
        let is_unchecked = Bug::StaleKeyReads.is_planted();
        let round = if is_unchecked { self.reached } else { self.replica.request_read_index() };
        self.reads.enqueue(read, round);
    }

    /// When `poll` must next be called, if nothing else happens.
    pub(crate) fn deadline(&self) -> Moment {
        self.replica.deadline().min(self.timers_due_at)
    }

    /// Proposes a change to a consumer group. The proposal is lost if the leader changes.
    pub(crate) fn propose_group_change(&mut self, content: Content) {
        self.leader.enqueue_group_change(content);
    }

    /// Queues a removal of history to be proposed, unless the log already has its effect. A
    /// follower drops the tombstone, since each round of maintenance asks again until it is
    /// committed.
    pub(crate) fn handle_tombstone(&mut self, tombstone: RangeTombstone) {
        if self.is_leader() && self.state.range_tombstones.would_change(&tombstone) {
            self.leader.enqueue_tombstone(tombstone);
        }
    }

    /// The leader that this replica knows of. If it is this node, it may not be ready yet.
    pub fn led_by(&self) -> Option<NodeId> {
        self.led_by
    }

    fn is_leader(&self) -> bool {
        self.led_by == Some(self.me)
    }

    /// Queues a batch to be proposed. A follower, or a leader whose queue is full, tells the
    /// publisher to send it again.
    pub(crate) fn handle_publish(&mut self, request: RoutedPublish) {
        let rejected =
            if self.is_leader() { self.leader.enqueue_publish(request) } else { Some(request) };
        if let Some(request) = rejected {
            self.responses.push_back((request.route, request.resend_response()));
        }
    }

    /// Queues a client's request to become the holder of a named publisher. A follower drops it,
    /// since the client repeats it until it gets a response.
    pub(crate) fn handle_claim(&mut self, claim: RoutedClaim) {
        if self.is_leader() {
            self.leader.enqueue_claim(claim);
        }
    }

    /// Queues a gateway's request about an MQTT session. A follower drops it, since the gateway
    /// repeats it until it gets a response.
    pub(crate) fn handle_mqtt_session_request(&mut self, request: RoutedSessionRequest) {
        if self.is_leader() {
            self.leader.mqtt_sessions().enqueue(request);
        }
    }

    /// Has a ready leader act on the MQTT sessions whose wills or expiries are due, or whose
    /// brokers have not been running for `timeout`. `clocks` are the monotonic time, cluster time
    /// and the age lag. That lag is how far the clock by which sessions expire is behind cluster
    /// time.
    pub fn review_mqtt_sessions(
        &mut self,
        is_running: &dyn Fn(Incarnation) -> bool,
        timeout: Duration,
        clocks: (Moment, Timestamp, AgeLag),
    ) {
        if self.leader_state().is_some() {
            self.leader.mqtt_sessions().review(
                &self.state.mqtt_sessions,
                is_running,
                timeout,
                clocks,
            );
        }
    }

    /// Asks the leader to move the lane's head to `time`, with an empty entry (a mark) if need be.
    /// A follower drops the request, since the reader asks again until the head gets there.
    pub(crate) fn handle_mark_request(&mut self, time: Timestamp) {
        if self.is_leader() {
            self.leader.request_mark(time);
        }
    }

    /// Applies committed entries, proposes what waits, and returns the next output.
    ///
    /// `time` is cluster time. Nothing is proposed until that is known, because a stamp that is too
    /// high can never be taken back.
    pub(crate) fn poll(
        &mut self,
        now: Moment,
        time: Option<Timestamp>,
        context: &KeyedContext,
    ) -> Option<LaneOutput> {
        loop {
            if let Some((route, message)) = self.responses.pop_front() {
                return Some(LaneOutput::Respond { route, message });
            }
            if let Some(reply) = self.reads.poll_reply() {
                return Some(LaneOutput::ReadReply(reply));
            }
            if let Some(output) = self.replica.poll(now) {
                let Some(output) = self.handle_replica_output(output, now) else { continue };
                self.leader.handle_head(self.state.head, now);
                return Some(output);
            }
            self.leader.set_syncing(self.replica.is_syncing());
            if time.is_some_and(|time| self.advance_reads(now, time)) {
                continue;
            }
            if let Some(job) = self.loader.poll_read() {
                return Some(LaneOutput::Disk(job));
            }
            if let Some(time) = time
                && self.leader.has_work(time)
                && self.replica.can_propose()
            {
                let respond = |route, message| self.responses.push_back((route, message));
                let entries = self.leader.take_entries(
                    &self.state,
                    (&self.limits, context),
                    &mut self.loader,
                    (now, time),
                    respond,
                );
                if !entries.is_empty() {
                    self.replica.propose(entries);
                }
            } else if !self.replica.checkpoint_if_due(|| encode_large(&self.state)) {
                self.timers_due_at = time.map_or(Moment::NEVER, |time| self.next_timer(now, time));
                return None;
            }
        }
    }

    /// Serves a read that is ready, or starts the scan that reads or schedules wait for. Returns whether
    /// it did anything.
    fn advance_reads(&mut self, now: Moment, time: Timestamp) -> bool {
        let tables = &self.state.tables;
        if self.reads.serve_next(self.reached, tables, time, &mut self.loader)
            || self.reads.advance_listing(tables, now)
        {
            return true;
        }
        let Some(query) = self.loader.poll_scan() else { return false };
        self.replica.scan(RecordLoader::SCAN_TOKEN, query);
        true
    }

    /// When a listing or the leader's timers next have something to do. A leader that cannot propose
    /// needs no timer, since whatever changes that causes a turn.
    fn next_timer(&self, now: Moment, time: Timestamp) -> Moment {
        let of_leader = match self.leader.deadline() {
            deadline if deadline < Timestamp::END && self.replica.can_propose() => {
                now + (deadline - time)
            }
            _ => Moment::NEVER,
        };
        of_leader.min(self.reads.deadline())
    }

    /// Gives the records that the loader has read to the reads and schedules that wait for them.
    fn handle_loaded(&mut self, records: Vec<(Timestamp, Option<Bytes>)>) {
        for (time, record) in records {
            self.reads.handle_loaded(time, record.as_ref(), &self.state.tables);
            self.leader.keyed().handle_loaded(time, record.as_ref());
        }
    }

    /// Acts on one output of the Raft replica, and turns it into an output for the broker. Returns
    /// `None` if the broker need not know of it.
    fn handle_replica_output(&mut self, output: Output, now: Moment) -> Option<LaneOutput> {
        Some(match output {
            Output::ReadyToLead { missed_voters } => {
                assert_eq!(self.led_by, Some(self.me), "a leader is announced before it is ready");
                self.is_ready_leader = true;
                self.leader.set_missed_voters(missed_voters);
                return None;
            }
            Output::Discarded(entries) => {
                let discarded =
                    self.discarded.get_or_insert_with(|| DiscardedBatches::new(self.state.head));
                discarded.add(&entries, self.replica.request_read_index(), now);
                return None;
            }
            Output::Send { to, message } => LaneOutput::Send { to, message },
            Output::Disk(job) => LaneOutput::Disk(job),
            Output::Committed(bytes) => match Entry::decode(&bytes) {
                Ok(entry) => LaneOutput::Committed(self.apply(entry)),
                Err(error) => LaneOutput::Failed(error),
            },
            Output::Leader(leader) => {
                self.led_by = leader;
                self.leader = Leader::new(self.slots);
                self.is_ready_leader = false;
                LaneOutput::LeaderChanged
            }
            Output::ReadIndexReached(round) => {
                self.reached = round;
                LaneOutput::ReadIndex(round)
            }
            Output::Scanned { token: RecordLoader::SCAN_TOKEN, entries, through, places } => {
                match self.loader.handle_scanned(&entries, through, places) {
                    Ok(records) => self.handle_loaded(records),
                    Err(error) => return Some(LaneOutput::Failed(error)),
                }
                return None;
            }
            Output::RangesRead(ranges) => {
                let records = self.loader.handle_ranges(ranges);
                self.handle_loaded(records);
                return None;
            }
            Output::Scanned { token, entries, through, .. } => {
                LaneOutput::Scanned { token, result: self.page(&entries, through) }
            }
            Output::Restored(checkpoint) => match LaneState::decode(&checkpoint) {
                Ok(state) => {
                    self.state = state;
                    LaneOutput::Restored { head: self.state.head }
                }
                Err(error) => LaneOutput::Failed(error),
            },
            Output::Failed(error) => LaneOutput::Failed(error),
        })
    }

    /// Applies a committed entry to the state, and queues the response for any client that waits
    /// for it.
    fn apply(&mut self, entry: Entry) -> Committed {
        self.state.apply(&entry);
        if self.is_leader()
            && let Some(response) = self.leader.handle_applied(&entry, &self.state)
        {
            self.responses.push_back(response);
        }
        let gap = match &entry.content {
            Content::RangeTombstone(tombstone) if tombstone.id.reason == GapReason::Truncated => {
                Some(Gap::new(GapReason::Truncated, (tombstone.from, tombstone.through)))
            }
            _ => None,
        };
        Committed {
            head: self.state.head,
            batches: entry.stored(self.slots.lane).collect(),
            changed_group: entry.content.group_change().map(|(name, _)| name.to_owned()),
            gap,
            keyed_cause: match entry.content {
                Content::Keyed { keyed, .. } => Some(keyed.cause),
                _ => None,
            },
        }
    }

    /// Decodes the entries that a scan has read into a page of history. `through` is how far the
    /// scan came.
    fn page(&self, entries: &[Bytes], through: Timestamp) -> Result<Page, StorageError> {
        let mut batches = Vec::new();
        let mut losses = Vec::new();
        for bytes in entries {
            let entry = Entry::decode(bytes)?;
            losses.extend(entry.lost_span());
            batches.extend(entry.stored(self.slots.lane));
        }
        Ok(Page { batches, through, losses, range_tombstones: self.state.range_tombstones.clone() })
    }
}
