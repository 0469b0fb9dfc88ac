//! Whose keys count now. A valid signature alone never admits a node or a client: the cluster map must
//! list the key that made it. So whatever a node holds stops working once the node is removed.

use super::{ClusterMap, CurrentAuthority, Member};
use crate::access::{ADMINISTRATOR, CredentialSource, Issuer, NodeClaim, VerifiedCredential};
use crate::model::Refusal;
use crate::planted::Bug;
use crate::{NodeId, NodePublicKey};

/// With a node's name after it, this is the name of the administrator in that node's own `context.toml`.
pub const NODE_ADMINISTRATOR_PREFIX: &str = "administrator:";
/// The reason with which a member closes the link of a node that has been removed.
pub const REMOVED: &str = "this node has been removed from the cluster";

/// The keys that one node takes to be the members'.
#[derive(Clone, Copy)]
pub struct Signers<'a> {
    /// The node's newest map.
    pub map: &'a ClusterMap,
    /// The node's own id.
    pub me: NodeId,
    /// The node's own key. Just after a migration from format 1, the map does not have it yet.
    pub own_key: NodePublicKey,
}

impl Signers<'_> {
    fn member_with(&self, key: NodePublicKey) -> Option<&Member> {
        let key_of =
            |member: &Member| if member.id == self.me { Some(self.own_key) } else { member.key };
        self.map.members.iter().find(|member| key_of(member) == Some(key))
    }

    /// Checks that the other end of a link is a member. The error is the reason to close the link with.
    pub fn check_node(&self, claim: &NodeClaim) -> Result<(), String> {
        if Bug::AnyNodeKey.is_planted() {
            return Ok(());
        }
        if self.map.has_removed(claim.id) {
            return Err(REMOVED.to_owned());
        }
        let is_member = match self.map.member(claim.id) {
            Some(Member { key: Some(key), .. }) => *key == claim.key,
            // The member is from format 1, and has yet to register a key.
            Some(_) => claim.has_format_1_key,
            None => self.is_new_member(claim),
        };
        if is_member {
            return Ok(());
        }
        Err(format!("the cluster does not know the key of {}", self.map.name(claim.id)))
    }

    /// Whether a node that is newer than the map was admitted by a member, directly or by way of other
    /// nodes that are newer than the map.
    fn is_new_member(&self, claim: &NodeClaim) -> bool {
        let first_known = claim.endorsers.iter().find(|(id, _)| *id <= self.map.last_id);
        let Some(&(id, key)) = first_known else { return false };
        match self.map.member(id) {
            Some(Member { key: None, .. }) if id != self.me => claim.has_format_1_key,
            _ => self.member_with(key).is_some_and(|member| member.id == id),
        }
    }

    /// Checks that whatever signed a client's credential still counts.
    /// [`Users::check_credential`](crate::access::Users::check_credential) checks the rest.
    pub fn check_issuer(&self, credential: &VerifiedCredential) -> Result<(), Refusal> {
        let CredentialSource::Issued { serial, issuer } = credential.source else { return Ok(()) };
        let problem = match issuer {
            Issuer::Recorded(_) => return Ok(()),
            Issuer::Format1 if self.map.authorities.current == CurrentAuthority::Format1 => {
                return Ok(());
            }
            Issuer::Format1 => "this credential is from an authority that has been replaced".into(),
            Issuer::Node(key) => match self.member_with(key) {
                Some(member)
                    if credential.user == ADMINISTRATOR
                        && serial <= member.revoked_administrator =>
                {
                    format!("{NODE_ADMINISTRATOR_PREFIX}{} has been revoked", member.name)
                }
                Some(_) => return Ok(()),
                None if self.map.members.iter().any(|member| member.key.is_none()) => {
                    let problem = "the node that issued this credential is not known here yet";
                    return Err(Refusal::Failed(problem.into()));
                }
                None => "this credential was issued by a node that is no longer a member".into(),
            },
        };
        Err(Refusal::Denied(problem))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{FIRST_FEATURE_LEVEL, Placement};

    fn key(id: u32) -> NodePublicKey {
        NodePublicKey([id as u8; 32])
    }

    /// Checks a claim at node 1 of a cluster of nodes 1 and 3, from which node 2 has been removed.
    fn check(id: u32, own_key: u32, endorsers: &[u32]) -> Result<(), String> {
        let member = |id| Member {
            key: Some(key(id)),
            ..Member::new(NodeId(id), format!("n{id}"), ([127, 0, 0, 1], 1).into())
        };
        let map = ClusterMap {
            version: 1,
            feature_level: FIRST_FEATURE_LEVEL,
            last_id: NodeId(3),
            placement: Placement::settled_at(1, Default::default()),
            members: vec![member(1), member(3)],
            authorities: Default::default(),
        };
        let endorsers = endorsers.iter().map(|&id| (NodeId(id), key(id))).collect();
        let claim =
            NodeClaim { id: NodeId(id), key: key(own_key), endorsers, has_format_1_key: true };
        Signers { map: &map, me: NodeId(1), own_key: key(1) }.check_node(&claim)
    }

    #[test]
    fn a_node_that_joined_meanwhile_is_known_by_the_member_that_admitted_it() {
        assert_eq!(check(3, 3, &[2]), Ok(()));
        assert_eq!(check(4, 4, &[3, 2]), Ok(()));
        assert_eq!(check(5, 5, &[4, 1]), Ok(()));
    }

    #[test]
    fn a_removed_node_can_pass_neither_for_a_member_nor_for_a_new_node() {
        assert_eq!(check(2, 2, &[1]), Err(REMOVED.to_owned()));
        assert!(check(3, 2, &[1]).is_err());
        assert!(check(4, 9, &[2, 1]).is_err());
        assert!(check(4, 9, &[]).is_err());
    }
}
