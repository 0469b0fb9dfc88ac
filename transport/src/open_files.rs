//! The process's limit on accepted TCP connections of every protocol, so that sockets never use up the
//! file descriptors that storage needs.

use std::sync::{Arc, LazyLock};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// How many file descriptors the accepted sockets leave to the node's own storage and links.
const SPARE_FILES: u64 = 512;

static PERMITS: LazyLock<Arc<Semaphore>> =
    LazyLock::new(|| Semaphore::new(max_connections()).into());

/// Raises the process's limit on open files as far as it goes, and returns how many of them sockets may use.
pub fn max_connections() -> usize {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let is_raised = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).is_ok();
    let limit = if is_raised { maximum } else { current };
    let files = limit.unwrap_or(u64::MAX).min(1 << 20);
    files.saturating_sub(SPARE_FILES).max(files / 2) as usize
}

/// A permit for one accepted connection to keep until it closes. `None` at the limit.
pub fn reserve_connection() -> Option<OwnedSemaphorePermit> {
    PERMITS.clone().try_acquire_owned().ok()
}
