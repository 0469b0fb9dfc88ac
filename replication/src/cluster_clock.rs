//! Cluster time, which stamps and expiry use.
//!
//! Each node keeps one [`ClusterClock`], and feeds it the wall clock readings in its peers'
//! heartbeats. Once cluster time is known, no reading of it is earlier than the one before.
//!
//! A wall clock *steps* when it is set, and so jumps forward or back.

use std::time::Duration;

use tidings_protocol::planted::Bug;
use tidings_protocol::{Moment, NodeId, Now, Timestamp};

/// Clocks this close together agree.
const AGREEMENT_TOLERANCE: Duration = Duration::from_millis(100);
/// No heartbeat is this late, so a clock that seems to have lost more has stepped.
const MAX_HEARTBEAT_DELAY: Duration = Duration::from_secs(30);
/// Unless a member's clock has stepped, its offset falls by at most a tenth of the time since its last
/// heartbeat, and by at most this much at once.
const MAX_OFFSET_FALL: Duration = Duration::from_millis(10);
/// When a majority has been heard but its clocks disagree, the other members are awaited this long before
/// the median is trusted anyway.
const ABSENT_MEMBER_TIMEOUT: Duration = Duration::from_secs(2);

/// A jump of the median by more than this is a step of the clocks. After a smaller fall, cluster time
/// stands still until the median has caught up.
const STEP_THRESHOLD: Duration = Duration::from_secs(1);
/// A peer's cluster time is adopted once it is this far ahead of ours.
const PEER_TOLERANCE: Duration = Duration::from_millis(50);
/// Cluster time that is ahead of the clocks runs slow by one part in this many, until they meet.
const SLEW_DIVISOR: u32 = 100;

/// One member's wall clock, as last heard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct ClockOffset {
    /// The member's wall clock minus this node's monotonic clock. Offsets sort by this field first.
    nanos: i128,
    /// The same by the last reading alone, toward which `nanos` falls only gradually.
    latest_nanos: i128,
    member: NodeId,
    heard_at: Moment,
}

/// Follows the median of the members' wall clocks, and never runs back once it is known.
///
/// When most clocks are set back, cluster time runs on ahead of them by a *lead*, so that stamps still rise
/// and durations still pass. A node that restarts recovers the lead from its logs and from its peers.
///
/// When too few clocks have been heard to outvote one that jumps, the median *holds*: it runs on by the
/// monotonic clock, for as long as the clocks that were not heard could have put it there.
#[derive(Clone, Debug)]
pub struct ClusterClock {
    me: NodeId,
    /// One for each member that has been heard, in rising order. A silent member keeps its last offset.
    offsets: Vec<ClockOffset>,
    /// The median as an offset from the monotonic clock.
    median_nanos: i128,
    member_count: usize,
    /// The moment from which the median can be trusted.
    known_from: Moment,
    /// The last reading since the time became known, and when it was taken.
    last: Option<(Timestamp, Moment)>,
    /// How far cluster time is ahead of the median.
    lead: Duration,
    /// The furthest that the lead may take cluster time, as of the last reading. While there is a lead, this
    /// keeps its pace when the median dips, so that cluster time can make up for a late heartbeat.
    ceiling: Timestamp,
    /// The latest time that a stamp or a peer shows the cluster to have reached, and when that was learned.
    /// Once cluster time is known, the next reading raises `lead` so as not to fall short of this time.
    reached: Option<(Timestamp, Moment)>,
}

impl ClusterClock {
    /// A clock that has heard only this node's own wall clock.
    pub fn new(me: NodeId, member_count: usize, now: Now) -> Self {
        let mut clock = Self {
            me,
            offsets: Vec::new(),
            median_nanos: 0,
            member_count,
            known_from: Moment::NEVER,
            last: None,
            lead: Duration::ZERO,
            ceiling: Timestamp::START,
            reached: None,
        };
        clock.observe(me, now.wall, now.moment);
        clock
    }

    /// Notes that `member`'s wall clock read `wall` at our `moment`. Cluster time becomes known once a
    /// majority of the clocks agree or all have been heard, or a short wait after any majority was heard.
    pub fn observe(&mut self, member: NodeId, wall: Timestamp, moment: Moment) {
        let latest_nanos = i128::from(wall.0) - i128::from(moment.0);
        let mut nanos = latest_nanos;
        if let Some(position) = self.offsets.iter().position(|offset| offset.member == member) {
            let last = self.offsets.remove(position);
            // A delayed heartbeat makes its sender's clock look behind by the delay.
            let may_be_delayed = last.nanos - nanos < MAX_HEARTBEAT_DELAY.as_nanos() as i128;
            if may_be_delayed && !Bug::LateHeartbeat.is_planted() {
                let max_fall = ((moment - last.heard_at) / 10).min(MAX_OFFSET_FALL);
                nanos = nanos.max(last.nanos - max_fall.as_nanos() as i128);
            }
        }
        self.offsets.push(ClockOffset { nanos, latest_nanos, member, heard_at: moment });
        self.offsets.sort_unstable();
        self.update_median();
        for majority in self.offsets.windows(self.member_count / 2 + 1) {
            let spread = majority[majority.len() - 1].nanos - majority[0].nanos;
            let is_decided = spread <= AGREEMENT_TOLERANCE.as_nanos() as i128
                || self.offsets.len() == self.member_count;
            let known_from = if is_decided { moment } else { moment + ABSENT_MEMBER_TIMEOUT };
            self.known_from = self.known_from.min(known_from);
        }
    }

    /// Follows the middle one of the clocks that have been heard, unless that has jumped and the others do
    /// not bear it out. With an odd number of members that have all been heard, it is always followed.
    fn update_median(&mut self) {
        let heard = self.offsets.len();
        // Of two middle clocks the earlier counts: time that runs late expires nothing early.
        let middle = self.offsets[(heard - 1) / 2];
        let distance = |nanos: i128| nanos.abs_diff(self.median_nanos);
        let has_jumped = distance(middle.nanos).max(distance(middle.latest_nanos))
            > AGREEMENT_TOLERANCE.as_nanos();
        // One wrong clock gives rise to a lead only if it is followed, so both bugs need that.
        let follows_any = Bug::FollowsLoneClock.is_planted() || Bug::LeadOutlivesRise.is_planted();
        // Until the first reading there is no time to hold, and this node's clock may be the wrong one.
        if !has_jumped || self.last.is_none() || follows_any {
            self.median_nanos = middle.nanos;
            return;
        }
        // The median of all members lies between these two, whatever the unheard clocks read.
        let members = self.member_count.max(heard);
        let earliest = self.offsets[((members - 1) / 2).saturating_sub(members - heard)];
        let latest = self.offsets[(members / 2).min(heard - 1)];
        self.median_nanos = self.median_nanos.clamp(earliest.nanos, latest.nanos);
    }

    /// Sets the cluster's size, and forgets the clocks of the nodes that have been removed.
    pub fn set_members(&mut self, count: usize, is_gone: impl Fn(NodeId) -> bool) {
        self.member_count = count;
        self.offsets.retain(|offset| offset.member == self.me || !is_gone(offset.member));
        self.update_median();
    }

    /// Makes the time known after a short wait at most. The node calls this when the members that it has
    /// heard are enough to run the cluster.
    pub fn limit_wait_for_absent_members(&mut self, moment: Moment) {
        self.known_from = self.known_from.min(moment + ABSENT_MEMBER_TIMEOUT);
    }

    /// Whether enough clocks have been heard that a wrong minority cannot mislead.
    pub fn is_known(&self, moment: Moment) -> bool {
        moment >= self.known_from
    }

    /// Notes a new reading of this node's own wall clock.
    pub fn observe_own(&mut self, now: Now) {
        self.observe(self.me, now.wall, now.moment);
    }

    /// Notes a stamp from a lane's log, as a time that the cluster has reached. Stamps normally run
    /// slightly ahead of cluster time, so one counts only if it is more than `STEP_THRESHOLD` ahead.
    pub fn observe_stamp(&mut self, stamp: Timestamp, moment: Moment) {
        self.note_reached(stamp, STEP_THRESHOLD, moment);
    }

    /// Notes a cluster time that a peer reports to be ahead of the wall clocks, so that this node catches
    /// up.
    pub fn observe_peer_time(&mut self, time: Timestamp, moment: Moment) {
        self.note_reached(time, PEER_TOLERANCE, moment);
    }

    /// Remembers `time` if it is more than `tolerance` ahead of the latest cluster time known so far.
    fn note_reached(&mut self, time: Timestamp, tolerance: Duration, moment: Moment) {
        let latest = self.reached.or(self.last).map(|(known, then)| known + (moment - then));
        if latest.is_none_or(|latest| time - latest > tolerance) && !Bug::StalledClock.is_planted()
        {
            self.reached = Some((time, moment));
        }
    }

    /// The latest known cluster time, for telling peers. `None` unless it is ahead of the median, or far
    /// ahead of some clock, which a peer that has just started may be unable to outvote. Otherwise peers
    /// can work it out from the wall clocks.
    pub fn time_if_ahead(&self, moment: Moment) -> Option<Timestamp> {
        match self.last {
            Some((time, _)) => {
                let has_slow_clock =
                    self.median_nanos - self.offsets[0].nanos > STEP_THRESHOLD.as_nanos() as i128;
                (has_slow_clock || !self.lead.is_zero()).then_some(time)
            }
            None => self
                .reached
                .map(|(time, _)| time)
                .filter(|&time| time - self.wall_time(moment) > STEP_THRESHOLD),
        }
    }

    /// How far cluster time is ahead of [`wall_time`](Self::wall_time).
    pub fn lead(&self) -> Duration {
        self.lead
    }

    /// The median of the wall clocks. Credentials are judged by this time, which may step in either direction.
    pub fn wall_time(&self, moment: Moment) -> Timestamp {
        Timestamp((i128::from(moment.0) + self.median_nanos).try_into().unwrap_or(0))
    }

    /// Cluster time at `moment`. Until [`is_known`](Self::is_known), it is an estimate that may run back.
    pub fn read(&mut self, moment: Moment) -> Timestamp {
        let wall = self.wall_time(moment);
        if !self.is_known(moment) {
            return self.reached.map_or(wall, |(time, _)| time.max(wall));
        }
        let mut floor = Timestamp::START;
        if let Some((last, then)) = self.last {
            let expected = last + (moment - then);
            let slew = (moment - then) / SLEW_DIVISOR;
            self.lead = self.lead.saturating_sub(slew);
            self.ceiling = self.ceiling + (moment - then - slew);
            let time = wall + self.lead;
            if (last - time > STEP_THRESHOLD || time - expected > STEP_THRESHOLD)
                && !Bug::StalledClock.is_planted()
            {
                // The clocks have stepped. A step back adds to the lead, and a step forward uses it up.
                self.lead = expected - wall;
            } else if !Bug::LeadOutlivesRise.is_planted() {
                // A smaller rise uses the lead up too. It may undo part of the fall that the lead makes up
                // for, as when a returning node outvotes a slow clock, and must not count twice.
                self.lead = self.lead.min(self.ceiling - wall);
            }
            floor = last;
        }
        if let Some((time, then)) = self.reached.take() {
            // Before the first reading, any stamp was noted, however near the clocks it is.
            let tolerance = if self.last.is_none() { PEER_TOLERANCE } else { Duration::ZERO };
            if time - (wall + self.lead) > tolerance {
                self.lead = time + (moment - then) - wall;
            }
        }
        let time = floor.max(wall + self.lead);
        self.last = Some((time, moment));
        self.ceiling = if self.lead.is_zero() { time } else { self.ceiling.max(time) };
        time
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    /// Node 1's clock, once it has heard that the three members' wall clocks read these seconds.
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
        for id in [2, 3] {
            clock.observe(NodeId(id), wall, moment);
        }
    }

    /// Cluster time, counted from `Timestamp::START`, when the monotonic clock reads `moment` seconds.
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
    fn durations_go_on_passing_when_the_clocks_are_set_back() {
        let mut clock = clock([500; 3]);
        assert_eq!(read(&mut clock, 0), seconds(500));
        hear(&mut clock, 100, 0);
        assert_eq!(
            [read(&mut clock, 0), read(&mut clock, 50)],
            [seconds(500), Duration::from_millis(549_500)]
        );
        assert_eq!(clock.wall_time(Moment(0)), Timestamp::START + seconds(100));
    }

    #[test]
    fn clocks_that_return_use_up_the_lead() {
        let mut clock = clock([500; 3]);
        read(&mut clock, 0);
        hear(&mut clock, 100, 0);
        read(&mut clock, 0);
        hear(&mut clock, 510, 10);
        assert_eq!((read(&mut clock, 10), clock.lead()), (seconds(510), Duration::ZERO));
    }

    /// Node 1's clock, once it has heard only node 3, and both wall clocks have read 500 s.
    fn clock_without_node_2() -> ClusterClock {
        let wall = Timestamp::START + seconds(500);
        let mut clock = ClusterClock::new(NodeId(1), 3, Now { moment: Moment(0), wall });
        clock.observe(NodeId(3), wall, Moment(0));
        assert_eq!(read(&mut clock, 0), seconds(500));
        clock
    }

    #[test]
    fn a_clock_that_cannot_be_outvoted_does_not_move_cluster_time() {
        for wrong in [1, 3] {
            for error_ms in [-400_000, -5_000, -300, 300, 3_600_000] {
                let mut clock = clock_without_node_2();
                for millis in (40..20_000).step_by(40) {
                    let moment = Moment(0) + Duration::from_millis(millis);
                    let wall = |error_ms| {
                        let wall_ms = (500_000 + millis).saturating_add_signed(error_ms);
                        Timestamp::START + Duration::from_millis(wall_ms)
                    };
                    for id in [1, 3] {
                        let is_wrong = id == wrong && millis < 10_000;
                        clock.observe(
                            NodeId(id),
                            wall(if is_wrong { error_ms } else { 0 }),
                            moment,
                        );
                    }
                    assert_eq!(clock.read(moment), wall(0), "node {wrong} is {error_ms} ms off");
                }
            }
        }
    }

    #[test]
    fn two_clocks_of_three_that_step_together_are_followed() {
        let mut clock = clock_without_node_2();
        for wall in [900, 100].map(|wall| Timestamp::START + seconds(wall)) {
            for id in [1, 3] {
                clock.observe(NodeId(id), wall, Moment(0));
            }
            assert_eq!((read(&mut clock, 0), clock.wall_time(Moment(0))), (seconds(900), wall));
        }
    }

    #[test]
    fn a_node_that_starts_beside_a_wrong_clock_gets_the_time_from_its_peer() {
        let right = Timestamp::START + seconds(500);
        for wrong in [100, 900].map(|wall| Timestamp::START + seconds(wall)) {
            for (running_wall, started_wall) in [(right, wrong), (wrong, right)] {
                let mut running = clock_without_node_2();
                running.observe(NodeId(1), running_wall, Moment(0));
                running.observe(NodeId(3), started_wall, Moment(0));
                read(&mut running, 0);
                let now = Now { moment: Moment(0), wall: started_wall };
                let mut started = ClusterClock::new(NodeId(3), 3, now);
                started.observe(NodeId(1), running_wall, Moment(0));
                if let Some(time) = running.time_if_ahead(Moment(0)) {
                    started.observe_peer_time(time, Moment(0));
                }
                assert_eq!(read(&mut started, 2), seconds(502), "{started_wall} at the start");
            }
        }
    }

    #[test]
    fn a_node_that_outvotes_a_slow_clock_does_not_hurry_the_time() {
        let mut clock = clock_without_node_2();
        for (id, millis) in [(3, 100_000), (3, 499_700), (2, 500_000)] {
            clock.observe(NodeId(id), Timestamp::START + Duration::from_millis(millis), Moment(0));
            assert_eq!(read(&mut clock, 0), seconds(500), "node {id} at {millis} ms");
        }
        assert_eq!(clock.lead(), Duration::ZERO);
    }

    #[test]
    fn clocks_that_return_in_small_steps_use_up_a_lead_taken_from_a_peer() {
        let mut clock = clock([497; 3]);
        read(&mut clock, 0);
        clock.observe_peer_time(Timestamp::START + seconds(500), Moment(0));
        for wall in 497..=500 {
            hear(&mut clock, wall, 0);
            assert_eq!((read(&mut clock, 0), clock.lead()), (seconds(500), seconds(500 - wall)));
        }
    }

    #[test]
    fn late_heartbeats_do_not_wear_the_lead_down() {
        let mut clock = clock([500; 3]);
        read(&mut clock, 0);
        hear(&mut clock, 100, 0);
        read(&mut clock, 0);
        for moment in 1..=100 {
            let delay = moment % 2;
            hear(&mut clock, 100 + moment - delay, moment);
            read(&mut clock, moment);
        }
        assert_eq!(read(&mut clock, 100), seconds(599));
    }

    #[test]
    fn a_restarted_node_goes_on_from_its_last_stamp_or_a_peers_time() {
        let mut clock = clock([500; 3]);
        clock.observe_stamp(Timestamp::START + seconds(560), Moment(0));
        assert_eq!(read(&mut clock, 0), seconds(560));
        clock.observe_peer_time(Timestamp::START + seconds(600), Moment(0));
        assert_eq!(read(&mut clock, 0), seconds(600));
        assert_eq!(clock.time_if_ahead(Moment(0)), Some(Timestamp::START + seconds(600)));
    }

    #[test]
    fn a_stamp_that_is_slightly_ahead_does_not_hurry_the_time() {
        let mut clock = clock([500; 3]);
        read(&mut clock, 0);
        clock.observe_stamp(Timestamp::START + Duration::from_millis(500_900), Moment(0));
        assert_eq!((read(&mut clock, 0), clock.time_if_ahead(Moment(0))), (seconds(500), None));
    }

    #[test]
    fn heartbeats_that_were_held_up_do_not_hold_it_back() {
        let mut clock = clock([500; 3]);
        hear(&mut clock, 501, 5);
        assert_eq!(read(&mut clock, 6), seconds(506) - MAX_OFFSET_FALL);
    }
}
