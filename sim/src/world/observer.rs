//! Watches a run from outside, and never affects it. Hosts and the engine report to the observer,
//! which hashes every turn and input, and builds the timeline.
//!
//! Two runs with the same hash did exactly the same, which is how determinism is tested. True time is the
//! simulator's own clock, and the scenario's time counts from when publishing began.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use tidings_node::Node;
use tidings_protocol::wire::NetEvent;
use tidings_protocol::{ClusterMap, NodeId};
use tidings_replication::DiskDone;

use super::scheduler::HostId;
use super::turn::Input;
use crate::timeline::{ClusterEvent, Timeline, Traffic};

/// What one node believed after its last turn.
#[derive(Clone, Copy, Debug, Default)]
struct View {
    /// A bit for each lane that the node leads.
    leads: u64,
    /// A bit for the id of each member that the node does not suspect.
    trusts: u64,
    heartbeats: u64,
    /// How many samples the process has sent in feeds to other brokers.
    fed_samples: u64,
}

/// The timeline and the trace hash of a run in progress.
#[derive(Debug)]
pub struct Observer {
    timeline: Timeline,
    /// How many heartbeats all nodes have sent.
    heartbeats: u64,
    views: Vec<View>,
    newest_map: Arc<ClusterMap>,
    hasher: DefaultHasher,
}

impl Observer {
    pub fn new(nodes: usize, first_map: Arc<ClusterMap>) -> Self {
        Self {
            timeline: Timeline::default(),
            heartbeats: 0,
            views: vec![View::default(); nodes],
            newest_map: first_map,
            hasher: DefaultHasher::new(),
        }
    }

    /// The timeline, and the hash of every turn and input.
    pub fn finish(self) -> (Timeline, u64) {
        (self.timeline, self.hasher.finish())
    }

    /// The newest cluster map that any node has had.
    pub fn newest_map(&self) -> &Arc<ClusterMap> {
        &self.newest_map
    }

    /// Takes note of a map that a node has learnt.
    pub fn record_map(&mut self, map: Arc<ClusterMap>) {
        if map.version > self.newest_map.version {
            self.newest_map = map;
        }
    }

    /// Appends an event to the timeline, at this time of the scenario.
    pub fn record(&mut self, at: Duration, event: ClusterEvent) {
        self.timeline.events.push((at, event));
    }

    /// Sets the timeline's heartbeat rate to the mean over the `elapsed` time since the run began.
    pub fn record_heartbeat_rate(&mut self, elapsed: Duration) {
        let node_seconds = elapsed.as_secs_f64() * self.views.len() as f64;
        self.timeline.heartbeat_rate = Some(self.heartbeats as f64 / node_seconds);
    }

    /// Counts links that impostors have opened.
    pub fn record_impostor_links(&mut self, count: u64) {
        self.timeline.impostor_links += count;
    }

    /// Replaces the timeline's traffic, and its count of clients for each node.
    pub fn record_load(&mut self, traffic: Traffic, clients: Vec<u32>) {
        self.timeline.traffic = traffic;
        self.timeline.clients = clients;
    }

    /// Adds to the hash that the host took a turn at this true time.
    pub fn trace_turn(&mut self, host: HostId, at: Duration) {
        (host, at).hash(&mut self.hasher);
    }

    /// Adds to the hash that the host was given this input at this true time.
    pub fn trace_input(&mut self, host: HostId, input: &Input, at: Duration) {
        self.trace_turn(host, at);
        let hasher = &mut self.hasher;
        match input {
            Input::Net(NetEvent::Received { link, stream, chunks }) => {
                (u64::from(*link), stream.number(), chunks).hash(hasher)
            }
            Input::Net(other) => format!("{other:?}").hash(hasher),
            Input::Disk(group, DiskDone::Written(result)) => {
                (group.index(), result.is_ok()).hash(hasher)
            }
            Input::Disk(group, DiskDone::Full(rest)) => (group.index(), rest.len()).hash(hasher),
            Input::Maintenance(done) => format!("{done:?}").hash(hasher),
            Input::Disk(group, DiskDone::ReadRanges(ranges)) => {
                (group.index(), ranges).hash(hasher)
            }
            Input::Disk(group, DiskDone::Read { result, .. }) => {
                (group.index(), result.as_ref().ok()).hash(hasher)
            }
        }
    }

    /// Records what has changed in a node since the last call, and returns the nodes that it has
    /// begun to suspect. `node` is `None` if the process has stopped.
    pub fn watch(
        &mut self,
        host: HostId,
        node: Option<(NodeId, &mut Node)>,
        at: Duration,
    ) -> Vec<NodeId> {
        let old = self.views[host];
        let mut new = View::default();
        let mut suspects = 0;
        if let Some((id, node)) = node {
            // The first Raft group is the coordinator's.
            let lanes = node.leaders().skip(1).enumerate();
            new.leads = lanes.map(|(lane, leader)| u64::from(leader == Some(id)) << lane).sum();
            suspects = node.suspects().map(|id| 1 << id.0).sum::<u64>();
            new.trusts =
                node.map().members.iter().map(|member| 1 << member.id.0).sum::<u64>() & !suspects;
            new.heartbeats = node.heartbeats_sent();
            new.fed_samples = node.fed_samples();
            self.heartbeats += new.heartbeats - old.heartbeats;
            self.timeline.fed_samples += new.fed_samples - old.fed_samples;
        }
        for lane in set_bits(old.leads ^ new.leads) {
            self.record(
                at,
                ClusterEvent::Leads { node: host, lane, leads: new.leads >> lane & 1 == 1 },
            );
        }
        self.views[host] = new;
        set_bits(old.trusts & suspects).map(|id| NodeId(id as u32)).collect()
    }
}

/// The positions of the bits that are set, from the lowest.
fn set_bits(set: u64) -> impl Iterator<Item = usize> {
    (0..64 - set.leading_zeros() as usize).filter(move |bit| set >> bit & 1 == 1)
}
