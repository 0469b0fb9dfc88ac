//! Internal to Tidings: QUIC links, the credentials of nodes and users, and the real clock.
//!
//! A [`Network`] carries out the actions of a core and gives it events, and knows nothing of what
//! the bytes mean.

mod clock;
mod credential;
mod endpoint;
mod jwt;
mod link;
mod network;
pub mod password;
mod port;
mod text_file;
mod token;
mod trust;

pub use clock::Clock;
pub use credential::{Authority, Credential, CredentialError, Term, UserKey};
pub use endpoint::tls_for_gateway;
pub use jwt::{OutsideIssuer, Tokens};
pub use network::{Keyring, Network};
pub use text_file::read_text;
pub use token::Token;
pub use trust::Trust;

/// A number from the operating system's generator, for ids and for seeding a core.
pub fn random() -> u128 {
    let bytes = ring::rand::generate(&ring::rand::SystemRandom::new());
    u128::from_le_bytes(bytes.expect("the system has a source of randomness").expose())
}
