//! What a subscription asks for, in parsed form, and whether a sample matches that. Live matching
//! and replay use the same [`Interest`], so they agree on patterns, filters and access rights.
//!
//! A *scope* is a set of patterns with an optional filter, and a subscription has one or more. A *CPU
//! cost* is an estimate of processor time in nanoseconds.

use std::collections::BTreeSet;
use std::sync::Arc;

use tidings_filter::{Filter, FilterInput, TooCostly};
use tidings_protocol::access::{Grant, MarkerTopic, TopicAcl};
use tidings_protocol::format::encode;
use tidings_protocol::planted::Bug;
use tidings_protocol::topic::Pattern;
use tidings_protocol::wire::{Refusal, Scope, Subscribe, home_lane};
use tidings_protocol::{LaneId, Limits, Record};

use super::decoded_batch::DecodedBatch;
use crate::log::keys::keys_of;
use crate::routing::Trie;

/// With more patterns than this, a topic is looked up in a trie and not compared with each.
const MAX_COMPARED_PATTERNS: usize = 8;
/// The CPU cost of comparing a topic with one pattern.
const CPU_COST_PER_PATTERN: usize = 20;

/// The processor time that a reader has spent, in estimated nanoseconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReaderCpuCost {
    /// Spent on decoding samples and comparing topics, as any reader does.
    pub reading: usize,
    /// Spent on the filter and the topic ACL.
    pub filtering: usize,
}

impl ReaderCpuCost {
    pub fn total(self) -> usize {
        self.reading + self.filtering
    }

    /// Whether filtering has cost at least four times what reading has. It must also have cost 2
    /// ms, so that a short measurement decides nothing.
    pub fn is_mostly_filtering(self) -> bool {
        self.filtering >= 2_000_000.max(4 * self.reading)
    }
}

/// What a subscription asks for. Subscriptions that ask for the same share one.
#[derive(Clone, Debug)]
pub struct Interest {
    patterns: Vec<Pattern>,
    /// The same patterns, if they are many.
    trie: Option<Arc<Trie<()>>>,
    /// The encoding of the filter's text and parameters, and the parsed filter.
    filter: Option<(Vec<u8>, Filter)>,
    /// The scope, if it is a channel's. A right to a channel may depend on its values.
    channel: Option<Arc<Scope>>,
    /// What the subscription's user may read, unless that is everything in its patterns.
    acl: Option<Box<TopicAcl>>,
    /// The keys by which blocks of history are skipped.
    bloom_keys: Option<Arc<[u32]>>,
    /// With several scopes, an interest for each. This one then has all their patterns, and no
    /// filter of its own.
    parts: Vec<Interest>,
}

impl Interest {
    /// The interest of all the request's scopes together.
    pub fn parse(request: &Subscribe, limits: &Limits) -> Result<Self, Refusal> {
        if request.extra_scopes.is_empty() {
            return Self::of(&request.scope, limits);
        }
        limits.check_patterns(request.scopes().map(|scope| scope.patterns.len()).sum())?;
        let parts: Vec<_> =
            request.scopes().map(|scope| Self::of(scope, limits)).collect::<Result<_, _>>()?;
        let all = BTreeSet::from_iter(parts.iter().flat_map(|part| &part.patterns));
        let patterns = Vec::from_iter(all.into_iter().cloned());
        Ok(Self {
            bloom_keys: keys_of(&patterns),
            trie: trie_of(&patterns),
            patterns,
            filter: None,
            channel: None,
            acl: None,
            parts,
        })
    }

    pub fn patterns(&self) -> &[Pattern] {
        &self.patterns
    }

    /// If the subscription follows the keys of one stage, the lane of `lane_count` that holds them.
    pub fn changelog_lane(&self, lane_count: usize) -> Option<LaneId> {
        let marker = MarkerTopic::followed_by(&self.patterns)?;
        Some(home_lane(marker.group, lane_count as u8))
    }

    /// The keys that a scan looks up in each block's Bloom filter, to skip blocks with no wanted topic.
    /// `None` if no block can be skipped.
    pub fn bloom_keys(&self) -> Option<Arc<[u32]>> {
        self.bloom_keys.clone()
    }

    /// An interest for each scope, in order.
    pub fn parts(&self) -> &[Self] {
        if self.parts.is_empty() { std::slice::from_ref(self) } else { &self.parts }
    }

    /// The interest of a single scope.
    pub fn of(scope: &Scope, limits: &Limits) -> Result<Self, Refusal> {
        let (patterns, filter) = scope.parse(limits)?;
        let filter = filter.map(|filter| (encode(&(&scope.filter, &scope.params)), filter));
        Ok(Self {
            bloom_keys: keys_of(&patterns),
            trie: trie_of(&patterns),
            patterns,
            filter,
            channel: scope.channel.is_some().then(|| scope.clone().into()),
            acl: None,
            parts: Vec::new(),
        })
    }

    /// The interest for a user with this grant. Live samples and history alike then pass only if
    /// the grant allows them.
    pub fn restricted_to(mut self, grant: &Grant) -> Result<Self, Refusal> {
        if self.parts.is_empty() {
            self.acl =
                grant.subscription_acl(&self.patterns, self.channel.as_deref())?.map(Box::new);
        } else {
            let parts = self.parts.into_iter().map(|part| part.restricted_to(grant));
            self.parts = parts.collect::<Result<_, _>>()?;
        }
        Ok(self)
    }

    /// Whether the user's rights hide some of what the patterns match.
    pub fn is_restricted(&self) -> bool {
        self.parts().iter().any(|part| {
            part.acl
                .as_ref()
                .is_some_and(|acl| !part.patterns.iter().all(|pattern| acl.allows_all(pattern)))
        })
    }

    /// Each pattern, with the filter that goes with it.
    fn patterns_and_filters(&self) -> impl Iterator<Item = (&Pattern, Option<&Filter>)> {
        self.parts().iter().flat_map(|part| {
            part.patterns
                .iter()
                .map(|pattern| (pattern, part.filter.as_ref().map(|(_, filter)| filter)))
        })
    }

    /// Inserts `value` into `trie` under each of the interest's patterns, with that pattern's filter.
    pub fn add_to(&self, trie: &mut Trie<usize>, value: usize) {
        for (pattern, filter) in self.patterns_and_filters() {
            trie.insert(pattern, filter, value);
        }
    }

    /// Undoes `add_to`.
    pub fn remove_from(&self, trie: &mut Trie<usize>, value: usize) {
        for (pattern, filter) in self.patterns_and_filters() {
            trie.remove(pattern, filter, value);
        }
    }

    /// The approximate memory that a subscription with this interest takes.
    pub fn memory_bytes(&self) -> usize {
        let of_pattern =
            |pattern: &Pattern| 100 + 4 * pattern.as_str().len() + 100 * pattern.levels().count();
        let of_part = |part: &Self| {
            part.patterns.iter().map(of_pattern).sum::<usize>()
                + part.filter.as_ref().map_or(0, |(text, _)| 24 * text.len())
        };
        1500 + self.parts().iter().map(of_part).sum::<usize>()
    }

    /// A key that is equal for two interests exactly if their patterns, filters, channels and rights
    /// are.
    pub fn fingerprint(&self) -> Fingerprint {
        encode(&Vec::from_iter(self.parts().iter().map(|part| {
            (&part.patterns, part.filter.as_ref().map(|(text, _)| text), &part.channel, &part.acl)
        })))
    }

    /// The index of the first pattern in `others` that matches some topic which this interest wants and
    /// its user may read. Filters are ignored.
    pub fn first_overlap(&self, others: &[Pattern]) -> Option<usize> {
        let overlaps = |part: &Self, other: &Pattern| match &part.acl {
            Some(acl) => part
                .patterns
                .iter()
                .filter_map(|own| own.intersection(other))
                .any(|shared| acl.allows_some(&shared)),
            None => part.patterns.iter().any(|own| own.overlaps(other)),
        };
        others.iter().position(|other| self.parts().iter().any(|part| overlaps(part, other)))
    }

    /// Whether a sample whose topic matches also passes the topic ACL and the filter. Adds the cost of
    /// finding out to `cpu_cost`. Fails if the filter goes over its budget for one sample.
    pub fn passes(
        &self,
        subject: &FilterInput<'_>,
        cpu_cost: &mut usize,
    ) -> Result<bool, TooCostly> {
        if let Some(acl) = &self.acl {
            *cpu_cost += CPU_COST_PER_PATTERN * acl.pattern_count();
            if !acl.allows_sample(subject.sample.topic, subject.sample.attributes) {
                return Ok(false);
            }
        }
        if self.parts.is_empty() {
            return self
                .filter
                .as_ref()
                .map_or(Ok(true), |(_, filter)| filter.evaluate(subject, cpu_cost));
        }
        for part in &self.parts {
            *cpu_cost += part.topic_cpu_cost();
            if part.matches_topic(subject.topic()) && part.passes(subject, cpu_cost)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A guess, from the interest's size alone, at what [`passes`](Self::passes) costs.
    pub fn estimated_cpu_cost(&self) -> usize {
        let parts = self.parts.iter().map(|part| part.topic_cpu_cost() + part.estimated_cpu_cost());
        self.acl.as_ref().map_or(0, |acl| CPU_COST_PER_PATTERN * acl.pattern_count())
            + self.filter.as_ref().map_or(parts.sum(), |(text, _)| 4 * text.len())
    }

    /// The CPU cost of [`matches_topic`](Self::matches_topic).
    pub fn topic_cpu_cost(&self) -> usize {
        CPU_COST_PER_PATTERN * self.patterns.len().min(MAX_COMPARED_PATTERNS)
    }

    pub fn matches_topic(&self, topic: &str) -> bool {
        match &self.trie {
            Some(trie) => trie.matches(topic),
            None => self.patterns.iter().any(|pattern| pattern.matches(topic)),
        }
    }

    /// Matches a batch from history. Returns the indexes of the wanted samples from `first` on, and the
    /// index at which to go on, since it stops early once the filter has spent `max_cpu_cost`. Samples
    /// for which `exists` is false, such as removed ones, are left out.
    pub fn match_stored(
        &self,
        samples: &DecodedBatch<'_>,
        first: u32,
        exists: impl Fn(&Record<'_>, u32) -> bool,
        max_cpu_cost: usize,
        cpu_cost: &mut ReaderCpuCost,
    ) -> Result<(Vec<u32>, u32), TooCostly> {
        cpu_cost.reading += samples.cpu_cost();
        let stop_at = cpu_cost.filtering + max_cpu_cost;
        let mut topic = "";
        let mut topic_matches = false;
        let mut picked = Vec::new();
        for (&(record, _), index) in samples.records.iter().zip(0..).skip(first as usize) {
            if record.topic != topic {
                cpu_cost.reading += self.topic_cpu_cost();
                topic = record.topic;
                topic_matches = !record.is_withdrawn() && self.matches_topic(topic);
            }
            if topic_matches
                && exists(&record, index)
                && (self.passes(&samples.batch.filter_input(record), &mut cpu_cost.filtering)?
                    || Bug::UnfilteredReplay.is_planted()
                    || self.acl.is_some() && Bug::ReplayIgnoresAcl.is_planted())
            {
                picked.push(index);
            }
            if cpu_cost.filtering >= stop_at {
                return Ok((picked, index + 1));
            }
        }
        Ok((picked, samples.batch.count))
    }
}

/// A trie of the patterns. `None` if they are so few that comparing a topic with each is quicker.
fn trie_of(patterns: &[Pattern]) -> Option<Arc<Trie<()>>> {
    (patterns.len() > MAX_COMPARED_PATTERNS).then(|| Trie::of(patterns).into())
}

/// The result of [`Interest::fingerprint`].
pub type Fingerprint = Vec<u8>;
