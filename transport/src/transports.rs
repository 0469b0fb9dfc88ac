//! The links of both transports behind one set of methods. A link's id says which transport it belongs to.
//!
//! These ids are the transports' own. For an accepted link the core uses the same id, and `dial` maps
//! those of dialled links to the core's.

use std::io;
use std::net::SocketAddr;
use std::task::Context;
use std::time::Instant;

use bytes::Bytes;
use tidings_protocol::wire::{LinkId, NetEvent, Stream};
use tidings_protocol::{Address, Transport};

use crate::quic::QuicLinks;
use crate::tcp::TcpLinks;
use crate::tls::SharedTls;

/// Every connection of one network.
pub struct Transports {
    pub quic: QuicLinks,
    pub tcp: TcpLinks,
    /// Whether TCP was asked first for the last event.
    was_tcp_first: bool,
}

impl Transports {
    pub fn new(tls: &SharedTls) -> Self {
        Self {
            quic: QuicLinks::new(tls.clone()),
            tcp: TcpLinks::new(tls.clone()),
            was_tcp_first: false,
        }
    }

    /// Begins to connect to `target`, which is one of the IP addresses of `address`.
    pub fn dial(
        &mut self,
        transport: Transport,
        address: &Address,
        target: SocketAddr,
        now: Instant,
    ) -> io::Result<LinkId> {
        match transport {
            Transport::Udp => self.quic.dial(address, target),
            Transport::Tcp => self.tcp.dial(address, target, now),
        }
    }

    /// Begins a write. Returns whether the stream may be written again at once.
    pub fn write(&mut self, id: LinkId, stream: Stream, chunks: Vec<Bytes>) -> bool {
        if TcpLinks::owns(id) {
            self.tcp.write(id, stream, chunks)
        } else {
            self.quic.write(id, stream, chunks)
        }
        .is_some()
    }

    /// Closes a link, of which no further event follows.
    pub fn close(&mut self, id: LinkId, reason: &str, now: Instant) {
        if TcpLinks::owns(id) {
            self.tcp.close(id, reason, now)
        } else {
            self.quic.close(id, reason)
        }
    }

    /// Has the task woken when a socket is ready. Call it before an exchange after which the task may sleep.
    pub fn register_waker(&mut self, context: &mut Context<'_>) {
        self.quic.register_waker(context);
        self.tcp.register_waker(context);
    }

    /// Sends and receives a bounded amount, without waiting.
    pub fn exchange(&mut self, now: Instant) {
        self.quic.exchange(now);
        self.tcp.exchange(now);
    }

    /// Whether another exchange is due at once.
    pub fn has_work(&self) -> bool {
        self.quic.has_work() || self.tcp.has_work()
    }

    /// When the next exchange is due, if no socket becomes ready before.
    pub fn deadline(&self) -> Option<Instant> {
        self.quic.deadline().into_iter().chain(self.tcp.deadline()).min()
    }

    /// An event that is already waiting, if there is one. The transports take turns.
    pub fn poll_event(&mut self) -> Option<NetEvent> {
        self.was_tcp_first = !self.was_tcp_first;
        if self.was_tcp_first {
            self.tcp.poll_event().or_else(|| self.quic.poll_event())
        } else {
            self.quic.poll_event().or_else(|| self.tcp.poll_event())
        }
    }
}
