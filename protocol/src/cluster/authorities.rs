//! The certificate authorities of a cluster, which vouch for its brokers to clients.
//!
//! An authority has a root, which clients trust and whose key no node holds, and an issuing key, which the
//! root has certified and every member holds. No node admits anybody on the issuing key's signature alone.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{AuthorityId, digest};

/// A certificate and its private key, both in PEM. `Debug` does not show them.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AuthorityKeys {
    /// The certificate, and then any that certify it.
    pub certificate: String,
    /// The certificate's private key.
    pub key: String,
}

impl fmt::Debug for AuthorityKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AuthorityKeys").finish_non_exhaustive()
    }
}

/// An authority under which the cluster issues certificates.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct IssuingAuthority {
    /// The root's certificate, in PEM.
    pub root: String,
    /// Whether the root is the operator's own, and may also have certified users directly.
    pub is_operators: bool,
    /// The issuing key, and the certificate that the root gave it.
    pub issuer: AuthorityKeys,
}

impl IssuingAuthority {
    /// The id by which operators, and the records of users' certificates, refer to the authority.
    pub fn id(&self) -> AuthorityId {
        AuthorityId(digest(&self.issuer.certificate) as u32)
    }
}

/// The authority under which brokers now present themselves to clients.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CurrentAuthority {
    /// The cluster issues its own certificates.
    Issuing(IssuingAuthority),
    /// The authority of a cluster from format 1, whose root key is in every node's `node.toml`. Whatever
    /// that key has signed counts, until the authority is rotated.
    #[default]
    Format1,
    /// The cluster has no authority. The operator gives each node its certificate.
    External,
}

/// The current authority, and during a rotation the one that will replace it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Authorities {
    /// The authority of the certificates that brokers present.
    pub current: CurrentAuthority,
    /// Clients are told to trust this too, and it issues all new certificates of users.
    pub next: Option<IssuingAuthority>,
}

impl Authorities {
    /// The id of [`CurrentAuthority::Format1`].
    pub const FORMAT_1_ID: AuthorityId = AuthorityId(1);

    /// The authorities of a cluster that is not in a rotation.
    pub fn only(current: CurrentAuthority) -> Self {
        Self { current, next: None }
    }

    /// The id of the current authority. `None` if the cluster has none of its own.
    pub fn current_id(&self) -> Option<AuthorityId> {
        match &self.current {
            CurrentAuthority::Issuing(authority) => Some(authority.id()),
            CurrentAuthority::Format1 => Some(Self::FORMAT_1_ID),
            CurrentAuthority::External => None,
        }
    }

    /// The id of the authority that issues users' certificates now.
    pub fn newest_id(&self) -> Option<AuthorityId> {
        self.next.as_ref().map(IssuingAuthority::id).or_else(|| self.current_id())
    }

    /// The current and the next authority, of those that have an issuing key.
    pub fn issuing(&self) -> impl Iterator<Item = &IssuingAuthority> {
        let current = match &self.current {
            CurrentAuthority::Issuing(authority) => Some(authority),
            CurrentAuthority::Format1 | CurrentAuthority::External => None,
        };
        current.into_iter().chain(&self.next)
    }

    /// The roots that a client must trust, in PEM. `format_1` is the node's copy of the authority from
    /// format 1, and `external` is what the operator gave as `--node-authority`.
    pub fn roots(&self, format_1: Option<&AuthorityKeys>, external: Option<&str>) -> String {
        let format_1 = format_1.filter(|_| self.current == CurrentAuthority::Format1);
        let mut roots = Vec::from_iter(format_1.map(|keys| keys.certificate.as_str()));
        roots.extend(self.issuing().map(|authority| authority.root.as_str()));
        roots.extend(external);
        roots.dedup();
        String::from_iter(roots.into_iter().map(|pem| format!("{}\n", pem.trim_end())))
    }
}
