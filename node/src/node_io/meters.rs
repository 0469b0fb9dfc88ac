//! Owns the counters of what a node sends its clients, and works out each second's rates. The I/O
//! context shows it every message to a client. Metrics and the event recorder read it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tidings_broker::SampleCounters;
use tidings_protocol::Moment;
use tidings_protocol::vitals::{Rates, Totals};
use tidings_protocol::wire::{Gap, GapReason, GroupResponse, LinkId, Notice, Outcome, ToClient};

/// The least time over which rates and latency quantiles are measured.
const RATE_WINDOW: Duration = Duration::from_secs(1);

/// The counters as they were when the present rate window began.
#[derive(Default)]
struct WindowStart {
    at: Moment,
    broker_counters: SampleCounters,
    delivered: u64,
}

/// A node's traffic counters.
#[derive(Default)]
pub struct Meters {
    totals: Totals,
    rates: Rates,
    /// The samples that each lane stored per second in the last window.
    stored_per_second: Vec<u64>,
    /// For each reason, one span that covers the gaps which are not yet in the event log, and how
    /// often clients were told of those gaps.
    unrecorded_gaps: BTreeMap<GapReason, (Gap, u64)>,
    /// The links of commands that read samples only to count them. What they get is not a delivery.
    uncounted_links: BTreeSet<LinkId>,
    window_start: WindowStart,
    /// When this node, as a lane's leader, last made a dead letter of a schedule's sample.
    schedule_denied_at: Option<Moment>,
}

impl Meters {
    /// Leaves whatever is sent on `link` out of the counters.
    pub fn exclude_link(&mut self, link: LinkId) {
        self.uncounted_links.insert(link);
    }

    pub fn forget_link(&mut self, link: LinkId) {
        self.uncounted_links.remove(&link);
    }

    pub fn count_failed_sign_in(&mut self) {
        self.totals.failed_sign_ins += 1;
    }

    pub fn count_evicted_client(&mut self) {
        self.totals.evicted_clients += 1;
    }

    /// Counts a message that is being sent to a client.
    pub fn count_sent(&mut self, link: LinkId, message: &ToClient) {
        if self.uncounted_links.contains(&link) {
            return;
        }
        let totals = &mut self.totals;
        match message {
            // A shared group's samples count when they go to a member, not when the group reads them.
            ToClient::Deliver { run, .. }
            | ToClient::GroupResponse { response: GroupResponse::Work { run, .. }, .. }
                if link != LinkId::Groups =>
            {
                totals.delivered += u64::from(run.len());
                totals.delivered_bytes += run.batch.body.len() as u64;
            }
            ToClient::Outcome { outcome: Outcome::Refused(_), .. } => totals.refused_batches += 1,
            ToClient::Skipped { reason, count, .. } => {
                *totals.skipped.entry(*reason).or_default() += count
            }
            ToClient::HistoryGap { gap, .. }
            | ToClient::Notice { notice: Notice::Gap(gap), .. } => {
                *totals.gaps.entry(gap.reason).or_default() += 1;
                let (span, times_told) =
                    self.unrecorded_gaps.entry(gap.reason).or_insert((*gap, 0));
                span.from = span.from.min(gap.from);
                span.to = span.to.max(gap.to);
                *times_told += 1;
            }
            _ => {}
        }
    }

    /// Works out new rates if a whole window has passed. `broker_counters` has the broker's counters. Called at
    /// each heartbeat.
    pub fn update_rates(&mut self, broker_counters: &SampleCounters, now: Moment) {
        let elapsed = now - self.window_start.at;
        if elapsed < RATE_WINDOW {
            return;
        }
        let next = WindowStart {
            at: now,
            broker_counters: broker_counters.clone(),
            delivered: self.totals.delivered,
        };
        let start = std::mem::replace(&mut self.window_start, next);
        if broker_counters.keyed.denied_schedules > start.broker_counters.keyed.denied_schedules {
            self.schedule_denied_at = Some(now);
        }
        let rate = |new: u64, old: u64| ((new - old) as f64 / elapsed.as_secs_f64()).round() as u64;
        let stored = broker_counters.stored.iter().zip(start.broker_counters.stored);
        self.stored_per_second = stored.map(|(&new, old)| rate(new, old)).collect();
        let best_effort = rate(broker_counters.best_effort, start.broker_counters.best_effort);
        self.rates.published = self.stored_per_second.iter().sum::<u64>() + best_effort;
        self.rates.delivered = rate(self.totals.delivered, start.delivered);
        self.rates.latency_p50_ms =
            broker_counters.latencies.quantile_since(&start.broker_counters.latencies, 0.5);
        self.rates.latency_p99_ms =
            broker_counters.latencies.quantile_since(&start.broker_counters.latencies, 0.99);
    }

    /// The totals since the node started, including the broker's own counters, which are `broker_counters`.
    pub fn totals(&self, broker_counters: &SampleCounters) -> Totals {
        let mut totals = self.totals.clone();
        totals.best_effort = broker_counters.best_effort;
        totals.published_bytes = broker_counters.bytes;
        totals.latencies = broker_counters.latencies.clone();
        totals.dead_letters = broker_counters.dead_letters;
        totals
    }

    pub fn schedule_denied_at(&self) -> Option<Moment> {
        self.schedule_denied_at
    }

    /// The rates of the last whole window.
    pub fn rates(&self) -> &Rates {
        &self.rates
    }

    /// One lane's samples stored per second in the last window. Zero until a window has passed.
    pub fn stored_per_second(&self, lane_index: usize) -> u64 {
        self.stored_per_second.get(lane_index).copied().unwrap_or(0)
    }

    /// Takes the gaps that clients were told of since the last call: one span for each reason, with
    /// how often a gap of that reason was told.
    pub fn take_gaps(&mut self) -> impl Iterator<Item = (Gap, u64)> + use<> {
        std::mem::take(&mut self.unrecorded_gaps).into_values()
    }
}
