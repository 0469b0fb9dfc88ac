//! Tests of who may connect to whom, and of what a link then carries, by UDP and by TCP on loopback.

use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tidings_auth::{
    ANY_NODE, CertificateIssuer, Credential, NodeKey, Root, Trust, UserKey, certificate_digest,
    parse_roots,
};
use tidings_protocol::access::{
    ADMINISTRATOR, CredentialSource, Issuer, NodeClaim, VerifiedCredential,
};
use tidings_protocol::wire::{Hello, Identity, LinkId, NetAction, NetEvent, Stream, VERSION};
use tidings_protocol::{
    Authorities, ClusterId, CurrentAuthority, IssuingAuthority, NodeId, Priority, Timestamp,
    Transport, TransportChoice,
};
use tidings_transport::{Clock, Network, SharedTls, TlsSettings, tls_problem};

const DAY: Duration = Duration::from_secs(24 * 3600);
const TIMEOUT: Duration = Duration::from_secs(60);
const TRANSPORTS: [Transport; 2] = [Transport::Udp, Transport::Tcp];
const DIALLED: LinkId = LinkId::Dialled(1);
const SERIAL: u64 = 9;
const VERSION_1_PEM: &str = include_str!("version_1.pem");

/// A time in whole seconds, as a certificate holds it, which no test lives to see.
fn far_future() -> Timestamp {
    Timestamp::START + 36_500 * DAY
}

/// The keys of one node, and of its cluster.
struct NodeKeys {
    cluster: ClusterId,
    authority: IssuingAuthority,
    key: NodeKey,
}

impl NodeKeys {
    /// A node of a cluster that has a root of its own.
    fn new(cluster: u32) -> Self {
        Self::under(&Root::generate(ClusterId(cluster), Clock::start().now().wall), cluster)
    }

    fn under(root: &Root, cluster: u32) -> Self {
        let cluster = ClusterId(cluster);
        let authority = root.certify_issuing_key(cluster, Clock::start().now().wall);
        Self { cluster, authority, key: NodeKey::generate() }
    }

    fn issuer(&self) -> CertificateIssuer {
        CertificateIssuer::under(&self.authority).unwrap()
    }

    /// The node's settings, if it shows `broker` to clients and also trusts the `outside` authority.
    fn settings_with(&self, broker: &Credential, outside: Option<&str>) -> TlsSettings {
        let authorities = Authorities::only(CurrentAuthority::Issuing(self.authority.clone()));
        let trust = Trust::new((self.cluster, &authorities), None, outside).unwrap();
        let peer = self.key.peer_credential((self.cluster, NodeId(2)), None);
        TlsSettings::for_node(&peer, broker, trust.into()).unwrap()
    }

    fn broker(&self, expires: Timestamp) -> Credential {
        self.issuer().issue_to_broker((self.cluster, NodeId(2)), expires)
    }

    fn settings(&self) -> TlsSettings {
        self.settings_with(&self.broker(far_future()), None)
    }

    fn certify(&self, user: &str) -> Credential {
        let key = UserKey::generate();
        let signer = (self.cluster, &self.key);
        let certificate =
            self.issuer().certify(signer, (user, SERIAL), &key.public_der, far_future()).unwrap();
        Credential { authority: self.authority.root.clone(), certificate, key: key.private_pem }
    }

    /// The settings of a client of this cluster that shows the certificate in `credential`.
    fn client(&self, credential: &Credential) -> TlsSettings {
        let credential =
            Credential { authority: self.authority.root.clone(), ..credential.clone() };
        TlsSettings::for_client(&credential, OnceLock::from(self.cluster).into()).unwrap()
    }

    fn client_without_certificate(&self) -> TlsSettings {
        self.client(&Credential::without_certificate(""))
    }
}

/// A network that listens on loopback by both transports, and its address.
fn listen(settings: TlsSettings) -> (Network, SocketAddr) {
    let mut network = Network::new(&SharedTls::new(settings), TransportChoice::Auto);
    let address = network.listen(([127, 0, 0, 1], 0).into(), b"secret", Vec::new()).unwrap();
    (network, address)
}

/// The two ends of one link. The listener is end 0, and the dialler end 1.
struct Link {
    networks: [Network; 2],
    ids: [LinkId; 2],
    /// Who the listener takes the dialler for.
    dialler: Identity,
}

impl Link {
    /// Dials, and waits until both ends have the link. The error is the reason that the dialler was given.
    async fn open(
        transport: Transport,
        listener: TlsSettings,
        dialler: TlsSettings,
    ) -> Result<Self, String> {
        let (listener, address) = listen(listener);
        let choice = transport.to_string().parse().unwrap();
        let mut networks = [listener, Network::new(&SharedTls::new(dialler), choice)];
        let dial = NetAction::Dial { link: DIALLED, address: address.into() };
        assert!(networks[1].perform(dial).is_none());
        let mut opened = [None, None];
        loop {
            match next_event(&mut networks).await {
                (end, NetEvent::Opened { link, identity, transport: used, .. }) => {
                    assert_eq!(used, transport);
                    opened[end] = Some((link, identity));
                }
                (1, NetEvent::Closed { reason, .. }) => return Err(reason),
                _ => {}
            }
            if let [Some((accepted, dialler)), Some(_)] = opened {
                return Ok(Self { networks, ids: [accepted, DIALLED], dialler });
            }
        }
    }

    /// A link from a client to its broker.
    async fn of_client(transport: Transport) -> Self {
        let node = NodeKeys::new(1);
        Self::open(transport, node.settings(), node.client_without_certificate()).await.unwrap()
    }
}

/// The next event of either network, and that network's index.
async fn next_event([first, second]: &mut [Network; 2]) -> (usize, NetEvent) {
    tokio::select! {
        event = first.next() => (0, event),
        event = second.next() => (1, event),
        () = tokio::time::sleep(TIMEOUT) => panic!("nothing came"),
    }
}

/// Connects by each transport, and asserts that the outcome is the same. That is who the listener takes the
/// dialler for, or the reason that the dialler was given.
async fn connect(ends: impl Fn() -> (TlsSettings, TlsSettings)) -> Result<Identity, String> {
    let mut outcomes = Vec::new();
    for transport in TRANSPORTS {
        let (listener, dialler) = ends();
        outcomes.push(Link::open(transport, listener, dialler).await.map(|link| link.dialler));
    }
    assert_eq!(outcomes[0], outcomes[1], "by UDP and by TCP");
    outcomes.remove(0)
}

#[tokio::test]
async fn a_link_proves_the_role_that_its_certificate_was_issued_for() {
    let node = NodeKeys::new(1);
    let user = |name: &str, issuer| {
        let source = CredentialSource::Issued { serial: SERIAL, issuer };
        let proof =
            VerifiedCredential { user: name.into(), source, expires: far_future(), scope: None };
        Identity::User(proof.into())
    };
    let ann = node.certify("ann");
    let record = Issuer::Recorded(certificate_digest(&ann.certificate).unwrap());
    for (credential, role) in [
        (Credential::without_certificate(""), Identity::Unauthenticated),
        (ann, user("ann", record)),
        (node.certify(ADMINISTRATOR), user(ADMINISTRATOR, Issuer::Node(node.key.public()))),
    ] {
        assert_eq!(connect(|| (node.settings(), node.client(&credential))).await, Ok(role));
    }
}

#[tokio::test]
async fn a_node_proves_its_own_key_to_a_peer_whatever_their_authorities() {
    let [node, peer] = [1, 1].map(NodeKeys::new);
    let key = peer.key.public();
    let claim = NodeClaim { id: NodeId(2), key, endorsers: Vec::new(), has_format_1_key: false };
    let seen = connect(|| (node.settings(), peer.settings())).await;
    assert_eq!(seen, Ok(Identity::Node(claim.into())));
}

#[tokio::test]
async fn a_client_refuses_a_broker_whose_certificate_is_foreign_expired_or_a_users() {
    let [node, foreign] = [1, 2].map(NodeKeys::new);
    for (broker, cause) in [
        (foreign.broker(far_future()), "its certificate is from another cluster"),
        (node.broker(Timestamp::START + DAY), "its certificate has expired, or the clock"),
        (node.certify("ann"), "its certificate is not meant for this use"),
    ] {
        let ends = || (node.settings_with(&broker, None), node.client_without_certificate());
        let reason = connect(ends).await.unwrap_err();
        assert!(reason.starts_with(cause), "{reason}");
    }
}

#[tokio::test]
async fn clusters_under_one_root_refuse_each_others_brokers_users_and_nodes() {
    let root = Root::generate(ClusterId(1), Clock::start().now().wall);
    let [ours, theirs] = [1, 2].map(|cluster| NodeKeys::under(&root, cluster));
    let broker = connect(|| (theirs.settings(), ours.client_without_certificate())).await;
    assert_eq!(broker, Err(Hello::WRONG_CLUSTER.into()));
    for foreigner in ["ann", ADMINISTRATOR].map(|user| theirs.certify(user)) {
        let reason = connect(|| (ours.settings(), ours.client(&foreigner))).await.unwrap_err();
        assert!(reason.starts_with("denied: our certificate is from another cluster"), "{reason}");
    }
    let reason = connect(|| (ours.settings(), theirs.settings())).await.unwrap_err();
    assert!(reason.contains("another cluster"), "{reason}");
}

#[tokio::test]
async fn trusting_another_clusters_root_for_users_admits_nothing_that_cluster_issued() {
    let [ours, theirs] = [1, 2].map(NodeKeys::new);
    let settings = || ours.settings_with(&ours.broker(far_future()), Some(&theirs.authority.root));
    for issued in [
        theirs.certify(ADMINISTRATOR),
        theirs.certify("ann"),
        theirs.broker(far_future()),
        theirs.key.peer_credential((theirs.cluster, NodeId(2)), None),
    ] {
        let reason = connect(|| (settings(), ours.client(&issued))).await.unwrap_err();
        assert!(reason.starts_with("denied: our certificate"), "{reason}");
    }
}

#[tokio::test]
async fn a_mismatch_of_protocol_versions_names_both_whichever_end_is_older() {
    let node = NodeKeys::new(1);
    for other in [VERSION - 1, VERSION + 1] {
        for (of_node, of_dialler) in [(VERSION, other), (other, VERSION)] {
            for dialler in [NodeKeys::client_without_certificate, NodeKeys::settings] {
                let ends = || {
                    (node.settings().with_version(of_node), dialler(&node).with_version(of_dialler))
                };
                let reason = connect(ends).await.unwrap_err();
                assert!(
                    reason.contains(&format!("the node speaks version {of_node} "))
                        && reason.contains(&format!("dialled it version {of_dialler};")),
                    "{reason}"
                );
            }
        }
    }
}

fn version_1_credential(node: &NodeKeys) -> Credential {
    let authority = node.authority.root.clone();
    Credential { authority, certificate: VERSION_1_PEM.into(), key: VERSION_1_PEM.into() }
}

#[test]
fn a_client_will_not_load_a_certificate_of_x509_version_1() {
    let credential = version_1_credential(&NodeKeys::new(1));
    let problem = TlsSettings::for_client(&credential, Arc::default()).err().unwrap().to_string();
    assert!(problem.contains("X.509 version 1"), "{problem}");
}

/// The settings of a client that shows its certificate unchecked, as other TLS libraries do.
#[allow(deprecated, reason = "ring has no post-quantum key exchange")]
fn unchecked_client(credential: &Credential) -> rustls::ClientConfig {
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let (chain, key) = credential.chain().unwrap();
    let own = CertifiedKey::new(chain, provider.key_provider.load_private_key(key).unwrap());
    let mut config = rustls::ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])
        .unwrap()
        .with_root_certificates(parse_roots(&credential.authority, "authority").unwrap())
        .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own)));
    config.alpn_protocols = vec![format!("tidings/{VERSION}").into()];
    config
}

/// Connects by TCP, and returns why the node ended the connection.
fn refusal_by_tcp(config: rustls::ClientConfig, address: SocketAddr) -> String {
    let mut socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let name = ANY_NODE.try_into().unwrap();
    let mut connection = rustls::ClientConnection::new(config.into(), name).unwrap();
    loop {
        match connection.complete_io(&mut socket) {
            Ok(moved) => assert_ne!(moved, (0, 0), "the connection ended with no alert"),
            Err(error) => return tls_problem(&error.downcast().unwrap()),
        }
    }
}

/// Connects by UDP, and returns why the node ended the connection.
#[expect(clippy::disallowed_methods, reason = "this drives QUIC in real time")]
fn refusal_by_udp(config: rustls::ClientConfig, address: SocketAddr) -> String {
    use quinn_proto::{ClientConfig, DatagramEvent, Endpoint, Event, crypto};

    let now = std::time::Instant::now;
    let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let config = crypto::rustls::QuicClientConfig::try_from(config).unwrap();
    let mut endpoint = Endpoint::new(Arc::default(), None, false, None);
    let (_, mut connection) =
        endpoint.connect(now(), ClientConfig::new(Arc::new(config)), address, ANY_NODE).unwrap();
    let (mut output, mut input) = (Vec::new(), vec![0; 1 << 16]);
    loop {
        while connection.poll_transmit(now(), 1, &mut output).is_some() {
            socket.send_to(&std::mem::take(&mut output), address).unwrap();
        }
        let length = socket.recv(&mut input).unwrap();
        let datagram = input[..length].into();
        let event = endpoint.handle(now(), address, None, None, datagram, &mut Vec::new());
        if let Some(DatagramEvent::ConnectionEvent(_, event)) = event {
            connection.handle_event(event);
        }
        while let Some(event) = connection.poll() {
            if let Event::ConnectionLost { reason } = event {
                return reason.to_string();
            }
        }
    }
}

#[tokio::test]
async fn a_node_refuses_a_certificate_of_x509_version_1() {
    let node = NodeKeys::new(1);
    // A TLS alert has no text, so only QUIC can carry the cause.
    for (refusal, cause) in [
        (refusal_by_udp as fn(_, _) -> _, "X.509 version 1"),
        (refusal_by_tcp, "our certificate was refused, and the node's log says why"),
    ] {
        let (mut listener, address) = listen(node.settings());
        let config = unchecked_client(&version_1_credential(&node));
        let reason = tokio::select! {
            event = listener.next() => panic!("{event:?}"),
            reason = tokio::task::spawn_blocking(move || refusal(config, address)) => reason.unwrap(),
        };
        assert!(reason.contains(cause), "{reason}");
    }
}

#[tokio::test]
async fn bulk_on_two_streams_in_both_directions_arrives_whole() {
    const STREAMS: [Stream; 2] = [Stream::Samples(Priority::NORMAL), Stream::Replication];
    // Each of the four flows is far more than any buffer holds, and has bytes of its own.
    let sent = [0, 1, 2, 3].map(|flow| {
        Bytes::from_iter((0..3_000_000u32).flat_map(|word| (4 * word + flow).to_le_bytes()))
    });
    let flow_of = |sender: usize, stream| 2 * sender + usize::from(stream == STREAMS[1]);
    for transport in TRANSPORTS {
        let Link { mut networks, ids, .. } = Link::of_client(transport).await;
        let mut unsent = sent.clone();
        let mut received = [const { Vec::new() }; 4];
        let mut writable = vec![0, 1, 2, 3];
        while received.iter().any(|bytes| bytes.len() < sent[0].len()) {
            while let Some(flow) = writable.pop() {
                let (end, stream) = (flow / 2, STREAMS[flow % 2]);
                let mut piece = unsent[flow].split_to(unsent[flow].len().min(700_001));
                if piece.is_empty() {
                    continue;
                }
                let chunks = vec![piece.split_to(3), piece];
                let write = NetAction::Write { link: ids[end], stream, chunks };
                if networks[end].perform(write).is_some() {
                    writable.push(flow);
                }
            }
            match next_event(&mut networks).await {
                (end, NetEvent::Written { stream, .. }) => writable.push(flow_of(end, stream)),
                (end, NetEvent::Received { stream, chunks, .. }) => {
                    received[flow_of(1 - end, stream)].extend(chunks.concat());
                }
                other => panic!("by {transport}: {other:?}"),
            }
        }
        assert!(received == sent, "the bytes differ by {transport}");
    }
}

#[tokio::test]
async fn the_reason_for_closing_a_link_reaches_the_other_end() {
    for transport in TRANSPORTS {
        for closer in [0, 1] {
            let Link { mut networks, ids, .. } = Link::of_client(transport).await;
            let close = NetAction::Close { link: ids[closer], reason: "time for tea".into() };
            assert!(networks[closer].perform(close).is_none());
            let (end, NetEvent::Closed { link, reason }) = next_event(&mut networks).await else {
                panic!("the link stayed open by {transport}")
            };
            assert_eq!((end, link, &reason[..]), (1 - closer, ids[1 - closer], "time for tea"));
        }
    }
}
