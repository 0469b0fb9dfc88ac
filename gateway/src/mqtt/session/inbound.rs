//! The messages that a client publishes, from the PUBLISH until they are stored and, at QoS 2, released.
//!
//! The MQTT session calls it. Acknowledgements leave in the order of their messages, each only once its
//! message has an outcome.
//!
//! The outbox is the client library's queue of samples that have no outcome yet, and a ticket is the handle
//! through which one sample's outcome is read. A client "releases" a QoS 2 packet id by its PUBREL.

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroU16;

use rmqtt_codec::types::{Publish, QoS};
use rmqtt_codec::v5::{Packet, PublishAck};
use tidings_client_core::{Draft, Error, Event, Outbox, Ticket};
use tidings_protocol::topic::{TopicError, check_topic};
use tidings_protocol::wire::{FlowSequences, OpenedMqttSession, ToClient};
use tidings_protocol::{Limits, Moment, Priority, PublisherId, Stamp};

use crate::context::EndpointContext;
use crate::mqtt::message::SampleOptions;
use crate::mqtt::packet::{
    MqttError, PacketWriter, ReasonCode, SendWhen, TOPIC_ALIAS_MAXIMUM, Version, ack, qos2_ack,
    require,
};

/// No packet is read while this much of one priority has no outcome.
const OUTBOX_BYTES: usize = 2 << 20;
/// No packet is read while this many messages are pending.
const MAX_PENDING: usize = 16_384;

/// How far the QoS 2 message with some packet id has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Qos2State {
    /// The PUBREC has yet to be sent.
    Storing,
    AwaitingPubrel,
}

/// A message whose outcome has yet to be reported to the client.
#[derive(Debug)]
struct PendingPublish {
    qos: QoS,
    packet_id: Option<NonZeroU16>,
    /// `Ok(None)` for a duplicate of a stored message, and an error if the gateway refused the message.
    ticket: Result<Option<Ticket>, MqttError>,
}

/// The publishing half of an MQTT session.
#[derive(Debug)]
pub struct Inbound {
    publisher: PublisherId,
    /// The connection's holder number, which fences the session's earlier connections.
    holder: u64,
    /// The outbox is dropped while it is empty, so that an idle connection is small.
    outbox: Option<Box<Outbox>>,
    /// The sequence numbers from which the next outbox goes on.
    sequences: Vec<FlowSequences>,
    /// The highest stamp that the client has been sent. Its messages are stamped above that.
    causal_past: Option<Stamp>,
    /// In the order of arrival, and bounded by `MAX_PENDING`.
    pending: VecDeque<PendingPublish>,
    /// How many of the pending messages have packet ids.
    unacknowledged_count: u32,
    /// The QoS 2 messages that have not been released, by packet id.
    qos2_states: BTreeMap<u16, Qos2State>,
    /// The packet ids that the client has released since the last save.
    released: Vec<u16>,
    topic_aliases: BTreeMap<u16, Box<str>>,
    /// The priority of the last message, whose buffer decides whether there is room for the next.
    last_priority: Option<Priority>,
    /// Whether the client has been told that a QoS rule overrode a message. It is told only once.
    has_reported_override: bool,
}

impl Inbound {
    /// Takes up the sequence numbers and unreleased QoS 2 packet ids that the home lane kept in `opened`.
    /// `holder` is the number by which the lane tells this connection from the session's others.
    pub fn new(publisher: PublisherId, holder: u64, opened: &OpenedMqttSession) -> Self {
        Self {
            publisher,
            holder,
            outbox: None,
            sequences: opened.flows.clone(),
            causal_past: opened.progress.cursor.as_ref().and_then(|cursor| cursor.causal_past),
            pending: VecDeque::new(),
            unacknowledged_count: 0,
            qos2_states: opened
                .packet_ids
                .iter()
                .map(|&id| (id, Qos2State::AwaitingPubrel))
                .collect(),
            released: Vec::new(),
            topic_aliases: BTreeMap::new(),
            last_priority: None,
            has_reported_override: false,
        }
    }

    /// Whether another PUBLISH may be taken.
    pub fn has_room(&self) -> bool {
        let outbox_has_room = match (&self.outbox, self.last_priority) {
            (Some(outbox), Some(priority)) => outbox.has_room(priority),
            _ => true,
        };
        outbox_has_room && self.pending.len() < MAX_PENDING
    }

    /// About how much memory the messages without an outcome take.
    pub fn buffered_bytes(&self) -> usize {
        self.outbox.as_ref().map_or(0, |outbox| outbox.buffered_bytes())
    }

    /// Whether every message has its outcome.
    pub fn is_idle(&self) -> bool {
        self.outbox.is_none()
    }

    /// How many QoS 1 and 2 messages await their PUBACK or PUBREC.
    pub fn unacknowledged_count(&self) -> u32 {
        self.unacknowledged_count
    }

    /// Takes the packet ids that the next save must tell the lane to forget.
    pub fn take_released(&mut self) -> Vec<u16> {
        std::mem::take(&mut self.released)
    }

    /// Makes the client's later messages get stamps above `stamp`, which keeps them in causal order after
    /// the samples that the client has been sent.
    pub fn publish_after(&mut self, stamp: Option<Stamp>) {
        self.causal_past = self.causal_past.max(stamp);
    }

    /// Checks a PUBLISH and queues its sample. Returns an event for the client the first time that a QoS
    /// rule overrides a message. An error ends the connection. If the session `is_persistent`, a QoS 2
    /// packet id is stored with the sample, so that a repeat on a later connection is recognised.
    pub fn handle_publish(
        &mut self,
        publish: &Publish,
        is_persistent: bool,
        cx: &mut EndpointContext<'_>,
    ) -> Result<Option<Event>, MqttError> {
        debug_assert!(
            self.pending.len() < MAX_PENDING,
            "no packet is read while the queue is full"
        );
        let Publish { qos, packet_id, .. } = *publish;
        require(
            !publish.dup || qos != QoS::AtMostOnce,
            ReasonCode::MalformedPacket,
            "a message at QoS 0 is marked as a repeat",
        )?;
        let aliased_topic = self.resolve_alias(publish)?;
        let topic = aliased_topic.as_deref().unwrap_or(&publish.topic);
        let options = check_publish(topic, publish, cx.limits())?;
        let qos2_id = if qos == QoS::ExactlyOnce { packet_id.map(NonZeroU16::get) } else { None };
        let mut event = None;
        let ticket = match (qos2_id.and_then(|id| self.qos2_states.get(&id)), options) {
            // This is a duplicate, and the PUBREC of the first copy is still to come.
            (Some(Qos2State::Storing), _) => return Ok(None),
            (Some(Qos2State::AwaitingPubrel), _) => Ok(None),
            (None, Err(error)) => Err(error),
            (None, Ok(options)) => {
                let id_to_store = if is_persistent { qos2_id } else { None };
                self.push(options.draft(topic, publish), id_to_store, &mut event, cx).map(Some)
            }
        };
        // A refusal in an acknowledgement is final. After a disconnection the client sends the message again.
        if let Err(error) = &ticket
            && error.code == ReasonCode::ServerUnavailable
        {
            return Err(error.clone());
        }
        self.unacknowledged_count += u32::from(packet_id.is_some());
        if let Some(id) = qos2_id {
            self.qos2_states.insert(id, Qos2State::Storing);
        }
        let is_best_effort = matches!(&ticket, Ok(Some(ticket)) if !ticket.is_stored());
        if packet_id.is_some() || !is_best_effort {
            self.pending.push_back(PendingPublish { qos, packet_id, ticket });
        }
        Ok(event)
    }

    /// Applies the QoS rules to a sample and puts it in the outbox. The lane stores `packet_id` with the
    /// sample. Sets `event` if the client must be told of a rule, even if the sample is then refused.
    fn push(
        &mut self,
        mut draft: Draft<'_>,
        packet_id: Option<u16>,
        event: &mut Option<Event>,
        cx: &mut EndpointContext<'_>,
    ) -> Result<Ticket, MqttError> {
        let authorized = cx.apply_rules_and_authorize(&mut draft, |rule| {
            if !self.has_reported_override {
                self.has_reported_override = true;
                *event = Some(Event::Overruled(rule.clone()));
            }
        });
        authorized
            .map_err(|error| MqttError::from_client_error(ReasonCode::TopicNameInvalid, error))?;
        self.last_priority = Some(draft.flow.priority);
        let outbox = self.ensure_outbox(cx);
        cx.charge_rate_limit();
        let ticket = outbox.push(&draft, cx.limits(), cx.now())?;
        if let Some(packet_id) = packet_id {
            outbox.note_packet_id(&ticket, packet_id);
        }
        Ok(ticket)
    }

    /// Records the topic alias that a PUBLISH sets. Returns the topic if the packet has only an alias.
    fn resolve_alias(&mut self, publish: &Publish) -> Result<Option<Box<str>>, MqttError> {
        let Some(alias) = publish.properties.as_ref().and_then(|properties| properties.topic_alias)
        else {
            return Ok(None);
        };
        require(
            alias.get() <= TOPIC_ALIAS_MAXIMUM,
            ReasonCode::TopicAliasInvalid,
            "a topic alias is above the Topic Alias Maximum",
        )?;
        if !publish.topic.is_empty() {
            self.topic_aliases.insert(alias.get(), publish.topic[..].into());
            return Ok(None);
        }
        match self.topic_aliases.get(&alias.get()) {
            Some(topic) => Ok(Some(topic.clone())),
            None => Err(ReasonCode::ProtocolError.because("a topic alias has not been set")),
        }
    }

    /// The outbox, which is created if there is none. A new outbox writes to the session's home lane, and
    /// goes on from the last one's sequence numbers.
    fn ensure_outbox(&mut self, cx: &EndpointContext<'_>) -> &mut Outbox {
        self.outbox.get_or_insert_with(|| {
            let mut outbox = Outbox::new(self.publisher, self.holder, OUTBOX_BYTES, cx.now());
            outbox.inherit(&self.sequences);
            outbox.join_broker(self.publisher.home(cx.shared.welcome.lanes), cx.now());
            outbox.into()
        })
    }

    /// Responds to a PUBREL. The client may reuse the packet id once it has the PUBCOMP, so the PUBCOMP
    /// waits for a save that makes the lane forget the id.
    pub fn handle_pubrel(
        &mut self,
        packet_id: NonZeroU16,
        writer: &mut PacketWriter,
    ) -> Result<(), MqttError> {
        let state = self.qos2_states.remove(&packet_id.get());
        require(
            state != Some(Qos2State::Storing),
            ReasonCode::ProtocolError,
            "a PUBREL has come before its PUBREC",
        )?;
        let is_known = state.is_some();
        if is_known && writer.is_persistent() {
            self.released.push(packet_id.get());
        }
        let when = if is_known { SendWhen::AfterSave } else { SendWhen::InOrder };
        writer.send(Packet::PublishComplete(qos2_ack(packet_id, is_known)), when);
        Ok(())
    }

    pub fn handle_message(&mut self, message: &ToClient, cx: &EndpointContext<'_>) {
        if let Some(outbox) = &mut self.outbox {
            cx.pass_to_outbox(outbox, message);
        }
    }

    /// Sends the outbox's batches, and drops the outbox once it is empty. Returns when to flush again.
    pub fn flush(&mut self, cx: &mut EndpointContext<'_>) -> Moment {
        let Some(outbox) = &mut self.outbox else { return Moment::NEVER };
        outbox.causal_past = self.causal_past;
        cx.flush_outbox(outbox);
        let Some(sequences) = outbox.used_sequences() else { return outbox.deadline() };
        self.sequences = sequences;
        self.outbox = None;
        Moment::NEVER
    }

    /// Acknowledges pending messages in order, up to the first that has no outcome. An error is a failure
    /// that no acknowledgement can carry, and ends the connection.
    pub fn send_acks(&mut self, writer: &mut PacketWriter) -> Result<(), MqttError> {
        while let Some(&PendingPublish { qos, packet_id, ref ticket }) = self.pending.front() {
            let mut can_report_failure = packet_id.is_some() && writer.version() == Version::V5;
            let failure = match ticket {
                Err(error) => Some(error.clone()),
                Ok(None) => None,
                Ok(Some(ticket)) => {
                    let Some(outcome) = ticket.outcome() else { return Ok(()) };
                    // If the sample may have been stored, the client must ask again on its next connection.
                    can_report_failure &= !matches!(outcome, Err(Error::OutcomeUnknown(_)));
                    outcome.err().map(MqttError::from)
                }
            };
            self.pending.pop_front();
            match (failure, packet_id) {
                (Some(error), _) if !can_report_failure => return Err(error),
                (failure, Some(packet_id)) => self.send_ack(qos, packet_id, failure, writer),
                (_, None) => {}
            }
        }
        self.pending.shrink_to_fit();
        Ok(())
    }

    /// Sends one PUBACK or PUBREC, which reports the `failure` if there is one. A QoS 2 message that failed
    /// frees its packet id at once.
    fn send_ack(
        &mut self,
        qos: QoS,
        packet_id: NonZeroU16,
        failure: Option<MqttError>,
        writer: &mut PacketWriter,
    ) {
        self.unacknowledged_count -= 1;
        let is_qos2 = qos == QoS::ExactlyOnce;
        let to_packet = if is_qos2 { Packet::PublishReceived } else { Packet::PublishAck };
        let Some(MqttError { code, reason }) = failure else {
            if is_qos2 {
                self.qos2_states.insert(packet_id.get(), Qos2State::AwaitingPubrel);
            }
            writer.send(to_packet(ack(packet_id)), SendWhen::InOrder);
            return;
        };
        if is_qos2 {
            self.qos2_states.remove(&packet_id.get());
        }
        writer.send_with_reason(Some(&reason), SendWhen::InOrder, |reason_string| {
            to_packet(PublishAck {
                reason_code: code.for_packet(),
                reason_string,
                ..ack(packet_id)
            })
        });
    }
}

/// Checks a PUBLISH's properties and its resolved `topic`. The outer error ends the connection, and the
/// inner error refuses only this message.
fn check_publish(
    topic: &str,
    publish: &Publish,
    limits: &Limits,
) -> Result<Result<SampleOptions, MqttError>, MqttError> {
    let options = SampleOptions::parse(publish, limits)?;
    let Err(error) = check_topic(topic, limits) else { return Ok(options) };
    let code = match error {
        TopicError::Limit(limit) => return Ok(Err(limit.into())),
        TopicError::Nul => ReasonCode::MalformedPacket,
        TopicError::Empty => ReasonCode::ProtocolError,
        _ => ReasonCode::TopicNameInvalid,
    };
    Err(MqttError::from_topic_error(code, topic, error))
}
