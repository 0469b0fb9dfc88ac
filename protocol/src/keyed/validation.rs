//! Checks writes against the limits and against their user's rights. Clients, gateways and brokers
//! all use these checks, so a bad write gets the same error wherever it is caught.

use std::collections::BTreeSet;
use std::time::Duration;

use super::key::{KeyChange, check_key_topic, split_key_topic};
use super::schedule::{Timing, check_schedule_name};
use super::write::{Action, MAX_WRITES_PER_BATCH, NewSample, Write, Writes};
use crate::access::{BUCKET_PREFIX, Grant, Principal};
use crate::model::Refusal;
use crate::topic::{TopicError, check_topic};
use crate::{Batch, Flow, LaneId, Limits, Priority, Record, Retention, decode_attributes};

/// The most actions in one write.
pub const MAX_ACTIONS: usize = 100_000;
/// The most keys, conditions and ids in one write, all together. A leader looks each of them up.
pub const MAX_KEYED_ITEMS: usize = 10_000;
/// The most bytes in an id.
pub const MAX_ID_BYTES: usize = 1024;

/// The writes of a batch that a client has sent for `lane`, one of `lanes` in the cluster. The error
/// describes a batch that no library sends.
pub fn decode_batch(
    batch: &Batch,
    lane: LaneId,
    lanes: u8,
) -> Result<Vec<Write<'_>>, &'static str> {
    if !(1..=MAX_WRITES_PER_BATCH).contains(&batch.count) || !(1..1 << 62).contains(&batch.sequence)
    {
        return Err("a batch is misnumbered");
    }
    if lane.0 >= lanes {
        return Err("there is no such lane");
    }
    let mut rest = Writes(&batch.body);
    let mut writes = Vec::with_capacity(batch.count as usize);
    for _ in 0..batch.count {
        if batch.body.len() - rest.0.len() >= Batch::FULL_BYTES {
            return Err("a batch is overfull");
        }
        let write = rest.next().ok_or("a batch holds a malformed write")?;
        if batch.flow != (Flow { priority: write.priority(), ..Write::FLOW }) {
            return Err("a write is in the wrong flow");
        }
        // Neighbouring writes often share a topic, which is then hashed once.
        let is_known = writes.last().is_some_and(|last: &Write<'_>| is_same_home(last, &write));
        if !is_known && write.home_lane(lanes) != lane {
            return Err("a write is not for its home lane");
        }
        writes.push(write);
    }
    if !rest.0.is_empty() {
        return Err("a batch holds more writes than it counts");
    }
    Ok(writes)
}

/// Whether two writes have the same home topic or the same bucket.
fn is_same_home(one: &Write<'_>, other: &Write<'_>) -> bool {
    let (one, other) = (one.home_topic(), other.home_topic());
    one == other || bucket_of(&one).is_some_and(|bucket| bucket_of(&other) == Some(bucket))
}

fn bucket_of(topic: &str) -> Option<&str> {
    split_key_topic(topic).map(|(bucket, _)| bucket)
}

fn invalid(problem: impl Into<String>) -> Result<(), Refusal> {
    Err(Refusal::Invalid(problem.into()))
}

/// Checks all that needs no knowledge of the user or the lane.
pub fn validate_write(write: &Write<'_>, limits: &Limits) -> Result<(), Refusal> {
    check_size(write, limits)?;
    for action in &write.actions {
        check_action(action, limits)?;
    }
    check_home(write, limits)?;
    check_form_of_ids(write)
}

/// Checks that the user may make the write.
pub fn authorize_write(write: &Write<'_>, grant: &Grant) -> Result<(), Refusal> {
    let check_principal = |principal: &Principal| {
        if *principal == grant.principal() {
            return Ok(());
        }
        Err(Refusal::Denied("the user's role has changed since the request was made".into()))
    };
    for action in &write.actions {
        match action {
            Action::Publish(sample) => grant.check_publish(&sample.topic, sample.flow.priority)?,
            // A key has no priority of the user's choosing, so no quota on priority applies.
            Action::Put { topic, .. } | Action::Delete(topic) => {
                grant.check_write(topic, Priority::LOWEST)?
            }
            Action::Schedule(schedule, sample) => {
                check_principal(&schedule.principal)?;
                grant.check_publish(&sample.topic, sample.flow.priority)?;
            }
            Action::Cancel { principal, .. } => check_principal(principal)?,
        }
    }
    // A failed condition reveals a revision, which a user who may write the topic could learn anyway.
    for condition in &write.conditions {
        if grant.check_write(&condition.topic, Priority::LOWEST).is_err() {
            grant.check_read(&condition.topic)?;
        }
    }
    Ok(())
}

/// Checks the numbers of a write's parts, and their size in all.
fn check_size(write: &Write<'_>, limits: &Limits) -> Result<(), Refusal> {
    let Write { ids, conditions, actions } = write;
    if actions.is_empty() {
        return invalid("a transaction needs at least one sample, put or delete");
    }
    let keys = actions.iter().filter(|action| action.is_on_key()).count();
    if actions.len() > MAX_ACTIONS || keys + conditions.len() + ids.len() > MAX_KEYED_ITEMS {
        return Err(Refusal::Refused(format!(
            "an atomic batch or transaction may have {MAX_ACTIONS} samples, and {MAX_KEYED_ITEMS} keys, conditions and ids; split it"
        )));
    }
    let mut payload_bytes = 0;
    let mut other_bytes = ids.iter().map(|id| id.len()).sum::<usize>()
        + conditions.iter().map(|condition| 16 + condition.topic.len()).sum::<usize>();
    for action in actions {
        let (topic, attributes, payload): (&str, &[u8], &[u8]) = match action {
            Action::Publish(sample) | Action::Schedule(_, sample) => {
                (&sample.topic, &sample.attributes, &sample.payload)
            }
            Action::Put { topic, attributes, value, .. } => (topic, attributes, value),
            Action::Delete(topic) => (topic, &[], &[]),
            Action::Cancel { .. } => ("", &[], &[]),
        };
        payload_bytes += payload.len();
        other_bytes += 24 + topic.len() + attributes.len();
    }
    if let Err(limit) = limits.check_payload(payload_bytes) {
        let advice = if actions.len() > 1 { ", for all samples together; split them" } else { "" };
        return Err(Refusal::Refused(format!("{limit}{advice}")));
    }
    // The write must fit a frame. See `Limits::frame_bytes`.
    let max_bytes = limits.payload_bytes + limits.payload_bytes / 2;
    let allowance = limits.attribute_bytes + limits.topic_bytes + Batch::FULL_BYTES;
    if actions.len() + conditions.len() > 2 && payload_bytes + other_bytes > max_bytes + allowance {
        return Err(Refusal::Refused(format!(
            "an atomic batch or transaction may have {max_bytes} bytes with its topics and attributes (one and a half times the setting limits.payload-bytes); split it"
        )));
    }
    Ok(())
}

fn check_action(action: &Action<'_>, limits: &Limits) -> Result<(), Refusal> {
    match action {
        Action::Publish(sample) => check_sample(sample, limits),
        Action::Put { topic, attributes, value, ttl } => {
            check_key_topic(topic)?;
            let retention = Retention::Retained;
            let record =
                Record { topic, attributes, expires_after_us: None, retention, payload: value };
            check_record(&record, limits)?;
            if *ttl == Some(Duration::ZERO) {
                return invalid("a TTL must be above zero");
            }
            let attributes = decode_attributes(attributes).unwrap_or_default();
            match KeyChange::ATTRIBUTES.iter().find(|name| attributes.get(name).is_some()) {
                Some(name) => invalid(format!("only Tidings sets the attribute {name} of a key")),
                None => Ok(()),
            }
        }
        Action::Delete(topic) => check_key_topic(topic),
        Action::Schedule(schedule, sample) => {
            check_schedule_name(&schedule.name)?;
            if let Timing::Cron(line) = &schedule.timing {
                line.parse()?;
            }
            check_sample(sample, limits)
        }
        Action::Cancel { name, .. } => check_schedule_name(name),
    }
}

fn check_sample(sample: &NewSample<'_>, limits: &Limits) -> Result<(), Refusal> {
    if !sample.flow.is_stored() {
        return Err(Refusal::Refused(format!(
            "a best-effort sample is not stored, so the one on {:?} cannot have an id, a condition or a schedule, or be in an atomic batch",
            sample.topic
        )));
    }
    if sample.topic.starts_with(BUCKET_PREFIX) {
        // Even an unrestricted grant refuses this, in the same words as for an ordinary publish.
        return Grant::anonymous().check_publish(&sample.topic, sample.flow.priority);
    }
    check_record(&sample.record(), limits)
}

/// Checks a record's topic and sizes. What is past a limit is refused, and a bad topic is invalid.
fn check_record(record: &Record<'_>, limits: &Limits) -> Result<(), Refusal> {
    record.check(limits).map_err(|problem| match check_topic(record.topic, limits) {
        Ok(()) | Err(TopicError::Limit(_)) => Refusal::Refused(problem),
        Err(error) => Refusal::Invalid(format!("bad topic {:?}: {error}", record.topic)),
    })
}

/// Checks that one lane has all that the write depends on.
fn check_home(write: &Write<'_>, limits: &Limits) -> Result<(), Refusal> {
    let Write { conditions, actions, .. } = write;
    if actions.iter().any(|action| matches!(action, Action::Schedule(..) | Action::Cancel { .. })) {
        if actions.len() > 1 || !conditions.is_empty() {
            return invalid(
                "a schedule cannot have a condition, or be in an atomic batch or transaction",
            );
        }
        return Ok(());
    }
    let home = write.home_topic();
    let mut keys = actions.iter().filter(|action| action.is_on_key()).map(Action::topic);
    let Some(bucket) = bucket_of(&home) else {
        let is_published = || actions.iter().any(|action| action.topic() == home);
        if conditions.len() > 1 || keys.next().is_some() || !is_published() {
            return invalid(
                "a transaction may have conditions on the keys of one bucket, or else one condition on a topic that it publishes on",
            );
        }
        return Ok(());
    };
    for condition in conditions {
        check_key_topic(&condition.topic)?;
        limits.check_topic(condition.topic.len())?;
    }
    let is_in_bucket = |topic: &str| bucket_of(topic) == Some(bucket);
    if !keys.all(|topic| is_in_bucket(&topic))
        || !conditions.iter().all(|condition| is_in_bucket(&condition.topic))
    {
        return invalid("a transaction may use the keys of only one bucket");
    }
    Ok(())
}

fn check_form_of_ids(write: &Write<'_>) -> Result<(), Refusal> {
    let Write { ids, actions, .. } = write;
    if ids.iter().any(|id| !(1..=MAX_ID_BYTES).contains(&id.len())) {
        return invalid(format!("an id is from 1 to {MAX_ID_BYTES} bytes"));
    }
    if ids.len() <= 1 {
        return Ok(());
    }
    let home = write.home_topic();
    if ids.len() != actions.len() || actions.iter().any(|action| action.topic() != home) {
        return invalid(
            "the samples of an atomic batch may have ids of their own only if all do, and all are on one topic; give the batch one id",
        );
    }
    let mut seen = BTreeSet::new();
    match ids.iter().find(|&id| !seen.insert(id)) {
        Some(id) => invalid(format!("the id {id:?} is in the atomic batch twice")),
        None => Ok(()),
    }
}
