//! Sends the samples of an MQTT session's readings to the client, and handles its acknowledgements.
//!
//! The MQTT session calls it. A sample that is sent at QoS 1 or 2 is acknowledged to its reading only
//! once the client has acknowledged it, so the saved cursor never passes a message that may be lost.
//!
//! A backfill is a temporary reading of the retained values or history that a new subscription asked for.
//! It must end before that subscription is sent live samples.

use std::borrow::Cow;

use bytes::Bytes;
use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::{Packet, PublishProperties};
use serde::Serialize;
use tidings_client_core::{Delivered, Event, Item, MemberRole};
use tidings_protocol::access::EVENTS_TOPIC;
use tidings_protocol::wire::{Retry, WorkRefusal};
use tidings_protocol::{PublisherId, Record, Stamp, Timestamp};

use super::in_flight::{InFlight, InFlightMessage, SampleRef};
use super::readings::Readings;
use super::table::{SendOptions, SubscriptionTable};
use crate::context::EndpointContext;
use crate::mqtt::message::{publish_properties, published_qos};
use crate::mqtt::packet::{
    MqttError, PacketWriter, ReasonCode, SendWhen, Version, qos2_ack, require, sanitize,
};

/// Reason codes from this value up mean failure.
const FIRST_FAILURE_CODE: u8 = 0x80;

/// The delivering half of an MQTT session.
#[derive(Debug)]
pub struct Outbound {
    /// The session's own publisher, whose samples a No Local subscription skips.
    own_publisher: PublisherId,
    in_flight: InFlight,
    highest_sent_stamp: Option<Stamp>,
    has_progressed: bool,
}

impl Outbound {
    pub fn new(own_publisher: PublisherId, in_flight: InFlight) -> Self {
        Self { own_publisher, in_flight, highest_sent_stamp: None, has_progressed: false }
    }

    /// Sets the send quota for a new connection, and repeats the PUBRELs that have had no PUBCOMP.
    pub fn start(&mut self, receive_maximum: u16, writer: &mut PacketWriter) {
        for packet_id in self.in_flight.start(receive_maximum) {
            writer.send(Packet::PublishRelease(qos2_ack(packet_id, true)), SendWhen::InOrder);
        }
    }

    pub fn in_flight(&self) -> &InFlight {
        &self.in_flight
    }

    pub fn highest_sent_stamp(&self) -> Option<Stamp> {
        self.highest_sent_stamp
    }

    /// Whether a stored sample has been sent or acknowledged since the last call, so that a save is needed.
    pub fn take_has_progressed(&mut self) -> bool {
        std::mem::take(&mut self.has_progressed)
    }

    /// Takes a PUBACK, PUBREC or PUBCOMP. A packet whose id is not in use is treated as a duplicate. Fails
    /// if the packet is not the kind that its message awaits.
    pub fn handle_ack(
        &mut self,
        packet: &Packet,
        readings: &mut Readings,
        writer: &mut PacketWriter,
    ) -> Result<(), MqttError> {
        let (packet_id, qos, needs_pubrel) = match packet {
            Packet::PublishAck(ack) => (ack.packet_id, QoS::AtLeastOnce, false),
            Packet::PublishReceived(ack) => {
                (ack.packet_id, QoS::ExactlyOnce, u8::from(ack.reason_code) < FIRST_FAILURE_CODE)
            }
            Packet::PublishComplete(ack) => (ack.packet_id, QoS::ExactlyOnce, false),
            _ => unreachable!("the session passes only acknowledgements"),
        };
        let Some(message) = self.in_flight.get(packet_id) else {
            if needs_pubrel {
                writer.send(Packet::PublishRelease(qos2_ack(packet_id, false)), SendWhen::InOrder);
            }
            return Ok(());
        };
        let is_early_pubcomp =
            matches!(packet, Packet::PublishComplete(_)) && message.sample.is_some();
        require(
            message.qos == qos && !is_early_pubcomp,
            ReasonCode::ProtocolError,
            "an acknowledgement is not the one that its message awaits",
        )?;
        // A shared group takes back a message that the client rejects.
        if let Packet::PublishAck(ack) = packet
            && let code @ FIRST_FAILURE_CODE.. = u8::from(ack.reason_code)
            && let Some(sample) = message.sample
            && sample.member_role.is_some()
        {
            let reason = format!("its MQTT client answered with reason code {code:#x}");
            readings.settle(sample, Some(WorkRefusal::new(&reason, Retry::Backoff)));
        }
        self.complete(message, needs_pubrel, readings, writer);
        Ok(())
    }

    /// Finishes an in-flight message, and acknowledges its sample to its reading. With `needs_pubrel` it
    /// also queues a PUBREL. That lets the client forget the packet id, so it waits until a cursor past the
    /// sample has been saved.
    fn complete(
        &mut self,
        message: InFlightMessage,
        needs_pubrel: bool,
        readings: &mut Readings,
        writer: &mut PacketWriter,
    ) {
        self.acknowledge(message.sample, readings);
        self.in_flight.complete(message.packet_id, needs_pubrel);
        if needs_pubrel {
            writer.send(
                Packet::PublishRelease(qos2_ack(message.packet_id, true)),
                SendWhen::AfterSave,
            );
        }
        self.has_progressed = true;
    }

    /// Tells a stored sample's reading that the sample is done. `None` stands for a sample that needs no
    /// acknowledgement, such as a best-effort one.
    fn acknowledge(&mut self, sample: Option<SampleRef>, readings: &mut Readings) {
        if let Some(sample) = sample {
            readings.settle(sample, None);
            self.has_progressed = true;
        }
    }

    /// Sends as many samples as the client has room for, taking from the readings round-robin. Then stops
    /// the readings that have finished, and gives up on resending any message whose sample will not come
    /// again.
    pub fn deliver(
        &mut self,
        table: &SubscriptionTable,
        readings: &mut Readings,
        writer: &mut PacketWriter,
        cx: &mut EndpointContext<'_>,
    ) -> Result<(), MqttError> {
        let mut index = 0;
        let mut idle_in_a_row = 0;
        while idle_in_a_row < readings.count()
            && writer.has_room()
            && self.in_flight.has_room()
            && cx.spend_budget()
        {
            let has_advanced = self.deliver_next_item(index, table, readings, writer, cx)?;
            idle_in_a_row = if has_advanced { 0 } else { idle_in_a_row + 1 };
            index = (index + 1) % readings.count();
        }
        if readings.stop_finished(|id| self.in_flight.has_sample_from(id), cx) {
            self.has_progressed = true;
        }
        // A sample that has since expired, been removed or been unsubscribed from will not come again.
        for message in self.in_flight.awaiting_resend() {
            let sample = message.sample.expect("a message that awaits a resend has a sample");
            if !readings.may_deliver_again(sample) {
                self.complete(message, message.qos == QoS::ExactlyOnce, readings, writer);
            }
        }
        Ok(())
    }

    /// Handles the next item of the reading at `index`. Returns false if it has none that can be handled now.
    fn deliver_next_item(
        &mut self,
        index: usize,
        table: &SubscriptionTable,
        readings: &mut Readings,
        writer: &mut PacketWriter,
        cx: &mut EndpointContext<'_>,
    ) -> Result<bool, MqttError> {
        match readings.next_item_at(index, cx) {
            None => return Ok(false),
            Some(Item::Sample(sample)) => {
                return self.deliver_sample(index, sample, table, readings, writer, cx);
            }
            Some(Item::Event(Event::Subscribed)) => {}
            Some(Item::Event(event)) => send_event(&event, table, writer),
            Some(Item::End(result)) => result?,
        }
        Ok(true)
    }

    /// Sends a sample of the reading at `index`, or skips it if no subscription wants it. Returns false if
    /// the sample was put back to wait for a backfill.
    fn deliver_sample(
        &mut self,
        index: usize,
        sample: Delivered,
        table: &SubscriptionTable,
        readings: &mut Readings,
        writer: &mut PacketWriter,
        cx: &mut EndpointContext<'_>,
    ) -> Result<bool, MqttError> {
        let (reading_id, route) = readings.route_at(index);
        let record = sample.record();
        let member_role = (sample.role != MemberRole::Plain).then_some(sample.role);
        let sample_ref = sample.stamp.map(|stamp| SampleRef {
            reading_id,
            stamp,
            track: sample.track,
            member_role,
        });
        let is_running = |id| readings.is_running(id);
        let mut cost_ns = 0;
        let matched = table.match_sample(
            &sample,
            record,
            route,
            self.own_publisher,
            is_running,
            &mut cost_ns,
        )?;
        cx.spend_budget_on_filters(cost_ns);
        // A message that was in flight on an earlier connection is sent again in any case.
        let resent = sample_ref.and_then(|sample_ref| self.in_flight.take_for_resend(sample_ref));
        let options = match (matched, resent) {
            (Some(options), None) if options.waits_for_backfill => {
                readings.put_back_at(index, sample);
                return Ok(false);
            }
            (Some(options), _) => options,
            (None, Some(_)) => SendOptions::default(),
            (None, None) => {
                drop(sample);
                self.acknowledge(sample_ref, readings);
                return Ok(true);
            }
        };
        let mut publish = to_publish(&sample, &record, options, writer.version(), cx.shared.time);
        let mut message = resent;
        if let Some(resent) = resent {
            publish.qos = resent.qos;
            publish.dup = true;
        } else if publish.qos != QoS::AtMostOnce
            && let Some(sample_ref) = sample_ref
        {
            message = Some(self.in_flight.insert(publish.qos, sample_ref));
        }
        publish.packet_id = message.map(|message| message.packet_id);
        let is_qos2 = publish.qos == QoS::ExactlyOnce;
        // If a new QoS 2 packet id were not saved first, the next connection might use another for the sample.
        let when =
            if is_qos2 && resent.is_none() { SendWhen::AfterSave } else { SendWhen::InOrder };
        let is_sent = writer.send_publish(publish, when);
        if !is_sent {
            report_too_large(record.topic, sample_ref, table, readings, writer);
        }
        self.highest_sent_stamp = self.highest_sent_stamp.max(sample.stamp);
        self.has_progressed |= sample_ref.is_some();
        drop(sample);
        match message {
            Some(_) if is_sent => {}
            Some(message) => self.complete(message, is_qos2 && resent.is_some(), readings, writer),
            None => self.acknowledge(sample_ref, readings),
        }
        Ok(true)
    }
}

/// The PUBLISH for a sample, as yet without a packet id. Its topic and payload share the sample's bytes.
fn to_publish(
    sample: &Delivered,
    record: &Record<'_>,
    options: SendOptions,
    version: Version,
    time: Timestamp,
) -> Publish {
    let properties = (version == Version::V5).then(|| PublishProperties {
        subscription_ids: options.subscription_ids,
        ..publish_properties(sample, record, options.shows_stamp, time)
    });
    let topic = match sanitize(record.topic) {
        Cow::Borrowed(topic) => {
            sample.encoded.slice_ref(topic.as_bytes()).try_into().expect("a topic is UTF-8")
        }
        Cow::Owned(topic) => topic.into(),
    };
    Publish {
        dup: false,
        retain: options.retain,
        qos: options.qos.min(published_qos(sample, record)),
        topic,
        packet_id: None,
        payload: sample.encoded.slice_ref(record.payload),
        properties,
    }
}

/// Deals with a sample that is over the client's Maximum Packet Size. A shared group takes the sample
/// back, and otherwise the client is told that it was skipped.
fn report_too_large(
    topic: &str,
    sample: Option<SampleRef>,
    table: &SubscriptionTable,
    readings: &mut Readings,
    writer: &mut PacketWriter,
) {
    if let Some(sample) = sample
        && sample.member_role.is_some()
    {
        let reason = "it is larger than its MQTT client's Maximum Packet Size";
        // Waiting does not make the message smaller, so the next member is tried at once.
        let retry = Retry::After(std::time::Duration::ZERO);
        readings.settle(sample, Some(WorkRefusal::new(reason, retry)));
        return;
    }
    let message = format!("skipped 1: the sample on {topic:?} is larger than the client takes");
    let event = serde_json::json!({ "event": "skipped", "reason": "too-large", "count": 1, "message": message });
    send_event(&event, table, writer);
}

/// Sends an event as JSON at QoS 0, if the client has subscribed to the events topic.
pub fn send_event(event: &impl Serialize, table: &SubscriptionTable, writer: &mut PacketWriter) {
    let Some(SendOptions { subscription_ids, .. }) = table.match_event(EVENTS_TOPIC) else {
        return;
    };
    let publish = Publish {
        dup: false,
        retain: false,
        qos: QoS::AtMostOnce,
        topic: EVENTS_TOPIC.into(),
        packet_id: None,
        payload: Bytes::from(serde_json::to_vec(event).expect("an event's keys are strings")),
        properties: Some(PublishProperties { subscription_ids, ..Default::default() }),
    };
    writer.send_publish(publish, SendWhen::InOrder);
}
