//! Which subscriptions want which samples.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tidings_protocol::access::{Grant, Screen};
use tidings_protocol::filter::{Filter, Subject, TooCostly};
use tidings_protocol::format::encode;
use tidings_protocol::planted::Bug;
use tidings_protocol::topic::Pattern;
use tidings_protocol::wire::{Refusal, Scope, Subscribe};
use tidings_protocol::{Batch, Limits, Record};

use super::Key;
use crate::history::keys::keys_of;
use crate::trie::Trie;

/// In nanoseconds. Were it less, a turn could make more small runs than their link writes in one.
const EFFORT_PER_RUN: usize = 8000;

/// What a subscription asks for. Subscriptions that ask for the same share one.
#[derive(Clone, Debug)]
pub struct Interest {
    pub patterns: Vec<Pattern>,
    /// With the encoding of its text and parameters.
    filter: Option<(Vec<u8>, Filter)>,
    channel: Option<String>,
    /// What its user may read, unless that is all of its patterns.
    screen: Option<Box<Screen>>,
    /// By which blocks of history are skipped.
    pub keys: Option<Arc<[u32]>>,
    /// If it has several scopes, each of them. It then has all their patterns, and no filter of its own.
    parts: Vec<Interest>,
}

impl Interest {
    pub fn parse(request: &Subscribe, limits: &Limits) -> Result<Self, Refusal> {
        if request.also.is_empty() {
            return Self::of(&request.scope, limits);
        }
        limits.check_patterns(request.scopes().map(|scope| scope.patterns.len()).sum())?;
        let parts: Vec<_> =
            request.scopes().map(|scope| Self::of(scope, limits)).collect::<Result<_, _>>()?;
        let all = BTreeSet::from_iter(parts.iter().flat_map(|part| &part.patterns));
        let patterns = Vec::from_iter(all.into_iter().cloned());
        Ok(Self {
            keys: keys_of(&patterns),
            patterns,
            filter: None,
            channel: None,
            screen: None,
            parts,
        })
    }

    /// One for each scope, in order.
    pub fn parts(&self) -> &[Self] {
        if self.parts.is_empty() { std::slice::from_ref(self) } else { &self.parts }
    }

    fn of(scope: &Scope, limits: &Limits) -> Result<Self, Refusal> {
        let (patterns, filter) = scope.parse(limits)?;
        let filter = filter.map(|filter| (encode(&(&scope.filter, &scope.params)), filter));
        Ok(Self {
            keys: keys_of(&patterns),
            patterns,
            filter,
            channel: scope.channel.clone(),
            screen: None,
            parts: Vec::new(),
        })
    }

    /// The same, for a user with this grant. Live samples and history alike then pass only what it allows.
    pub fn under(mut self, grant: &Grant) -> Result<Self, Refusal> {
        match self.parts.is_empty() {
            true => {
                self.screen = grant.screen(&self.patterns, self.channel.as_deref())?.map(Box::new)
            }
            false => {
                self.parts = self
                    .parts
                    .into_iter()
                    .map(|part| part.under(grant))
                    .collect::<Result<_, _>>()?
            }
        }
        Ok(self)
    }

    pub fn is_restricted(&self) -> bool {
        self.parts().iter().any(|part| {
            part.screen
                .as_ref()
                .is_some_and(|screen| !part.patterns.iter().all(|pattern| screen.has_all(pattern)))
        })
    }

    /// Each pattern, with the filter that goes with it.
    fn terms(&self) -> impl Iterator<Item = (&Pattern, Option<&Filter>)> {
        self.parts().iter().flat_map(|part| {
            part.patterns
                .iter()
                .map(|pattern| (pattern, part.filter.as_ref().map(|(_, filter)| filter)))
        })
    }

    pub fn name(&self) -> Name {
        encode(&Vec::from_iter(self.parts().iter().map(|part| {
            (
                &part.patterns,
                part.filter.as_ref().map(|(text, _)| text),
                &part.channel,
                &part.screen,
            )
        })))
    }

    /// The first of these patterns that shares a topic, which its user may read, with one of its own.
    pub fn first_overlap(&self, others: &[Pattern]) -> Option<usize> {
        let meets = |part: &Self, other: &Pattern| match &part.screen {
            Some(screen) => part
                .patterns
                .iter()
                .filter_map(|own| own.intersection(other))
                .any(|shared| screen.has_some(&shared)),
            None => part.patterns.iter().any(|own| own.overlaps(other)),
        };
        others.iter().position(|other| self.parts().iter().any(|part| meets(part, other)))
    }

    fn passes(&self, subject: &Subject<'_>) -> Result<bool, TooCostly> {
        if self.screen.as_ref().is_some_and(|screen| !screen.passes(subject.record())) {
            return Ok(false);
        }
        if self.parts.is_empty() {
            return self.filter.as_ref().map_or(Ok(true), |(_, filter)| filter.matches(subject));
        }
        let matching = self.parts.iter().filter(|part| part.matches_topic(subject.topic()));
        matching
            .map(|part| part.passes(subject))
            .find(|passes| *passes != Ok(false))
            .unwrap_or(Ok(false))
    }

    /// About how many nanoseconds it takes to test one sample.
    fn effort(&self) -> usize {
        let parts = self.parts.iter().map(|part| 20 * part.patterns.len() + part.effort());
        20 + self.screen.as_ref().map_or(0, |screen| 20 * screen.size())
            + self.filter.as_ref().map_or(parts.sum(), |(text, _)| 4 * text.len())
    }

    pub fn matches_topic(&self, topic: &str) -> bool {
        self.patterns.iter().any(|pattern| pattern.matches(topic))
    }

    /// The places of the wanted samples among those that `exist`, for a reader of history. It adds
    /// to `effort`.
    pub fn pick(
        &self,
        samples: &Samples<'_>,
        exists: impl Fn(&Record<'_>, u32) -> bool,
        effort: &mut usize,
    ) -> Result<Vec<u32>, TooCostly> {
        *effort += samples.effort() + samples.records.len() * self.effort();
        let (mut topic, mut topic_matches) = ("", false);
        let mut picked = Vec::new();
        for (&(record, _), place) in samples.records.iter().zip(0..) {
            if record.topic != topic {
                *effort += 20 * self.patterns.len();
                topic = record.topic;
                topic_matches = !record.is_withdrawn() && self.matches_topic(topic);
            }
            let passes = || self.passes(&Subject::new(samples.batch, record));
            if topic_matches
                && exists(&record, place)
                && (passes()?
                    || Bug::UnfilteredReplay.is_planted()
                    || self.screen.is_some() && Bug::UnscreenedReplay.is_planted())
            {
                picked.push(place);
            }
        }
        Ok(picked)
    }
}

type Name = Vec<u8>;

/// A batch with its records decoded once, for all who look at it.
pub struct Samples<'a> {
    pub batch: &'a Batch,
    /// Each with the bytes that encode it.
    pub records: Vec<(Record<'a>, &'a [u8])>,
    pub can_expire: bool,
}

impl<'a> Samples<'a> {
    pub fn of(batch: &'a Batch) -> Self {
        let mut records = Vec::with_capacity(batch.count as usize);
        records.extend(batch.records());
        let can_expire = records.iter().any(|(record, _)| record.expires_after_us.is_some());
        Self { batch, records, can_expire }
    }

    /// About how many nanoseconds it takes to read them, as JSON at worst.
    fn effort(&self) -> usize {
        500 + 4 * self.batch.body.len()
    }
}

#[derive(Debug)]
struct Audience {
    interest: Arc<Interest>,
    members: Vec<Key>,
    /// The places picked from the batch being matched.
    picked: Result<Vec<u32>, TooCostly>,
}

/// Matches live samples against all subscriptions at once.
#[derive(Debug, Default)]
pub struct Matcher {
    /// Both hold places in `audiences`.
    trie: Trie<usize>,
    by_name: BTreeMap<Name, usize>,
    audiences: Vec<Option<Audience>>,
    vacant: Vec<usize>,
}

impl Matcher {
    pub fn insert(&mut self, key: Key, interest: Interest) -> Arc<Interest> {
        let slot = *self.by_name.entry(interest.name()).or_insert_with(|| {
            let slot = self.vacant.pop().unwrap_or_else(|| {
                self.audiences.push(None);
                self.audiences.len() - 1
            });
            interest.terms().for_each(|(pattern, filter)| self.trie.insert(pattern, filter, slot));
            let (interest, members, picked) = (Arc::new(interest), Vec::new(), Ok(Vec::new()));
            self.audiences[slot] = Some(Audience { interest, members, picked });
            slot
        });
        let audience = self.audience(slot);
        audience.members.insert(audience.members.partition_point(|&other| other < key), key);
        audience.interest.clone()
    }

    pub fn remove(&mut self, key: Key, interest: &Interest) {
        let name = interest.name();
        let slot = self.by_name[&name];
        let members = &mut self.audience(slot).members;
        members.remove(members.binary_search(&key).expect("the subscription was inserted"));
        if members.is_empty() {
            interest.terms().for_each(|(pattern, filter)| self.trie.remove(pattern, filter, slot));
            self.by_name.remove(&name);
            self.audiences[slot] = None;
            self.vacant.push(slot);
        }
    }

    fn audience(&mut self, slot: usize) -> &mut Audience {
        self.audiences[slot].as_mut().expect("the slot is in use")
    }

    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    /// Calls `each` for every subscription that wants some of the samples, with their places.
    /// Returns about how many nanoseconds that took.
    pub fn route(
        &mut self,
        samples: &Samples<'_>,
        mut each: impl FnMut(Key, Result<&[u32], TooCostly>),
    ) -> usize {
        let (mut search, mut touched) = (self.trie.search(), Vec::new());
        let mut effort = samples.effort();
        for (&(record, _), place) in samples.records.iter().zip(0..) {
            if !record.is_history() {
                continue;
            }
            let subject = Subject::new(samples.batch, record);
            for &slot in search.candidates(record.topic, &subject) {
                let audience = self.audiences[slot].as_mut().expect("the slot is in use");
                let Ok(picked) = &mut audience.picked else { continue };
                effort += audience.interest.effort();
                let passes = audience.interest.passes(&subject);
                touched.extend((passes != Ok(false) && picked.is_empty()).then_some(slot));
                match passes {
                    Ok(passes) => picked.extend(passes.then_some(place)),
                    Err(error) => audience.picked = Err(error),
                }
            }
        }
        for slot in touched {
            let audience = self.audience(slot);
            let picked = std::mem::replace(&mut audience.picked, Ok(Vec::new()));
            effort += EFFORT_PER_RUN * audience.members.len();
            audience
                .members
                .iter()
                .for_each(|&key| each(key, picked.as_deref().map_err(|&error| error)));
        }
        effort
    }
}
