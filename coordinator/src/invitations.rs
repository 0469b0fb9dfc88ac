//! The cluster's record of its join tokens. It is part of the coordinator's replicated state.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidings_protocol::wire::{self, invitation_id, listed_invitation};
use tidings_protocol::{NodeId, Timestamp};

/// With this many invitations, the oldest that is used or expired is forgotten to make room.
const MAX_INVITATIONS: usize = 256;
const MAX_LIFETIME: Duration = Duration::from_secs(30 * 86_400);

/// The record of a join token, which admits one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Invitation {
    /// The digest of the token's secret.
    pub digest: u128,
    /// [`Timestamp::START`] once the token has been cancelled.
    pub expires: Timestamp,
    pub used_by: Option<NodeId>,
}

impl Invitation {
    fn works_at(&self, time: Timestamp) -> bool {
        self.used_by.is_none() && time < self.expires
    }
}

/// Oldest first, and at most [`MAX_INVITATIONS`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Invitations(VecDeque<Invitation>);

impl FromIterator<Invitation> for Invitations {
    fn from_iter<I: IntoIterator<Item = Invitation>>(all: I) -> Self {
        Self(all.into_iter().collect())
    }
}

impl Invitations {
    pub fn find(&self, digest: u128) -> Option<&Invitation> {
        self.0.iter().find(|invitation| invitation.digest == digest)
    }

    /// The invitations that would admit a node at `time`.
    pub fn working_at(&self, time: Timestamp) -> Vec<wire::Invitation> {
        let working = self.0.iter().filter(|invitation| invitation.works_at(time));
        working.map(|invitation| listed_invitation(invitation.digest, invitation.expires)).collect()
    }

    /// Records an invitation that is valid from `time`. A repeat changes nothing.
    pub fn add(
        &mut self,
        digest: u128,
        valid_for: Duration,
        time: Timestamp,
    ) -> Result<(), String> {
        if valid_for.is_zero() || valid_for > MAX_LIFETIME {
            return Err("a token lasts from a moment to 30 days".into());
        }
        if self.find(digest).is_some() {
            return Ok(());
        }
        if self.0.len() >= MAX_INVITATIONS {
            let Some(oldest_spent) = self.0.iter().position(|old| !old.works_at(time)) else {
                return Err(format!("{MAX_INVITATIONS} tokens are unused and have not expired"));
            };
            self.0.remove(oldest_spent);
        }
        self.0.push_back(Invitation { digest, expires: time + valid_for, used_by: None });
        Ok(())
    }

    /// Ends the unused invitation that has this short id.
    pub fn cancel(&mut self, id: &str) -> Result<(), String> {
        let found =
            self.0.iter_mut().find(|each| invitation_id(each.digest).eq_ignore_ascii_case(id));
        let invitation =
            found.ok_or("no token has that id; `tidings cluster invites` lists them")?;
        if invitation.used_by.is_some() {
            return Err(
                "that token has been used; `tidings cluster remove` removes its node".into()
            );
        }
        invitation.expires = Timestamp::START;
        Ok(())
    }

    pub fn mark_used(&mut self, digest: u128, node: NodeId) {
        if let Some(invitation) = self.0.iter_mut().find(|each| each.digest == digest) {
            invitation.used_by = Some(node);
        }
    }
}
