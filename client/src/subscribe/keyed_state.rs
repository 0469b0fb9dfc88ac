//! [`KeyedState`]: loading and following the keys that a stage's steps store.

use std::sync::Arc;

use tidings_client_core::{KeyChanges, KeyFollower};

use crate::Error;
use crate::driver::Handle;

/// Loads the keys that a durable subscription or standby group has [stored](crate::Step::set_key),
/// and then follows their changes. The application keeps the keys, and applies what
/// [`next`](Self::next) yields. They are then always exactly those of some stored step.
///
/// A standby that follows the keys can take over without loading them. A holder knows its own changes,
/// so it may drop this once it [is current](Self::is_current), and ask for another if it is put on
/// standby again.
///
/// ```no_run
/// # use std::collections::BTreeMap;
/// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
/// let orders = client.subscribe("orders/#").durable("totals").await?;
/// let mut stored = orders.keyed_state()?;
/// let mut totals = BTreeMap::new();
/// while !stored.is_current() {
///     let update = stored.next().await?;
///     if update.starts_again {
///         totals.clear();
///     }
///     for (key, value) in update.changes {
///         match value {
///             Some(value) => totals.insert(key, value),
///             None => totals.remove(&key),
///         };
///     }
/// }
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct KeyedState {
    handle: Arc<Handle>,
    follower: KeyFollower,
}

impl KeyedState {
    pub(super) fn new(handle: Arc<Handle>, follower: KeyFollower) -> Self {
        Self { handle, follower }
    }

    /// Waits for the changes of one or more whole steps. It is safe to cancel.
    ///
    /// The first call gives all the keys, which may be none. So does a later one, if the follower has
    /// fallen more than `history.grace` behind. Fails once the subscription has ended or been dropped.
    pub async fn next(&mut self) -> Result<KeyChanges, Error> {
        let Self { handle, follower } = self;
        handle.wait_unless_closed(|core| follower.next(core, handle.now())).await?
    }

    /// Whether [`next`](Self::next) has yielded all the keys once, so that only changes are left to follow.
    pub fn is_loaded(&self) -> bool {
        self.follower.is_loaded()
    }

    /// Whether the member is the holder, and [`next`](Self::next) has yielded every step that earlier
    /// holders stored. The keys then belong with [`Subscription::state`](crate::Subscription::state) and
    /// with the samples that follow [`Event::Active`](crate::Event::Active).
    ///
    /// While a holder is not current, `next` has something to yield without any new step.
    pub fn is_current(&self) -> bool {
        self.handle.with_core(|core| self.follower.is_current(core))
    }
}

impl Drop for KeyedState {
    fn drop(&mut self) {
        self.handle.with_core(|core| self.follower.close(core));
    }
}
