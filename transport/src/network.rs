//! A core's links, as QUIC connections with one unidirectional stream for each [`Stream`].

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use quinn::{Connecting, Connection, ConnectionError, Endpoint, RecvStream, SendStream};
use rustls::pki_types::CertificateDer;
use tidings_protocol::wire::{Hello, Identity, LinkId, NetAction, NetEvent, Stream, VERSION};
use tokio::task::JoinSet;

use crate::credential::ANY_NODE;
use crate::endpoint::Tls;
use crate::reports::{self, Gate, Report, Reporter, Reporters, Reports};
use crate::{Credential, CredentialError, Token, Trust};

/// The most packets' worth of data in one event.
const CHUNKS_PER_EVENT: usize = 32;
const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// TLS's `no_application_protocol` alert.
const NO_COMMON_VERSION: u8 = 120;
/// And its `unknown_ca`.
const UNKNOWN_AUTHORITY: u8 = 48;
/// And its `certificate_expired`.
const EXPIRED: u8 = 45;

struct Link {
    connection: Connection,
    is_to_node: bool,
    /// The streams that are open and have no write in progress.
    idle: BTreeMap<Stream, SendStream>,
}

/// Sockets that only dial, by the address that they are bound to. Networks may share them.
#[derive(Clone, Debug, Default)]
pub struct Diallers(Arc<Mutex<BTreeMap<IpAddr, Endpoint>>>);

impl Diallers {
    fn lock(&self) -> std::sync::MutexGuard<'_, BTreeMap<IpAddr, Endpoint>> {
        self.0.lock().expect("binding does not panic")
    }
}

/// A network's credential, which any thread may replace. Links that are open go on as they are.
#[derive(Clone)]
pub struct Keyring(Arc<Mutex<Arc<Tls>>>);

impl Keyring {
    fn lock(&self) -> std::sync::MutexGuard<'_, Arc<Tls>> {
        self.0.lock().expect("nothing panics under the lock")
    }

    fn tls(&self) -> Arc<Tls> {
        self.lock().clone()
    }

    /// `accepts` is as it was for the network.
    pub fn replace(
        &self,
        credential: &Credential,
        accepts: Option<Trust>,
    ) -> Result<(), CredentialError> {
        let tls = Tls::new(credential, accepts, self.tls().version)?;
        *self.lock() = tls.into();
        Ok(())
    }
}

/// Dropping it closes its links. It must be used within a tokio runtime.
pub struct Network {
    pub keyring: Keyring,
    listener: Option<Endpoint>,
    diallers: Diallers,
    /// `None` while a link is being dialled.
    links: BTreeMap<LinkId, Option<Link>>,
    reporters: Reporters,
    reports: Reports,
    /// The writes that needed no waiting: one for each stream at most.
    written: VecDeque<NetEvent>,
    gate: Gate,
    tasks: JoinSet<()>,
}

impl Network {
    /// One that only dials.
    pub fn new(credential: &Credential) -> Result<Self, CredentialError> {
        Self::speaking(credential, None, VERSION)
    }

    /// One that knows only the given protocol version, and with `accepts` may listen.
    pub fn speaking(
        credential: &Credential,
        accepts: Option<Trust>,
        version: u8,
    ) -> Result<Self, CredentialError> {
        Tls::new(credential, accepts, version).map(Self::with)
    }

    /// A network that only dials, and trusts the authority that the token pins.
    pub fn stranger(token: &Token) -> Self {
        Self::with(Tls::stranger(token.anchor(), VERSION))
    }

    fn with(tls: Tls) -> Self {
        let (reporters, reports) = reports::channel();
        let (listener, diallers, links, written, gate, tasks) = Default::default();
        let keyring = Keyring(Arc::new(Mutex::new(tls.into())));
        Self { keyring, listener, diallers, links, reporters, reports, written, gate, tasks }
    }

    pub fn dialling_from(self, diallers: Diallers) -> Self {
        Self { diallers, ..self }
    }

    /// Starts to accept links, and returns the address that it got. `secret` is the same in each of a node's lives.
    pub fn listen(&mut self, address: SocketAddr, secret: &[u8]) -> io::Result<SocketAddr> {
        let endpoint = self.listener.insert(self.keyring.tls().bind(address, Some(secret))?);
        self.tasks.spawn(accept(endpoint.clone(), self.keyring.clone(), self.reporters.clone()));
        endpoint.local_addr()
    }

    pub fn perform(&mut self, action: NetAction) {
        while self.tasks.try_join_next().is_some() {}
        match action {
            NetAction::Dial { link, address } => {
                self.links.insert(link, None);
                let tls = self.keyring.tls();
                let connecting = self.connect(address, &tls);
                self.tasks.spawn(dial(link, connecting, tls, self.reporters.clone()));
            }
            NetAction::Write { link, stream, mut chunks } => {
                let Some(Some(state)) = self.links.get_mut(&link) else { return };
                // With one write in each round of the scheduler, a node could read faster than it relays.
                if let Some(sender) = state.idle.get_mut(&stream).filter(|_| state.is_to_node)
                    && write_at_once(sender, &mut chunks)
                {
                    return self.written.push_back(NetEvent::Written { link, stream });
                }
                let (connection, sender) = (state.connection.clone(), state.idle.remove(&stream));
                let reports = self.reporters.of(state.is_to_node);
                let turn = (!state.is_to_node).then(|| self.gate.pass());
                self.tasks.spawn(async move {
                    if let Some(turn) = turn {
                        turn.await;
                    }
                    if let Some(sender) = write(&connection, stream, sender, chunks).await {
                        reports.send(Report::Written { link, stream, sender }).await.ok();
                    } else {
                        connection.close(0u8.into(), b"a stream was stopped");
                    }
                });
            }
            NetAction::Close { link, reason } => {
                if let Some(Some(state)) = self.links.remove(&link) {
                    state.connection.close(0u8.into(), reason.as_bytes());
                }
            }
        }
    }

    fn connect(&mut self, address: SocketAddr, tls: &Tls) -> Result<Connecting, String> {
        let local: IpAddr = match address.ip() {
            IpAddr::V4(ip) if ip.is_loopback() => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(ip) if ip.is_loopback() => Ipv6Addr::LOCALHOST.into(),
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let mut diallers = self.diallers.lock();
        let endpoint = match (&self.listener, diallers.entry(local)) {
            (Some(listener), _) => listener,
            (None, Entry::Occupied(bound)) => bound.into_mut(),
            (None, Entry::Vacant(slot)) => {
                slot.insert(tls.bind((local, 0).into(), None).map_err(|e| e.to_string())?)
            }
        };
        endpoint
            .connect_with(tls.for_dialling(address), address, ANY_NODE)
            .map_err(|e| e.to_string())
    }

    /// Waits for an event. It is safe to cancel.
    pub async fn next(&mut self) -> NetEvent {
        if let Some(event) = self.written.pop_front() {
            return event;
        }
        loop {
            let report = self.reports.next().await;
            if let Some(event) = self.note(report) {
                return event;
            }
        }
    }

    /// An event that is already waiting.
    pub fn try_next(&mut self) -> Option<NetEvent> {
        if let Some(event) = self.written.pop_front() {
            return Some(event);
        }
        loop {
            let report = self.reports.try_next()?;
            if let Some(event) = self.note(report) {
                return Some(event);
            }
        }
    }

    fn note(&mut self, report: Report) -> Option<NetEvent> {
        match report {
            Report::Connected { link, connection, identity } => {
                if link.0 % 2 == 0 && !self.links.contains_key(&link) {
                    connection.close(0u8.into(), b"no longer needed");
                    return None;
                }
                let (is_to_node, address) =
                    (matches!(identity, Identity::Node(_)), connection.remote_address());
                self.links
                    .insert(link, Some(Link { connection, is_to_node, idle: BTreeMap::new() }));
                Some(NetEvent::Opened { link, identity, address })
            }
            Report::Written { link, stream, sender } => {
                self.links.get_mut(&link)?.as_mut()?.idle.insert(stream, sender);
                Some(NetEvent::Written { link, stream })
            }
            Report::Event(event) => {
                if let NetEvent::Closed { link, .. } = &event {
                    self.links.remove(link);
                }
                Some(event)
            }
        }
    }

    /// Closes every link, and gives the last packets a moment to leave.
    pub async fn close(self, reason: &str) {
        let (code, reason) = (0u8.into(), reason.as_bytes());
        self.listener.iter().for_each(|listener| listener.close(code, reason));
        self.links.values().flatten().for_each(|link| link.connection.close(code, reason));
        let diallers = Vec::from_iter(self.diallers.lock().values().cloned());
        for endpoint in self.listener.iter().chain(&diallers) {
            tokio::time::timeout(Duration::from_millis(2), endpoint.wait_idle()).await.ok();
        }
    }
}

async fn accept(endpoint: Endpoint, keyring: Keyring, reporters: Reporters) {
    let (mut link, mut tasks) = (LinkId(1), JoinSet::new());
    while let Some(incoming) = endpoint.accept().await {
        while tasks.try_join_next().is_some() {}
        link.0 += 2;
        let (reporters, from) = (reporters.clone(), incoming.remote_address());
        let tls = keyring.tls();
        let connecting = incoming.accept_with(tls.for_accepting(from));
        tasks.spawn(async move {
            match async { connecting?.await }.await {
                Ok(connection) => serve(link, connection, tls, reporters).await,
                Err(error) => tracing::debug!(%from, "a handshake failed: {}", explain(&error)),
            }
        });
        // One handshake begins in each round of the scheduler, so open links come first.
        tokio::task::yield_now().await;
    }
}

async fn dial(
    link: LinkId,
    connecting: Result<Connecting, String>,
    tls: Arc<Tls>,
    reporters: Reporters,
) {
    let reason = match connecting {
        Ok(connecting) => match tokio::time::timeout(DIAL_TIMEOUT, connecting).await {
            Ok(Ok(connection)) => return serve(link, connection, tls, reporters).await,
            Ok(Err(error)) => explain(&error),
            Err(_) => "no answer".to_owned(),
        },
        Err(reason) => reason,
    };
    reporters.of_nodes.send(Report::Event(NetEvent::Closed { link, reason })).await.ok();
}

/// Reports a connection, reads it until it closes, and reports that.
async fn serve(link: LinkId, connection: Connection, tls: Arc<Tls>, reporters: Reporters) {
    let role = move |chain: Box<dyn std::any::Any>| {
        tls.trust.identify(&chain.downcast::<Vec<CertificateDer>>().ok()?)
    };
    let identity = connection.peer_identity().map_or(Some(Identity::Stranger), role);
    let reports = reporters.of(matches!(identity, Some(Identity::Node(_))));
    if let Some(identity) = identity {
        let connection = connection.clone();
        reports.send(Report::Connected { link, connection, identity }).await.ok();
    } else {
        connection
            .close(0u8.into(), format!("{}the certificate names nobody", Hello::DENIED).as_bytes());
    }
    let mut readers = JoinSet::new();
    let error = loop {
        match connection.accept_uni().await {
            Ok(receiver) => {
                let (connection, reports) = (connection.clone(), reports.clone());
                readers.spawn(async move {
                    read(link, receiver, reports).await;
                    // Bytes may be missing from that stream, so nothing after them can be trusted.
                    if connection.close_reason().is_none() {
                        connection.close(0u8.into(), b"a stream ended or is of no known kind");
                    }
                });
            }
            Err(error) => break error,
        }
    };
    reports.send(Report::Event(NetEvent::Closed { link, reason: explain(&error) })).await.ok();
}

async fn read(link: LinkId, mut receiver: RecvStream, reports: Reporter) -> Option<()> {
    let mut number = [0];
    receiver.read_exact(&mut number).await.ok()?;
    let stream = Stream::from_number(number[0])?;
    let mut buffer = [const { Bytes::new() }; CHUNKS_PER_EVENT];
    loop {
        let count = receiver.read_chunks(&mut buffer).await.ok()??;
        let chunks = buffer[..count].iter_mut().map(std::mem::take).collect();
        reports.send(Report::Event(NetEvent::Received { link, stream, chunks })).await.ok()?;
    }
}

/// Returns whether QUIC's buffer took it all. The rest stays in `chunks`.
fn write_at_once(sender: &mut SendStream, chunks: &mut Vec<Bytes>) -> bool {
    let written = pin!(sender.write_chunks(chunks)).poll(&mut Context::from_waker(Waker::noop()));
    if let Poll::Ready(Ok(written)) = written {
        chunks.drain(..written.chunks);
    }
    chunks.is_empty()
}

async fn write(
    connection: &Connection,
    stream: Stream,
    sender: Option<SendStream>,
    mut chunks: Vec<Bytes>,
) -> Option<SendStream> {
    let mut sender = match sender {
        Some(sender) => sender,
        None => {
            let sender = connection.open_uni().await.ok()?;
            sender.set_priority(stream.number().into()).ok()?;
            chunks.insert(0, vec![stream.number()].into());
            sender
        }
    };
    sender.write_all_chunks(&mut chunks).await.ok()?;
    Some(sender)
}

fn explain(error: &ConnectionError) -> String {
    let code = match error {
        ConnectionError::ApplicationClosed(close) => {
            return String::from_utf8_lossy(&close.reason).into_owned();
        }
        ConnectionError::Reset => return "it restarted or forgot the connection".to_owned(),
        ConnectionError::ConnectionClosed(close) => Some(close.error_code),
        ConnectionError::TransportError(error) => Some(error.code),
        _ => None,
    };
    if code == Some(quinn::TransportErrorCode::crypto(NO_COMMON_VERSION)) {
        return "the two ends have no protocol version in common".to_owned();
    }
    let is_our_finding = matches!(error, ConnectionError::TransportError(_));
    let findings = [(UNKNOWN_AUTHORITY, "is from another cluster"), (EXPIRED, "has expired")];
    match findings
        .iter()
        .find(|&&(alert, _)| code == Some(quinn::TransportErrorCode::crypto(alert)))
    {
        Some((_, finding)) if is_our_finding => format!("its certificate {finding}"),
        Some((_, finding)) => format!("{}our certificate {finding}", Hello::DENIED),
        None => error.to_string(),
    }
}
