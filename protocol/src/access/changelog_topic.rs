//! The topics of a *changelog*: the retained samples in which a stage's steps store their keys.
//!
//! A changelog's *marker topic* is `$tidings/state/NAME/NUMBER-OWNER`, and each key is one level below
//! that. `NAME` is the group's, `NUMBER` sets the changelog apart from the name's earlier ones, and `OWNER`
//! is a hash of the group's owner. So any broker can tell from a pattern who may read it, without the
//! group's record.

use super::STATE_PREFIX;
use crate::digest;
use crate::topic::Pattern;

/// The hash by which a marker topic names a recorded [owner](super::Ownership::owner).
pub(super) fn owner_tag(owner: &str) -> u64 {
    digest(owner) as u64
}

/// A marker topic, borrowed from a topic or a pattern.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MarkerTopic<'a> {
    /// The whole marker topic.
    pub topic: &'a str,
    /// The name of the durable subscription or group.
    pub group: &'a str,
}

impl<'a> MarkerTopic<'a> {
    /// The most bytes that a marker topic has besides its group's name.
    pub const MAX_OVERHEAD_BYTES: usize = STATE_PREFIX.len() + 1 + 16 + 1 + 16;

    /// The marker topic of a new changelog.
    pub fn format(group: &str, number: u64, owner: &str) -> String {
        format!("{STATE_PREFIX}{group}/{number:x}-{:x}", owner_tag(owner))
    }

    /// Splits a topic of a changelog into its marker topic and the rest, which is empty for the marker
    /// and begins with a slash for a key. `None` for any other topic.
    pub fn split(topic: &'a str) -> Option<(Self, &'a str)> {
        let (group, after_group) = topic.strip_prefix(STATE_PREFIX)?.split_once('/')?;
        let rest = after_group.find('/').map_or("", |slash| &after_group[slash..]);
        Some((Self { topic: &topic[..topic.len() - rest.len()], group }, rest))
    }

    /// The changelog that `patterns` follow, if they are the one pattern that covers just one changelog.
    pub fn followed_by(patterns: &'a [Pattern]) -> Option<Self> {
        let [only] = patterns else { return None };
        let (marker, rest) = Self::split(only.as_str())?;
        (rest == "/#" && !marker.topic.contains('+')).then_some(marker)
    }

    /// Whether the topic names this recorded owner.
    pub(super) fn is_owned_by(&self, owner: &str) -> bool {
        let tag = self.topic.rsplit_once('-').map(|(_, tag)| u64::from_str_radix(tag, 16));
        tag == Some(Ok(owner_tag(owner)))
    }
}
