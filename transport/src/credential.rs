//! Certificates. A certificate's role is one of its DNS names, and only a node's may serve.

use std::fmt;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::pki_types::CertificateDer;
use serde::{Deserialize, Serialize};
use tidings_protocol::wire::{AuthorityKeys, Identity};
use tidings_protocol::{ClusterId, NodeId};

/// Every node has this name, so a dialler needs no host name. It also has `ID.node.tidings`.
pub(crate) const ANY_NODE: &str = "node.tidings";
const ADMINISTRATOR: &str = "administrator.tidings";
const CLIENT: &str = "client.tidings";

/// A certificate or key that cannot be made or used.
#[derive(Debug, thiserror::Error)]
#[error("cannot use the {part}: {problem}")]
pub struct CredentialError {
    part: &'static str,
    problem: String,
}

impl CredentialError {
    pub(crate) fn of<E: fmt::Display>(part: &'static str) -> impl Fn(E) -> Self {
        move |error| Self { part, problem: error.to_string() }
    }
}

/// Whom to trust and how to prove who we are, all in PEM.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Credential {
    pub authority: String,
    pub certificate: String,
    pub key: String,
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credential").finish_non_exhaustive()
    }
}

/// A cluster's certificate authority.
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: String,
}

impl Authority {
    pub fn generate(cluster: ClusterId) -> Self {
        let (params, key) = (authority_params(cluster), new_key());
        let certificate = params.self_signed(&key).expect("the parameters are valid").pem();
        Self { issuer: Issuer::new(params, key), certificate }
    }

    pub fn load(cluster: ClusterId, keys: &AuthorityKeys) -> Result<Self, CredentialError> {
        let key = KeyPair::from_pem(&keys.key).map_err(CredentialError::of("authority's key"))?;
        Ok(Self {
            issuer: Issuer::new(authority_params(cluster), key),
            certificate: keys.certificate.clone(),
        })
    }

    pub fn keys(&self) -> AuthorityKeys {
        AuthorityKeys {
            certificate: self.certificate.clone(),
            key: self.issuer.key().serialize_pem(),
        }
    }

    pub fn issue(&self, identity: Identity) -> Credential {
        let mut uses = vec![ExtendedKeyUsagePurpose::ClientAuth];
        let names = match identity {
            Identity::Node(id) => {
                uses.push(ExtendedKeyUsagePurpose::ServerAuth);
                vec![format!("{id}.{ANY_NODE}"), ANY_NODE.to_owned()]
            }
            Identity::Administrator => vec![ADMINISTRATOR.to_owned()],
            Identity::Client => vec![CLIENT.to_owned()],
            Identity::Stranger => unreachable!("a stranger is one who has no certificate"),
        };
        self.sign(names, uses).expect("the names are ASCII")
    }

    /// For a listener of MQTT or HTTP, whose clients check its host. It names no role, and cannot dial.
    pub fn issue_for_hosts(&self, hosts: &[String]) -> Result<Credential, CredentialError> {
        let names = hosts
            .iter()
            .filter(|host| !host.to_ascii_lowercase().ends_with(".tidings"))
            .cloned()
            .collect();
        self.sign(names, vec![ExtendedKeyUsagePurpose::ServerAuth])
            .map_err(CredentialError::of("host names"))
    }

    fn sign(
        &self,
        names: Vec<String>,
        uses: Vec<ExtendedKeyUsagePurpose>,
    ) -> Result<Credential, rcgen::Error> {
        let mut params = CertificateParams::new(names.clone())?;
        params.distinguished_name.push(DnType::CommonName, &names[0]);
        (params.extended_key_usages, params.use_authority_key_identifier_extension) = (uses, true);
        let key = new_key();
        let certificate = params.signed_by(&key, &self.issuer)?;
        Ok(Credential {
            authority: self.certificate.clone(),
            certificate: certificate.pem(),
            key: key.serialize_pem(),
        })
    }
}

fn authority_params(cluster: ClusterId) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, format!("Tidings cluster {cluster}"));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

/// The default, P-384, makes a handshake ten times as costly.
fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
        .expect("the system has a source of randomness")
}

/// The role in a certificate that TLS has verified.
pub fn identity_of(certificate: &CertificateDer<'_>) -> Option<Identity> {
    let certificate = webpki::EndEntityCert::try_from(certificate).ok()?;
    certificate.valid_dns_names().find_map(|name| match name {
        ADMINISTRATOR => Some(Identity::Administrator),
        CLIENT => Some(Identity::Client),
        _ => {
            let id = name.strip_suffix(ANY_NODE)?.strip_suffix('.')?;
            id.parse().ok().map(NodeId).map(Identity::Node)
        }
    })
}
