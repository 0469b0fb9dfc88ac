//! Reading, writing and listing keys, alone and in transactions.

use std::time::Duration;

use tidings_client::{Client, Conflict, Error, Policy, Rights, Role};

use super::{assert_fails, current_of, history_of, keys_of, text_of};
use crate::rig::{Cluster, FAST_MAINTENANCE, TIMEOUT, wait_for};

#[tokio::test]
async fn a_write_to_a_key_is_stored_only_if_its_condition_holds() {
    let cluster = Cluster::start(1);
    let bucket = cluster.client().await.bucket("b").unwrap();
    assert_eq!(bucket.get("k").await, Ok(None));
    assert_eq!(bucket.delete("k").await, Ok(None));

    let first = bucket.put("k", "1").if_absent().attribute("by", "ann").await.unwrap();
    let entry = bucket.get("k").await.unwrap().unwrap();
    assert_eq!((entry.json(), entry.revision, entry.expires), (Ok(1), first, None));
    assert_eq!((&*entry.key, entry.attributes.text("by")), ("k", Some("ann")));
    let refused = bucket.put("k", "2").if_absent().await;
    assert_fails(
        refused.clone(),
        &format!("the key \"k\" of the bucket \"b\" has the revision {first}"),
    );
    assert_eq!(current_of(refused), Some(first));

    let swap = || bucket.put("k", "2").if_revision(first).id("swap");
    let second = swap().await.unwrap();
    assert!(second > first);
    assert_eq!(swap().await, Ok(second));
    assert_eq!(current_of(bucket.delete("k").if_revision(first).await), Some(second));
    assert!(bucket.delete("k").if_revision(second).await.unwrap() > Some(second));
    assert_eq!(current_of(bucket.put("k", "3").if_revision(second).await), None);
    assert_eq!(bucket.get("k").await, Ok(None));
}

#[tokio::test]
async fn empty_and_large_values_read_back_and_what_is_bad_or_too_large_stores_nothing() {
    let cluster = Cluster::start(3);
    let client = cluster.client().await;
    let bucket = client.bucket("b").unwrap();
    let mut large = Vec::from_iter((0..client.payload_limit()).map(|index| (index % 251) as u8));
    bucket.put("large", &large).await.unwrap();
    bucket.put("empty", "").await.unwrap();
    for node in 0..3 {
        let bucket = cluster.client_of(node).await.bucket("b").unwrap();
        let (large_entry, empty) = tokio::join!(bucket.get("large"), bucket.get("empty"));
        assert!(large_entry.unwrap().unwrap().value == large);
        let empty = empty.unwrap().unwrap();
        assert_eq!((empty.value.len(), empty.attributes.iter().count()), (0, 0));
    }

    large.push(0);
    assert!(matches!(bucket.put("larger", &large).await, Err(Error::Refused(_))));
    assert_fails(client.bucket("a/b"), "the name of a bucket");
    for key in ["", "a/#", "a\n", &"k".repeat(1025)] {
        assert_fails(bucket.put(key, "1").await, "a key is from 1 to 1024 bytes");
        assert_fails(bucket.get(key).await, "a key is from 1 to 1024 bytes");
    }
    assert_fails(bucket.put("k", "1").ttl(Duration::ZERO).await, "above zero");
    assert_fails(bucket.put("k", "1").attribute("tidings-removed", "x").await, "only Tidings");
    assert_fails(client.publish("$kv/b/k").payload("1").await, "only key-value writes");
    assert_fails(bucket.keys("a/#/b").await, "bad pattern");
    assert_eq!(keys_of(&bucket, "#").await, ["empty", "large"]);
}

#[tokio::test]
async fn a_lock_passes_on_only_once_its_ttl_has_run_out() {
    let cluster = Cluster::start(3);
    let locks = cluster.client_of(0).await.bucket("locks").unwrap();
    let rival = cluster.client_of(1).await.bucket("locks").unwrap();
    let held = locks.put("job", "ann").if_absent().ttl(TIMEOUT).await.unwrap();
    let entry = rival.get("job").await.unwrap().unwrap();
    assert_eq!((entry.expires, entry.attributes.iter().count()), (Some(held.time() + TIMEOUT), 0));

    let lease = Duration::from_millis(500);
    let renewed = locks.put("job", "ann").if_revision(held).ttl(lease).await.unwrap();
    let taken = loop {
        match rival.put("job", "bob").if_absent().await {
            Ok(taken) => break taken,
            refused => assert_eq!(current_of(refused), Some(renewed)),
        }
    };
    assert!(taken.time() >= renewed.time() + lease);
    assert_eq!(current_of(locks.delete("job").if_revision(renewed).await), Some(taken));
    assert_eq!(rival.get("job").await.unwrap().unwrap().expires, None);
}

#[tokio::test]
async fn a_transaction_stores_all_of_its_keys_and_samples_or_none() {
    let cluster = Cluster::start(3);
    let client = cluster.client().await;
    let shop = client.bucket("shop").unwrap();
    let stale = shop.put("stock", "2").await.unwrap();
    let stock = shop.put("stock", "1").await.unwrap();
    shop.put("cart", "apple").await.unwrap();
    let order = |stock| {
        let transaction = client.transaction().id("order-1").check(&shop, "closed", None);
        transaction
            .put(shop.put("order", "apple").if_absent())
            .delete(shop.delete("never-there"))
            .publish(client.publish("outbox").payload("ordered"))
            .put(shop.put("stock", "0").if_revision(stock))
            .delete(shop.delete("cart"))
    };

    let conflict = Conflict::Condition { topic: "$kv/shop/stock".into(), current: Some(stock) };
    assert_eq!(order(stale).await, Err(Error::Conflict(conflict)));
    assert_eq!(keys_of(&shop, "#").await, ["cart", "stock"]);

    let committed = order(stock).await.unwrap();
    let repeated = order(stock).await.unwrap();
    assert_eq!((committed.is_duplicate, repeated.is_duplicate), (false, true));
    assert_eq!((committed.stamps.len(), &committed.stamps), (5, &repeated.stamps));
    assert_eq!(keys_of(&shop, "#").await, ["order", "stock"]);
    assert_eq!(shop.get("stock").await.unwrap().unwrap().revision, committed.stamps[3]);
    let outbox = history_of(&client, "outbox").await;
    assert_eq!(
        Vec::from_iter(outbox.iter().map(|event| event.stamp())),
        [Some(committed.stamps[2])]
    );

    let with_put = || client.transaction().put(shop.put("new", "1"));
    let other_bucket = client.bucket("other").unwrap();
    let other_client = cluster.client().await;
    assert_fails(client.transaction().await, "at least one");
    assert_fails(with_put().put(other_bucket.put("k", "1")).await, "only one bucket");
    assert_fails(with_put().publish(client.publish("t").id("1")).await, "one id");
    assert_fails(with_put().publish(client.publish("t").delay(TIMEOUT)).await, "a schedule cannot");
    assert_fails(with_put().publish(other_client.publish("t")).await, "own client");
    assert_eq!(shop.get("new").await, Ok(None));
}

#[tokio::test(flavor = "multi_thread")]
async fn twenty_thousand_keys_are_listed_in_order_and_can_be_read_all_at_once() {
    let cluster = Cluster::start(3);
    let client = cluster.client().await;
    let bucket = client.bucket("b").unwrap();
    let key_of = |number: u32| format!("{}/{number}", number % 100);
    for number in 0..20_000 {
        bucket.put_json(key_of(number), &number).unwrap().send().await.unwrap();
    }
    client.bucket("b2").unwrap().put("0/0", "elsewhere").send().await.unwrap();
    client.flush().await.unwrap();

    let mut expected = Vec::from_iter((0..20_000).map(key_of));
    expected.sort();
    assert_eq!(keys_of(&bucket, "#").await, expected);
    assert_eq!(keys_of(&bucket, "7/+").await.len(), 200);
    assert_eq!(keys_of(&bucket, "+/19999").await, ["99/19999"]);
    let mut entries = bucket.list("#").await.unwrap();
    for key in &expected {
        let entry = entries.next().await.unwrap().unwrap();
        assert_eq!((&entry.key, &key_of(entry.json().unwrap())), (key, key));
    }
    assert!(entries.next().await.is_none());

    let start_get = |number| tokio::spawn(bucket.get(key_of(number)).into_future());
    for (number, get) in (0..).zip(Vec::from_iter((0..20_000).map(start_get))) {
        assert_eq!(get.await.unwrap().unwrap().unwrap().json::<u32>(), Ok(number));
    }
}

#[tokio::test]
async fn each_broker_reads_the_last_write_though_one_of_four_does_not_store_the_bucket() {
    let cluster = Cluster::start(4);
    let mut clients = Vec::new();
    for node in 0..4 {
        clients.push(cluster.client_of(node).await);
    }
    // A lane has three replicas, so every bucket has a broker that must forward its reads.
    for name in ["a", "b", "c"] {
        let buckets = Vec::from_iter(clients.iter().map(|client| client.bucket(name).unwrap()));
        for (number, writer) in buckets.iter().cycle().take(20).enumerate() {
            let revision = writer.put_json("k", &number).unwrap().await.unwrap();
            for reader in &buckets {
                let entry = reader.get("k").await.unwrap().unwrap();
                assert_eq!((entry.json(), entry.revision), (Ok(number), revision));
                assert_eq!(keys_of(reader, "#").await, ["k"]);
            }
        }
    }
}

#[tokio::test]
async fn a_user_reads_lists_and_writes_only_the_keys_that_its_rights_cover() {
    let cluster = Cluster::start(1);
    let admin = cluster.client().await;
    admin.add_user("ann", Role::Client, None).await.unwrap();
    let own = "$kv/b/{user}/#";
    admin.allow("ann", Rights::default().publish(own).subscribe(own)).await.unwrap();
    admin.bucket("b").unwrap().put("bob/k", "secret").await.unwrap();
    let token = admin.issue_token("ann", TIMEOUT).await.unwrap();
    let ann = Client::connect(cluster.context().token(token)).await.unwrap();
    let bucket = ann.bucket("b").unwrap();

    let allowed = bucket.put("ann/k", "1").send().await.unwrap();
    assert!(matches!(bucket.put("bob/k", "1").await, Err(Error::Denied(_))));
    allowed.await.unwrap();
    assert!(matches!(bucket.get("bob/k").await, Err(Error::Denied(_))));
    assert_eq!(keys_of(&bucket, "#").await, ["ann/k"]);
}

#[tokio::test]
async fn keys_outlast_policies_purges_and_compaction_and_deleted_ones_stay_deleted() {
    let mut cluster = Cluster::with_history(1, FAST_MAINTENANCE);
    let client = cluster.client().await;
    let bucket = client.bucket("b").unwrap();
    let old = bucket.put("old", "kept").await.unwrap();
    bucket.put("empty", "").await.unwrap();
    bucket.put("leased", "held").ttl(Duration::from_secs(3600)).await.unwrap();
    bucket.put("deleted", "gone").await.unwrap();
    bucket.delete("deleted").await.unwrap();
    for _ in 0..400 {
        bucket.put("busy", [b'x'; 50_000]).send().await.unwrap();
    }
    bucket.put("busy", "last").await.unwrap();

    let mut policy = Policy::new("$kv/b/#");
    policy.keep = Some(Duration::from_secs(1));
    client.set_policy(policy).await.unwrap();
    wait_for("compaction", || cluster.stored_bytes(0) < 5_000_000);
    client.purge("$kv/b/#", None).await.unwrap();

    for is_restarted in [false, true] {
        if is_restarted {
            cluster.kill_all();
            cluster.restart_all();
        }
        assert_eq!(keys_of(&bucket, "#").await, ["busy", "empty", "leased", "old"]);
        for (key, value) in [("busy", "last"), ("empty", ""), ("leased", "held"), ("old", "kept")] {
            assert_eq!(text_of(&bucket, key).await.as_deref(), Some(value));
        }
        assert_eq!(current_of(bucket.put("old", "new").if_absent().await), Some(old));
    }
}

#[tokio::test]
async fn a_repeated_delete_that_found_nothing_spares_a_later_value() {
    let cluster = Cluster::start(1);
    let bucket = cluster.client().await.bucket("b").unwrap();
    assert_eq!(bucket.delete("k").id("once").await, Ok(None));
    bucket.put("k", "later").await.unwrap();
    assert_eq!(bucket.delete("k").id("once").await, Ok(None));
    assert_eq!(bucket.get("k").await.unwrap().unwrap().value, "later");
}

#[tokio::test]
async fn an_id_is_recognised_whatever_the_order_of_the_parts_and_only_on_what_they_write() {
    let cluster = Cluster::start(1);
    let client = cluster.client().await;
    let bucket = client.bucket("b").unwrap();
    let checked = |[one, other]: [&str; 2]| {
        let transaction =
            client.transaction().check(&bucket, one, None).check(&bucket, other, None);
        transaction.publish(client.publish("out")).id("checked")
    };
    assert!(!checked(["x", "y"]).await.unwrap().is_duplicate);
    assert!(checked(["y", "x"]).await.unwrap().is_duplicate);
    // The transactions only checked this key, so its ids are all unused.
    bucket.put("x", "1").id("checked").await.unwrap();

    let batch = |[one, other]: [&'static str; 2]| {
        client.transaction().publish(client.publish(one)).publish(client.publish(other)).id("batch")
    };
    let first = batch(["t/a", "t/b"]).await.unwrap().stamps[0];
    assert_eq!(batch(["t/b", "t/a"]).await.err(), Some(Error::Conflict(Conflict::Id { first })));
}
