//! Conversions between PEM or X.509 and the types that the rest of the crate uses.

use std::time::Duration;

use rcgen::{CertificateParams, DnType, KeyPair};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tidings_protocol::{Timestamp, digest};

use crate::error::CredentialError;

/// The certificates in a PEM text, of which there is at least one. `part` names the input in errors.
pub fn parse_certificates(
    pem: &str,
    part: &'static str,
) -> Result<Vec<CertificateDer<'static>>, CredentialError> {
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(CredentialError::of(part))?;
    if certificates.is_empty() {
        return Err(CredentialError::of(part)("it holds no certificate in PEM"));
    }
    Ok(certificates)
}

/// A certificate's date as a timestamp. A date before 1970 counts as 1970.
pub fn timestamp_of(time: x509_parser::time::ASN1Time) -> Timestamp {
    Timestamp::START + Duration::from_secs(time.timestamp().max(0) as u64)
}

/// When the first of the certificates in a PEM text expires.
pub fn first_expiry(pem: &str) -> Result<Timestamp, CredentialError> {
    let mut first = Timestamp::END;
    for der in parse_certificates(pem, "certificate")? {
        let (_, parsed) = x509_parser::parse_x509_certificate(&der)
            .map_err(CredentialError::of("certificate"))?;
        first = first.min(timestamp_of(parsed.validity().not_after));
    }
    Ok(first)
}

/// The digest under which the cluster records the first certificate in a PEM text.
pub fn certificate_digest(pem: &str) -> Result<u128, CredentialError> {
    Ok(digest(&parse_certificates(pem, "certificate")?[0]))
}

/// What every certificate of ours starts from. It is valid from 1970, so that a clock which is behind
/// refuses none.
pub fn certificate_params(common_name: &str, expires: Timestamp) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.use_authority_key_identifier_extension = true;
    params.not_before = rcgen::date_time_ymd(1970, 1, 1);
    params.not_after = params.not_before + (expires - Timestamp::START);
    params
}

/// Makes a P-256 key. The default, P-384, makes a handshake ten times as costly.
pub fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
        .expect("the system has a source of randomness")
}
