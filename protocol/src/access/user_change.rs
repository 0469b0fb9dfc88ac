//! The changes that an administrator makes to a user, as the coordinator's log records them.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{EVERYONE, Quota, Rights, Role, check_user_name};
use crate::access::validate_rights;
use crate::model::Refusal;
use crate::{AuthorityId, Limits, Timestamp};

/// What a change does with the rights that it lists. Entries are compared as text, so unsetting `a/#`
/// leaves `a/b` alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Effect {
    /// Allows the rights. This is refused for an entry that is already denied.
    Allow,
    /// Denies the rights, and removes the same entries from what is allowed.
    Deny,
    /// Removes the entries from what is allowed or denied.
    Unset,
}

/// What the cluster remembers of a certificate or token that it has issued.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CredentialRecord {
    /// The record may be forgotten from this time on.
    pub expires: Timestamp,
    /// The authority that signed a certificate, which is void once that is replaced. `None` for a token.
    pub authority: Option<AuthorityId>,
}

/// One change to a user. Neither `Display` nor `Debug` shows a password's hash.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum UserChange {
    /// Creates the user.
    Add {
        /// Tells this user from any other of the same name, earlier or later. It is drawn at random, and put
        /// in every credential that the cluster issues to the user.
        serial: u64,
        /// The new user's role.
        role: Role,
        /// `None` if the user has no password.
        password_hash: Option<String>,
    },
    /// Sets the password, or with `None` removes it.
    PasswordHash(Option<String>),
    /// Allows, denies or unsets rights.
    Rights(Effect, Rights),
    /// Sets or lifts the listed quotas, and leaves the others.
    Quotas(Vec<Quota>),
    /// Removes the user and voids its credentials. The node that receives the request fills in the
    /// time.
    Revoke(Timestamp),
    /// Records a credential that a node has just signed. Only nodes send this.
    RecordCredential {
        /// The digest of the certificate or the token.
        digest: u128,
        /// What is kept under that digest.
        record: CredentialRecord,
        /// When the credential was signed. The user's records that had expired by then are forgotten.
        time: Timestamp,
    },
}

impl UserChange {
    /// Checks what can be checked of a change to `user` without knowing the present users.
    pub fn validate(&self, user: &str, limits: &Limits) -> Result<(), Refusal> {
        if user != EVERYONE || !matches!(self, Self::Rights(..) | Self::Quotas(_)) {
            check_user_name(user).map_err(Refusal::Invalid)?;
        }
        let is_zero =
            |quota: &Quota| matches!(quota, Quota::Connections(Some(0)) | Quota::Rate(Some(0)));
        let problem = match self {
            Self::Rights(_, rights) if rights.is_empty() => "no right is named",
            Self::Rights(Effect::Deny, rights)
                if !rights.channels.is_empty() || !rights.names.is_empty() =>
            {
                "only topics can be denied; a channel or a name is unset"
            }
            Self::RecordCredential { .. } => "only a node can record a credential",
            Self::Rights(_, rights) => return validate_rights(rights, limits),
            Self::Quotas(quotas) if quotas.iter().any(is_zero) => {
                "connections and rate must be above zero"
            }
            _ => return Ok(()),
        };
        Err(Refusal::Invalid(problem.into()))
    }
}

/// Describes the change in words that follow the user's name, without any password's hash.
impl fmt::Display for UserChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Add { role, .. } => write!(f, "added as {role}"),
            Self::PasswordHash(Some(_)) => f.write_str("password set"),
            Self::PasswordHash(None) => f.write_str("password removed"),
            Self::Rights(effect, rights) => {
                f.write_str(["allowed", "denied", "unset"][*effect as usize])?;
                let kinds =
                    ["publish", "subscribe", "channel", "name"].into_iter().zip(rights.lists());
                for (kind, list) in kinds {
                    for text in list {
                        write!(f, " {kind} {text:?}")?;
                    }
                }
                Ok(())
            }
            Self::Quotas(quotas) => {
                f.write_str("limited to")?;
                for quota in quotas {
                    let (name, max) = match *quota {
                        Quota::Connections(max) => ("connections", max),
                        Quota::Subscriptions(max) => ("subscriptions", max),
                        Quota::Rate(max) => ("rate", max),
                        Quota::Priority(max) => ("priority", max.map(|max| max.level().into())),
                    };
                    match max {
                        Some(max) => write!(f, " {name} {max}")?,
                        None => write!(f, " {name} none")?,
                    }
                }
                Ok(())
            }
            Self::Revoke(_) => f.write_str("revoked"),
            Self::RecordCredential { .. } => f.write_str("credential issued"),
        }
    }
}

impl fmt::Debug for UserChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
