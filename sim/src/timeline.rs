//! What happened inside the cluster during a run. Reports use the timeline, and checkers never do.

use std::collections::BTreeMap;
use std::time::Duration;

/// A fault, a suspicion or a change of leader. Nodes and lanes are given by index, from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClusterEvent {
    /// One of the scenario's faults took effect.
    FaultBegan {
        /// The fault's index in the scenario.
        fault: usize,
    },
    /// A node's failure detector began to suspect another node.
    Suspected {
        /// The node under suspicion.
        node: usize,
        /// The node whose detector fired.
        by: usize,
        /// Whether the suspected node was in fact running and reachable.
        is_false: bool,
    },
    /// A node began or ceased to consider itself a lane's leader.
    Leads {
        /// The node whose own view changed.
        node: usize,
        /// The lane's number.
        lane: usize,
        /// True when the node began to lead, and false when it ceased.
        leads: bool,
    },
}

/// The bytes written, by sending and receiving node. The three counts are of control, of replication
/// and feeds, and of samples on their way to a leader or a subscriber. QUIC's own bytes are not counted.
pub type Traffic = BTreeMap<(usize, usize), [u64; 3]>;

/// The events and counters of one run. A live run, which is on real processes, records only its faults.
#[derive(Debug, Default)]
pub struct Timeline {
    /// The events in order, each with its time. Events of the warm-up have the time zero.
    pub events: Vec<(Duration, ClusterEvent)>,
    /// The heartbeats that each node sent per second. `None` in a live run.
    pub heartbeat_rate: Option<f64>,
    /// What the nodes sent each other from time zero until the publishing ended.
    pub traffic: Traffic,
    /// How many times a newly committed sample was sent in a feed, from one broker to another.
    pub fed_samples: u64,
    /// How many links the copies of removed nodes opened to members.
    pub impostor_links: u64,
    /// How many clients each node had when the publishing ended.
    pub clients: Vec<u32>,
}

/// A span of time in which one node considered itself the leader of one lane.
pub(crate) struct Leadership {
    pub lane: usize,
    pub node: usize,
    pub from: Duration,
    pub to: Duration,
}

impl Timeline {
    /// Every leadership, in order of its start. One that never ended is given the end `end`.
    pub(crate) fn leaderships(&self, end: Duration) -> Vec<Leadership> {
        let mut leaderships = Vec::new();
        for &(at, event) in &self.events {
            let ClusterEvent::Leads { node, lane, leads } = event else { continue };
            if leads {
                leaderships.push(Leadership { lane, node, from: at, to: end });
            } else {
                let last =
                    leaderships.iter_mut().rfind(|open| open.lane == lane && open.node == node);
                last.expect("a leadership begins before it ends").to = at;
            }
        }
        leaderships
    }
}
