//! JSON Web Tokens for users: the cluster's own, and those of an outside issuer.
//!
//! Only a token's signature and claims are checked here. The caller checks expiry and revocation.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{AlgorithmParameters, EllipticCurve, Jwk, KeyOperations, PublicKeyUse};
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use ring::hmac;
use serde::Deserialize;
use tidings_protocol::Timestamp;
use tidings_protocol::access::{CredentialSource, VerifiedCredential};
use tidings_protocol::wire::AuthorityKeys;

use crate::error::CredentialError;

/// The claims that are read from a token. Times are Unix seconds, which RFC 7519 lets have a fraction.
#[derive(Deserialize)]
struct Claims {
    /// The user's name.
    sub: String,
    /// When the token expires.
    exp: f64,
    /// When the token was issued.
    iat: Option<f64>,
    /// In the cluster's own tokens, the random number (in hex) that tells apart successive users of one name.
    serial: Option<String>,
}

/// Issues and verifies users' tokens. The cluster signs its own with HS256, under a secret that is derived
/// from its authority's key, so every node has the same secret.
pub struct UserTokens {
    secret: hmac::Tag,
    /// The issuer whose tokens are also accepted. The node sets it from its config, and again when the keys change.
    pub outside: Option<OutsideIssuer>,
}

/// An identity provider's public keys. A token that it signed must name it as issuer, and this cluster as audience.
pub struct OutsideIssuer {
    keys: Vec<VerifyingKey>,
    /// For each key in the set that is not used, its number and the reason, as a message for the operator.
    pub skipped: Vec<String>,
    issuer: String,
    audience: String,
}

/// One public key of an outside issuer. It is used with exactly one algorithm, which no token can choose
/// (RFC 8725, section 3.1).
struct VerifyingKey {
    id: Option<String>,
    algorithm: Algorithm,
    key: DecodingKey,
}

impl VerifyingKey {
    /// Reads one JSON Web Key. The error says why the key cannot be used.
    fn parse(json: serde_json::Value) -> Result<Self, String> {
        let jwk: Jwk = serde_json::from_value(json)
            .map_err(|_| "its type, curve or algorithm is not known")?;
        let key_use = jwk.common.public_key_use.as_ref();
        let operations = jwk.common.key_operations.as_ref();
        if key_use.is_some_and(|key_use| *key_use != PublicKeyUse::Signature)
            || operations.is_some_and(|operations| !operations.contains(&KeyOperations::Verify))
        {
            return Err("it is not for signatures".into());
        }
        let default_algorithm = match &jwk.algorithm {
            AlgorithmParameters::OctetKey(_) => return Err("it is a shared secret".into()),
            AlgorithmParameters::RSA(_) => Algorithm::RS256,
            AlgorithmParameters::EllipticCurve(key) => match key.curve {
                EllipticCurve::P256 => Algorithm::ES256,
                EllipticCurve::P384 => Algorithm::ES384,
                _ => return Err("its curve is not supported".into()),
            },
            AlgorithmParameters::OctetKeyPair(_) => Algorithm::EdDSA,
        };
        let named = jwk.common.key_algorithm.map(|named| named.to_string().parse()).transpose();
        let algorithm =
            named.map_err(|_| "its algorithm does not sign")?.unwrap_or(default_algorithm);
        let key = DecodingKey::from_jwk(&jwk).map_err(|error| error.to_string())?;
        Ok(Self { id: jwk.common.key_id, algorithm, key })
    }
}

impl OutsideIssuer {
    /// Reads a JSON Web Key Set. A key that cannot be used is skipped (RFC 7517, section 5), so
    /// that the rest of the set still counts.
    pub fn new(jwks: &str, issuer: &str, audience: &str) -> Result<Self, CredentialError> {
        #[derive(Deserialize)]
        struct Set {
            keys: Vec<serde_json::Value>,
        }
        let set: Set = serde_json::from_str(jwks).map_err(CredentialError::of("token keys"))?;
        let mut keys = Vec::new();
        let mut skipped = Vec::new();
        for (json, number) in set.keys.into_iter().zip(1..) {
            match VerifyingKey::parse(json) {
                Ok(key) => keys.push(key),
                Err(reason) => skipped.push(format!("key {number}: {reason}")),
            }
        }
        Ok(Self { keys, skipped, issuer: issuer.to_owned(), audience: audience.to_owned() })
    }

    /// Whether the set has no key that can be used.
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// The keys that may have signed a token with this header.
    fn keys_for(&self, header: &Header) -> Vec<DecodingKey> {
        let named = self.keys.iter().filter(|key| header.kid.is_none() || key.id == header.kid);
        named.filter(|key| key.algorithm == header.alg).map(|key| key.key.clone()).collect()
    }
}

fn unix_seconds(time: Timestamp) -> f64 {
    (time - Timestamp::START).as_secs_f64()
}

/// Converts a token's time. A time that is out of range becomes the earliest or the latest timestamp.
fn from_unix_seconds(seconds: f64) -> Timestamp {
    Timestamp::START + Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}

impl UserTokens {
    /// Accepts only the cluster's own tokens, until `outside` is set.
    pub fn new(authority: &AuthorityKeys) -> Self {
        let secret =
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, authority.key.as_bytes()), b"tokens");
        Self { secret, outside: None }
    }

    /// Signs a token of the cluster's own. The credential's source must be [`CredentialSource::Issued`].
    pub fn issue(&self, credential: &VerifiedCredential) -> String {
        let CredentialSource::Issued(serial) = credential.source else {
            unreachable!("the cluster issues only its own credentials")
        };
        let claims = serde_json::json!({
            "sub": credential.user,
            "exp": unix_seconds(credential.expires).ceil() as u64,
            "serial": format!("{serial:x}"),
        });
        let key = EncodingKey::from_secret(self.secret.as_ref());
        jsonwebtoken::encode(&Header::default(), &claims, &key)
            .expect("the key suits the algorithm")
    }

    /// Checks a token's signature and claims, and says who holds it. The caller must check its expiry, by the
    /// cluster's own clock. The error is a message for the client.
    pub fn verify(&self, token: &str) -> Result<VerifiedCredential, String> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| "the token is not a JWT")?;
        if has_critical_extensions(token) {
            return Err("the token has a crit header, and no extension is supported".into());
        }
        let mut validation = Validation::new(header.alg);
        validation.validate_exp = false;
        validation.validate_nbf = true;
        let outside = self.outside.as_ref().filter(|_| header.alg != Algorithm::HS256);
        let keys = match outside {
            Some(outside) => {
                validation.set_issuer(&[&outside.issuer]);
                validation.set_audience(&[&outside.audience]);
                validation.set_required_spec_claims(&["exp", "iss", "aud", "sub"]);
                outside.keys_for(&header)
            }
            None if header.alg == Algorithm::HS256 => {
                vec![DecodingKey::from_secret(self.secret.as_ref())]
            }
            None => Vec::new(),
        };
        let mut problem =
            "the token is not signed by this cluster, nor by an issuer that it trusts";
        for key in keys {
            match jsonwebtoken::decode::<Claims>(token, &key, &validation)
                .map_err(|error| error.into_kind())
            {
                Ok(data) => return data.claims.into_credential(outside.is_some()),
                Err(ErrorKind::InvalidIssuer | ErrorKind::InvalidAudience) => {
                    problem = "the token names another issuer or audience"
                }
                Err(ErrorKind::ImmatureSignature) => problem = "the token is not good yet",
                Err(ErrorKind::MissingRequiredClaim(_) | ErrorKind::Json(_)) => {
                    problem = "the token lacks sub, exp, iss or aud"
                }
                Err(_) => {}
            }
        }
        Err(problem.into())
    }
}

/// Whether the token's header has `crit` (RFC 7515, section 4.1.11), which the library's `Header` does not show.
fn has_critical_extensions(token: &str) -> bool {
    let encoded = token.split('.').next().unwrap_or_default();
    let header = BASE64_URL_SAFE_NO_PAD.decode(encoded).unwrap_or_default();
    serde_json::from_slice::<serde_json::Value>(&header)
        .is_ok_and(|header| header.get("crit").is_some())
}

impl Claims {
    /// The credential that a verified token proves. `is_outside` says that an outside issuer signed it. Such
    /// a token is checked for revocation by its time of issue, and the cluster's own by its serial.
    fn into_credential(self, is_outside: bool) -> Result<VerifiedCredential, String> {
        let source = if is_outside {
            // A token with no time of issue counts only for a user name that was never revoked.
            CredentialSource::External(self.iat.map_or(Timestamp::START, from_unix_seconds))
        } else {
            let serial = self.serial.and_then(|text| u64::from_str_radix(&text, 16).ok());
            CredentialSource::Issued(serial.ok_or("the token has no serial")?)
        };
        Ok(VerifiedCredential { user: self.sub, source, expires: from_unix_seconds(self.exp) })
    }
}
