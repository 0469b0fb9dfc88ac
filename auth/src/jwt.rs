//! JSON Web Tokens for users: the cluster's own, and those of an outside issuer.
//!
//! Only a token's signature and claims are checked here. The caller checks expiry and revocation.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{AlgorithmParameters, EllipticCurve, Jwk, KeyOperations, PublicKeyUse};
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use ring::hmac;
use serde::Deserialize;
use tidings_protocol::access::{
    CredentialScope, CredentialSource, Issuer, Rights, VerifiedCredential, topic_level,
};
use tidings_protocol::{AuthorityKeys, ClusterId, NodePublicKey, Timestamp, digest};

use crate::claims::provider_scope;
use crate::error::CredentialError;
use crate::node_key::{NodeKey, format_1_hmac_key};
use crate::random::random;

/// The `kid` of the cluster's own tokens is this, and then the public key of the node that signed.
const NODE_KEY_PREFIX: &str = "tidings-node:";

/// In the cluster's own tokens, the claim with the rights of a scoped token.
const RIGHTS_CLAIM: &str = "rights";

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
    /// In the cluster's own tokens, an id. Only a token that the cluster has recorded has one.
    jti: Option<serde_json::Value>,
    #[serde(flatten)]
    others: BTreeMap<String, serde_json::Value>,
}

/// Issues and verifies users' tokens. A node signs the cluster's own with its key, by EdDSA.
pub struct UserTokens {
    cluster: ClusterId,
    node: NodeKey,
    /// The secret under which format 1 signed tokens by HS256, if the node has the authority of that time.
    format_1_secret: Option<hmac::Tag>,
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
    /// The claim that names the template of a token's user. With `None`, the token's `sub` names a user.
    pub template_claim: Option<String>,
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
        Ok(Self {
            keys,
            skipped,
            issuer: issuer.to_owned(),
            audience: audience.to_owned(),
            template_claim: None,
        })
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
    pub fn new(cluster: ClusterId, node: NodeKey, format_1: Option<&AuthorityKeys>) -> Self {
        let format_1_secret = format_1.map(|keys| hmac::sign(&format_1_hmac_key(keys), b"tokens"));
        Self { cluster, node, format_1_secret, outside: None }
    }

    /// Signs a token for the user of this name and serial. One that `is_recorded` works only once the
    /// cluster has recorded its digest. Any other works at once, for as long as this node is a member.
    /// With `rights`, the token allows no more than those.
    pub fn issue(
        &self,
        (user, serial): (&str, u64),
        rights: Option<&Rights>,
        expires: Timestamp,
        is_recorded: bool,
    ) -> String {
        let mut claims = serde_json::json!({
            "sub": user,
            "aud": self.cluster.to_string(),
            "exp": unix_seconds(expires).ceil() as u64,
            "serial": format!("{serial:x}"),
        });
        if let Some(rights) = rights {
            claims[RIGHTS_CLAIM] = serde_json::json!(rights);
        }
        if is_recorded {
            // Without the random id, a copy of this node's key and log could sign the same token again.
            claims["jti"] = format!("{:x}", random()).into();
        }
        let kid = Some(NODE_KEY_PREFIX.to_owned() + &String::from(self.node.public()));
        let header = Header { kid, ..Header::new(Algorithm::EdDSA) };
        jsonwebtoken::encode(&header, &claims, &EncodingKey::from_ed_der(&self.node.pkcs8()))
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
        let node = header.kid.as_ref().and_then(|kid| kid.strip_prefix(NODE_KEY_PREFIX));
        let node = node.and_then(|key| NodePublicKey::try_from(key.to_owned()).ok());
        let (signer, keys) = match (header.alg, node, &self.outside) {
            (Algorithm::EdDSA, Some(key), _) => {
                validation.set_audience(&[self.cluster]);
                validation.set_required_spec_claims(&["exp", "aud", "sub"]);
                (Signer::Node(key), vec![DecodingKey::from_ed_der(&key.0)])
            }
            (Algorithm::HS256, ..) => {
                let secrets = self.format_1_secret.iter();
                (
                    Signer::Format1,
                    secrets.map(|tag| DecodingKey::from_secret(tag.as_ref())).collect(),
                )
            }
            (_, _, Some(outside)) => {
                validation.set_issuer(&[&outside.issuer]);
                validation.set_audience(&[&outside.audience]);
                validation.set_required_spec_claims(&["exp", "iss", "aud", "sub"]);
                (Signer::Outside, outside.keys_for(&header))
            }
            (_, _, None) => (Signer::Outside, Vec::new()),
        };
        let mut problem =
            "the token is not signed by this cluster, nor by an issuer that it trusts";
        for key in keys {
            match jsonwebtoken::decode::<Claims>(token, &key, &validation)
                .map_err(|error| error.into_kind())
            {
                Ok(data) => {
                    let template_claim =
                        self.outside.as_ref().and_then(|it| it.template_claim.as_deref());
                    return data.claims.into_credential(signer, token, template_claim);
                }
                Err(ErrorKind::InvalidAudience) if matches!(signer, Signer::Node(_)) => {}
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

/// Whose key a token is verified with.
#[derive(Clone, Copy)]
enum Signer {
    Node(NodePublicKey),
    Format1,
    Outside,
}

impl Claims {
    /// The credential that a verified token proves. An outside issuer's token is checked for revocation by
    /// its time of issue, and the cluster's own by its serial.
    fn into_credential(
        mut self,
        signer: Signer,
        token: &str,
        template_claim: Option<&str>,
    ) -> Result<VerifiedCredential, String> {
        let issued_by = |issuer| {
            let serial = self.serial.as_ref().and_then(|text| u64::from_str_radix(text, 16).ok());
            serial
                .map(|serial| CredentialSource::Issued { serial, issuer })
                .ok_or("the token has no serial")
        };
        let source = match signer {
            Signer::Node(_) if self.jti.is_some() => issued_by(Issuer::Recorded(digest(token)))?,
            Signer::Node(key) => issued_by(Issuer::Node(key))?,
            Signer::Format1 => issued_by(Issuer::Format1)?,
            // A token with no time of issue counts only for a user name that was never revoked.
            Signer::Outside => {
                CredentialSource::External(self.iat.map_or(Timestamp::START, from_unix_seconds))
            }
        };
        let scope = if matches!(signer, Signer::Outside) {
            self.others.extend(self.serial.map(|serial| ("serial".into(), serial.into())));
            Some(provider_scope(&self.sub, &self.others, template_claim)?)
        } else if let Some(rights) = self.others.remove(RIGHTS_CLAIM) {
            let rights =
                serde_json::from_value(rights).map_err(|_| "the token's rights cannot be read")?;
            Some(CredentialScope { rights: Some(rights), ..CredentialScope::default() })
        } else {
            None
        };
        let has_template = scope.as_ref().is_some_and(|scope| scope.template.is_some());
        let user = if has_template { topic_level(&self.sub) } else { self.sub };
        Ok(VerifiedCredential {
            user,
            source,
            expires: from_unix_seconds(self.exp),
            scope: scope.map(Into::into),
        })
    }
}
