//! The MQTT session while a connection holds it. The connection passes it packets and broker messages.
//!
//! It routes between its parts, and decides when the session is saved in its home lane:
//! - `inbound` publishes the client's messages, and `acks` reports their outcomes.
//! - `writes` sends those that are keyed writes, and `write_ids` makes them exactly-once at QoS 2.
//! - `table` lists the subscriptions, and `subscription_change` applies a SUBSCRIBE or UNSUBSCRIBE.
//! - `readings` holds the native subscriptions that feed them, and `outbound` sends their samples.
//! - `saved` encodes and restores the state that the lane keeps.
//!
//! A `SessionRequests` is the connection's channel for asking the home lane to open, save and close the
//! session.

mod acks;
mod backfill;
mod in_flight;
mod inbound;
mod outbound;
mod readings;
mod saved;
mod subscription_change;
mod table;
mod topic_filter;
mod write_ids;
mod writes;

use std::time::Duration;

use rmqtt_codec::v5::Packet;
use tidings_client_core::Event;
use tidings_protocol::Moment;
use tidings_protocol::wire::{
    MqttSessionOperation, MqttSessionUpdate, OpenedMqttSession, SubscriptionProgress,
    SubscriptionReport, ToClient, mqtt_session_publisher,
};

use self::inbound::Inbound;
use self::outbound::{Outbound, send_event};
use self::readings::Readings;
use self::saved::Restored;
pub use self::saved::SavedSubscriptions;
use self::subscription_change::SubscriptionChange;
use self::table::{Denied, Source, SubscriptionTable};
use super::packet::{MqttError, PacketWriter, ReasonCode, SendWhen};
use super::session_lease::SessionRequests;
use crate::context::EndpointContext;

/// Progress that no packet waits for is saved this long after it is made. So if a broker dies, or the
/// client connects elsewhere without disconnecting, about this much time's worth of QoS 0 and 1 messages is
/// sent again.
const SAVE_DELAY: Duration = Duration::from_millis(50);
/// A quiet session is saved this often, so that an old saved cursor does not keep history from being
/// trimmed.
const IDLE_SAVE_INTERVAL: Duration = Duration::from_secs(600);

/// The state of an MQTT session on the gateway whose connection holds it.
#[derive(Debug)]
pub struct MqttSession {
    inbound: Inbound,
    outbound: Outbound,
    table: SubscriptionTable,
    readings: Readings,
    /// The SUBSCRIBE or UNSUBSCRIBE that is being applied. No further packet is taken meanwhile.
    change: Option<Box<SubscriptionChange>>,
    /// The subscriptions that the user may no longer have, until the client has been told of them.
    denied: Vec<Denied>,
    /// The client's Receive Maximum.
    receive_maximum: u16,
    /// Whether the subscriptions have changed since the last save.
    is_table_dirty: bool,
    save_at: Moment,
}

impl MqttSession {
    /// Takes up the session where the lane has saved it. A new session has an empty state.
    pub fn resume(
        mut opened: OpenedMqttSession,
        lease: &SessionRequests,
        receive_maximum: u16,
        cx: &mut EndpointContext<'_>,
    ) -> Result<Self, MqttError> {
        let publisher = mqtt_session_publisher(lease.client_id());
        let saved_writes = saved::take_writes(&mut opened.progress)?;
        let inbound = Inbound::new(publisher, lease.holder(), &opened, saved_writes, cx);
        let Restored { table, readings, in_flight, denied } =
            saved::restore(&opened.subscriptions, opened.progress, receive_maximum, cx)?;
        Ok(Self {
            inbound,
            outbound: Outbound::new(publisher, in_flight),
            table,
            readings,
            change: None,
            is_table_dirty: !denied.is_empty(),
            denied,
            receive_maximum,
            save_at: cx.now() + IDLE_SAVE_INTERVAL,
        })
    }

    /// Whether the broker has confirmed the subscriptions that are not shared, if there are any, so that
    /// the CONNACK may be sent.
    pub fn has_resumed(&self) -> bool {
        !self.readings.awaits_live_confirmation()
    }

    /// Sends what must follow the CONNACK: unfinished PUBRELs, and an event for each denied subscription.
    pub fn handle_connack_sent(&mut self, writer: &mut PacketWriter) {
        self.outbound.start(self.receive_maximum, writer);
        for Denied { topic_filter: filter, reason } in std::mem::take(&mut self.denied) {
            tracing::info!(?filter, "a subscription of an MQTT session is removed: {reason}");
            let event =
                serde_json::json!({ "event": "denied", "filter": filter, "message": reason });
            send_event(&event, &self.table, writer);
        }
    }

    /// Whether a message that the client published has no outcome yet.
    pub fn is_publishing(&self) -> bool {
        !self.inbound.is_idle()
    }

    /// How many of the client's QoS 1 and 2 messages await their PUBACK or PUBREC.
    pub fn unacknowledged_count(&self) -> u32 {
        self.inbound.unacknowledged_count()
    }

    /// About how much memory the client's messages without an outcome take.
    pub fn publishing_bytes(&self) -> usize {
        self.inbound.buffered_bytes()
    }

    /// About how much memory is taken by samples that have come from the broker and wait to be sent.
    pub fn queued_bytes(&self) -> usize {
        self.readings.queued_bytes()
    }

    pub fn subscription_count(&self) -> usize {
        self.table.count()
    }

    /// Describes each subscription and its progress, for an operator.
    pub fn subscription_reports(&self) -> impl Iterator<Item = SubscriptionReport> {
        let cursor = self.readings.live_cursor();
        self.table.iter().map(move |subscription| match &subscription.source {
            Source::Shared { group, .. } => SubscriptionReport::Group(group.clone()),
            Source::Live { after, .. } => {
                let progress = SubscriptionProgress {
                    scope: subscription.scope.clone(),
                    qos: Default::default(),
                    // A subscription that shows stamps may have begun with a replay, before `after`.
                    began: if subscription.shows_stamps { Vec::new() } else { after.clone() },
                    cursor: cursor.clone(),
                };
                SubscriptionReport::Plain(progress.into())
            }
        })
    }

    /// Whether [`handle_packet`](Self::handle_packet) may be called now. While keyed writes wait for a save,
    /// only a PUBLISH is taken: a subscription change would hold that save up, and a DISCONNECT forestall it.
    pub fn takes_packet(&self, is_publish: bool) -> bool {
        self.change.is_none()
            && self.inbound.has_room()
            && (is_publish || !self.inbound.awaits_save())
    }

    /// Notes that the lane has the last save.
    pub fn handle_saved(&mut self) {
        if let Some(ids) = self.inbound.write_ids() {
            ids.handle_saved();
        }
    }

    /// Takes any packet of a connected client but a DISCONNECT. An error ends the connection.
    pub fn handle_packet(
        &mut self,
        packet: Packet,
        writer: &mut PacketWriter,
        cx: &mut EndpointContext<'_>,
    ) -> Result<(), MqttError> {
        debug_assert!(self.change.is_none(), "no packet is read during a subscription change");
        match packet {
            Packet::Publish(publish) => {
                let is_persistent = writer.is_persistent();
                if let Some(event) = self.inbound.handle_publish(&publish, is_persistent, cx)? {
                    send_event(&event, &self.table, writer);
                }
            }
            Packet::PublishRelease(pubrel) => {
                self.inbound.handle_pubrel(pubrel.packet_id, writer)?
            }
            Packet::PublishAck(_) | Packet::PublishReceived(_) | Packet::PublishComplete(_) => {
                self.outbound.handle_ack(&packet, &mut self.readings, writer)?
            }
            Packet::Subscribe(packet) => {
                self.change =
                    Some(SubscriptionChange::subscribe(packet, self.receive_maximum)?.into());
            }
            Packet::Unsubscribe(packet) => {
                let change = SubscriptionChange::unsubscribe(
                    packet,
                    &mut self.table,
                    &mut self.readings,
                    cx,
                )?;
                self.change = Some(change.into());
            }
            Packet::PingRequest => {
                writer.send(Packet::PingResponse, SendWhen::Now);
            }
            _ => {
                let reason = "a connected client does not send that packet";
                return Err(ReasonCode::ProtocolError.because(reason));
            }
        }
        Ok(())
    }

    /// Takes a message from the broker.
    pub fn handle_message(
        &mut self,
        message: ToClient,
        writer: &mut PacketWriter,
        cx: &EndpointContext<'_>,
    ) {
        match message {
            ToClient::Outcome { .. } | ToClient::Resend { .. } => {
                self.inbound.handle_message(&message, cx)
            }
            ToClient::Mismatch(mismatch) if writer.has_room() => {
                send_event(&Event::Mismatch(mismatch), &self.table, writer)
            }
            message => {
                let unconsumed = match &mut self.change {
                    Some(change) => change.intercept(message),
                    None => Some(message),
                };
                if let Some(message) = unconsumed {
                    self.readings.handle_message(message, cx);
                }
            }
        }
    }

    /// Acknowledges the client's messages that have outcomes, and carries on any subscription change. If
    /// `may_deliver`, it also sends the client samples.
    pub fn advance(
        &mut self,
        may_deliver: bool,
        writer: &mut PacketWriter,
        cx: &mut EndpointContext<'_>,
    ) -> Result<(), MqttError> {
        self.inbound.flush(cx);
        self.inbound.send_acks(writer)?;
        if let Some(change) = &mut self.change {
            let is_publishing = !self.inbound.is_idle();
            if change.advance(is_publishing, &mut self.table, &mut self.readings, writer, cx)? {
                self.change = None;
                self.is_table_dirty = true;
            }
        }
        if may_deliver && self.is_consistent() {
            self.outbound.deliver(&self.table, &mut self.readings, writer, cx)?;
        }
        self.inbound.publish_after(self.outbound.highest_sent_stamp());
        Ok(())
    }

    /// Whether the readings agree with the table, which is not so in the middle of a SUBSCRIBE or
    /// UNSUBSCRIBE. While they disagree, nothing may be delivered or saved.
    fn is_consistent(&self) -> bool {
        self.change.as_ref().is_none_or(|change| !change.has_changed_table())
    }

    /// Builds the next save, from all that has changed since the last, except for the keyed writes.
    fn take_update(&mut self, lease: &mut SessionRequests) -> MqttSessionUpdate {
        debug_assert!(self.is_consistent(), "a half-applied subscription change is never saved");
        let is_table_dirty = std::mem::take(&mut self.is_table_dirty);
        MqttSessionUpdate {
            serial: lease.next_serial(),
            released: self.inbound.take_released(),
            subscriptions: is_table_dirty.then(|| saved::encode_subscriptions(&self.table)),
            progress: saved::encode_progress(&self.readings, self.outbound.in_flight()),
        }
    }

    /// Sends the broker the session's publishes and subscription requests, and starts a save if one is
    /// due. Returns when it must next be called.
    pub fn send_requests(
        &mut self,
        lease: &mut SessionRequests,
        writer: &mut PacketWriter,
        cx: &mut EndpointContext<'_>,
    ) -> Moment {
        let publish_deadline = self.inbound.flush(cx);
        let deadline = publish_deadline.min(self.readings.send_requests(&self.table, cx));
        let (needs_save, have_writes_progressed) = match self.inbound.write_ids() {
            Some(ids) => (ids.needs_save(), ids.take_has_progressed()),
            None => (false, false),
        };
        if self.outbound.take_has_progressed() || have_writes_progressed {
            self.save_at = self.save_at.min(cx.now() + SAVE_DELAY);
        }
        if !writer.is_persistent() || !lease.can_start() || !self.is_consistent() {
            return deadline;
        }
        if needs_save || writer.needs_save() || cx.now() >= self.save_at {
            let mut update = self.take_update(lease);
            if let Some(ids) = self.inbound.write_ids() {
                saved::add_writes(&mut update.progress, ids.saved());
                ids.handle_save_started();
            }
            lease.start(MqttSessionOperation::Save(update));
            writer.handle_save_started();
            self.save_at = cx.now() + IDLE_SAVE_INTERVAL;
        }
        deadline.min(self.save_at)
    }

    /// Ends all readings, as the connection closes. Returns the last state to save, or `None` if the lane
    /// should keep the state that it has. That state must go through [`finish`](Self::finish).
    pub fn stop(
        &mut self,
        lease: &mut SessionRequests,
        is_persistent: bool,
        cx: &mut EndpointContext<'_>,
    ) -> Option<MqttSessionUpdate> {
        let must_save = is_persistent && self.is_consistent();
        let last_update = if must_save { Some(self.take_update(lease)) } else { None };
        self.inbound.stop();
        self.readings.stop_all(cx);
        self.change = None;
        last_update
    }

    /// Sends the messages that the client published before it left. Returns when to call again, or `None`
    /// once they all have outcomes.
    pub fn drain(&mut self, cx: &mut EndpointContext<'_>) -> Option<Moment> {
        let retry_at = self.inbound.flush(cx);
        self.is_publishing().then_some(retry_at)
    }

    /// Adds the keyed writes to the session's last save, once they have been drained.
    pub fn finish(&mut self, last_update: &mut MqttSessionUpdate) {
        self.inbound.mark_stored_writes();
        if let Some(ids) = self.inbound.write_ids() {
            saved::add_writes(&mut last_update.progress, ids.saved());
        }
    }
}
