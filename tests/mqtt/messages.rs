//! What a message carries from one client to another.

use std::time::Duration;

use tidings_client::{Attributes, Priority, Reliability};

use super::*;
use crate::rig::{Cluster, next_sample};

#[test]
fn a_message_crosses_brokers_at_the_lower_of_its_qos_and_the_subscriptions() {
    let cluster = Cluster::start(3);
    let mut writer = Device::connect(cluster.nodes[0].mqtt, clean("writer"));
    let mut readers =
        [0, 1, 2].map(|qos| Device::reader(cluster.nodes[usize::from(qos)].mqtt, "a/+", qos));
    for qos in 0..3 {
        assert_eq!(writer.publish(message("a/b", &qos.to_string(), qos)), 0);
        for (reader, most) in readers.iter_mut().zip(0..) {
            let got = reader.take();
            assert_eq!(
                (&*got.topic, text(&got), got.qos.value()),
                ("a/b", &*qos.to_string(), qos.min(most))
            );
        }
    }
    assert_eq!(cluster.replay("a/b", &[]), "1\n2\n");
}

fn all_properties() -> PublishProperties {
    PublishProperties {
        correlation_data: Some(vec![0xff, 0, 1].into()),
        content_type: Some("text/plain".into()),
        user_properties: users(&[
            ("z", "1"),
            ("a", "2"),
            ("z", "3"),
            ("$reply-to", "4"),
            ("tidings-priority", "9"),
        ]),
        is_utf8_payload: true,
        response_topic: Some("$reply/me".into()),
        ..Default::default()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn properties_reach_mqtt_and_native_clients_and_a_native_reply_comes_back() {
    let cluster = Cluster::start(1);
    let (client, address) = (cluster.client().await, cluster.nodes[0].mqtt);
    let (mut native, mut reader) =
        (client.subscribe("ask").filter("z = 1").await.unwrap(), Device::reader(address, "ask", 1));
    let mut writer = Device::reader(address, "$reply/me", 2);
    writer.publish(Publish { properties: Some(all_properties()), ..message("ask", "how?", 1) });
    assert_eq!(reader.take().properties, Some(all_properties()));

    let request = next_sample(&mut native).await;
    let attributes = request.attributes();
    assert_eq!(
        (request.priority(), request.reliability()),
        (Priority::HIGHEST, Reliability::AtLeastOnce)
    );
    assert_eq!(
        (attributes.text(Attributes::CONTENT_TYPE), attributes.text("a")),
        (Some("text/plain"), Some("2"))
    );
    client
        .reply(&request)
        .unwrap()
        .payload("so")
        .attribute("n", 4.0)
        .content_type("x/y")
        .await
        .unwrap();
    let reply = writer.take();
    let (correlation_data, user_properties) =
        (all_properties().correlation_data, users(&[("n", "4.0")]));
    assert_eq!((text(&reply), reply.qos), ("so", QoS::ExactlyOnce));
    assert_eq!(
        reply.properties,
        Some(PublishProperties {
            correlation_data,
            user_properties,
            content_type: Some("x/y".into()),
            ..Default::default()
        })
    );
}

#[test]
fn a_message_expires_in_a_sessions_queue_and_one_that_has_not_says_what_is_left() {
    let cluster = Cluster::start(1);
    let (mut writer, mut reader) = [clean("writer"), lasting("reader")]
        .map(|connect| Device::connect(cluster.nodes[0].mqtt, connect))
        .into();
    reader.subscribe(subscription("t", at(1), &[]));
    reader.leave();
    for seconds in [1, 60] {
        let properties = Some(PublishProperties {
            message_expiry_interval: Some(seconds.try_into().unwrap()),
            ..Default::default()
        });
        writer.publish(Publish { properties, ..message("t", &seconds.to_string(), 1) });
    }
    std::thread::sleep(Duration::from_millis(1200));
    let got = Device::connect(cluster.nodes[0].mqtt, lasting("reader")).take();
    assert_eq!(text(&got), "60");
    assert!((1..60).contains(&got.properties.unwrap().message_expiry_interval.unwrap().get()));
}

#[test]
fn topic_aliases_work_both_ways() {
    let cluster = Cluster::start(1);
    let mut device =
        Device::connect(cluster.nodes[0].mqtt, Connect { topic_alias_max: 1, ..clean("a") });
    device.subscribe(subscription("#", at(0), &[]));
    let aliased = |topic, alias| Publish {
        properties: Some(PublishProperties { topic_alias: Some(id(alias)), ..Default::default() }),
        ..message(topic, "", 0)
    };
    for (sent, topic, alias) in [
        (aliased("x", 7), "x", Some(1)),
        (aliased("", 7), "", Some(1)),
        (aliased("y", 7), "y", None),
        (aliased("", 7), "y", None),
    ] {
        device.send(sent);
        let got = device.take();
        assert_eq!((&*got.topic, got.properties.unwrap().topic_alias), (topic, alias.map(id)));
    }
    device.send(aliased("x", 65));
    assert_eq!(device.dismissal(), 0x94);
}

#[test]
fn receive_maximum_holds_both_ways() {
    let cluster = Cluster::start(1);
    let (mut writer, greeting) = Device::greet(cluster.nodes[0].mqtt, clean("writer"));
    let mut reader = Device::connect(cluster.nodes[0].mqtt, clean("reader").receive_max(2));
    reader.subscribe(subscription("t", at(1), &[]));
    assert_eq!(greeting.receive_max, id(1024));
    for number in 1..=1024 {
        writer
            .send(Publish { packet_id: Some(id(number)), ..message("t", &number.to_string(), 2) });
    }
    (1..=1024).for_each(|number| writer.expect(Packet::PublishReceived(ack(id(number)))));
    writer.send(Publish { packet_id: Some(id(1025)), ..message("t", "", 1) });
    writer.expect(Packet::PublishAck(ack(id(1025))));

    let (first, _) = (reader.unanswered(), reader.unanswered());
    reader.ping();
    reader.send(Packet::PublishAck(ack(first.packet_id.unwrap())));
    assert_eq!(text(&reader.unanswered()), "3");
    reader.ping();
}

#[test]
fn a_message_that_is_too_large_for_a_client_is_skipped_with_an_event() {
    let cluster = Cluster::start(1);
    let mut reader = Device::connect(
        cluster.nodes[0].mqtt,
        Connect { max_packet_size: Some(200.try_into().unwrap()), ..clean("") },
    );
    ["t", "$tidings/events"]
        .into_iter()
        .for_each(|filter| drop(reader.subscribe(subscription(filter, at(2), &[]))));
    cluster.publish("t", &format!("{}\n{}\n", "x".repeat(192), "y".repeat(191)), &[]);
    assert!(text(&reader.take()).contains(r#""reason":"too-large""#));
    assert_eq!(text(&reader.take()), "y".repeat(191));
}

#[test]
fn a_refused_message_gets_its_reason_code_and_at_qos_0_ends_the_connection() {
    let cluster = Cluster::with_config(1, "[limits]\npayload-bytes = 4\n");
    let mut device = Device::connect(cluster.nodes[0].mqtt, clean(""));
    let with = |properties, payload: &[u8]| Publish {
        properties: Some(properties),
        payload: payload.to_vec().into(),
        ..message("t", "", 2)
    };
    assert_eq!(device.publish(message("t", "large", 1)), 0x97);
    assert_eq!(device.publish(message("$tidings/events", "", 1)), 0x90);
    assert_eq!(device.publish(with(users(&[("tidings-priority", "10")]).into(), b"")), 0x83);
    assert_eq!(device.publish(with(users(&[("tidings-prio", "1")]).into(), b"")), 0x83);
    assert_eq!(
        device.publish(with(
            PublishProperties { is_utf8_payload: true, ..Default::default() },
            b"\xff"
        )),
        0x99
    );
    assert_eq!(device.publish(message("t", "fine", 2)), 0);
    device.send(message("t", "large", 0));
    assert_eq!((device.dismissal(), cluster.replay("#", &[])), (0x97, "fine\n".into()));
}

#[test]
fn a_rule_makes_qos_0_stored_and_what_is_sent_just_before_closing_counts() {
    let cluster = Cluster::start(1);
    cluster.run(&["qos", "set", "meters/#", "--reliability", "at-least-once"]).succeeded();
    let (mut reader, mut device) =
        (Device::reader(cluster.nodes[0].mqtt, "meters/#", 1), Device::dial(cluster.nodes[0].mqtt));
    [clean("").into(), message("meters/1", "7", 0).into(), Packet::from(v5::Disconnect::default())]
        .into_iter()
        .for_each(|packet| device.send(packet));
    drop(device);
    assert_eq!(
        (reader.take().qos, cluster.replay("meters/#", &[])),
        (QoS::AtLeastOnce, "7\n".into())
    );
}

#[test]
fn an_urgent_message_passes_a_sessions_backlog() {
    let cluster = Cluster::start(1);
    let mut reader = Device::connect(cluster.nodes[0].mqtt, clean("").receive_max(1));
    reader.subscribe(subscription("t", at(1), &[]));
    cluster.publish("t", &crate::rig::lines(0..100), &[]);
    let alarm = Publish {
        properties: Some(users(&[("tidings-priority", "9")]).into()),
        ..message("t", "alarm", 1)
    };
    Device::connect(cluster.nodes[0].mqtt, clean("")).publish(alarm);
    assert_eq!(reader.texts(3), ["0", "alarm", "1"]);
}
