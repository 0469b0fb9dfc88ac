//! Who each client is, and what each may do. Clients of every protocol are treated alike.
//!
//! A new connection waits in [`PendingAuthentications`] until its user is known. It then has an entry
//! in [`Credentials`], which holds its grant for as long as it stays connected.

mod credentials;
mod pending;
mod permissions;
mod unrecorded;

pub use self::credentials::{CredentialChange, Credentials, PublishDecision, SignedIn};
pub use self::pending::{AuthenticationResult, PendingAuthentications};
pub use self::permissions::check_permission;
pub use unrecorded::UnrecordedCredentials;
