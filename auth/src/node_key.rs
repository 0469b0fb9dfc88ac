//! A node's own key, which never leaves it. The cluster map lists the public half.
//!
//! The key proves the node to its peers, so links between nodes depend on no certificate authority. It
//! also signs the node's administrator, its short-lived tokens, and the keys of the nodes that it admits.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use ring::hmac;
use ring::signature::{Ed25519KeyPair, KeyPair as _};
use serde::{Deserialize, Serialize};
use tidings_protocol::format::encode;
use tidings_protocol::{AuthorityKeys, ClusterId, NodeId, NodePublicKey, Timestamp};

use crate::credential::Credential;
use crate::error::CredentialError;
use crate::names::PEER;
use crate::random::random;
use crate::role::{Endorsement, Role, Statement};
use crate::x509::certificate_params;

/// A node keeps this many endorsements. A peer that was away while more generations of nodes admitted
/// one another does not recognise it.
pub const MAX_ENDORSEMENTS: usize = 8;
/// With the seed after it, this is an Ed25519 key in PKCS#8 (RFC 8410, section 7).
const PKCS8_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// An Ed25519 key, with the endorsements that the node got when it joined. It is saved as one text.
#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct NodeKey {
    seed: [u8; 32],
    public: NodePublicKey,
    /// That of the node which admitted this one, and then those of that node. Empty for a founder.
    endorsements: Vec<Endorsement>,
}

impl NodeKey {
    /// Makes a key from the system's randomness.
    pub fn generate() -> Self {
        let seed = [random().to_le_bytes(), random().to_le_bytes()].concat();
        Self::from_seed(seed.try_into().expect("that is 32 bytes"))
    }

    /// The key that follows from `seed`.
    pub fn from_seed(seed: [u8; 32]) -> Self {
        let public = pair_of(&seed).public_key().as_ref().try_into().expect("a key is 32 bytes");
        Self { seed, public: NodePublicKey(public), endorsements: Vec::new() }
    }

    /// The half that the cluster map lists.
    pub fn public(&self) -> NodePublicKey {
        self.public
    }

    /// A secret that is the same at each start of the node, and gives nothing of the key away.
    pub fn derive_secret(&self, purpose: &str) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.seed), purpose.as_bytes())
            .as_ref()
            .into()
    }

    /// The endorsements for a new member, which this node, whose id is `me`, has admitted.
    pub fn endorse(
        &self,
        cluster: ClusterId,
        me: NodeId,
        (id, key): (NodeId, NodePublicKey),
    ) -> Vec<u8> {
        let signature = self.sign(cluster, &Statement::Member(id, key));
        let own = Endorsement { signer: me, signer_key: self.public, signature };
        let all = std::iter::once(&own).chain(&self.endorsements);
        encode(&Vec::from_iter(all.take(MAX_ENDORSEMENTS)))
    }

    /// Keeps what the admitting node's [`endorse`](Self::endorse) gave.
    pub fn set_endorsements(&mut self, encoded: &[u8]) -> Result<(), CredentialError> {
        self.endorsements =
            postcard::from_bytes(encoded).map_err(CredentialError::of("endorsements"))?;
        Ok(())
    }

    /// The nodes that have endorsed this key, the nearest first.
    pub fn endorsers(&self) -> Vec<(NodeId, NodePublicKey)> {
        self.endorsements.iter().map(|each| (each.signer, each.signer_key)).collect()
    }

    /// The self-signed certificate that the node shows to its peers. Nobody looks at its dates.
    /// `format_1` is the cluster's authority, while that is the one from format 1.
    pub fn peer_credential(
        &self,
        (cluster, id): (ClusterId, NodeId),
        format_1: Option<&AuthorityKeys>,
    ) -> Credential {
        let statement = Statement::Member(id, self.public).bytes(cluster);
        let format_1_tag =
            format_1.map(|keys| hmac::sign(&format_1_hmac_key(keys), &statement).as_ref().into());
        let role = Role::Node { id, endorsements: self.endorsements.clone(), format_1_tag };
        let mut params = certificate_params(PEER, Timestamp::END);
        params.subject_alt_names = vec![role.to_name(cluster)];
        let key = self.for_certificates();
        let certificate = params.self_signed(&key).expect("the parameters are valid").pem();
        Credential { authority: String::new(), certificate, key: key.serialize_pem() }
    }

    pub(crate) fn sign(&self, cluster: ClusterId, statement: &Statement<'_>) -> Vec<u8> {
        pair_of(&self.seed).sign(&statement.bytes(cluster)).as_ref().into()
    }

    pub(crate) fn pkcs8(&self) -> Vec<u8> {
        [PKCS8_PREFIX, &self.seed].concat()
    }

    /// The key in the form that signs certificates.
    pub(crate) fn for_certificates(&self) -> rcgen::KeyPair {
        self.pkcs8().try_into().expect("the key is in PKCS#8")
    }
}

fn pair_of(seed: &[u8; 32]) -> Ed25519KeyPair {
    Ed25519KeyPair::from_seed_unchecked(seed).expect("any 32 bytes are a seed")
}

/// The HMAC key that every holder of the root key from format 1 has.
pub fn format_1_hmac_key(authority: &AuthorityKeys) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, authority.key.as_bytes())
}

impl From<NodeKey> for String {
    fn from(key: NodeKey) -> Self {
        BASE64_URL_SAFE_NO_PAD.encode(encode(&(key.seed, key.endorsements)))
    }
}

impl TryFrom<String> for NodeKey {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(text).unwrap_or_default();
        let (seed, endorsements) =
            postcard::from_bytes(&bytes).map_err(|_| "the node's key is damaged")?;
        Ok(Self { endorsements, ..Self::from_seed(seed) })
    }
}

/// Prints only the public half, so that the key stays out of logs.
impl fmt::Debug for NodeKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NodeKey").field("public", &self.public).finish_non_exhaustive()
    }
}
