//! The order in which links have their turns.

use std::collections::VecDeque;

use tidings_protocol::wire::LinkId;

/// Links that wait for a turn, each at most once. Links to nodes wait apart from all others, so that many
/// clients cannot hold up a heartbeat.
#[derive(Default)]
pub struct TurnQueues {
    nodes: VecDeque<LinkId>,
    clients: VecDeque<LinkId>,
    /// Whether [`pop_alternating`](Self::pop_alternating) last looked among the nodes.
    was_turn_of_nodes: bool,
}

impl TurnQueues {
    /// The queue for links to nodes, or else the one for links to clients.
    pub fn queue(&mut self, is_to_node: bool) -> &mut VecDeque<LinkId> {
        if is_to_node { &mut self.nodes } else { &mut self.clients }
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty() && self.clients.is_empty()
    }

    /// The next link, where links to nodes and links to clients take turns.
    pub fn pop_alternating(&mut self) -> Option<LinkId> {
        while !self.is_empty() {
            self.was_turn_of_nodes = !self.was_turn_of_nodes;
            if let Some(id) = self.queue(self.was_turn_of_nodes).pop_front() {
                return Some(id);
            }
        }
        None
    }
}
