//! What a token says besides its user's name: narrower rights, a template, and claims.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Rights;
use crate::digest;

/// What makes the grant of one credential differ from its user's own.
///
/// Schedules store a scope in the self-describing encoding, so a new field needs `#[serde(default)]`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CredentialScope {
    /// The rights that a scoped token carries. Its holder may do only what both these and its user's allow.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rights: Option<Rights>,
    /// For an identity provider's user that was never added, the user whose rights and quotas it has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub template: Option<String>,
    /// The identity provider's claims, for `{claim.NAME}`. No value is empty.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub claims: BTreeMap<String, String>,
}

impl CredentialScope {
    /// The number that sets apart what this scope's holders own from what their user owns, or 0 if they
    /// own things as the user does. Tokens with the same rights have the same number, so a renewed token
    /// carries on where the old one stopped. Lanes store the number, so the formula must never change.
    pub(super) fn id(&self) -> u64 {
        let Some(rights) = &self.rights else { return self.template.is_some().into() };
        let mut text = Vec::new();
        for (kind, list) in (0u8..).zip(rights.lists()) {
            for entry in list {
                text.push(kind);
                text.extend((entry.len() as u32).to_le_bytes());
                text.extend(entry.as_bytes());
            }
        }
        (digest(text) as u64).max(2)
    }
}
