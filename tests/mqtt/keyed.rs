//! Ids, conditions, delayed messages and buckets over MQTT.

use super::*;
use crate::http::{post, send_request};
use crate::rig::{Cluster, wait_for};

const CONFLICT: u8 = 0x83;
const TOPIC_NAME_INVALID: u8 = 0x90;

fn with_properties(message: Publish, pairs: &[(&str, &str)]) -> Publish {
    let user_properties = user_properties_from(pairs);
    Publish {
        properties: Some(PublishProperties { user_properties, ..Default::default() }),
        ..message
    }
}

fn numbered(message: Publish, packet_id: u16) -> Publish {
    Publish { packet_id: Some(nonzero_id(packet_id)), ..message }
}

fn property<'a>(properties: &'a v5::UserProperties, name: &str) -> Option<&'a str> {
    properties.iter().find(|(found, _)| found == name).map(|(_, value)| &**value)
}

/// The next packet, which must be a PUBACK or a PUBREC.
#[track_caller]
fn next_ack(device: &mut MqttClient) -> PublishAck {
    match device.receive() {
        Some(Packet::PublishAck(ack) | Packet::PublishReceived(ack)) => ack,
        other => panic!("{other:?}"),
    }
}

/// Sends `message`, completes the exchange that its QoS needs, and returns the PUBACK or PUBREC.
#[track_caller]
fn exchange(device: &mut MqttClient, message: Publish) -> PublishAck {
    let qos = message.qos;
    device.send(message);
    let ack = next_ack(device);
    if qos == QoS::ExactlyOnce && u8::from(ack.reason_code) == 0 {
        device.send(Packet::PublishRelease(ack2(ack.packet_id)));
        device.expect(Packet::PublishComplete(ack2(ack.packet_id)));
    }
    ack
}

#[test]
fn an_id_stores_a_message_once_for_every_protocol_and_is_not_passed_on() {
    let cluster = Cluster::start(3);
    let mut reader = MqttClient::subscribed_to(cluster.nodes[2].mqtt, "t", 1);
    let mut device = MqttClient::connect(cluster.nodes[0].mqtt, persistent_session("d"));
    let (_, first) = post(cluster.nodes[1].http, "/v1/publish/t", &["Idempotency-Key: a"], "1");
    for qos in [1, 2] {
        let repeat =
            exchange(&mut device, with_properties(message("t", "1", qos), &[("tidings-id", "a")]));
        assert_eq!(property(&repeat.properties, "tidings-stamp"), first["stamp"].as_str());
        assert_eq!(property(&repeat.properties, "tidings-duplicate"), Some("true"));
        let other =
            exchange(&mut device, with_properties(message("t", "no", qos), &[("tidings-id", "a")]));
        assert_eq!(u8::from(other.reason_code), CONFLICT);
        assert!(other.reason_string.unwrap().contains("other content"));
    }
    exchange(
        &mut device,
        with_properties(message("t", "2", 2), &[("tidings-id", "b"), ("k", "v")]),
    );
    assert_eq!(reader.next_payloads(1), ["1"]);
    assert_eq!(
        reader.next_message().properties.unwrap().user_properties,
        user_properties_from(&[("k", "v")])
    );
    assert_eq!(cluster.replay("t", &[]), "1\n2\n");
}

#[test]
fn a_failed_condition_gives_the_present_stamp_and_acknowledgements_keep_their_order() {
    let cluster = Cluster::start(3);
    let mut device = MqttClient::connect(cluster.nodes[0].mqtt, persistent_session("d"));
    let after = |last: &str, payload, qos| {
        with_properties(message("t", payload, qos), &[("tidings-if-last", last)])
    };
    let messages = [
        after("none", "1", 2),
        message("u", "", 1),
        after("none", "no", 2),
        after("none", "no", 1),
        message("u", "", 1),
    ];
    for (message, packet_id) in messages.into_iter().zip(1..) {
        device.send(numbered(message, packet_id));
    }
    let acks = [(); 5].map(|()| next_ack(&mut device));
    let told = acks.each_ref().map(|ack| (ack.packet_id.get(), u8::from(ack.reason_code)));
    assert_eq!(told, [(1, 0), (2, 0), (3, CONFLICT), (4, CONFLICT), (5, 0)]);
    let stamp = property(&acks[0].properties, "tidings-stamp").unwrap();
    assert_eq!(property(&acks[2].properties, "tidings-stamp"), Some(stamp));
    assert!(acks[3].reason_string.as_ref().unwrap().contains(stamp));
    assert_eq!(u8::from(exchange(&mut device, numbered(after(stamp, "2", 2), 3)).reason_code), 0);
    assert_eq!(cluster.replay("t", &[]), "1\n2\n");
}

#[test]
fn at_qos_0_a_keyed_message_is_stored_and_a_conflict_ends_the_connection() {
    let cluster = Cluster::start(1);
    let mut device = MqttClient::connect(cluster.nodes[0].mqtt, clean_session(""));
    for payload in ["1", "no"] {
        device.send(with_properties(message("t", payload, 0), &[("tidings-if-last", "none")]));
    }
    assert_eq!(device.disconnect_reason(), CONFLICT);
    assert_eq!(cluster.replay("t", &[]), "1\n");
}

#[test]
fn a_delayed_message_is_acknowledged_once_scheduled_and_published_once_due() {
    let cluster = Cluster::start(1);
    let mut reader = MqttClient::subscribed_to(cluster.nodes[0].mqtt, "a/#", 1);
    let mut device = MqttClient::connect(cluster.nodes[0].mqtt, clean_session(""));
    let far = exchange(&mut device, message("$delayed/3600/a/far", "no", 1));
    device.send(message("$delayed/1/a/near", "soon", 0));
    device.disconnect();
    let fired = reader.next_message();
    assert_eq!((&*fired.topic, payload_text(&fired)), ("a/near", "soon"));
    let cancel =
        format!("DELETE /v1/schedules/{}", property(&far.properties, "tidings-schedule").unwrap());
    assert_eq!(send_request(cluster.nodes[0].http, &cancel, &[], "").0, 204);
}

#[test]
fn a_qos_2_write_that_is_resent_after_its_broker_has_died_counts_once() {
    let mut cluster = Cluster::start(3);
    let messages = Vec::from_iter((1..=200).map(|n| {
        let message = match n % 2 {
            0 => message("$delayed/0/t/delayed", &n.to_string(), 2),
            _ => with_properties(
                message(&format!("t/{n}"), &n.to_string(), 2),
                &[("tidings-if-last", "none")],
            ),
        };
        numbered(message, n)
    }));
    let mut reader = MqttClient::subscribed_to(cluster.nodes[2].mqtt, "t/#", 1);
    let mut device = MqttClient::connect(cluster.nodes[0].mqtt, persistent_session("d"));
    for message in &messages {
        device.send(message.clone());
    }
    reader.next_message();
    cluster.kill(0);

    let mut device = MqttClient::connect(cluster.nodes[1].mqtt, persistent_session("d"));
    for message in &messages {
        device.send(Publish { dup: true, ..message.clone() });
    }
    for packet_id in 1..=200 {
        let ack = next_ack(&mut device);
        assert_eq!((ack.packet_id.get(), u8::from(ack.reason_code)), (packet_id, 0), "{ack:?}");
    }
    wait_for("the schedules", || {
        let (_, _, body) = send_request(cluster.nodes[1].http, "GET /v1/schedules", &[], "");
        std::io::read_to_string(body).unwrap().contains("[]")
    });
    let mut stored =
        Vec::from_iter(cluster.replay("t/#", &[]).lines().map(|n| n.parse::<u16>().unwrap()));
    stored.sort_unstable();
    assert_eq!(stored, Vec::from_iter(1..=200));
}

#[test]
fn a_packet_id_stands_for_a_new_write_once_it_is_released_or_its_session_has_ended() {
    let cluster = Cluster::start(1);
    let address = cluster.nodes[0].mqtt;
    let later = message("$delayed/3600/t", "same", 2);
    let mut device = MqttClient::connect(address, persistent_session("d"));
    device.send(later.clone());
    next_ack(&mut device);
    device.disconnect();
    // The session has saved that the write is stored, so the resend reaches no lane.
    let mut device = MqttClient::connect(address, persistent_session("d"));
    assert_eq!(exchange(&mut device, Publish { dup: true, ..later.clone() }), ack(nonzero_id(1)));
    device.send(later.clone());
    next_ack(&mut device);
    let mut device =
        MqttClient::connect(address, Connect { clean_start: true, ..persistent_session("d") });
    exchange(&mut device, later);
    let (_, _, body) = send_request(cluster.nodes[0].http, "GET /v1/schedules", &[], "");
    assert_eq!(std::io::read_to_string(body).unwrap().matches("payload_bytes").count(), 3);
}

#[test]
fn no_local_skips_a_clients_own_keyed_messages() {
    let cluster = Cluster::start(1);
    let mut device = MqttClient::connect(cluster.nodes[0].mqtt, clean_session("d"));
    device.subscribe(subscription("t", SubscriptionOptions { no_local: true, ..with_qos(1) }, &[]));
    exchange(&mut device, with_properties(message("t", "own", 1), &[("tidings-id", "a")]));
    post(cluster.nodes[0].http, "/v1/publish/t", &["Idempotency-Key: b"], "other");
    assert_eq!(device.next_payloads(1), ["other"]);
}

#[test]
fn a_bad_keyed_message_or_will_is_refused_and_stores_nothing() {
    let cluster = Cluster::start(1);
    let address = cluster.nodes[0].mqtt;
    let cases: [(_, &[_], _); 9] = [
        ("$kv/b/k", &[], TOPIC_NAME_INVALID),
        ("$delayed/0/$kv/b/k", &[], TOPIC_NAME_INVALID),
        ("$delayed/soon/t", &[], TOPIC_NAME_INVALID),
        ("$delayed/1", &[], TOPIC_NAME_INVALID),
        ("$delayed/1/$delayed/1/t", &[], TOPIC_NAME_INVALID),
        ("$delayed/0/t", &[("tidings-if-last", "none")], 0x83),
        ("t", &[("tidings-if-last", "7")], 0x83),
        ("t", &[("tidings-id", "")], 0x83),
        ("t", &[("tidings-id", "a"), ("tidings-id", "b")], 0x83),
    ];
    let mut device = MqttClient::connect(address, persistent_session("d"));
    for (topic, pairs, code) in cases {
        for qos in [1, 2] {
            let ack = exchange(&mut device, with_properties(message(topic, "x", qos), pairs));
            assert!(
                u8::from(ack.reason_code) == code && ack.reason_string.is_some(),
                "{topic} {ack:?}"
            );
        }
    }
    let wills: [(_, &[_], _); 3] = [
        ("$kv/b/k", &[], TOPIC_NAME_INVALID),
        ("$delayed/1/t", &[], 0x83),
        ("t", &[("tidings-id", "a")], 0x83),
    ];
    for (topic, pairs, code) in wills {
        let will = v5::LastWill {
            qos: QoS::AtLeastOnce,
            retain: false,
            topic: topic.into(),
            message: "x".into(),
            will_delay_interval_sec: None,
            correlation_data: None,
            message_expiry_interval: None,
            content_type: None,
            user_properties: user_properties_from(pairs),
            is_utf8_payload: None,
            response_topic: None,
        };
        let (_, connack) = MqttClient::try_connect(
            address,
            Connect { last_will: Some(will), ..clean_session("") },
        );
        assert_eq!(u8::from(connack.reason_code), code, "{connack:?}");
    }
    assert_eq!(cluster.replay("#", &[]) + &cluster.replay("$kv/#", &[]), "");
}

#[test]
fn a_subscriber_to_a_bucket_gets_present_values_changes_and_deletions() {
    let cluster = Cluster::start(1);
    let request = |line, body| send_request(cluster.nodes[0].http, line, &[], body).0;
    assert_eq!(
        [request("PUT /v1/kv/b/gone", "0"), request("DELETE /v1/kv/b/gone", "")],
        [200, 204]
    );
    request("PUT /v1/kv/b/k", "1");
    let mut reader = MqttClient::subscribed_to(cluster.nodes[0].mqtt, "$kv/b/#", 1);
    let present = reader.next_message();
    assert_eq!((&*present.topic, payload_text(&present), present.retain), ("$kv/b/k", "1", true));
    request("PUT /v1/kv/b/k", "2");
    request("DELETE /v1/kv/b/k", "");
    assert_eq!(reader.next_payloads(1), ["2"]);
    let deletion = reader.next_message();
    assert_eq!(payload_text(&deletion), "");
    assert_eq!(
        property(&deletion.properties.unwrap().user_properties, "tidings-removed"),
        Some("deleted")
    );
}
