//! Who is let in, and to what. MQTT's share is in `mqtt/access.rs`, and TLS for MQTT and HTTP in `clients/`.

mod http;
mod native;

use std::time::{Duration, Instant};

use crate::rig::{Cluster, wait_for};

pub const PASSWORD: &str = "correct horse";

/// A user's name and password, or with no name a token.
pub type Login = (&'static str, String);

pub fn add_user(cluster: &Cluster, line: &str) {
    let arguments =
        Vec::from_iter(["user", "add", "--password"].into_iter().chain(line.split(' ')));
    cluster.spawn(&arguments).feed(format!("{PASSWORD}\r\n").as_bytes()).end().succeeded();
}

pub fn token(cluster: &Cluster, line: &str) -> Login {
    ("", cluster.order(&format!("user token {line}")).trim().to_owned())
}

/// Adds ann. Gives what she signs in with, and then what nobody may.
pub fn logins(cluster: &Cluster) -> ([Login; 2], Vec<Login>) {
    let other = Cluster::start(1);
    for (cluster, user) in [(cluster, "ann"), (cluster, "bob"), (&other, "ann")] {
        add_user(cluster, &format!("{user} --publish t"));
    }
    let (expired, issued) = (token(cluster, "ann --expires 1s"), Instant::now());
    let (good, revoked) = (token(cluster, "ann"), token(cluster, "bob"));
    cluster.order("user revoke bob --yes");
    let signature = good.1.rsplit_once('.').unwrap().1;
    let forged = format!("{}.{signature}", expired.1.rsplit_once('.').unwrap().0);
    wait_for("a token to expire", || issued.elapsed() > Duration::from_secs(2));
    let bad = vec![
        ("ann", "wrong".into()),
        ("nobody", PASSWORD.into()),
        ("bob", PASSWORD.into()),
        ("administrator", PASSWORD.into()),
        expired,
        revoked,
        ("", forged),
        token(&other, "ann"),
        token(&other, "administrator"),
    ];
    ([("ann", PASSWORD.into()), good], bad)
}

/// Ann may read `a/open`, and neither `a/secret` nor `b`. Each has one retained sample, whose payload is its
/// topic, and a dead letter in the administrator's group `all`. The durable `theirs` is not hers either.
pub fn with_secrets() -> Cluster {
    let cluster = Cluster::secured(1);
    add_user(&cluster, "ann --subscribe a/# --subscribe $dead/# --publish a/{user}");
    cluster.order("user deny ann --subscribe a/secret");
    publish_secrets(&cluster);
    cluster.order("sub a/open --durable theirs --until now");
    let _worker = cluster.spawn(&[
        "sub",
        "#",
        "--group",
        "all",
        "--since",
        "start",
        "--max-attempts",
        "1",
        "--exec",
        "exit 1",
    ]);
    cluster.order("sub $dead/all --since start --count 3");
    cluster
}

/// Ann's is the last.
pub fn publish_secrets(cluster: &Cluster) {
    for topic in ["b", "a/secret", "a/open"] {
        cluster.order(&format!("pub {topic} {topic} --retain --publisher one"));
    }
}
