//! A node's data directory on a real file system, and the `node.toml` in it. The runtime and the
//! offline tools both build on this.

mod directory;
mod error;
mod format1;
mod identity;
mod listener_config;
mod private_file;

pub use self::directory::{Directory, ROOT_KEY_FILE};
pub use self::error::Error;
pub use self::identity::{Founding, IDENTITY_FILE, Identity};
pub use self::listener_config::{KeyFiles, ListenerConfig, NodeCertificateFiles};
pub use self::private_file::write_private;
