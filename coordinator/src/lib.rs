//! Internal to Tidings: the coordinator, a Raft group that knows the brokers and assigns clients
//! to them. No sample passes through it.

mod assignment;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidings_protocol::format::encode;
use tidings_protocol::{BrokerInfo, Moment, NodeId};
use tidings_replication::{
    Disk, DiskJob, Output, RaftMessage, Replica, ReplicaConfig, Round, StorageError,
};

use crate::assignment::Assignment;

const REGISTER_AGAIN: Duration = Duration::from_millis(100);

/// What coordinator replicas say to each other.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CoordinatorMessage {
    Raft(RaftMessage),
    /// To the leader, until the sender sees it in its own replica.
    Register(BrokerInfo),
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
#[derive(Debug, Serialize, Deserialize)]
enum Entry {
    Register(BrokerInfo),
}

#[derive(Debug)]
pub enum CoordinatorOutput {
    Send { to: NodeId, message: CoordinatorMessage },
    Disk(DiskJob),
    Failed(StorageError),
}

/// One replica. It also registers the broker that shares its node.
pub struct Coordinator {
    replica: Replica,
    own_broker: BrokerInfo,
    register_at: Moment,
    brokers: BTreeMap<NodeId, BrokerInfo>,
    /// Registrations to propose: the newest from each node.
    requested: BTreeMap<NodeId, BrokerInfo>,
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
        let brokers = state.map(|state| postcard::from_bytes(&state)).transpose();
        let brokers = brokers.map_err(|_| StorageError::damaged("the checkpoint"))?;
        Ok(Self {
            replica,
            own_broker,
            register_at: now,
            brokers: brokers.unwrap_or_default(),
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
        self.brokers.get(&id)
    }

    /// The brokers that a client in `zone` should try, best first. `clients` gives the load of a
    /// live broker, and `None` for a suspected one. Any replica answers, with or without a leader.
    pub fn assign(
        &mut self,
        zone: Option<&str>,
        clients: impl Fn(NodeId) -> Option<u32>,
    ) -> Vec<BrokerInfo> {
        let live = self.brokers.values().filter_map(|broker| Some((broker, clients(broker.id)?)));
        self.assignment.rank(zone, live.collect())
    }

    /// Returns false for a message that no replica would send.
    #[must_use]
    pub fn handle_message(&mut self, from: NodeId, message: CoordinatorMessage) -> bool {
        match message {
            CoordinatorMessage::Raft(message) => self.replica.handle_message(from, message),
            CoordinatorMessage::Register(broker) if broker.id == from => {
                self.requested.insert(from, broker);
                true
            }
            CoordinatorMessage::Register(_) => false,
        }
    }

    pub fn deadline(&self) -> Moment {
        self.replica.deadline().min(self.register_at)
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
                    let Ok(Entry::Register(broker)) = postcard::from_bytes(&entry) else {
                        return Some(CoordinatorOutput::Failed(StorageError::damaged("an entry")));
                    };
                    self.brokers.insert(broker.id, broker);
                    self.register_at = now;
                }
                Some(Output::Leader(_)) => self.register_at = now,
                Some(Output::Reached(round)) => self.reached = round,
                Some(Output::Scanned { .. }) => unreachable!("the coordinator never scans"),
                None if now >= self.register_at => {
                    if let Some(output) = self.register(now) {
                        return Some(output);
                    }
                }
                None if self.propose() => {}
                None if self.replica.checkpoint_if_due(|| encode(&self.brokers)) => {}
                None => return None,
            }
        }
    }

    fn register(&mut self, now: Moment) -> Option<CoordinatorOutput> {
        let me = self.own_broker.id;
        if self.brokers.get(&me) == Some(&self.own_broker) {
            self.register_at = Moment::NEVER;
            return None;
        }
        self.register_at = now + REGISTER_AGAIN;
        let (to, broker) = (self.replica.leader()?, self.own_broker.clone());
        if to == me {
            self.requested.insert(me, broker);
            return None;
        }
        Some(CoordinatorOutput::Send { to, message: CoordinatorMessage::Register(broker) })
    }

    fn propose(&mut self) -> bool {
        if self.requested.is_empty() || !self.replica.can_propose() {
            return false;
        }
        let requested = std::mem::take(&mut self.requested).into_values();
        self.replica.propose(requested.map(|info| encode(&Entry::Register(info)).into()).collect());
        true
    }
}
