//! Authentication and authorization through the client library and the commands.

use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use tidings_client::{Client, Context, Error, Event};

use super::*;
use crate::rig::{
    Process, ProcessOutput, TIMEOUT, next_event, next_sample, numbered_lines, tidings_command,
};

fn start_as_ann(cluster: &Cluster, line: &str) -> Process {
    let mut command = tidings_command(cluster.home.path(), &Vec::from_iter(line.split(' ')));
    command
        .env("TIDINGS_CONTEXT", cluster.file("context.toml"))
        .env("TIDINGS_USER", "ann")
        .env("TIDINGS_PASSWORD", PASSWORD);
    Process::start(command)
}

fn run_as_ann(cluster: &Cluster, line: &str) -> ProcessOutput {
    start_as_ann(cluster, line).wait()
}

fn context_of(cluster: &Cluster, (user, secret): Login) -> Context {
    if user.is_empty() {
        cluster.context().token(secret)
    } else {
        cluster.context().password(user, secret)
    }
}

#[tokio::test]
async fn no_credential_or_a_wrong_expired_revoked_or_foreign_one_is_refused() {
    let cluster = Cluster::secured(1);
    let (good, bad) = good_and_bad_logins(&cluster);
    for login in good {
        Client::connect(context_of(&cluster, login)).await.unwrap().publish("t").await.unwrap();
    }
    for context in bad
        .into_iter()
        .map(|login| context_of(&cluster, login))
        .chain([cluster.context().without_credential()])
    {
        let outcome = Client::connect(context).timeout(TIMEOUT).await.map(drop);
        assert!(matches!(outcome, Err(Error::Denied(_))), "{outcome:?}");
    }
}

#[test]
fn an_expired_revoked_or_foreign_certificate_is_refused() {
    let cluster = Cluster::secured(1);
    let other = Cluster::start(1);
    let publish = |file: &str| {
        cluster.run(&["pub", "t", "x", "--timeout", "20s", "--context", &cluster.file(file)])
    };
    cluster.run_line(&format!("user add ann --publish t --out {}", cluster.file("good")));
    assert_eq!(
        std::fs::metadata(cluster.file("good")).unwrap().permissions().mode() & 0o777,
        0o600
    );
    publish("good").succeeded();

    cluster.run_line(&format!("user certificate ann --expires 1s --out {}", cluster.file("brief")));
    wait_for("a certificate to expire", || publish("brief").status != 0);
    publish("brief").exited_with(4, "expired");

    other.run_line(&format!("user add ann --publish t --out {}", other.file("ann")));
    let mut credential = Context::from_file(other.file("ann")).unwrap().credential().clone();
    credential.authority = cluster.context().authority().to_owned();
    std::fs::write(
        cluster.file("foreign"),
        Context::new(vec![cluster.nodes[0].address.into()], credential).to_toml(),
    )
    .unwrap();
    publish("foreign").exited_with(4, "certificate");

    cluster.run_line("user revoke ann --yes");
    cluster.run_line("user add ann --publish t");
    publish("good").exited_with(4, "revoked");
}

#[test]
fn a_new_user_may_do_nothing_and_only_an_administrator_may_administer() {
    let cluster = Cluster::secured(1);
    add_user(&cluster, "ann");
    let backup = format!("backup {}", cluster.file("backup"));
    let watching = ["cluster status", "cluster events", "top --json --count 1", "lanes", "clients"];
    let forbidden = [
        "pub t x",
        "pub t x --reliability best-effort",
        "sub t",
        "user list",
        "user add eve",
        "user allow ann --publish #",
        "user token ann",
        "user revoke ann --yes",
        "cluster invite",
        "cluster drain n1",
        "qos set t --priority 9",
        "history purge # --yes",
        "channel create c #",
        "explain --topic t --since start --client x",
        &backup,
    ];
    for line in forbidden.iter().chain(&watching) {
        run_as_ann(&cluster, line).exited_with(4, "may not");
    }

    cluster.run_line("user revoke ann --yes");
    add_user(&cluster, "ann --role monitor");
    run_as_ann(&cluster, "user token administrator").exited_with(4, "only administrator");
    for line in &forbidden {
        run_as_ann(&cluster, line).exited_with(4, "may not");
    }
    for line in &watching {
        run_as_ann(&cluster, line).succeeded();
    }
}

#[test]
fn a_denied_topic_cannot_be_read_in_any_way() {
    let cluster = cluster_with_secrets();
    for variant in [
        "# --since start",
        "+/+ --last 5",
        "a/# --retained",
        "$dead/# --since start",
        "# --since start --durable own",
    ] {
        assert_eq!(
            run_as_ann(&cluster, &format!("sub {variant} --until now")).succeeded(),
            "a/open\n",
            "{variant}"
        );
    }
    for variant in [
        "a/secret",
        "b",
        "a/# --group own",
        "# --group all",
        "a/open --durable theirs",
        "a/open --durable theirs --update",
    ] {
        run_as_ann(&cluster, &format!("sub {variant} --timeout 30s")).exited_with(4, "may not");
    }
    for line in [
        "subscriptions delete theirs --yes",
        "subscriptions seek theirs --now --yes",
        "pub a/bob x",
    ] {
        run_as_ann(&cluster, line).exited_with(4, "may not");
    }
    let live = start_as_ann(&cluster, "sub # --count 1").wait_for_stderr("subscribed");
    publish_secrets(&cluster);
    assert_eq!(live.wait().succeeded(), "a/open\n");
    run_as_ann(&cluster, "pub a/ann x").succeeded();
    cluster.run(&["user", "allow", "ann", "--subscribe", "a/secret"]).exited_with(4, "first unset");
    for folder in ["coordinator", "lane-0"] {
        assert_eq!(
            cluster.nodes[0].dir.join(folder).metadata().unwrap().permissions().mode() & 0o777,
            0o700
        );
    }

    cluster.run_line("channel create just b");
    run_as_ann(&cluster, "sub --channel just --until now").exited_with(4, "may not");
    cluster.run_line("user allow ann --channel just");
    assert_eq!(
        run_as_ann(&cluster, "sub --channel just --retained --until now").succeeded(),
        "b\n"
    );
}

#[tokio::test]
async fn a_denial_and_a_revocation_reach_a_client_of_another_broker() {
    let cluster = Cluster::secured(3);
    add_user(&cluster, "ann --subscribe #");
    let ann =
        Client::connect(cluster.context().password("ann", PASSWORD)).broker("n3").await.unwrap();
    let mut reading = ann.subscribe("#").await.unwrap();
    cluster.run_line("user deny ann --subscribe a/secret --subscribe b");
    assert!(matches!(next_event(&mut reading).await, Some(Event::Restricted)));
    publish_secrets(&cluster);
    assert_eq!(next_sample(&mut reading).await.topic(), "a/open");

    cluster.run_line("user revoke ann --yes");
    let end = async {
        loop {
            if let Err(error) = reading.next().await.unwrap() {
                break error;
            }
        }
    };
    assert!(matches!(tokio::time::timeout(TIMEOUT, end).await, Ok(Error::Denied(_))));
}

#[tokio::test]
async fn a_new_grant_works_at_a_broker_that_has_not_received_it_yet() {
    let cluster = Cluster::with_config(3, "[failover]\nsuspect-after = '5s'");
    add_user(&cluster, "ann");
    let ann =
        Client::connect(cluster.context().password("ann", PASSWORD)).broker("n3").await.unwrap();
    assert!(matches!(ann.subscribe("a").await, Err(Error::Denied(_))));
    cluster.signal(2, Signal::STOP);
    cluster.run_line("user allow ann --subscribe a");
    let resume_broker = async {
        tokio::task::yield_now().await;
        cluster.signal(2, Signal::CONT);
    };
    let (reading, ()) = tokio::join!(ann.subscribe("a").into_future(), resume_broker);
    cluster.run_line("pub a x");
    assert_eq!(next_sample(&mut reading.unwrap()).await.payload(), &b"x"[..]);
}

#[tokio::test]
async fn a_users_priority_rate_subscription_and_connection_limits_are_enforced() {
    let cluster = Cluster::secured(1);
    add_user(&cluster, "ann --subscribe # --publish #");
    cluster.run_line("user limit ann --priority 5 --rate 100 --subscriptions 1");
    run_as_ann(&cluster, "pub t x --priority 6").exited_with(4, "above priority 5");

    // The rate limit allows a burst of one second's samples. A slow machine only adds time, so it cannot fail this.
    let started = Instant::now();
    start_as_ann(&cluster, "pub t --lines")
        .write_stdin(numbered_lines(0..300).as_bytes())
        .wait()
        .succeeded();
    assert!(started.elapsed() > Duration::from_millis(1500));
    assert_eq!(cluster.replay("t", &[]), numbered_lines(0..300));

    let ann = Client::connect(cluster.context().password("ann", PASSWORD)).await.unwrap();
    let _first = ann.subscribe("a").await.unwrap();
    assert!(matches!(ann.subscribe("b").await, Err(Error::Refused(_))));
    cluster.run_line("user limit ann --connections 1");
    run_as_ann(&cluster, "pub t x").exited_with(4, "1 connections");
}

#[tokio::test]
async fn certificates_are_renewed_under_load_with_no_restart_and_no_lost_connection() {
    let cluster = Cluster::with_config(3, "certificate-lifetime = '6s'");
    let client = cluster.client_of(0).await;
    let started = Instant::now();
    let mut reading = client.subscribe("t").await.unwrap();
    while started.elapsed() < Duration::from_secs(8) {
        let stamp = client.publish("t").await.unwrap();
        assert_eq!(next_sample(&mut reading).await.stamp(), stamp);
    }
    // Every certificate that the nodes began with has expired by now.
    for node in 0..3 {
        cluster.client_of(node).await.publish("u").await.unwrap();
    }
    assert!(!cluster.run_line("cluster events").contains("restarted"));
}
