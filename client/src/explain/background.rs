//! Adds to an explanation what is true of its sample whoever the subscriber is: the schedule that
//! published it, or what has become of the key that it wrote.

use tidings_protocol::access::ORIGINAL_TOPIC_ATTRIBUTE;
use tidings_protocol::keyed::{
    DEAD_SCHEDULES_TOPIC, DUE_ATTRIBUTE, KeyChange, MISSED_ATTRIBUTE, SCHEDULE_ATTRIBUTE,
    split_key_topic,
};
use tidings_protocol::wire::TracedSample;
use tidings_protocol::{Attributes, Value, decode_attributes};

use super::history::{record_of, trace_next_on_topic};
use super::types::Explanation;
use crate::{Client, Error};

/// Adds the background of `sample`. `later` has samples that follow it, as far as they are fetched, with
/// none of its topic left out.
pub async fn add_background(
    client: &Client,
    sample: &TracedSample,
    later: &[TracedSample],
    explanation: &mut Explanation,
) -> Result<(), Error> {
    let record = record_of(sample);
    let attributes = decode_attributes(record.attributes).unwrap_or_default();
    let Some((bucket, key)) = split_key_topic(record.topic) else {
        add_schedule(record.topic, &attributes, explanation);
        return Ok(());
    };
    let remark = match KeyChange::of(&attributes) {
        KeyChange::Deleted => format!("It records that the key {key:?} was deleted"),
        KeyChange::Expired => format!("It records that the key {key:?} expired"),
        KeyChange::Put { .. } => {
            match later.iter().find(|next| record_of(next).topic == record.topic) {
                Some(next) => describe_successor(key, next),
                None => describe_latest_put(client, (bucket, key), sample).await?,
            }
        }
    };
    explanation.add_remark(&remark);
    Ok(())
}

fn add_schedule(topic: &str, attributes: &Attributes, explanation: &mut Explanation) {
    let Some((name, due)) = attributes.text(SCHEDULE_ATTRIBUTE).zip(attributes.text(DUE_ATTRIBUTE))
    else {
        return;
    };
    let mut remark = format!("It comes from the schedule {name:?}, which was due at {due}");
    if let Some(Value::Integer(missed @ 1..)) = attributes.get(MISSED_ATTRIBUTE) {
        remark += &format!(" and had missed {missed} earlier due times");
    }
    if topic == DEAD_SCHEDULES_TOPIC {
        let text = |name| attributes.text(name).unwrap_or_default();
        remark += &format!(
            ". It is a dead letter, and not on {:?}, since {}",
            text(ORIGINAL_TOPIC_ATTRIBUTE),
            text("tidings-reason")
        );
    }
    explanation.add_remark(&remark);
    explanation.schedule = Some(name.to_owned());
    explanation.due = explanation.due.or(due.parse().ok());
}

/// Says how `next`, which is the next stored sample of a key, has ended the key's value.
fn describe_successor(key: &str, next: &TracedSample) -> String {
    let attributes = decode_attributes(record_of(next).attributes).unwrap_or_default();
    let change = match KeyChange::of(&attributes) {
        KeyChange::Put { .. } => "was replaced",
        KeyChange::Deleted => "was deleted",
        KeyChange::Expired => "expired",
    };
    format!("The key {key:?} no longer has this value: it {change} at revision {}", next.stamp)
}

/// Says what has become of a put whose successor, if it has one, is not fetched yet.
async fn describe_latest_put(
    client: &Client,
    (bucket, key): (&str, &str),
    put: &TracedSample,
) -> Result<String, Error> {
    let present = client.bucket(bucket)?.get(key).await?;
    if let Some(entry) = present.as_ref().filter(|entry| entry.revision == put.stamp) {
        let until = entry.expires.map(|time| format!(", until {time}")).unwrap_or_default();
        return Ok(format!("It is the present value of the key {key:?}{until}"));
    }
    Ok(match (trace_next_on_topic(client, put).await?, present) {
        (Some(next), _) => describe_successor(key, &next),
        (None, Some(entry)) => {
            format!("The key {key:?} was replaced, and now has the revision {}", entry.revision)
        }
        (None, None) => format!("The key {key:?} has since expired or been deleted"),
    })
}
