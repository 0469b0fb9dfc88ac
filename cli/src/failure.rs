//! Why a command failed, and the exit status that says so. Every command returns an [`Outcome`].

use std::fmt::Display;
use std::io;
use std::process::ExitCode;

use tidings_client::Error;
use tidings_node::{JoinError, runtime};

use crate::output::note;

/// The result of a command, or of a step of one.
pub type Outcome<T = ()> = Result<T, Failure>;

/// The exit status of a command that did not run to its end. Scripts depend on these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The reader of the output has closed its pipe, which is no error.
    Quiet = 0,
    /// Any failure that no other status covers.
    Failed = 1,
    /// The flags or the input are wrong.
    Invalid = 2,
    /// The cluster did not respond, or a timeout ran out.
    Unreachable = 3,
    /// The cluster refused the request, denied it, or fenced the client, or a condition or id conflicts.
    Refused = 4,
    /// A sample may or may not have been stored.
    Unknown = 5,
    /// SIGINT, with the number that a shell would report.
    Interrupted = 130,
    /// SIGTERM, likewise.
    Terminated = 143,
}

/// An error as the user sees it.
#[derive(Debug)]
pub struct Failure {
    pub status: Status,
    pub message: String,
}

impl Failure {
    pub fn new(status: Status, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    /// A failure with exit status 1, for anything that no other status covers.
    pub fn failed(message: impl Display) -> Self {
        Self::new(Status::Failed, message)
    }

    /// A failure with exit status 2, for wrong flags or input.
    pub fn invalid(message: impl Display) -> Self {
        Self::new(Status::Invalid, message)
    }

    /// Puts where the failure happened, such as a file's name, in front of the message.
    pub fn at(self, place: impl Display) -> Self {
        Self::new(self.status, format_args!("{place}: {}", self.message))
    }

    /// Prints the message, unless the status says all there is to say, and returns the exit code.
    pub fn report(self) -> ExitCode {
        if !matches!(self.status, Status::Quiet | Status::Interrupted | Status::Terminated) {
            note(format_args!("error: {}", self.message));
        }
        ExitCode::from(self.status as u8)
    }
}

/// Passes on the error of a check that is made before connecting, unless it is only that a limit is
/// exceeded. Only the cluster knows its limits, so that refusal is left to the cluster.
pub fn unless_over_limit(checked: Result<(), impl Into<Error>>) -> Outcome {
    match checked.map_err(Into::into) {
        Ok(()) | Err(Error::Refused(_)) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

impl Status {
    fn of_client_error(error: &Error) -> Self {
        match error {
            Error::Invalid(_) => Self::Invalid,
            Error::Refused(_) | Error::Denied(_) | Error::Fenced(_) | Error::Conflict(_) => {
                Self::Refused
            }
            Error::Unreachable(_) => Self::Unreachable,
            Error::OutcomeUnknown(_) => Self::Unknown,
            _ => Self::Failed,
        }
    }

    /// A broken pipe means that the output's reader has left, as `head` does, so the command ends quietly.
    fn of_io_error(error: &io::Error) -> Self {
        if error.kind() == io::ErrorKind::BrokenPipe { Self::Quiet } else { Self::Failed }
    }

    fn of_node_error(error: &runtime::Error) -> Self {
        match error {
            runtime::Error::Join(JoinError::Refused(_)) => Self::Refused,
            runtime::Error::Join(JoinError::Unreachable(_)) => Self::Unreachable,
            _ => Self::Failed,
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::new(Status::of_client_error(&error), error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::new(Status::of_io_error(&error), error)
    }
}

impl From<runtime::Error> for Failure {
    fn from(error: runtime::Error) -> Self {
        Self::new(Status::of_node_error(&error), error)
    }
}

/// An error of `tidings-bench` gets the status that its cause would have had by itself. The library prints
/// nothing, so its broken pipe is a socket's and no reason to end quietly.
impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        let status = if let Some(cause) = error.downcast_ref() {
            Status::of_client_error(cause)
        } else if let Some(cause) = error.downcast_ref() {
            Status::of_node_error(cause)
        } else if error.is::<tidings_bench::InvalidInput>() {
            Status::Invalid
        } else {
            Status::Failed
        };
        Self::new(status, tidings_bench::error_message(&error))
    }
}
