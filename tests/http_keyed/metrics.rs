//! The metrics and health warnings about keys, ids, schedules and retries.

use super::{call, get};
use crate::access::{add_user, issue_token};
use crate::rig::{Cluster, wait_for};

/// The sum of the first node's series whose names and labels begin with `series`.
fn metric(cluster: &Cluster, series: &str) -> f64 {
    let text = get(cluster.nodes[0].http, "/metrics").body;
    let found = text.lines().filter(|line| line.starts_with(&format!("tidings_{series}")));
    let values =
        Vec::from_iter(found.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()));
    assert!(!values.is_empty(), "there is no {series}");
    values.into_iter().fold(0.0, |sum, value: f64| sum + value)
}

#[test]
fn the_metrics_count_keyed_writes_and_health_warns_near_a_limit() {
    let cluster = Cluster::with_config(1, "[limits]\nkeys = 10\n");
    let address = cluster.nodes[0].http;
    let put = |key: u32, headers| call(address, &format!("PUT /v1/kv/b/{key}"), headers, "");
    put(0, &["Idempotency-Key: k"]);
    put(0, &["Idempotency-Key: k"]);
    put(0, &["If-None-Match: *"]);
    call(address, "POST /v1/publish/t?delay=1h", &[], "");
    assert_eq!(metric(&cluster, "condition{kind=\"near-limit\""), 0.0);
    for key in 1..10 {
        put(key, &[]).with_status(200);
    }
    put(10, &[]).fails_with(422, "limits.keys");
    for (series, wanted) in [
        ("lane_keys{", 10),
        ("lane_keys_limit", 10),
        ("lane_ids{", 1),
        ("lane_schedules{", 1),
        ("lane_schedule_overdue_seconds", 0),
        ("keyed_writes_total{outcome=\"stored\"", 11),
        ("keyed_writes_total{outcome=\"duplicate\"", 1),
        ("keyed_writes_total{outcome=\"conflict\"", 1),
        ("keyed_writes_total{outcome=\"refused\"", 1),
        ("condition{kind=\"near-limit\"", 1),
    ] {
        assert_eq!(metric(&cluster, series), f64::from(wanted), "{series}");
    }
    cluster
        .run(&["cluster", "health"])
        .exited_with(0, "has 10 keys, which use 100% of limits.keys");
}

#[test]
fn health_warns_of_a_schedule_whose_user_has_lost_the_right() {
    let cluster = Cluster::start(1);
    add_user(&cluster, "ann --publish t");
    let ann = format!("Authorization: Bearer {}", issue_token(&cluster, "ann").1);
    call(cluster.nodes[0].http, "POST /v1/publish/t?cron=*+*+*+*+*+*", &[&ann], "")
        .with_status(200);
    wait_for("a firing", || metric(&cluster, "fired_schedules_total") > 0.0);
    cluster.run_line("user deny ann --publish t");
    wait_for("the warning", || metric(&cluster, "condition{kind=\"schedules-denied\"") == 1.0);
    assert!(metric(&cluster, "denied_schedules_total") > 0.0);
    cluster.run(&["cluster", "health"]).exited_with(0, "$dead/$schedules");
}

#[test]
fn the_metrics_count_the_samples_that_wait_for_a_retry() {
    let cluster = Cluster::start(1);
    cluster.publish("jobs", "1\n2\n3\n", &[]);
    let line = "sub jobs --since start --group g --backoff 1h --exec false";
    let _member = cluster.spawn(&Vec::from_iter(line.split(' ')));
    wait_for("three failures", || metric(&cluster, "lane_samples_awaiting_retry") == 3.0);
}
