//! The registry of nodes: invitations, admissions, drains, removals and the placement of replicas.
//!
//! It is part of the coordinator's replicated state, so only committed entries change the replica's copy, and
//! it reads no clock. The map's version rises with every change to the map.
//!
//! The *map* lists the members and the *placement*: which nodes store the lanes, and which vote in
//! the coordinator. A *group* here is a Raft group.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidings_protocol::wire::{self, Candidate, ClusterChange, check_label};
use tidings_protocol::{
    Address, ClusterMap, CurrentAuthority, Member, MemberState, NodeId, Placement, ReplicaSet,
    Roles, Timestamp,
};

use crate::invitations::Invitations;
use crate::rotation;
use crate::stop_checks::check_majority;

/// The most nodes in a cluster. There is a limit because every pair of nodes exchanges heartbeats.
pub const MAX_MEMBERS: usize = 128;

/// A joining node's clock must be this close to the cluster's, since with two nodes either clock may decide the time.
const MAX_CLOCK_ERROR: Duration = Duration::from_secs(60);

/// The cluster's members and placement, and the invitations by which new members join.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Registry {
    /// The map as of the last applied entry.
    pub map: ClusterMap,
    invitations: Invitations,
    /// How often each node's state has been set, by which a delayed request is recognised.
    state_change_counts: BTreeMap<NodeId, u64>,
}

impl Registry {
    pub(crate) fn new(map: ClusterMap) -> Self {
        Self::from_parts(map, Invitations::default(), BTreeMap::new())
    }

    pub(crate) fn from_parts(
        map: ClusterMap,
        invitations: Invitations,
        state_change_counts: BTreeMap<NodeId, u64>,
    ) -> Self {
        Self { map, invitations, state_change_counts }
    }

    /// The invitations that would admit a node at `time`.
    pub fn invitations_at(&self, time: Timestamp) -> Vec<wire::Invitation> {
        self.invitations.working_at(time)
    }

    /// How often the node's state has been set. A request to set it quotes this count, so that a
    /// delayed request cannot undo a newer one.
    pub fn state_change_count(&self, id: NodeId) -> u64 {
        self.state_change_counts.get(&id).copied().unwrap_or(0)
    }

    fn member_mut(&mut self, id: NodeId) -> Option<&mut Member> {
        self.map.members.iter_mut().find(|member| member.id == id)
    }

    /// Takes a node's own description of itself, as it gives at each start. The member's state is kept.
    pub(crate) fn update_member(&mut self, described: &Member) {
        self.change_map(|registry| {
            if let Some(member) = registry.member_mut(described.id) {
                *member = member.updated_by(described);
            }
        });
    }

    /// Begins a new version of the placement, toward which every group then moves. The old stores
    /// stay listed as holders of lane replicas until that version settles.
    pub(crate) fn set_placement_target(&mut self, target: ReplicaSet) {
        self.change_map(|registry| {
            let placement = &mut registry.map.placement;
            let new_holders: Vec<_> =
                target.stores.iter().filter(|id| !placement.holders.contains(id)).collect();
            placement.holders.extend(new_holders);
            placement.version += 1;
            placement.is_settled = false;
            placement.target = target;
        });
    }

    /// Notes that every group has reached this version of the placement, unless there is a newer
    /// one. The nodes that the target does not name then stop counting as holders.
    pub(crate) fn settle_placement(&mut self, version: u64) {
        if self.map.placement.version == version {
            let settled = Placement::settled_at(version, self.map.placement.target.clone());
            self.change_map(|registry| registry.map.placement = settled);
        }
    }

    /// Whether the node is leaving, and the placement gives it no lane replica and no vote.
    pub(crate) fn may_forget(&self, member: &Member) -> bool {
        let placement = &self.map.placement;
        let has_vote = |replica_set: &&ReplicaSet| replica_set.coordinators.contains(&member.id);
        member.state == MemberState::Leaving
            && !placement.holders.contains(&member.id)
            && !placement.replica_sets().iter().any(has_vote)
    }

    /// Takes a node off the map, if [`may_forget`](Self::may_forget) still allows that.
    pub(crate) fn forget(&mut self, id: NodeId) {
        if self.map.member(id).is_some_and(|member| self.may_forget(member)) {
            self.state_change_counts.remove(&id);
            self.change_map(|registry| registry.map.members.retain(|member| member.id != id));
        }
    }

    /// Runs `edit`, and raises the map's version if the map has changed.
    fn change_map<T>(&mut self, edit: impl FnOnce(&mut Self) -> T) -> T {
        let before = self.map.clone();
        let result = edit(self);
        if self.map != before {
            self.map.version += 1;
        }
        result
    }

    /// Makes a change to the cluster, or says why it is refused. `time` is when the change was asked for,
    /// by the members' wall clocks. Cluster time may be ahead of those.
    ///
    /// A node may try a change on a clone of the registry, to refuse it without a commit.
    pub fn apply(&mut self, change: &ClusterChange, time: Timestamp) -> Result<(), String> {
        self.change_map(|registry| match change {
            &ClusterChange::Invite { invitation, valid_for } => {
                registry.invitations.add(invitation, valid_for, time)
            }
            ClusterChange::CancelInvitation(id) => registry.invitations.cancel(id),
            ClusterChange::Admit { invitation, candidate } => {
                registry.admit(*invitation, candidate, time)
            }
            &ClusterChange::Finalize(level) => registry.finalize(level),
            ClusterChange::RevokeAdministrator(name) => registry.revoke_administrator(name),
            ClusterChange::BeginRotation(next) => rotation::begin(&mut registry.map, next),
            &ClusterChange::FinishRotation(id) => rotation::finish(&mut registry.map, id),
            &ClusterChange::CancelRotation(id) => rotation::cancel(&mut registry.map, id),
            ClusterChange::SetState { name, state, expected_changes: after } => {
                registry.set_state(name, *state, *after)
            }
        })
    }

    /// Raises the feature level, if every member has registered a release that knows it.
    fn finalize(&mut self, level: u8) -> Result<(), String> {
        if level <= self.map.feature_level {
            return Ok(());
        }
        for Member { name, build, .. } in &self.map.members {
            if !build.as_ref().is_some_and(|build| build.feature_levels.contains(level)) {
                return Err(format!(
                    "{name} has not run a release that knows feature level {level}; upgrade it or remove it"
                ));
            }
        }
        self.map.feature_level = level;
        Ok(())
    }

    /// Voids every administrator's credential that the node of this name has issued so far.
    fn revoke_administrator(&mut self, name: &str) -> Result<(), String> {
        let member = self.map.members.iter_mut().find(|member| member.name == name);
        let member = member.ok_or_else(|| format!("the cluster has no node named {name:?}"))?;
        member.revoked_administrator = member.next_administrator().max(member.administrator);
        Ok(())
    }

    /// The member that joined by the invitation with this digest, unless it has since been removed.
    pub fn member_admitted_with(&self, digest: u128) -> Option<&Member> {
        self.map.member(self.invitations.find(digest)?.used_by?)
    }

    /// Adds the node that presents an unused token to the map, under the next id.
    fn admit(&mut self, digest: u128, request: &Candidate, time: Timestamp) -> Result<(), String> {
        let invitation =
            self.invitations.find(digest).ok_or("the cluster does not know this token")?;
        if invitation.used_by.is_some() {
            return self.admit_again(digest, request);
        }
        if invitation.expires == Timestamp::START {
            return Err("the token has been cancelled".into());
        }
        if time >= invitation.expires {
            return Err(format!("the token expired at {}", invitation.expires));
        }
        check_label("name", request.name.as_deref())?;
        check_label("zone", request.zone.as_deref())?;
        let id = NodeId(self.map.last_id.0 + 1);
        let name = request.name.clone().unwrap_or_else(|| self.unused_name(id));
        self.check_new_member(&name, request, time)?;
        self.map.members.push(Member {
            zone: request.zone.clone(),
            roles: request.roles,
            key: request.key,
            ..Member::new(id, name, request.address.clone())
        });
        self.map.last_id = id;
        self.invitations.mark_used(digest, id);
        Ok(())
    }

    /// Accepts a used token only from the node that used it, if that node has never run. A node asks
    /// again when it stopped before it could save its identity, and then has a new key. It is known by its
    /// name, or if it gives none by its address.
    fn admit_again(&mut self, digest: u128, request: &Candidate) -> Result<(), String> {
        let is_same_node = |member: &Member| {
            member.build.is_none()
                && match &request.name {
                    Some(name) => *name == member.name,
                    None => member.address == request.address,
                }
        };
        match self.member_admitted_with(digest) {
            Some(member) if is_same_node(member) => {
                let member = self.member_mut(member.id).expect("the member was found");
                member.key = request.key;
                member.address = request.address.clone();
                Ok(())
            }
            Some(member) => Err(format!("the token has been used, by {}", member.name)),
            None => Err("the token has been used, by a node that is since removed".into()),
        }
    }

    /// The first free name of the form `n7`, with the number counting up from the node's id.
    fn unused_name(&self, id: NodeId) -> String {
        let mut names = (id.0..).map(|number| format!("n{number}"));
        names.find(|name| self.map.member_named(name).is_none()).expect("some number is unused")
    }

    /// Checks that a joining node's name, address and clock fit in with the present members.
    fn check_new_member(
        &self,
        name: &str,
        request: &Candidate,
        time: Timestamp,
    ) -> Result<(), String> {
        let Candidate { ref address, wall, .. } = *request;
        request.feature_levels.check(self.map.feature_level)?;
        if self.map.authorities.current == CurrentAuthority::External && !request.has_certificate {
            return Err("the cluster has no authority of its own, so each node needs --node-certificate, --node-key and --node-authority".into());
        }
        let members = &self.map.members;
        if self.map.member_named(name).is_some() {
            return Err(format!(
                "the cluster already has a node named {name}; to replace it, first run `tidings cluster remove {name}`"
            ));
        }
        if let Some(other) = members.iter().find(|member| member.address == *address) {
            return Err(format!("{} already has the address {address}", other.name));
        }
        // A name other than `localhost` may stand for either kind of address.
        let is_known = |address: &Address| address.socket_addr().is_some() || address.is_loopback();
        if let Some(other) = members
            .iter()
            .filter(|other| is_known(&other.address) && is_known(address))
            .find(|other| other.address.is_loopback() != address.is_loopback())
        {
            return Err(format!(
                "of {address} and {}'s {}, one is on loopback, where other hosts cannot reach it; see --listen and --advertise",
                other.name, other.address
            ));
        }
        if members.len() >= MAX_MEMBERS {
            return Err(format!("a cluster may have {MAX_MEMBERS} nodes at most"));
        }
        if (wall - time).max(time - wall) > MAX_CLOCK_ERROR {
            return Err(format!(
                "this host's clock reads {wall}, and the cluster's {time}; they must be within a minute"
            ));
        }
        Ok(())
    }

    /// Drains, resumes or removes a node. `expected_count` is its [`state_change_count`](Self::state_change_count)
    /// when the request was made.
    fn set_state(
        &mut self,
        name: &str,
        state: MemberState,
        expected_count: u64,
    ) -> Result<(), String> {
        let member = self
            .map
            .member_named(name)
            .ok_or_else(|| format!("the cluster has no node named {name:?}"))?;
        let id = member.id;
        if state == member.state {
            // This counts as a change all the same, or a delayed drain could follow its resume.
            let count = self.state_change_counts.entry(id).or_default();
            if *count == expected_count {
                *count += 1;
            }
            return Ok(());
        }
        if expected_count != self.state_change_count(id) {
            return Err(format!("the state of {name} has just changed; try again"));
        }
        self.check_state_change(member, name, state)?;
        self.state_change_counts.insert(id, expected_count + 1);
        self.member_mut(id).expect("the member was found").state = state;
        Ok(())
    }

    /// Checks that the other nodes can take over whatever `member` gives up in its new state.
    fn check_state_change(
        &self,
        member: &Member,
        name: &str,
        state: MemberState,
    ) -> Result<(), String> {
        // A member with no build has been admitted, but has never run.
        let others = || {
            self.map.members.iter().filter(|other| other.id != member.id && other.build.is_some())
        };
        let can_coordinate =
            |other: &Member| other.roles != Roles::Broker && other.state == MemberState::Active;
        match state {
            MemberState::Drained if member.state == MemberState::Leaving => {
                return Err(format!("{name} is being removed; resume it first"));
            }
            MemberState::Drained => {
                check_majority(&self.map, member.id, |id| self.map.is_active(id))?;
            }
            MemberState::Leaving if !others().any(can_coordinate) => {
                return Err(format!(
                    "no other active node can be a coordinator in place of {name}"
                ));
            }
            _ => {}
        }
        if state != MemberState::Active
            && member.roles != Roles::Coordinator
            && !others().any(Member::takes_clients)
        {
            return Err(format!("no other active broker can take over from {name}"));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drain_that_was_held_up_cannot_follow_its_resume() {
        let member =
            |n: u16| Member::new(NodeId(n.into()), format!("n{n}"), ([127, 0, 0, 1], n).into());
        let mut registry = Registry::new(crate::founding_map((1..=3).map(member).collect()));
        registry.set_state("n2", MemberState::Active, 0).unwrap();
        let refusal = registry.set_state("n2", MemberState::Drained, 0).unwrap_err();
        assert!(refusal.contains("has just changed"), "{refusal}");
    }
}
