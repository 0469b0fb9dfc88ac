//! What operators set for a whole cluster, besides QoS rules: history policies, purges, channels
//! and users.
//!
//! The coordinator's log is a sequence of [`Setting`] changes, which every node applies in order to
//! its own [`Settings`].

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::access::{UserChange, Users};
use crate::keyed::DEFAULT_DEDUP_WINDOW;
use crate::model::{Refusal, parse_interest};
use crate::topic::Pattern;
use crate::{Channel, FIRST_FEATURE_LEVEL, Limits, Policy, QosRule, Timestamp};

/// One change by an operator. Applying a change twice does no harm.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Setting {
    /// Sets the QoS rule for a pattern. An empty rule removes it.
    Rule(QosRule),
    /// Sets the history policy for a pattern. An empty policy removes it.
    Policy(Policy),
    /// Defines a channel.
    Channel(Channel),
    /// Deletes the channel of that name.
    DeleteChannel(String),
    /// Removes the history of a pattern through a time.
    Purge(String, Timestamp),
    /// Changes the user of that name.
    User(String, UserChange),
    /// Every lane has carried out these purges, so they need no longer be kept. Only nodes send
    /// this.
    PurgesCompleted(Vec<(Pattern, Timestamp)>),
    /// Counts a rehearsal. It stands for a setting of a later release, which no earlier one can read.
    #[cfg(feature = "next-feature-level")]
    Rehearsal,
}

impl Setting {
    /// The feature level that a cluster needs before it may store this change.
    pub fn feature_level(&self) -> u8 {
        match self {
            #[cfg(feature = "next-feature-level")]
            Self::Rehearsal => FIRST_FEATURE_LEVEL + 1,
            _ => FIRST_FEATURE_LEVEL,
        }
    }

    /// Checks a change that a client sent, as far as that can be done without the present settings.
    pub fn validate(&self, limits: &Limits) -> Result<(), Refusal> {
        let check = |pattern| parse_interest(std::slice::from_ref(pattern), None, limits).map(drop);
        match self {
            Self::Rule(QosRule { pattern, .. }) | Self::Purge(pattern, _) => check(pattern),
            Self::Policy(policy) => check(&policy.pattern).and(policy.validate()),
            Self::Channel(channel) => channel.validate(limits),
            Self::DeleteChannel(_) => Ok(()),
            #[cfg(feature = "next-feature-level")]
            Self::Rehearsal => Ok(()),
            Self::PurgesCompleted(_) => {
                Err(Refusal::Invalid("only a node can tell that a purge has been made".into()))
            }
            Self::User(name, change) => change.validate(name, limits),
        }
    }
}

/// The result of all changes so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// The policies that say how long samples are kept, with their parsed patterns, the most specific
    /// first. Their `dedup` is in `dedup_windows` instead.
    pub policies: Vec<(Pattern, Policy)>,
    /// The `dedup` of each policy that sets it, the most specific first.
    #[serde(default)]
    pub dedup_windows: Vec<(Pattern, Duration)>,
    /// For each pattern, the time through which it was last purged. A purge that every lane has
    /// carried out may be missing.
    pub purges: BTreeMap<Pattern, Timestamp>,
    /// The channels by name.
    pub channels: BTreeMap<String, Channel>,
    /// Shared between copies of the settings until a user changes.
    pub users: Arc<Users>,
    /// How many rehearsals there have been. It stands for a field that a later release has added.
    #[cfg(feature = "next-feature-level")]
    #[serde(default)]
    pub rehearsals: u32,
}

impl Settings {
    /// The most policies, and separately the most pending purges. The thread that trims history
    /// looks through them for each sample.
    pub const MAX_PATTERNS: usize = 256;
    /// The most bytes in all channel definitions, which travel in one frame.
    const MAX_CHANNEL_BYTES: usize = 512 << 10;

    /// How long the ids of samples on `topic` are remembered.
    pub fn dedup_window(&self, topic: &str) -> Duration {
        let found = self.dedup_windows.iter().find(|(pattern, _)| pattern.matches(topic));
        found.map_or(DEFAULT_DEDUP_WINDOW, |&(_, window)| window)
    }

    /// Every policy as it was set, the most specific first.
    pub fn whole_policies(&self) -> Vec<Policy> {
        let mut all = BTreeMap::new();
        for (pattern, policy) in &self.policies {
            all.insert((pattern.generality(), pattern), policy.clone());
        }
        for (pattern, window) in &self.dedup_windows {
            let policy = all.entry((pattern.generality(), pattern));
            policy.or_insert_with(|| Policy::new(pattern.as_str())).dedup = Some(*window);
        }
        all.into_values().collect()
    }

    /// Applies a change that has been validated.
    ///
    /// # Panics
    ///
    /// On [`Setting::Rule`], which belongs to [`Rules`](crate::Rules).
    pub fn apply(&mut self, setting: Setting) -> Result<(), Refusal> {
        match setting {
            Setting::Rule(_) => unreachable!("rules are kept apart"),
            Setting::Policy(policy) => self.set_policy(policy),
            Setting::Purge(pattern, through) => self.begin_purge(&pattern, through),
            Setting::PurgesCompleted(purges) => {
                self.forget_purges(purges);
                Ok(())
            }
            Setting::Channel(channel) => self.add_channel(channel),
            #[cfg(feature = "next-feature-level")]
            Setting::Rehearsal => {
                self.rehearsals += 1;
                Ok(())
            }
            Setting::DeleteChannel(name) => self.delete_channel(&name),
            Setting::User(name, change) => Arc::make_mut(&mut self.users).apply(&name, change),
        }
    }

    /// Adds or replaces the policy for its pattern. An empty policy removes the existing policy.
    fn set_policy(&mut self, mut policy: Policy) -> Result<(), Refusal> {
        let pattern = parse_pattern(&policy.pattern)?;
        let existing = self.whole_policies();
        if !existing.iter().any(|old| old.pattern == policy.pattern) {
            if policy.is_empty() {
                return Err(Refusal::Invalid(format!(
                    "there is no policy for {:?}",
                    policy.pattern
                )));
            }
            if existing.len() >= Self::MAX_PATTERNS {
                return Err(Refusal::Refused(format!(
                    "there may be {} policies at most",
                    Self::MAX_PATTERNS
                )));
            }
        }
        set_for_pattern(&mut self.dedup_windows, &pattern, policy.dedup.take());
        set_for_pattern(&mut self.policies, &pattern, Some(policy).filter(Policy::sets_retention));
        Ok(())
    }

    /// Records a purge for the lanes to carry out, in place of the earlier purges that it covers.
    fn begin_purge(&mut self, pattern: &str, through: Timestamp) -> Result<(), Refusal> {
        let pattern = parse_pattern(pattern)?;
        self.purges.retain(|old, time| !(pattern.covers(old) && *time <= through));
        if self.purges.len() >= Self::MAX_PATTERNS {
            return Err(Refusal::Refused(format!(
                "{} purges are under way; try again once they have finished",
                Self::MAX_PATTERNS
            )));
        }
        self.purges.entry(pattern).or_insert(through);
        Ok(())
    }

    /// Forgets completed purges, except where the pattern has since been purged again.
    fn forget_purges(&mut self, completed: Vec<(Pattern, Timestamp)>) {
        for (pattern, through) in completed {
            if self.purges.get(&pattern) == Some(&through) {
                self.purges.remove(&pattern);
            }
        }
    }

    /// Adds a channel. Adding the same definition again succeeds and changes nothing.
    fn add_channel(&mut self, channel: Channel) -> Result<(), Refusal> {
        if let Some(existing) = self.channels.get(&channel.name) {
            if *existing == channel {
                return Ok(());
            }
            return Err(Refusal::Refused(format!(
                "channel {:?} exists, and differs; delete it first",
                channel.name
            )));
        }
        let total_bytes: usize = self.channels.values().chain([&channel]).map(channel_bytes).sum();
        if total_bytes > Self::MAX_CHANNEL_BYTES {
            return Err(Refusal::Refused(
                "the definitions of all channels may take 512 KiB at most".into(),
            ));
        }
        self.channels.insert(channel.name.clone(), channel);
        Ok(())
    }

    fn delete_channel(&mut self, name: &str) -> Result<(), Refusal> {
        match self.channels.remove(name) {
            Some(_) => Ok(()),
            None => Err(Refusal::Invalid(format!("there is no channel {name:?}"))),
        }
    }
}

/// Sets or removes the value of `pattern`, and keeps the most specific patterns first.
fn set_for_pattern<T>(list: &mut Vec<(Pattern, T)>, pattern: &Pattern, value: Option<T>) {
    list.retain(|(old, _)| old != pattern);
    list.extend(value.map(|value| (pattern.clone(), value)));
    list.sort_by_cached_key(|(pattern, _)| (pattern.generality(), pattern.clone()));
}

/// Parses under the highest limits, so that every replica agrees whatever its own settings are.
fn parse_pattern(text: &str) -> Result<Pattern, Refusal> {
    Pattern::parse(text, &Limits::CEILING).map_err(|error| Refusal::Invalid(error.to_string()))
}

/// About how many bytes the channel's definition takes in a frame.
fn channel_bytes(channel: &Channel) -> usize {
    16 + channel.name.len() + channel.pattern.len() + channel.filter.as_ref().map_or(0, String::len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_policy_that_sets_dedup_decides_it_and_nothing_else() {
        let seconds = |count| Some(Duration::from_secs(count));
        let policies = [
            Policy { dedup: seconds(1), ..Policy::new("a/b/c") },
            Policy { last: Some(1), ..Policy::new("a/b/#") },
            Policy { keep: seconds(9), dedup: seconds(2), ..Policy::new("a/#") },
        ];
        let mut settings = Settings::default();
        for policy in policies.iter().rev() {
            settings.apply(Setting::Policy(policy.clone())).unwrap();
        }
        assert_eq!(settings.whole_policies(), policies);
        assert_eq!(
            ["a/b/c", "a/b/d", "x"].map(|topic| settings.dedup_window(topic).as_secs()),
            [1, 2, 600]
        );
        let retaining = settings.policies.iter().find(|(pattern, _)| pattern.matches("a/b/c"));
        assert_eq!(retaining.unwrap().1, policies[1]);
        settings.apply(Setting::Policy(Policy::new("a/b/c"))).unwrap();
        assert_eq!(settings.whole_policies(), policies[1..]);
    }
}
