//! What happened inside the cluster. Reports use it, and checkers never do.

use std::collections::BTreeMap;
use std::time::Duration;

/// Nodes and lanes count from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Happening {
    /// The scenario's fault with this place took effect.
    Struck { fault: usize },
    /// `is_false` if the node was running and in reach.
    Suspected { node: usize, by: usize, is_false: bool },
    /// The node began or ceased to take itself for the lane's leader.
    Leads { node: usize, lane: usize, leads: bool },
}

/// For each node and each other, the bytes that it wrote: for control, for replication and feeds, and of samples
/// on their way to a leader or a subscriber. Those of QUIC itself are not counted.
pub type Traffic = BTreeMap<(usize, usize), [u64; 3]>;

#[derive(Debug, Default)]
pub struct Timeline {
    /// In order. What came before time zero is at zero.
    pub happenings: Vec<(Duration, Happening)>,
    /// From each node, each second. A live run does not count them.
    pub heartbeat_rate: Option<f64>,
    /// Nor this, which is from time zero until the publishing ends.
    pub traffic: Traffic,
    /// How often a sample was sent in the tail of a feed.
    pub fed_samples: u64,
    /// For each node when the publishing ended.
    pub clients: Vec<u32>,
}

impl Timeline {
    /// Each term of leadership as its lane, node, start and end.
    pub fn reigns(&self, end: Duration) -> Vec<(usize, usize, Duration, Duration)> {
        let mut reigns = Vec::new();
        for &(at, happening) in &self.happenings {
            match happening {
                Happening::Leads { node, lane, leads: true } => reigns.push((lane, node, at, end)),
                Happening::Leads { node, lane, leads: false } => {
                    let last = reigns.iter_mut().rfind(|reign| (reign.0, reign.1) == (lane, node));
                    last.expect("a reign begins before it ends").3 = at;
                }
                _ => {}
            }
        }
        reigns
    }
}
