//! The ids of clusters, nodes, lanes, publishers and subscriptions.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use blake2::Digest;
use serde::{Deserialize, Serialize};

/// Defines an id as a newtype over an integer, which `Display` writes with `$format`.
macro_rules! id {
    ($(#[$doc:meta])* $name:ident($inner:ty), $format:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }
    };
}

id!(
    /// A cluster's id, which is drawn at random when the cluster is founded.
    ClusterId(u32), "{:08x}"
);
id!(
    /// A node within its cluster, from 1. It is also the node's id in every Raft group.
    NodeId(u32), "{}"
);
id!(
    /// One of the certificate authorities that a cluster has had.
    AuthorityId(u32), "{:08x}"
);
id!(
    /// A lane within its cluster, from 0.
    LaneId(u8), "{}"
);
id!(
    /// A publisher's id, which a client draws at random or derives from a name, and keeps across
    /// failovers.
    PublisherId(u128), "{:032x}"
);
id!(
    /// A subscription within its connection.
    SubscriptionId(u64), "{}"
);

/// Hashes text with 128-bit BLAKE2b. The hash is cryptographic because users choose names, and must
/// not be able to make their own name collide with another's.
pub fn digest(text: impl AsRef<[u8]>) -> u128 {
    u128::from_le_bytes(blake2::Blake2b128::digest(text).into())
}

impl PublisherId {
    /// The id of a named publisher.
    pub fn named(name: &str) -> Self {
        Self(digest(name))
    }

    /// The home lane of a named publisher, in a cluster of `lanes` lanes. That lane stores all the
    /// publisher's samples, and records which client holds its name.
    pub fn home(self, lanes: u8) -> LaneId {
        LaneId((self.0 % u128::from(lanes)) as u8)
    }
}

impl LaneId {
    /// The lanes of a cluster that has `count` of them.
    pub fn all(count: u8) -> impl ExactSizeIterator<Item = Self> {
        (0..count).map(Self)
    }

    /// The lane's index in a list with one item for each lane.
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// The public half of the Ed25519 key that a node makes for itself, by which the other nodes know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct NodePublicKey(pub [u8; 32]);

impl From<NodePublicKey> for String {
    fn from(key: NodePublicKey) -> Self {
        BASE64_URL_SAFE_NO_PAD.encode(key.0)
    }
}

impl TryFrom<String> for NodePublicKey {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(text).unwrap_or_default();
        bytes.try_into().map(Self).map_err(|_| "a node's key is 32 bytes in base64")
    }
}
