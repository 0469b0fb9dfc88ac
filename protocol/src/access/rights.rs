//! The lists of topics, channels, durable subscriptions and groups that a user is allowed or
//! denied.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

/// Things that are allowed or denied. In each entry, `{user}` stands for the user's name, and
/// `{claim.NAME}` for a claim in the token of an identity provider's user.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rights {
    /// Patterns of topics to publish on.
    pub publish: BTreeSet<String>,
    /// Patterns of topics to read.
    pub subscribe: BTreeSet<String>,
    /// Channels to read, even with no right to the topics behind them. Channels cannot be denied.
    /// `NAME:PARAM=VALUE,...` allows a channel only with those values.
    pub channels: BTreeSet<String>,
    /// Other users' durable subscriptions and groups to share. They cannot be denied.
    pub names: BTreeSet<String>,
}

impl Rights {
    /// Adds a pattern to publish on.
    #[must_use]
    pub fn publish(mut self, pattern: impl Into<String>) -> Self {
        self.publish.insert(pattern.into());
        self
    }

    /// Adds a pattern to read.
    #[must_use]
    pub fn subscribe(mut self, pattern: impl Into<String>) -> Self {
        self.subscribe.insert(pattern.into());
        self
    }

    /// Adds a channel, such as `orders`. `orders:customer={user}` also fixes its parameter `customer`.
    #[must_use]
    pub fn channel(mut self, name: impl Into<String>) -> Self {
        self.channels.insert(name.into());
        self
    }

    /// Adds a durable subscription or group.
    #[must_use]
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.names.insert(name.into());
        self
    }

    /// Whether no right is named.
    pub fn is_empty(&self) -> bool {
        self.texts().next().is_none()
    }

    /// The four lists, in the order of their fields.
    pub(super) fn lists(&self) -> [&BTreeSet<String>; 4] {
        [&self.publish, &self.subscribe, &self.channels, &self.names]
    }

    pub(super) fn lists_mut(&mut self) -> [&mut BTreeSet<String>; 4] {
        [&mut self.publish, &mut self.subscribe, &mut self.channels, &mut self.names]
    }

    /// The entries of all four lists.
    pub(super) fn texts(&self) -> impl Iterator<Item = &String> {
        self.lists().into_iter().flatten()
    }
}
