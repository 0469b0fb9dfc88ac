//! Finds the filters that may match a sample, without looking at the others.

use std::collections::{BTreeMap, BTreeSet};

use super::budget::Budget;
use super::guard::{self, Route, Term};
use super::intervals::Intervals;
use super::{Filter, Subject};

/// Values, each filed under a filter's equalities and then under one of its ranges.
#[derive(Debug)]
pub struct FilterIndex<T> {
    /// Those with no further guard.
    here: BTreeSet<T>,
    branches: BTreeMap<Term, Branch<T>>,
}

#[derive(Debug)]
struct Branch<T> {
    by_key: BTreeMap<u64, FilterIndex<T>>,
    ranges: Intervals<T>,
}

impl<T> Default for FilterIndex<T> {
    fn default() -> Self {
        Self { here: BTreeSet::new(), branches: BTreeMap::new() }
    }
}

impl<T: Copy + Ord> FilterIndex<T> {
    pub fn is_empty(&self) -> bool {
        self.here.is_empty() && self.branches.is_empty()
    }

    /// Whether it finds the same for every sample.
    pub fn is_constant(&self) -> bool {
        self.branches.is_empty()
    }

    /// Files a value, or takes it out. With no filter, every sample finds it.
    pub fn set(&mut self, filter: Option<&Filter>, value: T, is_present: bool) {
        let routes =
            filter.map_or_else(|| vec![Route::default()], |filter| guard::routes(&filter.0));
        routes.iter().for_each(|route| self.follow(route, 0, value, is_present));
    }

    fn follow(&mut self, route: &Route, depth: usize, value: T, is_present: bool) {
        let (equality, range) = (route.equalities.get(depth), route.range.as_ref());
        let Some(term) = equality.map(|(term, _)| term).or(range.map(|(term, _)| term)) else {
            _ = if is_present { self.here.insert(value) } else { self.here.remove(&value) };
            return;
        };
        let branch = self
            .branches
            .entry(term.clone())
            .or_insert_with(|| Branch { by_key: BTreeMap::new(), ranges: Intervals::default() });
        for &key in equality.into_iter().flat_map(|(_, keys)| keys) {
            let below = branch.by_key.entry(key).or_default();
            below.follow(route, depth + 1, value, is_present);
            if below.is_empty() {
                branch.by_key.remove(&key);
            }
        }
        if let (None, Some(&(_, span))) = (equality, range) {
            branch.ranges.set(span, value, is_present);
        }
        if branch.by_key.is_empty() && branch.ranges.is_empty() {
            self.branches.remove(term);
        }
    }

    /// Adds the value of every filter that matches, some of them twice, and maybe of others.
    pub fn find(&self, subject: &Subject<'_>, found: &mut Vec<T>) {
        found.extend(&self.here);
        for (term, Branch { by_key, ranges }) in &self.branches {
            let budget = Budget::for_payload(subject.record.payload.len());
            let value = term.value(subject, &budget);
            // Its filters must then each find out that they are too costly.
            if budget.has_run_out() {
                return self.find_all(found);
            }
            if !by_key.is_empty()
                && let Some(below) = guard::key(value).and_then(|key| by_key.get(&key))
            {
                below.find(subject, found);
            }
            if !ranges.is_empty()
                && let Some(place) = guard::place(value)
            {
                ranges.find(place, found);
            }
        }
    }

    fn find_all(&self, found: &mut Vec<T>) {
        found.extend(&self.here);
        for Branch { by_key, ranges } in self.branches.values() {
            by_key.values().for_each(|below| below.find_all(found));
            found.extend(ranges.values());
        }
    }
}
