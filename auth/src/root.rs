//! The root of a cluster's certificate authority. Its key signs one thing, the certificate of the issuing
//! key, and then leaves with the operator. Only the commands that found a cluster or rotate its authority
//! have a [`Root`].

use std::time::Duration;

use rcgen::{BasicConstraints, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose};
use tidings_protocol::{AuthorityKeys, ClusterId, IssuingAuthority, NodeId, Timestamp};

use crate::error::CredentialError;
use crate::issuer::{CertificateIssuer, load_issuer};
use crate::random::random;
use crate::trust::check_node_certificate;
use crate::x509::{certificate_params, new_key, parse_certificates, timestamp_of};

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
const ROOT_LIFETIME: Duration = YEAR.saturating_mul(20);
const ISSUER_LIFETIME: Duration = YEAR.saturating_mul(10);
/// How the common name of every root that Tidings makes begins.
const NAME_PREFIX: &str = "Tidings cluster ";

/// A root certificate with its private key.
pub struct Root {
    signer: Issuer<'static, KeyPair>,
    /// In PEM.
    certificate: String,
}

impl Root {
    /// Makes a new self-signed root.
    pub fn generate(cluster: ClusterId, now: Timestamp) -> Self {
        let key = new_key();
        // TLS libraries look roots up by name, so two roots of one cluster must differ in it.
        let name = format!("{NAME_PREFIX}{cluster} root {:08x}", random() as u32);
        let mut params = certificate_params(&name, now + ROOT_LIFETIME);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(1));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let certificate = params.self_signed(&key).expect("the parameters are valid").pem();
        Self { signer: Issuer::new(params, key), certificate }
    }

    /// Loads a root that an operator supplies, and checks that what is issued under it will be accepted.
    pub fn adopt(keys: &AuthorityKeys, now: Timestamp) -> Result<Self, CredentialError> {
        let root = Self { signer: load_issuer(keys)?, certificate: keys.certificate.clone() };
        let der = parse_certificates(&keys.certificate, "authority")?.remove(0);
        let (_, parsed) =
            x509_parser::parse_x509_certificate(&der).map_err(CredentialError::of("authority"))?;
        let constraints = parsed.basic_constraints().ok().flatten();

        // The certificate's text is stored on every node, and sent to clients.
        let problem = if keys.certificate.contains("PRIVATE KEY") {
            "its certificate comes with a private key"
        } else if !parsed.is_ca() {
            "its certificate is not that of an authority"
        } else if constraints.is_some_and(|found| found.value.path_len_constraint == Some(0)) {
            "its path length of 0 forbids it to certify the cluster's issuing key; have it certify each node instead, and see --node-certificate"
        } else if timestamp_of(parsed.validity().not_after) <= now {
            "its certificate has expired"
        } else if check_authority(&root.certify_issuing_key(ClusterId(0), now), now).is_err() {
            "its key does not go with its certificate, or it may not issue names under .tidings"
        } else {
            return Ok(root);
        };
        Err(CredentialError::of("authority")(problem))
    }

    /// The private key and then the certificate, in PEM, for the operator to keep.
    pub fn to_pem(&self) -> String {
        self.signer.key().serialize_pem() + &self.certificate
    }

    /// Makes a new issuing key, and certifies it.
    pub fn certify_issuing_key(&self, cluster: ClusterId, now: Timestamp) -> IssuingAuthority {
        let key = new_key();
        let name = format!("{NAME_PREFIX}{cluster} issuer {:08x}", random() as u32);
        let mut params = certificate_params(&name, now + ISSUER_LIFETIME);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        // A node that has been removed keeps this key. With this restriction, no chain through the key
        // passes for a client's, even where the root is trusted for clients.
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let certificate = params.signed_by(&key, &self.signer).expect("the parameters are valid");
        IssuingAuthority {
            root: self.certificate.clone(),
            is_operators: is_operators_root(&self.certificate),
            issuer: AuthorityKeys { certificate: certificate.pem(), key: key.serialize_pem() },
        }
    }
}

/// Whether the first certificate in `pem` is a root that Tidings did not make.
pub fn is_operators_root(pem: &str) -> bool {
    let is_ours = || {
        let der = parse_certificates(pem, "authority").ok()?.remove(0);
        let (_, parsed) = x509_parser::parse_x509_certificate(&der).ok()?;
        let name = parsed.subject().iter_common_name().next()?.as_str().ok()?;
        Some(name.starts_with(NAME_PREFIX))
    };
    is_ours() != Some(true)
}

/// Checks that clients which trust the authority's root would now accept a broker's certificate from its
/// issuing key.
pub fn check_authority(
    authority: &IssuingAuthority,
    now: Timestamp,
) -> Result<(), CredentialError> {
    let trial =
        CertificateIssuer::under(authority)?.issue_to_broker((ClusterId(0), NodeId(1)), now + YEAR);
    check_node_certificate(&trial.certificate, &authority.root, None, now)
}
