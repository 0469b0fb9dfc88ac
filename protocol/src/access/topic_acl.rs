//! A topic ACL, which a grant holds for publishing and for subscribing. A broker applies it to each
//! sample of a subscription whose patterns are only partly allowed.

use serde::{Deserialize, Serialize};

use super::{DEAD_LETTER_PREFIX, LATE_PREFIX, ORIGINAL_TOPIC_ATTRIBUTE, REDRIVE_PREFIX};
use crate::decode_attributes;
use crate::topic::Pattern;

/// A set of topics: those that match an allowing pattern and no denying pattern.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TopicAcl {
    allow: Vec<Pattern>,
    /// A denial wins over any allowing pattern.
    deny: Vec<Pattern>,
}

impl TopicAcl {
    pub(super) fn new(allow: Vec<Pattern>, deny: Vec<Pattern>) -> Self {
        Self { allow, deny }
    }

    /// Also allows these patterns. The denials still win.
    pub(super) fn allow_also(&mut self, patterns: &[Pattern]) {
        self.allow.extend_from_slice(patterns);
    }

    /// Also denies this pattern.
    pub(super) fn deny_also(&mut self, pattern: Pattern) {
        self.deny.push(pattern);
    }

    /// The topics that are in both sets.
    pub(super) fn intersection(&self, other: &Self) -> Self {
        let mut allow = Vec::new();
        for ours in &self.allow {
            allow.extend(other.allow.iter().filter_map(|theirs| ours.intersection(theirs)));
        }
        allow.sort();
        allow.dedup();
        Self { allow, deny: [&self.deny[..], &other.deny].concat() }
    }

    /// Whether the topic is in the set.
    pub fn allows_topic(&self, topic: &str) -> bool {
        let any = |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.matches(topic));
        any(&self.allow) && !any(&self.deny)
    }

    /// Whether a sample with this topic and these encoded attributes may be read. A dead letter or a
    /// late input holds another topic's sample, so that original topic must be allowed too.
    pub fn allows_sample(&self, topic: &str, attributes: &[u8]) -> bool {
        let holds_other_topic = topic.starts_with(DEAD_LETTER_PREFIX)
            || topic.starts_with(LATE_PREFIX)
            || topic.starts_with(REDRIVE_PREFIX);
        let allows_original_topic = || {
            let attributes = decode_attributes(attributes).unwrap_or_default();
            attributes
                .text(ORIGINAL_TOPIC_ATTRIBUTE)
                .is_none_or(|original| self.allows_topic(original))
        };
        self.allows_topic(topic) && (!holds_other_topic || allows_original_topic())
    }

    /// Whether every topic of `pattern` is allowed. A single allowing pattern must cover `pattern`, so the
    /// answer is false if only several together do.
    pub fn allows_all(&self, pattern: &Pattern) -> bool {
        self.allow.iter().any(|allowed| allowed.covers(pattern))
            && !self.deny.iter().any(|denied| denied.overlaps(pattern))
    }

    /// Whether some topic of `pattern` may be allowed. Denials are tried one at a time, so the answer is
    /// true if only several together rule out every topic.
    pub fn allows_some(&self, pattern: &Pattern) -> bool {
        let mut shared = self.allow.iter().filter_map(|allowed| allowed.intersection(pattern));
        shared.any(|part| !self.deny.iter().any(|denied| denied.covers(&part)))
    }

    /// Whether the set has any topic.
    pub(super) fn allows_any(&self) -> bool {
        self.allow.iter().any(|pattern| self.allows_some(pattern))
    }

    /// How many patterns a topic may be tried against, from which the CPU cost is estimated.
    pub fn pattern_count(&self) -> usize {
        self.allow.len() + self.deny.len()
    }
}
