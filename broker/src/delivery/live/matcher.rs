//! Matches live samples against all subscriptions at once, and charges each filter for the time
//! that it takes.
//!
//! Filters together may take half of the processor's time, and a little for each sample. When they
//! would take more, the costliest are *parked*: left out of live matching for a while, so that the
//! tail keeps moving for the rest.
//!
//! That allowance is a token bucket, the *CPU budget*. It and CPU costs are in estimated
//! nanoseconds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tidings_filter::TooCostly;
use tidings_protocol::Moment;

use crate::delivery::decoded_batch::DecodedBatch;
use crate::delivery::interest::{Fingerprint, Interest};
use crate::delivery::key::SubscriptionKey;
use crate::routing::Trie;

/// The CPU cost of sending one run to one subscription. With a lower figure, a turn could queue more
/// small runs than a link can write in a turn.
const CPU_COST_PER_RUN: usize = 8000;
/// What filters may spend on each sample and on each of its bytes, however fast samples come.
const BUDGET_PER_SAMPLE: usize = 1000;
const BUDGET_PER_BYTE: usize = 2;
/// A filter is not charged this much of its cost for a sample that it passes, since delivering the
/// sample costs as much in any case.
const BUDGET_PER_MATCH: usize = 64;
/// How long a costly interest is left out of live matching.
const PARKING_TIME: Duration = Duration::from_millis(200);

/// An interest, and the subscriptions that have it. It is matched once for all of them.
#[derive(Debug)]
struct SharedInterest {
    interest: Arc<Interest>,
    /// Sorted.
    subscriptions: Vec<SubscriptionKey>,
    /// The indexes of the wanted samples in the batch that is being matched.
    picked: Result<Vec<u32>, TooCostly>,
    /// What the filter has cost since the budget was last full.
    spent: usize,
    parked_until: Option<Moment>,
}

/// What came of matching one batch.
#[derive(Default)]
pub struct Matched {
    /// The cost of matching the batch and of sending its runs.
    pub cpu_cost: usize,
    /// The subscriptions that have just been parked. They were offered nothing of the batch.
    pub parked: Vec<SubscriptionKey>,
}

/// An index of the distinct interests. Each has a slot, by which the other fields name it.
#[derive(Debug, Default)]
pub struct Matcher {
    slots: Vec<Option<SharedInterest>>,
    vacant_slots: Vec<usize>,
    by_fingerprint: BTreeMap<Fingerprint, usize>,
    /// The interests that are not parked.
    trie: Trie<usize>,
    /// The parked interests, by when each is due back.
    parked: BTreeSet<(Moment, usize)>,
    /// The interests that have spent anything since the budget was last full.
    spenders: Vec<usize>,
    /// The CPU cost that filters may still spend, as of `refilled_at`. Time refills it up to
    /// `max_cpu_budget`.
    cpu_budget: usize,
    max_cpu_budget: usize,
    refilled_at: Moment,
}

/// The filters' budget ran out in the middle of a batch.
struct OutOfBudget {
    /// The sample that was being matched.
    index: u32,
    /// The slots of the interests that may want that sample.
    candidates: Vec<usize>,
}

impl Matcher {
    /// `max_cpu_budget` is the most CPU cost that filters can save up and spend in a burst.
    pub fn new(max_cpu_budget: usize) -> Self {
        Self { cpu_budget: max_cpu_budget, max_cpu_budget, ..Self::default() }
    }

    /// Adds a subscription. Returns the copy of its interest that it shares with others that ask
    /// for the same.
    pub fn insert(&mut self, key: SubscriptionKey, interest: Interest) -> Arc<Interest> {
        let slot = *self.by_fingerprint.entry(interest.fingerprint()).or_insert_with(|| {
            let slot = self.vacant_slots.pop().unwrap_or_else(|| {
                self.slots.push(None);
                self.slots.len() - 1
            });
            interest.add_to(&mut self.trie, slot);

            self.slots[slot] = Some(SharedInterest {
                interest: Arc::new(interest),
                subscriptions: Vec::new(),
                picked: Ok(Vec::new()),
                spent: 0,
                parked_until: None,
            });
            slot
        });
        let shared = self.shared(slot);
        let index = shared.subscriptions.partition_point(|&other| other < key);
        shared.subscriptions.insert(index, key);
        shared.interest.clone()
    }

    /// Removes a subscription, and also its interest if no other subscription shares that.
    pub fn remove(&mut self, key: SubscriptionKey, interest: &Interest) {
        let fingerprint = interest.fingerprint();
        let slot = self.by_fingerprint[&fingerprint];
        let SharedInterest { subscriptions, parked_until, .. } = self.shared(slot);
        subscriptions
            .remove(subscriptions.binary_search(&key).expect("the subscription was inserted"));
        if !subscriptions.is_empty() {
            return;
        }
        match *parked_until {
            Some(until) => _ = self.parked.remove(&(until, slot)),
            None => interest.remove_from(&mut self.trie, slot),
        }
        self.by_fingerprint.remove(&fingerprint);
        self.slots[slot] = None;
        self.vacant_slots.push(slot);
    }

    /// The interest in `slot`, which must be in use.
    fn shared(&mut self, slot: usize) -> &mut SharedInterest {
        self.slots[slot].as_mut().expect("the slot is in use")
    }

    pub fn is_empty(&self) -> bool {
        self.by_fingerprint.is_empty()
    }

    /// Whether the interest, which must have been inserted, is now left out of live matching.
    pub fn is_parked(&self, interest: &Interest) -> bool {
        let shared = || self.slots[self.by_fingerprint[&interest.fingerprint()]].as_ref();
        !self.parked.is_empty() && shared().is_some_and(|shared| shared.parked_until.is_some())
    }

    /// When the next parked interest is due back.
    pub fn deadline(&self) -> Moment {
        self.parked.first().map_or(Moment::NEVER, |&(until, _)| until)
    }

    /// Puts back into live matching up to `max_count` interests whose parking time is over. Returns
    /// their subscriptions.
    pub fn unpark_due(&mut self, now: Moment, max_count: usize) -> Vec<SubscriptionKey> {
        let due = self.parked.iter().take_while(|&&(until, _)| until <= now).take(max_count);
        let mut keys = Vec::new();
        for (until, slot) in Vec::from_iter(due.copied()) {
            self.parked.remove(&(until, slot));
            let shared = self.slots[slot].as_mut().expect("the slot is in use");
            shared.parked_until = None;
            shared.interest.add_to(&mut self.trie, slot);
            keys.extend(&shared.subscriptions);
        }
        keys
    }

    /// Calls `on_match` for each subscription that wants some of the samples, with their indexes, or
    /// with an error if its filter went over the budget for one sample. Parks the costliest interests
    /// whenever the budget runs out.
    pub fn match_batch(
        &mut self,
        samples: &DecodedBatch<'_>,
        now: Moment,
        mut on_match: impl FnMut(SubscriptionKey, Result<&[u32], TooCostly>),
    ) -> Matched {
        self.refill_budget(samples, now);
        let mut matched = Matched { cpu_cost: samples.cpu_cost(), parked: Vec::new() };
        let mut touched = Vec::new();
        let mut first = 0;
        while let Err(OutOfBudget { index, candidates }) =
            self.pick(samples, first, &mut touched, &mut matched.cpu_cost)
        {
            self.park_costliest(candidates, now, &mut matched.parked);
            first = index;
        }
        for slot in touched {
            let shared = self.shared(slot);
            let picked = std::mem::replace(&mut shared.picked, Ok(Vec::new()));
            if shared.parked_until.is_none() {
                matched.cpu_cost += CPU_COST_PER_RUN * shared.subscriptions.len();
                for &key in &shared.subscriptions {
                    on_match(key, picked.as_deref().map_err(|&error| error));
                }
            }
        }
        matched
    }

    /// Refills the budget with half of the time that has passed, and with the batch's own allowance. If
    /// time alone has filled the budget, what each filter has spent is forgotten.
    fn refill_budget(&mut self, samples: &DecodedBatch<'_>, now: Moment) {
        let earned = (now - self.refilled_at).as_nanos() / 2;
        self.refilled_at = now;
        self.cpu_budget =
            (self.cpu_budget as u128 + earned).min(self.max_cpu_budget as u128) as usize;
        if self.cpu_budget == self.max_cpu_budget {
            for slot in self.spenders.drain(..) {
                if let Some(shared) = &mut self.slots[slot] {
                    shared.spent = 0;
                }
            }
        }
        self.cpu_budget +=
            BUDGET_PER_SAMPLE * samples.records.len() + BUDGET_PER_BYTE * samples.batch.body.len();
    }

    /// Matches the samples from index `first` on. Records each wanted index in its interest's `picked`,
    /// and adds that interest's slot to `touched`. Fails when the budget runs out: park some interests,
    /// then call it again from the sample that the error names.
    fn pick(
        &mut self,
        samples: &DecodedBatch<'_>,
        first: u32,
        touched: &mut Vec<usize>,
        cpu_cost: &mut usize,
    ) -> Result<(), OutOfBudget> {
        let mut search = self.trie.search();
        for (&(record, _), index) in samples.records[first as usize..].iter().zip(first..) {
            if !record.is_history() {
                continue;
            }
            let subject = samples.batch.filter_input(record);
            let candidates = search.candidates(record.topic, &subject);
            for &slot in candidates {
                let shared = self.slots[slot].as_mut().expect("the slot is in use");
                let Ok(picked) = &mut shared.picked else { continue };
                if picked.last() == Some(&index) {
                    // This sample was picked before the budget ran out.
                    continue;
                }
                let mut cost = 0;
                let passes = shared.interest.passes(&subject, &mut cost);
                *cpu_cost += 20 + cost;
                if passes != Ok(false) && picked.is_empty() {
                    touched.push(slot);
                }
                match passes {
                    Ok(true) => {
                        picked.push(index);
                        cost = cost.saturating_sub(BUDGET_PER_MATCH);
                    }
                    Ok(false) => {}
                    Err(error) => shared.picked = Err(error),
                }
                if cost == 0 {
                    continue;
                }
                if shared.spent == 0 {
                    self.spenders.push(slot);
                }
                shared.spent += cost;
                if cost > self.cpu_budget {
                    return Err(OutOfBudget { index, candidates: candidates.to_vec() });
                }
                self.cpu_budget -= cost;
            }
        }
        Ok(())
    }

    /// Parks the costliest interests, until they account for three quarters of what filters have
    /// spent and of what the `candidates` are about to spend. Appends their subscriptions to
    /// `parked`.
    fn park_costliest(
        &mut self,
        candidates: Vec<usize>,
        now: Moment,
        parked: &mut Vec<SubscriptionKey>,
    ) {
        let mut costs = BTreeMap::new();
        for slot in candidates {
            costs.insert(slot, self.shared(slot).interest.estimated_cpu_cost());
        }
        for slot in self.spenders.drain(..) {
            if let Some(shared) = &mut self.slots[slot]
                && shared.parked_until.is_none()
            {
                *costs.entry(slot).or_default() += std::mem::take(&mut shared.spent);
            }
        }
        let mut to_shed = (costs.values().sum::<usize>() * 3).div_ceil(4);
        assert!(to_shed > 0, "only a filter uses up the budget");
        let mut ranking = Vec::from_iter(costs.into_iter().map(|(slot, cost)| (cost, slot)));
        ranking.sort_unstable();
        while to_shed > 0
            && let Some((cost, slot)) = ranking.pop()
        {
            to_shed = to_shed.saturating_sub(cost);
            let shared = self.slots[slot].as_mut().expect("the slot is in use");
            shared.interest.remove_from(&mut self.trie, slot);
            shared.parked_until = Some(now + PARKING_TIME);
            self.parked.insert((now + PARKING_TIME, slot));
            parked.extend(&shared.subscriptions);
        }
        self.cpu_budget = self.max_cpu_budget / 2;
    }
}

#[cfg(test)]
mod tests {
    use tidings_protocol::wire::{LinkId, Scope};
    use tidings_protocol::{Batch, Flow, Limits, PublisherId, Record, SubscriptionId};

    use super::*;

    fn key(link: u64) -> SubscriptionKey {
        SubscriptionKey { link: LinkId::Accepted(link), id: SubscriptionId(1) }
    }

    fn subscribe(matcher: &mut Matcher, link: u64, filter: &str) {
        let scope =
            Scope { patterns: vec!["t".into()], filter: Some(filter.into()), ..Scope::default() };
        matcher.insert(key(link), Interest::of(&scope, &Limits::default()).unwrap());
    }

    /// Matches 500 samples, and gives how many each subscription was offered.
    fn match_batch(matcher: &mut Matcher) -> (BTreeMap<SubscriptionKey, usize>, Matched) {
        let mut body = Vec::new();
        for _ in 0..500 {
            Record { topic: "t", payload: br#"{"x": 1, "s": "abc"}"#, ..Record::WITHDRAWN }
                .append_to(&mut body);
        }
        let flow = Flow::new(Default::default(), None, Default::default()).unwrap();
        let origin = Default::default();
        let batch = Batch {
            publisher: PublisherId(1),
            flow,
            sequence: 1,
            count: 500,
            origin,
            body: body.into(),
        };
        let mut offered = BTreeMap::new();
        let matched = matcher.match_batch(&DecodedBatch::of(&batch), Moment(0), |key, picked| {
            offered.insert(key, picked.unwrap().len());
        });
        (offered, matched)
    }

    #[test]
    fn one_costly_filter_is_parked_and_its_neighbour_gets_every_sample() {
        let mut matcher = Matcher::new(2_000_000);
        subscribe(&mut matcher, 1, "x + 1 = 2");
        subscribe(&mut matcher, 2, &["distance_km(x,x,1,1)>=0"; 2200].join(" AND "));
        let (offered, matched) = match_batch(&mut matcher);
        assert_eq!((offered, matched.parked), ([(key(1), 500)].into(), vec![key(2)]));
        assert!(matched.cpu_cost < 4_000_000, "{}", matched.cpu_cost);
        assert_eq!(matcher.unpark_due(Moment(0) + PARKING_TIME, 9), [key(2)]);
    }

    #[test]
    fn a_thousand_small_filters_take_a_bounded_time_and_a_few_are_never_parked() {
        let mut matcher = Matcher::new(2_000_000);
        for link in 0..1000 {
            subscribe(&mut matcher, link, &format!("s LIKE '%{link}%'"));
            if link == 9 {
                assert_eq!(match_batch(&mut matcher).1.parked, []);
            }
        }
        let (_, matched) = match_batch(&mut matcher);
        assert!(matched.parked.len() > 900 && matched.cpu_cost < 8_000_000, "{}", matched.cpu_cost);
    }
}
