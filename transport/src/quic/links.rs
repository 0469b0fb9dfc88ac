//! A network's links over QUIC, and their UDP sockets.
//!
//! An *exchange* is one round of sending packets, receiving packets and running timers.

#![expect(clippy::disallowed_methods, reason = "QUIC keeps its own time, and this is no core")]

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::task::Context;
use std::time::{Duration, Instant};

use bytes::Bytes;
use quinn_proto::{DatagramEvent, Incoming};
use tidings_protocol::Address;
use tidings_protocol::wire::{LinkId, NetEvent, Stream};

use super::link::Link;
use super::link_table::LinkTable;
use super::socket::QuicSocket;
use crate::tls::SharedTls;

const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// The most that one exchange reads of a socket. With many clients it must keep up, or packets are lost and sent again.
const MAX_READS_PER_EXCHANGE: usize = 64;
const MAX_READ_BYTES_PER_EXCHANGE: usize = 1 << 20;
/// With this many handshakes unfinished, a newcomer must first prove its address by answering a Retry packet.
const MAX_UNVALIDATED_HANDSHAKES: usize = 32;
/// The position of the listening socket among the sockets.
const LISTENER: usize = 0;

/// Links whose ids have even numbers. Packets are sent and received only during [`exchange`](Self::exchange).
pub struct QuicLinks {
    tls: SharedTls,
    /// The listener, if there is one, and a socket for each kind of address that it cannot dial.
    sockets: Vec<QuicSocket>,
    is_listening: bool,
    links: LinkTable,
    /// The number in the id of the newest link.
    last_number: u64,
    /// Attempts to connect that have yet to be answered. The listener's endpoint bounds them.
    waiting_handshakes: VecDeque<Incoming>,
    /// The time as of the last exchange.
    now: Instant,
    /// Whether the last exchange may have left packets in a socket.
    has_unread: bool,
    /// Whether a socket was full when the wakers were last registered.
    was_blocked: bool,
}

impl QuicLinks {
    pub fn new(tls: SharedTls) -> Self {
        Self {
            tls,
            sockets: Vec::new(),
            is_listening: false,
            links: LinkTable::default(),
            last_number: 0,
            waiting_handshakes: VecDeque::new(),
            now: Instant::now(),
            has_unread: false,
            was_blocked: false,
        }
    }

    /// Starts to accept links. Call it before any dial.
    pub fn listen(&mut self, address: SocketAddr, secret: &[u8]) -> io::Result<()> {
        assert!(self.sockets.is_empty(), "a network listens before it dials");
        self.sockets.push(QuicSocket::bind(address, Some((&self.tls.current(), secret)))?);
        self.is_listening = true;
        Ok(())
    }

    /// Begins a handshake with `target`, which is one of the IP addresses of `address`.
    pub fn dial(&mut self, address: &Address, target: SocketAddr) -> io::Result<LinkId> {
        let tls = self.tls.current();
        let now = Instant::now();
        let index = self.socket_for_dialling(target)?;
        self.last_number += 2;
        let id = LinkId::Dialled(self.last_number);
        let server_name = tls.server_name(address).to_str().into_owned();
        let connection = self.sockets[index]
            .connect(id, (target, &server_name), &tls, now)
            .map_err(io::Error::other)?;
        self.links.insert(
            id,
            Link::new(id, connection, tls, Some(now + DIAL_TIMEOUT)),
            index,
            self.now,
        );
        Ok(id)
    }

    /// The position of a socket that can reach `address`. One is bound if none suits.
    fn socket_for_dialling(&mut self, address: SocketAddr) -> io::Result<usize> {
        if self.is_listening {
            let own = self.sockets[LISTENER].bound_ip();
            let is_same_family = own.is_ipv4() == address.is_ipv4() || own == Ipv6Addr::UNSPECIFIED;
            if is_same_family && (address.ip().is_loopback() || !own.is_loopback()) {
                return Ok(LISTENER);
            }
        }
        let local: IpAddr = match address.ip() {
            IpAddr::V4(ip) if ip.is_loopback() => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(ip) if ip.is_loopback() => Ipv6Addr::LOCALHOST.into(),
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        if let Some(index) = self.sockets.iter().position(|socket| socket.bound_ip() == local) {
            return Ok(index);
        }
        self.sockets.push(QuicSocket::bind((local, 0).into(), None)?);
        Ok(self.sockets.len() - 1)
    }

    /// Begins a write, and returns its [`NetEvent::Written`] if QUIC's buffer takes it all at once.
    pub fn write(&mut self, id: LinkId, stream: Stream, chunks: Vec<Bytes>) -> Option<NetEvent> {
        self.links.update(id, |link| link.write(stream, chunks, self.now)).flatten()
    }

    /// Closes a link, of which no further event follows.
    pub fn close(&mut self, id: LinkId, reason: &str) {
        self.links.update(id, |link| link.close_for_core(reason, self.now));
    }

    /// Answers an attempt to connect, and adds a link for it unless the handshake fails at once. The core
    /// hears of the link only when the handshake is done.
    fn accept(&mut self, incoming: Incoming) {
        let tls = self.tls.current();
        self.last_number += 2;
        let id = LinkId::Accepted(self.last_number);
        if let Some(connection) = self.sockets[LISTENER].accept(id, incoming, &tls, self.now) {
            self.links.insert_accepted(
                id,
                Link::new(id, connection, tls, None),
                LISTENER,
                self.now,
            );
        }
    }

    /// Has the task woken when a socket is ready. Call it before an exchange after which the task may sleep.
    pub fn register_waker(&mut self, context: &mut Context<'_>) {
        for socket in &self.sockets {
            socket.register_waker(context);
        }
        self.was_blocked = self.is_blocked();
    }

    /// Whether another exchange is due at once.
    pub fn has_work(&self) -> bool {
        // A socket that has only just filled needs another round, which registers a waker for its room.
        let must_send =
            if self.is_blocked() { !self.was_blocked } else { self.links.wants_to_send() };
        must_send || self.has_unread || !self.waiting_handshakes.is_empty()
    }

    /// Whether any socket has a write that waits for room.
    fn is_blocked(&self) -> bool {
        self.sockets.iter().any(QuicSocket::is_blocked)
    }

    /// When the next exchange is due, if no packet comes before.
    pub fn deadline(&self) -> Option<Instant> {
        self.links.deadline()
    }

    /// Sends and receives a bounded amount, without waiting. The packets that arrive are acknowledged by the
    /// next call, and so together with the core's response to them.
    pub fn exchange(&mut self, now: Instant) {
        self.now = now;
        self.send();
        self.receive();
        self.links.handle_timeouts(self.now);
        // Only one handshake begins in each exchange, so that open links come first.
        if let Some(incoming) = self.waiting_handshakes.pop_front() {
            self.accept(incoming);
        }
    }

    /// Retries any write that found its socket full, and gives the waiting links a turn at sending.
    fn send(&mut self) {
        // Clients go first, since what they are sent is usually the last hop of a sample. But the little room
        // that a full socket has is for the nodes.
        let nodes_first = self.is_blocked();
        for socket in &mut self.sockets {
            socket.retry_blocked_write();
        }
        self.links.send(&mut self.sockets, nodes_first, self.now);
    }

    /// Reads a bounded amount from each socket and routes the packets. Sets `has_unread` if more may be
    /// waiting.
    fn receive(&mut self) {
        let mut events = Vec::new();
        self.has_unread = false;
        for index in 0..self.sockets.len() {
            let mut bytes = 0;
            let mut may_have_more = true;
            for _ in 0..MAX_READS_PER_EXCHANGE {
                self.now = Instant::now();
                let received = self.sockets[index].receive(self.now, &mut events);
                for event in events.drain(..) {
                    self.handle_datagram(index, event);
                }
                bytes += received.bytes;
                may_have_more = received.may_have_more;
                if !may_have_more || bytes >= MAX_READ_BYTES_PER_EXCHANGE {
                    break;
                }
            }
            self.has_unread |= may_have_more;
        }
    }

    /// Gives a packet to its link, or queues an attempt to connect. While many handshakes are unfinished, a
    /// newcomer must first prove its address, so that forged packets cannot fill the queue.
    fn handle_datagram(&mut self, socket_index: usize, event: DatagramEvent) {
        let socket = &mut self.sockets[socket_index];
        match event {
            DatagramEvent::NewConnection(incoming) => {
                let unfinished = self.waiting_handshakes.len() + self.links.half_open_count();
                if unfinished >= MAX_UNVALIDATED_HANDSHAKES && !incoming.remote_address_validated()
                {
                    socket.send_retry(incoming);
                } else {
                    self.waiting_handshakes.push_back(incoming);
                }
            }
            DatagramEvent::ConnectionEvent(handle, packet) => {
                if let Some(id) = socket.link_of(handle) {
                    self.links.update(id, |link| link.handle_packet(packet, self.now));
                }
            }
            DatagramEvent::Response(_) => {
                unreachable!("the socket sends stateless responses itself")
            }
        }
    }

    /// An event that is already waiting, if there is one.
    pub fn poll_event(&mut self) -> Option<NetEvent> {
        self.links.poll_event(self.now)
    }

    /// Closes every link, and sends the reason to each other end once.
    pub fn close_all(&mut self, reason: &str) {
        self.now = Instant::now();
        self.links.close_all(reason, &mut self.sockets, self.now);
        for incoming in self.waiting_handshakes.drain(..) {
            self.sockets[LISTENER].ignore(incoming);
        }
    }
}
