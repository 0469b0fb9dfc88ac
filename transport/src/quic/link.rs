//! One link: a QUIC connection with a unidirectional QUIC stream for each [`Stream`] in each direction.
//!
//! The link turns QUIC's events into the core's. A stream is read only when the core asks for an event,
//! so QUIC's flow control slows the sender until then. `link_table` decides when each link has its turn.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use quinn_proto::crypto::rustls::HandshakeData;
use quinn_proto::{
    Connection, ConnectionEvent, ConnectionHandle, Dir, Event, ReadError, StreamEvent, StreamId,
    WriteError,
};
use rustls::pki_types::CertificateDer;
use tidings_protocol::Transport;
use tidings_protocol::wire::{Identity, LinkId, NO_ANSWER, NetEvent, Stream};

use super::socket::{NewConnection, QuicSocket};
use crate::close_reason::{log_refused_handshake, quic_problem};
use crate::tls::TlsSettings;

/// The most packets' worth of data in one event.
const MAX_CHUNKS_PER_EVENT: usize = 32;

/// A QUIC stream that the other end has opened.
struct IncomingStream {
    id: StreamId,
    /// `None` until the stream's first byte, which holds its number, has been read.
    stream: Option<Stream>,
}

/// A QUIC stream that this end has opened, to carry one of the protocol's streams.
struct OutgoingStream {
    id: StreamId,
    stream: Stream,
    /// The part of the write in progress that QUIC's buffer has yet to take.
    unwritten: Vec<Bytes>,
}

/// A stream has ended, was reset, or has an unknown number. No correct peer does any of these.
struct BrokenStream;

/// One connection, from the start of its handshake until QUIC has finished closing it.
pub struct Link {
    id: LinkId,
    handle: ConnectionHandle,
    connection: Connection,
    is_to_node: bool,
    /// The settings under which the handshake began. `None` once it has succeeded.
    handshake_config: Option<Arc<TlsSettings>>,
    /// When a dialled link gives up on its handshake.
    dial_deadline: Option<Instant>,
    /// False before the core has heard of the link, and after it has closed the link or heard that it closed.
    is_known_to_core: bool,
    incoming: Vec<IncomingStream>,
    outgoing: Vec<OutgoingStream>,
    /// The core gets `events` first, then the data of `readable` streams, and last the `close_reason`.
    events: VecDeque<NetEvent>,
    readable: VecDeque<StreamId>,
    close_reason: Option<String>,
}

impl Link {
    /// Wraps a connection whose handshake has begun. `dial_deadline` is when a dialled link gives up, and
    /// is `None` for an accepted link.
    pub fn new(
        id: LinkId,
        (handle, connection): NewConnection,
        config: Arc<TlsSettings>,
        dial_deadline: Option<Instant>,
    ) -> Self {
        let is_dialled = dial_deadline.is_some();
        Self {
            id,
            handle,
            connection,
            is_to_node: is_dialled,
            handshake_config: Some(config),

            dial_deadline,
            is_known_to_core: is_dialled,
            incoming: Vec::new(),
            outgoing: Vec::new(),
            events: VecDeque::new(),
            readable: VecDeque::new(),
            close_reason: None,
        }
    }

    /// Whether the other end is a node. An accepted link counts as a client's until its handshake is done.
    pub fn is_to_node(&self) -> bool {
        self.is_to_node
    }

    pub fn is_handshaking(&self) -> bool {
        self.connection.is_handshaking()
    }

    /// Whether neither QUIC nor the core has any further use for the link.
    pub fn is_finished(&self) -> bool {
        self.connection.is_drained() && !self.is_known_to_core
    }

    /// Closes the link, and gives the reason to the other end and to the core.
    pub fn close(&mut self, reason: &str, now: Instant) {
        self.connection.close(now, 0u8.into(), Bytes::copy_from_slice(reason.as_bytes()));
        self.dial_deadline = None;
        self.readable.clear();
        self.close_reason.get_or_insert_with(|| reason.to_owned());
    }

    /// Closes the link at the core's own request, so that the core gets no further event of it.
    pub fn close_for_core(&mut self, reason: &str, now: Instant) {
        self.close(reason, now);
        self.is_known_to_core = false;
    }

    /// When [`handle_timeout`](Self::handle_timeout) must next be called.
    pub fn deadline(&mut self) -> Option<Instant> {
        self.connection.poll_timeout().into_iter().chain(self.dial_deadline).min()
    }

    /// Runs QUIC's timers, and closes a dialled link whose handshake has taken too long.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.connection.handle_timeout(now);
        if self.dial_deadline.is_some_and(|deadline| deadline <= now) {
            self.close(&format!("{NO_ANSWER} by UDP"), now);
        }
        self.handle_quic_events(now);
    }

    /// Takes a packet that the socket's endpoint has found to be this connection's.
    pub fn handle_packet(&mut self, packet: ConnectionEvent, now: Instant) {
        self.connection.handle_event(packet);
        self.handle_quic_events(now);
    }

    /// Takes one turn at sending packets. Returns whether there may be more to send.
    pub fn send_packets(&mut self, socket: &mut QuicSocket, now: Instant) -> bool {
        socket.send_for(self.handle, &mut self.connection, now)
    }

    /// Acts on whatever has happened to the connection since it was made, or last given a packet or the time.
    pub fn handle_quic_events(&mut self, now: Instant) {
        while let Some(event) = self.connection.poll() {
            match event {
                Event::Connected => self.finish_handshake(now),
                Event::ConnectionLost { reason } => {
                    self.close_reason.get_or_insert_with(|| quic_problem(&reason));
                    self.dial_deadline = None;
                }
                Event::Stream(StreamEvent::Opened { dir }) => {
                    while let Some(id) = self.connection.streams().accept(dir) {
                        self.incoming.push(IncomingStream { id, stream: None });
                        self.readable.push_back(id);
                    }
                }
                Event::Stream(StreamEvent::Readable { id }) if !self.readable.contains(&id) => {
                    self.readable.push_back(id);
                }
                Event::Stream(StreamEvent::Writable { id }) => {
                    let is_waiting =
                        |out: &OutgoingStream| out.id == id && !out.unwritten.is_empty();
                    if let Some(position) = self.outgoing.iter().position(is_waiting)
                        && let Some(written) = self.continue_write(position, now)
                    {
                        self.events.push_back(written);
                    }
                }
                Event::Stream(StreamEvent::Stopped { .. }) => {
                    self.close("a stream was stopped", now);
                }
                _ => {}
            }
        }
    }

    /// Tells the core that the link is open, or closes it if the other end is not acceptable.
    fn finish_handshake(&mut self, now: Instant) {
        let Some(config) = self.handshake_config.clone() else { return };
        if self.close_reason.is_some() {
            return;
        }
        match self.identify_peer(&config) {
            Ok(identity) => {
                self.handshake_config = None;
                self.is_to_node = matches!(identity, Identity::Node(_) | Identity::Broker);
                self.is_known_to_core = true;
                self.dial_deadline = None;
                let remote = self.connection.remote_address();
                let address = (remote.ip().to_canonical(), remote.port()).into();
                let transport = Transport::Udp;
                self.events.push_back(NetEvent::Opened {
                    link: self.id,
                    identity,
                    address,
                    transport,
                });
            }
            Err(reason) => self.close(&reason, now),
        }
    }

    /// Who the other end is, by the certificate that TLS has verified. The error is the reason to refuse it.
    fn identify_peer(&self, config: &TlsSettings) -> Result<Identity, String> {
        let session = self.connection.crypto_session();
        let agreed =
            session.handshake_data().and_then(|data| data.downcast::<HandshakeData>().ok());
        let protocol = agreed.and_then(|data| data.protocol);
        let chain =
            session.peer_identity().and_then(|peer| peer.downcast::<Vec<CertificateDer>>().ok());
        let leaf = chain.as_ref().and_then(|chain| chain.first());
        config.identify(self.connection.side().is_client(), protocol.as_deref(), leaf)
    }

    /// Begins a write, of which the core has one at a time on each stream. Returns its [`NetEvent::Written`]
    /// if QUIC's buffer takes it all at once. Otherwise that event comes later.
    pub fn write(
        &mut self,
        stream: Stream,
        mut chunks: Vec<Bytes>,
        now: Instant,
    ) -> Option<NetEvent> {
        if self.close_reason.is_some() {
            return None;
        }
        let position = match self.outgoing.iter().position(|out| out.stream == stream) {
            Some(position) => position,
            None => {
                let Some(id) = self.connection.streams().open(Dir::Uni) else {
                    self.close("too few streams are allowed", now);
                    return None;
                };
                self.connection.send_stream(id).set_priority(stream.number().into()).ok();
                // A stream begins with its number.
                chunks.insert(0, vec![stream.number()].into());
                self.outgoing.push(OutgoingStream { id, stream, unwritten: Vec::new() });
                self.outgoing.len() - 1
            }
        };
        self.outgoing[position].unwritten = chunks;
        self.continue_write(position, now)
    }

    /// Gives QUIC as much of a stream's write as it takes. Returns [`NetEvent::Written`] once that is all.
    fn continue_write(&mut self, position: usize, now: Instant) -> Option<NetEvent> {
        let OutgoingStream { id, stream, unwritten } = &mut self.outgoing[position];
        while !unwritten.is_empty() {
            match self.connection.send_stream(*id).write_chunks(unwritten) {
                Ok(written) => drop(unwritten.drain(..written.chunks)),
                Err(WriteError::Blocked) => return None,
                Err(_) => {
                    self.close("a stream was stopped", now);
                    return None;
                }
            }
        }
        Some(NetEvent::Written { link: self.id, stream: *stream })
    }

    /// Whether [`poll_event`](Self::poll_event) may have something for the core.
    pub fn has_events(&self) -> bool {
        self.is_known_to_core
            && (!self.events.is_empty() || !self.readable.is_empty() || self.close_reason.is_some())
    }

    /// The next event for the core, for which a stream is read if need be.
    pub fn poll_event(&mut self, now: Instant) -> Option<NetEvent> {
        while self.has_events() {
            if let Some(event) = self.events.pop_front() {
                return Some(event);
            }
            let Some(id) = self.readable.pop_front() else {
                self.is_known_to_core = false;
                return Some(NetEvent::Closed {
                    link: self.id,
                    reason: self.close_reason.clone()?,
                });
            };
            match self.read(id) {
                Ok(Some(received)) => return Some(received),
                Ok(None) => {}
                // Bytes may be missing from that stream, so nothing after them can be trusted.
                Err(BrokenStream) => self.close("a stream ended or is of no known kind", now),
            }
        }
        None
    }

    /// Reads from a stream, and returns a [`NetEvent::Received`] if it had any data.
    fn read(&mut self, id: StreamId) -> Result<Option<NetEvent>, BrokenStream> {
        let incoming =
            self.incoming.iter_mut().find(|incoming| incoming.id == id).ok_or(BrokenStream)?;
        let mut quic_stream = self.connection.recv_stream(id);
        let mut reader = quic_stream.read(true).map_err(|_| BrokenStream)?;
        let mut chunks = Vec::new();
        while chunks.len() < MAX_CHUNKS_PER_EVENT {
            let needs_number = incoming.stream.is_none();
            match reader.next(if needs_number { 1 } else { usize::MAX }) {
                Ok(Some(chunk)) if needs_number => {
                    let stream =
                        chunk.bytes.first().and_then(|&number| Stream::from_number(number));
                    incoming.stream = Some(stream.ok_or(BrokenStream)?);
                }
                Ok(Some(chunk)) => chunks.push(chunk.bytes),
                Err(ReadError::Blocked) => break,
                Ok(None) | Err(ReadError::Reset(_)) => return Err(BrokenStream),
            }
        }
        drop(reader);
        if chunks.len() == MAX_CHUNKS_PER_EVENT {
            self.readable.push_back(id);
        }
        match incoming.stream {
            Some(stream) if !chunks.is_empty() => {
                Ok(Some(NetEvent::Received { link: self.id, stream, chunks }))
            }
            _ => Ok(None),
        }
    }
}

/// Logs why an accepted link failed its handshake, since the core never hears of such a link.
impl Drop for Link {
    fn drop(&mut self) {
        if self.handshake_config.is_some()
            && self.connection.side().is_server()
            && let Some(reason) = &self.close_reason
        {
            log_refused_handshake(self.connection.remote_address(), reason);
        }
    }
}
