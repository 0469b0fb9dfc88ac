//! What a client's broker works out about a batch of keyed writes, before the batch goes to its leader.

use std::time::Duration;

use tidings_protocol::keyed::{DEFAULT_DEDUP_WINDOW, Write, validate_write};
use tidings_protocol::{Limits, Settings};

/// The result of checking the writes of one batch.
pub struct CheckedWrites {
    /// Why the whole batch is refused. The library and the gateways check each write before they send it.
    pub(crate) refusal: Option<String>,
    /// Whether any write sets the retained value of a topic that is no key.
    pub(crate) is_retained: bool,
    /// As in [`RoutedPublish`](crate::message::RoutedPublish).
    pub(crate) dedup_windows: Vec<Duration>,
}

impl CheckedWrites {
    /// Checks `writes` against `limits`, and looks up how long their ids are to be remembered. The client's
    /// broker does that, because it has caught up with the `settings` since the client signed in.
    pub fn of(writes: &[Write<'_>], limits: &Limits, settings: &Settings) -> Self {
        let refusal = writes.iter().find_map(|write| validate_write(write, limits).err());
        let mut dedup_windows = Vec::new();
        for (index, write) in writes.iter().enumerate().filter(|(_, write)| !write.ids.is_empty()) {
            let window = settings.dedup_window(&write.policy_topic());
            if window != DEFAULT_DEDUP_WINDOW {
                dedup_windows.resize(index, DEFAULT_DEDUP_WINDOW);
                dedup_windows.push(window);
            }
        }
        Self {
            refusal: refusal.map(|refusal| refusal.into_reason()),
            is_retained: writes.iter().any(Write::has_retained_sample),
            dedup_windows,
        }
    }
}
