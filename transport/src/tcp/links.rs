//! A network's links over TCP, and whose turn it is to use its socket, to give an event, or to time out.
//!
//! The sockets have a poller of their own, which an exchange asks without waiting. So, like UDP's, they are
//! served even while the core is too busy to yield to tokio, which only watches that poller.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::net::SocketAddr;

use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use ipnet::IpNet;
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Token};
use rustls::{ClientConnection, ServerConnection};
use tidings_protocol::Address;
use tidings_protocol::wire::{LinkId, NetEvent, Stream};
use tokio::io::unix::AsyncFd;
use tokio::sync::OwnedSemaphorePermit;

use super::link::Link;
use crate::address::bind_tcp;
use crate::open_files::reserve_connection;
use crate::proxy_header::is_proxy;
use crate::tls::SharedTls;
use crate::turn_queues::TurnQueues;

/// The kernel takes no more of a socket's output while this much is unsent, so that a backlog waits where
/// urgent samples can overtake it.
const MAX_KERNEL_UNSENT_BYTES: u32 = 128 << 10;
/// The most links to nodes, and the most links to clients, that have a turn in one exchange.
const MAX_TURNS_PER_EXCHANGE: usize = 64;
/// The most links that have a turn at their handshakes in one exchange, so that open links come first.
const MAX_HANDSHAKE_TURNS_PER_EXCHANGE: usize = 2;
const MAX_ACCEPTS_PER_EXCHANGE: usize = 16;
/// With this many accepted links unopened, the oldest makes room for a newcomer.
const MAX_HALF_OPEN: usize = 4096;
const MAX_READY_PER_POLL: usize = 256;
/// While there is no link, a busy node looks for one only this often.
const LISTENER_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How long the listener is left alone after it could not take a connection.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// The poller's token for the listener. A link's token is the number in its id.
const LISTENER: Token = Token(0);

/// A link, and its place in the queues.
struct Slot {
    link: Link,
    /// The link's entry in `timers`, if it has one.
    timer: Option<Instant>,
    is_in_turn_queue: bool,
    is_in_event_queue: bool,
    _permit: Option<OwnedSemaphorePermit>,
}

struct Listener {
    socket: TcpListener,
    /// The load balancers whose connections begin with a PROXY header.
    proxies: Vec<IpNet>,
    /// When to accept next. `None` until the poller says that a connection waits.
    accept_at: Option<Instant>,
}

/// Links whose ids have odd numbers. Sockets are read and written only during [`exchange`](Self::exchange).
pub struct TcpLinks {
    tls: SharedTls,
    /// `None` until the first socket, so that a network which never uses TCP pays nothing for it.
    poller: Option<(AsyncFd<mio::Poll>, Events)>,
    /// When the poller is next asked, if there is no link. `None` if some socket may be ready already.
    poll_at: Option<Instant>,
    listener: Option<Listener>,
    /// By the number in the link's id.
    slots: BTreeMap<u64, Box<Slot>>,
    last_number: u64,
    /// The accepted links that have yet to open.
    half_open: BTreeSet<u64>,
    turn_queues: TurnQueues,
    handshake_queue: VecDeque<LinkId>,
    event_queues: TurnQueues,
    /// No link's deadline is earlier than its entry here.
    timers: BTreeSet<(Instant, u64)>,
}

fn number_of(id: LinkId) -> u64 {
    let (LinkId::Dialled(number) | LinkId::Accepted(number)) = id else {
        unreachable!("a network has only links that were dialled or accepted")
    };
    number
}

impl TcpLinks {
    pub fn new(tls: SharedTls) -> Self {
        Self {
            tls,
            poller: None,
            poll_at: None,
            listener: None,
            slots: BTreeMap::new(),
            last_number: 1,
            half_open: BTreeSet::new(),
            turn_queues: TurnQueues::default(),
            handshake_queue: VecDeque::new(),
            event_queues: TurnQueues::default(),
            timers: BTreeSet::new(),
        }
    }

    /// Whether `id` is that of a TCP link, and not of a QUIC link.
    pub fn owns(id: LinkId) -> bool {
        number_of(id) % 2 == 1
    }

    /// Has the poller watch a socket.
    #[allow(
        deprecated,
        reason = "a `Poll` owns its descriptor for life, and the alternative is unsafe"
    )]
    fn watch(&mut self, socket: &mut impl mio::event::Source, token: Token) -> io::Result<()> {
        let (poller, _) = match &mut self.poller {
            Some(poller) => poller,
            none => {
                let poller =
                    AsyncFd::with_interest(mio::Poll::new()?, tokio::io::Interest::READABLE)?;
                none.insert((poller, Events::with_capacity(MAX_READY_PER_POLL)))
            }
        };
        poller.get_ref().registry().register(socket, token, Interest::READABLE | Interest::WRITABLE)
    }

    /// Starts to accept links. A connection from one of `proxies` must begin with a PROXY header.
    pub fn listen(&mut self, address: SocketAddr, proxies: Vec<IpNet>) -> io::Result<()> {
        let mut socket = TcpListener::from_std(bind_tcp(address)?);
        self.watch(&mut socket, LISTENER)?;
        self.listener = Some(Listener { socket, proxies, accept_at: None });
        Ok(())
    }

    /// Begins to connect to `target`, which is one of the IP addresses of `address`. Once the link has
    /// opened, the other end hears of it only after [`choose`](Self::choose).
    pub fn dial(
        &mut self,
        address: &Address,
        target: SocketAddr,
        now: Instant,
    ) -> io::Result<LinkId> {
        let settings = self.tls.current();
        let tls = ClientConnection::new(settings.client(), settings.server_name(address));
        let tls = tls.map_err(io::Error::other)?;
        let mut socket = TcpStream::connect(target)?;
        let id = LinkId::Dialled(self.prepare(&mut socket)?);
        self.insert(id, Link::new(id, (socket, target), (tls.into(), settings), false, now), None);
        Ok(id)
    }

    /// Sets a new link's socket options, has the socket watched, and returns the number for the link's id.
    fn prepare(&mut self, socket: &mut TcpStream) -> io::Result<u64> {
        socket.set_nodelay(true)?;
        let options = socket2::SockRef::from(&*socket);
        options.set_tcp_notsent_lowat(MAX_KERNEL_UNSENT_BYTES)?;
        // The port that the kernel chose for this end may be one that a stopped node will want back.
        options.set_reuse_address(true)?;
        self.last_number += 2;
        self.watch(socket, Token(self.last_number as usize))?;
        Ok(self.last_number)
    }

    fn insert(&mut self, id: LinkId, link: Link, permit: Option<OwnedSemaphorePermit>) {
        let slot = Slot {
            link,
            timer: None,
            is_in_turn_queue: false,
            is_in_event_queue: false,
            _permit: permit,
        };
        self.slots.insert(number_of(id), Box::new(slot));
        self.update(number_of(id), |_| {});
    }

    /// Runs `change` on a link, if it still exists, and then puts the link in the queues that it belongs in.
    fn update<T>(&mut self, number: u64, change: impl FnOnce(&mut Link) -> T) -> Option<T> {
        let slot = self.slots.get_mut(&number)?;
        let result = change(&mut slot.link);
        let Slot { link, timer, is_in_turn_queue, is_in_event_queue, .. } = &mut **slot;
        if !link.is_opening() && !self.half_open.is_empty() {
            self.half_open.remove(&number);
        }
        if !*is_in_turn_queue && link.wants_turn() {
            *is_in_turn_queue = true;
            if link.is_opening() && !link.is_to_node() {
                self.handshake_queue.push_back(link.id());
            } else {
                self.turn_queues.queue(link.is_to_node()).push_back(link.id());
            }
        }
        if !*is_in_event_queue && link.has_events() {
            *is_in_event_queue = true;
            self.event_queues.queue(link.is_to_node()).push_back(link.id());
        }
        // A timer that is too early is left as it is, since an early timeout does no harm.
        let earlier =
            link.deadline().filter(|&deadline| timer.is_none_or(|timer| deadline < timer));
        if earlier.is_some() || link.is_finished() {
            if let Some(old) = std::mem::replace(timer, earlier) {
                self.timers.remove(&(old, number));
            }
            self.timers.extend(earlier.map(|deadline| (deadline, number)));
        }
        if link.is_finished() {
            self.slots.remove(&number);
        }
        Some(result)
    }

    /// Tells the other end of a dialled link that has opened that this connection is the one to use.
    pub fn choose(&mut self, id: LinkId) {
        self.update(number_of(id), Link::choose);
    }

    /// Begins a write, and returns its [`NetEvent::Written`] if there is room for another at once.
    pub fn write(&mut self, id: LinkId, stream: Stream, chunks: Vec<Bytes>) -> Option<NetEvent> {
        self.update(number_of(id), |link| link.write(stream, chunks)).flatten()
    }

    /// Closes a link, of which no further event follows.
    pub fn close(&mut self, id: LinkId, reason: &str, now: Instant) {
        self.update(number_of(id), |link| link.close_for_core(reason, now));
    }

    /// Has the task woken when a socket is ready. Call it before an exchange after which the task may sleep.
    pub fn register_waker(&mut self, context: &mut Context<'_>) {
        let Some((poller, _)) = &self.poller else { return };
        while let Poll::Ready(Ok(mut ready)) = poller.poll_read_ready(context) {
            ready.clear_ready();
            self.poll_at = None;
        }
    }

    /// Whether another exchange is due at once.
    pub fn has_work(&self) -> bool {
        let may_have_more = self.poller.is_some() && self.poll_at.is_none();
        may_have_more || !self.turn_queues.is_empty() || !self.handshake_queue.is_empty()
    }

    /// When the next exchange is due, if no socket becomes ready before.
    pub fn deadline(&self) -> Option<Instant> {
        let accept_at = self.listener.as_ref().and_then(|listener| listener.accept_at);
        self.timers.first().map(|&(deadline, _)| deadline).into_iter().chain(accept_at).min()
    }

    /// Reads, writes and accepts a bounded amount, without waiting, and runs the timers.
    pub fn exchange(&mut self, now: Instant) {
        if !self.slots.is_empty() || self.poll_at.is_none_or(|due| due <= now) {
            self.poll_sockets(now);
        }
        // Clients go first, since what they are sent is usually the last hop of a sample.
        for is_to_node in [false, true] {
            for _ in 0..self.turn_queues.queue(is_to_node).len().min(MAX_TURNS_PER_EXCHANGE) {
                let id = self.turn_queues.queue(is_to_node).pop_front().expect("it was counted");
                self.give_turn(id, now);
            }
        }
        for _ in 0..MAX_HANDSHAKE_TURNS_PER_EXCHANGE {
            let Some(id) = self.handshake_queue.pop_front() else { break };
            self.give_turn(id, now);
        }
        self.accept_waiting(now);
        while let Some(&(deadline, number)) = self.timers.first()
            && deadline <= now
        {
            self.timers.pop_first();
            if let Some(slot) = self.slots.get_mut(&number) {
                slot.timer = None;
            }
            self.update(number, |link| link.handle_timeout(now));
        }
    }

    /// Asks the poller which sockets have become ready.
    fn poll_sockets(&mut self, now: Instant) {
        let Some((mut poller, mut ready)) = self.poller.take() else { return };
        let is_polled = poller.get_mut().poll(&mut ready, Some(Duration::ZERO)).is_ok();
        let has_all = is_polled && ready.iter().count() < MAX_READY_PER_POLL;
        self.poll_at = has_all.then(|| now + LISTENER_POLL_INTERVAL);
        for event in &ready {
            match (event.token(), &mut self.listener) {
                (LISTENER, Some(listener)) => _ = listener.accept_at.get_or_insert(now),
                (Token(number), _) => _ = self.update(number as u64, |link| link.note_ready(event)),
            }
        }
        self.poller = Some((poller, ready));
    }

    fn give_turn(&mut self, id: LinkId, now: Instant) {
        if let Some(slot) = self.slots.get_mut(&number_of(id)) {
            slot.is_in_turn_queue = false;
            self.update(number_of(id), |link| link.turn(now));
        }
    }

    /// Takes some of the connections that wait at the listener. One over the limit is closed at once.
    fn accept_waiting(&mut self, now: Instant) {
        for _ in 0..MAX_ACCEPTS_PER_EXCHANGE {
            let is_due =
                |listener: &&mut Listener| listener.accept_at.is_some_and(|due| due <= now);
            let Some(listener) = self.listener.as_mut().filter(is_due) else { return };
            let problem = match (listener.socket.accept(), reserve_connection()) {
                (Ok((socket, address)), Some(permit)) => {
                    let is_proxied = is_proxy(&listener.proxies, address);
                    // A socket that fails so soon has been reset, and nobody waits for it.
                    self.add_accepted((socket, address), is_proxied, permit, now).ok();
                    continue;
                }
                (Err(error), _) if error.kind() == io::ErrorKind::WouldBlock => {
                    listener.accept_at = None;
                    return;
                }
                (Ok(_), None) => "the limit on open files is reached".to_owned(),
                (Err(error), _) => error.to_string(),
            };
            tracing::warn!("cannot take a connection by TCP: {problem}");
            listener.accept_at = Some(now + ACCEPT_PAUSE);
        }
    }

    fn add_accepted(
        &mut self,
        (mut socket, address): (TcpStream, SocketAddr),
        is_proxied: bool,
        permit: OwnedSemaphorePermit,
        now: Instant,
    ) -> io::Result<()> {
        if self.half_open.len() >= MAX_HALF_OPEN
            && let Some(oldest) = self.half_open.pop_first()
        {
            self.update(oldest, |link| link.close("too many connections are opening", now));
        }
        let settings = self.tls.current();
        let tls = ServerConnection::new(settings.server()).map_err(io::Error::other)?;
        let id = LinkId::Accepted(self.prepare(&mut socket)?);
        self.half_open.insert(number_of(id));
        self.insert(
            id,
            Link::new(id, (socket, address), (tls.into(), settings), is_proxied, now),
            Some(permit),
        );
        Ok(())
    }

    /// The next event of any link. Links to nodes and links to clients take turns.
    pub fn poll_event(&mut self) -> Option<NetEvent> {
        while let Some(id) = self.event_queues.pop_alternating() {
            let Some(slot) = self.slots.get_mut(&number_of(id)) else { continue };
            slot.is_in_event_queue = false;
            if let Some(event) = self.update(number_of(id), Link::poll_event).flatten() {
                return Some(event);
            }
        }
        None
    }

    /// Closes and drops every link. Each other end is told the reason, if the socket has room for that.
    pub fn close_all(&mut self, reason: &str, now: Instant) {
        self.listener = None;
        for mut slot in std::mem::take(&mut self.slots).into_values() {
            slot.link.close_for_core(reason, now);
            slot.link.turn(now);
        }
    }
}
