//! Which user owns a durable subscription, group or MQTT session.
//!
//! An owner is recorded as `NAME#SERIAL`, so that a later user of the same name does not inherit
//! what a revoked user left. A scoped token and a template's user are recorded as `NAME#SERIAL#SCOPE`.

use serde::{Deserialize, Serialize};

use crate::Timestamp;

/// A user, as distinct from earlier users of the same name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ownership {
    /// The user's name.
    pub user: String,
    /// The random number that the user got when it was added.
    pub serial: u64,
    /// When a user of this name was last revoked.
    pub revoked: Timestamp,
    /// Sets a scoped token, or a template's user, apart from the user of that name. Otherwise it is 0.
    pub scope: u64,
}

impl Ownership {
    /// The text to record as the owner of something that this user makes.
    pub fn owner(&self) -> String {
        owner_text(&self.user, self.serial, self.scope)
    }

    /// Whether the recorded `owner` is this user. Version 1 of the data format recorded no serial. Such an
    /// owner counts as this user only if the owned thing was `last_used` after the name was last revoked.
    pub fn owns(&self, owner: &str, last_used: Timestamp) -> bool {
        if owner.contains('#') {
            owner == self.owner()
        } else {
            self.scope == 0 && owner == self.user && last_used >= self.revoked
        }
    }

    /// Whether this user may end an MQTT session of the recorded `owner`, to begin its own. A user may end
    /// those of its scoped tokens and of earlier users of its name. A scoped token may end only its own.
    pub fn may_replace(&self, owner: &str) -> bool {
        let scope = owner.split('#').nth(2).map(|scope| u64::from_str_radix(scope, 16));
        user_of(owner) == self.user && (self.scope == 0 || scope == Some(Ok(self.scope)))
    }
}

/// The text that records an owner. Lanes store it, so its form must never change.
pub(super) fn owner_text(user: &str, serial: u64, scope: u64) -> String {
    if scope == 0 { format!("{user}#{serial:x}") } else { format!("{user}#{serial:x}#{scope:x}") }
}

/// Whether a recorded owner is a scoped token or a template's user.
pub fn is_scoped_owner(owner: &str) -> bool {
    owner.split('#').nth(2).is_some()
}

/// The user's name in a recorded owner, without the serial.
pub fn user_of(owner: &str) -> &str {
    owner.split_once('#').map_or(owner, |(user, _)| user)
}
