//! The authorities that one end of a connection trusts, and who a certificate says its holder is.
//!
//! Only the cluster's own authority can name a node or the administrator. An outside authority's
//! certificates always name users, whatever DNS names they have.

use std::sync::Arc;

use rustls::RootCertStore;
use rustls::pki_types::{CertificateDer, TrustAnchor, UnixTime};
use tidings_protocol::access::{CredentialSource, VerifiedCredential};
use tidings_protocol::wire::Identity;
use tidings_protocol::{ClusterId, Timestamp};

use crate::error::CredentialError;
use crate::names;
use crate::x509::{parse_certificates, timestamp_of};

/// The cluster's own authority, and any outside authorities whose users a node accepts.
#[derive(Clone, Debug)]
pub struct Trust {
    own: TrustAnchor<'static>,
    outside: Vec<TrustAnchor<'static>>,
}

/// The cluster's own authority as a TLS trust anchor, from the first certificate in `pem`.
pub fn parse_own_anchor(pem: &str) -> Result<TrustAnchor<'static>, CredentialError> {
    Ok(parse_anchors(pem, "authority")?.remove(0))
}

/// Each certificate in `pem` as a TLS trust anchor. There is at least one. `part` names the input in errors.
fn parse_anchors(
    pem: &str,
    part: &'static str,
) -> Result<Vec<TrustAnchor<'static>>, CredentialError> {
    let mut anchors = Vec::new();
    for der in parse_certificates(pem, part)? {
        let anchor = webpki::anchor_from_trusted_cert(&der).map_err(CredentialError::of(part))?;
        anchors.push(anchor.to_owned());
    }
    Ok(anchors)
}

impl Trust {
    /// Trusts the cluster's `own` authority, and for users also those in `outside`. Both are in PEM.
    pub fn new(own: &str, outside: Option<&str>) -> Result<Self, CredentialError> {
        let outside = outside.map(|pem| parse_anchors(pem, "authority of clients")).transpose()?;
        Ok(Self { own: parse_own_anchor(own)?, outside: outside.unwrap_or_default() })
    }

    /// Trusts the cluster's own authority and no other.
    pub(crate) fn only(own: TrustAnchor<'static>) -> Self {
        Self { own, outside: Vec::new() }
    }

    /// The roots against which TLS verifies a node that this end dials.
    pub fn roots_of_nodes(&self) -> Arc<RootCertStore> {
        Arc::new(RootCertStore { roots: vec![self.own.clone()] })
    }

    /// The roots against which TLS verifies whoever connects to this end.
    pub fn roots_of_clients(&self) -> Arc<RootCertStore> {
        Arc::new(RootCertStore { roots: [std::slice::from_ref(&self.own), &self.outside].concat() })
    }

    /// Whether the cluster's own authority signed the certificate directly, and it is valid at `time`.
    pub(crate) fn is_from_own_authority(
        &self,
        certificate: &CertificateDer<'_>,
        time: Timestamp,
    ) -> bool {
        let Ok(leaf) = webpki::EndEntityCert::try_from(certificate) else { return false };
        let anchors = std::slice::from_ref(&self.own);
        let time = UnixTime::since_unix_epoch(time - Timestamp::START);
        let usage = webpki::KeyUsage::client_auth();
        leaf.verify_for_usage(webpki::ALL_VERIFICATION_ALGS, anchors, &[], time, usage, None, None)
            .is_ok()
    }

    /// Who holds a chain that TLS has already verified, or `None` if the chain names nobody.
    pub fn identify(&self, chain: &[CertificateDer<'_>]) -> Option<Identity> {
        let der = chain.first()?;
        let (_, parsed) = x509_parser::parse_x509_certificate(der).ok()?;
        let leaf = webpki::EndEntityCert::try_from(der).ok()?;
        let issued = timestamp_of(parsed.validity().not_before);
        let expires = timestamp_of(parsed.validity().not_after);
        let user_with = |source| {
            let user = parsed.subject().iter_common_name().next()?.as_str().ok()?.to_owned();
            Some(Identity::User(VerifiedCredential { user, source, expires }.into()))
        };
        let role_in = |name: &str| {
            if name == names::ADMINISTRATOR {
                Some(Identity::Administrator)
            } else if let Some(serial) = names::parse_user_serial(name) {
                user_with(CredentialSource::Issued(serial))
            } else {
                names::parse_node(name).map(Identity::Node)
            }
        };
        // With one root and no intermediate, TLS has already shown who signed, which saves a second check.
        let is_own = (chain.len() == 1 && self.outside.is_empty())
            || self.is_from_own_authority(der, issued);
        if is_own && let Some(role) = leaf.valid_dns_names().find_map(role_in) {
            return Some(role);
        }
        user_with(CredentialSource::External(issued))
    }
}

/// The cluster that a node's certificate names.
pub fn cluster_of(certificate: &CertificateDer<'_>) -> Option<ClusterId> {
    let leaf = webpki::EndEntityCert::try_from(certificate).ok()?;
    names::find_cluster(leaf.valid_dns_names())
}
