//! The network as a node's or client's driver uses it: actions go in, and events come out.
//!
//! The transports run in the core's own task, so a packet passes no channel and wakes no other task. Each
//! call does a bounded amount of work, so that the core is never kept from its heartbeats. Only names are
//! resolved elsewhere, each on a thread of its own.

#![expect(clippy::disallowed_methods, reason = "a network keeps its own time, and is no core")]

use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use ipnet::IpNet;
use tidings_protocol::wire::{LinkId, NetAction, NetEvent};
use tidings_protocol::{Address, TransportChoice};
use tokio::task::{JoinError, JoinSet};
use tokio::time::Sleep;

use crate::address::{find_port, unresolved};
use crate::dial::{Dial, Outcome};
use crate::tls::SharedTls;
use crate::transports::Transports;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
/// A lookup that fails takes at least this long, so that dialling again and again does not flood DNS.
const MIN_FAILED_LOOKUP: Duration = Duration::from_millis(250);

/// The core's id for a dial, and the IP addresses of its host or why there are none.
type Lookup = (LinkId, Result<Vec<SocketAddr>, String>);

/// A core's links. It must be used within a tokio runtime, and dropping it closes its links.
///
/// Bytes are sent and received only during [`next`](Self::next) and [`exchange`](Self::exchange).
pub struct Network {
    choice: TransportChoice,
    transports: Transports,
    /// The dials whose names are being resolved, by the core's id.
    resolving: BTreeMap<LinkId, Address>,
    lookups: JoinSet<Lookup>,
    /// The dials that have attempts under way, by the core's id.
    dials: BTreeMap<LinkId, Dial>,
    /// For each dialled link that is open, the transport's id by the core's, and the reverse.
    chosen: BTreeMap<LinkId, LinkId>,
    core_ids: BTreeMap<LinkId, LinkId>,
    /// The outcomes of dials, one for each at most, which the core has yet to take.
    dial_events: VecDeque<NetEvent>,
    /// The tokio timer for the earliest deadline.
    sleep: Option<Pin<Box<Sleep>>>,
    /// The time as of the last exchange or dial.
    now: Instant,
}

impl Network {
    /// A network with no sockets or links yet, which dials by the transports of `choice`.
    pub fn new(tls: &SharedTls, choice: TransportChoice) -> Self {
        Self {
            choice,
            transports: Transports::new(tls),
            resolving: BTreeMap::new(),
            lookups: JoinSet::new(),
            dials: BTreeMap::new(),
            chosen: BTreeMap::new(),
            core_ids: BTreeMap::new(),
            dial_events: VecDeque::new(),
            sleep: None,
            now: Instant::now(),
        }
    }

    /// Starts to accept links by UDP, and by TCP too unless the network is fixed to UDP. Returns the address
    /// that was bound. Call it before any dial.
    ///
    /// `secret` must be the same each time the node starts, so that it can tell peers at once that their old
    /// links are gone. A TCP connection from one of `proxies` must begin with a PROXY header.
    pub fn listen(
        &mut self,
        address: SocketAddr,
        secret: &[u8],
        proxies: Vec<IpNet>,
    ) -> io::Result<SocketAddr> {
        let address = find_port(address, self.choice)?;
        self.transports.quic.listen(address, secret)?;
        if self.choice != TransportChoice::Udp {
            self.transports.tcp.listen(address, proxies)?;
        }
        Ok(address)
    }

    /// Carries out a core's action. Returns the resulting event if that needs no waiting, as when a write
    /// fits the link's buffer.
    #[must_use]
    pub fn perform(&mut self, action: NetAction) -> Option<NetEvent> {
        match action {
            NetAction::Dial { link, address } => match address.socket_addr() {
                Some(target) => self.start_dial(link, address, vec![target]),
                None => {
                    self.lookups.spawn(look_up(link, address.clone()));
                    self.resolving.insert(link, address);
                }
            },
            NetAction::Write { link, stream, chunks } => {
                let id =
                    if let LinkId::Dialled(_) = link { *self.chosen.get(&link)? } else { link };
                return self
                    .transports
                    .write(id, stream, chunks)
                    .then_some(NetEvent::Written { link, stream });
            }
            NetAction::Close { link, reason } => self.close_link(link, &reason),
        }
        None
    }

    fn start_dial(&mut self, link: LinkId, address: Address, targets: Vec<SocketAddr>) {
        self.now = Instant::now();
        let mut dial = Dial::start(address, targets, self.choice, &mut self.transports, self.now);
        let outcome = dial.advance(&mut self.transports, self.now);
        self.dials.insert(link, dial);
        self.finish_dial(link, outcome);
    }

    /// Ends the core's dial of `link`, if it has an outcome, and queues the event for the core.
    fn finish_dial(&mut self, link: LinkId, outcome: Option<Outcome>) {
        let Some(outcome) = outcome else { return };
        self.dials.remove(&link);
        self.dial_events.push_back(match outcome {
            Outcome::Chosen(id, mut opened) => {
                self.chosen.insert(link, id);
                self.core_ids.insert(id, link);
                *link_of(&mut opened) = link;
                opened
            }
            Outcome::Failed(reason) => NetEvent::Closed { link, reason },
        });
    }

    /// Closes a link, or gives up a dial at whatever stage it is.
    fn close_link(&mut self, link: LinkId, reason: &str) {
        if let LinkId::Accepted(_) = link {
            self.transports.close(link, reason, self.now);
        } else if let Some(id) = self.chosen.remove(&link) {
            self.core_ids.remove(&id);
            self.transports.close(id, reason, self.now);
        } else if let Some(mut dial) = self.dials.remove(&link) {
            dial.cancel(reason, &mut self.transports, self.now);
        }
        self.resolving.remove(&link);
    }

    fn handle_lookup(&mut self, finished: Result<Lookup, JoinError>) {
        // A lookup is cancelled only when the runtime stops.
        let Ok((link, result)) = finished else { return };
        match (self.resolving.remove(&link), result) {
            (Some(address), Ok(targets)) => self.start_dial(link, address, targets),
            (Some(_), Err(reason)) => self.dial_events.push_back(NetEvent::Closed { link, reason }),
            (None, _) => {}
        }
    }

    /// Sends and receives until there is an event. It is safe to cancel.
    pub async fn next(&mut self) -> NetEvent {
        poll_fn(|context| self.poll_next(context)).await
    }

    /// Repeats exchanges until there is an event, or nothing is left but to wait for a socket or a timer.
    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<NetEvent> {
        loop {
            ready!(tokio::task::coop::poll_proceed(context)).made_progress();
            while let Poll::Ready(Some(finished)) = self.lookups.poll_join_next(context) {
                self.handle_lookup(finished);
            }
            // A dial may open a socket, so the wakers are registered only once none is due to do that.
            self.advance_dials();
            self.transports.register_waker(context);
            self.now = Instant::now();
            self.transports.exchange(self.now);
            if let Some(event) = self.try_next() {
                return Poll::Ready(event);
            }
            if !self.transports.has_work() && self.poll_deadline(context).is_pending() {
                return Poll::Pending;
            }
        }
    }

    /// Waits for the earliest deadline. A timer that is set too early is left so, since waking for
    /// nothing costs less than setting it again.
    fn poll_deadline(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let of_dials = self.dials.values().filter_map(Dial::deadline);
        let Some(deadline) = of_dials.chain(self.transports.deadline()).min() else {
            return Poll::Pending;
        };
        let deadline = tokio::time::Instant::from_std(deadline);
        let sleep = self.sleep.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(deadline)));
        if sleep.is_elapsed() || sleep.deadline() > deadline {
            sleep.as_mut().reset(deadline);
        }
        sleep.as_mut().poll(context)
    }

    /// Sends and receives a bounded amount, without waiting.
    pub fn exchange(&mut self) {
        while let Some(finished) = self.lookups.try_join_next() {
            self.handle_lookup(finished);
        }
        self.advance_dials();
        self.now = Instant::now();
        self.transports.exchange(self.now);
    }

    /// Does what the dials had due by the last exchange. So a dial's timer never wins over a packet that
    /// had arrived by then, even if this process was stalled.
    fn advance_dials(&mut self) {
        let is_due = |dial: &Dial| dial.deadline().is_some_and(|due| due <= self.now);
        let due = Vec::from_iter(
            self.dials.iter().filter(|(_, dial)| is_due(dial)).map(|(&link, _)| link),
        );
        for link in due {
            let dial = self.dials.get_mut(&link).expect("it was just found");
            let outcome = dial.advance(&mut self.transports, self.now);
            self.finish_dial(link, outcome);
        }
    }

    /// An event that is already waiting, if there is one. This neither sends nor receives.
    pub fn try_next(&mut self) -> Option<NetEvent> {
        loop {
            if let Some(event) = self.dial_events.pop_front() {
                return Some(event);
            }
            let mut event = self.transports.poll_event()?;
            let id = *link_of(&mut event);
            if let LinkId::Accepted(_) = id {
                return Some(event);
            }
            if let Some(&link) = self.core_ids.get(&id) {
                if let NetEvent::Closed { .. } = event {
                    self.core_ids.remove(&id);
                    self.chosen.remove(&link);
                }
                *link_of(&mut event) = link;
                return Some(event);
            }
            if let Some((&link, dial)) = self.dials.iter_mut().find(|(_, dial)| dial.owns(id)) {
                let outcome = dial.handle(event, &mut self.transports, self.now);
                self.finish_dial(link, outcome);
            }
        }
    }

    /// Closes every link, and sends the reason to each other end once.
    pub fn close(&mut self, reason: &str) {
        self.transports.quic.close_all(reason);
        self.transports.tcp.close_all(reason, Instant::now());
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.close("it has gone");
    }
}

fn link_of(event: &mut NetEvent) -> &mut LinkId {
    let (NetEvent::Opened { link, .. }
    | NetEvent::Received { link, .. }
    | NetEvent::Written { link, .. }
    | NetEvent::Closed { link, .. }) = event;
    link
}

/// Resolves the name in `address`, for the core's dial of `link`.
async fn look_up(link: LinkId, address: Address) -> Lookup {
    let earliest_failure = tokio::time::Instant::now() + MIN_FAILED_LOOKUP;
    let cause =
        match tokio::time::timeout(LOOKUP_TIMEOUT, resolve(address.host(), address.port())).await {
            Ok(Ok(found)) => return (link, Ok(found)),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "DNS does not answer".to_owned(),
        };
    tokio::time::sleep_until(earliest_failure).await;
    (link, Err(unresolved(&address, cause)))
}

/// Asks the system's resolver on a new thread. A runtime that is dropped would wait for a thread of tokio's,
/// and so for a name server that does not answer.
async fn resolve(host: String, port: u16) -> io::Result<Vec<SocketAddr>> {
    let (sender, found) = tokio::sync::oneshot::channel();
    let thread = std::thread::Builder::new().name("resolver".into());
    thread.spawn(move || sender.send((host, port).to_socket_addrs().map(Vec::from_iter)))?;
    found.await.map_err(io::Error::other)?
}
