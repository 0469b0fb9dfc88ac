//! What a shared group stores in place of a sample that it has given up on, and how a redrive gets the
//! sample back from that.

use tidings_protocol::access::ORIGINAL_TOPIC_ATTRIBUTE;
use tidings_protocol::format::encode;
use tidings_protocol::topic::check_topic;
use tidings_protocol::wire::SharedGroupOptions;
use tidings_protocol::{
    Attributes, Batch, Flow, Limits, Order, PublisherId, Record, Retention, Timestamp,
    decode_attributes, encode_attributes,
};

use super::backlog::Job;
use crate::log::Failure;

const REASON_ATTRIBUTE: &str = "tidings-reason";
const STAMP_ATTRIBUTE: &str = "tidings-stamp";
const ATTEMPTS_ATTRIBUTE: &str = "tidings-attempts";

/// The group's `number`th dead letter. It keeps the sample's payload, attributes and priority, and
/// has no lifespan. Added attributes give the reason, the number of attempts, and the sample's own
/// topic and stamp.
pub fn dead_letter(
    group: &str,
    number: u64,
    job: &Job,
    failure: &Failure,
    now: Timestamp,
) -> Batch {
    let batch = &job.run.batch;
    let topic = &SharedGroupOptions::dead_letter_topic(group);
    let (record, _) = batch.records().next().expect("a job has a sample");
    let mut attributes = decode_attributes(record.attributes).unwrap_or_default();
    let reason = failure.final_reason.as_deref().unwrap_or("its last attempt failed");
    attributes.insert(REASON_ATTRIBUTE, reason);
    // Access to the dead letter depends on the sample's topic.
    attributes.insert(ORIGINAL_TOPIC_ATTRIBUTE, record.topic);
    attributes.insert(STAMP_ATTRIBUTE, job.stamp().to_string());
    attributes.insert(ATTEMPTS_ATTRIBUTE, failure.attempts);
    let attributes = &encode(&attributes);
    let mut body = Vec::new();
    Record { topic, attributes, expires_after_us: None, retention: Retention::None, ..record }
        .append_to(&mut body);
    let flow = Flow { order: Order::Publisher, ..batch.flow };
    Batch {
        publisher: PublisherId::named(topic),
        flow,
        sequence: number,
        count: 1,
        origin: now,
        body: body.into(),
    }
}

/// The encoded record of the sample that a group's or a stage's dead letter stands for. `None` if the
/// letter names no valid topic.
pub fn original_record(letter: &Record<'_>) -> Option<Vec<u8>> {
    let marked = decode_attributes(letter.attributes)?;
    let topic = marked.text(ORIGINAL_TOPIC_ATTRIBUTE)?;
    check_topic(topic, &Limits::CEILING).ok()?;
    let marks = [REASON_ATTRIBUTE, ORIGINAL_TOPIC_ATTRIBUTE, STAMP_ATTRIBUTE, ATTEMPTS_ATTRIBUTE];
    let mut own = Attributes::default();
    for (name, value) in marked.iter().filter(|(name, _)| !marks.contains(name)) {
        own.insert(name, value.clone());
    }
    let attributes = &encode_attributes(&own, &Limits::CEILING).ok()?;
    Some(encode(&Record { topic, attributes, payload: letter.payload, ..Record::WITHDRAWN }))
}
