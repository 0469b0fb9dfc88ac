//! Explains samples that are not on their topic because a schedule has not published them: one that is
//! still pending, or one whose user had lost the right to publish when it was due.

use tidings_protocol::access::ORIGINAL_TOPIC_ATTRIBUTE;
use tidings_protocol::keyed::{DEAD_SCHEDULES_TOPIC, DUE_ATTRIBUTE, SCHEDULE_ATTRIBUTE};
use tidings_protocol::topic::Pattern;
use tidings_protocol::{Limits, decode_attributes};

use super::history::{MAX_DEAD_LETTERS_READ, record_of, trace_topic};
use super::types::{Explanation, Verdict};
use crate::{Client, Error, Schedule, Timestamp};

/// Schedules are indexed by name, so each must be read to learn its topic. No more than this many are.
const MAX_SCHEDULES_READ: usize = 50_000;

/// What the schedules for a topic say.
pub struct ScheduleFindings {
    /// The denied schedules, and then the pending ones by their due times.
    pub explanations: Vec<Explanation>,
    /// Whether there were too many schedules or dead letters to read them all.
    pub is_partial: bool,
}

/// Finds up to `count` schedules for `topic`, which may be a pattern, that have been denied since a
/// time, and up to `count` that are pending.
pub async fn find_schedules(
    client: &Client,
    topic: &str,
    since: Timestamp,
    count: usize,
) -> Result<ScheduleFindings, Error> {
    let pattern = Pattern::parse(topic, &Limits::CEILING)
        .map_err(|error| tidings_client_core::bad_topic(topic, error))?;
    let mut findings = find_denied(client, &pattern, since).await?;
    findings.explanations.truncate(count);

    let mut schedules = client.schedules().await?;
    let mut pending = Vec::new();
    let mut read = 0;
    while let Some(schedule) = schedules.next().await.transpose()? {
        if read == MAX_SCHEDULES_READ {
            findings.is_partial = true;
            break;
        }
        read += 1;
        if pattern.matches(&schedule.topic) {
            pending.push(schedule);
        }
    }
    pending.sort_by_key(|schedule| schedule.due);
    findings.explanations.extend(pending.into_iter().take(count).map(explain_pending));
    Ok(findings)
}

fn explain_pending(schedule: Schedule) -> Explanation {
    let Schedule { name, topic, due, cron, time_zone, user, .. } = schedule;
    let mut reason =
        format!("it is not stored yet: the schedule {name:?} of the user {user:?} is due at {due}");
    if let Some((line, time_zone)) = cron.zip(time_zone) {
        reason += &format!(", and repeats by {line:?} in {time_zone}");
    }
    Explanation {
        topic: Some(topic),
        schedule: Some(name),
        due: Some(due),
        ..Explanation::new(Verdict::Scheduled, reason)
    }
}

async fn find_denied(
    client: &Client,
    pattern: &Pattern,
    since: Timestamp,
) -> Result<ScheduleFindings, Error> {
    let letters = trace_topic(client, DEAD_SCHEDULES_TOPIC, since, MAX_DEAD_LETTERS_READ).await?;
    let mut explanations = Vec::new();
    for letter in &letters.samples {
        let attributes = decode_attributes(record_of(letter).attributes).unwrap_or_default();
        let text = |name| attributes.text(name).unwrap_or_default();
        let (topic, name) = (text(ORIGINAL_TOPIC_ATTRIBUTE), text(SCHEDULE_ATTRIBUTE));
        if !pattern.matches(topic) {
            continue;
        }
        let reason = format!(
            "the schedule {name:?} was denied when it was due, since {}. Its sample is the dead letter {} on {DEAD_SCHEDULES_TOPIC}",
            text("tidings-reason"),
            letter.stamp
        );
        explanations.push(Explanation {
            topic: Some(topic.to_owned()),
            schedule: Some(name.to_owned()),
            due: text(DUE_ATTRIBUTE).parse().ok(),
            ..Explanation::new(Verdict::Denied, reason)
        });
    }
    Ok(ScheduleFindings {
        explanations,
        is_partial: letters.samples.len() == MAX_DEAD_LETTERS_READ,
    })
}
