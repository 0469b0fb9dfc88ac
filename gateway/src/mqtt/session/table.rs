//! An MQTT session's subscriptions, and how they match each sample that the session's readings deliver.
//!
//! `subscription_change` edits the table and `outbound` matches against it. The table is saved in the
//! session's home lane, so the order of fields and variants here is a format.
//!
//! Subscriptions that are not shared are called live, and all use one reading. A backfill is a temporary
//! reading of retained values or history. A scope is a set of patterns with a content filter or channel.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use rmqtt_codec::types::QoS;
use serde::{Deserialize, Serialize};
use tidings_client_core::Delivered;
use tidings_filter::Filter;
use tidings_protocol::access::Grant;
use tidings_protocol::format::encode;
use tidings_protocol::topic::Pattern;
use tidings_protocol::wire::{Refusal, Scope};
use tidings_protocol::{Batch, Limits, PublisherId, Record, Retention, Timestamp};

use super::writes::is_own_publisher;
use crate::mqtt::packet::{MqttError, ReasonCode};

/// About the CPU time of matching a topic against one pattern.
const NANOSECONDS_PER_PATTERN: usize = 20;

/// Where a subscription's samples come from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Source {
    /// The session's live reading, for samples stamped `after` a time in each lane. They wait while the
    /// backfill with `backfill_id` is running. That id is 0 if the subscription never had a backfill.
    Live { after: Vec<Timestamp>, backfill_id: u64 },
    /// A reading of the subscription's own, which is a member of this consumer group.
    Shared { group: String, reading_id: u64 },
}

/// One MQTT subscription.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Subscription {
    /// The topic filter as the client wrote it, with any `$share/` or `$channel/` prefix.
    pub topic_filter: Box<str>,
    pub qos: QoS,
    pub no_local: bool,
    pub retain_as_published: bool,
    /// The Subscription Identifier.
    pub id: Option<NonZeroU32>,
    /// Whether messages carry their stamp in a user property.
    pub shows_stamps: bool,
    /// One pattern and any content filter. A channel has been resolved to these.
    pub scope: Scope,
    pub source: Source,
    /// The parsed form of `scope`, which [`compile`](Self::compile) sets.
    #[serde(skip)]
    pub compiled: Option<(Pattern, Option<Box<Filter>>)>,
}

impl Subscription {
    /// Parses the pattern and the content filter. Until then the subscription cannot be matched.
    pub fn compile(&mut self, limits: &Limits) -> Result<(), Refusal> {
        let (mut patterns, filter) = self.scope.parse(limits)?;
        self.compiled = patterns.pop().map(|pattern| (pattern, filter.map(Box::new)));
        Ok(())
    }

    /// Checks that the user may read the subscription's topics or channel.
    pub fn authorize(&self, grant: &Grant) -> Result<(), Refusal> {
        grant.check_scope(&self.scope, !self.is_live())
    }

    fn is_live(&self) -> bool {
        matches!(self.source, Source::Live { .. })
    }

    fn matches_topic(&self, topic: &str) -> bool {
        self.compiled.as_ref().is_some_and(|(pattern, _)| pattern.matches(topic))
    }

    fn content_filter(&self) -> Option<&Filter> {
        self.compiled.as_ref()?.1.as_deref()
    }

    /// The size that counts against the limit on a client's patterns.
    fn text_bytes(&self) -> usize {
        self.topic_filter.len() + self.scope.filter.as_ref().map_or(0, String::len)
    }
}

/// Whether a topic filter matches only the topic that it spells.
fn is_exact_topic(topic_filter: &str) -> bool {
    !topic_filter.starts_with('$') && !topic_filter.contains(['+', '#'])
}

/// The table's order. Topic filters that are exact topics sort last, so that a sample's topic can be found
/// among them by binary search.
fn sort_key(topic_filter: &str) -> (bool, &str) {
    (is_exact_topic(topic_filter), topic_filter)
}

/// A subscription that was removed because its user may no longer have it.
#[derive(Debug)]
pub struct Denied {
    pub topic_filter: Box<str>,
    pub reason: String,
}

/// Which of a session's readings delivered a sample.
#[derive(Clone, Copy, Debug)]
pub enum Route {
    Live,
    Backfill {
        id: u64,
        is_retained: bool,
    },
    /// The reading of a shared subscription, by its id.
    Shared(u64),
}

/// How a sample is sent: once, at the highest QoS of the subscriptions that match, with all their ids.
#[derive(Debug)]
pub struct SendOptions {
    pub qos: QoS,
    pub retain: bool,
    pub subscription_ids: Vec<NonZeroU32>,
    pub shows_stamp: bool,
    /// Whether a matching subscription's backfill must end before the sample is sent.
    pub waits_for_backfill: bool,
}

impl Default for SendOptions {
    fn default() -> Self {
        Self {
            qos: QoS::AtMostOnce,
            retain: false,
            subscription_ids: Vec::new(),
            shows_stamp: false,
            waits_for_backfill: false,
        }
    }
}

impl SendOptions {
    /// Merges in what one more matching subscription asks for. `was_published_retained` is the publisher's
    /// RETAIN flag, which is passed on only under Retain As Published.
    fn add(&mut self, subscription: &Subscription, was_published_retained: bool) {
        self.qos = self.qos.max(subscription.qos);
        self.retain |= was_published_retained && subscription.retain_as_published;
        if let Some(id) = subscription.id
            && !self.subscription_ids.contains(&id)
        {
            self.subscription_ids.push(id);
        }
        self.shows_stamp |= subscription.shows_stamps;
    }
}

/// A session's subscriptions, ordered by `sort_key`. The limit on patterns bounds them.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct SubscriptionTable(Vec<Subscription>);

impl SubscriptionTable {
    pub fn iter(&self) -> impl Iterator<Item = &Subscription> {
        self.0.iter()
    }

    /// The caller must not change a topic filter, since the table is sorted by them.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Subscription> {
        self.0.iter_mut()
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Removes and returns the subscriptions that `grant` does not allow.
    pub fn remove_denied(&mut self, grant: &Grant) -> Vec<Denied> {
        let mut denied = Vec::new();
        self.0.retain(|subscription| {
            let Err(refusal) = subscription.authorize(grant) else { return true };
            let topic_filter = subscription.topic_filter.clone();
            denied.push(Denied { topic_filter, reason: refusal.into_reason() });
            false
        });
        denied
    }

    /// The index of the subscription with this topic filter, or else the index at which to insert it.
    fn search(&self, topic_filter: &str) -> Result<usize, usize> {
        self.0.binary_search_by_key(&sort_key(topic_filter), |other| sort_key(&other.topic_filter))
    }

    pub fn get(&self, topic_filter: &str) -> Option<&Subscription> {
        Some(&self.0[self.search(topic_filter).ok()?])
    }

    pub fn remove(&mut self, topic_filter: &str) -> Option<Subscription> {
        Some(self.0.remove(self.search(topic_filter).ok()?))
    }

    /// Adds a subscription, or replaces the one with the same topic filter. Fails if the table would
    /// then be over a limit.
    pub fn insert(&mut self, new: Subscription, limits: &Limits) -> Result<(), MqttError> {
        let others = self.0.iter().filter(|other| other.topic_filter != new.topic_filter);
        limits.check_patterns(others.clone().count() + 1)?;
        limits.check_pattern_bytes(others.chain([&new]).map(Subscription::text_bytes).sum())?;
        match self.search(&new.topic_filter) {
            Ok(index) => self.0[index] = new,
            Err(index) => {
                self.0.reserve_exact(1);
                self.0.insert(index, new);
            }
        }
        Ok(())
    }

    /// Whether some subscription has the backfill or shared reading with this id.
    pub fn uses_reading(&self, id: u64) -> bool {
        self.0.iter().any(|subscription| match subscription.source {
            Source::Live { backfill_id, .. } => backfill_id == id,
            Source::Shared { reading_id, .. } => reading_id == id,
        })
    }

    /// The patterns of the subscriptions that are not shared.
    pub fn live_patterns(&self) -> Vec<String> {
        let live = self.0.iter().filter(|subscription| subscription.is_live());
        live.flat_map(|subscription| subscription.scope.patterns.clone()).collect()
    }

    /// The scopes of the backfill with the id `only_backfill`, or with `None` those of the live reading.
    /// Subscriptions with the same content filter and channel are merged into one scope.
    pub fn scopes(&self, only_backfill: Option<u64>) -> Vec<Scope> {
        let mut scopes = BTreeMap::new();
        for Subscription { scope, source, .. } in &self.0 {
            if let Source::Live { backfill_id, .. } = source
                && only_backfill.is_none_or(|id| id == *backfill_id)
            {
                let key = encode(&(&scope.filter, &scope.params, &scope.channel));
                let merged = scopes
                    .entry(key)
                    .or_insert_with(|| Scope { patterns: Vec::new(), ..scope.clone() });
                merged.patterns.extend(scope.patterns.clone());
            }
        }
        scopes.into_values().collect()
    }

    /// How many subscriptions are not exact topics, and so must each be tried on every sample.
    fn pattern_count(&self) -> usize {
        self.0.partition_point(|subscription| !is_exact_topic(&subscription.topic_filter))
    }

    /// The subscriptions whose topic filters match `topic`.
    fn matching<'a>(&'a self, topic: &'a str) -> impl Iterator<Item = &'a Subscription> {
        let (patterns, exact_topics) = self.0.split_at(self.pattern_count());
        let found = exact_topics.binary_search_by_key(&topic, |exact| &exact.topic_filter);
        let exact = found.ok().map(|index| &exact_topics[index]);
        patterns.iter().filter(move |subscription| subscription.matches_topic(topic)).chain(exact)
    }

    /// How to send an event of the gateway's own on `topic`. `None` if no subscription wants it.
    pub fn match_event(&self, topic: &str) -> Option<SendOptions> {
        let mut options: Option<SendOptions> = None;
        for subscription in self.matching(topic).filter(|subscription| subscription.is_live()) {
            options.get_or_insert_default().add(subscription, false);
        }
        options
    }

    /// How to send a sample that came by `route`. `None` if no subscription wants it.
    ///
    /// `is_running` says whether the backfill with some id has yet to end. The estimated CPU time of
    /// matching is added to `cost_ns`.
    pub fn match_sample(
        &self,
        sample: &Delivered,
        record: Record<'_>,
        route: Route,
        own_publisher: PublisherId,
        is_running: impl Fn(u64) -> bool,
        cost_ns: &mut usize,
    ) -> Result<Option<SendOptions>, MqttError> {
        // Content filters read a sample's metadata from its batch.
        let batch = Batch {
            publisher: sample.publisher,
            flow: sample.offered,
            sequence: sample.sequence,
            count: 1,
            origin: sample.origin,
            body: Default::default(),
        };
        let subject = batch.filter_input(record);
        *cost_ns += NANOSECONDS_PER_PATTERN * self.pattern_count();
        let mut options: Option<SendOptions> = None;
        for subscription in self.matching(record.topic) {
            if subscription.no_local && is_own_publisher(own_publisher, sample.publisher) {
                continue;
            }
            let mut waits_for_backfill = false;
            let is_on_route = match (route, &subscription.source) {
                (Route::Live, Source::Live { after, backfill_id }) => {
                    waits_for_backfill = is_running(*backfill_id);
                    sample.stamp.is_none_or(|stamp| stamp.time() > after[stamp.lane().index()])
                }
                (Route::Backfill { id, .. }, Source::Live { backfill_id, .. }) => {
                    id == *backfill_id && sample.stamp.is_some()
                }
                (Route::Shared(id), Source::Shared { reading_id, .. }) => id == *reading_id,
                _ => false,
            };
            if !is_on_route {
                continue;
            }
            if let Some(filter) = subscription.content_filter() {
                let passes = filter.evaluate(&subject, cost_ns);
                if !passes.map_err(|error| ReasonCode::QuotaExceeded.because(error))? {
                    continue;
                }
            }
            let options = options.get_or_insert_default();
            options.add(subscription, record.retention != Retention::None);
            options.retain |= matches!(route, Route::Backfill { is_retained: true, .. });
            options.waits_for_backfill |= waits_for_backfill;
        }
        Ok(options)
    }
}
