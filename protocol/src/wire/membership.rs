//! The messages by which nodes join a cluster, and by which operators drain and remove them.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Message;
use crate::{ClusterIdentity, ClusterMap, MemberState, NodeId, Roles, Timestamp};

/// A change to the cluster's members. Applying a change twice does no harm.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MembershipChange {
    /// Lets one node join by presenting the secret.
    Invite {
        /// A random number, which the join token carries.
        secret: u128,
        /// How long until the invitation expires.
        valid_for: Duration,
    },
    /// Adds the node that sent this request, if it has a valid invitation.
    Admit(JoinRequest),
    /// Drains, reactivates or removes a member.
    SetState {
        /// The member's name.
        name: String,
        /// The state to put the member in.
        state: MemberState,
        /// The change works only if the member's state has changed this many times, so that a
        /// delayed request cannot undo a later one. Otherwise the response is `Conflict` with the
        /// true count.
        expected_changes: u64,
    },
}

/// A new node's request to join the cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JoinRequest {
    /// The secret of an invitation.
    pub secret: u128,
    /// The name that the node wants. With `None`, the node is named after its id.
    pub name: Option<String>,
    /// Where the node can be reached.
    pub address: SocketAddr,
    /// The node's zone, if it has one.
    pub zone: Option<String>,
    /// What the node is willing to do.
    pub roles: Roles,
    /// The node's wall clock. Cluster time is derived from the members' wall clocks.
    pub wall: Timestamp,
}

/// The response to a [`JoinRequest`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum JoinResponse {
    /// The node is now a member.
    Admitted(Box<JoinApproval>),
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
    /// The keys with which the new member signs its own certificate.
    pub authority: AuthorityKeys,
}

/// The cluster's certificate authority. Every node has these keys, so that any node can admit
/// another. `Debug` does not show them.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AuthorityKeys {
    /// The authority's certificate, in PEM.
    pub certificate: String,
    /// The authority's private key, in PEM.
    pub key: String,
}

impl std::fmt::Debug for AuthorityKeys {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AuthorityKeys").finish_non_exhaustive()
    }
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
    fn bodies(&mut self, _: &mut dyn FnMut(&mut bytes::Bytes)) {}
}
