//! The work with secrets and keys that a node leaves to the runtime's crypto pool, a pair of worker
//! threads, because it is too slow for the node's own thread.

use tidings_protocol::access::{Rights, Secret, VerifiedCredential};
use tidings_protocol::wire::{LinkId, Refusal};
use tidings_protocol::{Authorities, Setting, Timestamp};

use crate::base::Requester;

/// One job for the crypto pool. Each is answered by one [`CryptoOutcome`].
#[derive(Debug)]
pub enum CryptoJob {
    /// Checks the password or token of the client on `link`.
    Verify {
        link: LinkId,
        secret: Secret,
        /// The stored hash of the user that a password names. `None` for a token, or if that user
        /// has no password.
        password_hash: Option<String>,
    },
    /// Signs a certificate or a token.
    Issue { requester: Requester, order: Box<CredentialOrder> },
}

/// What a new certificate or token is to prove.
#[derive(Debug)]
pub struct CredentialOrder {
    pub user: String,
    pub serial: u64,
    /// By the members' wall clocks, as is `expires`.
    pub issued_at: Timestamp,
    pub expires: Timestamp,
    /// The key to certify, in DER. With `None`, a token is signed.
    pub public_key: Option<Vec<u8>>,
    /// For a scoped token, the most that it allows.
    pub rights: Option<Box<Rights>>,
    /// Whether the credential works only once the coordinator has recorded it.
    pub is_recorded: bool,
    /// The newest of these signs a certificate.
    pub authorities: Authorities,
}

/// A certificate or token that has been signed.
#[derive(Debug)]
pub struct SignedCredential {
    pub text: String,
    /// The change that records the credential, if it needs one.
    pub record: Option<Box<Setting>>,
}

/// The result of a [`CryptoJob`].
#[derive(Debug)]
pub enum CryptoOutcome {
    /// What the secret of the client on this link proves.
    Verified(LinkId, Result<VerifiedCredential, Refusal>),
    /// The new certificate or token.
    Issued(Requester, Result<SignedCredential, Refusal>),
}

impl CryptoJob {
    /// Turns a job that cannot be run into an outcome that gives its client `refusal`.
    pub fn refuse(self, refusal: Refusal) -> CryptoOutcome {
        match self {
            Self::Verify { link, .. } => CryptoOutcome::Verified(link, Err(refusal)),
            Self::Issue { requester, .. } => CryptoOutcome::Issued(requester, Err(refusal)),
        }
    }
}
