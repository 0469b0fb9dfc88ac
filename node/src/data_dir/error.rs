//! The error of everything in this crate that touches real files or sockets.

use std::io;

use std::path::PathBuf;

use tidings_auth::CredentialError;

use crate::cluster::JoinError;

/// Why a node cannot start or go on, or why an offline tool has failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file or directory cannot be used.
    #[error("{}: {problem}", path.display())]
    Path {
        /// The file or directory that the operator should look at.
        path: PathBuf,
        /// What is wrong with it, in words for the operator.
        problem: String,
    },
    /// A socket cannot be bound.
    #[error("cannot listen on {address}: {error}")]
    Listen {
        /// The address that was asked for.
        address: tidings_protocol::Address,
        /// The system's reason.
        error: io::Error,
    },
    /// A certificate or key cannot be loaded or issued.
    #[error(transparent)]
    Credential(#[from] CredentialError),
    /// The cluster did not admit this node.
    #[error(transparent)]
    Join(#[from] JoinError),
}

impl Error {
    /// A function for `map_err` that blames a problem on `path`.
    pub(crate) fn at<E: ToString>(path: impl Into<PathBuf>) -> impl FnOnce(E) -> Self {
        |problem| Self::Path { path: path.into(), problem: problem.to_string() }
    }
}
