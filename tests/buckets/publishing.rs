//! Samples with ids, conditions and schedules, and atomic batches.

use std::time::Duration;

use tidings_client::{
    Client, Conflict, Error, Event, Priority, QosRule, Reliability, Rights, Role, Timestamp,
};

use super::{assert_fails, current_of, history_of};
use crate::rig::{Cluster, TIMEOUT, next_sample, wait_for};

const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test]
async fn a_sample_is_stored_once_for_its_id_and_only_if_its_condition_holds() {
    let cluster = Cluster::start(3);
    let (one, other) = (cluster.client_of(0).await, cluster.client_of(1).await);
    let first = one.publish("t").payload("a").id("1").written().await.unwrap();
    let repeat = other.publish("t").payload("a").id("1").written().await.unwrap();
    assert_eq!((first.is_duplicate, repeat.is_duplicate, repeat.stamp), (false, true, first.stamp));
    let reused = Error::Conflict(Conflict::Id { first: first.stamp.unwrap() });
    assert_eq!(other.publish("t").payload("b").id("1").await, Err(reused));
    assert!(!other.publish("u").payload("b").id("1").written().await.unwrap().is_duplicate);

    let opened = one.publish("t").if_last(None).await.unwrap();
    assert_eq!(current_of(other.publish("t").if_last(None).await), opened);
    let next = other.publish("t").if_last(opened).await.unwrap();
    assert_eq!(current_of(one.publish("t").if_last(opened).await), next);
    let stamps = Vec::from_iter(history_of(&one, "t").await.iter().map(|sample| sample.stamp()));
    assert_eq!(stamps, [first.stamp, opened, next]);

    drop(one.publish("t").if_last(None).send().await.unwrap());
    let event = tokio::time::timeout(TIMEOUT, one.next_event()).await.unwrap();
    assert!(matches!(event, Some(Event::Refused { count: 1, .. })), "{event:?}");
}

#[tokio::test]
async fn options_that_cannot_be_honoured_together_are_refused_and_store_nothing() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let sample = || client.publish("t");
    assert_fails(sample().id("1").reliability(Reliability::BestEffort).await, "best-effort");
    assert_fails(sample().id("1").sequence(1).await, "sequence number");
    assert_fails(sample().id("").await, "an id is from 1");
    assert_fails(sample().delay(HOUR).if_last(None).await, "cannot have a condition");
    assert_fails(sample().delay(HOUR).cron("* * * * *").await, "only one of");
    assert_fails(sample().schedule("name").await, "needs a delay");
    assert_fails(sample().cron("every day").await, "bad cron line");
    assert_fails(sample().cron("0 6 * * *").time_zone("Mars/Olympus").await, "no time zone");
    assert_fails(sample().cron("0 6 30 2 *").await, "never due");
    assert_fails(sample().id("1").request().await, "cannot have an id");
    assert_fails(sample().delay(HOUR).request().await, "cannot be scheduled");
    assert!(history_of(&client, "t").await.is_empty());
    assert!(client.schedules().await.unwrap().next().await.is_none());
}

#[tokio::test]
async fn a_request_may_have_a_condition() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let mut requests = client.subscribe("t").await.unwrap();
    let replier = async {
        let request = next_sample(&mut requests).await;
        client.reply(&request).unwrap().payload("yes").await.unwrap();
        request.stamp()
    };
    let (reply, stamp) = tokio::join!(client.publish("t").if_last(None).request(), replier);
    assert_eq!(reply.unwrap().payload(), b"yes");
    assert_eq!(current_of(client.publish("t").if_last(None).request().await), stamp);
}

#[tokio::test]
async fn qos_rules_apply_to_keyed_samples_and_not_to_keys() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let mut urgent = QosRule::new("urgent");
    urgent.priority = Some(Priority::HIGHEST);
    client.set_qos_rule(urgent).await.unwrap();
    for pattern in ["lossy", "$kv/#"] {
        let mut rule = QosRule::new(pattern);
        rule.reliability = Some(Reliability::BestEffort);
        client.set_qos_rule(rule).await.unwrap();
    }
    let client = cluster.client().await;
    wait_for("the rules", || client.qos_rules().len() == 3);
    client.publish("urgent").id("1").await.unwrap();
    assert_eq!(history_of(&client, "urgent").await[0].priority(), Priority::HIGHEST);
    client.publish("urgent").delay(HOUR).schedule("s").await.unwrap();
    assert_eq!(client.schedule("s").await.unwrap().unwrap().priority, Priority::HIGHEST);
    assert_fails(client.publish("lossy").id("1").await, "a QoS rule");
    client.bucket("b").unwrap().put("k", "1").await.unwrap();
}

#[tokio::test]
async fn what_a_named_publisher_sends_after_an_acknowledgement_is_stamped_later_in_any_lane() {
    let cluster = Cluster::start(3);
    let client = Client::connect(cluster.context()).publisher("named").await.unwrap();
    let mut stamps = Vec::new();
    for number in 0..30 {
        let name = format!("t{number}");
        stamps.push(client.publish(&name).await.unwrap().unwrap());
        stamps.push(client.publish(&name).id("1").await.unwrap().unwrap());
        stamps.push(client.bucket(&name).unwrap().put("k", "").await.unwrap());
    }
    assert!(stamps.is_sorted() && stamps.iter().any(|stamp| stamp.lane() != stamps[0].lane()));
}

#[tokio::test]
async fn an_atomic_batch_of_forty_thousand_samples_is_delivered_with_the_stamps_that_it_returned() {
    let cluster = Cluster::start(3);
    let client = cluster.client().await;
    let mut live = cluster.client_of(1).await.subscribe("t/+").await.unwrap();
    let mut batch = client.transaction();
    for number in 0..40_000 {
        batch = batch.publish(client.publish(format!("t/{}", number % 7)).json(&number).unwrap());
    }
    let stamps = batch.await.unwrap().stamps;
    let replayed = history_of(&client, "t/+").await;
    assert_eq!((stamps.len(), replayed.len()), (40_000, 40_000));
    for (number, (stamp, replayed)) in stamps.into_iter().zip(replayed).enumerate() {
        for sample in [next_sample(&mut live).await, replayed] {
            assert_eq!((sample.json(), sample.stamp()), (Ok(number), Some(stamp)));
        }
    }
}

#[tokio::test]
async fn schedules_are_listed_by_name_and_can_be_replaced_and_cancelled() {
    let cluster = Cluster::start(3);
    let client = cluster.client().await;
    let names = Vec::from_iter((0..300).map(|number| format!("s{number:03}")));
    for name in &names {
        client.publish("t").payload("later").delay(HOUR).schedule(name).send().await.unwrap();
    }
    client.flush().await.unwrap();
    let mut listing = client.schedules().await.unwrap();
    for name in &names {
        let schedule = listing.next().await.unwrap().unwrap();
        assert_eq!((&schedule.name, &*schedule.topic, schedule.payload_bytes), (name, "t", 5));
    }
    assert!(listing.next().await.is_none());

    assert_eq!(client.cancel_schedule("s000").await, Ok(true));
    assert_eq!(client.cancel_schedule("s000").await, Ok(false));
    let mut fired = client.subscribe("t").await.unwrap();
    let replacement = client.publish("t").payload("now").deliver_at(Timestamp::START);
    assert_eq!(replacement.schedule("s001").await, Ok(None));
    let sample = next_sample(&mut fired).await;
    assert_eq!(sample.attributes().text("tidings-schedule"), Some("s001"));
    assert_eq!(sample.payload(), b"now");
    assert_eq!(client.cancel_schedule("s001").await, Ok(false));

    let ticking = client.publish("t").cron("* * * * * *").written().await.unwrap();
    let (name, due) = (ticking.schedule.unwrap(), ticking.due.unwrap());
    for second in 0..2 {
        let stamp = next_sample(&mut fired).await.stamp().unwrap();
        assert!(stamp.time() >= due + Duration::from_secs(second));
    }
    assert_eq!(client.schedule(&name).await.unwrap().unwrap().time_zone.unwrap(), "UTC");
    assert_eq!(client.cancel_schedule(&name).await, Ok(true));
}

#[tokio::test]
async fn a_user_cannot_see_replace_or_cancel_the_schedule_of_another() {
    let cluster = Cluster::start(1);
    let admin = cluster.client().await;
    admin.publish("t").delay(HOUR).schedule("theirs").await.unwrap();
    admin.add_user("ann", Role::Client, None).await.unwrap();
    admin.allow("ann", Rights::default().publish("t")).await.unwrap();
    let token = admin.issue_token("ann", TIMEOUT).await.unwrap();
    let ann = Client::connect(cluster.context().token(token)).await.unwrap();

    assert_eq!(ann.schedule("theirs").await, Ok(None));
    assert_fails(ann.cancel_schedule("theirs").await, "another user");
    assert_fails(ann.publish("t").delay(HOUR).schedule("theirs").await, "another user");
    assert!(matches!(ann.publish("u").delay(HOUR).await, Err(Error::Denied(_))));
    ann.publish("t").delay(HOUR).schedule("hers").await.unwrap();
    assert_eq!(admin.schedule("hers").await.unwrap().unwrap().user, "ann");
    assert_eq!(admin.cancel_schedule("hers").await, Ok(true));
}
