//! What becomes of one message that a client has published, and the PUBACK or PUBREC that says so.

use std::num::NonZeroU16;

use rmqtt_codec::types::QoS;
use rmqtt_codec::v5::{Packet, PublishAck, UserProperties};
use tidings_client_core::{Conflict, Error, Ticket, WriteTicket, Written};
use tidings_protocol::Stamp;

use crate::mqtt::message::STAMP_PROPERTY;
use crate::mqtt::packet::{MqttError, PacketWriter, SendWhen, ack};

/// In an acknowledgement, says that the message's id was known, and that nothing was stored now.
const DUPLICATE_PROPERTY: &str = "tidings-duplicate";
/// In an acknowledgement, the name by which a delayed message can be cancelled.
const SCHEDULE_PROPERTY: &str = "tidings-schedule";

/// How a message's outcome will be known.
#[derive(Debug)]
pub enum MessageTicket {
    Sample(Ticket),
    /// `has_own_id` is false unless the client gave the message an id.
    Write {
        ticket: WriteTicket,
        has_own_id: bool,
    },
    /// The message is a resend, at QoS 2, of one that is stored.
    Repeat,
    /// The gateway has refused the message.
    Refused(MqttError),
}

/// A message's outcome.
#[derive(Debug, Default)]
pub struct Verdict {
    pub failure: Option<MqttError>,
    /// Whether the message may have been stored in spite of the failure.
    pub is_unknown: bool,
    /// The stamp of the stored sample.
    pub stamp: Option<Stamp>,
    /// What the client is told of a keyed write.
    properties: UserProperties,
}

impl MessageTicket {
    /// `None` until the outcome is known.
    pub fn verdict(&self) -> Option<Verdict> {
        Some(match self {
            Self::Sample(ticket) => ticket
                .outcome()?
                .map_or_else(Verdict::failed, |stamp| Verdict { stamp, ..Verdict::default() }),
            Self::Write { ticket, has_own_id } => ticket
                .outcome()?
                .map_or_else(Verdict::failed, |written| Verdict::written(written, *has_own_id)),
            Self::Repeat => Verdict::default(),
            Self::Refused(error) => Verdict { failure: Some(error.clone()), ..Verdict::default() },
        })
    }
}

impl Verdict {
    fn written(Written { stamp, is_duplicate, schedule, .. }: Written, has_own_id: bool) -> Self {
        let mut properties = UserProperties::new();
        if let Some(stamp) = stamp {
            properties.push((STAMP_PROPERTY.into(), stamp.to_string().into()));
        }
        if let Some(name) = schedule {
            properties.push((SCHEDULE_PROPERTY.into(), name.into()));
        }
        if is_duplicate && has_own_id {
            properties.push((DUPLICATE_PROPERTY.into(), "true".into()));
        }
        Self { stamp, properties, ..Self::default() }
    }

    /// For a conflict, the client is also given the stamp that the condition found, or that the id first got.
    fn failed(error: Error) -> Self {
        let found = match &error {
            Error::Conflict(Conflict::Condition { current, .. }) => {
                Some(current.map_or("none".into(), |stamp| stamp.to_string()))
            }
            Error::Conflict(Conflict::Id { first }) => Some(first.to_string()),
            _ => None,
        };
        Self {
            is_unknown: matches!(error, Error::OutcomeUnknown(_)),
            failure: Some(error.into()),
            stamp: None,
            properties: Vec::from_iter(found.map(|text| (STAMP_PROPERTY.into(), text.into()))),
        }
    }

    /// Sends the PUBACK or PUBREC of a message that has this `qos`.
    pub fn send(self, qos: QoS, packet_id: NonZeroU16, when: SendWhen, writer: &mut PacketWriter) {
        let to_packet =
            if qos == QoS::ExactlyOnce { Packet::PublishReceived } else { Packet::PublishAck };
        let mut bare = ack(packet_id);
        let mut reason_string = None;
        if let Some(MqttError { code, reason }) = self.failure {
            bare.reason_code = code.for_packet();
            reason_string = Some(reason.into());
        }
        if writer.wants_details() && (reason_string.is_some() || !self.properties.is_empty()) {
            let detailed =
                PublishAck { reason_string, properties: self.properties, ..bare.clone() };
            // The details are left out if they make the packet too large for the client.
            if writer.send(to_packet(detailed), when) {
                return;
            }
        }
        writer.send(to_packet(bare), when);
    }
}
