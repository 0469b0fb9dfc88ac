//! Accepts TCP connections on the socket thread, reads any PROXY headers, does TLS handshakes, and spawns
//! a task for each connection.
//!
//! Every connection holds a permit, so that sockets never use up the files that storage needs.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tidings_protocol::Transport;
use tidings_protocol::access::{ListenerKind, LoginAttempt};
use tidings_protocol::wire::Identity;
use tidings_transport::{
    IpNet, ProxyHeader, is_proxy, log_refused_handshake, reserve_connection, tls_problem,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::http_server::HttpServer;
use super::socket_handle::{EventSender, serve_mqtt_stream};
use super::tls_keys::TlsKeys;

const PROXY_HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Further connections wait while this many are in their TLS handshakes.
const MAX_HANDSHAKES: usize = 1024;
/// The kernel takes no more of a socket's output while this much is unsent, so that a backlog waits in
/// the broker, where urgent samples can overtake it.
const MAX_KERNEL_UNSENT_BYTES: u32 = 128 << 10;

/// What the accept loops of all listeners share.
pub struct Acceptor {
    events: Arc<EventSender>,
    http_server: Arc<HttpServer>,
    keys: TlsKeys,
    /// The load balancers whose connections begin with a PROXY header.
    proxies: Vec<IpNet>,
    handshake_permits: Semaphore,
}

impl Acceptor {
    pub fn new(
        events: Arc<EventSender>,
        http_server: HttpServer,
        keys: TlsKeys,
        proxies: Vec<IpNet>,
    ) -> Self {
        Self {
            events,
            http_server: http_server.into(),
            keys,
            proxies,
            handshake_permits: Semaphore::new(MAX_HANDSHAKES),
        }
    }

    /// Accepts the connections of one listener. A connection over the limit is closed at once.
    pub async fn accept_forever(self: Arc<Self>, kind: ListenerKind, listener: TcpListener) {
        loop {
            let accepted = listener.accept().await;
            let problem = match (accepted, reserve_connection()) {
                (Ok((stream, address)), Some(permit)) => {
                    if is_proxy(&self.proxies, address) {
                        tokio::spawn(self.clone().serve_proxied(kind, stream, address, permit));
                    } else {
                        self.spawn_connection(kind, stream, address, permit);
                    }
                    continue;
                }
                (Ok(_), None) => "the limit on open files is reached".to_owned(),
                (Err(error), _) => error.to_string(),
            };
            tracing::warn!("cannot take a connection for {}: {problem}", kind.name());
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// Reads a load balancer's header, and then spawns the task that serves the client which it names.
    async fn serve_proxied(
        self: Arc<Self>,
        kind: ListenerKind,
        mut stream: TcpStream,
        proxy: SocketAddr,
        permit: OwnedSemaphorePermit,
    ) {
        let header = read_proxy_header(&mut stream, proxy);
        match tokio::time::timeout(PROXY_HEADER_TIMEOUT, header).await {
            Ok(Ok(client)) => self.spawn_connection(kind, stream, client, permit),
            Ok(Err(problem)) => log_refused_handshake(proxy, &problem),
            Err(_) => log_refused_handshake(proxy, "its PROXY header did not come in time"),
        }
    }

    /// Spawns the task that serves an accepted connection, which keeps `permit` until the connection
    /// closes. A socket whose options cannot be set is dropped.
    fn spawn_connection(
        self: &Arc<Self>,
        kind: ListenerKind,
        stream: TcpStream,
        address: SocketAddr,
        permit: OwnedSemaphorePermit,
    ) {
        let Ok(local) = set_socket_options(&stream).and_then(|()| stream.local_addr()) else {
            return;
        };
        let login = Box::new(LoginAttempt {
            identity: Identity::Unauthenticated,
            secret: None,
            address,
            transport: Transport::Tcp,
            listener: Some(kind),
        });
        // Each kind of connection is a task of its own type, so that a plain MQTT task stays small.
        match kind {
            ListenerKind::Mqtt => {
                tokio::spawn(serve_mqtt_stream(self.events.clone(), stream, login, permit))
            }
            ListenerKind::Http => {
                tokio::spawn(self.http_server.clone().serve(stream, login, local, permit))
            }
            ListenerKind::MqttTls | ListenerKind::Https => {
                tokio::spawn(self.clone().serve_tls(kind, stream, login, local, permit))
            }
        };
    }

    /// Does the TLS handshake, and then spawns the task that serves the connection.
    async fn serve_tls(
        self: Arc<Self>,
        kind: ListenerKind,
        stream: TcpStream,
        mut login: Box<LoginAttempt>,
        local: SocketAddr,
        permit: OwnedSemaphorePermit,
    ) {
        let result =
            tokio::time::timeout(HANDSHAKE_TIMEOUT, self.handshake(stream, &mut login)).await;
        match result.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(stream) if kind == ListenerKind::Https => {
                tokio::spawn(self.http_server.clone().serve(stream, login, local, permit));
            }
            Ok(stream) => {
                tokio::spawn(serve_mqtt_stream(self.events.clone(), stream, login, permit));
            }
            Err(error) => log_refused_handshake(login.address, &handshake_problem(&error)),
        }
    }

    /// Returns the encrypted stream. If the client shows a certificate, its identity is put in `login`.
    async fn handshake(
        &self,
        stream: TcpStream,
        login: &mut LoginAttempt,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Unpin + use<>> {
        // A client that sends nothing takes no handshake permit.
        stream.readable().await?;
        let _permit = self.handshake_permits.acquire().await;
        let keys = self.keys.current();
        let stream = Box::pin(keys.acceptor.accept(stream)).await?;
        let (_, tls_connection) = stream.get_ref();
        if let Some([leaf, ..]) = tls_connection.peer_certificates() {
            login.identity = keys.trust.identify(leaf).map_err(io::Error::other)?;
        }
        Ok(Box::new(stream))
    }
}

/// Returns the client's address from the PROXY header, and reads no byte that follows the header. The error
/// is for the log.
async fn read_proxy_header(
    stream: &mut TcpStream,
    proxy: SocketAddr,
) -> Result<SocketAddr, String> {
    let mut header = ProxyHeader::default();
    let mut buffer = [0; 256];
    loop {
        let wanted = header.wanted().min(buffer.len());
        let count = stream.read(&mut buffer[..wanted]).await.map_err(|error| error.to_string())?;
        if count == 0 {
            return Err("it closed the connection".into());
        }
        if let Some(client) = header.push(&buffer[..count], proxy)? {
            return Ok(client);
        }
    }
}

/// Why a TLS handshake failed, for the log.
fn handshake_problem(error: &io::Error) -> String {
    let tls_error = error.get_ref().and_then(|cause| cause.downcast_ref());
    tls_error.map_or_else(|| error.to_string(), tls_problem)
}

/// Turns off Nagle's algorithm, limits the kernel's unsent output, and turns on TCP keep-alive so that a
/// client which has vanished is noticed.
fn set_socket_options(stream: &TcpStream) -> io::Result<()> {
    let keep_alive = TcpKeepalive::new()
        .with_time(Duration::from_secs(120))
        .with_interval(Duration::from_secs(15));
    let socket = SockRef::from(stream);
    stream.set_nodelay(true)?;
    socket.set_tcp_notsent_lowat(MAX_KERNEL_UNSENT_BYTES)?;
    socket.set_tcp_keepalive(&keep_alive)
}
