//! The bounded queue in which events wait for the application.
//!
//! Each subscription has one, and so does the publisher. No report of lost samples is ever dropped.

use std::collections::{BTreeMap, VecDeque};
use std::mem::discriminant;

use tidings_protocol::wire::SkipReason;

use super::kinds::Event;

/// Events that wait for the application, oldest first.
///
/// A report of lost samples is merged into a queued report of the same kind, by adding the counts or
/// widening the gap, so no loss goes unreported. When the queue is full, an event of any other kind
/// replaces the oldest of its own kind.
#[derive(Debug, Default)]
pub struct EventQueue {
    queue: VecDeque<Event>,
    skipped_totals: BTreeMap<SkipReason, u64>,
}

impl EventQueue {
    const MAX_EVENTS: usize = 256;

    pub fn push(&mut self, event: Event) {
        if let Event::Skipped { reason, count } = event {
            *self.skipped_totals.entry(reason).or_default() += count;
        }
        for queued in &mut self.queue {
            if try_merge(queued, &event) {
                return;
            }
        }
        let is_same_kind = |queued: &Event| discriminant(queued) == discriminant(&event);
        let is_loss = matches!(event, Event::Skipped { .. } | Event::Gap(_));
        if self.queue.len() >= Self::MAX_EVENTS
            && !is_loss
            && let Some(oldest) = self.queue.iter().position(is_same_kind)
        {
            self.queue.remove(oldest);
        }
        self.queue.push_back(event);
    }

    pub fn pop(&mut self) -> Option<Event> {
        self.queue.pop_front()
    }

    /// True when the caller should stop work that makes events, until the application has taken some.
    pub fn is_half_full(&self) -> bool {
        self.queue.len() >= Self::MAX_EVENTS / 2
    }

    /// Whether a `Gap` event is queued, which the application has therefore not seen yet.
    pub fn has_gap(&self) -> bool {
        self.queue.iter().any(|event| matches!(event, Event::Gap(_)))
    }

    /// Whether the application has yet to see that its member became a standby or the active one.
    pub fn has_role_change(&self) -> bool {
        self.queue.iter().any(|event| matches!(event, Event::Standby | Event::Active { .. }))
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// The counts of all `Skipped` events that were ever pushed, summed by reason.
    pub fn skipped_totals(&self) -> BTreeMap<SkipReason, u64> {
        self.skipped_totals.clone()
    }
}

/// Folds `new` into `queued` if one event can report both. Returns whether it did.
fn try_merge(queued: &mut Event, new: &Event) -> bool {
    match (queued, new) {
        (Event::Skipped { reason, count }, Event::Skipped { reason: new_reason, count: more })
            if reason == new_reason =>
        {
            *count += more;
        }
        (Event::Refused { reason, count }, Event::Refused { reason: new_reason, count: more }) => {
            reason.clone_from(new_reason);
            *count += more;
        }
        (Event::Gap(gap), Event::Gap(new_gap)) if gap.reason == new_gap.reason => {
            gap.from = gap.from.min(new_gap.from);
            gap.to = gap.to.max(new_gap.to);
        }
        (Event::Mismatch(mismatch), Event::Mismatch(new_mismatch)) if mismatch == new_mismatch => {}
        _ => return false,
    }
    true
}
