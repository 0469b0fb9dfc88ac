//! Cluster time, which stamps and expiry use.

use std::time::Duration;

use tidings_protocol::{Moment, NodeId, Now, Timestamp};

/// Clocks this close together agree.
const AGREEMENT: Duration = Duration::from_millis(100);
/// While a bare majority disagrees, the other members are awaited this long.
const PATIENCE: Duration = Duration::from_secs(2);

/// Follows the median of the members' wall clocks, and never runs back once it is known.
#[derive(Clone, Debug)]
pub struct ClusterClock {
    me: NodeId,
    /// For each member heard from, its wall clock minus our monotonic one, in nanoseconds. A member
    /// that falls silent keeps its last vote.
    offsets: Vec<(i128, NodeId)>,
    members: usize,
    known_from: Moment,
    floor: Timestamp,
}

impl ClusterClock {
    pub fn new(me: NodeId, members: usize, now: Now) -> Self {
        let (known_from, floor) = (Moment::NEVER, Timestamp::START);
        let mut clock = Self { me, offsets: Vec::new(), members, known_from, floor };
        clock.observe(me, now.wall, now.moment);
        clock
    }

    /// Notes that `member`'s wall clock read `wall` at our `moment`.
    pub fn observe(&mut self, member: NodeId, wall: Timestamp, moment: Moment) {
        self.offsets.retain(|&(_, known)| known != member);
        self.offsets.push((i128::from(wall.0) - i128::from(moment.0), member));
        self.offsets.sort_unstable();
        for majority in self.offsets.windows(self.members / 2 + 1) {
            let spread = majority[majority.len() - 1].0 - majority[0].0;
            let is_decided =
                spread <= AGREEMENT.as_nanos() as i128 || self.offsets.len() == self.members;
            self.known_from =
                self.known_from.min(if is_decided { moment } else { moment + PATIENCE });
        }
    }

    /// Whether enough clocks have been heard that a wrong minority cannot mislead.
    pub fn is_known(&self, moment: Moment) -> bool {
        moment >= self.known_from
    }

    /// Takes this node's own vote again.
    pub fn observe_own(&mut self, now: Now) {
        self.observe(self.me, now.wall, now.moment);
    }

    pub fn read(&mut self, moment: Moment) -> Timestamp {
        // Of two middle clocks the earlier counts: time that runs late expires nothing early.
        let (offset, _) = self.offsets[(self.offsets.len() - 1) / 2];
        let median = Timestamp((i128::from(moment.0) + offset).try_into().unwrap_or(0));
        if !self.is_known(moment) {
            return median;
        }
        self.floor = self.floor.max(median);
        self.floor
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn clock(walls: [u64; 3]) -> ClusterClock {
        let own = Now { moment: Moment(0), wall: Timestamp(walls[0]) };
        let mut clock = ClusterClock::new(NodeId(1), 3, own);
        for (id, wall) in [(2, walls[1]), (3, walls[2])] {
            clock.read(Moment(0));
            clock.observe(NodeId(id), Timestamp(wall), Moment(0));
        }
        clock
    }

    #[test]
    fn one_wrong_clock_does_not_move_cluster_time() {
        for walls in [[9, 5, 5], [5, 9, 5], [1, 5, 5], [5, 1, 5], [5, 5, 1]] {
            let mut clock = clock(walls.map(|seconds| seconds * 1_000_000_000));
            assert_eq!(clock.read(Moment(7)), Timestamp(5_000_000_007), "{walls:?}");
        }
    }

    #[test]
    fn it_stands_still_rather_than_run_back() {
        let mut clock = clock([500; 3]);
        [2, 3].into_iter().for_each(|id| clock.observe(NodeId(id), Timestamp(100), Moment(0)));
        assert_eq!(
            (clock.read(Moment(7)), clock.read(Moment(450))),
            (Timestamp(500), Timestamp(550))
        );
    }
}
