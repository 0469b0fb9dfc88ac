//! One UDP socket, and the QUIC endpoint that sorts its packets by connection.
//!
//! No call blocks. If the socket is full, one write is kept and tried again, and until it succeeds no
//! connection on the socket sends anything.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, IoSliceMut};
use std::net::{IpAddr, SocketAddr};
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::BytesMut;
use quinn_proto::{
    ConnectError, Connection, ConnectionHandle, DatagramEvent, EcnCodepoint, Endpoint, Incoming,
    ServerConfig, Transmit,
};
use quinn_udp::{RecvMeta, UdpSocketState};

use tidings_protocol::wire::LinkId;
use tokio::io::Interest;
use tokio::net::UdpSocket;

use super::config;
use crate::close_reason::{log_refused_handshake, quic_problem};
use crate::tls::TlsSettings;

/// Smaller buffers drop packets under load. The kernel may grant less.
const SOCKET_BUFFER_BYTES: usize = 4 << 20;
/// The most that the kernel joins into one read buffer, and how many such buffers one system call fills.
const READ_BUFFER_BYTES: usize = 64 << 10;
const READ_BUFFERS: usize = 16;
/// With packets of the largest size, this many just fit one write.
const MAX_PACKETS_PER_WRITE: usize = 10;
/// How often one connection may write to the socket before others have their turn.
const MAX_WRITES_PER_TURN: usize = 20;

thread_local! {
    /// The read buffers, which a thread's sockets share so that a client needs no such memory of its own.
    static READ_MEMORY: RefCell<Vec<u8>> = RefCell::new(vec![0; READ_BUFFERS * READ_BUFFER_BYTES]);
}

/// A connection whose handshake has begun, with the endpoint's handle for it.
pub type NewConnection = (ConnectionHandle, Connection);

/// What one call of [`QuicSocket::receive`] read.
pub struct Received {
    pub bytes: usize,
    /// Whether every read buffer was used, so that more packets may be waiting.
    pub may_have_more: bool,
}

/// A bound socket with its QUIC endpoint.
pub struct QuicSocket {
    socket: UdpSocket,
    state: UdpSocketState,
    /// The address that the socket was asked to bind, which may be the unspecified one.
    bound_ip: IpAddr,
    endpoint: Endpoint,
    /// `None` for a socket that accepts no connections.
    listening: Option<ServerConfig>,
    links: BTreeMap<ConnectionHandle, LinkId>,
    /// The packets that are to be sent next.
    send_buffer: Vec<u8>,
    /// The write of `send_buffer` for which the socket had no room.
    blocked_write: Option<Transmit>,
}

impl QuicSocket {
    /// Binds a socket, which accepts connections only if it is given a `listener`'s settings and secret.
    pub fn bind(address: SocketAddr, listener: Option<(&TlsSettings, &[u8])>) -> io::Result<Self> {
        let (tls, secret) = listener.unzip();
        let listening = tls.map(config::for_listening);
        let socket = std::net::UdpSocket::bind(address)?;
        let state = UdpSocketState::new((&socket).into())?;
        state.set_recv_buffer_size((&socket).into(), SOCKET_BUFFER_BYTES)?;
        state.set_send_buffer_size((&socket).into(), SOCKET_BUFFER_BYTES)?;
        Ok(Self {
            endpoint: config::endpoint(listening.as_ref().zip(secret), !state.may_fragment()),
            listening,
            socket: UdpSocket::from_std(socket)?,
            state,
            bound_ip: address.ip(),
            links: BTreeMap::new(),
            send_buffer: Vec::new(),
            blocked_write: None,
        })
    }

    /// The address that the socket was asked to bind, which may be the unspecified one.
    pub fn bound_ip(&self) -> IpAddr {
        self.bound_ip
    }

    /// The link that a connection on this socket belongs to, until the connection has ended.
    pub fn link_of(&self, handle: ConnectionHandle) -> Option<LinkId> {
        self.links.get(&handle).copied()
    }

    /// Begins a handshake with the node at `address`, asking for `server_name`, for the given link.
    pub fn connect(
        &mut self,
        link: LinkId,
        (address, server_name): (SocketAddr, &str),
        tls: &TlsSettings,
        now: Instant,
    ) -> Result<NewConnection, ConnectError> {
        let remote = match (self.bound_ip, address.ip()) {
            (IpAddr::V6(_), IpAddr::V4(ip)) => (ip.to_ipv6_mapped(), address.port()).into(),
            _ => address,
        };
        let (handle, connection) =
            self.endpoint.connect(now, config::for_dialling(tls, address), remote, server_name)?;
        self.links.insert(handle, link);
        Ok((handle, connection))
    }

    /// Answers an attempt to connect, for the given link. Gives `None` if the handshake fails at once.
    pub fn accept(
        &mut self,
        link: LinkId,
        incoming: Incoming,
        tls: &TlsSettings,
        now: Instant,
    ) -> Option<NewConnection> {
        let from = incoming.remote_address();
        let mut response = Vec::new();
        let config = config::for_accepting(self.listening.as_ref()?, tls, from);
        match self.endpoint.accept(incoming, now, &mut response, Some(config)) {
            Ok((handle, connection)) => {
                self.links.insert(handle, link);
                Some((handle, connection))
            }
            Err(error) => {
                log_refused_handshake(from, &quic_problem(&error.cause));
                if let Some(transmit) = error.response {
                    self.try_send(&transmit, &response);
                }
                None
            }
        }
    }

    /// Answers an attempt to connect with a Retry packet, so that its sender must first prove its address.
    pub fn send_retry(&mut self, incoming: Incoming) {
        let mut packet = Vec::new();
        match self.endpoint.retry(incoming, &mut packet) {
            Ok(transmit) => _ = self.try_send(&transmit, &packet),
            Err(error) => self.ignore(error.into_incoming()),
        }
    }

    /// Drops an attempt to connect, without a response.
    pub fn ignore(&mut self, incoming: Incoming) {
        self.endpoint.ignore(incoming);
    }

    /// Whether a write is waiting for room in the socket.
    pub fn is_blocked(&self) -> bool {
        self.blocked_write.is_some()
    }

    /// Has the task woken when the socket next becomes readable, or writable if it is blocked. The socket
    /// is then used without asking tokio, which would learn nothing new while the core is too busy to yield.
    pub fn register_waker(&self, context: &mut Context<'_>) {
        while matches!(self.socket.poll_recv_ready(context), Poll::Ready(Ok(()))) {
            self.clear_readiness(Interest::READABLE);
        }
        while self.is_blocked()
            && matches!(self.socket.poll_send_ready(context), Poll::Ready(Ok(())))
        {
            self.clear_readiness(Interest::WRITABLE);
        }
    }

    /// Makes tokio forget that the socket was ready, since it keeps a waker only for a socket that is not.
    fn clear_readiness(&self, interest: Interest) {
        let would_block = || io::Result::<()>::Err(io::ErrorKind::WouldBlock.into());
        _ = self.socket.try_io(interest, would_block);
    }

    /// Gives a connection one turn at sending its packets. Returns whether it may have more to send.
    pub fn send_for(
        &mut self,
        handle: ConnectionHandle,
        connection: &mut Connection,
        now: Instant,
    ) -> bool {
        while let Some(event) = connection.poll_endpoint_events() {
            if event.is_drained() {
                self.links.remove(&handle);
            }
            if let Some(response) = self.endpoint.handle_event(handle, event) {
                connection.handle_event(response);
            }
        }
        for _ in 0..MAX_WRITES_PER_TURN {
            if self.is_blocked() {
                break;
            }
            let max_packets = self.state.max_gso_segments().min(MAX_PACKETS_PER_WRITE);
            match connection.poll_transmit(now, max_packets, &mut self.send_buffer) {
                Some(transmit) => self.send_buffered(transmit),
                None => return false,
            }
        }
        true
    }

    /// Sends what is in `send_buffer`, or else keeps it as the blocked write.
    fn send_buffered(&mut self, transmit: Transmit) {
        if self.try_send(&transmit, &self.send_buffer) {
            self.send_buffer.clear();
        } else {
            self.blocked_write = Some(transmit);
        }
    }

    /// Tries again to send the write for which the socket had no room, if there is one.
    pub fn retry_blocked_write(&mut self) {
        if let Some(transmit) = self.blocked_write.take() {
            self.send_buffered(transmit);
        }
    }

    /// Sends packets without waiting. Returns false only if the socket has no room. Any other failure is a
    /// lost packet, which QUIC repairs.
    fn try_send(&self, transmit: &Transmit, bytes: &[u8]) -> bool {
        let Transmit { destination, ecn, size, segment_size, src_ip } = *transmit;
        let ecn = ecn.and_then(|ecn| quinn_udp::EcnCodepoint::from_bits(ecn as u8));
        let contents = &bytes[..size];
        let transmit = quinn_udp::Transmit { destination, ecn, contents, segment_size, src_ip };
        self.state.send((&self.socket).into(), &transmit).is_ok()
    }

    /// Reads from the socket once, and adds to `events` what the packets mean for connections.
    pub fn receive(&mut self, now: Instant, events: &mut Vec<DatagramEvent>) -> Received {
        READ_MEMORY.with_borrow_mut(|memory| {
            let mut chunks = memory.chunks_mut(READ_BUFFER_BYTES);
            let mut buffers: [_; READ_BUFFERS] = std::array::from_fn(|_| {
                IoSliceMut::new(chunks.next().expect("the memory holds every buffer"))
            });
            let mut metas = [RecvMeta::default(); READ_BUFFERS];
            let count =
                self.state.recv((&self.socket).into(), &mut buffers, &mut metas).unwrap_or(0);
            let mut bytes = 0;
            for (meta, buffer) in metas.iter().zip(&buffers).take(count) {
                self.handle_datagrams(meta, &buffer[..meta.len], now, events);
                bytes += meta.len;
            }
            Received { bytes, may_have_more: count == READ_BUFFERS }
        })
    }

    /// Gives the endpoint each of the datagrams that the kernel has joined into one read buffer.
    fn handle_datagrams(
        &mut self,
        meta: &RecvMeta,
        joined: &[u8],
        now: Instant,
        events: &mut Vec<DatagramEvent>,
    ) {
        let ecn = meta.ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8));
        let mut rest = BytesMut::from(joined);
        while !rest.is_empty() {
            let datagram = rest.split_to(meta.stride.min(rest.len()));
            let mut response = Vec::new();
            match self.endpoint.handle(now, meta.addr, meta.dst_ip, ecn, datagram, &mut response) {
                // A stateless response may be lost, since the peer's next packet brings about another.
                Some(DatagramEvent::Response(transmit)) => _ = self.try_send(&transmit, &response),
                Some(event) => events.push(event),
                None => {}
            }
        }
    }
}
