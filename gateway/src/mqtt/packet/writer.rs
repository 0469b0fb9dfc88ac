//! Encodes and orders one connection's outgoing packets, within the limits of the client's CONNECT.
//!
//! Some packets promise state that must first be saved in the MQTT session's home lane. Such a packet
//! waits for that save, and every packet that is sent in order after it waits behind it.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use bytes::BytesMut;
use bytestring::ByteString;
use rmqtt_codec::types::Publish;
use rmqtt_codec::v5::{Connect, Packet};
use tidings_protocol::planted::Bug;

use super::codec::Version;
use crate::context::EndpointContext;
use crate::output::OutputBuffer;

/// The most topic aliases in each direction. Outgoing aliases go to the first topics that are sent.
pub const TOPIC_ALIAS_MAXIMUM: u16 = 64;

/// When a packet may leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendWhen {
    /// Ahead of any packet that waits for a save.
    Now,
    /// After all earlier packets.
    InOrder,
    /// After all earlier packets, and once the MQTT session's present state has been saved.
    AfterSave,
}

/// The sending side of one MQTT connection.
#[derive(Debug)]
pub struct PacketWriter {
    version: Version,
    output: OutputBuffer,
    /// Encoded packets that wait for the save that is under way.
    after_current_save: BytesMut,
    /// Encoded packets that wait for a save that has not begun.
    after_next_save: BytesMut,
    /// Whether the MQTT session outlasts the connection. Otherwise it is never saved.
    is_persistent: bool,
    /// The client's Maximum Packet Size.
    max_packet_bytes: usize,
    /// The client's Request Problem Information: whether it wants Reason Strings (MQTT-3.1.2-29).
    wants_reason_strings: bool,
    max_aliases: u16,
    aliases: BTreeMap<Box<str>, NonZeroU16>,
}

impl PacketWriter {
    /// A writer that speaks MQTT 3.1.1 until the client has named its version.
    pub fn new() -> Self {
        Self {
            version: Version::V3,
            output: OutputBuffer::default(),
            after_current_save: BytesMut::new(),
            after_next_save: BytesMut::new(),
            is_persistent: false,
            max_packet_bytes: usize::MAX,
            wants_reason_strings: true,
            max_aliases: 0,
            aliases: BTreeMap::new(),
        }
    }

    pub fn version(&self) -> Version {
        self.version
    }

    pub fn set_version(&mut self, version: Version) {
        self.version = version;
    }

    /// Whether an acknowledgement may have a Reason String and user properties.
    pub fn wants_details(&self) -> bool {
        self.version == Version::V5 && self.wants_reason_strings
    }

    /// Whether the MQTT session is saved, and so whether [`SendWhen::AfterSave`] waits.
    pub fn is_persistent(&self) -> bool {
        self.is_persistent
    }

    pub fn set_persistent(&mut self, is_persistent: bool) {
        self.is_persistent = is_persistent;
    }

    /// Adopts the CONNECT's Maximum Packet Size, Request Problem Information and Topic Alias Maximum.
    pub fn apply_client_limits(&mut self, connect: &Connect) {
        self.max_packet_bytes =
            connect.max_packet_size.map_or(usize::MAX, |max| max.get() as usize);
        self.wants_reason_strings = connect.request_problem_info;
        self.max_aliases = connect.topic_alias_max.min(TOPIC_ALIAS_MAXIMUM);
    }

    /// The size of all packets that the driver has not yet reported as written, including those that wait
    /// for a save.
    pub fn bytes(&self) -> usize {
        self.output.bytes() + self.held_bytes()
    }

    /// Whether the client may be sent another sample.
    pub fn has_room(&self) -> bool {
        self.output.has_room(self.held_bytes())
    }

    /// The size of the packets that wait for a save.
    fn held_bytes(&self) -> usize {
        self.after_current_save.len() + self.after_next_save.len()
    }

    /// Whether a packet waits for a save that has not begun.
    pub fn needs_save(&self) -> bool {
        !self.after_next_save.is_empty()
    }

    /// Notes that a save of the MQTT session has begun. The packets that wait now are released when it
    /// ends, while a later `AfterSave` packet needs another save.
    pub fn handle_save_started(&mut self) {
        debug_assert!(self.after_current_save.is_empty(), "one save is under way at a time");
        self.after_current_save = std::mem::take(&mut self.after_next_save);
    }

    /// Releases the packets that waited for the save.
    pub fn handle_saved(&mut self) {
        self.output.buffer().unsplit(std::mem::take(&mut self.after_current_save));
    }

    pub fn handle_written(&mut self, bytes: usize) {
        self.output.handle_written(bytes);
    }

    /// Gives the driver every packet that does not wait for a save.
    pub fn flush(&mut self, cx: &mut EndpointContext<'_>) {
        self.output.flush(cx);
    }

    /// Drops the packets that wait for a save, as the connection ends. The client will ask for them again.
    pub fn discard_held_packets(&mut self) {
        self.after_current_save = BytesMut::new();
        self.after_next_save = BytesMut::new();
    }

    /// Queues a packet. Returns false, and sends nothing, if the packet is too large for the client.
    pub fn send(&mut self, packet: impl Into<Packet>, when: SendWhen) -> bool {
        let must_save =
            when == SendWhen::AfterSave && self.is_persistent && !Bug::SendBeforeSave.is_planted();
        let buffer = if when == SendWhen::Now {
            self.output.buffer()
        } else if must_save || !self.after_next_save.is_empty() {
            &mut self.after_next_save
        } else if !self.after_current_save.is_empty() {
            &mut self.after_current_save
        } else {
            self.output.buffer()
        };
        let start = buffer.len();
        let fits = self.version.encode(packet.into(), buffer)
            && buffer.len() - start <= self.max_packet_bytes;
        if !fits {
            buffer.truncate(start);
        }
        fits
    }

    /// Sends the packet that `build` makes from a Reason String. The reason is left out if the client
    /// wants none, or if it would make the packet too large.
    pub fn send_with_reason(
        &mut self,
        reason: Option<&str>,
        when: SendWhen,
        build: impl Fn(Option<ByteString>) -> Packet,
    ) {
        let without_reason = build(None);
        let may_have_reason = self.wants_reason_strings
            || matches!(without_reason, Packet::ConnectAck(_) | Packet::Disconnect(_));
        if let Some(reason) = reason
            && may_have_reason
            && self.send(build(Some(reason.into())), when)
        {
            return;
        }
        self.send(without_reason, when);
    }

    /// As [`send`](Self::send), but uses or assigns a topic alias where it can.
    pub fn send_publish(&mut self, publish: Publish, when: SendWhen) -> bool {
        let known_alias = self.aliases.get(&*publish.topic).copied();
        let free_alias = NonZeroU16::new(self.aliases.len() as u16 + 1)
            .filter(|alias| alias.get() <= self.max_aliases);
        let Some(alias) = known_alias.or(free_alias) else { return self.send(publish, when) };
        let mut aliased = publish.clone();
        aliased.properties.get_or_insert_default().topic_alias = Some(alias);
        if known_alias.is_some() {
            aliased.topic = ByteString::new();
        }
        if !self.send(aliased, when) {
            // The alias property may be what made the packet too large.
            return self.send(publish, when);
        }
        if known_alias.is_none() {
            self.aliases.insert(publish.topic[..].into(), alias);
        }
        true
    }
}
