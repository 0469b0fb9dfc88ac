//! How each end of a handshake verifies the other's certificate.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme};
use tidings_auth::{ANY_NODE, Trust};

/// Implements the part of a verifier that checks that the other end holds its certificate's key.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls12_signature(message, certificate, signature, &self.algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, certificate, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.algorithms.supported_schemes()
        }
    };
}

/// Verifies the node that this end has dialled.
#[derive(Debug)]
pub struct DialledNodeVerifier {
    /// A client's roots. `None` for a node, which knows its peers by their keys and not by any authority.
    pub roots: Option<RootCertStore>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for DialledNodeVerifier {
    /// A broker's certificate must have the name that every broker has, or else the host that was dialled.
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        dialled: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(roots) = &self.roots {
            let leaf = ParsedCertificate::try_from(leaf)?;
            verify_server_cert_signed_by_trust_anchor(
                &leaf,
                roots,
                intermediates,
                now,
                self.algorithms.all,
            )?;
            let any_node = ServerName::try_from(ANY_NODE).expect("it is a DNS name");
            verify_server_name(&leaf, &any_node).or_else(|_| verify_server_name(&leaf, dialled))?;
        }
        Ok(ServerCertVerified::assertion())
    }

    verify_signatures!();
}

/// Verifies whoever connects to a node. A client need show no certificate, since it may sign in with a
/// password or token.
#[derive(Debug)]
pub struct AcceptedVerifier {
    pub trust: Arc<Trust>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl ClientCertVerifier for AcceptedVerifier {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.trust.hints()
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.trust.verify(leaf, intermediates, now)?;
        Ok(ClientCertVerified::assertion())
    }

    verify_signatures!();
}
