//! Tells a restart of the process from a restart of its host, which may have been a loss of power.
//!
//! The data directory's `boot-id` file holds the id of the host's boot in which the node last knew every leader.

use std::fs;
use std::path::{Path, PathBuf};

/// Linux draws a new one at each boot. On a system without it, every start counts as one after a loss of power.
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// A boot of the host that the data directory does not know yet.
pub struct NewBoot {
    file: PathBuf,
    id: Option<Vec<u8>>,
}

impl NewBoot {
    /// `None` if the host has been running since the directory last noted its boot.
    pub fn detect(directory: &Path) -> Option<Self> {
        let (file, id) = (directory.join("boot-id"), fs::read(BOOT_ID).ok());
        (id.is_none() || fs::read(&file).ok() != id).then_some(Self { file, id })
    }

    /// The file needs no sync, since one that is lost or torn counts as a new boot.
    pub fn note(self) {
        if let Some(Err(error)) = self.id.map(|id| fs::write(&self.file, id)) {
            tracing::warn!("{} cannot be written: {error}", self.file.display());
        }
    }
}
