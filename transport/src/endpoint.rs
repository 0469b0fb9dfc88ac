//! How QUIC and TLS are set up.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{
    ClientConfig, Endpoint, EndpointConfig, MtuDiscoveryConfig, ServerConfig, TransportConfig,
};
use quinn_proto::HashedConnectionIdGenerator;
use ring::hmac;
use rustls::client::WantsClientCert;
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::kx_group;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, TrustAnchor};
use rustls::server::WebPkiClientVerifier;
use rustls::{ConfigBuilder, RootCertStore};
use tidings_protocol::wire::Stream;

use crate::reading::ReadingFirst;
use crate::{Credential, CredentialError};

/// Larger packets double throughput on loopback, but it collapses near 9,000 bytes.
const LARGEST_PACKET_BYTES: u16 = 6000;
/// Smaller buffers drop packets under load. The kernel may grant less.
const SOCKET_BUFFER_BYTES: usize = 4 << 20;
/// What QUIC buffers for one connection in each direction.
const WINDOW_BYTES: u32 = 4 << 20;
/// What it buffers for one incoming stream, which an urgent stream need not wait for.
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
/// Further attempts are ignored, and repeat themselves. They would time out in a longer queue.
const WAITING_HANDSHAKES: usize = 256;
/// Heartbeats and pings notice a dead peer long before this.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);

/// One credential at one protocol version, ready for use.
pub(crate) struct Tls {
    client: Arc<QuicClientConfig>,
    /// `None` for a stranger.
    server: Option<ServerConfig>,
    /// The same each time the credential is loaded.
    secret: hmac::Key,
}

fn certificate(pem: &str, part: &'static str) -> Result<CertificateDer<'static>, CredentialError> {
    CertificateDer::from_pem_slice(pem.as_bytes()).map_err(CredentialError::of(part))
}

pub(crate) fn trust_anchor(
    credential: &Credential,
) -> Result<TrustAnchor<'static>, CredentialError> {
    let authority = certificate(&credential.authority, "authority")?;
    webpki::anchor_from_trusted_cert(&authority)
        .map(|anchor| anchor.to_owned())
        .map_err(CredentialError::of("authority"))
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but is quick to build")]
fn provider() -> Arc<CryptoProvider> {
    // By default P-384 comes first, which is many times slower.
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1];
    Arc::new(CryptoProvider { kx_groups, ..rustls::crypto::ring::default_provider() })
}

fn protocols(version: u8) -> Vec<Vec<u8>> {
    vec![format!("tidings/{version}").into_bytes()]
}

fn trusting(roots: Arc<RootCertStore>) -> ConfigBuilder<rustls::ClientConfig, WantsClientCert> {
    rustls::ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect("ring has TLS 1.3")
        .with_root_certificates(roots)
}

/// A node that asks to join has no certificate, nor need a gateway's client. Any that is shown is verified.
fn accepting(
    credential: &Credential,
    versions: &[&'static rustls::SupportedProtocolVersion],
) -> Result<rustls::ServerConfig, CredentialError> {
    let roots = Arc::new(RootCertStore { roots: vec![trust_anchor(credential)?] });
    let verifier =
        WebPkiClientVerifier::builder_with_provider(roots, provider()).allow_unauthenticated();
    rustls::ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(versions)
        .expect("ring has them")
        .with_client_cert_verifier(verifier.build().expect("there is a root"))
        .with_single_cert(
            vec![certificate(&credential.certificate, "certificate")?],
            key_of(credential)?,
        )
        .map_err(CredentialError::of("key"))
}

/// For TCP, where many devices still have only TLS 1.2.
pub fn tls_for_gateway(credential: &Credential) -> Result<rustls::ServerConfig, CredentialError> {
    accepting(credential, rustls::ALL_VERSIONS)
}

fn key_of(credential: &Credential) -> Result<PrivateKeyDer<'static>, CredentialError> {
    PrivateKeyDer::from_pem_slice(credential.key.as_bytes()).map_err(CredentialError::of("key"))
}

fn client_config(mut client: rustls::ClientConfig, version: u8) -> Arc<QuicClientConfig> {
    client.alpn_protocols = protocols(version);
    Arc::new(QuicClientConfig::try_from(client).expect("ring has QUIC's cipher"))
}

impl Tls {
    pub fn new(credential: &Credential, version: u8) -> Result<Self, CredentialError> {
        let roots = Arc::new(RootCertStore { roots: vec![trust_anchor(credential)?] });
        let chain = vec![certificate(&credential.certificate, "certificate")?];
        let key = key_of(credential)?;
        let secret = hmac::Key::new(hmac::HMAC_SHA256, key.secret_der());

        let mut server = accepting(credential, &[&rustls::version::TLS13])?;
        (server.alpn_protocols, server.send_tls13_tickets) = (protocols(version), 0);
        let mut server = ServerConfig::with_crypto(Arc::new(
            QuicServerConfig::try_from(server).expect("ring has QUIC's cipher"),
        ));

        server.max_incoming(WAITING_HANDSHAKES);

        let client = trusting(roots)
            .with_client_auth_cert(chain, key)
            .map_err(CredentialError::of("key"))?;
        Ok(Self { client: client_config(client, version), server: Some(server), secret })
    }

    /// It only dials, and proves nothing of itself.
    pub fn stranger(anchor: TrustAnchor<'static>, version: u8) -> Self {
        let client =
            trusting(Arc::new(RootCertStore { roots: vec![anchor] })).with_no_client_auth();
        let secret = hmac::Key::new(hmac::HMAC_SHA256, &crate::random().to_le_bytes());
        Self { client: client_config(client, version), server: None, secret }
    }

    pub fn for_dialling(&self, address: SocketAddr) -> ClientConfig {
        let mut config = ClientConfig::new(self.client.clone());
        config.transport_config(transport(address));
        config
    }

    pub fn for_accepting(&self) -> impl Fn(SocketAddr) -> Arc<ServerConfig> + use<> {
        let config = self.server.clone().expect("a stranger does not listen");
        move |address| Arc::new(config.clone().transport_config(transport(address)).clone())
    }

    /// Binds a socket. With `serves` it also accepts connections.
    pub fn bind(&self, address: SocketAddr, serves: bool) -> io::Result<Endpoint> {
        let socket = UdpSocket::bind(address)?;
        let options = socket2::SockRef::from(&socket);
        options.set_recv_buffer_size(SOCKET_BUFFER_BYTES)?;
        options.set_send_buffer_size(SOCKET_BUFFER_BYTES)?;

        // With the keys of its last life, a restarted node can tell peers at once that their old
        // connections are gone.
        let reset_key = hmac::sign(&self.secret, b"stateless reset");
        let id_key = hmac::sign(&self.secret, b"connection ids");
        let id_key = u64::from_le_bytes(*id_key.as_ref().first_chunk().expect("a tag is long"));
        let mut config =
            EndpointConfig::new(Arc::new(hmac::Key::new(hmac::HMAC_SHA256, reset_key.as_ref())));
        config.cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(id_key)));
        config.max_udp_payload_size(LARGEST_PACKET_BYTES).expect("the size is in range");
        let server = self.server.clone().filter(|_| serves);
        Endpoint::new(config, server, socket, Arc::new(ReadingFirst::default()))
    }
}

fn transport(peer: SocketAddr) -> Arc<TransportConfig> {
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound(LARGEST_PACKET_BYTES);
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
    // Probing for what is known would double the cost of a handshake.
    if peer.ip().is_loopback() {
        config.initial_mtu(LARGEST_PACKET_BYTES).mtu_discovery_config(None);
    }
    Arc::new(config)
}
