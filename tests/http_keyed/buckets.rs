//! Putting, getting, deleting, listing and watching keys.

use serde_json::json;

use super::{call, get};
use crate::access::{add_user, issue_token};
use crate::http::{event_data, open_event_stream};
use crate::rig::{Cluster, wait_for};

#[test]
fn a_key_is_put_read_and_deleted_under_conditions_on_its_etag() {
    let cluster = Cluster::start(3);
    let path = "/v1/kv/config/pump/max%20speed%2F%C3%A9%25";
    let on = |node: usize, method: &str, header: &str, body: &str| {
        let headers = if header.is_empty() { &[][..] } else { &[header] };
        call(cluster.nodes[node].http, &format!("{method} {path}"), headers, body)
    };
    on(0, "GET", "", "").fails_with(404, "pump/max speed/é%");
    let first = on(0, "PUT", "If-None-Match: *", "40").with_status(200);
    assert_eq!(first.json(), json!({ "revision": first.etag(), "duplicate": false }));
    let read = on(1, "GET", "", "").with_status(200);
    assert_eq!((&*read.body, read.etag()), ("40", first.etag()));
    let cached = on(2, "GET", &format!("If-None-Match: \"x\", W/\"{}\"", first.etag()), "");
    assert_eq!((cached.status, &*cached.body, cached.etag()), (304, "", first.etag()));
    assert_eq!(
        on(1, "PUT", "If-None-Match: *", "no").with_status(412).json()["revision"],
        first.etag()
    );

    let if_first = format!("If-Match: {}", first.etag());
    let second = on(2, "PUT", &if_first, "").with_status(200);
    for method in ["PUT", "DELETE", "GET"] {
        assert_eq!(on(0, method, &if_first, "").with_status(412).etag(), second.etag());
    }
    let empty = on(0, "GET", &format!("If-None-Match: \"{}\"", first.etag()), "").with_status(200);
    assert_eq!((&*empty.body, empty.etag()), ("", second.etag()));
    let deleted = on(1, "DELETE", &format!("If-Match: \"{}\"", second.etag()), "").with_status(204);
    assert!(deleted.etag() > second.etag());
    assert_eq!(on(2, "DELETE", "", "").with_status(204).header("etag"), None);
    on(0, "GET", "", "").with_status(404);
}

#[test]
fn a_large_value_comes_back_whole_and_no_value_runs_as_a_page() {
    let cluster = Cluster::start(3);
    let value = "<script>alert(1)</script>".repeat(200_000);
    call(cluster.nodes[0].http, "PUT /v1/kv/b/k", &["Content-Type: text/html"], &value)
        .with_status(200);
    let read = get(cluster.nodes[1].http, "/v1/kv/b/k");
    assert!(read.body == value, "{}", read.head);
    for (name, wanted) in [
        ("content-type", "text/html"),
        ("content-length", "5000000"),
        ("content-security-policy", "sandbox; default-src 'none'"),
        ("content-disposition", "attachment"),
        ("x-content-type-options", "nosniff"),
    ] {
        assert_eq!(read.header(name), Some(wanted));
    }
    call(cluster.nodes[0].http, "PUT /v1/kv/b/k?attribute=$content-type=a%0D%0Ab:c", &[], "x")
        .with_status(200);
    let odd = get(cluster.nodes[2].http, "/v1/kv/b/k");
    assert_eq!(odd.header("content-type"), Some("application/octet-stream"));
}

#[test]
fn a_counter_loses_no_update_when_a_broker_is_killed() {
    let mut cluster = Cluster::start(3);
    let addresses = [cluster.nodes[1].http, cluster.nodes[2].http];
    // Some of the buckets have their leaders on the node that is killed.
    let paths = Vec::from_iter((0..6).map(|bucket| format!("/v1/kv/b{bucket}/count")));
    for path in &paths {
        call(addresses[0], &format!("PUT {path}"), &[], "0").with_status(200);
    }
    let add_ten = |address, path: &str| {
        for _ in 0..10 {
            wait_for("an update", || {
                let read = get(address, path);
                if read.status == 503 {
                    return false;
                }
                let next = (read.body.parse::<u32>().unwrap() + 1).to_string();
                let condition = format!("If-Match: {}", read.etag());
                let put = call(address, &format!("PUT {path}"), &[&condition], &next);
                assert!([200, 412, 503].contains(&put.status), "{put:?}");
                put.status == 200
            });
        }
    };
    std::thread::scope(|scope| {
        for path in &paths {
            for address in addresses {
                scope.spawn(move || add_ten(address, path));
            }
        }
        wait_for("the first update", || get(addresses[0], &paths[0]).body != "0");
        cluster.kill(0);
    });
    for path in &paths {
        assert_eq!(get(addresses[1], path).body, "20");
    }
}

#[test]
fn a_listing_comes_in_pages_in_the_order_of_its_keys() {
    let cluster = Cluster::start(1);
    let address = cluster.nodes[0].http;
    let keys = Vec::from_iter((0..2500).map(|n| format!("{}/{n:040}", ["even", "odd"][n % 2])));
    let puts = Vec::from_iter(keys.iter().map(|key| json!({ "put": key, "value": "" })));
    let body = json!({ "bucket": "b", "actions": puts }).to_string();
    call(address, "POST /v1/transaction", &[], &body).with_status(200);
    let list = |query: &str| {
        let (mut listed, mut next) = (Vec::<String>::new(), Some(String::new()));
        while let Some(from) = next {
            let page =
                get(address, &format!("/v1/kv/b?from={from}{query}")).with_status(200).json();
            listed.extend(serde_json::from_value::<Vec<String>>(page["keys"].clone()).unwrap());
            next = page["next"].as_str().map(String::from);
        }
        listed
    };
    let mut sorted = keys.clone();
    sorted.sort();
    assert_eq!(list(""), sorted);
    assert_eq!(list("&pattern=odd/%2B&limit=300"), sorted[1250..]);
    let page = get(address, "/v1/kv/b?limit=1").json();
    assert_eq!(page, json!({ "keys": [sorted[0]], "next": sorted[1] }));
    assert_eq!(get(address, "/v1/kv/empty").json(), json!({ "keys": [], "next": null }));
}

#[test]
fn an_event_stream_gives_present_values_changes_deletions_and_expiries() {
    let cluster = Cluster::start(1);
    let address = cluster.nodes[0].http;
    let present = call(address, "PUT /v1/kv/b/old", &[], "1").with_status(200);
    let mut samples = open_event_stream(address, "pattern=$kv/b/%23&retained", &[])
        .filter(|event| event.contains_key("data") && !event.contains_key("event"))
        .map(|event| event_data(&event));
    let first = samples.next().unwrap();
    assert!(first["stamp"] == present.etag() && first["payload"] == "1", "{first}");
    call(address, "DELETE /v1/kv/b/old", &[], "").with_status(204);
    call(address, "PUT /v1/kv/b/lock?ttl=100ms", &["If-None-Match: *"], "me").with_status(200);
    let changes = samples.take(3).map(|sample| {
        json!([sample["topic"], sample["payload"], sample["attributes"]["tidings-removed"]])
    });
    assert_eq!(
        changes.collect::<serde_json::Value>(),
        json!([
            ["$kv/b/old", "", "deleted"],
            ["$kv/b/lock", "me", null],
            ["$kv/b/lock", "", "expired"]
        ])
    );
    call(address, "PUT /v1/kv/b/lock?ttl=1h", &["If-None-Match: *"], "you").with_status(200);
    assert!(get(address, "/v1/kv/b/lock").header("tidings-expires").is_some());
}

#[test]
fn a_user_writes_reads_and_lists_only_its_own_keys_and_within_its_rate() {
    let cluster = Cluster::secured(1);
    add_user(&cluster, "ann --publish $kv/b/{user}/# --subscribe $kv/b/{user}/#");
    cluster.run_line("user limit ann --rate 2");
    add_user(&cluster, "bob --publish $kv/b/{user}/#");
    let [ann, bob] = ["ann", "bob"]
        .map(|user| format!("Authorization: Bearer {}", issue_token(&cluster, user).1));
    let by = |user: &str, line: &str, body: &str| call(cluster.nodes[0].http, line, &[user], body);
    by(&bob, "PUT /v1/kv/b/bob/k", "secret").with_status(200);
    by(&ann, "PUT /v1/kv/b/ann/k", "mine").with_status(200);
    for method in ["GET", "PUT", "DELETE"] {
        by(&ann, &format!("{method} /v1/kv/b/bob/k"), "").fails_with(403, "may not");
        call(cluster.nodes[0].http, &format!("{method} /v1/kv/b/ann/k"), &[], "").with_status(401);
    }
    assert_eq!(by(&ann, "GET /v1/kv/b", "").json()["keys"], json!(["ann/k"]));
    by(&bob, "GET /v1/kv/b", "").fails_with(403, "may not");

    let deletes = json!({ "bucket": "b", "actions": vec![json!({ "delete": "ann/k" }); 500] });
    wait_for("the rate", || by(&ann, "POST /v1/transaction", &deletes.to_string()).status == 200);
    by(&ann, "PUT /v1/kv/b/ann/k", "").fails_with(429, "a second");
}

#[test]
fn a_bad_request_about_a_key_gets_its_cause_and_an_allowed_page_may_make_them_all() {
    let cluster = Cluster::with_config(1, "allow-origin = ['https://ours.example']\n");
    let address = cluster.nodes[0].http;
    for (line, status, words) in [
        ("PUT /v1/kv/b/a%23", 400, "a key is from"),
        ("GET /v1/kv/b%2Fc/k", 400, "a bucket"),
        ("PUT /v1/kv/b/k?ttl=soon", 400, "bad ttl"),
        ("PUT /v1/kv/b/k?ttl=0s", 400, "above zero"),
        ("PUT /v1/kv/b/k?delay=1s", 400, "no parameter"),
        ("GET /v1/kv/b?limit=0", 400, "bad limit"),
        ("GET /v1/kv/b?pattern=a%23", 400, "bad pattern"),
        ("POST /v1/kv/b/k", 405, "PUT and DELETE"),
        ("DELETE /v1/kv/b", 405, "PUT and DELETE"),
    ] {
        call(address, line, &[], "").fails_with(status, words);
    }
    call(address, "PUT /v1/kv/b/k", &["Origin: https://theirs.example"], "").with_status(403);
    assert_eq!(get(address, "/v1/kv/b").json()["keys"], json!([]));

    let ours = ["Origin: https://ours.example"];
    let preflight = call(address, "OPTIONS /v1/kv/b/k", &ours, "").with_status(204);
    for allowed in ["PUT, DELETE", "idempotency-key, if-match, if-none-match"] {
        assert!(preflight.head.contains(allowed), "{preflight:?}");
    }
    let put = call(address, "PUT /v1/kv/b/k", &ours, "");
    assert!(put.header("access-control-expose-headers").unwrap().contains("etag"));
}
