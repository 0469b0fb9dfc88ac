//! The QoS 1 and 2 messages that are in flight to a client, by packet id. `outbound` owns them.
//!
//! A persistent MQTT session saves them with its cursor. So its next connection, on any broker, is sent
//! each message again under the same packet id, or only its PUBREL if the client had sent the PUBREC.

use std::collections::VecDeque;
use std::num::NonZeroU16;

use rmqtt_codec::types::QoS;
use serde::{Deserialize, Serialize};
use tidings_client_core::MemberRole;
use tidings_protocol::{Stamp, Track};

/// The cap on the send quota, even if the client would take more, because each save lists every message.
const MAX_IN_FLIGHT: u16 = 256;

/// Identifies a stored sample to the reading that delivered it, which awaits its acknowledgement.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SampleRef {
    pub reading_id: u64,
    pub stamp: Stamp,
    pub track: Track,
    /// Set if the sample came from a shared group. It is not saved, because the group gives the sample
    /// to another member when the connection ends.
    #[serde(skip)]
    pub member_role: Option<MemberRole>,
}

/// A message whose acknowledgement flow is not complete.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct InFlightMessage {
    pub packet_id: NonZeroU16,
    pub qos: QoS,
    /// `None` once the client has the message, and only the PUBCOMP is to come.
    pub sample: Option<SampleRef>,
    /// Whether the message has been sent on this connection, and so counts against the send quota.
    #[serde(skip)]
    is_sent: bool,
}

impl InFlightMessage {
    /// Whether the message is from an earlier connection, and waits for its sample to be read again.
    fn awaits_resend(&self) -> bool {
        !self.is_sent && self.sample.is_some()
    }
}

/// The in-flight messages of one MQTT session.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct InFlight {
    /// In the order in which they must be sent again. The range of packet ids bounds the queue.
    messages: VecDeque<InFlightMessage>,
    last_packet_id: u16,
    /// How many more messages the client takes (MQTT 5, section 4.9).
    #[serde(skip)]
    send_quota: u16,
    /// How many messages await a resend, which spares a search for each sample once none does.
    #[serde(skip)]
    resend_count: usize,
}

impl InFlight {
    /// Prepares for a new connection. Returns the packet ids whose PUBREL must be sent again.
    pub fn start(&mut self, receive_maximum: u16) -> Vec<NonZeroU16> {
        self.send_quota = receive_maximum.min(MAX_IN_FLIGHT);
        self.resend_count = self.messages.iter().filter(|message| message.sample.is_some()).count();
        let awaiting_pubcomp = self.messages.iter().filter(|message| message.sample.is_none());
        awaiting_pubcomp.map(|message| message.packet_id).collect()
    }

    /// Whether another message may be sent: there is quota left, and a free packet id.
    pub fn has_room(&self) -> bool {
        self.send_quota > 0 && self.messages.len() < usize::from(u16::MAX)
    }

    pub fn has_sample_from(&self, reading_id: u64) -> bool {
        let mut samples = self.messages.iter().filter_map(|message| message.sample);
        samples.any(|sample| sample.reading_id == reading_id)
    }

    /// Finds the message in which an earlier connection was sent `sample`, and counts it as sent on this
    /// one. `None` if the sample is not waiting to be sent again.
    pub fn take_for_resend(&mut self, sample: SampleRef) -> Option<InFlightMessage> {
        if self.resend_count == 0 {
            return None;
        }
        let mut unsent = self.messages.iter_mut().filter(|message| !message.is_sent);
        let message = unsent.find(|message| message.sample == Some(sample))?;
        message.is_sent = true;
        self.resend_count -= 1;
        self.send_quota -= 1;
        Some(*message)
    }

    /// Adds a message under the next free packet id.
    pub fn insert(&mut self, qos: QoS, sample: SampleRef) -> InFlightMessage {
        debug_assert!(self.has_room(), "the send quota is checked before each sample");
        let packet_id = loop {
            self.last_packet_id = self.last_packet_id.wrapping_add(1);
            if let Some(packet_id) = NonZeroU16::new(self.last_packet_id)
                && self.position(packet_id).is_none()
            {
                break packet_id;
            }
        };
        let message = InFlightMessage { packet_id, qos, sample: Some(sample), is_sent: true };
        self.send_quota -= 1;
        self.messages.push_back(message);
        message
    }

    fn position(&self, packet_id: NonZeroU16) -> Option<usize> {
        self.messages.iter().position(|message| message.packet_id == packet_id)
    }

    pub fn get(&self, packet_id: NonZeroU16) -> Option<InFlightMessage> {
        Some(self.messages[self.position(packet_id)?])
    }

    /// Ends a message's flight, and frees its packet id and send quota. With `awaits_pubcomp` only the
    /// sample is forgotten: the packet id and quota stay in use, and the message moves to the back of the
    /// queue.
    pub fn complete(&mut self, packet_id: NonZeroU16, awaits_pubcomp: bool) {
        let Some(index) = self.position(packet_id) else { return };
        let Some(message) = self.messages.remove(index) else { return };
        if message.awaits_resend() {
            self.resend_count -= 1;
        }
        if awaits_pubcomp {
            self.messages.push_back(InFlightMessage { sample: None, ..message });
        } else if message.is_sent {
            self.send_quota += 1;
            debug_assert!(self.send_quota <= MAX_IN_FLIGHT, "only quota that was used comes back");
        }
        if self.messages.is_empty() {
            self.messages.shrink_to_fit();
        }
    }

    /// The messages from earlier connections that wait for their samples to be read again.
    pub fn awaiting_resend(&self) -> Vec<InFlightMessage> {
        if self.resend_count == 0 {
            return Vec::new();
        }
        self.messages.iter().filter(|message| message.awaits_resend()).copied().collect()
    }
}
