//! The Prometheus metrics of keys, ids, schedules and retries.

use std::fmt;

use tidings_protocol::vitals::{LaneVitals, Vitals};

use super::metrics_writer::{MetricsWriter, label, single, single_count};

pub fn write_keyed_metrics(vitals: &Vitals, out: &mut MetricsWriter<'_>) -> fmt::Result {
    write_lane_gauges(vitals, out)?;
    let limits = &vitals.index_limits;
    out.gauge("lane_keys_limit", "This node's limits.keys.", single(limits.keys as f64))?;
    out.gauge("lane_ids_limit", "This node's limits.ids.", single(limits.ids as f64))?;
    out.gauge(
        "lane_schedules_limit",
        "This node's limits.schedules.",
        single(limits.schedules as f64),
    )?;
    write_counters(vitals, out)
}

fn write_lane_gauges(vitals: &Vitals, out: &mut MetricsWriter<'_>) -> fmt::Result {
    let per_lane = |value: fn(&LaneVitals) -> f64| {
        let lanes = vitals.lanes.iter().enumerate();
        lanes.map(move |(index, lane)| (label("lane", index), value(lane)))
    };
    out.gauge(
        "lane_keys",
        "Keys of buckets in this node's replica of the lane.",
        per_lane(|lane| lane.indexes.keys as f64),
    )?;
    out.gauge(
        "lane_conditional_topics",
        "Topics with a conditional write in this node's replica of the lane.",
        per_lane(|lane| lane.indexes.conditional_topics as f64),
    )?;
    out.gauge(
        "lane_ids",
        "Remembered ids in this node's replica of the lane.",
        per_lane(|lane| lane.indexes.ids as f64),
    )?;
    out.gauge(
        "lane_schedules",
        "Pending schedules in this node's replica of the lane.",
        per_lane(|lane| lane.indexes.schedules as f64),
    )?;
    out.gauge(
        "lane_schedule_overdue_seconds",
        "How long ago the earliest pending schedule was due, if this node leads the lane.",
        per_lane(|lane| lane.schedule_overdue_seconds),
    )?;
    out.gauge(
        "lane_samples_awaiting_retry",
        "Samples that have failed and are not yet done in the lane's groups, if this node leads the lane.",
        per_lane(|lane| lane.awaiting_retry as f64),
    )
}

fn write_counters(vitals: &Vitals, out: &mut MetricsWriter<'_>) -> fmt::Result {
    let totals = &vitals.totals.keyed;
    let by_outcome = |(outcome, count): (&str, u64)| (label("outcome", outcome), count);
    out.counter(
        "keyed_writes",
        "Keyed writes that this node decided as their lane's leader.",
        [
            ("stored", totals.stored),
            ("duplicate", totals.duplicates),
            ("conflict", totals.conflicts),
            ("refused", totals.refused),
        ]
        .map(by_outcome),
    )?;
    out.counter(
        "keyed_reads",
        "Reads of keys and schedules that this node's clients asked for.",
        single_count(totals.reads),
    )?;
    out.counter(
        "expired_keys",
        "Keys that this node removed, as their lane's leader, when their TTLs ran out.",
        single_count(totals.expired_keys),
    )?;
    out.counter(
        "fired_schedules",
        "Samples that this node published for schedules, as their lane's leader.",
        single_count(totals.fired_schedules),
    )?;
    out.counter(
        "denied_schedules",
        "Samples of schedules that this node made dead letters, since their users lacked the right.",
        single_count(totals.denied_schedules),
    )
}
