//! MQTT, tested packet by packet with the minimal client that this module holds.
//!
//! The tests in `tests/clients` use third-party clients instead.

mod access;
mod interop;
mod keyed;
mod messages;
mod packets;
mod scoped_rights;
mod sessions;
mod subscriptions;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::num::NonZeroU16;

use bytes::BytesMut;
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::{
    self, Codec, Connect, ConnectAck, Packet, PublishAck, PublishAck2, PublishProperties,
    SubscriptionOptions,
};
use tokio_util::codec::{Decoder, Encoder};

use crate::rig::TIMEOUT;

/// An MQTT 5 client that sends only the packets that a test tells it to send.
struct MqttClient {
    stream: TcpStream,
    input: BytesMut,
}

/// A packet identifier, topic alias or other number that MQTT forbids to be zero.
fn nonzero_id(number: u16) -> NonZeroU16 {
    number.try_into().unwrap()
}

/// A CONNECT for a new MQTT session that ends with the connection.
fn clean_session(client: &str) -> Connect {
    Connect { clean_start: true, ..Connect::default() }.client_id(client)
}

/// A CONNECT that resumes or starts an MQTT session which outlasts the connection by an hour.
fn persistent_session(client: &str) -> Connect {
    Connect { session_expiry_interval_secs: 3600, ..Connect::default() }.client_id(client)
}

/// A PUBLISH, with packet identifier 1 if `qos` needs one.
fn message(topic: &str, payload: &str, qos: u8) -> Publish {
    Publish {
        dup: false,
        retain: false,
        qos: qos.try_into().unwrap(),
        topic: topic.into(),
        packet_id: (qos > 0).then(|| nonzero_id(1)),
        payload: payload.to_owned().into(),
        properties: Some(PublishProperties::default()),
    }
}

fn user_properties_from(pairs: &[(&str, &str)]) -> v5::UserProperties {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

fn with_qos(qos: u8) -> SubscriptionOptions {
    SubscriptionOptions { qos: qos.try_into().unwrap(), ..Default::default() }
}

/// A SUBSCRIBE for one topic filter, with `properties` as its user properties.
fn subscription(
    filter: &str,
    options: SubscriptionOptions,
    properties: &[(&str, &str)],
) -> v5::Subscribe {
    v5::Subscribe {
        packet_id: nonzero_id(9),
        id: None,
        user_properties: user_properties_from(properties),
        topic_filters: vec![(filter.into(), options)],
    }
}

/// The body of a successful PUBACK or PUBREC.
fn ack(packet_id: NonZeroU16) -> PublishAck {
    PublishAck { packet_id, ..Default::default() }
}

/// The body of a successful PUBREL or PUBCOMP.
fn ack2(packet_id: NonZeroU16) -> PublishAck2 {
    PublishAck2 { packet_id, ..Default::default() }
}

fn payload_text(message: &Publish) -> &str {
    str::from_utf8(&message.payload).unwrap()
}

/// Resumes a user's MQTT session, which must exist, and returns the payload of its first queued message.
pub fn next_in_session(
    address: SocketAddr,
    client: &str,
    (user, password): (&str, &str),
) -> String {
    let username = Some(user.into());
    let password = Some(password.to_owned().into());
    let (mut device, ack) = MqttClient::try_connect(
        address,
        Connect { username, password, ..persistent_session(client) },
    );
    assert!(ack.session_present, "{ack:?}");
    payload_text(&device.next_message()).to_owned()
}

impl MqttClient {
    /// Opens the TCP connection, but sends no CONNECT.
    fn dial(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).and(stream.set_nodelay(true)).unwrap();
        Self { stream, input: BytesMut::new() }
    }

    /// Sends `connect`, and returns the CONNACK whether or not it is a success.
    fn try_connect(address: SocketAddr, connect: Connect) -> (Self, ConnectAck) {
        let mut device = Self::dial(address);
        device.send(connect);
        match device.receive() {
            Some(Packet::ConnectAck(ack)) => (device, *ack),
            other => panic!("{other:?}"),
        }
    }

    /// Sends `connect`, and asserts that the broker accepts it.
    #[track_caller]
    fn connect(address: SocketAddr, connect: Connect) -> Self {
        let (device, ack) = Self::try_connect(address, connect);
        assert_eq!(u8::from(ack.reason_code), 0, "{ack:?}");
        device
    }

    /// Connects with a clean MQTT session, and subscribes to `filter`.
    fn subscribed_to(address: SocketAddr, filter: &str, qos: u8) -> Self {
        let mut device = Self::connect(address, clean_session(""));
        assert_eq!(device.subscribe(subscription(filter, with_qos(qos), &[])), [qos]);
        device
    }

    fn write(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).unwrap();
    }

    fn send(&mut self, packet: impl Into<Packet>) {
        let mut bytes = BytesMut::new();
        Codec::default().encode(packet.into(), &mut bytes).unwrap();
        self.write(&bytes);
    }

    /// The next packet, or `None` once the broker has closed the connection.
    fn receive(&mut self) -> Option<Packet> {
        let mut codec = Codec::default();
        let mut buffer = [0; 4096];
        loop {
            if let Some((packet, _)) = codec.decode(&mut self.input).unwrap() {
                return Some(packet);
            }
            let count = self.stream.read(&mut buffer).expect("nothing came");
            if count == 0 {
                return None;
            }
            self.input.extend(&buffer[..count]);
        }
    }

    #[track_caller]
    fn expect(&mut self, packet: Packet) {
        assert_eq!(self.receive(), Some(packet));
    }

    /// Asserts that the broker sends a DISCONNECT and closes the connection, and returns the reason code.
    #[track_caller]
    fn disconnect_reason(mut self) -> u8 {
        match (self.receive(), self.receive()) {
            (Some(Packet::Disconnect(disconnect)), None) => disconnect.reason_code.into(),
            other => panic!("{other:?}"),
        }
    }

    /// Sends a normal DISCONNECT, and waits until the broker closes the connection.
    fn disconnect(mut self) {
        self.send(v5::Disconnect::default());
        assert_eq!(self.receive(), None);
    }

    /// Sends `request`, and returns the reason codes of the SUBACK.
    #[track_caller]
    fn subscribe(&mut self, request: v5::Subscribe) -> Vec<u8> {
        self.send(request);
        match self.receive() {
            Some(Packet::SubscribeAck(ack)) => ack.status.into_iter().map(u8::from).collect(),
            other => panic!("{other:?}"),
        }
    }

    /// Sends `message` and completes the exchange that its QoS needs. Returns the broker's reason code, or 0 at QoS 0.
    #[track_caller]
    fn publish(&mut self, message: Publish) -> u8 {
        let qos = message.qos;
        self.send(message);
        if qos == QoS::AtMostOnce {
            return 0;
        }
        match self.receive() {
            Some(Packet::PublishReceived(received)) if received == ack(received.packet_id) => {
                self.send(Packet::PublishRelease(ack2(received.packet_id)));
                self.expect(Packet::PublishComplete(ack2(received.packet_id)));
                0
            }
            Some(Packet::PublishAck(ack) | Packet::PublishReceived(ack)) => ack.reason_code.into(),
            other => panic!("{other:?}"),
        }
    }

    /// Returns the next message without acknowledging it. Any PUBREL that comes first is answered with a PUBCOMP.
    #[track_caller]
    fn next_unacked(&mut self) -> Publish {
        loop {
            match self.receive() {
                Some(Packet::Publish(message)) => return *message,
                Some(Packet::PublishRelease(release)) => {
                    self.send(Packet::PublishComplete(ack2(release.packet_id)))
                }
                other => panic!("{other:?}"),
            }
        }
    }

    /// Returns the next message, and acknowledges it as its QoS needs.
    #[track_caller]
    fn next_message(&mut self) -> Publish {
        let message = self.next_unacked();
        let kind = if message.qos == QoS::ExactlyOnce {
            Packet::PublishReceived
        } else {
            Packet::PublishAck
        };
        if let Some(id) = message.packet_id {
            self.send(kind(ack(id)));
        }
        message
    }

    /// Acknowledges the next `count` messages, and returns their payloads.
    #[track_caller]
    fn next_payloads(&mut self, count: usize) -> Vec<String> {
        (0..count).map(|_| payload_text(&self.next_message()).to_owned()).collect()
    }

    /// Asserts that a PINGREQ is answered next, which shows that the broker has read every earlier packet and has sent
    /// nothing else.
    #[track_caller]
    fn ping(&mut self) {
        self.send(Packet::PingRequest);
        self.expect(Packet::PingResponse);
    }
}
