//! Watches a run from outside: it hashes every event, and notes leaders and suspicions.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use tidings_node::Node;
use tidings_protocol::NodeId;
use tidings_protocol::wire::NetEvent;
use tidings_replication::DiskDone;

use super::agenda::HostId;
use super::host::Input;
use crate::timeline::{Happening, Timeline};

/// What one node thought after its last turn, as bit sets.
#[derive(Clone, Copy, Debug, Default)]
struct View {
    leads: u64,
    trusts: u64,
    heartbeats: u64,
    fed_samples: u64,
}

#[derive(Debug)]
pub struct Observer {
    pub timeline: Timeline,
    pub heartbeats: u64,
    views: Vec<View>,
    hasher: DefaultHasher,
}

impl Observer {
    pub fn new(nodes: usize) -> Self {
        let (timeline, hasher) = Default::default();
        Self { timeline, heartbeats: 0, views: vec![View::default(); nodes], hasher }
    }

    pub fn trace_hash(&self) -> u64 {
        self.hasher.finish()
    }

    pub fn trace_turn(&mut self, host: HostId, at: Duration) {
        (host, at).hash(&mut self.hasher);
    }

    pub fn trace_input(&mut self, host: HostId, input: &Input, at: Duration) {
        self.trace_turn(host, at);
        let hasher = &mut self.hasher;
        match input {
            Input::Net(NetEvent::Received { link, stream, chunks }) => {
                (link.0, stream.number(), chunks).hash(hasher)
            }
            Input::Net(other) => format!("{other:?}").hash(hasher),
            Input::Disk(group, DiskDone::Written(result)) => {
                (group.index(), result.is_ok()).hash(hasher)
            }
            Input::Disk(group, DiskDone::Full(rest)) => (group.index(), rest.len()).hash(hasher),
            Input::Chore(done) => format!("{done:?}").hash(hasher),
            Input::Disk(group, DiskDone::Read { result, .. }) => {
                (group.index(), result.as_ref().ok()).hash(hasher)
            }
        }
    }

    /// `node` is `None` for one that has stopped. Returns the nodes that it has come to suspect.
    pub fn watch(
        &mut self,
        host: HostId,
        node: Option<(NodeId, &mut Node)>,
        at: Duration,
    ) -> Vec<NodeId> {
        let (old, mut new, mut suspects) = (self.views[host], View::default(), 0);
        if let Some((id, node)) = node {
            let lanes = node.leaders().skip(1).enumerate();
            new.leads = lanes.map(|(lane, leader)| u64::from(leader == Some(id)) << lane).sum();
            suspects = node.suspects().map(|id| 1 << id.0).sum::<u64>();
            new.trusts =
                node.map().members.iter().map(|member| 1 << member.id.0).sum::<u64>() & !suspects;
            (new.heartbeats, new.fed_samples) = (node.heartbeats_sent(), node.fed_samples());
            self.heartbeats += new.heartbeats - old.heartbeats;
            self.timeline.fed_samples += new.fed_samples - old.fed_samples;
        }
        for lane in members(old.leads ^ new.leads) {
            self.timeline.happenings.push((
                at,
                Happening::Leads { node: host, lane, leads: new.leads >> lane & 1 == 1 },
            ));
        }
        self.views[host] = new;
        members(old.trusts & suspects).map(|id| NodeId(id as u32)).collect()
    }
}

fn members(set: u64) -> impl Iterator<Item = usize> {
    (0..64 - set.leading_zeros() as usize).filter(move |member| set >> member & 1 == 1)
}
