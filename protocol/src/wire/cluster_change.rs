//! An operator's changes to the cluster itself: its members and invitations, its feature level and its
//! certificate authority. Also the reports that show how those stand.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Candidate;
use crate::{AuthorityId, IssuingAuthority, MemberState, Timestamp};

/// A change to the cluster map or the invitations. Applying a change twice does no harm.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ClusterChange {
    /// Lets one node join by presenting a secret.
    Invite {
        /// The [digest](super::invitation_digest) of the secret, which the join token carries.
        invitation: u128,
        /// How long until the invitation expires.
        valid_for: Duration,
    },
    /// Ends the unused invitation that has this [id](Invitation::id).
    CancelInvitation(String),
    /// Adds a node, if its invitation is valid.
    Admit {
        /// The digest of the secret that the node presented.
        invitation: u128,
        /// The node's description of itself.
        candidate: Candidate,
    },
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
    /// Raises the feature level to this, if every member knows it.
    Finalize(u8),
    /// Voids the administrator's credentials that the member of this name has issued.
    RevokeAdministrator(String),
    /// Has the cluster trust this authority beside the current one.
    BeginRotation(Box<IssuingAuthority>),
    /// Makes the next authority, which must have this id, the only one.
    FinishRotation(AuthorityId),
    /// Drops the next authority, if it has this id.
    CancelRotation(AuthorityId),
}

/// A join token that has been neither used nor cancelled, and has not expired.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Invitation {
    /// The id by which the token is cancelled. It is no secret.
    pub id: String,
    /// When the token stops working.
    pub expires: Timestamp,
}

/// The entry for the invitation with this digest in a list of invitations.
pub fn listed_invitation(digest: u128, expires: Timestamp) -> Invitation {
    Invitation { id: invitation_id(digest), expires }
}

/// The short id of the invitation with this digest.
pub fn invitation_id(digest: u128) -> String {
    format!("{:012x}", digest >> 80)
}

/// The cluster's authorities, and who has certificates from them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AuthorityReport {
    /// The authority that brokers present. `None` if the operator gives each node its certificate.
    pub current: Option<AuthorityHolders>,
    /// The authority that will replace the current one, during a rotation.
    pub next: Option<AuthorityHolders>,
    /// Whether the root of the current authority is the operator's own.
    pub is_operators: bool,
}

/// One authority, and the users that have a valid certificate from it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AuthorityHolders {
    /// The authority's id.
    pub id: AuthorityId,
    /// The users' names, in order. Certificates that format 1 issued were never recorded, and do not count.
    pub users: Vec<String>,
}
