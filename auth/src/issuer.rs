//! Issues the certificates of brokers, listeners, users and administrators, as any member may.

use rcgen::{
    CertificateParams, ExtendedKeyUsagePurpose, Issuer, KeyPair, PublicKeyData,
    SubjectPublicKeyInfo,
};
use tidings_protocol::access::ADMINISTRATOR;
use tidings_protocol::{
    Authorities, AuthorityKeys, ClusterId, CurrentAuthority, IssuingAuthority, NodeId, Timestamp,
};

use crate::credential::Credential;
use crate::error::CredentialError;
use crate::names;
use crate::node_key::NodeKey;
use crate::role::{Role, Statement};
use crate::x509::{certificate_params, new_key, parse_certificates};

/// A key that signs certificates.
pub struct CertificateIssuer {
    signer: Issuer<'static, KeyPair>,
    /// What follows each certificate in its chain, in PEM. It is empty if the signer is a root.
    intermediates: String,
}

/// Loads a certificate and its key, so that they can sign others.
pub fn load_issuer(keys: &AuthorityKeys) -> Result<Issuer<'static, KeyPair>, CredentialError> {
    let not_pkcs8 =
        |error| format!("{error}; it must be unencrypted PKCS#8, as `openssl pkey` writes");
    let key = KeyPair::from_pem(&keys.key)
        .map_err(not_pkcs8)
        .map_err(CredentialError::of("authority's key"))?;
    let der = parse_certificates(&keys.certificate, "authority")?.remove(0);
    Issuer::from_ca_cert_der(&der, key).map_err(CredentialError::of("authority"))
}

impl CertificateIssuer {
    /// The issuing key of `authority`.
    pub fn under(authority: &IssuingAuthority) -> Result<Self, CredentialError> {
        let intermediates = authority.issuer.certificate.clone();
        Ok(Self { signer: load_issuer(&authority.issuer)?, intermediates })
    }

    /// The issuer of brokers' certificates. `None` if the cluster has no authority of its own. `format_1`
    /// is the node's copy of the authority from format 1.
    pub fn current(
        authorities: &Authorities,
        format_1: Option<&AuthorityKeys>,
    ) -> Result<Option<Self>, CredentialError> {
        match (&authorities.current, format_1) {
            (CurrentAuthority::Issuing(authority), _) => Self::under(authority).map(Some),
            (CurrentAuthority::Format1, Some(root)) => {
                Ok(Some(Self { signer: load_issuer(root)?, intermediates: String::new() }))
            }
            (CurrentAuthority::Format1, None) => {
                Err(CredentialError::of("authority")("this node lacks its key"))
            }
            (CurrentAuthority::External, _) => Ok(None),
        }
    }

    /// The issuer of clients' certificates, which is the newest authority. In a cluster with none, the
    /// node's own key signs them. Nodes do not care who signed, but some TLS libraries offer a client
    /// certificate only if it is from an authority that the server names.
    pub fn for_clients(
        authorities: &Authorities,
        format_1: Option<&AuthorityKeys>,
        node: &NodeKey,
    ) -> Result<Self, CredentialError> {
        if let Some(next) = &authorities.next {
            return Self::under(next);
        }
        Ok(Self::current(authorities, format_1)?.unwrap_or_else(|| {
            let params = certificate_params(names::PEER, Timestamp::END);
            Self {
                signer: Issuer::new(params, node.for_certificates()),
                intermediates: String::new(),
            }
        }))
    }

    /// Issues what a node shows to native clients. The certificate also names the cluster, since several
    /// clusters may have been founded under one operator's authority.
    pub fn issue_to_broker(
        &self,
        (cluster, id): (ClusterId, NodeId),
        expires: Timestamp,
    ) -> Credential {
        self.issue_to_server(names::of_broker(cluster, id), expires).expect("the names are ASCII")
    }

    /// Issues the credential of an MQTT or HTTP listener, whose clients check its host name. Hosts under
    /// `.tidings` are left out. Panics if no host remains.
    pub fn issue_for_hosts(
        &self,
        hosts: &[String],
        expires: Timestamp,
    ) -> Result<Credential, CredentialError> {
        let dns_names = hosts.iter().filter(|host| !names::is_reserved(host)).cloned().collect();
        self.issue_to_server(dns_names, expires).map_err(CredentialError::of("host names"))
    }

    /// Makes a key and a server's certificate for it, whose common name is the first of its names.
    fn issue_to_server(
        &self,
        dns_names: Vec<String>,
        expires: Timestamp,
    ) -> Result<Credential, rcgen::Error> {
        let key = new_key();
        let mut params = certificate_params(&dns_names[0], expires);
        params.subject_alt_names = CertificateParams::new(dns_names)?.subject_alt_names;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let certificate = params.signed_by(&key, &self.signer)?.pem() + &self.intermediates;
        Ok(Credential { authority: String::new(), certificate, key: key.serialize_pem() })
    }

    /// Signs a certificate for the public key of a [`UserKey`], and returns its chain in PEM. A user's
    /// certificate works only once the cluster has recorded it. The built-in administrator's works at once,
    /// for as long as `node` is the key of a member.
    pub fn certify(
        &self,
        (cluster, node): (ClusterId, &NodeKey),
        (user, serial): (&str, u64),
        public_key: &[u8],
        expires: Timestamp,
    ) -> Result<String, CredentialError> {
        let key = SubjectPublicKeyInfo::from_der(public_key)
            .map_err(CredentialError::of("public key"))?;
        let role = if user == ADMINISTRATOR {
            // A certificate's dates are whole seconds, and the verifier reads the expiry from there.
            let seconds = std::time::Duration::from_secs((expires - Timestamp::START).as_secs());
            let expires = Timestamp::START + seconds;
            let public_key = &key.subject_public_key_info();
            let signature =
                node.sign(cluster, &Statement::Administrator { serial, public_key, expires });
            Role::Administrator { node: node.public(), serial, signature }
        } else {
            Role::User { serial }
        };
        let mut params = certificate_params(user, expires);
        params.subject_alt_names = vec![role.to_name(cluster)];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        let certificate =
            params.signed_by(&key, &self.signer).map_err(CredentialError::of("public key"))?;
        Ok(certificate.pem() + &self.intermediates)
    }
}

/// A key pair that a user's client makes, so that the cluster sees only its public half.
pub struct UserKey {
    /// The argument for [`CertificateIssuer::certify`].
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
