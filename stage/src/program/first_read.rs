//! Tells when a new process has read its first request, so that a processing cap does not count the
//! time that the program takes to start.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Watches the pipe to a process's input. That pipe stays open while this lives.
pub struct FirstRead {
    pipe: OwnedFd,
    is_written: Arc<AtomicBool>,
}

impl FirstRead {
    /// Whoever writes to `pipe` must set `is_written` after the first write.
    pub fn watch(pipe: &impl AsFd, is_written: Arc<AtomicBool>) -> io::Result<Self> {
        Ok(Self { pipe: pipe.as_fd().try_clone_to_owned()?, is_written })
    }

    /// Whether the process has taken all that was written to it. Where the system cannot tell, it is
    /// taken to have.
    pub fn has_happened(&self) -> bool {
        self.is_written.load(Ordering::Relaxed)
            && rustix::io::ioctl_fionread(&self.pipe).unwrap_or(0) == 0
    }
}
