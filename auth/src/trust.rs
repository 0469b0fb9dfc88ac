//! Which certificates a node accepts, and who each says its holder is.
//!
//! There are three kinds. One that claims a [`Role`] is ours, and the cluster's state decides whether it
//! counts. One that the root from format 1 signed may name a role by a DNS name. Any other must be from an
//! outside authority, and names a user by its common name.

use std::sync::Arc;

use ring::hmac;
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, TrustAnchor, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DistinguishedName, OtherError, RootCertStore};
use tidings_protocol::access::{
    ADMINISTRATOR, CredentialSource, Issuer, NodeClaim, VerifiedCredential,
};
use tidings_protocol::wire::{Hello, Identity};
use tidings_protocol::{
    Authorities, AuthorityKeys, ClusterId, CurrentAuthority, NodeId, NodePublicKey, Timestamp,
    digest,
};
use x509_parser::certificate::X509Certificate;
use x509_parser::x509::X509Version;

use crate::error::CredentialError;
use crate::names;
use crate::node_key::{MAX_ENDORSEMENTS, format_1_hmac_key};
use crate::role::{Endorsement, Role, Statement};
use crate::x509::{certificate_params, new_key, parse_certificates, timestamp_of};

const VERSION_1_PROBLEM: &str = "is X.509 version 1; issue it again with extensions, as `openssl x509 -extfile` does, to get version 3";

/// The roots in a PEM text, of which there is at least one. `part` names the input in errors.
pub fn parse_roots(pem: &str, part: &'static str) -> Result<RootCertStore, CredentialError> {
    let mut roots = RootCertStore::empty();
    for der in parse_certificates(pem, part)? {
        roots.add(der).map_err(CredentialError::of(part))?;
    }
    Ok(roots)
}

/// What one node accepts of those who connect to it.
#[derive(Clone, Debug)]
pub struct Trust {
    cluster: ClusterId,
    /// The root from format 1, and the HMAC key that follows from its key, until it is replaced.
    format_1: Option<(TrustAnchor<'static>, hmac::Key)>,
    /// Every root whose certificates may name a user, which includes that from format 1.
    user_roots: Vec<TrustAnchor<'static>>,
    /// The names of the authorities from which a client should offer a certificate.
    hints: Vec<DistinguishedName>,
}

impl Trust {
    /// `format_1` is the node's copy of the authority from format 1. `outside` has further roots, in PEM,
    /// whose certificates name users.
    pub fn new(
        (cluster, authorities): (ClusterId, &Authorities),
        format_1: Option<&AuthorityKeys>,
        outside: Option<&str>,
    ) -> Result<Self, CredentialError> {
        let mut trust = Self { cluster, format_1: None, user_roots: Vec::new(), hints: Vec::new() };
        let mut own_roots = RootCertStore::empty();
        if let Some(keys) = format_1.filter(|_| authorities.current == CurrentAuthority::Format1) {
            let root = parse_roots(&keys.certificate, "authority")?.roots.remove(0);
            trust.user_roots.push(root.clone());
            trust.format_1 = Some((root, format_1_hmac_key(keys)));
        }
        for authority in authorities.issuing() {
            let root = parse_roots(&authority.root, "authority")?.roots.remove(0);
            let list =
                if authority.is_operators { &mut trust.user_roots } else { &mut own_roots.roots };
            list.push(root);
            own_roots.extend(parse_roots(&authority.issuer.certificate, "authority")?.roots);
        }
        if let Some(pem) = outside {
            trust.user_roots.extend(parse_roots(pem, "authority of clients")?.roots);
        }
        own_roots.extend(trust.user_roots.iter().cloned());
        trust.hints = own_roots.subjects();
        if authorities.current == CurrentAuthority::External {
            trust.hints.push(name_of_node_as_issuer());
        }
        Ok(trust)
    }

    /// The cluster that the node belongs to.
    pub fn cluster(&self) -> ClusterId {
        self.cluster
    }

    /// The names of the authorities from which a client should offer a certificate.
    pub fn hints(&self) -> &[DistinguishedName] {
        &self.hints
    }

    /// Decides whether the handshake may go on. The error goes to the other end as a TLS alert.
    ///
    /// A certificate that claims a role in this cluster passes, whoever signed it and whatever its dates.
    /// It admits nobody until `Signers` and `Users::check_credential` have accepted its identity.
    pub fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), CertificateError> {
        let parsed = parse(leaf).ok_or(CertificateError::BadEncoding)?;
        if parsed.version() != X509Version::V3 {
            return Err(other_problem(VERSION_1_PROBLEM));
        }
        match Role::of(&parsed) {
            Some((cluster, _)) if cluster == self.cluster => Ok(()),
            Some(_) => Err(CertificateError::UnknownIssuer),
            None => verify_client_chain(leaf, intermediates, &self.user_roots, now),
        }
    }

    /// Who holds a certificate that has passed [`verify`](Self::verify). The error says what is wrong.
    pub fn identify(&self, leaf: &CertificateDer<'_>) -> Result<Identity, String> {
        let parsed = parse(leaf).ok_or("the certificate is malformed")?;
        let expires = timestamp_of(parsed.validity().not_after);
        let common_name =
            parsed.subject().iter_common_name().next().and_then(|name| name.as_str().ok());
        let user = |source| {
            let user =
                common_name.ok_or("the certificate has no common name, and so names nobody")?;
            Ok(Identity::User(
                VerifiedCredential { user: user.into(), source, expires, scope: None }.into(),
            ))
        };
        let administrator = |serial, issuer| {
            let source = CredentialSource::Issued { serial, issuer };
            Ok(Identity::User(
                VerifiedCredential { user: ADMINISTRATOR.into(), source, expires, scope: None }
                    .into(),
            ))
        };
        match Role::of(&parsed) {
            Some((_, Role::Node { .. })) => {
                identify_peer_node(leaf, Some(self.cluster), Some(self))
            }
            Some((_, Role::Administrator { node, serial, signature })) => {
                let public_key = parsed.public_key().raw;
                let statement = Statement::Administrator { serial, public_key, expires };
                if !statement.is_signed(self.cluster, node, &signature) {
                    return Err("the certificate's role is not signed by a node".into());
                }
                administrator(serial, Issuer::Node(node))
            }
            Some((_, Role::User { serial })) => {
                user(CredentialSource::Issued { serial, issuer: Issuer::Recorded(digest(leaf)) })
            }
            None => {
                let issued = timestamp_of(parsed.validity().not_before);
                match self.format_1_role(leaf, issued) {
                    Some(Format1Role::Administrator) => administrator(0, Issuer::Format1),
                    Some(Format1Role::User(serial)) => {
                        user(CredentialSource::Issued { serial, issuer: Issuer::Format1 })
                    }
                    None => user(CredentialSource::External(issued)),
                }
            }
        }
    }

    /// The role that a certificate has by a DNS name, if the root from format 1 signed it directly.
    fn format_1_role(&self, leaf: &CertificateDer<'_>, issued: Timestamp) -> Option<Format1Role> {
        let (root, _) = self.format_1.as_ref()?;
        let parsed = webpki::EndEntityCert::try_from(leaf).ok()?;
        let role = parsed.valid_dns_names().find_map(|name| match name {
            names::FORMAT_1_ADMINISTRATOR => Some(Format1Role::Administrator),
            _ => names::parse_format_1_user(name).map(Format1Role::User),
        })?;
        verify_client_chain(leaf, &[], std::slice::from_ref(root), unix_time(issued)).ok()?;
        Some(role)
    }
}

/// The issuer's name in a client's certificate that a node's own key has signed.
fn name_of_node_as_issuer() -> DistinguishedName {
    let sample = certificate_params(names::PEER, Timestamp::END).self_signed(&new_key());
    let sample = sample.expect("the parameters are valid");
    parse(sample.der()).expect("the certificate was just made").subject().as_raw().to_vec().into()
}

enum Format1Role {
    Administrator,
    /// The user with this serial.
    User(u64),
}

/// What the certificate of another node proves. It must be of `cluster`, if that is given. A node that is
/// joining has no `trust` yet. The error is the reason to close the link with.
pub fn identify_peer_node(
    leaf: &CertificateDer<'_>,
    cluster: Option<ClusterId>,
    trust: Option<&Trust>,
) -> Result<Identity, String> {
    const NOT_A_NODE: &str = "its certificate is not that of a Tidings node";
    let parsed = parse(leaf).ok_or(NOT_A_NODE)?;
    let Some((claimed, Role::Node { id, endorsements, format_1_tag })) = Role::of(&parsed) else {
        return Err(NOT_A_NODE.into());
    };
    if cluster.is_some_and(|cluster| cluster != claimed) {
        return Err(Hello::WRONG_CLUSTER.into());
    }
    // TLS has verified that the other end holds this key, provided that it is an Ed25519 key.
    let public_key = parsed.public_key();
    let is_ed25519 = public_key.algorithm.algorithm == x509_parser::oid_registry::OID_SIG_ED25519;
    let key = public_key.subject_public_key.data[..].try_into().ok().filter(|_| is_ed25519);
    let key = NodePublicKey(key.ok_or(NOT_A_NODE)?);
    let endorsers = verify_endorsements(claimed, (id, key), &endorsements).ok_or(NOT_A_NODE)?;
    let format_1 = trust.and_then(|trust| trust.format_1.as_ref());
    let has_format_1_key = format_1.zip(format_1_tag).is_some_and(|((_, secret), tag)| {
        hmac::verify(secret, &Statement::Member(id, key).bytes(claimed), &tag).is_ok()
    });
    Ok(Identity::Node(NodeClaim { id, key, endorsers, has_format_1_key }.into()))
}

/// The signers of the endorsements, if the first has signed `node` and each other the signer before it.
fn verify_endorsements(
    cluster: ClusterId,
    mut node: (NodeId, NodePublicKey),
    endorsements: &[Endorsement],
) -> Option<Vec<(NodeId, NodePublicKey)>> {
    let mut endorsers = Vec::new();
    for Endorsement { signer, signer_key, signature } in endorsements.iter().take(MAX_ENDORSEMENTS)
    {
        if !Statement::Member(node.0, node.1).is_signed(cluster, *signer_key, signature) {
            return None;
        }
        node = (*signer, *signer_key);
        endorsers.push(node);
    }
    Some(endorsers)
}

fn parse<'a>(der: &'a CertificateDer<'_>) -> Option<X509Certificate<'a>> {
    x509_parser::parse_x509_certificate(der).ok().map(|(_, parsed)| parsed)
}

fn unix_time(time: Timestamp) -> UnixTime {
    UnixTime::since_unix_epoch(time - Timestamp::START)
}

/// An error whose text follows the words "its certificate".
fn other_problem(problem: impl Into<String>) -> CertificateError {
    CertificateError::Other(OtherError(Arc::new(std::io::Error::other(problem.into()))))
}

/// Checks that one of `roots` vouches for a client's certificate at `time`.
fn verify_client_chain(
    leaf: &CertificateDer<'_>,
    intermediates: &[CertificateDer<'_>],
    roots: &[TrustAnchor<'_>],
    time: UnixTime,
) -> Result<(), CertificateError> {
    let usage = webpki::KeyUsage::client_auth();
    let verified = webpki::EndEntityCert::try_from(leaf).and_then(|leaf| {
        let algorithms = webpki::ALL_VERIFICATION_ALGS;
        leaf.verify_for_usage(algorithms, roots, intermediates, time, usage, None, None).map(drop)
    });
    verified.map_err(|error| match error {
        webpki::Error::UnknownIssuer => CertificateError::UnknownIssuer,
        webpki::Error::CertExpired { .. } => CertificateError::Expired,
        webpki::Error::CertNotValidYet { .. } => CertificateError::NotValidYet,
        webpki::Error::RequiredEkuNotFoundContext(_) => CertificateError::InvalidPurpose,
        webpki::Error::CaUsedAsEndEntity => {
            other_problem("is that of an authority, and not of a user")
        }
        error => other_problem(format!("cannot be verified: {error}")),
    })
}

/// Checks that clients which trust `roots` would now accept `chain` as a broker's. Both are in PEM. `host`
/// is what clients dial, and the certificate must name either that or `node.tidings`.
pub fn check_node_certificate(
    chain: &str,
    roots: &str,
    host: Option<&str>,
    now: Timestamp,
) -> Result<(), CredentialError> {
    let refuse = CredentialError::of::<String>("certificate");
    let chain = parse_certificates(chain, "certificate")?;
    if parse(&chain[0]).is_some_and(|parsed| parsed.version() != X509Version::V3) {
        return Err(refuse(format!("it {VERSION_1_PROBLEM}")));
    }
    let leaf =
        ParsedCertificate::try_from(&chain[0]).map_err(CredentialError::of("certificate"))?;
    let roots = parse_roots(roots, "authority")?;
    let algorithms = webpki::ALL_VERIFICATION_ALGS;
    match verify_server_cert_signed_by_trust_anchor(
        &leaf,
        &roots,
        &chain[1..],
        unix_time(now),
        algorithms,
    ) {
        Ok(()) => {}
        Err(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
            return Err(refuse(
                "it is not from the authority; any intermediates must follow it in its file".into(),
            ));
        }
        Err(error) => return Err(refuse(error.to_string())),
    }
    let is_named = |name: &str| {
        ServerName::try_from(name).is_ok_and(|name| verify_server_name(&leaf, &name).is_ok())
    };
    match host {
        Some(host) if !is_named(host) && !is_named(names::ANY_NODE) => Err(refuse(format!(
            "its subjectAltName has neither {host}, which clients dial, nor {}",
            names::ANY_NODE
        ))),
        _ => Ok(()),
    }
}

/// The cluster that a broker's certificate names. An operator's certificate names none.
pub fn cluster_of(certificate: &CertificateDer<'_>) -> Option<ClusterId> {
    let leaf = webpki::EndEntityCert::try_from(certificate).ok()?;
    names::find_cluster(leaf.valid_dns_names())
}
