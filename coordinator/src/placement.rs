//! Decides which nodes should hold the lanes' replicas, and which should vote in the coordinator.
//!
//! These are pure functions of the map. The coordinator's leader commits what they plan, and each node
//! turns the committed placement into its groups' target members.
//!
//! The *map* lists the cluster's members and their placement. A *replica set* names the stores and
//! the coordinator's voters. In this file a *group* is a Raft group, and a *holder* is a node that
//! has a store's or a voter's place.

use std::collections::BTreeSet;

use tidings_protocol::planted::Bug;
use tidings_protocol::{
    ClusterMap, Member, MemberState, NodeId, Placement, REPLICAS, ReplicaSet, Roles,
};
use tidings_replication::TargetMembers;

/// How the coordinator's leader sees a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// The node's heartbeats are arriving.
    Up {
        /// False if the node has lane files, perhaps from an earlier time as a store.
        is_blank: bool,
        /// Whether clients are connected. A leaving node stays on the map until they have moved.
        has_clients: bool,
    },
    /// The node is silent, but its replicas are still kept for it.
    Down,
    /// The node has been down for so long that its replicas should move to another.
    Away,
}

/// The first map of a cluster whose members all start together, with its stores and voters already
/// chosen. `members` must not be empty, and the last must have the highest id.
pub fn founding_map(members: Vec<Member>) -> ClusterMap {
    let last_id = members.last().expect("a cluster has a founder").id;
    let first = vec![members[0].id];
    let placement =
        Placement::settled_at(0, ReplicaSet { stores: first.clone(), coordinators: first });
    let mut map = ClusterMap {
        version: 0,
        feature_level: tidings_protocol::FeatureLevels::OWN.newest,
        last_id,
        placement,
        members,
        authorities: Default::default(),
    };
    // Each round makes one improvement at least, and there are few to make.
    for _ in 0..2 * REPLICAS {
        let replica_set = choose_replica_set(&map, |_| false, |_| true, |_| true);
        map.placement = Placement::settled_at(0, replica_set);
    }
    map
}

/// The replica set to aim for now. It is the present target unless there is a reason to change.
pub fn plan_replica_set(map: &ClusterMap, presence: impl Fn(NodeId) -> Presence) -> ReplicaSet {
    let is_away = |member: &Member| presence(member.id) == Presence::Away;
    let is_up = |member: &Member| {
        member.build.is_some() && matches!(presence(member.id), Presence::Up { .. })
    };
    // A former store's old files might bring back what the others have since removed.
    let can_store = |member: &Member| {
        let is_blank = matches!(presence(member.id), Presence::Up { is_blank: true, .. });
        is_up(member) && (is_blank || map.placement.holders.contains(&member.id))
    };
    choose_replica_set(map, is_away, is_up, can_store)
}

/// Chooses the stores and the coordinator's voters, starting from the map's present target. A
/// holder that `is_away` is replaced if possible. A new store must pass `can_store`, and a new
/// voter `is_up`.
fn choose_replica_set(
    map: &ClusterMap,
    is_away: impl Fn(&Member) -> bool,
    is_up: impl Fn(&Member) -> bool,
    can_store: impl Fn(&Member) -> bool,
) -> ReplicaSet {
    let Placement { target, is_settled, .. } = &map.placement;
    let mut holders =
        target.stores.iter().chain(&target.coordinators).filter_map(|&id| map.member(id));
    let may_rebalance =
        *is_settled && holders.all(|member| is_up(member) && member.state == MemberState::Active);
    let store_chooser = HolderChooser {
        map,
        excluded_role: Roles::Coordinator,
        is_away: &is_away,
        is_ready: &can_store,
        may_rebalance,
    };
    let voter_chooser =
        HolderChooser { excluded_role: Roles::Broker, is_ready: &is_up, ..store_chooser };
    let stores = store_chooser.choose(&target.stores, REPLICAS);
    let mut coordinators = voter_chooser.choose(&target.coordinators, REPLICAS);
    if coordinators.len() < REPLICAS {
        // Two voters would need each other, so a single one is better.
        coordinators = voter_chooser.choose(&target.coordinators, 1);
    }
    ReplicaSet { stores, coordinators }
}

/// Chooses the *holders* for one kind of group: the lanes' stores, or the coordinator's voters.
struct HolderChooser<'a> {
    map: &'a ClusterMap,
    /// A node that has only this role is not to be a holder.
    excluded_role: Roles,
    is_away: &'a dyn Fn(&Member) -> bool,
    /// Whether a node could take a replica now.
    is_ready: &'a dyn Fn(&Member) -> bool,
    /// Whether a replica may move merely for a better score. That needs a settled placement whose
    /// holders are all up and active.
    may_rebalance: bool,
}

impl<'a> HolderChooser<'a> {
    /// Up to `count` holders, with as few changes from the `present` ones as will do.
    fn choose(&self, present: &[NodeId], count: usize) -> Vec<NodeId> {
        let mut holders: Vec<_> = present.iter().filter_map(|&id| self.map.member(id)).collect();
        let is_sound = !holders.iter().any(|holder| self.needs_replacing(holder));
        for position in 0..holders.len() {
            if self.needs_replacing(holders[position])
                && let Some(replaced) = self.with_best_candidate_at(&holders, position)
            {
                holders = replaced;
            }
        }
        self.drop_ineligible(&mut holders);
        if holders.len() < present.len() || holders.len() > count {
            holders.sort_by_key(|holder| !(self.is_ready)(holder));
            holders.truncate(count);
        }
        while holders.len() < count
            && let Some(extended) = self.with_best_candidate_at(&holders, holders.len())
        {
            holders = extended;
        }
        if self.may_rebalance
            && is_sound
            && holders.len() == present.len()
            && let Some(better) = self.with_best_swap(&holders)
        {
            holders = better;
        }
        holders.iter().map(|holder| holder.id).collect()
    }

    /// Whether the node's role and state let it stay a holder.
    fn is_eligible(&self, member: &Member) -> bool {
        member.roles != self.excluded_role && member.state != MemberState::Leaving
    }

    fn needs_replacing(&self, holder: &Member) -> bool {
        !self.is_eligible(holder) || (self.is_away)(holder)
    }

    /// Drops the holders whose role or state rules them out, unless no holder would be left. A
    /// holder that is merely away keeps its replica. A ready one that is leaving stays while some
    /// other node could later take its place.
    fn drop_ineligible(&self, holders: &mut Vec<&'a Member>) {
        if !holders.iter().any(|holder| self.is_eligible(holder)) {
            return;
        }
        // A leaving holder stays for a successor that is not ready yet, so that the group does not shrink for nothing.
        let has_successor = !Bug::NoSuccessor.is_planted()
            && self
                .map
                .members
                .iter()
                .any(|other| self.is_eligible(other) && !holders.contains(&other));
        holders.retain(|holder| {
            self.is_eligible(holder)
                || (has_successor
                    && holder.state == MemberState::Leaving
                    && (self.is_ready)(holder))
        });
    }

    /// `holders` with the best-scoring other node at `position`, which may be a new position at the end.
    /// Of equal candidates the lowest id wins. Gives `None` if there is no candidate.
    fn with_best_candidate_at(
        &self,
        holders: &[&'a Member],
        position: usize,
    ) -> Option<Vec<&'a Member>> {
        let is_candidate = |member: &&Member| {
            member.roles != self.excluded_role
                && member.state == MemberState::Active
                && (self.is_ready)(member)
                && !holders.contains(member)
        };
        let before = &holders[..position];
        let after = holders.get(position + 1..).unwrap_or_default();
        let candidates = self.map.members.iter().rev().filter(is_candidate);
        let options = candidates.map(|candidate| [before, &[candidate], after].concat());
        options.max_by_key(|option| score(option))
    }

    /// `holders` with the one replacement that raises their score most, if any raises it.
    fn with_best_swap(&self, holders: &[&'a Member]) -> Option<Vec<&'a Member>> {
        let swaps = (0..holders.len())
            .filter_map(|position| self.with_best_candidate_at(holders, position));
        let best = swaps.max_by_key(|swap| score(swap))?;
        (score(&best) > score(holders)).then_some(best)
    }
}

/// How good a set of holders is: first the number of dedicated coordinators, and then the number of zones.
fn score(holders: &[&Member]) -> (usize, usize) {
    let dedicated = holders.iter().filter(|holder| holder.roles == Roles::Coordinator).count();
    let zones = BTreeSet::from_iter(holders.iter().filter_map(|holder| holder.zone.as_ref()));
    (dedicated, zones.len())
}

/// The members that a Raft group should have: these voters, and the rest of `replicas` as learners.
/// A voter that is not active is to lead only as a last resort.
fn target_members(
    map: &ClusterMap,
    voters: Vec<NodeId>,
    replicas: impl Iterator<Item = NodeId>,
) -> TargetMembers {
    let last_resort_leaders = voters.iter().copied().filter(|&id| !map.is_active(id)).collect();
    let learners = replicas.filter(|id| !voters.contains(id)).collect();
    TargetMembers { version: map.placement.version, voters, learners, last_resort_leaders }
}

/// Who should be in the coordinator's group. Every node that does not vote is a learner.
pub fn coordinator_target_members(map: &ClusterMap) -> TargetMembers {
    let voters = map.placement.target.coordinators.clone();
    target_members(map, voters, map.members.iter().map(|member| member.id))
}

/// Who should be in a lane's group. Lanes take turns at which store they prefer as leader, and at which
/// comes second, so that leaders are spread evenly even while one store is down.
pub fn lane_target_members(map: &ClusterMap, lane: usize) -> TargetMembers {
    let target = &map.placement.target;
    let mut voters = target.lane_voters().to_vec();
    let count = voters.len();
    voters.rotate_left(lane % count);
    voters[1..].rotate_left(lane / count % (count - 1).max(1));
    target_members(map, voters, target.stores.iter().copied())
}

#[cfg(test)]
mod tests {
    use tidings_protocol::Build;

    use super::*;

    /// A map with one node for each letter, which names that node's zone.
    fn map(zones: &str) -> ClusterMap {
        let member = |(zone, id): (char, u32)| Member {
            zone: Some(zone.into()),
            build: Some(Build {
                release: String::new(),
                formats: Default::default(),
                feature_levels: Default::default(),
            }),
            ..Member::new(NodeId(id), format!("n{id}"), ([127, 0, 0, 1], 1).into())
        };
        founding_map(zones.chars().zip(1..).map(member).collect())
    }

    fn planned(map: &ClusterMap, away: &[u32]) -> [Vec<u32>; 2] {
        let up = Presence::Up { is_blank: true, has_clients: false };
        let replica_set =
            plan_replica_set(map, |id| if away.contains(&id.0) { Presence::Away } else { up });
        [replica_set.stores, replica_set.coordinators]
            .map(|ids| ids.iter().map(|id| id.0).collect())
    }

    #[test]
    fn replicas_are_spread_over_zones() {
        assert_eq!(planned(&map("aaabbc"), &[]), [[1, 4, 6], [1, 4, 6]]);
    }

    #[test]
    fn of_two_nodes_only_one_votes() {
        let map = map("aa");
        assert_eq!(planned(&map, &[]), [vec![1, 2], vec![1]]);
        assert_eq!(lane_target_members(&map, 1).voters, [NodeId(1)]);
    }

    #[test]
    fn a_node_that_stays_away_is_replaced_from_its_zone_or_else_keeps_its_replica() {
        assert_eq!(planned(&map("abcab"), &[2])[0], [1, 5, 3]);
        assert_eq!(planned(&map("abc"), &[2])[0], [1, 2, 3]);
    }

    #[test]
    fn a_leaving_node_keeps_its_replicas_until_the_spare_is_back() {
        let mut map = map("aaaa");
        map.members[0].state = MemberState::Leaving;
        assert_eq!(planned(&map, &[4]), [[1, 2, 3], [1, 2, 3]]);
        assert_eq!(planned(&map, &[]), [[4, 2, 3], [4, 2, 3]]);
        map.members[3].state = MemberState::Drained;
        assert_eq!(planned(&map, &[]), [[1, 2, 3], [1, 2, 3]]);
        map.members[3].state = MemberState::Leaving;
        assert_eq!(planned(&map, &[4]), [vec![2, 3], vec![2]]);
    }

    #[test]
    fn a_new_zone_takes_one_replica_from_a_crowded_one() {
        let mut map = map("aaaa");
        map.members[3].zone = Some("b".into());
        assert_eq!(planned(&map, &[])[0], [1, 2, 4]);
    }

    #[test]
    fn dedicated_coordinators_take_the_votes_and_no_lanes() {
        let mut map = map("aaaaaa");
        for member in &mut map.members[3..] {
            member.roles = Roles::Coordinator;
        }
        assert_eq!(
            planned(&founding_map(map.members), &[]).map(BTreeSet::from_iter),
            [[1, 2, 3].into(), [4, 5, 6].into()]
        );
    }

    #[test]
    fn a_drained_stores_lanes_are_shared_by_the_others() {
        let map = map("aaa");
        assert_eq!([0, 3].map(|lane| lane_target_members(&map, lane).voters[1].0), [2, 3]);
    }
}
