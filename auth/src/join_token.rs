//! The token that `tidings cluster invite` prints, which is all that a new node needs to join a cluster.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};
use tidings_protocol::format::{Format, FormatError};
use tidings_protocol::{Address, ClusterId, NodePublicKey, digest};

const PREFIX: &str = "tidings-";
const FORMAT: Format = Format { magic: b"", version: 2 };
const FORMAT_1: Format = Format { version: 1, ..FORMAT };

/// An invitation to one node. It pins the keys of some members, so that the node knows that it has found
/// the right cluster before it gives the secret away.
#[derive(Clone, Serialize, Deserialize)]
pub struct JoinToken {
    /// Shows the coordinator that the node was invited.
    pub secret: u128,
    /// The cluster that the token invites to.
    pub cluster: ClusterId,
    /// The address of each of those members, and the digest of its key.
    members: Vec<(Address, u128)>,
}

impl JoinToken {
    /// A token by which a node may ask any of `members` to let it join.
    pub fn new(secret: u128, cluster: ClusterId, members: Vec<(Address, NodePublicKey)>) -> Self {
        let members = members.into_iter().map(|(address, key)| (address, digest(key.0))).collect();
        Self { secret, cluster, members }
    }

    /// The addresses at which the node may ask to join.
    pub fn addresses(&self) -> Vec<Address> {
        self.members.iter().map(|(address, _)| address.clone()).collect()
    }

    /// Whether the node that has this key may be told the secret.
    pub fn pins(&self, key: NodePublicKey) -> bool {
        self.members.iter().any(|&(_, pinned)| pinned == digest(key.0))
    }

    /// Whether `text` is a token of format 1. It admits nobody, but may still stand in the config file of
    /// a node that joined with it.
    pub fn is_of_format_1(text: &str) -> bool {
        bytes_of(text).is_some_and(|bytes| FORMAT_1.open::<()>(&bytes).is_ok())
    }
}

/// The bytes that a token spells. `None` if the text does not begin as a token does.
fn bytes_of(text: &str) -> Option<Vec<u8>> {
    let text: String = text.trim_start_matches('\u{feff}').split_whitespace().collect();
    Some(BASE64_URL_SAFE_NO_PAD.decode(text.strip_prefix(PREFIX)?).unwrap_or_default())
}

impl fmt::Display for JoinToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(FORMAT.seal(self)))
    }
}

impl FromStr for JoinToken {
    type Err = String;

    /// An error does not quote the text, which may be most of a secret.
    fn from_str(text: &str) -> Result<Self, String> {
        let bytes =
            bytes_of(text).ok_or("that is not a token; `tidings cluster invite` gives one")?;
        FORMAT.open(&bytes).map_err(|error| match error {
            FormatError::Damaged => "the token is cut short or mistyped".to_owned(),
            FormatError::UnknownVersion { found, known } => format!(
                "the token has version {found}, and this release takes version {known}; get one from this release's `tidings cluster invite`"
            ),
        })
    }
}
