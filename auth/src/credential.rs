//! A certificate with its key and authority, as a node holds it and as a client's context file stores it.

use std::fmt;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};

use crate::error::CredentialError;
use crate::x509::parse_certificates;

/// What a node or client needs for TLS: the authority that it trusts, and its own certificate and key.
/// Every field is in PEM.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Credential {
    /// The certificates of the roots, one of which must vouch for any broker.
    pub authority: String,
    /// The holder's certificate, then any intermediates. Empty for a client that signs in with a password or token.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub certificate: String,
    /// The private key of the certificate, or empty if there is no certificate.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub key: String,
}

/// Prints no field, so that the key stays out of logs.
impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credential").finish_non_exhaustive()
    }
}

impl Credential {
    /// A credential that trusts this authority, and proves nothing of its holder.
    pub fn without_certificate(authority: &str) -> Self {
        Self { authority: authority.to_owned(), certificate: String::new(), key: String::new() }
    }

    /// The certificate chain and its private key, in the form that `rustls` takes.
    pub fn chain(
        &self,
    ) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), CredentialError> {
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes())
            .map_err(CredentialError::of("key"))?;
        Ok((parse_certificates(&self.certificate, "certificate")?, key))
    }
}
