//! Cluster time, which stamps and expiry use.

use std::time::Duration;

use tidings_protocol::{Moment, NodeId, Now, Timestamp};

/// Clocks this close together agree.
const AGREEMENT: Duration = Duration::from_millis(100);
/// No heartbeat is this late, so a clock that seems to have lost more has stepped.
const LONGEST_DELAY: Duration = Duration::from_secs(30);
/// Otherwise a vote falls by at most a tenth of the time since the last, and by this at once.
const LONGEST_FALL: Duration = Duration::from_millis(10);
/// While a bare majority disagrees, the other members are awaited this long.
const PATIENCE: Duration = Duration::from_secs(2);

/// Follows the median of the members' wall clocks, and never runs back once it is known.
#[derive(Clone, Debug)]
pub struct ClusterClock {
    me: NodeId,
    /// For each member heard from, its wall clock minus our monotonic one, in nanoseconds, and when
    /// it was heard. A member that falls silent keeps its last vote.
    offsets: Vec<(i128, NodeId, Moment)>,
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
        let mut offset = i128::from(wall.0) - i128::from(moment.0);
        if let Some(place) = self.offsets.iter().position(|&(_, known, _)| known == member) {
            let (last, _, heard) = self.offsets.remove(place);
            // A heartbeat that was held up makes its clock look behind by as much.
            if last - offset < LONGEST_DELAY.as_nanos() as i128 {
                let fall = ((moment - heard) / 10).min(LONGEST_FALL);
                offset = offset.max(last - fall.as_nanos() as i128);
            }
        }
        self.offsets.push((offset, member, moment));
        self.offsets.sort_unstable();
        for majority in self.offsets.windows(self.members / 2 + 1) {
            let spread = majority[majority.len() - 1].0 - majority[0].0;
            let is_decided =
                spread <= AGREEMENT.as_nanos() as i128 || self.offsets.len() == self.members;
            self.known_from =
                self.known_from.min(if is_decided { moment } else { moment + PATIENCE });
        }
    }

    pub fn set_members(&mut self, count: usize, is_gone: impl Fn(NodeId) -> bool) {
        self.members = count;
        self.offsets.retain(|&(_, member, _)| member == self.me || !is_gone(member));
    }

    /// The nodes that have been heard can run the cluster, so the others are not awaited for long.
    pub fn make_do(&mut self, moment: Moment) {
        self.known_from = self.known_from.min(moment + PATIENCE);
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
        let (offset, ..) = self.offsets[(self.offsets.len() - 1) / 2];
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

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    fn clock(walls: [u64; 3]) -> ClusterClock {
        let walls = walls.map(|wall| Timestamp::START + seconds(wall));
        let mut clock = ClusterClock::new(NodeId(1), 3, Now { moment: Moment(0), wall: walls[0] });
        for (id, wall) in [(2, walls[1]), (3, walls[2])] {
            clock.read(Moment(0));
            clock.observe(NodeId(id), wall, Moment(0));
        }
        clock
    }

    /// Both peers are heard to read `wall` at `moment`.
    fn hear(clock: &mut ClusterClock, wall: u64, moment: u64) {
        let (wall, moment) = (Timestamp::START + seconds(wall), Moment(0) + seconds(moment));
        [2, 3].into_iter().for_each(|id| clock.observe(NodeId(id), wall, moment));
    }

    fn read(clock: &mut ClusterClock, moment: u64) -> Duration {
        clock.read(Moment(0) + seconds(moment)) - Timestamp::START
    }

    #[test]
    fn one_wrong_clock_does_not_move_cluster_time() {
        for walls in [[900, 500, 500], [500, 900, 500], [1, 500, 500], [500, 1, 500], [500, 500, 1]]
        {
            assert_eq!(read(&mut clock(walls), 7), seconds(507), "{walls:?}");
        }
    }

    #[test]
    fn it_stands_still_rather_than_run_back() {
        let mut clock = clock([500; 3]);
        hear(&mut clock, 100, 0);
        assert_eq!([read(&mut clock, 7), read(&mut clock, 450)], [seconds(500), seconds(550)]);
    }

    #[test]
    fn heartbeats_that_were_held_up_do_not_hold_it_back() {
        let mut clock = clock([500; 3]);
        hear(&mut clock, 501, 5);
        assert_eq!(read(&mut clock, 6), seconds(506) - LONGEST_FALL);
    }
}
