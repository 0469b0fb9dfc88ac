//! [`Follower`]: a partition's stored keys in memory, for a copy that may come to hold it.

use tidings_client::{Error, KeyedState, Subscription};

use crate::keyed::Keys;

/// Other tasks run after this many changes, so that a large load delays no heartbeat.
const CHANGES_PER_TURN: usize = 2048;

pub struct Follower {
    stored: KeyedState,
    keys: Keys,
    /// What is left to apply of the last update.
    unapplied: std::vec::IntoIter<(String, Option<Vec<u8>>)>,
    is_loaded: bool,
}

impl Follower {
    pub fn new(inputs: &Subscription) -> Result<Self, Error> {
        Ok(Self {
            stored: inputs.keyed_state()?,
            keys: Keys::default(),
            unapplied: Vec::new().into_iter(),
            is_loaded: false,
        })
    }

    /// Waits for the next update, and applies it. It is safe to cancel.
    pub async fn follow(&mut self) -> Result<(), Error> {
        if self.is_whole() {
            let update = self.stored.next().await?;
            if update.starts_again {
                self.keys = Keys::default();
                self.is_loaded = false;
            }
            self.unapplied = update.changes.into_iter();
        }
        loop {
            for (name, value) in self.unapplied.by_ref().take(CHANGES_PER_TURN) {
                self.keys.apply(&name, value.map(Into::into))?;
            }
            if self.is_whole() {
                self.is_loaded = true;
                return Ok(());
            }
            tokio::task::yield_now().await;
        }
    }

    fn is_whole(&self) -> bool {
        self.unapplied.len() == 0
    }

    /// Whether only changes are left to follow.
    pub fn is_loaded(&self) -> bool {
        self.is_loaded
    }

    /// Whether this copy is the holder, and has the keys of the last step before its own.
    pub fn is_current(&self) -> bool {
        self.is_loaded && self.is_whole() && self.stored.is_current()
    }

    /// The keys of some recent step, for a hot standby's engine.
    pub fn copy_keys(&mut self) -> Result<Keys, Error> {
        for (name, value) in self.unapplied.by_ref() {
            self.keys.apply(&name, value.map(Into::into))?;
        }
        Ok(self.keys.clone())
    }

    pub fn into_keys(self) -> Keys {
        self.keys
    }
}
