//! When to campaign without waiting for Raft's own timeout, and when to hand leadership back.

use std::time::Duration;

use tidings_protocol::{Moment, NodeId};

use crate::Timing;

/// The group's first voter leads again once it has been trusted for this many election timeouts.
const STEADY_TIMEOUTS: u32 = 2;

#[derive(Debug)]
pub struct Election {
    me: NodeId,
    timing: Timing,
    /// In the order of their turns, each with when it became trusted, or `None` if it is suspected.
    voters: Vec<(NodeId, Option<Moment>)>,
    campaign_at: Moment,
    /// Between this replica's campaigns. It grows, so that a slow network can finish one.
    pause: Duration,
    term: u64,
}

impl Election {
    /// Every other voter starts out suspected.
    pub fn new(me: NodeId, voters: &[NodeId], timing: Timing, term: u64) -> Self {
        let voters = voters.iter().map(|&id| (id, (id == me).then_some(Moment(0)))).collect();
        Self { me, timing, voters, campaign_at: Moment::NEVER, pause: Duration::ZERO, term }
    }

    pub fn set_suspected(&mut self, peer: NodeId, suspected: bool, now: Moment) {
        for (_, trusted) in self.voters.iter_mut().filter(|(id, _)| *id == peer) {
            *trusted = (!suspected).then_some(now);
        }
    }

    pub fn is_suspected(&self, peer: NodeId) -> bool {
        self.voters.contains(&(peer, None))
    }

    pub fn deadline(&self) -> Moment {
        self.campaign_at
    }

    /// Whether this replica should campaign now. Ask after every change to the group.
    pub fn should_campaign(&mut self, has_leader: bool, term: u64, now: Moment) -> bool {
        let vote_began = std::mem::replace(&mut self.term, term) != term;
        let trusted = || self.voters.iter().filter(|(_, trusted)| trusted.is_some());
        if has_leader || trusted().count() <= self.voters.len() / 2 {
            self.campaign_at = Moment::NEVER;
            return false;
        }
        let turns_before = trusted().take_while(|(id, _)| *id != self.me).count();
        let wait = self.timing.election_turn * turns_before as u32;
        if self.campaign_at == Moment::NEVER {
            self.pause = self.timing.election_turn * trusted().count() as u32;
            self.campaign_at = now + wait;
        }
        if vote_began {
            // Votes are synced before they count, so a real election is given longer.
            self.pause = (2 * self.pause).clamp(self.least_vote_time(), self.longest_pause());
            self.campaign_at = now + self.pause + wait;
        }
        if now < self.campaign_at {
            return false;
        }
        self.campaign_at = now + self.pause;
        self.pause = (self.pause + self.pause / 4).min(self.longest_pause());
        true
    }

    fn least_vote_time(&self) -> Duration {
        (4 * self.timing.election_turn).min(self.longest_pause())
    }

    fn longest_pause(&self) -> Duration {
        self.timing.election_timeout()
    }

    /// For a leader: the voter to hand over to, which keeps leaders spread over the nodes.
    pub fn successor(&self, now: Moment) -> Option<NodeId> {
        let (first, trusted) = self.voters[0];
        let steady = now - trusted? >= STEADY_TIMEOUTS * self.timing.election_timeout();
        (first != self.me && steady).then_some(first)
    }

    /// Puts off the next attempt to hand over.
    pub fn handed_over(&mut self, now: Moment) {
        self.voters[0].1 = Some(now);
    }
}
