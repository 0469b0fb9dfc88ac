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
use rmqtt_codec::v5::Packet;
use tidings_client_core::{Draft, Event, KeyedOptions, Outbox};
use tidings_protocol::topic::{TopicError, check_topic};
use tidings_protocol::wire::{FlowSequences, OpenedMqttSession, ToClient};
use tidings_protocol::{Limits, Moment, Priority, PublisherId, QosRule, Stamp};

use super::acks::MessageTicket;
use super::write_ids::{SavedWrites, WriteIds};
use super::writes::KeyedWrites;
use crate::context::EndpointContext;
use crate::mqtt::keyed::parse_keyed_options;
use crate::mqtt::message::SampleOptions;
use crate::mqtt::packet::{
    MqttError, PacketWriter, ReasonCode, SendWhen, TOPIC_ALIAS_MAXIMUM, Version, qos2_ack, require,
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
    ticket: MessageTicket,
}

/// The publishing half of an MQTT session.
#[derive(Debug)]
pub struct Inbound {
    publisher: PublisherId,
    /// The connection's holder number, which fences the session's earlier connections.
    holder: u64,
    /// The outbox is dropped while it is empty, so that an idle connection is small.
    outbox: Option<Box<Outbox>>,
    /// `None` until the client makes a keyed write.
    writes: Option<Box<KeyedWrites>>,
    /// The sequence numbers from which the next outbox goes on.
    sequences: Vec<FlowSequences>,
    /// The highest stamp among the samples that the client has been sent, and its keyed writes. Its messages
    /// are stamped above that.
    causal_past: Option<Stamp>,
    /// The highest stamp among the client's own messages. Its keyed writes are stamped above that too.
    highest_published: Option<Stamp>,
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
    pub fn new(
        publisher: PublisherId,
        holder: u64,
        opened: &OpenedMqttSession,
        saved_writes: SavedWrites,
        cx: &mut EndpointContext<'_>,
    ) -> Self {
        let writes = (!saved_writes.is_empty())
            .then(|| Box::new(KeyedWrites::new(publisher, saved_writes, cx)));
        let stored_writes = writes.iter().flat_map(|writes| writes.ids.stored());
        let stored = opened.packet_ids.iter().copied().chain(stored_writes);
        let qos2_states = stored.map(|id| (id, Qos2State::AwaitingPubrel)).collect();
        Self {
            publisher,
            holder,
            outbox: None,
            writes,
            highest_published: None,
            sequences: opened.flows.clone(),
            causal_past: opened.progress.cursor.as_ref().and_then(|cursor| cursor.causal_past),
            pending: VecDeque::new(),
            unacknowledged_count: 0,
            qos2_states,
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
        outbox_has_room
            && self.writes.as_deref().is_none_or(KeyedWrites::has_room)
            && self.pending.len() < MAX_PENDING
    }

    /// About how much memory the messages without an outcome take.
    pub fn buffered_bytes(&self) -> usize {
        self.outbox.as_ref().map_or(0, |outbox| outbox.buffered_bytes())
            + self.writes.as_deref().map_or(0, KeyedWrites::buffered_bytes)
    }

    /// Whether every message has its outcome.
    pub fn is_idle(&self) -> bool {
        self.outbox.is_none() && self.writes.as_deref().is_none_or(KeyedWrites::is_idle)
    }

    /// Whether keyed writes wait for the session to be saved.
    pub fn awaits_save(&self) -> bool {
        self.writes.as_ref().is_some_and(|writes| !writes.ids.are_saved())
    }

    /// What the session must save of its keyed writes. `None` if it has made none.
    pub fn write_ids(&mut self) -> Option<&mut WriteIds> {
        Some(&mut self.writes.as_mut()?.ids)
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
    /// packet id is stored, so that a repeat on a later connection is recognised.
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
        let mut overriding_rule = None;
        let on_override = |rule: &QosRule| _ = overriding_rule.get_or_insert_with(|| rule.clone());
        let ticket = match qos2_id.and_then(|id| self.qos2_states.get(&id)) {
            // This is a duplicate, and the PUBREC of the first copy is still to come.
            Some(Qos2State::Storing) => return Ok(None),
            Some(Qos2State::AwaitingPubrel) => Ok(MessageTicket::Repeat),
            None => options.and_then(|options| {
                let (topic, keyed) = parse_keyed_options(topic, publish)?;
                let draft = options.draft(topic, publish);
                let id_to_store = if is_persistent { qos2_id } else { None };
                if keyed.is_empty() {
                    self.push_sample(draft, id_to_store, on_override, cx)
                } else {
                    self.push_write(draft, keyed, id_to_store, on_override, cx)
                }
            }),
        };
        let ticket = match ticket {
            // A refusal in an acknowledgement is final. After a disconnection the client sends the message again.
            Err(error) if error.code == ReasonCode::ServerUnavailable => return Err(error),
            ticket => ticket.unwrap_or_else(MessageTicket::Refused),
        };
        self.unacknowledged_count += u32::from(packet_id.is_some());
        if let Some(id) = qos2_id {
            self.qos2_states.insert(id, Qos2State::Storing);
        }
        let is_best_effort =
            matches!(&ticket, MessageTicket::Sample(ticket) if !ticket.is_stored());
        if packet_id.is_some() || !is_best_effort {
            self.pending.push_back(PendingPublish { qos, packet_id, ticket });
        }
        let rule_to_report = overriding_rule.filter(|_| !self.has_reported_override);
        self.has_reported_override |= rule_to_report.is_some();
        Ok(rule_to_report.map(Event::Overruled))
    }

    /// Applies the QoS rules to a sample and puts it in the outbox. The lane stores `packet_id` with the
    /// sample. Calls `on_override` for each rule that changes the sample, even if it is then refused.
    fn push_sample(
        &mut self,
        mut draft: Draft<'_>,
        packet_id: Option<u16>,
        on_override: impl FnMut(&QosRule),
        cx: &mut EndpointContext<'_>,
    ) -> Result<MessageTicket, MqttError> {
        cx.apply_rules_and_authorize(&mut draft, on_override)
            .map_err(|error| MqttError::from_client_error(ReasonCode::TopicNameInvalid, error))?;
        self.last_priority = Some(draft.flow.priority);
        let outbox = self.ensure_outbox(cx);
        cx.charge_rate_limit(1);
        let ticket = outbox.push(&draft, cx.limits(), cx.now())?;
        if let Some(packet_id) = packet_id {
            outbox.note_packet_id(&ticket, packet_id);
        }
        Ok(MessageTicket::Sample(ticket))
    }

    /// Like [`push_sample`](Self::push_sample), for a sample with an id, a condition or a delay.
    fn push_write(
        &mut self,
        draft: Draft<'_>,
        options: KeyedOptions,
        packet_id: Option<u16>,
        on_override: impl FnMut(&QosRule),
        cx: &mut EndpointContext<'_>,
    ) -> Result<MessageTicket, MqttError> {
        // A reserved topic gets the same reason code as it does for an ordinary sample.
        cx.grant.check_publish(draft.topic, Priority::LOWEST).map_err(|refusal| {
            MqttError::from_client_error(ReasonCode::TopicNameInvalid, refusal.into())
        })?;
        let writes = self
            .writes
            .get_or_insert_with(|| KeyedWrites::new(self.publisher, SavedWrites::new(), cx).into());
        let has_own_id = options.id.is_some();
        let ticket = writes.push(draft, options, packet_id, on_override, cx)?;
        Ok(MessageTicket::Write { ticket, has_own_id })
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
        // The PUBREC of a keyed write may have been sent before the session had saved its outcome.
        let was_write = self.write_ids().is_some_and(|ids| ids.forget(packet_id.get()));
        let is_known = state.is_some() || was_write;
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
        if let Some(writes) = &mut self.writes {
            writes.handle_message(message, cx);
        }
    }

    /// Sends the samples and keyed writes that are ready. Returns when to flush again.
    pub fn flush(&mut self, cx: &mut EndpointContext<'_>) -> Moment {
        let deadline = self.flush_samples(cx);
        let Some(writes) = &mut self.writes else { return deadline };
        deadline.min(writes.flush(self.causal_past.max(self.highest_published), cx))
    }

    /// Sends the outbox's batches, and drops the outbox once it is empty.
    fn flush_samples(&mut self, cx: &mut EndpointContext<'_>) -> Moment {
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
            let Some(verdict) = ticket.verdict() else { return Ok(()) };
            let is_write = matches!(ticket, MessageTicket::Write { .. });
            self.pending.pop_front();
            self.highest_published = self.highest_published.max(verdict.stamp);
            if is_write {
                self.publish_after(self.writes.as_deref().and_then(KeyedWrites::highest_stamp));
            }
            // If the sample may have been stored, the client must ask again on its next connection.
            let can_report_failure =
                packet_id.is_some() && writer.version() == Version::V5 && !verdict.is_unknown;
            if let Some(error) = &verdict.failure
                && !can_report_failure
            {
                return Err(error.clone());
            }
            let Some(packet_id) = packet_id else { continue };
            self.unacknowledged_count -= 1;
            let mut when = SendWhen::InOrder;
            if qos == QoS::ExactlyOnce && verdict.failure.is_some() {
                // A QoS 2 message that failed frees its packet id at once.
                self.qos2_states.remove(&packet_id.get());
                if self.write_ids().is_some_and(|ids| ids.forget(packet_id.get())) {
                    when = SendWhen::AfterSave;
                }
            } else if qos == QoS::ExactlyOnce {
                self.qos2_states.insert(packet_id.get(), Qos2State::AwaitingPubrel);
                if is_write
                    && writer.is_persistent()
                    && let Some(ids) = self.write_ids()
                {
                    ids.mark_stored(packet_id.get());
                }
            }
            verdict.send(qos, packet_id, when, writer);
        }
        self.pending.shrink_to_fit();
        Ok(())
    }

    /// Gives up the keyed writes that wait for a save, as the connection closes.
    pub fn stop(&mut self) {
        if let Some(writes) = &mut self.writes {
            writes.stop();
        }
    }

    /// Notes which keyed writes at QoS 2 were stored after the client had gone, for the session's last save.
    pub fn mark_stored_writes(&mut self) {
        let Some(writes) = &mut self.writes else { return };
        for pending in &self.pending {
            if let PendingPublish {
                qos: QoS::ExactlyOnce,
                packet_id: Some(packet_id),
                ticket: MessageTicket::Write { ticket, .. },
            } = pending
                && matches!(ticket.outcome(), Some(Ok(_)))
            {
                writes.ids.mark_stored(packet_id.get());
            }
        }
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
