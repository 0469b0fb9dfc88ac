//! Signed tokens for users: the cluster's own, and those of an outside issuer.

use std::time::Duration;

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{AlgorithmParameters, JwkSet};
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use ring::hmac;
use serde::Deserialize;
use tidings_protocol::Timestamp;
use tidings_protocol::access::{Basis, Proof};
use tidings_protocol::wire::AuthorityKeys;

use crate::CredentialError;

#[derive(Deserialize)]
struct Claims {
    sub: String,
    /// In seconds, which RFC 7519 lets have a fraction.
    exp: f64,
    iat: Option<f64>,
    /// The user's serial, in a token of the cluster's own.
    serial: Option<String>,
}

/// The cluster signs its own with HS256, under a key that follows from its authority's.
pub struct Tokens {
    secret: hmac::Tag,
    pub outside: Option<OutsideIssuer>,
}

/// Its tokens must name it, and be meant for this cluster.
pub struct OutsideIssuer {
    keys: JwkSet,
    issuer: String,
    audience: String,
}

impl OutsideIssuer {
    pub fn new(jwks: &str, issuer: &str, audience: &str) -> Result<Self, CredentialError> {
        let keys: JwkSet = serde_json::from_str(jwks).map_err(CredentialError::of("token keys"))?;
        if keys.keys.is_empty()
            || keys.keys.iter().any(|key| matches!(key.algorithm, AlgorithmParameters::OctetKey(_)))
        {
            return Err(CredentialError::of("token keys")(
                "the set must hold public keys, and no shared secret",
            ));
        }
        Ok(Self { keys, issuer: issuer.to_owned(), audience: audience.to_owned() })
    }
}

fn seconds(time: Timestamp) -> f64 {
    (time - Timestamp::START).as_secs_f64()
}

fn time(seconds: f64) -> Timestamp {
    Timestamp::START + Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}

impl Tokens {
    pub fn new(authority: &AuthorityKeys) -> Self {
        let secret =
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, authority.key.as_bytes()), b"tokens");
        Self { secret, outside: None }
    }

    pub fn issue(&self, proof: &Proof) -> String {
        let Basis::Issued(serial) = proof.basis else { unreachable!("the cluster issues it") };
        let claims = serde_json::json!({ "sub": proof.user, "exp": seconds(proof.expires).ceil() as u64, "serial": format!("{serial:x}") });
        jsonwebtoken::encode(
            &Header::default(),
            &claims,
            &EncodingKey::from_secret(self.secret.as_ref()),
        )
        .expect("the key suits the algorithm")
    }

    /// Whether it has expired is left to the cluster's own clock.
    pub fn verify(&self, token: &str) -> Result<Proof, String> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| "the token is not a JWT")?;
        let mut validation = Validation::new(header.alg);
        (validation.validate_exp, validation.validate_nbf) = (false, true);
        let outside = self.outside.as_ref().filter(|_| header.alg != Algorithm::HS256);
        let keys = match outside {
            Some(OutsideIssuer { keys, issuer, audience }) => {
                validation.set_issuer(&[issuer]);
                validation.set_audience(&[audience]);
                validation.set_required_spec_claims(&["exp", "iss", "aud", "sub"]);
                let named = keys
                    .keys
                    .iter()
                    .filter(|key| header.kid.is_none() || key.common.key_id == header.kid);
                named.filter_map(|key| DecodingKey::from_jwk(key).ok()).collect()
            }
            None => vec![DecodingKey::from_secret(self.secret.as_ref())],
        };
        let mut problem =
            "the token is not signed by this cluster, nor by an issuer that it trusts";
        for key in keys {
            match jsonwebtoken::decode::<Claims>(token, &key, &validation)
                .map_err(|error| error.into_kind())
            {
                Ok(data) => return data.claims.into_proof(outside.is_some()),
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

impl Claims {
    fn into_proof(self, is_outside: bool) -> Result<Proof, String> {
        let basis = match is_outside {
            // One with no date counts only for a name that was never revoked.
            true => Basis::Outside(self.iat.map_or(Timestamp::START, time)),
            false => Basis::Issued(
                self.serial
                    .and_then(|text| u64::from_str_radix(&text, 16).ok())
                    .ok_or("the token has no serial")?,
            ),
        };
        Ok(Proof { user: self.sub, basis, expires: time(self.exp) })
    }
}
