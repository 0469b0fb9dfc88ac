//! Publishing samples, requests and replies, and advertising what will be published.

mod advertise;
mod builder;
mod receipt;
mod reply;
mod write;

pub use advertise::{Advertise, Advertisement};
pub use builder::Publish;
pub use receipt::Receipt;
pub(crate) use write::{DEFAULT_TIMEOUT, queue_write};
