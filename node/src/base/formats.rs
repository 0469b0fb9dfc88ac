//! The versions of the file formats that this crate defines. A node reports them to the coordinator.

use tidings_protocol::format::Format;

/// The format of a whole data directory. To migrate from format 1, a node only rewrites its `node.toml`,
/// before any other write, so that the older release then refuses the directory.
pub const DIRECTORY_FORMAT: u8 = 2;

/// The format of each frame of a backup file.
pub const BACKUP_FORMAT: Format = Format { magic: b"TIDBAK", version: 2 };
