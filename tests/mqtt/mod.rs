//! MQTT, packet by packet. `tests/clients` drives clients that others wrote.

mod access;
mod interop;
mod messages;
mod packets;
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

use crate::rig::PATIENCE;

/// A client of MQTT 5 that does only what it is told.
struct Device {
    stream: TcpStream,
    input: BytesMut,
}

fn id(number: u16) -> NonZeroU16 {
    number.try_into().unwrap()
}

fn clean(client: &str) -> Connect {
    Connect { clean_start: true, ..Connect::default() }.client_id(client)
}

fn lasting(client: &str) -> Connect {
    Connect { session_expiry_interval_secs: 3600, ..Connect::default() }.client_id(client)
}

fn message(topic: &str, payload: &str, qos: u8) -> Publish {
    let (topic, payload, packet_id) =
        (topic.into(), payload.to_owned().into(), (qos > 0).then(|| id(1)));
    Publish {
        dup: false,
        retain: false,
        qos: qos.try_into().unwrap(),
        topic,
        packet_id,
        payload,
        properties: Some(PublishProperties::default()),
    }
}

fn users(pairs: &[(&str, &str)]) -> v5::UserProperties {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

fn at(qos: u8) -> SubscriptionOptions {
    SubscriptionOptions { qos: qos.try_into().unwrap(), ..Default::default() }
}

fn subscription(
    filter: &str,
    options: SubscriptionOptions,
    properties: &[(&str, &str)],
) -> v5::Subscribe {
    v5::Subscribe {
        packet_id: id(9),
        id: None,
        user_properties: users(properties),
        topic_filters: vec![(filter.into(), options)],
    }
}

fn ack(packet_id: NonZeroU16) -> PublishAck {
    PublishAck { packet_id, ..Default::default() }
}

fn ack2(packet_id: NonZeroU16) -> PublishAck2 {
    PublishAck2 { packet_id, ..Default::default() }
}

fn text(message: &Publish) -> &str {
    str::from_utf8(&message.payload).unwrap()
}

/// The first message that waits in a user's session.
pub fn next_in_session(
    address: SocketAddr,
    client: &str,
    (user, password): (&str, &str),
) -> String {
    let (username, password) = (Some(user.into()), Some(password.to_owned().into()));
    let (mut device, ack) =
        Device::greet(address, Connect { username, password, ..lasting(client) });
    assert!(ack.session_present, "{ack:?}");
    text(&device.take()).to_owned()
}

impl Device {
    fn dial(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).and(stream.set_nodelay(true)).unwrap();
        Self { stream, input: BytesMut::new() }
    }

    fn greet(address: SocketAddr, connect: Connect) -> (Self, ConnectAck) {
        let mut device = Self::dial(address);
        device.send(connect);
        match device.receive() {
            Some(Packet::ConnectAck(ack)) => (device, *ack),
            other => panic!("{other:?}"),
        }
    }

    #[track_caller]
    fn connect(address: SocketAddr, connect: Connect) -> Self {
        let (device, ack) = Self::greet(address, connect);
        assert_eq!(u8::from(ack.reason_code), 0, "{ack:?}");
        device
    }

    /// A clean session that has subscribed.
    fn reader(address: SocketAddr, filter: &str, qos: u8) -> Self {
        let mut device = Self::connect(address, clean(""));
        assert_eq!(device.subscribe(subscription(filter, at(qos), &[])), [qos]);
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

    /// `None` once the broker has closed the connection.
    fn receive(&mut self) -> Option<Packet> {
        let (mut codec, mut buffer) = (Codec::default(), [0; 4096]);
        loop {
            if let Some((packet, _)) = codec.decode(&mut self.input).unwrap() {
                return Some(packet);
            }
            let count = Some(self.stream.read(&mut buffer).expect("nothing came"))
                .filter(|&count| count > 0)?;
            self.input.extend(&buffer[..count]);
        }
    }

    #[track_caller]
    fn expect(&mut self, packet: Packet) {
        assert_eq!(self.receive(), Some(packet));
    }

    /// The reason code of the DISCONNECT with which the connection ends.
    #[track_caller]
    fn dismissal(mut self) -> u8 {
        match (self.receive(), self.receive()) {
            (Some(Packet::Disconnect(disconnect)), None) => disconnect.reason_code.into(),
            other => panic!("{other:?}"),
        }
    }

    fn leave(mut self) {
        self.send(v5::Disconnect::default());
        assert_eq!(self.receive(), None);
    }

    #[track_caller]
    fn subscribe(&mut self, request: v5::Subscribe) -> Vec<u8> {
        self.send(request);
        match self.receive() {
            Some(Packet::SubscribeAck(ack)) => ack.status.into_iter().map(u8::from).collect(),
            other => panic!("{other:?}"),
        }
    }

    /// Sees it through, and gives the reason code of its answer.
    #[track_caller]
    fn publish(&mut self, message: Publish) -> u8 {
        let qos = message.qos;
        self.send(message);
        match (qos != QoS::AtMostOnce).then(|| self.receive()) {
            None => 0,
            Some(Some(Packet::PublishReceived(received)))
                if received == ack(received.packet_id) =>
            {
                self.send(Packet::PublishRelease(ack2(received.packet_id)));
                self.expect(Packet::PublishComplete(ack2(received.packet_id)));
                0
            }
            Some(Some(Packet::PublishAck(ack) | Packet::PublishReceived(ack))) => {
                ack.reason_code.into()
            }
            other => panic!("{other:?}"),
        }
    }

    /// The next message, which it does not acknowledge. It completes any earlier one that is released.
    #[track_caller]
    fn unanswered(&mut self) -> Publish {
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

    #[track_caller]
    fn take(&mut self) -> Publish {
        let message = self.unanswered();
        let kind = if message.qos == QoS::ExactlyOnce {
            Packet::PublishReceived
        } else {
            Packet::PublishAck
        };
        message.packet_id.into_iter().for_each(|id| self.send(kind(ack(id))));
        message
    }

    #[track_caller]
    fn texts(&mut self, count: usize) -> Vec<String> {
        (0..count).map(|_| text(&self.take()).to_owned()).collect()
    }

    /// Shows that the broker has read all that was sent, and has sent nothing.
    #[track_caller]
    fn ping(&mut self) {
        self.send(Packet::PingRequest);
        self.expect(Packet::PingResponse);
    }
}
