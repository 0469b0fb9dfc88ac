//! Internal to Tidings: the certificates, passwords and tokens by which nodes and users prove who they are.
//!
//! This crate makes and verifies signatures. Whether the key behind a signature still counts is for the
//! cluster map and the users to say. Much of the work is slow or draws on the system's randomness, so
//! drivers call it. A core only has a [`NodeKey`] endorse a new member, which is neither.

mod claims;
mod credential;
mod error;
mod issuer;
mod join_token;
mod jwt;
mod names;
mod node_key;
pub mod password;
mod random;
mod role;
mod root;
mod text_file;
mod trust;
mod x509;

pub use credential::Credential;
pub use error::CredentialError;
pub use issuer::{CertificateIssuer, UserKey};
pub use join_token::JoinToken;
pub use jwt::{OutsideIssuer, UserTokens};
pub use names::{ANY_NODE, PEER};
pub use node_key::NodeKey;
pub use random::random;
pub use root::{Root, check_authority, is_operators_root};
pub use text_file::read_text;
pub use trust::{Trust, check_node_certificate, cluster_of, identify_peer_node, parse_roots};
pub use x509::{certificate_digest, first_expiry};
