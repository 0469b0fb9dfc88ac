//! Tests of the outbox of keyed writes, against a broker that the test plays itself.

use std::time::Duration;

use tidings_protocol::keyed::{
    Action, Condition, MAX_WRITES_PER_BATCH, NewSample, WriteOutcome, decode_batch, stamp_of_action,
};

use super::*;
use crate::error::Conflict;

const LANES: u8 = 4;
const NOW: Moment = Moment(1_000_000_000);
const TIME: Timestamp = Timestamp(1 << 40);

fn outbox() -> WriteOutbox {
    WriteOutbox::new(PublisherId(7 << 64), LANES, 1 << 20)
}

fn put(bucket: &str, key: usize) -> Write<'static> {
    let topic = format!("$kv/{bucket}/{key}").into();
    let action = Action::Put { topic, attributes: vec![].into(), value: vec![1].into(), ttl: None };
    Write { actions: vec![action], ..Write::default() }
}

/// A bucket whose lane is not that of the bucket `a`.
fn other_bucket() -> String {
    let is_elsewhere =
        |name: &String| put(name, 0).home_lane(LANES) != put("a", 0).home_lane(LANES);
    (0..100).map(|number| format!("b{number}")).find(is_elsewhere).unwrap()
}

fn push(outbox: &mut WriteOutbox, write: &Write<'_>) -> WriteTicket {
    outbox.push(write, &Limits::default(), &Grant::administrator(), NOW, NOW).unwrap().unwrap()
}

/// The batches that are sent at `now`, each of which a broker must accept.
fn sent(outbox: &mut WriteOutbox, now: Moment) -> Vec<Publish> {
    outbox.advance(now);
    let sent = Vec::from_iter(std::iter::from_fn(|| outbox.poll(TIME, now, |_| true)));
    for publish in &sent {
        decode_batch(&publish.batch, publish.lane, LANES).unwrap();
    }
    sent
}

fn answer(outbox: &mut WriteOutbox, publish: &Publish, outcome: Outcome) -> Option<Event> {
    let batch = &publish.batch;
    outbox.handle_outcome(batch.publisher, batch.flow, batch.sequence, outcome, NOW)
}

fn stored(times: &[u32]) -> Outcome {
    Outcome::Written(times.iter().map(|&time| WriteOutcome::Stored(TIME.plus(time))).collect())
}

fn time_of(ticket: &WriteTicket) -> Timestamp {
    ticket.outcome().unwrap().unwrap().stamp.unwrap().time()
}

#[test]
fn each_lane_has_its_own_publisher_and_batches_within_the_limit() {
    let mut outbox = outbox();
    for key in 0..=MAX_WRITES_PER_BATCH as usize {
        push(&mut outbox, &put("a", key));
    }
    push(&mut outbox, &put(&other_bucket(), 0));
    let sent = sent(&mut outbox, NOW);
    let numbers = sent.iter().map(|publish| (publish.batch.sequence, publish.batch.count));
    assert_eq!(Vec::from_iter(numbers), [(1, 512), (1, 1), (513, 1)]);
    assert_eq!(sent[0].batch.publisher, sent[2].batch.publisher);
    assert_ne!(sent[0].batch.publisher, sent[1].batch.publisher);
    assert!(sent.iter().all(|publish| publish.batch.publisher.0 >> 64 == 7));
}

#[test]
fn a_withdrawn_write_is_not_sent_and_its_neighbours_get_their_own_outcomes() {
    let mut outbox = outbox();
    let tickets = [0, 1, 2].map(|key| push(&mut outbox, &put("a", key)));
    assert!(outbox.withdraw(&tickets[1]) && outbox.withdraw(&tickets[1]));
    let sent = sent(&mut outbox, NOW);
    let writes = decode_batch(&sent[0].batch, sent[0].lane, LANES).unwrap();
    assert_eq!(writes, [put("a", 0), put("a", 2)]);
    assert!(!outbox.withdraw(&tickets[0]));
    answer(&mut outbox, &sent[0], stored(&[10, 11]));
    assert_eq!([time_of(&tickets[0]), time_of(&tickets[2])], [TIME.plus(10), TIME.plus(11)]);
    assert_eq!(outbox.buffered_bytes(), 0);
}

#[test]
fn a_batch_whose_writes_were_all_withdrawn_uses_no_numbers_and_holds_up_no_flush() {
    let mut outbox = outbox();
    let ticket = push(&mut outbox, &put("a", 0));
    let flush = outbox.unsettled();
    assert!(outbox.withdraw(&ticket));
    assert!(flush[0].outcome().is_some());
    assert_eq!(outbox.buffered_bytes(), 0);
    push(&mut outbox, &put("a", 1));
    assert_eq!(sent(&mut outbox, NOW)[0].batch.sequence, 1);
}

#[test]
fn a_resend_is_the_same_batch_and_concerns_only_the_publisher_that_it_names() {
    let mut outbox = outbox();
    push(&mut outbox, &put("a", 0));
    push(&mut outbox, &put(&other_bucket(), 0));
    let first = sent(&mut outbox, NOW);
    outbox.handle_resend(Some(first[1].attempt_id()), NOW);
    let again = sent(&mut outbox, NOW);
    assert_eq!(Vec::from_iter(again.iter().map(|publish| &publish.batch)), [&first[1].batch]);

    outbox.handle_resend(None, NOW);
    assert_eq!(sent(&mut outbox, NOW).len(), 2);
    let timeout = outbox.deadline();
    assert_eq!(sent(&mut outbox, timeout).len(), 2);
    outbox.join_broker(&Grant::administrator(), timeout);
    let epochs = sent(&mut outbox, timeout).into_iter().map(|publish| publish.publisher_epoch);
    assert_eq!(Vec::from_iter(epochs), [first[0].publisher_epoch + 1; 2]);
}

#[test]
fn after_its_id_has_expired_a_lane_starts_afresh_and_what_was_sent_is_unknown() {
    let mut outbox = outbox();
    let lost = push(&mut outbox, &put("a", 0));
    let first = sent(&mut outbox, NOW).remove(0);
    let unsent = push(&mut outbox, &put("a", 1));
    answer(&mut outbox, &first, Outcome::PublisherExpired);
    assert!(matches!(lost.outcome(), Some(Err(Error::OutcomeUnknown(_)))));
    let second = sent(&mut outbox, NOW).remove(0);
    assert_ne!(second.batch.publisher, first.batch.publisher);
    assert_eq!(second.batch.sequence, 1);
    answer(&mut outbox, &second, stored(&[1]));
    assert_eq!(time_of(&unsent), TIME.plus(1));
}

#[test]
fn a_write_comes_after_the_last_action_that_another_lane_has_acknowledged() {
    let mut outbox = outbox();
    let actions = (0..3).flat_map(|key| put("a", key).actions).collect();
    push(&mut outbox, &Write { actions, ..Write::default() });
    let first = sent(&mut outbox, NOW).remove(0);
    answer(&mut outbox, &first, stored(&[0]));
    push(&mut outbox, &put("a", 0));
    assert_eq!(sent(&mut outbox, NOW)[0].causal_past, None);
    push(&mut outbox, &put(&other_bucket(), 0));
    let last = stamp_of_action(TIME, 2, first.lane, LANES);
    assert_eq!(sent(&mut outbox, NOW)[0].causal_past, Some(last));
}

#[test]
fn the_causal_past_outside_a_lane_is_the_highest_stamp_of_the_others() {
    let stamps = [(5, 0), (3, 1), (9, 0), (4, 2), (2, 0), (12, 1), (10, 2)]
        .map(|(time, lane)| Stamp::new(Timestamp(time), LaneId(lane)));
    let mut past = CausalPast::default();
    for (index, &stamp) in stamps.iter().enumerate() {
        past.observe(Some(stamp));
        past.observe(None);
        for lane in (0..3).map(LaneId) {
            let others = stamps[..=index].iter().filter(|stamp| stamp.lane() != lane);
            assert_eq!(past.outside(lane), others.copied().max());
        }
    }
}

#[test]
fn a_lifespan_counts_from_the_call() {
    let mut outbox = outbox();
    let sample = NewSample {
        topic: "a".into(),
        attributes: vec![].into(),
        payload: vec![].into(),
        flow: Write::FLOW,
        expires_after_us: Some(10_000),
        is_retained: false,
    };
    let write = Write { actions: vec![Action::Publish(sample)], ..Write::default() };
    let after = |milliseconds| NOW + Duration::from_millis(milliseconds);
    for (called_at, now) in [(NOW, after(3)), (after(4), after(5))] {
        outbox
            .push(&write, &Limits::default(), &Grant::administrator(), called_at, now)
            .unwrap()
            .unwrap();
    }
    let publish = sent(&mut outbox, after(5)).remove(0);
    assert_eq!(publish.batch.origin, TIME - Duration::from_millis(2));
    let lifespan = |write: Write<'_>| match &write.actions[0] {
        Action::Publish(sample) => sample.expires_after_us,
        _ => None,
    };
    let writes = decode_batch(&publish.batch, publish.lane, LANES).unwrap();
    assert_eq!(Vec::from_iter(writes.into_iter().map(lifespan)), [Some(7_000), Some(11_000)]);
}

#[test]
fn a_full_lane_makes_only_its_own_writes_wait() {
    let mut outbox = WriteOutbox::new(PublisherId(1), LANES, 1);
    push(&mut outbox, &put("a", 0));
    assert!(
        outbox.push(&put("a", 1), &Limits::default(), &Grant::administrator(), NOW, NOW).is_none()
    );
    push(&mut outbox, &put(&other_bucket(), 0));
}

#[test]
fn a_missing_right_is_an_error_unless_the_grant_may_be_stale() {
    let mut outbox = outbox();
    let mut grant = Grant::without_rights("ann");
    let denied = outbox.push(&put("a", 0), &Limits::default(), &grant, NOW, NOW);
    assert!(matches!(denied, Some(Err(Error::Denied(_)))));
    grant.may_be_stale = true;
    assert!(outbox.push(&put("a", 0), &Limits::default(), &grant, NOW, NOW).is_none());
    assert!(sent(&mut outbox, NOW).is_empty());
}

#[test]
fn a_failed_condition_is_named_by_its_ticket_or_else_by_an_event() {
    let condition = |key| Condition { topic: format!("$kv/a/{key}").into(), expected: None };
    let write = Write { conditions: vec![condition(1), condition(2)], ..put("a", 0) };
    let failed = WriteOutcome::ConditionFailed { index: 1, current: Some(TIME) };
    let failed = Outcome::Written([failed].into());
    let mut outbox = outbox();

    let ticket = push(&mut outbox, &write);
    let publish = sent(&mut outbox, NOW).remove(0);
    assert!(answer(&mut outbox, &publish, failed.clone()).is_none());
    let current = Some(Stamp::new(TIME, publish.lane));
    let conflict = Conflict::Condition { topic: "$kv/a/2".into(), current };
    assert_eq!(ticket.outcome(), Some(Err(Error::Conflict(conflict))));

    push(&mut outbox, &write);
    let publish = sent(&mut outbox, NOW).remove(0);
    assert!(matches!(answer(&mut outbox, &publish, failed), Some(Event::Refused { count: 1, .. })));
}
