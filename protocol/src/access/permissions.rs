//! Rights with their placeholders filled in, as a grant holds them for its user and for its token.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::channel_right::ChannelRight;
use super::placeholders::PlaceholderValues;
use super::{EVENTS_TOPIC, Rights, TopicAcl};
use crate::model::Scope;
use crate::topic::Pattern;

/// What some lists of allowed and denied rights come to, for one credential.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Permissions {
    pub(super) publish: TopicAcl,
    pub(super) subscribe: TopicAcl,
    channels: Vec<ChannelRight>,
    /// The durable subscriptions and groups of other owners that may be shared.
    names: BTreeSet<String>,
}

impl Permissions {
    pub(super) fn new(allow: &[&Rights], deny: &[&Rights], values: PlaceholderValues<'_>) -> Self {
        type List = fn(&Rights) -> &BTreeSet<String>;
        let allowed = |list: List| allow.iter().flat_map(move |rights| list(rights));
        // A value that is filled in holds no character that is special in a pattern, so these stay valid.
        let acl = |list: List| {
            let allowed = allowed(list).filter_map(|text| values.in_levels(text));
            let denied =
                deny.iter().flat_map(|rights| list(rights)).map(|text| values.in_denial(text));
            TopicAcl::new(
                allowed.map(Pattern::new_unchecked).collect(),
                denied.map(Pattern::new_unchecked).collect(),
            )
        };
        let mut subscribe = acl(|rights| &rights.subscribe);
        subscribe.allow_also(&[Pattern::new_unchecked(EVENTS_TOPIC.into())]);
        let channels = allowed(|rights| &rights.channels);
        Self {
            publish: acl(|rights| &rights.publish),
            subscribe,
            channels: channels.filter_map(|text| ChannelRight::fill_in(text, values)).collect(),
            names: allowed(|rights| &rights.names)
                .filter_map(|text| values.in_levels(text))
                .collect(),
        }
    }

    /// What a subscription to `patterns` may read. A right to the channel of `scope` opens those patterns.
    pub(super) fn readable(&self, patterns: &[Pattern], scope: Option<&Scope>) -> TopicAcl {
        let mut acl = self.subscribe.clone();
        if scope.is_some_and(|scope| self.channels.iter().any(|right| right.allows(scope))) {
            acl.allow_also(patterns);
        }
        acl
    }

    /// Whether the durable subscription or group `name` may be shared. The group of an MQTT shared
    /// subscription is named `SHARE@PATTERN`, and a right to `SHARE` alone is enough.
    pub(super) fn shares(&self, name: &str) -> bool {
        self.names.contains(name)
            || name.split_once('@').is_some_and(|(share, _)| self.names.contains(share))
    }
}
