//! The node's end of the socket thread. It binds the listeners and starts the thread, and then gives the
//! node's runtime each socket event and passes each action back.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use tidings_protocol::Limits;
use tidings_protocol::access::ListenerKind;
use tidings_protocol::memory::MemoryBudget;
use tidings_transport::{IpNet, bind_tcp};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};

use super::acceptor::Acceptor;
use super::http_server::HttpServer;
use super::origin_guard::OriginGuard;
use super::socket_handle::{EventSender, Mailbox, Notification};
use super::tls_keys::TlsKeys;
use crate::{SocketAction, SocketEvent, SocketId};

/// While this many events wait for the core, no socket is read.
const MAX_QUEUED_EVENTS: usize = 256;
/// A turn of the core takes no further event once it has taken this many received bytes.
const MAX_BYTES_PER_TURN: usize = 1 << 20;

/// A node's MQTT and HTTP listeners and their connections. Dropping it closes them all.
pub struct Sockets {
    /// The address that each listener is bound to, with the real port if port 0 was asked for.
    pub addresses: BTreeMap<ListenerKind, SocketAddr>,
    notifications: mpsc::Receiver<Notification>,
    /// Keeps the channel open, even if there is no listener.
    _events: Arc<EventSender>,
    mailboxes: BTreeMap<SocketId, Arc<Mailbox>>,
    /// The socket and size of each read that this turn has taken.
    reads_this_turn: Vec<(SocketId, usize)>,
    bytes_this_turn: usize,
    /// Dropping this ends the socket thread.
    _stop: oneshot::Sender<()>,
}

impl Sockets {
    /// Binds every listener and starts serving. `keys` must have been set if a listener uses TLS. A
    /// connection from one of `proxies` must begin with a PROXY header. An error comes with the
    /// address that could not be bound.
    pub fn listen(
        requested: &BTreeMap<ListenerKind, SocketAddr>,
        keys: TlsKeys,
        guard: OriginGuard,
        proxies: Vec<IpNet>,
        limits: &Limits,
        memory: &MemoryBudget,
    ) -> Result<Self, (SocketAddr, io::Error)> {
        let mut listeners = Vec::new();
        let mut addresses = BTreeMap::new();
        for (&kind, &address) in requested {
            let (listener, bound) = bind(address).map_err(|error| (address, error))?;
            listeners.push((kind, listener));
            addresses.insert(kind, bound);
        }
        let (sender, notifications) = mpsc::channel(MAX_QUEUED_EVENTS);
        let (stop, stopped) = oneshot::channel();
        let events = Arc::new(EventSender::new(sender));
        if !listeners.is_empty() {
            let http_server = HttpServer::new(events.clone(), guard, limits, memory);
            let acceptor = Acceptor::new(events.clone(), http_server, keys, proxies);
            spawn_thread(acceptor, listeners, stopped);
        }
        Ok(Self {
            addresses,
            notifications,
            _events: events,
            mailboxes: BTreeMap::new(),
            reads_this_turn: Vec::new(),
            bytes_this_turn: 0,
            _stop: stop,
        })
    }

    /// Waits for an event. It is safe to cancel.
    pub async fn next(&mut self) -> SocketEvent {
        let notification = self.notifications.recv().await.expect("`self` holds a sender");
        self.record(notification)
    }

    /// Takes an event that is already waiting, unless this turn has taken enough bytes.
    pub fn try_next(&mut self) -> Option<SocketEvent> {
        if self.bytes_this_turn >= MAX_BYTES_PER_TURN {
            return None;
        }
        let notification = self.notifications.try_recv().ok()?;
        Some(self.record(notification))
    }

    /// Passes an action to the socket's task. It does nothing if the socket has closed.
    pub fn perform(&mut self, socket: SocketId, action: SocketAction) {
        if let Some(mailbox) = self.mailboxes.get(&socket) {
            mailbox.post(action);
        }
    }

    /// Lets the sockets be read further. Call it once the actions that this turn's events led to have
    /// been performed.
    pub fn end_turn(&mut self) {
        self.bytes_this_turn = 0;
        for (socket, bytes) in self.reads_this_turn.drain(..) {
            if let Some(mailbox) = self.mailboxes.get(&socket) {
                mailbox.note_handled(bytes);
            }
        }
    }

    /// Keeps track of open sockets and of this turn's reads, and returns the event for the core.
    fn record(&mut self, Notification { event, mailbox }: Notification) -> SocketEvent {
        match event {
            SocketEvent::Opened { socket, .. } => {
                if let Some(mailbox) = mailbox {
                    self.mailboxes.insert(socket, mailbox);
                }
            }
            SocketEvent::Received { socket, ref bytes } => {
                self.reads_this_turn.push((socket, bytes.len()));
                self.bytes_this_turn += bytes.len();
            }
            SocketEvent::Closed { socket } => {
                self.mailboxes.remove(&socket);
            }
            SocketEvent::Written { .. } => {}
        }
        event
    }
}

/// Returns a listener, and the address that it is bound to.
fn bind(address: SocketAddr) -> io::Result<(std::net::TcpListener, SocketAddr)> {
    let listener = bind_tcp(address)?;
    listener.local_addr().map(|address| (listener, address))
}

/// Starts the thread that serves the listeners, until the sender of `stopped` is dropped.
fn spawn_thread(
    acceptor: Acceptor,
    listeners: Vec<(ListenerKind, std::net::TcpListener)>,
    stopped: oneshot::Receiver<()>,
) {
    let acceptor = Arc::new(acceptor);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .expect("a runtime can be started");
    for (kind, listener) in listeners {
        let acceptor = acceptor.clone();
        runtime.spawn(async move {
            let listener = TcpListener::from_std(listener).expect("the task is in a runtime");
            acceptor.accept_forever(kind, listener).await
        });
    }
    let thread = std::thread::Builder::new().name("gateway".into());
    thread.spawn(move || runtime.block_on(stopped)).expect("a thread can be started");
}
