//! Nodes join, drain and leave a running cluster.

use std::net::UdpSocket;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;
use tidings_auth::{JoinToken, NodeKey};
use tidings_client::{Client, Context};

use crate::manual_cluster::{ManualCluster, free_address};
use crate::rig::{Cluster, next_sample, numbered_lines, wait_for};

/// The strings of a JSON array, joined by spaces.
fn joined_names(list: &Value) -> String {
    Vec::from_iter(list.as_array().unwrap().iter().map(|name| name.as_str().unwrap())).join(" ")
}

#[test]
fn under_traffic_one_node_grows_to_five_two_are_removed_and_the_rest_restart_in_turn() {
    let mut cluster = ManualCluster::new(&[]);
    cluster.publish(0..1000, "n1");
    let finish = cluster.start_traffic();
    for name in ["n2", "n3", "n4", "n5"] {
        cluster.join(name, &[]);
        cluster.status_once_healthy();
    }
    let status = cluster.status();
    assert_eq!(
        (joined_names(&status["lanes"][0]["replicas"]), &status["failures_tolerated"]),
        ("n1 n2 n3".into(), &1.into())
    );
    assert!(
        status["nodes"][4]["fed_by"].is_string() && status["nodes"][4]["formats"]["protocol"] == 2,
        "{status}"
    );
    for name in ["n1", "n3"] {
        cluster.run(&["cluster", "remove", name, "--yes"]).succeeded();
        let output = cluster.running.remove(name).unwrap().wait();
        assert!(output.status == 0 && output.stderr.contains("has been removed"), "{output:?}");
    }
    cluster.serve("n1", &[]).wait().exited_with(2, "has been removed from its cluster");
    for name in ["n2", "n4", "n5"] {
        cluster.status_once_healthy();
        cluster.run(&["cluster", "drain", name]).succeeded();
        cluster.running[name].signal(Signal::TERM);
        cluster.running.remove(name).unwrap().wait().succeeded();
        cluster.start(name, &[]);
        cluster.run(&["cluster", "resume", name]).succeeded();
    }
    assert_eq!(joined_names(&cluster.status_once_healthy()["coordinator"]["replicas"]), "n2 n4 n5");
    finish();
    assert_eq!(cluster.replay("n5"), numbered_lines(0..1000));
}

#[test]
fn a_bad_token_another_cluster_and_a_taken_name_are_refused_with_the_reason() {
    let mut cluster = ManualCluster::new(&[]);
    let other = ManualCluster::new(&[]);
    let token = cluster.invite(&[]);
    let brief = cluster.invite(&["--expires", "1ms"]);
    let attempt = |cluster: &ManualCluster, token: &str, flags: &[&str]| {
        cluster
            .serve("new", &[&["--join", token, "--listen", "127.0.0.1:0"], flags].concat())
            .wait()
    };
    attempt(&cluster, "secret", &[]).exited_with(2, "not a token");
    attempt(&cluster, &token[..token.len() - 4], &[]).exited_with(2, "cut short or mistyped");
    attempt(&cluster, &brief, &[]).exited_with(4, "the token expired at");
    attempt(&cluster, &token, &["--name", "n1"]).exited_with(4, "already has a node named n1");
    attempt(&cluster, &token, &["--advertise", "192.0.2.1:7400"]).exited_with(4, "is on loopback");

    let [mut guessed, foreign] =
        [&token, &other.invite(&[])].map(|text| text.parse::<JoinToken>().unwrap());
    guessed.secret ^= 1;
    attempt(&cluster, &guessed.to_string(), &[]).exited_with(4, "does not know this token");
    let stranger = vec![(guessed.addresses().remove(0), NodeKey::generate().public())];
    for (claimed, cause) in [
        (foreign.cluster, "another cluster"),
        (guessed.cluster, "none of the nodes that the token names"),
    ] {
        let misled = JoinToken::new(foreign.secret, claimed, stranger.clone());
        attempt(&cluster, &misled.to_string(), &[]).exited_with(3, cause);
    }

    // The refused attempts have not used up the token.
    cluster.start("n2", &["--join", &token, "--listen", "127.0.0.1:0"]);
    attempt(&cluster, &token, &[]).exited_with(4, "has been used, by n2");
    cluster.running.remove("n2");
    cluster
        .serve("n2", &["--join", &other.invite(&[])])
        .wait()
        .exited_with(2, "belongs to another cluster");
    cluster.start("n2", &["--join", &token, "--listen", "127.0.0.1:0"]);
    assert_eq!(cluster.status_once_healthy()["nodes"].as_array().unwrap().len(), 2);
}

#[test]
fn a_drain_is_refused_if_stopping_the_node_would_cost_a_majority() {
    ManualCluster::new(&[]).run(&["cluster", "drain", "n1"]).exited_with(4, "it takes three nodes");
    let mut cluster = Cluster::start(3);
    cluster.run(&["cluster", "drain", "n9"]).exited_with(2, "only n1, n2, n3");
    cluster.run(&["cluster", "drain", "n1"]).succeeded();
    cluster.kill(0);
    cluster.run(&["cluster", "drain", "n2"]).exited_with(4, "n1 is down or drained");
    cluster.run(&["cluster", "resume", "n1"]).succeeded();
    wait_for("n1 to be missed", || {
        cluster.json(&["cluster", "status"])["nodes"][0]["times_suspected"] != 0
    });
    cluster.run(&["cluster", "drain", "n2"]).exited_with(4, "n1 is down or drained");
}

#[test]
fn a_store_that_stays_away_is_replaced_from_its_zone_and_comes_back_without_its_replicas() {
    let home = TempDir::new().unwrap();
    let config = home.path().join("config.toml").to_str().unwrap().to_owned();
    std::fs::write(&config, "failover.replace-after = '3s'").unwrap();
    let mut cluster = ManualCluster::new(&["--zone", "a", "--config", &config]);
    for (name, zone) in [("n2", "b"), ("n3", "b"), ("n4", "c"), ("n5", "a")] {
        cluster.join(name, &["--zone", zone, "--config", &config]);
    }
    let stores = |status: Value| joined_names(&status["lanes"][0]["caught_up"]);
    assert!(["n1 n2 n4", "n1 n3 n4"].contains(&stores(cluster.status_once_healthy()).as_str()));
    cluster.publish(0..20_000, "n5");
    cluster.running.remove("n1");
    wait_for("n5 to take over", || stores(cluster.status()).ends_with("n4 n5"));
    cluster.start("n1", &["--config", &config]);
    wait_for("n1 to delete its replicas", || {
        crate::rig::segment_files(&cluster.home.path().join("n1")).is_empty()
    });
    cluster.status_once_healthy();
    cluster.running.remove("n4");
    cluster.publish(20_000..21_000, "n1");
    assert_eq!(cluster.replay("n1"), numbered_lines(0..21_000));
}

#[test]
fn delivery_goes_on_with_all_dedicated_coordinators_down_and_a_broker_then_killed() {
    let mut cluster = ManualCluster::new(&["--roles", "coordinator"]);
    for name in ["n2", "n3"] {
        cluster.join(name, &["--roles", "coordinator"]);
    }
    for name in ["n4", "n5", "n6"] {
        cluster.join(name, &["--roles", "broker"]);
    }
    let status = cluster.status_once_healthy();
    assert_eq!(
        [&status["coordinator"], &status["lanes"][5]].map(|group| joined_names(&group["replicas"])),
        ["n1 n2 n3", "n4 n5 n6"]
    );
    let subscriber = cluster
        .spawn(&["sub", "t", "--count", "200", "--broker", "n4"])
        .wait_for_stderr("subscribed");
    for name in ["n1", "n2", "n3"] {
        cluster.running.remove(name);
    }
    cluster.publish(0..100, "n4");
    cluster.running.remove("n4");
    cluster.publish(100..200, "n5");
    assert_eq!(subscriber.wait().succeeded(), numbered_lines(0..200));
}

#[test]
fn a_broker_with_no_replicas_serves_history_groups_and_administration() {
    let cluster = Cluster::start(4);
    cluster.publish("t/a", &numbered_lines(0..5000), &["--broker", "n4"]);
    cluster.publish("t/b", "old\nnew\n", &["--broker", "n4", "--retain"]);
    assert_eq!(
        cluster.replay("t/a", &["--broker", "n4", "--order", "total"]),
        numbered_lines(0..5000)
    );
    let read =
        |flags: &[&str]| cluster.run(&[&["sub", "--broker", "n4"], flags].concat()).succeeded();
    assert_eq!(read(&["t/+", "--last", "1", "--until", "now"]), "4999\nnew\n");
    assert_eq!(
        read(&["t/a", "--durable", "d", "--since", "start", "--count", "3"]),
        numbered_lines(0..3)
    );
    assert_eq!(cluster.stored_bytes(3), 0);

    cluster.run(&["backup", &cluster.file("backup"), "--broker", "n4"]).succeeded();
    assert_eq!(
        cluster.json(&["restore", &cluster.file("backup"), "--dir", &cluster.file("new")])["samples"],
        5002
    );
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let client = cluster.client_of(3).await;
        assert_eq!(client.subscriptions().await.unwrap()[0].name, "d");
        client.purge("t/a", None).await.unwrap();
    });
    assert_eq!(cluster.replay("t/a", &["--broker", "n4"]), "");
}

#[tokio::test]
async fn a_broker_with_many_clients_moves_some_to_a_new_one_without_a_gap() {
    let mut cluster = ManualCluster::new(&[]);
    let context = Context::from_file(cluster.context_file()).unwrap();
    let mut clients = Vec::new();
    for _ in 0..60 {
        let client = Client::connect(context.clone()).await.unwrap();
        clients.push((client.subscribe("t").await.unwrap(), client));
    }
    cluster.join("n2", &[]);
    let moved = |clients: &[(_, Client)]| {
        clients.iter().filter(|(_, client)| client.broker().as_deref() == Some("n2")).count()
    };
    for number in 0u32.. {
        assert!(number < 3000, "only {} clients moved", moved(&clients));
        let is_last = moved(&clients) >= 15;
        clients[0].1.publish("t").json(&number).unwrap().await.unwrap();
        for (subscription, _) in &mut clients {
            assert_eq!(next_sample(subscription).await.json::<u32>().unwrap(), number);
        }
        if is_last {
            break;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

#[test]
fn a_running_node_is_not_removed_while_too_few_others_are_up_to_take_over() {
    let mut cluster = Cluster::start(3);
    cluster.kill(2);
    wait_for("n3 to be missed", || cluster.json(&["cluster", "status"])["nodes"][2]["up"] == false);
    wait_for("a drain to be refused", || cluster.run(&["cluster", "drain", "n1"]).status == 4);
    cluster.run(&["cluster", "remove", "n1", "--yes"]).exited_with(4, "first restart or remove n3");
    cluster.run(&["cluster", "remove", "n3", "--yes"]).succeeded();
}

#[test]
fn a_store_is_not_removed_while_the_only_spare_is_drained() {
    let cluster = Cluster::start(4);
    cluster.run(&["cluster", "drain", "n4"]).succeeded();
    let remove = ["cluster", "remove", "n1", "--yes", "--timeout", "30s"];
    cluster.run(&remove).exited_with(4, "first resume or remove n4");
    cluster.run(&["cluster", "resume", "n4"]).succeeded();
    cluster.await_health();
    cluster.run(&remove).succeeded();
}

#[test]
fn a_node_that_restarts_with_its_directory_alone_keeps_its_settings_and_its_contexts_zone() {
    let mut cluster = ManualCluster::new(&[]);
    let config = cluster.path("settings.toml");
    let context = cluster.context_file();
    let settings = format!("listen = '{}'\n[limits]\npayload-bytes = 4\n", free_address());
    std::fs::write(&config, settings).unwrap();
    std::fs::write(&context, format!("zone = 'a'\n{}", std::fs::read_to_string(&context).unwrap()))
        .unwrap();
    for flags in [&["--config", &config][..], &[]] {
        cluster.running.clear();
        cluster.start("n1", flags);
        cluster.run(&["pub", "t", "five!"]).exited_with(4, "limits.payload-bytes");
    }
    assert!(std::fs::read_to_string(&context).unwrap().contains("zone = \"a\""));
}

#[test]
fn an_unreachable_advertised_address_and_a_copy_of_a_running_node_are_reported() {
    let mut cluster = ManualCluster::new(&[]);
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    cluster.join("n2", &["--advertise", &silent.local_addr().unwrap().to_string()]);
    wait_for("a warning", || {
        cluster.status()["warnings"].to_string().contains("no answer from n2")
    });
    cluster.copy_directory("n2", "twin");
    cluster.status_once_healthy();
    let twin = cluster.serve("twin", &["--listen", &free_address().to_string()]);
    twin.wait_for_stderr("another process is running as n2");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_goes_back_to_its_zone_when_its_broker_there_is_back() {
    let mut cluster = ManualCluster::new(&["--zone", "near"]);
    cluster.join("n2", &["--zone", "far"]);
    cluster.join("n3", &["--zone", "far"]);
    cluster.status_once_healthy();
    let context = Context::from_file(cluster.context_file()).unwrap().zone("near");
    let client = Client::connect(context).await.unwrap();
    let is_near = || client.broker().map(|name| name == "n1");
    assert_eq!(is_near(), Some(true));
    cluster.running.remove("n1");
    wait_for("a far broker", || is_near() == Some(false));
    cluster.start("n1", &[]);
    wait_for("the near one", || is_near() == Some(true));
}
