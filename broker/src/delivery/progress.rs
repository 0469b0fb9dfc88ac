//! Schedules the reports that tell subscribers how far they have come.
//!
//! Reports go out in *rounds* of a few subscriptions. A subscription is *dirty* while it needs reports.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::time::Duration;

use tidings_protocol::Moment;

use super::key::SubscriptionKey;

/// How often a subscription that is being sent samples gets a report.
const REPORT_INTERVAL: Duration = Duration::from_millis(100);
/// Past this many subscriptions they take turns, so that reports stay a small part of a busy
/// broker's work.
const MAX_PER_INTERVAL: usize = 1024;
/// An interval's reports are spread over rounds of this many, so that no turn is long.
const MAX_PER_ROUND: usize = 64;
/// How often the subscriptions that are sent no samples get a report, if any lane has moved.
const REPORT_ALL_INTERVAL: Duration = Duration::from_secs(5);

/// Which subscriptions are due a progress report, and when.
#[derive(Debug, Default)]
pub struct ProgressSchedule {
    /// The subscriptions with news for their clients.
    dirty: BTreeSet<SubscriptionKey>,
    /// The last subscription of the last round. The next round begins after it.
    last_reported: Option<SubscriptionKey>,
    next_round_at: Moment,
    /// Whether a lane has moved since all subscriptions were last marked dirty.
    have_lanes_moved: bool,
    report_all_at: Moment,
}

impl ProgressSchedule {
    /// The subscription gets reports until [`stop_reporting`](Self::stop_reporting).
    pub fn start_reporting(&mut self, key: SubscriptionKey) {
        self.dirty.insert(key);
    }

    pub fn stop_reporting(&mut self, key: SubscriptionKey) {
        self.dirty.remove(&key);
    }

    /// Records that a lane's head has moved, so that even idle subscriptions get a report in time.
    pub fn note_lanes_moved(&mut self) {
        self.have_lanes_moved = true;
    }

    /// When the next round is due. `has_pending` is whether any subscription is not yet confirmed.
    /// Rounds go on for those, since a round also tells them which lanes they wait for.
    pub fn deadline(&self, has_pending: bool) -> Moment {
        if has_pending || !self.dirty.is_empty() {
            self.next_round_at
        } else if self.have_lanes_moved {
            self.next_round_at.max(self.report_all_at)
        } else {
            Moment::NEVER
        }
    }

    /// Makes the next round due at once.
    pub fn hurry(&mut self) {
        self.next_round_at = Moment(0);
    }

    /// Starts a round, and returns the subscriptions in it. `all` are the confirmed subscriptions.
    pub fn begin_round(
        &mut self,
        now: Moment,
        all: impl Iterator<Item = SubscriptionKey>,
    ) -> Vec<SubscriptionKey> {
        if self.have_lanes_moved && now >= self.report_all_at {
            self.have_lanes_moved = false;
            self.report_all_at = now + REPORT_ALL_INTERVAL;
            self.dirty.extend(all);
        }
        let start = self.last_reported.map_or(Bound::Unbounded, Bound::Excluded);
        let wrapping_round = self.dirty.range((start, Bound::Unbounded)).chain(&self.dirty);
        let round =
            Vec::from_iter(wrapping_round.take(self.dirty.len().min(MAX_PER_ROUND)).copied());
        let rounds_per_interval =
            self.dirty.len().clamp(1, MAX_PER_INTERVAL).div_ceil(MAX_PER_ROUND);
        self.next_round_at = now + REPORT_INTERVAL / rounds_per_interval as u32;
        self.last_reported = round.last().copied();
        round
    }
}
