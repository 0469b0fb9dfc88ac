//! QUIC's settings for endpoints and connections.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use quinn_proto::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn_proto::{
    ClientConfig, Endpoint, EndpointConfig, HashedConnectionIdGenerator, MtuDiscoveryConfig,
    ServerConfig, TransportConfig,
};
use ring::hmac;
use tidings_protocol::wire::Stream;

use crate::tls::TlsSettings;

/// Larger packets double throughput on loopback, but throughput collapses near 9,000 bytes.
const MAX_PACKET_BYTES: u16 = 6000;
/// What QUIC buffers for one connection in each direction.
const WINDOW_BYTES: u32 = 4 << 20;
/// What QUIC buffers for one incoming stream. It is less than the whole window, so that a full stream
/// does not hold up an urgent one.
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
/// How many attempts to connect may wait for an answer. Further ones are ignored, and their senders repeat
/// them. They would time out in a longer queue.
const MAX_WAITING_HANDSHAKES: usize = 256;
/// QUIC closes a connection that is silent this long. Heartbeats and pings notice a dead peer long before.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);

/// The settings for one outgoing connection. Its packet size depends on whether `peer` is on loopback.
pub fn for_dialling(tls: &TlsSettings, peer: SocketAddr) -> ClientConfig {
    let crypto = QuicClientConfig::try_from(tls.client()).expect("ring has QUIC's cipher");
    let mut config = ClientConfig::new(Arc::new(crypto));
    config.transport_config(transport_config(peer));
    config
}

/// The settings with which a listener takes attempts to connect. Each holds a key for Retry packets, so a
/// listener must keep to one.
pub fn for_listening(tls: &TlsSettings) -> ServerConfig {
    let mut config = ServerConfig::with_crypto(server_crypto(tls));
    config.max_incoming(MAX_WAITING_HANDSHAKES);
    config
}

/// The settings for one incoming connection from `peer`.
pub fn for_accepting(
    listening: &ServerConfig,
    tls: &TlsSettings,
    peer: SocketAddr,
) -> Arc<ServerConfig> {
    let mut config = listening.clone();
    config.crypto = server_crypto(tls);
    config.transport_config(transport_config(peer));
    Arc::new(config)
}

fn server_crypto(tls: &TlsSettings) -> Arc<QuicServerConfig> {
    Arc::new(QuicServerConfig::try_from(tls.server()).expect("ring has QUIC's cipher"))
}

/// Makes the QUIC endpoint for one socket. It accepts connections only if it is given a `listener`'s
/// settings and secret. The secret must be the same each time the node starts.
pub fn endpoint(listener: Option<(&ServerConfig, &[u8])>, may_probe_mtu: bool) -> Endpoint {
    // With the same keys as before, a restarted node can tell peers at once that their old
    // connections are gone.
    let (server, secret) = listener.unzip();
    let random_secret = tidings_auth::random().to_le_bytes();
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.unwrap_or(&random_secret));
    let reset_key = hmac::sign(&key, b"stateless reset");
    let id_key = hmac::sign(&key, b"connection ids");
    let id_key = u64::from_le_bytes(*id_key.as_ref().first_chunk().expect("a tag is long"));
    let mut config =
        EndpointConfig::new(Arc::new(hmac::Key::new(hmac::HMAC_SHA256, reset_key.as_ref())));
    config.cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(id_key)));
    config.max_udp_payload_size(MAX_PACKET_BYTES).expect("the size is in range");
    Endpoint::new(config.into(), server.cloned().map(Arc::new), may_probe_mtu, None)
}

/// The streams, buffers, packet sizes and timeouts of a connection to `peer`.
fn transport_config(peer: SocketAddr) -> Arc<TransportConfig> {
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound(MAX_PACKET_BYTES);
    let mut config = TransportConfig::default();
    config
        .max_concurrent_bidi_streams(0u8.into())
        .max_concurrent_uni_streams((Stream::COUNT as u8).into())
        .datagram_receive_buffer_size(None)
        .receive_window(WINDOW_BYTES.into())
        .send_window(WINDOW_BYTES.into())
        .stream_receive_window(STREAM_WINDOW_BYTES.into())
        .mtu_discovery_config(Some(discovery))
        // The default of 333 ms would make one lost handshake packet cost a second.
        .initial_rtt(Duration::from_millis(20))
        .keep_alive_interval(Some(IDLE_TIMEOUT * 2 / 3))
        .max_idle_timeout(Some(IDLE_TIMEOUT.try_into().expect("the timeout is in range")));
    // Loopback is known to carry the largest packets, and probing for that would double the cost of a handshake.
    if peer.ip().to_canonical().is_loopback() {
        config.initial_mtu(MAX_PACKET_BYTES).mtu_discovery_config(None);
    }
    Arc::new(config)
}
