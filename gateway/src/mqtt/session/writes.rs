//! The keyed writes that an MQTT client publishes, until they have outcomes. `inbound` calls it.

use tidings_client_core::{Draft, Error, KeyedOptions, WriteOutbox, WriteTicket};
use tidings_protocol::wire::ToClient;
use tidings_protocol::{Flow, Moment, PublisherId, QosRule, Reliability, Stamp};

use super::write_ids::{SavedWrites, WriteIds};
use crate::context::EndpointContext;
use crate::mqtt::packet::{MqttError, ReasonCode};

/// No packet is read while this much of the writes has no outcome.
const OUTBOX_BYTES: usize = 2 << 20;
const LOWER_HALF: u128 = u64::MAX as u128;

/// Whether `publisher` is that of the MQTT session `own`, or of its keyed writes on any connection.
pub fn is_own_publisher(own: PublisherId, publisher: PublisherId) -> bool {
    own.0 & !LOWER_HALF == publisher.0 & !LOWER_HALF
}

/// Exists from a connection's first keyed write. It is then kept, so that each lane remembers one publisher
/// for the connection.
#[derive(Debug)]
pub struct KeyedWrites {
    outbox: WriteOutbox,
    pub ids: WriteIds,
    /// The writes that wait for the ids to be saved. The outbox's buffer bounds them.
    held: Vec<WriteTicket>,
    /// True once the connection has closed with unsaved ids, whose writes have been withdrawn.
    has_stopped: bool,
}

impl KeyedWrites {
    /// `session` is the MQTT session's own publisher, and `saved` what earlier connections have left.
    pub fn new(session: PublisherId, saved: SavedWrites, cx: &mut EndpointContext<'_>) -> Self {
        let id = PublisherId(session.0 & !LOWER_HALF | u128::from(cx.shared.random.u64(..)));
        Self {
            outbox: WriteOutbox::new(id, cx.shared.welcome.lanes, OUTBOX_BYTES),
            ids: WriteIds::restore(saved),
            held: Vec::new(),
            has_stopped: false,
        }
    }

    pub fn has_room(&self) -> bool {
        self.outbox.buffered_bytes() < OUTBOX_BYTES && !self.ids.is_saving()
    }

    /// About how much memory the writes without an outcome take.
    pub fn buffered_bytes(&self) -> usize {
        self.outbox.buffered_bytes()
    }

    /// Whether every write has its outcome.
    pub fn is_idle(&self) -> bool {
        self.outbox.unsettled().is_empty()
    }

    /// The highest stamp that is known to the outbox, which includes those of its writes.
    pub fn highest_stamp(&self) -> Option<Stamp> {
        self.outbox.causal_past()
    }

    /// Checks and queues the write of a sample. A message at QoS 0 is stored as if it were at QoS 1.
    /// `packet_id` is set for a message that must be stored once although it is resent on a later connection.
    pub fn push(
        &mut self,
        mut draft: Draft<'_>,
        mut options: KeyedOptions,
        packet_id: Option<u16>,
        on_override: impl FnMut(&QosRule),
        cx: &mut EndpointContext<'_>,
    ) -> Result<WriteTicket, MqttError> {
        if !draft.flow.is_stored() {
            let flow = Flow::new(Reliability::AtLeastOnce, None, draft.flow.priority);
            draft.flow = flow.map_err(Error::from)?;
        }
        if let Some(packet_id) = packet_id
            && options.id.is_none()
        {
            options.id = Some(self.ids.id_for(packet_id, &mut cx.shared.random));
        }
        let refusal = |error| match error {
            Error::Failed(_) => ReasonCode::ServerUnavailable.because(error),
            _ => error.into(),
        };
        let write = cx.make_write(&options, &draft).map_err(refusal)?;
        let write = cx.apply_rules_and_check_write(&write, on_override).map_err(refusal)?;
        cx.charge_rate_limit(1);
        let pushed = self.outbox.push(&write, cx.limits(), &cx.grant, cx.now(), cx.now());
        let ticket = pushed.expect("no packet is read while the outbox is full")?;
        if !self.ids.are_saved() {
            self.held.push(ticket.clone());
        }
        Ok(ticket)
    }

    pub fn handle_message(&mut self, message: &ToClient, cx: &EndpointContext<'_>) {
        cx.pass_to_writes(&mut self.outbox, message);
    }

    /// Sends the writes, stamped later than `causal_past`, unless they wait for a save. Returns when to flush
    /// again.
    pub fn flush(&mut self, causal_past: Option<Stamp>, cx: &mut EndpointContext<'_>) -> Moment {
        if !self.ids.are_saved() && !self.has_stopped {
            return Moment::NEVER;
        }
        self.held = Vec::new();
        self.outbox.observe(causal_past);
        cx.flush_writes(&mut self.outbox);
        self.outbox.deadline()
    }

    /// Withdraws the writes that wait for a save, as the connection closes. Like the packets that are still
    /// unread then, they have not been acknowledged.
    pub fn stop(&mut self) {
        self.has_stopped = true;
        if !self.ids.are_saved() {
            for ticket in self.held.drain(..) {
                let is_withdrawn = self.outbox.withdraw(&ticket);
                debug_assert!(is_withdrawn, "a write that is held has not been sent");
            }
        }
    }
}
