//! Publishing with ids and conditions, and in transactions.

use serde_json::json;
use tidings_protocol::Stamp;

use super::{call, get};
use crate::rig::Cluster;

const POST: &str = "POST /v1/publish/orders/1";

#[test]
fn a_repeat_through_any_broker_gets_the_first_stamp_and_other_content_is_a_conflict() {
    let mut cluster = Cluster::start(3);
    let first = call(cluster.nodes[0].http, POST, &["Idempotency-Key: k"], "a").with_status(200);
    assert_eq!(first.json(), json!({ "stamp": first.etag(), "duplicate": false }));
    cluster.kill(0);
    let address = cluster.nodes[1].http;
    let repeat = call(address, POST, &["Idempotency-Key: \"k\""], "a").with_status(200);
    assert_eq!(repeat.json(), json!({ "stamp": first.etag(), "duplicate": true }));
    let other = call(address, POST, &["Idempotency-Key: k"], "b").with_status(409);
    assert!(other.etag() == first.etag() && other.json()["stamp"] == first.etag(), "{other:?}");
    assert_eq!(cluster.replay("orders/#", &[]), "a\n");
}

#[test]
fn a_failed_condition_gives_the_stamp_that_the_next_try_needs() {
    let cluster = Cluster::start(1);
    let address = cluster.nodes[0].http;
    let unknown = call(address, POST, &["If-Match: 2026-01-01T00:00:00Z@0"], "no").with_status(412);
    assert!(unknown.json()["stamp"].is_null() && unknown.header("etag").is_none());
    let first = call(address, POST, &["If-None-Match: *"], "1").with_status(200);
    let late = call(address, POST, &["If-None-Match: *"], "no").with_status(412);
    assert!(late.etag() == first.etag() && late.json()["stamp"] == first.etag(), "{late:?}");
    let headers: &[&str] = &[&format!("If-Match: \"{}\"", late.etag()), "Idempotency-Key: 2"];
    let second = call(address, POST, headers, "2").with_status(200);
    assert_eq!(call(address, POST, headers, "2").with_status(200).etag(), second.etag());
    assert_eq!(call(address, POST, &headers[..1], "no").with_status(412).etag(), second.etag());
    assert_eq!(cluster.replay("orders/#", &[]), "1\n2\n");
}

#[test]
fn each_request_is_stamped_later_than_the_one_before_whatever_their_lanes() {
    let cluster = Cluster::start(3);
    let mut stamps = Vec::<Stamp>::new();
    for number in 0..30 {
        let headers: &[&str] = if number % 3 == 0 { &[] } else { &["Idempotency-Key: k"] };
        let line = format!("POST /v1/publish/t/{number}");
        let stamp = call(cluster.nodes[0].http, &line, headers, "").json()["stamp"].clone();
        stamps.push(stamp.as_str().unwrap().parse().unwrap());
    }
    assert!(stamps.is_sorted(), "{stamps:?}");
}

#[test]
fn a_transaction_stores_all_of_its_keys_and_samples_or_none() {
    let cluster = Cluster::start(1);
    let address = cluster.nodes[0].http;
    call(address, "PUT /v1/kv/shop/cart", &[], "full").with_status(200);
    let body = json!({
        "bucket": "shop",
        "conditions": [{ "key": "order", "revision": null }],
        "actions": [
            { "put": "order", "value": { "sum": 3 }, "attributes": { "$content-type": "application/json" } },
            { "delete": "cart" },
            { "publish": "outbox/a", "payload": "placed", "attributes": { "n": 2, "on": true }, "priority": 7 },
            { "publish": "outbox/b", "payload_base64": "cGFpZA==", "retain": true, "lifespan": "1h" },
        ],
    })
    .to_string();
    let commit = |headers| call(address, "POST /v1/transaction", headers, &body);
    let stamps = commit(&["Idempotency-Key: t"]).with_status(200).json()["stamps"].clone();
    assert_eq!(
        commit(&["Idempotency-Key: t"]).json(),
        json!({ "stamps": stamps, "duplicate": true })
    );
    let failed = commit(&[]).with_status(412).json();
    assert_eq!((&failed["key"], &failed["revision"]), (&json!("order"), &stamps[0]));

    let order = get(address, "/v1/kv/shop/order");
    assert!(order.json() == json!({ "sum": 3 }) && stamps[0] == order.etag(), "{order:?}");
    assert_eq!(order.header("content-type"), Some("application/json"));
    get(address, "/v1/kv/shop/cart").with_status(404);
    assert_eq!(cluster.replay("outbox/#", &["--order", "total"]), "placed\npaid\n");
    let placed = cluster.replay("outbox/#", &["--json", "--filter", "n = 2"]);
    let placed: serde_json::Value = serde_json::from_str(&placed).unwrap();
    assert_eq!((&placed["stamp"], &placed["priority"]), (&stamps[2], &json!(7)));
}

#[test]
fn an_atomic_batch_needs_no_bucket_and_may_have_a_condition_on_its_topic() {
    let cluster = Cluster::start(1);
    let body = json!({
        "conditions": [{ "topic": "log", "stamp": null }],
        "actions": [{ "publish": "log", "payload": "1" }, { "publish": "log", "payload": "2" }],
    });
    let commit = || call(cluster.nodes[0].http, "POST /v1/transaction", &[], &body.to_string());
    let last = commit().with_status(200).json()["stamps"][1].clone();
    assert_eq!(last, commit().with_status(412).etag());
    assert_eq!(cluster.replay("log", &[]), "1\n2\n");
}

#[test]
fn a_bad_header_or_transaction_gets_its_cause_and_stores_nothing() {
    let cluster = Cluster::start(1);
    let address = cluster.nodes[0].http;
    let bad_headers: [(&[&str], _); 8] = [
        (&["If-Match: \"1\""], "bad If-Match"),
        (&["If-Match: *"], "one stamp"),
        (&["If-Match: a", "If-Match: b"], "one stamp"),
        (&["If-None-Match: \"a\""], "only with the value *"),
        (&["If-Match: a", "If-None-Match: *"], "only one of"),
        (&["If-Unmodified-Since: Wed, 21 Oct 2026 07:28:00 GMT"], "not supported"),
        (&["Idempotency-Key: a", "Idempotency-Key: b"], "more than once"),
        (&["Idempotency-Key: \"\""], "an id is from 1"),
    ];
    for (headers, words) in bad_headers {
        call(address, POST, headers, "x").fails_with(400, words);
    }
    let best_effort = format!("{POST}?reliability=best-effort");
    call(address, &best_effort, &["Idempotency-Key: k"], "x").fails_with(422, "best-effort");
    call(address, "POST /v1/publish/$kv/b/k", &["Idempotency-Key: k"], "x").fails_with(400, "$kv/");

    let good = json!({ "publish": "t", "payload": "x" });
    let bad_bodies = [
        (json!("text"), 400, "it looks like"),
        (json!({ "actions": [] }), 400, "at least one"),
        (
            json!({ "actions": [good, { "put": "k", "value": "v" }] }),
            400,
            "actions[1]: a transaction with keys",
        ),
        (json!({ "actions": [good, { "publish": "t" }] }), 400, "payload_base64"),
        (json!({ "actions": [{ "publish": "t", "payload": "", "delay": "1s" }] }), 400, "`delay`"),
        (
            json!({ "actions": [{ "publish": "t", "payload": "", "attributes": { "a": [] } }] }),
            400,
            "\"a\"",
        ),
        (
            json!({ "bucket": "b", "conditions": [{ "key": "k" }], "actions": [good] }),
            400,
            "`revision`",
        ),
        (json!({ "actions": vec![0; 10_001] }), 422, "split it"),
    ];
    for (body, status, words) in bad_bodies {
        call(address, "POST /v1/transaction", &[], &body.to_string()).fails_with(status, words);
    }
    assert_eq!(cluster.replay("#", &[]), "");
}
