//! Owns the status that this broker reports to its clients: whether it serves, and which nodes it
//! suspects. Clients move between brokers by that status. The client front end calls it in every turn.
//!
//! A broker is closed while it is stopping, drained or removed. A client is attached if it uses this
//! broker, rather than keeping it on standby.

use std::time::Duration;

use tidings_broker::IoContext;
use tidings_protocol::wire::{BrokerStatus, LinkId, Stream, ToClient};
use tidings_protocol::{Member, Moment};
use tidings_replication::Timing;

use super::connections::{Connection, Connections};
use super::status_broadcast::StatusBroadcast;
use crate::node_io::NodeIo;

/// Works out the broker's status, and sends each change to the native clients.
#[derive(Debug)]
pub struct StatusTracker {
    status: BrokerStatus,
    broadcast: StatusBroadcast,
    /// How long a lane may lack a leader before clients would do better elsewhere.
    leaderless_timeout: Duration,
    /// When that timeout runs out. `None` while every lane has a leader.
    leaderless_deadline: Option<Moment>,
    /// When the broker was last open to clients.
    last_open_at: Moment,
    is_stopping: bool,
}

impl StatusTracker {
    pub fn new(timing: &Timing, now: Moment) -> Self {
        let leaderless_timeout = timing.election_timeout();
        Self {
            status: BrokerStatus::default(),
            broadcast: StatusBroadcast::new(timing.clients_at_once),
            leaderless_timeout,
            leaderless_deadline: Some(now + leaderless_timeout),
            last_open_at: now,
            is_stopping: false,
        }
    }

    pub fn current(&self) -> &BrokerStatus {
        &self.status
    }

    /// Since when the broker has taken no clients because it is stopping, drained or removed. `None`
    /// while it is open.
    pub fn closed_since(&self) -> Option<Moment> {
        self.status.is_closed.then_some(self.last_open_at)
    }

    /// Closes the broker to clients from the next review on.
    pub fn begin_stopping(&mut self) {
        self.is_stopping = true;
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping
    }

    /// Notes that the client on `link` has attached, which lets the broadcast tell the next client.
    pub fn note_arrival(&mut self, link: LinkId) {
        self.broadcast.note_arrival(link);
    }

    /// When the next client is to be told. The status itself needs no deadline, since heartbeats give
    /// the node turns often enough.
    pub fn deadline(&self) -> Moment {
        self.broadcast.deadline()
    }

    /// Updates the status, and sends it to the clients whose turn has come.
    pub fn review(
        &mut self,
        is_disk_stalled: bool,
        lanes_have_leaders: bool,
        connections: &mut Connections,
        io: &mut NodeIo,
    ) {
        let now = io.now();
        let leaderless_deadline = self.leaderless_deadline.unwrap_or(now + self.leaderless_timeout);
        self.leaderless_deadline = (!lanes_have_leaders).then_some(leaderless_deadline);
        let is_closed =
            self.is_stopping || !io.map().member(io.me()).is_some_and(Member::takes_clients);
        if !is_closed {
            self.last_open_at = now;
        }
        let knows_time = io.knows_time();
        let serving = !is_closed
            && io.mesh.has_store_majority()
            && knows_time
            && !is_disk_stalled
            && (lanes_have_leaders || now < leaderless_deadline);
        // A change of the client count alone is not worth a broadcast.
        self.status.client_count = connections.count();
        let suspects = io.mesh.liveness().suspects().collect();
        let status = BrokerStatus { serving, is_closed, knows_time, suspects, ..self.status };
        if status != self.status {
            self.status = status;
            self.restart_broadcast(connections);
        }
        while let Some(link) = self.broadcast.next(now) {
            if let Some(client) = connections.get_mut(link) {
                client.status_sent_at = now;
                io.send_client(link, Stream::Control, ToClient::BrokerStatus(self.status.clone()));
            }
        }
    }

    /// Queues every client to be told: first those that must leave, then those whose own broker is
    /// suspected and so may come here, and otherwise those that were told longest ago.
    fn restart_broadcast(&mut self, connections: &Connections) {
        let status = &self.status;
        let must_leave = |client: &Connection| client.is_attached() && !status.serving;
        let may_come = |client: &Connection| {
            !client.is_attached()
                && client.primary_broker.is_some_and(|broker| status.suspects.contains(&broker))
        };
        let mut order = Vec::from_iter(connections.iter());
        order.sort_by_key(|(_, client)| {
            (!must_leave(client), !may_come(client), client.status_sent_at)
        });
        self.broadcast.restart(order.into_iter().map(|(link, client)| (link, may_come(client))));
    }
}
