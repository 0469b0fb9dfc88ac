//! The TLS settings of a network, which are the same for QUIC and for TCP, and those of the gateway.
//!
//! A node has two certificates. It shows clients one from an authority that they trust, and other nodes
//! one that has only its own key. The server name that the dialler asks for says which.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::kx_group;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig, SupportedProtocolVersion};
use tidings_auth::{
    ANY_NODE, Credential, CredentialError, PEER, Trust, cluster_of, identify_peer_node, parse_roots,
};
use tidings_protocol::wire::{Hello, Identity, VERSION};
use tidings_protocol::{Address, ClusterId};

use crate::verifiers::{AcceptedVerifier, DialledNodeVerifier};

const ALPN_PREFIX: &str = "tidings/";

/// The `ring` library's cryptography, with only its fast key exchanges.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but is quick to build")]
fn crypto_provider() -> Arc<CryptoProvider> {
    // By default P-384 comes first, which is many times slower.
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1];
    Arc::new(CryptoProvider { kx_groups, ..rustls::crypto::ring::default_provider() })
}

/// What one end of a handshake is.
enum Side {
    /// A client, with the cluster that its brokers must belong to. If that is not set, the first sets it.
    Client(Arc<OnceLock<ClusterId>>),
    /// A node that asks to join this cluster.
    Joining(ClusterId),
    /// A member, with what it accepts.
    Node(Arc<Trust>),
}

/// The certificates that a network shows, and those that it accepts.
pub struct TlsSettings {
    client: Arc<ClientConfig>,
    /// `None` for a network that only dials.
    server: Option<Arc<ServerConfig>>,
    side: Side,
    version: u8,
}

impl TlsSettings {
    /// The settings of a client, which shows the credential's certificate if it has one.
    pub fn for_client(
        credential: &Credential,
        cluster: Arc<OnceLock<ClusterId>>,
    ) -> Result<Self, CredentialError> {
        let roots = parse_roots(&credential.authority, "authority")?;
        let has_certificate = !credential.certificate.is_empty() || !credential.key.is_empty();
        let own = if has_certificate { Some(certified_key(credential)?) } else { None };
        Ok(Self::new(client_config(Some(roots), own), None, Side::Client(cluster)))
    }

    /// The settings of a node that asks to join `cluster`, and shows no certificate.
    pub fn for_joining(cluster: ClusterId) -> Self {
        Self::new(client_config(None, None), None, Side::Joining(cluster))
    }

    /// The settings of a member. It shows `peer` to other nodes, and `broker` to clients.
    pub fn for_node(
        peer: &Credential,
        broker: &Credential,
        trust: Arc<Trust>,
    ) -> Result<Self, CredentialError> {
        let certificates =
            NodeCertificates { peer: certified_key(peer)?, broker: certified_key(broker)? };
        let client = client_config(None, Some(certificates.peer.clone()));
        let mut server = server_config(Arc::new(certificates), trust.clone(), &[&TLS13]);
        server.send_tls13_tickets = 0;
        server.session_storage = Arc::new(NoServerSessionStorage {});
        Ok(Self::new(client, Some(server), Side::Node(trust)))
    }

    fn new(client: ClientConfig, server: Option<ServerConfig>, side: Side) -> Self {
        Self { client: client.into(), server: server.map(Arc::new), side, version: 0 }
            .with_version(VERSION)
    }

    /// The same settings for a release that speaks this version of Tidings' protocol.
    ///
    /// The version travels in TLS's ALPN. Each end also lists the earlier versions, which it does not
    /// speak. So the handshake with an earlier release succeeds, and the link is then closed with a reason
    /// that names both versions.
    #[must_use]
    pub fn with_version(mut self, version: u8) -> Self {
        let protocols = Vec::from_iter(
            (1..=version).rev().map(|each| format!("{ALPN_PREFIX}{each}").into_bytes()),
        );
        Arc::make_mut(&mut self.client).alpn_protocols = protocols.clone();
        if let Some(server) = &mut self.server {
            Arc::make_mut(server).alpn_protocols = protocols;
        }
        Self { version, ..self }
    }

    pub(crate) fn client(&self) -> Arc<ClientConfig> {
        self.client.clone()
    }

    /// Panics for a network that only dials.
    pub(crate) fn server(&self) -> Arc<ServerConfig> {
        self.server.clone().expect("only a node listens")
    }

    /// The name to ask for when dialling `address`.
    pub(crate) fn server_name(&self, address: &Address) -> ServerName<'static> {
        let name =
            if matches!(self.side, Side::Client(_)) { address.host() } else { PEER.to_owned() };
        name.try_into().unwrap_or_else(|_| ANY_NODE.try_into().expect("it is a DNS name"))
    }

    /// Who the other end of a finished handshake is. `protocol` is what ALPN agreed on, and `leaf` is the
    /// certificate that TLS has verified. The error is the reason to close the link with.
    pub(crate) fn identify(
        &self,
        is_dialled: bool,
        protocol: Option<&[u8]>,
        leaf: Option<&CertificateDer<'_>>,
    ) -> Result<Identity, String> {
        self.check_version(is_dialled, protocol)?;
        let Some(leaf) = leaf else { return Ok(Identity::Unauthenticated) };
        match &self.side {
            Side::Client(expected) => match cluster_of(leaf) {
                Some(cluster) if *expected.get_or_init(|| cluster) != cluster => {
                    Err(Hello::WRONG_CLUSTER.into())
                }
                _ => Ok(Identity::Broker),
            },
            Side::Joining(cluster) => identify_peer_node(leaf, Some(*cluster), None),
            Side::Node(trust) if is_dialled => {
                identify_peer_node(leaf, Some(trust.cluster()), Some(trust))
            }
            Side::Node(trust) => {
                trust.identify(leaf).map_err(|problem| Hello::DENIED.to_owned() + &problem)
            }
        }
    }

    /// Fails unless ALPN has agreed on this release's own version.
    fn check_version(&self, is_dialled: bool, protocol: Option<&[u8]>) -> Result<(), String> {
        let protocol = String::from_utf8_lossy(protocol.unwrap_or_default());
        let Some(agreed) =
            protocol.strip_prefix(ALPN_PREFIX).and_then(|text| text.parse::<u8>().ok())
        else {
            return Err("it does not speak Tidings' protocol".into());
        };
        if agreed == self.version {
            return Ok(());
        }
        let (of_node, of_dialler) =
            if is_dialled { (agreed, self.version) } else { (self.version, agreed) };
        Err(format!(
            "{}the node speaks version {of_node} of Tidings' protocol, and the program that dialled it version {of_dialler}; upgrade the older one",
            Hello::DENIED
        ))
    }
}

/// A node's two certificates.
#[derive(Debug)]
struct NodeCertificates {
    peer: Arc<CertifiedKey>,
    broker: Arc<CertifiedKey>,
}

impl ResolvesServerCert for NodeCertificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(if hello.server_name() == Some(PEER) { &self.peer } else { &self.broker }.clone())
    }
}

/// Loads a chain and its key, and checks that they go together.
fn certified_key(credential: &Credential) -> Result<Arc<CertifiedKey>, CredentialError> {
    let (chain, key) = credential.chain()?;
    let problem = |error| match error {
        rustls::Error::InconsistentKeys(_) => {
            CredentialError::of("key")("it does not go with the certificate")
        }
        rustls::Error::InvalidCertificate(_) => {
            CredentialError::of("certificate")("it is malformed, or is X.509 version 1 and not 3")
        }
        error => CredentialError::of("key")(error),
    };
    CertifiedKey::from_der(chain, key, &crypto_provider()).map(Arc::new).map_err(problem)
}

/// The settings for dialling nodes. A client has `roots`, and `own` is the certificate to show.
fn client_config(roots: Option<RootCertStore>, own: Option<Arc<CertifiedKey>>) -> ClientConfig {
    let provider = crypto_provider();
    let verifier =
        DialledNodeVerifier { roots, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])
        .expect("ring has TLS 1.3")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    match own {
        Some(own) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own))),
        None => builder.with_no_client_auth(),
    }
}

fn server_config(
    certificates: Arc<dyn ResolvesServerCert>,
    trust: Arc<Trust>,
    versions: &[&'static SupportedProtocolVersion],
) -> ServerConfig {
    let provider = crypto_provider();
    let verifier =
        AcceptedVerifier { trust, algorithms: provider.signature_verification_algorithms };
    ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(versions)
        .expect("ring has these versions of TLS")
        .with_client_cert_verifier(Arc::new(verifier))
        .with_cert_resolver(certificates)
}

/// The settings for the gateway's TCP listeners. They allow TLS 1.2, which is all that many devices have.
/// A browser offers a client certificate only if it has one from an authority in `trust`.
pub fn tls_for_gateway(
    credential: &Credential,
    trust: Arc<Trust>,
) -> Result<ServerConfig, CredentialError> {
    let certificate = SingleCertAndKey::from(certified_key(credential)?);
    Ok(server_config(Arc::new(certificate), trust, rustls::ALL_VERSIONS))
}

/// A handle to a network's TLS settings, by which any thread may replace them.
#[derive(Clone)]
pub struct SharedTls(Arc<Mutex<Arc<TlsSettings>>>);

impl SharedTls {
    /// A handle that starts with these settings.
    pub fn new(settings: TlsSettings) -> Self {
        Self(Arc::new(Mutex::new(settings.into())))
    }

    fn lock(&self) -> MutexGuard<'_, Arc<TlsSettings>> {
        self.0.lock().expect("nothing panics under the lock")
    }

    /// The settings for the next handshake.
    pub(crate) fn current(&self) -> Arc<TlsSettings> {
        self.lock().clone()
    }

    /// Uses these settings from the next handshake on. Open links are not affected.
    pub fn replace(&self, settings: TlsSettings) {
        *self.lock() = settings.into();
    }
}
