//! What a running stage reports about itself with its steps.

use serde::{Deserialize, Serialize};

/// What the active copy of a stage tells operators about itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Activity {
    /// The client id of the active copy.
    pub copy: String,
    /// Which of the stage's programs is in use.
    pub path: String,
    /// How many processes run that program.
    pub workers: u32,
}

impl Activity {
    /// A report that `workers` processes of the client `copy` run the program `path`.
    pub fn new(copy: String, path: String, workers: u32) -> Self {
        Self { copy, path, workers }
    }

    /// The `path` of a report that also says how many keys the stage has. A report is stored in the log,
    /// whose format has no other room for that.
    pub fn path_with_keys(path: &str, keys: u64) -> String {
        format!("{path}\n{keys}")
    }

    /// Takes out of `path` the number that [`path_with_keys`](Self::path_with_keys) has put there.
    pub fn take_keys(&mut self) -> Option<u64> {
        let (path, keys) = self.path.rsplit_once('\n')?;
        let keys = keys.parse().ok()?;
        self.path.truncate(path.len());
        Some(keys)
    }
}
