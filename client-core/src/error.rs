//! The error type of every client request, and the errors that several crates build alike.

use std::fmt;

use tidings_protocol::keyed::split_key_topic;
use tidings_protocol::topic::TopicError;
use tidings_protocol::wire::Refusal;
use tidings_protocol::{LimitError, QosError, Stamp};

/// Why a request failed.
///
/// After a publish, every error but [`OutcomeUnknown`](Self::OutcomeUnknown) means that the sample
/// was not stored and never will be.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A topic, pattern, filter, cursor, payload or context is not valid.
    #[error("{0}")]
    Invalid(String),
    /// The request is past a limit, or asks for QoS that cannot be honoured.
    #[error("{0}")]
    Refused(String),
    /// The credential is wrong, expired or revoked, or its user has no such right.
    #[error("{0}")]
    Denied(String),
    /// No broker could do it in the time allowed, or the client has been closed.
    #[error("{0}")]
    Unreachable(String),
    /// The sample was sent, and no answer came. It may be stored, now or later.
    #[error("the sample was sent, but its fate is unknown: {0}")]
    OutcomeUnknown(String),
    /// The durable subscription or group has a newer holder, or has been changed or deleted.
    #[error("{0}")]
    Fenced(String),
    /// The broker could not carry on, as when its history is unreadable.
    #[error("{0}")]
    Failed(String),
    /// Nothing was stored, because a condition does not hold or an id was used for other content.
    #[error("{0}")]
    Conflict(Conflict),
}

/// What a write conflicts with.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Conflict {
    /// A condition does not hold.
    Condition {
        /// The topic of the condition, which for a key is `$kv/BUCKET/KEY`.
        topic: String,
        /// The key's revision, or the stamp of the topic's last conditional write. `None` if there is none.
        current: Option<Stamp>,
    },
    /// The id was used before, with other content.
    Id {
        /// The stamp of what was stored under the id.
        first: Stamp,
    },
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (topic, current) = match self {
            Self::Condition { topic, current } => (topic, current),
            Self::Id { first } => {
                return write!(
                    f,
                    "the id was used at {first} for other content; give new content a new id"
                );
            }
        };
        f.write_str("the condition does not hold: ")?;
        match (split_key_topic(topic), current) {
            (Some((bucket, key)), Some(revision)) => write!(
                f,
                "the key {key:?} of the bucket {bucket:?} has the revision {revision}; read it again, and decide from its present value"
            ),
            (Some((bucket, key)), None) => write!(
                f,
                "the key {key:?} of the bucket {bucket:?} is absent, so it has no revision; put it if absent to create it"
            ),
            (None, Some(stamp)) => write!(
                f,
                "the last conditional write on {topic:?} has the stamp {stamp}; read up to it, and retry with that stamp"
            ),
            (None, None) => write!(
                f,
                "{topic:?} has had no conditional write; give none as the last stamp to make the first"
            ),
        }
    }
}

/// The error for a `topic` that failed validation. One that is past a limit is refused, and any
/// other is invalid.
pub fn bad_topic(topic: &str, error: TopicError) -> Error {
    match error {
        TopicError::Limit(limit) => limit.into(),
        _ => Error::Invalid(format!("bad topic {topic:?}: {error}")),
    }
}

/// The error for a control response of a kind that does not fit its request.
pub fn unexpected_response() -> Error {
    Error::Failed("the broker answered another question".into())
}

/// The error for a call that was made, or was still waiting, when the client was closed.
pub fn client_closed() -> Error {
    Error::Unreachable("the client has been closed".into())
}

/// A request that is past one of the cluster's limits is [`Error::Refused`].
impl From<LimitError> for Error {
    fn from(error: LimitError) -> Self {
        Self::Refused(error.to_string())
    }
}

impl From<QosError> for Error {
    fn from(error: QosError) -> Self {
        Self::Refused(error.to_string())
    }
}

/// A broker's refusal becomes the error of the same name.
impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid(problem) => Self::Invalid(problem),
            Refusal::Refused(problem) => Self::Refused(problem),
            Refusal::Denied(problem) => Self::Denied(problem),
            Refusal::Failed(problem) => Self::Failed(problem),
            Refusal::Fenced(problem) => Self::Fenced(problem),
        }
    }
}
