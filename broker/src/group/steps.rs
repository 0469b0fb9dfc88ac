//! Turns a holder's step into the change and the batches of one entry.

use tidings_protocol::access::{Grant, MarkerTopic};
use tidings_protocol::planted::Bug;
use tidings_protocol::wire::{GroupKind, Step};
use tidings_protocol::{Batch, PublisherId, Stamp};

use super::context::GroupContext;
use super::redrive::stage_publisher;
use crate::log::{ConsumerGroup, GroupChange};

/// A step that has come from the group's holder, and is not yet proposed.
#[derive(Debug)]
pub struct WaitingStep {
    step: Box<Step>,
    /// The publisher of the outputs.
    publisher: PublisherId,
    /// The owner that a new changelog would name.
    owner: String,
}

impl WaitingStep {
    /// A step of the group `name`, from a holder that has this `grant`.
    pub fn new(step: Box<Step>, name: &str, group: &ConsumerGroup, grant: &Grant) -> Self {
        // A group from format 1 records only its owner's user name. If the holder is that owner, the
        // changelog names the holder's full identity instead.
        let ownership = grant.ownership();
        let is_owner = ownership.owns(&group.owner, group.last_used);
        let owner = if is_owner { ownership.owner() } else { group.owner.clone() };
        Self { step, publisher: grant.own_publisher_id(stage_publisher(name)), owner }
    }

    /// Whether `other` is a later step, by its fencing number and serial.
    pub fn is_older_than(&self, other: &Step) -> bool {
        (self.step.fence, self.step.serial) < (other.fence, other.serial)
    }

    /// Whether the step can be decided on. Outputs are stamped above their inputs, so a stamp that no lane
    /// has reached would move this lane's time. A step with such a stamp waits.
    pub fn is_ready(&self, context: &GroupContext<'_>) -> bool {
        let is_credible = |past: Stamp| {
            past.time() <= context.time.max(context.lanes[past.lane().index()].head())
        };
        self.step.cursor.causal_past.is_none_or(is_credible)
    }

    /// What to propose for the group `name`. `None` unless the step is new and under the present fencing
    /// number.
    pub fn into_change(
        self,
        name: &str,
        group: &ConsumerGroup,
        context: &GroupContext<'_>,
    ) -> Option<(GroupChange, Vec<Batch>)> {
        let Self { step, publisher, owner } = self;
        let is_new = step.serial > group.saved_serial || Bug::RepeatedStep.is_planted();
        let is_shared = matches!(group.spec.kind, GroupKind::Shared(_));
        if step.fence != group.fence || !is_new || group.is_expired || is_shared {
            return None;
        }
        let mut batches = step.batches(publisher, group.step_state.outputs + 1);
        if step.keys.count() > 0 {
            // The fencing number makes a new changelog's topic unique: a reset, an expiry or a deletion
            // ends the changelog, and the next holder has a higher number.
            let marker_topic = match context.changelog(name) {
                Some(changelog) => changelog.marker_topic.clone(),
                None => MarkerTopic::format(name, group.fence, &owner),
            };
            batches.push(step.keys.to_batch(&marker_topic, group.fence, step.origin));
        }
        let Step { serial, cursor, state, activity, .. } = *step;
        Some((GroupChange::Step { serial, cursor, state, activity }, batches))
    }
}
