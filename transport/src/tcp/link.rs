//! One link over TCP: its socket, its TLS connection, and the chunks that travel in that.
//!
//! No call blocks. The socket is read only once the core has taken every earlier event, so TCP's flow
//! control slows the sender until then. `links` decides when each link has its turn.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, BufRead, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use mio::net::TcpStream;
use tidings_protocol::Transport;
use tidings_protocol::wire::{Identity, LinkId, NO_ANSWER, NetEvent, Stream};

use super::chunk::{Chunk, ChunkReader, ChunkWriter};
use crate::close_reason::{log_refused_handshake, tls_problem};
use crate::proxy_header::ProxyHeader;
use crate::tls::TlsSettings;

/// Why a dial has failed, if the other end took the connection and closed it without a word.
pub const HUNG_UP: &str = "the connection was taken and dropped";

const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(10);
/// A link is closed once it has been silent this long. Heartbeats and pings notice a dead peer long before.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);
const PING_INTERVAL: Duration = Duration::from_secs(5);
/// How long a closed link is still read. A socket that is dropped with unread bytes resets the connection,
/// and the other end may then never get the reason.
const LINGER: Duration = Duration::from_secs(2);
/// The most that one turn reads, and the most that it writes.
const BYTES_PER_TURN: usize = 256 << 10;
/// How much is encrypted at once. Whatever of it the socket does not take cannot be overtaken.
const BYTES_PER_WRITE: usize = 64 << 10;

thread_local! {
    /// The memory for one read, which a thread's links share.
    static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// How far a link has come.
enum Phase {
    /// A load balancer's header is being read.
    Proxied(ProxyHeader),
    /// TCP's or TLS's handshake is under way.
    Handshaking,
    /// The dialler is known, and has yet to say that it has chosen this connection.
    Unchosen(Identity),
    Open,
    /// The reason is being sent, and whatever arrives is discarded.
    Closing,
    Finished,
}

/// One connection, from its first byte until its socket may be dropped.
pub struct Link {
    id: LinkId,
    socket: TcpStream,
    address: SocketAddr,
    tls: rustls::Connection,
    settings: Arc<TlsSettings>,
    phase: Phase,
    is_to_node: bool,
    /// False before the core has heard of the link, and after it has closed the link or heard that it closed.
    is_known_to_core: bool,
    /// Whether the socket may have bytes, or room for them. Each is set by the poller, and cleared here.
    is_readable: bool,
    is_writable: bool,
    /// Whether the other end has shut down, so that even a short read is not the last.
    has_hung_up: bool,
    has_received: bool,
    reader: ChunkReader,
    writer: ChunkWriter,
    /// At most what one turn has read, a `Written` for each stream, and a `Closed`.
    events: VecDeque<NetEvent>,
    /// When the link is given up, unless it moves to another phase or, if it is open, something arrives.
    give_up_at: Instant,
    ping_at: Instant,
}

impl Link {
    /// Wraps a socket that has just been accepted or has begun to connect. An accepted connection that
    /// `is_proxied` must begin with a PROXY header.
    pub fn new(
        id: LinkId,
        (socket, address): (TcpStream, SocketAddr),
        (mut tls, settings): (rustls::Connection, Arc<TlsSettings>),
        is_proxied: bool,
        now: Instant,
    ) -> Self {
        let is_dialled = matches!(id, LinkId::Dialled(_));
        tls.set_buffer_limit(None);
        Self {
            id,
            socket,
            address: (address.ip().to_canonical(), address.port()).into(),
            tls,
            settings,
            phase: if is_proxied {
                Phase::Proxied(ProxyHeader::default())
            } else {
                Phase::Handshaking
            },
            is_to_node: is_dialled,
            is_known_to_core: is_dialled,
            is_readable: false,
            is_writable: false,
            has_hung_up: false,
            has_received: false,
            reader: ChunkReader::default(),
            writer: ChunkWriter::default(),
            events: VecDeque::new(),
            give_up_at: now + if is_dialled { DIAL_TIMEOUT } else { ACCEPT_TIMEOUT },
            ping_at: now + PING_INTERVAL,
        }
    }

    pub fn id(&self) -> LinkId {
        self.id
    }

    fn is_dialled(&self) -> bool {
        matches!(self.id, LinkId::Dialled(_))
    }

    /// Whether the other end is a node, as it is for every link of a client. An accepted link counts as a client's until it is open.
    pub fn is_to_node(&self) -> bool {
        self.is_to_node
    }

    /// Whether the link has neither opened nor begun to close.
    pub fn is_opening(&self) -> bool {
        matches!(self.phase, Phase::Proxied(_) | Phase::Handshaking | Phase::Unchosen(_))
    }

    /// Whether neither the socket nor the core has any further use for the link.
    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Finished) && self.events.is_empty()
    }

    /// Takes the poller's word that the socket is ready.
    pub fn note_ready(&mut self, event: &mio::event::Event) {
        self.has_hung_up |= event.is_read_closed() || event.is_error();
        self.is_readable |= event.is_readable() || self.has_hung_up;
        self.is_writable |= event.is_writable();
    }

    /// Whether a [`turn`](Self::turn) would read or write anything.
    pub fn wants_turn(&self) -> bool {
        !matches!(self.phase, Phase::Finished) && (self.wants_to_read() || self.wants_to_write())
    }

    fn wants_to_read(&self) -> bool {
        self.is_readable && self.events.is_empty()
    }

    fn wants_to_write(&self) -> bool {
        self.is_writable && (self.tls.wants_write() || !self.writer.is_empty())
    }

    /// Writes and reads a bounded amount.
    pub fn turn(&mut self, now: Instant) {
        let outcome = BUFFER.with_borrow_mut(|buffer| {
            // The other end's reason for closing is read first, since a write would only find the reset.
            if self.wants_to_read() {
                self.read(buffer, now)?;
            }
            self.flush(now)
        });
        if let Err(error) = outcome {
            use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
            let was_dropped = matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe);
            let is_unanswered = self.is_dialled() && !self.has_received;
            let reason = match (is_unanswered, was_dropped) {
                (true, true) => format!("{NO_ANSWER} by TCP ({HUNG_UP})"),
                (true, false) => format!("{NO_ANSWER} by TCP ({})", error.kind()),
                (false, true) => "it dropped the connection".to_owned(),
                (false, false) => error.to_string(),
            };
            self.finish(reason);
        }
    }

    /// Encrypts and writes what waits, until the socket is full or the turn is used up.
    fn flush(&mut self, now: Instant) -> io::Result<()> {
        let mut written = 0;
        while self.wants_to_write() && written < BYTES_PER_TURN {
            if !self.tls.wants_write() {
                self.encrypt_waiting()?;
                self.ping_at = now + PING_INTERVAL;
            }
            match self.tls.write_tls(&mut self.socket) {
                Ok(bytes) => written += bytes,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.is_writable = false,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                // What has already arrived may say why, and the next read finds the end.
                Err(_) if self.has_received && !matches!(self.phase, Phase::Closing) => {
                    (self.is_writable, self.is_readable, self.has_hung_up) = (false, true, true);
                }
                Err(error) => return Err(error),
            }
        }
        if matches!(self.phase, Phase::Closing) && written > 0 && !self.tls.wants_write() {
            self.socket.shutdown(Shutdown::Write)?;
        }
        Ok(())
    }

    /// Gives TLS the next chunks of the most urgent streams.
    fn encrypt_waiting(&mut self) -> io::Result<()> {
        let mut plain = Vec::new();
        while plain.len() < BYTES_PER_WRITE && !self.writer.is_empty() {
            if let Some(stream) = self.writer.append_chunk(&mut plain) {
                self.events.push_back(NetEvent::Written { link: self.id, stream });
            }
            if !self.writer.is_empty() {
                plain.reserve(BYTES_PER_WRITE.saturating_sub(plain.len()));
            }
        }
        self.tls.writer().write_all(&plain)
    }

    /// Gives TLS a chunk that belongs to no stream.
    fn send(&mut self, chunk: &Chunk) {
        let mut plain = Vec::new();
        chunk.append_to(&mut plain);
        // The write fails only once TLS itself has, and then its alert is all that can be sent.
        self.tls.writer().write_all(&plain).ok();
    }

    /// Reads from the socket once, and acts on what came.
    fn read(&mut self, buffer: &mut Vec<u8>, now: Instant) -> io::Result<()> {
        buffer.resize(BYTES_PER_TURN, 0);
        let wanted =
            if let Phase::Proxied(header) = &self.phase { header.wanted() } else { BYTES_PER_TURN };
        let bytes = match self.socket.read(&mut buffer[..wanted]) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(count) => &buffer[..count],
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => &[],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(()),
            Err(error) => return Err(error),
        };
        self.is_readable = bytes.len() == wanted || (self.has_hung_up && !bytes.is_empty());
        self.has_received |= !bytes.is_empty();
        match &mut self.phase {
            Phase::Proxied(header) => {
                if let Some(client) = header.push(bytes, self.address).map_err(io::Error::other)? {
                    self.address = client;
                    self.phase = Phase::Handshaking;
                }
            }
            Phase::Closing | Phase::Finished => {}
            _ => {
                if let Err(reason) = self.receive(bytes, now) {
                    self.close(&reason, now);
                }
            }
        }
        Ok(())
    }

    /// Decrypts bytes from the socket, and turns their chunks into events. An error is the reason to close.
    fn receive(&mut self, mut bytes: &[u8], now: Instant) -> Result<(), String> {
        let mut plain = BytesMut::with_capacity(bytes.len());
        while !bytes.is_empty() {
            if self.tls.read_tls(&mut bytes).map_err(|error| error.to_string())? == 0 {
                break;
            }
            self.tls.process_new_packets().map_err(|error| tls_problem(&error))?;
            let mut reader = self.tls.reader();
            while let Ok(decrypted @ [_, ..]) = reader.fill_buf() {
                plain.extend_from_slice(decrypted);
                let count = decrypted.len();
                reader.consume(count);
            }
        }
        if matches!(self.phase, Phase::Handshaking) && !self.tls.is_handshaking() {
            let leaf = self.tls.peer_certificates().and_then(<[_]>::first);
            let identity =
                self.settings.identify(self.is_dialled(), self.tls.alpn_protocol(), leaf)?;
            if self.is_dialled() {
                self.open(identity);
            } else {
                self.phase = Phase::Unchosen(identity);
            }
        }
        let mut plain = plain.freeze();
        while !plain.is_empty() && !matches!(self.phase, Phase::Finished) {
            if let Some(chunk) =
                self.reader.next(&mut plain).map_err(|_| "a chunk is of no known kind")?
            {
                self.handle_chunk(chunk)?;
            }
        }
        if matches!(self.phase, Phase::Open) {
            self.give_up_at = now + IDLE_TIMEOUT;
        }
        Ok(())
    }

    fn handle_chunk(&mut self, chunk: Chunk) -> Result<(), String> {
        match (chunk, &self.phase) {
            (Chunk::Close(reason), _) => self.finish(reason),
            (Chunk::Open, Phase::Unchosen(identity)) => self.open(identity.clone()),
            (Chunk::Ping, _) => {}
            (Chunk::Data(stream, bytes), Phase::Open) => match self.events.back_mut() {
                Some(NetEvent::Received { stream: last, chunks, .. }) if *last == stream => {
                    chunks.push(bytes)
                }
                _ => self.events.push_back(NetEvent::Received {
                    link: self.id,
                    stream,
                    chunks: vec![bytes],
                }),
            },
            _ => return Err("a chunk came out of turn".into()),
        }
        Ok(())
    }

    fn open(&mut self, identity: Identity) {
        self.phase = Phase::Open;
        self.is_to_node = matches!(identity, Identity::Node(_) | Identity::Broker);
        self.is_known_to_core = true;
        let (link, address) = (self.id, self.address);
        self.events.push_back(NetEvent::Opened {
            link,
            identity,
            address,
            transport: Transport::Tcp,
        });
    }

    /// Tells the other end of a dialled link that this connection is the one to use.
    pub fn choose(&mut self) {
        if matches!(self.phase, Phase::Open) {
            self.send(&Chunk::Open);
        }
    }

    /// Begins a write, and returns its [`NetEvent::Written`] if there is room for another at once.
    pub fn write(&mut self, stream: Stream, chunks: Vec<Bytes>) -> Option<NetEvent> {
        let has_room = matches!(self.phase, Phase::Open) && self.writer.push(stream, chunks);
        has_room.then_some(NetEvent::Written { link: self.id, stream })
    }

    /// Closes the link, and gives the reason to the other end and to the core.
    pub fn close(&mut self, reason: &str, now: Instant) {
        if matches!(self.phase, Phase::Closing | Phase::Finished) {
            return;
        }
        if !self.tls.is_handshaking() {
            self.send(&Chunk::Close(reason.to_owned()));
        }
        self.finish(reason.to_owned());
        // The core is done with the link, but the socket stays until the reason or TLS's alert has gone out.
        if self.has_received && self.tls.wants_write() {
            self.phase = Phase::Closing;
            self.give_up_at = now + LINGER;
        }
    }

    /// Closes the link at the core's own request, so that the core gets no further event of it.
    pub fn close_for_core(&mut self, reason: &str, now: Instant) {
        self.is_known_to_core = false;
        self.events.clear();
        self.close(reason, now);
    }

    /// Ends the link without a word to the other end. The core is told why, or else the log is.
    fn finish(&mut self, reason: String) {
        if std::mem::take(&mut self.is_known_to_core) {
            self.events.push_back(NetEvent::Closed { link: self.id, reason });
        } else if self.is_opening() && !self.is_dialled() {
            log_refused_handshake(self.address, &reason);
        }
        self.writer = ChunkWriter::default();
        self.phase = Phase::Finished;
    }

    /// When [`handle_timeout`](Self::handle_timeout) must next be called.
    pub fn deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::Open => Some(self.give_up_at.min(self.ping_at)),
            Phase::Finished => None,
            _ => Some(self.give_up_at),
        }
    }

    /// Gives up a link that is overdue, or sends a ping that is due.
    pub fn handle_timeout(&mut self, now: Instant) {
        let is_open = matches!(self.phase, Phase::Open);
        if is_open && self.is_readable {
            // The link only seems silent, because this end has yet to read it.
            self.give_up_at = now + IDLE_TIMEOUT;
        }
        if now >= self.give_up_at {
            let is_unanswered = self.is_dialled() && !is_open;
            self.finish(if is_unanswered {
                format!("{NO_ANSWER} by TCP")
            } else {
                "timed out".into()
            });
        } else if is_open && now >= self.ping_at {
            self.ping_at = now + PING_INTERVAL;
            if !self.tls.wants_write() {
                self.send(&Chunk::Ping);
            }
        }
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn poll_event(&mut self) -> Option<NetEvent> {
        self.events.pop_front()
    }
}
