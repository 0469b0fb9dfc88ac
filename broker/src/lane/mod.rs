//! A lane: a Raft group whose log is also the history of its publishers' samples.

mod entry;
mod leader;
mod pipeline;
mod publishers;
mod slots;
mod state;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidings_protocol::format::encode;
use tidings_protocol::wire::{LinkId, NameClaim, Publish, QuestionId, ToClient};
use tidings_protocol::{LaneId, Limits, Moment, NodeId, Timestamp};
use tidings_replication::{
    Disk, DiskJob, Output, RaftMessage, Replica, ReplicaConfig, Round, StorageError,
};

pub use self::entry::{Content, Entry, Stored, loss, summarize};
use self::leader::Leader;
pub use self::leader::outcome_of;
use self::slots::Slots;
pub use self::state::State;
use crate::history::{Sieve, Sieves};
use crate::session::{Process, Visit};

/// The way back to a publisher.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub broker: NodeId,
    pub link: LinkId,
}

/// A well-formed batch on its way to the leader.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub route: Route,
    pub publish: Publish,
    /// Why the publisher's broker refuses it. That counts only if it is not a resend.
    pub refusal: Option<String>,
}

impl Request {
    /// About the memory that it occupies.
    fn cost(&self) -> usize {
        256 + self.publish.batch.body.len()
    }

    pub fn turn_away(&self) -> ToClient {
        ToClient::Resend { attempt: Some(self.publish.attempt) }
    }
}

/// A request for a publisher's name, on its way to the leader.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub route: Route,
    pub id: QuestionId,
    pub name: NameClaim,
}

/// Part of a lane's history: all that a scan asked for, as far as the given time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Page {
    pub batches: Vec<Stored>,
    pub through: Timestamp,
    /// Spans of which no copy is intact.
    pub losses: Vec<(Timestamp, Timestamp)>,
    /// What has been removed, whether or not it is still among the batches.
    pub sieves: Arc<Sieves>,
}

#[derive(Debug)]
pub enum LaneOutput {
    Send {
        to: NodeId,
        message: RaftMessage,
    },
    Disk(DiskJob),
    Answer {
        route: Route,
        message: ToClient,
    },
    /// The lane's committed history now reaches `head`.
    Committed {
        head: Timestamp,
        stored: Option<Stored>,
        /// The name that the entry was about.
        amended: Option<String>,
    },
    /// So it does now, but what lies between was not seen, and is in history.
    Leapt {
        head: Timestamp,
    },
    /// Batches that have no outcome yet may be lost.
    LeaderChanged,
    Reached(Round),
    Scanned {
        token: u64,
        result: Result<Page, StorageError>,
    },
    Failed(StorageError),
}

/// This node's replica of one lane.
pub struct Lane {
    slots: Slots,
    me: NodeId,
    limits: Limits,
    pub replica: Replica,
    state: State,
    /// The latest [`Replica::barrier`] that was reached.
    pub reached: Round,
    /// The leader as last announced, which is what `leader` belongs to.
    led_by: Option<NodeId>,
    leader: Leader,
    /// At most one for each request since the last `poll`.
    answers: VecDeque<(Route, ToClient)>,
}

impl Lane {
    pub fn open(
        lane: LaneId,
        lanes: u8,
        disk: &mut dyn Disk,
        (config, limits): (&ReplicaConfig, Limits),
        now: Moment,
    ) -> Result<Self, StorageError> {
        let (replica, state) = Replica::open(disk, config, now)?;
        let state = State::decode(&state)?;
        let slots = Slots { lane, lanes };
        let (led_by, leader, answers) = (None, Leader::new(slots), VecDeque::new());
        Ok(Self {
            slots,
            me: config.me,
            limits,
            replica,
            state,
            reached: Round::default(),
            led_by,
            leader,
            answers,
        })
    }

    /// The time through which history is committed and applied here.
    pub fn head(&self) -> Timestamp {
        self.state.head
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// As [`Replica::discard`].
    pub fn discard(&mut self) {
        self.replica.discard();
        if self.replica.is_blank() {
            self.state = State::default();
        }
    }

    /// Whether it leads, and its state is all that earlier leaders committed.
    pub fn is_in_office(&self) -> bool {
        self.led_by == Some(self.me) && self.replica.is_settled_leader()
    }

    /// Proposes an entry, which is lost if the leader changes.
    pub fn note(&mut self, content: Content) {
        self.leader.notes.push(content);
    }

    /// Each round of upkeep finds it again until it is made, so a follower has nothing to do.
    pub fn handle_cut(&mut self, cut: Sieve) {
        if self.led_by == Some(self.me) && self.state.sieves.would_change(&cut) {
            self.leader
                .notes
                .retain(|note| !matches!(note, Content::Cut(waiting) if waiting.id == cut.id));
            self.leader.notes.push(Content::Cut(cut));
        }
    }

    pub fn led_by(&self) -> Option<NodeId> {
        self.led_by
    }

    pub fn handle_request(&mut self, request: Request) {
        let leads = self.led_by == Some(self.me);
        if let Some(request) = if leads { self.leader.admit(request) } else { Some(request) } {
            self.answers.push_back((request.route, request.turn_away()));
        }
    }

    /// The client asks again until it is answered, so a follower has nothing to do.
    pub fn handle_claim(&mut self, claim: Claim) {
        if self.led_by == Some(self.me) {
            self.leader.admit_claim(claim);
        }
    }

    /// Likewise.
    pub fn handle_visit(&mut self, visit: Visit) {
        if self.led_by == Some(self.me) {
            self.leader.clerk.admit(visit);
        }
    }

    /// Has the leader see to sessions whose time is up, or whose brokers have not run for `patience`.
    pub fn review_sessions(
        &mut self,
        is_running: &dyn Fn(Process) -> bool,
        patience: Duration,
        clocks: (Moment, Timestamp),
    ) {
        if self.is_in_office() {
            self.leader.clerk.review(&self.state.sessions, is_running, patience, clocks);
        }
    }

    /// Whoever wants the mark asks again until it comes, so a follower has nothing to do.
    pub fn handle_mark_request(&mut self, time: Timestamp) {
        if self.led_by == Some(self.me) {
            self.leader.want_mark(time);
        }
    }

    /// `time` is cluster time.
    pub fn poll(&mut self, now: Moment, time: Timestamp) -> Option<LaneOutput> {
        loop {
            if let Some((route, message)) = self.answers.pop_front() {
                return Some(LaneOutput::Answer { route, message });
            }
            if let Some(output) = self.replica.poll(now) {
                let output = self.translate(output);
                self.leader.pipeline.handle_committed(self.state.head, now);
                return Some(output);
            }
            self.leader.is_syncing = self.replica.is_syncing();
            if self.leader.has_work() && self.replica.can_propose() {
                let answer = |route, message| self.answers.push_back((route, message));
                let entries =
                    self.leader.take_entries(&self.state, &self.limits, (now, time), answer);
                if !entries.is_empty() {
                    self.replica.propose(entries);
                }
            } else if !self.replica.checkpoint_if_due(|| encode(&self.state)) {
                return None;
            }
        }
    }

    fn translate(&mut self, output: Output) -> LaneOutput {
        match output {
            Output::Send { to, message } => LaneOutput::Send { to, message },
            Output::Disk(job) => LaneOutput::Disk(job),
            Output::Committed(bytes) => {
                Entry::decode(&bytes).map_or_else(LaneOutput::Failed, |entry| self.apply(entry))
            }
            Output::Leader(leader) => {
                (self.led_by, self.leader) = (leader, Leader::new(self.slots));
                LaneOutput::LeaderChanged
            }
            Output::Reached(round) => {
                self.reached = round;
                LaneOutput::Reached(round)
            }
            Output::Scanned { token, entries, through } => {
                LaneOutput::Scanned { token, result: self.page(&entries, through) }
            }
            Output::Restored(state) => {
                State::decode(&state).map_or_else(LaneOutput::Failed, |state| {
                    self.state = state;
                    LaneOutput::Leapt { head: self.state.head }
                })
            }
            Output::Failed(error) => LaneOutput::Failed(error),
        }
    }

    fn apply(&mut self, entry: Entry) -> LaneOutput {
        self.state.apply(&entry);
        self.answers.extend(self.leader.settle(&entry, &self.state));
        let amended = if let Content::Amend { name, .. } = &entry.content {
            Some(name.clone())
        } else {
            None
        };
        LaneOutput::Committed {
            head: self.state.head,
            stored: entry.into_stored(self.slots.lane),
            amended,
        }
    }

    fn page(&self, entries: &[Bytes], through: Timestamp) -> Result<Page, StorageError> {
        let (mut batches, mut losses) = (Vec::new(), Vec::new());
        for bytes in entries {
            let entry = Entry::decode(bytes)?;
            losses.extend(entry.loss());
            batches.extend(entry.into_stored(self.slots.lane));
        }
        Ok(Page { batches, through, losses, sieves: self.state.sieves.clone() })
    }
}
