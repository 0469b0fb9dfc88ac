//! The work with secrets and keys that a node's core leaves to other threads.

use tidings_protocol::Timestamp;
use tidings_protocol::access::{Proof, Secret};
use tidings_protocol::wire::{LinkId, QuestionId, Refusal};

#[derive(Debug)]
pub enum NotaryJob {
    /// `hash` is that of the user whom a password names, if there is one.
    Verify { link: LinkId, secret: Secret, hash: Option<String> },
    /// A certificate for the public key, or with none a token.
    Issue {
        asker: (LinkId, QuestionId),
        proof: Proof,
        public_key: Option<Vec<u8>>,
        time: Timestamp,
    },
}

#[derive(Debug)]
pub enum NotaryDone {
    Verified(LinkId, Result<Proof, Refusal>),
    Issued((LinkId, QuestionId), Result<String, Refusal>),
}

impl NotaryJob {
    pub fn refuse(self, refusal: Refusal) -> NotaryDone {
        match self {
            Self::Verify { link, .. } => NotaryDone::Verified(link, Err(refusal)),
            Self::Issue { asker, .. } => NotaryDone::Issued(asker, Err(refusal)),
        }
    }
}
