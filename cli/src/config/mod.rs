//! A node's settings from flags and its TOML file, and the parsers of flag values.

mod authority;
mod keys;
mod listeners;
mod logging;
mod node;
pub mod values;

pub use authority::{read_pem, read_root};
pub use node::{MAX_LANES, NodeConfig, check_dialable};
pub use tidings_node::runtime::{DEFAULT_LANES, DEFAULT_PORT};
