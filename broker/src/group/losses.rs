//! What a shared group has missed, until a member has acknowledged the report of it.

use std::collections::BTreeMap;

use tidings_protocol::wire::{Gap, GapReason, GroupResponse, Loss, SkipReason};

/// A group's unreported gaps and counts of skipped samples. Gaps widen and counts add up, so there
/// is at most one of each for each reason.
#[derive(Debug)]
pub struct Losses {
    gaps: BTreeMap<GapReason, Gap>,
    counts: BTreeMap<SkipReason, u64>,
    /// The number and content of the report that is repeated until a member acknowledges it.
    in_flight: Option<(u64, Vec<Loss>)>,
    last_number: u64,
}

impl Losses {
    /// Reports are numbered from `last_number` + 1, which must be far from the numbers that earlier
    /// coordinators used. A member takes a report with the number of its last one for a repeat, and
    /// acknowledges it unread. Neither tickets nor cluster time would serve, since a new coordinator may
    /// start from the same ticket as the last, and from an earlier time.
    pub fn new(last_number: u64) -> Self {
        Self { gaps: BTreeMap::new(), counts: BTreeMap::new(), in_flight: None, last_number }
    }

    /// Numbers the next report `number` + 1. Only a planted bug does this.
    pub fn number_after(&mut self, number: u64) {
        self.last_number = number;
    }

    /// Adds a gap, by widening any unreported one that has the same reason.
    pub fn add_gap(&mut self, new: Gap) {
        let gap = self.gaps.entry(new.reason).or_insert(new);
        gap.from = gap.from.min(new.from);
        gap.to = gap.to.max(new.to);
    }

    pub fn add_count(&mut self, reason: SkipReason, count: u64) {
        *self.counts.entry(reason).or_default() += count;
    }

    /// Whether there is a gap whose report no member has acknowledged. The cursor must not be saved
    /// past such a gap.
    pub fn has_unacknowledged_gap(&self) -> bool {
        let mut in_flight = self.in_flight.iter().flat_map(|(_, losses)| losses);
        !self.gaps.is_empty() || in_flight.any(|loss| matches!(loss, Loss::Gap(_)))
    }

    /// Whether a new report should go out now. Counts alone wait for the next tick.
    pub fn has_unreported_gap(&self) -> bool {
        self.in_flight.is_none() && !self.gaps.is_empty()
    }

    /// The report in flight, or else a new one. `None` if there is nothing to report.
    pub fn report(&mut self) -> Option<GroupResponse> {
        if self.in_flight.is_none() {
            let counts = std::mem::take(&mut self.counts)
                .into_iter()
                .map(|(reason, count)| Loss::Skipped(reason, count));
            let losses: Vec<_> =
                std::mem::take(&mut self.gaps).into_values().map(Loss::Gap).chain(counts).collect();
            self.last_number += 1;
            self.in_flight = (!losses.is_empty()).then_some((self.last_number, losses));
        }
        self.in_flight
            .clone()
            .map(|(number, losses)| GroupResponse::Losses { sequence: number, losses })
    }

    /// A member has received the report with this number.
    pub fn handle_ack(&mut self, number: u64) {
        self.in_flight.take_if(|(in_flight, _)| *in_flight == number);
    }
}
