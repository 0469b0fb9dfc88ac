//! Finds what a group's cursor does not tell: that a sample waits for a retry, has become a dead letter,
//! or has been redriven.
//!
//! A redrive stores a *copy* of the sample with a new stamp, on a topic that only its group reads.

use tidings_client_core::unexpected_response;
use tidings_protocol::access::REDRIVE_PREFIX;
use tidings_protocol::decode_attributes;
use tidings_protocol::wire::{
    ControlRequest, ControlResponse, GroupSampleState, SharedGroupOptions, TracedSample,
    redriven_record,
};

use super::diagnosis::{GroupFacts, SubscriptionFacts};
use super::history::{MAX_DEAD_LETTERS_READ, record_of, trace_topic};
use super::types::{Explanation, Verdict};
use crate::{Client, Error, Stamp, Timestamp};

/// A sample that fails again after each redrive is followed through no more copies than this.
const MAX_COPIES_FOLLOWED: usize = 16;

/// If `sample` is a redriven copy, the name of its group, and the sample as that group gets it.
pub fn unwrap_copy(sample: &TracedSample) -> Option<(&str, TracedSample)> {
    let record = record_of(sample);
    let inner = sample.record.slice_ref(redriven_record(&record)?);
    let (group, _) = record.topic.strip_prefix(REDRIVE_PREFIX)?.rsplit_once('/')?;
    Some((group, TracedSample { record: inner, ..sample.clone() }))
}

/// What has become of `sample` in the subscription. If the sample was redriven, the verdict is that of
/// its latest copy.
pub async fn find_fate(
    client: &Client,
    facts: &SubscriptionFacts,
    sample: &TracedSample,
    time: Timestamp,
) -> Result<Explanation, Error> {
    let mut explanation = facts.diagnose(sample, time);
    let Some(group) = &facts.group else { return Ok(explanation) };
    let mut latest = sample.clone();
    let mut first_failure = None;
    for copies in 0..=MAX_COPIES_FOLLOWED {
        let letter = match explanation.verdict {
            Verdict::Pending if group.retrying > 0 => {
                let state = state_of(client, group, &latest).await?;
                describe_retry(&mut explanation, state, &facts.status, time);
                None
            }
            Verdict::Acknowledged if group.dead_letters > 0 => {
                check_dead_letters(client, group, latest.stamp, &mut explanation).await?
            }
            _ => None,
        };
        let Some(letter) = letter else { break };
        if group.redriven == 0 || !state_of(client, group, &letter).await?.is_redriven {
            break;
        }
        let copy = find_copy(client, group, &latest, letter.stamp).await?;
        let Some(copy) = copy.filter(|_| copies < MAX_COPIES_FOLLOWED) else {
            explanation.add_remark("It has since been redriven, under a new stamp");
            break;
        };
        let earlier = std::mem::replace(&mut explanation, facts.diagnose(&copy, time));
        first_failure.get_or_insert(earlier.reason);
        latest = copy;
    }
    if let Some(failure) = first_failure {
        let (stamp, reason) = (latest.stamp, &explanation.reason);
        explanation.reason = format!("{failure}. It was redriven as {stamp}, and then {reason}");
    }
    Ok(explanation)
}

async fn state_of(
    client: &Client,
    group: &GroupFacts,
    sample: &TracedSample,
) -> Result<GroupSampleState, Error> {
    let (name, stamp, flow) = (group.name.clone(), sample.stamp, sample.batch.flow);
    match client.request(ControlRequest::GroupSample { name, stamp, flow }).await? {
        ControlResponse::GroupSample(state) => Ok(state),
        _ => Err(unexpected_response()),
    }
}

/// Adds a pending sample's failures to its explanation. `status` says when the group was last heard of.
fn describe_retry(
    explanation: &mut Explanation,
    GroupSampleState { failed_attempts, retry_due, .. }: GroupSampleState,
    status: &str,
    time: Timestamp,
) {
    if failed_attempts == 0 {
        explanation.add_remark("Other samples have failed, and it waits for any that has its key");
        return;
    }
    let failures = match failed_attempts {
        1 => "1 attempt has failed".to_owned(),
        count => format!("{count} attempts have failed"),
    };
    explanation.reason = match retry_due {
        Some(due) if due > time => format!("{failures}, and the group waits to retry it at {due}"),
        Some(due) => format!("{failures}, and a retry has been due since {due}; {status}"),
        None => format!("{failures}, and the group has yet to retry it or give it up; {status}"),
    };
    explanation.attempts = Some(failed_attempts);
    explanation.due = retry_due;
}

/// Corrects an `Acknowledged` explanation if the sample is among the group's dead letters, since a
/// group's cursor also passes the samples that it gives up on. Returns the dead letter.
async fn check_dead_letters(
    client: &Client,
    group: &GroupFacts,
    stamp: Stamp,
    explanation: &mut Explanation,
) -> Result<Option<TracedSample>, Error> {
    let topic = SharedGroupOptions::dead_letter_topic(&group.name);
    let letters = trace_topic(client, &topic, stamp.time(), MAX_DEAD_LETTERS_READ).await?;
    let stamp = stamp.to_string();
    for letter in &letters.samples {
        let attributes = decode_attributes(record_of(letter).attributes).unwrap_or_default();
        if attributes.text("tidings-stamp") == Some(&stamp) {
            let why = attributes.text("tidings-reason").unwrap_or_default();
            let reason = format!("the group gave up on it, and moved it to {topic}: {why}");
            *explanation = Explanation::new(Verdict::Evicted, reason);
            return Ok(Some(letter.clone()));
        }
    }
    let may_have_missed_it =
        letters.samples.len() == MAX_DEAD_LETTERS_READ || !letters.gaps.is_empty();
    if may_have_missed_it {
        explanation.reason += &format!(", unless it was moved to {topic}");
    }
    Ok(None)
}

/// The copy of `sample` that was made from the dead letter `letter`, as the group gets it. A copy does
/// not name its letter, so this is `None` if samples with the same content could be confused.
async fn find_copy(
    client: &Client,
    group: &GroupFacts,
    sample: &TracedSample,
    letter: Stamp,
) -> Result<Option<TracedSample>, Error> {
    let pattern = format!("{REDRIVE_PREFIX}{}/+", group.name);
    let copies = trace_topic(client, &pattern, letter.time(), MAX_DEAD_LETTERS_READ).await?;
    let content_of = |sample: &TracedSample| {
        let record = record_of(sample);
        (record.topic.to_owned(), record.payload.to_vec(), decode_attributes(record.attributes))
    };
    let content = content_of(sample);
    let unwrapped = copies.samples.iter().filter_map(unwrap_copy).map(|(_, copy)| copy);
    let mut alike = unwrapped.filter(|copy| content_of(copy) == content);
    let Some(first) = alike.next() else { return Ok(None) };
    let Some(second) = alike.next() else { return Ok(Some(first)) };
    // The second is no rival if it can be a copy of the first, which has then failed before it was made.
    let mut unused = Explanation::new(Verdict::Acknowledged, "");
    let letter_of_first = check_dead_letters(client, group, first.stamp, &mut unused).await?;
    Ok(letter_of_first.is_some_and(|letter| letter.stamp < second.stamp).then_some(first))
}
