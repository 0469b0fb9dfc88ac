//! A shared group's failed attempts: how many each sample has had, when its next is due, and which of
//! that is not yet saved. The `Backlog` owns them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tidings_protocol::planted::Bug;
use tidings_protocol::wire::{Backoff, Retry, SharedGroupOptions, WorkRefusal};
use tidings_protocol::{Position, Stamp, Timestamp};

use super::placement::mix;
use crate::log::{ConsumerGroup, Failure, GroupRetries, forget_passed};

/// One save holds at most this many changes. The others go in the next.
const MAX_CHANGES_PER_SAVE: usize = 1024;

/// One attempt at a sample that has failed.
#[derive(Debug)]
pub struct FailedAttempt {
    pub member: u64,
    /// Which attempt it was, from 1.
    pub number: u32,
    /// The ticket under which the member refused the sample. `None` if the group took the sample back.
    pub refused_ticket: Option<u64>,
    pub refusal: WorkRefusal,
}

/// The failures of the samples that are not done, whether or not they have been read yet.
#[derive(Debug)]
pub struct Failures {
    backoff: Backoff,
    max_attempts: u32,
    by_stamp: BTreeMap<Stamp, Failure>,
    /// The samples whose failure has changed or ended since the last save was proposed.
    changed: BTreeSet<Stamp>,
    /// The samples whose change is proposed and not yet applied.
    saving: BTreeSet<Stamp>,
}

impl Failures {
    /// Goes on from what the group has saved.
    pub fn new(group: &ConsumerGroup, saved: &GroupRetries, options: &SharedGroupOptions) -> Self {
        let mut by_stamp = saved.failures.clone();
        for &(stamp, attempts) in &group.attempts {
            by_stamp.insert(stamp, Failure::from_count(attempts));
        }
        if Bug::ForgottenRetries.is_planted() {
            by_stamp.clear();
        }
        Self {
            backoff: options.backoff.clone(),
            max_attempts: options.max_attempts,
            by_stamp,
            changed: BTreeSet::new(),
            saving: BTreeSet::new(),
        }
    }

    pub fn count(&self) -> usize {
        self.by_stamp.len()
    }

    pub fn get(&self, stamp: Stamp) -> Option<&Failure> {
        self.by_stamp.get(&stamp)
    }

    /// Whether the sample with this failure is to become a dead letter.
    pub fn is_final(&self, failure: &Failure) -> bool {
        failure.final_reason.is_some() || failure.attempts >= self.max_attempts
    }

    /// Records a failed attempt at cluster time `time`, and returns whether it was news. An attempt is
    /// counted once, however often it is reported. A refusal of an attempt that has failed already can
    /// still put off the next one, or give the sample up.
    pub fn record(&mut self, stamp: Stamp, attempt: FailedAttempt, time: Timestamp) -> bool {
        let FailedAttempt { number, refused_ticket, refusal, .. } = attempt;
        let number = number.clamp(1, self.max_attempts);
        let mut failure = self.by_stamp.get(&stamp).cloned().unwrap_or_default();
        let is_new_refusal =
            refusal.retry != Retry::HandOn && refused_ticket > Some(failure.refused_ticket);
        if number < failure.attempts || (number == failure.attempts && !is_new_refusal) {
            return false;
        }
        let wait = match refusal.retry {
            _ if Bug::EarlyRetry.is_planted() => Duration::ZERO,
            Retry::After(delay) => delay.min(Backoff::MAX_DELAY),
            Retry::HandOn if !failure.was_handed_on => Duration::ZERO,
            _ => with_jitter(self.backoff.step(number), stamp, number),
        };
        if number > failure.attempts {
            failure.due = Timestamp::START;
        }
        failure.attempts = number;
        failure.due = failure.due.max(time + wait);
        failure.refused_ticket = refused_ticket.unwrap_or(failure.refused_ticket);
        failure.was_handed_on |= refusal.retry == Retry::HandOn;
        failure.is_suspect = refused_ticket.is_none() || refusal.retry == Retry::HandOn;
        if refusal.retry == Retry::Never || number == self.max_attempts {
            failure.final_reason = Some(WorkRefusal::new(&refusal.reason, refusal.retry).reason);
        }
        self.by_stamp.insert(stamp, failure);
        self.changed.insert(stamp);
        true
    }

    /// The sample is done, so any failure of it ends.
    pub fn forget(&mut self, stamp: Stamp) {
        if self.by_stamp.remove(&stamp).is_some() {
            self.changed.insert(stamp);
        }
    }

    /// Whether there are changes that no save has taken.
    pub fn has_changes(&self) -> bool {
        !self.changed.is_empty()
    }

    /// Whether the lane has committed all that is known of the sample's failure.
    pub fn is_saved(&self, stamp: Stamp) -> bool {
        !self.changed.contains(&stamp) && !self.saving.contains(&stamp)
    }

    /// The changes for a save whose cursor has this `position`. Call
    /// [`handle_saved`](Self::handle_saved) once that is applied.
    pub fn take_changes(&mut self, position: &Position) -> Vec<(Stamp, Option<Failure>)> {
        forget_passed(&mut self.by_stamp, position);
        let mut changes = Vec::new();
        while changes.len() < MAX_CHANGES_PER_SAVE
            && let Some(stamp) = self.changed.pop_first()
        {
            self.saving.insert(stamp);
            changes.push((stamp, self.by_stamp.get(&stamp).cloned()));
        }
        changes
    }

    pub fn handle_saved(&mut self) {
        self.saving.clear();
    }
}

/// Lengthens `step` by up to a fifth, so that samples which failed together do not come back together.
fn with_jitter(step: Duration, stamp: Stamp, attempt: u32) -> Duration {
    let thousandths = mix(mix(stamp.time().0) ^ u64::from(attempt)) % 201;
    step + step * thousandths as u32 / 1000
}

#[cfg(test)]
mod tests {
    use tidings_protocol::LaneId;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn failures() -> Failures {
        Failures {
            backoff: Backoff::default(),
            max_attempts: 5,
            by_stamp: BTreeMap::new(),
            changed: BTreeSet::new(),
            saving: BTreeSet::new(),
        }
    }

    fn stamp(time: u64) -> Stamp {
        Stamp::new(Timestamp(time), LaneId(0))
    }

    /// Reports attempt `number` as refused at `second`, and returns how long the sample then waits.
    fn refuse(failures: &mut Failures, number: u32, retry: Retry, second: u32) -> Duration {
        let refusal = WorkRefusal::new("no", retry);
        let attempt =
            FailedAttempt { member: 1, number, refused_ticket: Some(number.into()), refusal };
        let time = Timestamp::START + SECOND * second;
        failures.record(stamp(1), attempt, time);
        failures.by_stamp[&stamp(1)].due - time
    }

    #[test]
    fn jitter_spreads_waits_over_a_fifth_of_the_step() {
        let waits = BTreeSet::from_iter((0..1000).map(|time| with_jitter(SECOND, stamp(time), 1)));
        assert!(waits.len() > 100);
        assert!(waits.iter().all(|wait| (SECOND..=SECOND * 6 / 5).contains(wait)));
    }

    #[test]
    fn a_repeated_refusal_neither_counts_again_nor_puts_off_the_retry() {
        let mut failures = failures();
        assert_eq!(refuse(&mut failures, 1, Retry::After(SECOND * 10), 0), SECOND * 10);
        assert_eq!(refuse(&mut failures, 1, Retry::After(SECOND * 10), 4), SECOND * 6);
        assert_eq!(failures.by_stamp[&stamp(1)].attempts, 1);
    }

    #[test]
    fn a_sample_is_handed_on_at_once_only_the_first_time() {
        let mut failures = failures();
        assert!(refuse(&mut failures, 1, Retry::Backoff, 0) >= SECOND);
        assert_eq!(refuse(&mut failures, 2, Retry::HandOn, 2), Duration::ZERO);
        assert!(refuse(&mut failures, 3, Retry::HandOn, 3) >= SECOND * 15);
    }
}
