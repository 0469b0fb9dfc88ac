//! Decides on one write, and adds what it stores to the entry that is being built.
//!
//! A repeat is recognised first, so that it gets its first outcome although its own condition no longer
//! holds. Nothing is added until the whole write is known to be accepted.

use std::time::Duration;

use tidings_protocol::keyed::{
    Action, KeyChange, NewSchedule, StoredSchedule, Timing, Write, WriteOutcome, stamp_of_action,
};
use tidings_protocol::planted::Bug;
use tidings_protocol::{LimitError, Limits, Record, Stamp, Timestamp, digest};

use super::entry_builder::EntryBuilder;
use crate::history::AgeLag;
use crate::log::{IdHash, Row, TableId};

/// In the tag of an id's row, above the digest of its content: the write found nothing to remove.
const FOUND_NOTHING: u64 = 1 << 32;

/// What a decision depends on besides the lane's indexes.
pub struct Circumstances<'a> {
    pub limits: &'a Limits,
    /// Cluster time.
    pub time: Timestamp,
    pub age_lag: AgeLag,
    /// How long the write's ids are to be remembered.
    pub dedup_window: Duration,
    /// How many ids the entry will forget, which makes room for as many.
    pub forgotten_ids: usize,
    /// The time of the first entry that this leader can have proposed.
    pub term_began: Timestamp,
}

/// Whether the time for which an id is remembered has passed.
pub fn has_id_expired(row: Row, time: Timestamp, age_lag: AgeLag) -> bool {
    row.deadline.is_some_and(|deadline| time >= age_lag.end_of(row.time, deadline - row.time))
}

/// Decides on a valid write. Keys whose TTLs have run out must have been removed already.
pub fn decide(
    write: &Write<'_>,
    entry: &mut EntryBuilder<'_>,
    given: &Circumstances<'_>,
) -> WriteOutcome {
    let ids = hashes_of_ids(write);
    let accepted = check_ids(write, &ids, entry, given)
        .and_then(|()| check_conditions(write, entry))
        .and_then(|()| {
            check_limits(write, entry, given).map_err(|advice| WriteOutcome::Refused(advice.into()))
        })
        .and_then(|()| check_target(write, entry))
        .and_then(|()| store(write, entry));
    let (Ok(outcome) | Err(outcome)) = accepted;
    let (first, flag) = match outcome {
        WriteOutcome::Stored(first) | WriteOutcome::Scheduled { time: first, .. } => (first, 0),
        // A repeat must not remove what has been written since.
        WriteOutcome::NotFound => (entry.next_time(), FOUND_NOTHING),
        _ => return outcome,
    };
    for (index, hash) in ids.into_iter().enumerate() {
        let time = time_of_action(first, index, entry);
        let deadline = Some(time + given.dedup_window);
        let tag = u64::from(write.content_digest(index)) | flag;
        entry.add_id(hash, Row { time, deadline, tag, record_bytes: 0 });
    }
    outcome
}

fn hashes_of_ids(write: &Write<'_>) -> Vec<IdHash> {
    // No topic holds a NUL, so the two parts cannot be confused.
    let topic = write.id_topic();
    let hash = |id: &str| digest([&topic, id].join("\0")).to_le_bytes();
    write.ids.iter().map(|id| *hash(id).first_chunk().expect("a digest is longer")).collect()
}

fn time_of_action(first: Timestamp, index: usize, entry: &EntryBuilder<'_>) -> Timestamp {
    stamp_of_action(first, index as u32, entry.lane(), entry.slots().lanes).time()
}

/// Passes if none of the write's ids is remembered.
fn check_ids(
    write: &Write<'_>,
    hashes: &[IdHash],
    entry: &EntryBuilder<'_>,
    given: &Circumstances<'_>,
) -> Result<(), WriteOutcome> {
    let is_remembered = |row: &Row| {
        let is_forgotten = Bug::ForgottenIds.is_planted() && row.time < given.term_began;
        !is_forgotten && !has_id_expired(*row, given.time, given.age_lag)
    };
    let mut known = Vec::new();
    for (index, hash) in hashes.iter().enumerate() {
        if let Some(row) = entry.row(TableId::Ids, hash).filter(is_remembered) {
            if row.tag & !FOUND_NOTHING != u64::from(write.content_digest(index)) {
                return Err(WriteOutcome::IdReused(row.time));
            }
            if row.tag & FOUND_NOTHING != 0 {
                return Err(WriteOutcome::NotFound);
            }
            known.push(row.time);
        }
    }
    let Some(&first) = known.first() else { return Ok(()) };
    if known.iter().copied().eq((0..hashes.len()).map(|index| time_of_action(first, index, entry)))
    {
        return Err(WriteOutcome::Duplicate(first));
    }
    Err(WriteOutcome::Refused(
        "some of these ids were stored before, but not as this atomic batch; send the samples without it being atomic, which skips those".into(),
    ))
}

fn check_conditions(write: &Write<'_>, entry: &EntryBuilder<'_>) -> Result<(), WriteOutcome> {
    for (condition, index) in write.conditions.iter().zip(0..) {
        let (table, name) = TableId::of_condition(&condition.topic);
        let current = entry.row(table, name.as_bytes()).map(|row| row.time);
        if condition.expected != current.map(|time| Stamp::new(time, entry.lane())) {
            return Err(WriteOutcome::ConditionFailed { index, current });
        }
    }
    Ok(())
}

/// For a write of one action, checks that what it removes exists, and that a schedule is its user's own.
fn check_target(write: &Write<'_>, entry: &EntryBuilder<'_>) -> Result<(), WriteOutcome> {
    let (name, principal) = match &write.actions[..] {
        [Action::Delete(topic)] if !has_key(topic, entry) => return Err(WriteOutcome::NotFound),
        [Action::Schedule(schedule, _)] => (&schedule.name, &schedule.principal),
        [Action::Cancel { name, principal }] => (name, &**principal),
        _ => return Ok(()),
    };
    match entry.row(TableId::Schedules, name.as_bytes()) {
        Some(row) if !principal.is_unrestricted && row.tag != principal.owner_id() => {
            Err(WriteOutcome::NotOwner)
        }
        None if matches!(write.actions[0], Action::Cancel { .. }) => Err(WriteOutcome::NotFound),
        _ => Ok(()),
    }
}

fn has_key(topic: &str, entry: &EntryBuilder<'_>) -> bool {
    let (table, name) = TableId::of_condition(topic);
    entry.row(table, name.as_bytes()).is_some()
}

/// The topic of the write's condition, if that is no key.
fn conditional_topic<'a>(write: &'a Write<'_>) -> Option<&'a str> {
    let (table, topic) = TableId::of_condition(&write.conditions.first()?.topic);
    (table == TableId::ConditionalTopics).then_some(topic)
}

/// Checks that the lane has room for the rows that the write adds. The error says how to make room.
fn check_limits(
    write: &Write<'_>,
    entry: &EntryBuilder<'_>,
    given: &Circumstances<'_>,
) -> Result<(), String> {
    let limits = given.limits;
    let advise = |advice: &'static str| {
        move |limit: LimitError| format!("{limit}; {advice}, or raise the limit")
    };
    if !write.ids.is_empty() {
        let load = entry.load(TableId::Ids).saturating_sub(given.forgotten_ids);
        limits
            .check_ids(load + write.ids.len())
            .map_err(advise("wait until old ids are forgotten, shorten `history set --dedup`"))?;
    }
    // A row is looked up only near the limit, since replacing one is always allowed.
    let key_load = entry.load(TableId::Keys);
    if key_load + write.actions.len() > limits.keys {
        let is_new = |action: &&Action<'_>| matches!(action, Action::Put { topic, .. } if !has_key(topic, entry));
        if let new_keys @ 1.. = write.actions.iter().filter(is_new).count() {
            limits.check_keys(key_load + new_keys).map_err(advise("delete keys"))?;
        }
    }
    if let Some(topic) = conditional_topic(write)
        && entry.row(TableId::ConditionalTopics, topic.as_bytes()).is_none()
    {
        limits
            .check_keys(entry.load(TableId::ConditionalTopics) + 1)
            .map_err(advise("purge the topics that are no longer used"))?;
    }
    if let [Action::Schedule(schedule, _)] = &write.actions[..]
        && entry.row(TableId::Schedules, schedule.name.as_bytes()).is_none()
    {
        limits
            .check_schedules(entry.load(TableId::Schedules) + 1)
            .map_err(advise("cancel schedules"))?;
    }
    Ok(())
}

/// Adds one record for each of the write's actions. Only a schedule can still be refused, which is alone
/// in its write.
fn store(write: &Write<'_>, entry: &mut EntryBuilder<'_>) -> Result<WriteOutcome, WriteOutcome> {
    let first = entry.next_time();
    let conditional_topic = conditional_topic(write);
    let mut last_on_conditional_topic = None;
    for action in &write.actions {
        match action {
            Action::Publish(sample) => {
                let time = entry.push(sample.flow, sample.record());
                if conditional_topic == Some(&sample.topic) {
                    last_on_conditional_topic = Some(time);
                }
            }
            Action::Put { topic, attributes, value, ttl } => {
                entry.push_key(topic, KeyChange::Put { ttl: *ttl }, attributes, value)
            }
            Action::Delete(topic) if has_key(topic, entry) => {
                entry.push_key(topic, KeyChange::Deleted, &[], &[])
            }
            // The placeholder keeps the stamps of the later actions where the client expects them.
            Action::Delete(_) => _ = entry.push(Write::FLOW, Record::WITHDRAWN),
            Action::Schedule(schedule, sample) => {
                let stored = first_occurrence(schedule, first)?;
                entry.push_schedule(&schedule.name, Some((&stored, sample)));
                return Ok(WriteOutcome::Scheduled { time: first, due: stored.due });
            }
            Action::Cancel { name, .. } => entry.push_schedule(name, None),
        }
    }
    if let Some((topic, time)) = conditional_topic.zip(last_on_conditional_topic) {
        entry.add_conditional_topic(topic, time);
    }
    Ok(WriteOutcome::Stored(first))
}

/// A new schedule as it is stored at `time`. The error is for a cron line that is never due.
fn first_occurrence(
    schedule: &NewSchedule,
    time: Timestamp,
) -> Result<StoredSchedule, WriteOutcome> {
    let (due, cron) = match &schedule.timing {
        Timing::After(delay) => (time + *delay, None),
        Timing::At(due) => (*due, None),
        Timing::Cron(line) => {
            let never =
                || format!("the cron line {:?} is never due; check its day and month", line.line);
            let due = line.parse().ok().and_then(|cron| cron.next_after(time));
            (due.ok_or_else(|| WriteOutcome::Refused(never().into()))?, Some(line.clone()))
        }
    };
    let principal = schedule.principal.clone();
    Ok(StoredSchedule { due, owner_id: principal.owner_id(), cron, principal })
}
