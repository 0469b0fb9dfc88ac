//! What the operator does to history, durable subscriptions, users and the feature level while a scenario runs.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::span::Span;

/// What an [`Action`] does, which also decides what its `target` names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ActionKind {
    /// Removes the history of the target, which is a pattern.
    Purge,
    /// Moves the target, a durable subscription, to the start of history. Its subscriber joins
    /// again.
    SeekToStart,
    /// Moves the target, a durable subscription, past all that is stored. Its subscriber joins
    /// again.
    SeekToNow,
    /// Deletes the target, a durable subscription. Its subscriber then creates it again.
    Delete,
    /// Gives the dead letters of the target, a shared group, back to it.
    Redrive,
    /// Revokes the user of the target, which is a subscriber or a keyed client that signs in as a user.
    Revoke,
    /// Denies the user of the target, a keyed client, the topics that its schedules publish on.
    Deny,
    /// Takes a backup, which after the run is restored onto a new node and replayed.
    Backup,
    /// Raises the cluster's feature level to that of the next release. The cluster must refuse until every
    /// member has had its `upgrade`.
    Finalize,
}

impl ActionKind {
    /// Whether the action's target is a durable subscription.
    pub fn is_on_durable(self) -> bool {
        matches!(self, Self::SeekToStart | Self::SeekToNow | Self::Delete)
    }
}

impl fmt::Display for ActionKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(serde_json::json!(self).as_str().unwrap_or_default())
    }
}

/// An `[[action]]` table. Actions run one at a time in the order written, each until it succeeds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Action {
    /// The earliest time at which the action begins.
    pub at: Span,
    /// What the operator does.
    pub kind: ActionKind,
    /// A pattern, durable subscription, group or client, according to `kind`. Empty if that needs none.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub target: String,
}
