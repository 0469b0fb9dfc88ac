//! Finds the patterns that match a topic.

use std::collections::{BTreeMap, BTreeSet};

use tidings_protocol::topic::Pattern;

/// Patterns by level, each with the values filed under it. Wildcards are levels like any other,
/// since no topic holds them.
#[derive(Debug)]
pub struct Trie<T> {
    here: BTreeSet<T>,
    below: BTreeMap<Box<str>, Trie<T>>,
}

impl<T> Default for Trie<T> {
    fn default() -> Self {
        Self { here: BTreeSet::new(), below: BTreeMap::new() }
    }
}

impl<T: Copy + Ord> Trie<T> {
    pub fn insert(&mut self, pattern: &Pattern, value: T) {
        let node =
            pattern.levels().fold(self, |node, level| node.below.entry(level.into()).or_default());
        node.here.insert(value);
    }

    pub fn remove(&mut self, pattern: &Pattern, value: T) {
        self.remove_below(&mut pattern.levels(), value);
    }

    fn remove_below(&mut self, levels: &mut dyn Iterator<Item = &str>, value: T) {
        let Some(level) = levels.next() else {
            self.here.remove(&value);
            return;
        };
        let Some(node) = self.below.get_mut(level) else { return };
        node.remove_below(levels, value);
        if node.is_empty() {
            self.below.remove(level);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.here.is_empty() && self.below.is_empty()
    }

    /// Replaces `found` with the values of all matching patterns, each once.
    pub fn find(&self, topic: &str, found: &mut Vec<T>) {
        found.clear();
        self.collect(topic.split('/'), !topic.starts_with('$'), found);
        found.sort_unstable();
        found.dedup();
    }

    fn collect(&self, mut levels: std::str::Split<'_, char>, wildcards: bool, found: &mut Vec<T>) {
        let wildcard = |name| self.below.get(name).filter(|_| wildcards);
        found.extend(wildcard("#").into_iter().flat_map(|rest| &rest.here));
        let Some(level) = levels.next() else { return found.extend(&self.here) };
        for node in [self.below.get(level), wildcard("+")].into_iter().flatten() {
            node.collect(levels.clone(), true, found);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tidings_protocol::Limits;

    use super::*;

    fn found(trie: &Trie<usize>, topic: &str) -> Vec<usize> {
        let mut found = Vec::new();
        trie.find(topic, &mut found);
        found
    }

    fn pattern(text: &str) -> Pattern {
        Pattern::parse(text, &Limits::default()).unwrap()
    }

    #[test]
    fn wildcards_empty_levels_and_dollar_topics_follow_mqtt() {
        let mut trie = Trie::default();
        let patterns = ["#", "+/#", "+/+", "a/#", "a//b", "$SYS/#", "+"];
        patterns.iter().enumerate().for_each(|(n, text)| trie.insert(&pattern(text), n));
        assert_eq!(found(&trie, "a"), [0, 1, 3, 6]);
        assert_eq!(found(&trie, "/"), [0, 1, 2]);
        assert_eq!(found(&trie, "a//b"), [0, 1, 3, 4]);
        assert_eq!(found(&trie, "$SYS/x"), [5]);
        assert_eq!(found(&trie, "b/$SYS"), [0, 1, 2]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_agrees_with_a_naive_matcher_as_patterns_come_and_go(
            texts in prop::collection::vec(r"((a|b|\$s|\+|)/){0,3}(a|b|\$s|\+|#)/?", 1..24),
            topics in prop::collection::vec(r"(a|b|\$s|/)(/(a|b|\$s|)){0,3}", 1..16),
        ) {
            let patterns: Vec<_> = texts.iter().map(|text| pattern(&text.replace("#/", "#"))).collect();
            let mut trie = Trie::default();
            patterns.iter().enumerate().for_each(|(n, pattern)| trie.insert(pattern, n));
            for (first, leaving) in patterns.iter().enumerate() {
                for topic in &topics {
                    let naive = (first..patterns.len()).filter(|&n| patterns[n].matches(topic));
                    prop_assert_eq!(found(&trie, topic), naive.collect::<Vec<_>>(), "{}", topic);
                }
                trie.remove(leaving, first);
            }
            prop_assert!(trie.is_empty());
        }
    }
}
