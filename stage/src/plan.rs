//! What a stage is to do.

use std::ffi::OsString;
use std::time::Duration;

use tidings_client::Client;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Lines,
    Json,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub name: String,
    pub patterns: Vec<String>,
    pub out: String,
    pub protocol: Protocol,
    pub join: bool,
    pub window: Option<usize>,
    /// The program has state of its own, which it is asked for this often.
    pub checkpoint_every: Option<Duration>,
    pub hot: bool,
    pub stall_timeout: Duration,
    pub max_attempts: u32,
    /// Programs with their arguments, the best first.
    pub paths: Vec<Vec<OsString>>,
    pub sla: Option<Duration>,
    pub max_workers: usize,
    /// The longest line that a program may write.
    pub line_bytes: usize,
    /// Of the cluster whose limits and rights outputs must keep to, if there is one.
    pub client: Option<Client>,
    /// Tells the operator.
    pub tell: fn(&str),
}

impl Plan {
    /// Every copy must then see the same sequence.
    pub fn is_stateful(&self) -> bool {
        self.join || self.window.is_some() || self.checkpoint_every.is_some()
    }

    /// Whether the stage would read what it publishes there.
    pub fn reads(&self, topic: &str) -> bool {
        self.patterns.iter().any(|pattern| tidings_client::matches(pattern, topic))
    }

    pub fn dead_topic(&self) -> String {
        format!("$dead/{}", self.name)
    }
}

/// The attribute that says which path made an output.
pub const PATH: &str = "tidings-path";

pub fn path_name(path: usize) -> String {
    if path == 0 { "main".into() } else { format!("fallback-{path}") }
}
