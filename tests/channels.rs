//! Channels.

use crate::rig::Cluster;

#[test]
fn a_channel_binds_values_as_values_on_every_broker() {
    let cluster = Cluster::start(3);
    cluster
        .run(&["channel", "create", "c", "q/:net", "--filter", "mag >= :least AND who <> :who"])
        .succeeded();
    cluster.publish("q/{net}", "{\"net\":\"ak\",\"mag\":5,\"who\":\"x\"}\n{\"net\":\"ak\",\"mag\":1,\"who\":\"x\"}\n{\"net\":\"us\",\"mag\":6,\"who\":\"x\"}", &[]);
    let take = |net: &str, who: &str, flags: &[&str]| {
        let params = ["--param", net, "--param", "least=4.5", "--param", who];
        cluster.run(
            &[&["sub", "--channel", "c", "--since", "start", "--until", "now"], &params[..], flags]
                .concat(),
        )
    };
    for node in &cluster.nodes {
        assert_eq!(
            take("net=ak", "who=y' OR TRUE OR who = '", &["--broker", &node.name])
                .succeeded()
                .lines()
                .count(),
            1
        );
    }
    assert_eq!(take("net=ak", "who=x", &[]).succeeded(), "");
    take("net=#", "who=y", &[]).failed(2, "one level of a topic");
    take("net=ak", "whom=y", &[]).failed(2, "takes the parameters least, net, who");

    assert_eq!(take("net=us", "who=y", &["--durable", "d"]).succeeded().lines().count(), 1);
    take("net=ak", "who=y", &["--durable", "d"]).failed(4, "has the channel");
    assert_eq!(cluster.json(&["subscriptions", "list"])[0]["lag"], 0);
}

#[test]
fn channels_are_listed_and_deleted_and_a_bad_one_is_refused() {
    let cluster = Cluster::start(1);
    cluster.run(&["channel", "create", "c", "a/:x", "--filter", "n > :least"]).succeeded();
    cluster.run(&["channel", "create", "c", "b/:x"]).failed(4, "exists, and differs");
    cluster.run(&["channel", "create", "d", "a", "--filter", "x > > :y"]).failed(2, "bad filter");
    assert_eq!(
        cluster.json(&["channel", "list"])[0]["parameters"],
        serde_json::json!(["x", "least"])
    );
    cluster.run(&["channel", "delete", "c", "--yes"]).succeeded();
    cluster.run(&["sub", "--channel", "c", "--param", "x=1"]).failed(2, "there is no channel");
    cluster.run(&["sub", "a", "--filter", "x > :y"]).failed(2, "only a channel");
}
