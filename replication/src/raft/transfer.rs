//! Fetches what Raft cannot send: a snapshot with the history before it, or the entries of a damaged segment.
//!
//! A transfer decides what to ask of whom, and builds new segments from the responses. `segment_io` sends
//! its requests. One response is in memory at a time, and the log is unchanged until the transfer finishes.
//!
//! A *command* is an entry that the state machine proposed. A `nonce` makes the new segments' file names
//! unique.

use bytes::Bytes;
use tidings_protocol::{Moment, NodeId, Timestamp};

use super::pull::{PullRequest, PullResponse, PulledCommand};
use crate::disk::FileChange;
use crate::log::{
    Block, Extent, Layout, Log, LogPosition, SalvagedEntry, SegmentBuilder, Snapshot, is_command,
};

/// What a transfer is fetching at present.
#[derive(Debug)]
enum Goal {
    /// A snapshot of entry `min_index` or later, of which `bytes` have come for entry `partial_index`.
    Snapshot { min_index: u64, partial_index: u64, bytes: Vec<u8> },
    /// The history before a snapshot that has come whole.
    HistoryBefore(Snapshot),
    /// The entries through `end` of a damaged segment. `has_holes` says that some were intact on no node.
    Repair { file: String, end: LogPosition, has_holes: bool },
}

/// A pull request, or a read of this replica's own disk, whose result has yet to come.
#[derive(Debug)]
struct Outstanding {
    id: u64,
    /// When to give up and ask another peer.
    deadline: Moment,
}

/// What a transfer needs next.
pub enum NextStep {
    /// Send this request to this peer.
    Pull(NodeId, PullRequest),
    /// No peer has what follows entry `after`, so read what is intact of the replica's own copy.
    Salvage { after: u64 },
    /// Everything has been fetched.
    Done,
}

/// One snapshot transfer or one repair. A replica runs at most one at a time.
#[derive(Debug)]
pub struct Transfer {
    goal: Goal,
    builder: SegmentBuilder,
    /// The entry after which the new segments begin.
    starts_after: u64,
    /// The entry through which the new segments are complete.
    reached: u64,
    /// The entry that must be applied before the new segments may be read, since they may lack samples
    /// whose removal it records. It is the highest that any response has named.
    readable_from: u64,
    /// The peers that may be asked. The next one to ask comes first.
    peers: Vec<NodeId>,
    /// The peers whose copy of the next entry is damaged too.
    damaged_peers: Vec<NodeId>,
    outstanding: Option<Outstanding>,
}

impl Transfer {
    /// Begins to fetch a snapshot of entry `min_index` or later, and the history that the log lacks before it.
    pub fn snapshot(min_index: u64, peers: Vec<NodeId>, nonce: u64, log: &Log) -> Self {
        let goal = Goal::Snapshot { min_index, partial_index: 0, bytes: Vec::new() };
        Self::new(goal, SegmentBuilder::new(*log.layout(), log.archive().last(), nonce), peers)
    }

    /// Begins to fetch the entries of a damaged segment.
    pub fn repair(damaged: &Extent, peers: Vec<NodeId>, nonce: u64, log: &Log) -> Self {
        let goal = Goal::Repair { file: damaged.file.clone(), end: damaged.last, has_holes: false };
        Self::new(goal, SegmentBuilder::new(*log.layout(), damaged.after, nonce), peers)
    }

    /// A transfer that has fetched nothing yet, and goes on from where `builder` begins.
    fn new(goal: Goal, builder: SegmentBuilder, peers: Vec<NodeId>) -> Self {
        let starts_after = builder.last().index;
        Self {
            goal,
            builder,
            starts_after,
            reached: starts_after,
            readable_from: 0,
            peers,
            damaged_peers: Vec::new(),
            outstanding: None,
        }
    }

    pub fn is_repair(&self) -> bool {
        matches!(self.goal, Goal::Repair { .. })
    }

    /// The entry after which the new segments begin.
    pub fn starts_after(&self) -> u64 {
        self.starts_after
    }

    /// The snapshot, once it has come whole. The history before it may still be on its way.
    pub fn fetched_snapshot(&self) -> Option<&Snapshot> {
        match &self.goal {
            Goal::HistoryBefore(snapshot) => Some(snapshot),
            _ => None,
        }
    }

    /// What to fetch next, and from where. This changes nothing, so it gives the same step until a result
    /// comes or the peer changes.
    pub fn next_step(&self) -> NextStep {
        let through = match self.goal {
            Goal::Snapshot { min_index, partial_index, ref bytes } => {
                let offset = bytes.len() as u64;
                let request = PullRequest::Snapshot { min_index, partial_index, offset };
                return NextStep::Pull(self.peers[0], request);
            }
            Goal::HistoryBefore(ref snapshot) => snapshot.applied,
            Goal::Repair { end, .. } => end.index,
        };
        let after = self.reached;
        if after >= through {
            NextStep::Done
        } else if self.is_repair() && self.damaged_peers.len() == self.peers.len() {
            NextStep::Salvage { after }
        } else {
            NextStep::Pull(self.peers[0], PullRequest::History { after, through })
        }
    }

    /// Notes that the next step has been started under this id.
    pub fn await_result(&mut self, id: u64, deadline: Moment) {
        self.outstanding = Some(Outstanding { id, deadline });
    }

    /// Whether a step has been started, and its result has yet to come.
    pub fn is_waiting(&self) -> bool {
        self.outstanding.is_some()
    }

    pub fn is_waiting_for(&self, id: u64) -> bool {
        self.outstanding.as_ref().is_some_and(|outstanding| outstanding.id == id)
    }

    /// Whether the peer that was asked has taken too long.
    pub fn has_timed_out(&self, now: Moment) -> bool {
        self.outstanding.as_ref().is_some_and(|outstanding| now >= outstanding.deadline)
    }

    /// Whether the transfer asks exactly these peers, in any order.
    pub fn has_peers(&self, peers: &[NodeId]) -> bool {
        self.peers.len() == peers.len() && peers.iter().all(|peer| self.peers.contains(peer))
    }

    pub fn add_peer(&mut self, peer: NodeId) {
        if !self.peers.contains(&peer) {
            self.peers.push(peer);
        }
    }

    /// Gives up on the outstanding step, and makes another peer the next to be asked.
    pub fn turn_to_next_peer(&mut self) {
        if !self.peers.is_empty() {
            self.peers.rotate_left(1);
        }
        self.outstanding = None;
    }

    /// Takes the file changes that write what has been fetched so far.
    pub fn take_changes(&mut self) -> Vec<FileChange> {
        self.builder.take_changes()
    }

    /// Takes the response to the outstanding request. Returns false for one that no replica would give.
    pub fn handle_response(&mut self, response: PullResponse) -> bool {
        let NextStep::Pull(peer, request) = self.next_step() else { return false };
        let is_valid = match (request, response) {
            (_, PullResponse::Snapshot { applied, offset, is_last, bytes }) => {
                self.add_snapshot_chunk(applied, offset, bytes, is_last)
            }
            (
                PullRequest::History { through, .. },
                PullResponse::History { commands, reached, readable_from },
            ) => reached <= through && self.add_history(commands, reached, readable_from),
            (PullRequest::History { .. }, PullResponse::Unavailable) => {
                // A peer that says this a second time is left alone until the request times out.
                if !self.damaged_peers.contains(&peer) {
                    self.damaged_peers.push(peer);
                    self.turn_to_next_peer();
                }
                return true;
            }
            _ => false,
        };
        if is_valid {
            self.outstanding = None;
        }
        is_valid
    }

    /// Adds a chunk of the snapshot of entry `applied`. Returns false if no chunk is expected, or the
    /// finished snapshot cannot be decoded.
    fn add_snapshot_chunk(
        &mut self,
        applied: u64,
        offset: u64,
        chunk: Bytes,
        is_last: bool,
    ) -> bool {
        let Goal::Snapshot { partial_index, bytes, .. } = &mut self.goal else { return false };
        bytes.truncate(offset as usize);
        bytes.extend(chunk);
        *partial_index = applied;
        if is_last {
            let Ok((head, state)) = postcard::take_from_bytes::<Snapshot>(bytes) else {
                return false;
            };
            let state = Bytes::copy_from_slice(state);
            self.goal = Goal::HistoryBefore(Snapshot { state, ..head });
        }
        true
    }

    /// Adds the commands through entry `reached`. Returns false unless their indexes rise, from after
    /// what the transfer has already to `reached` at most.
    fn add_history(
        &mut self,
        commands: Vec<PulledCommand>,
        reached: u64,
        readable_from: u64,
    ) -> bool {
        let indexes = commands.iter().map(|command| command.index);
        let with_bounds = [self.reached].into_iter().chain(indexes).chain([reached + 1]);
        if !with_bounds.is_sorted_by(|earlier, later| earlier < later) {
            return false;
        }
        for PulledCommand { index, data } in commands {
            self.builder.push(index, data);
        }
        self.reached = reached;
        self.readable_from = self.readable_from.max(readable_from);
        self.damaged_peers.clear();
        true
    }

    /// Has a repair pass over the rest of its segment, which has no further block to salvage.
    pub fn skip_rest_of_segment(&mut self) {
        let Goal::Repair { end, .. } = self.goal else { return };
        self.outstanding = None;
        self.damaged_peers.clear();
        self.reached = end.index;
    }

    /// Has a repair copy the intact commands from `bytes`, which were read for the replica's own next
    /// block. Each *hole*, or run of unreadable entries, is replaced by one entry that records the lost
    /// span of time.
    pub fn salvage_block(&mut self, block: &Block, bytes: Bytes, layout: &Layout) {
        if !self.is_repair() {
            return;
        }
        self.outstanding = None;
        self.damaged_peers.clear();
        let is_short = (bytes.len() as u64) < block.length;
        let (entries, ends_in_damage) =
            layout.record_format().salvage(bytes, block.after.index, block.last.index);
        // The first index of a hole that has no loss entry yet, since the time at which it ends is not known.
        let mut open_hole = None;
        let mut previous = self.reached;
        for SalvagedEntry { entry, follows_damage } in entries {
            if entry.index <= self.reached {
                continue;
            }
            if follows_damage && entry.index > previous + 1 {
                open_hole.get_or_insert(previous + 1);
            }
            previous = entry.index;
            if let Some(summary) = layout.summary(&entry.data, &mut Vec::new()) {
                let until = Timestamp(summary.first_time.0 - 1);
                if let Some(index) = open_hole.take() {
                    self.record_loss(index, block, until, layout);
                }
            }
            if open_hole.is_none() && is_command(&entry) {
                self.builder.push(entry.index, entry.data);
            }
        }
        if (ends_in_damage || is_short) && block.last.index > previous {
            open_hole.get_or_insert(previous + 1);
        }
        if let Some(index) = open_hole {
            self.record_loss(index, block, block.last.time, layout);
        }
        self.reached = block.last.index;
    }

    /// Adds a loss entry at `index`: a log entry that says that no intact copy is left of a span of
    /// time. The span starts after the last copied command or at the start of `block`, whichever is
    /// later, and ends at `until`. Does nothing if the span is empty, or if this transfer is not a
    /// repair.
    fn record_loss(&mut self, index: u64, block: &Block, until: Timestamp, layout: &Layout) {
        let from = self.builder.last().time.max(block.after.time).plus(1);
        if from <= until
            && let Goal::Repair { has_holes, .. } = &mut self.goal
        {
            self.builder.push(index, (layout.loss_entry)(from, until));
            *has_holes = true;
        }
    }

    /// Gives up, and returns the changes that remove whatever has been written.
    pub fn abandon(self) -> Vec<FileChange> {
        self.builder.abandon()
    }

    /// Puts what has been fetched into the log. Call it only after [`NextStep::Done`].
    pub fn finish(self, log: &mut Log) {
        let end = match &self.goal {
            Goal::Snapshot { .. } => unreachable!("a transfer is done only after its snapshot"),
            Goal::HistoryBefore(snapshot) => {
                LogPosition { index: snapshot.applied, time: snapshot.last_time }
            }
            Goal::Repair { end, .. } => *end,
        };
        let (segments, changes) = self.builder.finish(end);
        log.queue_changes(changes);
        log.distrust_history_until(self.readable_from);
        if let Goal::HistoryBefore(snapshot) = self.goal {
            log.install_snapshot(snapshot, segments);
        } else if let Goal::Repair { file, has_holes, .. } = self.goal {
            let position =
                log.archive().position_of(&file).expect("nothing else replaces a damaged segment");
            log.replace_segments(position..position + 1, segments, has_holes);
            if has_holes {
                tracing::error!(
                    "no node has an intact copy of part of {file}, which readers now get as a gap"
                );
            } else {
                tracing::info!("{file} is repaired");
            }
        }
    }
}
