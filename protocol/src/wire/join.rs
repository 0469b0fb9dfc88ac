//! The messages by which a node joins a cluster.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::Message;
use crate::{
    Address, AuthorityKeys, ClusterIdentity, ClusterMap, FeatureLevels, NodeId, NodePublicKey,
    Roles, Timestamp, described, digest,
};

/// A new node's request to join the cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JoinRequest {
    /// The secret of an invitation.
    pub secret: u128,
    /// The node's description of itself.
    pub candidate: Candidate,
}

/// The digest by which the cluster knows an invitation. The secret itself is stored on no node, so no
/// node's files hold a token that works.
pub fn invitation_digest(secret: u128) -> u128 {
    digest(secret.to_le_bytes())
}

/// A node that asks to become a member.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    /// The name that the node wants. With `None`, the node is named after its id.
    pub name: Option<String>,
    /// The key that the node has made for itself. `None` only in a log entry of format 1.
    pub key: Option<NodePublicKey>,
    /// Where the node can be reached.
    pub address: Address,
    /// The node's zone, if it has one.
    pub zone: Option<String>,
    /// What the node is willing to do.
    pub roles: Roles,
    /// The feature levels at which the node can run.
    pub feature_levels: FeatureLevels,
    /// Whether the operator has given the node a certificate, so that it needs no authority of the cluster's.
    pub has_certificate: bool,
    /// The node's wall clock. Cluster time is derived from the members' wall clocks.
    pub wall: Timestamp,
}

/// The response to a [`JoinRequest`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum JoinResponse {
    /// The node is now a member.
    Admitted(#[serde(with = "described")] Box<JoinApproval>),
    /// The node may not join, for this reason.
    Refused(String),
}

/// What a new member needs in order to start.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JoinApproval {
    /// The new member's node id.
    pub id: NodeId,
    /// The cluster's id, lanes and epochs.
    pub cluster_identity: ClusterIdentity,
    /// A map that includes the new member.
    pub map: ClusterMap,
    /// The admitting node's signature of the new member's key, and those that the admitting node was given.
    pub endorsements: Bytes,
    /// The cluster's authority, if that is still the one from format 1.
    pub format_1_authority: Option<AuthorityKeys>,
}

/// Checks a node's name or zone, if one is given. `what` says which of the two, for the error.
pub fn check_label(what: &str, text: Option<&str>) -> Result<(), String> {
    let is_plain = |text: &str| (1..=64).contains(&text.len()) && !text.contains(char::is_control);
    if text.is_none_or(is_plain) {
        return Ok(());
    }
    Err(format!("a {what} is from 1 to 64 bytes, with no control characters"))
}

impl Message for JoinResponse {
    fn bodies(&mut self, _: &mut dyn FnMut(&mut Bytes)) {}
}
