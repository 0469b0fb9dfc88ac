//! Scoped tokens, fixed channel parameters and an identity provider's users, over MQTT.

use serde_json::json;

use super::*;
use crate::access::issue_token;
use crate::access::templates::Provider;
use crate::rig::Cluster;

const NOT_AUTHORIZED: u8 = 0x87;

/// Opens the persistent MQTT session `client` with `token`.
fn open(cluster: &Cluster, client: &str, token: &str) -> (MqttClient, ConnectAck) {
    let (username, password) = (Some("token".into()), Some(token.to_owned().into()));
    MqttClient::try_connect(
        cluster.nodes[0].mqtt,
        Connect { username, password, ..persistent_session(client) },
    )
}

fn subscribe(device: &mut MqttClient, filter: &str) -> u8 {
    device.subscribe(subscription(filter, with_qos(1), &[]))[0]
}

#[test]
fn a_scoped_token_keeps_to_its_rights_and_cannot_take_over_its_users_session() {
    let cluster = Cluster::secured(1);
    cluster.run_line("user add ann --subscribe a/# --publish a/#");
    for user in ["ann", "administrator"] {
        let (mut whole, _) = open(&cluster, user, &issue_token(&cluster, user).1);
        let scoped = || issue_token(&cluster, &format!("{user} --subscribe a/1")).1;
        assert_ne!(u8::from(open(&cluster, user, &scoped()).1.reason_code), 0);
        whole.ping();

        let client = format!("{user}-scoped");
        let (mut device, _) = open(&cluster, &client, &scoped());
        assert_eq!(
            ["a/2", "a/#"].map(|filter| subscribe(&mut device, filter)),
            [NOT_AUTHORIZED, 1]
        );
        assert_eq!(device.publish(message("a/1", "x", 1)), NOT_AUTHORIZED);
        device.disconnect();
        for topic in ["a/2", "a/1"] {
            cluster.run_line(&format!("pub {topic} {topic} --publisher one"));
        }
        let (mut renewed, ack) = open(&cluster, &client, &scoped());
        assert!(ack.session_present);
        assert_eq!(renewed.next_payloads(1), ["a/1"]);
    }
}

#[test]
fn each_subject_has_its_own_session_and_its_own_values_of_a_channel() {
    let provider = Provider::start();
    let cluster = &provider.cluster;
    cluster.run_line("channel create orders orders/:customer");
    cluster.run_line("user allow * --channel orders:customer={user}");
    let (mut device, _) = open(cluster, "phone", &provider.token("eu/1", json!({})));
    assert_eq!(
        ["$channel/orders/eu", "orders/eu%2F1", "$channel/orders/eu%2F1"]
            .map(|filter| subscribe(&mut device, filter)),
        [NOT_AUTHORIZED, NOT_AUTHORIZED, 1]
    );
    assert_ne!(
        u8::from(open(cluster, "phone", &provider.token("eu/2", json!({}))).1.reason_code),
        0
    );
    cluster.run_line("pub orders/eu%2F1 hers");
    assert_eq!(device.next_payloads(1), ["hers"]);
    cluster.run_line("user revoke customer --yes");
    assert_eq!(device.disconnect_reason(), NOT_AUTHORIZED);
}
