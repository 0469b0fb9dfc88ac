//! The role that a certificate of ours claims for its holder. It is one URI among the certificate's names.
//!
//! Such a certificate is never believed for who signed it. The claim either carries signatures by nodes'
//! keys, which the cluster map must list, or the cluster must have recorded the whole certificate.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use rcgen::SanType;
use serde::{Deserialize, Serialize};
use tidings_protocol::format::encode;
use tidings_protocol::{ClusterId, NodeId, NodePublicKey, Timestamp};
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::GeneralName;

/// What follows is a cluster's id and a [`Role`], in postcard and base64. The number is the version.
const URI_PREFIX: &str = "urn:tidings:2:";

/// Who a certificate's holder claims to be. Contexts store it, so the order of fields is part of the format.
#[derive(Serialize, Deserialize)]
pub enum Role {
    /// A node, whose own key is the certificate's.
    Node {
        id: NodeId,
        endorsements: Vec<Endorsement>,
        /// An HMAC of [`Statement::Member`] under the root key from format 1, if the node has that key.
        format_1_tag: Option<Vec<u8>>,
    },
    /// The built-in administrator, by the word of one node.
    Administrator {
        node: NodePublicKey,
        serial: u64,
        /// That node's signature of [`Statement::Administrator`].
        signature: Vec<u8>,
    },
    /// The user that the common name gives.
    User { serial: u64 },
}

/// A member's signature of [`Statement::Member`] for a node that it admitted.
#[derive(Clone, Serialize, Deserialize)]
pub struct Endorsement {
    pub signer: NodeId,
    pub signer_key: NodePublicKey,
    pub signature: Vec<u8>,
}

/// What a node's key signs, besides tokens and TLS handshakes.
#[derive(Serialize)]
pub enum Statement<'a> {
    /// The node with this id and key is a member.
    Member(NodeId, NodePublicKey),
    /// Whoever holds `public_key`, which is in DER, is the administrator.
    Administrator { serial: u64, public_key: &'a [u8], expires: Timestamp },
}

impl Statement<'_> {
    /// The bytes to sign, which count for one cluster only.
    pub fn bytes(&self, cluster: ClusterId) -> Vec<u8> {
        encode(&("tidings statement", cluster, self))
    }

    /// Whether `signature` is that of this statement by `key`.
    pub fn is_signed(&self, cluster: ClusterId, key: NodePublicKey, signature: &[u8]) -> bool {
        let key = ring::signature::UnparsedPublicKey::new(&ring::signature::ED25519, key.0);
        key.verify(&self.bytes(cluster), signature).is_ok()
    }
}

impl Role {
    /// The name that claims this role in `cluster`.
    pub fn to_name(&self, cluster: ClusterId) -> SanType {
        let uri = URI_PREFIX.to_owned() + &BASE64_URL_SAFE_NO_PAD.encode(encode(&(cluster, self)));
        SanType::URI(uri.try_into().expect("base64 is ASCII"))
    }

    /// The cluster and role that a certificate claims. `None` for a certificate that is not of this kind.
    pub fn of(certificate: &X509Certificate<'_>) -> Option<(ClusterId, Self)> {
        let names = &certificate.subject_alternative_name().ok()??.value.general_names;
        let encoded = names.iter().find_map(|name| match name {
            GeneralName::URI(uri) => uri.strip_prefix(URI_PREFIX),
            _ => None,
        })?;
        postcard::from_bytes(&BASE64_URL_SAFE_NO_PAD.decode(encoded).ok()?).ok()
    }
}
