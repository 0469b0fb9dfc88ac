//! What a subscription counts toward from its request until its removal, confirmed or not: its
//! link's limit, and the interest that this broker announces to its peers.

use std::collections::{BTreeMap, BTreeSet};

use tidings_protocol::wire::{LinkId, Subscribe};

use super::interest::Interest;
use super::key::SubscriptionKey;
use crate::message::InterestItem;
use crate::routing::InterestSummary;

/// The subscription count of each link, and each subscription's share of the interest summary.
#[derive(Debug)]
pub struct SubscriptionCounts {
    counts: BTreeMap<LinkId, usize>,
    /// The links that have closed, and may still have subscriptions to remove.
    closed_links: BTreeSet<LinkId>,
    summary: InterestSummary,
    /// What each subscription has added to `summary`, one item for each pattern. While its scopes
    /// are being changed, the items of the new scopes follow those of the old.
    items: BTreeMap<SubscriptionKey, Vec<InterestItem>>,
}

impl SubscriptionCounts {
    /// `boot` differs each time the node starts, and sets the summary's first version.
    pub fn new(boot: u64) -> Self {
        Self {
            counts: BTreeMap::new(),
            closed_links: BTreeSet::new(),
            summary: InterestSummary::new(boot),
            items: BTreeMap::new(),
        }
    }

    /// How many subscriptions the link has, confirmed or not.
    pub fn count_of(&self, link: LinkId) -> usize {
        self.counts.get(&link).copied().unwrap_or(0)
    }

    /// Counts one more subscription on the link.
    pub fn increment(&mut self, link: LinkId) {
        *self.counts.entry(link).or_default() += 1;
    }

    /// Counts one subscription fewer on the link.
    pub fn decrement(&mut self, link: LinkId) {
        if let Some(count) = self.counts.get_mut(&link) {
            *count -= 1;
        }
    }

    /// Records that the link has closed, so that later turns remove its subscriptions.
    pub fn mark_closed(&mut self, link: LinkId) {
        self.closed_links.insert(link);
    }

    /// A closed link whose subscriptions may still need removing.
    pub fn first_closed(&self) -> Option<LinkId> {
        self.closed_links.first().copied()
    }

    /// Forgets a closed link whose subscriptions have all been removed.
    pub fn forget_link(&mut self, link: LinkId) {
        self.closed_links.remove(&link);
        self.counts.remove(&link);
    }

    pub fn summary(&mut self) -> &mut InterestSummary {
        &mut self.summary
    }

    /// Adds the request's patterns and filters to the summary for peers. `interest` is their parsed
    /// form. Returns the first version of the summary that has them.
    pub fn add_interest(
        &mut self,
        key: SubscriptionKey,
        interest: &Interest,
        request: &Subscribe,
    ) -> u64 {
        let items = self.items.entry(key).or_default();
        for (part, scope) in interest.parts().iter().zip(request.scopes()) {
            items.reserve_exact(part.patterns().len());
            items.extend(self.summary.add(part.patterns(), scope));
        }
        self.summary.next_version()
    }

    /// Once a subscription's change of patterns or filters is confirmed, takes the old ones out of the
    /// summary. Only the items of `newest`, which was added last, stay.
    pub fn remove_older_interest(&mut self, key: SubscriptionKey, newest: &Interest) {
        let items = self.items.entry(key).or_default();
        let newest_count: usize = newest.parts().iter().map(|part| part.patterns().len()).sum();
        self.summary.remove(items.drain(..items.len() - newest_count).collect());
    }

    /// Takes out of the summary all that the subscription added.
    pub fn remove_interest(&mut self, key: SubscriptionKey) {
        if let Some(items) = self.items.remove(&key) {
            self.summary.remove(items);
        }
    }
}
