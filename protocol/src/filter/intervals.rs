//! Finds the intervals that hold a point, at a cost that follows how many do.

use std::collections::BTreeMap;

/// An interval tree with no nodes. An interval's *level* is how many low bits its ends do not share,
/// so it straddles the middle of one aligned block of that size. Of a block's intervals, a point in
/// the lower half is in those that start no later, and one in the upper half in those that end no sooner.
#[derive(Debug)]
pub struct Intervals<T> {
    /// By level and one end, each with the other end.
    starts: BTreeMap<(u8, u64), Vec<(u64, T)>>,
    ends: BTreeMap<(u8, u64), Vec<(u64, T)>>,
    /// A bit for each level that is in use.
    levels: u128,
}

impl<T> Default for Intervals<T> {
    fn default() -> Self {
        Self { starts: BTreeMap::new(), ends: BTreeMap::new(), levels: 0 }
    }
}

impl<T: Copy + Ord> Intervals<T> {
    pub fn is_empty(&self) -> bool {
        self.levels == 0
    }

    /// Puts an interval in or takes it out. Both ends belong to it.
    pub fn set(&mut self, (low, high): (u64, u64), value: T, is_present: bool) {
        if low > high {
            return;
        }
        let level = (64 - (low ^ high).leading_zeros()) as u8;
        for (by_end, end, other) in [(&mut self.starts, low, high), (&mut self.ends, high, low)] {
            let sharing = by_end.entry((level, end)).or_default();
            match (sharing.binary_search(&(other, value)), is_present) {
                (Err(place), true) => sharing.insert(place, (other, value)),
                (Ok(place), false) => _ = sharing.remove(place),
                _ => {}
            }
            if sharing.is_empty() {
                by_end.remove(&(level, end));
            }
        }
        let is_used = self.starts.range((level, 0)..=(level, u64::MAX)).next().is_some();
        self.levels = self.levels & !(1 << level) | u128::from(is_used) << level;
    }

    pub fn values(&self) -> impl Iterator<Item = T> {
        self.starts.values().flatten().map(|&(_, value)| value)
    }

    pub fn find(&self, point: u64, found: &mut Vec<T>) {
        let mut levels = self.levels;
        while levels != 0 {
            let level = levels.trailing_zeros() as u8;
            levels &= levels - 1;
            let within = ((1u128 << level) - 1) as u64;
            let holding = match point & within <= within / 2 {
                true => self.starts.range((level, point & !within)..=(level, point)),
                false => self.ends.range((level, point)..=(level, point | within)),
            };
            found.extend(holding.flat_map(|(_, sharing)| sharing).map(|&(_, value)| value));
        }
    }
}
