//! The interface of one member of a Raft group, as a lane or the coordinator uses it.
//!
//! The replica routes each call to [`Consensus`] or to [`SegmentIo`]. It owns the tick, the queue of
//! outputs, and the handling of a disk that is full or has failed.
//!
//! The caller is the *state machine* of the Raft paper, and *commands* are the entries that it proposes.
//! Something has *come out* once `poll` has returned it. A segment is *sealed* once it will never grow.

use std::time::Duration;

use bytes::Bytes;
use raft::eraftpb::Message;
use tidings_protocol::{Moment, NodeId};

use super::config::ReplicaConfig;
use super::consensus::{Consensus, StepOutcome};
use super::message::{Content, RaftMessage};
use super::output::{Output, OutputQueue};
use super::raw_node::TICKS_PER_ELECTION;
use super::read_index::ReadIndexRound;
use super::segment_io::SegmentIo;
use crate::disk::{Disk, DiskDone, DiskJob, FileChange, StorageError};
use crate::log::{Archive, Log, ScanQuery, Segment, open_log, open_replacement_log};
use crate::members::TargetMembers;

/// One member of a Raft group, with its log. Call the `handle_` methods and the requests in any
/// order, then [`poll`](Self::poll) until it gives `None`.
pub struct Replica {
    me: NodeId,
    consensus: Consensus,
    segment_io: SegmentIo,
    /// These come out before the outputs of `segment_io`.
    outputs: OutputQueue,
    tick_interval: Duration,
    next_tick: Moment,
    /// The rest of the write in progress, which found the disk full and is tried again at each tick.
    blocked_write: Option<Vec<FileChange>>,
    /// An error that is reported only once the files record it, so that the next start finds it too.
    pending_failure: Option<StorageError>,
    has_failed: bool,
    /// Whether anything has happened since `poll` last found nothing to do.
    is_dirty: bool,
}

impl Replica {
    /// Opens the replica, and also returns the state machine's state from the last checkpoint. The
    /// commands after that checkpoint come out again.
    ///
    /// With a damaged vote, checkpoint or tail, the replica starts as a new member if the group can do
    /// without it meanwhile.
    pub fn open(
        disk: &mut dyn Disk,
        config: &ReplicaConfig,
        now: Moment,
    ) -> Result<(Self, Bytes), StorageError> {
        let log = match open_log(disk, config.layout) {
            Err(error) if error.is_damage() && !config.is_replaceable => {
                return Err(StorageError::Irreplaceable(error.into()));
            }
            Err(error) if error.is_damage() => {
                tracing::warn!(
                    "{error}; the replica's files are set aside, and it joins its group anew"
                );
                open_replacement_log(disk, config.layout, config.boot as u32 | 1)?
            }
            opened => opened?,
        };
        let state = log.last_snapshot().state.clone();
        let election_timeout = config.timing.election_timeout();
        let replica = Self {
            me: config.me,
            consensus: Consensus::new(log, config),
            segment_io: SegmentIo::new(election_timeout / 2, config.boot),
            outputs: OutputQueue::new(),
            tick_interval: election_timeout / TICKS_PER_ELECTION as u32,
            next_tick: now,
            blocked_write: None,
            pending_failure: None,
            has_failed: false,
            is_dirty: true,
        };
        Ok((replica, state))
    }

    fn log(&self) -> &Log {
        self.consensus.log()
    }

    /// The group's leader, or `None` if this replica knows of none or suspects it.
    pub fn leader(&self) -> Option<NodeId> {
        self.consensus.leader()
    }

    /// True once this replica leads and its state machine has taken every entry of earlier terms from `poll`.
    /// Until then that state may lack committed entries, so nothing may be decided from it.
    pub fn is_ready_leader(&self) -> bool {
        self.consensus.is_ready_leader()
    }

    /// Whether this is a ready leader that is not transferring its leadership, and has room for more entries.
    pub fn can_propose(&self) -> bool {
        self.consensus.can_propose()
    }

    /// Whether the state machine has taken every output of the Raft protocol so far, as `propose` requires.
    pub fn has_delivered_all_outputs(&self) -> bool {
        self.outputs.is_empty()
    }

    /// The newest command that is in the log and not yet applied.
    pub fn last_unapplied(&self) -> Option<&Bytes> {
        self.log().unapplied_commands().next_back()
    }

    /// What keeps this replica from being a full and sound member, as a clause for the operator.
    pub fn health_problem(&self) -> Option<&'static str> {
        let history = self.log().history();
        if self.is_disk_full() {
            Some("its disk is full")
        } else if !self.consensus.is_member() {
            Some("its replica is new, and is still joining the group")
        } else if !history.damaged_files().is_empty() {
            Some("damaged history is being repaired")
        } else if self.segment_io.is_transferring() || !history.is_trusted() {
            Some("it is fetching history")
        } else {
            None
        }
    }

    /// Whether a write is in progress, and is not held up by a full disk.
    pub fn is_syncing(&self) -> bool {
        self.log().tail().is_writing() && !self.is_disk_full()
    }

    /// Whether a write found no room, and waits to be tried again.
    pub fn is_disk_full(&self) -> bool {
        self.blocked_write.is_some()
    }

    /// Whether the log is empty, and no snapshot is being fetched into it.
    pub fn is_blank(&self) -> bool {
        self.log().tail().last_index() == 0 && !self.segment_io.is_transferring()
    }

    /// Whether this replica is in its group, and its history may be read.
    pub fn is_member_with_history(&self) -> bool {
        self.consensus.is_member() && self.log().history().is_trusted()
    }

    /// The size of the segments that hold the applied entries.
    pub fn stored_bytes(&self) -> u64 {
        self.log().history().stored_bytes()
    }

    /// The list of segments that hold the applied history, all of which is on disk. `None` while some of it
    /// is still being written, or lacks samples whose removal this replica has yet to apply.
    pub fn archive(&self) -> Option<&Archive> {
        let log = self.log();
        (log.history().is_trusted() && log.is_archive_written()).then_some(log.archive())
    }

    /// The voters and learners, as of the last membership entry that this replica has applied.
    pub fn members(&self) -> impl Iterator<Item = NodeId> {
        self.consensus.membership().applied().nodes()
    }

    /// Whether the group has committed the target's voters, and has removed all who are not in the target.
    pub fn has_target_members(&self) -> bool {
        let membership = self.consensus.membership();
        membership.applied().matches(membership.target())
    }

    /// Whether the node votes, or a change that is under way might have it vote.
    pub fn may_need_vote_of(&self, node: NodeId) -> bool {
        self.consensus.membership().may_need_vote_of(node)
    }

    /// Sets the members that this replica, whenever it leads, moves the group toward.
    pub fn set_target_members(&mut self, target: TargetMembers) {
        self.is_dirty = true;
        self.consensus.set_target_members(target);
    }

    /// Appends commands, none of them empty. Call it only after `poll` gave `None`, and only if
    /// [`can_propose`](Self::can_propose).
    pub fn propose(&mut self, commands: Vec<Bytes>) {
        assert!(self.outputs.is_empty(), "the state machine has taken all that a proposal follows");
        self.is_dirty = true;
        self.consensus.propose(commands);
    }

    /// Asks to be told when everything that the group has committed by now has come out. The response is
    /// [`Output::ReadIndexReached`], with the returned round or a later one.
    pub fn request_read_index(&mut self) -> ReadIndexRound {
        self.is_dirty = true;
        self.consensus.request_read_index()
    }

    /// Asks for the next committed commands that the query wants. Others may come with them. The
    /// response is one [`Output::Scanned`] with the same token.
    pub fn scan(&mut self, token: u64, query: ScanQuery) {
        self.segment_io.scan(token, query, self.consensus.log());
    }

    /// Has the newest segment sealed soon, so that it can be rewritten.
    pub fn roll_segment(&mut self) {
        self.is_dirty = true;
        self.consensus.log_mut().roll_segment();
    }

    /// Puts durable segments in place of the consecutive sealed ones that `files` names. If any of
    /// those has since been replaced or found damaged, the new segments are removed instead.
    pub fn replace_segments(&mut self, files: &[String], new: Vec<Segment>) {
        self.is_dirty = true;
        let log = self.consensus.log_mut();
        match log.history().find_intact_sealed(files) {
            Some(positions) => log.replace_segments(positions, new, false),
            None => log.queue_changes(new.iter().flat_map(Segment::removal_changes)),
        }
    }

    /// Saves the state machine's state if enough has been applied since the last time. Call it only after
    /// `poll` gave `None`, and poll again if it returns true.
    pub fn checkpoint_if_due(&mut self, state: impl FnOnce() -> Vec<u8>) -> bool {
        let is_due = self.log().is_checkpoint_due();
        if is_due {
            self.is_dirty = true;
            let members = self.consensus.membership().applied().clone();
            self.consensus.log_mut().checkpoint(state, members);
        }
        is_due
    }

    /// Deletes the log and takes a new Raft id. This does nothing while the replica is writing, so call it
    /// until [`is_blank`](Self::is_blank). The group must have removed the replica, and no scan may be
    /// awaited.
    pub fn discard(&mut self) {
        if !self.log().tail().is_synced() || self.pending_failure.is_some() {
            return;
        }
        self.is_dirty = true;
        self.segment_io.cancel_all(self.consensus.log_mut());
        self.consensus.discard_log(self.segment_io.draw_incarnation());
    }

    /// Has a file repaired that a reader of the [`archive`](Self::archive) found to be damaged.
    pub fn handle_damage(&mut self, file: &str) {
        self.is_dirty = true;
        self.consensus.log_mut().handle_damage(file);
    }

    /// Takes a message from the replica on node `from`. Returns false for one that no replica would send.
    #[must_use]
    pub fn handle_message(&mut self, from: NodeId, message: RaftMessage) -> bool {
        self.is_dirty = true;
        match message.0 {
            Content::Consensus(message) => match message.into_raft(from, self.me) {
                Some(message) => self.handle_consensus_message(from, message),
                None => false,
            },
            Content::Rejoin(change) => {
                self.consensus.handle_rejoin(from, change);
                true
            }
            Content::PullRequest { id, request } => {
                self.segment_io.handle_pull_request(from, id, request, self.consensus.log());
                true
            }
            Content::PullResponse { id, response } => {
                self.segment_io.handle_pull_response(id, response)
            }
        }
    }

    /// Gives Raft a message. Starts a snapshot transfer if the message calls for one, or begins to fail if
    /// it shows that acknowledged entries are lost. Returns false for a message that no replica would send.
    fn handle_consensus_message(&mut self, from: NodeId, message: Message) -> bool {
        if self.pending_failure.is_some() {
            return true;
        }
        match self.consensus.step(message, &mut self.outputs) {
            StepOutcome::Handled => {}
            StepOutcome::Invalid => return false,
            StepOutcome::NeedsSnapshot { base } => {
                let (peers, log) = self.consensus.history_peers_and_log();
                self.segment_io.fetch_snapshot(from, base, peers, log);
            }
            StepOutcome::LogShortened { found, promised } => {
                self.pending_failure = Some(StorageError::Shortened { found, promised });
                self.consensus.log_mut().record_lost_acknowledged_entries(promised);
            }
        }
        true
    }

    /// Passes on the failure detector's verdict. Every peer is suspected at first.
    pub fn handle_suspicion(&mut self, peer: NodeId, is_suspected: bool, now: Moment) {
        self.is_dirty = true;
        self.consensus.handle_suspicion(peer, is_suspected, now);
    }

    /// Notes that a link to `peer` has opened, so that whatever was in flight on the last one may be lost.
    pub fn handle_new_link(&mut self, peer: NodeId) {
        self.is_dirty = true;
        self.consensus.handle_new_link(peer);
    }

    /// Takes the result of an [`Output::Disk`].
    pub fn handle_disk(&mut self, done: DiskDone) {
        self.is_dirty = true;
        match done {
            // After a failed write or sync, nobody knows what the file holds until it is read again.
            DiskDone::Written(Err(error)) => self.fail(error.into()),
            DiskDone::Written(Ok(())) => {
                self.consensus.finish_write(&mut self.outputs);
                self.segment_io.retry_scans(self.consensus.log());
            }
            DiskDone::Full(rest) => self.blocked_write = Some(rest),
            DiskDone::ReadRanges(ranges) => self.segment_io.handle_ranges(ranges),
            DiskDone::Read { id, result } => {
                let log = self.consensus.log_mut();
                if let Some(for_followers) = self.segment_io.handle_read(id, result, log) {
                    self.consensus.send_fetched(for_followers);
                }
            }
        }
    }

    /// Stops the replica for good, and tells the state machine why.
    fn fail(&mut self, error: StorageError) {
        self.has_failed = true;
        self.outputs.push_back(Output::Failed(error));
    }

    /// When `poll` must next be called, if nothing else happens.
    pub fn deadline(&self) -> Moment {
        self.next_tick.min(self.consensus.deadline())
    }

    /// The next output, or `None` if there is nothing to do until the next input or the deadline.
    pub fn poll(&mut self, now: Moment) -> Option<Output> {
        let has_work = self.is_dirty || now >= self.deadline();
        if has_work && self.outputs.is_empty() && !self.has_failed {
            self.run_timers(now);
            if self.pending_failure.is_some() {
                self.fail_once_recorded();
            } else {
                self.advance(now);
            }
            self.is_dirty = !self.outputs.is_empty() || self.segment_io.has_outputs();
        }
        let output = self.outputs.pop_front().or_else(|| self.segment_io.take_output())?;
        self.consensus.note_delivered(&output);
        Some(output)
    }

    /// Does what is due by `now`: Raft's tick, with a retry of deferred scans and of a write that found the
    /// disk full, and any campaign.
    fn run_timers(&mut self, now: Moment) {
        if now >= self.next_tick {
            // There is one tick however long the node was stalled, since a stall is no evidence against a leader.
            self.next_tick = now + self.tick_interval;
            self.consensus.tick(now);
            self.segment_io.retry_scans(self.consensus.log());
            if let Some(changes) = self.blocked_write.take() {
                self.outputs.push_back(Output::Disk(DiskJob::Write(changes)));
            }
        }
        self.consensus.campaign_if_due(now);
    }

    /// Writes the log's last changes, which record the pending failure, and then reports that failure.
    fn fail_once_recorded(&mut self) {
        if let Some(job) = self.consensus.log_mut().take_write() {
            self.outputs.push_back(Output::Disk(job));
        } else if self.log().tail().is_synced()
            && let Some(error) = self.pending_failure.take()
        {
            self.fail(error);
        }
    }

    /// Takes Raft and any transfer as far as they can go, and starts the disk jobs that they need.
    fn advance(&mut self, now: Moment) {
        self.consensus.advance(&mut self.outputs);
        let (peers, log) = self.consensus.history_peers_and_log();
        let has_fetched_snapshot = self.segment_io.advance_transfer(now, peers, log);
        if has_fetched_snapshot && self.log().tail().is_synced() {
            self.install_snapshot();
        }
        self.consensus.report_reached_read_indexes(&mut self.outputs);
        while let Some(index) = self.consensus.log_mut().take_wanted_index() {
            self.segment_io.read_for_followers(index, self.consensus.log());
        }
        self.consensus.start_write(&mut self.outputs);
    }

    /// Goes on from the snapshot that has been fetched, or drops it if it is no longer needed.
    fn install_snapshot(&mut self) {
        let snapshot = self.segment_io.fetched_snapshot().expect("a snapshot was fetched");
        if !self.consensus.needs_snapshot(snapshot) {
            self.segment_io.abandon_transfer(self.consensus.log_mut());
            return;
        }
        let log = self.consensus.log_mut();
        self.outputs.push_back(Output::Discarded(log.unapplied_commands().cloned().collect()));
        self.segment_io.finish_transfer(log);
        self.outputs.push_back(Output::Restored(log.last_snapshot().state.clone()));
        self.consensus.restart_from_snapshot();
    }
}
