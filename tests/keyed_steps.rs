//! The keys that steps store, and what else keyed stages need of the library: retained outputs, moves by
//! preference, ranks, and being told of a time.

use std::collections::BTreeMap;
use std::time::Duration;

use tidings_client::{
    Attributes, Client, Context, Error, Event, KeyedState, Order, OutputQos, Reliability, SeekTo,
    Step, Subscription, Timestamp, partition_of,
};
use tokio::time::timeout;

use crate::backups::RebuiltNode;
use crate::rig::{Cluster, FAST_MAINTENANCE, TIMEOUT, next_event, next_sample, wait_for};

type Keys = BTreeMap<String, String>;

fn keys_of(pairs: &[(&str, &str)]) -> Keys {
    pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
}

/// Applies the follower's next yield to `keys`. Returns whether that started again.
async fn follow(stored: &mut KeyedState, keys: &mut Keys) -> bool {
    let update = timeout(TIMEOUT, stored.next()).await.unwrap().unwrap();
    if update.starts_again {
        keys.clear();
    }
    for (key, value) in update.changes {
        match value {
            Some(value) => keys.insert(key, String::from_utf8(value).unwrap()),
            None => keys.remove(&key),
        };
    }
    update.starts_again
}

/// The keys with which a holder takes over.
async fn load(holder: &Subscription) -> Keys {
    let mut stored = holder.keyed_state().unwrap();
    let mut keys = Keys::new();
    while !stored.is_current() {
        follow(&mut stored, &mut keys).await;
    }
    keys
}

async fn hold(client: &Client, name: &str) -> Subscription {
    client.subscribe("in").durable(name).await.unwrap()
}

async fn store(holder: &Subscription, keys: &Keys) {
    let mut step = Step::default();
    for (key, value) in keys {
        step.set_key(key, value.as_str());
    }
    holder.commit(&step).await.unwrap();
}

/// Reads events until one is `wanted`.
async fn await_event(subscription: &mut Subscription, wanted: impl Fn(&Event) -> bool) {
    while !wanted(&next_event(subscription).await.unwrap()) {}
}

fn is_active(event: &Event) -> bool {
    matches!(event, Event::Active { .. })
}

fn is_standby(event: &Event) -> bool {
    matches!(event, Event::Standby)
}

/// About 2 MB of keys, whose values name `round`.
fn large_keys(round: u32) -> Keys {
    (0..2000).map(|key| (key.to_string(), format!("{round:01000}"))).collect()
}

#[tokio::test]
async fn any_keys_come_back_with_their_state_and_cursor_after_every_node_is_killed() {
    let mut cluster = Cluster::start(3);
    let client = cluster.client().await;
    let mut holder = hold(&client, "totals").await;
    assert_eq!(load(&holder).await, Keys::new());
    let long = "/".repeat(Step::MAX_KEY_BYTES);
    let mut keys =
        keys_of(&[("", "1"), ("a/+/#%2F\0é", "2"), ("empty", ""), (&long, "3"), ("gone", "4")]);
    store(&holder, &keys).await;
    cluster.publish("in", "first\nsecond\n", &[]);
    let mut step = Step::default();
    step.ack(next_sample(&mut holder).await);
    step.save("state");
    step.remove_key("gone");
    step.remove_key("never there");
    step.set_key("twice", "old");
    step.set_key("twice", "new");
    holder.commit(&step).await.unwrap();
    keys.remove("gone");
    keys.insert("twice".into(), "new".into());

    cluster.kill_all();
    cluster.restart_all();
    let mut next = hold(&cluster.client().await, "totals").await;
    assert_eq!(load(&next).await, keys);
    assert_eq!(next.state().unwrap(), b"state");
    assert_eq!(next_sample(&mut next).await.payload(), b"second");
    step = Step::default();
    step.set_key("twice", "fenced");
    assert!(matches!(holder.commit(&step).await, Err(Error::Fenced(_))));
    assert_eq!(load(&next).await, keys);
}

#[tokio::test]
async fn a_step_past_a_limit_is_refused_whole_and_the_largest_is_stored() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let holder = hold(&client, "totals").await;
    let mut step = Step::default();
    step.set_key("k".repeat(Step::MAX_KEY_BYTES + 1), "");
    assert!(holder.commit(&step).await.unwrap_err().to_string().contains("use a shorter key"));
    step = Step::default();
    step.publish("out", "x", Attributes::default());
    for key in 1..Step::MAX_RECORDS {
        step.set_key(key.to_string(), "1");
    }
    let mut too_many = step.clone();
    too_many.remove_key("1");
    assert!(holder.commit(&too_many).await.unwrap_err().to_string().contains("smaller steps"));
    holder.commit(&step).await.unwrap();
    assert_eq!(load(&hold(&client, "totals").await).await.len(), Step::MAX_RECORDS - 1);
    assert_eq!(cluster.replay("out", &[]), "x\n");

    let plain = client.subscribe("in").await.unwrap();
    let shared =
        client.subscribe("in").group("workers").order(Order::Total).key("k").await.unwrap();
    for other in [&plain, &shared] {
        let refusals = [
            other.keyed_state().map(drop),
            other.set_preference(1),
            other.set_hot(true),
            other.notify_at(Timestamp::START),
        ];
        assert!(refusals.iter().all(|one| matches!(one, Err(Error::Invalid(_)))), "{refusals:?}");
    }
    assert!(client.subscribe("in").durable("d").preference(1).await.is_err());
    assert!(client.subscribe("in").standby("s").member_id("").await.is_err());
}

#[tokio::test]
async fn a_warm_standby_takes_over_by_preference_and_the_old_holder_stands_by() {
    let cluster = Cluster::start(3);
    let clients = [cluster.client_of(0).await, cluster.client_of(1).await];
    let join = |copy: usize| {
        clients[copy].subscribe("in").standby("totals").member_id(copy.to_string()).preference(0)
    };
    let mut first = join(0).await.unwrap();
    await_event(&mut first, is_active).await;
    store(&first, &keys_of(&[("a", "1")])).await;
    let mut second = join(1).await.unwrap();
    await_event(&mut second, |event| matches!(event, Event::Ranked { rank: 1, count: 2, .. }))
        .await;
    await_event(&mut first, |event| matches!(event, Event::Ranked { rank: 0, count: 2, .. })).await;
    let (mut stored, mut keys) = (second.keyed_state().unwrap(), Keys::new());
    assert!(follow(&mut stored, &mut keys).await && stored.is_loaded() && !stored.is_current());

    cluster.publish("in", "unfinished\n", &[]);
    let unfinished = next_sample(&mut first).await;
    store(&first, &keys_of(&[("b", "2")])).await;
    second.set_preference(1).unwrap();
    await_event(&mut second, is_active).await;
    while !stored.is_current() {
        assert!(!follow(&mut stored, &mut keys).await, "the standby loaded its keys again");
    }
    assert_eq!(keys, keys_of(&[("a", "1"), ("b", "2")]));
    assert_eq!(next_sample(&mut second).await.payload(), b"unfinished");
    let mut late = Step::default();
    late.set_key("a", "late");
    late.ack(unfinished);
    assert!(matches!(first.commit(&late).await, Err(Error::Fenced(_))));
    await_event(&mut first, is_standby).await;

    store(&second, &keys_of(&[("c", "3")])).await;
    second.close().await.unwrap();
    await_event(&mut first, is_active).await;
    assert!(matches!(first.commit(&late).await, Err(Error::Fenced(_))));
    assert_eq!(load(&first).await, keys_of(&[("a", "1"), ("b", "2"), ("c", "3")]));
    store(&first, &keys_of(&[("a", "4")])).await;
    assert!(stored.next().await.is_err(), "a follower outlived its subscription");
}

#[tokio::test]
async fn a_standby_that_is_switched_to_hot_reads_from_the_saved_state() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let mut active = client.subscribe("in").standby("s").await.unwrap();
    await_event(&mut active, is_active).await;
    let mut standby = client.subscribe("in").standby("s").await.unwrap();
    await_event(&mut standby, is_standby).await;
    cluster.publish("in", "0\n1\n2\n", &[]);
    for done in ["0", "1"] {
        let mut step = Step::default();
        step.ack(next_sample(&mut active).await);
        step.save(done);
        active.commit(&step).await.unwrap();
        standby.set_hot(true).unwrap();
        assert!(is_standby(&next_event(&mut standby).await.unwrap()));
        assert_eq!(standby.state().unwrap(), done.as_bytes());
        let next = next_sample(&mut standby).await;
        assert!(next.is_standby() && next.payload()[0] == done.as_bytes()[0] + 1);
        standby.set_hot(false).unwrap();
    }
}

#[tokio::test]
async fn loads_that_race_with_steps_and_compaction_give_only_whole_steps() {
    let cluster = Cluster::with_history(1, "upkeep = '50ms'\ngrace = '500ms'\n");
    let client = cluster.client().await;
    let holder = hold(&client, "totals").await;
    // Each round adds 50 keys, and removes those of the third round before it.
    let expected = |round: usize| -> Keys {
        let first = round.saturating_sub(2);
        let of_round = |round| (50 * round..50 * round + 50).map(move |key: usize| (key, round));
        let all = (first..=round).flat_map(of_round);
        let keys = all.map(|(key, round)| (key.to_string(), format!("{round:0500}")));
        keys.chain([("round".into(), round.to_string())]).collect()
    };
    let write = async {
        for round in 0_usize.. {
            let mut step = Step::default();
            for (key, value) in expected(round) {
                step.set_key(key, value);
            }
            for key in 50 * round.saturating_sub(3)..50 * round.saturating_sub(2) {
                step.remove_key(key.to_string());
            }
            holder.commit(&step).await.unwrap();
        }
    };
    let read = async {
        let mut round = 0;
        while round < 400 {
            let (mut stored, mut keys) = (holder.keyed_state().unwrap(), Keys::new());
            for _ in 0..3 {
                follow(&mut stored, &mut keys).await;
                if let Some(text) = keys.get("round") {
                    round = text.parse().unwrap();
                    assert!(keys == expected(round), "wrong keys in round {round}");
                }
            }
        }
    };
    tokio::select! {
        () = write => unreachable!("the holder writes for ever"),
        () = read => {}
    }
}

#[tokio::test]
async fn replaced_values_leave_the_disk_whatever_the_policy_and_current_ones_never_do() {
    for policy in ["--all", "--keep 1ms --yes"] {
        let cluster = Cluster::with_history(1, &format!("{FAST_MAINTENANCE}keep = '100ms'"));
        cluster.run_line(&format!("history set $tidings/# {policy}"));
        let client = cluster.client().await;
        let holder = hold(&client, "totals").await;
        for round in 0..8 {
            store(&holder, &large_keys(round)).await;
        }
        cluster.run_line("history purge $tidings/state/# --yes");
        wait_for("replaced values to go", || cluster.stored_bytes(0) < 3_000_000);
        assert!(load(&hold(&client, "totals").await).await == large_keys(7));
    }
}

#[tokio::test]
async fn the_horizon_of_a_stages_keys_gives_other_readers_no_gap() {
    let cluster = Cluster::with_history(1, FAST_MAINTENANCE);
    let client = cluster.client().await;
    let holder = hold(&client, "totals").await;
    cluster.publish("in", "kept\n", &[]);
    for round in 0..3 {
        store(&holder, &large_keys(round)).await;
    }
    wait_for("replaced values to go", || cluster.stored_bytes(0) < 3_000_000);
    let mut replay = client.subscribe("#").since(Timestamp::START).until_now().await.unwrap();
    assert_eq!(next_sample(&mut replay).await.payload(), b"kept");
    assert!(next_event(&mut replay).await.is_none());
}

#[tokio::test]
async fn a_reset_a_deletion_and_an_expiry_each_free_the_keys_for_good() {
    let cluster = Cluster::with_history(1, &format!("{FAST_MAINTENANCE}name-expiry = '3s'"));
    let client = cluster.client().await;
    cluster.publish("in", "before the stage\n", &[]);
    for end in ["reset", "delete", "expire"] {
        let holder = hold(&client, "totals").await;
        assert_eq!(load(&holder).await, Keys::new(), "before the {end}");
        store(&holder, &large_keys(0)).await;
        assert!(cluster.stored_bytes(0) > 2_000_000);
        match end {
            "reset" => {
                let refusal = client.seek("totals", SeekTo::Since(Timestamp::START), None).await;
                assert!(refusal.unwrap_err().to_string().contains("--reset-state"));
                client.reset_stage("totals", Some(Timestamp::START)).await.unwrap();
                assert_eq!(load(&hold(&client, "totals").await).await, Keys::new());
            }
            "delete" => client.delete_subscription("totals").await.unwrap(),
            _ => holder.close().await.unwrap(),
        }
        wait_for("the keys to leave the disk", || cluster.stored_bytes(0) < 500_000);
    }
    let keys = keys_of(&[("new", "1")]);
    store(&hold(&client, "totals").await, &keys).await;
    client.seek_to_now("totals").await.unwrap();
    assert_eq!(load(&hold(&client, "totals").await).await, keys);
}

#[tokio::test]
async fn only_those_who_may_use_a_group_can_read_its_keys_and_only_publishers_store_any() {
    let cluster = Cluster::secured(1);
    let mut clients = Vec::new();
    for (user, rights) in [
        ("ann", "--subscribe in --publish out"),
        ("bob", "--subscribe in --name totals"),
        ("eve", "--subscribe in --subscribe $tidings/# --publish $tidings/#"),
    ] {
        let file = cluster.file(user);
        cluster.run_line(&format!("user add {user} {rights} --out {file}"));
        clients.push(Client::connect(Context::from_file(file).unwrap()).await.unwrap());
    }
    let [ann, bob, eve] = &clients[..] else { unreachable!() };
    let keys = keys_of(&[("secret", "1")]);
    store(&hold(ann, "totals").await, &keys).await;
    for allowed in [ann, bob] {
        assert_eq!(load(&hold(allowed, "totals").await).await, keys);
    }

    let mut step = Step::default();
    step.set_key("filler", "1");
    assert!(matches!(hold(bob, "readers").await.commit(&step).await, Err(Error::Denied(_))));

    let administrator = cluster.client().await;
    let mut all = administrator.subscribe("$tidings/state/#").retained().await.unwrap();
    let topic = next_sample(&mut all).await.topic().to_owned();
    for pattern in [topic.clone(), topic.replace("secret", "#"), "$tidings/state/totals/+/#".into()]
    {
        assert!(matches!(eve.subscribe(pattern).retained().await, Err(Error::Denied(_))));
    }
    let mut wide = eve.subscribe("$tidings/#").retained().until_now().await.unwrap();
    while let Some(event) = next_event(&mut wide).await {
        assert!(!matches!(event, Event::Sample(_)), "{event}");
    }
    assert!(matches!(eve.publish(&topic).payload("2").await, Err(Error::Invalid(_))));
    let mut forged = Step::default();
    forged.publish(topic, "2", Attributes::default());
    assert!(matches!(hold(eve, "own").await.commit(&forged).await, Err(Error::Invalid(_))));
}

#[test]
fn a_late_input_is_read_only_by_those_who_may_read_its_original_topic() {
    let cluster = Cluster::secured(1);
    let ann = cluster.file("ann");
    cluster.run_line(&format!("user add ann --subscribe $late/# --subscribe open --out {ann}"));
    for topic in ["secret", "open"] {
        cluster.run_line(&format!("pub $late/totals {topic} --attribute tidings-topic={topic}"));
    }
    assert_eq!(cluster.replay("$late/totals", &["--context", &ann]), "open\n");
}

#[tokio::test]
async fn keys_survive_a_backup_and_a_restore_even_with_a_purge_pending() {
    let cluster = Cluster::start(1);
    let [file, dir] = ["backup", "restored"].map(|name| cluster.file(name));
    let holder = hold(&cluster.client().await, "totals").await;
    store(&holder, &keys_of(&[("a", "old"), ("b", "2"), ("gone", "3")])).await;
    let mut step = Step::default();
    step.set_key("a", "1");
    step.remove_key("gone");
    holder.commit(&step).await.unwrap();
    cluster.run_line("history purge $tidings/# --yes");
    cluster.run(&["backup", &file]).succeeded();
    store(&holder, &keys_of(&[("a", "after the backup")])).await;
    cluster.run(&["restore", &file, "--dir", &dir]).succeeded();
    let _restored = RebuiltNode::serve(&cluster, &dir, &["--listen", "127.0.0.1:0"]);
    let context = Context::from_file(format!("{dir}/context.toml")).unwrap();
    let client = Client::connect(context).await.unwrap();
    let holder = hold(&client, "totals").await;
    assert_eq!(load(&holder).await, keys_of(&[("a", "1"), ("b", "2")]));
    store(&holder, &keys_of(&[("b", "3")])).await;
    assert_eq!(load(&hold(&client, "totals").await).await, keys_of(&[("a", "1"), ("b", "3")]));
}

#[tokio::test]
async fn outputs_have_any_reliability_and_a_retained_one_replaces_earlier_values() {
    let cluster = Cluster::start(3);
    let client = cluster.client().await;
    let holder = hold(&client, "totals").await;
    let mut outputs = client.subscribe("out/+").await.unwrap();
    for topic in ["value", "cleared"] {
        client.publish(topic).payload("old").retain().await.unwrap();
    }
    let mut step = Step::default();
    let mut qos = OutputQos::default();
    let reliabilities =
        [Reliability::ExactlyOnce, Reliability::AtLeastOnce, Reliability::BestEffort];
    for reliability in reliabilities {
        qos.reliability = reliability;
        step.publish_as(format!("out/{reliability}"), "x", Attributes::default(), qos);
    }
    qos = OutputQos::default();
    qos.retain = true;
    step.publish_as("value", "new", Attributes::default(), qos);
    step.publish_as("cleared", "", Attributes::default(), qos);
    holder.commit(&step).await.unwrap();
    for _ in reliabilities {
        let output = next_sample(&mut outputs).await;
        assert_eq!(output.topic(), format!("out/{}", output.reliability()));
    }
    assert_eq!(cluster.run_line("sub value cleared --retained --until now"), "new\n");
}

#[tokio::test]
async fn a_time_is_reached_after_its_samples_though_nothing_more_is_published() {
    let cluster = Cluster::start(3);
    let client = cluster.client().await;
    let plain = client.subscribe("in").order(Order::Total).await.unwrap();
    let durable = client.subscribe("in").order(Order::Total).durable("d").await.unwrap();
    let stamp = client.publish("in").payload("1").await.unwrap().unwrap();
    for mut subscription in [plain, durable] {
        let end = stamp.time() + Duration::from_millis(300);
        subscription.notify_at(end + Duration::from_secs(3600)).unwrap();
        subscription.notify_at(end).unwrap();
        assert_eq!(next_sample(&mut subscription).await.stamp(), Some(stamp));
        let event = next_event(&mut subscription).await.unwrap();
        assert!(matches!(event, Event::Reached { time, .. } if time == end), "{event}");
        let later = client.publish("other").payload("2").await.unwrap().unwrap();
        assert!(later.time() > end);
    }
}

#[tokio::test]
async fn a_filter_gives_each_partition_just_its_own_keys() {
    let cluster = Cluster::start(1);
    let lines = (0..30).map(|key| format!("{{\"customer\": {key}}}\n"));
    cluster.publish("in", &lines.clone().collect::<String>(), &[]);
    for partition in 0..3 {
        let own = lines
            .clone()
            .enumerate()
            .filter(|(key, _)| partition_of(&key.to_string(), 3) == partition);
        let filter = format!("partition(customer, 3) = {partition}");
        assert_eq!(
            cluster.replay("in", &["--filter", &filter]),
            own.map(|(_, line)| line).collect::<String>()
        );
    }
}

#[tokio::test]
async fn a_deletion_of_a_listed_subscription_spares_one_that_has_changed_or_been_made_again() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let fences = async || {
        Vec::from_iter(client.subscriptions().await.unwrap().iter().map(|listed| listed.fence))
    };
    let _first = hold(&client, "totals").await;
    let first = fences().await[0];
    let _second = hold(&client, "totals").await;
    assert!(matches!(client.delete_subscription_if("totals", first).await, Err(Error::Fenced(_))));
    let second = fences().await[0];
    client.delete_subscription_if("totals", second).await.unwrap();
    assert_eq!(fences().await, [0; 0]);

    let _new = hold(&client, "totals").await;
    client.delete_subscription_if("totals", second).await.unwrap();
    assert!(matches!(fences().await[..], [new] if new > second));
}
