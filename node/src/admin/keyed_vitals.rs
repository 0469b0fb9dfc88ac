//! Measures a node's keys, ids, schedules and retries, for its metrics and its health conditions. It holds no state.

use std::time::Duration;

use tidings_broker::lane::{LaneState, TableId};
use tidings_broker::{Broker, IoContext, WriteCounters};
use tidings_protocol::health::{Condition, ConditionKind, cluster_condition};
use tidings_protocol::keyed::DEAD_SCHEDULES_TOPIC;
use tidings_protocol::spelling::show_age;
use tidings_protocol::vitals::{IndexSizes, KeyedTotals};
use tidings_protocol::{Limits, Timestamp};

use crate::node_io::NodeIo;

/// A failover or a burst makes a schedule late by less than this.
const NOTABLY_OVERDUE: Duration = Duration::from_secs(10);
/// The warning about a denied schedule lasts this long.
const DENIAL_WARNING: Duration = Duration::from_secs(600);

/// How many rows each of a lane's indexes has.
pub fn index_sizes(state: &LaneState) -> IndexSizes {
    let count = |table| state.tables.count(table) as u64;
    let mut sizes = IndexSizes::default();
    sizes.keys = count(TableId::Keys);
    sizes.conditional_topics = count(TableId::ConditionalTopics);
    sizes.ids = count(TableId::Ids);
    sizes.schedules = count(TableId::Schedules);
    sizes
}

/// How many rows each of a lane's indexes may have.
pub fn index_limits(limits: &Limits) -> IndexSizes {
    let mut sizes = IndexSizes::default();
    sizes.keys = limits.keys as u64;
    sizes.conditional_topics = limits.keys as u64;
    sizes.ids = limits.ids as u64;
    sizes.schedules = limits.schedules as u64;
    sizes
}

/// How long before `time` the lane's earliest pending schedule was due. Zero if none is due.
pub fn schedule_overdue(state: &LaneState, time: Timestamp) -> Duration {
    time - state.tables.first_due().min(time)
}

/// How many samples have failed and are not done, in all the groups whose home is this lane.
pub fn awaiting_retry(state: &LaneState) -> u64 {
    let mut count = 0;
    for (name, group) in &state.groups.all {
        count += state.retries.of(name).failures.len() + group.attempts.len();
    }
    count as u64
}

pub fn keyed_totals(counters: &WriteCounters) -> KeyedTotals {
    let mut totals = KeyedTotals::default();
    totals.stored = counters.stored;
    totals.duplicates = counters.duplicates;
    totals.conflicts = counters.conflicts;
    totals.refused = counters.refused;
    totals.expired_keys = counters.expired_keys;
    totals.fired_schedules = counters.fired_schedules;
    totals.denied_schedules = counters.denied_schedules;
    totals.reads = counters.reads;
    totals
}

/// Adds the warnings about the lanes that this node leads, and about schedules that it has lately denied.
pub fn add_keyed_conditions(all: &mut Vec<Condition>, broker: &Broker, io: &NodeIo) {
    let limits = broker.limits();
    let indexes = [
        (TableId::Keys, "keys", "keys", limits.keys),
        (TableId::ConditionalTopics, "topics with a conditional write", "keys", limits.keys),
        (TableId::Ids, "remembered ids", "ids", limits.ids),
        (TableId::Schedules, "pending schedules", "schedules", limits.schedules),
    ];
    for (number, lane) in broker.lanes().iter().enumerate() {
        let Some(state) = lane.leader_state() else { continue };
        for (table, what, setting, limit) in indexes {
            let percent = state.tables.load(table) as u64 * 100 / limit as u64;
            if percent >= 90 {
                let text = format!(
                    "lane {number} has {} {what}, which use {percent}% of limits.{setting}; at the limit, new ones are refused",
                    state.tables.count(table)
                );
                all.push(cluster_condition(ConditionKind::NearLimit, text));
            }
        }
        let overdue = schedule_overdue(state, io.time());
        if overdue >= NOTABLY_OVERDUE {
            let text = format!(
                "a schedule in lane {number} was due {} ago, and has not fired",
                show_age(overdue)
            );
            all.push(cluster_condition(ConditionKind::SchedulesOverdue, text));
        }
    }
    if io.meters.schedule_denied_at().is_some_and(|at| io.now() - at < DENIAL_WARNING) {
        let text = format!(
            "a schedule was denied when it came due, since its user may no longer publish its sample; see the topic {DEAD_SCHEDULES_TOPIC}"
        );
        all.push(cluster_condition(ConditionKind::SchedulesDenied, text));
    }
}
