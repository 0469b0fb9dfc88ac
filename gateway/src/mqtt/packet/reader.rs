//! Buffers one connection's incoming bytes and cuts them into packets, for the connection.
//!
//! A packet is taken only once the node's memory budget has room for all of it, and the socket is paused
//! while too much input waits that the connection cannot take yet.

use bytes::BytesMut;
use rmqtt_codec::v5::{Connect, Packet};
use tidings_protocol::Limits;
use tidings_protocol::memory::Lease;

use super::codec::{Dialect, PINGREQ, Version, detect_version, packet_length};
use super::error::{MqttError, ReasonCode, require};
use super::writer::PacketWriter;
use crate::SocketAction;
use crate::context::EndpointContext;

/// The packet type of a PUBLISH, in the upper half of its first byte.
const PUBLISH_TYPE: u8 = 3;
/// The QoS bits in the first byte of a PUBLISH.
const QOS_BITS: u8 = 0x06;
/// Room for a will, a user name and a password of the most that MQTT allows.
const MAX_CONNECT_BYTES: usize = 256 << 10;
/// A partly received CONNECT of up to this size does not count against the gateway's limit on the total
/// size of such packets.
const SMALL_CONNECT_BYTES: usize = 2 << 10;
/// A packet of up to this size that is not a PUBLISH never waits for memory.
const MAX_ACK_BYTES: usize = 1 << 10;
/// The socket is paused while this much input waits that the connection cannot take yet.
const PAUSE_AT_BYTES: usize = 64 << 10;

/// The largest packet that a client may send once it is connected.
pub fn max_packet_bytes(limits: &Limits) -> usize {
    limits.payload_bytes + limits.attribute_bytes + limits.topic_bytes + 16
}

/// The result of trying to take a packet.
#[allow(
    clippy::large_enum_variant,
    reason = "it is only returned, and a box would cost each packet"
)]
pub enum NextPacket {
    Ready(Packet),
    /// More bytes must arrive first.
    Incomplete,
    /// The memory budget has no room for the packet, and will wake the connection when it has.
    WaitsForMemory,
}

/// The receiving side of one MQTT connection.
#[derive(Debug)]
pub struct PacketReader {
    input: BytesMut,
    dialect: Dialect,
    /// The memory lease for the input, and for the client's messages that have no outcome yet.
    lease: Lease,
    /// The size of the first packet in the input once the budget has made room for it, and otherwise 0.
    reserved_bytes: usize,
    waits_for_memory: bool,
    is_paused: bool,
}

impl PacketReader {
    pub fn new(lease: Lease) -> Self {
        Self {
            input: BytesMut::new(),
            dialect: Dialect::default(),
            lease,
            reserved_bytes: 0,
            waits_for_memory: false,
            is_paused: false,
        }
    }

    pub fn is_mqtt_3_1(&self) -> bool {
        self.dialect.is_3_1
    }

    pub fn buffered_bytes(&self) -> usize {
        self.input.len()
    }

    /// How many bytes count against the gateway's limit on partly received CONNECT packets: all of the
    /// input, or none while it is small. Meaningful only before the CONNECT has been taken.
    pub fn partial_connect_bytes(&self) -> usize {
        if self.input.len() > SMALL_CONNECT_BYTES { self.input.len() } else { 0 }
    }

    pub fn waits_for_memory(&self) -> bool {
        self.waits_for_memory
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub fn next_is_publish(&self) -> bool {
        self.input.first().is_some_and(|byte| byte >> 4 == PUBLISH_TYPE)
    }

    /// Whether the next packet is a PUBLISH at QoS 1 or 2.
    pub fn next_is_acknowledged_publish(&self) -> bool {
        self.next_is_publish() && self.input[0] & QOS_BITS != 0
    }

    /// Appends bytes from the socket. Their arrival counts as progress, which keeps the memory budget from
    /// evicting the connection.
    pub fn push(&mut self, bytes: BytesMut) {
        self.lease.note_arrival(self.input.len(), self.input.len() + bytes.len());
        self.input.unsplit(bytes);
    }

    /// Takes the CONNECT, or returns `None` until all of it has arrived. Tells `writer` the client's
    /// version as soon as that is known, so that a refusal is sent in the right form. Without
    /// `allows_large`, a partly received CONNECT of over `SMALL_CONNECT_BYTES` is refused.
    pub fn read_connect(
        &mut self,
        allows_large: bool,
        writer: &mut PacketWriter,
    ) -> Result<Option<Box<Connect>>, MqttError> {
        self.dialect.detect(&mut self.input);
        let version = detect_version(&self.input)?;
        if let Some(version) = version {
            writer.set_version(version);
        }
        let Some(length) = packet_length(&self.input)? else { return Ok(None) };
        let is_whole = self.input.len() >= length.total;
        let Some(version) = version else {
            require(!is_whole, ReasonCode::MalformedPacket, "a CONNECT is cut short")?;
            return Ok(None);
        };
        require(
            length.total <= MAX_CONNECT_BYTES,
            ReasonCode::PacketTooLarge,
            "a CONNECT is 256 KiB at most",
        )?;
        if !is_whole {
            require(
                allows_large || self.input.len() <= SMALL_CONNECT_BYTES,
                ReasonCode::ServerBusy,
                "too many clients are connecting",
            )?;
            return Ok(None);
        }
        let Packet::Connect(connect) = version.decode(&mut self.input, length)? else {
            unreachable!("the first byte is that of a CONNECT")
        };
        Ok(Some(connect))
    }

    /// Takes a connected client's next packet, and fails if it is over `max_bytes`. `publishing_bytes` is
    /// the memory taken by the client's earlier messages that have no outcome yet. The memory budget must
    /// have room for those and the packet together.
    pub fn read_packet(
        &mut self,
        version: Version,
        max_bytes: usize,
        publishing_bytes: usize,
    ) -> Result<NextPacket, MqttError> {
        let Some(length) = packet_length(&self.input)? else { return Ok(NextPacket::Incomplete) };
        let total = length.total;
        if total > max_bytes {
            return Err(ReasonCode::PacketTooLarge.because(format!(
                "a packet of {total} bytes is over the limit of {max_bytes} (setting limits.payload-bytes)"
            )));
        }
        if self.reserved_bytes == 0 {
            // Acknowledgements are small and free memory, so they never wait for it.
            let is_exempt = total <= MAX_ACK_BYTES && !self.next_is_publish();
            let needed_bytes = publishing_bytes + total;
            self.waits_for_memory = !is_exempt && !self.lease.request(needed_bytes);
            if self.waits_for_memory {
                return Ok(NextPacket::WaitsForMemory);
            }
            self.reserved_bytes = total;
            if self.input.len() < total {
                self.lease.set_roughly(needed_bytes);
                self.input.reserve(total - self.input.len());
            }
        }
        if self.input.len() < total {
            return Ok(NextPacket::Incomplete);
        }
        self.reserved_bytes = 0;
        self.dialect.clear_dup(&mut self.input[0]);
        let mut packet = version.decode(&mut self.input, length)?;
        if let Packet::Subscribe(subscribe) = &mut packet {
            self.dialect.apply_bridge_options(subscribe);
        }
        Ok(NextPacket::Ready(packet))
    }

    /// Removes the first PINGREQ among the whole packets that wait, and returns whether there was one.
    pub fn take_queued_ping(&mut self) -> bool {
        let mut start = 0;
        while let Ok(Some(length)) = packet_length(&self.input[start..])
            && let Some(packet) = self.input.get(start..start + length.total)
        {
            if packet == [PINGREQ, 0] {
                self.input.copy_within(start + length.total.., start);
                self.input.truncate(self.input.len() - length.total);
                return true;
            }
            start += length.total;
        }
        false
    }

    /// Pauses or resumes the socket. A connection that `needs_input` to finish a packet is never paused.
    /// An empty buffer is freed, so that an idle connection is small.
    pub fn update_backpressure(&mut self, needs_input: bool, cx: &mut EndpointContext<'_>) {
        if self.input.is_empty() {
            self.input = BytesMut::new();
        }
        let must_pause = !needs_input && self.input.len() >= PAUSE_AT_BYTES;
        if self.is_paused != must_pause {
            self.is_paused = must_pause;
            cx.act(SocketAction::Pause(must_pause));
        }
    }

    /// Sets the memory lease to what the input takes or has reserved, plus `publishing_bytes`.
    pub fn update_lease(&mut self, publishing_bytes: usize) {
        self.lease.set_roughly(publishing_bytes + self.input.len().max(self.reserved_bytes));
    }

    /// Drops all input, once the socket has been closed.
    pub fn discard_input(&mut self) {
        self.input = BytesMut::new();
        self.reserved_bytes = 0;
    }
}
