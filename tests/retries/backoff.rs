//! When a sample that has failed comes again, and what goes on meanwhile.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use tidings_client::{Error, Event, Reliability, Sample, Subscription};

use super::{HOUR, coordinator, member};
use crate::rig::{Cluster, next_event, next_sample, store_numbers};

/// Cluster time and this process's clock may differ by this much over a wait.
const CLOCK_SLACK: Duration = Duration::from_millis(50);

/// The next sample, past any events about the cluster's failures.
async fn next_job(member: &mut Subscription) -> Sample {
    loop {
        if let Event::Sample(sample) = next_event(member).await.expect("it has not ended") {
            return sample;
        }
    }
}

#[tokio::test]
async fn each_retry_waits_for_its_step_and_the_last_step_repeats() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let steps = [200, 700].map(Duration::from_millis);
    let mut dead = client.subscribe("$dead/g").await.unwrap();
    let mut jobs = member(&client).max_attempts(4).backoff(steps).await.unwrap();
    store_numbers(&client, |_| "jobs/a".into(), 0..1).await;
    let mut sample = next_sample(&mut jobs).await;
    for (attempt, step) in (2..).zip([steps[0], steps[1], steps[1]]) {
        let refused_at = Instant::now();
        sample.refuse("not yet").await.unwrap();
        sample = next_sample(&mut jobs).await;
        assert_eq!(sample.attempt(), Some(attempt));
        assert!(refused_at.elapsed() + CLOCK_SLACK >= step, "attempt {attempt} came early");
    }
    sample.refuse("never").await.unwrap();
    assert_eq!(next_sample(&mut dead).await.attributes().text("tidings-reason"), Some("never"));
    assert_eq!(cluster.json(&["subscriptions", "show", "g"])["backoff"], "200ms,700ms");
}

#[tokio::test]
async fn a_member_can_choose_the_delay_or_give_up_at_once() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let mut dead = client.subscribe("$dead/g").await.unwrap();
    let mut jobs = member(&client).key("$topic").backoff([HOUR]).await.unwrap();
    store_numbers(&client, |_| "jobs/a".into(), 0..2).await;
    let first = next_sample(&mut jobs).await;
    let too_long = first.refuse_for("later", 8 * 24 * HOUR).await;
    assert!(matches!(too_long, Err(Error::Invalid(_))), "{too_long:?}");
    let (refused_at, delay) = (Instant::now(), Duration::from_millis(400));
    first.refuse_for("later", delay).await.unwrap();

    let again = next_sample(&mut jobs).await;
    assert_eq!((again.json(), again.attempt()), (Ok(0), Some(2)));
    assert!(refused_at.elapsed() + CLOCK_SLACK >= delay);
    again.give_up("hopeless").await.unwrap();
    let attributes = next_sample(&mut dead).await.attributes();
    assert_eq!(attributes.text("tidings-reason"), Some("hopeless"));
    assert_eq!(attributes.get("tidings-attempts"), Some(&2.into()));
    assert_eq!(next_sample(&mut jobs).await.json(), Ok(1));
}

#[tokio::test]
async fn a_sample_is_not_taken_from_a_member_that_says_it_is_still_working() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let timeout = Duration::from_secs(2);
    let mut jobs = member(&client).ack_timeout(timeout).backoff([Duration::ZERO]).await.unwrap();
    store_numbers(&client, |_| "jobs/a".into(), 0..1).await;
    let slow = next_sample(&mut jobs).await;
    let began = Instant::now();
    while began.elapsed() < timeout * 2 {
        slow.still_working().unwrap();
        let event = tokio::time::timeout(timeout / 20, jobs.next()).await;
        assert!(event.is_err(), "{event:?}");
    }
    // Once the member falls quiet the timeout runs out, and the member can learn of that.
    assert_eq!(next_sample(&mut jobs).await.attempt(), Some(2));
    assert!(matches!(slow.still_working(), Err(Error::Refused(_))));
}

#[tokio::test]
async fn a_members_choices_are_refused_where_they_cannot_apply() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let mut durable = client.subscribe("jobs/+").durable("d").await.unwrap();
    let mut lossy = member(&client).reliability(Reliability::BestEffort).await.unwrap();
    store_numbers(&client, |_| "jobs/a".into(), 0..1).await;
    let held = next_sample(&mut durable).await;
    let unrepeated = next_sample(&mut lossy).await;
    let results = [
        (held.refuse_for("no", HOUR).await, "only a member of a shared group"),
        (held.give_up("no").await, "only a member of a shared group"),
        (held.still_working(), "only a sample of a shared group"),
        (unrepeated.refuse_for("no", HOUR).await, "best-effort"),
        (unrepeated.give_up("no").await, "best-effort"),
        (client.subscribe("a").backoff([HOUR]).await.map(drop), "is for a shared group"),
        (member(&client).backoff([]).await.map(drop), "from 1 to 32 steps"),
    ];
    for (result, cause) in results {
        assert!(matches!(&result, Err(Error::Invalid(text)) if text.contains(cause)), "{result:?}");
    }
    cluster.run_line("sub a --group h --count 0");
    for (line, status, cause) in [
        ("sub a --backoff 1s", 2, "need --group"),
        ("sub a --group h --backoff 1s,,2s", 2, "a duration looks like"),
        ("sub a --group h --backoff 8d", 2, "7 days at most"),
        ("sub a --group h --backoff 0", 4, "a back-off of 1s,5s,15s,40s"),
    ] {
        cluster.run(&Vec::from_iter(line.split(' '))).exited_with(status, cause);
    }
}

#[tokio::test]
async fn attempts_and_due_times_survive_the_loss_of_the_coordinator_and_of_every_node() {
    let mut cluster = Cluster::start(3);
    let client = cluster.client().await;
    let mut jobs = member(&client).backoff([HOUR]).await.unwrap();
    store_numbers(&client, |_| "jobs/a".into(), 0..2).await;
    next_job(&mut jobs).await.refuse("for the rest of the test").await.unwrap();
    let mut sample = next_job(&mut jobs).await;
    let delay = Duration::from_secs(8);
    for (attempt, kills_all) in [(2, false), (3, true)] {
        let leader = coordinator(&cluster);
        let refused_at = Instant::now();
        sample.refuse_for("later", delay).await.unwrap();
        // The member that knows of the refusal goes too, so only the lane can remember it.
        jobs.close().await.unwrap();
        if kills_all {
            cluster.kill_all();
            cluster.restart_all();
        } else {
            cluster.kill(leader);
            cluster.restart(leader);
        }
        cluster.await_health();
        jobs = member(&client).backoff([HOUR]).await.unwrap();
        sample = next_job(&mut jobs).await;
        assert_eq!((sample.json(), sample.attempt()), (Ok(1), Some(attempt)));
        assert!(refused_at.elapsed() + CLOCK_SLACK >= delay, "attempt {attempt} came early");
    }
    sample.ack().await.unwrap();
    assert_eq!(cluster.json(&["subscriptions", "show", "g"])["retrying"], 1);
}

#[tokio::test]
async fn a_refusal_that_its_coordinator_never_saved_counts_at_the_next() {
    let mut cluster = Cluster::start(3);
    let client = cluster.client().await;
    let mut jobs = member(&client).await.unwrap();
    store_numbers(&client, |_| "jobs/a".into(), 0..1).await;
    let sample = next_job(&mut jobs).await;
    cluster.kill(coordinator(&cluster));
    let (refused_at, delay) = (Instant::now(), Duration::from_secs(4));
    sample.refuse_for("later", delay).await.unwrap();
    loop {
        // The new coordinator may have repeated the first attempt before it heard of the refusal.
        let again = next_job(&mut jobs).await;
        if again.attempt() == Some(2) {
            break;
        }
        again.refuse_for("later", Duration::ZERO).await.unwrap();
    }
    assert!(refused_at.elapsed() + CLOCK_SLACK >= delay);
}

#[tokio::test]
async fn a_sample_whose_member_leaves_is_handed_on_at_once_only_the_first_time() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    store_numbers(&client, |_| "jobs/a".into(), 0..1).await;
    for attempt in [1, 2] {
        let mut jobs = member(&client).backoff([HOUR]).await.unwrap();
        assert_eq!(next_sample(&mut jobs).await.attempt(), Some(attempt));
        jobs.close().await.unwrap();
    }
    let mut jobs = member(&client).backoff([HOUR]).await.unwrap();
    store_numbers(&client, |_| "jobs/a".into(), 1..2).await;
    assert_eq!(next_sample(&mut jobs).await.json(), Ok(1));
}

#[tokio::test]
async fn other_samples_flow_while_20_000_wait_for_a_retry_and_after_a_restart() {
    const WAITING: u32 = 20_000;
    let mut cluster = Cluster::start(1);
    let client = cluster.client().await;
    let join = || member(&client).backoff([HOUR]).max_unacked(2048);
    let mut jobs = join().await.unwrap();
    store_numbers(&client, |_| "jobs/a".into(), 0..2 * WAITING).await;
    let stored_before = cluster.stored_bytes(0);
    // Every other sample fails, so that each leaves a hole of its own in the cursor.
    let mut refusals = tokio::task::JoinSet::new();
    let mut seen = BTreeSet::new();
    while seen.len() < 2 * WAITING as usize {
        let sample = next_job(&mut jobs).await;
        let number: u32 = sample.json().unwrap();
        seen.insert(number);
        if number.is_multiple_of(2) {
            refusals.spawn(async move { sample.refuse("not yet").await.unwrap() });
        } else {
            sample.send_ack().unwrap();
        }
    }
    refusals.join_all().await;
    for number in 2 * WAITING..2 * WAITING + 100 {
        store_numbers(&client, |_| "jobs/a".into(), number..number + 1).await;
        let sample = next_job(&mut jobs).await;
        assert_eq!(sample.json(), Ok(number));
        sample.ack().await.unwrap();
    }
    // A hundred saves of the whole cursor would take 40 MB.
    assert!(cluster.stored_bytes(0).saturating_sub(stored_before) < 20 << 20);
    jobs.close().await.unwrap();

    cluster.kill_all();
    cluster.restart_all();
    cluster.await_health();
    let mut jobs = join().await.unwrap();
    store_numbers(&client, |_| "jobs/a".into(), 0..1).await;
    let sample = next_job(&mut jobs).await;
    assert_eq!((sample.json(), sample.attempt()), (Ok(0), Some(1)));
    assert_eq!(client.subscriptions().await.unwrap()[0].retrying, u64::from(WAITING));
}

#[tokio::test]
async fn other_keys_flow_while_50_000_samples_are_queued_behind_one_that_waits() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let mut jobs = member(&client).key("$topic").backoff([HOUR]).await.unwrap();
    store_numbers(&client, |_| "jobs/stuck".into(), 0..50_001).await;
    store_numbers(&client, |_| "jobs/free".into(), 0..3).await;
    next_sample(&mut jobs).await.refuse("not yet").await.unwrap();
    for number in 0..3 {
        let sample = next_sample(&mut jobs).await;
        assert_eq!((sample.topic(), sample.json()), ("jobs/free", Ok(number)));
        sample.ack().await.unwrap();
    }
}

#[tokio::test]
async fn members_are_told_when_too_much_waits_and_nothing_is_lost() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let mut jobs = member(&client).key("$topic").backoff([HOUR]).await.unwrap();
    let large = vec![0u8; 4 << 20];
    for _ in 0..34 {
        client.publish("jobs/stuck").payload(&large).await.unwrap();
    }
    store_numbers(&client, |_| "jobs/free".into(), 0..1).await;
    let first = next_job(&mut jobs).await;
    first.refuse("not yet").await.unwrap();
    let event = next_event(&mut jobs).await;
    assert!(matches!(event, Some(Event::Backlogged { waiting: 32, .. })), "{event:?}");
    // An acknowledgement counts even after a refusal.
    first.ack().await.unwrap();
    let mut topics = Vec::new();
    while topics.len() < 34 {
        let sample = next_job(&mut jobs).await;
        topics.push(sample.topic().to_owned());
        sample.ack().await.unwrap();
    }
    assert_eq!(topics.iter().filter(|topic| *topic == "jobs/free").count(), 1);
}
