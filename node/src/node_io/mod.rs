//! The I/O context through which every part of a node sends messages, starts jobs and reads the time.
//! Nothing here performs I/O: outputs wait in queues until the runtime or the simulator polls them.

mod clock;
mod context;
mod crypto_job;
mod disk_queue;
mod meters;

pub use self::context::NodeIo;
pub use self::crypto_job::{CredentialOrder, CryptoJob, CryptoOutcome, SignedCredential};
