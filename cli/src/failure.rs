//! Why a command failed, and the exit status that says so.

use std::fmt::Display;
use std::io;
use std::process::ExitCode;

use tidings_client::Error;
use tidings_node::JoinError;

use crate::terminal::note;

pub type Outcome<T = ()> = Result<T, Failure>;

/// Scripts depend on these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// Whoever read the output has gone.
    Quiet = 0,
    Failed = 1,
    Invalid = 2,
    Unreachable = 3,
    Refused = 4,
    Unknown = 5,
    /// As a shell reports these signals.
    Interrupted = 130,
    Terminated = 143,
}

#[derive(Debug)]
pub struct Failure {
    pub status: Status,
    pub message: String,
}

impl Failure {
    pub fn new(status: Status, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    pub fn failed(message: impl Display) -> Self {
        Self::new(Status::Failed, message)
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(Status::Invalid, message)
    }

    /// Says where it happened.
    pub fn at(self, place: impl Display) -> Self {
        Self::new(self.status, format_args!("{place}: {}", self.message))
    }

    pub fn report(self) -> ExitCode {
        if !matches!(self.status, Status::Quiet | Status::Interrupted | Status::Terminated) {
            note(format_args!("error: {}", self.message));
        }
        ExitCode::from(self.status as u8)
    }
}

/// For a check that is made before connecting. Only the cluster knows its limits, so a refusal is left to it.
pub fn unless_over_limit(checked: Result<(), impl Into<Error>>) -> Outcome {
    match checked.map_err(Into::into) {
        Ok(()) | Err(Error::Refused(_)) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Invalid(_) => Status::Invalid,
            Error::Refused(_) | Error::Denied(_) | Error::Fenced(_) => Status::Refused,
            Error::Unreachable(_) => Status::Unreachable,
            Error::OutcomeUnknown(_) => Status::Unknown,
            _ => Status::Failed,
        };
        Self::new(status, error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        let is_closed_pipe = error.kind() == io::ErrorKind::BrokenPipe;
        Self::new(if is_closed_pipe { Status::Quiet } else { Status::Failed }, error)
    }
}

impl From<tidings_node::runtime::Error> for Failure {
    fn from(error: tidings_node::runtime::Error) -> Self {
        let status = match &error {
            tidings_node::runtime::Error::Join(JoinError::Refused(_)) => Status::Refused,
            tidings_node::runtime::Error::Join(JoinError::Unreachable(_)) => Status::Unreachable,
            _ => Status::Failed,
        };
        Self::new(status, error)
    }
}
