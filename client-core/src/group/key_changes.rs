//! [`KeyChanges`]: what a follower of a stage's keys yields.

/// What one or more whole steps have done to a stage's keys.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyChanges {
    /// If true, forget every key first: `changes` then has all that exist.
    pub starts_again: bool,
    /// Each key with its new value, or `None` if it was removed. Apply them in order, since a key may
    /// come more than once.
    pub changes: Vec<(String, Option<Vec<u8>>)>,
}
