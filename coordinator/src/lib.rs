//! Internal to Tidings: the coordinator, a Raft group that knows the brokers and assigns clients
//! to them. No sample passes through it.

mod assignment;
mod changes;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidings_protocol::format::encode;
use tidings_protocol::wire::{LinkId, QuestionId};
use tidings_protocol::{BrokerInfo, Moment, NodeId, Rules, Setting, Settings};
use tidings_replication::{
    Disk, DiskJob, Output, RaftMessage, Replica, ReplicaConfig, Round, StorageError,
};

use crate::assignment::Assignment;
use crate::changes::{Change, Requests, Rulebook};

const ASK_AGAIN: Duration = Duration::from_millis(100);

/// What coordinator replicas say to each other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CoordinatorMessage {
    Raft(RaftMessage),
    /// To the leader, until the sender sees it in its own replica.
    Propose(Entry),
}

impl CoordinatorMessage {
    /// As [`tidings_protocol::wire::Message::bodies`].
    pub fn bodies(&mut self, visit: &mut dyn FnMut(&mut Bytes)) {
        if let Self::Raft(message) = self {
            message.bodies(visit);
        }
    }
}

/// An entry of the coordinator's log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    Register(BrokerInfo),
    Configure(Change),
}

/// What a checkpoint holds.
#[derive(Debug, Default, Serialize, Deserialize)]
struct State {
    brokers: BTreeMap<NodeId, BrokerInfo>,
    rulebook: Rulebook,
}

impl State {
    /// No bytes are the state before the first entry.
    fn decode(bytes: &[u8]) -> Result<Self, StorageError> {
        match bytes {
            [] => Ok(Self::default()),
            _ => postcard::from_bytes(bytes).map_err(|_| StorageError::damaged("the checkpoint")),
        }
    }
}

/// The state with which the coordinator of a rebuilt cluster is founded.
pub fn founding_state(rules: Rules, settings: Settings) -> Vec<u8> {
    encode(&State { brokers: BTreeMap::new(), rulebook: Rulebook::new(rules, settings.into()) })
}

/// The rules and settings after a checkpoint's state and the entries that follow it.
pub fn replay_settings(state: &[u8], entries: &[Bytes]) -> Result<(Rules, Settings), StorageError> {
    let mut book = State::decode(state)?.rulebook;
    for entry in entries {
        if let Entry::Configure(change) =
            postcard::from_bytes(entry).map_err(|_| StorageError::damaged("an entry"))?
        {
            book.apply(&change);
        }
    }
    Ok((book.rules, Arc::unwrap_or_clone(book.settings)))
}

#[derive(Debug)]
pub enum CoordinatorOutput {
    Send {
        to: NodeId,
        message: CoordinatorMessage,
    },
    Disk(DiskJob),
    /// The answer to [`Coordinator::configure`].
    Configured {
        link: LinkId,
        id: QuestionId,
        result: Result<(), String>,
    },
    Failed(StorageError),
}

/// One replica. It also registers the broker that shares its node.
pub struct Coordinator {
    replica: Replica,
    own_broker: BrokerInfo,
    ask_at: Moment,
    state: State,
    requests: Requests,
    /// Entries to propose: the newest from each node.
    requested: BTreeMap<NodeId, Entry>,
    assignment: Assignment,
    reached: Round,
}

impl Coordinator {
    pub fn open(
        disk: &mut dyn Disk,
        config: &ReplicaConfig,
        own_broker: BrokerInfo,
        now: Moment,
    ) -> Result<Self, StorageError> {
        let (replica, state) = Replica::open(disk, config, now)?;
        Ok(Self {
            replica,
            own_broker,
            ask_at: now,
            state: State::decode(&state)?,
            requests: Requests::new(config.me, config.boot),
            requested: BTreeMap::new(),
            assignment: Assignment::default(),
            reached: Round::default(),
        })
    }

    pub fn replica(&mut self) -> &mut Replica {
        &mut self.replica
    }

    /// The latest [`Replica::barrier`] that was reached.
    pub fn reached(&self) -> Round {
        self.reached
    }

    pub fn broker(&self, id: NodeId) -> Option<&BrokerInfo> {
        self.state.brokers.get(&id)
    }

    pub fn rules(&self) -> &Rules {
        &self.state.rulebook.rules
    }

    pub fn settings(&self) -> &Arc<Settings> {
        &self.state.rulebook.settings
    }

    /// Answered by [`CoordinatorOutput::Configured`], unless it is refused at once.
    pub fn configure(
        &mut self,
        link: LinkId,
        id: QuestionId,
        setting: Setting,
    ) -> Result<(), String> {
        self.ask_at = Moment(0);
        self.requests.push(link, id, setting)
    }

    /// The brokers that a client in `zone` should try, best first. `clients` gives the load of a
    /// live broker, and `None` for a suspected one. Any replica answers, with or without a leader.
    pub fn assign(
        &mut self,
        zone: Option<&str>,
        clients: impl Fn(NodeId) -> Option<u32>,
    ) -> Vec<BrokerInfo> {
        let live =
            self.state.brokers.values().filter_map(|broker| Some((broker, clients(broker.id)?)));
        self.assignment.rank(zone, live.collect())
    }

    /// Returns false for a message that no replica would send.
    #[must_use]
    pub fn handle_message(&mut self, from: NodeId, message: CoordinatorMessage) -> bool {
        match message {
            CoordinatorMessage::Raft(message) => self.replica.handle_message(from, message),
            CoordinatorMessage::Propose(entry) => {
                self.requested.insert(from, entry);
                true
            }
        }
    }

    pub fn deadline(&self) -> Moment {
        self.replica.deadline().min(self.ask_at)
    }

    pub fn poll(&mut self, now: Moment) -> Option<CoordinatorOutput> {
        loop {
            match self.replica.poll(now) {
                Some(Output::Send { to, message }) => {
                    let message = CoordinatorMessage::Raft(message);
                    return Some(CoordinatorOutput::Send { to, message });
                }
                Some(Output::Disk(job)) => return Some(CoordinatorOutput::Disk(job)),
                Some(Output::Failed(error)) => return Some(CoordinatorOutput::Failed(error)),
                Some(Output::Committed(entry)) => {
                    self.ask_at = now;
                    if let Some(output) = self.apply(&entry) {
                        return Some(output);
                    }
                }
                Some(Output::Restored(state)) => match State::decode(&state) {
                    Ok(state) => (self.state, self.ask_at) = (state, now),
                    Err(error) => return Some(CoordinatorOutput::Failed(error)),
                },
                Some(Output::Leader(_)) => self.ask_at = now,
                Some(Output::Reached(round)) => self.reached = round,
                Some(Output::Scanned { .. }) => unreachable!("the coordinator never scans"),
                None if now >= self.ask_at => {
                    if let Some(output) = self.ask_leader(now) {
                        return Some(output);
                    }
                }
                None if self.propose() => {}
                None if self.replica.checkpoint_if_due(|| encode(&self.state)) => {}
                None => return None,
            }
        }
    }

    fn apply(&mut self, entry: &[u8]) -> Option<CoordinatorOutput> {
        match postcard::from_bytes(entry) {
            Ok(Entry::Register(broker)) => self.state.brokers.insert(broker.id, broker).and(None),
            Ok(Entry::Configure(change)) => {
                let result = self.state.rulebook.apply(&change)?;
                self.requests.settle(&change).map(|(link, id)| CoordinatorOutput::Configured {
                    link,
                    id,
                    result,
                })
            }
            Err(_) => Some(CoordinatorOutput::Failed(StorageError::damaged("an entry"))),
        }
    }

    /// Asks for this node's registration, and then for its oldest change of settings.
    fn ask_leader(&mut self, now: Moment) -> Option<CoordinatorOutput> {
        if let Some((link, id)) = self.requests.take_applied(&self.state.rulebook) {
            let result = Err("the change was put to the coordinator, but this node missed the outcome; list the settings to see".into());
            return Some(CoordinatorOutput::Configured { link, id, result });
        }
        let me = self.own_broker.id;
        let entry = match self.state.brokers.get(&me) == Some(&self.own_broker) {
            true => self.requests.oldest().map(Entry::Configure),
            false => Some(Entry::Register(self.own_broker.clone())),
        };
        self.ask_at = if entry.is_some() { now + ASK_AGAIN } else { Moment::NEVER };
        let (entry, to) = (entry?, self.replica.leader()?);
        if to == me {
            self.requested.insert(me, entry);
            return None;
        }
        Some(CoordinatorOutput::Send { to, message: CoordinatorMessage::Propose(entry) })
    }

    fn propose(&mut self) -> bool {
        if self.requested.is_empty() || !self.replica.can_propose() {
            return false;
        }
        let requested = std::mem::take(&mut self.requested).into_values();
        self.replica.propose(requested.map(|entry| encode(&entry).into()).collect());
        true
    }
}
