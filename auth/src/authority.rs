//! The cluster's certificate authority, which every node holds and issues certificates with.
//!
//! A certificate's role is one of its DNS names, as the `names` module describes. Only a node's
//! certificate may be used both as a TLS server's and as a TLS client's.

use std::time::Duration;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData, SubjectPublicKeyInfo,
};
use tidings_protocol::access::{CredentialSource, VerifiedCredential};
use tidings_protocol::wire::AuthorityKeys;
use tidings_protocol::{ClusterId, NodeId, Timestamp};

use crate::credential::Credential;
use crate::error::CredentialError;
use crate::names;
use crate::trust::Trust;
use crate::x509::{parse_certificates, timestamp_of};

/// A certificate is valid from this long before it is issued, for clocks that are behind.
const BACKDATING: Duration = Duration::from_secs(24 * 3600);

/// When a certificate is issued, and when it expires.
type Validity = (Timestamp, Timestamp);
/// The administrator's certificate never expires, since whoever can read a node's directory could issue another.
const UNLIMITED_VALIDITY: Validity = (Timestamp::START, Timestamp::END);

/// A cluster's certificate authority, with its private key.
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    /// The authority's own certificate, in PEM.
    certificate: String,
}

impl Authority {
    /// Makes a new self-signed authority, whose name includes the cluster's id.
    pub fn generate(cluster: ClusterId) -> Self {
        let key = new_key();
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, format!("Tidings cluster {cluster}"));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let certificate = params.self_signed(&key).expect("the parameters are valid").pem();
        Self { issuer: Issuer::new(params, key), certificate }
    }

    /// Loads an authority from the form in which [`keys`](Self::keys) saves it.
    pub fn load(keys: &AuthorityKeys) -> Result<Self, CredentialError> {
        let not_pkcs8 =
            |error| format!("{error}; it must be unencrypted PKCS#8, as `openssl pkey` writes");
        let key = KeyPair::from_pem(&keys.key)
            .map_err(not_pkcs8)
            .map_err(CredentialError::of("authority's key"))?;
        let der = parse_certificates(&keys.certificate, "authority")?.remove(0);
        let issuer =
            Issuer::from_ca_cert_der(&der, key).map_err(CredentialError::of("authority"))?;
        Ok(Self { issuer, certificate: keys.certificate.clone() })
    }

    /// Loads an authority that an operator supplies, and checks that what it issues will be accepted.
    pub fn adopt(keys: &AuthorityKeys, now: Timestamp) -> Result<Self, CredentialError> {
        let authority = Self::load(keys)?;
        let der = parse_certificates(&keys.certificate, "authority")?.remove(0);
        let (_, parsed) =
            x509_parser::parse_x509_certificate(&der).map_err(CredentialError::of("authority"))?;
        let trust = Trust::new(&keys.certificate, None)?;
        let trial =
            parse_certificates(&authority.issue_to_administrator().certificate, "certificate")?;
        let problem = if !parsed.is_ca() {
            "its certificate is not that of an authority"
        } else if timestamp_of(parsed.validity().not_after) <= now {
            "its certificate has expired"
        } else if !trust.is_from_own_authority(&trial[0], now) {
            "its key does not go with its certificate, or it may not issue names under .tidings"
        } else {
            return Ok(authority);
        };
        Err(CredentialError::of("authority")(problem))
    }

    /// The certificate and the private key in PEM, to be saved or given to a node that joins.
    pub fn keys(&self) -> AuthorityKeys {
        AuthorityKeys {
            certificate: self.certificate.clone(),
            key: self.issuer.key().serialize_pem(),
        }
    }

    /// Issues a node's credential, with a new key. The certificate also names the cluster, since several
    /// clusters may have been founded under one operator's authority.
    pub fn issue_to_node(
        &self,
        (cluster, id): (ClusterId, NodeId),
        validity: Validity,
    ) -> Credential {
        let uses = [ExtendedKeyUsagePurpose::ClientAuth, ExtendedKeyUsagePurpose::ServerAuth];
        self.issue(names::of_node(cluster, id), &uses, validity).expect("the names are ASCII")
    }

    /// Issues a credential with all rights, which never expires.
    pub fn issue_to_administrator(&self) -> Credential {
        let dns_names = vec![names::ADMINISTRATOR.to_owned()];
        self.issue(dns_names, &[ExtendedKeyUsagePurpose::ClientAuth], UNLIMITED_VALIDITY)
            .expect("the name is ASCII")
    }

    /// Issues the credential of an MQTT or HTTP listener, whose clients check its host name. The certificate
    /// names no role and cannot be used to dial. Hosts under `.tidings` are left out, since they could
    /// pass for a role. Panics if no host remains.
    pub fn issue_for_hosts(
        &self,
        hosts: &[String],
        validity: Validity,
    ) -> Result<Credential, CredentialError> {
        let dns_names = hosts.iter().filter(|host| !names::is_reserved(host)).cloned().collect();
        self.issue(dns_names, &[ExtendedKeyUsagePurpose::ServerAuth], validity)
            .map_err(CredentialError::of("host names"))
    }

    /// Signs a user's certificate for the public key of a [`UserKey`], and returns it in PEM. The source of
    /// `user` must be [`CredentialSource::Issued`].
    pub fn certify_user(
        &self,
        user: &VerifiedCredential,
        public_key: &[u8],
        now: Timestamp,
    ) -> Result<String, CredentialError> {
        let CredentialSource::Issued(serial) = user.source else {
            unreachable!("the cluster issues only its own credentials")
        };
        let key = SubjectPublicKeyInfo::from_der(public_key)
            .map_err(CredentialError::of("public key"))?;
        let uses = [ExtendedKeyUsagePurpose::ClientAuth];
        self.sign(&user.user, vec![names::of_user(serial)], &uses, (now, user.expires), &key)
            .map_err(CredentialError::of("public key"))
    }

    /// Makes a key and a certificate for it, whose common name is the first of its DNS names.
    fn issue(
        &self,
        dns_names: Vec<String>,
        uses: &[ExtendedKeyUsagePurpose],
        validity: Validity,
    ) -> Result<Credential, rcgen::Error> {
        let key = new_key();
        let common_name = dns_names[0].clone();
        Ok(Credential {
            authority: self.certificate.clone(),
            certificate: self.sign(&common_name, dns_names, uses, validity, &key)?,
            key: key.serialize_pem(),
        })
    }

    /// Signs a certificate for `key`, and returns it in PEM.
    fn sign(
        &self,
        common_name: &str,
        dns_names: Vec<String>,
        uses: &[ExtendedKeyUsagePurpose],
        (issued, expires): Validity,
        key: &impl PublicKeyData,
    ) -> Result<String, rcgen::Error> {
        let date = |time: Timestamp| rcgen::date_time_ymd(1970, 1, 1) + (time - Timestamp::START);
        let mut params = CertificateParams::new(dns_names)?;
        params.distinguished_name.push(DnType::CommonName, common_name);
        params.extended_key_usages = uses.to_vec();
        params.use_authority_key_identifier_extension = true;
        params.not_before = date(issued - BACKDATING);
        params.not_after = date(expires);
        Ok(params.signed_by(key, &self.issuer)?.pem())
    }
}

/// A key pair that a user's client makes, so that the cluster sees only its public half.
pub struct UserKey {
    /// The argument for [`Authority::certify_user`].
    pub public_der: Vec<u8>,
    /// The [`Credential::key`] that goes with the resulting certificate.
    pub private_pem: String,
}

impl UserKey {
    /// Makes a P-256 key pair from the system's randomness.
    pub fn generate() -> Self {
        let key = new_key();
        Self { public_der: key.subject_public_key_info(), private_pem: key.serialize_pem() }
    }
}

/// Makes a P-256 key. The default, P-384, makes a handshake ten times as costly.
fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
        .expect("the system has a source of randomness")
}
