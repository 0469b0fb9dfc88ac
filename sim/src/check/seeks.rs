//! What a seek or a deletion makes of a durable subscription with one subscriber.

use std::time::Duration;

use super::{Evidence, Findings, Rule};
use crate::history::Reading;
use crate::scenario::ActionKind;

/// A move of the name's cursor. Deleting the name is one too, since its subscriber makes it anew.
#[derive(Clone, Copy)]
pub(super) struct Seek {
    /// Otherwise it is a move past all that has been stored.
    pub is_to_start: bool,
    pub began_at: Duration,
    /// `MAX` until it has been confirmed.
    pub ended_at: Duration,
    /// From this time the name holds on to its samples again.
    pub pinned_at: Duration,
}

impl Seek {
    /// `None` unless one has begun.
    pub fn of(evidence: &Evidence<'_>, reading: &Reading) -> Option<Self> {
        let action = evidence.history.action_on_name(reading)?;
        let (began_at, ended_at) = (action.began_at?, action.ended_at.unwrap_or(Duration::MAX));
        if action.plan.kind != ActionKind::Delete {
            let is_to_start = action.plan.kind == ActionKind::SeekToStart;
            return Some(Self { is_to_start, began_at, ended_at, pinned_at: ended_at });
        }
        let lives = reading.lives.values();
        let first_after = lives
            .clone()
            .filter(|life| life.requested_at >= ended_at)
            .find_map(|life| life.confirmed_at);
        let made_at = first_after.or(lives.filter_map(|life| life.confirmed_at).max());
        let pinned_at = ended_at.max(made_at.unwrap_or_default());
        Some(Self { is_to_start: reading.wants.since_start, began_at, ended_at, pinned_at })
    }

    /// Whether it may have undone an acknowledgement by the time of a delivery.
    pub fn may_undo(&self, acknowledged_at: Duration, delivered_at: Duration) -> bool {
        self.is_to_start && acknowledged_at < self.ended_at && self.began_at <= delivered_at
    }

    /// A subscriber that joins after a move past all that was stored gets none of that.
    pub fn check_what_came(
        &self,
        evidence: &Evidence<'_>,
        reading: &Reading,
        findings: &mut Findings,
    ) {
        for (delivery, id) in reading.samples().filter(|_| !self.is_to_start) {
            let is_after = reading.lives[&delivery.life].requested_at >= self.ended_at;
            findings.require(
                !is_after || !evidence.was_acknowledged_by(id, self.began_at),
                Rule::Seek,
                || {
                    format!(
                        "{} got sample {id}, though its cursor had been moved past that",
                        reading.name
                    )
                },
            );
        }
    }
}
