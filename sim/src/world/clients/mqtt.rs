//! An MQTT client that follows the standard, and goes to the next broker when its own fails.
//!
//! Its logic is written in MQTT 5 packets, which `mqtt3` translates for version 3.1.1. It records
//! what it sends and receives, and each breach of the standard by a broker, in its `DeviceLog`.

use std::collections::{BTreeSet, VecDeque};
use std::num::NonZeroU16;
use std::ops::Range;
use std::time::Duration;

use bytes::BytesMut;
use fastrand::Rng;
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::{self, Codec, ConnectAckReason, Packet, PublishAck, PublishAck2};
use tidings_protocol::wire::{LinkId, NetAction, NetEvent, Stream};
use tokio_util::codec::{Decoder, Encoder};

use super::mqtt3;
use crate::history::{DeviceLog, MqttConnection, MqttPayload, ReceivedMessage, SentMessage};
use crate::scenario::MqttVersion;
use crate::world::environment::Environment;
use crate::world::network::name_of;
use crate::world::scheduler::HostId;
use crate::world::turn::{Input, SHORTEST_TURN, Turn, TurnOutcome};

const TOPICS: &str = "$mqtt/#";
const KEEP_ALIVE_SECONDS: u16 = 3;
const PING_INTERVAL: Duration = Duration::from_millis(300);
const PING_TIMEOUT: Duration = Duration::from_millis(700);
/// The connect timeout doubles from this while no broker accepts the device, as a slow cluster needs.
const FIRST_CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const REDIAL_DELAY: Duration = Duration::from_millis(20);
/// The device has so few packet ids that each is soon used again.
const PACKET_IDS: u16 = 12;

#[derive(Clone, Copy, PartialEq)]
enum ConnectionState {
    Disconnected,
    /// The device has dialled, and awaits the CONNACK.
    Connecting,
    Connected,
    /// The device has sent DISCONNECT, and waits for the broker to close.
    Disconnecting,
}

/// One of the device's own messages whose acknowledgement is not complete.
struct InFlight {
    packet_id: NonZeroU16,
    /// The message's index in the log's `sent`.
    number: usize,
    /// Whether the PUBREC has come, so that a resend is a PUBREL.
    is_released: bool,
}

/// One MQTT client, which the simulator calls a device. Its times are by the simulator's own clock, which
/// counts from the start of the run.
pub struct MqttClient {
    /// The device's index in the history.
    index: usize,
    version: MqttVersion,
    nodes: usize,
    /// The node that the device last dialled.
    broker: usize,
    link: LinkId,
    /// How many links the client has dialled.
    dials: u64,
    state: ConnectionState,
    /// When the device dials, pings or gives up, according to its state.
    timer_at: Duration,
    awaits_ping_response: bool,
    connect_timeout: Duration,
    /// When the device will leave its broker for another of its own accord.
    roams_at: Duration,
    publishes_at: Duration,
    input: BytesMut,
    output: BytesMut,
    /// Oldest first. There is at most one for each packet id.
    in_flight: VecDeque<InFlight>,
    /// The packet ids of received QoS 2 messages that the broker has not yet released.
    unreleased: BTreeSet<NonZeroU16>,
    /// What the present turn has yet to give to the network.
    actions: Vec<NetAction>,
    has_settled: bool,
    is_ready: bool,
}

impl MqttClient {
    /// `index` is the device's index in `RunRecord::devices`, and `nodes` is how many nodes it can dial.
    pub fn new(index: usize, version: MqttVersion, nodes: usize) -> Self {
        Self {
            index,
            version,
            nodes,
            broker: index,
            link: LinkId::Dialled(0),
            dials: 0,
            state: ConnectionState::Disconnected,
            timer_at: Duration::ZERO,
            awaits_ping_response: false,
            connect_timeout: FIRST_CONNECT_TIMEOUT,
            roams_at: Duration::ZERO,
            publishes_at: Duration::ZERO,
            input: BytesMut::new(),
            output: BytesMut::new(),
            in_flight: VecDeque::new(),
            unreleased: BTreeSet::new(),
            actions: Vec::new(),
            has_settled: false,
            is_ready: false,
        }
    }

    /// Whether the device has subscribed, or has been accepted if it only registers a will.
    pub fn is_ready(&self) -> bool {
        self.is_ready
    }

    /// Whether the device has nothing left to publish, and awaits no acknowledgement.
    pub fn has_settled(&self) -> bool {
        self.has_settled
    }

    /// Handles what has arrived, does what is due, and sends the resulting packets.
    pub fn take_turn(
        &mut self,
        host: HostId,
        inputs: &mut VecDeque<Input>,
        env: &mut Environment<'_>,
    ) -> Turn {
        let now = env.now();
        let publishing = env.publishing_span();
        let log = &mut env.history.devices[self.index];
        for input in inputs.drain(..) {
            self.handle_net(input.into_net_event(), log, now, &mut env.random);
        }
        if self.state == ConnectionState::Connected
            && now >= self.roams_at
            && publishing.contains(&now)
        {
            self.roam(log, now, &mut env.random);
        } else if now >= self.timer_at {
            self.handle_timer(log, now);
        }
        let next_message_at = self.publish_if_due(log, now, &publishing, &mut env.random);
        self.has_settled = now >= publishing.end && self.in_flight.is_empty() && self.is_ready;

        if !self.output.is_empty() {
            let chunks = vec![self.output.split().freeze()];
            self.actions.push(NetAction::Write {
                link: self.link,
                stream: Stream::Control,
                chunks,
            });
        }
        for action in self.actions.drain(..) {
            env.perform(host, action);
        }
        let publishing_ends_at = Some(publishing.end).filter(|&end| now < end);
        let latest = self.timer_at.min(now + Duration::from_secs(3600));
        let wake_at =
            [next_message_at, publishing_ends_at].into_iter().flatten().fold(latest, Duration::min);
        Turn { cpu_time: SHORTEST_TURN, outcome: TurnOutcome::Waiting { wake_at } }
    }

    /// Appends the packet to `output`, in the device's version of MQTT. It is sent at the end of the turn.
    fn send(&mut self, packet: impl Into<Packet>) {
        match self.version {
            MqttVersion::V3 => mqtt3::encode(packet.into(), &mut self.output),
            MqttVersion::V5 => Codec::default()
                .encode(packet.into(), &mut self.output)
                .expect("the packet is small"),
        }
    }

    /// Takes the next packet from `input`, in its MQTT 5 form. A broker writes whole packets, so the
    /// decoder needs no state between calls.
    fn receive(&mut self) -> Option<Packet> {
        match self.version {
            MqttVersion::V3 => mqtt3::decode(&mut self.input),
            MqttVersion::V5 => Some(
                Codec::default().decode(&mut self.input).expect("a broker's packet is sound")?.0,
            ),
        }
    }

    /// Handles the opening, data or closing of the present link. Events of abandoned links are ignored.
    fn handle_net(
        &mut self,
        event: NetEvent,
        log: &mut DeviceLog,
        now: Duration,
        random: &mut Rng,
    ) {
        match event {
            NetEvent::Opened { link, .. } if link == self.link => self.send_connect(log),
            NetEvent::Received { link, chunks, .. }
                if link == self.link && self.state != ConnectionState::Disconnected =>
            {
                for chunk in &chunks {
                    self.input.extend_from_slice(chunk);
                }
                while let Some(packet) = self.receive() {
                    self.handle_packet(packet, log, now, random);
                }
            }
            NetEvent::Closed { link, .. } if link == self.link => self.close(log, now),
            _ => {}
        }
    }

    /// Sends CONNECT, with a will that names this connection.
    fn send_connect(&mut self, log: &DeviceLog) {
        let will = v5::LastWill {
            qos: qos_of(log),
            retain: false,
            topic: "$mqtt/will".into(),
            message: encode_payload(MqttPayload::Will(self.index, log.connections.len() - 1))
                .into(),
            will_delay_interval_sec: None,
            correlation_data: None,
            message_expiry_interval: None,
            content_type: None,
            user_properties: Vec::new(),
            is_utf8_payload: None,
            response_topic: None,
        };
        let connect = v5::Connect {
            keep_alive: KEEP_ALIVE_SECONDS,
            session_expiry_interval_secs: u32::MAX,
            last_will: Some(will),
            ..Default::default()
        };
        self.send(
            connect
                .client_id(format!("device-{}", self.index))
                .receive_max(log.spec.receive_maximum),
        );
    }

    /// Responds to a broker's packet as the standard says, and logs an unexpected packet as a protocol
    /// error.
    fn handle_packet(
        &mut self,
        packet: Packet,
        log: &mut DeviceLog,
        now: Duration,
        random: &mut Rng,
    ) {
        if matches!(self.state, ConnectionState::Disconnecting | ConnectionState::Disconnected) {
            return;
        }
        // Any packet shows that the broker is alive.
        if self.state == ConnectionState::Connected && self.awaits_ping_response {
            self.awaits_ping_response = false;
            self.timer_at = now + PING_INTERVAL;
        }
        match packet {
            Packet::ConnectAck(ack) if ack.reason_code == ConnectAckReason::Success => {
                self.handle_accepted(ack.session_present, log, now, random)
            }
            Packet::ConnectAck(_) | Packet::Disconnect(_) => self.close(log, now),
            Packet::SubscribeAck(ack) if u8::from(ack.status[0]) == log.spec.qos => {
                log.subscribed_at.get_or_insert(now);
                self.is_ready = true;
            }
            Packet::Publish(publish) => self.handle_message(&publish, log),
            Packet::PublishRelease(PublishAck2 { packet_id, .. }) => {
                self.unreleased.remove(&packet_id);
                self.send(Packet::PublishComplete(PublishAck2 { packet_id, ..Default::default() }));
            }
            Packet::PublishAck(ref ack) | Packet::PublishReceived(ref ack) => {
                let is_acknowledged =
                    |own: &InFlight| own.packet_id == ack.packet_id && !own.is_released;
                match self.in_flight.iter().position(is_acknowledged) {
                    Some(position) => self.handle_ack(position, ack, log),
                    None => log.protocol_errors.push(format!("{packet:?} answers nothing")),
                }
            }
            Packet::PublishComplete(ack) => {
                self.in_flight.retain(|own| own.packet_id != ack.packet_id)
            }
            Packet::PingResponse => {}
            packet => log.protocol_errors.push(format!("it was sent {packet:?}")),
        }
    }

    /// Acknowledges a message from the broker, and logs it unless it repeats a QoS 2 message whose PUBREL
    /// has yet to come.
    fn handle_message(&mut self, publish: &Publish, log: &mut DeviceLog) {
        let packet_id = publish.packet_id.expect("nothing is sent at QoS 0");
        let is_qos_2 = publish.qos == QoS::ExactlyOnce;
        if !is_qos_2 || self.unreleased.insert(packet_id) {
            let payload =
                serde_json::from_slice(&publish.payload).expect("a device sent the payload");
            log.received.push(ReceivedMessage { payload, connection: log.connections.len() - 1 });
        }
        let ack = PublishAck { packet_id, ..Default::default() };
        self.send(if is_qos_2 { Packet::PublishReceived(ack) } else { Packet::PublishAck(ack) });
    }

    /// Handles the PUBACK or PUBREC for the message at this position in `in_flight`.
    fn handle_ack(&mut self, position: usize, ack: &PublishAck, log: &mut DeviceLog) {
        // Reason codes from 0x80 are failures.
        let is_stored = u8::from(ack.reason_code) < 0x80;
        log.sent[self.in_flight[position].number].is_stored = Some(is_stored);
        if is_stored && log.spec.qos == 2 {
            self.in_flight[position].is_released = true;
            self.send_release(ack.packet_id);
        } else {
            self.in_flight.remove(position);
        }
    }

    fn send_release(&mut self, packet_id: NonZeroU16) {
        self.send(Packet::PublishRelease(PublishAck2 { packet_id, ..Default::default() }));
    }

    /// Handles a successful CONNACK: may subscribe, and sends again all that is in flight.
    /// `has_mqtt_session` is the CONNACK's Session Present flag.
    fn handle_accepted(
        &mut self,
        has_mqtt_session: bool,
        log: &mut DeviceLog,
        now: Duration,
        random: &mut Rng,
    ) {
        if !has_mqtt_session && log.connections.iter().any(|connection| connection.was_accepted) {
            log.protocol_errors.push("its session was gone".into());
        }
        log.connections.last_mut().expect("the device has dialled").was_accepted = true;
        self.state = ConnectionState::Connected;
        self.timer_at = now + PING_INTERVAL;
        self.awaits_ping_response = false;
        self.connect_timeout = FIRST_CONNECT_TIMEOUT;
        self.roams_at =
            log.spec.roams.map_or(Duration::MAX, |span| now + span.0.mul_f64(2.0 * random.f64()));
        self.is_ready |= log.spec.once;
        // Many real clients subscribe again on every connection, so this one does half the time.
        if !log.spec.once && (log.subscribed_at.is_none() || random.bool()) {
            let options = v5::SubscriptionOptions { qos: qos_of(log), ..Default::default() };
            self.send(v5::Subscribe {
                packet_id: NonZeroU16::MAX,
                id: None,
                user_properties: Vec::new(),
                topic_filters: vec![(TOPICS.into(), options)],
            });
        }
        for position in 0..self.in_flight.len() {
            self.transmit(position, log, now);
        }
    }

    /// Sends the PUBLISH, or else the PUBREL, of the message at this position in `in_flight`.
    fn transmit(&mut self, position: usize, log: &mut DeviceLog, now: Duration) {
        let InFlight { packet_id, number, is_released } = self.in_flight[position];
        if is_released {
            self.send_release(packet_id);
            return;
        }
        let sent = &mut log.sent[number];
        let dup = sent.transmissions > 0;
        sent.transmissions += 1;
        sent.last_at = now;
        self.send(Publish {
            dup,
            retain: false,
            qos: qos_of(log),
            topic: format!("$mqtt/{}", number % 3).into(),
            packet_id: Some(packet_id),
            payload: encode_payload(MqttPayload::Message(self.index, number)).into(),
            properties: None,
        });
    }

    /// Ends the connection with no DISCONNECT, if there is one, and sets the time to dial again.
    fn close(&mut self, log: &mut DeviceLog, now: Duration) {
        if self.state == ConnectionState::Disconnected {
            return;
        }
        self.state = ConnectionState::Disconnected;
        let connection = log.connections.last_mut().expect("the device has dialled");
        connection.ended_at = Some(now);
        self.timer_at = if log.spec.once && connection.was_accepted {
            Duration::MAX
        } else {
            now + REDIAL_DELAY
        };
        self.input.clear();
        self.output.clear();
        self.actions.push(NetAction::Close { link: self.link, reason: String::new() });
    }

    /// Dials the next broker, sends a ping, or gives up on a broker that has not responded.
    fn handle_timer(&mut self, log: &mut DeviceLog, now: Duration) {
        match self.state {
            ConnectionState::Disconnected => {
                self.broker = (self.broker + 1) % self.nodes;
                self.dials += 1;
                self.link = LinkId::Dialled(self.dials);
                self.state = ConnectionState::Connecting;
                self.timer_at = now + self.connect_timeout;
                self.connect_timeout = (2 * self.connect_timeout).min(4 * FIRST_CONNECT_TIMEOUT);
                log.connections.push(MqttConnection { began_at: now, ..MqttConnection::default() });
                self.actions
                    .push(NetAction::Dial { link: self.link, address: name_of(self.broker) });
            }
            ConnectionState::Connected if !self.awaits_ping_response => {
                self.awaits_ping_response = true;
                self.timer_at = now + PING_TIMEOUT;
                self.send(Packet::PingRequest);
            }
            _ => self.close(log, now),
        }
    }

    /// Publishes a new message if one is due. Returns when the next is due, or `None` if the device
    /// cannot publish for now.
    fn publish_if_due(
        &mut self,
        log: &mut DeviceLog,
        now: Duration,
        publishing: &Range<Duration>,
        random: &mut Rng,
    ) -> Option<Duration> {
        if self.state != ConnectionState::Connected || log.spec.once || now >= publishing.end {
            return None;
        }
        let is_free = |id: &NonZeroU16| self.in_flight.iter().all(|own| own.packet_id != *id);
        let packet_id = (1..=PACKET_IDS).filter_map(NonZeroU16::new).find(is_free)?;
        if now >= self.publishes_at.max(publishing.start) {
            self.publishes_at = now + Duration::from_secs_f64(2.0 * random.f64() / log.spec.rate);
            self.in_flight.push_back(InFlight {
                packet_id,
                number: log.sent.len(),
                is_released: false,
            });
            debug_assert!(self.in_flight.len() <= usize::from(PACKET_IDS));
            log.sent.push(SentMessage { at: now, is_stored: None, transmissions: 0, last_at: now });
            self.transmit(self.in_flight.len() - 1, log, now);
        }
        Some(self.publishes_at.max(publishing.start))
    }

    /// Leaves the broker in one of three ways: by closing, by vanishing, or with a DISCONNECT.
    fn roam(&mut self, log: &mut DeviceLog, now: Duration, random: &mut Rng) {
        match random.u8(..3) {
            0 => self.close(log, now),
            // The close is not sent, so the broker finds out only when the next connection takes
            // over the MQTT session.
            1 => {
                self.close(log, now);
                self.actions.pop();
            }
            _ => {
                log.connections.last_mut().expect("the device has dialled").sent_disconnect = true;
                self.state = ConnectionState::Disconnecting;
                self.timer_at = now + PING_TIMEOUT;
                self.send(v5::Disconnect::default());
            }
        }
    }
}

fn encode_payload(payload: MqttPayload) -> Vec<u8> {
    serde_json::to_vec(&payload).expect("a payload is only numbers")
}

fn qos_of(log: &DeviceLog) -> QoS {
    log.spec.qos.try_into().expect("the scenario was checked")
}
