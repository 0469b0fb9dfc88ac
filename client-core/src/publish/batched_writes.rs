//! What a batch of keyed writes must remember of each write until its outcomes come.
//!
//! A withdrawn write leaves the batch's body, since no write can stand in for it. The tickets of the
//! other writes keep their indexes, so the lane's outcomes are spread out to match.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use tidings_protocol::keyed::{Action, MAX_WRITES_PER_BATCH, Write, WriteOutcome, stamp_of_action};
use tidings_protocol::{LaneId, Moment, Stamp};

use super::draft::whole_microseconds;

/// The size of one write. Both numbers are 0 once the write has been withdrawn.
#[derive(Clone, Copy, Debug, Default)]
struct WriteSize {
    bytes: usize,
    actions: u32,
}

/// The writes of one batch, in the order of their tickets. There are at most [`MAX_WRITES_PER_BATCH`].
#[derive(Debug)]
pub struct BatchedWrites {
    /// The cluster's number of lanes.
    lanes: u8,
    sizes: Vec<WriteSize>,
}

impl BatchedWrites {
    pub fn new(lanes: u8) -> Self {
        Self { lanes, sizes: Vec::new() }
    }

    /// Records a write that was appended to the body, and returns the index for its ticket.
    pub fn push(&mut self, bytes: usize, actions: u32) -> u32 {
        self.sizes.push(WriteSize { bytes, actions });
        self.sizes.len() as u32 - 1
    }

    pub fn is_full(&self) -> bool {
        self.sizes.len() >= MAX_WRITES_PER_BATCH as usize
    }

    /// Forgets a write, and returns where it is in the body. That is empty if it was withdrawn before.
    pub fn withdraw(&mut self, index: u32) -> Range<usize> {
        let start = self.sizes[..index as usize].iter().map(|size| size.bytes).sum();
        start..start + std::mem::take(&mut self.sizes[index as usize]).bytes
    }

    /// One outcome for each ticket, given one for each write that was sent.
    pub fn spread(&self, outcomes: Arc<[WriteOutcome]>) -> Arc<[WriteOutcome]> {
        if outcomes.len() == self.sizes.len() {
            return outcomes;
        }
        let mut sent = outcomes.iter().cloned();
        let outcome_of = |size: &WriteSize| {
            let outcome = if size.actions > 0 { sent.next() } else { None };
            outcome.unwrap_or_else(|| WriteOutcome::Refused("the write was withdrawn".into()))
        };
        self.sizes.iter().map(outcome_of).collect()
    }

    /// The highest stamp that the outcomes reveal. They must have been [spread](Self::spread).
    pub fn highest_stamp(&self, outcomes: &[WriteOutcome], lane: LaneId) -> Option<Stamp> {
        let stamp_of = |(outcome, size): (&WriteOutcome, &WriteSize)| match *outcome {
            WriteOutcome::Stored(first) | WriteOutcome::Duplicate(first) => {
                Some(stamp_of_action(first, size.actions - 1, lane, self.lanes))
            }
            WriteOutcome::Scheduled { time, .. }
            | WriteOutcome::IdReused(time)
            | WriteOutcome::ConditionFailed { current: Some(time), .. } => {
                Some(Stamp::new(time, lane))
            }
            _ => None,
        };
        outcomes.iter().zip(&self.sizes).filter_map(stamp_of).max()
    }
}

/// The write with the lifespans of its samples, which count from `called_at`, restated from the `origin` of
/// its batch. A schedule's lifespan counts from its firing, and so stays as it is.
pub fn with_lifespans_from<'w, 'a>(
    write: &'w Write<'a>,
    called_at: Moment,
    origin: Moment,
) -> Cow<'w, Write<'a>> {
    let mut restated = Cow::Borrowed(write);
    for (index, action) in write.actions.iter().enumerate() {
        if let Action::Publish(sample) = action
            && let Some(lifespan_us) = sample.expires_after_us
            && let Action::Publish(sample) = &mut restated.to_mut().actions[index]
        {
            sample.expires_after_us = Some(if called_at >= origin {
                lifespan_us.saturating_add(whole_microseconds(called_at - origin))
            } else {
                lifespan_us.saturating_sub(whole_microseconds(origin - called_at))
            });
        }
    }
    restated
}

/// How many of the outcomes say that a write failed, and why the last of those did.
pub fn failures(outcomes: &[WriteOutcome]) -> Option<(u64, &str)> {
    let reasons = outcomes.iter().filter_map(|outcome| match outcome {
        WriteOutcome::ConditionFailed { .. } => Some("a condition does not hold"),
        WriteOutcome::IdReused(_) => Some("an id was used before, with other content"),
        WriteOutcome::NotOwner => Some("a schedule of that name belongs to another user"),
        WriteOutcome::Refused(reason) => Some(&**reason),
        _ => None,
    });
    (1..).zip(reasons).last()
}
