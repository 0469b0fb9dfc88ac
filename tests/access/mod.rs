//! Authentication and authorization, and the users and topics that these tests share.
//!
//! The tests for MQTT are in `mqtt/access.rs`, and those of TLS for MQTT and HTTP are in `clients/`.

mod http;
mod native;
mod scoped_tokens;
pub mod templates;

use std::time::{Duration, Instant};

use crate::rig::{Cluster, wait_for};

/// The password of every user that [`add_user`] adds.
pub const PASSWORD: &str = "correct horse";

/// A user's name and password, or an empty name and a token.
pub type Login = (&'static str, String);

/// Adds a user with [`PASSWORD`]. `line` is the user's name and any flags of `tidings user add`.
pub fn add_user(cluster: &Cluster, line: &str) {
    let arguments =
        Vec::from_iter(["user", "add", "--password"].into_iter().chain(line.split(' ')));
    cluster.spawn(&arguments).write_stdin(format!("{PASSWORD}\r\n").as_bytes()).wait().succeeded();
}

/// Issues a token. `line` is the user's name and any flags of `tidings user token`.
pub fn issue_token(cluster: &Cluster, line: &str) -> Login {
    ("", cluster.run_line(&format!("user token {line}")).trim().to_owned())
}

/// Adds the user ann, who may publish on `t`. Returns her password and token logins, and then logins that must be
/// refused because they are wrong, expired, revoked, forged or from another cluster.
pub fn good_and_bad_logins(cluster: &Cluster) -> ([Login; 2], Vec<Login>) {
    let other = Cluster::start(1);
    for (cluster, user) in [(cluster, "ann"), (cluster, "bob"), (&other, "ann")] {
        add_user(cluster, &format!("{user} --publish t"));
    }
    let expired = issue_token(cluster, "ann --expires 1s");
    let issued = Instant::now();
    let good = issue_token(cluster, "ann");
    let revoked = issue_token(cluster, "bob");
    cluster.run_line("user revoke bob --yes");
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
        issue_token(&other, "ann"),
        issue_token(&other, "administrator"),
    ];
    ([("ann", PASSWORD.into()), good], bad)
}

/// Starts a secured node where the user ann may read `a/open`, but neither `a/secret` nor `b`.
///
/// Each of these topics has one retained sample, whose payload is the topic, and a dead letter in the
/// administrator's group `all`. The durable subscription `theirs` belongs to the administrator too.
pub fn cluster_with_secrets() -> Cluster {
    let cluster = Cluster::secured(1);
    add_user(&cluster, "ann --subscribe a/# --subscribe $dead/# --publish a/{user}");
    cluster.run_line("user deny ann --subscribe a/secret");
    publish_secrets(&cluster);
    cluster.run_line("sub a/open --durable theirs --until now");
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
    cluster.run_line("sub $dead/all --since start --count 3");
    cluster
}

/// Publishes a retained sample on `b`, `a/secret` and `a/open`. The only topic that ann may read comes last.
pub fn publish_secrets(cluster: &Cluster) {
    for topic in ["b", "a/secret", "a/open"] {
        cluster.run_line(&format!("pub {topic} {topic} --retain --publisher one"));
    }
}
