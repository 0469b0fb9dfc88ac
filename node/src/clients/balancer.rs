//! Spreads native clients between brokers. It ranks the brokers for a client that asks, and asks
//! attached clients to move when they would do better elsewhere. The client front end calls it.
//!
//! A client is attached if it uses this broker, rather than keeping it on standby. A broker is closed
//! while it is stopping, drained or removed.

use std::collections::BTreeMap;
use std::time::Duration;

use tidings_broker::IoContext;
use tidings_coordinator::{Assignment, hand_offs};
use tidings_protocol::wire::{LinkId, Stream, ToClient};
use tidings_protocol::{BrokerInfo, ClusterMap, Member, Moment, NodeId};

use super::connections::Connections;
use super::status::StatusTracker;
use crate::node_io::NodeIo;

const REBALANCE_EVERY: Duration = Duration::from_secs(1);
/// The most clients that one rebalancing step moves, since each costs another broker a handshake.
const MAX_MOVES: u32 = 100;
/// A closed broker disconnects a client that has not left by itself after this long, provided that
/// another broker is serving.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(5);
/// A client is sent to a broker of its own zone once that broker has served for this long.
const STEADY_TIME: Duration = Duration::from_secs(5);
/// A client that stays outside its own zone is asked again this often.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(60);

/// A broker that is serving, and how many clients it has.
type BrokerLoad<'a> = (&'a Member, u32);

/// Decides which broker each native client should use.
#[derive(Debug)]
pub struct Balancer {
    assignment: Assignment,
    /// The brokers that the attached clients have been sent in a ranking.
    announced: Vec<NodeId>,
    /// Since when each broker has been serving, as sampled at each rebalancing step.
    serving_since: BTreeMap<NodeId, Moment>,
    rebalance_at: Moment,
}

impl Balancer {
    pub fn new(now: Moment) -> Self {
        Self {
            assignment: Assignment::default(),
            announced: Vec::new(),
            serving_since: BTreeMap::new(),
            rebalance_at: now,
        }
    }

    /// The brokers that the client on `link` should try, best first. Any node can rank them, whether
    /// or not the coordinator has a leader.
    pub fn rank(
        &mut self,
        link: LinkId,
        connections: &Connections,
        status: &StatusTracker,
        io: &NodeIo,
    ) -> Vec<BrokerInfo> {
        let client = connections.get(link).expect("only a signed-in client is sent a ranking");
        let brokers = serving_brokers(io.map(), connections, status, io);
        self.assignment.rank(client.zone.as_deref(), client.chosen_broker.as_deref(), brokers)
    }

    /// Tells clients of new brokers, and once a second sends clients away: all of them if this broker is
    /// closed, and otherwise those from other zones and those beyond its share. Called at each heartbeat.
    pub fn review(
        &mut self,
        connections: &mut Connections,
        status: &StatusTracker,
        io: &mut NodeIo,
    ) {
        let map = io.map().clone();
        self.assignment.handle_heartbeat();
        let brokers = serving_brokers(&map, connections, status, io);
        if self.note_new_brokers(&brokers, &map) {
            for (link, _) in connections.attach_times() {
                let ranking = self.rank(link, connections, status, io);
                io.send_client(link, Stream::Control, ToClient::Brokers(ranking));
            }
        }
        if io.now() < self.rebalance_at {
            return;
        }
        self.rebalance_at = io.now() + REBALANCE_EVERY;
        if let Some(closed_since) = status.closed_since()
            && !brokers.is_empty()
        {
            disconnect_stragglers(closed_since, connections, io);
            return;
        }
        self.move_to_own_zones(&brokers, connections, io);
        even_out_zone(brokers, connections, io);
    }

    /// Records the serving brokers as announced. Returns whether any of them is new.
    fn note_new_brokers(&mut self, brokers: &[BrokerLoad<'_>], map: &ClusterMap) -> bool {
        self.announced.retain(|&id| map.member(id).is_some_and(Member::takes_clients));
        let known = self.announced.len();
        for (broker, _) in brokers {
            if !self.announced.contains(&broker.id) {
                self.announced.push(broker.id);
            }
        }
        self.announced.len() > known
    }

    /// Asks the clients that came here while their own zone had no broker to go back to that zone.
    fn move_to_own_zones(
        &mut self,
        brokers: &[BrokerLoad<'_>],
        connections: &mut Connections,
        io: &mut NodeIo,
    ) {
        let now = io.now();
        let map = io.map().clone();
        let own_name = io.own_name();
        let brokers = || brokers.iter().map(|&(broker, _)| broker);
        let since = |id| self.serving_since.get(&id).copied().unwrap_or(now);
        self.serving_since = brokers().map(|broker| (broker.id, since(broker.id))).collect();
        let is_steady = |broker: &Member| now - self.serving_since[&broker.id] >= STEADY_TIME;
        let mut moves = 0;
        for (link, client) in connections.iter_mut() {
            let is_away = client.zone.is_some() && client.zone.as_deref() != map.zone(io.me());
            if !is_away || !client.is_movable(&own_name) || now < client.stays_until {
                continue;
            }
            let targets =
                brokers().filter(|broker| broker.zone == client.zone && is_steady(broker));
            let targets = Vec::from_iter(targets);
            if !targets.is_empty() && moves < MAX_MOVES as usize {
                client.stays_until = now + ASK_AGAIN_AFTER;
                let target = targets[moves % targets.len()];
                io.send_client(link, Stream::Control, ToClient::Move(target.broker_info()));
                moves += 1;
            }
        }
    }
}

/// The brokers that may be given clients now, which can include this one.
fn serving_brokers<'a>(
    map: &'a ClusterMap,
    connections: &Connections,
    status: &StatusTracker,
    io: &NodeIo,
) -> Vec<BrokerLoad<'a>> {
    let load = |id| {
        if id == io.me() {
            status.current().serving.then_some(connections.attached_count())
        } else {
            let heartbeat = io.mesh.heartbeat_if_reachable(id)?;
            heartbeat.is_serving.then_some(heartbeat.clients)
        }
    };
    let brokers = map.members.iter().filter(|member| member.takes_clients());
    brokers.filter_map(|broker| Some((broker, load(broker.id)?))).collect()
}

/// Closes the links of clients that are still attached to this closed broker after the timeout.
fn disconnect_stragglers(closed_since: Moment, connections: &Connections, io: &mut NodeIo) {
    for (link, attached_at) in connections.attach_times() {
        if io.now() - attached_at.max(closed_since) >= LEAVE_TIMEOUT {
            io.links.close(link, "it takes no clients");
        }
    }
}

/// Asks the newest clients to move to less loaded brokers of this broker's zone.
fn even_out_zone(mut brokers: Vec<BrokerLoad<'_>>, connections: &mut Connections, io: &mut NodeIo) {
    let own_zone = io.map().zone(io.me());
    brokers.retain(|(broker, _)| broker.id != io.me() && broker.zone.as_deref() == own_zone);
    let own_name = io.own_name();
    let targets = hand_offs(connections.attached_count(), brokers, MAX_MOVES);
    let newest_first = connections.iter_mut().rev();
    let movable = newest_first
        .filter(|(_, client)| client.is_movable(&own_name) && !client.was_asked_to_move);
    for (target, (link, client)) in targets.into_iter().zip(movable) {
        client.was_asked_to_move = true;
        io.send_client(link, Stream::Control, ToClient::Move(target.broker_info()));
    }
}
