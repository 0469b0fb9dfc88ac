//! What the checkers are given: a run's history and scenario, with the facts and tolerances that
//! follow from them. A `may_` method errs towards yes, and a `surely` method towards no, so that
//! doubt never yields a violation.
//!
//! A sample's `id` is its index in `RunRecord::published`. Times are true times: those of the run's own
//! clock, which no fault affects, counted from when publishing begins.

use std::time::Duration;

use tidings_protocol::Stamp;

use super::clocks::ClockSlip;
use super::qos::{matches_topic, shortfalls};
use crate::history::{KeyedRequest, PublishOutcome, PublishedSample, RunRecord, SubscriptionLog};
use crate::scenario::{FaultKind, Scenario};

/// A finished or unfinished run. This is plain data, which nothing changes once it is built.
pub(super) struct Evidence<'a> {
    pub history: &'a RunRecord,
    pub scenario: &'a Scenario,
    /// By id, the stamp of each sample that was acknowledged or that anyone received.
    pub stamps: Vec<Option<Stamp>>,
    /// How far a client's estimate of cluster time may be off.
    pub clock_error: Duration,
    /// How far cluster time may have moved against true time.
    pub slip: ClockSlip,
    /// Whether there is no fault and no storage limit, which would make publishers wait. Then even
    /// best-effort samples are delivered or accounted for.
    pub is_fault_free: bool,
    /// Whether there is also no packet loss, election, action, quota or heavy load. Then a sample
    /// reaches its subscribers within `delivery_bound` of its acknowledgement.
    pub has_bounded_latency: bool,
    /// The longest time from acknowledgement to delivery. It applies only if `has_bounded_latency`.
    pub delivery_bound: Duration,
    /// The most time that a broker takes for each byte of a replay.
    replay_time_per_byte: Duration,
    /// The least time that any message takes.
    pub fastest_path: Duration,
    /// The size of all samples together, with an allowance for their overhead.
    pub bytes: u64,
}

impl<'a> Evidence<'a> {
    /// Derives the samples' stamps, and the tolerances that the scenario's delays and faults call for.
    pub fn new(history: &'a RunRecord, scenario: &'a Scenario) -> Self {
        let one_way = slowest_one_way_delay(scenario);
        let sync_time = scenario.machine.sync.0;
        let clock_error = Duration::from_millis(100) + 4 * one_way + scenario.machine.clock_skew.0;
        let bytes = history.published.iter().map(|sample| 256 + sample.size as u64).sum::<u64>()
            + keyed_bytes(history);
        let is_fault_free = scenario.faults.is_empty() && scenario.node.history.limit.is_none();
        // A broker with no replicas fetches history one block at a time.
        let block_time = 2 * one_way + sync_time;
        // A live run has none of the scenario's delays.
        let is_live_run = !history.imprecision.is_zero();
        let delays =
            scenario.links.iter().filter_map(|link| link.delay).chain([scenario.network.delay]);
        Self {
            history,
            scenario,
            stamps: known_stamps(history),
            clock_error,
            slip: ClockSlip::of(scenario, history.ended_at),
            is_fault_free,
            has_bounded_latency: is_fault_free && is_unhindered(scenario, bytes),
            delivery_bound: clock_error + 4 * one_way + 10 * sync_time + 4 * history.imprecision,
            replay_time_per_byte: block_time / scenario.log_sizes().block_bytes as u32,
            fastest_path: if is_live_run {
                Duration::ZERO
            } else {
                delays.min().unwrap_or_default().0
            },
            bytes,
        }
    }

    /// Whether the sample passes the subscription's patterns, rights and filter.
    pub fn is_matched(&self, subscription: &SubscriptionLog, id: usize) -> bool {
        let subscriber = &subscription.subscriber;
        let sample = &self.history.published[id];
        subscriber.percent.is_none_or(|percent| sample.value < percent)
            && matches_topic(subscriber, &sample.topic)
    }

    /// Whether the sample matches the subscription and, if the subscription is strict, offers the requested
    /// QoS.
    pub fn is_wanted(&self, subscription: &SubscriptionLog, id: usize) -> bool {
        let subscriber = &subscription.subscriber;
        let sample = &self.history.published[id];
        let is_short = || shortfalls(subscriber, sample.reliability, sample.order).next().is_some();
        self.is_matched(subscription, id) && !(subscriber.strict && is_short())
    }

    /// How long after its confirmation the subscription may still be reading history. Newer samples
    /// wait behind that replay.
    fn replay_time(&self, subscription: &SubscriptionLog, confirmed_at: Duration) -> Duration {
        if !subscription.subscriber.since_start {
            return Duration::ZERO;
        }
        let backlog = self.history.published.partition_point(|sample| sample.at < confirmed_at);
        let bytes = self.bytes / self.history.published.len() as u64 * backlog as u64;
        self.replay_time_per_byte.mul_f64(bytes as f64)
    }

    /// Whether the publisher had been told before `at` that the sample was stored.
    pub fn was_acknowledged_by(&self, id: usize, at: Duration) -> bool {
        let sample = &self.history.published[id];
        matches!(sample.outcome, PublishOutcome::Stored(_)) && sample.settled_at < at
    }

    /// Whether cluster time may have advanced by `span` between the true times `from` and `at`.
    pub fn may_have_passed(&self, span: Duration, from: Duration, at: Duration) -> bool {
        from + span <= at + self.clock_error + self.slip.gain
    }

    /// Whether cluster time has surely advanced by `span` between the true times `from` and `at`.
    pub fn has_surely_passed(&self, span: Duration, from: Duration, at: Duration) -> bool {
        at > from + span + self.clock_error + self.slip.loss
    }

    /// The time by which the sample must have been in the subscriber's buffer, or `Duration::MAX`
    /// if that cannot be told.
    pub fn surely_received(&self, subscription: &SubscriptionLog, id: usize) -> Duration {
        let sample = &self.history.published[id];
        let is_live = !subscription.is_over_http
            && subscription
                .confirmed_at
                .is_some_and(|at| at + self.replay_time(subscription, at) < sample.at);
        let has_room = subscription.subscriber.window.0 > self.bytes;
        match sample.outcome {
            PublishOutcome::Stored(_) | PublishOutcome::Relayed
                if self.has_bounded_latency && is_live && has_room =>
            {
                sample.settled_at + self.delivery_bound
            }
            _ => Duration::MAX,
        }
    }

    /// Whether the sample's lifespan may have ended by the time `at`.
    pub fn may_have_expired(&self, sample: &PublishedSample, at: Duration) -> bool {
        sample.lifespan.is_some_and(|lifespan| self.may_have_passed(lifespan, sample.at, at))
    }

    /// Whether the sample is known to have been stored before the audits (the replays at the end of a run)
    /// began. Subscribers must get every such sample that they match.
    pub fn is_stored_before_audit(&self, id: usize) -> bool {
        match self.stamps[id] {
            Some(stamp) => Some(stamp) <= self.history.audited_through,
            None => self.history.published[id].outcome == PublishOutcome::StoredBefore,
        }
    }
}

/// By id, the stamp from each sample's acknowledgement, or else from a delivery.
fn known_stamps(history: &RunRecord) -> Vec<Option<Stamp>> {
    let mut stamps: Vec<_> =
        history.published.iter().map(|sample| sample.outcome.stamp()).collect();
    for (delivery, id) in history.subscriptions.iter().flat_map(SubscriptionLog::samples) {
        stamps[id] = stamps[id].or(delivery.stamp);
    }
    stamps
}

/// The size of all that keyed clients have written, and of what their timers have, with an allowance for overhead.
fn keyed_bytes(history: &RunRecord) -> u64 {
    let written = history.keyed.operations.iter().map(|operation| match &operation.request {
        KeyedRequest::Write(write) => write.steps.len() * (256 + write.size),
        KeyedRequest::Schedule(schedule) => 2 * (256 + schedule.size),
        _ => 0,
    });
    let longest_read = history.keyed.readers.iter().map(|reader| reader.sightings.len()).max();
    (written.sum::<usize>() + 256 * longest_read.unwrap_or_default()) as u64
}

/// The delay and jitter of the slowest path, as if every fault that slows a path were in force at once.
fn slowest_one_way_delay(scenario: &Scenario) -> Duration {
    let network = scenario.network;
    let links = scenario.links.iter().map(|link| {
        link.delay.unwrap_or(network.delay).0 + link.jitter.unwrap_or(network.jitter).0
    });
    let slowest = links.fold(network.delay.0 + network.jitter.0, Duration::max);
    let slowing = scenario
        .faults
        .iter()
        .filter(|fault| matches!(fault.kind, FaultKind::Delay | FaultKind::Jitter));
    slowest + slowing.filter_map(|fault| Some(fault.by?.0)).sum::<Duration>()
}

/// Whether nothing but a fault could hold a sample up, in a run that publishes so many bytes.
fn is_unhindered(scenario: &Scenario, bytes: u64) -> bool {
    // With `small-logs` a segment ends every 16 KiB, and that takes eight syncs.
    let disk_bytes_per_second =
        if scenario.small_logs { 1e3 / scenario.machine.sync.0.as_secs_f64() } else { f64::MAX };
    let is_light =
        bytes as f64 / scenario.duration.0.as_secs_f64() < disk_bytes_per_second.min(2e6);
    let losses = scenario.links.iter().filter_map(|link| link.loss).chain([scenario.network.loss]);
    is_light
        && scenario.actions.is_empty()
        && scenario.publishers.iter().all(|spec| spec.quota.is_none())
        && scenario.warm_up
        && losses.sum::<f64>() == 0.0
}
