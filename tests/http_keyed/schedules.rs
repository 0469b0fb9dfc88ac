//! Making, listing and cancelling schedules.

use serde_json::json;

use super::{call, get};
use crate::access::{add_user, issue_token};
use crate::rig::{Cluster, wait_for};

#[test]
fn a_delayed_post_fires_once_and_not_before_it_is_due() {
    let cluster = Cluster::start(1);
    let post = || {
        call(cluster.nodes[0].http, "POST /v1/publish/t?delay=300ms", &["Idempotency-Key: k"], "x")
    };
    let made = post().with_status(200).json();
    assert!(made["stamp"].is_null() && made["duplicate"] == false, "{made}");
    wait_for("the schedule", || !cluster.replay("t", &[]).is_empty());
    let repeat = post().json();
    assert!(repeat["duplicate"] == true && repeat["schedule"] == made["schedule"], "{repeat}");
    let sample: serde_json::Value =
        serde_json::from_str(&cluster.replay("t", &["--json"])).unwrap();
    assert!(sample["stamp"].as_str() >= made["due"].as_str(), "{sample} {made}");
    let cancel = format!("DELETE /v1/schedules/{}", made["schedule"].as_str().unwrap());
    call(cluster.nodes[0].http, &cancel, &[], "").fails_with(404, "has fired");
}

#[test]
fn schedules_of_all_lanes_are_listed_by_name_and_can_be_replaced_and_cancelled() {
    let cluster = Cluster::start(3);
    let address = cluster.nodes[0].http;
    let make = |query: &str| {
        call(address, &format!("POST /v1/publish/t?{query}"), &[], "go").with_status(200).json()
    };
    let names = Vec::from_iter((10..35).map(|n| format!("cart/{n}")));
    for name in &names {
        make(&format!("delay=1h&schedule={name}"));
    }
    let (mut listed, mut next) = (Vec::new(), Some(String::new()));
    while let Some(from) = next {
        let page =
            get(cluster.nodes[1].http, &format!("/v1/schedules?limit=10&from={from}")).json();
        let schedules = page["schedules"].as_array().unwrap().iter();
        listed.extend(schedules.map(|schedule| schedule["name"].as_str().unwrap().to_owned()));
        next = page["next"].as_str().map(String::from);
    }
    assert_eq!(listed, names);

    let at = make("deliver-at=2100-07-01+09:00&time-zone=Europe/Berlin&schedule=cart/10");
    assert!(at["due"].as_str().unwrap().starts_with("2100-07-01T07:00:00"), "{at}");
    let daily = make("cron=0+6+*+*+*&time-zone=Europe/Berlin&schedule=cart/10&priority=7");
    assert_eq!(
        get(address, "/v1/schedules/cart/10").json(),
        json!({ "name": "cart/10", "topic": "t", "due": daily["due"], "cron": "0 6 * * *",
            "time_zone": "Europe/Berlin", "user": "anonymous", "priority": 7, "payload_bytes": 2 })
    );
    call(address, "DELETE /v1/schedules/cart/10", &[], "").with_status(204);
    get(address, "/v1/schedules/cart/10").fails_with(404, "pending");
}

#[test]
fn a_bad_schedule_gets_its_cause_and_is_not_stored() {
    let cluster = Cluster::start(1);
    let address = cluster.nodes[0].http;
    for (query, words) in [
        ("delay=soon", "bad delay"),
        ("deliver-at=never", "deliver-at"),
        ("delay=1s&deliver-at=in+1h", "only one of"),
        ("cron=61+*+*+*+*", "bad cron line"),
        ("cron=*+*+*+*+*&time-zone=Mars", "no time zone"),
        ("schedule=x", "needs a delay"),
        ("delay=1s&schedule=%23", "the name of a schedule"),
    ] {
        call(address, &format!("POST /v1/publish/t?{query}"), &[], "").fails_with(400, words);
    }
    call(address, "POST /v1/publish/t?delay=1h", &["If-None-Match: *"], "")
        .fails_with(400, "condition");
    assert_eq!(get(address, "/v1/schedules").json(), json!({ "schedules": [], "next": null }));
}

#[test]
fn a_user_sees_replaces_and_cancels_only_its_own_schedules() {
    let cluster = Cluster::secured(1);
    let [ann, bob] = ["ann", "bob"].map(|user| {
        add_user(&cluster, &format!("{user} --publish t"));
        format!("Authorization: Bearer {}", issue_token(&cluster, user).1)
    });
    let by = |user: &str, line: &str| call(cluster.nodes[0].http, line, &[user], "");
    by(&ann, "POST /v1/publish/other?delay=1h").fails_with(403, "may not");
    by(&ann, "POST /v1/publish/t?delay=1h&schedule=s").with_status(200);
    by(&bob, "POST /v1/publish/t?delay=1s&schedule=s").fails_with(403, "another user");
    by(&bob, "DELETE /v1/schedules/s").fails_with(403, "another user");
    by(&bob, "GET /v1/schedules/s").with_status(404);
    assert_eq!(by(&bob, "GET /v1/schedules").json()["schedules"], json!([]));
    assert_eq!(by(&ann, "GET /v1/schedules").json()["schedules"][0]["user"], "ann");
    by(&ann, "DELETE /v1/schedules/s").with_status(204);
}
