//! Resolves the addresses that a node listens on, and binds TCP listeners.

use std::io;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};

use socket2::{Domain, Socket, Type};
use tidings_protocol::{Address, TransportChoice};

const LISTEN_BACKLOG: i32 = 4096;
/// How many ports are tried for one that is free for both UDP and TCP.
const MAX_PORTS_TRIED: usize = 64;

/// The transport that `TIDINGS_TRANSPORT` fixes, if it is set. The error says what is wrong with it.
pub fn transport_from_environment() -> Result<Option<TransportChoice>, String> {
    let text = std::env::var_os("TIDINGS_TRANSPORT").filter(|text| !text.is_empty());
    let parsed = text.map(|text| text.to_string_lossy().parse()).transpose();
    parsed.map_err(|problem| format!("TIDINGS_TRANSPORT: {problem}"))
}

/// The text of an error for a host name that has no address.
pub(crate) fn unresolved(address: &Address, cause: impl std::fmt::Display) -> String {
    let cause = cause.to_string().replace("failed to lookup address information: ", "");
    format!("the name {} does not resolve ({cause})", address.host())
}

/// The IP address to bind for `address`: of those that a name has, the first that is this host's own.
/// This blocks while the name is resolved.
pub fn resolve_to_listen(address: &Address) -> io::Result<SocketAddr> {
    if let Some(address) = address.socket_addr() {
        return Ok(address);
    }
    let found = (address.host(), address.port()).to_socket_addrs();
    let mut found =
        Vec::from_iter(found.map_err(|error| io::Error::other(unresolved(address, error)))?);
    // What listens on `localhost` is allowed to go without TLS or a credential, so it must be on loopback.
    found.retain(|found| !address.is_loopback() || found.ip().is_loopback());
    found.sort_by_key(SocketAddr::is_ipv6);
    let own = found.iter().find(|found| UdpSocket::bind((found.ip(), 0)).is_ok());
    own.copied().ok_or_else(|| {
        io::Error::other(format!("the name gives {found:?}, and this host has no such address"))
    })
}

/// Binds a non-blocking TCP listener, which may take over from one that has just closed.
pub fn bind_tcp(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(LISTEN_BACKLOG)?;
    Ok(socket.into())
}

/// Checks that a node could listen on `address`, by TCP too unless `choice` is UDP. Returns the address,
/// with a free port in place of port 0.
pub fn find_port(address: SocketAddr, choice: TransportChoice) -> io::Result<SocketAddr> {
    let attempt = || {
        let bound = UdpSocket::bind(address)?.local_addr()?;
        if choice != TransportChoice::Udp {
            bind_tcp(bound)
                .map_err(|error| io::Error::new(error.kind(), format!("for TCP, {error}")))?;
        }
        Ok(bound)
    };
    let further_attempts = if address.port() == 0 { MAX_PORTS_TRIED } else { 0 };
    (0..further_attempts).find_map(|_| attempt().ok()).map_or_else(attempt, Ok)
}
