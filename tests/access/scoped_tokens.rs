//! Tokens that carry narrower rights than their user's, and channel rights that fix parameters.

use super::*;
use crate::http::{event_data, open_event_stream, send_request};
use crate::rig::{Process, ProcessOutput};

/// Runs commands with one token.
struct TokenHolder<'a> {
    cluster: &'a Cluster,
    context: String,
}

impl<'a> TokenHolder<'a> {
    /// `line` is the user's name and any flags of `tidings user token`. The context goes to the file `name`.
    fn new(cluster: &'a Cluster, name: &str, line: &str) -> Self {
        let context = cluster.file(name);
        cluster.run_line(&format!("user token {line} --out {context}"));
        Self { cluster, context }
    }

    fn spawn(&self, line: &str) -> Process {
        self.cluster.spawn(&Vec::from_iter(line.split(' ').chain(["--context", &self.context])))
    }

    fn run(&self, line: &str) -> ProcessOutput {
        self.spawn(line).wait()
    }

    #[track_caller]
    fn is_denied(&self, line: &str) {
        let output = self.run(line);
        assert!(output.status != 0 && output.stderr.contains("may not"), "{line}: {output:?}");
    }
}

fn status_with(cluster: &Cluster, line: &str, (_, token): &Login) -> u16 {
    send_request(cluster.nodes[0].http, line, &[&format!("Authorization: Bearer {token}")], "").0
}

#[test]
fn a_scoped_token_allows_only_what_both_it_and_its_user_do() {
    let cluster = cluster_with_secrets();
    let wide = TokenHolder::new(&cluster, "wide", "ann --subscribe # --publish #");
    assert_eq!(wide.run("sub # --since start --until now").succeeded(), "a/open\n");
    wide.run("pub a/ann x").succeeded();
    for line in
        ["sub b --until now", "sub a/secret --until now", "sub $dead/# --until now", "pub b x"]
    {
        wide.is_denied(line);
    }
    let narrow = TokenHolder::new(&cluster, "narrow", "ann --subscribe a/{user} --expires 2d");
    assert_eq!(narrow.run("sub a/# --since start --until now").succeeded(), "x\n");
    narrow.is_denied("pub a/ann x");

    let reader = narrow.spawn("sub a/ann").wait_for_stderr("subscribed");
    cluster.run_line("user deny ann --subscribe a/ann");
    assert!(reader.wait().stderr.contains("may not subscribe"));
    cluster.run(&["user", "token", "ann", "--subscribe", "a/#/b"]).exited_with(2, "bad pattern");
    cluster.run(&["user", "token", "ann", "--subscribe", "{claim.x}"]).exited_with(2, "no claims");
}

#[test]
fn an_administrators_scoped_token_cannot_administer_or_get_another_credential() {
    let cluster = cluster_with_secrets();
    cluster.run_line("user add root --role administrator");
    for user in ["root", "administrator"] {
        let line = format!("{user} --subscribe b --publish c");
        let holder = TokenHolder::new(&cluster, user, &line);
        assert_eq!(holder.run("sub # --since start --until now").succeeded(), "b\n");
        let backup = format!("backup {}", cluster.file("backup"));
        for line in [
            &format!("user token {user}"),
            "user token ann",
            "user list",
            "history purge # --yes",
            "pub b x",
            "sub b --durable theirs --update --until now",
            &backup,
        ] {
            holder.is_denied(line);
        }
        let login = issue_token(&cluster, &line);
        assert_eq!(status_with(&cluster, "POST /v1/publish/c", &login), 200);
        for line in ["POST /v1/token", "GET /metrics", "GET /v1/overview", "POST /v1/publish/b"] {
            assert_eq!(status_with(&cluster, line, &login), 403, "{line}");
        }
    }
}

#[test]
fn a_scoped_token_owns_its_subscriptions_and_schedules_apart_from_its_user() {
    let cluster = Cluster::secured(1);
    cluster.run_line("user add ann --subscribe a/# --publish a/#");
    let ann = TokenHolder::new(&cluster, "ann", "ann");
    let rights = "ann --subscribe a/1 --publish a/1 --name shared";
    let [scoped, renewed] =
        ["first", "second"].map(|name| TokenHolder::new(&cluster, name, rights));
    for line in ["sub a/1 --durable hers --until now", "sub a/1 --durable shared --until now"] {
        ann.run(line).succeeded();
    }
    ann.run("pub a/2 x --delay 1h --schedule hers").succeeded();
    scoped.is_denied("sub a/1 --durable hers --until now");
    scoped.run("sub a/1 --durable shared --until now").succeeded();
    for line in ["schedules cancel hers", "pub a/1 x --delay 1h --schedule hers"] {
        assert_ne!(scoped.run(line).status, 0, "{line}");
    }
    scoped.run("sub a/1 --durable its --until now").succeeded();
    scoped.run("pub a/1 x --delay 1h --schedule its").succeeded();
    renewed.run("sub a/1 --durable its --until now").succeeded();
    let listed = renewed.run("schedules list").succeeded();
    assert!(listed.contains("its") && !listed.contains("hers"), "{listed}");
    renewed.run("schedules cancel its").succeeded();
    ann.run("schedules cancel hers").succeeded();

    scoped.run("pub a/1 fired --delay 100ms").succeeded();
    assert_eq!(cluster.run_line("sub a/1 --since start --count 1"), "fired\n");
}

#[test]
fn a_channel_right_fixes_its_parameters() {
    let cluster = Cluster::secured(1);
    cluster
        .run(&["channel", "create", "orders", "orders", "--filter", "customer = :customer"])
        .succeeded();
    cluster.run_line("user allow * --channel orders:customer={user}");
    for user in ["ann", "42"] {
        cluster.run_line(&format!("user add {user}"));
        cluster.run_line(&format!("pub orders for-{user} -a customer={user}"));
    }
    for (user, other) in [("ann", "42"), ("42", "ann")] {
        let holder = TokenHolder::new(&cluster, user, user);
        let read = |customer| {
            format!("sub --channel orders --param customer={customer} --since start --until now")
        };
        assert_eq!(holder.run(&read(user)).succeeded(), format!("for-{user}\n"));
        holder.is_denied(&read(other));
        holder.is_denied(&format!(
            "sub --channel orders --param customer={other} --group g --count 1"
        ));
        holder.is_denied("sub orders --until now");
    }
    let login = issue_token(&cluster, "ann --channel orders");
    assert_eq!(
        status_with(&cluster, "GET /v1/subscribe?channel=orders&param=customer=42", &login),
        403
    );
    let query =
        format!("channel=orders&param=customer=ann&since=start&until=now&access_token={}", login.1);
    let samples = open_event_stream(cluster.nodes[0].http, &query, &[])
        .filter(|event| !event.contains_key("event"));
    assert_eq!(
        Vec::from_iter(samples.map(|event| event_data(&event)["payload"].take())),
        ["for-ann"]
    );
    cluster
        .run(&["user", "allow", "ann", "--channel", "orders:customer="])
        .exited_with(2, "PARAM=VALUE");
}

#[test]
fn a_right_to_every_topic_opens_no_key_schedule_or_dead_schedule() {
    let cluster = Cluster::secured(1);
    cluster.run_line("user add ann --subscribe # --subscribe +/# --publish #");
    cluster.run_line("user add bob --subscribe $tidings/# --subscribe $dead/# --publish secret");
    let [ann, bob] = ["ann", "bob"].map(|user| TokenHolder::new(&cluster, user, user));
    cluster.run_line("kv put config key secret");
    cluster.run_line("pub later secret --delay 1h --schedule pending");
    bob.run("pub secret secret --delay 2s").succeeded();
    cluster.run_line("user deny bob --publish secret");
    cluster.run_line("sub $dead/$schedules --since start --count 1");
    for line in [
        "kv get config key",
        "kv list config",
        "kv watch config --count 1",
        "kv put config key x",
        "kv delete config key",
        "sub $kv/# --retained --until now",
        "sub $dead/# --until now",
    ] {
        ann.is_denied(line);
    }
    for holder in [&ann, &bob] {
        holder.is_denied("sub $tidings/schedules/# --retained --until now");
        assert!(!holder.run("schedules list").succeeded().contains("pending"));
    }
    for start in ["--retained", "--since start", "--last 5"] {
        assert_eq!(ann.run(&format!("sub # +/# {start} --until now")).succeeded(), "");
        assert_eq!(bob.run(&format!("sub $tidings/# $dead/# {start} --until now")).succeeded(), "");
    }
}
