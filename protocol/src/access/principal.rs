//! Who has asked for something that the cluster does later, such as firing a schedule.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::CredentialScope;
use super::ownership::owner_text;

use crate::digest;

/// All that is needed to make a connection's grant again, from the users as they are by then.
///
/// Schedules store a principal in the self-describing encoding, so a new field needs `#[serde(default)]`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Principal {
    /// The user's name.
    pub user: String,
    /// Tells the user from earlier and later users of the same name. A template's user has the template's.
    pub serial: u64,
    /// Whether the connection could use every topic, and act on what other users own.
    pub is_unrestricted: bool,
    /// The rights, template and claims of the token that the connection signed in with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scope: Option<Arc<CredentialScope>>,
}

impl Principal {
    /// The number by which a lane records the owner of a schedule. Lanes store it, so the formula must
    /// never change.
    pub fn owner_id(&self) -> u64 {
        let scope = self.scope.as_deref().map_or(0, CredentialScope::id);
        digest(owner_text(&self.user, self.serial, scope)) as u64
    }
}
